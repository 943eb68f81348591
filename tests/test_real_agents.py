"""The real agents, through `dflash2 launch`. docs/testing.md says how to install and run them."""

import json
import os
import re
import shutil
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
from tests.server.scripted import scripted_server
from tests.server.steered import MAX_CONTEXT, call, steered_server
from tests.support import DATA
from tests.support.cloud_user import REAL_KEY, mock_provider, settle_in

PROGRAMS = os.environ.get("DFLASH2_AGENTS")  # the folders that hold them and node, as in PATH
WAIT = float(os.environ.get("DFLASH2_AGENTS_WAIT", 0))  # seconds that the first prompt takes
KEY = "server-key"
ROOT = Path(__file__).parents[1]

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
SESSION_ID = r"session id: (\S+)"  # as Codex prints it
DIRECT = {"no_proxy": "127.0.0.1"}
AIDER = ["--no-git", "--no-pretty", "--message"]
# How each starts a session, and how it goes on with it. The user's own options are among these.
SESSIONS = {
    "codex": (["exec"], ["-p", "work", "exec", "-c", "hide_agent_reasoning=true", "fork", "ID"]),
    "claude": (["-p"], ["--settings", "mine.json", "-c", "-p"]),
    "opencode": (["run"], ["run", "-c"]),
    "pi": (["-p"], ["-c", "-p"]),
    "aider": (AIDER, ["--restore-chat-history", *AIDER]),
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


def run(command, project, variables, typed=""):
    environment = {"HOME": str(project.parent / "home"), "PATH": f"{PROGRAMS}:/usr/bin:/bin"}
    return subprocess.run(
        command,
        env=environment | {"PYTHONPATH": str(ROOT)} | variables,
        cwd=project,
        input=typed,
        capture_output=True,
        text=True,
        timeout=WAIT + 300,
    )


def launching(name, server, arguments):
    flags = ["--port", str(httpx.URL(server.url).port), "--api-key", KEY]
    return [sys.executable, "-m", "dflash2_mlx", "launch", name, *flags, "--", *arguments]


def launch(name, server, project, arguments, typed="", **variables):
    result = run(launching(name, server, arguments), project, variables, typed)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def script_for(agent, project, names="ab"):
    def script(prompt):
        thought = "Hm.\n</think>\n\n" if prompt.endswith("<think>\n") else ""
        if "# Tools" not in prompt:
            return thought + '{"title": "Two files"}'
        if "And again" in prompt:
            return thought + "Still the same."
        if "<tool_response>" in prompt:
            return thought + "They differ."
        values = [agent.value.format(project / f"{name}.txt") for name in names]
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


def test_claude_code_goes_on_after_a_picture_that_the_model_cannot_use(project, caplog):
    shutil.copy(DATA / "images/image0.png", project / "shot.png")

    def script(prompt):
        return "Hm.\n</think>\n\n" * prompt.endswith("<think>\n") + "I cannot see it."

    with steered_server(script, Access(KEY)) as server:
        run(launching("claude", server, ["-p", "What is @shot.png ?"]), project, {})
        assert "cannot see" in launch("claude", server, project, ["-c", "-p", "Never mind."])
    assert "/v1/messages 400" in caplog.text


@pytest.fixture
def headers(monkeypatch):
    """Those of each request to our server that has a body."""
    seen, check = [], Access.check_key

    def recording_check(access, given):
        if "content-length" in given:
            seen.append(dict(given))
        check(access, given)

    monkeypatch.setattr(Access, "check_key", recording_check)
    return seen


@pytest.fixture
def cloud():
    with mock_provider() as provider:
        yield provider


@pytest.fixture
def server():
    """Answers at once, with no model."""
    with scripted_server(access=Access(KEY), max_context=MAX_CONTEXT) as running:
        running.engine.reply = "Hm.</think>From our server."
        yield running


def assert_nothing_left(cloud, headers):
    # opencode installs its package for plugins at each start, and has no switch for that.
    assert [each.line for each in cloud.heard if "npm" not in each.line] == []
    assert REAL_KEY not in str(headers)


@pytest.mark.parametrize("name", SESSIONS)
def test_a_cloud_users_session_goes_on_with_our_server_alone(name, project, cloud, server, headers):
    (first, follow_up), user = SESSIONS[name], settle_in(project, cloud.url)
    earlier = run([name, *first, "An earlier prompt"], project, user.variables | DIRECT)
    assert any(REAL_KEY in each.headers for each in cloud.heard), earlier  # so the settings work
    if session := re.search(SESSION_ID, earlier.stderr):
        follow_up = [session[1] if each == "ID" else each for each in follow_up]
    says_not_to_store = any(re.search(rb'"store": ?false', each.body) for each in cloud.heard)
    cloud.heard.clear()
    files = {path: path.read_text() for path in user.files}
    arguments = [*follow_up, "A private prompt"]
    assert "From our server." in launch(name, server, project, arguments, **user.variables)
    assert_nothing_left(cloud, headers)
    assert any("An earlier prompt" in job.prompt.text for job in server.engine.jobs)
    assert files == {path: path.read_text() for path in user.files}
    if says_not_to_store:
        assert {each.get("x-dflash2-save-prompts") for each in headers} == {"true"}


@pytest.mark.parametrize("name", SESSIONS)
def test_a_cloud_users_new_session_uses_our_server_alone(name, project, cloud, server, headers):
    variables = settle_in(project, cloud.url).variables | {"CLAUDE_CODE_USE_ANTHROPIC_AWS": "1"}
    arguments = [*SESSIONS[name][0], "A private prompt"]
    assert "From our server." in launch(name, server, project, arguments, **variables)
    assert_nothing_left(cloud, headers)


def test_codex_does_not_resume_a_session_with_its_cloud_provider(project, cloud, server):
    variables = settle_in(project, cloud.url).variables
    earlier = run(["codex", "exec", "An earlier prompt"], project, variables | DIRECT)
    arguments = ["exec", "resume", re.search(SESSION_ID, earlier.stderr)[1], "A private prompt"]
    cloud.heard.clear()
    result = run(launching("codex", server, arguments), project, variables)
    assert "From our server." in result.stdout or "Cannot change" in result.stderr  # by version
    assert cloud.heard == []


def test_an_opencode_agent_that_names_a_cloud_model_reaches_nothing(project, cloud, server):
    variables = settle_in(project, cloud.url).variables
    variables["OPENCODE_CONFIG_CONTENT"] = json.dumps({"agent": {"mine": {"model": "cloud/big"}}})
    arguments = ["run", "--agent", "mine", "A private prompt"]
    result = run(launching("opencode", server, arguments), project, variables)
    assert "Error" in result.stderr
    assert_nothing_left(cloud, [])


def test_aider_stays_after_a_change_of_model(project, cloud, server):
    variables = settle_in(project, cloud.url).variables
    typed = "/model anthropic/claude-sonnet-4-5\nA private prompt\n"
    assert "From our server." in launch("aider", server, project, AIDER[:2], typed, **variables)
    assert "private" not in str(cloud.heard)


def test_pi_has_no_other_model_to_change_to(project, cloud, server):
    variables = settle_in(project, cloud.url).variables
    typed = '{"type": "get_available_models"}\n'

    def providers(output):
        (line,) = [each for each in output.splitlines() if "get_available_models" in each]
        return {model["provider"] for model in json.loads(line)["data"]["models"]}

    assert "cloud" in providers(run(["pi", "--mode", "rpc"], project, variables, typed).stdout)
    output = launch("pi", server, project, ["--mode", "rpc"], typed, **variables)
    assert providers(output) == {"dflash2"}


def test_claude_code_keeps_the_users_rules(project):
    """One is in the usual file. The other is given, and starts at the folder of its file."""
    (project / "c.txt").write_text("contents of c\n")
    (project.parent / "home/.claude").mkdir()
    for path, rule in [
        ("mine.json", "Read(/a.txt)"),
        ("../home/.claude/settings.json", "Read(b.txt)"),
    ]:
        (project / path).write_text(json.dumps({"permissions": {"deny": [rule]}}))
    with steered_server(script_for(AGENTS["claude"], project, "abc"), Access(KEY)) as server:
        launch("claude", server, project, ["--settings", "mine.json", "-p", "Compare them."])
    assert re.findall(r"contents of ([abc])\b", server.turns[-1].prompt) == ["c"]
