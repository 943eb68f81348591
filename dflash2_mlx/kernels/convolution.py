"""One side of the dynamic convolution: side 0 without a residual, side 1 with it.

u, residual, result  [rows, width]
dynamic              [rows, side * taps * groups], as `kernel_projection` gives it
base                 [side, taps, width]
depths               [rows] int32: each row's place in its own block, as blocks lie end to end
"""

import mlx.core as mx

from .launch import MAX_THREADS, metal_kernel


def convolve(
    u: mx.array,
    dynamic: mx.array,
    base: mx.array,
    depths: mx.array,
    residual: mx.array | None = None,
) -> mx.array:
    rows, width = u.shape
    sides, taps, _ = base.shape
    groups = dynamic.shape[1] // (sides * taps)
    (out,) = metal_kernel("convolution", "u dynamic base depths residual", "out")(
        inputs=[u, dynamic, base, depths, u if residual is None else residual],
        template=[
            ("T", u.dtype),
            ("SIDE", int(residual is not None)),
            ("TAPS", taps),
            ("WIDTH", width),
            ("GROUP", width // groups),
        ],
        grid=(width, rows, 1),
        threadgroup=(min(width, MAX_THREADS), 1, 1),
        output_shapes=[u.shape],
        output_dtypes=[u.dtype],
    )
    return out


def convolve_twin(
    u: mx.array,
    dynamic: mx.array,
    base: mx.array,
    depths: mx.array,
    residual: mx.array | None = None,
) -> mx.array:
    rows, width = u.shape
    sides, taps, _ = base.shape
    side = int(residual is not None)
    correction = dynamic.reshape(rows, sides, taps, -1, 1)[:, side].astype(mx.float32)
    grouped = (correction.shape[2], -1)
    weights = base[side].reshape(taps, *grouped) + correction
    padded = mx.pad(u, [(taps - 1, 0), (0, 0)]).reshape(rows + taps - 1, *grouped)

    total = weights[:, 0] * padded[taps - 1 :]
    for tap in range(1, taps):
        earlier = mx.where(depths[:, None, None] >= tap, padded[taps - 1 - tap : -tap], 0)
        total = total + weights[:, tap] * earlier
    total = total.reshape(rows, width)
    return (total if residual is None else total + residual).astype(u.dtype)
