"""The ways in which clients switch reasoning and give it a budget. Each chat route takes all."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from ..ask import Object
from .fields import Effort

Budget = Annotated[int, Field(ge=-1, description="Tokens of reasoning; -1 for any number")]
BUDGET_NAMES = ("thinking_budget", "thinking_token_budget", "reasoning_budget")


class ReasoningOptions(BaseModel):
    """OpenAI's `reasoning`, with what OpenRouter adds to it."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class Thinking(BaseModel):
    """Anthropic's `thinking`."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    budget_tokens: Budget | None = None


class ReasoningFields(BaseModel):
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions | None = None
    thinking: Thinking | bool | None = None
    think: bool | Effort | None = Field(None, description="Ollama's switch, or an effort")
    enable_thinking: bool | None = None
    thinking_budget: Budget | None = None
    thinking_token_budget: Budget | None = None
    reasoning_budget: Budget | None = None
    chat_template_kwargs: Object | None = None

    @property
    def effort(self) -> str | None:
        level = self.think if isinstance(self.think, str) else None
        return self.reasoning_effort or self._reasoning.effort or level

    @property
    def thinks(self) -> bool | None:
        """None if the request does not say."""
        thinking = self.thinking
        if isinstance(thinking, Thinking):
            says_nothing = thinking.type is None and thinking.budget_tokens is None
            thinking = None if says_nothing else thinking.type != "disabled"
        switches = [self.enable_thinking, self._reasoning.enabled, thinking, self.think]
        return next((switch for switch in switches if isinstance(switch, bool)), None)

    @property
    def budget(self) -> int | None:
        """The smallest that the request names; -1 if it only lifts the server's."""
        in_template = (self.chat_template_kwargs or {}).get("thinking_budget")
        given = [
            *(getattr(self, name) for name in BUDGET_NAMES),
            self._reasoning.max_tokens,
            self.thinking.budget_tokens if isinstance(self.thinking, Thinking) else None,
            in_template if isinstance(in_template, int) else None,
        ]
        budgets = [budget for budget in given if budget is not None]
        return min((budget for budget in budgets if budget >= 0), default=-1) if budgets else None

    def variables(self, thinks_unasked: bool | None = None) -> Object:
        """The template's. One that is None is left out."""
        thinks = thinks_unasked if self.thinks is None else self.thinks
        return {"enable_thinking": thinks} | (self.chat_template_kwargs or {})

    @property
    def _reasoning(self) -> ReasoningOptions:
        return self.reasoning or ReasoningOptions()
