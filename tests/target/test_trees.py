"""A tree against each of its paths, stepped one token at a time by mlx-lm."""

import copy
from functools import cache

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from tests.support.graphs import counted_waits, primitives
from tests.support.soak import combinations, sized
from tests.support.tiny import CACHE_KINDS, FAMILIES, random_prompt, tiny_target

from .alone import Alone
from .shapes import BUSHY, path_to, trees

# Two branches, each deeper than the sliding window of 12, whose rows alternate.
FORKED = [-1, 0, *range(28)]
ENTRIES = {
    "plain": make_prompt_cache,
    "quantized": lambda model: [
        entry.to_quantized(32, 8) if type(entry) is KVCache else entry
        for entry in make_prompt_cache(model)
    ],
    "pinned": lambda model: [RotatingKVCache(9, keep=4) for _ in model.layers],
}


@cache
def model_of(family, bits=None):
    model = tiny_target(family)
    if bits:
        nn.quantize(model, group_size=32, bits=bits)
    return model


def step(model, entries, token):
    return model(mx.array([[token]]), cache=entries)[0, 0]


def assert_trees_equal_steps(model, context, rounds, entries="plain", atol=2e-4, kernels=None):
    """Each round is a tree and the last row to keep of it."""
    target = Alone(model, context, ENTRIES[entries](model), kernels=kernels)
    plain = copy.deepcopy(target.cache.entries)
    for seed, (parents, last) in enumerate(rounds):
        tokens = random_prompt(len(parents), seed + 1)
        after, expected = {-1: plain}, []
        for row, parent in enumerate(parents):
            after[row] = copy.deepcopy(after[parent])
            expected.append(step(model, after[row], tokens[row]))
        verified = target.verify(mx.array(tokens), parents)
        np.testing.assert_allclose(verified.logits, mx.stack(expected), atol=atol)

        target.keep(path_to(last, parents))
        plain = after[last]
        if seed % 2:  # otherwise one tree follows another
            stepped = target.verify(mx.array([7]))
            target.keep([0])
            np.testing.assert_allclose(stepped.logits[0], step(model, plain, 7), atol=atol)
    # The entries still serve plain mlx-lm.
    got = step(model, target.cache.entries, 9)
    np.testing.assert_allclose(got, step(model, plain, 9), atol=atol)


@st.composite
def tree_and_row(draw):
    parents = draw(trees(max_rows=9))
    return parents, draw(st.integers(0, len(parents) - 1))


@combinations(family=FAMILIES, bits=[4, None])
def test_every_family(family, bits):
    # The second tree crosses the window, and the third starts beyond it.
    rounds = [(BUSHY, 7), (BUSHY, 5), (BUSHY, 2)]
    assert_trees_equal_steps(model_of(family, bits), 5, rounds)


@pytest.mark.parametrize(
    ("family", "entries"),
    [
        *((family, "plain") for family in CACHE_KINDS),
        ("qwen3", "quantized"),
        ("qwen3_5", "quantized"),
        ("qwen3", "pinned"),
    ],
)
@settings(max_examples=sized(2, soak=8))
@given(context=st.integers(0, 20), rounds=st.lists(tree_and_row(), min_size=2, max_size=3))
@example(context=0, rounds=[(FORKED, 29), (BUSHY, 0)])
@example(context=14, rounds=[(FORKED, 28), ([-1, 0, 0], 2)])
def test_any_shape(family, entries, context, rounds):
    # Rounding can move a key to the next level of the quantizer.
    atol = 2e-2 if entries == "quantized" else 2e-4
    assert_trees_equal_steps(model_of(family), context, rounds, entries, atol)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_the_largest_tree_across_the_growth_of_the_buffer(family):
    parents = [-1, *(row // 3 for row in range(63))]
    assert_trees_equal_steps(model_of(family), KVCache.step - 2, [(parents, 63)])


def test_features_are_those_of_the_path():
    model, tokens, path = model_of("qwen3_5"), mx.array(random_prompt(8)), path_to(7, BUSHY)
    features = Alone(model, 3).verify(tokens, BUSHY).features
    np.testing.assert_allclose(features[path], Alone(model, 3).read(tokens[path]), atol=1e-4)


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_a_tree_with_one_branch_is_a_chain(family):
    model, tokens = model_of(family), mx.array([1, 2, 3])
    chain, tree = (Alone(model, 3).verify(tokens, p).logits for p in (None, [-1, 0, 1]))
    assert primitives(tree) == primitives(chain)


@pytest.mark.parametrize("family", [*CACHE_KINDS, "gemma4"])
def test_a_tree_never_waits_and_keeping_reads_no_weights(family):
    target = Alone(model_of(family, 4), 20)
    target.verify(mx.array(random_prompt(8)), BUSHY)  # as the probe would have
    target.keep([0])
    with counted_waits() as waits:
        verified = target.verify(mx.array(random_prompt(8)), BUSHY)
    mx.eval(verified.logits)
    with counted_waits() as later_waits:
        target.keep(path_to(7, BUSHY))
    assert waits + later_waits == []
    assert not [name for name in primitives(target.cache.arrays) if "Matmul" in name]


def test_layers_share_one_mask():
    logits = Alone(model_of("qwen3"), 5).verify(mx.array(random_prompt(8)), BUSHY).logits
    assert primitives(logits)["Pad"] == 1


@pytest.mark.parametrize(("last", "gathers"), [(2, 0), (7, 2 * 4)])
def test_only_rows_out_of_place_are_moved(last, gathers):
    target = Alone(model_of("qwen3"), 5)
    verified = target.verify(mx.array(random_prompt(8)), BUSHY)
    mx.eval(verified.logits)
    target.keep(path_to(last, BUSHY))
    work = primitives(target.cache.arrays)
    assert (work["Gather"], work["SliceUpdate"]) == (gathers, gathers)


@pytest.mark.parametrize(
    ("rows", "parents"),
    [(3, [0, 0, 0]), (3, [-1, 0, 2]), (3, [-1, -1, 0]), (3, [-1, 0]), (65, [-1] + [0] * 64)],
)
def test_what_is_no_tree_is_refused(rows, parents):
    with pytest.raises(ValueError, match=r"parents|at most 64"):
        Alone(model_of("qwen3")).verify(mx.array([1] * rows), parents)


@pytest.mark.parametrize("parents", [None, [-1, 0, 1, 0]])
@pytest.mark.parametrize("rows", [[], [1], [0, 2], [0, 1, 3], [0, 1, 2, 3, 4]])
def test_what_is_no_path_is_refused(parents, rows):
    target = Alone(model_of("qwen3"))
    target.verify(mx.array([1] * 4), parents)
    with pytest.raises(ValueError, match="not a path"):
        target.keep(rows)
