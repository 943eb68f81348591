"""Each family through its real chat template, against mlx-vlm's own processor and forward pass."""

import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx import load, stream_generate
from dflash2_mlx.chat.template import ChatTemplate
from dflash2_mlx.images.reader import ImageReader
from dflash2_mlx.images.vision import vision_of
from dflash2_mlx.sampling.acceptance import normalised
from tests.support.scripted import Scripted, assert_same_reply, tokens_of
from tests.support.tiny import tiny_drafter

from .seeing import VOCAB, noise, part


def question(first, second):
    return [{"role": "user", "content": [first, {"type": "text", "text": "or"}, second]}]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "muse_glimmer"])
def test_a_reply_equals_mlx_vlms(seeing_folder, family):
    import mlx_vlm

    folder, images = seeing_folder(family), [noise(0), noise(1, 16, 32)]
    model, tokenizer, _ = load(folder, False)
    tokenizer.eos_token_ids = set()
    messages = question({"type": "image"}, {"type": "image"})
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    plain = list(stream_generate(model, tokenizer, text, 10, images=images, prefill_step_size=50))

    theirs, processor = mlx_vlm.load(str(folder))
    inputs = processor(text=[text], images=images, add_special_tokens=False)
    tokens = np.array(inputs["input_ids"])[0].tolist()
    whole = tokens + tokens_of(plain)
    pixels, grid = (mx.array(inputs[name]) for name in ("pixel_values", "image_grid_thw"))
    logits = theirs(mx.array([whole[:-1]]), pixels, image_grid_thw=grid).logits[0, -10:]
    got = mx.stack([each.logprobs for each in plain])
    np.testing.assert_allclose(got, normalised(logits), rtol=0, atol=1e-4)

    template = ChatTemplate(tokenizer, images=ImageReader(vision_of(model)))
    assert template.prompt(question(*map(part, images))).tokens == tokens

    scripted = Scripted(model, tiny_drafter(vocab_size=VOCAB))
    options = scripted.follow(whole, block_size=9, proposal="tree")
    assert_same_reply(
        list(stream_generate(model, tokenizer, text, 10, images=images, **options)), plain
    )
    assert any(outcome.branches for outcome in scripted.outcomes)


@pytest.mark.parametrize("family", ["qwen3_5", "muse_glimmer"])
def test_a_quantized_checkpoint_in_16_bits(seeing_folder, tmp_path, family):
    from mlx_vlm.convert import convert

    folder = seeing_folder(family)
    convert(str(folder), str(tmp_path / "small"), True, 32, 8, dtype="bfloat16")

    def logprobs(folder, seed, **options):
        model, tokenizer, _ = load(folder, False)
        prompt = [vision_of(model).placeholder, 5]
        replies = stream_generate(model, tokenizer, prompt, 1, images=[noise(seed)], **options)
        return next(replies).logprobs

    exact, caching = logprobs(folder, 0), {"kv_bits": 8, "quantized_kv_start": 0}
    rounded = logprobs(tmp_path / "small", 0, **caching if family == "qwen3_5" else {})
    assert mx.abs(rounded - exact).max() < mx.abs(logprobs(folder, 1) - exact).max() / 4
