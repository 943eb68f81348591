"""The models that a server can load, and which of them a request's name means."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path

from dflash2_mlx.config import SMALL_MODEL, ModelConfig
from dflash2_mlx.loading.capacity import Capacity, fit_together
from dflash2_mlx.loading.on_disk import OnDisk, model_on_disk, models_on_disk

from .served import Abilities, Served


@dataclass(eq=False)
class Slot:
    """Only the `Pool` changes it. Any thread may read it."""

    name: str
    config: ModelConfig
    created: int = field(default_factory=lambda: int(time.time()))
    served: Served | None = None
    capacity: Capacity | None = None  # that it has alone; known once its files have been opened
    last_abilities: Abilities | None = None
    stage: Callable[[], str] | None = None  # says how far its load is
    # One for each request that is not yet in its engine's queue. It is done once it is loaded.
    tickets: list[Future[Served]] = field(default_factory=list)
    leaving: Future[None] | None = None  # from when it takes no more requests until it is gone
    used_at: float = field(default_factory=time.time)  # the wall clock goes on while a Mac sleeps
    keep_seconds: float | None = None  # as the latest request asked

    @property
    def abilities(self) -> Abilities | None:
        """None until it has been loaded once."""
        return served.abilities if (served := self.served) else self.last_abilities

    @property
    def is_blind(self) -> bool:
        """Whether it is known to read no images."""
        abilities = self.abilities
        return abilities is not None and not abilities.reads_images

    @property
    def progress(self) -> str | None:
        return f"Loading {self.name}: {stage()}." if (stage := self.stage) else None

    @property
    def awaiting(self) -> int:
        """How many requests wait for it to load."""
        return sum(not ticket.done() for ticket in self.tickets)

    @property
    def is_in_use(self) -> bool:
        if (served := self.served) is None:
            return False
        return any(ticket.done() for ticket in self.tickets) or not served.engine.is_idle

    @property
    def unloads_at(self) -> float | None:
        """When it goes if no request comes; None for never."""
        seconds = self.config.idle_unload if self.keep_seconds is None else self.keep_seconds
        if self.served is None or seconds in (None, math.inf):
            return None
        return self.used_at + (seconds or 0)


class Catalog:
    """Any thread may use it. Its methods that take or list names ask the disk, so they belong off
    the event loop."""

    def __init__(self, named: Mapping[str, ModelConfig], others: ModelConfig | None) -> None:
        """With `others`, every model on disk can be loaded by its name, with that config."""
        self.named = [Slot(name, config) for name, config in named.items()]
        self.default, self._others = self.named[0], others
        self._found: dict[str, Slot] = {}

    @property
    def known(self) -> list[Slot]:
        """The named models, and those on disk that have been asked for or listed."""
        return [*self.named, *self._found.copy().values()]

    @property
    def loaded(self) -> list[Slot]:
        return [slot for slot in self.known if slot.served]

    @property
    def loading(self) -> Slot | None:
        return next((slot for slot in self.known if slot.stage), None)

    def find(self, name: str | None) -> Slot:
        """The model that answers under that name: its own, or else the default."""
        if not name:
            return self.default
        untagged = name.removesuffix(":latest")  # which Ollama's clients add
        found = map(self.named_so, dict.fromkeys([name, untagged]))
        return next(filter(None, found), self.default)

    def named_so(self, name: str) -> Slot | None:
        """The model of that name, which is never opened as a path."""
        by_name = [slot for slot in (*self.named, *self.loaded) if slot.name == name]
        if slots := by_name or [slot for slot in self.named if slot.config.model == name]:
            return slots[0]
        if self._others and (on_disk := model_on_disk(name)):
            return self._slot_for(on_disk, self._others)
        return None

    def slots(self) -> list[Slot]:
        """The named models, the default first, and then the others on disk."""
        others = self._others
        on_disk = [self._slot_for(each, others) for each in models_on_disk()] if others else []
        return list(dict.fromkeys([*self.named, *self.loaded, *on_disk]))

    def fitting_beside(self, slot: Slot) -> list[Slot] | None:
        """The models that it can stay loaded with, of those whose size is known."""
        if (own := slot.capacity) is None:
            return None
        others = (other for other in self.known if other is not slot)
        return [other for other in others if other.capacity and fit_together([own, other.capacity])]

    def _slot_for(self, on_disk: OnDisk, config: ModelConfig) -> Slot:
        for slot in self.named:
            if _means(slot.config.model or SMALL_MODEL, on_disk):
                return slot
        config = replace(config, model=on_disk.location)
        return self._found.setdefault(on_disk.name, Slot(on_disk.name, config))


def _means(model: str, on_disk: OnDisk) -> bool:
    folder = Path(model).expanduser().resolve()
    return model in (on_disk.name, on_disk.location) or folder == on_disk.folder.resolve()
