import re
from collections import Counter
from importlib.resources import files

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash2_mlx.kernels.examples import AttentionShapes, attention_examples
from dflash2_mlx.kernels.tree_attention import tree_attention, tree_attention_twin
from dflash2_mlx.kernels.trials import fault_of
from dflash2_mlx.target.rows import Tree
from tests.metal_on_cpu import kernels_on_cpu
from tests.metal_on_cpu.trace import Launch, primitives
from tests.target.shapes import trees

from .arrays import QWEN_ATTENTION, assert_close, exact

RAGGED = AttentionShapes(heads=3, kv_heads=1, width=64, dtype=mx.float32)
needs_the_runner = pytest.mark.skipif(
    mx.metal.is_available(), reason="only the CPU runner counts loads and sees races"
)


def call_of(shapes, context, rows, branches=True):
    return attention_examples(shapes, context, [rows])[rows, branches]


def formula(queries, keys, values, scale, mask):
    q, k, v = map(exact, (queries, keys, values))
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    rows, length = q.shape[2], k.shape[2]
    seen = np.tri(rows, length, length - rows, bool) if isinstance(mask, str) else np.array(mask)
    scores = np.where(seen, q @ k.swapaxes(2, 3) * scale, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize("branches", [False, True], ids=["chain", "tree"])
@pytest.mark.parametrize("heads", [1, 6, 40])
def test_the_twin_is_the_formula(heads, branches):
    call = call_of(RAGGED._replace(heads=heads), 20, 19, branches)
    assert_close(tree_attention_twin(*call), formula(*call))


@pytest.mark.parametrize(("rows", "branches"), [(2, False), (8, True), (16, False), (32, True)])
def test_at_qwens_shapes(launched, rows, branches):
    call = call_of(QWEN_ATTENTION, 131 - rows if rows == 8 else 40, rows, branches)
    assert_close(tree_attention(*call), formula(*call))
    assert launched == ["dflash2_tree_attention", "dflash2_tree_attention_merge"]


@pytest.mark.parametrize(
    ("shapes", "context", "rows"),
    [
        (RAGGED, 0, 2),
        (RAGGED, 59, 5),  # one whole step
        (RAGGED, 188, 5),  # a span with the block's last column alone
        (RAGGED, 127, 64),
        (RAGGED, 5200, 2),  # more steps than twice the spans
        (AttentionShapes(14, 2, 128, mx.float16), 70, 11),
        (AttentionShapes(2, 2, 128, mx.bfloat16), 3, 33),
    ],
    ids=str,
)
@pytest.mark.parametrize("branches", [False, True], ids=["chain", "tree"])
def test_at_ragged_shapes(launched, shapes, context, rows, branches):
    call = call_of(shapes, context, rows, branches)
    assert_close(tree_attention(*call), formula(*call))


@settings(max_examples=15)
@given(trees(16), st.integers(0, 200))
def test_any_tree(parents, context):
    *arrays, _ = call_of(RAGGED, context, len(parents))
    mask = Tree(parents).mask(context, None, 0)
    with kernels_on_cpu():
        assert_close(tree_attention(*arrays, mask), formula(*arrays, mask))


def test_a_span_that_a_row_cannot_see_and_scores_that_would_overflow(launched):
    queries, keys, values, _, _ = call_of(RAGGED, 64, 2)
    star = Tree([-1, *[0] * 63]).mask(65, None, 0)
    for call in ((queries, keys, values, 100.0, "causal"), (*call_of(RAGGED, 65, 64)[:4], star)):
        assert_close(tree_attention(*call), formula(*call), atol=1e-3)


@needs_the_runner
@pytest.mark.parametrize(("rows", "reads"), [(8, 1), (16, 2)])
def test_how_often_qwens_keys_and_values_are_read(rows, reads):
    call, loads = call_of(QWEN_ATTENTION, 64 - rows, rows), Counter()
    with kernels_on_cpu(loads):
        tree_attention(*call)
    assert loads["keys"] == loads["values"] == reads * call[1].size


def test_the_cache_is_read_in_place_and_one_build_serves_every_context():
    def launches(context):
        found = primitives(tree_attention, *call_of(QWEN_ATTENTION, context, 8))
        assert [each["name"] for each in found] == ["CustomKernel", "CustomKernel", "Transpose"]
        return list(map(Launch.of, found[:2]))

    short, long = launches(10), launches(1000)
    assert not short[0].copies_inputs
    assert [each.source for each in short] == [each.source for each in long]


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"


@needs_the_runner
@pytest.mark.parametrize(
    ("right", "planted", "fault"),
    [
        (f"{BARRIER}  // the last", "//", "race on weights"),
        (f"{BARRIER}\n\n    if (watched", "if (watched", "weights.* before it is written"),
        ("metal::min(scored + 1, last_key)", "(scored + 1)", "keys.* out of bounds"),
        ("if (query < rows * group)", "if (true)", "race on sums"),
        ("if (watched < QUERIES)", "if (watched < QUERIES - 1)", "only some threads"),
        ("kv_head * keys_strides[1]", "kv_head * keys_shape[2] * WIDTH", "disagrees"),
        ("ROW_OF(query) * queries_strides[2]", "ROW_OF(query) * WIDTH", "disagrees"),
        ("(lane >> 2 & 4)", "(lane >> 1 & 4)", "race on weights"),
        ("key >= context", "key > context + 1", "disagrees"),
        ("total *= fade;", "", "disagrees"),
        ("precise::exp(norms[2 * slot] - highest)", "precise::exp(highest - highest)", "disagrees"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, right, planted, fault):
    texts = [path.read_text() for path in files("dflash2_mlx.kernels").glob("tree_att*.metal")]
    assert sum(text.count(right) for text in texts) == 1
    call = call_of(RAGGED._replace(heads=6, kv_heads=2), 200, 5)
    with kernels_on_cpu(), monkeypatch.context() as patch:
        define = mx.fast.metal_kernel
        patch.setattr(
            mx.fast,
            "metal_kernel",
            lambda source, **rest: define(source=source.replace(right, planted), **rest),
        )
        assert re.search(fault, fault_of(tree_attention, tree_attention_twin, [call]) or "")
