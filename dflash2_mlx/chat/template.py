"""Messages to prompt text, through the model's chat template, and a reply back to a message."""

from dataclasses import dataclass, field
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..checks import check_utf8
from ..errors import DFlashError

Message = dict[str, str]


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: TokenizerWrapper
    variables: dict[str, Any] = field(default_factory=dict)  # such as enable_thinking

    def render(self, messages: list[Message], open_reply: bool = True) -> str:
        """With `open_reply` the model speaks next: it continues a last message of its own."""
        continues = open_reply and messages[-1]["role"] == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=open_reply and not continues,
                continue_final_message=continues,
                **self.variables,
            )
        except Exception as error:  # a template can raise anything
            raise DFlashError(
                f"The model's chat template refused the conversation: {error} "
                "Check the system prompt and the template's config."
            ) from error

    def encode(self, text: str) -> list[int]:
        check_utf8("The conversation", text)
        return self.tokenizer.encode(text, add_special_tokens=False)  # the template wrote them

    def reply_message(self, prompt: str, reply: str) -> Message:
        """Templates want reasoning in a field of its own, and write its markers themselves."""
        start, end = self.tokenizer.think_start, self.tokenizer.think_end
        if start is None or not (prompt.rstrip().endswith(start) or reply.startswith(start)):
            return {"role": "assistant", "content": reply}
        reasoning, _, answer = reply.removeprefix(start).partition(end)
        return {
            "role": "assistant",
            "reasoning_content": reasoning.strip("\n"),
            "content": answer.lstrip("\n"),
        }


def opening_messages(system_prompt: str | None) -> list[Message]:
    return [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
