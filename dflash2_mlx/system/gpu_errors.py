"""Work that the GPU did not finish.

MLX raises such an error once, in whichever call comes next, and all that was running may be left
unwritten. So it is never one sequence's own.
"""

from collections.abc import Iterator
from contextlib import contextmanager

_FAILED = "[METAL] Command buffer execution failed: "
_REMEDIES = {
    "Impacting Interactivity": (
        "macOS stops long GPU work while the display is on. Give a smaller --prefill-step-size, "
        "or let the display sleep. A Python program should also start with "
        "AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1, as the commands do."
    ),
    "Insufficient Memory": "Close other programs, or use a shorter context or a smaller model.",
}


class GpuError(RuntimeError):
    """The message names cause and remedy."""


def as_gpu_error(error: Exception) -> GpuError | None:
    """The error explained, or None if it is not the GPU's."""
    if isinstance(error, GpuError):
        return error
    if not isinstance(error, RuntimeError) or _FAILED not in str(error):
        return None
    cause = str(error).partition(_FAILED)[2].rstrip(".")
    remedy = next((text for sign, text in _REMEDIES.items() if sign in cause), "Try again.")
    return GpuError(f"The GPU did not finish its work: {cause}. {remedy}")


@contextmanager
def explaining_gpu_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if (explained := as_gpu_error(error)) and explained is not error:
            raise explained from error
        raise
