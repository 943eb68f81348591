"""The runner computes what Metal would, and catches each kind of planted fault."""

import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx.kernels.launch import metal_kernel

from . import kernels_on_cpu
from .build import BuildError
from .run import KernelFault

pytestmark = pytest.mark.skipif(
    mx.metal.is_available(), reason="with Metal the runner is not used, and a GPU hides faults"
)

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
FILL_TILE = "threadgroup float tile[64]; tile[i] = x[i];"


def launch(body, x=None, dtype=mx.float32, threads=64, header=""):
    """`y = body(x)`, with one thread `i` for each element."""
    x = mx.arange(64.0) if x is None else x
    with kernels_on_cpu():
        source = f"const int i = thread_position_in_grid.x;\n{body}"
        (y,) = mx.fast.metal_kernel("planted", ["x"], ["y"], source, header)(
            inputs=[x],
            grid=(x.size, 1, 1),
            threadgroup=(threads, 1, 1),
            output_shapes=[x.shape],
            output_dtypes=[dtype],
        )
    return y


def test_a_barrier_lets_threads_exchange_values():
    assert launch(f"{FILL_TILE} {BARRIER} y[i] = tile[63 - i];").tolist() == [*range(63, -1, -1)]


@pytest.mark.parametrize("reduction", [sum, max, min])
def test_simd_groups_are_32_wide_and_the_last_threadgroup_may_be_partial(reduction):
    y = launch(f"y[i] = simd_{reduction.__name__}(x[i]);", mx.arange(70.0))
    groups = [range(32), range(32, 64), range(64, 70)]
    assert y.tolist() == [reduction(group) for group in groups for _ in group]


def test_a_broadcast_gives_every_lane_one_lanes_value():
    assert launch("y[i] = simd_broadcast(x[i], 5);").tolist() == [5] * 32 + [37] * 32


def test_a_shuffle_swaps_lanes_whose_numbers_differ_in_those_bits():
    assert launch("y[i] = simd_shuffle_xor(x[i], 9);").tolist() == [i ^ 9 for i in range(64)]


def test_a_strided_input_arrives_in_row_order_with_its_shape():
    x = mx.arange(12.0).reshape(3, 4).T
    assert mx.array_equal(launch("y[i] = x[i] + x_shape[1];", x), x + 3)


@pytest.mark.parametrize(("name", "dtype"), [("half", mx.float16), ("bfloat", mx.bfloat16)])
def test_16_bit_floats_convert_as_in_mlx(name, dtype):
    every = mx.arange(1 << 16).astype(mx.uint16).view(dtype)
    exact = every.astype(mx.float32)
    np.testing.assert_array_equal(launch("y[i] = x[i];", every), exact)

    ties = exact[:-1] / 2 + exact[1:] / 2
    x = mx.concatenate([exact, ties, ties * 1.0001, mx.array([65519.0, 65520.0, 1e30])])
    rounded = launch(f"y[i] = {name}(x[i]);", x, dtype)
    np.testing.assert_array_equal(rounded.astype(mx.float32), x.astype(dtype).astype(mx.float32))


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("y[i] = x[i + 1];", r"x\[64\] is out of bounds"),
        ("y[i - 1] = x[i];", r"y\[-1\] is out of bounds"),
        ("float own[2] = {x[0], x[1]}; y[i] = own[i % 3];", "index 2 is out of bounds"),
        (f"{FILL_TILE} {BARRIER} y[i] = tile[i + 1];", "index 64 is out of bounds"),
        ("((device float*)x)[i] = 0; y[i] = 0;", "the input x is written to"),
        ("if (i != 9) y[i] = x[i];", r"y\[9\] is never written"),
        ("y[i] = y[63 - i];", r"y\[63\] is read before it is written"),
        (f"{FILL_TILE} y[i] = tile[63 - i];", r"tile\[63\] is read before it is written"),
        ("y[i / 2] = 1;", r"race on y\[0\]"),
        (f"{FILL_TILE} y[i] = tile[0];", r"race on tile\[0\]"),
        (f"{FILL_TILE} {BARRIER} y[i] = tile[0]; if (i == 63) tile[0] = 0;", "race on tile"),
        (f"{FILL_TILE} threadgroup_barrier(mem_flags::mem_none); y[i] = tile[0];", "race on tile"),
        (f"y[i] = 0; {BARRIER} y[63 - i] = 1;", "race on y"),
        (f"if (i < 32) {BARRIER} y[i] = 0;", "only some threads reach"),
        (f"if (i < 32) {BARRIER}\nelse {BARRIER} y[i] = 0;", "only some threads reach"),
        ("y[i] = i % 2 ? simd_sum(x[i]) : 0;", "only some threads reach"),
        ("threadgroup float a[8192]; threadgroup int b[1]; y[i] = 0;", "more than 32 KB"),
    ],
)
def test_a_planted_fault_is_named(body, fault):
    with pytest.raises(KernelFault, match=fault):
        launch(body)


def test_no_barrier_orders_two_threadgroups():
    body = "y[i] = 0; threadgroup_barrier(mem_flags::mem_device); if (i >= 32) y[i] = y[i - 32];"
    assert launch(body, threads=64).tolist() == [0] * 64
    with pytest.raises(KernelFault, match="race on y"):
        launch(body, threads=32)


def test_threadgroup_memory_does_not_outlive_its_group():
    body = f"threadgroup float one[1]; if (i == 0) one[0] = 1; {BARRIER} y[i] = one[0];"
    with pytest.raises(KernelFault, match="read before it is written"):
        launch(body, threads=32)


def test_a_result_that_depends_on_thread_order_is_refused():
    # Like an atomic counter, this is no race to the access checks.
    ticket = '__attribute__((no_sanitize("thread"), noinline)) int ticket() {'
    ticket += "static int next; return next++ % 64; }\n"
    with pytest.raises(KernelFault, match="order of the threads"):
        launch("y[i] = ticket();", header=ticket)


def test_a_threadgroup_above_256_is_refused():
    with pytest.raises(KernelFault, match="more than 256 threads"):
        launch("y[i] = x[i];", mx.zeros(257), threads=257)


@pytest.mark.parametrize("body", ["y[i] = x[i];", "y[i] = bfloat(max(x[i], 0));"])
def test_what_metal_would_not_convert_does_not_build(body):
    with pytest.raises(BuildError, match=r"operator=|viable overloaded|no matching function"):
        launch(body, dtype=mx.bfloat16)


def test_a_kernel_runs_again_after_a_fault():
    body = "y[i] = x[int(x[i])];"
    with pytest.raises(KernelFault, match="out of bounds"):
        launch(body, mx.arange(64.0) + 1)
    assert launch(body).tolist() == [*range(64)]


def test_the_swap_leaves_nothing_behind():
    define, arguments = mx.fast.metal_kernel, ("walk", "scores", "path")
    before = metal_kernel(*arguments)
    with kernels_on_cpu():
        inside = metal_kernel(*arguments)
    assert inside is not before
    assert metal_kernel(*arguments) is not inside
    assert mx.fast.metal_kernel is define
