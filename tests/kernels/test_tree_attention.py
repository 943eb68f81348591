import re
from collections import Counter
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash2_mlx.kernels.attention_routes import in_float32
from dflash2_mlx.kernels.examples import AttentionShapes, attention_examples, binary_tree
from dflash2_mlx.kernels.forest import Forest, chain_of
from dflash2_mlx.kernels.sight import Sight
from dflash2_mlx.kernels.tree_attention import apart, folded, fused_calls, one_call, tree_attention
from dflash2_mlx.kernels.trials import fault_of
from tests.metal_on_cpu import kernels_on_cpu
from tests.metal_on_cpu.trace import Launch, primitives
from tests.target.shapes import path_to, trees

from .arrays import QWEN_ATTENTION, assert_close, exact
from .planting import needs_the_runner, planted_in

RAGGED = AttentionShapes(heads=3, kv_heads=1, width=64, dtype=mx.float32)
GROUPED = RAGGED._replace(heads=6, kv_heads=2)


def call_on(shapes, forest, contexts, **sight):
    return attention_examples(shapes, [Sight(Forest(forest), contexts, **sight)])[0]


def call_of(shapes, context, rows, branches=True):
    return call_on(shapes, [binary_tree(rows) if branches else chain_of(rows)], [context])


def formula(queries, stored, scale, sight):
    """Row by row, over the keys that the row sees."""
    (queries,), results = exact(queries), []
    for own, parents, context in zip(stored, sight.forest.parents, sight.contexts, strict=True):
        k, v = (np.repeat(exact(x)[0], len(queries) // x.shape[1], axis=0) for x in own[:2])
        for row in range(len(parents)):
            rows = range(len(parents)) if sight.sees_whole_block else path_to(row, parents)
            first = max(0, context + row + 1 - sight.window) if sight.window else 0
            seen = [*range(first, context), *np.add(context, rows)]
            scores = np.einsum("hw,hkw->hk", queries[:, len(results)], k[:, seen]) * scale
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            results.append(np.einsum("hk,hkw->hw", weights / weights.sum(-1)[:, None], v[:, seen]))
    return np.stack(results, axis=1)[None]


def each_by(way):
    return partial(apart, lambda _: way)


@pytest.mark.parametrize("way", [each_by(fused_calls), each_by(one_call), folded])
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (6, 2), (40, 1)])
def test_the_twins_are_the_formula(way, heads, kv_heads):
    shapes = RAGGED._replace(heads=heads, kv_heads=kv_heads)
    call = call_on(shapes, [binary_tree(19), [-1], chain_of(19)], [20, 5, 0])
    assert_close(way(*call), formula(*call))


@pytest.mark.parametrize("way", [tree_attention, each_by(one_call), folded])
@pytest.mark.parametrize("sees_whole_block", [False, True])
@pytest.mark.parametrize("window", [None, 70])
def test_a_drafters_blocks(launched, way, window, sees_whole_block):
    forest, sight = [chain_of(8), chain_of(3), chain_of(4)], {"sees_whole_block": sees_whole_block}
    call = call_on(GROUPED, forest, [69, 5, 200], window=window, **sight)
    assert_close(way(*call), formula(*call))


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


@settings(max_examples=10)
@given(st.lists(st.tuples(trees(16), st.integers(0, 200)), min_size=1, max_size=8))
def test_any_forest(sequences):
    call = call_on(RAGGED, *zip(*sequences, strict=True))
    with kernels_on_cpu():
        assert_close(tree_attention(*call, tiles=2), formula(*call))


def test_each_of_eight_sequences_is_read_from_its_own_buffers(launched):
    contexts = [3, 140, 0, 64, 9, 1, 70, 20]
    forest = [binary_tree(1 + place % 3) for place in range(8)]
    queries, _, scale, sight = call_on(GROUPED, forest, contexts)
    # Buffers of different capacities and contents.
    stored = [call_on(GROUPED, [a], [b])[1][0] for a, b in zip(forest, contexts, strict=True)]
    call = queries, stored, scale, sight
    assert_close(tree_attention(*call), formula(*call))
    assert len(launched) == 2


def test_a_span_that_a_row_cannot_see_and_scores_that_would_overflow(launched):
    queries, stored, _, sight = call_of(RAGGED, 64, 2, branches=False)
    for call in ((queries, stored, 100.0, sight), call_on(RAGGED, [[-1, *[0] * 63]], [65])):
        assert_close(tree_attention(*call), formula(*call), atol=1e-3)


@needs_the_runner
@pytest.mark.parametrize(("rows", "reads"), [(8, 1), (16, 2)])
def test_how_often_qwens_keys_and_values_are_read(rows, reads):
    call, loads = call_of(QWEN_ATTENTION, 64 - rows, rows), Counter()
    with kernels_on_cpu(loads):
        tree_attention(*call)
    assert loads["keys0"] == loads["values0"] == reads * call[1][0].keys.size


def test_one_build_serves_every_context_and_number_of_sequences():
    def sources(*contexts):
        call = call_on(QWEN_ATTENTION, [binary_tree(8)] * len(contexts), contexts)
        found = primitives(tree_attention, *call)
        assert [each["name"] for each in found] == ["Transpose", *["CustomKernel"] * 2, "Transpose"]
        return [Launch.of(each).source for each in found[1:3]]

    assert sources(10) == sources(1000, 3, 70)
    assert sources(10)[0].count("[[buffer(") <= 31


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"


@needs_the_runner
@pytest.mark.parametrize(
    ("right", "planted", "fault"),
    [
        (f"{BARRIER}  // the last", "//", "race on weights"),
        (f"{BARRIER}\n\n    if (watched", "if (watched", "weights.* before it is written"),
        ("metal::min(scored + 1, last_key)", "(scored + 64)", "keys.* out of bounds"),
        ("if (query < rows * GROUP)", "if (true)", "race on sums"),
        ("if (watched < 8 * tiles)", "if (watched < 8 * tiles - 1)", "only some threads"),
        ("if (watched < 8 * tiles)", "if (watched < QUERIES)", "weights.* before it is written"),
        ("(kv_head) * place[5]", "(kv_head) * place[3]", "disagrees"),
        (" + place[4])", ")", "disagrees"),
        ("(root + ROW_OF(query))", "(ROW_OF(query))", "disagrees"),
        ("forest[9 + root + above]", "above - 1", "disagrees"),
        ("(lane >> 2 & 4)", "(lane >> 1 & 4)", "race on weights"),
        ("total *= fade;", "", "disagrees"),
        ("precise::exp(norms[2 * slot] - highest)", "precise::exp(highest - highest)", "disagrees"),
    ],
)
def test_a_planted_fault_is_caught(right, planted, fault):
    call = call_on(GROUPED, [[-1], binary_tree(5)], [9, 200])
    with planted_in("tree_attention*.metal", right, planted):
        assert re.search(fault, fault_of(tree_attention, in_float32, [call]) or "")
