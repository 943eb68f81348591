"""`dflash2 status` and `dflash2 unload`."""

import json
import re
import socket
import subprocess
import sys

import httpx
import pytest

from dflash2_mlx.engine.job import Prefilled, Started
from dflash2_mlx.server.errors import ApiError
from dflash2_mlx.server.http.guards import Access
from dflash2_mlx.server.pool import Pool
from tests.server.process import serving
from tests.server.scripted import CHAT, HELLO, plain_client, scripted_server

KEY = "open-sesame"
COMMANDS = ["status", "unload"]


@pytest.fixture(scope="module")
def server():
    with scripted_server(access=Access(KEY)) as running:
        running.http.headers["x-api-key"] = KEY
        running.port = ["--port", httpx.URL(running.url).port]
        yield running


def test_status_shows_a_prompt_that_is_being_read(dflash2, server, monkeypatch):
    monkeypatch.setenv("DFLASH2_API_KEY", KEY)
    server.engine.reply = None
    with server.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}):
        job = server.engine.next_job()
        job.listener(Started(1))
        job.listener(Prefilled(8))
        out = dflash2("status", *server.port)[1]
    assert f"scripted, 7 of {len(job.prompt.tokens) - 1} prompt tokens read" in out
    assert "Memory: 4 bytes of 7 bytes in use, 3 bytes of it for cached prompts" in out


def test_a_server_that_is_starting_is_not_waited_for(dflash2, server, monkeypatch):
    def still_loading(_):
        raise ApiError(503, "loading", "Loading big: 3.0 GB of its 15.0 GB are read.")

    monkeypatch.setattr(Pool, "check_ready", still_loading)
    code, out, _ = dflash2("status", *server.port)
    assert (code, "3.0 GB of its" in out) == (0, True)
    code, _, err = dflash2("unload", *server.port)
    assert (code, "3.0 GB of its" in err) == (1, True)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_missing_key_or_server_is_named(dflash2, server, command):
    code, _, err = dflash2(command, *server.port)
    assert (code, "needs its key" in err) == (1, True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    code, _, err = dflash2(command, "--port", port)
    assert (code, f"No server runs at http://127.0.0.1:{port}." in err) == (1, True)


def test_both_find_a_real_server_by_the_settings_and_import_no_mlx(
    dflash2, target_folder, tmp_path
):
    name, config = "[bold]big", tmp_path / "config.toml"
    settings = f'api-key = "{KEY}"\n[models."{name}"]\nmodel = {json.dumps(str(target_folder))}\n'
    config.write_text(settings)
    flags = ["--config", config]
    with serving(*flags, "--no-draft", "--idle-unload", "1h") as url, plain_client(url) as http:
        config.write_text(f"port = {httpx.URL(url).port}\n{settings}")
        assert "No request has ended since" in dflash2("status", *flags)[1]
        body = {"messages": HELLO, "max_tokens": 3}
        usage = http.post(CHAT, json=body, headers={"x-api-key": KEY}).json()["usage"]
        out = without_mlx("status", *flags)
        assert f"Loaded: {name}, with a context of" in out and "if it stays idle" in out
        assert f"{name} |" in out
        assert re.search(rf"prompt tokens +\| +{usage['prompt_tokens']} ", out)
        code, _, err = dflash2("unload", "gpt-4o", *flags)
        assert (code, "There is no model 'gpt-4o'" in err) == (1, True)
        assert without_mlx("unload", name, *flags) == f"Unloaded {name}.\n"
        assert dflash2("unload", *flags)[1] == "No model was loaded.\n"
        assert "No model is loaded." in dflash2("status", *flags)[1]
        metrics = http.get("/metrics", headers={"x-api-key": KEY}).text
        assert f'dflash2:model_loaded{{model_name="{name}"}} 0' in metrics


def without_mlx(*args):
    command = [sys.executable, "-X", "importtime", "-m", "dflash2_mlx", *args]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "dflash2_mlx.cli.running" in imported and "mlx" not in imported
    return result.stdout
