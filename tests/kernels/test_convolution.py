import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx.kernels.convolution import convolve, convolve_twin

from .arrays import QWEN, assert_close, exact, normal

SHAPES = {
    # rows, width, taps, group
    "block of 5": (5, QWEN.width, QWEN.taps, QWEN.group),
    "block of 8": (8, QWEN.width, QWEN.taps, QWEN.group),
    "partial threadgroup": (3, 300, 2, 12),
    "three blocks": (13, 48, 3, 16),
    "one row": (1, 48, 2, 16),
    "one tap": (3, 32, 1, 1),
    "three taps": (5, 40, 3, 8),
    "more taps than rows, in constant memory": (2, 2, 4, 2),
}


def formula(u, dynamic, base, depths, residual=None):
    side = 0 if residual is None else 1
    u, base = exact(u), exact(base)
    (rows, width), taps = u.shape, base.shape[1]
    d = exact(dynamic).reshape(rows, 2, taps, -1)
    group_of = np.arange(width) // (width // d.shape[-1])
    out = np.zeros_like(u) if residual is None else exact(residual)
    for t in range(rows):
        for tap in range(min(taps, depths[t].item() + 1)):
            out[t] += (base[side, tap] + d[t, side, tap, group_of]) * u[t - tap]
    return out


def arguments(rows, width, taps, group, side, dtype=mx.float32):
    random = np.random.default_rng(0)
    shapes = [(rows, width), (rows, 2 * taps * width // group), (2, taps, width), (rows, width)]
    u, dynamic, base, residual = (normal(random, *shape, dtype=dtype) for shape in shapes)
    depths = mx.array([*range(8), 0, *range(4)][:rows])  # past eight rows, further blocks start
    return [u, dynamic, base, depths, residual][: 4 + side]


@pytest.fixture(params=[0, 1], ids=["side 0", "side 1"])
def side(request):
    return request.param


@pytest.fixture(params=[mx.float32, mx.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=SHAPES)
def call(request, side, dtype):
    return arguments(*SHAPES[request.param], side, dtype)


def test_the_twin_follows_the_formula(call, dtype):
    out = convolve_twin(*call)
    assert out.dtype == dtype
    assert_close(out, formula(*call))


def test_the_kernel_agrees_with_its_twin(call, launched):
    assert_close(convolve(*call), convolve_twin(*call))
    assert launched == ["dflash2_convolution"]


@pytest.mark.usefixtures("launched")
def test_weights_may_be_narrower_than_activations(side):
    call = arguments(3, 32, 2, 16, side)
    call[2] = call[2].astype(mx.bfloat16)
    assert_close(convolve(*call), formula(*call))
    assert_close(convolve_twin(*call), formula(*call))


@pytest.mark.usefixtures("launched")
@pytest.mark.parametrize("function", [convolve, convolve_twin])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_bad_number_reaches_its_own_row_and_the_next_only(function, bad, side):
    call = arguments(4, 32, 2, 16, side)
    call[0][1, 5] = bad
    assert np.argwhere(~np.isfinite(exact(function(*call)))).tolist() == [[1, 5], [2, 5]]


@pytest.mark.usefixtures("launched")
@pytest.mark.parametrize("function", [convolve, convolve_twin])
def test_a_bad_number_does_not_reach_the_next_block(function, side):
    call = arguments(10, 32, 2, 16, side)
    call[0][7, 5] = np.nan
    assert np.argwhere(np.isnan(exact(function(*call)))).tolist() == [[7, 5]]
