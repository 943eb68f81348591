"""A checkpoint by name: a local path, or `owner/name[/subfolder][@revision]` on the hub."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import errors

from ..errors import DFlashError


class Repository:
    """A checkpoint's files, in a folder or on the hub.

    `folder` is set for a local one. `gguf` is set if the name ends in such a file.
    """

    def __init__(self, name: str | Path, revision: str | None = None, updates: bool = True) -> None:
        """Without `updates`, the hub is not asked about a file that its cache already has."""
        self._updates, self._is_offline = updates, False
        if not isinstance(name, str | Path) or not str(name).strip():
            raise DFlashError(f"Expected a folder or a hub id, not {name!r:.80}.")
        self.name = str(name)
        self.folder: Path | None = None
        self.gguf: str | None = None
        if path := _local_path(name):
            if revision:
                raise DFlashError(f"{name} is local, so it has no revision {revision!r}. Drop it.")
            self.folder, self.gguf = (path, None) if path.is_dir() else (path.parent, path.name)
            return

        location, _, named_revision = self.name.partition("@")
        if revision and named_revision not in ("", revision):
            raise DFlashError(f"{name} names a revision, and so does {revision!r}. Give only one.")
        parts = location.strip("/").split("/")
        if ".." in parts:
            raise DFlashError(f"The folder {name} does not exist. Check the path.")
        if len(parts) > 2 and parts[-1].endswith(".gguf"):
            self.gguf = parts.pop()
        self._id, self._subfolder = "/".join(parts[:2]), PurePosixPath(*parts[2:])
        self._revision = revision or named_revision or None
        # On a stalled network each question waits for a timeout, so none is asked twice.
        self._fetched: dict[str, str] = {}

    def on_disk(self) -> "Repository":
        """The same checkpoint, with only the files that need no download."""
        offline = copy.copy(self)
        offline._is_offline, offline._fetched = True, {}
        return offline

    def file(self, name: str) -> Path:
        if self.folder:
            return self.folder / name
        remote = str(self._subfolder / name)
        if remote not in self._fetched:
            with self._explained(remote):
                self._fetched[remote] = self._fetch(remote)
        return Path(self._fetched[remote])

    def _fetch(self, remote: str) -> str:
        if self._is_offline or (not self._updates and self._revision is None):
            cached = huggingface_hub.try_to_load_from_cache(
                self._id, remote, revision=self._revision
            )
            if isinstance(cached, str):
                return cached
        if self._is_offline:
            raise errors.LocalEntryNotFoundError(remote)
        return huggingface_hub.hf_hub_download(self._id, remote, revision=self._revision)

    def find(self, name: str) -> Path | None:
        """The file, or None if there is none; offline, if the hub's cache has none."""
        try:
            path = self.file(name)
        except DFlashError as error:
            if isinstance(error.__cause__, errors.EntryNotFoundError):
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

    def download(self, patterns: Sequence[str]) -> Path:
        """The folder that holds the files matching `patterns`."""
        if self.folder:
            return self.folder
        wanted = [str(self._subfolder / pattern) for pattern in patterns]
        with self._explained("its files"):
            root = huggingface_hub.snapshot_download(
                self._id, revision=self._revision, allow_patterns=wanted
            )
        return Path(root, self._subfolder)

    def _listing(self) -> list[str]:
        if self._is_offline:
            return self._cached_listing()
        try:
            return huggingface_hub.list_repo_files(self._id, revision=self._revision)
        except Exception:  # offline, or a mirror that lists nothing; a missing file is named later
            return self._cached_listing()

    def _cached_listing(self) -> list[str]:
        try:
            root = huggingface_hub.snapshot_download(
                self._id, revision=self._revision, allow_patterns=[], local_files_only=True
            )
        except (OSError, ValueError):
            return []
        return [str(path.relative_to(root)) for path in Path(root).rglob("*")]

    @contextmanager
    def _explained(self, wanted: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the HTTP client's errors share no base with the hub's
            raise DFlashError(self._explain(error, wanted)) from error

    def _explain(self, error: Exception, wanted: str) -> str:
        match error:
            case errors.GatedRepoError():
                return (
                    f"{self._id} is gated. Accept its terms at "
                    f"https://huggingface.co/{self._id}, then run `hf auth login`."
                )
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                return (
                    f"{self.name} is neither a folder here nor a repository on the hub. "
                    "Check the name; for a private repository, run `hf auth login`."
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


def _local_path(name: str | Path) -> Path | None:
    # Unlike Path's methods, these answer for any string, such as an overlong one.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path) or (path.endswith(".gguf") and os.path.lexists(path)):  # noqa: PTH112
        return Path(path)
    if os.path.lexists(path):
        raise DFlashError(f"{path} is a file. Name the folder that holds it and config.json.")
    if isinstance(name, Path) or name.startswith(("/", ".", "~")):
        raise DFlashError(f"{path} does not exist. Check the path.")
    return None
