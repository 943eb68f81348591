"""The choice of a model's drafter, and the check of both configs before any weights move."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, get_args

from ..drafter.config import Config, Kind, TargetShape, check_fit
from ..drafter.formats.adapter import FILE_NAME, Adapter
from ..drafter.formats.checkpoint import Checkpoint
from ..drafter.formats.mtp_config import describes_head
from ..drafter.formats.mtp_files import NoHeadError
from ..drafter.formats.source import DrafterSource, drafter_on_disk, open_drafter
from ..errors import DFlashError, warn
from ..system.hub import Repository
from .known_pairs import KnownDrafter, pair_of, pairs_by_shape, stated_sizes

SMALL_DRAFTER = Path(__file__).parents[1] / "small_drafter"
_SHIPPED = "(shipped)"  # how `known_pairs.json` names that drafter
_NO_ROOM = "would not fit this Mac beside 32K of context"

_KINDS: tuple[Kind, ...] = get_args(Kind)
KINDS_BY_WORD: dict[str, tuple[Kind, ...]] = {
    "dflash": ("DFlash 2", "DFlash 1"),
    "dspark": ("DSpark",),
    "mtp": ("MTP",),
}

Announce = Callable[[str], None]
# The bytes that a Mac would lack for a long context, with a drafter of this config.
Lack = Callable[[Config], int]


def named_drafter(
    name: str | Path,
    target: Repository,
    config: dict[str, Any],
    announce: Announce = lambda _: None,
) -> DrafterSource:
    """The drafter of that name, or the known one of the kind that a word such as `mtp` names.

    Refuses one that does not fit the target with this `config`.
    """
    if not _is_word(name):
        return _fitting(_open(target.drafter(name), config), target, config)
    search = _Search(target, config, KINDS_BY_WORD[str(name)])
    if found := next(search.usable(), None):
        announce(search.introduce(found))
        return found.source
    if search.refusals:
        raise DFlashError(search.refusals[0])
    if search.own_fault:
        raise search.own_fault
    raise DFlashError(
        f"No {name} drafter is known for {target.name}. "
        + (search.hint() or "Name its repository or folder; `dflash2 models` lists the known ones.")
    )


def drafter_alone(name: str | Path, revision: str | None = None) -> DrafterSource:
    """The drafter of that name, where there is no model to tell what a word such as `mtp` means."""
    if _is_word(name):
        raise DFlashError(
            f"Which {name} drafter is meant depends on the model. Give that too, with --model or "
            "to `load`, or name the drafter's repository; `dflash2 models` lists them."
        )
    return _open(Repository(name, revision))


def lasting_name(repository: Repository) -> str:
    """A name for it that holds in any working folder, and after an upgrade."""
    if not repository.folder:
        return repository.name
    path = (repository.folder / (repository.gguf or "")).absolute()
    return _SHIPPED if path.resolve() == SMALL_DRAFTER.resolve() else str(path)


def _open(repository: Repository, config: dict[str, Any] | None = None) -> DrafterSource:
    """A drafter, or the one that an adapter's folder names, with that adapter."""
    folder = None if repository.gguf else repository.folder
    if not (folder and (folder / FILE_NAME).exists()):
        return open_drafter(repository, config)
    adapter = Adapter.read(folder)
    try:
        name = SMALL_DRAFTER if adapter.drafter.name == _SHIPPED else adapter.drafter.name
        return open_drafter(repository.drafter(name), config).with_adapter(adapter)
    except DFlashError as error:
        raise DFlashError(
            f"{folder} holds a tuning of a drafter that cannot be used. {error}"
        ) from None


def find_drafter(
    target: Repository,
    config: dict[str, Any],
    announce: Announce,
    lack: Lack = lambda _: 0,
    fetch: bool = False,
) -> DrafterSource | None:
    """The first known drafter that leaves room for a long context, or else the smallest.

    With `fetch` its weights are downloaded and checked, and if that fails the next one is taken.
    """
    search = _Search(target, config, _KINDS)
    while choice := _choose(search, lack):
        found, reason = choice
        if not fetch or search.fetch(found, announce):
            kind = found.source.config.kind
            announce(f"{search.introduce(found)} It is {kind}, chosen as {reason}.")
            if hint := search.hint():
                announce(hint)
            return found.source
    if search.pair and search.refusals:
        warn(f"The drafter known for {search.pair.target} cannot be used. {search.refusals[0]}")
    elif search.own_fault:
        warn(f"The model's own MTP head cannot be used. {search.own_fault}")
    if hint := search.hint():
        warn(hint)
    return None


