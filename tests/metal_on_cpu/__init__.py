"""Runs the text of a Metal kernel on the CPU, more strictly than a GPU would.

It also fails on a write to an input, an output that is never written, a result that changes when
the threads run in reverse, and an implicit conversion of float to bfloat.
"""

from .swap import kernels_on_cpu

__all__ = ["kernels_on_cpu"]
