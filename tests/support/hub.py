"""A hub made of folders, which notes what is downloaded."""

import shutil
from fnmatch import fnmatch

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError


class FakeHub:
    def __init__(self, monkeypatch, cache):
        self.repositories = {}  # a hub id, with `@revision` if any, to a folder or an error
        self.downloaded = []
        self._cache = cache
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", self._file)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", self._snapshot)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", self._listing)
        monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", self._cached)

    def _file(self, name, file, revision=None):
        key, source = self._find(name, revision)
        if not (source / file).exists():
            raise EntryNotFoundError(file)
        self.downloaded.append(f"{name}/{file}")
        (self._cache / key / file).parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(source / file, self._cache / key / file))

    def _cached(self, name, file, revision=None):
        path = self._cache / (f"{name}@{revision}" if revision else name) / file
        return str(path) if path.exists() else None

    def _snapshot(self, name, revision, allow_patterns, local_files_only=False):
        for file in self._listing(name, revision):
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                self._file(name, file, revision)
        return str(self._cache / self._find(name, revision)[0])

    def _listing(self, name, revision):
        _, source = self._find(name, revision)
        return sorted(str(p.relative_to(source)) for p in source.rglob("*") if p.is_file())

    def _find(self, name, revision):
        key = f"{name}@{revision}" if revision else name
        source = self.repositories.get(key, LocalEntryNotFoundError(key))
        if isinstance(source, Exception):
            raise source
        return key, source

    @property
    def weights_downloaded(self):
        return sorted(
            {name for name in self.downloaded if name.endswith((".safetensors", ".gguf"))}
        )
