"""What all kinds of drafter have in common, which is all that loading and serving need."""

import copy
from typing import TYPE_CHECKING, Any, Self

import mlx.core as mx
import mlx.nn as nn

from .config import Config

if TYPE_CHECKING:
    from .formats.adapter import Adapter


class DraftNetwork(nn.Module):
    """A drafter's weights. It holds no sequence's state, and as a rule no embedding."""

    config: Config
    norm: nn.RMSNorm  # the last one
    origin: str  # the folder, file or hub id that it was loaded from
    tuning: "Adapter | None" = None  # what was added to its weights as they were read

    @property
    def dtype(self) -> mx.Dtype:
        return self.norm.weight.dtype

    @property
    def context_layout(self) -> list[Any]:
        """All but the weights that decides what it keeps of a context, as JSON can hold it."""
        raise NotImplementedError

    @property
    def context_modules(self) -> list[nn.Module]:
        """Those whose weights decide what it keeps of a context. Tuning any other leaves saved
        contexts valid."""
        raise NotImplementedError

    def is_worth_packing(self, path: str, module: nn.Module) -> bool:
        """Whether the module at `path` is quantized when the drafter is."""
        return isinstance(module, nn.Linear)

    def fuse(self) -> None:
        """Joins weights that are faster as one. Any that change run apart again."""

    def set_dtype(self, *args: Any, **kwargs: Any) -> None:
        super().set_dtype(*args, **kwargs)
        self.fuse()

    def computing_in(self, dtype: mx.Dtype) -> Self:
        """This drafter, or a cast copy that shares its packed weights."""
        if dtype == self.dtype:
            return self
        cast = copy.deepcopy(self)
        cast.set_dtype(dtype)
        mx.eval(cast.parameters())
        return cast


def drafter_dtype(dtype: mx.Dtype) -> mx.Dtype:
    """The drafter's precision beside a target of `dtype`: float32, or else bfloat16. In float16 it
    overflows, and then nothing is accepted."""
    return mx.float32 if dtype == mx.float32 else mx.bfloat16
