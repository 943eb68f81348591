"""Who gets an exact reply, and what is said where there can be none."""

import warnings

import pytest

from dflash2_mlx import DFlashError, batch_generate, generate, make_sampler
from dflash2_mlx.decoding.exactness import Exactness
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.server.served import Defaults
from dflash2_mlx.target.target import Target
from tests.support.tiny import tiny_target, tiny_tokenizer

from .assembled import config_from, served_with
from .scripted import (
    CHAT,
    COMPLETIONS,
    HELLO,
    MESSAGES,
    OLLAMA_CHAT,
    OLLAMA_GENERATE,
    RESPONSES,
    refusal_of,
    scripted_server,
)

pytestmark = pytest.mark.usefixtures("probed_once")

FAULT = "its sums have no fixed order"
BODIES = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hello"},
    RESPONSES: {"input": "Hello"},
    MESSAGES: {"messages": HELLO, "max_tokens": 9},
    OLLAMA_CHAT: {"model": "any", "messages": HELLO, "stream": False},
    OLLAMA_GENERATE: {"model": "any", "prompt": "Hello", "stream": False},
}
CASES = [
    ({}, False),
    ({"seed": 0}, True),
    ({"exact": True}, True),
    ({"seed": 1, "exact": False}, False),
]


def is_exact(server, route=CHAT, **fields):
    assert server.http.post(route, json=BODIES[route] | fields).is_success
    job = server.engine.next_job()
    assert job.settings.is_exact == bool(job.prompt.cuts)
    return job.settings.is_exact


@pytest.fixture
def verified(monkeypatch):
    """For each block that the target is given, whether it is exact."""
    real, flags = Target.verify, []

    def verify(target, blocks, *args, **options):
        if "starts_early" in options:  # the cycle's, and not the probe's
            flags.extend(rows.exact for rows in blocks)
        return real(target, blocks, *args, **options)

    monkeypatch.setattr(Target, "verify", verify)
    return flags


@pytest.fixture
def faulty(monkeypatch):
    monkeypatch.setattr(Target, "exact_fault", lambda *_: FAULT)


def test_on_every_route_a_seed_asks_for_it_and_the_field_decides(scripted):
    for fields, expected in CASES:
        for route in BODIES:
            assert is_exact(scripted, route, **fields) == expected
        assert is_exact(scripted, OLLAMA_CHAT, options=fields) == expected
    assert not is_exact(scripted, OLLAMA_CHAT, options={"seed": -1})


@pytest.mark.parametrize("default", [True, False])
def test_the_servers_default_holds_unless_a_request_names_it(default):
    with scripted_server(defaults=Defaults(Settings("auto", exact=default))) as server:
        assert is_exact(server) == is_exact(server, seed=1) == default
        assert is_exact(server, exact=not default) != default


def test_a_server_that_cannot_refuses_the_name_and_tells_of_a_seed_once():
    with scripted_server(defaults=Defaults(exactness=Exactness(FAULT))) as server:
        refused = server.http.post(CHAT, json=BODIES[CHAT] | {"exact": True, "stream": True})
        with pytest.warns(match=f"same seed may give another text.*{FAULT}") as told:
            assert [is_exact(server, seed=seed) for seed in (1, 2)] == [False, False]
    assert refusal_of(refused) == (400, "invalid_value")
    assert f"exact cannot be honoured: {FAULT}" in refused.text
    assert len(told) == 1


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("", [], None),
        ("exact = true", [], True),
        ("exact = false", [], False),
        ("no-exact = true", [], False),
        ("exact = true", ["--no-exact"], False),
        ("no-exact = true", ["--exact"], True),
        ("exact = true\n[models.a]\nmodel = 'x/a'\nno-exact = true", [], False),
    ],
)
def test_flags_and_the_settings_file(tmp_path, text, flags, expected):
    (path := tmp_path / "config.toml").write_text(text)
    assert config_from("--config", path, *flags).default.values.get("exact") is expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([], False), (["--seed", 3], True), (["--exact"], True), (["--seed", 3, "--no-exact"], False)],
)
def test_generate_and_chat(dflash2, target_folder, verified, flags, expected):
    flags = ["--model", target_folder, "--no-draft", "-m", 2, *flags]
    for command in (["generate", "-p", "Hi", "--ignore-chat-template"], ["chat"]):
        code, _, errors = dflash2(*command, *flags, stdin=b"Hi\n")
        assert (code, set(verified)) == (0, {expected})
        assert "warning" not in errors
        verified.clear()


def test_the_library(verified):
    model, tokenizer = tiny_target(num_hidden_layers=1), tiny_tokenizer()
    for fields, expected in CASES:
        options = {"sampler": make_sampler(seed=fields.get("seed")), "exact": fields.get("exact")}
        generate(model, tokenizer, [1, 2], max_tokens=2, **options)
        batch_generate(model, tokenizer, [[1], [2]], max_tokens=2, **options)
        assert set(verified) == {expected}
        verified.clear()
    with pytest.raises(DFlashError, match="exact must be True, False or None, not 'no'"):
        generate(model, tokenizer, [1], exact="no")


@pytest.mark.usefixtures("faulty")
def test_a_library_that_cannot_refuses_the_name_and_tells_of_a_seed_once(verified):
    model, tokenizer = tiny_target(num_hidden_layers=1), tiny_tokenizer()
    with pytest.raises(DFlashError, match=f"exact cannot be honoured: {FAULT}"):
        generate(model, tokenizer, [1], exact=True)
    with warnings.catch_warnings(record=True, action="always") as told:
        for seed in (1, 2):
            generate(model, tokenizer, [1], max_tokens=2, sampler=make_sampler(1, seed=seed))
    assert [FAULT in str(each.message) for each in told] == [True]
    assert set(verified) == {False}


@pytest.mark.usefixtures("faulty")
def test_a_flag_that_cannot_be_honoured_is_refused_unless_it_is_for_all_models(
    target_folder, tmp_path
):
    with pytest.raises(DFlashError, match=f"--exact cannot be honoured: {FAULT}"):
        served_with("--model", target_folder, "--no-draft", "--exact")
    (path := tmp_path / "config.toml").write_text(
        f"exact = true\n[models.a]\nmodel = '{target_folder}'\nno-draft = true"
    )
    with pytest.warns(match=f"goes without --exact: {FAULT}"):
        defaults = served_with("--config", path).defaults
    assert (defaults.settings.exact, defaults.exactness.fault) == (None, FAULT)
