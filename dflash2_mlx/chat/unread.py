"""The one rule for what a history holds and the model cannot be given as it is.

A client sends its history again with every turn, so a refusal would end the conversation for good.
Whatever names its `type`, of a kind that we know or not, becomes its text or is left out, and the
log says so. Only what a user has just attached is refused, as they can take it back.
"""

from typing import Any, NamedTuple

from ..errors import DFlashError, UnusableMedia

TEXT_KINDS = ("text", "input_text", "output_text")
_MEDIA = {"audio": "audio", "video": "video", "file": "file", "document": "file"}
_LONGEST_KIND = 60


class OtherPart(NamedTuple):
    """An item, a block or a part that is neither text nor an image."""

    place: str  # as its sender would call it
    sent: Any


class Unread:
    """Applies the rule to the items and parts of one request, and notes their kinds."""

    def __init__(self) -> None:
        self._notes: dict[str, None] = {}

    @property
    def notes(self) -> tuple[str, ...]:
        """For the log: what became of each kind."""
        return tuple(self._notes)

    def text(self, part: OtherPart) -> str:
        """The part's text; "" if it has none, and is left out."""
        kind, text = _kind(part), _text_in(part.sent)
        self._notes[f"{kind} read as text" if text else f"{kind} left out"] = None
        return text

    def text_or_line(self, part: OtherPart, is_just_sent: bool, is_alone: bool) -> str:
        """For a user's or a tool's part, of which the model should know that it is missing.

        `is_alone` says that its message has no text or image.
        """
        if text := self.text(part):
            return text
        kind = _kind(part)
        name = next((name for word, name in _MEDIA.items() if word in kind), None)
        # A part of a text's kind gets here if its `text` is missing or no string.
        if is_just_sent and name is None and (is_alone or kind in TEXT_KINDS):
            raise _not_text(part)
        # A client may add a part of a new kind to every question, which its user cannot prevent.
        if not is_just_sent or name is None:
            return left_out_line(name or "content")
        plural = "files" if name == "file" else name
        raise UnusableMedia(
            name,
            f"The model can be given text, but not {plural}. "
            f"Remove the {plural} from the newest user message.",
        )


def left_out_line(name: str) -> str:
    return f"[{name.capitalize()} left out: it cannot be given to this model.]"


def _kind(part: OtherPart) -> str:
    match part.sent:
        case {"type": str(kind)} if kind:
            return kind[:_LONGEST_KIND]
    raise _not_text(part)


def _text_in(value: Any) -> str:
    """Only `text` and `content` are read: other fields may hold ciphertext or a file's bytes."""
    match value:
        case str(text) | {"text": str(text)}:
            return text
        case {"type": str(kind)} if any(word in kind for word in (*_MEDIA, "image", "encrypted")):
            return ""
        case {"content": content}:
            return _text_in(content)
        case list():
            return "\n".join(filter(None, map(_text_in, value)))
    return ""


def _not_text(part: OtherPart) -> DFlashError:
    return DFlashError(
        f"{part.place} is not text: {part.sent!r:.60}. "
        "Send a string, or parts with a `type` and a `text`."
    )
