import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings

from dflash2_mlx.kernels import choice
from dflash2_mlx.kernels.examples import DeltaShapes, tree_delta_examples
from dflash2_mlx.kernels.tree_delta import MAX_ROWS, tree_delta, tree_delta_twin
from dflash2_mlx.target.target import Target
from tests.metal_on_cpu import kernels_on_cpu
from tests.metal_on_cpu.trace import Launch, primitives
from tests.support.tiny import tiny_target
from tests.target.shapes import BUSHY, path_to, trees
from tests.target.test_trees import assert_trees_equal_steps

from .arrays import QWEN_DELTA, assert_close, exact

RAGGED = DeltaShapes(2, 40, 6, 5, mx.float32)


def call_of(shapes, parents):
    return tree_delta_examples(shapes, parents)[0]


def formula(*call):
    """Each row from the first state, along its own path."""
    q, k, v, g, beta, first = map(exact, call[:-1])
    q, k = (np.repeat(x, v.shape[1] // k.shape[1], axis=1) for x in (q, k))
    result = np.empty_like(v)
    for last in range(len(v)):
        state = first[0]
        for row in path_to(last, call[-1].tolist()):
            state = state * g[row, :, None, None]
            surprise = v[row] - np.einsum("hvk,hk->hv", state, k[row])
            state = state + np.einsum("h,hv,hk->hvk", beta[row], surprise, k[row])
        result[last] = np.einsum("hvk,hk->hv", state, q[last])
    return result


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_the_twin_is_the_formula(dtype):
    call = call_of(RAGGED._replace(dtype=dtype), BUSHY)
    assert_close(tree_delta_twin(*call), formula(*call))


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_at_qwens_shapes(launched, dtype):
    call = call_of(QWEN_DELTA._replace(dtype=dtype), [-1, 0, 0, 1])
    assert_close(tree_delta(*call), tree_delta_twin(*call))
    assert launched == ["dflash2_tree_delta"]


@pytest.mark.parametrize(
    "shapes",
    [RAGGED, DeltaShapes(1, 3, 1, 1, mx.float16), DeltaShapes(3, 192, 3, 7, mx.bfloat16)],
    ids=str,
)
@pytest.mark.parametrize(
    "parents",
    [[-1], [-1, *range(63)], [-1, *[0] * 63], [-1, 0, *range(62)]],
    ids=["root", "chain", "star", "fork"],
)
def test_at_ragged_shapes(launched, shapes, parents):
    call = call_of(shapes, parents)
    assert_close(tree_delta(*call), tree_delta_twin(*call))


@settings(max_examples=20)
@given(trees(MAX_ROWS))
def test_any_tree(parents):
    call = call_of(RAGGED, parents)
    with kernels_on_cpu():
        assert_close(tree_delta(*call), formula(*call))


def test_one_dispatch_and_one_build_serve_every_size():
    def launch(parents):
        (only,) = primitives(tree_delta, *call_of(QWEN_DELTA, parents))
        return Launch.of(only)

    small, large = launch(BUSHY), launch([-1, *[0] * 63])
    assert small.source == large.source
    assert small.outputs == [((8, 48, 128), mx.bfloat16)]


def test_too_many_rows_are_refused():
    with pytest.raises(ValueError, match="at most 64 rows"):
        tree_delta(*call_of(RAGGED, [-1, *[0] * 64]))


@pytest.fixture
def on_a_gpu(monkeypatch, launched):
    monkeypatch.setattr(choice, "on_metal", lambda: True)
    monkeypatch.setattr(choice, "_twin_is_faster", lambda *_: False)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_probe_checks_the_kernel_and_a_pass_only_launches_it(on_a_gpu, launched):
    model = tiny_target("qwen3_5")
    target = Target(model, [0])
    assert target.verdicts.takes_trees
    # The check, and six trees through three layers.
    assert launched.count("dflash2_tree_delta") == 1 + 6 * 3
    launched.clear()
    assert_trees_equal_steps(model, 5, [(BUSHY, 7)], kernels=target.kernels)
    assert launched == ["dflash2_tree_delta"] * 3 + ["dflash2_keep_rows"] * 3


def test_a_wrong_kernel_gives_way_to_the_twin(on_a_gpu, monkeypatch):
    def as_a_chain(*call):
        return tree_delta(*call[:-1], mx.arange(len(call[-1])) - 1)

    monkeypatch.setattr(choice, "tree_delta", as_a_chain)
    with pytest.warns(RuntimeWarning, match="tree_delta disagrees"):
        assert choice.choose_tree_delta(RAGGED) is tree_delta_twin


def test_a_faster_twin_is_used(on_a_gpu, monkeypatch):
    monkeypatch.setattr(choice, "_twin_is_faster", lambda *_: True)
    assert choice.choose_tree_delta(RAGGED) is tree_delta_twin
