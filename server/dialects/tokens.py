"""vLLM's `/tokenize` and `/detokenize`."""

from typing import Annotated, ClassVar

from pydantic import BaseModel, Field

from dflash2_mlx.chat.length import check_text
from dflash2_mlx.decoding.prompt import encode_raw

from .. import limits
from ..ask import Chat
from ..errors import invalid
from ..jobs import CheckWanted, chat_tokens, most_counted
from ..served import Served
from ..tool_use import ToolUse
from .chat_completions import ChatTool, SentMessage
from .fields import Body, ReasoningFields, Refusals, Tools, Turns
from .text_completions import TokenIds


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(BaseModel):
    prompt: str


class TokenizeRequest(Body, ReasoningFields):
    prompt: str | None = None
    messages: Turns[SentMessage] | None = None
    tools: Tools[ChatTool] | None = None
    add_special_tokens: bool | None = Field(None, description="By default only to a prompt")
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    return_token_strs: bool | None = None
    refusals: ClassVar[Refusals] = {
        "chat_template": ([""], "Start the server with --chat-template."),
        "mm_processor_kwargs": ([{}], "Leave it out."),
    }

    def chat(self) -> Chat:
        """Without vLLM's two switches, it is the conversation that a chat request would be."""
        opens, continues = self.add_generation_prompt, self.continue_final_message
        if continues and (opens or self.sent["messages"][-1]["role"] != "assistant"):
            raise invalid(
                "continue_final_message",
                "continue_final_message needs a last message of the assistant's, and no "
                "add_generation_prompt.",
            )
        return Chat(
            self.sent["messages"],
            ToolUse.of(self.sent.get("tools") or [], "auto"),
            self.effort,
            self.variables(),
            continues=opens is None if continues is None else continues,
            opens_reply=opens is not False,
        )


class DetokenizeRequest(Body):
    tokens: Annotated[TokenIds, Field(max_length=limits.COUNTED_TOKENS)]


def tokenized(served: Served, request: TokenizeRequest, check_wanted: CheckWanted) -> str:
    """The reply as JSON, which for a long prompt takes too long to write on the event loop."""
    tokenizer = served.tokenizer
    if (request.prompt is None) == (request.messages is None):
        raise invalid("prompt", "Send either `prompt` or `messages`.")
    if request.prompt is None:
        start = tokenizer.encode("") if request.add_special_tokens else []
        tokens = start + chat_tokens(served, request.ask_for(request.chat()), check_wanted)
    else:
        check_text(tokenizer, request.prompt, most_counted(served))
        tokens = encode_raw(tokenizer, request.prompt, request.add_special_tokens is False)
    return Tokenized(
        count=len(tokens),
        max_model_len=served.max_context,
        tokens=tokens,
        token_strs=tokenizer.convert_ids_to_tokens(tokens) if request.return_token_strs else None,
    ).model_dump_json()


def detokenized(served: Served, request: DetokenizeRequest, _: CheckWanted) -> Detokenized:
    size = len(served.tokenizer)
    for index, token in enumerate(request.tokens):
        if token >= size:
            place = f"tokens[{index}]"
            raise invalid(
                place,
                f"{place} is {token!s:.30}, but the ids of {served.name} are 0 to {size - 1}. "
                "Use ids that /tokenize gave for this model.",
            )
    text = served.tokenizer.decode(request.tokens, clean_up_tokenization_spaces=False)
    return Detokenized(prompt=text)
