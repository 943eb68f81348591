"""From a model's config to its archive, on one rank or on several."""

from contextlib import suppress

from rich.filesize import decimal as size

from ...config import ModelConfig, Say
from ...errors import DFlashError, warn
from ...ranks.rank import Rank, order
from ...ranks.replay import LeadingTarget
from ...system.digest import weights_digest
from .archive import Archive
from .fingerprint import Fingerprint, short_digest
from .folder import USUAL_DAYS, Folder
from .index import Index
from .points import StoredPoints
from .shares import ArchiveOfRanks, DiskShare

_USUAL_DISK_BYTES, _SHARE_OF_FREE_SPACE = 20 * 10**9, 0.1


def prepared_folder(config: ModelConfig) -> Folder | None:
    """The folder of saved prompts, if it is wanted and can be had."""
    folder = Folder(config.prefix_cache_dir, config.prefix_cache_days or USUAL_DAYS)
    is_asked_for = config.prefix_cache_dir or config.prefix_cache_disk_gb
    # A size of 0 is mlx-lm's way to keep none.
    if config.prefix_cache_disk_gb == 0 or (config.prompt_cache_size == 0 and not is_asked_for):
        with suppress(OSError):
            folder.expire()  # or what earlier runs saved would stay for ever
        return None
    try:
        folder.prepare()
    except OSError as error:
        problem = f"{folder.path} cannot hold saved prompts ({error.strerror})."
        if config.prefix_cache_dir:
            raise DFlashError(f"{problem} Name another --prefix-cache-dir.") from None
        warn(f"{problem} None will outlast this run, unless --prefix-cache-dir names a folder.")
        return None
    if not folder.is_all_ours:
        warn(
            f"{folder.path} holds other files too, so it is not marked for backups to skip. "
            "Give --prefix-cache-dir a folder of its own."
        )
    return folder


def open_archive(
    config: ModelConfig, folder: Folder, own: Fingerprint, model_name: str, say: Say
) -> Archive:
    points = _stored_points(config, folder, own, model_name)
    _introduce(folder, points.budget, {own.target, own.adopted}, say)
    return Archive(points)


def open_archive_of_ranks(
    target: LeadingTarget,
    config: ModelConfig,
    folder: Folder,
    own: Fingerprint,
    model_name: str,
    say: Say,
) -> Archive | None:
    """`own` is of rank 0's share. None if a follower has no folder for its share."""
    rank = target.rank
    # What a share holds depends on every rank's weights, and these also tell the division.
    whole = [own.target, *rank.ask(_digest_of_share, is_slow=True)[1:]]
    marks = [short_digest([whole, number]) for number in range(rank.place.size)]
    has_folder = rank.ask(_open_share, target.key, marks, model_name, is_slow=True)
    if not all(has_folder):
        warn(
            f"Rank {has_folder.index(False)} has no folder for saved prompts, so none will outlast "
            "this run. Give --prefix-cache-dir a folder that every Mac can write."
        )
        return None
    points = _stored_points(config, folder, own._replace(target=marks[0]), model_name)
    _introduce(folder, points.budget, set(marks), say)
    return ArchiveOfRanks(points, rank)


@order
def _digest_of_share(rank: Rank) -> str | None:
    return weights_digest(rank.model) if rank.number else None


@order
def _open_share(rank: Rank, key: int, marks: list[str], model_name: str) -> bool:
    if not rank.number:
        return True
    assert rank.config
    if folder := prepared_folder(rank.config):
        own = Fingerprint(marks[rank.number], context="")
        points = _stored_points(rank.config, folder, own, model_name)
        DiskShare(rank.targets[key], points).serve(rank)
    return folder is not None


@order
def expire_old_shares(rank: Rank) -> None:
    """For a server that saves nothing. As on rank 0, what earlier runs have saved must still go."""
    if rank.number and rank.config:
        prepared_folder(rank.config)


def _stored_points(
    config: ModelConfig, folder: Folder, own: Fingerprint, model_name: str
) -> StoredPoints:
    index = Index(folder)
    if config.prefix_cache_disk_gb is None:
        # What we hold counts as free, or the budget would shrink with each start.
        budget = min(_USUAL_DISK_BYTES, int(_SHARE_OF_FREE_SPACE * index.possible_bytes()))
    else:
        budget = int(config.prefix_cache_disk_gb * 1e9)
    with suppress(OSError):  # a folder that we may only read still serves
        index.shrink(budget)  # an earlier run may have had a larger one
    return StoredPoints(index, budget, own, model_name)


def _introduce(folder: Folder, budget: int, fingerprints: set[str], say: Say) -> None:
    say(
        f"Prompts are saved in {folder.path}, up to {size(budget)} and for {folder.days:g} days. "
        "--prefix-cache-disk-gb 0 turns that off."
    )
    points = [name for name in folder.names() if name.kind == "point"]
    if foreign := sum(name.fingerprint not in fingerprints for name in points):
        say(f"Of its {len(points)} saved points, {foreign} are for other models or flags.")
