"""One loaded model, and the cycle that advances a batch of its sequences."""

import threading
from collections.abc import Callable
from time import perf_counter

import mlx.core as mx
import mlx.nn as nn

from ..drafter.network import DraftNetwork
from ..errors import DFlashError
from ..images.vision import Vision, vision_of
from ..proposers.protocol import LatticeProposer
from ..sampling.acceptance import Picks, Token
from ..sampling.sampler import check_sampling_kernels
from ..system.gpu_errors import explaining_gpu_errors
from ..system.interrupts import uninterrupted
from ..system.memory import trim_buffer_cache
from ..target.block import Block
from ..target.options import CacheOptions
from ..target.parts import model_name
from ..target.reading import Chunk
from ..target.target import Target
from .drafting import Drafting, proposer_for
from .exactness import Exactness
from .prefix import Prefix, close_blocks
from .prompt import Prompt
from .sequence import Batch, Sequence, pick
from .settings import Settings

# Attention's buffers change size as the context grows, and MLX would keep the old ones.
_TRIM_EVERY = 128  # cycles


class Decoder:
    """Advances sequences on one model. It owns the target and the drafting, and threads that share
    it take turns."""

    def __init__(
        self,
        model: nn.Module,
        drafter: DraftNetwork | LatticeProposer | None = None,
        vision: Vision | None = None,
        *,
        target: Target | None = None,
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        """`vision` is by default what `load` found for this model, and `target` runs the model in
        this process. The planner learns its costs by `clock`, in seconds."""
        self.model = model
        self.drafter = drafter if isinstance(drafter, DraftNetwork) else None
        self.proposer = proposer_for(model, drafter)  # None without a drafter
        self.vision = vision or vision_of(model)
        self.target = target or Target(model, self.proposer.layer_ids if self.proposer else ())
        if self.proposer:
            self._check_drafts()
        if target is None:
            check_sampling_kernels(self.target.parts.vocab_size)
        placeholder = self.vision.placeholder if self.vision else None
        self.drafting = Drafting(self.target, self.proposer, self.drafter, placeholder, clock)
        self._lock = threading.RLock()
        self._cycles = 0
        self._exactness: dict[CacheOptions, Exactness] = {}
        self._on_unknown_cache = Exactness("prompt_cache has a class of cache that we do not know")
        # The prefixes of replies that a caller may abandon. Were one only its generator's, the
        # garbage collector could free its caches before it closed that generator.
        self.streaming: set[Prefix] = set()

    def check(self, settings: Settings) -> None:
        """Refuses drafts that this model cannot verify."""
        if settings.block_size != 1:
            with self._lock:
                self._check_drafts()
        if settings.proposal == "tree" and not self.target.verdicts.takes_trees:
            raise DFlashError(
                "This model's caches or positions cannot verify a tree. Use the walk."
            )

    def exactness(self, options: CacheOptions) -> Exactness:
        """Whether replies on such caches can be exact. The first call finds that out."""
        with self._lock:
            if options not in self._exactness:
                self._exactness[options] = Exactness(self.target.exact_fault(options))
            return self._exactness[options]

    def granted(self, settings: Settings, options: CacheOptions) -> Settings:
        """As `Exactness.granted`, but it checks nothing for a reply that need not be exact."""
        return self.exactness(options).granted(settings) if settings.is_exact else settings

    def new_prefix(
        self,
        options: CacheOptions,
        prompt_cache: list | None = None,
        only_for: Settings | None = None,
    ) -> Prefix:
        """An empty prefix, or one on a caller's `prompt_cache`. It serves any settings, unless
        `only_for` lets it leave out the proposers that those never ask."""
        cache = self.target.new(options, prompt_cache)
        return Prefix(self.target, cache, self.drafting.new_states(only_for))

    def start(self, prefix: Prefix, prompt: Prompt, settings: Settings) -> Sequence:
        self.check(settings)
        settings = self.granted(settings, prefix.facts.options)
        if prefix.facts.is_callers and not self.target.drops_rows(prefix.cache):
            settings = self._on_unknown_cache.granted(settings)
        with self._lock:
            planner = self.drafting.planners.of(prefix.facts.options)
            return Sequence(prefix, prompt.cut_for(settings), settings, planner)

    def reserve(self, sequence: Sequence) -> None:
        """Gives the sequence's KV its own buffers, for the whole prompt."""
        prefix = sequence.prefix
        with self._lock, explaining_gpu_errors():
            self.target.reserve(prefix.cache, prefix.facts.start + sequence.prompt_length)

    def read(
        self,
        sequence: Sequence,
        limits: Chunk | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """Reads the prompt's next chunk, in a pass of its own, and saves a point if one is due.

        The chunk keeps to `limits`, by default those of the sequence's settings. An exact
        prompt keeps to its own cuts instead.
        While an image in it is still being decoded, nothing is read, so that others get a turn.
        `meanwhile` is called between the chunk's layers, and may advance other sequences.
        """
        prefix = sequence.prefix
        with self._lock, explaining_gpu_errors():
            prefix.close_block()
            start, stop = len(prefix.tokens), sequence.next_stop
            if prefix.cuts:
                limits = prefix.cuts.chunk_after(start)
            limits = limits or sequence.settings.chunk_after(prefix.facts.start + start)
            end = min(start + limits.rows, stop)
            if chunk := sequence.tokens[start:end]:
                if self.vision and not self.vision.is_ready(sequence.images, start, end):
                    return
                self.reserve(sequence)
                images = self.vision.rows(sequence.images, start, end) if self.vision else None
                features = self.target.read(
                    prefix.cache, mx.array(chunk), images, limits, meanwhile
                )
                # A saved point needs the drafter's whole window, so none is skipped past `stop`.
                prefix.extend(chunk, features, stop - end)
                trim_buffer_cache()
            sequence.save_if_due()

    def read_together(self, batch: Batch) -> None:
        """Reads each prompt to its next stop, in one pass. It is for a few tokens each, which
        follow any images and have no fixed cuts, and for a model that packs."""
        with self._lock, explaining_gpu_errors():
            chunks, rows = [], []
            for sequence in batch:
                (prefix := sequence.prefix).close_block()
                chunks.append(chunk := sequence.tokens[len(prefix.tokens) : sequence.next_stop])
                rows.append(prefix.rows_for(Block.of(chunk[0], chunk[1:])))
            passed = self.target.verify(rows)  # the logits are never asked for, so no head runs
            self.target.keep({each.cache: range(len(each.tokens)) for each in rows})
            for sequence, chunk, verified in zip(batch, chunks, passed, strict=True):
                sequence.prefix.extend(chunk, verified.features)
                sequence.save_if_due()

    def step(
        self, batch: Batch, look_ahead: bool = True, meanwhile: Callable[[], None] = lambda: None
    ) -> list[list[Token]]:
        """One cycle: each sequence's new tokens, or none if it has failed with its own `error`.

        The sequences have the same cache options. With `look_ahead`, a run of plain steps is
        pipelined, so work is left running. `meanwhile` is called while the device verifies, when
        the caller's own work costs no time.
        """
        with self._lock, explaining_gpu_errors():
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
                self.keep_anchors([sequence])
            sequence.prefix.settle()

    def save_costs(self) -> None:
        """Stores what has been measured, so that the next process need not try it again."""
        with self._lock:
            self.drafting.planners.save()

    def _cycle(
        self, batch: Batch, look_ahead: bool, meanwhile: Callable[[], None]
    ) -> list[list[Token]]:
        plan = self.drafting.plan(batch)
        draft = self.drafting.draft(batch, plan, start_device=mx.async_eval)
        # The host works while the device drafts, and then the device while the host grows trees.
        self.drop_refused_rows(batch, starts_device=any(plan.depths))
        plan.compare_bids()
        if draft.for_host:
            mx.eval(draft.for_host)  # the first wait; fixed walks and plain steps do without
        blocks = self.drafting.propose(batch, plan, draft)
        self.verify(batch, blocks)
        self.keep_anchors(batch)
        picks = pick(batch, blocks)
        pipelines = look_ahead and plan.may_pipeline
        following = self._start_next(batch, blocks, picks) if pipelines else None
        meanwhile()
        mx.eval(picks, [block.drafts for block in blocks])  # the second wait
        emitted = self.commit(batch, blocks, picks, following)
        self.drafting.learn(batch, plan, draft, blocks, emitted)
        return emitted

    def drop_refused_rows(self, batch: Batch, starts_device: bool) -> None:
        """Drops the last cycle's refused rows. A step that was started early has none."""
        prefixes = [sequence.prefix for sequence in batch if not sequence.started_block]
        close_blocks(prefixes)
        if starts_device:
            self.target.start_recurrent_states(prefix.cache for prefix in prefixes)

    def verify(self, batch: Batch, blocks: list[Block]) -> None:
        """Starts one pass over the blocks that are not running yet."""
        fresh = {each: b for each, b in zip(batch, blocks, strict=True) if b.verified is None}
        self._build_pass(fresh)
        self.drafting.stopwatch.graph_is_built()
        mx.async_eval([block.logits for block in fresh.values()])

    def keep_anchors(self, batch: Batch) -> None:
        """Counts each block's first row, which stays whatever becomes of the drafts."""
        for sequence in batch:
            sequence.prefix.keep([0], sequence.tokens[-1:])

    def commit(
        self,
        batch: Batch,
        blocks: list[Block],
        picks: list[Picks | None],
        following: list[Block] | None,
    ) -> list[list[Token]]:
        """Accepts the drafts that the target agrees with, and gives each sequence's new tokens."""
        emitted = list(map(Sequence.commit, batch, blocks, picks))
        for index, sequence in enumerate(batch):
            sequence.started_block = following[index] if following and emitted[index] else None
        self._cycles += 1
        if self._cycles % _TRIM_EVERY == 0:
            trim_buffer_cache()
        return emitted

    def _build_pass(self, blocks: dict[Sequence, Block]) -> None:
        if not blocks:
            return
        rows = [each.prefix.rows_for(b, each.settings.is_exact) for each, b in blocks.items()]
        has_drafts = any(block.rows > 1 for block in blocks.values())  # plain steps are pipelined
        with uninterrupted():  # a cache must not hold rows that its prefix does not know of
            passed = self.target.verify(rows, starts_early=has_drafts)
            for (sequence, block), own, verified in zip(blocks.items(), rows, passed, strict=True):
                block.verified = verified
                sequence.prefix.open(block, own.may_undo)

    def _start_next(
        self, batch: Batch, blocks: list[Block], picks: list[Picks | None]
    ) -> list[Block] | None:
        """Starts the next plain step on tokens that the host has yet to read."""
        if any(block.rows > 1 for block in blocks) or not all(s.may_stay_plain for s in batch):
            return None
        following = [
            Block.of(each.next_anchor(own)) for each, own in zip(batch, picks, strict=True) if own
        ]
        close_blocks([sequence.prefix for sequence in batch])
        # Built before the picks are queued: behind a sampler's many ops, `async_eval` waits for
        # the running step, and the device would then idle through this build.
        self._build_pass(dict(zip(batch, following, strict=True)))
        mx.async_eval(picks)
        mx.async_eval([block.logits for block in following])
        return following

    def _check_drafts(self) -> None:
        if fault := self.target.verdicts.fault:
            raise DFlashError(
                f"Drafting for {model_name(self.model)} would give wrong text: {fault}. "
                "Run it without drafts."
            )
