"""Where an exact prompt is cut into chunks, and how the prefix cache tells its points from others.

A chunk's bits depend on where it begins and ends. So an exact prompt is cut on a fixed grid, and
goes on only from a point that was reached by the same cuts.
"""

from collections.abc import Collection
from hashlib import blake2b
from typing import NamedTuple

from ..target.reading import Chunk
from ..target.size import frugal_chunk

# There is memory for such a chunk at any context, and in the pause of another.
EXACT_CHUNK = 256


class Cuts(NamedTuple):
    grid: int  # a chunk ends at each multiple of this
    end: int  # and here, before the prompt's last token

    def chunk_after(self, tokens: int) -> Chunk:
        return frugal_chunk(self.grid - tokens % self.grid)._replace(exact=True)

    def on_grid(self, length: int) -> int:
        return length - length % self.grid

    def points_for(self, wanted: Collection[int]) -> set[int]:
        """Where to save in place of these lengths. The end serves the same prompt once more."""
        return {*map(self.on_grid, wanted), self.end} - {0} if wanted else set()

    def marked(self, key: list[int]) -> list[int]:
        """A prompt's key, or its beginning, changed so that it matches only what was cut alike."""
        key, marks = list(key), [(0, f"grid {self.grid}")]
        if self.end % self.grid:
            marks.append((self.end - 1, "end"))
        for index, mark in marks:
            if index < len(key):
                digest = blake2b(f"{mark} {key[index]}".encode(), digest_size=8).digest()
                key[index] = -1 - (int.from_bytes(digest) >> 1)  # so it equals no token
        return key
