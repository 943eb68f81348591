"""Running a kernel with a fault planted in its source."""

from contextlib import contextmanager
from importlib.resources import files
from unittest.mock import patch

import mlx.core as mx
import pytest

from tests.metal_on_cpu import kernels_on_cpu

needs_the_runner = pytest.mark.skipif(
    mx.metal.is_available(), reason="only the CPU runner counts loads and sees races"
)


@contextmanager
def planted_in(pattern, right, planted):
    texts = [path.read_text() for path in files("dflash2_mlx.kernels").glob(pattern)]
    assert sum(text.count(right) for text in texts) == 1
    with kernels_on_cpu():
        define = mx.fast.metal_kernel

        def faulty(source, **rest):
            return define(source=source.replace(right, planted), **rest)

        with patch.object(mx.fast, "metal_kernel", faulty):
            yield
