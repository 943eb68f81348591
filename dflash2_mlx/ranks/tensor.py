"""Tensor parallelism: each rank has some of every layer's heads and channels.

mlx-lm's `shard()` divides the weights. Its sums are then taken out of the modules, which leaves
plain linear layers, so packing, unpacking, the probe and exact products serve them unchanged.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.layers import distributed
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.qwen3_next import Qwen3NextAttention

from ..errors import DFlashError
from ..target.delta import is_gated_delta
from ..target.parts import find_parts, model_name, view_of
from ..target.share import Relay, Share, Tape
from ..target.views import RecordingView
from .collectives import Collectives

_PLAIN: dict[type, type] = {
    distributed.AllToShardedLinear: nn.Linear,
    distributed.ShardedToAllLinear: nn.Linear,
    distributed.QuantizedAllToShardedLinear: nn.QuantizedLinear,
    distributed.QuantizedShardedToAllLinear: nn.QuantizedLinear,
}
_SUMMING = distributed.ShardedToAllLinear, distributed.QuantizedShardedToAllLinear
# The files of mlx-lm in which a mixture of experts ends with its sum.
_MIXTURES = {
    *["deepseek_v2", "deepseek_v3", "deepseek_v32", "exaone_moe", "glm4_moe", "glm4_moe_lite"],
    *["gpt_oss", "minimax", "minimax_m3_vl", "mistral4", "qwen3_moe", "qwen3_next", "step3p5"],
}
_DIVIDED_BY_INPUTS = ("o_proj", "out_proj", "down_proj")


class Partial(nn.Module):
    """A module whose output is this rank's term of a sum."""

    def __init__(self, term: nn.Module) -> None:
        super().__init__()
        self.term = term
        self.add_up: Callable[[mx.array], mx.array] | None = None

    def __call__(self, *args: Any, **options: Any) -> mx.array:
        term = self.term(*args, **options)
        return self.add_up(term) if self.add_up else term


class TensorShare(Share):
    def __init__(self, model: nn.Module, collectives: Collectives) -> None:
        super().__init__(model)
        self._collectives = collectives

    def joined(self, view: nn.Module, exact: bool) -> nn.Module:
        def summing(_: Any, module: Any) -> Any:
            if isinstance(module, Partial):
                module = copy.copy(module)
                module.add_up = self._collectives.sum_in_order if exact else self._collectives.sum
            return module

        return view_of(view, summing)

    def relay(self, layer_ids: Sequence[int], is_prompt: bool) -> Relay:
        # Each sum needs the one before, and the last layer needs them all.
        return {len(self.model.layers) - 1: _started}

    def gathered(self, value: Any) -> list[Any]:
        return self._collectives.gathered(value)


@dataclass(frozen=True)
class _Place:
    """All that `shard()` asks of a group. A collective that is left with it fails when built."""

    own: int
    count: int

    def rank(self) -> int:
        return self.own

    def size(self) -> int:
        return self.count


def check_sharding(model: nn.Module, size: int) -> None:
    """Refuses a model that so many ranks cannot share this way. It may be without its weights."""
    if not hasattr(model, "shard"):
        raise _refusal(model, size, "mlx-lm has no `shard()` for it")
    for path, module in sorted(model.named_modules(), key=lambda named: named[0]):
        if fault := _fault_in(path, module, size):
            raise _refusal(model, size, fault)


def sharded(model: nn.Module, rank: int, size: int) -> nn.Module:
    """This rank's part of a lazy model, with the whole head. `model` is used up."""
    check_sharding(model, size)
    head = find_parts(model).head
    places = [(owner, key) for owner in model.modules() for key in owner if owner[key] is head]
    try:
        with mx.stream(mx.cpu):  # which reads the files: a GPU that waits for a slow disk times out
            model.shard(_Place(rank, size))
            for owner, key in places:
                owner[key], owner.sharding_group = head, None
            model = view_of(model, lambda _, module: _without_sum(module, rank))
            for layer in model.layers:
                layer.apply(mx.contiguous)  # a slice would keep all ranks' weights in memory
    except (ValueError, AssertionError) as error:
        raise _refusal(model, size, f"its sizes do not divide ({error})") from None
    if not _has_ordered_sums(model):
        raise _refusal(model, size, "its `shard()` has sums that we cannot keep in order")
    return model


def _has_ordered_sums(model: nn.Module) -> bool:
    """Whether each sum is a `Partial`'s, and the last layer is called, which starts them all."""
    last = len(model.layers) - 1
    view = RecordingView(model, [last], lambda module: module, relay={})
    try:
        _, tape = view(mx.array([0]), make_prompt_cache(model))  # never evaluated
    except TypeError:  # MLX has been given a `_Place` for a group
        return False
    return last in tape


def _fault_in(path: str, module: nn.Module, size: int) -> str | None:
    for name, count in vars(module).items():
        if name.endswith("_heads") and isinstance(count, int) and count % size:
            is_copied = type(module) is Qwen3NextAttention and name == "num_key_value_heads"
            if not (is_copied and size % count == 0):
                return f"{name} is {count} in {path}"
    groups = module.scales.shape[-1] if "scales" in module else 0
    if path.endswith(_DIVIDED_BY_INPUTS) and groups % size:
        return f"{path} has {groups} quantization groups of {module.group_size} inputs"
    if "lora_a" in module:
        return "an adapter cannot be divided, unless mlx_lm.fuse has merged it"
    if isinstance(module, nn.QQLinear):
        return "layers that quantize their activations cannot be divided"
    return None


def _without_sum(module: Any, rank: int) -> Any:
    if type(module) in _PLAIN:
        return _plain_linear(module, rank)
    if not isinstance(module, nn.Module) or vars(module).get("sharding_group") is None:
        return module
    if is_gated_delta(module):  # whose stand-ins call `out_proj` themselves
        module.sharding_group, module.out_proj = None, Partial(module.out_proj)
    elif type(module).__module__.removeprefix("mlx_lm.models.") in _MIXTURES:
        module.sharding_group = None
        return Partial(module)
    return module


def _plain_linear(linear: nn.Module, rank: int) -> nn.Module:
    sums = isinstance(linear, _SUMMING)
    object.__setattr__(linear, "__class__", _PLAIN[type(linear)])
    del vars(linear)["group"]
    if sums and rank and "bias" in linear:
        del linear["bias"]  # the sum has it once
    return Partial(linear) if sums else linear


def _started(output: mx.array, _: Tape) -> mx.array:
    mx.async_eval(output)
    return output


def _refusal(model: nn.Module, size: int, reason: str) -> DFlashError:
    return DFlashError(
        f"{size} ranks cannot share each layer of {model_name(model)}: {reason}. "
        "Add --pipeline, which gives each rank whole layers."
    )
