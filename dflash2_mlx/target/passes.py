"""The two passes over the target: reading a prompt's chunk, and verifying a block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .cache import TargetCache
from .view import RecordingView, Tape


@dataclass(frozen=True)
class Verified:
    logits: mx.array  # [rows, vocab]; each row is for the token after its own
    features: mx.array  # [rows, taps * hidden]
    keep: Callable[[int], None]  # call once, before the next pass, with at least 1


class Target:
    """A model and one sequence's cache. The model itself is never changed."""

    def __init__(self, model: nn.Module, cache: TargetCache, layer_ids: Sequence[int] = ()) -> None:
        self.cache = cache
        self._tapped = [model.layers[index] for index in layer_ids]
        # Two views, as recording for `keep` would hold gigabytes through a long chunk.
        self._reading = RecordingView(model, self._tapped)
        self._verifying = RecordingView(model, self._tapped + cache.recorded_modules())

    def read(self, tokens: mx.array) -> mx.array:
        """Keeps every row and returns its features. The head never runs."""
        _, tape, _ = self._run(self._reading, tokens, self.cache.entries)
        self.cache.quantize_when_due()
        return self._features(tape, len(tokens))

    def verify(self, tokens: mx.array) -> Verified:
        logits, tape, saved = self._run(self._verifying, tokens, self.cache.for_block())
        # A single row is always kept, and a snapshot would stop it from being written in place.
        keep = partial(self._keep, tokens, tape, saved if len(tokens) > 1 else [])
        return Verified(logits, self._features(tape, len(tokens)), keep)

    def _run(
        self, view: RecordingView, tokens: mx.array, entries: list[Any]
    ) -> tuple[mx.array, Tape, list[Any]]:
        saved = self.cache.save()
        try:
            return *view(tokens, entries), saved
        except BaseException:  # Ctrl-C must not leave some layers ahead of the others
            self.cache.restore(saved)
            raise

    def _keep(self, tokens: mx.array, tape: Tape, saved: list[Any], rows: int) -> None:
        if dropped := len(tokens) - rows:
            if self.cache.drops_rows:
                self.cache.keep(saved, tape, rows, dropped)
            else:
                self.cache.restore(saved)
                self._reading(tokens[:rows], self.cache.for_block())
        self.cache.quantize_when_due()

    def _features(self, tape: Tape, rows: int) -> mx.array:
        if not self._tapped:
            return mx.zeros((rows, 0))
        return mx.concatenate([tape[id(layer)].output for layer in self._tapped], -1).squeeze(0)
