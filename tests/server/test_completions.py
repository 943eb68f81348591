"""`/v1/completions`, over a scripted engine."""

import re

import pytest

from dflash2_mlx.chat.infill import infill_of
from tests.support.formats import Family

from .scripted import CHAT, COMPLETIONS, HELLO, events_of, refusal_of, scripted_server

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
    ("text", "end"),
    [
        ("<|fim_prefix|>a = <|fim_suffix|> + 1<|fim_middle|>", "<|fim_pad|>"),
        ("<|fim_prefix|>a = <|fim_suffix|> + 1<|fim_middle|>", "<|file_separator|>"),
        ("<fim_prefix>a = <fim_suffix> + 1<fim_middle>", "<file_sep>"),
        ("<｜fim▁begin｜>a = <｜fim▁hole｜> + 1<｜fim▁end｜>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
        ("[SUFFIX] + 1[PREFIX]a = ", "</s>"),
    ],
)
def test_each_familys_markers_for_a_middle(text, end):
    markers = [*re.findall(r"<.+?>|\[.+?\]", text), end]
    added = {name: token for token, name in enumerate([*markers, "<other>"])}
    infill = infill_of(added)
    assert (infill.text("a = ", " + 1"), infill.end_tokens) == (text, set(range(len(markers))))
    del added[markers[0]]
    assert infill_of(added) is None


def test_a_suffix_is_written_in_the_markers_that_the_tokenizer_has():
    markers = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
    with scripted_server(Family(added=markers)) as server:
        reply = complete(server, "b", prompt="a = ", suffix=" + 1", echo=True)
        complete(server, "b", prompt="a = ", suffix="")
        ids = server.http.post(COMPLETIONS, json={"prompt": [1], "suffix": "a"})
        chat = server.http.post(CHAT, json={"messages": HELLO, "suffix": "a"})
    (filling, plain), tokenizer = server.engine.jobs, server.engine.tokenizer
    assert reply.choices[0].text == "a = b"
    assert tokenizer.decode(filling.prompt.tokens) == "{}a = {} + 1{}".format(*markers)
    assert tokenizer.decode(plain.prompt.tokens) == "a = "
    ends = set(tokenizer.convert_tokens_to_ids(list(markers)))
    assert filling.settings.end_tokens == plain.settings.end_tokens | ends
    assert not plain.settings.end_tokens & ends
    assert refusal_of(ids) == (400, "invalid_value")
    assert refusal_of(chat) == (400, "unsupported_parameter")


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
