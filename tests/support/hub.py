"""A hub on loopback that serves folders to the real client, and notes what is asked of it."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

GATED, BROKEN = (403, "GatedRepo"), (500, "")  # in place of a repository's folder

_FILE = re.compile(r"/(?P<name>.+?)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
_API = re.compile(r"/api/models/(?P<name>.+?)(/(?P<route>revision|tree)/(?P<revision>[^/]+))?")


class MockHub:
    def __init__(self, cache):
        self.cache = cache
        self.repositories = {}  # a hub id, with `@revision` if any, to a folder
        self.is_down = False  # every connection is dropped
        self.withheld = set()  # files, as `owner/name/file`, whose download fails
        self.requests = []
        self.downloaded = []
        self._uploads = {}  # by hub id and commit, the files as they were then

    @property
    def weights_downloaded(self):
        return sorted({n for n in self.downloaded if n.endswith((".safetensors", ".gguf"))})

    def answer(self, method, path):
        """The status, the headers and the body."""
        asked = (_API.fullmatch(path) or _FILE.fullmatch(path)).groupdict()
        name, revision = asked["name"], unquote(asked["revision"] or "main")
        commit = revision
        if (name, revision) not in self._uploads:
            key = name if revision == "main" else f"{name}@{revision}"
            lacking = "RevisionNotFound" if name in self.repositories else "RepoNotFound"
            source = self.repositories.get(key, (404, lacking))
            if isinstance(source, tuple):
                return source[0], {"X-Error-Code": source[1]}, b""
            commit = self._upload(name, source)
        files = self._uploads[name, commit]
        if "file" in asked:
            return self._file(method, name, commit, unquote(asked["file"]))
        if asked["route"] != "tree":
            return 200, {}, json.dumps({"id": name, "sha": commit}).encode()
        tree = [
            {"type": "file", "path": file, "size": len(data), "oid": _digest(file, data)}
            for file, data in files.items()
        ]
        return 200, {}, json.dumps(tree).encode()

    def _upload(self, name, folder):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = _digest("".join(_digest(*each) for each in files.items()), b"")
        self._uploads[name, commit] = files
        return commit

    def _file(self, method, name, commit, file):
        headers = {"X-Repo-Commit": commit}
        if (data := self._uploads[name, commit].get(file)) is None:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        if method == "GET":
            if f"{name}/{file}" in self.withheld:
                return 403, {}, b""
            self.downloaded.append(f"{name}/{file}")
        return 200, headers | {"ETag": f'"{_digest(file, data)}"'}, data


def _digest(name, data):
    return hashlib.sha1(name.encode() + data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.is_down:
            return
        is_known = _API.fullmatch(path) or _FILE.fullmatch(path)
        status, headers, body = hub.answer(self.command, path) if is_known else (404, {}, b"")
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(monkeypatch, cache):
    """Points this process's client at a new hub, with an empty cache and no pause between tries."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = MockHub(cache)
        url = server.hub.url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        hurried = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        monkeypatch.setattr("huggingface_hub.utils._http.time", hurried)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
