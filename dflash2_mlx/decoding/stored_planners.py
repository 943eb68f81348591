"""A model's planners, which start from the costs that earlier processes have measured."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_flatten

from ..drafter.network import DraftNetwork
from ..planning.planner import Planner
from ..system.store import Measurement
from ..target.options import CacheOptions


@dataclass
class _PlannerOnDisk:
    planner: Planner
    file: Measurement
    written: dict[str, Any]  # what the planner knew when the file was last read or written


class StoredPlanners:
    """One planner for each kind of cache, since that changes what attention costs.

    Exact passes have planners of their own: a single row costs them as much as several do.
    """

    def __init__(self, new: Callable[[], Planner], model: nn.Module, drafter: object) -> None:
        self._new, self._networks = new, (model, drafter)
        self._stored: dict[tuple[CacheOptions, bool], _PlannerOnDisk] = {}

    def of(self, options: CacheOptions, exact: bool = False) -> Planner:
        if (options, exact) not in self._stored:
            planner, (model, drafter) = self._new(), map(_outline, self._networks)
            subject = f"model {model}, drafter {drafter}, {options}"
            file = Measurement("costs", f"{subject}, exact" if exact else subject)
            file.recall(planner.resume)
            self._stored[options, exact] = _PlannerOnDisk(planner, file, planner.measured())
        return self._stored[options, exact].planner

    def save(self) -> None:
        """Writes what is new. It takes a few milliseconds, so call it between replies."""
        for each in self._stored.values():
            if (measured := each.planner.measured()) != each.written:
                each.file.store(measured)
                each.written = measured


def _outline(network: object) -> str:
    """A digest of all that decides a network's costs, which its weights' values do not.

    It names stored files, so it must not depend on our own classes' names or fields.
    """
    described: list[object] = []
    if isinstance(network, nn.Module):
        weights = dict(tree_flatten(network.parameters()))
        described += [(name, array.shape, str(array.dtype)) for name, array in weights.items()]
    if isinstance(network, DraftNetwork):
        described += [network.config.windows, network.config.block_size]
    elif isinstance(network, nn.Module):
        described += [type(network).__module__, vars(network).get("args")]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]
