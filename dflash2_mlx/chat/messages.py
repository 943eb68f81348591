"""Messages as clients send them, brought to one shape."""

from typing import Any

from ..errors import DFlashError
from .calls import plain_call, results_in_call_order
from .images import ConversationImages, SentImage, Standing
from .unread import TEXT_KINDS, OtherPart, Unread

# Its `content` is a string, with a mark for each image. An assistant's may have `reasoning_content`
# and `tool_calls`; a tool's has the `name` and `tool_call_id` of its call.
Message = dict[str, Any]
Part = str | SentImage | OtherPart

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")


def plain_messages(
    messages: list[dict],
    think_markers: tuple[str, str] | None,
    images: ConversationImages,
    unread: Unread,
) -> list[Message]:
    if not messages:
        raise DFlashError("The conversation is empty. Send at least one message.")
    roles = [_role(f"messages[{index}]", sent) for index, sent in enumerate(messages)]
    unanswered = _unanswered(roles)
    newest = _newest_question(roles, unanswered)
    plain: list[Message] = []
    for index, (role, sent) in enumerate(zip(roles, messages, strict=True)):
        where = f"messages[{index}]"
        if role == "assistant":
            sent = _reasoning_parts_moved(where, sent, images, unread)
        standing = Standing(role, index in unanswered, index == newest)
        message: Message = {"role": role, "content": _text(where, sent, images, unread, standing)}
        if role == "assistant":
            if reasoning := _reasoning(where, sent):
                message["reasoning_content"] = reasoning
            elif think_markers:
                message |= _split(message["content"], *think_markers, index == len(messages) - 1)
            if calls := _calls(where, sent, unread):
                message["tool_calls"] = calls
        elif role == "tool":
            call_id, name = str(sent.get("tool_call_id") or ""), sent.get("name") or "tool"
            message |= {"tool_call_id": call_id, "name": name}
        elif sent.get("name"):
            message["name"] = sent["name"]
        plain.append(message)
    return results_in_call_order(plain)


def part_of(place: str, sent: Any) -> Part:
    """One part of a message's content, from the shape of any API."""
    match sent:
        case str() | SentImage() | OtherPart():
            return sent
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": kind, "text": str(text)} if kind in TEXT_KINDS:
            return text
        case {"type": str(kind)} if "image" in kind:
            return SentImage.of(place, sent)
    return OtherPart(place, sent)


def _unanswered(roles: list[str]) -> range:
    """The places of the messages since the last reply. One that a client has begun is none."""
    replies = [index for index, role in enumerate(roles[:-1]) if role == "assistant"]
    return range(max(replies, default=-1) + 1, len(roles))


def _newest_question(roles: list[str], unanswered: range) -> int | None:
    """The place of the message that a user has just sent, if there is one.

    In a tool loop there is none: agents move what a tool returned to a user message after it.
    """
    if any(roles[index] == "tool" for index in unanswered):
        return None
    return max((index for index in unanswered if roles[index] == "user"), default=None)


def _role(where: str, sent: dict) -> str:
    role = sent.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise DFlashError(f"{where} has the role {role!r:.60}. Use one of {', '.join(_ROLES)}.")
    return _ROLES[role]


def _reasoning_parts_moved(
    where: str, sent: dict, images: ConversationImages, unread: Unread
) -> dict:
    """Moves the content's reasoning parts to their own field, unless the client has filled one."""
    if not isinstance(sent.get("content"), list):
        return sent
    thoughts: list[Any] = []
    others = []
    for part in sent["content"]:
        match part:
            case {"type": "reasoning" | "thinking" as kind}:
                text = part.get("text") or part.get(kind) or ""  # none if it was encrypted
                thoughts += text if isinstance(text, list) else [text]
            case _:
                others.append(part)
    if thoughts and not any(map(sent.get, REASONING_NAMES)):
        text = _text(where, {"content": thoughts}, images, unread, Standing("assistant"))
        sent = sent | {"reasoning_content": text}
    return sent | {"content": others}


def _text(
    where: str, sent: dict, images: ConversationImages, unread: Unread, standing: Standing
) -> str:
    """A message's text, with a mark for each image. Other parts follow the rule of `Unread`."""
    texts, parts = [], _parts(where, sent)
    is_alone = all(isinstance(part, OtherPart) for part in parts)
    for part in parts:
        match part:
            case SentImage():
                texts.append(images.mark(part, standing))
            case str():
                texts.append(part)
            case _ if standing.role in ("user", "tool"):
                texts.append(unread.text_or_line(part, standing.is_just_sent, is_alone))
            case _ if text := unread.text(part):
                texts.append(text)
    return images.joined(texts)


def _parts(where: str, sent: dict) -> list[Part]:
    """The content's parts, and the media that some clients put beside it."""
    content = _listed(sent.get("content") or sent.get("refusal"))
    parts = [part_of(f"{where}.content[{index}]", part) for index, part in enumerate(content)]
    for index, data in enumerate(_listed(sent.get("images"))):
        place = f"{where}.images[{index}]"
        parts.append(SentImage.of(place, data if isinstance(data, dict) else {"url": data}))
    if sent.get("audio"):
        parts.append(OtherPart(f"{where}.audio", {"type": "audio"}))
    return parts


def _listed(value: Any) -> list[Any]:
    if not value:
        return []
    return value if isinstance(value, list) else [value]


def _reasoning(where: str, sent: dict) -> str:
    reasoning = next(filter(None, map(sent.get, REASONING_NAMES)), "")
    if not isinstance(reasoning, str):
        raise DFlashError(f"The reasoning of {where} must be a string, not {reasoning!r:.60}.")
    return reasoning


def _split(content: str, start: str, end: str, may_be_open: bool) -> Message:
    """Parts an assistant's text into reasoning and answer.

    Templates want reasoning in a field of its own, and write its markers themselves.
    """
    reasoning, closed, answer = content.removeprefix(start).partition(end)
    if not content.startswith(start) or not (closed or may_be_open):
        return {}
    return {"reasoning_content": reasoning.strip("\n"), "content": answer.lstrip("\n")}


def _calls(where: str, sent: dict, unread: Unread) -> list[dict]:
    calls = sent.get("tool_calls") or []
    if not calls and sent.get("function_call"):
        calls = [{"function": sent["function_call"]}]
    if not isinstance(calls, list):
        raise DFlashError(f"{where}.tool_calls must be a list, not {calls!r:.60}.")
    plain = []
    for index, call in enumerate(calls):
        place = f"{where}.tool_calls[{index}]"
        match call:
            case {"type": "custom", "custom": dict(custom)}:  # a freeform tool's
                function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
                call = call | {"function": function}
            case {"type": str(kind)} if kind != "function" and "function" not in call:
                unread.text(OtherPart(place, {"type": kind}))
                call = call | {"function": {"name": kind}}  # so that its result still has a call
        plain.append(plain_call(place, call))
    return plain
