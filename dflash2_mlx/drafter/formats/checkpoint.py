"""From a drafter's files to a drafter in memory, quantized as it is read."""

from collections.abc import Generator, Iterable, Iterator
from copy import deepcopy
from dataclasses import asdict
from typing import Literal

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from ...errors import DFlashError, warn
from ...kernels.launch import on_metal
from ...system.memory import trim_buffer_cache
from ..config import Config, DrafterConfig, MtpConfig
from ..model import Drafter
from ..mtp_head import MtpHead
from ..network import DraftNetwork, drafter_dtype
from .adapter import Adapter
from .joined import split_joined
from .nvfp4 import with_gains
from .source import DrafterSource
from .tensors import NVFP4_WITH_GAINS, Matrix, Packing, match_tensors

Bits = Literal[4, 8, "auto"] | None
Packings = dict[str, Packing | None]  # how each linear layer's weight is to be held


def check_bits(bits: Bits) -> None:
    if bits not in (4, 8, None, "auto") or isinstance(bits, float):
        raise DFlashError(f"A drafter's bits must be 4, 8 or None (as stored), not {bits!r}.")


def empty_network(config: Config) -> DraftNetwork:
    return MtpHead(config) if isinstance(config, MtpConfig) else Drafter(config)


def drafter_bytes(config: Config, bits: Bits) -> int:
    """About what a drafter's weights take on a Mac, told from its config alone."""
    empty = empty_network(config)
    on_a_mac: Bits = 4 if bits == "auto" else bits
    plan = {name: _packing(None, width, on_a_mac) for name, width in _linear_widths(empty).items()}
    return _bytes(_sizes(empty), plan, mx.bfloat16)


class Checkpoint:
    """A drafter's tensors, checked against its config and not yet read. They are read once."""

    def __init__(self, source: DrafterSource) -> None:
        self.source = source
        empty = empty_network(source.config)
        expected = dict(tree_flatten(empty.parameters()))
        _ = source.weight_paths  # a missing or damaged file has its own error
        try:
            self._files = source.tensors()
            if isinstance(source.config, DrafterConfig):
                self._files = split_joined(self._files, source.config)
            self.stored = match_tensors(self._files, expected, source.config.skipped_tensors)
        except DFlashError:
            _refuse_foreign_quantization(source)
            raise
        names = (name for stored in self.stored.values() for name in stored.names)
        self.stored_bytes = sum(self._files.outlines[name].nbytes for name in names)
        self.sizes, self.linear_widths = _sizes(empty), _linear_widths(empty)
        self.dtype = drafter_dtype(self._files.outlines[self.stored["norm.weight"].names[0]].dtype)
        # A CPU has a fast product only in float32. On a Mac that would take twice the memory.
        self._change_dtype = self.dtype if on_metal() else mx.float32
        if source.adapter:
            _check_adapter(source.adapter, empty)

    def matrices(self, names: Iterable[str] | None = None) -> Iterator[tuple[str, Matrix]]:
        """Yields the weights one at a time, so that the unquantized drafter is never whole.

        An adapter's change is added before they are quantized, and so costs a cycle nothing.
        """
        for name in self.stored if names is None else names:
            stored, adapter = self.stored[name], self.source.adapter
            matrix = Matrix(tuple(map(self._files.read, stored.names)), stored.packing)
            mx.eval(matrix.arrays)  # by itself: a GPU that waits for a slow disk times out
            self._check_values(name, matrix)
            if adapter and (change := adapter.change_to(name, self._change_dtype)) is not None:
                matrix = matrix.plus(change)
                del change
            yield name, matrix
            del matrix
            trim_buffer_cache()

    def _check_values(self, name: str, matrix: Matrix) -> None:
        if name == "d2t":
            ids = matrix.arrays[0].astype(mx.int64) + mx.arange(self.sizes[name])
            if ids.min() < 0 or ids.max() >= (self.source.config.vocab_size or 0):
                raise self._damaged("d2t maps to ids outside the vocabulary")
        for array in matrix.arrays:
            if mx.issubdtype(array.dtype, mx.floating) and not mx.isfinite(array).all():
                raise self._damaged(f"tensor {name} holds NaN or infinity")

    def _damaged(self, fault: str) -> DFlashError:
        return DFlashError(f"{self._files.path}: {fault}. Delete it and download it again.")

    def plan(self, bits: Bits) -> Packings:
        widths = self.linear_widths.items()
        return {name: _packing(self.stored[name].packing, width, bits) for name, width in widths}

    def outline(self, bits: Bits, dtype: mx.Dtype) -> DraftNetwork:
        """The drafter with the sizes that `load` gives it. Its arrays must stay unevaluated."""
        drafter = self._empty(self.plan(bits))
        drafter.set_dtype(dtype)
        return drafter

    def _empty(self, plan: Packings) -> DraftNetwork:
        def quantization_of(path: str, _: nn.Module) -> dict | bool:
            packing = plan.get(f"{path}.weight")
            return asdict(packing) if packing and packing != NVFP4_WITH_GAINS else False

        drafter = empty_network(self.source.config)
        for path, module in drafter.named_modules():
            if plan.get(f"{path}.weight") == NVFP4_WITH_GAINS:
                drafter.update_modules(tree_unflatten([(path, with_gains(module))]))
        nn.quantize(drafter, class_predicate=quantization_of)
        return drafter

    def load(self, bits: Bits, dtype: mx.Dtype | None = None) -> DraftNetwork:
        dtype = dtype or (mx.float32 if bits == "auto" and not on_metal() else self.dtype)
        plan = self.plan(bits)
        if isinstance(bits, int) and any(p and p.bits < bits for p in plan.values()):
            warn(
                f"{self.source.repository.name} is stored in fewer than {bits} bits, "
                "and stays so: more would add nothing."
            )
        weights: dict[str, mx.array] = {}
        for name, matrix in self.matrices():
            weights |= (packed := matrix.repacked(plan.get(name), dtype)).named(name)
            mx.eval(packed.arrays)

        drafter = self._empty(plan)
        drafter.load_weights(list(weights.items()))
        weights.clear()  # so that fusing frees each layer's halves as it goes
        drafter.origin = self.source.repository.name
        drafter.fuse()
        drafter.eval()
        mx.eval(drafter.state)  # mlx-lm's RoPE tables too: a lazy array is bound to its thread
        drafter.tuning = self.source.adapter
        return drafter

    def reloading(self, like: Drafter, paths: Iterable[str]) -> Generator[None, None, Drafter]:
        """A copy of `like` with these linear layers read again. It yields after each one."""
        other, modules = deepcopy(like), dict(like.named_modules())  # the arrays are shared
        for name, matrix in self.matrices(f"{path}.weight" for path in paths):
            packing = _packing_of(modules[name.removesuffix(".weight")])
            mx.eval((packed := matrix.repacked(packing, like.dtype)).arrays)
            other.load_weights(list(packed.named(name).items()), strict=False)
            yield
        other.fuse()
        other.tuning = self.source.adapter
        return other


