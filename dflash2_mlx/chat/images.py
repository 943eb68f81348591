"""The images of one conversation, on their way from its messages to its prompt.

Messages are rewritten and reordered as text, so each image is a mark in that text until the
template gets it as a part.

Where not all can stay, the oldest are left out. That changes the prompt from there on, so they go
in steps, which depend on the earlier images alone: the turns between two steps share a prefix.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import uuid4

from ..errors import DFlashError
from ..images.sources import SentData, file_bytes, unusable
from .unread import left_out_line

if TYPE_CHECKING:  # `dflash2 --help` imports this module, and must not wait for MLX
    from ..images.layout import Image
    from ..images.reader import ImageReader

MAX_IMAGES, IMAGES_A_STEP = 100, 20
LEFT_OUT_LINE = left_out_line("image")
# An eighth of the context is a step, and is also kept free for the reply, up to this many tokens.
_SHARES, _REPLY_TOKENS = 8, 4096
_TOO_MANY = f"The model is given the latest {MAX_IMAGES} at most. Send it again if it is needed."
_NO_ROOM = "The context has no room for it. Send it again if it is needed."


@dataclass(frozen=True)
class SentImage:
    """A part of a message's content."""

    place: str  # as its sender would call it
    data: bytes | SentData
    detail: str = "auto"

    @classmethod
    def of(cls, place: str, part: Any) -> "SentImage":
        """From an image part in the shape of any API."""
        match part:
            case {"image_url": {"detail": str(detail)}} | {"detail": str(detail)}:
                pass
            case _:
                detail = cls.detail
        match part:
            case (
                {"image_url": {"url": data}}
                | {"image_url": data}
                | {"source": {"data": data}}
                | {"source": {"url": data}}
                | {"image": data}
                | {"url": data}
            ):
                return cls(place, SentData(data), detail)
        return cls(place, SentData(None))


class Standing(NamedTuple):
    """Where a message stands in its conversation."""

    role: str
    is_unanswered: bool = False  # no reply follows it
    is_just_sent: bool = False  # by a user, who can take it back


class ConversationImages:
    """Images are numbered in the order in which they are marked."""

    def __init__(
        self, reader: "ImageReader", fault: str | None, check_wanted: Callable[[], None]
    ) -> None:
        """`fault` says why no image can be used, if none can."""
        self._reader, self._fault, self._check_wanted = reader, fault, check_wanted
        self._sent: list[tuple[SentImage, Standing]] = []
        self._kept: dict[int, Image] = {}
        self._left_out: dict[int, str] = {}
        self._name = uuid4().hex  # so that no message's own text passes for a mark
        self._marks = re.compile(rf"{self._name}:(\d+);")

    @property
    def left_out(self) -> tuple[str, ...]:
        """The place, cause and remedy of each."""
        return tuple(reason for _, reason in sorted(self._left_out.items()))

    def mark(self, sent: SentImage, standing: Standing) -> str:
        """The text that stands for the image."""
        number = len(self._sent)
        self._sent.append((sent, standing))
        if self._fault or standing.role not in ("user", "tool"):
            self._leave_out(
                number, self._fault or "Move it to a user's message or a tool's result."
            )
            return LEFT_OUT_LINE
        return f"{self._name}:{number};"

    def joined(self, texts: list[str]) -> str:
        """Each text starts a line, but templates write nothing between an image and its
        neighbours."""
        joined = texts[:1]
        for before, text in pairwise(texts):
            is_by_image = before.startswith(self._name) or text.startswith(self._name)
            joined.append(text if is_by_image else f"\n{text}")
        return "".join(joined)

    def read(self) -> None:
        """Reads the marked images, but for the oldest of too many."""
        marked = [number for number in range(len(self._sent)) if number not in self._left_out]
        steps = -((MAX_IMAGES - len(marked)) // IMAGES_A_STEP)
        for index, number in enumerate(marked):
            sent, standing = self._sent[number]
            if index < steps * IMAGES_A_STEP and not standing.is_unanswered:
                self._leave_out(number, _TOO_MANY)
                continue
            try:
                self._kept[number] = self._read(sent, sent.detail)
            except DFlashError as error:
                if standing.is_just_sent:
                    raise
                self._left_out[number] = str(error)

    def make_room(self, text_tokens: int, line_tokens: int, context: int) -> bool:
        """Gives up images, or their detail, until the prompt and a reply fit in the context.

        `line_tokens` take the place of each that is left out. Says whether any was.
        """
        kept, step, before = self._kept, max(context // _SHARES, 1), len(self._kept)

        def free() -> int:
            lines = (before - len(kept)) * line_tokens
            return context - text_tokens - lines - sum(image.tokens for image in kept.values())

        def is_tight() -> bool:
            return free() < min(step, _REPLY_TOKENS)

        def givable(is_unanswered: bool) -> list[int]:
            return [
                number
                for number, image in kept.items()
                if self._sent[number][1].is_unanswered == is_unanswered
                and not self._sent[number][1].is_just_sent
                and image.tokens > line_tokens
            ]

        if not kept or not is_tight():
            return False
        newest, passed = max(kept), 0
        for number in (number for number in givable(is_unanswered=False) if number != newest):
            earlier, passed = passed, passed + kept[number].tokens
            self._leave_out(number, _NO_ROOM)
            if passed // step > earlier // step and not is_tight():
                break
        for number in [number for number, image in kept.items() if image.is_large]:
            if is_tight():
                kept[number] = self._read(self._sent[number][0], "auto")
        for number in givable(is_unanswered=True):
            if number != newest and is_tight():
                self._leave_out(number, _NO_ROOM)
        if free() <= 0 and newest in givable(is_unanswered=False):
            self._leave_out(newest, _NO_ROOM)
        return len(kept) < before

    def check_room(self, context: int) -> None:
        """Refuses what a user has just sent, if no shortening of the history would let it fit."""
        tokens = 0
        for number, image in self._kept.items():
            sent, standing = self._sent[number]
            if standing.is_just_sent and (tokens := tokens + image.tokens) >= context:
                raise unusable(
                    sent.place,
                    f"With it the message's images take {tokens:,} tokens, and the context holds "
                    f"{context:,}. Send fewer or smaller ones.",
                )

    def with_lines(self, message: dict[str, Any]) -> dict[str, Any]:
        """The message, with a line for each image that has been left out since it was marked."""
        texts = self._marks.split(message["content"])
        texts[1::2] = [
            f"{self._name}:{number};" if int(number) in self._kept else LEFT_OUT_LINE
            for number in texts[1::2]
        ]
        return message | {"content": self.joined(list(filter(None, texts)))}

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
        return [self._kept[int(mark)] for mark in marks]

    def _read(self, sent: SentImage, detail: str) -> "Image":
        return self._reader.read(sent.place, sent.data, detail, self._check_wanted)

    def _leave_out(self, number: int, cause: str) -> None:
        sent, standing = self._sent[number]
        if standing.is_just_sent:
            raise unusable(sent.place, cause)
        self._kept.pop(number, None)
        self._left_out[number] = str(unusable(sent.place, cause))


def sent_files(paths: Iterable[str]) -> list[SentImage]:
    return [SentImage(path, file_bytes(path)) for path in paths]
