"""`/v1/completions`, over a scripted engine."""

import pytest

from .scripted import COMPLETIONS, events_of, refusal_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on this route


def complete(server, text, **fields):
    server.engine.reply = text
    return server.client.completions.create(model="x", **fields)


def test_a_completion_is_the_bare_text_with_its_leading_space(scripted):
    (choice,) = complete(scripted, " a <think>b</think> \n", prompt="Say").choices
    assert (choice.text, choice.finish_reason) == (" a <think>b</think> \n", "stop")
    assert scripted.engine.jobs[0].prompt.tokens == scripted.engine.tokenizer.encode("Say")


@pytest.mark.parametrize("as_ids", [False, True])
def test_several_prompts_are_echoed_in_order(scripted, as_ids):
    prompts = [scripted.engine.tokenizer.encode(p) if as_ids else p for p in ("one", "three")]
    reply = complete(scripted, "!", prompt=prompts, n=2, echo=True)
    assert [(c.index, c.text) for c in reply.choices] == list(
        enumerate(["one!", "one!", "three!", "three!"])
    )
    assert (reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (8, 2)


def test_legacy_logprobs(scripted):
    logprobs = complete(scripted, "aéb", prompt="12", logprobs=0).choices[0].logprobs
    assert logprobs.tokens == ["a", "bytes:\\xc3", "bytes:\\xa9", "b"]
    assert logprobs.text_offset == [2, 3, 3, 4]
    assert logprobs.token_logprobs == [-0.5] * 4
    assert logprobs.top_logprobs[0] == {"a": -0.5}


def test_a_stream_adds_up_to_the_whole(scripted):
    scripted.engine.reply = " one two three"
    body = {"prompt": "Count:", "echo": True, "max_tokens": 8, "stream": True}
    response = scripted.http.post(COMPLETIONS, json=body)
    choices = [event["choices"][0] for event in events_of(response)]
    assert "".join(choice["text"] for choice in choices) == "Count: one two"
    assert [choice["finish_reason"] for choice in choices[-2:]] == [None, "length"]
    assert response.text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"prompt": ""}, "invalid_value"),
        ({"prompt": []}, "invalid_value"),
        ({"prompt": [1, 10**30]}, "invalid_value"),
        ({"prompt": [-1]}, "invalid_value"),
        ({"prompt": [1, "a"]}, "invalid_value"),
        ({"prompt": ["a"] * 64, "n": 2}, "invalid_value"),
        ({"prompt": [1] * 4096}, "context_length_exceeded"),
        ({"suffix": "end"}, "unsupported_parameter"),
        ({"best_of": 2}, "unsupported_parameter"),
        ({"echo": True, "logprobs": 1}, "unsupported_parameter"),
    ],
)
def test_refused(scripted, fields, code):
    response = scripted.http.post(COMPLETIONS, json={"prompt": "a", "stream": True} | fields)
    assert refusal_of(response) == (400, code)
    assert not scripted.engine.jobs
