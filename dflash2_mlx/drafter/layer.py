"""One drafter layer: Qwen3's, and in DFlash 2 a dynamic convolution around each sublayer."""

from collections.abc import Callable, Sequence

import mlx.core as mx
import mlx.nn as nn

from ..kernels.choice import Kernels
from .attention import Attention
from .config import DrafterConfig
from .context import LayerContext
from .mlp import MLP
from .packing import PackedBlocks


class DynamicConvolution(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        taps, groups = config.conv_kernel_size, config.hidden_size // config.conv_group_size
        self.base_kernel = mx.zeros((2, taps, config.hidden_size))  # [side, tap, channel]
        self.kernel_projection = nn.Linear(config.hidden_size, 2 * taps * groups, bias=False)

    def __call__(
        self,
        sublayer: Callable[[mx.array], mx.array],
        x: mx.array,
        residual: mx.array,
        depths: mx.array,
        kernels: Kernels,
    ) -> mx.array:
        """`residual + conv(1, sublayer(conv(0, x)))`"""
        dynamic = self.kernel_projection(x)
        inner = sublayer(kernels.convolve(x, dynamic, self.base_kernel, depths))
        return kernels.convolve(inner, dynamic, self.base_kernel, depths, residual)


def _plain_residual(
    sublayer: Callable[[mx.array], mx.array], x: mx.array, residual: mx.array, *_: object
) -> mx.array:
    return residual + sublayer(x)


class Layer(nn.Module):
    def __init__(self, config: DrafterConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.self_attn = Attention(config, index)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.mlp = MLP(config.hidden_size, config.intermediate_size)
        self.attention_conv, self.mlp_conv = (
            DynamicConvolution(config) if config.conv_kernel_size else _plain_residual
            for _ in range(2)
        )

    def __call__(
        self, x: mx.array, packed: PackedBlocks, caches: Sequence[LayerContext], kernels: Kernels
    ) -> mx.array:
        def attend(rows: mx.array) -> mx.array:
            return self.self_attn(rows, packed, caches)

        x = self.attention_conv(attend, self.input_layernorm(x), x, packed.depths, kernels)
        return self.mlp_conv(self.mlp, self.post_attention_layernorm(x), x, packed.depths, kernels)
