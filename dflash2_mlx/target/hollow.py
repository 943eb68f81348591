"""A model with its products hollowed out, in which rounding cannot add up.

Each product notes the rows that it is given, and answers with noise that depends on the row's token
alone. So every layer starts afresh, and hardly a weight is read. What remains is the code between
the products: positions, masks, caches and recurrences. Noise also gives every key and every
frequency of RoPE a say, which trained weights do not.

A product is stood in for where it is called. Code that reads its weight gets the real one.
"""

import copy
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from .parts import is_experts, is_matrix, view_of

# By a place in the model and a row's letter: the row's values there.
Seen = dict[tuple[str, str], np.ndarray]

OUTPUT_OF = "the output of "  # begins the name of a place where real weights have been summed

_UNIT_VARIANCE = 3**0.5
# A few sums may all come out near zero, and then their relative error has no bound.
_LEAST_WIDTH = 32


class Hollow:
    """A view of a model, for passes over a few tokens that are named by `letters`."""

    def __init__(self, model: nn.Module, letters: str) -> None:
        self.jitter = 0.0  # the relative error that is added to each product's answer
        self._letters = letters
        self._products = _products(model)
        self._numbers = {name: number for number, name in enumerate(self._products)}
        self._unread = unread_products(model)
        self._misshapen: set[str] = set()  # the products that have got other rows than expected
        self._left_real: set[str] = set()
        self._has_real_router = False
        self._pools: dict[int, mx.array] = {}  # by width: noise that its products cut theirs from
        names = {id(module): name for name, module in self._products.items()}

        def stand_in(original: Any, view: Any) -> Any:
            if id(original) in names:
                return _intercepted(original, partial(self._answer, names[id(original)]))
            return _without_gain(original) if type(original) is nn.RMSNorm else view

        self.model: Any = view_of(model, stand_in)
        # A pass that never runs shows which products go by heads, say, or one row at a time.
        self.expect(letters)
        self.model(mx.zeros((1, len(letters)), mx.int32), cache=make_prompt_cache(self.model))
        self._left_real = set(self._misshapen)

    def expect(self, *blocks: str) -> None:
        """Names the rows of each sequence in the next pass, and forgets what has been noted."""
        # A product may get all the rows, or each sequence's in turn.
        self._blocks: dict[int, list[str]] = {}  # by their number of rows
        for block in dict.fromkeys([*blocks, "".join(blocks)]):
            self._blocks.setdefault(len(block), []).append(block)
        self._turns = Counter[tuple[str, int]]()  # by place and number of rows
        self._noted: list[tuple[str, str, mx.array]] = []
        self._answers: dict[tuple, mx.array] = {}  # the pools' rows for each block

    def note(self, place: str, rows: mx.array) -> str:
        """Gives the letters of `rows`, which is `[rows, width]` or `[1, rows, width]`."""
        count = rows.shape[-2]
        blocks = self._blocks[count]
        block = blocks[self._turns[place, count] % len(blocks)]
        self._turns[place, count] += 1
        self._noted.append((place, block, rows))
        return block

    def seen(self) -> Seen:
        """Runs the pass, and gives what has been noted in it."""
        arrays = [rows.astype(mx.float32) for *_, rows in self._noted]
        mx.eval(arrays)
        return {
            (place, letter): row
            for (place, block, _), rows in zip(self._noted, arrays, strict=True)
            for letter, row in zip(block, np.array(rows).reshape(len(block), -1), strict=True)
        }

    def _answer(self, name: str, x: mx.array, *experts: mx.array) -> Any:
        product, rows = self._products[name], x.size // x.shape[-1]
        if rows not in self._blocks or x.shape[:-1] not in [(rows,), (1, rows)]:
            self._misshapen.add(name)
            return product(x, *experts)
        if name in self._left_real:
            return product(x, *experts)
        # Only its graph is built, unless it is noted. Fixed experts cannot be flipped by rounding.
        fixed = [mx.broadcast_to(mx.arange(each.shape[-1]), each.shape) for each in experts]
        real = product(x, *fixed)
        if not isinstance(real, mx.array):
            self._has_real_router = True
            return real
        block = self.note(name, x)
        if name not in self._unread and real.shape[-1] >= _LEAST_WIDTH:
            self.note(OUTPUT_OF + name, real.reshape(rows, -1))
        if experts and not self._has_real_router:
            self.note(f"the choice of {name}", mx.sort(experts[0]))
        noise = self._noise(self._numbers[name], block, real.shape[-1], real.dtype)
        # All of a row's experts give the same answer.
        shape = (*x.shape[:-1], *[1] * (real.ndim - x.ndim), -1)
        return mx.broadcast_to(noise.reshape(shape), real.shape)

    def _noise(self, number: int, block: str, width: int, dtype: mx.Dtype) -> mx.array:
        """`[rows, width]`. Products of one width share a pool, each from a column of its own."""
        if width not in self._pools:
            shape, key = (2, len(self._letters), width + len(self._products)), mx.random.key(width)
            self._pools[width] = mx.random.uniform(-_UNIT_VARIANCE, _UNIT_VARIANCE, shape, key=key)
        if (own := (block, width, dtype)) not in self._answers:
            indices = mx.array([self._letters.index(letter) for letter in block])
            noise, error = self._pools[width][:, indices]
            self._answers[own] = (noise * (1 + self.jitter * error)).astype(dtype)
        return self._answers[own][:, number : number + width]


def unread_products(model: nn.Module) -> set[str]:
    """The names of the products whose weights a hollow model leaves alone.

    The first of each kind does run, which shows that its code treats each row alone.
    """
    products, firsts = _products(model), dict[str, str]()
    for name, product in products.items():
        weights = dict(tree_flatten(product.parameters()))
        arrays = [(key, x.shape, x.dtype) for key, x in weights.items()]
        firsts.setdefault(repr([id(type(product)), arrays]), name)
    return products.keys() - firsts.values()


def _products(model: nn.Module) -> dict[str, Any]:
    """By name. All the matrices of a mixture's experts count as one."""
    modules = sorted(model.named_modules(), key=lambda named: named[0])
    return {name: each for name, each in modules if is_experts(each) or is_matrix(each)}


def _without_gain(norm: nn.RMSNorm) -> nn.RMSNorm:
    """A large gain on queries and keys would make the softmax magnify rounding."""
    plain = copy.copy(norm)
    plain.weight = mx.ones_like(norm.weight)
    return plain


def _intercepted(module: nn.Module, call: Callable[..., Any]) -> nn.Module:
    """A copy that is still of the module's class, and hands its usual calls to `call`."""
    arguments = 2 if is_experts(module) else 1

    def intercept(_: Any, *args: Any, **options: Any) -> Any:
        is_usual = len(args) == arguments and not options
        return call(*args) if is_usual else module(*args, **options)

    replica, own = copy.copy(module), type(module)
    object.__setattr__(replica, "__class__", type(own.__name__, (own,), {"__call__": intercept}))
    return replica
