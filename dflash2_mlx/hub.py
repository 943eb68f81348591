"""A checkpoint by name: a folder on this machine, or a repository of the Hugging Face hub."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from .errors import DFlashError


class Repository:
    def __init__(self, name: str | Path, revision: str | None = None) -> None:
        if not isinstance(name, str | Path) or not str(name).strip():
            raise DFlashError(f"Expected a folder or a hub id, not {name!r:.80}.")
        self.name = str(name)
        self.revision = revision
        self.folder = _local_folder(name)
        if self.folder and revision:
            raise DFlashError(f"{name} is a folder, so it has no revision {revision!r}. Drop it.")

    def file(self, name: str) -> Path:
        if self.folder:
            return self.folder / name
        with self._explained(name):
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.revision))

    def download(self, patterns: Sequence[str]) -> Path:
        """The folder that holds the files matching `patterns`."""
        if self.folder:
            return self.folder
        with self._explained("its files"):
            folder = huggingface_hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=list(patterns)
            )
        return Path(folder)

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
                    f"{self.name} is gated. Accept its terms at "
                    f"https://huggingface.co/{self.name}, then run `hf auth login`."
                )
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                return (
                    f"{self.name} is neither a folder here nor a repository on the hub. "
                    "Check the name; for a private repository, run `hf auth login`."
                )
            case errors.RevisionNotFoundError():
                return f"{self.name} has no revision {self.revision!r}. Check its branches."
            case errors.LocalEntryNotFoundError():
                return (
                    f"{self.name} is not a folder here, and the hub did not deliver {wanted}. "
                    "Check the name, the connection and HF_HUB_OFFLINE."
                )
            case errors.EntryNotFoundError():
                return f"{self.name} has no {wanted} on the hub. Check the name."
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return f"Downloading {wanted} from {self.name} failed: {cause}. Run again to resume."


def _local_folder(name: str | Path) -> Path | None:
    # Unlike Path's methods, these answer for any string, such as an overlong one.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return Path(path)
    if os.path.lexists(path):
        raise DFlashError(f"{path} is a file. Name the folder that holds it and config.json.")
    if isinstance(name, Path) or name.startswith(("/", ".", "~")):
        raise DFlashError(f"The folder {path} does not exist. Check the path.")
    return None
