"""The drafters that are known for a model, from `known_pairs.json`. This loads no MLX."""

import re
from dataclasses import dataclass
from pathlib import Path

from .files import read_json

SHIPPED = "(shipped)"

# (model type, hidden size, vocabulary, layers)
Shape = tuple[str | int | None, ...]


@dataclass(frozen=True)
class KnownPair:
    target: str  # without an owner, so that it matches anyone's conversion
    drafters: list[str]  # best first
    shape: list[str | int] | None = None


def known_pairs() -> list[KnownPair]:
    """Of two with one shape, the likelier comes first."""
    return [KnownPair(**pair) for pair in read_json(Path(__file__).with_suffix(".json"))["pairs"]]


def pair_by_name(name: str) -> KnownPair | None:
    """The target whose name is in `name` as whole words; the longest, if several are."""
    words = _words(name)
    matching = [pair for pair in known_pairs() if _words(pair.target) in words]
    return max(matching, key=lambda pair: len(pair.target), default=None)


def pair_by_shape(shape: Shape) -> KnownPair | None:
    return next((pair for pair in known_pairs() if pair.shape == list(shape)), None)


def _words(name: str) -> str:
    return f" {re.sub(r'[^a-z0-9]+', ' ', name.lower())} "
