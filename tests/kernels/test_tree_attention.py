import math
import re
from collections import Counter
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash2_mlx.kernels.attention_routes import equals_plain_steps, in_float32
from dflash2_mlx.kernels.examples import AttentionShapes, attention_examples, binary_tree
from dflash2_mlx.kernels.forest import Forest, chain_of
from dflash2_mlx.kernels.row_attention import exact_twin
from dflash2_mlx.kernels.sight import Quantization, Sight, Stored
from dflash2_mlx.kernels.tree_attention import apart, folded, fused_calls, one_call, tree_attention
from dflash2_mlx.kernels.trials import fault_of
from tests.metal_on_cpu import kernels_on_cpu
from tests.metal_on_cpu.trace import Launch, primitives
from tests.support.soak import sized
from tests.target.shapes import path_to, trees

from .arrays import QWEN_ATTENTION, assert_close, exact
from .planting import needs_the_runner, planted_in

RAGGED = AttentionShapes(heads=3, kv_heads=1, width=64, dtype=mx.float32)
GROUPED = RAGGED._replace(heads=6, kv_heads=2)
EIGHT_BITS = Quantization(group_size=64, bits=8)
exact_kernel = partial(tree_attention, exact=True)


def call_on(shapes, forest, contexts, quantization=None, **sight):
    return attention_examples(shapes, [Sight(Forest(forest), contexts, **sight)], quantization)[0]


def call_of(shapes, context, rows, branches=True):
    return call_on(shapes, [binary_tree(rows) if branches else chain_of(rows)], [context])


def entries(x, quantization):
    """In float64. Quantized ones are unpacked here, and not by MLX."""
    if not quantization:
        return exact(x)
    (words, *by_group), (group_size, bits) = x, quantization
    levels = np.array(words)[..., None] >> np.arange(0, 32, bits, dtype=np.uint32) & 2**bits - 1
    scales, biases = (np.repeat(exact(each), group_size, axis=-1) for each in by_group)
    return levels.reshape(scales.shape) * scales + biases


