"""The settings file, and how flags, tables and the top of the file add up."""

import math
import os
from dataclasses import replace
from pathlib import Path

import pytest

from dflash2_mlx.cli.flags import check_settings, server_config
from dflash2_mlx.cli.parser import parse, serve_parser
from dflash2_mlx.cli.settings_file import usual_path
from dflash2_mlx.config import SMALL_MODEL, ModelConfig, SocketConfig, is_given
from dflash2_mlx.errors import DFlashError
from tests.server.assembled import config_from

TWO = """
[models.big]
model = "owner/big"
temp = 0.5
[models.small]
model = "owner/small"
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.delenv("DFLASH2_API_KEY", raising=False)

    def read(text, flags=""):
        path = tmp_path / "config.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        args = parse(["serve", "--config", str(path), *flags.split()])
        config = server_config(args)
        check_settings(args)
        return config

    return read


def test_keys_give_what_their_flags_give(read):
    text = """
    model = "a/b"
    port = 0
    allowed-origins = ["HTTP://localhost:3000/", "http://a.test,http://b.test"]
    allowed_hosts = "Host.Test"
    log-level = "debug"
    draft-bits = 8
    block-size = "auto"
    temp = 1
    learn = true
    no-tuned = false
    decode-concurrency = 3
    prompt-cache-bytes = "500MB"
    extra-eos-token = ["</s>", 7]
    idle-unload = "1.5h"
    chat-template-args = { enable_thinking = false }
    """
    flags = """--model a/b --port 0 --allowed-origins http://localhost:3000 http://a.test
    http://b.test --allowed-hosts host.test --log-level DEBUG --draft-bits 8 --block-size auto
    --temp 1 --learn --max-live 3 --prefix-cache-gb 0.5 --extra-eos-token </s> 7 --idle-unload 90m
    --chat-template-config {"enable_thinking":false}"""
    ours, typed = read(text), config_from(*flags.split())
    assert (ours.socket, ours.models) == (typed.socket, typed.models)
    assert (ours.default.idle_unload, ours.default.inherited) == (5400, set())


def test_without_a_file_or_a_flag_all_is_as_usual():
    assert not any(map(is_given, vars(serve_parser().parse_args([])).values()))
    config = config_from()
    assert (config.models, config.others) == ({SMALL_MODEL: ModelConfig()}, ModelConfig())
    assert replace(config.socket, api_key=None) == SocketConfig()


def test_a_table_beats_the_top_and_a_flag_beats_both(read):
    top = 'default = "small"\ntemp = 1\nport = 9\nmax-live = 2\nidle-unload = "15m"'
    config = read(top + TWO)
    assert [(name, each.temp) for name, each in config.models.items()] == [
        ("small", 1),
        ("big", 0.5),
    ]
    assert config.models["big"].inherited == {"max_live", "idle_unload"}
    assert (config.socket.port, config.others.idle_unload) == (9, 900)
    config = read(top + TWO, "--temp 0 --port 8080 --max-live 8 --idle-unload never")
    for each in (*config.models.values(), config.others):
        assert (each.temp, each.max_live, each.idle_unload) == (0, 8, math.inf)
        assert "temp" in each.inherited
    assert config.socket.port == 8080


@pytest.mark.parametrize(
    ("top", "table", "flags", "expected"),
    [
        ("no-draft = true", "", "--block-size 4", {"block_size": 4}),
        ("no-draft = true", "", "--draft-model a/d", {"draft_model": "a/d"}),
        ("", "block-size = 4", "--num-draft-tokens 2", {"num_draft_tokens": 2}),
        ("learn = true\nlearn-gb = 2", "no-draft = true", "", {"no_draft": True}),
        ("learn = true\nlearn-gb = 2", "learn = false", "", {}),
        ("", "learn = true\nlearn-gb = 2", "--no-draft", {"no_draft": True}),
        ('proposal = "copy"', 'draft-model = "mtp"', "", {"draft_model": "mtp"}),
        ("kv-group-size = 32", "kv-bits = 8", "", {"kv_group_size": 32, "kv_bits": 8}),
    ],
)
def test_of_two_that_exclude_each_other_the_stronger_stays(read, top, table, flags, expected):
    config = read(f'{top}\n[models.a]\nmodel = "a/b"\n{table}', flags).default
    assert replace(config, inherited=frozenset()) == ModelConfig("a/b", **expected)


def test_what_belongs_to_one_checkpoint_reaches_no_other(read):
    own = "--draft-model a/d --adapter-path x --chat-template {{x}} --tool-call-format json_tools "
    config = read(TWO, own + "--extra-eos-token 7 -qa --trust-remote-code")
    assert config.default.trust_remote_code and not config.default.inherited
    assert (config.models["small"], config.others) == (ModelConfig("owner/small"), ModelConfig())
    config = read("trust-remote-code = true" + TWO)
    assert config.models["small"].trust_remote_code and config.others == ModelConfig()
    config = read('model = "a/b"\ntrust-remote-code = true' + TWO, "--model c/d")
    trusted = {name: each.trust_remote_code for name, each in config.models.items()}
    assert trusted == {"c/d": False, "a/b": True, "big": False, "small": False}


@pytest.mark.parametrize(
    ("asked", "names"),
    [("small", "small big"), ("owner/small", "small big"), ("c/d", "c/d big small")],
)
def test_the_model_flag_chooses_the_default(read, asked, names):
    config = read(TWO, f"--model {asked}")
    assert (list(config.models), config.models["small"].model) == (names.split(), "owner/small")


def test_paths_start_at_the_files_folder(read, tmp_path):
    (tmp_path / "drafters/one").mkdir(parents=True)
    text = """
    prefix-cache-dir = "saved"
    [models.a]
    model = "~/a"
    draft-model = "drafters/one"
    adapter-path = "lora"
    chat-template = "own.jinja"
    [models.b]
    model = "./b"
    draft-model = "drafters/two"
    chat-template = "{{ messages }}"
    """
    a, b = read(text).models.values()
    paths = [a.prefix_cache_dir, a.draft_model, a.adapter_path, a.chat_template, b.model]
    expected = ["saved", "drafters/one", "lora", "own.jinja", "b"]
    assert [Path(each) for each in paths] == [tmp_path / each for each in expected]
    assert a.model == str(Path.home() / "a")
    assert (b.draft_model, b.chat_template) == ("drafters/two", "{{ messages }}")


def test_a_file_as_people_save_it(read):
    text = '\ufeff[models.qwen3.8]\r\nmodel = "a/b"\r\ntop_k = 3\r\n[models.qwen3]\r\nmodel = "c/d"'
    models = read(text).models
    assert {name: each.top_k for name, each in models.items()} == {"qwen3.8": 3, "qwen3": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('# idle-unlaod\n\nidle-unlaod = "1m"', "line 3: There is no key .* mean idle-unload"),
        (TWO + "tmp = 1", "line 7: There is no key 'tmp'. Did you mean temp"),
        ('chat-template = """\nseed = 1\n"""\r\nsed = [\n1,\n]', "line 4: There is no key 'sed'"),
        ('temp = 1\n[model.big]\nmodel = "a/b"', r"line 2: model: .* \[models.NAME\]"),
        ('[big]\nmodel = "a/b"', r"line 1: .* \[models.NAME\]"),
        ('[[models]]\nmodel = "a/b"', r"line 1: .* \[models.NAME\]"),
        ('[models]\nbig = "a/b"', r"line 2: .* \[models.NAME\]"),
        ("\n[models.big]\ntemp = 1", "line 2: The table of big needs model"),
        ('[models.""]\nmodel = "a/b"', "cannot be a model's name"),
        (TWO + "port = 1", "line 7: port is for the whole server"),
        (TWO + "no-wired-limit = true", "line 7: no-wired-limit is for the whole server"),
        (TWO + "pipeline = true", "line 7: pipeline is for the whole server"),
        (TWO + 'default = "big"', "line 7: default is for the whole server"),
        ('default = "bug"' + TWO, "line 1: default names no table .* big, small"),
        ("port = 70000", "line 1: port: must be from 0 to 65535"),
        ('port = "80"', "must be a number, without quotes"),
        ("top-k = 1.5", "must be a whole number"),
        ("temp = true", "cannot be true or false"),
        ("seed = 2026-01-01", "cannot be a date"),
        ('learn = "no"', "must be true or false"),
        ('log-file = "a\\u0000"', "null character"),
        ("model = 3", "must be text"),
        ("idle-unload = 15", "no time: give one like 90s"),
        ('reasoning-effort = "off"', "must be one of none, "),
        ("top-k = 1\ntop_k = 2", "line 2: top_k is the same as top-k"),
        ('\napi-key = "a b"', "line 2: The key in --api-key"),
        (TWO + "temp = -1", "line 7: temp must be a number"),
        (TWO + "kv-bits = 7", "line 7: kv-bits must be 2, 3"),
        (TWO + 'tool-call-format = "x"', "line 7: tool-call-format 'x' is no format"),
        ("no-draft = true\nlearn = true" + TWO, "line 2: --learn has no use with --no-draft"),
        ("no-draft = true\nblock-size = 4", "line 2: --block-size is not allowed with --no-draft"),
        ('model = "a/b"\ndraft-model = "a/d"\nproposal = "copy"', "line 2: --draft-model has no"),
        ("learn-gb = 1" + TWO, "line 1: --learn-gb needs --learn"),
        ("\nmodel = \u201ca/b\u201d", "line 2.* curly quotes"),
        ("model = a/b", 'line 1.* model = "owner/name"'),
        ("{\\rtf1\\ansi", "rich text"),
        ("temp = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, text, message):
    with pytest.raises(DFlashError, match=f"config.toml.*{message}"):
        read(text)


def test_which_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    assert usual_path().is_relative_to(tmp_path)
    monkeypatch.delenv("DFLASH2_CONFIG")
    assert config_from().socket.port == 8080
    usual_path().parent.mkdir(parents=True)
    usual_path().write_text("port = 1")
    (tmp_path / "other.toml").write_text("port = 2")
    assert config_from().socket.port == 1
    assert config_from("--config", "none").socket.port == 8080
    monkeypatch.setenv("DFLASH2_CONFIG", "~/other.toml")
    assert config_from().socket.port == 2
    assert config_from("--config", usual_path()).socket.port == 1
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("lost", "cannot be read"), ("pipe", "no settings"), ("", "no settings")]:
        with pytest.raises(DFlashError, match=message):
            config_from("--config", tmp_path / name)


def test_the_key_comes_from_the_flag_the_variable_or_the_file(read, monkeypatch):
    assert read('api-key = "file"').socket.api_key == "file"
    monkeypatch.setenv("DFLASH2_API_KEY", "variable")
    assert read('api-key = "file"').socket.api_key == "variable"
    assert read('api-key = "file"', "--api-key flag").socket.api_key == "flag"


def test_cache_looks_in_the_files_folder_of_prompts(read, dflash2, tmp_path):
    read('prefix-cache-dir = "saved"')
    assert str(tmp_path / "saved") in dflash2("cache", "--config", tmp_path / "config.toml")[1]
