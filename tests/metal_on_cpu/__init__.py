"""Runs the text of a Metal kernel on the CPU, more strictly than a GPU would."""

from .swap import kernels_on_cpu

__all__ = ["kernels_on_cpu"]
