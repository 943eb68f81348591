"""What the cycle needs of any source of drafts."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar, runtime_checkable

import mlx.core as mx

from ..checks import MAX_BLOCK_SIZE
from ..drafter.lattice import Draw, Lattice, StartDevice, stay_lazy
from ..kernels.choice import Kernels

Suggestion = TypeVar("Suggestion")

# Plain steps leave a drafter up to this many rows, which it reads in one pass over its weights.
MOST_UNREAD = 64


class ProposerState(Protocol):
    """What a proposer remembers of one sequence. It lives with that sequence's prefix."""

    def observe(self, tokens: list[int], features: mx.array) -> None:
        """Takes in rows that the target has kept. `features` is `[rows, taps * hidden]`."""

    def catch_up(self, upcoming: int = 0) -> None:
        """Queues any work that `observe` put off. `upcoming` more rows precede the next draft."""

    def copy(self) -> Self:
        """A state that goes on from here on its own. It must be cheap: saved points hold one."""

    def dump(self) -> Any:
        """What the disk is to keep once it has caught up: lists of arrays, of `Growing` arrays and
        of what JSON can hold."""

    def load(self, dump: Any, tokens: list[int]) -> None:
        """Makes a new state what one was after `tokens`. The dump's arrays come back unmarked.
        With None for a dump, it goes on after `tokens` without their features."""

    @property
    def arrays(self) -> list[mx.array]:
        """All that it holds on the device."""


class Depths(NamedTuple):
    """The depths that a drafter offers the planner, and their price in passes of the drafter."""

    choices: tuple[int, ...] = (0,)  # rising; the default is that of no drafter
    per_pass: int = MAX_BLOCK_SIZE  # drafts that one pass can give: all of them, or one
    trained: int | None = None  # the depth at which a drafter of whole blocks does best

    @classmethod
    def of_block(cls, block_size: int) -> "Depths":
        """Half a block, which costs a batch less; a whole one; and two, if that is 16 rows."""
        trained = max(block_size - 1, 1)
        halves = [block_size // 2 - 1] if block_size >= 8 else []
        return cls((*halves, trained, *([15] if block_size == 8 else [])), trained=trained)

    @property
    def usual(self) -> int:
        return self.trained or self.choices[-1]

    @property
    def usual_rows(self) -> int:
        """A sequence's rows in one pass."""
        return self.trained + 1 if self.trained else 1

    def passes(self, depth: int) -> int:
        return math.ceil(depth / self.per_pass)

    def size(self, depth: int) -> float:
        """The rows of one pass to this depth, as a share of the usual ones."""
        return (depth + 1) / self.usual_rows if self.trained else 1.0


class DraftRequest(NamedTuple):
    state: ProposerState
    anchor: int  # follows the rows that the state has observed
    depth: int  # how many tokens past the anchor to draft
    draw: Draw | None = None  # for a proposer that picks drafts as it goes; None if greedy


class Proposer(Protocol[Suggestion]):
    """A source of drafts. It belongs to a model, and holds nothing of any sequence."""

    layer_ids: tuple[int, ...]  # the target's layers whose outputs are its features

    def new_state(self) -> ProposerState: ...

    def draft(self, requests: Sequence[DraftRequest]) -> list[Suggestion]:
        """What may follow each request's anchor. A network runs once for them all."""


@runtime_checkable
class LatticeProposer(Proposer[Lattice], Protocol):
    """A network that offers a few candidates for each position, and scores the steps between."""

    depths: Depths
    # Whether sampling each row gives drafts that fit together. If not, the best token does better.
    can_sample: bool
    kernels: Kernels

    def draft(
        self, requests: Sequence[DraftRequest], start_device: StartDevice = stay_lazy
    ) -> list[Lattice]: ...
