"""Long histories of images: which stay, at what detail, and how often they are decoded."""

import json
import shutil
import threading
from concurrent.futures import Future
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx import load
from dflash2_mlx.chat.template import ChatTemplate
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.errors import UnusableMedia
from dflash2_mlx.images.layout import PlacedImage
from dflash2_mlx.images.reader import ImageReader
from dflash2_mlx.images.vision import vision_of
from dflash2_mlx.loading.capacity import Capacity
from dflash2_mlx.target.options import CacheOptions
from tests.engine.running import Recorded, running

from .seeing import FILES, REFERENCE, encoded, noise, part
from .test_disk import job_for
from .test_reference import IMAGE, REPLY, prompt_of
from .test_server import LEFT_OUT, call, user

OK = {"role": "assistant", "content": "ok"}


@pytest.fixture(scope="module")
def pair(seeing_folder):
    """A token is 8 by 8 pixels, and the checkpoint's limit is 4,096 tokens."""
    return load(seeing_folder("muse_glimmer"), False)[:2]


@pytest.fixture
def template(pair):
    return lambda context=None, pixels=None: ChatTemplate(
        pair[1], max_context=context, images=ImageReader(vision_of(pair[0]), pixels)
    )


@pytest.fixture
def decodings(vision_extra, monkeypatch):
    """The thread of each decoding of a file."""
    from dflash2_mlx.images import pixels

    real, threads = pixels._opened, []
    monkeypatch.setattr(
        pixels, "_opened", lambda data: threads.append(threading.current_thread()) or real(data)
    )
    return threads


def square(seed, side, detail=None):
    """A part of `side` by `side` tokens."""
    image = part(noise(seed, 8, 8).resize((8 * side, 8 * side)))
    return image | {"image_url": image["image_url"] | {"detail": detail}}


def sizes(prompt):
    return [placed.image.tokens for placed in prompt.images]


def session(template, turns):
    """Each turn's prompt, and how many did not begin with the one before."""
    history, prompts, misses = [], [], 0
    for seed in range(turns):
        prompt = template.prompt(history := [*history, user(square(seed, 14))])
        if prompts:
            point = prompts[-1].save_points[-1]
            misses += prompt.key[:point] != prompts[-1].key[:point]
        prompts.append(prompt)
        history.append(OK)
    newest = [prompt.spans[-1].key for prompt in prompts]
    assert len(set(newest)) == turns
    for turn, prompt in enumerate(prompts):
        assert [span.key for span in prompt.spans] == newest[len(prompt.left_out) : turn + 1]
        assert prompt.text.count(LEFT_OUT) == len(prompt.left_out)
    return prompts, misses


def test_of_too_many_the_oldest_go_in_steps_and_each_is_decoded_once(
    template, monkeypatch, decodings
):
    monkeypatch.setattr("dflash2_mlx.chat.images.MAX_IMAGES", 6)
    monkeypatch.setattr("dflash2_mlx.chat.images.IMAGES_A_STEP", 3)
    prompts, misses = session(template(), 12)
    assert [len(prompt.left_out) for prompt in prompts] == [0] * 6 + [3] * 3 + [6] * 3
    assert (misses, len(decodings)) == (2, 12)
    assert len(template().prompt([user(*(square(n, 1) for n in range(7)))]).images) == 7


def test_a_full_context_loses_its_oldest_images_in_steps(template):
    prompts, misses = session(template(6000), 30)
    assert all(len(prompt.tokens) <= 6000 - 750 for prompt in prompts)
    assert len(prompts[-1].images) > 10 and 0 < misses <= len(prompts[-1].left_out) / 3


def test_images_that_alone_exceed_the_context_are_refused_only_from_a_user(template):
    images = [square(seed, 20) for seed in range(4)]
    with pytest.raises(UnusableMedia, match=r"content\[3\].*context holds 1,500"):
        template(1500).prompt([user(*images)])
    asked = {"role": "assistant", "tool_calls": [call("look")]}
    result = {"role": "tool", "tool_call_id": "look", "content": images}
    prompt = template(1500).prompt([user("Go."), asked, result])
    assert len(prompt.tokens) < 1500 and prompt.images and "content[0]" in prompt.left_out[0]


def test_the_last_image_gives_way_only_to_text_that_would_not_fit(template):
    def after(letters):
        prompt = template(2000).prompt([user(square(0, 30)), OK, user("a" * letters)])
        return len(prompt.tokens), len(prompt.images)

    free = 2000 - after(1)[0]
    assert after(free - 20)[1] == 1
    length, images = after(free + 20)
    assert length < 2000 and not images


