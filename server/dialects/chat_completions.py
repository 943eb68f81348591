"""OpenAI's `/v1/chat/completions`: its body to an `Ask`, and pieces to its wire.

A field of the wire that was not set is left out.
"""

from collections.abc import Iterator
from itertools import groupby
from secrets import token_hex
from typing import ClassVar, Literal

from llguidance import LLTokenizer
from pydantic import BaseModel, Field

from dflash2_mlx.chat.events import (
    Event,
    Reasoning,
    Text,
    ToolArguments,
    ToolCall,
    assistant_message,
)
from dflash2_mlx.engine.job import Emitted

from .. import limits
from ..ask import Ask, Chat, Object
from ..errors import invalid, unsupported
from ..reply import FinishReason, Piece
from ..served import Served
from ..tool_use import ToolUse
from .choices import ChoicesReplies, ChoicesRequest, Reply, TopLogprobs, finite_logprob
from .fields import Items, ReasoningFields, Refusals, ToolName, Tools, Turns


class Alternative(BaseModel):
    token: str
    bytes: list[int]
    logprob: float


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]


class Function(BaseModel):
    name: str = ""
    arguments: str


class ChatCall(BaseModel):
    id: str
    type: Literal["function"]
    function: Function


class ChatMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = ""
    tool_calls: list[ChatCall] = []


class ChatChoice(BaseModel):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class CallDelta(BaseModel):
    index: int
    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Delta(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str = ""
    reasoning_content: str = ""
    tool_calls: list[CallDelta] = []


class DeltaChoice(BaseModel):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChatCompletion(Reply):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatChunk(Reply):
    object: Literal["chat.completion.chunk"]
    choices: list[DeltaChoice]


class ChatReplies(ChoicesReplies[DeltaChoice]):
    def __init__(
        self, model: str, request: ChoicesRequest, token_bytes: LLTokenizer | None
    ) -> None:
        """`token_bytes` is None unless log-probabilities were asked for."""
        super().__init__("chatcmpl", model, request)
        self._n, self._token_bytes = request.n or 1, token_bytes

    def _whole(self, choices: list[Piece]) -> ChatCompletion:
        return ChatCompletion(
            **self._head,
            object="chat.completion",
            choices=[
                ChatChoice(
                    index=piece.choice,
                    message=_message(piece.events),
                    logprobs=self._logprobs(piece.scored),
                    finish_reason=piece.finish_reason,
                )
                for piece in choices
            ],
        )

    def _chunk(self, *choices: DeltaChoice) -> ChatChunk:
        return ChatChunk(**self._head, object="chat.completion.chunk", choices=list(choices))

    def _first_steps(self) -> Iterator[DeltaChoice]:
        delta = Delta(role="assistant", content="")
        for index in range(self._n):
            yield DeltaChoice(index=index, delta=delta, logprobs=None, finish_reason=None)

    def _steps(self, piece: Piece) -> Iterator[DeltaChoice]:
        """One kind of delta to a step, and the finish in its own: clients read only one."""
        steps = [(delta, None) for delta in _deltas(piece.events)]
        finish = [(Delta(), piece.finish_reason)] if piece.finish_reason else []
        logprobs = self._logprobs(piece.scored) if piece.scored else None
        for delta, end in [*steps, *finish]:
            yield DeltaChoice(index=piece.choice, delta=delta, logprobs=logprobs, finish_reason=end)
            logprobs = None

    def _logprobs(self, tokens: list[Emitted]) -> ChatLogprobs | None:
        if (token_bytes := self._token_bytes) is None:
            return None
        return ChatLogprobs(content=[token_logprob(token_bytes, token) for token in tokens])


def token_logprob(token_bytes: LLTokenizer, token: Emitted) -> TokenLogprob:
    def alternative(token: int, logprob: float | None) -> Alternative:
        data = token_bytes.decode_bytes([token])
        text = data.decode(errors="backslashreplace")
        return Alternative(token=text, bytes=list(data), logprob=finite_logprob(logprob))

    others = [alternative(*other) for other in token.top_logprobs]
    return TokenLogprob(**dict(alternative(token.id, token.logprob)), top_logprobs=others)


def _message(events: list[Event]) -> ChatMessage:
    fields = assistant_message(events)
    for call in fields.get("tool_calls", ()):
        call["id"] = _call_id()
    return ChatMessage.model_validate(fields)


def _deltas(events: list[Event]) -> Iterator[Delta]:
    for _, group in groupby(events, _kind):
        run = list(group)
        text = "".join(event.text for event in run if not isinstance(event, ToolCall))
        match run[0]:
            case Reasoning():
                yield Delta(reasoning_content=text)
            case Text():
                yield Delta(content=text)
            case ToolCall(index, name):
                function = Function(name=name, arguments=text)
                call = CallDelta(index=index, id=_call_id(), type="function", function=function)
                yield Delta(tool_calls=[call])
            case ToolArguments(index):
                yield Delta(tool_calls=[CallDelta(index=index, function=Function(arguments=text))])


def _kind(event: Event) -> object:
    return event.index if isinstance(event, ToolCall | ToolArguments) else type(event)


def _call_id() -> str:
    return f"call_{token_hex(12)}"


class SentMessage(BaseModel):
    role: str = Field(examples=["system", "developer", "user", "assistant", "tool"])
    content: str | Items[Object | str] | None = None
    reasoning_content: str | None = None
    tool_calls: Items[Object] | None = None


class FunctionDefinition(BaseModel):
    name: ToolName
    description: str | None = None
    parameters: Object | None = None


class ChatTool(BaseModel):
    type: Literal["function"] | None = None
    function: FunctionDefinition


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[ChatTool] = Field(min_length=1, max_length=limits.TOOLS)


class AllowedToolsChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(ChoicesRequest, ReasoningFields):
    messages: Turns[SentMessage]
    tools: Tools[ChatTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ChatTool | AllowedToolsChoice | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    refusals: ClassVar[Refusals] = {
        **ChoicesRequest.refusals,
        "suffix": ([""], "Use /v1/completions."),
    }

    def ask(self) -> Ask:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs `logprobs: true`.")
        self._check_continuation()
        messages, tools = self.sent["messages"], self._tool_use()
        chat = Chat(messages, tools, self.effort, self.variables(), self.budget)
        return self._ask(chat, (self.top_logprobs or 0) if self.logprobs else None)

    def replies(self, served: Served) -> ChatReplies:
        token_bytes = served.grammars.llg_tokenizer if self.logprobs else None
        return ChatReplies(served.name, self, token_bytes)

    def _tool_use(self) -> ToolUse:
        tools, choice = self.sent.get("tools") or [], self.tool_choice
        parallel = self.parallel_tool_calls is not False
        if isinstance(choice, ChatTool):
            return ToolUse.of(tools, "required", [choice.function.name], parallel=False)
        if isinstance(choice, AllowedToolsChoice):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return ToolUse.of(tools, choice.allowed_tools.mode, names, parallel)
        return ToolUse.of(tools, choice or "auto", parallel=parallel)

    def _check_continuation(self) -> None:
        """Refuses vLLM's switches, unless they say what the last message implies."""
        continues = self.messages[-1].role == "assistant"
        implied = {"continue_final_message": continues, "add_generation_prompt": not continues}
        rule = "The last message is continued if it is the assistant's, and otherwise answered."
        for name, value in implied.items():
            if getattr(self, name) not in (None, value):
                raise unsupported(name, f"{rule} Leave it out.")
