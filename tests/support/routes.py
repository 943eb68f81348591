"""Attention that takes one way wherever it can."""

from functools import partial
from itertools import product

from dflash2_mlx.kernels.attention_routes import ROWS, Routes
from dflash2_mlx.kernels.tree_attention import tree_attention


def all_by(name, step="mlx"):
    together = list(product([False, True], repeat=2)) if name == "kernel" else []
    return Routes([name] * len(ROWS), [name] * len(ROWS), together, step).attend


def by_the_kernel(_, quantization, exact):
    """Stands in for `choose_attention` on a GPU where the kernel wins whenever it is timed."""
    if exact:
        return partial(tree_attention, exact=True)
    return all_by("kernel", "kernel" if quantization else "mlx")
