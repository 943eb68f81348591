"""`dflash2 serve` as a process: flags, the port and signals, on a tiny model."""

import inspect
import json
import os
import re
import signal
import socket
import subprocess
import sys
from argparse import Namespace

import mlx_lm.server
import pytest

from dflash2_mlx.chat.template import ChatTemplate
from dflash2_mlx.cli.parser import build_parser
from dflash2_mlx.server.assembly import access_to
from dflash2_mlx.server.http.listening import listen
from tests.support.tiny import save_target, tiny_tokenizer

from .assembled import config_from, served_with
from .process import server_process
from .scripted import CHAT, COMPLETIONS, HELLO, plain_client, raw_post, refusal_of, strict_client

END = tiny_tokenizer().eos_token_id
ENDLESS = {"prompt": "a", "logit_bias": {END: -100}, "max_tokens": -1}


def test_a_busy_port_is_reported_before_mlx_is_imported():
    with listen("127.0.0.1", 0) as taken:
        port = str(taken.getsockname()[1])
        command = [sys.executable, "-X", "importtime", "-m", "dflash2_mlx", "serve", "--port", port]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"dflash2: error: Port {port} is in use" in result.stderr
    assert "mlx.core" not in result.stderr


def test_tokens_are_not_delayed_by_nagles_algorithm():
    with listen("127.0.0.1", 0) as listener:
        assert listener.proto == socket.IPPROTO_TCP


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--port", "70000"], 2, "from 0 to 65535"),
        (["--max-live", "0"], 2, "from 1 to"),
        (["--prefix-cache-gb", "nan"], 2, "from 0 to"),
        (["--allowed-origins", "localhost:3000"], 2, "is no origin"),
        (["--allowed-hosts", "http://a"], 2, "is no host"),
        (["--system-prompt", "a"], 2, "there is no flag"),
        (["--presence-context-size", "5"], 2, "there is no flag"),
        (["--reasoning-budget", "-2"], 1, "--reasoning-budget"),
        (["--chat-template", "nowhere.jinja"], 1, "nowhere.jinja is missing"),
        (["--chat-template", "{% if"], 1, "template refused"),
        (["--prompt-cache-bytes", "lots"], 2, "is no size"),
        (["--prompt-cache-bytes", "1,000MB"], 2, "is no size"),
        (["--api-key", ""], 1, "is empty"),
        (["--top-p", "2"], 1, "--top-p"),
        (["--max-context", "9000"], 1, "--max-context is 9,000"),
        (["--chat-template-config", '{"reasoning_effort": "huge"}'], 1, "must be one of"),
    ],
)
def test_a_bad_flag(dflash2, pair_flags, flags, code, message):
    result, _, errors = dflash2("serve", "--port", 0, *pair_flags, *flags)
    assert result == code
    assert message in errors


def test_a_tree_is_refused_at_the_start_for_a_model_without_trees(
    dflash2, drafter_folder, tmp_path
):
    dynamic = {"rope_scaling": {"type": "dynamic", "factor": 2.0}}
    flags = ["--model", save_target(tmp_path / "t", "llama", **dynamic), "--proposal", "tree"]
    code, _, errors = dflash2("serve", "--port", 0, "--draft-model", drafter_folder, *flags)
    assert (code, "cannot verify a tree" in errors, "Serving" in errors) == (1, True, False)


def test_with_no_drafter_requests_are_drafted_for_from_their_context(target_folder):
    served = served_with("--model", str(target_folder))
    assert (served.may_draft, served.defaults.settings.proposal) == (True, "copy")


def test_listening_beyond_loopback_without_a_key_draws_a_warning(monkeypatch):
    monkeypatch.delenv("DFLASH2_API_KEY", raising=False)
    flags = ["--allowed-origins", "HTTP://A.test:80/", "--allowed-hosts", "B.test:1", "::2"]
    everywhere = Namespace(getsockname=lambda: ("0.0.0.0", 8080))
    with pytest.warns(RuntimeWarning, match="--api-key"):
        access = access_to(everywhere, config_from(*flags).socket)
    assert (access.origins, access.hosts[:2]) == (("http://a.test",), ("b.test", "::2"))


