"""What the bodies of all APIs share. A null is a field left out; unknown fields are accepted."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, PrivateAttr, ValidationError

from dflash2_mlx.chat.effort import EFFORTS

from .. import limits
from ..ask import Ask, Chat, Object, RawPrompt, Tuning, Weights
from ..errors import invalid, unsupported

_Item = TypeVar("_Item")

Items = Annotated[list[_Item], Field(fail_fast=True)]
Tools = Annotated[list[_Item], Field(max_length=limits.TOOLS)]
Turns = Annotated[list[_Item], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
ToolName = Annotated[str, Field(min_length=1, max_length=256)]
Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
Stops = Annotated[list[Stop], Field(max_length=limits.STOP_STRINGS)]
Effort = Annotated[str, Field(json_schema_extra={"enum": list(EFFORTS)})]  # the template checks it
# For each option that cannot be honoured: the values that ask for nothing, and the remedy.
Refusals = Mapping[str, tuple[list[Any], str]]


class Body(Tuning):
    model: str | None = Field(None, description="Any name is served by the loaded model")
    adapters: str | None = Field(None, description="Only the loaded one")
    draft_model: str | None = Field(None, description="Only the loaded one")
    stream: bool | None = None
    store: bool | None = Field(None, description="False keeps the conversation off the disk")
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] | None = None
    _sent: Object = PrivateAttr()
    refusals: ClassVar[Refusals] = {}

    @classmethod
    def parse(cls, sent: Object) -> Self:
        for name, (harmless, remedy) in cls.refusals.items():
            if sent.get(name) not in [None, *harmless]:
                raise unsupported(name, remedy)
        try:
            body = cls.model_validate(sent)
        except ValidationError as error:
            raise invalid(*_explain(error, sent)) from None
        body._sent = sent
        return body

    @property
    def sent(self) -> Object:
        """The body as it was sent. Templates print tools whole, so their keys and order matter."""
        return self._sent

    def ask_for(self, prompt: Chat | list[RawPrompt], **options: Any) -> Ask:
        """An `Ask` with what all bodies share, and with the `options` of one API."""
        return Ask(
            prompt,
            self,
            streams=bool(self.stream),
            weights=Weights(self.adapters, self.draft_model),
            stored=self.store,
            in_memory_only=self.prompt_cache_retention in ("in_memory", "in-memory"),
            **options,
        )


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
