"""Attention that takes one way wherever it can."""

from itertools import product

from dflash2_mlx.kernels.attention_routes import ROWS, Routes


def all_by(name):
    together = list(product([False, True], repeat=2)) if name == "kernel" else []
    return Routes([name] * len(ROWS), [name] * len(ROWS), together).attend
