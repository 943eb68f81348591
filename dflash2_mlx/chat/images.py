"""The images of one conversation, on their way from its messages to its prompt.

Messages are rewritten and reordered as text, so each image is a mark in that text until the
template gets it as a part.
"""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from ..errors import DFlashError
from ..images.sources import Inline, unusable

if TYPE_CHECKING:  # `dflash2 --help` imports this module, and must not wait for MLX
    from ..images.layout import Image
    from ..images.reader import ImageReader

MAX_IMAGES = 100
_TOO_MANY = f"A conversation holds at most {MAX_IMAGES} images. Start a new one."


@dataclass(frozen=True)
class SentImage:
    """A part of a message's content."""

    place: str  # as its sender would call it
    data: bytes | Inline

    @classmethod
    def of(cls, place: str, part: Any) -> "SentImage":
        """From an image part in the shape of any API."""
        match part:
            case (
                {"image_url": {"url": data}}
                | {"image_url": data}
                | {"source": {"data": data}}
                | {"source": {"url": data}}
                | {"image": data}
                | {"url": data}
            ):
                return cls(place, Inline(data))
        return cls(place, Inline(None))


class ConversationImages:
    def __init__(self, reader: "ImageReader", fault: str | None) -> None:
        """`fault` says why no image can be used, if none can."""
        self.left_out: list[str] = []  # the place, cause and remedy of each
        self._reader, self._fault = reader, fault
        self._images: list[Image] = []
        self._tried = 0
        self._name = uuid4().hex  # so that no message's own text passes for a mark
        self._marks = re.compile(rf"{self._name}:(\d+);")

    def mark(self, sent: SentImage, role: str, is_newest: bool) -> str | None:
        """The text that stands for the image, or None if it is left out.

        One that cannot be used is refused only in the newest question.
        """
        try:
            self._images.append(self._read(sent, role))
        except DFlashError as error:
            if is_newest:
                raise
            self.left_out.append(str(error))
            return None
        return f"{self._name}:{len(self._images) - 1};"

    def is_mark(self, text: str) -> bool:
        return text.startswith(self._name)

    def with_parts(self, message: dict[str, Any]) -> dict[str, Any]:
        """The message, with its content as a list of parts if it has an image."""
        first, *later = self._marks.split(message["content"])[::2]
        if not later:
            return message
        parts = [{"type": "text", "text": first}]
        for text in later:
            parts += [{"type": "image"}, {"type": "text", "text": text}]
        return message | {"content": [part for part in parts if part.get("text") != ""]}

    def in_order(self, messages: list[dict[str, Any]]) -> list["Image"]:
        """The images as these messages have them. Results may have changed places."""
        marks = (mark for each in messages for mark in self._marks.findall(each["content"]))
        return [self._images[int(mark)] for mark in marks]

    def _read(self, sent: SentImage, role: str) -> "Image":
        if self._fault:
            raise unusable(sent.place, self._fault)
        if role not in ("user", "tool"):
            raise unusable(sent.place, "Move it to a user's message or a tool's result.")
        # The earliest are the ones that stay, so that a prompt never changes behind its end.
        self._tried += 1
        if self._tried > MAX_IMAGES:
            raise unusable(sent.place, _TOO_MANY)
        return self._reader.read(sent.place, sent.data)