@pytest.mark.parametrize(
    ("detail", "tokens"), [("low", 256), (None, 1521), ("high", 2500), ("original", 2500)]
)
def test_the_detail_sets_the_size(template, detail, tokens):
    chat = square(0, 50, detail)
    responses = {"type": "input_image", "image_url": chat["image_url"]["url"], "detail": detail}
    assert sizes(template().prompt([user(chat, responses)])) == [tokens] * 2


def test_high_detail_ends_at_the_flag_the_context_and_the_memory(template, pair):
    asked = [user(square(0, 50, "high"))]
    assert sizes(template(pixels=64 * 100).prompt(asked)) == [100]
    assert sizes(template(2600).prompt(asked)) == [1521]

    def within(working_set):
        made = template()
        options = {"working_set": working_set, "image_bytes": made.images.reserved_bytes}
        capacity = Capacity.of(pair[0], None, 64, CacheOptions(), **options)
        made.images.limit_detail(capacity.spare_bytes)
        return sizes(made.prompt(asked))[0]

    assert 1521 <= within(10**8) < within(10**10) == 2500


@pytest.mark.parametrize("size", [(40, 24), (333, 217), (11, 2200), (3, 3)], ids=str)
@pytest.mark.parametrize("name", ["qwen3_5", "muse_glimmer"])
def test_scaling_first_gives_the_processors_own_patches(seeing_folder, name, size):
    vision, image = vision_of(load(seeing_folder(name), False)[0]), noise(0, *size)
    ours = ImageReader(vision, 10**9).read("here", image).patches().result()
    for key, expected in vision.family._processor([image]).items():
        assert np.array_equal(ours[key], expected)


@pytest.mark.parametrize(("room", "times"), [(10**6, 1), (0, 2)])
def test_the_engines_thread_never_decodes(reference, cases, decodings, monkeypatch, room, times):
    monkeypatch.setattr("dflash2_mlx.images.decoded._SCALED_BYTES", room)
    with running(lambda: Decoder(load(REFERENCE / "model", False)[0])) as engine:
        reply = job_for(prompt_of(reference), max_tokens=REPLY).on(engine)
    assert reply.tokens == cases["reply"].tolist()
    assert [thread.name for thread in decodings] == ["images_0"] * times * len(FILES)


def test_other_replies_go_on_while_an_image_is_decoded(reference):
    prompt, late = prompt_of(reference, [noise()], f"{IMAGE}?"), Future()
    ((span, image),) = prompt.images
    waiting = job_for(
        replace(prompt, images=(PlacedImage(span, replace(image, patches=lambda: late)),))
    )
    with running(lambda: Decoder(load(REFERENCE / "model", False)[0])) as engine:
        engine.submit([waiting.job])
        try:
            assert Recorded([1, 2, 3], max_tokens=5).on(engine).tokens and not waiting.tokens
        finally:
            late.set_result(image.patches().result())


def test_nothing_is_decoded_once_it_is_not_wanted(template, decodings):
    def check_wanted():
        if decodings:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        template().prompt([user(square(0, 2), square(1, 2))], check_wanted=check_wanted)
    assert len(decodings) == 1


def test_an_image_has_another_key_once_its_file_gives_other_pixels(reference, monkeypatch):
    def key():
        return ImageReader(vision_of(reference[0])).read("here", encoded(noise())).key

    before = key()
    monkeypatch.setattr("dflash2_mlx.images.reader._PIXELS_VERSION", 1)
    assert key() != before


@pytest.mark.parametrize("side", ["optiq_vision.safetensors", "optiq/vision.safetensors"])
def test_a_tower_that_only_the_index_names(vision_extra, cases, hub, tmp_path, side):
    folder = shutil.copytree(REFERENCE / "model", tmp_path / "model")
    weights = mx.load(str(REFERENCE / "model" / "model.safetensors"))
    files = {name: side if "vis" in name else "model.safetensors" for name in weights}
    (folder / "optiq").mkdir()
    for file in set(files.values()):
        own = {name: weight for name, weight in weights.items() if files[name] == file}
        mx.save_safetensors(str(folder / file), own, {"format": "mlx"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    hub.repositories["some/model"] = folder
    with running(lambda: Decoder(load("some/model", False)[0])) as engine:
        reply = job_for(prompt_of(load(folder, False)[:2]), max_tokens=REPLY).on(engine)
    assert reply.tokens == cases["reply"].tolist()
