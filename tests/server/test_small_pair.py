"""A real process with the small pair, through the official client."""

import json
import math

import pytest

from dflash2_mlx import generate

from .process import serving
from .scripted import strict_client

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def client(small_target_folder):
    with serving() as url:
        yield strict_client(url)


@pytest.fixture(scope="module")
def first_turn(client):
    return client.chat.completions.create(model="gpt-4o", messages=QUESTION, max_tokens=10)


def test_a_chat_gives_the_librarys_text_whole_and_streamed(client, first_turn, small_target):
    model, tokenizer = small_target
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    text = generate(model, tokenizer, prompt, max_tokens=10)
    stream = client.chat.completions.create(
        model="x", messages=QUESTION, max_tokens=10, stream=True
    )
    assert "Paris" in text
    assert first_turn.choices[0].message.content == text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == text
    assert first_turn.usage.prompt_tokens == len(prompt)


def test_the_second_turn_is_cached(client, first_turn):
    messages = [*QUESTION, first_turn.choices[0].message, {"role": "user", "content": "And Italy?"}]
    reply = client.chat.completions.create(model="x", messages=messages, max_tokens=2)
    assert first_turn.usage.prompt_tokens_details.cached_tokens == 0
    assert reply.usage.prompt_tokens_details.cached_tokens >= first_turn.usage.prompt_tokens


def test_a_schema_is_followed_while_speculating(client):
    schema = {
        "type": "object",
        "properties": {"capital_of_france": {"enum": ["Paris", "Rome"]}},
        "required": ["capital_of_france"],
        "additionalProperties": False,
    }
    reply = client.chat.completions.create(
        model="x",
        messages=QUESTION,
        max_tokens=40,
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    )
    assert json.loads(reply.choices[0].message.content)["capital_of_france"] in ("Paris", "Rome")
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 0


def test_logprobs_and_penalties_while_speculating(client):
    reply = client.chat.completions.create(
        model="x",
        messages=QUESTION,
        max_tokens=8,
        logprobs=True,
        top_logprobs=3,
        frequency_penalty=0.1,
        extra_body={"block_size": 4},
    )
    (choice,), details = reply.choices, reply.usage.completion_tokens_details
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    for entry in choice.logprobs.content:
        assert (len(entry.top_logprobs), entry.top_logprobs[0].token) == (3, entry.token)
        assert 0.1 < sum(math.exp(other.logprob) for other in entry.top_logprobs) < 1.0001
    assert details.accepted_prediction_tokens > 0


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_completion_keeps_its_leading_space(client):
    reply = client.completions.create(model="x", prompt="One, two, three,", max_tokens=2)
    assert reply.choices[0].text.startswith(" four")
