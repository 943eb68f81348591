"""From a sequence's settings to its planner."""

from ..errors import DFlashError
from ..sampling.acceptance import Match
from .auto import Auto
from .drafting import Drafting
from .forecasting import FixedRows
from .planner import FixedWalk, Planner
from .prefix import Prefix
from .settings import Settings

_BRANCHING = {"walk": (False,), "tree": (True,), "auto": (False, True), None: (False, True)}


def choose_planner(prefix: Prefix, rule: Match, settings: Settings) -> Planner:
    pair, block_size = prefix.pair, settings.block_size
    if pair is None or block_size == 1:
        return Planner()
    drafting = Drafting(prefix, rule)
    if block_size != "auto" and settings.is_fixed_walk:
        return FixedWalk(drafting, block_size)

    if settings.proposal == "tree" and not pair.takes_trees:
        raise DFlashError("This model's caches or positions cannot verify a tree. Use the walk.")
    branching = _BRANCHING[settings.proposal] if pair.takes_trees else (False,)
    if block_size == "auto":
        return Auto(drafting, branching)
    return FixedRows(drafting, branching, block_size)
