"""The user's data: the JSON Lines that `mlx_lm.lora` reads."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from ..chat.images import ConversationImages
from ..chat.messages import plain_messages
from ..chat.unread import Unread
from ..checks import check_utf8
from ..errors import DFlashError
from ..images.reader import ImageReader
from ..system.files import check_present

_MOST_BYTES, _MOST_LINE_BYTES = 2**30, 16 * 2**20
# A day of tuning reads less than either. Of more, a random part is taken.
_MOST_LINES, _MOST_TAKEN_BYTES = 20_000, 32 * 2**20
_FEWEST_LINES = 5
_SHAPES = 'Give each line "messages", or "prompt" and "completion", or "text".'


class Line(NamedTuple):
    place: str  # its file and number
    size: int
    text: str = ""  # for a line that is no conversation
    messages: tuple[dict[str, Any], ...] = ()
    tools: list[dict[str, Any]] | None = None

    @property
    def beginnings(self) -> list[int]:
        """A hash of it up to each message, and so last of the whole."""
        parts = [self.text, *(json.dumps(each, sort_keys=True) for each in self.messages)]
        return list(accumulate(parts, lambda before, part: hash((before, part)), initial=0))


def read_lines(path: Path) -> list[Line]:
    """The lines of a file, or of a folder's `.jsonl` files, checked and in a fixed random order."""
    files = [path]
    if path.is_dir():
        files = sorted(each for each in path.glob("*.jsonl") if not each.name.startswith("."))
        if not files:
            raise DFlashError(f"{path} holds no .jsonl file. Name a file, or a folder with some.")
    for file in files:
        check_present(file)
    if sum(file.stat().st_size for file in files) > _MOST_BYTES:
        raise DFlashError(f"{path} is over 1 GiB, far more than tuning reads. Give a part of it.")
    lines = _without_repeats([line for file in files for line in _lines_of(file)])
    if len(lines) < _FEWEST_LINES:
        raise DFlashError(
            f"{path} has {len(lines)} different conversations or texts. Tuning needs "
            f"{_FEWEST_LINES}, as it holds some back, and gains from a hundred or more."
        )
    random.Random(0).shuffle(lines)
    fitting = sum(total <= _MOST_TAKEN_BYTES for total in accumulate(line.size for line in lines))
    return lines[: min(max(fitting, _FEWEST_LINES), _MOST_LINES)]


@contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except DFlashError as error:
        raise DFlashError(f"{place}: {error}") from None


def _lines_of(file: Path) -> Iterator[Line]:
    with file.open(encoding="utf-8-sig", errors="surrogateescape") as opened:
        for number, text in enumerate(iter(lambda: opened.readline(_MOST_LINE_BYTES), ""), start=1):
            if text.strip():
                with blaming(place := f"{file}, line {number}"):
                    yield _line(place, text)


def _line(place: str, text: str) -> Line:
    if len(text) == _MOST_LINE_BYTES:
        raise DFlashError("It is over 16 MiB, more than any context. Split it.")
    check_utf8("It", text)
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is nested too deeply")
        raise DFlashError(f"It is not JSON ({cause}). Put one whole object on each line.") from None
    match fields:
        case {"messages": messages}:
            tools = fields.get("tools")
        case {"prompt": str(prompt), "completion": str(completion)} if completion:
            messages = [_said("user", prompt), _said("assistant", completion)]
            tools = fields.get("tools")
        case {"prompt": str(prompt)} if fields.get("completion") in (None, ""):
            messages, tools = [_said("user", prompt)], fields.get("tools")
        case {"text": str(own)} if own.strip():
            check_utf8("Its text", own)  # JSON can spell half a character
            return Line(place, len(text), own)
        case _:
            raise DFlashError(f"It has no text to learn from. {_SHAPES}")
    for name, value in (("messages", messages), ("tools", tools or [])):
        if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
            raise DFlashError(f'Its "{name}" must be a list of objects.')
    no_images = ConversationImages(ImageReader(), "Tuning reads no images.", lambda: None)
    plain_messages(messages, None, no_images, Unread())
    return Line(place, len(text), "", tuple(messages), tools)


def _said(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _without_repeats(lines: list[Line]) -> list[Line]:
    """A log has each conversation again with every new turn. Were one held back while a longer one
    is learned, the gain would look too good."""
    hashes = [line.beginnings for line in lines]
    continued = {each for own in hashes for each in own[:-1]}
    by_whole = {own[-1]: line for own, line in zip(hashes, lines, strict=True)}
    return [line for whole, line in by_whole.items() if whole not in continued]
