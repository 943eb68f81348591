"""How memory is shared among the weights, the context, the prefix cache and a pass."""

import math
import sys
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from pydantic import TypeAdapter

from ..decoding.cuts import EXACT_CHUNK
from ..decoding.settings import MAX_TREE_ROWS, Settings
from ..drafter.config import Config
from ..drafter.context import SPARE_ROWS
from ..drafter.formats.checkpoint import Bits, drafter_bytes
from ..drafter.network import DraftNetwork
from ..errors import BadValue, DFlashError, warn
from ..ranks.rank import Rank, order, rank_sharing
from ..system.memory import installed_bytes, raised_working_set, recommended_bytes, weight_bytes
from ..target.options import CacheOptions, check_cache
from ..target.reading import ROW_TILE, Chunk
from ..target.size import MOST_SCORE_BYTES, CacheSize, PassSize, Window, cache_size, pass_size
from .target_files import TargetFiles

AGENT_CONTEXT = 32_768
# Where memory is short, chunks shrink as far as this. Each reads all the weights, however small.
SHRUNK_CHUNK = EXACT_CHUNK
# Other passes run between a chunk's layers. It may hold this much then, or what a shrunk one does.
_PAUSED_BYTES = 2**28
# A live conversation's two, and those of the points that its prompt names.
_STATES_PER_CONVERSATION = 4

# Where the device recommends no working set.
_SHARE_OF_MEMORY = 0.75
_LEAST_CONTEXT = 4096
_LONGEST_CONTEXT = 2**20  # for a model that states none
# By default the prefix cache holds the longest conversation and some side requests.
_CACHED_CONTEXTS, _LEAST_CACHE = 1.5, 2 * 10**9

_SMALL_CONTEXT = 32_000  # a coding agent's first prompt alone can have 20,000 tokens
_WORTHWHILE_GAIN = 1.1


@dataclass
class Room:
    """What a Mac has left beside a model and `AGENT_CONTEXT` tokens of one conversation.

    It is told from the configs alone, so that a drafter can be chosen before any download.
    """

    files: TargetFiles
    draft_bits: Bits
    cache_options: CacheOptions
    followers: Sequence[int] = ()  # the working sets of the ranks that share the model with it
    pipeline: bool = False

    def lack(self, config: Config) -> int:
        """The bytes that would be missing with such a drafter; 0 if it fits."""
        if (free := self._free) is None:
            return 0
        size = _with_drafter(CacheSize(0, 0), config, mx.bfloat16)
        context = _conversation_bytes(size, AGENT_CONTEXT)
        return max(drafter_bytes(config, self.draft_bits) + context - free, 0)

    @cached_property
    def _free(self) -> int | None:
        limit = recommended_bytes()
        if limit is None or (model := self.files.empty_model()) is None:
            return None
        try:
            check_cache(model, self.cache_options)
        except DFlashError:
            return None  # the caller refuses these options, by the names that the user knows
        _quantize_as_stated(model, self.files.config.get("quantization"))
        context = _conversation_bytes(cache_size(model, self.cache_options), AGENT_CONTEXT)
        passes = pass_size(model, self.cache_options)
        chunk = _least_pass(passes, Settings.prefill_step_size, AGENT_CONTEXT)
        divided = weight_bytes(*model.layers) + context
        undivided = weight_bytes(model) + context - divided + chunk
        if not self.pipeline:
            return limit - undivided - divided // (1 + len(self.followers))
        # Rank 0 keeps only the layers that the others have no room for.
        taken = sum(max(each - undivided, 0) for each in self.followers)
        return limit - undivided - max(divided - taken, 0)


def _with_drafter(size: CacheSize, config: Config, dtype: mx.Dtype) -> CacheSize:
    """A target's caches, and those of a drafter that computes in `dtype`."""
    row = 2 * config.num_key_value_heads * config.head_dim * dtype.size
    # Each saved point copies all of a drafter's rows, so full attention is an endless window here.
    windows = [Window(row, rows or sys.maxsize) for rows in config.windows]
    spare = SPARE_ROWS * row * len(windows)
    return size._replace(fixed=size.fixed + spare, windows=(*size.windows, *windows))


def _conversation_bytes(size: CacheSize, tokens: int, least_kv: int = 0) -> int:
    """The memory of one live conversation, whose KV takes `least_kv` bytes at least."""
    states = _STATES_PER_CONVERSATION * size.state_bytes(tokens)
    return max(size.kv_bytes(tokens), least_kv) + states


