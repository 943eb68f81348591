"""The bodies of `/api/chat` and `/api/generate`, and their `Ask`."""

from abc import abstractmethod
from dataclasses import replace
from time import perf_counter
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, Field, PrivateAttr

from dflash2_mlx.chat.images import SentImage
from dflash2_mlx.chat.template import opening_messages
from dflash2_mlx.images.sources import SentData

from ... import limits
from ...ask import Ask, Chat, Object, RawPrompt
from ...errors import invalid, unsupported
from ...served import Served
from ...tool_use import ToolUse
from ..chat_completions import ChatTool
from ..choices import TopLogprobs
from ..fields import Body, Items, ReasoningFields, Refusals, Tools, refuse
from .options import REFUSED_OPTIONS, Options, keep_seconds
from .replies import ChatLine, GenerateLine, Line, OllamaReplies


class OllamaRequest(Body, ReasoningFields):
    stream: bool | None = Field(None, description="True by default")
    format: Literal["", "json"] | Object | None = Field(None, description="Or a JSON schema")
    options: Options | None = None
    keep_alive: float | str | None = Field(None, examples=["10m", 0, -1])
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    _arrived_at: float = PrivateAttr(default_factory=perf_counter)
    line: ClassVar[type[Line]]
    refusals: ClassVar[Refusals] = {"_debug_render_only": ([False], "Use /tokenize.")}

    @classmethod
    def parse(cls, sent: Object) -> Self:
        request = super().parse(sent)
        refuse(sent.get("options") or {}, REFUSED_OPTIONS, "options.")
        return request

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """Whether it only loads the model, or with a `keep_alive` of 0 unloads it."""

    @property
    def keep_seconds(self) -> float | None:
        return keep_seconds(self.keep_alive)

    def replies(self, served: Served) -> OllamaReplies:
        token_bytes = served.grammars.llg_tokenizer if self.logprobs else None
        return OllamaReplies(self.line, served.name, self._arrived_at, token_bytes)

    def _ask(self, prompt: Chat | list[RawPrompt], suffix: str = "") -> Ask:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs `logprobs: true`.")
        options = self.options or Options.model_validate({})
        schema = self.format if isinstance(self.format, dict) else None
        ask = self.ask_for(
            prompt,
            max_tokens=options.max_tokens,
            suffix=suffix,
            stop=options.stops,
            schema={"type": "object"} if self.format == "json" else schema,
            schema_field="format",
            top_logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )
        return replace(ask, tuning=options.over(self), streams=self.stream is not False)

    def _chat(self, messages: list[Object], tools: list[Object]) -> Chat:
        return Chat(messages, ToolUse.of(tools, "auto"), self.effort, self.variables(), self.budget)


class OllamaMessage(BaseModel):
    role: str = Field(examples=["system", "user", "assistant", "tool"])
    content: str | None = None
    thinking: str | None = None
    images: Items[str] | None = Field(None, description="In base64")
    tool_calls: Items[Object] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChatRequest(OllamaRequest):
    messages: Annotated[Items[OllamaMessage], Field(max_length=limits.MESSAGES)] | None = None
    tools: Tools[ChatTool] | None = None
    line = ChatLine

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def ask(self) -> Ask:
        return self._ask(self._chat(_history(self.messages or []), self.sent.get("tools") or []))


class GenerateRequest(OllamaRequest):
    prompt: str | None = None
    suffix: str | None = Field(None, description="The text after the reply")
    system: str | None = None
    images: Items[str] | None = Field(None, description="In base64")
    raw: bool | None = Field(None, description="True leaves out the chat template")
    line = GenerateLine
    refusals: ClassVar[Refusals] = {
        **OllamaRequest.refusals,
        "template": ([""], "Write the whole prompt yourself, and send `raw: true`."),
        "context": ([[]], "Send the conversation to /api/chat."),
    }

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def ask(self) -> Ask:
        if not (self.raw or self.suffix):
            question = {"role": "user", "content": _content("", self.prompt, self.images)}
            return self._ask(self._chat([*opening_messages(self.system or None), question], []))
        for name in ("system", "images", "think"):
            if getattr(self, name):
                remedy = "With `raw` or `suffix` there is no chat template. Drop one or the other."
                raise unsupported(name, remedy)
        return self._ask([self.prompt or ""], self.suffix or "")


def _history(sent: list[OllamaMessage]) -> list[Object]:
    """Most clients say whose a result is by the tool's name, which then serves as the call's id."""
    has_ids = any(message.tool_call_id for message in sent)
    return [
        {
            "role": message.role.lower(),
            "content": _content(f"messages[{index}].", message.content, message.images),
            "reasoning_content": message.thinking,
            "tool_calls": [call if has_ids else _named(call) for call in message.tool_calls or ()],
            "tool_call_id": message.tool_call_id or message.tool_name,
            "name": message.tool_name,
        }
        for index, message in enumerate(sent)
    ]


def _named(call: Object) -> Object:
    match call:
        case {"function": {"name": str(name)}}:
            return call | {"id": name}
    return call


def _content(place: str, text: str | None, images: list[str] | None) -> list[SentImage | str]:
    """The images come before the text, as Ollama puts them."""
    shown = [
        SentImage(f"{place}images[{index}]", SentData(data))
        for index, data in enumerate(images or ())
    ]
    return [*shown, text] if text else [*shown]