def _packing_of(layer: nn.Module) -> Packing | None:
    if "gains" in layer:
        return NVFP4_WITH_GAINS
    return Packing(layer.bits, layer.group_size, layer.mode) if "scales" in layer else None


def _check_adapter(adapter: Adapter, empty: DraftNetwork) -> None:
    modules, for_context = dict(empty.named_modules()), set(map(id, empty.context_modules))
    for path, own in adapter.factors.items():
        layer, shape = modules.get(path), (own["lora_b"].shape[1], len(own["lora_a"]))
        if (
            not isinstance(layer, nn.Linear)
            or layer.weight.shape != shape
            or id(layer) in for_context
        ):
            raise DFlashError(
                f"The adapter's {path!s:.100} does not fit the drafter. Tune it again."
            )


def _sizes(network: DraftNetwork) -> dict[str, int]:
    return {name: array.size for name, array in dict(tree_flatten(network.parameters())).items()}


def _linear_widths(network: DraftNetwork) -> dict[str, int]:
    return {
        f"{path}.weight": module.weight.shape[-1]
        for path, module in network.named_modules()
        if network.is_worth_packing(path, module)
    }


def _bytes(sizes: dict[str, int], plan: Packings, dtype: mx.Dtype) -> int:
    def per_weight(packing: Packing | None) -> float:
        return packing.bits / 8 + 2 * dtype.size / packing.group_size if packing else dtype.size

    return int(sum(size * per_weight(plan.get(name)) for name, size in sizes.items()))


def _packing(stored: Packing | None, width: int, bits: Bits) -> Packing | None:
    """How a linear layer with `width` inputs is held in memory."""
    if bits == "auto":
        if not on_metal():
            return None  # a CPU pays for packed weights again on every row
        bits = None if stored else 4
    if bits is None or (stored and stored.bits <= bits) or width % Packing(bits).group_size:
        return stored
    return Packing(bits)


def _refuse_foreign_quantization(source: DrafterSource) -> None:
    match source.raw_config:
        case {"quantization_config": {"quant_algo": "NVFP4" | "W4A16_NVFP4"}}:
            return  # that one is read, so the fault is another
        case {"quantization_config": {"quant_method": str(method)}}:
            raise DFlashError(
                f"{source.config_path}: this drafter was quantized with {method!r:.60}, for "
                "another engine, and that format is not supported. Use the unquantized drafter, "
                "which is quantized as it loads, or an MLX or GGUF conversion."
            ) from None
