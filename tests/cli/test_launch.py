"""`dflash2 launch`, with stand-ins for the agents that report how they were started."""

import json
import os
import signal
import socket
import subprocess
import sys
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import httpx
import pytest

from dflash2_mlx.cli.agents.setup import rows
from dflash2_mlx.server.defaults import Defaults
from dflash2_mlx.server.http.guards import Access
from tests.server.process import wait_until
from tests.server.scripted import scripted_server

STAND_IN = """#!{python}
import json, os, pathlib, sys
files = {{p.name: p.read_text() for a in sys.argv[1:] if (p := pathlib.Path(a)).is_file()}}
report = {{"arguments": sys.argv[1:], "environment": dict(os.environ), "files": files}}
pathlib.Path(__file__).with_name("report").write_text(json.dumps(report))
exec(os.environ.get("THEN", ""))
"""
KEY = "se'cr$et"


@pytest.fixture(autouse=True)
def report(tmp_path, monkeypatch):
    """Installs the stand-ins, and gives what the last one saw."""
    for name in rows():
        (tmp_path / name).write_text(STAND_IN.format(python=sys.executable))
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("DFLASH2_API_KEY", raising=False)
    return lambda: json.loads((tmp_path / "report").read_text())


@pytest.fixture(scope="module")
def server():
    defaults = Defaults(template_variables={"reasoning_effort": "low"})
    with scripted_server(access=Access(KEY), max_context=64_000, defaults=defaults) as running:
        running.flags = ["--port", httpx.URL(running.url).port, "--api-key", KEY]
        yield running


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize("agent", rows())
def test_each_agent_gets_the_server_and_its_own_arguments(
    dflash2, server, report, monkeypatch, agent
):
    monkeypatch.setenv("THEN", "sys.exit(7)")
    own = ["--port", "a b", "--", "$HOME"]
    assert dflash2("launch", agent, *server.flags, "--", *own) == (7, "", "")
    seen = report()
    assert seen["arguments"][-4:] == own
    assert all(each in json.dumps(seen) for each in (server.url, KEY, "64000"))
    assert KEY not in " ".join(seen["arguments"])  # `ps` shows those to every user
    assert not any(os.path.isfile(each) for each in seen["arguments"])  # noqa: PTH113


def test_codex_gets_valid_toml_and_the_servers_effort(dflash2, server, report):
    dflash2("launch", "codex", *server.flags)
    config = tomllib.loads("\n".join(report()["arguments"][1::2]))
    assert (config["model_context_window"], config["model_reasoning_effort"]) == (64_000, "low")
    assert config["model_providers"][config["model_provider"]]["base_url"] == f"{server.url}/v1"


@pytest.mark.parametrize(
    ("agent", "name"),
    [
        ("claude", "ANTHROPIC_API_KEY"),
        ("claude", "ANTHROPIC_AUTH_TOKEN"),
        ("claude", "CLAUDE_CODE_OAUTH_TOKEN"),
        ("aider", "OPENAI_API_KEY"),
    ],
)
def test_the_users_real_keys_are_withheld(dflash2, server, report, monkeypatch, agent, name):
    monkeypatch.setenv(name, "the-real-one")
    dflash2("launch", agent, *server.flags)
    assert "the-real-one" not in json.dumps(report())


def test_the_users_inline_config_and_proxy_exemptions_stay(dflash2, server, report, monkeypatch):
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"permission": {"bash": "deny"}}')
    monkeypatch.setenv("HTTP_PROXY", "http://proxy.test")
    monkeypatch.setenv("no_proxy", "intranet.test")
    dflash2("launch", "opencode", *server.flags)
    environment = report()["environment"]
    config = json.loads(environment["OPENCODE_CONFIG_CONTENT"])
    assert config["permission"] == {"bash": "deny"}
    variants = config["provider"]["dflash2"]["models"]["dflash2"]["variants"]
    assert list(variants) == ["none", "low", "medium", "xhigh"]
    assert environment["NO_PROXY"] == "intranet.test,127.0.0.1"


def test_the_printed_settings_do_the_same_in_a_shell(
    dflash2, server, report, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    code, script, _ = dflash2("launch", "claude", *server.flags, "--print", "--", "a b")
    assert (code, (tmp_path / "report").exists(), (tmp_path / ".dflash2").exists()) == (0, 0, 0)
    subprocess.run(["sh"], input=script, text=True, check=True)
    assert report()["arguments"][-1] == "a b"
    assert json.loads(report()["files"]["settings.json"])["env"]["ANTHROPIC_AUTH_TOKEN"] == KEY


def test_an_agent_that_is_missing_gets_its_install_command(
    dflash2, tmp_path, monkeypatch, free_port
):
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    code, _, err = dflash2("launch", "codex", "--port", free_port)
    assert (code, "npm install -g @openai/codex" in err) == (1, True)
    code, out, err = dflash2("launch", "codex", "--port", free_port, "--print")
    assert (code, f":{free_port}/v1" in out, "examples" in err) == (0, True, True)


def test_a_running_server_must_fit_the_flags(dflash2, server):
    assert dflash2("launch", "pi", *server.flags, "--model", "scripted")[0] == 0
    assert "--model has no effect" in dflash2("launch", "pi", *server.flags, "--model", "a/b")[2]
    assert "needs its key" in dflash2("launch", "pi", *server.flags[:2])[2]


def test_another_program_on_the_port_is_not_sent_the_key(dflash2):
    heard = []

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(str(self.headers))
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Other) as other:
        Thread(target=other.handle_request, daemon=True).start()
        code, _, err = dflash2("launch", "pi", "--port", other.server_port, "--api-key", KEY)
    assert (code, "another program" in err, KEY in heard[0]) == (1, True, False)


ASK_UNTIL_TERMINATED = """
import http.client, signal, time
def ask(*_):
    connection = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"][7:])
    body = {"messages": [{"role": "user", "content": input()}], "max_tokens": 2}
    connection.request("POST", "/v1/messages", json.dumps(body))
    print(connection.getresponse().status, flush=True)
signal.signal(signal.SIGINT, ask)
print("ready", flush=True)
time.sleep(100)
"""


def test_its_own_server_outlasts_ctrl_c_and_ends_with_the_agent(target_folder, tmp_path, free_port):
    flags = ["--model", target_folder, "--no-draft", "--port", str(free_port)]
    with subprocess.Popen(
        [sys.executable, "-m", "dflash2_mlx", "launch", "claude", *flags],
        env=os.environ | {"THEN": ASK_UNTIL_TERMINATED},
        **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
        text=True,
        start_new_session=True,
    ) as launch:
        try:
            print("Hello", file=launch.stdin, flush=True)
            assert launch.stdout.readline() == "ready\n"
            os.killpg(launch.pid, signal.SIGINT)  # as a terminal does
            assert launch.stdout.readline() == "200\n"
            (log,) = tmp_path.glob("dflash2-*.log")
            assert wait_until(lambda: "POST /v1/messages 200" in log.read_text())
        finally:
            launch.terminate()
        out, err = launch.communicate(timeout=60)
    assert (launch.returncode, out) == (128 + signal.SIGTERM, "")
    assert ("Loading the model" in err, "POST" in err, "Traceback" in err) == (True, False, False)
    socket.create_server(("127.0.0.1", free_port)).close()
