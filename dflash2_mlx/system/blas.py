"""Fast matrix products for MLX's CPU build on Linux.

That wheel links the reference BLAS, on which eight rows cost eight times as much as one and
speculation cannot pay. The scipy-openblas32 wheel prefixes its symbols, so it cannot be preloaded.
Instead we repoint the one slot through which libmlx calls `cblas_sgemm`, which also works when
MLX was imported first. A BLAS that the user preloads already fills that slot, and is left alone.
"""

import ctypes
import os
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import mlx.core  # noqa: F401  (maps libmlx into the process)
import numpy as np


@cache
def use_openblas() -> None:
    """Makes MLX's matrix products on Linux use OpenBLAS.

    Does nothing on a Mac, or wherever the libraries are not laid out as expected.
    """
    if sys.platform != "linux":
        return
    try:
        _repoint_sgemm()
    except (OSError, AttributeError, StopIteration):
        return


def _repoint_sgemm() -> None:
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    regions = [fields for line in lines if len(fields := line.split(maxsplit=5)) == 6]
    bundled = next(path for *_, path in regions if "/mlx_cpu.libs/libblas" in path)
    slow = _address(ctypes.CDLL(bundled).cblas_sgemm)
    fast = _address(_openblas().scipy_cblas_sgemm)

    for span, permissions, *_, path in regions:
        if path.endswith("/libmlx.so") and permissions.startswith("rw"):
            start, end = (int(bound, 16) for bound in span.split("-"))
            count = (end - start) // ctypes.sizeof(ctypes.c_size_t)
            slots = np.ctypeslib.as_array((ctypes.c_size_t * count).from_address(start))
            slots[slots == slow] = fast


def _openblas() -> ctypes.CDLL:
    # Importing the package would load its symbols globally, ahead of other packages' own.
    spec = find_spec("scipy_openblas32")
    if spec is None or spec.origin is None:
        raise OSError("scipy-openblas32 is not installed")
    library = ctypes.CDLL(str(next(Path(spec.origin).parent.glob("lib/libscipy_openblas*.so"))))
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        # Products of a few rows gain little from threads, which spin when cores are shared.
        library.scipy_openblas_set_num_threads(1)
    return library


def _address(function: "ctypes._FuncPointer") -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value
