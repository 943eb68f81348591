"""Where a prompt's images lie, and what follows from that: the cache's key and the positions."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Image:
    """An image that is known to be usable."""

    key: int  # from its digest and grid; negative, so that it equals no token; fits 64 bits
    height: int  # in tokens
    width: int
    is_large: bool  # it was given more detail than the memory set aside for images is planned for
    # Starts making the tower's input, on another thread.
    patches: Callable[[], Future[dict[str, np.ndarray]]] = field(compare=False, repr=False)

    @property
    def tokens(self) -> int:
        return self.height * self.width


class Span(NamedTuple):
    """An image's rows in a prompt. It holds no pixels, so a cached prefix can keep it."""

    start: int
    stop: int
    key: int
    grid_width: int | None  # None if its rows have plain positions

    @property
    def shift(self) -> int:
        """What it adds to the positions of later rows. A grid takes as many as its longer side."""
        if self.grid_width is None:
            return 0
        rows = self.stop - self.start
        return max(rows // self.grid_width, self.grid_width) - rows


class PlacedImage(NamedTuple):
    span: Span
    image: Image


def keyed(tokens: list[int], spans: Sequence[Span]) -> list[int]:
    """`tokens` with each image's key in its rows. They may end before or inside an image."""
    if not spans:
        return tokens
    key = list(tokens)
    for span in spans:
        if (stop := min(span.stop, len(key))) > span.start:
            key[span.start : stop] = [span.key] * (stop - span.start)
    return key


def positions(spans: Sequence[Span], start: int, stop: int) -> np.ndarray:
    """`[3, stop - start]`: the (t, y, x) of these rows. Text has the same on all three axes."""
    rows = np.arange(start, stop, dtype=np.int32)
    found = np.tile(rows, (3, 1))
    for span in spans:
        if span.grid_width is None:
            continue
        inside = (span.start <= rows) & (rows < span.stop)
        index = rows[inside] - span.start
        found[:, inside] -= index  # all are now at the image's corner
        found[1, inside] += index // span.grid_width
        found[2, inside] += index % span.grid_width
        found[:, rows >= span.stop] += span.shift
    return found
