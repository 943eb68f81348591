"""The check, once for each model, that chains, trees and packed passes equal plain steps."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import mlx.core as mx

from .attention import has_other_rope
from .block import Rows
from .options import CacheOptions
from .parts import model_name
from .probe_key import verdicts_file
from .trial import Trial

if TYPE_CHECKING:
    from .target import Target

_log = logging.getLogger("dflash2_mlx")


class Verdicts(NamedTuple):
    fault: str | None  # why drafting would give wrong text; then only plain steps are right
    takes_trees: bool = False  # or else only chains
    packs: bool = False  # or else sequences take turns
    packs_attention: bool = False  # or else attention layers are packed the general way

    def among(self, ranks: list["Verdicts"]) -> "Verdicts":
        """What all ranks can do. How each packs its attention changes no collective."""
        return self._replace(
            fault=next((each.fault for each in ranks if each.fault), None),
            takes_trees=all(each.takes_trees for each in ranks),
            packs=all(each.packs for each in ranks),
        )


def probe(target: "Target", layer_ids: Sequence[int]) -> Verdicts:
    """The stored verdicts, or else new ones. Either way the target's kernels get their check."""
    file = verdicts_file(target.model, layer_ids)
    if file and (stored := file.recall(lambda fields: Verdicts(**fields))):
        choose_kernels(target, stored, CacheOptions())
        return stored
    crashes: list[Exception] = []
    verdicts = _tried(target, layer_ids, crashes)
    if file and not crashes:  # the cause may pass, as a lack of memory does
        file.store(verdicts._asdict())
    return verdicts


def _tried(target: "Target", layer_ids: Sequence[int], crashes: list[Exception]) -> Verdicts:
    def passes(check: Callable[[], bool], level: int, on_crash: str) -> bool:
        try:
            return check()
        except Exception as error:  # whatever the model makes of it, the slower way still serves
            crashes.append(error)
            _log.log(level, "%s (%s: %s).", on_crash, type(error).__name__, error)
            return False

    try:
        trial = Trial(target.model, lambda hollow: type(target)(hollow, layer_ids, target.kernels))
        fault = trial.fault_in_chains()
    except Exception as error:  # a model's own code can raise anything
        crashes.append(error)
        return Verdicts(f"its layers cannot be followed ({type(error).__name__}: {error})")
    if fault or not trial.drops_rows:
        return Verdicts(fault)
    name = model_name(target.model)
    trees = not has_other_rope(target.model) and passes(
        trial.trees_are_right, logging.WARNING, f"Trees failed on {name}, so it gets chains"
    )
    for packs_attention, level in [(True, logging.DEBUG), (False, logging.INFO)]:
        tried = Verdicts(None, trees, True, packs_attention)
        # Many models cannot be packed, and say so by raising.
        if passes(partial(trial.packing_is_right, tried), level, f"Packed rows failed on {name}"):
            return tried
    return Verdicts(None, trees)


def choose_kernels(
    target: "Target", verdicts: Verdicts, options: CacheOptions, exact: bool = False
) -> None:
    """Builds each kind of pass that is allowed, at which its layers ask for their kernels.

    The passes themselves never run.
    """
    if verdicts.fault:
        return
    chain, tree = [-1, 0, 1], [-1, 0, 0]
    shapes = [chain, tree] if verdicts.takes_trees else [chain]
    passes = [[shape] for shape in shapes]
    if verdicts.packs:
        passes.append([chain, shapes[-1]])
    for blocks in passes:
        rows = [Rows(target.new(options), mx.arange(3), each, exact=exact) for each in blocks]
        target.verify(rows, verdicts=verdicts)
        target.keep({each.cache: [0, 1] for each in rows})
        for each in rows:
            target.free(each.cache)
