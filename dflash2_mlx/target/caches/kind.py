"""What we need of each kind of cache, and the answers that hold for any kind."""

import copy
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..tree import Kept, Tree


@dataclass(frozen=True)
class Growing:
    """Marks an array of a dump that has a row for each token, which later tokens leave as it is.
    Conversations that begin alike can then share those rows on disk."""

    array: mx.array  # [1, heads, tokens, width]


class CacheKind:
    """How to handle a kind of cache; this base class serves one that we do not know.

    Refused rows cost such a cache a snapshot and a second pass over the model.
    """

    drops_rows = False

    def save(self, cache: Any) -> Any:
        # Copies handles, not data; MLX copies an array only if it is then written to.
        return copy.deepcopy(vars(cache))

    def restore(self, cache: Any, saved: Any) -> None:
        vars(cache).update(copy.deepcopy(saved))

    def fork(self, cache: Any, saved: Any) -> Any:
        """A cache of its own, as `cache` was when it was saved."""
        other = copy.copy(cache)
        self.restore(other, saved)
        return other

    def dump(self, cache: Any) -> Any:
        """All that `cache` holds, as lists of arrays and of what JSON can hold."""
        return cache.state

    def load(self, cache: Any, dump: Any) -> Any:
        """A cache with what was dumped, in place of the empty `cache`."""
        cache.state = dump
        return cache

    def for_chain(self, cache: Any, rows: int) -> Any:
        """What the model gets as its cache in a pass that must equal single steps."""
        return cache

    def for_tree(self, cache: Any, tree: Tree) -> Any:
        raise ValueError(f"a {type(cache).__name__} cannot verify a tree")

    def keep(self, cache: Any, given: Any, kept: Kept) -> None:
        """Leaves some or all rows of a pass of several, in which the model had `given`."""
        raise NotImplementedError("only for kinds that drop rows")
