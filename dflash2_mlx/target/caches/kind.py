"""What we need of each kind of cache, and the answers that hold for any kind."""

import copy
from typing import Any

from ..tree import Kept, Tree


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

    def for_chain(self, cache: Any, rows: int) -> Any:
        """What the model gets as its cache in a pass that must equal single steps."""
        return cache

    def for_tree(self, cache: Any, tree: Tree) -> Any:
        raise ValueError(f"a {type(cache).__name__} cannot verify a tree")

    def keep(self, cache: Any, given: Any, kept: Kept) -> None:
        """Leaves some or all rows of a pass of several, in which the model had `given`."""
        raise NotImplementedError("only for kinds that drop rows")
