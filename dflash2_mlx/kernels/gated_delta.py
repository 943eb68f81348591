"""A gated-delta layer between its projections, for up to 8 sequences in one launch.

`delta_inputs` convolves and normalises. `tree_delta` gives each row's answer from the state that
its parent left, and writes no state. `path_delta` follows one path for each sequence, and also
gives the layer's new caches. Each has a twin in plain ops.

The last two also serve Mamba2, whose rule lacks only the correction by what the state recalls.

inputs   [1, rows, channels], of the convolution
earlier  for each sequence, its last inputs: [1, taps - 1, channels]
joined   [1, sequences * (taps - 1) + rows, channels]: all the earlier inputs, and then the rows'
mixed    [rows, channels]: q, k and v side by side, the first two normalised
g, beta  [1, rows, heads], the decay and the strength of the write
states   for each sequence, [1, heads, width, key width] float32; they are only read
answers  [1, rows, heads, width]
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.gated_delta import gated_delta_kernel, gated_delta_ops, normalize_qk

from .forest import Forest, Paths
from .launch import SIMD_WIDTH, SLOTS, filled, metal_kernel, on_metal

# mlx-lm fixes this in its layers; no config has it.
_QK_EPSILON = 1e-6
_CHANNELS_PER_GROUP = 4


class DeltaShapes(NamedTuple):
    """The sizes of a target's gated-delta layer."""

    key_heads: int
    key_width: int
    heads: int
    width: int
    dtype: mx.Dtype
    taps: int = 4  # of its convolution

    @property
    def state(self) -> tuple[int, int, int, int]:
        return 1, self.heads, self.width, self.key_width

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.heads * self.width

    @property
    def corrects(self) -> bool:
        """Whether a write first takes away what the state already recalls for its key."""
        return True


class MambaShapes(DeltaShapes):
    """The sizes of a Mamba2 layer. Its groups are the key heads, and its state size their width."""

    @property
    def corrects(self) -> bool:
        return False


class DeltaKernels(NamedTuple):
    delta_inputs: Callable[..., list[mx.array]]
    tree_delta: Callable[..., mx.array]
    path_delta: Callable[..., tuple[mx.array, list[mx.array], list[mx.array]]]


ChooseDelta = Callable[[DeltaShapes], DeltaKernels]


def delta_inputs(
    shapes: DeltaShapes,
    inputs: mx.array,
    earlier: list[mx.array],
    weight: mx.array,
    inv_scale: float,
    forest: Forest,
) -> list[mx.array]:
    """Gives `mixed` and `joined`. `weight` is `[channels, taps, 1]`; `inv_scale` is mlx-lm's."""
    _, rows, channels = inputs.shape
    scales, remembered = _scales(inv_scale, shapes.dtype), len(earlier) * (shapes.taps - 1)
    return metal_kernel("delta_inputs", "inputs weight scales table earlier*", "mixed joined")(
        inputs=[inputs, weight, scales, forest.table, *filled(earlier)],
        template=[*_template(shapes), ("TAPS", shapes.taps)],
        grid=(SIMD_WIDTH, 2 * shapes.key_heads + shapes.heads, rows),
        threadgroup=(SIMD_WIDTH, 1, 1),
        output_shapes=[(rows, channels), (1, remembered + rows, channels)],
        output_dtypes=[shapes.dtype, inputs.dtype],
    )


def tree_delta(
    shapes: DeltaShapes,
    mixed: mx.array,
    g: mx.array,
    beta: mx.array,
    states: list[mx.array],
    forest: Forest,
) -> mx.array:
    """Gives the answers."""
    (answers,) = metal_kernel("tree_delta", "mixed g beta table state*", "answers")(
        inputs=[mixed, g, beta, forest.table, *filled(states)],
        template=_rule_template(shapes),
        **_threads(shapes, len(states)),
        output_shapes=[(1, len(mixed), shapes.heads, shapes.width)],
        output_dtypes=[shapes.dtype],
    )
    return answers


