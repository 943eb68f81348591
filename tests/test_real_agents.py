"""The real agents, through `dflash2 launch`. docs/testing.md says how to install and run them."""

import json
import os
import socket
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import httpx
import pytest

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.server.http.guards import Access
from tests.server.steered import call, steered_server

PROGRAMS = os.environ.get("DFLASH2_AGENTS")  # the folders that hold them and node, as in PATH
WAIT = float(os.environ.get("DFLASH2_AGENTS_WAIT", 0))  # seconds that the first prompt takes
KEY, REAL_KEY = "server-key", "sk-the-users-real-key"

pytestmark = pytest.mark.skipif(not PROGRAMS, reason="DFLASH2_AGENTS names no installed agents")


class Agent(NamedTuple):
    first: list[str]
    follow_up: list[str]
    tool: str
    parameter: str
    value: str = "{}"  # around a file's path


AGENTS = {
    "codex": Agent(["exec"], ["exec", "resume", "--last"], "exec_command", "cmd", "cat {}"),
    "claude": Agent(["-p"], ["-c", "-p"], "Read", "file_path"),
    "opencode": Agent(["run"], ["run", "-c"], "read", "filePath"),
    "pi": Agent(["-p"], ["-c", "-p"], "read", "path"),
}
# These spare the agents their attempts to reach the network.
OFFLINE = [
    *["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "PI_OFFLINE", "PI_SKIP_VERSION_CHECK"],
    *(f"OPENCODE_DISABLE_{x}" for x in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS")),
]
# The places where a user's own keys and settings may be.
USERS_FILES = {
    ".claude.json": {"primaryApiKey": REAL_KEY},
    ".claude/settings.json": {
        "apiKeyHelper": f"echo {REAL_KEY}",
        "env": {"ANTHROPIC_API_KEY": REAL_KEY, "ANTHROPIC_BASE_URL": "http://127.0.0.1:9"},
    },
    ".codex/auth.json": {"OPENAI_API_KEY": REAL_KEY},
}


@pytest.fixture
def project(tmp_path):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run in a network namespace"
    folder = tmp_path / "project"
    subprocess.run(["git", "init", "-q", folder], check=True)
    for name in "ab":
        (folder / f"{name}.txt").write_text(f"contents of {name}\n")
    (tmp_path / "home").mkdir()
    return folder


def launch(name, server, project, arguments, **more):
    environment = {"HOME": str(project.parent / "home"), "PATH": f"{PROGRAMS}:/usr/bin:/bin"}
    flags = ["--port", str(httpx.URL(server.url).port), "--api-key", KEY]
    result = subprocess.run(
        [sys.executable, "-m", "dflash2_mlx", "launch", name, *flags, "--", *arguments],
        env=environment | dict.fromkeys(OFFLINE, "1") | more,
        cwd=project,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=WAIT + 300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def script_for(agent, project):
    def script(prompt):
        thought = "Hm.\n</think>\n\n" if prompt.endswith("<think>\n") else ""
        if "# Tools" not in prompt:
            return thought + '{"title": "Two files"}'
        if "And again" in prompt:
            return thought + "Still the same."
        if "<tool_response>" in prompt:
            return thought + "They differ."
        values = [agent.value.format(project / f"{name}.txt") for name in "ab"]
        calls = [call(agent.tool, **{agent.parameter: value}) for value in values]
        return thought + "Reading both.\n\n" + "\n".join(calls)

    return script


@pytest.mark.parametrize("name", AGENTS)
def test_a_turn_with_parallel_calls_and_a_follow_up(name, project, monkeypatch):
    agent, read, delays = AGENTS[name], Decoder.read, [WAIT / 20] * 20
    monkeypatch.setattr(
        Decoder, "read", lambda *a: time.sleep((delays and delays.pop()) or 0) or read(*a)
    )
    with steered_server(script_for(agent, project), Access(KEY)) as server:
        assert "They differ." in launch(name, server, project, [*agent.first, "Compare them."])
        assert "Still the same." in launch(name, server, project, [*agent.follow_up, "And again"])
    turns = [turn for turn in server.turns if "# Tools" in turn.prompt]
    print(name, [(turn.length, turn.cached) for turn in turns])
    assert len(turns) == 3  # so none was a retry
    assert turns[1].prompt.index("contents of a") < turns[1].prompt.index("contents of b")
    for earlier, later in pairwise(turns):
        assert later.cached >= 0.95 * earlier.length


@pytest.mark.parametrize("name", AGENTS)
def test_the_users_keys_and_files_are_left_alone(name, project, monkeypatch):
    home, headers, check = project.parent / "home", [], Access.check_key
    for path, content in USERS_FILES.items():
        Path(home, path).parent.mkdir(exist_ok=True)
        Path(home, path).write_text(json.dumps(content))
    monkeypatch.setattr(Access, "check_key", lambda a, h: headers.append(h.items()) or check(a, h))
    keys = dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"], REAL_KEY)
    with steered_server(script_for(AGENTS[name], project), Access(KEY)) as server:
        assert "Still" in launch(name, server, project, [*AGENTS[name].first, "And again"], **keys)
    assert REAL_KEY not in str(headers)
    for path in (".claude/settings.json", ".codex/auth.json"):
        assert json.loads(Path(home, path).read_text()) == USERS_FILES[path]
