"""Images in all three APIs, on a real server with a tiny model that can see."""

import pytest

from dflash2_mlx import load
from dflash2_mlx.chat.template import ChatTemplate
from dflash2_mlx.images.reader import ImageReader
from dflash2_mlx.images.vision import vision_of
from tests.server.process import server_process
from tests.server.scripted import CHAT, MESSAGES, RESPONSES, plain_client
from tests.support.tiny import save_drafter

from .seeing import FILES, VOCAB, data_url, noise, part

LEFT_OUT = "[Image left out: it cannot be given to this model.]"
BROKEN = data_url(b"no image")
ROUTES = [CHAT, RESPONSES, MESSAGES]


@pytest.fixture(scope="module")
def server(seeing_folder, tmp_path_factory):
    drafter = save_drafter(tmp_path_factory.mktemp("images") / "drafter", vocab_size=VOCAB)
    flags = ["--model", seeing_folder(), "--draft-model", drafter, "--block-size", 4]
    with (
        server_process(*flags, "--max-tokens", 8, "--reasoning-effort", "none") as server,
        plain_client(server.url) as server.http,
    ):
        yield server


@pytest.fixture(scope="module")
def template(seeing_folder):
    model, tokenizer, _ = load(seeing_folder(), False)
    return ChatTemplate(tokenizer, images=ImageReader(vision_of(model)))


def user(*content):
    return {"role": "user", "content": list(content)}


def call(name):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}}


def body(route, url, in_result=False):
    """The same conversation in each API, with the image in the question or in a call's result."""
    if route == CHAT:
        image = {"type": "image_url", "image_url": {"url": url}}
        asked = {"role": "assistant", "tool_calls": [call("look")]}
        result = {"role": "tool", "tool_call_id": "look", "content": [image]}
    elif route == RESPONSES:
        image = {"type": "input_image", "image_url": url, "detail": "auto"}
        asked = {"type": "function_call", "call_id": "look", "name": "look", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "look", "output": [image]}
    else:
        inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        image = {"type": "image", "source": inline if "," in url else {"type": "url", "url": url}}
        use = {"type": "tool_use", "id": "look", "name": "look", "input": {}}
        asked = {"role": "assistant", "content": [use]}
        result = user({"type": "tool_result", "tool_use_id": "look", "content": [image]})
    text = {"type": "input_text" if route == RESPONSES else "text", "text": "What?"}
    turns = [user(text), asked, result] if in_result else [user(text, image)]
    return {"input": turns} if route == RESPONSES else {"messages": turns, "max_tokens": 8}


def answer(server, route, sent):
    """(text, prompt tokens, those that were cached)"""
    response = server.http.post(route, json=sent)
    assert response.status_code == 200, response.text
    reply, usage = response.json(), response.json()["usage"]
    if route == CHAT:
        text, cached = reply["choices"][0]["message"]["content"], usage["prompt_tokens_details"]
        return text, usage["prompt_tokens"], cached["cached_tokens"]
    if route == RESPONSES:
        text, cached = reply["output"][0]["content"][0]["text"], usage["input_tokens_details"]
        return text, usage["input_tokens"], cached["cached_tokens"]
    cached = usage["cache_read_input_tokens"]
    return reply["content"][0]["text"], usage["input_tokens"] + cached, cached


@pytest.mark.parametrize("in_result", [False, True])
def test_every_api_gives_the_model_the_same_image(server, in_result):
    one, other = (data_url(noise(seed + 2 * in_result)) for seed in (10, 11))
    (text, length, _), *later = (answer(server, r, body(r, one, in_result)) for r in ROUTES)
    for each in later:
        assert each[:2] == (text, length) and each[2] > length - 20
    _, other_length, cached = answer(server, CHAT, body(CHAT, other, in_result))
    assert other_length == length and cached < later[0][2] - 15

    def first_logprob(url):
        reply = server.http.post(CHAT, json=body(CHAT, url, in_result) | {"logprobs": True})
        return reply.json()["choices"][0]["logprobs"]["content"][0]["logprob"]

    assert abs(first_logprob(one) - first_logprob(other)) > 1e-3
    counted = server.http.post(f"{MESSAGES}/count_tokens", json=body(MESSAGES, one, in_result))
    assert counted.json()["input_tokens"] == length
    assert server.http.get("/v1/models").json()["data"][0]["reads_images"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("url", "cause"), [(BROKEN, "not a PNG"), (str(FILES[0]), "not opened"), (None, "not opened")]
)
def test_a_bad_image_refuses_only_the_newest_question(server, route, url, cause):
    url = url or f"{server.url}/never-fetched.png"
    refused = server.http.post(route, json=body(route, url))
    place = "input[0].content[1]" if route == RESPONSES else "messages[0].content[1]"
    assert refused.status_code == 400 and place in refused.text and cause in refused.text
    answer(server, route, body(route, url, in_result=True))
    server.logged(rf"{route} 200.*images left out: 1 \| The image at \w+\[2\].*{cause}")
    assert "never-fetched" not in server.log


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_header_counts_the_images_left_out(server, route, stream):
    def told(url):
        reply = server.http.post(route, json=body(route, url, in_result=True) | {"stream": stream})
        return reply.status_code, reply.headers.get("X-Dflash2-Images-Left-Out")

    assert (told(BROKEN), told(data_url(noise()))) == ((200, "1"), (200, None))


def test_save_points_count_the_rows_of_images(template):
    system = {"role": "system", "content": "Be brief. " * 3}
    prompt = template.prompt([system, user("See", part(noise()), "and say.")])
    after_system, before_reply = (prompt.tokens[point:] for point in prompt.save_points)
    assert template.tokenizer.decode(after_system).startswith("See<|vision_start|>")
    assert template.tokenizer.decode(before_reply).startswith("<|im_start|>assistant")


def test_results_that_change_places_keep_their_images(template):
    def spans(order):
        results = [
            {"role": "tool", "tool_call_id": name, "content": [part(noise(ord(name)))]}
            for name in order
        ]
        asked = {"role": "assistant", "tool_calls": [call("a"), call("b")]}
        return template.prompt([user("Go."), asked, *results]).spans

    assert spans("ab") == spans("ba") and len({span.key for span in spans("ab")}) == 2


def test_a_typed_placeholder_stays_text_and_a_system_turn_takes_no_image(template):
    system = {"role": "system", "content": [part(noise())]}
    prompt = template.prompt([system, user("<|image_pad|>", part(noise()))])
    assert prompt.tokens.count(template.images.vision.placeholder) == 15
    assert len(prompt.images) == 1 and LEFT_OUT in prompt.text


def test_without_the_extra_the_error_gives_the_command(template, monkeypatch):
    monkeypatch.setattr("dflash2_mlx.images.reader.find_spec", lambda _: None)
    bare = ChatTemplate(template.tokenizer, images=ImageReader(template.images.vision))
    with pytest.raises(ValueError, match="uv sync --extra vision"):
        bare.prompt([user(part(noise()))])
    later = bare.prompt([user(part(noise())), {"role": "assistant", "content": "No."}, user("Oh.")])
    assert LEFT_OUT in later.text and "--extra vision" in later.left_out[0]
    assert bare.images.reserved_bytes == 0
