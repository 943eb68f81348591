"""Histories whose images outgrow a request's body or the store, and clients that leave."""

import json
import threading
from base64 import b64encode

import pytest

from dflash2_mlx import load
from dflash2_mlx.images.reader import ImageReader
from dflash2_mlx.images.sources import DROPPED
from dflash2_mlx.images.vision import vision_of
from dflash2_mlx.server import intake, limits
from dflash2_mlx.server.app import serve_in_background
from dflash2_mlx.server.http.attachments import PartedJson
from dflash2_mlx.server.served import Served
from tests.server.process import wait_until
from tests.server.scripted import (
    CHAT,
    OLLAMA_CHAT,
    RESPONSES,
    ScriptedEngine,
    clients,
    raw_post,
    scripted_server,
)

from .seeing import data_url, encoded, noise, part
from .test_server import ROUTES, body, user

HEADER = "X-Dflash2-Images-Left-Out"


@pytest.fixture(scope="module")
def seeing(seeing_folder):
    """A scripted engine behind a real reader of images."""
    model, tokenizer, _ = load(seeing_folder(), False)
    engine, reader = ScriptedEngine(tokenizer, 8, False), ImageReader(vision_of(model))
    served = Served(engine, tokenizer, 100_000, images=reader)
    with serve_in_background(served) as url, clients(url) as server:
        server.engine = engine
        yield server


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """The body has room for two of `photo`, and the attachments for eight."""
    monkeypatch.setattr(limits, "BODY_BYTES", 25_000)
    monkeypatch.setattr(limits, "ATTACHED_BYTES", 85_000)
    monkeypatch.setattr(limits, "STORED_BYTES", 100_000)
    monkeypatch.setattr(limits, "STORED_ATTACHED_BYTES", 170_000)


def photo(seed):
    return data_url(noise(seed, 50, 50))


def history(route, images):
    """A turn with a call for each image, and the image in its result."""
    name = "input" if route == RESPONSES else "messages"
    turns = [turn for seed in range(images) for turn in body(route, photo(seed), True)[name]]
    return body(route, photo(0)) | {name: turns}


def left_out(response):
    assert response.status_code == 200, response.text
    return int(response.headers.get(HEADER, 0))


@pytest.mark.parametrize("route", ROUTES)
def test_the_oldest_images_of_a_large_body_go_in_steps(seeing, route):
    counts = [left_out(seeing.http.post(route, json=history(route, n))) for n in range(7, 14)]
    assert counts == [0, 0, 3, 3, 3, 6, 6]
    kept = [span.key for span in seeing.engine.jobs[-1].prompt.spans]
    assert len(kept) == 7 and kept[0] == seeing.engine.jobs[-7].prompt.spans[6].key


@pytest.mark.parametrize("route", ROUTES)
def test_a_server_that_reads_no_images_answers_any_number(route):
    with scripted_server(max_context=100_000) as server:
        assert left_out(server.http.post(route, json=history(route, 13))) == 13


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_bare_images_are_attachments_too(seeing, format):
    """As Ollama's clients send them. Those in Swift escape every slash."""
    options = {"quality": 100, "subsampling": 0, "lossless": True}
    images = [b64encode(encoded(noise(n, 60, 60), format, **options)).decode() for n in range(20)]
    turns = [{"role": "user", "content": "What?", "images": [image]} for image in images]
    sent = json.dumps({"messages": turns}).replace("/", "\\/")
    count = left_out(seeing.http.post(OLLAMA_CHAT, content=sent))
    assert 0 < count == 20 - len(seeing.engine.jobs[-1].prompt.spans) < 20


def test_the_ollama_package_shows_the_image_that_a_chat_completion_does(seeing):
    file = encoded(noise())
    seeing.http.post(CHAT, json={"messages": [user(part(file), "What?")]})
    seeing.ollama.chat("x", [{"role": "user", "content": "What?", "images": [file]}])
    seeing.ollama.generate("x", "What?", images=[file])
    first, *others = (job.prompt for job in seeing.engine.jobs[-3:])
    assert first.images and [prompt.key for prompt in others] == [first.key] * 2
    assert "vision" in seeing.ollama.show("x").capabilities


def test_an_image_beyond_all_room_is_refused_as_an_image(seeing):
    refused = seeing.http.post(
        "/v1/messages", json=body("/v1/messages", data_url(noise(0, 200, 200)))
    )
    assert refused.status_code == 400
    assert "Could not process image" in refused.text and "too many bytes" in refused.text


def test_a_stored_history_takes_any_number_and_holds_each_once(seeing):
    ids, counts = [None], []
    for seed in range(13):
        sent = body(RESPONSES, photo(seed)) | {"previous_response_id": ids[-1]}
        counts.append(left_out(response := seeing.http.post(RESPONSES, json=sent)))
        ids.append(response.json()["id"])
    assert counts == [0] * 9 + [3] * 3 + [6]
    assert seeing.http.get(f"{RESPONSES}/{ids[1]}").status_code == 200
    for seed in range(20, 25):
        left_out(seeing.http.post(RESPONSES, json=body(RESPONSES, photo(seed))))
    assert seeing.http.get(f"{RESPONSES}/{ids[2]}").status_code == 404


@pytest.mark.parametrize("chunk", [1, 7, 129, 5000, 10**6])
def test_only_attachments_are_dropped_wherever_chunks_end(chunk):
    url = f"data:image/png;base64,{'A' * 5000}"
    texts = {
        "content": url,
        "arguments": json.dumps({"url": url, "images": [f"/9j/4{'A' * 5000}"]}),
        "data": "f" * 64,
        "url": f'{url} and a "quote"',
    }

    def sent(*images):
        return texts | {"parts": [{"url": images[0]}, {"images": [images[1]]}, {"data": images[2]}]}

    text = json.dumps(sent(url, f"/9j/4{'A' * 5000}", "B" * 5000), indent=1).encode()
    parted = PartedJson(6000)
    for start in range(0, len(text), chunk):
        parted.add(text[start : start + chunk])
    assert json.loads(b"".join(parted.finish())) == sent(DROPPED, DROPPED, "B" * 5000)


def test_no_image_is_decoded_for_a_client_that_has_left(seeing, monkeypatch, caplog):
    from dflash2_mlx.images import pixels

    opened, leaves, decoded, has_left = pixels._opened, intake.leaves, [], threading.Event()

    async def watched(receive):
        await leaves(receive)
        has_left.set()

    def slow(data):
        decoded.append(data)
        has_left.wait(10)
        seeing.http.get("/health")  # the event loop has now passed the news on
        return opened(data)

    monkeypatch.setattr(intake, "leaves", watched)
    monkeypatch.setattr(pixels, "_opened", slow)
    sent = {"messages": [user(*(part(noise(seed)) for seed in range(50, 54)))]}
    with raw_post(seeing.url, CHAT, sent):
        wait_until(lambda: decoded)
    wait_until(lambda: "the client left" in caplog.text)
    assert len(decoded) == 1
