"""Requests that real agents and SDKs have sent."""

import json

import pytest

from tests.support import DATA

from .scripted import scripted_server

RECORDED = sorted((DATA / "agents").glob("*.json"))
REFUSED = {
    "anthropic-thread-create": "thread_unsupported_request",
    "anthropic-thread-continue": "thread_unsupported_request",
    "claude-code-web-search": "runs no tools",
    "codex-additional-tools": "name another model",
    "codex-custom-tool": "name another model",
}


@pytest.fixture(scope="module", params=["qwen", "qwen3", "muse", "gpt-oss"])
def server(request):
    with scripted_server(request.param, max_context=100_000) as running:
        yield running


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_each_is_answered_or_refused_for_its_reason(server, path):
    request = json.loads(path.read_text())
    response = server.http.post(request["path"], json=request["body"])
    assert response.status_code == (400 if path.stem in REFUSED else 200), response.text
    assert REFUSED.get(path.stem, "") in response.text
    assert "event: error" not in response.text