def path_delta(
    shapes: DeltaShapes,
    mixed: mx.array,
    g: mx.array,
    beta: mx.array,
    joined: mx.array,
    states: list[mx.array],
    paths: Paths,
) -> tuple[mx.array, list[mx.array], list[mx.array]]:
    """Gives the answers of the paths' rows, and each path's last inputs and state."""
    count, remembered = len(states), shapes.taps - 1
    slots = 1 if count == 1 else SLOTS  # an output has a price, even in a slot that is not used
    unused = [(1,)] * (slots - count)
    names = "mixed g beta joined table state*", "answers last_inputs* new_state*"
    answers, *caches = metal_kernel("path_delta", *names, slots)(
        inputs=[mixed, g, beta, joined, paths.table(remembered), *filled(states, slots)],
        template=[*_rule_template(shapes), ("REMEMBERED", remembered), ("SLOTS", slots)],
        **_threads(shapes, count),
        output_shapes=[
            (1, paths.starts[-1], shapes.heads, shapes.width),
            *[(1, remembered, shapes.channels)] * count + unused,
            *[shapes.state] * count + unused,
        ],
        output_dtypes=[shapes.dtype, *[joined.dtype] * slots, *[mx.float32] * slots],
    )
    return answers, caches[:count], caches[slots : slots + count]


def _template(shapes: DeltaShapes) -> list[tuple[str, Any]]:
    return [
        ("T", shapes.dtype),
        ("KEY_HEADS", shapes.key_heads),
        ("KEY_WIDTH", shapes.key_width),
        ("HEADS", shapes.heads),
        ("WIDTH", shapes.width),
    ]


def _rule_template(shapes: DeltaShapes) -> list[tuple[str, Any]]:
    return [*_template(shapes), ("CORRECTS", int(shapes.corrects))]


def _threads(shapes: DeltaShapes, sequences: int) -> dict[str, tuple[int, int, int]]:
    """A SIMD group for each row of each state."""
    return {
        "grid": (SIMD_WIDTH, shapes.width, shapes.heads * sequences),
        "threadgroup": (SIMD_WIDTH, min(shapes.width, _CHANNELS_PER_GROUP), 1),
    }


@cache
def _scales(inv_scale: float, dtype: mx.Dtype) -> mx.array:
    """Of q and of k, rounded as mlx-lm's are, and the epsilon of their norm."""
    rounded = mx.array([inv_scale**2, inv_scale], dtype).tolist()
    return mx.array([*rounded, _QK_EPSILON * inv_scale**2], mx.float32)  # type: ignore[misc]


def convolved(
    conv: Callable[[mx.array], mx.array], inputs: mx.array, earlier: list[mx.array], forest: Forest
) -> tuple[mx.array, mx.array]:
    """`conv` along each row's ancestors and then SiLU, as `[rows, channels]`; and `joined`."""
    joined = mx.concatenate([*earlier, inputs], axis=1)
    taps = earlier[0].shape[1] + 1
    windows = joined.squeeze(0)[forest.windows(taps)]  # a batch, with one output each
    return nn.silu(conv(windows)).squeeze(1), joined


# The twins have another graph for each forest, so they are never compiled.


def delta_inputs_twin(
    shapes: DeltaShapes,
    inputs: mx.array,
    earlier: list[mx.array],
    weight: mx.array,
    inv_scale: float,
    forest: Forest,
) -> list[mx.array]:
    def conv(windows: mx.array) -> mx.array:
        return mx.conv1d(windows, weight, groups=shapes.channels)

    outputs, joined = convolved(conv, inputs, earlier, forest)
    q, k, v = _split(shapes, outputs)
    q, k = normalize_qk(q, k, inv_scale=inv_scale, eps=_QK_EPSILON)
    return [mx.concatenate([each.flatten(1) for each in (q, k, v)], axis=1), joined]


