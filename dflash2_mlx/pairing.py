"""The drafter for a model, confirmed against both configs before any weights are fetched."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import small_pair
from .drafter.fit import TargetShape, check_fit
from .drafter.source import DrafterSource
from .errors import DFlashError, warn
from .hub import Repository
from .known_pairs import SHIPPED, KnownPair, pair_by_name, pair_by_shape
from .target.checkpoint import stated_sizes


def named_drafter(name: str | Path, target: Repository, config: dict[str, Any]) -> DrafterSource:
    source = DrafterSource(name)
    check_fit(source.config, TargetShape(*stated_sizes(config)), str(name), target.name)
    return source


def find_drafter(
    target: Repository, config: dict[str, Any], announce: Callable[[str], None]
) -> DrafterSource | None:
    pair, evidence = _known_pair(target, config)
    if pair is None:
        return None
    refusals = []
    for name in pair.drafters:
        try:
            source = named_drafter(small_pair.DRAFTER if name == SHIPPED else name, target, config)
        except DFlashError as error:
            refusals.append(" ".join(str(error).split()))
            continue
        chosen = "the shipped drafter" if name == SHIPPED else name
        announce(f"Drafting with {chosen}: the model's {evidence} matches {pair.target}.")
        return source
    warn(f"The drafter known for {pair.target} cannot be used. {refusals[0]}")
    return None


def _known_pair(target: Repository, config: dict[str, Any]) -> tuple[KnownPair | None, str]:
    # Parent folders count too: the hub's cache keeps the name two levels up.
    names = target.folder.absolute().parts[-3:][::-1] if target.folder else [target.name]
    shape = (str(config.get("model_type")).removesuffix("_text"), *stated_sizes(config))
    for name in [*names, str(config.get("_name_or_path"))]:
        pair = pair_by_name(name)
        if pair and (pair.shape is None or pair.shape[1:] == list(shape[1:])):
            return pair, "name"
    # On the hub, another name means another model, though it may have the same shape.
    return pair_by_shape(shape) if target.folder else None, "config"
