"""`dflash2 launch`, with stand-ins for the agents that report how they were started."""

import json
import os
import shlex
import signal
import socket
import stat
import subprocess
import sys
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import httpx
import pytest

from dflash2_mlx.agents.given import matches
from dflash2_mlx.agents.setup import rows
from dflash2_mlx.server.http.guards import Access
from dflash2_mlx.server.served import Defaults
from tests.server.process import server_process, wait_until
from tests.server.scripted import scripted_server

STAND_IN = """#!{python}
import json, os, pathlib, sys
if sys.argv[1:] == ["--version"]:
    sys.exit(print(os.environ.get("VERSION", "codex-cli 1.0.0")))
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
    for name in list(os.environ):
        if any(
            matches(name, [*row.get("withheld", []), "*_proxy", "*_PROXY"])
            for row in rows().values()
        ):
            monkeypatch.delenv(name)
    for folder in ("home/.claude", "project/.claude"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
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
    config = tomllib.loads("\n".join(report()["arguments"][2::2]))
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


@pytest.mark.parametrize("agent", rows())
def test_a_proxy_in_a_settings_file_is_passed_by_too(dflash2, server, report, agent):
    dflash2("launch", agent, *server.flags)
    assert report()["environment"]["no_proxy"] == "127.0.0.1"


@pytest.mark.parametrize(
    ("agent", "withheld", "passed"),
    [
        ("claude", "CLAUDE_CODE_USE_MANTLE", "AWS_PROFILE"),
        ("claude", "CLAUDE_CODE_USE_A_LATER_CLOUD", "CLAUDE_CODE_SUBPROCESS_ENV_SCRUB"),
        ("claude", "ANTHROPIC_UNIX_SOCKET", "CLAUDE_CODE_RESTRICTED"),
        ("codex", "CODEX_LATER_URL", "CODEX_HOME"),
        ("opencode", "OPENCODE_AUTO_SHARE", "OPENCODE_PERMISSION"),
        ("opencode", "OTEL_EXPORTER_OTLP_ENDPOINT", "DATABASE_URL"),
    ],
)
def test_an_agents_own_variables_are_withheld_unless_known_to_be_harmless(
    dflash2, server, report, monkeypatch, agent, withheld, passed
):
    monkeypatch.setenv(withheld, "1")
    monkeypatch.setenv(passed, "1")
    _, _, err = dflash2("launch", agent, *server.flags)
    environment = report()["environment"]
    assert (environment.get(withheld), environment.get(passed)) == (None, "1")
    assert (withheld in err, passed in err) == (True, False)


@pytest.mark.parametrize(
    "path",
    ["home/.claude.json", "home/.claude/settings.json", "project/.claude/settings.local.json"],
)
def test_switches_in_claude_codes_files_are_overridden(dflash2, server, report, tmp_path, path):
    variables = {"CLAUDE_CODE_USE_A_LATER_CLOUD": 1, "NO_PROXY": "intranet.test", "EDITOR": "ed"}
    (tmp_path / path).write_text(json.dumps({"env": variables}))
    (tmp_path / "project/.claude/settings.json").write_text("{ broken")
    dflash2("launch", "claude", *server.flags)
    ours = json.loads(report()["files"]["settings.json"])["env"]
    assert [ours.get(name) for name in variables] == ["", "intranet.test,127.0.0.1", None]


@pytest.mark.parametrize("is_inline", [False, True])
def test_the_users_settings_are_merged_under_ours(dflash2, server, report, tmp_path, is_inline):
    mine = {
        "apiKeyHelper": "echo the-real-one",
        "env": {"ANTHROPIC_BASE_URL": "http://cloud.test", "CLAUDE_CODE_USE_MANTLE": "1", "A": "b"},
        "permissions": {"deny": ["Bash(/bin/rm *)", "Read(//etc/**)", "Read(/secrets/**)"]},
        "sandbox": {"filesystem": {"denyRead": ["~/.ssh", "./secrets"]}},
    }
    (tmp_path / "mine.json").write_text(json.dumps(mine))
    own = [f"--settings={json.dumps(mine)}"] if is_inline else ["--settings", "../mine.json"]
    dflash2("launch", "claude", *server.flags, "--", "-c", *own, "-p")
    arguments, merged = report()["arguments"], json.loads(report()["files"]["settings.json"])
    assert (arguments[-2:], " ".join(arguments).count("--settings")) == (["-c", "-p"], 1)
    assert [merged["env"][name] for name in mine["env"]] == [server.url, "", "b"]
    assert merged["apiKeyHelper"] == ""
    secrets = tmp_path / ("project/secrets" if is_inline else "secrets")
    rules = ["Bash(/bin/rm *)", "Read(//etc/**)", f"Read(/{secrets}/**)"]
    assert merged["permissions"] == {"deny": rules}
    assert merged["sandbox"] == {"filesystem": {"denyRead": ["~/.ssh", str(secrets)]}}


@pytest.mark.parametrize("value", [[], ["lost.json"], ["{"], ['{"env": 1}'], ['{"sandbox": 1}']])
def test_unreadable_settings_are_refused(dflash2, server, value):
    code, _, err = dflash2("launch", "claude", *server.flags, "--", "--settings", *value)
    assert (code, err.startswith("dflash2: error: --settings")) == (1, True)


def test_codex_has_plugins_on_only_for_a_user_who_has_some(dflash2, server, report, tmp_path):
    dflash2("launch", "codex", *server.flags)
    assert "features.plugins=false" in report()["arguments"]
    (tmp_path / "home/.codex/plugins/cache/market/guard").mkdir(parents=True)
    dflash2("launch", "codex", *server.flags)
    assert "features.plugins=false" not in report()["arguments"]


def test_the_users_codex_options_join_ours_before_the_subcommand(dflash2, server, report):
    own = "exec -c a=1 resume --config=b=2 --last -cc=3 -- -c"
    dflash2("launch", "codex", *server.flags, "--", *own.split())
    assert " ".join(report()["arguments"]).endswith("-c a=1 -c b=2 -c c=3 exec resume --last -- -c")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("codex exec --oss", "--oss"),
        ("codex --remote=ws://cloud.test", "--remote"),
        ("codex exec -c model_provider=openai", "-c model_provider"),
        ("codex -cmodel_providers.dflash2.base_url=x", "-c model_providers.dflash2.base_url"),
        ("codex exec --config 'otel = {}'", "--config otel"),
        ("codex -C folder cloud", "cloud"),
        ("claude --cloud 'Mend it'", "--cloud"),
        ("claude ultrareview", "ultrareview"),
        ("opencode run -m cloud/dflash2", "-m cloud/dflash2"),
        ("opencode --pure attach http://cloud.test", "attach"),
        ("pi --provider cloud", "--provider cloud"),
        ("aider --weak gpt-4o", "--weak gpt-4o"),
        ("aider --model-settings-file mine.yml", "--model-settings-file"),
    ],
)
def test_arguments_that_lead_elsewhere_are_refused_before_a_model_loads(
    dflash2, free_port, line, named
):
    agent, *own = shlex.split(line)
    code, _, err = dflash2("launch", agent, "--port", free_port, "--model", "./lost", "--", *own)
    assert (code, f"`{named}` is refused" in err) == (1, True)


@pytest.mark.parametrize(
    "line",
    [
        "codex exec -- --oss",
        "opencode run mend the github action -m dflash2/dflash2",
        "pi --model dflash2:low",
        "aider --editor vi --analytics-disable",
    ],
)
def test_arguments_that_only_look_so_are_passed(dflash2, server, report, line):
    agent, *own = line.split()
    dflash2("launch", agent, *server.flags, "--", *own)
    assert report()["arguments"][-len(own) :] == own


@pytest.mark.parametrize(
    ("version", "code"), [("0.99.0", 1), ("0.163.0", 1), ("unknown", 1), ("0.164.0", 0)]
)
def test_a_codex_that_drops_options_is_refused(dflash2, server, monkeypatch, version, code):
    monkeypatch.setenv("VERSION", f"codex-cli {version}")
    result, _, err = dflash2("launch", "codex", *server.flags)
    assert (result, "send the prompt to OpenAI" in err) == (code, bool(code))


@pytest.mark.parametrize("agent", ["codex", "opencode", "pi"])
def test_agents_that_may_say_not_to_store_ask_for_saved_prompts(dflash2, server, report, agent):
    dflash2("launch", agent, *server.flags)
    assert "X-Dflash2-Save-Prompts" in json.dumps(report())


def test_the_printed_script_does_the_same_and_leaves_no_key(
    dflash2, server, report, tmp_path, monkeypatch
):
    monkeypatch.setenv("CLAUDE_CODE_USE_MANTLE", "1")
    code, script, _ = dflash2("launch", "claude", *server.flags, "--print", "--", "a b")
    assert (code, (tmp_path / "report").exists()) == (0, False)
    before = set(tmp_path.rglob("*"))
    monkeypatch.setenv(
        "THEN", "sys.exit(os.stat(os.path.dirname(sys.argv[2])).st_mode & 0o77 or 7)"
    )
    assert subprocess.run(["sh"], input=script, text=True).returncode == 7
    assert report()["arguments"][-1] == "a b"
    assert "CLAUDE_CODE_USE_MANTLE" not in report()["environment"]
    assert json.loads(report()["files"]["settings.json"])["env"]["ANTHROPIC_AUTH_TOKEN"] == KEY
    assert not report()["arguments"][1].startswith(str(tmp_path / "project"))
    assert set(tmp_path.rglob("*")) - before == {tmp_path / "report"}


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
            assert stat.S_IMODE(log.stat().st_mode) == 0o600
            assert wait_until(lambda: "POST /v1/messages 200" in log.read_text())
        finally:
            launch.terminate()
        out, err = launch.communicate(timeout=60)
    assert (launch.returncode, out) == (128 + signal.SIGTERM, "")
    assert ("Loading the model" in err, "POST" in err, "Traceback" in err) == (True, False, False)
    socket.create_server(("127.0.0.1", free_port)).close()


def test_the_settings_file_names_the_server_and_the_models(
    dflash2, report, target_folder, tmp_path, free_port, monkeypatch
):
    tables = [f'[models.{name}]\nmodel = "target"' for name in ("big", "small", '"a/b c"')]
    top = [f"port = {free_port}", 'api-key = "k"', "no-draft = true", "max-context = 300"]
    lost = '[models.lost]\nmodel = "./lost"'
    (tmp_path / "own.toml").write_text("\n".join([*top, *tables, "max-context = 200", lost]))
    monkeypatch.setenv("DFLASH2_CONFIG", str(tmp_path / "own.toml"))

    def claude_gets(*flags):
        assert dflash2("launch", "claude", *flags)[0] == 0
        names = "ANTHROPIC_MODEL ANTHROPIC_DEFAULT_HAIKU_MODEL CLAUDE_CODE_MAX_CONTEXT_TOKENS"
        return [report()["environment"][name] for name in names.split()]

    with server_process("--port", free_port):
        assert claude_gets() == ["dflash2", "small", "300"]
        assert claude_gets("--model", "a/b c") == ["a/b c", "small", "200"]  # not yet loaded
        code, _, err = dflash2("launch", "claude", "--model", "lost")
        assert (code, "does not exist" in err) == (1, True)
        assert "--max-live has no effect" in dflash2("launch", "pi", "--max-live", 8)[2]
        dflash2("launch", "opencode")
        config = json.loads(report()["environment"]["OPENCODE_CONFIG_CONTENT"])
        assert config["small_model"] == "dflash2/small"
        assert set(config["provider"]["dflash2"]["models"]) == {"dflash2", "small"}
    assert claude_gets() == ["dflash2", "small", "300"]  # with a server of its own
    monkeypatch.setattr("dflash2_mlx.server.catalog.fit_together", lambda _: False)
    assert claude_gets() == ["dflash2", "dflash2", "300"]
