"""`/tokenize` and `/detokenize`."""

import pytest
from tokenizers.processors import TemplateProcessing

from dflash2_mlx.server import limits
from tests.support.formats import Family

from .scripted import CHAT, HELLO, MAX_CONTEXT, refusal_of, scripted_server
from .test_ollama import READ

BEGUN = [*HELLO, {"role": "assistant", "content": "Hi"}]
CALLED = [*HELLO, {"role": "assistant", "tool_calls": [{"function": {"name": "read"}}]}]


def tokenize(server, **fields):
    response = server.http.post("/tokenize", json=fields)
    assert response.status_code == 200, response.text
    return response.json()


def detokenize(server, tokens):
    return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_a_text_comes_back_even_from_beyond_the_context(scripted):
    for text in ("", " é , <|im_end|>\n", "a" * 2 * MAX_CONTEXT):
        assert detokenize(scripted, tokenize(scripted, prompt=text)["tokens"]) == text
    assert tokenize(scripted, prompt="a <think>", return_token_strs=True) == {
        "count": 3,
        "max_model_len": MAX_CONTEXT,
        "tokens": scripted.engine.tokenizer.encode("a <think>"),
        "token_strs": ["a", "Ġ", "<think>"],
    }


def test_special_tokens_are_added_to_a_prompt_and_not_to_messages():
    with scripted_server(Family(bos="<|added start|>")) as server:
        start = server.engine.tokenizer.bos_token_id
        adding = TemplateProcessing(single="s $A", special_tokens=[("s", start)])
        server.engine.tokenizer.backend_tokenizer.post_processor = adding
        starts = [
            tokenize(server, **sent, add_special_tokens=adds)["tokens"][0] == start
            for sent in ({"prompt": "a"}, {"messages": HELLO})
            for adds in (None, False, True)
        ]
    assert starts == [True, False, True, False, False, True]


@pytest.mark.parametrize(
    "fields", [{"messages": BEGUN}, {"messages": HELLO, "tools": [READ], "reasoning_effort": "low"}]
)
def test_messages_give_the_tokens_that_a_chat_would_read(scripted, fields):
    scripted.http.post(CHAT, json=fields)
    assert tokenize(scripted, **fields)["tokens"] == scripted.engine.jobs[0].prompt.tokens


@pytest.mark.parametrize(
    ("messages", "switches", "end"),
    [
        (HELLO, {"add_generation_prompt": False}, "Hello<|im_end|>\n"),
        (BEGUN, {"add_generation_prompt": False}, "Hi<|im_end|>\n"),
        (CALLED, {"add_generation_prompt": False}, "</tool_call><|im_end|>\n"),
        (BEGUN, {"add_generation_prompt": True}, "Hi<|im_end|>\n<|im_start|>assistant\n<think>\n"),
        (BEGUN, {"add_generation_prompt": False, "continue_final_message": True}, "Hi"),
    ],
)
def test_how_messages_end(scripted, messages, switches, end):
    tokens = tokenize(scripted, messages=messages, **switches)["tokens"]
    assert detokenize(scripted, tokens).endswith(end)


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({}, "invalid_value"),
        ({"prompt": "a", "messages": HELLO}, "invalid_value"),
        ({"messages": HELLO, "continue_final_message": True}, "invalid_value"),
        ({"messages": HELLO, "chat_template": "a"}, "unsupported_parameter"),
        ({"prompt": "a" * 70_000}, "context_length_exceeded"),
    ],
)
def test_refused(scripted, monkeypatch, fields, code):
    monkeypatch.setattr(limits, "COUNTED_TOKENS", 10)
    assert refusal_of(scripted.http.post("/tokenize", json=fields)) == (400, code)


def test_a_bad_id_is_named(scripted):
    for token in (-1, len(scripted.engine.tokenizer), 10**30, "1", 1.5):
        response = scripted.http.post("/detokenize", json={"tokens": [1, token]})
        assert (response.status_code, response.json()["error"]["param"]) == (400, "tokens[1]")


def test_embeddings_are_not_our_job(scripted):
    response = scripted.http.post("/v1/embeddings", json={"input": "a"})
    assert refusal_of(response) == (404, "not_found") and "makes no embeddings" in response.text