def tree_delta_twin(
    shapes: DeltaShapes,
    mixed: mx.array,
    g: mx.array,
    beta: mx.array,
    states: list[mx.array],
    forest: Forest,
    as_paths: bool = False,
) -> mx.array:
    """The rows of one depth take their step together.

    With `as_paths` they have a mask, as a path's rows do. Without one, mlx-lm takes another kernel.
    """
    state, answers = mx.concatenate(states), []
    for rows, parents in forest.levels:
        is_real = mx.ones((len(rows), 1), mx.bool_) if as_paths else None
        answer, state = _steps(shapes, mixed, g, beta, rows[:, None], state[parents], is_real)
        answers.append(answer)
    by_depth = mx.concatenate([rows for rows, _ in forest.levels])
    return mx.concatenate(answers)[mx.argsort(by_depth)].swapaxes(0, 1)


def path_delta_twin(
    shapes: DeltaShapes,
    mixed: mx.array,
    g: mx.array,
    beta: mx.array,
    joined: mx.array,
    states: list[mx.array],
    paths: Paths,
) -> tuple[mx.array, list[mx.array], list[mx.array]]:
    rows, is_real, real = paths.padded
    answers, state = _steps(shapes, mixed, g, beta, rows, mx.concatenate(states), is_real)
    last_inputs = joined.squeeze(0)[paths.last_inputs(shapes.taps - 1)]

    def apart(x: mx.array) -> list[mx.array]:
        # A mere slice would keep every sequence's part alive.
        return [x] if len(x) == 1 else list(map(mx.contiguous, mx.split(x, len(x))))

    new_inputs, new_states = apart(last_inputs), apart(state)
    # As with the kernel, the caches are computed whenever the answers are.
    answers = mx.depends(answers.flatten(0, 1)[real][None], [*new_inputs, *new_states])
    return answers, new_inputs, new_states


def _steps(
    shapes: DeltaShapes,
    mixed: mx.array,
    g: mx.array,
    beta: mx.array,
    rows: mx.array,
    state: mx.array,
    is_real: mx.array | None = None,
) -> tuple[mx.array, mx.array]:
    """The rule over the rows `[batch, steps]`: their answers, and the last states."""
    rule: Callable[..., tuple[mx.array, mx.array]] = _mamba_rule
    if shapes.corrects:
        is_fused = on_metal() and shapes.key_width % SIMD_WIDTH == 0
        rule = gated_delta_kernel if is_fused else gated_delta_ops
    q, k, v = _split(shapes, mixed[rows])
    return rule(q, k, v, g.squeeze(0)[rows], beta.squeeze(0)[rows], state, is_real)


def _mamba_rule(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    state: mx.array,
    is_real: mx.array | None,
) -> tuple[mx.array, mx.array]:
    """Mamba2's rule in float32, with the arguments of mlx-lm's gated delta."""
    if is_real is not None:
        g, beta = mx.where(is_real[..., None], g, 1), mx.where(is_real[..., None], beta, 0)
    q, k = (mx.repeat(x, v.shape[2] // x.shape[2], axis=2)[:, :, :, None] for x in (q, k))
    decays, updates, answers = g[..., None, None], (beta[..., None] * v)[..., None], []
    for step in range(v.shape[1]):
        state = decays[:, step] * state + updates[:, step] * k[:, step]
        answers.append((state * q[:, step]).sum(-1))
    return mx.stack(answers, axis=1).astype(v.dtype), state


def _split(shapes: DeltaShapes, mixed: mx.array) -> list[mx.array]:
    """q, k and v, each `[..., heads, width]`."""
    keys = shapes.key_heads * shapes.key_width
    parts = mx.split(mixed, [keys, 2 * keys], axis=-1)
    widths = shapes.key_width, shapes.key_width, shapes.width
    return [mx.unflatten(part, -1, (-1, width)) for part, width in zip(parts, widths, strict=True)]


METAL_DELTA = DeltaKernels(delta_inputs, tree_delta, path_delta)
TWIN_DELTA = DeltaKernels(delta_inputs_twin, tree_delta_twin, path_delta_twin)
EXACT_TWIN_DELTA = TWIN_DELTA._replace(tree_delta=partial(tree_delta_twin, as_paths=True))
