"""The drafter for a model: the known pairs, and the check of both configs before a download."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..drafter.fit import TargetShape, check_fit
from ..drafter.source import DrafterSource
from ..errors import DFlashError, warn
from ..system.files import read_json
from ..system.hub import Repository

# The default pair, small enough for any CPU. Its drafter ships in the package.
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_DRAFTER = Path(__file__).parents[1] / "small_drafter"
_SHIPPED = "(shipped)"  # how `known_pairs.json` names that drafter

_SIZE_KEYS = ("hidden_size", "vocab_size", "num_hidden_layers")


@dataclass(frozen=True)
class KnownPair:
    target: str  # without an owner, so that it matches anyone's conversion
    drafters: list[str]  # best first
    model_type: str
    sizes: list[int] | None = None  # hidden size, vocabulary, layers


def known_pairs() -> list[KnownPair]:
    """The pairs in `known_pairs.json`. Of two with one shape, the likelier comes first."""
    pairs = read_json(Path(__file__).with_name("known_pairs.json"))["pairs"]
    return [KnownPair(**pair) for pair in pairs]


def pair_by_name(name: str) -> KnownPair | None:
    """The pair whose target is in `name` as whole words; the longest, if several are."""
    words = _words(name)
    matching = [pair for pair in known_pairs() if _words(pair.target) in words]
    return max(matching, key=lambda pair: len(pair.target), default=None)


def named_drafter(name: str | Path, target: Repository, config: dict[str, Any]) -> DrafterSource:
    """The drafter of that name, unless it does not fit the target with this `config`."""
    source = DrafterSource(name)
    check_fit(source.config, TargetShape(*_stated_sizes(config)), str(name), target.name)
    return source


def find_drafter(
    target: Repository, config: dict[str, Any], announce: Callable[[str], None]
) -> DrafterSource | None:
    """The first known drafter that fits the target, if there is one."""
    pair, evidence = _known_pair(target, config)
    if pair is None:
        return None
    refusals = []
    for name in pair.drafters:
        try:
            source = named_drafter(SMALL_DRAFTER if name == _SHIPPED else name, target, config)
        except DFlashError as error:
            refusals.append(" ".join(str(error).split()))
            continue
        chosen = "the shipped drafter" if name == _SHIPPED else name
        announce(f"Drafting with {chosen}: the model's {evidence} matches {pair.target}.")
        return source
    warn(f"The drafter known for {pair.target} cannot be used. {refusals[0]}")
    return None


def _known_pair(target: Repository, config: dict[str, Any]) -> tuple[KnownPair | None, str]:
    # Parent folders count too: the hub's cache keeps the name two levels up.
    names = target.folder.absolute().parts[-3:][::-1] if target.folder else [target.name]
    model_type, sizes = str(config.get("model_type")).removesuffix("_text"), _stated_sizes(config)
    for name in [*names, str(config.get("_name_or_path"))]:
        pair = pair_by_name(name)
        if pair and pair.sizes in (None, sizes):
            return pair, "name"
    if not target.folder:  # on the hub, another name means another model, whatever its shape
        return None, "name"
    alike = (pair for pair in known_pairs() if (pair.model_type, pair.sizes) == (model_type, sizes))
    return next(alike, None), "config"


def _stated_sizes(config: dict[str, Any]) -> list[int | None]:
    """Hidden size, vocabulary and layers, each None if the config has no such number."""
    return [size if isinstance(size := config.get(key), int) else None for key in _SIZE_KEYS]


def _words(name: str) -> str:
    return f" {re.sub(r'[^a-z0-9]+', ' ', name.lower())} "
