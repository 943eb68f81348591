import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx.kernels.walk import MAX_CANDIDATES, walk, walk_twin

from .arrays import QWEN, assert_close, exact, normal

SHAPES = {
    # rows, k; a block of N has N - 1 rows
    "block of 5": (4, QWEN.top_k),
    "block of 8": (7, QWEN.top_k),
    "every lane": (15, MAX_CANDIDATES),
    "ragged": (6, 5),
    "one row": (1, 16),
    "one candidate, in constant memory": (3, 1),
}
TEMPERATURES = {"greedy": None, "cold": 0.25, "hot": 1.7}

both = pytest.mark.parametrize("function", [walk, walk_twin])


def formula(scores, candidates, noise, temperatures):
    path, q, previous = [], [], 0
    for t, offers in enumerate(exact(scores) / exact(temperatures)[:, None, None]):
        weights = np.exp(offers[previous] - offers[previous].max())
        q.append(weights / weights.sum())
        previous = int(np.argmax(offers[previous] + exact(noise[t])))
        path.append(candidates[t, previous].item())
    return np.array(path), np.array(q)


def arguments(rows, k, temperature=None):
    random = np.random.default_rng(0)
    scores = normal(random, rows, k, k) * 2
    candidates = mx.array(random.choice(QWEN.vocab, (rows, k), replace=False), mx.uint32)
    noise = np.zeros((rows, k)) if temperature is None else random.gumbel(size=(rows, k))
    return [scores, candidates, mx.array(noise, mx.float32), mx.full(rows, temperature or 1.0)]


def assert_same(got, expected):
    (path, q), (expected_path, expected_q) = got, expected
    assert (path.dtype, q.dtype) == (mx.uint32, mx.float32)
    assert path.tolist() == expected_path.tolist()
    assert_close(q, expected_q, atol=1e-6)


@pytest.fixture(params=TEMPERATURES)
def temperature(request):
    return TEMPERATURES[request.param]


@pytest.fixture(params=SHAPES)
def call(request, temperature):
    return arguments(*SHAPES[request.param], temperature)


def test_the_twin_follows_the_formula(call):
    assert_same(walk_twin(*call), formula(*call))


def test_the_kernel_agrees_with_its_twin(call, launched):
    assert_same(walk(*call), walk_twin(*call))
    assert launched == ["dflash2_walk"]


@both
@pytest.mark.usefixtures("launched")
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(mx.zeros_like, id="all tied"),
        pytest.param(lambda s: mx.clip(mx.round(s), -1, 1), id="some tied"),
        pytest.param(lambda s: mx.where(s < 0, -mx.inf, s), id="-inf"),
        pytest.param(lambda s: mx.round(s) + 500, id="exp would overflow"),
        pytest.param(lambda s: mx.round(s) - 500, id="exp would underflow"),
    ],
)
def test_awkward_scores(function, change):
    scores, *rest = arguments(7, 16)
    assert_same(function(change(scores), *rest), formula(change(scores), *rest))


@both
@pytest.mark.usefixtures("launched")
@pytest.mark.parametrize("k", [16, MAX_CANDIDATES])
@pytest.mark.parametrize("bad", [np.nan, -np.inf, np.inf])
@pytest.mark.parametrize("columns", [slice(None), slice(3, None, 4)], ids=["all", "some"])
def test_the_path_stays_in_the_lattice_whatever_the_scores(function, k, bad, columns):
    scores, candidates, *rest = arguments(4, k)
    scores[1::2, :, columns] = bad
    path, _ = function(scores, candidates, *rest)
    assert (candidates == path[:, None]).sum(axis=1).tolist() == [1] * 4


@both
@pytest.mark.usefixtures("launched")
def test_a_sampled_step_is_a_draw_from_q(function):
    # With the same offers after every predecessor, the rows are independent draws.
    rows, k, temperature = 4000, 5, 0.7
    offers = np.array([0.0, 1.0, -1.0, 0.5, -np.inf], np.float32)
    _, _, noise, heat = arguments(rows, k, temperature)
    scores = mx.broadcast_to(mx.array(offers), (rows, k, k))
    candidates = mx.broadcast_to(mx.arange(k, dtype=mx.uint32), (rows, k))
    path, q = function(scores, candidates, noise, heat)
    shares = np.bincount(path.tolist(), minlength=k) / rows
    np.testing.assert_allclose(shares, exact(q[0]), atol=0.03)  # about 4 standard errors


@both
@pytest.mark.usefixtures("launched")
def test_blocks_end_to_end_are_each_walked_as_if_alone(function):
    blocks = [arguments(3, 5), arguments(1, 5, 0.25), arguments(6, 5, 1.7)]
    for scores, *_ in blocks:
        scores[0] = scores[0, :1]  # every predecessor of a first row is the anchor
    together = function(*(mx.concatenate(list(each)) for each in zip(*blocks, strict=True)))
    alone = zip(*(formula(*block) for block in blocks), strict=True)
    assert_same(together, list(map(np.concatenate, alone)))


def test_more_candidates_than_lanes_are_refused():
    with pytest.raises(ValueError, match="at most 32 candidates"):
        walk(*arguments(2, MAX_CANDIDATES + 1))
