"""A target, its picks and a drafter that replay recorded replies, and a clock that they advance.

They run no model. Each passes on just enough for the real cycle to work.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace

import mlx.core as mx

from dflash2_mlx.planning.costs import DraftWork, PassWork
from dflash2_mlx.sampling.acceptance import Picks, Token
from dflash2_mlx.target.block import Verified
from dflash2_mlx.target.caches import CacheFacts
from dflash2_mlx.target.probe import Verdicts

from .machines import Machine
from .replies import DEPTH, Reply

_UNREAD = mx.array([0], mx.uint32)  # for an array whose values nothing looks at


@dataclass
class Clock:
    """The host's time, and that of a device which works through its queue. In milliseconds."""

    machine: Machine
    noise: Callable[[float], float]  # from what some work costs to what it takes this time
    now: float = 0.0
    _device_is_free: float = 0.0

    def seconds(self) -> float:
        return self.now / 1000

    def queue(self, cost: float) -> float:
        """Gives the device some work, and says when that will be done."""
        self._device_is_free = max(self.now, self._device_is_free) + self.noise(cost)
        return self._device_is_free

    def wait_until(self, time: float) -> None:
        self.now = max(self.now, time)


@dataclass(eq=False)
class Cache:
    """Stands for a sequence's caches, for their handle, and for the features of any of its rows."""

    reply: Reply
    before: int  # tokens before the prompt
    read: int = 0

    def __getitem__(self, rows):
        return self


class ReplayedTarget:
    """A pass takes its time, and the "logits" are when it will be done."""

    model = None
    verdicts = Verdicts(fault=None, takes_trees=True, packs=True)

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.passes: list[list[PassWork]] = []  # until whoever records them takes them out

    def exact_fault(self, options) -> None:
        """Exact passes only take another time."""

    def new(self, options, prompt_cache: Cache) -> Cache:
        self._options = options
        return prompt_cache

    def facts(self, cache: Cache) -> CacheFacts:
        return CacheFacts(self._options, is_callers=False, start=cache.before, unquantized_rows=0)

    def read(self, cache: Cache, tokens, *_) -> Cache:
        cache.read += len(tokens)
        return cache

    def verify(self, blocks, starts_early) -> list[Verified]:
        work = [
            PassWork(len(b.tokens), bool(b.parents), b.cache.before + b.cache.read) for b in blocks
        ]
        self.passes.append(work)
        self._clock.now += self._clock.machine.host
        machine = self._clock.machine
        machine = machine.exact if any(block.exact for block in blocks) else machine
        done = self._clock.queue(machine.pass_time(work))
        return [Verified(done, block.cache) for block in blocks]

    def keep(self, paths: dict[Cache, list[int]]) -> None:
        for cache, path in paths.items():
            cache.read += len(path)

    def _nothing_to_do(self, *_) -> None:
        """There are no arrays to compute or to free."""

    reserve = settle = free = start_recurrent_states = _nothing_to_do


@dataclass
class ReplayedPicks:
    """An acceptance rule under which the target always picks the recorded reply's next token."""

    reply: Reply
    clock: Clock

    def pick(self, tokens, block) -> Picks:
        return Picks(_UNREAD, block.logits)

    def accept(self, tokens, block, picks):
        self.clock.wait_until(picks.logits)
        row = 0
        for position in range(len(tokens) - len(self.reply.prompt), len(self.reply.tokens)):
            token = self.reply.tokens[position]
            row = block.child(row, token) if block.rows > 1 else None
            yield Token(token, _UNREAD, row)
            if row is None:
                return


class ReplayedDrafter:
    """Gives the lattice that was recorded at each anchor.

    As an MTP head, it costs a pass for each draft, and gives only the walk and its runners-up.
    """

    layer_ids = ()
    can_sample = False  # the noise is in the recordings
    kernels = SimpleNamespace(walk=lambda scores, walks, *_: (walks, walks))

    def __init__(self, clock: Clock, depths) -> None:
        self._clock, self.depths, self._is_mtp = clock, depths, depths.per_pass == 1
        self.drafts: list[list[DraftWork]] = []  # until whoever records them takes them out

    def new_state(self) -> "_DrafterState":
        return _DrafterState()

    def draft(self, requests, start_device) -> list["_Lattice"]:
        work, lattices = [], []
        for state, _, depth, _ in requests:
            reply = state.cache.reply
            context = state.cache.before + state.observed
            anchor = state.observed - len(reply.prompt)
            work.append(DraftWork(self.depths.passes(depth), context, self.depths.size(depth)))
            lattices.append(_Lattice(reply, anchor, depth, self._is_mtp))
        self.drafts.append(work)
        cost = self._clock.machine.draft_time(work, self._is_mtp)
        self._clock.wait_until(self._clock.queue(cost))
        return lattices


@dataclass
class _DrafterState:
    cache: Cache | None = None
    observed: int = 0
    arrays = ()

    def observe(self, tokens, features: Cache) -> None:
        self.cache = features
        self.observed += len(tokens)

    def catch_up(self, upcoming=0) -> None:
        """Nothing is put off."""


class _Lattice:
    """A recorded lattice. For a fixed walk, its only candidates are the walk's own tokens."""

    temperature, scores, noise = 0.0, _UNREAD, _UNREAD

    def __init__(self, reply: Reply, anchor: int, depth: int, has_stem: bool) -> None:
        self._depth, self._has_stem = depth, has_stem
        self._recorded = reply.lattices[anchor]
        if not has_stem and not (DEPTH + 1) // 2 <= depth <= DEPTH:
            self._recorded = reply.lattice_of_depth(anchor, depth)

    def without(self, token) -> "_Lattice":
        return self

    def drawn(self, draw) -> "_Lattice":
        return self

    def for_host(self):
        return ()

    def on_host(self):
        whole, depth = self._recorded, self._depth
        stem = whole.best_slots[:depth] if self._has_stem else None
        return whole.candidates[:depth], whole.probabilities[:depth], stem

    @cached_property
    def candidates(self) -> mx.array:
        return mx.array(self._recorded.walk[: self._depth], mx.uint32)
