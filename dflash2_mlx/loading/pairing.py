"""The choice of a model's drafter, and the check of both configs before any weights move."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, get_args

from ..drafter.config import Config, Kind, TargetShape, check_fit
from ..drafter.formats.checkpoint import Checkpoint
from ..drafter.formats.mtp_config import describes_head
from ..drafter.formats.mtp_files import NoHeadError
from ..drafter.formats.source import DrafterSource
from ..errors import DFlashError, warn
from ..system.hub import Repository
from .known_pairs import KnownDrafter, pair_of, stated_sizes

# The default pair, small enough for any CPU. Its drafter ships in the package.
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
        return _fitting(Repository(name), target, config)
    search = _Search(target, config, KINDS_BY_WORD[str(name)])
    if found := next(search.usable(), None):
        announce(search.introduce(found))
        return found.source
    if search.refusals:
        raise DFlashError(search.refusals[0])
    if search.own_fault:
        raise search.own_fault
    raise DFlashError(
        f"No {name} drafter is known for {target.name}. Name its repository or folder; "
        "`dflash2 models` lists the known ones."
    )


def drafter_alone(name: str | Path, revision: str | None = None) -> DrafterSource:
    """The drafter of that name, where there is no model to tell what a word such as `mtp` means."""
    if _is_word(name):
        raise DFlashError(
            f"Which {name} drafter is meant depends on the model. Give that too, with --model or "
            "to `load`, or name the drafter's repository; `dflash2 models` lists them."
        )
    return DrafterSource(Repository(name, revision))


def find_drafter(
    target: Repository, config: dict[str, Any], announce: Announce, lack: Lack = lambda _: 0
) -> DrafterSource | None:
    """The first known drafter that leaves room for a long context, or else the smallest."""
    search = _Search(target, config, _KINDS)
    too_large: list[tuple[int, _Found]] = []  # each with the bytes that it lacks
    for chosen in search.usable():
        if not (missing := lack(chosen.source.config)):
            reason = _reason_for(chosen, [each for _, each in too_large], search, lack)
            break
        too_large.append((missing, chosen))
        search.keep_to_smaller_than(chosen)
    else:
        if not too_large:
            if search.pair and search.refusals:
                model, cause = search.pair.target, search.refusals[0]
                warn(f"The drafter known for {model} cannot be used. {cause}")
            elif search.own_fault:
                warn(f"The model's own MTP head cannot be used. {search.own_fault}")
            return None
        _, chosen = min(too_large, key=lambda each: each[0])
        reason = f"it needs the least memory, though it {_NO_ROOM}"
    announce(f"{search.introduce(chosen)} It is {chosen.source.config.kind}, chosen as {reason}.")
    return chosen.source


class _Candidate(NamedTuple):
    label: str
    repository: Repository
    kind: Kind
    gigabytes: float | None


class _Found(NamedTuple):
    candidate: _Candidate
    source: DrafterSource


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
        return f"it is on disk already; --draft-model {best.label} may be faster"
    if search.refusals:
        return f"the earlier choice failed ({search.refusals[0].rstrip('.')})"
    return "it is the first choice"


class _Search:
    """The drafters of some kinds that may serve a target: the known ones, and its own MTP head."""

    def __init__(self, target: Repository, config: dict[str, Any], kinds: Sequence[Kind]) -> None:
        self._target, self._config = target, config
        self.pair, self._evidence = pair_of(target, config)
        self.refusals: list[str] = []  # of the known ones
        self.own_fault: DFlashError | None = None  # of a head among the model's files
        self._candidates: list[_Candidate] = []  # best first
        self._tried: list[_Candidate] = []
        self._too_many_gigabytes = math.inf
        known = self.pair.drafters if self.pair else []
        for kind in kinds:
            of_kind = [_candidate(each) for each in known if each.kind == kind]
            if kind == "MTP" and describes_head(config):
                size = of_kind[0].gigabytes if of_kind else None
                self._candidates.append(_Candidate("the model's own head", target, kind, size))
            self._candidates += of_kind

    def usable(self) -> Iterator[_Found]:
        """Those on disk first. Each is opened only when it is asked for."""
        for candidate in _on_disk_first(self._candidates):
            if (candidate.gigabytes or 0) >= self._too_many_gigabytes:
                continue
            self._tried.append(candidate)
            is_own = candidate.repository is self._target
            try:
                source = _fitting(candidate.repository, self._target, self._config)
                if is_own:
                    Checkpoint(source)  # most conversions have dropped it, and that is no error
            except DFlashError as error:
                if not is_own:
                    self.refusals.append(" ".join(str(error).split()))
                elif not isinstance(error, NoHeadError):
                    self.own_fault = error
                continue
            yield _Found(candidate, source)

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
        if self.pair is None or found.source.repository is self._target:
            return f"Drafting with {label}."
        match = f"the model's {self._evidence} matches {self.pair.target}"
        return f"Drafting with {label}: {match}."


def _is_word(name: str | Path) -> bool:
    return isinstance(name, str) and name in KINDS_BY_WORD and not Path(name).is_dir()


def _candidate(known: KnownDrafter) -> _Candidate:
    name, kind, gigabytes = known
    if name == _SHIPPED:
        return _Candidate("the shipped drafter", Repository(SMALL_DRAFTER), kind, gigabytes)
    return _Candidate(name, Repository(name), kind, gigabytes)


def _config_on_disk(repository: Repository) -> Config | None:
    try:
        return DrafterSource(repository.on_disk()).config
    except DFlashError:
        return None


def _on_disk_first(candidates: list[_Candidate]) -> Iterator[_Candidate]:
    """Looks no further than it is asked to: as a rule the first is on disk, and is taken."""
    absent = []
    for each in candidates:
        if _is_on_disk(each.repository):
            yield each
        else:
            absent.append(each)
    yield from absent


def _is_on_disk(repository: Repository) -> bool:
    try:
        DrafterSource(repository.on_disk()).tensors()
    except DFlashError:
        return False
    return True


def _fitting(repository: Repository, target: Repository, config: dict[str, Any]) -> DrafterSource:
    source = DrafterSource(repository, config)
    check_fit(source.config, TargetShape(*stated_sizes(config)), repository.name, target.name)
    return source
