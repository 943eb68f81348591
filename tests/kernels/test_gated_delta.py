import re

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash2_mlx.kernels import choice
from dflash2_mlx.kernels.examples import delta_examples
from dflash2_mlx.kernels.forest import Forest, Paths, chain_of
from dflash2_mlx.kernels.gated_delta import (
    EXACT_TWIN_DELTA,
    METAL_DELTA,
    TWIN_DELTA,
    DeltaKernels,
    DeltaShapes,
    MambaShapes,
)
from dflash2_mlx.kernels.trials import fault_of
from dflash2_mlx.target import probe
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.target import Target
from tests.metal_on_cpu import kernels_on_cpu
from tests.metal_on_cpu.trace import Launch, primitives
from tests.support.rounding import in_precision
from tests.support.tiny import shallow_pair, tiny_target
from tests.target.shapes import BUSHY, path_to, trees
from tests.target.test_trees import assert_trees_equal_steps

from .arrays import QWEN_DELTA, assert_close, exact
from .planting import needs_the_runner, planted_in

RAGGED = DeltaShapes(2, 40, 6, 5, mx.float32, taps=3)
NAMES = DeltaKernels._fields


def parts_of(shapes, mixed):
    """q, k and v, each `[rows, heads of its own, width]`."""
    keys = shapes.key_heads * shapes.key_width
    q, k, v = np.split(mixed, [keys, 2 * keys], axis=1)
    widths = shapes.key_width, shapes.key_width, shapes.width
    return [x.reshape(len(x), -1, width) for x, width in zip((q, k, v), widths, strict=True)]


def inputs_formula(shapes, inputs, earlier, weight, inv_scale, forest):
    (inputs,), weight, convolved = exact(inputs), exact(weight)[:, :, 0].T, []
    for own, parents, root in zip(earlier, forest.parents, forest.starts, strict=False):
        for row in range(len(parents)):
            read = np.concatenate([exact(own)[0], inputs[root:][path_to(row, parents)]])
            convolved.append((read[-shapes.taps :] * weight).sum(0))
    q, k, v = parts_of(shapes, convolved / (1 + np.exp(-np.array(convolved))))
    q, k = (x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6 * inv_scale**2) for x in (q, k))
    mixed = np.hstack([x.reshape(len(x), -1) for x in (inv_scale**2 * q, inv_scale * k, v)])
    return mixed, np.concatenate([*map(exact, earlier), inputs[None]], axis=1)