def formula(queries, stored, scale, sight):
    """Row by row, over the keys that the row sees."""
    (queries,), results = exact(queries), []
    for own, parents, context in zip(stored, sight.forest.parents, sight.contexts, strict=True):
        k, v = (entries(x, own.quantization)[0] for x in own[:2])
        k, v = (np.repeat(x, len(queries) // len(x), axis=0) for x in (k, v))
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


@pytest.mark.parametrize(
    ("shapes", "quantization"),
    sized(
        [(GROUPED, EIGHT_BITS), (RAGGED._replace(width=256), Quantization(32, 4))],
        soak=[
            (GROUPED._replace(width=width), Quantization(group_size, bits))
            for width, group_size in [(64, 32), (128, 128), (256, 64)]
            for bits in (2, 4, 8)
        ],
    ),
    ids=str,
)
def test_a_quantized_cache_is_read_in_place_four_sequences_at_a_time(
    launched, shapes, quantization
):
    forest = [[-1], binary_tree(5), chain_of(2), [-1], binary_tree(3)]
    call = call_on(shapes, forest, [9, 130, 0, 3, 62], quantization)
    for way in (tree_attention, each_by(one_call), exact_twin, in_float32):
        assert_close(way(*call), formula(*call))
    assert launched == ["dflash2_tree_attention", "dflash2_tree_attention_merge"] * 2


@needs_the_runner
@pytest.mark.parametrize("is_exact", [False, True])
def test_each_word_of_qwens_8_bit_cache_is_read_once_beside_the_tails(is_exact):
    call, loads = (
        call_on(QWEN_ATTENTION._replace(heads=6, kv_heads=1), [[-1, 0]], [126], EIGHT_BITS),
        Counter(),
    )
    with kernels_on_cpu(loads):
        got = tree_attention(*call, exact=is_exact)
    assert_close(got, formula(*call))
    keys_read = 64 + 2 * 64 if is_exact else 128
    assert loads["keys0"] == loads["values0"] == keys_read * 256 // 4


DEEP = [-1, 0, 0, *range(2, 63)]  # 64 rows, of which all but the root are out of place


@pytest.mark.parametrize(
    ("forest", "contexts", "quantization"),
    [
        ([binary_tree(7), [-1], chain_of(3)], [126, 0, 62], None),
        ([binary_tree(5), chain_of(2)], [189, 5], EIGHT_BITS),
        ([[-1, 0, 0, 2]], [41 * 64 - 2], None),  # the spans begin their second round
        *sized([], soak=[([DEEP, chain_of(70)], [100, 30], how) for how in (None, EIGHT_BITS)]),
    ],
    ids=str,
)
def test_an_exact_row_has_the_bits_of_its_plain_step(launched, forest, contexts, quantization):
    call = call_on(RAGGED, forest, contexts, quantization)
    for way in (exact_kernel, exact_twin):
        assert_close(way(*call), formula(*call))
        assert equals_plain_steps(way, *call)
    if len(forest) > 1:  # the test can tell
        assert not equals_plain_steps(tree_attention, *call)


@settings(max_examples=sized(4, soak=60))
@given(st.lists(st.tuples(trees(9), st.integers(0, 200)), min_size=1, max_size=3))
def test_any_exact_forest_whatever_the_tiles(sequences):
    call = call_on(GROUPED, *zip(*sequences, strict=True))
    with kernels_on_cpu():
        got = exact_kernel(*call, tiles=1)
        assert mx.array_equal(got, exact_kernel(*call, tiles=2))
    assert_close(got, formula(*call))


@pytest.mark.parametrize(("context", "threadgroups"), [(1024, 4 * 24), (200_000, 4 * 48)])
def test_exact_spans_fill_a_gpu_at_any_context(context, threadgroups):
    buffer = mx.zeros((1, 4, context + 8, 256), mx.bfloat16)
    queries, sight = mx.zeros((1, 24, 8, 256), mx.bfloat16), Sight(Forest([chain_of(8)]), [context])

    def attend(queries, buffer):
        return exact_kernel(queries, [Stored(buffer, buffer, [buffer] * 2)], 1.0, sight)

    assert math.prod(Launch.of(primitives(attend, queries, buffer)[1]).grid) == 256 * threadgroups


@needs_the_runner
@pytest.mark.parametrize(
    ("right", "planted"),
    sized(
        [("word >>= BITS;", ""), ("key <= position - KEYS", "key < position - KEYS")],
        soak=[
            ("word >>= BITS;", ""),
            ("key <= position - KEYS", "key < position - KEYS"),
            ("above = forest[9 + root + above];", "above--;"),
            ("value_biases_of(sequence)", "key_biases_of(sequence)"),
        ],
    ),
)
def test_a_fault_in_the_exact_or_quantized_part_is_caught(right, planted):
    call = call_on(RAGGED, [binary_tree(5)], [66], EIGHT_BITS)
    with planted_in("tree_attention.metal", right, planted):
        assert "disagrees" in fault_of(exact_kernel, in_float32, [call])


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"


@needs_the_runner
@pytest.mark.parametrize(
    ("right", "planted", "fault"),
    [
        (f"{BARRIER}  // the last", "//", "race on weights"),
        (f"{BARRIER}\n\n    if (watched", "if (watched", "weights.* before it is written"),
        ("KEY_AT(team * 8 + across + 1)", "(first_key + 64)", "keys.* out of bounds"),
        ("if (query < end_query)", "if (true)", "race on sums"),
        ("if (watched < 8 * tiles)", "if (watched < 8 * tiles - 1)", "only some threads"),
        ("if (watched < 8 * tiles)", "if (watched < QUERIES)", "weights.* before it is written"),
        ("(kv_head) * place[5]", "(kv_head) * place[3]", "disagrees"),
        (" + place[4])", ")", "disagrees"),
        ("(root + ROW_OF(query))", "(ROW_OF(query))", "disagrees"),
        ("forest[9 + root + above]) {", "above - 1) {", "disagrees"),
        ("(lane >> 2 & 4)", "(lane >> 1 & 4)", "race on weights"),
        ("total *= fade;", "", "disagrees"),
        ("precise::exp(norms[2 * slot] - highest)", "precise::exp(highest - highest)", "disagrees"),
    ],
)
def test_a_planted_fault_is_caught(right, planted, fault):
    call = call_on(GROUPED, [[-1], binary_tree(5)], [9, 200])
    with planted_in("tree_attention*.metal", right, planted):
        assert re.search(fault, fault_of(tree_attention, in_float32, [call]) or "")
