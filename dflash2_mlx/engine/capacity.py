"""How much context, how many saved prefixes and how large a chunk fit in this machine's memory."""

from bisect import bisect
from dataclasses import dataclass, replace

import mlx.nn as nn

from ..decoding.settings import MAX_TREE_ROWS, Settings
from ..drafter.network import DraftNetwork
from ..errors import DFlashError, warn
from ..loading.room import SHRUNK_CHUNK, conversation_bytes, with_drafter
from ..system.memory import installed_bytes, recommended_bytes, weight_bytes
from ..target.options import CacheOptions
from ..target.size import CacheSize, PassSize, cache_size, pass_size

# Where the device recommends no working set.
_SHARE_OF_MEMORY = 0.75
_CHUNK_TILE = 32  # on Metal, a part of a tile of rows costs as much as a whole one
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
    pass_bytes: int  # set aside for the pass that is running
    pass_size: PassSize

    @classmethod
    def of(
        cls,
        model: nn.Module,
        drafter: DraftNetwork | None,
        context_limit: int | None,
        cache_options: CacheOptions,
        max_context: int | None = None,
        cache_bytes: int | None = None,
        *,
        prefill_step_size: int = Settings.prefill_step_size,
        working_set: int | None = None,
        image_bytes: int = 0,
    ) -> "Capacity":
        """Works out the limits. `max_context` and `cache_bytes` are by default what memory allows,
        and `working_set` is by default this machine's. `image_bytes` are set aside for the tower.

        Memory goes first to the context, with room for a shrunk chunk at its end. Then comes the
        prefix cache, and what is left keeps the chunks at `prefill_step_size` for longer.
        """
        size = cache_size(model, cache_options)
        if drafter is not None:
            size = with_drafter(size, drafter.config, drafter.dtype)
        unquantized = cache_size(model, replace(cache_options, kv_bits=None))
        passes = pass_size(model, cache_options)
        left = (working_set or _working_set()) - weight_bytes(model, drafter) - image_bytes

        def conversation(tokens: int) -> int:
            # A cache that is to be quantized takes its full size until then.
            early = min(tokens, cache_options.quantized_kv_start) * unquantized.per_token
            return conversation_bytes(size, tokens, early)

        least_rows = max(min(prefill_step_size, SHRUNK_CHUNK), MAX_TREE_ROWS)

        def least_pass(tokens: int) -> int:
            return passes.bytes_for(least_rows, tokens)

        lengths = range(1, 2**31)
        fits = bisect(lengths, left, key=lambda tokens: conversation(tokens) + least_pass(tokens))
        context = _context(max_context, context_limit, max(fits, _LEAST_CONTEXT))
        longest = conversation(context)
        wanted = max(int(_CACHED_CONTEXTS * longest), _LEAST_CACHE)
        spare = left - longest - (wanted if cache_bytes is None else cache_bytes)
        whole_chunks = passes.bytes_for(prefill_step_size, context)
        pass_bytes = max(least_pass(context), min(whole_chunks, spare))
        room = max(left - pass_bytes, 0)
        if cache_bytes is None:
            cache_bytes = min(wanted, max(room, longest))
        elif cache_bytes > room:
            warn(f"Only {room / 1e9:.1f} GB are free for the prefix cache. More may swap.")
        return cls(context, cache_bytes, max(room, longest, cache_bytes), size, pass_bytes, passes)

    @property
    def spare_bytes(self) -> int:
        """What a vision tower may borrow: the memory of a pass, as it runs between two, and what
        neither the prefix cache nor the longest conversation needs."""
        unclaimed = self.room - self.cache_bytes - self.bytes_for(self.max_context, 1)
        return self.pass_bytes + max(unclaimed, 0)

    def chunk_after(self, tokens: int, most: int) -> int:
        """The size of the chunk after `tokens` tokens: `most`, or less if memory is short."""

        def needed(rows: int) -> int:
            return self.pass_size.bytes_for(rows, min(tokens + rows, self.max_context))

        most = min(most, self.max_context)
        fits = bisect(range(1, most + 1), self.pass_bytes, key=needed)
        return most if fits == most else max(fits - fits % _CHUNK_TILE, 1)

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
    return recommended_bytes() or int(_SHARE_OF_MEMORY * installed_bytes())
