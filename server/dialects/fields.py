"""What the bodies of all APIs share. A null is a field left out; unknown fields are accepted."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, Field, PrivateAttr, ValidationError

from dflash2_mlx.config import EFFORTS

from .. import limits
from ..ask import Ask, Chat, Object, RawPrompt, Tuning, Weights
from ..errors import invalid, unsupported

_Item = TypeVar("_Item")
_Model = TypeVar("_Model", bound=BaseModel)

Items = Annotated[list[_Item], Field(fail_fast=True)]
Tools = Annotated[list[_Item], Field(max_length=limits.TOOLS)]
Turns = Annotated[list[_Item], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
ToolName = Annotated[str, Field(min_length=1, max_length=256)]
Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
Stops = Annotated[list[Stop], Field(max_length=limits.STOP_STRINGS)]
Effort = Annotated[str, Field(json_schema_extra={"enum": list(EFFORTS)})]  # the template checks it
# For each option that cannot be honoured: the values that ask for nothing, and the remedy.
Refusals = Mapping[str, tuple[list[Any], str]]

Budget = Annotated[int, Field(ge=-1, description="Tokens of reasoning; -1 for any number")]
BUDGET_NAMES = ("thinking_budget", "thinking_token_budget", "reasoning_budget")


class Body(Tuning):
    model: str | None = Field(None, description="One of /v1/models; any other gets the default")
    adapters: str | None = Field(None, description="Only the loaded one")
    draft_model: str | None = Field(None, description="Only the loaded one")
    stream: bool | None = None
    store: bool | None = Field(None, description="False keeps the conversation off the disk")
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] | None = None
    _sent: Object = PrivateAttr()
    refusals: ClassVar[Refusals] = {}

    @classmethod
    def parse(cls, sent: Object) -> Self:
        refuse(sent, cls.refusals)
        body = validated(cls, sent)
        body._sent = sent
        return body

    @property
    def sent(self) -> Object:
        """The body as it was sent. Templates print tools whole, so their keys and order matter."""
        return self._sent

    @property
    def keep_seconds(self) -> float | None:
        """How long its model may then be idle. Only Ollama's requests say."""
        return None

    def ask_for(self, prompt: Chat | list[RawPrompt], **options: Any) -> Ask:
        """An `Ask` with what all bodies share, and with the `options` of one API."""
        return Ask(
            prompt,
            self,
            self.model,
            self.keep_seconds,
            streams=bool(self.stream),
            weights=Weights(self.adapters, self.draft_model),
            stored=self.store,
            in_memory_only=self.prompt_cache_retention in ("in_memory", "in-memory"),
            **options,
        )


def refuse(sent: Object, refusals: Refusals, place: str = "") -> None:
    for name, (harmless, remedy) in refusals.items():
        if sent.get(name) not in [None, *harmless]:
            raise unsupported(place + name, remedy)


def validated(kind: type[_Model], sent: Object) -> _Model:
    try:
        return kind.model_validate(sent)
    except ValidationError as error:
        raise invalid(*_explain(error, sent)) from None


def _explain(error: ValidationError, sent: Object) -> tuple[str, str]:
    """Describes the first bad field and its faults; a union gives one for each of its members."""
    faults = error.errors(include_url=False, include_input=False)
    field = faults[0]["loc"][0]
    found = [(_path(fault, sent), _reason(fault)) for fault in faults if fault["loc"][0] == field]
    path = max((path for path, _ in found), key=len)
    reasons = dict.fromkeys(reason for other, reason in found if other == path)
    return path, f"{path}: {', or: '.join(reasons)}."


def _reason(fault: Any) -> str:
    """Why a value was refused, in JSON's terms and without the names of our classes."""
    return re.sub(r"a valid dictionary( or instance of \w+)?", "an object", fault["msg"])


def _path(fault: Any, value: Any) -> str:
    """A field's place, such as `messages[2].content`, without pydantic's names of union members."""
    path = ""
    for step in fault["loc"]:
        if isinstance(value, list) and isinstance(step, int):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and step in value:
            path, value = f"{path}.{step}", value[step]
    if fault["type"] == "missing":
        path += f".{fault['loc'][-1]}"
    return path.removeprefix(".")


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
