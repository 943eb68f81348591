"""The thread that decodes images, and what it remembers so that each is decoded once."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import sha256
from typing import Any, NamedTuple, TypeAlias, TypeVar

import mlx.core as mx
import numpy as np
from PIL import Image

from ..errors import DFlashError
from .families import Family, Patches, Size
from .pixels import rgb
from .sources import SentData, inline_bytes

Source: TypeAlias = bytes | SentData | Image.Image
Result = TypeVar("Result")

_KNOWN_IMAGES = 4096
_SCALED_BYTES = 128 * 2**20
# One for the process, so that only one image at a time is in memory at its full size.
_THREAD = ThreadPoolExecutor(1, "images")


class Checked(NamedTuple):
    digest: bytes  # of its file, however that was spelled in base64
    size: Size  # upright


class ScaledImages:
    """Any thread may ask it. Only the decoding thread changes it."""

    def __init__(self, family: Family) -> None:
        self._family = family
        # Clients send a history's images with every turn. A string says why one is unusable.
        self._known: dict[bytes, Checked | str] = {}
        self._scaled: dict[tuple[bytes, Size], np.ndarray] = {}  # [height, width, 3], oldest first

    def checked(self, source: Source, max_pixels: int, check_wanted: Callable[[], None]) -> Checked:
        """Decodes an image that is new, and keeps it scaled down for `patches`.

        `check_wanted` is called when its turn has come, and may raise to give it up.
        """

        def check() -> Checked | str:
            check_wanted()
            if name not in self._known:  # another request may have brought it meanwhile
                self._known[name] = self._first_look(source, max_pixels)
                if len(self._known) > _KNOWN_IMAGES:
                    del self._known[next(iter(self._known))]
            return self._known[name]

        name = _digest(source)
        found = self._known.get(name) or _on_the_thread(check).result()
        if isinstance(found, str):
            raise DFlashError(found)
        return found

    def patches(self, source: Source, digest: bytes, size: Size) -> Future[Patches]:
        """Starts on the tower's input. The image is decoded again only if it is no longer kept."""

        def make() -> Patches:
            pixels = self._scaled.get((digest, size))
            if pixels is None:
                pixels = self._resized(rgb(_opened(source)), size)
            return self._family.patches(pixels)

        return _on_the_thread(make)

    def _first_look(self, source: Source, max_pixels: int) -> Checked | str:
        try:
            image = rgb(file := _opened(source))
        except DFlashError as cause:
            return str(cause)
        digest, size = _digest(file), self._family.scaled_size(image.size, max_pixels)
        self._scaled[digest, size] = self._resized(image, size)
        while sum(pixels.nbytes for pixels in self._scaled.values()) > _SCALED_BYTES:
            del self._scaled[next(iter(self._scaled))]
        return Checked(digest, image.size)

    def _resized(self, image: Image.Image, size: Size) -> np.ndarray:
        return np.asarray(image.resize(size, Image.Resampling[self._family.resampling]))


def _on_the_thread(work: Callable[[], Result]) -> Future[Result]:
    def leaving_nothing() -> Result:
        try:
            return work()
        finally:
            # Importing mlx-vlm gives a thread state in MLX. This one ends as Python exits, when
            # freeing that state can abort the process.
            mx.clear_streams()

    return _THREAD.submit(leaving_nothing)


def _opened(source: Source) -> Any:
    return inline_bytes(source.sent) if isinstance(source, SentData) else source


def _digest(source: Source) -> bytes:
    if isinstance(source, SentData):
        kind, data = type(source.sent).__name__, str(source.sent).encode(errors="replace")
    elif isinstance(source, bytes):
        kind, data = "file", source
    else:
        kind, data = repr(source.size), source.tobytes()
    return sha256(kind.encode() + sha256(data).digest()).digest()
