"""The one weak cache: the decoder for a model and a drafter that a caller passes in again."""

import copy
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..images.vision import vision_of
from ..ranks.rank import rank_sharing
from .decoder import Decoder
from .leading import LeadingDecoder


@dataclass(eq=False)
class _Known:
    decoder: Decoder
    model: Callable[[], Any]
    drafter: Callable[[], Any]
    contents: list[Callable[[], Any]]


_known: list[_Known] = []  # modules are unhashable, and there are only a few
_lock = threading.RLock()


def decoder_for(model: nn.Module, drafter: Any) -> Decoder:
    """The same decoder for as long as the caller keeps both, and changes neither.

    A decoder's views hold copies of some modules, so after a change, such as new weights or an
    adapter, a new decoder is made.
    """
    with _lock:
        for known in list(_known):
            if known.model() is model and known.drafter() is drafter:
                now = list(_contents([model, drafter]))
                if len(now) == len(known.contents) and all(
                    then() is each for then, each in zip(known.contents, now, strict=True)
                ):
                    return known.decoder
                _forget(known)
        # On copies of the outermost modules, or the decoder would keep the caller's alive.
        decoder = _kind_for(model)(_outer_copy(model), _outer_copy(drafter), vision_of(model))
        contents = list(map(_reference, _contents([model, drafter])))
        _known.append(known := _Known(decoder, _reference(model), _reference(drafter), contents))
        for owner in (model, drafter):
            if isinstance(owner, nn.Module):
                weakref.finalize(owner, _forget_if_alive, weakref.ref(known))
        return decoder


def new_decoder(model: nn.Module, drafter: Any = None) -> Decoder:
    return _kind_for(model)(model, drafter, None)


def _kind_for(model: nn.Module) -> Callable[..., Decoder]:
    return partial(LeadingDecoder, rank) if (rank := rank_sharing(model)) else Decoder


def _forget(known: _Known | None) -> None:
    with _lock:
        if known in _known:
            _known.remove(known)


def _forget_if_alive(known: Callable[[], _Known | None]) -> None:
    _forget(known())


def _outer_copy(owner: Any) -> Any:
    return copy.copy(owner) if isinstance(owner, nn.Module) else owner


def _contents(node: Any) -> Iterator[Any]:
    """Every module, array and attribute in `node`."""
    if isinstance(node, nn.Module):
        yield node
        yield from vars(node).values()
    if not isinstance(node, dict | list):
        yield node
        return
    for child in node.values() if isinstance(node, dict) else node:
        yield from _contents(child)


def _reference(value: Any) -> Callable[[], Any]:
    """A function that gives `value` back, without keeping any weights alive."""
    return weakref.ref(value) if isinstance(value, nn.Module | mx.array) else lambda: value
