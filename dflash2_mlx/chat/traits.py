"""What a chat template can write, found by giving it small conversations."""

import json
from dataclasses import dataclass
from typing import Any, Protocol

from .calls import plain_tools
from .messages import REASONING_NAMES, Message
from .reading.call_format import CallFormat, JsonFormat, instructed_format, rendered_format

MARK = "zq7mark"  # in no template's own text


class Probe(Protocol):
    """Renders messages, and gives "" where the template raises."""

    def __call__(self, messages: list[Message], **variables: Any) -> str: ...


QUESTION = {"role": "user", "content": "Why?"}
_ANSWER = {"role": "assistant", "content": "Because."}
_SYSTEM = {"role": "system", "content": MARK}
_STRAY_RESULT = {"role": "tool", "name": "tool", "tool_call_id": "call00000", "content": MARK}
_ARGUMENTS = {"key": "value"}
_TOOL_NAME = "zq7tool"
_TOOLS = plain_tools([{"function": {"name": _TOOL_NAME}}])
_CHOICE = {"type": "object", "properties": {"n": {"type": "integer", "enum": [1], "default": 1}}}
_CHOICE_TOOLS = plain_tools([{"function": {"name": _TOOL_NAME, "parameters": _CHOICE}}])


@dataclass(frozen=True)
class Traits:
    system: bool
    late_system: bool  # in its place, and with no change to the turns before it
    no_user: bool
    adjacent_users: bool
    last_reasoning: bool
    tools: bool
    any_default: bool  # of a parameter with `enum` or `oneOf`, and not only a string
    calls: bool
    asked_format: JsonFormat | None  # of calls, if its instructions give an example
    parallel_calls: bool
    stray_results: bool  # which follow no call
    arguments_as_text: bool  # which keeps the model's own spelling of them
    long_call_ids: bool
    text_and_reasoning_with_calls: bool

    @classmethod
    def of(cls, probe: Probe) -> "Traits":
        has_tools = shows_tools(probe)
        offered: dict[str, Any] = {"tools": _TOOLS} if has_tools else {}
        as_text = _takes_arguments_as_text(probe, offered)

        def writes_calls(*names: str, call_id: str = "call0000", **fields: str) -> bool:
            arguments = json.dumps(_ARGUMENTS) if as_text else _ARGUMENTS
            return MARK in probe(
                _round_of_calls(list(names), arguments, call_id, fields), **offered
            )

        reasoning = dict.fromkeys(REASONING_NAMES, MARK)
        thoughts = dict.fromkeys(REASONING_NAMES, "Hm.")
        return cls(
            system=MARK in probe([_SYSTEM, QUESTION]),
            late_system=_writes_late_system(probe, offered),
            no_user=MARK in probe([_SYSTEM], **offered),
            adjacent_users=bool(probe([QUESTION, QUESTION])),
            last_reasoning=MARK in probe([QUESTION, _ANSWER | reasoning]),
            tools=has_tools,
            any_default=bool(probe([QUESTION], tools=_CHOICE_TOOLS)),
            calls=writes_calls(MARK),
            asked_format=_asked_format(probe),
            parallel_calls=writes_calls("first", MARK),
            stray_results=MARK in probe([QUESTION, _ANSWER, _STRAY_RESULT], **offered),
            arguments_as_text=as_text,
            long_call_ids=writes_calls(MARK, call_id="call_" + "0" * 24),
            text_and_reasoning_with_calls=writes_calls(MARK, content="Wait.", **thoughts),
        )


def shows_tools(probe: Probe) -> bool:
    return _TOOL_NAME in probe([QUESTION], tools=_TOOLS)


def shown_format(probe: Probe) -> CallFormat | None:
    """The format in which the template writes an earlier call, or else the one that it asks for."""
    offered = {"tools": _TOOLS}
    arguments = json.dumps(_ARGUMENTS) if _takes_arguments_as_text(probe, offered) else _ARGUMENTS
    called = probe(_round_of_calls([MARK], arguments)[:2], **offered)
    # The call is what stands in the place of an answer.
    head, _, tail = probe([QUESTION, _ANSWER], **offered).partition(_ANSWER["content"])
    while not called.startswith(head):  # as when only an answer has empty reasoning before it
        head = head[: head.rfind("\n", 0, -1) + 1]
    text = called.removeprefix(head).removesuffix(tail)
    return rendered_format(text, MARK, _ARGUMENTS) or _asked_format(probe)


def _asked_format(probe: Probe) -> JsonFormat | None:
    return instructed_format(probe([QUESTION], tools=_TOOLS), _TOOL_NAME)


def _writes_late_system(probe: Probe, offered: dict[str, Any]) -> bool:
    before = probe([QUESTION], **offered).partition(QUESTION["content"])[0]
    after = probe([QUESTION, _ANSWER, _SYSTEM, QUESTION], **offered)
    added = after.removeprefix(before)
    return after.startswith(before) and MARK in added and _TOOL_NAME not in added


def _takes_arguments_as_text(probe: Probe, offered: dict[str, Any]) -> bool:
    """Whether a call's arguments may be given as a JSON string.

    Gemma's template takes a string too, but then writes a call in another form.
    """
    from_text = probe(_round_of_calls([MARK], json.dumps(_ARGUMENTS)), **offered)
    from_mapping = probe(_round_of_calls([MARK], _ARGUMENTS), **offered)
    return MARK in from_text and from_mapping in (from_text, "")


def _round_of_calls(
    names: list[str], arguments: Any, call_id: str = "call0000", fields: Message | None = None
) -> list[Message]:
    calls: list[dict] = [
        {
            "id": f"{call_id}{n}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        for n, name in enumerate(names)
    ]
    asked = {"role": "assistant", "content": "", "tool_calls": calls, **(fields or {})}
    result = {"role": "tool", "name": "tool", "content": "Done."}
    return [QUESTION, asked, *(result | {"tool_call_id": call["id"]} for call in calls)]
