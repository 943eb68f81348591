"""Qwen3's MLP, with the gate and up projections as one product."""

import copy

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3
from mlx_lm.models.activations import swiglu


class MLP(qwen3.MLP):
    def fuse(self) -> None:
        """Joins the gate and up projections, whose parameters become views of the joined one. Call
        it again after the weights change."""
        gate, up = self.gate_proj, self.up_proj
        joined = None
        if _layout(gate) == _layout(up):
            joined = copy.copy(gate)
            for name in joined:
                joined[name] = mx.concatenate([gate[name], up[name]])
                gate[name], up[name] = mx.split(joined[name], 2)
            mx.eval(gate, up)
        vars(self)["_joined"] = joined  # outside the module's tree: it is no further parameter

    def __call__(self, x: mx.array) -> mx.array:
        if (joined := vars(self).get("_joined")) is None:
            return super().__call__(x)
        return self.down_proj(swiglu(*mx.split(joined(x), 2, axis=-1)))


def _layout(linear: nn.Module) -> dict[str, tuple]:
    """A layer's shapes and types, which are equal for two of one size if they pack alike."""
    return {name: (array.shape, array.dtype) for name, array in linear.items()}
