"""A checkpoint by name: a local path, or `owner/name[/subfolder][@revision]` on the hub."""

import copy
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TypeVar

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import validate_repo_id

from ..errors import DFlashError
from .lm_studio import lm_studio_copies

Opened = TypeVar("Opened")

ID_PREFIX = "hf://"  # marks a hub id, whatever folders there are

_COMMIT = re.compile(r"[0-9a-f]{40}")
_HUB_ADDRESS = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^/:]+/[^/:?#]+)[^:]*")
_HUB_ID = "A hub id looks like mlx-community/Qwen3.8-27B-4bit."


class Repository:
    """A checkpoint's files, in a folder or on the hub.

    `folder` is set for a local one. `gguf` is set if the name is that of such a file.
    Without `downloads` the hub is never asked, and an error says how to pull what is missing.
    """

    def __init__(
        self, name: str | Path, revision: str | None = None, downloads: bool = True
    ) -> None:
        self.downloads, self._is_offline = downloads, not downloads
        self._commit: str | None = None  # of the upload on disk that `open_on_disk` settled on
        if not isinstance(name, str | Path) or not str(name).strip():
            raise DFlashError(f"Expected a folder or a hub id, not {name!r:.80}.")
        self.name = str(name).removeprefix(ID_PREFIX)
        self.folder: Path | None = None
        self.gguf: str | None = None
        self.hub_id: str | None = None  # if it is named by one, wherever its files are
        self._pull = [f"{self.name}@{revision}" if revision and "@" not in self.name else self.name]
        if path := self.name == str(name) and _local_path(name):
            if revision:
                raise DFlashError(f"{name} is local, so it has no revision {revision!r}. Drop it.")
            self.folder, self.gguf = (path, None) if path.is_dir() else (path.parent, path.name)
            return

        location, _, named_revision = self.name.partition("@")
        if revision and named_revision not in ("", revision):
            raise DFlashError(f"{name} names a revision, and so does {revision!r}. Give only one.")
        _refuse_foreign_name(self.name, location)
        parts = location.strip("/").split("/")
        if ".." in parts:
            raise DFlashError(f"The folder {name} does not exist. Check the path.")
        if len(parts) > 2 and parts[-1].endswith(".gguf"):
            self.gguf = parts.pop()
        self._id, self._subfolder = "/".join(parts[:2]), PurePosixPath(*parts[2:])
        self.hub_id = self._id
        self._revision = revision or named_revision or None
        # On a stalled network each question waits for a timeout, so none is asked twice.
        self._fetched: dict[str, str] = {}

    def drafter(self, name: str | Path) -> "Repository":
        """Another checkpoint that goes with this one, and is downloaded only if this may be."""
        other = Repository(name, downloads=self.downloads)
        other._pull = [self._pull[0], "--draft-model", other.name]
        return other

    @property
    def pull_command(self) -> str:
        return f"`dflash2 pull {shlex.join(self._pull)}`"

    def not_on_disk(self) -> DFlashError:
        return DFlashError(f"{self.name} is not whole on disk. {self.pull_command} fetches it.")

    def on_disk(self) -> "Repository":
        """The same checkpoint, with only the files that need no download."""
        offline = copy.copy(self)
        offline._is_offline, offline._fetched = True, {}
        return offline

    def open_on_disk(self, opener: Callable[["Repository"], Opened]) -> Opened | None:
        """What `opener` makes of the latest upload that is whole on disk, or None. No hub is asked.

        `opener` raises a DFlashError if a file is lacking. The repository that it gets stays with
        that upload, whatever the hub has by now. LM Studio's copy comes after the hub's cache.
        """
        for upload in self._uploads_on_disk():
            with suppress(DFlashError):
                opened = opener(upload)
                upload._is_offline = self._is_offline
                return opened
        return None

    def _uploads_on_disk(self) -> Iterator["Repository"]:
        if self.folder:
            yield self
            return
        yield from map(self._at, self._commits_on_disk())
        if not self._version:  # LM Studio does not say which upload it has
            for folder in lm_studio_copies(self._id):
                upload = copy.copy(self)
                upload.folder = folder / self._subfolder
                yield upload

    def _at(self, commit: str) -> "Repository":
        upload = self.on_disk()
        upload._commit = commit
        return upload

    def _commits_on_disk(self) -> list[str]:
        """The revision's commit, and then those that it may have had before, latest first.

        The hub's client moves a branch to a new upload at its first file, so after a stopped
        download the whole upload is one that no branch or tag names.
        """
        revision, branches = self._revision or "main", self._branches()
        if self._commit or _COMMIT.fullmatch(revision):
            return [self._commit or revision]
        if revision not in branches:
            return []
        if revision != "main" and len(branches) > 1:  # an earlier upload may be another branch's
            return [branches[revision]]
        earlier = (p for p in self._cache.glob("snapshots/*") if p.name not in branches.values())
        latest_first = sorted(earlier, key=lambda path: -path.lstat().st_mtime)
        return [branches[revision], *(p.name for p in latest_first if _COMMIT.fullmatch(p.name))]

    def _branches(self) -> dict[str, str]:
        """The commit of each branch and tag in the hub's cache."""
        refs = self._cache / "refs"
        with suppress(OSError):
            paths = filter(Path.is_file, refs.rglob("[!.]*"))
            return {str(p.relative_to(refs)): p.read_text("latin-1").strip() for p in paths}
        return {}

    @property
    def _cache(self) -> Path:
        return cache_folder_of(self._id)

    @property
    def _version(self) -> str | None:
        return self._commit or self._revision

    @property
    def note_on_upload(self) -> str | None:
        """What to tell the user if an earlier upload stands in for an unfinished one."""
        latest = self._commit and self._branches().get(self._revision or "main")
        if latest in (None, self._commit):
            return None
        revision = f" --revision {self._revision}" if self._revision else ""
        return (
            f"Using the upload of {self._id} that is whole on disk ({self._commit:.7}). "
            f"`hf download {self._id}{revision}` gets the latest."
        )

    def is_reachable(self) -> bool:
        """Whether the hub answers. It asks once, where a download tries for half a minute."""
        if self.folder:
            return True
        try:
            huggingface_hub.HfApi().file_exists(self._id, "config.json", revision=self._version)
        except Exception as error:  # the HTTP client's errors share no base with the hub's
            return isinstance(error, errors.HfHubHTTPError | errors.FileMetadataError)
        return True

    def file(self, name: str) -> Path:
        if self.folder:
            return self.folder / name
        remote = str(self._subfolder / name)
        if remote not in self._fetched:
            with self._explained(remote):
                self._fetched[remote] = self._fetch(remote)
        return Path(self._fetched[remote])

    def _fetch(self, remote: str) -> str:
        if self._is_offline or self._commit:
            known = huggingface_hub.try_to_load_from_cache(self._id, remote, revision=self._version)
            if isinstance(known, str):
                return known
            if known is not None:
                raise errors.EntryNotFoundError(remote)
        if self._is_offline or (self._commit and not self.is_reachable()):
            self._is_offline = True
            raise errors.LocalEntryNotFoundError(remote)
        try:
            return huggingface_hub.hf_hub_download(self._id, remote, revision=self._version)
        except errors.LocalEntryNotFoundError as error:
            self._is_offline = not isinstance(error.__cause__, errors.HfHubHTTPError)
            raise

    def find(self, name: str) -> Path | None:
        """The file, or None if there is none; offline, if the hub's cache has none."""
        try:
            path = self.file(name)
        except DFlashError as error:
            # What is whole on disk still opens when its repository is gated or gone.
            if self._commit or isinstance(error.__cause__, errors.EntryNotFoundError):
                return None
            raise
        return path if os.path.lexists(path) else None

    def names(self, suffix: str) -> list[str]:
        """The names of its files with this suffix, subfolders aside; offline, those in the
        cache."""
        if self.folder:
            names = [path.name for path in self.folder.glob("*")]
        else:
            paths = map(PurePosixPath, self._listing())
            names = [path.name for path in paths if path.parent == self._subfolder]
        return sorted(name for name in names if name.endswith(suffix) and not name.startswith("."))

    def has_gguf(self) -> bool:
        """Whether it has a GGUF file, perhaps in a subfolder for each precision."""
        if self.folder:
            return any([*self.folder.glob("*.gguf"), *self.folder.glob("*/*.gguf")])
        paths = map(PurePosixPath, self._listing())
        return any(p.suffix == ".gguf" and p.is_relative_to(self._subfolder) for p in paths)

    def download(self, patterns: Sequence[str]) -> Path:
        """The folder that holds the files matching `patterns`."""
        if self.folder:
            return self.folder
        wanted = [str(self._subfolder / pattern) for pattern in patterns]
        with self._explained("its files"):
            root = huggingface_hub.snapshot_download(
                self._id,
                revision=self._version,
                allow_patterns=wanted,
                local_files_only=self._is_offline,
            )
        return Path(root, self._subfolder)

    def _listing(self) -> list[str]:
        if not self._is_offline:
            # Offline, or at a mirror that lists nothing, a missing file is named later.
            with suppress(Exception):
                return huggingface_hub.HfApi().list_repo_files(self._id, revision=self._version)
        roots = [self._cache / "snapshots" / commit for commit in self._commits_on_disk()[:1]]
        return [str(path.relative_to(root)) for root in roots for path in root.rglob("*")]

    @contextmanager
    def _explained(self, wanted: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the HTTP client's errors share no base with the hub's
            raise DFlashError(self._explain(error, wanted)) from error

    def _explain(self, error: Exception, wanted: str) -> str:
        match error:
            case errors.LocalEntryNotFoundError() if not self.downloads:
                return str(self.not_on_disk())
            case errors.GatedRepoError():
                return (
                    f"{self._id} is gated. Accept its terms at "
                    f"https://huggingface.co/{self._id}, then run `hf auth login`."
                )
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                return (
                    f"{self.name} is neither a folder here nor a repository on the hub. "
                    "Check the name; for a private repository, run `hf auth login`."
                    + ("" if "/" in self._id else f" {_HUB_ID}")
                )
            case errors.RevisionNotFoundError():
                return f"{self._id} has no revision {self._revision!r}. Check its branches."
            case errors.LocalEntryNotFoundError():
                return (
                    f"{self.name} is not a folder here, and the hub did not deliver {wanted}. "
                    "Check the name, the connection and HF_HUB_OFFLINE."
                )
            case errors.EntryNotFoundError():
                return f"{self._id} has no {wanted} on the hub. Check the name and the subfolder."
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return f"Downloading {wanted} from {self._id} failed: {cause}. Run again to resume."


def is_hub_id(name: str) -> bool:
    """Whether this is `owner/name` and no more."""
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return "/" in name


def cached_names() -> set[str]:
    """The ids of all that has a folder in the hub's cache, whole or not."""
    # `scan_cache_dir` would look at every file of every model and data set.
    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    return {folder.name.removeprefix("models--").replace("--", "/") for folder in folders}


def cache_folder_of(hub_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "--".join(["models", *hub_id.split("/")]))


def remove_from_cache(hub_ids: Sequence[str]) -> None:
    """Removes all uploads of each, and what stopped downloads have left."""
    folders = frozenset(map(cache_folder_of, hub_ids))
    # By folder and not by commit: a mirror has its source's commits, and a stopped download none.
    replace(huggingface_hub.scan_cache_dir().delete_revisions(), repos=folders).execute()
    if left := sorted(filter(os.path.lexists, folders)):  # the library only logs a failure
        raise DFlashError(f"{left[0]} could not be removed. Check its permissions.")


def _local_path(name: str | Path) -> Path | None:
    # Unlike Path's methods, these answer for any string, such as an overlong one.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path) or (os.path.lexists(path) and _is_gguf(Path(path))):  # noqa: PTH112
        return Path(path)
    if os.path.exists(path):  # noqa: PTH110
        if is_ollamas(Path(path)):
            raise DFlashError(f"{path} is a file of Ollama's, whose models do not load. {_HUB_ID}")
        raise DFlashError(f"{path} is a file. Name the folder that holds it and config.json.")
    if isinstance(name, Path) or name.startswith(("/", ".", "~")) or os.path.lexists(path):
        raise DFlashError(f"{path} does not exist. Check the path.")
    return None


def _is_gguf(path: Path) -> bool:
    if path.suffix == ".gguf" or not path.is_file():
        return path.suffix == ".gguf"
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"  # Ollama's have no suffix
    return False


def is_ollamas(path: Path) -> bool:
    """Whether this is a Modelfile, Ollama's store of models, or a part of that."""
    path = path.absolute()
    stores = (each for each in (path, *path.parents) if os.path.lexists(each / "manifests"))
    is_stored = any(os.path.lexists(each / "blobs") for each in stores)
    return is_stored or path.name == "Modelfile" or ".ollama" in path.parts


def _refuse_foreign_name(name: str, location: str) -> None:
    """Refuses a web address, and the names that Ollama and llama.cpp give their models."""
    if address := _HUB_ADDRESS.fullmatch(location):
        raise DFlashError(f"{name} is a web address. Give the hub id alone: {address[1]}.")
    if "ollama.com/" in location or re.fullmatch(r"ollama:.*|[\w./-]+:[\w.-]+", location):
        raise DFlashError(
            f"{name} is an Ollama tag, and Ollama's models do not load here. Name a folder, or an "
            f"MLX conversion on the hub. {_HUB_ID}"
        )
    if "://" in location:
        raise DFlashError(f"{name} is a web address. Name a folder or a hub id. {_HUB_ID}")
