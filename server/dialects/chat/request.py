"""A chat request's body, and its `Ask`."""

from typing import Literal

from pydantic import BaseModel, Field

from ... import limits
from ...ask import Ask, Chat, Object
from ...errors import invalid, unsupported
from ...served import Served
from ...tool_use import ToolUse
from ..choices import ChoicesRequest, TopLogprobs
from ..fields import Items, ToolName, Tools, Turns
from ..reasoning import ReasoningFields
from .replies import ChatReplies


class SentMessage(BaseModel):
    role: str = Field(examples=["system", "developer", "user", "assistant", "tool"])
    content: str | Items[Object | str] | None = None
    reasoning_content: str | None = None
    tool_calls: Items[Object] | None = None


class FunctionDefinition(BaseModel):
    name: ToolName
    description: str | None = None
    parameters: Object | None = None


class Tool(BaseModel):
    type: Literal["function"] | None = None
    function: FunctionDefinition


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(min_length=1, max_length=limits.TOOLS)


class AllowedToolsChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(ChoicesRequest, ReasoningFields):
    messages: Turns[SentMessage]
    tools: Tools[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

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
        if isinstance(choice, Tool):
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
