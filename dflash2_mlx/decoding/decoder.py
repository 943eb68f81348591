"""One loaded model, and the cycle that advances a batch of its sequences."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..drafter.network import DraftNetwork
from ..errors import DFlashError
from ..images.vision import vision_of
from ..planning.planner import Claim, Outcome, Plan, Planner
from ..proposers.copy import CopyProposer
from ..proposers.joining import proposer_for
from ..proposers.lattice import HostLattice, NoisyLattice, draw_by, walk, without
from ..proposers.protocol import DraftRequest, LatticeProposer, Proposer
from ..sampling.acceptance import Picks, Token
from ..system.interrupts import uninterrupted
from ..target.block import Block
from ..target.caches.cache import TargetCache
from ..target.caches.options import CacheOptions
from ..target.parts import model_name
from ..target.target import Target
from .mismatch import MismatchWatch
from .prefix import Prefix
from .prompt import Prompt
from .sequence import Sequence
from .settings import Settings
from .stopwatch import Stopwatch
from .stored_planners import StoredPlanners

# Attention's buffers change size as the context grows, and MLX would keep the old ones.
_CLEAR_CACHE_EVERY = 256  # tokens of a sequence

Batch = list[Sequence]


class Decoder:
    """Advances sequences on one model. It owns the target, the proposers and the planner, and
    threads that share it take turns."""

    def __init__(
        self, model: nn.Module, drafter: DraftNetwork | LatticeProposer | None = None
    ) -> None:
        self.model = model
        self.drafter = drafter if isinstance(drafter, DraftNetwork) else None
        self.lattices = proposer_for(model, drafter)
        self.vision = vision_of(model)
        self.copies = CopyProposer(self.vision.placeholder if self.vision else None)
        self.target = Target(model, self.lattices.layer_ids if self.lattices else ())
        if self.lattices:
            self._check_drafts()
            depth, is_stepwise = self.lattices.full_depth, self.lattices.is_stepwise
            planner = partial(Planner, depth, self.target.verdicts.takes_trees, is_stepwise)
        else:  # copies are chains, and plain steps must not wait for the probe
            planner = partial(Planner, 0, takes_trees=False)
        self.planners = StoredPlanners(planner, model, drafter)
        self.stopwatch = Stopwatch()
        self._mismatch = MismatchWatch()
        self._lock = threading.RLock()

    def check(self, settings: Settings) -> None:
        """Refuses drafts that this model cannot verify."""
        if settings.block_size != 1:
            with self._lock:
                self._check_drafts()
        if settings.proposal == "tree" and not self.target.verdicts.takes_trees:
            raise DFlashError(
                "This model's caches or positions cannot verify a tree. Use the walk."
            )

    def new_prefix(
        self, options: CacheOptions, entries: list | None = None, only_for: Settings | None = None
    ) -> Prefix:
        """An empty prefix, or one on a caller's `prompt_cache`. It serves any settings, unless
        `only_for` lets it leave out the proposers that those never ask."""
        proposers: list[Proposer[Any] | None] = [self.copies, self.lattices]
        if only_for and only_for.block_size == 1:
            proposers = []
        elif only_for and only_for.proposal == "copy":
            proposers = [self.copies]
        states = {proposer: proposer.new_state() for proposer in proposers if proposer}
        return Prefix(TargetCache(self.model, options, entries), states)

    def start(self, prefix: Prefix, prompt: Prompt, settings: Settings) -> Sequence:
        self.check(settings)
        with self._lock:
            return Sequence(prefix, prompt, settings, self.planners.of(prefix.cache.options))

    def read(self, sequence: Sequence, most_tokens: int | None = None) -> None:
        """Reads the prompt's next chunk, in a pass of its own, and saves a point if one is due.

        A chunk has up to `most_tokens` tokens, by default the sequence's `prefill_step_size`.
        While an image in it is still being decoded, nothing is read, so that others get a turn.
        """
        prefix = sequence.prefix
        with self._lock:
            prefix.close_block()
            start, stop = len(prefix.tokens), min([*sequence.to_save, len(sequence.tokens) - 1])
            end = min(start + (most_tokens or sequence.settings.prefill_step_size), stop)
            if chunk := sequence.tokens[start:end]:
                if self.vision and not self.vision.is_ready(sequence.images, start, end):
                    return
                images = self.vision.rows(sequence.images, start, end) if self.vision else None
                features = self.target.read(prefix.cache, mx.array(chunk), images)
                # A saved point needs the drafter's whole window, so none is skipped past `stop`.
                prefix.extend(chunk, features, stop - end)
                mx.clear_cache()
            if sequence.to_save[:1] == [end]:
                sequence.saved.append(prefix.save())
                del sequence.to_save[0]

    def step(
        self, batch: Batch, look_ahead: bool = True, meanwhile: Callable[[], None] = lambda: None
    ) -> list[list[Token]]:
        """One cycle: each sequence's new tokens, or none if it has failed with its own `error`.

        The sequences have the same cache options. With `look_ahead`, a run of plain steps is
        pipelined, so work is left running. `meanwhile` is called while the device verifies, when
        the caller's own work costs no time.
        """
        with self._lock:
            if len(batch) > 1 and not self.target.verdicts.packs:
                return [self._cycle([sequence], False, meanwhile)[0] for sequence in batch]
            return self._cycle(batch, look_ahead, meanwhile)

    def complete(self, sequence: Sequence) -> None:
        """Reads the last token too, which leaves the caches ready for whatever follows it."""
        with self._lock, uninterrupted():
            if not sequence.started_block:
                sequence.prefix.close_block()  # an interrupted cycle may have read it already
            if sequence.generated and len(sequence.prefix.tokens) < len(sequence.tokens):
                self.verify([sequence], [sequence.started_block or Block.of(sequence.tokens[-1])])
            sequence.prefix.settle()

    def save_costs(self) -> None:
        """Stores what has been measured, so that the next process need not try it again."""
        with self._lock:
            self.planners.save()

    def _cycle(
        self, batch: Batch, look_ahead: bool, meanwhile: Callable[[], None]
    ) -> list[list[Token]]:
        self.stopwatch.start()
        plan = batch[0].planner.plan(list(map(self._claim, batch)))
        walks, lattices = self.draft(batch, plan)  # waits, if a lattice must reach the host
        blocks = self.propose(batch, plan, walks, lattices)
        self.verify(batch, blocks)
        picks = self.pick(batch, blocks)
        following = self._start_next(batch, blocks, picks) if look_ahead and plan.rests else None
        meanwhile()
        mx.eval(picks, [block.drafts for block in blocks])  # the cycle's wait
        emitted = self.commit(batch, blocks, picks, following)
        self._learn(batch, plan, blocks, lattices, emitted)
        return emitted

    def draft(
        self, batch: Batch, plan: Plan
    ) -> tuple[dict[Sequence, Block], dict[Sequence, HostLattice]]:
        """Runs the drafter once. Fixed walks stay on the device; other lattices reach the host."""
        depths = {each: depth for each, depth in zip(batch, plan.depths, strict=True) if depth}
        if not (depths and (proposer := self.lattices)):
            return {}, {}
        with self.stopwatch.drafting():
            requests = [_request(proposer, *each, proposer.can_sample) for each in depths.items()]
            walked: dict[Sequence, NoisyLattice] = {}
            read: dict[Sequence, NoisyLattice] = {}
            for each, asked, lattice in zip(
                depths, requests, proposer.draft(requests), strict=True
            ):
                if each.images and self.vision:
                    lattice = without(lattice, self.vision.placeholder)
                noisy = NoisyLattice.of(lattice, asked.draw)
                (walked if each.settings.is_fixed_walk else read)[each] = noisy
            anchors = [each.tokens[-1] for each in walked]
            walks = walk(list(walked.values()), anchors, proposer.kernels) if walked else []
            on_host = _await_lattices(batch, plan, list(read.values())) if read else []
        return dict(zip(walked, walks, strict=True)), dict(zip(read, on_host, strict=True))

    def propose(
        self,
        batch: Batch,
        plan: Plan,
        walks: dict[Sequence, Block],
        lattices: dict[Sequence, HostLattice],
    ) -> list[Block]:
        """Each sequence's block, with the rows that the planner gives it."""
        blocks = []
        for each, drafts in zip(batch, plan.choose(list(map(lattices.get, batch))), strict=True):
            block = each.started_block or walks.get(each)
            blocks.append(
                each.revise(block or Block.of(each.tokens[-1], drafts.tokens, drafts.parents))
            )
        return blocks

    def verify(self, batch: Batch, blocks: list[Block]) -> None:
        """Starts one pass over the blocks that are not running yet, and counts each anchor."""
        fresh = {each: b for each, b in zip(batch, blocks, strict=True) if b.verified is None}
        self._pass_over(fresh)
        for sequence in batch:
            sequence.prefix.keep([0], sequence.tokens[-1:])
        self.stopwatch.graph_is_built()
        mx.async_eval([block.logits for block in fresh.values()])

    def pick(self, batch: Batch, blocks: list[Block]) -> list[Picks | None]:
        return list(map(Sequence.pick, batch, blocks))

    def commit(
        self,
        batch: Batch,
        blocks: list[Block],
        picks: list[Picks | None],
        following: list[Block] | None,
    ) -> list[list[Token]]:
        emitted = list(map(Sequence.commit, batch, blocks, picks))
        for index, sequence in enumerate(batch):
            sequence.started_block = following[index] if following and emitted[index] else None
            if sequence.generated % _CLEAR_CACHE_EVERY < len(emitted[index]):
                mx.clear_cache()
        return emitted

    def _claim(self, sequence: Sequence) -> Claim:
        copies, prefix = None, sequence.prefix
        if sequence.member.needs_copies:
            (copies,) = self.copies.draft([_request(self.copies, sequence, sequence.deepest)])
        context = prefix.cache.start + len(prefix.tokens)
        return Claim(sequence.member, context, sequence.deepest, copies)

    def _pass_over(self, blocks: dict[Sequence, Block], may_undo: bool = False) -> None:
        if not blocks:
            return
        prefixes = [sequence.prefix for sequence in blocks]
        with uninterrupted():  # a cache must not hold rows that its prefix does not know of
            for prefix in prefixes:
                prefix.close_block()
            # Only a caller's cache must end exactly, and a rotating one pays a copy for this.
            saved = [p.cache.save() if may_undo and p.cache.is_callers else None for p in prefixes]
            rows = [(each.prefix.cache, b.tokens, b.parents) for each, b in blocks.items()]
            each = zip(prefixes, blocks.values(), self.target.verify(rows), saved, strict=True)
            for prefix, block, verified, before in each:
                block.verified = verified
                prefix.open(block, before)

    def _start_next(
        self, batch: Batch, blocks: list[Block], picks: list[Picks | None]
    ) -> list[Block] | None:
        """Starts the next plain step on tokens that the host has yet to read."""
        if any(block.rows > 1 for block in blocks) or not all(s.may_stay_plain for s in batch):
            return None
        following = [
            Block.of(each.next_anchor(own)) for each, own in zip(batch, picks, strict=True) if own
        ]
        # Built before the picks are queued: behind a sampler's many ops, `async_eval` waits for
        # the running step, and the device would then idle through this build.
        self._pass_over(dict(zip(batch, following, strict=True)), may_undo=True)
        mx.async_eval(picks)
        mx.async_eval([block.logits for block in following])
        return following

    def _learn(
        self,
        batch: Batch,
        plan: Plan,
        blocks: list[Block],
        lattices: dict[Sequence, HostLattice],
        emitted: list[list[Token]],
    ) -> None:
        """Tells the planner what the cycle gave, and what it took as far as that is known."""
        outcomes, has_walk = [], False
        for each, depth, block, tokens in zip(batch, plan.depths, blocks, emitted, strict=True):
            outcomes.append(Outcome(block.rows, bool(block.parents), [t.id for t in tokens]))
            has_walk |= depth > 0 and each not in lattices
            if tokens and each in lattices:
                self._mismatch.count(tokens[0].id == lattices[each].best_first_token)
            elif tokens and depth:
                self._mismatch.count(tokens[0].row is not None)

        early = [isinstance(block.anchor, mx.array) for block in blocks]
        seconds = self.stopwatch.stop(
            is_plain=all(block.rows == 1 for block in blocks),
            began_early=any(early),
            began_next=any(each.started_block for each in batch),
        )
        # A walk's time cannot be told from the pass's, and a first token's holds the prompt's end.
        if has_walk or any(early) != all(early) or any(each.cycles == 0 for each in batch):
            plan.learn(outcomes, None, None)
        else:
            plan.learn(outcomes, self.stopwatch.draft_seconds, seconds)

    def _check_drafts(self) -> None:
        if fault := self.target.verdicts.fault:
            raise DFlashError(
                f"Drafting for {model_name(self.model)} would give wrong text: {fault}. "
                "Run it without drafts."
            )


def _request(
    proposer: Proposer[Any], sequence: Sequence, depth: int, samples: bool = False
) -> DraftRequest:
    draw = draw_by(sequence.rule, len(sequence.tokens)) if samples else None
    return DraftRequest(sequence.prefix.state_of(proposer), sequence.tokens[-1], depth, draw)


def _await_lattices(batch: Batch, plan: Plan, lattices: list[NoisyLattice]) -> list[HostLattice]:
    arrays = [(lattice.candidates, lattice.probabilities(), lattice.stem) for lattice in lattices]
    mx.async_eval(arrays)
    # The host works while the device drafts, and then the device while the host grows trees.
    prefixes = [sequence.prefix for sequence in batch if not sequence.started_block]
    for prefix in prefixes:
        prefix.close_block()
    mx.async_eval([prefix.cache.recurrent_states for prefix in prefixes])
    plan.review()
    mx.eval(arrays)
    return [HostLattice.read(*each) for each in arrays]
