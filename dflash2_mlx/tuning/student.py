"""A drafter with LoRA beside its matrices, and the steps that train it."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.optimizers import AdamW, clip_grad_norm
from mlx.utils import tree_map
from mlx_lm.tuner.lora import LoRALinear

from ..drafter.formats.adapter import Factors
from ..drafter.model import Drafter
from ..proposers.dflash import DFlashProposer
from ..target.parts import view_of
from .examples import Example
from .scoring import score

# None of these has a part in the context's keys and values, so saved points stay valid.
TUNED = ("q_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
RANK = 16
# The rate was found at this width. A wider layer sums more changes, and gets a lower one.
RATE, _RATE_WIDTH = 3e-3, 576
_WARM_UP_STEPS = 10
# A step has this many rows, or fewer where their logits would take much memory.
_MOST_ROWS, _MOST_LOGITS = 256, 2**25


class Student:
    def __init__(
        self, stock: Drafter, proposer: DFlashProposer, factors: Factors | None = None
    ) -> None:
        """Starts from `factors`, or as `stock`, whose weights it shares and never changes."""
        self._proposer, self.steps = proposer, 0
        self._random = np.random.default_rng(0)
        self._layers: dict[str, LoRALinear] = {}
        paths = {id(module): path for path, module in stock.named_modules()}

        def with_lora(original: Any, view: Any) -> Any:
            if not (path := paths.get(id(original), "")).endswith(TUNED):
                return view
            self._layers[path] = LoRALinear.from_base(original, r=RANK, scale=1.0)
            return self._layers[path]

        self.drafter: Drafter = view_of(stock, with_lora)
        fresh = {path: self._fresh(layer) for path, layer in self._layers.items()}
        known = {path: own for path, own in (factors or {}).items() if path in fresh}
        self._factors: Factors = tree_map(lambda x: x.astype(mx.float32), fresh | known)
        self._use(self._factors)

        config = stock.config
        self._rate = RATE * min(1, (_RATE_WIDTH / config.hidden_size) ** 0.5)
        self._optimizer = AdamW(self._rate, betas=[0.9, 0.98], bias_correction=True)
        vocabulary = config.draft_vocab_size or proposer.target.vocab_size
        self.blocks = max(1, min(_MOST_ROWS, _MOST_LOGITS // vocabulary) // config.block_size)
        # A late draft counts only if all before it are right.
        self._weights = mx.exp(-mx.arange(config.drafts) / (config.block_size / 2))

    @property
    def factors(self) -> Factors:
        """As an adapter stores them."""
        return tree_map(lambda x: x.astype(mx.bfloat16), self._factors)

    def step(self, example: Example, pace: float = 1.0) -> None:
        """Learns from some blocks of the example, at that share of the full rate."""
        count = len(example.tokens)
        anchors = self._random.choice(count, min(count, self.blocks), replace=False)

        def loss(factors: Factors) -> mx.array:
            self._use(factors)
            scores = score(self.drafter, self._proposer, example, anchors)
            # Over a whole step's weights, so that a short reply has no more say than it has tokens.
            total = self.blocks * self._weights.sum()
            return (scores.loss * scores.counts * self._weights).sum() / total

        try:
            gradients, norm = clip_grad_norm(mx.grad(loss)(self._factors), 1.0)
            mx.eval(gradients, norm)
            if mx.isfinite(norm):  # or one overflow would spoil all that has been learned
                self.steps += 1
                warmth = min(1, self.steps / _WARM_UP_STEPS)
                self._optimizer.learning_rate = self._rate * pace * warmth
                self._factors = self._optimizer.apply_gradients(gradients, self._factors)
                mx.eval(self._factors, self._optimizer.state)
        finally:
            self._use(self._factors)

    def accepted(
        self, drafter: Drafter, example: Example, most_blocks: int = 32
    ) -> Iterator[list[int]]:
        """The tokens that a greedy walk of `drafter` gives, at evenly spaced anchors of the
        example. Each list is one pass's."""
        count = len(example.tokens)
        anchors = np.linspace(0, count - 1, min(count, most_blocks)).astype(int)
        for first in range(0, len(anchors), self.blocks):
            scores = score(drafter, self._proposer, example, anchors[first : first + self.blocks])
            is_accepted = np.logical_and.accumulate(np.array(scores.is_right & scores.counts), 1)
            yield (1 + is_accepted.sum(1)).tolist()

    def _fresh(self, layer: nn.Module) -> dict[str, mx.array]:
        """Factors that change nothing yet. They owe nothing to MLX's random state."""
        limit = len(layer.lora_a) ** -0.5
        lora_a = self._random.uniform(-limit, limit, layer.lora_a.shape).astype(np.float32)
        return {"lora_a": mx.array(lora_a), "lora_b": mx.zeros_like(layer.lora_b)}

    def _use(self, factors: Factors) -> None:
        for path, layer in self._layers.items():
            layer.update(factors[path])
