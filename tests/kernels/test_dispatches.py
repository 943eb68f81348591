"""Every primitive in the graph counts, so a stray cast or copy around a kernel fails here."""

from dataclasses import replace

import mlx.core as mx
import pytest

from dflash2_mlx.kernels.choice import METAL
from dflash2_mlx.kernels.examples import examples
from tests.metal_on_cpu.trace import primitives

from .arrays import QWEN


@pytest.fixture(scope="module", params=[(5, mx.float32), (8, mx.bfloat16)], ids=str)
def calls(request):
    rows, dtype = request.param
    return examples(replace(QWEN, rows=rows, dtype=dtype, logits_dtype=dtype))


def dispatches(function, *arguments):
    return [primitive["name"] for primitive in primitives(function, *arguments)]


@pytest.mark.parametrize("side", [0, 1])
def test_a_side_of_the_convolution_is_one_dispatch(calls, side):
    assert dispatches(METAL.convolve, *calls["convolve"][side]) == ["CustomKernel"]


def test_logits_become_a_path_in_four_dispatches(calls):
    def select(logits, noise, temperature, *selector):
        values, candidates = METAL.top_k(logits, QWEN.top_k)
        scores = METAL.pair_scores(values, candidates, *selector)
        return METAL.walk(scores, candidates, noise, temperature)

    arguments = calls["top_k"][0][0], *calls["walk"][0][2:], *calls["pair_scores"][0][2:]
    assert dispatches(select, *arguments) == ["CustomKernel"] * 4
