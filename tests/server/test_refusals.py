"""A bad request gets its 4xx in OpenAI's envelope, before a stream opens or work starts."""

import gzip
import json
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from dflash2_mlx.chat.length import PromptTooLong, check_text
from dflash2_mlx.server import limits

from .scripted import CHAT, HELLO, MAX_CONTEXT, raw_post, refusal_of

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {"type": "function", "function": {"name": "f"}}
BEGUN = {"messages": [*HELLO, {"role": "assistant", "content": '{"a": '}]}
OVERLAPPING = {"oneOf": [{"type": "object"}, {"type": "object", "required": ["a"]}]}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def nested(depth):
    return b'{"messages": [{"role": "user", "content": "a"}], "x": %s}' % (
        b"[" * (depth - 1) + b"]" * (depth - 1)
    )


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [*HELLO, {"content": "a"}]}, "messages[1].role"),
        ({"messages": [{"role": "user", "content": 3}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "mage"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"n": limits.N + 1}, "n:"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": ["a"] * (limits.STOP_STRINGS + 1)}, "stop"),
        ({"stop": "a" * (limits.STOP_LENGTH + 1)}, "stop"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"block_size": 0}, "block_size"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0]"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "'g'"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        (with_schema({"type": "nonsense"}), "schema"),
        (with_schema({"$ref": "#/missing"}), "schema"),
        (with_schema({"description": "a" * limits.SCHEMA_BYTES}), "256 KiB"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"functions": [{"name": "f"}]}, "`tools`"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"thinking_budget": "some"}, "thinking_budget"),
        (BEGUN | with_schema({}), "cannot be continued"),
        (BEGUN | {"tools": [TOOL], "tool_choice": "required"}, "cannot be continued"),
        (BEGUN | {"continue_final_message": False}, "continue_final_message"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"reasoning": True}, "reasoning: Input should be an object."),
        (with_schema({"pattern": "(?!a)b"}), "enforced: in the pattern (?!a)b, look-around"),
        (with_schema({"uniqueItems": True}), 'enforced: Unimplemented keys: ["uniqueItems"]'),
        (with_schema(OVERLAPPING), "use anyOf"),
    ],
)
def test_a_bad_field_is_named(scripted, fields, named):
    response = scripted.http.post(CHAT, json={"messages": HELLO, "stream": True} | fields)
    assert refusal_of(response)[0] == 400
    assert named in response.json()["error"]["message"]
    assert not scripted.engine.jobs


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", "invalid_json"),
        (b"[]", "invalid_json"),
        (b'{"a": "\xff"}', "invalid_json"),
        (b'{"a": NaN}', "invalid_json"),
        (b'{"a": -Infinity}', "invalid_json"),
        (b'{"a": [1e999]}', "invalid_json"),
        pytest.param(b'{"a": %s}' % (b"9" * 5000), "invalid_json", id="digits"),
        pytest.param(nested(limits.NESTING + 1), "nested_too_deeply", id="deep"),
        pytest.param(nested(100_000), "nested_too_deeply", id="deeper"),
    ],
)
def test_a_bad_body(scripted, body, code):
    assert refusal_of(scripted.http.post(CHAT, content=body)) == (400, code)


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_a_compressed_body_is_told_of_its_encoding(scripted, encoding):
    headers = {"content-encoding": encoding}
    response = scripted.http.post(CHAT, content=gzip.compress(b"{}"), headers=headers)
    assert refusal_of(response) == (415, "unsupported_encoding") and encoding in response.text


def test_the_deepest_body_is_accepted_without_a_content_type(scripted):
    assert scripted.http.post(CHAT, content=nested(limits.NESTING)).status_code == 200


def test_a_body_too_large_is_refused_by_its_length_alone(scripted):
    with raw_post(scripted.url, CHAT, {}, length=limits.SENT_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_body_too_large_is_refused_without_a_length(scripted):
    chunks = (b" " * 2**20 for _ in range(33))
    assert refusal_of(scripted.http.post(CHAT, content=chunks)) == (413, "body_too_large")


def test_the_refusal_reaches_a_client_that_is_still_sending(scripted, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 2**20)
    with pytest.raises(HTTPError, match="413") as refusal:  # urllib asks to close the connection
        build_opener(ProxyHandler({})).open(scripted.url + CHAT, b" " * 2**25)
    refusal.value.close()


def test_too_many_values(scripted):
    body = json.dumps({"a": [0] * limits.JSON_VALUES})
    assert refusal_of(scripted.http.post(CHAT, content=body)) == (413, "body_too_large")


def test_a_body_that_never_arrives(scripted, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    with raw_post(scripted.url, CHAT, {}, length=100) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize("length", [MAX_CONTEXT, 30 * 2**20])
def test_a_prompt_beyond_the_context_is_not_tokenized_whole(scripted, length):
    response = scripted.http.post(CHAT, json={"messages": [HELLO[0] | {"content": "a" * length}]})
    assert refusal_of(response) == (400, "context_length_exceeded")
    assert ("at least" in response.text) == (length > MAX_CONTEXT)


def test_a_long_text_of_few_tokens_passes(scripted):
    text = "<|endoftext|>" * 20_000
    check_text(scripted.engine.tokenizer, text, max_context=20_001)
    with pytest.raises(PromptTooLong):
        check_text(scripted.engine.tokenizer, text, max_context=19_000)


@pytest.mark.parametrize("path", ["/chat/completions", "/v1/embeddings", "/docs", "/redoc"])
def test_an_unknown_route(scripted, path):
    assert refusal_of(scripted.http.get(path)) == (404, "not_found")


def test_a_wrong_method(scripted):
    response = scripted.http.get(CHAT)
    assert (*refusal_of(response), response.headers["allow"]) == (405, "method_not_allowed", "POST")