def _least_pass(passes: PassSize, step: int, tokens: int) -> int:
    """The memory of a shrunk chunk or a cycle, between the layers of another chunk."""
    rows = max(min(step, SHRUNK_CHUNK), MAX_TREE_ROWS)
    return passes.bytes_for(rows, tokens) + _paused_rows(passes, step) * passes.paused_per_row


def _paused_rows(passes: PassSize, step: int) -> int:
    return min(step, max(_PAUSED_BYTES // passes.paused_per_row, SHRUNK_CHUNK))


def _quantize_as_stated(model: nn.Module, quantization: Any) -> None:
    """Gives an empty model's arrays the sizes that its checkpoint's have. Nothing is evaluated."""

    def packing_of(path: str, module: nn.Module) -> dict[str, Any] | bool:
        own = quantization.get(path, quantization)
        match own if isinstance(own, dict) or own is False else quantization:
            case {"bits": 2 | 3 | 4 | 5 | 6 | 8 as bits, "group_size": int(group)}:
                group = group if group in (32, 64, 128) else 64  # nvfp4's costs the same
                return _divides(module, group) and {"bits": bits, "group_size": group}
        return False

    if isinstance(quantization, dict):
        nn.quantize(model, class_predicate=packing_of)
    model.set_dtype(mx.bfloat16)


def _divides(module: nn.Module, group_size: int) -> bool:
    return hasattr(module, "to_quantized") and module.weight.shape[-1] % group_size == 0


class Machine(NamedTuple):
    working_set: int
    raised: int | None  # what that can be raised to, if it can
    installed: int

    @classmethod
    def here(cls) -> "Machine":
        return cls(_working_set(), raised_working_set(), installed_bytes())


class ChunkRoom(NamedTuple):
    """The memory that one rank sets aside for the pass that is running."""

    pass_bytes: int
    pass_size: PassSize
    most_rows: int  # of a chunk that leaves room for other passes between its layers

    def chunk_after(self, tokens: int, most: int, end: int) -> Chunk:
        if most > self.most_rows:
            most = self.most_rows - self.most_rows % ROW_TILE or self.most_rows
        return self.pass_size.chunk_within(self.pass_bytes, tokens, most, end)


class Footprint(NamedTuple):
    """The memory that one rank has, and what its share of a model takes. A lone process is a rank
    whose share is the whole."""

    machine: Machine
    model_bytes: int
    size: CacheSize
    unquantized: CacheSize
    passes: PassSize

    @classmethod
    def of(cls, model: nn.Module, options: CacheOptions) -> "Footprint":
        sizes = cache_size(model, options), cache_size(model, replace(options, kv_bits=None))
        return cls(Machine.here(), weight_bytes(model), *sizes, pass_size(model, options))

    @property
    def left(self) -> int:
        return self.machine.working_set - self.model_bytes

    def with_working_set(self, working_set: int | None) -> "Footprint":
        machine = self.machine._replace(working_set=working_set or self.machine.working_set)
        return self._replace(machine=machine)

    def conversation_bytes(self, tokens: int) -> int:
        # A cache that is to be quantized takes its full size until then.
        early = self.unquantized.kv_bytes(min(tokens, self.passes.plain_keys))
        return _conversation_bytes(self.size, tokens, early)

    def longest_context(self, step: int) -> int:
        """With room for a shrunk chunk at its end."""

        def needed(tokens: int) -> int:
            return self.conversation_bytes(tokens) + _least_pass(self.passes, step, tokens)

        return max(bisect(range(1, 2**31), self.left, key=needed), _LEAST_CONTEXT)

    def chunk_room(self, step: int, context: int, cache_bytes: int) -> ChunkRoom:
        """What the context and the prefix cache leave, as far as whole chunks have a use for it."""
        passes, least = self.passes, _least_pass(self.passes, step, context)
        spare = self.left - self.conversation_bytes(context) - cache_bytes
        whole_chunks = passes.chunk_bytes(Chunk(step, MOST_SCORE_BYTES), context)
        pass_bytes = max(least, min(whole_chunks, spare))
        more_rows = (pass_bytes - least) // passes.paused_per_row
        return ChunkRoom(pass_bytes, passes, _paused_rows(passes, step) + more_rows)

    def times_as_much_as(self, other: "Footprint", context: int) -> float:
        """The most that its share of cached conversations takes, for a byte of the other's share.

        In a pipeline, ranks differ in their mix of attention and recurrent layers. So this depends
        on how long conversations are and how many points they have, and is greatest at an extreme.
        """

        def cached(size: CacheSize, tokens: int, points: int) -> int:
            return max(tokens * size.per_token + points * size.state_bytes(tokens), 1)

        extremes = product((SHRUNK_CHUNK, context), (1, _STATES_PER_CONVERSATION))
        return max(cached(self.size, *each) / cached(other.size, *each) for each in extremes)


def footprints(model: nn.Module, options: CacheOptions) -> list[Footprint]:
    """Of each rank's share of the model."""
    if (rank := rank_sharing(model)) is None:
        return [Footprint.of(model, options)]
    plain = rank.ask(_footprint, astuple(options), is_slow=True)
    return TypeAdapter(list[Footprint]).validate_python(plain)


@order
def _footprint(rank: Rank, options: list[Any]) -> Footprint:
    return Footprint.of(rank.model, CacheOptions(*options))


@dataclass(frozen=True)
class Capacity:
    """How much context, how many saved prefixes and how large a chunk fit in memory.

    With several ranks, that is what all of them can hold. The bytes are those of rank 0's share.
    """

    max_context: int
    cache_bytes: int  # for prefixes that no request is using
    room: int  # for those and the live requests together
    size: CacheSize  # of target and drafter
    pass_bytes: int  # set aside for the pass that is running
    pass_size: PassSize
    most_rows: int  # of a chunk that leaves room for other passes between its layers
    model_bytes: int  # the weights, and what is set aside for the vision tower and for learning
    least_pass_bytes: int  # what `pass_bytes` can shrink to
    longest_bytes: int  # of a conversation that fills the context
    others_bytes: int = 0  # the `fixed_bytes` of the models that are loaded beside it
    others_cache_bytes: int = 0
    followers: tuple[ChunkRoom, ...] = ()  # of the other ranks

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
        raised: bool = False,
        image_bytes: int = 0,
        learning_bytes: int = 0,
    ) -> "Capacity":
        """Works out the limits. `max_context` and `cache_bytes` are by default what memory allows,
        and `working_set` is by default this machine's. With `raised`, each machine has the most
        that it can be given. `image_bytes` are set aside for the tower, and `learning_bytes` for
        `--learn`.

        Memory goes first to the context, with room for a shrunk chunk at its end. Then comes the
        prefix cache, and what is left lets chunks be read whole, and in the fastest ways.
        """
        step, (own, *followers) = prefill_step_size, footprints(model, cache_options)
        own = own._replace(model_bytes=weight_bytes(model, drafter) + image_bytes + learning_bytes)
        if drafter is not None:
            own = own._replace(size=_with_drafter(own.size, drafter.config, drafter.dtype))
        ranks = [own.with_working_set(working_set), *followers]
        if raised:
            ranks = [each.with_working_set(each.machine.raised) for each in ranks]
        fits = min(each.longest_context(step) for each in ranks)
        context = _context(max_context, context_limit, fits)
        longest = own.conversation_bytes(context)
        wanted = max(int(_CACHED_CONTEXTS * longest), _LEAST_CACHE)
        cached = wanted if cache_bytes is None else cache_bytes
        chunks, room = [], sys.maxsize
        for rank in ranks:
            times = rank.times_as_much_as(own, context)
            chunks.append(rank.chunk_room(step, context, int(times * cached)))
            room = min(room, max(int((rank.left - chunks[-1].pass_bytes) / times), 0))
        if cache_bytes is None:
            cache_bytes = min(wanted, max(room, longest))
        elif cache_bytes > room:
            warn(f"Only {room / 1e9:.1f} GB are free for the prefix cache. More may swap.")
        limits = context, cache_bytes, max(room, longest, cache_bytes)
        least = own.model_bytes, _least_pass(own.passes, step, context), longest
        return cls(*limits, own.size, *chunks[0], *least, followers=tuple(chunks[1:]))

    @property
    def fixed_bytes(self) -> int:
        """What it needs however short memory is, even with no conversation."""
        return self.model_bytes + self.least_pass_bytes

    @property
    def total_bytes(self) -> int:
        return self.model_bytes + self.others_bytes + self.room + self.pass_bytes

    @property
    def spare_bytes(self) -> int:
        """What a vision tower may borrow: the memory of a pass, as it runs between two, and what
        neither the prefix cache nor the longest conversation needs."""
        caches = self.cache_bytes + self.others_cache_bytes
        unclaimed = self.room - caches - self.bytes_for(self.max_context, 1)
        return self.pass_bytes + max(unclaimed, 0)

    def chunk_after(self, tokens: int, most: int) -> Chunk:
        """The chunk after `tokens` tokens: of `most` rows, or fewer if memory is short."""
        rooms = ChunkRoom(self.pass_bytes, self.pass_size, self.most_rows), *self.followers
        chunks = (each.chunk_after(tokens, most, self.max_context) for each in rooms)
        return Chunk(*map(min, zip(*chunks, strict=True)))

    def bytes_for(self, tokens: int, points: int) -> int:
        """The memory of a live request. Inside a block it holds the state before it too."""
        return (2 + points) * self.size.state_bytes(tokens) + self.size.kv_bytes(tokens)


def fit_together(capacities: Sequence[Capacity]) -> bool:
    """Whether these models can be loaded at once, and each can still fill its context in turn."""
    longest = max(each.longest_bytes for each in capacities)
    return sum(each.fixed_bytes for each in capacities) + longest <= _working_set()


def shared(capacities: Sequence[Capacity]) -> list[Capacity]:
    """What becomes of each model's own capacity when they are loaded together.

    They keep their contexts, and have one `room` for all. One whole chunk runs at a time, so what
    it needs beyond a shrunk one is set aside once, and comes last as it does for a lone model.
    """
    if len(capacities) < 2:
        return list(capacities)
    fixed = sum(each.fixed_bytes for each in capacities)
    caches = sum(each.cache_bytes for each in capacities)
    left, longest = _working_set() - fixed, max(each.longest_bytes for each in capacities)
    wanted = max(each.pass_bytes - each.least_pass_bytes for each in capacities)
    for_chunks = min(wanted, max(left - longest - caches, 0))

    def narrowed(alone: Capacity) -> Capacity:
        pass_bytes = min(alone.pass_bytes, alone.least_pass_bytes + for_chunks)
        rows_lost = math.ceil((alone.pass_bytes - pass_bytes) / alone.pass_size.paused_per_row)
        return replace(
            alone,
            room=max(left - for_chunks, longest),
            pass_bytes=pass_bytes,
            most_rows=max(alone.most_rows - rows_lost, min(alone.most_rows, SHRUNK_CHUNK)),
            others_bytes=fixed - alone.fixed_bytes,
            others_cache_bytes=caches - alone.cache_bytes,
        )

    return list(map(narrowed, capacities))


def _context(asked: int | None, model_limit: int | None, fits: int) -> int:
    if asked is None:
        return min(model_limit or _LONGEST_CONTEXT, fits)
    if model_limit is not None and asked > model_limit:
        raise BadValue(
            "max_context", f"is {asked:,}, but the model's context holds {model_limit:,}. Lower it."
        )
    if asked > fits:
        warn(f"About {fits:,} tokens fit in memory. A longer context may swap; see --kv-bits.")
    return asked


def _working_set() -> int:
    return recommended_bytes() or int(_SHARE_OF_MEMORY * installed_bytes())


def advice(
    model: nn.Module,
    caching: CacheOptions,
    plan: Callable[..., Capacity],
    context: int,
    context_limit: int | None,
) -> Iterator[str]:
    """Lines that say how to get a longer context; none if it is long, or the model's own limit.

    `plan` is `Capacity.of` with the server's arguments. Each figure is its result after one change.
    """
    if context >= min(_SMALL_CONTEXT, context_limit or math.inf):
        return

    def gain(**change: Any) -> str | None:
        tokens = plan(**change).max_context
        return f"gives about {tokens:,} tokens" if tokens > _WORTHWHILE_GAIN * context else None

    yield f"Memory limits the context to {context:,} tokens. To raise it:"
    machines = [each.machine for each in footprints(model, caching)]
    if any(each.raised for each in machines) and (gives := gain(raised=True)):
        yield _about_raising(machines, gives)
    quantized = replace(caching, kv_bits=8)
    if caching.kv_bits is None and _can_use(model, quantized):
        gives = gain(cache_options=quantized) or "gains little until more memory is free"
        yield f"  - --kv-bits 8 {gives}. It rounds the cache, so replies can differ a little."
    if gives := gain(image_bytes=0):
        yield f"  - --max-image-pixels 0 {gives}. The server then takes no images."
    yield "  - A smaller model, or one in fewer bits, leaves more memory for the context."


def _about_raising(machines: list[Machine], gives: str) -> str:
    commands, left = [], []
    for rank, (_, raised, installed) in enumerate(machines):
        if raised:
            where = f" on rank {rank}" if len(machines) > 1 else ""
            commands.append(f"`sudo sysctl iogpu.wired_limit_mb={raised // 2**20}`{where}")
            left.append(installed - raised)
    return (
        f"  - {' with '.join(commands)} {gives}, once you start the server again. It leaves "
        f"{min(left) / 2**30:g} GB for macOS and other programs, and lasts until the Mac restarts."
    )


def _can_use(model: nn.Module, caching: CacheOptions) -> bool:
    try:
        check_cache(model, caching)
    except DFlashError:
        return False
    return True