def along(shapes, mixed, g, beta, state, rows):
    """The answers of those rows, and the state after them."""
    (q, k, v), (g,), (beta,), (state,) = (
        parts_of(shapes, exact(mixed)),
        *map(exact, (g, beta, state)),
    )
    q, k = (np.repeat(x, shapes.heads // shapes.key_heads, axis=1) for x in (q, k))
    answers = []
    for row in rows:
        state = state * g[row, :, None, None]
        surprise = v[row]
        if not isinstance(shapes, MambaShapes):
            surprise = surprise - np.einsum("hvk,hk->hv", state, k[row])
        state = state + np.einsum("h,hv,hk->hvk", beta[row], surprise, k[row])
        answers.append(np.einsum("hvk,hk->hv", state, q[row]))
    return answers, state[None]


def tree_formula(shapes, mixed, g, beta, states, forest):
    answers = [
        along(shapes, mixed, g, beta, state, np.add(root, path_to(row, parents)))[0][-1]
        for state, parents, root in zip(states, forest.parents, forest.starts, strict=False)
        for row in range(len(parents))
    ]
    return np.array([answers])


def path_formula(shapes, mixed, g, beta, joined, states, paths):
    (joined,), forest, remembered = exact(joined), paths.forest, shapes.taps - 1
    earlier, inputs = np.split(joined, [len(forest.rows) * remembered])
    answers, last_inputs, new_states = [], [], []
    for state, (place, path) in zip(states, paths.by_place.items(), strict=True):
        rows = np.add(forest.starts[place], path)
        own_answers, new_state = along(shapes, mixed, g, beta, state, rows)
        read = np.concatenate([earlier[place * remembered :][:remembered], inputs[rows]])
        answers += own_answers
        last_inputs.append(read[None, -remembered:])
        new_states.append(new_state)
    return np.array([answers]), last_inputs, new_states


FORMULAS = DeltaKernels(inputs_formula, tree_formula, path_formula)


def assert_all_close(got, expected, atol):
    if isinstance(got, mx.array):
        assert_close(got, expected, atol)
    else:
        for pair in zip(got, expected, strict=True):
            assert_all_close(*pair, atol)


def assert_are_the_formulas(kernels, shapes, *forests):
    for name, calls in delta_examples(shapes, *forests).items():
        # The convolution, its SiLU and the norm each round.
        rounds_often = name == "delta_inputs" and shapes.dtype != mx.float32
        atol = 8 * mx.finfo(shapes.dtype).eps if rounds_often else 1e-5
        for call in calls:
            assert_all_close(getattr(kernels, name)(*call), getattr(FORMULAS, name)(*call), atol)


@pytest.mark.parametrize("kernels", [METAL_DELTA, TWIN_DELTA], ids=["kernels", "twins"])
@pytest.mark.parametrize(
    "shapes",
    [
        RAGGED,
        MambaShapes(*RAGGED),
        DeltaShapes(1, 3, 1, 1, mx.float16),
        DeltaShapes(1, 192, 3, 2, mx.bfloat16),
    ],
    ids=str,
)
def test_at_ragged_shapes(launched, kernels, shapes):
    assert_are_the_formulas(kernels, shapes)


def test_a_long_chain_a_star_and_a_late_fork(launched):
    forest = [chain_of(70), [-1, *[0] * 63], [-1], [-1, 0, *range(62)]]
    assert_are_the_formulas(METAL_DELTA, RAGGED._replace(heads=2, width=2), [forest])


def test_at_qwens_shapes(launched):
    assert_are_the_formulas(METAL_DELTA, QWEN_DELTA, [[[-1, 0, 0]]])
    assert launched == [f"dflash2_{name}" for name in NAMES]


@settings(max_examples=10)
@given(st.lists(trees(12), min_size=1, max_size=8))
def test_any_forest(forest):
    with kernels_on_cpu():
        for kernels in (METAL_DELTA, TWIN_DELTA):
            assert_are_the_formulas(kernels, RAGGED._replace(heads=2, width=2), [forest])


def test_the_convolution_rounds_as_mlx_lm_does(launched):
    call = delta_examples(RAGGED._replace(dtype=mx.bfloat16))["delta_inputs"][0]
    ours, theirs = (kernels.delta_inputs(*call)[0] for kernels in (METAL_DELTA, TWIN_DELTA))
    assert (ours == theirs).mean() > 0.5  # a GPU's own sigmoid may differ in the last place


@pytest.mark.parametrize("kernels", [METAL_DELTA, EXACT_TWIN_DELTA], ids=["kernels", "twins"])
@pytest.mark.parametrize("shapes", [RAGGED, MambaShapes(*RAGGED)], ids=str)
def test_a_row_has_the_bits_of_a_plain_step_in_any_forest(launched, kernels, shapes):
    """In float32, which hides no rounding. The tree is the second of two sequences."""
    calls = delta_examples(RAGGED, [[chain_of(3), BUSHY]])
    ((_, inputs, earlier, weight, scale, forest),) = calls["delta_inputs"]
    ((_, _, g, beta, states, _),) = calls["tree_delta"]
    path = path_to(7, BUSHY)

    def passed(rows, earlier, states, forest, paths):
        own_inputs, *gates = (x[:, rows] for x in (inputs, g, beta))
        mixed, joined = kernels.delta_inputs(shapes, own_inputs, earlier, weight, scale, forest)
        kept = kernels.path_delta(shapes, mixed, *gates, joined, states, Paths(forest, paths))
        return kernels.tree_delta(shapes, mixed, *gates, states, forest), *kept

    rows, steps, cache = [3 + row for row in path], [], [earlier[1:], states[1:]]
    for row in rows:
        _, answer, *cache = passed([row], *cache, Forest([[-1]]), {0: [0]})
        steps.append(answer)
    as_chain = Forest([chain_of(len(path))]), {0: range(len(path))}
    for own, (answers, kept, last_inputs, new_states) in [
        (rows, passed(slice(None), earlier, states, forest, {0: [0, 1], 1: path})),
        (slice(None), passed(rows, earlier[1:], states[1:], *as_chain)),
    ]:
        assert mx.array_equal(answers[:, own], mx.concatenate(steps, axis=1))
        assert mx.array_equal(kept[:, -len(path) :], answers[:, own])
        assert mx.array_equal(last_inputs[-1], *cache[0])
        assert mx.array_equal(new_states[-1], *cache[1])


@pytest.mark.parametrize(
    ("name", "builds"), [("delta_inputs", 1), ("tree_delta", 1), ("path_delta", 2)]
)
def test_one_dispatch_serves_any_forest_and_the_check_meets_every_build(name, builds):
    def sources(*forests):
        calls = delta_examples(QWEN_DELTA._replace(width=2), *forests)[name]
        found = [primitives(getattr(METAL_DELTA, name), *call) for call in calls]
        return {Launch.of(only).source for (only,) in found}

    checked = sources()
    assert len(checked) == builds
    assert sources([[[-1]], [[-1], [-1]], [chain_of(5)] * 8]) == checked
    assert all(source.count("[[buffer(") <= 31 for source in checked)


@needs_the_runner
@pytest.mark.parametrize(
    ("name", "right", "planted", "fault"),
    [
        ("delta_inputs", "earlier_of(sequence)", "earlier_of(0)", "disagrees"),
        ("delta_inputs", "table[9 + root + above]", "above - 1", "disagrees"),
        ("delta_inputs", "head < KEY_HEADS ? 0 : 1", "1", "disagrees"),
        ("delta_inputs", "row == root && ", "", "race on joined"),
        ("tree_delta", "state_of(sequence)", "state_of(sequence % 7)", "disagrees"),
        ("tree_delta", "(ancestors >> above & 1) != 0", "true", "disagrees"),
        ("tree_delta", "g[(root + above)", "g[(above)", "disagrees"),
        ("path_delta", "table[9 + step] * HEADS", "step * HEADS", "disagrees"),
        ("path_delta", " + sequence * REMEMBERED", "", "disagrees"),
        ("path_delta", "new_state_of(slot)[0] = 0.0f;", "", "never written"),
    ],
)
def test_the_check_catches_a_planted_fault(name, right, planted, fault):
    calls = delta_examples(DeltaShapes(1, 40, 2, 5, mx.bfloat16))[name]
    with planted_in(f"{name}.metal", right, planted):
        found = fault_of(getattr(METAL_DELTA, name), getattr(TWIN_DELTA, name), calls)
    assert re.search(fault, found or "")


@pytest.fixture
def on_a_gpu(monkeypatch, launched):
    monkeypatch.setattr(choice, "on_metal", lambda: True)
    monkeypatch.setattr(choice, "_twin_is_faster", lambda *_: False)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_kernels_are_checked_at_load_and_a_pass_only_launches_them(on_a_gpu, launched):
    model = tiny_target("qwen3_5", num_hidden_layers=3, full_attention_interval=3)
    target = Target(model, [0])
    assert target.verdicts == (None, True, True, True)
    launched.clear()
    assert_trees_equal_steps(model, 5, [(BUSHY, 7)], kernels=target.kernels)
    order = ["delta_inputs", "tree_delta"] * 2 + ["path_delta"] * 2
    assert launched == [f"dflash2_{name}" for name in order]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_mamba2_layers_take_the_kernels_too(on_a_gpu, launched):
    model = tiny_target("nemotron_h", mamba_num_heads=2, ssm_state_size=40)
    kernels = Target(model).kernels
    assert_trees_equal_steps(model, 5, [(BUSHY, 7)], kernels=kernels)
    assert launched[-3:] == ["dflash2_tree_delta", *["dflash2_path_delta"] * 2]
    assert "dflash2_delta_inputs" not in launched


def test_with_stored_verdicts_the_kernels_are_still_checked_at_load(on_a_gpu, monkeypatch):
    model = in_precision(shallow_pair("qwen3_5")[0], "4 bits")
    assert Target(model).verdicts == (None, True, True, True)
    monkeypatch.delattr(probe, "Trial")
    wrong = METAL_DELTA._replace(tree_delta=lambda *call: -METAL_DELTA.tree_delta(*call))
    monkeypatch.setattr(choice, "METAL_DELTA", wrong)
    target = Target(model)
    with pytest.warns(RuntimeWarning, match="tree_delta disagrees"):
        assert target.verdicts == (None, True, True, True)
    assert target.kernels.attention.cache_info().currsize == 1


def test_a_wrong_kernel_alone_gives_way_to_its_twin(on_a_gpu, monkeypatch):
    wrong = METAL_DELTA._replace(tree_delta=lambda *call: -METAL_DELTA.tree_delta(*call))
    monkeypatch.setattr(choice, "METAL_DELTA", wrong)
    with pytest.warns(RuntimeWarning, match="tree_delta disagrees"):
        assert choice.choose_delta(RAGGED) == wrong._replace(tree_delta=TWIN_DELTA.tree_delta)
    assert choice.choose_exact_delta(RAGGED) == EXACT_TWIN_DELTA  # which mixes nothing


def test_faster_twins_are_used_but_not_in_exact_passes(on_a_gpu, monkeypatch):
    monkeypatch.setattr(choice, "_twin_is_faster", lambda *_: True)
    assert choice.choose_delta(RAGGED) == TWIN_DELTA
    assert choice.choose_exact_delta(RAGGED) == METAL_DELTA


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h"])
def test_a_model_is_exact_on_the_kernels(on_a_gpu, launched, monkeypatch, family):
    monkeypatch.delattr(choice, "_twin_is_faster")  # no timing may be asked for
    sizes = {"linear_value_head_dim": 4, "mamba_num_heads": 2, "mamba_head_dim": 4}
    layers = {"num_hidden_layers": 2, "full_attention_interval": 2, "hybrid_override_pattern": "M*"}
    target = Target(tiny_target(family, **sizes, **layers), [0])
    target.verdicts = probe.Verdicts(None, True, True, True)
    assert target.exact_fault(CacheOptions()) is None
    assert launched.count("dflash2_tree_delta") > 8