def drafters_on_disk(target: Repository, config: dict[str, Any]) -> list[tuple[str, DrafterSource]]:
    """Those among which `find_drafter` chooses with no download, best first, each with a label."""
    found = takewhile(lambda each: each.is_on_disk, _Search(target, config, _KINDS).usable())
    return [(each.candidate.label, each.source) for each in found]


class _Candidate(NamedTuple):
    label: str
    repository: Repository
    kind: Kind
    gigabytes: float | None
    noncommercial_licence: str | None = None


class _Found(NamedTuple):
    candidate: _Candidate
    source: DrafterSource
    is_on_disk: bool


def _choose(search: "_Search", lack: Lack) -> tuple[_Found, str] | None:
    """The best that is left, and the reason for it."""
    too_large: list[tuple[int, _Found]] = []  # each with the bytes that it lacks
    for found in search.usable():
        if not (missing := lack(found.source.config)):
            return found, _reason_for(found, [each for _, each in too_large], search, lack)
        too_large.append((missing, found))
        search.keep_to_smaller_than(found)
    if not too_large:
        return None
    _, smallest = min(too_large, key=lambda each: each[0])
    return smallest, f"it needs the least memory, though it {_NO_ROOM}"


def _reason_for(chosen: _Found, too_large: list[_Found], search: "_Search", lack: Lack) -> str:
    if too_large:
        return f"{too_large[0].candidate.label} {_NO_ROOM}"
    if passed_over := search.untried_before(chosen):
        best = passed_over[0]
        if best.kind == chosen.candidate.kind:
            return "it is on disk already"
        # An earlier start may have read its config, and left it for its size.
        if (config := _config_on_disk(best.repository)) and lack(config):
            return f"{best.label} {_NO_ROOM}"
        if not best.repository.downloads:
            return f"it is on disk already; {best.repository.pull_command} may get a faster one"
        return f"it is on disk already; --draft-model {best.label} may be faster"
    if search.refusals:
        return f"the earlier choice failed ({search.refusals[0].rstrip('.')})"
    return "it is the first choice"


