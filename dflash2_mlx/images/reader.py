"""From files to a prompt's images. It runs no model, so any thread may use it."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from hashlib import sha256
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..checks import whole_number
from ..errors import DFlashError
from ..versions import version_fault
from .families import FAMILIES
from .layout import Image, PlacedImage, Span
from .sources import SentData, file_bytes, unusable
from .vision import Vision

if TYPE_CHECKING:  # it needs Pillow
    from .decoded import ScaledImages

_DEFAULT_TOKENS, _LOW_TOKENS = 1536, 256  # of one image
# Keys outlast an upgrade on disk. Raise this whenever the same file comes to give other pixels.
_PIXELS_VERSION = 2
_NO_TOWER = (
    "This model takes text, not images. Leave them out, or load with dflash2 a checkpoint that "
    f"has its vision tower, of type {', '.join(FAMILIES)}."
)
_TURNED_OFF = "Images are turned off. Leave them out, or set --max-image-pixels above 0."
_NO_EXTRA = (
    "Images need the vision extra. In the clone of dflash2-mlx, run `uv sync --extra vision` or "
    "`pip install '.[vision]'`, and start again."
)


class ImageReader:
    def __init__(self, vision: Vision | None = None, max_pixels: int | None = None) -> None:
        """Larger images are scaled down to `max_pixels`, whatever their detail; 0 refuses all."""
        most = 0
        if max_pixels is not None:
            max_pixels = most = whole_number("max_image_pixels", max_pixels, 0)
        elif vision:
            max_pixels = _DEFAULT_TOKENS * vision.family.pixels_per_token
            most = vision.family.most_tokens * vision.family.pixels_per_token
        self._vision, self._max_pixels = vision, max_pixels or 0
        self._high_pixels = self._most_pixels = most

    def limit_detail(self, spare_bytes: int) -> None:
        """Limits high detail to what the tower can do in `reserved_bytes` and `spare_bytes`."""
        if self._vision:
            more = spare_bytes // self._vision.pass_bytes_per_token
            fits = self._max_pixels + more * self._vision.family.pixels_per_token
            self._high_pixels = min(self._most_pixels, fits)

    @cached_property
    def _fixed_fault(self) -> str | None:
        if self._vision is None:
            return _NO_TOWER
        if not self._max_pixels:
            return _TURNED_OFF
        return version_fault("mlx-vlm") if find_spec("mlx_vlm") else _NO_EXTRA

    @property
    def fault(self) -> str | None:
        """Why no image can be used, with the remedy."""
        return self._fixed_fault or (self._vision.fault if self._vision else None)

    @property
    def vision(self) -> Vision:
        if self.fault or self._vision is None:
            raise DFlashError(self.fault)
        return self._vision

    @property
    def reserved_bytes(self) -> int:
        """The memory to set aside for images."""
        if self.fault:
            return 0
        family = self.vision.family
        tokens = min(self._max_pixels // family.pixels_per_token, family.most_tokens)
        return self.vision.bytes_for(tokens)

    def read(
        self,
        place: str,
        source: Any,
        detail: str = "auto",
        check_wanted: Callable[[], None] = lambda: None,
    ) -> Image:
        """Checks an image, and finds its size in tokens. An error names its `place`.

        `source` is a file's bytes, a Pillow image, or a request's inline data as `SentData`.
        `check_wanted` is called before it is decoded, and may raise to prevent that.
        """
        try:
            return self._read(source, detail, check_wanted)
        except DFlashError as cause:
            raise unusable(place, str(cause)) from None
        except ImportError as error:
            raise unusable(place, f"mlx-vlm cannot be imported ({error}). {_NO_EXTRA}") from None

    def _read(self, source: Any, detail: str, check_wanted: Callable[[], None]) -> Image:
        family, max_pixels = self.vision.family, self._pixels_for(detail)
        from .pixels import rgb

        if not isinstance(source, bytes | SentData):
            source = rgb(source)  # a copy, which the caller cannot change
        digest, whole = self._decoded.checked(source, max_pixels, check_wanted)
        size = family.scaled_size(whole, max_pixels)
        is_large = detail != "low" and size != family.scaled_size(whole, self._max_pixels)
        key = int.from_bytes(sha256(digest + f"{size} {self._release}".encode()).digest()[:8])
        width, height = (side // family.token_side for side in size)
        patches = partial(self._decoded.patches, source, digest, size)
        return Image(-1 - (key >> 1), height, width, is_large, patches)

    def _pixels_for(self, detail: str) -> int:
        if detail == "low":
            return min(self._max_pixels, _LOW_TOKENS * self.vision.family.pixels_per_token)
        return self._high_pixels if detail in ("high", "original") else self._max_pixels

    def read_all(self, sources: Sequence[Any]) -> list[Image]:
        """Reads a caller's paths and Pillow images. An error names the one at fault."""
        if not isinstance(sources, list | tuple):
            raise DFlashError("images must be a list of paths or Pillow images. Put it in one.")
        if self.fault:
            raise DFlashError(self.fault)
        from PIL.Image import Image as PillowImage

        images = []
        for index, source in enumerate(sources):
            place = f"images[{index}]"
            if isinstance(source, str | os.PathLike):
                place, source = str(source), file_bytes(source)
            elif not isinstance(source, PillowImage):
                kind = type(source).__name__
                raise DFlashError(f"{place} must be a path or a Pillow image, not {kind}.")
            images.append(self.read(place, source))
        return images

    def placed(
        self, tokens: list[int], images: Sequence[Image]
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """Gives each image its rows, in place of the one placeholder that stands for it."""
        vision = self.vision
        places = [index for index, token in enumerate(tokens) if token == vision.placeholder]
        if len(places) != len(images):
            raise DFlashError(
                f"The prompt has {len(places)} image placeholders (token {vision.placeholder}) for "
                f"{len(images)} images. It needs one for each, as the chat template writes for a "
                'part {"type": "image"}.'
            )
        expanded, placed, done = [], [], 0
        for place, image in zip(places, images, strict=True):
            expanded += tokens[done:place] + vision.frame[:1]
            start, rows, done = len(expanded), image.tokens, place + 1
            expanded += [vision.placeholder] * rows + vision.frame[1:]
            width = image.width if vision.family.rope_sections else None
            placed.append(PlacedImage(Span(start, start + rows, image.key, width), image))
        expanded += tokens[done:]
        if expanded[-1] == vision.placeholder:  # the last token is read by a pass that takes text
            raise DFlashError("The prompt ends inside an image. Add the text that follows it.")
        return expanded, tuple(placed)

    def lengths_once_placed(
        self, lengths: Sequence[int], tokens: list[int], images: Sequence[Image]
    ) -> tuple[int, ...]:
        """What these lengths of `tokens` become in the result of `placed`."""
        vision = self.vision
        added = [image.tokens + len(vision.frame) - 1 for image in images]
        return tuple(n + sum(added[: tokens[:n].count(vision.placeholder)]) for n in lengths)

    @cached_property
    def _release(self) -> str:
        """Another mlx-vlm may give an image other rows."""
        return f"{version('mlx-vlm')} {_PIXELS_VERSION}"

    @cached_property
    def _decoded(self) -> "ScaledImages":
        from .decoded import ScaledImages

        return ScaledImages(self.vision.family)
