"""A Responses request's body, and its `Ask`."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

from pydantic import BaseModel, Field

from dflash2_mlx.chat.unread import Unread
from dflash2_mlx.engine.job import Retention

from ...ask import Ask, Chat, Object
from ...errors import invalid, unsupported
from ...served import Served
from ..fields import Body, Items, ReasoningFields, ReasoningOptions, Refusals, Tools
from .history import messages_of
from .replies import ResponseReplies
from .stored import Store
from .tools import Functions, SentTool, ToolChoice, for_known_models_only

_NO_LOGPROBS = "Only /v1/chat/completions and /v1/completions give log-probabilities."
_TOOLS_ITEM = "additional_tools"
# What a response repeats of its request, and the value where the request has none.
_ECHOED: Object = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    definition: Object | None = Field(None, alias="schema")


class TextOptions(BaseModel):
    format: TextFormat | None = None


class ResponsesRequest(Body, ReasoningFields):
    input: str | Items[Object] | None = Field(None, examples=["Hello"])
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Tools[SentTool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    include: Items[str] | None = None
    metadata: Object | None = None
    refusals: ClassVar[Refusals] = {
        "background": ([False], "Wait for the response, or stream it."),
        "context_management": ([[]], "Shorten the history in the client."),
        "conversation": ([], "Send the history as `input`, or use previous_response_id."),
        "moderation": ([], "Leave it out."),
        "prompt": ([], "The server has no stored prompts. Send `instructions`."),
        "top_logprobs": ([0], _NO_LOGPROBS),
    }

    def answer_schema(self) -> Object | None:
        wanted = self.text and self.text.format
        if not wanted or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return {"type": "object"}
        if wanted.definition is None:
            raise invalid("text.format", "A text.format of json_schema needs `schema`.")
        return wanted.definition


@dataclass
class ResponsesTurn:
    """A request, with the history that it continues from the store."""

    store: Store
    request: ResponsesRequest

    def ask(self) -> Ask:
        request, reasoning = self.request, self.request.reasoning or ReasoningOptions()
        if "message.output_text.logprobs" in (request.include or ()):
            raise unsupported("include: message.output_text.logprobs", _NO_LOGPROBS)
        if request.tools is None and self._input and self._input[0].get("type") == _TOOLS_ITEM:
            raise for_known_models_only("input[0]", _TOOLS_ITEM)  # the request's tools, not history
        tools = self._functions.use(request.tool_choice, request.parallel_tool_calls is not False)
        messages = messages_of(
            request.instructions,
            self._earlier,
            self._input,
            keeps_old_reasoning=reasoning.context != "current_turn",
            unread=(unread := Unread()),
        )
        return request.ask_for(
            # After a broken stream, Codex sends the finished part of the reply as the last item.
            Chat(
                messages,
                tools,
                request.effort,
                request.variables(),
                request.budget,
                continues=False,
                unread=unread.notes,
            ),
            max_tokens=request.max_output_tokens,
            schema=request.answer_schema(),
            schema_field="text.format",
            retention=self._retention,
        )

    def replies(self, served: Served) -> ResponseReplies:
        sent = self.request.sent
        echo = {name: x if sent.get(name) is None else sent[name] for name, x in _ECHOED.items()}
        save = None
        if self.request.store is not False:
            save = self.store.saver(self._earlier + self._input, self._retention)
        return ResponseReplies(served.name, echo, self._functions, save)

    @cached_property
    def _functions(self) -> Functions:
        return Functions(self.request.tools or [])

    @cached_property
    def _retention(self) -> Retention:
        given = self.request.input
        items = given if isinstance(given, list) else []
        return self.store.retention(self.request.previous_response_id, items)

    @cached_property
    def _earlier(self) -> list[Object]:
        previous = self.request.previous_response_id
        return [] if previous is None else self.store.history(previous)

    @cached_property
    def _input(self) -> list[Object]:
        given = self.request.input
        if isinstance(given, str):
            return [{"role": "user", "content": given}]
        return [self.store.resolved(item) for item in given or []]
