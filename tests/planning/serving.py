"""Serves recorded replies through the real decoder, on a simulated machine, and notes each cycle.

Only the target, its picks, the drafter and the clock are stand-ins. So the planner is asked, told
and timed just as it is for a user.
"""

import copy
import signal
from collections.abc import Callable, Iterable
from contextlib import contextmanager
from typing import NamedTuple

from dflash2_mlx import make_sampler
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.prompt import Prompt
from dflash2_mlx.decoding.sequence import Batch, Sequence
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.planning.costs import DraftWork, PassWork
from dflash2_mlx.proposers.protocol import Depths
from dflash2_mlx.target.options import CacheOptions

from .machines import Machine
from .replies import DEPTH, Reply
from .stand_ins import Cache, Clock, ReplayedDrafter, ReplayedPicks, ReplayedTarget

_DEPTHS = Depths.of_block(DEPTH + 1)
# A real head offers 8, but the recordings end at 7.
_MTP_DEPTHS = Depths((1, 2, 3, 4, 6, DEPTH), per_pass=1)


class Request(NamedTuple):
    reply: Reply
    block_size: int | str = "auto"
    proposal: str = "auto"
    context: int = 0  # tokens before the prompt
    exact: bool = False


class Cycle(NamedTuple):
    shapes: list[PassWork]  # each sequence's part in the target's pass
    drafted: list[DraftWork]  # only for those that the drafter ran for
    is_mtp: bool
    pipelined: bool  # whether its pass was started in the cycle before
    positions: list[int]  # how many tokens each reply had before it
    tokens: int

    def time(self, machine: Machine, earlier: int = 0) -> float:
        """As if each sequence had `earlier` more tokens of context."""
        time = machine.pass_time(self.shapes, earlier)
        if self.drafted:
            time += machine.draft_time(self.drafted, self.is_mtp, earlier)
        return time if self.pipelined else time + machine.host


def rate(cycles: list[Cycle], machine: Machine, earlier: int = 0) -> float:
    """Tokens per millisecond, at the machine's costs without any noise."""
    time = sum(cycle.time(machine, earlier) for cycle in cycles)
    return sum(cycle.tokens for cycle in cycles) / time


@contextmanager
def _without_interrupt_handler():
    """Ctrl-C then ends the process at once. Holding it back would slow every cycle down."""
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


class Server:
    """One decoder on one machine. Its planner is cold at first, and warm in later calls."""

    def __init__(
        self,
        machine: Machine,
        noise: Callable[[float], float] = float,
        is_mtp: bool = False,
        caller_time: float = 0.0,
    ) -> None:
        """`noise` turns a cost into the time taken. `caller_time` passes after each cycle."""
        self.clock, self._is_mtp, self._caller_time = Clock(machine, noise), is_mtp, caller_time
        self._target = ReplayedTarget(self.clock)
        self._drafter = ReplayedDrafter(self.clock, _MTP_DEPTHS if is_mtp else _DEPTHS)
        self._decoder = Decoder(None, self._drafter, target=self._target, clock=self.clock.seconds)
        self.planner = self._decoder.drafting.planners.of(CacheOptions())
        self.exact_planner = self._decoder.drafting.planners.of(CacheOptions(), exact=True)

    def copy(self) -> "Server":
        """Another server that goes on from here, with all that the planner has learned."""
        noise = copy.deepcopy(self.clock.noise)
        other = Server(self.clock.machine, noise, self._is_mtp, self._caller_time)
        vars(other.planner).update(copy.deepcopy(vars(self.planner)))
        return other

    @_without_interrupt_handler()
    def serve(self, requests: Iterable[Request], at_once: int = 1) -> list[Cycle]:
        """A request joins as soon as another has ended, so the batch shrinks only at the end."""
        waiting, batch, cycles = list(requests), [], []
        while waiting or batch:
            while waiting and len(batch) < at_once:
                batch.append(self._start(waiting.pop(0)))
            cycles.append(self._step(batch))
            batch = [each for each in batch if not each.finish_reason]
        return cycles

    def _start(self, request: Request) -> Sequence:
        reply, block_size, proposal, context, exact = request
        sampler = make_sampler(temp=1.0, seed=0) if reply.is_sampled else None
        settings = Settings(block_size, proposal, len(reply.tokens), sampler, exact=exact)
        prefix = self._decoder.new_prefix(CacheOptions(), Cache(reply, context), settings)
        sequence = self._decoder.start(prefix, Prompt(reply.prompt), settings)
        sequence.rule = ReplayedPicks(reply, self.clock)
        while sequence.is_reading:
            self._decoder.read(sequence)
        return sequence

    def _step(self, batch: Batch) -> Cycle:
        positions, pipelined = [each.generated for each in batch], bool(batch[0].started_block)
        emitted = self._decoder.step(batch)
        for each in batch:
            if each.error:
                raise each.error
        self.clock.now += self._caller_time
        # A pass that is left over is the next cycle's, which was started early.
        shapes = self._target.passes.pop(0)
        drafted = self._drafter.drafts.pop() if self._drafter.drafts else []
        return Cycle(shapes, drafted, self._is_mtp, pipelined, positions, sum(map(len, emitted)))
