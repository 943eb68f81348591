"""Keeping what a prompt has read when the GPU fails in one of its chunks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import mlx.core as mx
from mlx.utils import tree_flatten

from ..decoding.prefix import Prefix, SavedPoint
from ..system.gpu_errors import GpuError
from ..target.caches import Growing


@contextmanager
def going_back_on_gpu_error(prefix: Prefix, keep: Callable[[], None]) -> Iterator[None]:
    """If the GPU fails inside, takes the prefix back to where it stood and calls `keep`, provided
    that its rows are unharmed. The error is raised either way."""
    if not prefix.tokens:
        yield
        return
    point = prefix.save()
    before = _checksums(prefix, point)
    try:
        yield
    except GpuError:
        let_failed_work_end()
        with suppress(RuntimeError):  # the GPU may fail again, and then nothing is kept
            prefix.restore(point)
            if _checksums(prefix, point) == before:
                keep()
        raise


def let_failed_work_end() -> None:
    """Takes the errors of work that was queued behind a failure, or a later job would get them."""
    with suppress(RuntimeError):
        mx.synchronize()


def _checksums(prefix: Prefix, point: SavedPoint) -> list[int]:
    """One for each attention buffer, from the last number of each row.

    A point holds its other arrays, so they cannot change. These it shares with the prefix, and the
    failed work may have been moving them to a larger buffer.
    """
    leaves = dict(tree_flatten(prefix.target.dump(prefix.cache, point.snapshot))).values()
    ends = [leaf.array[..., -1:] for leaf in leaves if isinstance(leaf, Growing)]
    sums = [end.view(mx.uint8).astype(mx.uint32).sum() for end in ends]
    mx.eval(sums)
    return list(map(int, sums))
