"""The `ollama` package against a real server with two tiny models."""

import json
from datetime import UTC, datetime

import ollama
import pytest

from tests.support.formats import FAMILIES, family_tokenizer
from tests.support.tiny import save_target

from .process import server_process, wait_until
from .scripted import HELLO

MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>")
CODER = FAMILIES["qwen"]._replace(added=FAMILIES["qwen"].added + MARKERS)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    family_tokenizer(CODER).save_pretrained(save_target(folder / "coder", vocab_size=272))
    (settings := folder / "settings.toml").write_text(
        f"""default = "plain"
        no-draft = true
        max-tokens = 4
        max-context = 1000
        [models.plain]
        model = "{save_target(folder / "plain")}"
        [models.coder]
        model = "{folder / "coder"}"
        """
    )
    with (
        server_process("--config", settings) as server,
        ollama.Client(server.url, trust_env=False) as client,
    ):
        yield client
        assert "Traceback" not in server.log


def loaded(client):
    return {each.model: each for each in client.ps().models}


def test_a_model_is_described_without_a_load_as_it_is_after_one(client):
    client.generate("coder", keep_alive=0)
    tags, before = client.list().models, client.show("coder:latest")
    assert [each.model for each in tags[:2]] == ["plain", "coder"]
    assert tags[1].size > 10**4 and tags[1].details.family == "qwen3"
    assert before.capabilities == ["completion", "tools", "thinking", "insert"]
    assert before.modelinfo["qwen3.context_length"] == 1000
    assert list(loaded(client)) == ["plain"]
    assert client.generate("coder").done_reason == "load"
    assert loaded(client)["coder"].context_length == 1000
    assert client.show("coder") == before


def test_keep_alive_says_when_a_model_goes(client):
    reply = client.chat("coder:latest", HELLO, keep_alive="10m")
    assert (reply.model, reply.done_reason, reply.eval_count) == ("coder", "length", 4)
    left = loaded(client)["coder"].expires_at - datetime.now(UTC)
    assert 500 < left.total_seconds() <= 600
    assert client.chat("coder", keep_alive=0).done_reason == "unload"
    assert list(loaded(client)) == ["plain"]
    lines = list(client.generate("coder", "a", stream=True, keep_alive=0))
    assert lines[-1].eval_count == 4
    wait_until(lambda: list(loaded(client)) == ["plain"], seconds=20)


def test_any_other_name_gets_the_default_under_its_format(client):
    reply = client.generate("llama3", "a", format={"enum": ["b"]}, think=False, keep_alive=-1)
    assert (reply.model, json.loads(reply.response)) == ("plain", "b")
    assert loaded(client)["plain"].expires_at.year > 2100


def test_the_middle_ends_at_a_marker(client):
    bias = {"logit_bias": {family_tokenizer(CODER).convert_tokens_to_ids("<|fim_pad|>"): 100}}
    middle = client.generate("coder", "a", suffix="b", options=bias)
    assert (middle.response, middle.done_reason, middle.prompt_eval_count) == ("", "stop", 5)
    assert client.generate("coder", "a", raw=True, options=bias).response == "<|fim_pad|>" * 4
