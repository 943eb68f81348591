"""The commands, the Python function's refusals, and what images cost when none is used."""

import gc
import shutil
import subprocess
import sys
import weakref
from threading import current_thread

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.models.cache import make_prompt_cache

from dflash2_mlx import DFlashError, generate, load
from dflash2_mlx.agents.setup import Server, setup_for
from dflash2_mlx.images.reader import ImageReader
from dflash2_mlx.images.vision import vision_of
from dflash2_mlx.loading.capacity import Capacity
from dflash2_mlx.target.options import CacheOptions
from tests.server.assembled import served_with
from tests.support import edit_json

from .seeing import FILES, REFERENCE, noise
from .test_reference import IMAGE, TEXT, prompt_of


def test_generate_gives_the_recorded_reply(dflash2, reference, cases):
    flags = ["--model", REFERENCE / "model", "-m", 12, "--verbose", "false"]
    code, out, _ = dflash2("generate", *flags, "--prompt", TEXT, "--image", *FILES)
    assert code == 0 and out.strip() == reference[1].decode(cases["reply"].tolist()).strip()


def test_chat_sends_its_images_with_the_first_message_alone(dflash2, seeing_folder, monkeypatch):
    from dflash2_mlx.decoding.decoder import Decoder

    real, prompts, cached = Decoder.start, [], []

    def start(decoder, prefix, prompt, settings):
        prompts.append(prompt)
        cached.append(len(prefix.tokens))
        return real(decoder, prefix, prompt, settings)

    monkeypatch.setattr(Decoder, "start", start)
    flags = ["--model", seeing_folder(), "-m", 3, "--image", FILES[0], "--image", FILES[1]]
    assert dflash2("chat", *flags, stdin=b"What?\nAnd?\n")[0] == 0
    assert dflash2("generate", *flags, "--prompt", "What?")[0] == 0
    first, second, alone = prompts
    assert len(first.images) == 2 and first.spans == second.spans and first.key == alone.key
    assert cached[1] > first.spans[-1].stop


@pytest.mark.parametrize("command", [["generate", "--prompt", "What?"], ["chat"]])
def test_the_commands_refusals(dflash2, seeing_folder, target_folder, command):
    def refusal(folder, *flags):
        code, _, error = dflash2(*command, "--model", folder, *flags)
        assert code != 0 and "Traceback" not in error
        return error

    assert f"{__file__} cannot be used" in refusal(seeing_folder(), "--image", __file__)
    assert "takes text, not images" in refusal(target_folder, "--image", FILES[0])
    assert "no use without --image" in refusal(seeing_folder(), "--max-image-pixels", 5)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (TEXT, {"images": FILES[:1]}, "2 image placeholders"),
        ("<|image_pad|>", {"images": FILES[:1]}, "ends inside an image"),
        (TEXT, {"images": str(FILES[0])}, "must be a list"),
        (TEXT, {"images": [FILES[0], 3]}, r"images\[1\] must be a path"),
        (TEXT, {"images": ["absent.png"]}, "absent.png cannot be read"),
        (TEXT, {"images": FILES, "max_image_pixels": -1}, "max_image_pixels must be"),
    ],
)
def test_the_functions_refusals(reference, prompt, options, cause):
    with pytest.raises(DFlashError, match=cause):
        generate(*reference, prompt, **options)


def test_a_callers_cache_is_refused_where_images_move_positions(reference):
    with pytest.raises(DFlashError, match="prompt_cache cannot"):
        generate(*reference, TEXT, images=FILES, prompt_cache=make_prompt_cache(reference[0]))


def test_a_conversion_without_its_tower_or_with_a_wrong_one(vision_extra, tmp_path):
    folder = shutil.copytree(REFERENCE / "model", tmp_path / "model")
    edit_json(folder / "config.json", vision_config={"patch_size": 4, "depth": 2})
    model, tokenizer, _ = load(folder, False)
    with pytest.raises(DFlashError, match="cannot load the vision tower"):
        generate(model, tokenizer, f"{IMAGE}?", images=[noise()])
    assert ImageReader(vision_of(model)).fault  # so a server leaves later images out

    weights = mx.load(str(REFERENCE / "model" / "model.safetensors"))
    text = {name: weight for name, weight in weights.items() if "vis" not in name}
    mx.save_safetensors(str(folder / "model.safetensors"), text)
    with pytest.raises(DFlashError, match="takes text, not images"):
        generate(*load(folder, False)[:2], f"{IMAGE}?", images=[noise()])


def test_the_decoding_thread_keeps_no_state_in_mlx(reference, monkeypatch):
    """With any, a process that has read an image sometimes aborts as it exits."""
    cleared = []
    monkeypatch.setattr(mx, "clear_streams", lambda: cleared.append(current_thread().name))
    ImageReader(vision_of(reference[0])).read("here", noise()).patches().result()
    assert cleared == ["images_0"] * 2


def test_the_tower_counts_in_the_memory_plan(reference):
    model, vision = reference[0], vision_of(reference[0])
    weights = mx.load(str(REFERENCE / "model" / "model.safetensors"))
    assert vision.bytes_for(0) == sum(w.nbytes for name, w in weights.items() if "vis" in name) > 0

    def context(max_pixels):
        reserved = ImageReader(vision, max_pixels).reserved_bytes
        options = {"working_set": 10**8, "image_bytes": reserved}
        return Capacity.of(model, None, None, CacheOptions(), **options).max_context

    assert context(None) < context(64) <= context(0)


def test_serve_plans_for_the_tower(seeing_folder, monkeypatch, probed_once):
    real, reserved = Capacity.of, []
    monkeypatch.setattr(
        Capacity,
        "of",
        lambda *a, **named: reserved.append(named["image_bytes"]) or real(*a, **named),
    )
    served = served_with("--model", str(seeing_folder()))
    assert reserved[0] == served.template.images.reserved_bytes > 0


def test_by_default_a_large_image_takes_about_1500_tokens(seeing_folder):
    reader = ImageReader(vision_of(load(seeing_folder("muse_glimmer"), False)[0]))
    image = reader.read("here", noise(0, 800, 600))
    assert 1400 < image.height * image.width <= 1536


def test_only_the_latest_outputs_of_the_tower_are_kept(reference):
    vision = vision_of(reference[0])
    for seed in range(9):
        vision.rows(prompt_of(reference, [noise(seed, 8, 8)], f"{IMAGE}?").images, 0, 3)
    assert len(vision._features) == 8


@pytest.mark.parametrize("agent", ["pi", "opencode"])
def test_agents_are_told_whether_to_send_images(agent, tmp_path):
    for reads_images in (False, True):
        server = Server("localhost", "http://localhost:1", None, 4096, [], None, reads_images)
        assert ('"image"' in str(setup_for(agent, server, tmp_path, {}))) == reads_images


def test_text_alone_imports_no_mlx_vlm():
    script = f"""
import sys
from dflash2_mlx.cli import main
from dflash2_mlx.server import assembly
assert not main.main(["generate", "--model", {str(REFERENCE / "model")!r}, "-p", "Hi", "-m", "2"])
assert "mlx_vlm" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_the_tower_is_kept_beside_the_model_and_goes_with_it(seeing_folder):
    model = load(folder := seeing_folder("qwen3_5"), False)[0]
    assert vars(model).keys() == vars(mlx_lm.load(str(folder))[0]).keys()
    vision = weakref.ref(vision_of(model))
    del model
    gc.collect()
    assert vision() is None
