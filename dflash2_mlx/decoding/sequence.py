"""One request's state. It runs no model: a `Decoder` advances it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from ..planning.planner import Planner
from ..sampling.acceptance import Match, Picks, Token, choose_rule
from ..sampling.guide import Guide
from ..sampling.picking import Request, pick_together
from ..sampling.steering import steered, steered_on_device
from ..system.gpu_errors import as_gpu_error
from ..target.block import Block
from .prefix import Prefix, SavedPoint
from .prompt import Prompt
from .settings import Settings


class Sequence:
    def __init__(
        self, prefix: Prefix, prompt: Prompt, settings: Settings, planner: Planner
    ) -> None:
        """Starts at `prefix`, whose tokens `prompt` must extend."""
        self.prefix, self.settings, self.planner = prefix, settings, planner
        self.tokens = list(prompt.tokens)  # then the reply; between cycles the last is the anchor
        self.prompt_length = len(prompt.tokens)
        self.images = prompt.images
        prefix.spans, prefix.cuts = prompt.spans, prompt.cuts
        # The token of an image's rows, which is never drafted.
        self.placeholder = prompt.tokens[prompt.spans[0].start] if prompt.images else None
        self.cycles = 0
        self.refused = 0  # drafts of the last cycle that were not emitted
        self.finish_reason: str | None = None
        self.error: Exception | None = None  # from its own grammar, sampler or processors
        self.saved: list[SavedPoint] = []
        ahead = range(len(prefix.tokens), self.prompt_length)
        points = prompt.cuts.points_for(prompt.save_points) if prompt.cuts else prompt.save_points
        self.to_save = sorted({length for length in points if length in ahead})
        self.started_block: Block | None = None  # the anchor's plain step, if it is already running

        self._steering = settings.steering() if settings.steering else None
        self._guide = None
        if settings.grammar:
            is_end_caught = self._steering is not None and self._steering.catches_end_token
            self._guide = Guide(settings.grammar, settings.end_tokens, is_end_caught)
        may_reject = settings.is_fixed_walk and not (self._guide or settings.is_exact)
        start = prefix.facts.start
        self.rule = choose_rule(settings.sampler, settings.processors, may_reject, start)
        temperature = self.rule.temperature
        self.bidder = planner.new_bidder(
            settings.block_size,
            settings.proposal_kind,
            "hidden" if temperature is None else "shared noise" if temperature else "greedy",
        )

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def acceptance_length(self) -> float:
        """Tokens per cycle. The first token comes from the prompt's pass, and is left out."""
        return (self.generated - 1) / self.cycles if self.cycles else 0.0

    @property
    def is_reading(self) -> bool:
        """Whether its prompt has a chunk or a point to save left, before the first cycle."""
        return len(self.tokens) - len(self.prefix.tokens) > 1 or bool(self.to_save)

    @property
    def next_stop(self) -> int:
        """How far its prompt may be read in one go: to a point that is due, or to the anchor."""
        return min([*self.to_save, len(self.tokens) - 1])

    def save_if_due(self) -> None:
        if self.to_save[:1] == [len(self.prefix.tokens)]:
            self.saved.append(self.prefix.save())
            del self.to_save[0]

    @property
    def deepest(self) -> int:
        """How far past the anchor a draft may reach in the coming cycle."""
        if self.started_block or self.generated == 0:  # the first token comes from one row alone
            return 0
        # Rows on both sides of the point where the KV cache is quantized cannot share a pass.
        unquantized = self.prefix.facts.unquantized_rows - len(self.prefix.tokens)
        return min(self._tokens_left, unquantized - 1) if unquantized > 0 else self._tokens_left

    @property
    def may_stay_plain(self) -> bool:
        """Whether another plain step may start before this one's token is known."""
        if self._guide and self._guide.has_started and self.settings.most_drafts:
            return False  # the grammar may force the next tokens
        return not self.error and self.generated > 0 and self._tokens_left > 1

    def revise(self, block: Block) -> Block:
        """The block after its grammar, if it has one, has dropped and added drafts."""
        with self._failing_alone():
            if self._guide:
                return self._guide.revise(block, self.settings.most_drafts, self.deepest)
        return block

    def pick_alone(self, block: Block) -> Picks | None:
        """The graph of the target's choices by a caller's own functions; None if they fail."""
        with self._failing_alone():
            if not (self.error or isinstance(self.rule, Match)):
                return self.rule.pick(self.tokens, block)
        return None

    def next_anchor(self, picks: Picks) -> mx.array:
        """The token that a plain step with these picks will emit, still on the device."""
        picked = picks.tokens[picks.first : picks.first + 1]
        if self._steering:
            return steered_on_device(self._steering, picked, self.settings.end_tokens)
        return picked

    def commit(self, block: Block, picks: Picks | None) -> list[Token]:
        """Accepts drafts, keeps their rows, and gives the new tokens: none if it has failed."""
        with self._failing_alone():
            if picks is not None:
                accepted = self.rule.accept(self.tokens, block, picks)
                if self._steering:
                    accepted = steered(self._steering, accepted, self.settings.end_tokens)
                emitted = self._until_the_end(accepted)
                self._record(block, emitted)
                return emitted
        return []

    def stop_after(self, count: int) -> None:
        """Takes back the last block's tokens past the first `count` generated."""
        if count < self.generated:
            del self.tokens[self.prompt_length + count :]
            self.started_block = None
            self.prefix.cut(len(self.tokens))

    @property
    def _tokens_left(self) -> int:
        limit = self.settings.max_tokens
        return sys.maxsize if limit < 0 else limit - self.generated

    def _until_the_end(self, accepted: Iterator[Token]) -> list[Token]:
        """Stops at an end token or the limit, before any later row is looked at."""
        emitted = []
        for token in accepted:
            emitted.append(token)
            if token.id in self.settings.end_tokens:
                self.finish_reason = "stop"
            elif len(emitted) == self._tokens_left:
                self.finish_reason = "length"
            if self.finish_reason:
                break
        return emitted

    def _record(self, block: Block, emitted: list[Token]) -> None:
        ids = [token.id for token in emitted]
        if self.generated:
            self.cycles += 1
        self.tokens += ids
        rows = [token.row for token in emitted if token.row is not None]
        self.prefix.keep(rows, ids[: len(rows)])
        self.refused = len(block.drafts) - len(rows)
        if self._guide:
            self._guide.commit(ids)

    @contextmanager
    def _failing_alone(self) -> Iterator[None]:
        """Keeps an exception as this sequence's `error`, so that others in the cycle go on."""
        try:
            yield
        except Exception as error:
            if as_gpu_error(error):
                raise
            self.error = error


Batch = list[Sequence]  # those that share a cycle


def pick(batch: Batch, blocks: list[Block]) -> list[Picks | None]:
    """The graph of the target's choices for each sequence; None for one that has failed."""
    requests = {
        each: Request(each.rule, each.tokens, block)
        for each, block in zip(batch, blocks, strict=True)
        if isinstance(each.rule, Match) and not each.error
    }
    shared = dict(zip(requests, pick_together(list(requests.values())), strict=True))
    return [shared.get(each) or each.pick_alone(b) for each, b in zip(batch, blocks, strict=True)]
