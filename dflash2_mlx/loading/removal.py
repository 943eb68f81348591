"""What leaves the hub's cache with a model, and what stays. No other folder is ever removed."""

import os
from difflib import get_close_matches
from typing import NamedTuple

from ..errors import DFlashError
from ..system.hub import ID_PREFIX, Repository, cached_names, is_hub_id
from ..system.lm_studio import lm_studio_copies
from .known_pairs import pair_of
from .on_disk import models_on_disk
from .target_files import read_target_config


class Removal(NamedTuple):
    names: list[str]  # of repositories in the hub's cache, the named one first
    notes: list[str]  # on what stays, and why


def plan_removal(name: str, with_drafters: bool = True) -> Removal:
    """The repository, whole or not, and its known drafters that no other model on disk has."""
    name, cached = name.removeprefix(ID_PREFIX), cached_names()
    copies = lm_studio_copies(name) if is_hub_id(name) else []
    if name not in cached:
        if copies:
            raise DFlashError(f"{name} is LM Studio's, in {copies[0]}. Remove it in LM Studio.")
        raise DFlashError(_not_cached(name, cached))

    staying = [each.name for each in models_on_disk() if copies or each.name != name]
    users = {drafter: model for model in staying for drafter in _known_drafters(model)}
    removal = Removal([name], [f"LM Studio's folder {copy} is left alone." for copy in copies])
    if name in users:
        removal.notes.append(f"It is a drafter of {users[name]}, which stays.")
    for drafter in _known_drafters(name) if with_drafters else []:
        if drafter in cached and drafter in users:
            removal.notes.append(f"The drafter {drafter} stays, for {users[drafter]}.")
        elif drafter in cached:
            removal.names.append(drafter)
    return removal


def _known_drafters(name: str) -> list[str]:
    """The hub ids of a model's known drafters. None if it is no model, or has no config yet."""
    repository = Repository(ID_PREFIX + name, downloads=False)
    target = repository.open_on_disk(lambda upload: (upload, read_target_config(upload)))
    pair = pair_of(*target)[0] if target else None
    drafters = [drafter.name for drafter in pair.drafters] if pair else []
    return [] if name in drafters else drafters  # a drafter is named after its model


def _not_cached(name: str, cached: set[str]) -> str:
    if os.path.lexists(name):
        return f"{name} is a path of your own, and rm removes only from the hub's cache."
    close = get_close_matches(name, cached, n=1)
    remedy = f"Did you mean {close[0]}?" if close else "`dflash2 models` lists what is on disk."
    return f"{name} is not in the hub's cache. {remedy}"
