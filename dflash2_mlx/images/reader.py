"""From files to a prompt's images. It runs no model, so any thread may use it."""

import os
from collections.abc import Sequence
from functools import cached_property, partial
from hashlib import sha256
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from ..checks import whole_number
from ..errors import DFlashError
from .families import FAMILIES, Processor
from .layout import Image, PlacedImage, Span
from .sources import Inline, file_bytes, inline_bytes, unusable
from .vision import Vision

_DEFAULT_TOKENS = 1536  # of one image
_KNOWN_GRIDS = 4096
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
        """Larger images are scaled down to `max_pixels`; 0 refuses all."""
        if max_pixels is not None:
            max_pixels = whole_number("max_image_pixels", max_pixels, 0)
        elif vision:
            max_pixels = _DEFAULT_TOKENS * vision.family.pixels_per_token
        self._vision, self._max_pixels = vision, max_pixels or 0
        # By digest. Clients send a history's images with every turn, and decoding one is slow.
        self._grids: dict[bytes, tuple[int, int]] = {}

    @cached_property
    def _fixed_fault(self) -> str | None:
        if self._vision is None:
            return _NO_TOWER
        if not self._max_pixels:
            return _TURNED_OFF
        return None if find_spec("mlx_vlm") else _NO_EXTRA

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

    def read(self, place: str, source: Any) -> Image:
        """Checks an image, and finds its size in tokens. An error names its `place`.

        `source` is a file's bytes, a Pillow image, or a request's inline data as `Inline`.
        """
        try:
            return self._read(source)
        except DFlashError as cause:
            raise unusable(place, str(cause)) from None

    def _read(self, source: Any) -> Image:
        processor = self._processor
        from .pixels import rgb

        if isinstance(source, Inline):
            source = inline_bytes(source.sent)
        if isinstance(source, bytes):
            digest = sha256(b"file" + source).digest()
        else:
            source = rgb(source)  # a copy, which the caller cannot change
            digest = sha256(repr(source.size).encode() + source.tobytes()).digest()
        processed = partial(_processed, processor, source)
        if (grid := self._grids.get(digest)) is None:
            _, height, width = processed()["image_grid_thw"][0] // self.vision.family.merge_size
            if len(self._grids) >= _KNOWN_GRIDS:
                self._grids.clear()
            grid = self._grids[digest] = int(height), int(width)
        key = int.from_bytes(sha256(digest + f"{grid} {self._release}".encode()).digest()[:8])
        return Image(-1 - (key >> 1), *grid, processed)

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
            start, rows, done = len(expanded), image.height * image.width, place + 1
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
        added = [image.height * image.width + len(vision.frame) - 1 for image in images]
        return tuple(n + sum(added[: tokens[:n].count(vision.placeholder)]) for n in lengths)

    @cached_property
    def _release(self) -> str:
        """Keys outlast an upgrade on disk, and another mlx-vlm may give an image other rows."""
        return version("mlx-vlm")

    @cached_property
    def _processor(self) -> Processor:
        family = self.vision.family
        try:
            return family.processor(self._max_pixels)
        except ImportError as error:
            raise DFlashError(f"mlx-vlm cannot be imported ({error}). {_NO_EXTRA}") from None


def _processed(processor: Processor, source: Any) -> dict[str, Any]:
    from .pixels import rgb

    return processor([rgb(source)])