def test_flags_are_honoured_and_sigterm_ends_open_requests(pair_flags, target_folder):
    (target_folder / "generation_config.json").write_text('{"temperature": 9, "top_k": 5}')
    flags = ["--top-k", 0, "--max-tokens", 12, "--max-context", 8000, "--reasoning-effort", "none"]
    flags += ["--max-live", 1, "--max-waiting", 1, "--extra-eos-token", "<think>"]
    env = os.environ | {"DFLASH2_API_KEY": "key"}
    with server_process(*pair_flags, *flags, env=env) as server, plain_client(server.url) as http:
        assert refusal_of(http.get("/v1/models"))[0] == 401
        client, http.headers["Authorization"] = strict_client(server.url, "key"), "Bearer key"
        assert client.models.list().data[0].max_context == 8000
        assert "The default reasoning effort is none." in server.log

        def chat(**fields):
            return client.chat.completions.create(model="x", messages=HELLO, **fields)

        think = tiny_tokenizer().think_start_id
        endless = ENDLESS | {"logit_bias": {END: -100, think: -100}, "stream": True}
        first, second = (chat(logit_bias=endless["logit_bias"]) for _ in range(2))
        assert first.usage.completion_tokens == 12
        assert first.choices[0].message.content != second.choices[0].message.content
        assert chat(logit_bias={think: 100}, temperature=0).usage.completion_tokens == 1

        with (
            http.stream("POST", COMPLETIONS, json=endless) as live,
            http.stream("POST", COMPLETIONS, json=endless) as waiting,
        ):
            assert refusal_of(http.post(COMPLETIONS, json=endless)) == (429, "queue_full")
            server.process.terminate()
            for stream in (live, waiting):
                last = stream.read().decode().split("data: ")[-1]
                assert json.loads(last)["error"]["code"] == "shutting_down"
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_sigint_while_loading(target_folder):
    """Reading a pipe that nobody writes to, the loader waits for as long as the test needs."""
    os.mkfifo(pipe := target_folder / "generation_config.json")
    with server_process("--model", target_folder, ready=False) as server, pipe.open("w"):
        with plain_client(server.url) as http:
            assert refusal_of(http.get("/health")) == (503, "loading")
        with raw_post(server.url, COMPLETIONS, {}, length=100):
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_start_up_converts_the_tokenizer_and_warns_of_an_idle_flag(pair_flags):
    with pytest.warns(RuntimeWarning, match="--xtc-probability"):
        served = served_with(*pair_flags, "--xtc-threshold", 0.2)
    assert served.grammars._converted is not None


def test_we_know_every_flag_of_mlx_lms_server():
    theirs = re.findall(r'add_argument\(\s+"(--[a-z-]+)"', inspect.getsource(mlx_lm.server.main))
    ours = build_parser()._subparsers._group_actions[0].choices["serve"]._option_string_actions
    assert len(theirs) > 20 and set(theirs) <= ours.keys()


def test_mlx_lms_flags_are_honoured(target_folder, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text("{{ greeting }} {{ messages[0].content }}", encoding="utf-8-sig")
    flags = ["--model", target_folder, "--chat-template", template, "--log-level", "warning"]
    flags += [
        "--chat-template-args",
        '{"greeting": "Hi"}',
        "--allowed-origins",
        "http://a,http://b",
    ]
    flags += ["--prompt-cache-size", 0, "--prompt-cache-bytes", "1GB", "--decode-concurrency", 2]
    with server_process(*flags) as server, plain_client(server.url) as http:
        body, origin = {"messages": HELLO, "max_tokens": 1}, {"Origin": "http://b"}
        for _ in range(2):
            usage = http.post(CHAT, json=body, headers=origin).json()["usage"]
            assert usage["prompt_tokens"] == len("Hi Hello")
            assert usage["prompt_tokens_details"]["cached_tokens"] == 0
        http.get("/nowhere")
        server.logged("GET /nowhere 404")
        assert " 200 in " not in server.log


@pytest.mark.parametrize(
    ("variables", "effort"),
    [({}, "xhigh"), ({"reasoning_effort": "minimal"}, "low"), ({"enable_thinking": False}, "none")],
)
def test_the_default_effort_is_known(variables, effort):
    assert ChatTemplate(tiny_tokenizer(), variables).default_effort == effort
