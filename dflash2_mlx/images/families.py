"""What differs between the model families that can see, and every reach into mlx-vlm."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..system.files import read_json

# From RGB images to `pixel_values` and `image_grid_thw`, in NumPy.
Processor = Callable[[list[Any]], dict[str, Any]]

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TOWER_PREFIXES = ("vision_", "model.vision_", "model.visual.", "model.language_model.visual.")


class Family(ABC):
    tower_parts: tuple[str, ...]  # attributes of mlx-vlm's model
    frame: tuple[str, ...] = ()  # the tokens that the processor puts before and after an image
    # How many of RoPE's pairs follow (t, y, x). None if an image's rows have plain positions.
    rope_sections: tuple[int, ...] | None = None
    most_tokens: int  # of one image, in the published checkpoints
    patch_size: int  # pixels along a patch's side
    merge_size: int  # patches along a token's side

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        """`config` has the language model's keys at the top level."""
        self.folder, self.config = folder, config

    @property
    def pixels_per_token(self) -> int:
        return (self.patch_size * self.merge_size) ** 2

    @property
    def processor_files(self) -> list[Path]:
        return [path for name in _PROCESSOR_FILES if (path := self.folder / name).is_file()]

    def stored_tower(self) -> dict[str, mx.array]:
        """The tower's tensors as the checkpoint has them, unread. It needs no mlx-vlm."""
        shards: list[Any] = [mx.load(str(path)) for path in self.folder.glob("model*.safetensors")]
        return {n: w for each in shards for n, w in each.items() if n.startswith(_TOWER_PREFIXES)}

    def open_tower(self) -> nn.Module:
        """The tower's parts, unevaluated. The language model's weights are never read."""
        from mlx_vlm.utils import load_model

        whole, tower = load_model(self.folder, lazy=True), nn.Module()
        for name in self.tower_parts:
            tower[name] = whole[name]
        return tower

    @abstractmethod
    def processor(self, max_pixels: int) -> Processor:
        """It scales an image down to `max_pixels`, or to the checkpoint's limit if that is less."""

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

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self.rope_sections = tuple(rope.get("mrope_section", (11, 11, 10)))
        self.patch_size = config["vision_config"].get("patch_size", 16)
        self.merge_size = config["vision_config"].get("spatial_merge_size", 2)

    def processor(self, max_pixels: int) -> Processor:
        from mlx_vlm.models.qwen3_vl.processing_qwen3_vl import Qwen3VLImageProcessor

        processor = Qwen3VLImageProcessor(**self._processor_options())
        processor.max_pixels = min(processor.max_pixels, max_pixels)
        processor.min_pixels = min(processor.min_pixels, max_pixels)
        return processor

    def encode(self, tower: nn.Module, pixels: mx.array, grid: mx.array) -> mx.array:
        dtype = tower.vision_tower.patch_embed.proj.weight.dtype
        return tower.vision_tower(pixels.astype(dtype), grid)[0]


class MuseGlimmer(Family):
    tower_parts = ("vision_tower", "vision_adapter", "vision_projection")
    frame = ("<|image_start|>", "<|image_end|>")
    most_tokens = 4096

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        self.patch_size = config["vision_config"].get("patch_size", 14)
        self.merge_size = config["vision_config"].get("merge_size", 2)

    def processor(self, max_pixels: int) -> Processor:
        from mlx_vlm.models.muse_glimmer import MuseGlimmerImageProcessor

        processor = MuseGlimmerImageProcessor(**self._processor_options())
        most = max(max_pixels // self.pixels_per_token, 1)
        processor.max_image_tokens = min(processor.max_image_tokens, most)
        return processor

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
