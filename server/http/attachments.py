"""JSON text, parted from the images and files that it holds in base64.

A client sends every image of a history again with each turn, so a body grows without end. Only the
latest are held, and a few bytes stand for each of the others.
"""

import re
from collections import deque

from dflash2_mlx.images.sources import DROPPED

# Up to an attachment's opening quote. Inside a string a quote is escaped, so no text matches.
_OPENING = re.compile(
    rb'"(?<!\\")(?:(?:url|image_url|image|data|file_data)"\s{0,8}:\s{0,8}"(?=data:|[\w+/\\-]{64})'
    # A bare PNG, JPEG, WebP or GIF, as in Ollama's `images`. Swift's encoder escapes slashes.
    rb"|(?=iVBORw0KGgo|\\?/9j\\?/|UklGR|R0lGOD))"
)
_LONGEST_OPENING = 128
_SHORTEST = 4096  # bytes; a shorter string may be a hash or a tool's argument, and costs little
_STEPS = 4  # a quarter of the room is freed at once, so that the next turns keep their prefix


class PartedJson:
    """Takes JSON in chunks. The result does not depend on where they were cut."""

    def __init__(self, room: int) -> None:
        """`room` is the bytes of attachments to hold."""
        self._pieces: list[bytes] = []  # text and attachments by turns, starting with text
        self.text_bytes = 0
        self._room, self._held_bytes = room, 0
        self._held: deque[int] = deque()  # places in `_pieces`, oldest first
        self._text = bytearray()  # since the last attachment
        self._unsearched = b""  # which may be the start of an opening
        self._string: bytearray | None = None  # the unfinished one that may be an attachment

    def add(self, chunk: bytes) -> None:
        data, start, self._unsearched = self._unsearched + chunk, 0, b""
        while start < len(data):
            if self._string is None:
                start = self._add_text(data, start)
            else:
                start = self._add_string(self._string, data, start)

    def finish(self) -> list[bytes]:
        """The pieces, once all chunks are added. Those at odd places are attachments."""
        self._keep_text(bytes(self._string or b"") + self._unsearched)
        return [*self._pieces, bytes(self._text)]

    def _add_text(self, data: bytes, start: int) -> int:
        if opening := _OPENING.search(data, start):
            self._keep_text(data[start : opening.end()])
            self._string = bytearray()
            return opening.end()
        stop = max(start, len(data) - _LONGEST_OPENING)
        while stop > start and data[stop - 1 : stop + 1] == b'\\"':  # an escape stays whole
            stop -= 1
        self._keep_text(data[start:stop])
        self._unsearched = data[stop:]
        return len(data)

    def _add_string(self, string: bytearray, data: bytes, start: int) -> int:
        stop = data.find(b'"', start)
        if len(string) <= self._room:  # beyond that it is dropped in any case
            string += memoryview(data)[start : len(data) if stop < 0 else stop]
        if stop < 0:
            return len(data)
        if len(string) <= self._room and (len(string) < _SHORTEST or string.endswith(b"\\")):
            self._keep_text(string)
        else:
            self._hold(bytes(string) if len(string) <= self._room else DROPPED.encode())
        self._string = None
        self._keep_text(b'"')
        return stop + 1

    def _keep_text(self, text: bytes | bytearray) -> None:
        self._text += text
        self.text_bytes += len(text)

    def _hold(self, attachment: bytes) -> None:
        self._pieces += [bytes(self._text), attachment]
        self._text.clear()
        self._held_bytes += len(attachment)
        if self._held_bytes > self._room:
            goal = min(self._room, self._held_bytes - self._room // _STEPS)
            while self._held and self._held_bytes > goal:
                oldest = self._held.popleft()
                self._held_bytes -= len(self._pieces[oldest])
                self._pieces[oldest] = DROPPED.encode()
        self._held.append(len(self._pieces) - 1)
