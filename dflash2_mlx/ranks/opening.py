"""The ranks' steps around a load: joining from a script, saying who has what, and reading."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ..errors import DFlashError
from ..system.memory import trim_buffer_cache, weight_bytes
from ..target.share import share_of
from .agreement import agree_on_options
from .division import read_share
from .launcher import launched
from .pipeline import PipelineShare
from .rank import Rank, order, this_rank


@contextmanager
def script_joined(**options: Any) -> Iterator[None]:
    """If there are other ranks, joins them for `load`. A follower does not come out of this."""
    if not launched():
        yield
        return
    rank = this_rank()
    if rank.has_loaded:
        raise DFlashError("Several ranks can load only once. Start them again for another model.")
    rank.has_loaded = True
    with rank.following() if rank.number else nullcontext():
        agree_on_options(rank, "a script", options)
        yield


def followers_working_sets(own: int) -> list[int]:
    """For rank 0, which chooses a drafter by them. A follower only gives its own."""
    if (rank := this_rank()).number:
        rank.link.send(own)
        return []
    return rank.link.receive()


def about_division(rank: Rank) -> Iterator[str]:
    """How the model is divided, and whether the other way suits the link better."""
    is_pipeline = isinstance(share_of(rank.model), PipelineShare)
    way = "as a pipeline" if is_pipeline else "by tensor parallelism"
    shares = ", ".join(rank.ask(_about_share))
    yield f"The model is divided among {rank.place.size} ranks, {way}: {shares}."
    has_rdma = rank.place.backend == "jaccl"
    if is_pipeline and has_rdma:
        yield "This link has RDMA, so it should be faster without --pipeline, if the heads divide."
    elif not (is_pipeline or has_rdma):
        yield (
            "This link has no RDMA, so on Macs --pipeline should be faster. "
            "To measure it, launch `dflash2 doctor` on the same ranks."
        )


def read_shares(rank: Rank) -> None:
    rank.ask(_read_share, is_slow=True)


@order
def _about_share(rank: Rank) -> str:
    held = f"{weight_bytes(rank.model) / 1e9:.1f} GB"
    if isinstance(share := share_of(rank.model), PipelineShare):
        held = f"layers {share.layers[0]} to {share.layers[-1]} ({held})"
    return f"rank {rank.number} has {held}"


@order
def _read_share(rank: Rank) -> None:
    read_share(rank.model)
    trim_buffer_cache()
