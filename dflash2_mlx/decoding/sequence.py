"""One sequence, advanced a prefill chunk or a cycle at a time."""

import math
from collections.abc import Iterator
from time import perf_counter
from typing import NamedTuple

import mlx.core as mx

from ..sampling.acceptance import Token, choose_rule, own_rows
from ..sampling.guide import Guide
from ..sampling.proposal import Proposal
from .planning import choose_planner
from .prefix import Prefix, SavedPoint
from .settings import Settings

# Attention's buffers change size as the context grows, and MLX would keep the old ones.
_CLEAR_CACHE_EVERY = 256


class _Ahead(NamedTuple):
    """The anchor's pass, which the last plain step started."""

    logits: mx.array
    since: float


class Sequence:
    def __init__(
        self,
        prefix: Prefix,
        prompt: list[int],
        settings: Settings,
        save_points: tuple[int, ...] = (),
    ) -> None:
        """`prompt` extends `prefix.tokens`. On the way, `save_points` are lengths to save at."""
        self.prefix = prefix
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.cycles = 0
        self.refused = 0  # drafts of the last cycle that were not emitted
        self.finish_reason: str | None = None
        self.saved: list[SavedPoint] = []
        self.to_save = sorted({n for n in save_points if len(prefix.tokens) <= n < len(prompt)})
        self._settings = settings
        self._guide = Guide(settings.grammar, settings.end_tokens) if settings.grammar else None
        fixed_walk = settings.is_fixed_walk and not self._guide
        self._rule = choose_rule(settings.sampler, settings.processors, fixed_walk, prefix.start)
        self._planner = choose_planner(prefix, self._rule, settings)
        self._ahead: _Ahead | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def acceptance_length(self) -> float:
        """Tokens per cycle. The first token comes from the prompt's pass, and is left out."""
        return (self.generated - 1) / self.cycles if self.cycles else 0.0

    def advance(self, alone: bool = True) -> list[Token]:
        """The new tokens: none while the prompt is being read.

        Unless `alone`, nothing is started ahead, as it would run in another sequence's time.
        """
        if self.to_save[:1] == [len(self.prefix.tokens)]:
            self.saved.append(self.prefix.save())
            del self.to_save[0]
        if len(self.tokens) - len(self.prefix.tokens) > 1:
            self._prefill()
            return []
        return self._cycle(alone)

    def stop_after(self, count: int) -> None:
        """Takes back the last block's tokens past the first `count` generated."""
        del self.tokens[self.prompt_length + count :]
        self.prefix.cut(len(self.tokens))

    def complete_prefix(self) -> None:
        """Reads the last token too, which leaves the caches ready for whatever follows it."""
        if self.generated and len(self.prefix.tokens) < len(self.tokens):
            self.prefix.verify(self.tokens[-1], Proposal.certain([]))
        self.prefix.settle()

    def _prefill(self) -> None:
        start, stop = len(self.prefix.tokens), min([*self.to_save, len(self.tokens) - 1])
        end = min(start + self._settings.prefill_step_size, stop)
        # A saved point needs the drafter's whole window, so rows are skipped only on the way to it.
        self.prefix.read(self.tokens[start:end], upcoming=stop - end)
        mx.clear_cache()

    def _cycle(self, alone: bool) -> list[Token]:
        started, ahead = perf_counter(), self._ahead
        proposal = self._propose()
        if len(proposal):
            logits = self.prefix.verify(self.tokens[-1], proposal)
            accepted = self._rule.accept(self.tokens, proposal, logits)
        else:
            accepted = self._plain_step(proposal, alone)
        emitted = self._commit(accepted)
        ids = [token.id for token in emitted]
        self.refused = len(proposal) - sum(token.row is not None for token in emitted)
        if self._guide:
            self._guide.commit(ids)
        self._planner.learn(self.tokens, ids, proposal, self._cycle_seconds(started, ahead))
        return emitted

    def _cycle_seconds(self, started: float, ahead: _Ahead | None) -> float | None:
        """None where the clock does not tell what such a cycle costs."""
        now = perf_counter()
        if self.generated == 1 or (ahead is None) != (self._ahead is None):
            return None  # the first token, or either end of a run of pipelined steps
        if ahead is None:
            return now - started
        # The step ran on while the caller had the last token; a slow caller hides its end.
        return now - ahead.since if started - ahead.since < now - started else None

    def _propose(self) -> Proposal:
        deepest = min(self._tokens_left(), self.prefix.deepest_draft)
        # The first token comes from the prompt's last row alone.
        if self._ahead or self.generated == 0:
            deepest = 0
        proposal = self._planner.propose(self.tokens, deepest) if deepest else Proposal.certain([])
        if self._guide:
            return self._guide.revise(proposal, self._settings.most_drafts, deepest)
        return proposal

    def _plain_step(self, nothing: Proposal, alone: bool) -> Iterator[Token]:
        """While plain steps last, the next one starts before the host reads this one's token."""
        ahead, self._ahead = self._ahead, None
        logits = ahead.logits if ahead else self.prefix.verify(self.tokens[-1], nothing)
        mx.async_eval(logits)
        pick, logits = self._rule.pick(self.tokens, nothing, [0], logits)
        # Built before the pick is queued: behind a sampler's many ops, `async_eval` waits for
        # the running step, and the device would then idle through this build.
        following = self.prefix.step_ahead(pick) if alone and self._stays_plain() else None
        mx.async_eval(pick)
        (row,) = own_rows(logits, [0])
        if following is not None:
            mx.async_eval(following)
        mx.eval(pick)
        if following is not None:
            self.prefix.tokens[-1] = int(pick)
            self._ahead = _Ahead(following, perf_counter())
        yield Token(int(pick), row)

    def _stays_plain(self) -> bool:
        if self._guide and self._guide.has_started and self._settings.most_drafts:
            return False  # the grammar may force the next tokens
        return self.generated > 0 and self._tokens_left() > 1 and self._planner.rests(self.tokens)

    def _commit(self, accepted: Iterator[Token]) -> list[Token]:
        """Stops at an end token or the limit, before any later row is looked at or kept."""
        emitted = []
        for token in accepted:
            emitted.append(token)
            if token.id in self._settings.end_tokens:
                self.finish_reason = "stop"
                break
            if len(emitted) == self._tokens_left():
                self.finish_reason = "length"
                break
        self.cycles += self.generated > 0
        self.tokens += [token.id for token in emitted]
        drafts = {token.row: token.id for token in emitted if token.row is not None}
        self.prefix.keep(list(drafts.values()), list(drafts))
        if self.generated % _CLEAR_CACHE_EVERY < len(emitted):
            mx.clear_cache()
        return emitted

    def _tokens_left(self) -> float:
        limit = self._settings.max_tokens
        return math.inf if limit < 0 else limit - self.generated
