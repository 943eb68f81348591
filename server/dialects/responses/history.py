"""Input items to messages. No item's id reaches them, so equal histories give equal prompts."""

from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from dflash2_mlx.chat.messages import Part, part_of
from dflash2_mlx.chat.unread import OtherPart, Unread

from ... import limits
from ...ask import Object
from ...errors import invalid
from ..passages import rejoined
from .tools import flat_name

_SYSTEM_ROLES = ("system", "developer")


@dataclass
class _Reply:
    """A run of the assistant's items, which the model wrote as one turn."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Object] = field(default_factory=list)

    @property
    def is_answer(self) -> bool:
        """Then more reasoning or text belongs to another reply."""
        return bool(self.texts) and not self.calls

    def message(self, with_reasoning: bool) -> Object:
        return {
            "role": "assistant",
            "content": rejoined(self.texts),
            "reasoning_content": rejoined(self.thoughts) if with_reasoning else "",
            "tool_calls": self.calls,
        }


_Turn = Object | _Reply


def messages_of(
    instructions: str | None,
    earlier: list[Object],
    items: list[Object],
    keeps_old_reasoning: bool,
    unread: Unread,
) -> list[Object]:
    """`earlier` is the stored history that the request's own `items` continue."""
    if len(earlier) + len(items) > limits.MESSAGES:
        raise invalid("input", f"The history has over {limits.MESSAGES:,} items. Shorten it.")
    turns: list[_Turn] = []
    for index, item in enumerate([*earlier, *items], -len(earlier)):
        _add(turns, f"input[{index}]", item, unread)
    if turns and isinstance(last := turns[-1], _Reply) and not (last.texts or last.calls):
        turns.pop()  # reasoning that led to nothing yet; without it, the prompt is a cached one
    if not (turns or instructions):
        raise invalid("input", "The input is empty. Send a string, or at least one message.")

    questions = [n for n, turn in enumerate(turns) if _role(turn) == "user"]
    first_kept = 0 if keeps_old_reasoning else max(questions, default=0)
    messages = [
        turn.message(index >= first_kept) if isinstance(turn, _Reply) else turn
        for index, turn in enumerate(turns)
    ]
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    system = rejoined([instructions or "", *(message["content"] for message in leading)])
    return ([{"role": "system", "content": system}] if system else []) + messages[len(leading) :]


def _add(turns: list[_Turn], where: str, item: Object, unread: Unread) -> None:
    match item | {"type": item.get("type") or "message"}:
        case {"type": "message", "role": "assistant"}:
            _reply(turns).texts.append(_text(f"{where}.content", item.get("content"), unread))
        case {"type": "message", "role": "user"}:
            content = _parts(f"{where}.content", item.get("content"))
            turns.append({"role": "user", "content": content})
        case {"type": "message", "role": role} if role in _SYSTEM_ROLES:
            text = _text(f"{where}.content", item.get("content"), unread)
            turns.append({"role": "system", "content": text})
        case {"type": "reasoning"}:
            name = "content" if item.get("content") else "summary"
            _reply(turns).thoughts.append(_text(f"{where}.{name}", item.get(name), unread))
        case {"type": "function_call" | "custom_tool_call" as kind}:
            is_freeform = kind == "custom_tool_call"
            function = {
                "name": flat_name(str(item.get("name") or ""), item.get("namespace")),
                "arguments": {"input": item.get("input")} if is_freeform else item.get("arguments"),
            }
            call = {"id": item.get("call_id"), "function": function}
            _reply(turns, may_follow_text=True).calls.append(call)
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            content = _parts(f"{where}.output", item.get("output"))
            turns.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
        case {"type": "message"}:
            roles = ", ".join(["user", "assistant", *_SYSTEM_ROLES])
            raise invalid(where, f"{where} needs a `type`, or as its `role` one of {roles}.")
        case _ if text := unread.text(OtherPart(where, item)):  # such as another agent's message
            turns.append({"role": "user", "content": text})


def _reply(turns: list[_Turn], may_follow_text: bool = False) -> _Reply:
    """The assistant's turn that the next item belongs to, which may be a new one."""
    last = turns[-1] if turns else None
    if not isinstance(last, _Reply) or (last.is_answer and not may_follow_text):
        turns.append(last := _Reply())
    return last


def _role(turn: _Turn) -> str:
    return "assistant" if isinstance(turn, _Reply) else turn["role"]


def _parts(where: str, content: Any) -> list[Part]:
    """A user's or a tool's content. What is not text stays, for the template to deal with."""
    return [_part(f"{where}[{index}]", part) for index, part in enumerate(_listed(content))]


def _part(where: str, part: Any) -> Part:
    match part:
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
    return part_of(where, part)


def _text(where: str, content: Any, unread: Unread) -> str:
    texts = []
    for index, part in enumerate(_listed(content)):
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case _ if text := unread.text(OtherPart(f"{where}[{index}]", part)):
                texts.append(text)
    return "\n".join(texts)


def _listed(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content or ""]
