"""Real processes that share a folder of saved points, and `dflash2 cache`."""

import os
import random
import re
import signal
import time
from types import SimpleNamespace

import pytest

from dflash2_mlx import generate, load
from dflash2_mlx.cli.serve import signals_handled
from dflash2_mlx.engine.disk.folder import Folder, Name
from dflash2_mlx.system.interrupts import handling
from tests.support import edit_json
from tests.support.soak import sized
from tests.support.tiny import random_prompt

from .assembled import served_with
from .process import server_process, wait_until
from .scripted import strict_client

QUESTION = [{"role": "user", "content": "What is the capital of France? " * 20}]
GREEDY = {"model": "any", "max_tokens": 6, "temperature": 0}


def test_a_closed_terminal_saves_and_the_cache_command_shows_and_clears(
    pair_flags, cache_folder, dflash2
):
    def second_turn(server, answer):
        messages = [*QUESTION, {"role": "assistant", "content": answer}]
        messages.append({"role": "user", "content": "Why?"})
        return strict_client(server.url).chat.completions.create(messages=messages, **GREEDY)

    with server_process(*pair_flags) as server:
        assert f"Prompts are saved in {cache_folder / 'prefixes'}, up to " in server.log
        strict_client(server.url).chat.completions.create(messages=QUESTION, **GREEDY)
        # The terminal sends the signal, and its shell sends it again.
        wait_until(
            lambda: server.process.send_signal(signal.SIGHUP) or server.process.poll() is not None
        )
        assert server.process.returncode == 0
        assert re.search(r"\d\d:\d\d Saving the prefix cache", server.log)
    stale = Folder().path_of(Name("a" * 16, "segment", 512, "b" * 32))
    stale.write_bytes(bytes(3 * 10**6))
    os.utime(stale, (time.time() - 3600,) * 2)
    with server_process(*pair_flags, "--prefix-cache-disk-gb", 0.003) as server:
        assert not stale.exists()
        usage = second_turn(server, "Paris.").usage
    assert usage.prompt_tokens_details.cached_tokens > 0.9 * usage.prompt_tokens

    code, out, _ = dflash2("cache")
    assert code == 0
    assert re.search(r"target +\| [12] +\| [\d,]+ tokens", out)
    strangers = [cache_folder / "prefixes/notes.safetensors", cache_folder / "measured/mine.json"]
    for path in strangers:
        path.write_text("not ours")
    assert dflash2("cache", "clear")[0] == 0
    assert sorted(path for path in cache_folder.rglob("*") if path.is_file()) == sorted(strangers)
    assert dflash2("cache")[1].startswith("0 saved points, 0 bytes")


@pytest.mark.usefixtures("probed_once")
def test_the_default_budget_and_what_serve_adds_to_the_fingerprint(target_folder, monkeypatch):
    def stored_with(free):
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
        return served_with("--model", target_folder, "--no-draft").engine._archive._points

    first = stored_with(free=10**12)
    edit_json(target_folder / "config.json", rms_norm_eps=0.01)
    edited = stored_with(free=5 * 10**10)
    monkeypatch.setattr("dflash2_mlx.server.assembly.version", lambda _: "0.0.1")
    upgraded = stored_with(free=0)
    assert (first.budget, edited.budget) == (20 * 10**9, 5 * 10**9)
    assert len({each._target for each in (first, edited, upgraded)}) == 3


@pytest.mark.usefixtures("probed_once")
def test_a_checkpoints_own_code_is_in_the_fingerprint(target_folder):
    def with_code(text):
        (target_folder / "own.py").write_text(f"from mlx_lm.models.qwen3_5 import *\n{text}")
        served = served_with("--model", target_folder, "--no-draft", "--trust-remote-code")
        return served.engine._archive._points._target

    edit_json(target_folder / "config.json", model_file="own.py")
    assert with_code("") == with_code("") != with_code("Model.scale = 2")


def test_under_nohup_a_terminal_that_closes_is_ignored():
    with handling({signal.SIGHUP: signal.SIG_IGN}), signals_handled():
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


def test_clear_passes_over_links_and_folders_that_are_named_like_ours(dflash2, tmp_path):
    folder, elsewhere = Folder(tmp_path / "prefixes"), tmp_path / "elsewhere"
    ours, link, inner = (folder.path_of(Name("a" * 16, "point", n, "b" * 32)) for n in (7, 8, 9))
    inner.mkdir(parents=True)
    elsewhere.mkdir()
    (elsewhere / "notes").write_text("not ours")
    link.symlink_to(elsewhere / "notes")
    (folder.path / ".dflash2-writing-999999999").symlink_to(elsewhere)
    ours.with_name(ours.name.replace("-7-", "-07-")).touch()
    strangers = set(tmp_path.rglob("*"))
    ours.touch()
    code, out, _ = dflash2("cache", "clear", "--prefix-cache-dir", folder.path)
    assert code == 0 and out.startswith("Removed 1 saved point, ")
    assert set(tmp_path.rglob("*")) == strangers
    assert dflash2("cache", "--prefix-cache-dir", "~no-such-user/prefixes")[0] == 0


@pytest.mark.filterwarnings("ignore:deprecated")
def test_two_servers_that_are_killed_as_they_write_never_give_other_text(
    pair_flags, target_folder, tmp_path
):
    chance, folder = random.Random(0), Folder(tmp_path / "shared")
    model, tokenizer, _ = load(target_folder, False)
    prompts = [random_prompt(600, seed) for seed in range(3)]
    expected = [generate(model, tokenizer, prompt, max_tokens=6) for prompt in prompts]
    flags = [*pair_flags, "--prefix-cache-gb", 0, "--prefix-cache-dir", folder.path]
    flags += ["--prefix-cache-disk-gb", 0.0013]  # two of the three
    cached = 0
    for _ in range(sized(2, soak=10)):
        with server_process(*flags, ready=False) as one, server_process(*flags) as other:
            one.wait_for_health()
            assert not list(folder.path.glob(".*"))  # what the killed ones had half written
            for server in [one, other, *chance.choices([one, other], k=4)]:
                index = chance.randrange(len(prompts))
                reply = strict_client(server.url).completions.create(
                    prompt=prompts[index], **GREEDY
                )
                assert reply.choices[0].text == expected[index].replace("\ufffd", "")
                cached += reply.usage.prompt_tokens_details.cached_tokens
            wait_until(folder.names)
            time.sleep(chance.uniform(0, 0.004))
            one.process.kill()
            other.process.kill()
            assert "Traceback" not in one.log + other.log
        (folder.path / f".dflash2-writing-{one.process.pid}").mkdir(exist_ok=True)
    assert cached


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "cannot hold saved prompts"),
        (["--prefix-cache-disk-gb", 0], "has no use with --prefix-cache-disk-gb 0"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused(dflash2, pair_flags, tmp_path, flags, message):
    (tmp_path / "file").touch()
    code, _, errors = dflash2(
        "serve", "--port", 0, *pair_flags, "--prefix-cache-dir", tmp_path / "file", *flags
    )
    assert code == 1 and message in errors
