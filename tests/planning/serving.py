"""Drives the real planner as the decoder does, with recorded lattices and a simulated clock."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from dflash2_mlx.planning.bidders import Claim
from dflash2_mlx.planning.costs import PassWork
from dflash2_mlx.planning.planner import Planner
from dflash2_mlx.proposers.copy import Copies, CopyProposer
from dflash2_mlx.proposers.protocol import Depths
from dflash2_mlx.target.block import Block

from .machines import Machine
from .replies import DEPTH, Reply, as_chain


class Request(NamedTuple):
    reply: Reply
    block_size: int | str = "auto"
    proposal: str = "auto"
    context: int = 0  # tokens before the prompt


class Cycle(NamedTuple):
    shapes: list[PassWork]
    drafted: list[int]  # the contexts of those that the drafter ran for
    pipelined: bool
    positions: list[int]  # how many tokens each reply had before it
    tokens: int
    passes: list[int]  # for each of `drafted`, if the drafter is stepwise

    def time(self, machine: Machine, earlier: int = 0) -> float:
        """As if each sequence had `earlier` more tokens of context."""
        shapes = [(rows, branches, own + earlier) for rows, branches, own in self.shapes]
        time = machine.pass_time(shapes, self.pipelined)
        if self.drafted:
            time += machine.draft_time([own + earlier for own in self.drafted], self.passes)
        return time


def rate(cycles: list[Cycle], machine: Machine, earlier: int = 0) -> float:
    """Tokens per millisecond, at the machine's costs without any jitter."""
    time = sum(cycle.time(machine, earlier) for cycle in cycles)
    return sum(cycle.tokens for cycle in cycles) / time


def copies_after(text) -> Copies:
    """The last token of `text` is the anchor."""
    index = CopyProposer().new_state()
    index.observe(list(text[:-1]))
    return index.copies(text[-1])


class _Running:
    def __init__(self, planner: Planner, request: Request) -> None:
        self.reply, self.done = request.reply, 0
        self.member = planner.new_bidder(request.block_size, request.proposal, self.reply.sampling)
        self.walks = request.block_size != "auto" and request.proposal == "walk"
        self._start = request.context + len(self.reply.prompt) - 1
        self._anchor, self._index = self.reply.prompt[-1], CopyProposer().new_state()
        self._unobserved = self.reply.prompt[:-1]  # as in a prefix, until the next claim

    @property
    def left(self) -> int:
        return len(self.reply.tokens) - self.done

    def claim(self, started: bool) -> Claim:
        deepest = 0 if started or self.done == 0 else self.left - 1
        copies = None
        if self.member.needs_copies:
            self._index.observe(self._unobserved)
            copies = self._index.copies(self._anchor)
        return Claim(self.member, self._start + self.done, deepest, copies)

    def lattice(self, depth: int):
        if not depth or self.walks:
            return None
        lattice = self.reply.lattices[self.done - 1]
        return as_chain(lattice, depth) if self.member._depths.per_pass == 1 else lattice

    def walk(self, depth: int) -> Block:
        tokens, slot = [], 0
        for step in range(depth):
            lattice = self.reply.lattices[self.done - 1]
            slot = lattice.probabilities[step, slot].argmax()
            tokens.append(lattice.candidates[step][slot])
        return Block.of(0, tokens)

    def verify(self, drafts: Block) -> list[int]:
        parents = drafts.parents[1:] if drafts.parents else range(drafts.rows - 1)
        rows = {
            step: row
            for row, step in enumerate(zip(parents, drafts.drafts.tolist(), strict=True), 1)
        }
        emitted, row = [], 0
        while row is not None:
            emitted.append(self.reply.tokens[self.done + len(emitted)])
            row = rows.get((row, emitted[-1]))
        self._unobserved = [self._anchor, *emitted[:-1]]
        self._anchor, self.done = emitted[-1], self.done + len(emitted)
        return emitted


@dataclass
class Server:
    """One planner on one machine. It is cold at first, and warm in later calls of `serve`."""

    machine: Machine
    clock: Callable[[float], float] = float  # from what a pass costs to what the planner is told
    slow_caller: bool = False  # then no pipelined step is timed
    is_stepwise: bool = False

    def __post_init__(self) -> None:
        self.planner = Planner(
            Depths((1, 2, 3, 4, 6, DEPTH), 1) if self.is_stepwise else Depths((DEPTH,)),
            takes_trees=True,
        )

    def serve(self, requests: Iterable[Request], at_once: int = 1) -> list[Cycle]:
        """A request joins as soon as another has ended, so the batch shrinks only at the end."""
        waiting, batch, cycles, started = list(requests), [], [], False
        while waiting or batch:
            while waiting and len(batch) < at_once:
                batch.append(_Running(self.planner, waiting.pop(0)))
            cycle, started = self._cycle(batch, started)
            cycles.append(cycle)
            batch = [each for each in batch if each.left]
        return cycles

    def _cycle(self, batch: list[_Running], started: bool) -> tuple[Cycle, bool]:
        """`started` says that the last cycle began this one's pass. Gives the same for the next."""
        claims, positions = [each.claim(started) for each in batch], [each.done for each in batch]
        plan = self.planner.plan(claims)
        chosen = plan.choose([*map(_Running.lattice, batch, plan.depths)])
        starts_next = plan.may_pipeline and all(each.done and each.left > 1 for each in batch)
        blocks, outcomes, shapes, drafted = [], [], [], []
        for each, claim, depth, drafts in zip(batch, claims, plan.depths, chosen, strict=True):
            blocks.append(each.walk(depth) if each.walks else drafts.as_block(0))
            outcomes.append(each.verify(blocks[-1]))
            shapes.append(PassWork(blocks[-1].rows, bool(blocks[-1].parents), claim.context))
            if depth:
                drafted.append(claim.context)

        passes = [depth for depth in plan.depths if depth and self.is_stepwise]
        draft_seconds = pass_seconds = None
        ends_a_run = started != starts_next
        walks = any(each.walks and depth for each, depth in zip(batch, plan.depths, strict=True))
        if not (ends_a_run or walks or 0 in positions or (started and self.slow_caller)):
            if drafted:
                draft_seconds = self.clock(self.machine.draft_time(drafted, passes)) / 1000
            pass_seconds = self.clock(self.machine.pass_time(shapes, started)) / 1000
        plan.learn(blocks, outcomes, draft_seconds, pass_seconds)
        tokens = sum(len(outcome) for outcome in outcomes)
        return Cycle(shapes, drafted, started, positions, tokens, passes), starts_next