class _Search:
    """The drafters of some kinds that may serve a target: the known ones, and its own MTP head."""

    def __init__(self, target: Repository, config: dict[str, Any], kinds: Sequence[Kind]) -> None:
        self._target, self._config, self._kinds = target, config, kinds
        self.pair, self._evidence = pair_of(target, config)
        self.refusals: list[str] = []  # of the known ones
        self.own_fault: DFlashError | None = None  # of a head among the model's files
        self._candidates: list[_Candidate] = []  # best first
        self._tried: list[_Candidate] = []
        self._too_many_gigabytes = math.inf
        self._is_online = True
        known = self.pair.drafters if self.pair else []
        for kind in kinds:
            of_kind = [_candidate(each, target) for each in known if each.kind == kind]
            if kind == "MTP" and describes_head(config):
                size = of_kind[0].gigabytes if of_kind else None
                self._candidates.append(_Candidate("the model's own head", target, kind, size))
            self._candidates += of_kind

    def usable(self) -> Iterator[_Found]:
        """Those on disk first. Each is opened only when it is asked for."""
        self._too_many_gigabytes = math.inf
        for candidate, on_disk in _on_disk_first(list(self._candidates), self._config):
            if (candidate.gigabytes or 0) >= self._too_many_gigabytes:
                continue
            self._tried.append(candidate)
            try:
                source = _fitting(on_disk or self._from_hub(candidate), self._target, self._config)
                if candidate.repository is self._target:
                    Checkpoint(source)  # most conversions have dropped it, and that is no error
            except DFlashError as error:
                self._refuse(candidate, error)
                continue
            yield _Found(candidate, source, on_disk is not None)

    def _from_hub(self, candidate: _Candidate) -> DrafterSource:
        repository = candidate.repository
        if repository is self._target:
            repository = repository if self._is_online else repository.on_disk()
        elif not repository.folder:
            if not repository.downloads:
                pull = self._target if self._kinds == _KINDS else repository
                raise DFlashError(
                    f"{candidate.label} is not on disk. {pull.pull_command} fetches a drafter."
                )
            self._is_online = self._is_online and repository.is_reachable()
            if not self._is_online:
                raise DFlashError(f"{candidate.label} is not on disk, and the hub is out of reach.")
        return DrafterSource(repository, self._config)

    def fetch(self, found: _Found, announce: Announce) -> bool:
        """Whether its weights can be had, and fit its config. If not, it is out of the search."""
        if not found.is_on_disk and found.candidate.repository is not self._target:
            announce(f"Downloading the drafter {found.candidate.label}.")
        try:
            Checkpoint(found.source)
        except DFlashError as error:
            self._refuse(found.candidate, error)
            return False
        return True

    def _refuse(self, candidate: _Candidate, error: DFlashError) -> None:
        self._candidates.remove(candidate)
        if candidate.repository is not self._target:
            self.refusals.append(" ".join(map(str.strip, str(error).splitlines())))
        elif not isinstance(error, NoHeadError):
            self.own_fault = error

    def hint(self) -> str | None:
        """For a model with no row of its own, the best drafter of each model of its shape."""
        options = []
        for pair in [] if self.pair else pairs_by_shape(self._config):
            names = [each.name for each in pair.drafters if each.kind in self._kinds]
            if names:
                name = SMALL_DRAFTER if names[0] == _SHIPPED else names[0]
                options.append(f"--draft-model {name} if it is a fine-tune of {pair.target}")
        if not options:
            return None
        return f"{self._target.name} has the shape of a known model. Try {', or '.join(options)}."

    def keep_to_smaller_than(self, found: _Found) -> None:
        """Leaves out those that are known to be as large, so that the hub is not asked for them."""
        self._too_many_gigabytes = found.candidate.gigabytes or self._too_many_gigabytes

    def untried_before(self, found: _Found) -> list[_Candidate]:
        """The better drafters that were passed over because they need a download."""
        better = takewhile(lambda each: each is not found.candidate, self._candidates)
        untried = (each for each in better if each not in self._tried)
        return [each for each in untried if each.repository is not self._target]

    def introduce(self, found: _Found) -> str:
        label = found.candidate.label
        if self.pair is None or found.candidate.repository is self._target:
            return f"Drafting with {label}."
        match = f"the model's {self._evidence} matches {self.pair.target}"
        licence = found.candidate.noncommercial_licence
        terms = f" Its licence, {licence}, forbids commercial use." if licence else ""
        return f"Drafting with {label}: {match}.{terms}"


def _is_word(name: str | Path) -> bool:
    return isinstance(name, str) and name in KINDS_BY_WORD and not Path(name).is_dir()


def _candidate(known: KnownDrafter, target: Repository) -> _Candidate:
    name, kind, gigabytes, licence = known
    if name == _SHIPPED:
        return _Candidate("the shipped drafter", Repository(SMALL_DRAFTER), kind, gigabytes)
    return _Candidate(name, target.drafter(name), kind, gigabytes, licence)


def _config_on_disk(repository: Repository) -> Config | None:
    try:
        return DrafterSource(repository.on_disk()).config
    except DFlashError:
        return None


def _on_disk_first(
    candidates: list[_Candidate], config: dict[str, Any]
) -> Iterator[tuple[_Candidate, DrafterSource | None]]:
    """Looks no further than it is asked to: as a rule the first is on disk, and is taken."""
    absent = []
    for each in candidates:
        if source := drafter_on_disk(each.repository, config):
            yield each, source
        else:
            absent.append(each)
    yield from ((each, None) for each in absent)


def _fitting(source: DrafterSource, target: Repository, config: dict[str, Any]) -> DrafterSource:
    hidden_size, vocab_size, layers = stated_sizes(config)
    shape = TargetShape(hidden_size, vocab_size, layers, config.get("model_type"))
    check_fit(source.config, shape, source.repository.name, target.name)
    return source
