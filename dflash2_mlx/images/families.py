"""What differs between the model families that can see, and every reach into mlx-vlm."""

from abc import ABC, abstractmethod
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..system.files import read_json
from .tower_files import TOWER_PREFIXES, side_files

Patches = dict[str, np.ndarray]  # the tower's input: `pixel_values` and `image_grid_thw`
Size = tuple[int, int]  # width and height, in pixels

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class Family(ABC):
    tower_parts: tuple[str, ...]  # attributes of mlx-vlm's model
    frame: tuple[str, ...] = ()  # the tokens that the processor puts before and after an image
    # How many of RoPE's pairs follow (t, y, x). None if an image's rows have plain positions.
    rope_sections: tuple[int, ...] | None = None
    most_tokens: int  # of one image, in the published checkpoints
    patch_size: int  # pixels along a patch's side
    merge_size: int  # patches along a token's side
    resampling: str  # Pillow's name for the filter with which the processor scales

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        """`config` has the language model's keys at the top level."""
        self.folder, self.config = folder, config

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge_size

    @property
    def pixels_per_token(self) -> int:
        return self.token_side**2

    @property
    def processor_files(self) -> list[Path]:
        return [path for name in _PROCESSOR_FILES if (path := self.folder / name).is_file()]

    def stored_tower(self) -> dict[str, mx.array]:
        """The tower's tensors as the checkpoint has them, unread. It needs no mlx-vlm."""
        named = (self.folder / name for name in side_files(self.folder))
        paths = [*self.folder.glob("model*.safetensors"), *filter(Path.exists, named)]
        shards: list[Any] = [mx.load(str(path)) for path in paths]
        return {n: w for each in shards for n, w in each.items() if n.startswith(TOWER_PREFIXES)}

    def open_tower(self) -> nn.Module:
        """The tower's parts, unevaluated. The language model's weights are never read."""
        from mlx_vlm.utils import load_model

        whole, tower = load_model(self.folder, lazy=True), nn.Module()
        for name in self.tower_parts:
            tower[name] = whole[name]
        return tower

    @abstractmethod
    def scaled_size(self, size: Size, max_pixels: int) -> Size:
        """Whole tokens, within `max_pixels` and the checkpoint's own limit."""

    @abstractmethod
    def patches(self, pixels: np.ndarray) -> Patches:
        """From `[height, width, 3]` bytes of a `scaled_size`."""

    @abstractmethod
    def encode(self, tower: nn.Module, pixels: mx.array, grid: mx.array) -> mx.array:
        """`[tokens, hidden]`: what stands in place of the embedding's rows."""

    def _processor_options(self) -> dict[str, Any]:
        options = {"patch_size": self.patch_size, "merge_size": self.merge_size}
        for stored in map(read_json, self.processor_files):
            options |= stored.get("image_processor", stored)
        return options


class Qwen(Family):
    tower_parts = ("vision_tower",)
    most_tokens = 16_384
    resampling = "BICUBIC"

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self.rope_sections = tuple(rope.get("mrope_section", (11, 11, 10)))
        self.patch_size = config["vision_config"].get("patch_size", 16)
        self.merge_size = config["vision_config"].get("spatial_merge_size", 2)

    def scaled_size(self, size: Size, max_pixels: int) -> Size:
        own = self._processor
        least, most = min(own.min_pixels, max_pixels), min(own.max_pixels, max_pixels)
        height, width = own._resolved_size(size[1], size[0], self.token_side, least, most)
        return width, height

    def patches(self, pixels: np.ndarray) -> Patches:
        # Sized a second time, a thin image could be refused or shrink again.
        unscaling = copy(self._processor)
        unscaling._resolved_size = lambda height, width, **_: (height, width)
        return unscaling([pixels])

    @cached_property
    def _processor(self) -> Any:
        from mlx_vlm.models.qwen3_vl.processing_qwen3_vl import Qwen3VLImageProcessor

        return Qwen3VLImageProcessor(**self._processor_options())

    def encode(self, tower: nn.Module, pixels: mx.array, grid: mx.array) -> mx.array:
        dtype = tower.vision_tower.patch_embed.proj.weight.dtype
        return tower.vision_tower(pixels.astype(dtype), grid)[0]


class MuseGlimmer(Family):
    tower_parts = ("vision_tower", "vision_adapter", "vision_projection")
    frame = ("<|image_start|>", "<|image_end|>")
    most_tokens = 4096
    resampling = "LANCZOS"

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        self.patch_size = config["vision_config"].get("patch_size", 14)
        self.merge_size = config["vision_config"].get("merge_size", 2)

    def scaled_size(self, size: Size, max_pixels: int) -> Size:
        from mlx_vlm.models.muse_glimmer.processing_muse_glimmer import smart_resize

        most = min(self._processor.max_image_tokens, max(max_pixels // self.pixels_per_token, 1))
        height, width = smart_resize(size[1], size[0], self.token_side, most)
        return width, height

    def patches(self, pixels: np.ndarray) -> Patches:
        return self._processor([pixels.transpose(2, 0, 1)])

    @cached_property
    def _processor(self) -> Any:
        from mlx_vlm.models.muse_glimmer import MuseGlimmerImageProcessor

        return MuseGlimmerImageProcessor(**self._processor_options())

    def encode(self, tower: nn.Module, pixels: mx.array, grid: mx.array) -> mx.array:
        dtype = tower.vision_tower.ln_pre.weight.dtype  # a norm is never quantized
        # mlx-vlm ends with a norm. mlx-lm applies the same one to every embedding row.
        patches = tower.vision_tower(pixels.astype(dtype), grid)
        return tower.vision_projection(tower.vision_adapter(patches))


FAMILIES: dict[str, type[Family]] = {
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "muse_glimmer": MuseGlimmer,
}
