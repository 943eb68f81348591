"""One model's vision tower, which is loaded at the first image, and its latest outputs."""

from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, finalize

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..errors import DFlashError
from ..target.attention import has_other_rope
from ..target.image_rows import ImageRows
from ..target.parts import find_parts
from .families import FAMILIES, Family, Patches
from .layout import Image, PlacedImage, positions

# As many as the requests that read at once by default, since a chunk can end inside an image.
_KEPT_IMAGES = 8
_WAIT_SECONDS = 0.01  # for the decoding thread, before other replies get a turn
_PATCH_BYTES = 3 * 2 * 4 * 2  # for a pixel: colours, frames, float32, in NumPy and in MLX


class Vision:
    """Only the thread that runs the model may call `is_ready` and `rows`."""

    def __init__(
        self, family: Family, frame: list[int], stored: list[mx.array], dtype: mx.Dtype
    ) -> None:
        """`stored` is the tower's tensors, unread, and `dtype` is the language model's."""
        self.family, self.frame = family, frame
        self.placeholder: int = family.config["image_token_id"]
        self.fault: str | None = None  # why the tower did not load
        self._dtype = dtype
        # In float16 a tower may overflow, so it follows the model only into float32.
        self._widens = dtype == mx.float32
        self._weight_bytes = sum(4 * w.size if self._widens else w.nbytes for w in stored)
        self._tower: nn.Module | None = None
        self._features: OrderedDict[int, mx.array] = OrderedDict()
        # An entry goes with its request, so nothing piles up for clients that have left.
        self._patches: WeakKeyDictionary[Image, Future[Patches]] = WeakKeyDictionary()

    def bytes_for(self, tokens: int) -> int:
        """The memory of the tower, its pass and its kept outputs, for images of this size."""
        kept = _KEPT_IMAGES * tokens * self.family.config["hidden_size"] * self._dtype.size
        return self._weight_bytes + tokens * self.pass_bytes_per_token + kept

    @property
    def pass_bytes_per_token(self) -> int:
        """An estimate: the input, a layer's MLP rows, and about eight arrays as wide as the
        tower."""
        family, tower = self.family, self.family.config["vision_config"]
        width = tower.get("intermediate_size", 0) + 8 * tower.get("hidden_size", 0)
        rows = family.merge_size**2 * width * self._dtype.size
        return rows + family.pixels_per_token * _PATCH_BYTES

    def is_ready(self, images: Sequence[PlacedImage], start: int, stop: int) -> bool:
        """Whether `rows` would not have to wait for pixels. If it would, they are under way."""
        return all(
            image.key in self._features or wait([self._started(image)], _WAIT_SECONDS).done
            for span, image in images
            if span.start < stop and start < span.stop
        )

    def rows(self, images: Sequence[PlacedImage], start: int, stop: int) -> ImageRows | None:
        """What a prompt's images change in its chunk from `start` to `stop`, if anything."""
        if not images or stop <= images[0].span.start:
            return None
        features = {}
        for span, image in images:
            first, last = max(span.start, start), min(span.stop, stop)
            if first < last:
                own = self._encoded(image)
                features[first - start] = own[first - span.start : last - span.start]
                if image.is_large and last == span.stop:
                    del self._features[image.key]
        if (sections := self.family.rope_sections) is None:
            return ImageRows(features)
        return ImageRows(features, positions([span for span, _ in images], start, stop), sections)

    def _started(self, image: Image) -> Future[Patches]:
        if (patches := self._patches.get(image)) is None:
            patches = self._patches[image] = image.patches()
        return patches

    def _encoded(self, image: Image) -> mx.array:
        if image.key not in self._features:
            tower, patches = self._loaded_tower(), self._started(image).result()
            self._patches.pop(image, None)
            pixels, grid = (mx.array(patches[key]) for key in ("pixel_values", "image_grid_thw"))
            features = self.family.encode(tower, pixels, grid).astype(self._dtype)
            mx.eval(features)  # now, so that the tower's buffers are free before the chunk's pass
            self._features[image.key] = features
        self._features.move_to_end(image.key)
        if len(self._features) > _KEPT_IMAGES:
            self._features.popitem(last=False)
        return self._features[image.key]

    def _loaded_tower(self) -> nn.Module:
        if self._tower is None:
            try:
                tower = self.family.open_tower()
            except Exception as error:  # mlx-vlm raises many kinds for a bad checkpoint
                self.fault = (
                    f"mlx-vlm cannot load the vision tower of {self.family.folder} "
                    f"({' '.join(str(error).split()):.200}). Use another conversion of the model."
                )
                raise DFlashError(self.fault) from error
            if self._widens:
                tower.set_dtype(mx.float32)
            mx.eval(tower.parameters())
            self._tower = tower
        return self._tower


_by_model: dict[int, Vision] = {}  # by the `id` of a living model, as modules are unhashable


def find_vision(
    model: nn.Module, tokenizer: TokenizerWrapper, folder: Path, config: dict[str, Any]
) -> None:
    """Finds the model's tower for `vision_of`, if it has one that we can run. Reads headers alone.

    mlx-lm drops the tower and forgets the folder, and `stream_generate` is given only the model.
    """
    kind = FAMILIES.get(getattr(model, "model_type", ""))
    is_described = isinstance(config.get("vision_config"), dict) and "image_token_id" in config
    if kind is None or not is_described or has_other_rope(model):
        return
    family = kind(folder, config)
    stored = list(family.stored_tower().values())
    frame = tokenizer.convert_tokens_to_ids(list(kind.frame))
    if stored and None not in frame:
        _by_model[id(model)] = Vision(family, frame, stored, find_parts(model).dtype)
        finalize(model, _by_model.pop, id(model), None)


def vision_of(model: nn.Module) -> Vision | None:
    return _by_model.get(id(model))
