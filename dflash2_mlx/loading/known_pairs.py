"""The table of models and their drafters, and which row a model belongs to."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..drafter.config import Kind
from ..system.files import read_json
from ..system.hub import Repository

_SIZE_KEYS = ("hidden_size", "vocab_size", "num_hidden_layers")


class KnownDrafter(NamedTuple):
    name: str
    kind: Kind
    gigabytes: float | None = None  # in memory, in 4 bits or as stored
    noncommercial_licence: str | None = None  # its name, if it is known to have one


@dataclass(frozen=True)
class KnownPair:
    target: str  # without an owner, so that it matches anyone's conversion
    drafters: list[KnownDrafter]  # best first
    model_type: str
    # Hidden size, vocabulary and layers. Left out where a model that is not listed has the same.
    sizes: list[int] | None = None


def known_pairs() -> list[KnownPair]:
    """The pairs in `known_pairs.json`. Of two with one shape, the likelier comes first."""
    pairs = read_json(Path(__file__).with_name("known_pairs.json"))["pairs"]
    return [KnownPair(**p | {"drafters": [KnownDrafter(*d) for d in p["drafters"]]}) for p in pairs]


def pair_by_name(name: str) -> KnownPair | None:
    """The pair whose target is in `name` as whole words; the longest, if several are."""
    words = _words(name)
    matching = [pair for pair in known_pairs() if _words(pair.target) in words]
    return max(matching, key=lambda pair: len(pair.target), default=None)


def pair_of(target: Repository, config: dict[str, Any]) -> tuple[KnownPair | None, str]:
    """A model's row, if it has one, and whether its "name" or its "config" tells so."""
    # Parent folders count too: the hub's cache keeps the name two levels up.
    folder = None if target.hub_id else target.folder
    names = folder.absolute().parts[-3:][::-1] if folder else [target.name]
    for name in [*names, str(config.get("_name_or_path"))]:
        pair = pair_by_name(name)
        if pair and pair.sizes in (None, stated_sizes(config)):
            return pair, "name"
    if not folder:  # on the hub, another name means another model, whatever its shape
        return None, "name"
    return next(iter(pairs_by_shape(config)), None), "config"


def pairs_by_shape(config: dict[str, Any]) -> list[KnownPair]:
    shape = str(config.get("model_type")).removesuffix("_text"), stated_sizes(config)
    return [pair for pair in known_pairs() if (pair.model_type, pair.sizes) == shape]


def stated_sizes(config: dict[str, Any]) -> list[int | None]:
    """Hidden size, vocabulary and layers, each None if the config has no such number."""
    return [size if isinstance(size := config.get(key), int) else None for key in _SIZE_KEYS]


def _words(name: str) -> str:
    return f" {re.sub(r'[^a-z0-9]+', ' ', name.lower())} "
