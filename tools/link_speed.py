"""What the link between several ranks costs, at Qwen3.8-27B's sizes."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import mlx.core as mx

from dflash2_mlx.kernels.launch import on_metal
from dflash2_mlx.ranks.rank import Rank, order

_WIDTH, _CYCLE_ROWS, _CHUNK_ROWS = 5120, 8, 2048
_SUMS = 128  # in a pass: two for each layer
_HANDED_WIDTHS = 3  # between two ranks: the rows themselves, and the features of two layers
_LAYER_WEIGHTS = 24.4e9  # what the ranks divide: all but the embedding and the head
_ROUNDS = 3


class LinkSpeed(NamedTuple):
    ranks: int
    sum_seconds: float  # of a cycle's rows, with the way off the GPU and back
    hand_off_seconds: float  # of those rows and their features, to the next rank
    bytes_per_second: float
    pass_seconds: float  # of all layers on the slowest rank alone, as its products suggest

    @property
    def tensor_seconds(self) -> float:
        return self.pass_seconds / self.ranks + _SUMS * self.sum_seconds

    @property
    def pipeline_seconds(self) -> float:
        return self.pass_seconds + (self.ranks - 1) * self.hand_off_seconds


def link_speed(rank: Rank) -> LinkSpeed:
    return rank.ask(_measured, is_slow=True)[0]


@order
def _measured(rank: Rank) -> LinkSpeed:
    group = rank.group
    rows = mx.zeros((_CYCLE_ROWS, _WIDTH), mx.bfloat16)
    chunk = mx.zeros((_CHUNK_ROWS, _WIDTH), mx.bfloat16)
    handed = mx.tile(rows, (1, _HANDED_WIDTHS))
    mx.eval(rows, chunk, handed)
    return LinkSpeed(
        group.size(),
        _seconds(group, lambda: _summed(rows, group)) / _SUMS,
        _seconds(group, lambda: _handed_round(handed, group)) / group.size(),
        chunk.nbytes * group.size() / _seconds(group, lambda: _handed_round(chunk, group)),
        _pass_seconds(rows, group),
    )


def _summed(rows: mx.array, group: mx.distributed.Group) -> mx.array:
    """As in a pass, each sum waits for the one before it, and for the GPU's work on that."""
    for _ in range(_SUMS):
        rows = mx.distributed.all_sum(rows / group.size(), group=group)
    return rows


def _handed_round(rows: mx.array, group: mx.distributed.Group) -> mx.array:
    """Once round the ranks, from each to the one below it, which any backend can do."""
    rank, size = group.rank(), group.size()
    above, below = (rank + 1) % size, (rank - 1) % size
    if rank == 0:
        mx.eval(mx.distributed.send(rows, below, group=group))
        return mx.distributed.recv_like(rows, above, group=group)
    received = mx.distributed.recv_like(rows, above, group=group)
    return mx.distributed.send(received + 1, below, group=group)


def _pass_seconds(rows: mx.array, group: mx.distributed.Group) -> float:
    """Scaled up from one 4-bit matrix. On a GPU, that must be too large for the chip's caches."""
    outputs = 2**17 if on_metal() else 2**6
    packed = mx.random.randint(0, 2**31, (outputs, _WIDTH // 8), mx.uint32, key=mx.random.key(0))
    scales = mx.ones((outputs, _WIDTH // 64), rows.dtype)
    mx.eval(packed, scales)
    seconds = _seconds(
        group, lambda: mx.quantized_matmul(rows, packed, scales, scales, group_size=64, bits=4)
    )
    return seconds * _LAYER_WEIGHTS / (outputs * _WIDTH)


def _seconds(group: mx.distributed.Group, work: Callable[[], mx.array]) -> float:
    """The slowest rank's time, in the best round. Agreeing on it starts the next round together."""
    rounds = []
    for _ in range(_ROUNDS):
        started = perf_counter()
        mx.eval(work())
        rounds.append(
            float(mx.distributed.all_max(mx.array(perf_counter() - started), group=group))
        )
    return min(rounds)
