"""How much context, and how many saved prefixes, fit in this machine's memory."""

import os
from bisect import bisect
from dataclasses import dataclass, replace

import mlx.nn as nn

from ..drafter.model import Drafter
from ..errors import DFlashError, warn
from ..system.memory import recommended_bytes, weight_bytes
from ..target.caches.options import CacheOptions
from ..target.caches.size import CacheSize, Window, cache_size

# Where the device recommends no working set.
_SHARE_OF_MEMORY = 0.75
# For a pass's activations, as a share of the unquantized KV. At Qwen3.8's shapes, the attention
# scores of a 512-token chunk take 0.38.
_HEADROOM = 0.43
# A live conversation's two, and those of the points that its prompt names.
_STATES_PER_CONVERSATION = 4
_LEAST_CONTEXT = 4096
_LONGEST_CONTEXT = 2**20  # for a model that states none
# By default the prefix cache holds the longest conversation and some side requests.
_CACHED_CONTEXTS, _LEAST_CACHE = 1.5, 2 * 10**9


@dataclass(frozen=True)
class Capacity:
    max_context: int
    cache_bytes: int  # for prefixes that no request is using
    room: int  # for those and the live requests together
    size: CacheSize  # of target and drafter

    @classmethod
    def of(
        cls,
        model: nn.Module,
        drafter: Drafter | None,
        context_limit: int | None,
        cache_options: CacheOptions,
        max_context: int | None = None,
        cache_bytes: int | None = None,
    ) -> "Capacity":
        """Works out the limits. Each of the last two is by default what memory allows."""
        size = _with_drafter(cache_size(model, cache_options), drafter)
        unquantized = cache_size(model, replace(cache_options, kv_bits=None))
        left = _working_set() - weight_bytes(model, drafter)

        def conversation(tokens: int) -> int:
            return tokens * size.per_token + _STATES_PER_CONVERSATION * size.state_bytes(tokens)

        def headroom(tokens: int) -> int:
            attended = tokens * unquantized.per_token + unquantized.state_bytes(tokens)
            return int(_HEADROOM * (attended - unquantized.fixed))

        lengths = range(1, 2**31)
        fits = bisect(lengths, left, key=lambda tokens: conversation(tokens) + headroom(tokens))
        context = _context(max_context, context_limit, max(fits, _LEAST_CONTEXT))
        # A pass's activations follow its longest sequence, and no sequence outgrows the context.
        room, longest = max(left - headroom(context), 0), conversation(context)
        if cache_bytes is None:
            wanted = max(int(_CACHED_CONTEXTS * longest), _LEAST_CACHE)
            cache_bytes = min(wanted, max(room, longest))
        elif cache_bytes > room:
            warn(f"Only {room / 1e9:.1f} GB are free for the prefix cache. More may swap.")
        return cls(context, cache_bytes, max(room, longest, cache_bytes), size)

    def bytes_for(self, tokens: int, points: int) -> int:
        """The memory of a live request. Inside a block it holds the state before it too."""
        return (2 + points) * self.size.state_bytes(tokens) + tokens * self.size.per_token


def _context(asked: int | None, model_limit: int | None, fits: int) -> int:
    if asked is None:
        return min(model_limit or _LONGEST_CONTEXT, fits)
    if model_limit is not None and asked > model_limit:
        raise DFlashError(
            f"max_context is {asked:,}, but the model's context holds {model_limit:,}. Lower it."
        )
    if asked > fits:
        warn(f"About {fits:,} tokens fit in memory. A longer context may swap; see --kv-bits.")
    return asked


def _working_set() -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return recommended_bytes() or int(_SHARE_OF_MEMORY * memory)


def _with_drafter(size: CacheSize, drafter: Drafter | None) -> CacheSize:
    if drafter is None:
        return size
    config = drafter.config
    row = 2 * config.num_key_value_heads * config.head_dim * drafter.dtype.size
    windows = [Window(row, rows) for rows in config.windows if rows is not None]
    unbounded = len(config.windows) - len(windows)
    return CacheSize(size.per_token + row * unbounded, size.fixed, (*size.windows, *windows))
