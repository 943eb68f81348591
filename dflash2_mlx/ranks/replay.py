"""Rank 0's `Target`, each of whose calls is an order that every rank makes on its own."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple
from functools import cached_property
from itertools import count
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np

from ..errors import DFlashError
from ..target.block import CacheId, Rows, Verified
from ..target.image_rows import ImageRows
from ..target.options import CacheOptions, check_cache
from ..target.probe import Verdicts
from ..target.reading import Chunk, Reader
from ..target.target import SnapshotId, Target
from .rank import Rank, order

# What rank 0's own target answers alone, as it changes nothing and needs no other rank.
READ_ONLY = {"model", "parts", "kernels", "facts", "drops_rows", "nbytes", "dump", "exact_products"}
_DTYPES = {str(each): each for each in (mx.float32, mx.float16, mx.bfloat16)}
_keys = count()


class LeadingTarget:
    """Has `Target`'s interface. An order of any other kind finds each rank's own target at
    `rank.targets[key]`, where a handle means the same on all ranks."""

    def __init__(self, rank: Rank, layer_ids: Sequence[int]) -> None:
        self.rank, self.key = rank, next(_keys)
        rank.ask(_open, self.key, list(layer_ids), is_slow=True)
        self._own = rank.targets[self.key]
        self._prepared_for: set[CacheOptions] = set()
        weakref.finalize(self, _close, rank, self.key)

    def __getattr__(self, name: str) -> Any:
        if name not in READ_ONLY:
            raise AttributeError(f"Target.{name} is not replayed on the other ranks")
        return getattr(self._own, name)

    @cached_property
    def verdicts(self) -> Verdicts:
        return self.rank.ask(_verdicts, self.key, is_slow=True)[0]

    def exact_fault(self, options: CacheOptions) -> str | None:
        return self.rank.ask(_exact_fault, self.key, astuple(options), is_slow=True)[0]

    @cached_property
    def reader(self) -> Reader:
        self.rank.ask(_make_reader, self.key, is_slow=True)
        return self._own.reader

    def new(self, options: CacheOptions, prompt_cache: list | None = None) -> CacheId:
        if prompt_cache is not None:
            refuse_prompt_cache()
        check_cache(self._own.model, options)  # inside an order, a refusal would end all ranks
        self.prepare_for(options)
        return self.rank.tell(_new, self.key, astuple(options))

    def prepare_for(self, options: CacheOptions) -> None:
        if options.kv_bits and options not in self._prepared_for:
            self.rank.ask(_prepare_for, self.key, astuple(options), is_slow=True)
            self._prepared_for.add(options)

    def prompt_cache(self, cache: CacheId) -> NoReturn:
        refuse_prompt_cache()

    def load(self, cache: CacheId, dump: list[Any]) -> None:
        """Rank 0's share alone. The archive has had the others load theirs, from their disks."""
        self._own.load(cache, dump)

    def save(self, cache: CacheId) -> SnapshotId:
        return self._call("save", cache)

    def restore(self, cache: CacheId, snapshot: SnapshotId) -> None:
        self._call("restore", cache, snapshot)

    def fork(self, cache: CacheId, snapshot: SnapshotId) -> CacheId:
        return self._call("fork", cache, snapshot)

    def free(self, handle: Any) -> None:
        self._own.free(handle)
        self.rank.freed.append((self.key, handle))

    def reserve(self, cache: CacheId, length: int) -> None:
        _ = self.reader
        self._call("reserve", cache, length)

    def settle(self, cache: CacheId) -> None:
        self._call("settle", cache)

    def start_recurrent_states(self, caches: Iterable[CacheId]) -> None:
        self._call("start_recurrent_states", list(caches))

    def fill_with_noise(self, cache: CacheId, length: int) -> None:
        _ = self.reader
        self._call("fill_with_noise", cache, length)

    def undo(self, cache: CacheId) -> None:
        self._call("undo", cache)

    def read(
        self,
        cache: CacheId,
        tokens: mx.array,
        images: ImageRows | None = None,
        chunk: Chunk | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> mx.array:
        _ = self.reader
        plain = tokens.tolist(), images and _plain_images(images), chunk
        return self.rank.tell(_read, self.key, cache, *plain, meanwhile=meanwhile)

    def verify(self, blocks: Sequence[Rows], starts_early: bool = False) -> list[Verified]:
        """Tokens that are still on the device cost a wait here, as the others need them too."""
        if len(blocks) > 1:
            _ = self.verdicts
        mx.eval([rows.tokens for rows in blocks])
        plain = [[rows.cache, rows.tokens.tolist(), *rows[2:]] for rows in blocks]
        return self.rank.tell(_verify, self.key, plain, starts_early)

    def keep(self, paths: Mapping[CacheId, Sequence[int]]) -> None:
        self.rank.tell(_keep, self.key, [(cache, list(path)) for cache, path in paths.items()])

    def _call(self, method: str, *args: Any) -> Any:
        return self.rank.tell(_call, self.key, method, *args)


def refuse_prompt_cache() -> NoReturn:
    raise DFlashError(
        "A prompt cache cannot be passed in or out with several ranks, as each holds only its "
        "share of it. Pass the whole prompt, or use the server's prefix cache."
    )


@order
def _open(rank: Rank, key: int, layer_ids: list[int]) -> None:
    rank.targets[key] = Target(rank.model, layer_ids)


def _close(rank: Rank, key: int) -> None:
    del rank.targets[key]
    rank.freed.append((key, None))


@order
def _verdicts(rank: Rank, key: int) -> Verdicts:
    return rank.targets[key].verdicts


@order
def _exact_fault(rank: Rank, key: int, options: list[Any]) -> str | None:
    return rank.targets[key].exact_fault(CacheOptions(*options))


@order
def _make_reader(rank: Rank, key: int) -> None:
    _ = rank.targets[key].reader


@order
def _prepare_for(rank: Rank, key: int, options: list[Any]) -> None:
    rank.targets[key].prepare_for(CacheOptions(*options))


@order
def _new(rank: Rank, key: int, options: list[Any]) -> CacheId:
    return rank.targets[key].new(CacheOptions(*options))


@order
def _call(rank: Rank, key: int, method: str, *args: Any) -> Any:
    return getattr(rank.targets[key], method)(*args)


@order
def _read(
    rank: Rank,
    key: int,
    cache: CacheId,
    tokens: list[int],
    images: list[Any] | None,
    chunk: list[Any] | None,
    meanwhile: Callable[[], None] = lambda: None,
) -> mx.array:
    """Passes in a pause have collectives of their own, so all ranks pause at the same layer."""

    def pause() -> None:
        meanwhile()
        rank.go_on()

    rows, limits = _image_rows(*images) if images else None, Chunk(*chunk) if chunk else None
    between_layers = rank.follow if rank.number else pause
    return rank.targets[key].read(cache, mx.array(tokens), rows, limits, between_layers)


@order
def _verify(rank: Rank, key: int, blocks: list[Any], starts_early: bool) -> list[Verified]:
    rows = [Rows(cache, mx.array(tokens, mx.uint32), *rest) for cache, tokens, *rest in blocks]
    verified = rank.targets[key].verify(rows, starts_early)
    if rank.number:
        mx.synchronize()  # here, where a stall or an error is seen
    return verified


@order
def _keep(rank: Rank, key: int, paths: list[Any]) -> None:
    rank.targets[key].keep(dict(paths))


def _plain_images(images: ImageRows) -> list[Any]:
    features = [
        (start, len(rows), str(rows.dtype), np.array(rows.view(mx.uint8)).tobytes())
        for start, rows in images.features.items()
    ]
    positions = None if images.positions is None else images.positions.tolist()
    return [features, positions, images.sections]


def _image_rows(features: list[Any], positions: Any, sections: list[int]) -> ImageRows:
    rows = {
        start: mx.array(np.frombuffer(raw, np.uint8)).view(_DTYPES[dtype]).reshape(length, -1)
        for start, length, dtype, raw in features
    }
    return ImageRows(rows, None if positions is None else np.array(positions), tuple(sections))
