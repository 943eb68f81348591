"""DFlash 2 speculative decoding for Apple Silicon.

The names in `__all__` are the public interface. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import DFlashError
from .versions import check_versions

if TYPE_CHECKING:
    from .batch import batch_generate
    from .decoding.stream import GenerationResponse
    from .generation import generate, stream_generate
    from .loading.load import load, load_drafter
    from .sampling.processors import make_logits_processors
    from .sampling.sampler import make_sampler

__all__ = [
    "DFlashError",
    "GenerationResponse",
    "batch_generate",
    "generate",
    "load",
    "load_drafter",
    "make_logits_processors",
    "make_sampler",
    "stream_generate",
]

# Imported on first use, so that `dflash2 --help` does not wait for MLX.
_HOMES = {
    "GenerationResponse": ".decoding.stream",
    "batch_generate": ".batch",
    "generate": ".generation",
    "load": ".loading.load",
    "load_drafter": ".loading.load",
    "make_logits_processors": ".sampling.processors",
    "make_sampler": ".sampling.sampler",
    "stream_generate": ".generation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_versions("mlx", "mlx-lm")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
