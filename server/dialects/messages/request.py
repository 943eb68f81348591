"""A Messages request's body, and its `Ask`."""

from typing import ClassVar, Literal, Self

from pydantic import BaseModel, Field

from dflash2_mlx.chat.unread import Unread

from ...ask import Ask, Chat, Object
from ...errors import ApiError
from ...served import Served
from ..fields import Body, ReasoningFields, Refusals, Stops, Tools, Turns
from ..passages import PassageKind
from .history import Content, Turn, TurnConfig, messages_of
from .replies import MessageReplies
from .tools import MessagesTool, MessagesToolChoice, Toolbox

_KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_SHORTEN = "Shorten the history in the client."


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    definition: Object = Field(alias="schema")


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None


class MessagesRequest(Body, ReasoningFields):
    messages: Turns[Turn]
    system: Content | None = None
    max_tokens: int | None = Field(None, ge=0, description="0 only fills the prefix cache")
    stop_sequences: Stops | None = None
    tools: Tools[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="The older output_config.format")
    refusals: ClassVar[Refusals] = {
        "compaction": ([], _SHORTEN),
        "container": ([], "This server runs no code. Leave it out."),
        "context_management": ([{}, {"edits": []}, _KEEP_ALL_THINKING], _SHORTEN),
        "mcp_servers": ([[]], "This server runs no tools. Connect to them from the client."),
    }

    @classmethod
    def parse(cls, sent: Object) -> Self:
        if sent.get("thread") is not None:
            # On this code, the SDK's tool runner goes on with whole histories.
            message = "thread is not supported. Send the whole history in each request."
            raise ApiError(400, "thread_unsupported_request", message, "thread")
        return super().parse(sent)

    def ask(self) -> Ask:
        toolbox, config = Toolbox(self.tools or []), self.output_config or OutputConfig()
        messages = messages_of(self.system, self.messages, toolbox, unread := Unread())
        configs = [config, *(turn.output_config for turn in self.messages)]
        efforts = [each.effort for each in configs if each and each.effort]
        chat = Chat(
            messages,
            toolbox.use(self.tool_choice),
            efforts[-1] if efforts else self.effort,
            self.variables(thinks_unasked=None if self.effort else False),
            self.budget,
            unread=unread.notes,
        )
        wanted = config.format or self.output_format
        return self.ask_for(
            chat,
            max_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences or ()),
            schema=wanted.definition if wanted else None,
            schema_field="output_config.format",
        )

    def replies(self, served: Served) -> MessageReplies:
        is_prefilled = self.messages[-1].role == "assistant"
        reasons_first = bool(self.thinks) and not is_prefilled
        first: PassageKind = "reasoning" if reasons_first else "text"
        return MessageReplies(served.name, first, served.max_context)
