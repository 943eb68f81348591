"""Messages as clients send them, brought to one shape."""

from itertools import pairwise
from typing import Any

from ..errors import DFlashError
from .calls import plain_call, results_in_call_order
from .images import ConversationImages, SentImage

# Its `content` is a string, with a mark for each image. An assistant's may have `reasoning_content`
# and `tool_calls`; a tool's has the `name` and `tool_call_id` of its call.
Message = dict[str, Any]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")
_MEDIA = {"audio": "audio", "video": "video", "file": "files"}


def plain_messages(
    messages: list[dict],
    think_markers: tuple[str, str] | None,
    images: ConversationImages,
) -> list[Message]:
    if not messages:
        raise DFlashError("The conversation is empty. Send at least one message.")
    roles = [_role(f"messages[{index}]", sent) for index, sent in enumerate(messages)]
    newest = _newest_question(roles)
    plain: list[Message] = []
    for index, (role, sent) in enumerate(zip(roles, messages, strict=True)):
        where = f"messages[{index}]"
        if role == "assistant":
            sent = _reasoning_parts_moved(where, sent, images)
        message: Message = {
            "role": role,
            "content": _text(where, sent, images, role, index == newest),
        }
        if role == "assistant":
            if reasoning := _reasoning(where, sent):
                message["reasoning_content"] = reasoning
            elif think_markers:
                message |= _split(message["content"], *think_markers, index == len(messages) - 1)
            if calls := _calls(where, sent):
                message["tool_calls"] = calls
        elif role == "tool":
            call_id, name = str(sent.get("tool_call_id") or ""), sent.get("name") or "tool"
            message |= {"tool_call_id": call_id, "name": name}
        elif sent.get("name"):
            message["name"] = sent["name"]
        plain.append(message)
    return results_in_call_order(plain)


def _newest_question(roles: list[str]) -> int | None:
    """The place of the last user message, unless the assistant has already replied to it."""
    for index in reversed(range(len(roles))):
        if roles[index] == "user":
            return index
        if roles[index] == "assistant" and index < len(roles) - 1:
            break
    return None


def _role(where: str, sent: dict) -> str:
    role = sent.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise DFlashError(f"{where} has the role {role!r:.60}. Use one of {', '.join(_ROLES)}.")
    return _ROLES[role]


def _reasoning_parts_moved(where: str, sent: dict, images: ConversationImages) -> dict:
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
        sent = sent | {
            "reasoning_content": _text(where, {"content": thoughts}, images, "assistant")
        }
    return sent | {"content": others}


def _text(
    where: str, sent: dict, images: ConversationImages, role: str, is_newest: bool = False
) -> str:
    """A message's text. Media that cannot be used are refused in the newest question, which its
    user can take back.

    Clients send the rest again with every turn, so there a line stands for each.
    """
    texts = [
        (images.mark(part, role, is_newest) or _left_out("image"))
        if isinstance(part, SentImage)
        else _part_text(where, part, is_newest)
        for part in _parts(where, sent)
    ]
    # Each text starts a line, but templates write nothing between an image and its neighbours.
    joined = texts[:1]
    for before, text in pairwise(texts):
        joined.append(text if images.is_mark(before) or images.is_mark(text) else f"\n{text}")
    return "".join(joined)


def _parts(where: str, sent: dict) -> list[Any]:
    """The content's parts, and the media that some clients put beside it."""
    parts = []
    for index, part in enumerate(_listed(sent.get("content") or sent.get("refusal"))):
        is_image = isinstance(part, dict) and "image" in str(part.get("type"))
        parts.append(SentImage.of(f"{where}.content[{index}]", part) if is_image else part)
    for index, data in enumerate(_listed(sent.get("images"))):
        place = f"{where}.images[{index}]"
        parts.append(SentImage.of(place, data if isinstance(data, dict) else {"url": data}))
    return [*parts, {"type": "audio"}] if sent.get("audio") else parts


def _listed(value: Any) -> list[Any]:
    if not value:
        return []
    return value if isinstance(value, list) else [value]


def _left_out(media: str) -> str:
    return f"[{media.capitalize()} left out: it cannot be given to this model.]"


def _part_text(where: str, part: Any, is_newest: bool) -> str:
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": str(kind)} if media := next((m for m in _MEDIA if m in kind), None):
            if is_newest:
                raise DFlashError(
                    f"The model can be given text, but not {_MEDIA[media]}. "
                    f"Remove the {_MEDIA[media]} from the newest user message."
                )
            return _left_out(media)
    raise DFlashError(
        f"{where} has content that is not text: {part!r:.60}. "
        'Send a string, or parts like {"type": "text", "text": "..."}.'
    )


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


def _calls(where: str, sent: dict) -> list[dict]:
    calls = sent.get("tool_calls") or []
    if not calls and sent.get("function_call"):
        calls = [{"function": sent["function_call"]}]
    if not isinstance(calls, list):
        raise DFlashError(f"{where}.tool_calls must be a list, not {calls!r:.60}.")
    return [plain_call(f"{where}.tool_calls[{index}]", call) for index, call in enumerate(calls)]
