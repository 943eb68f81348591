"""Tiny checkpoints that can see, and images for them."""

import base64
import json
from importlib import import_module
from io import BytesIO

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from tests.support import DATA
from tests.support.formats import FAMILIES, family_tokenizer
from tests.support.tiny import randomize, target_config

REFERENCE = DATA / "images"
FILES = [REFERENCE / "image0.png", REFERENCE / "image1.png"]
VOCAB = 272
_MARKERS = {
    "qwen": ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
    "muse": ("<|patch|>", "<|video|>", "<|image_start|>", "<|image_end|>"),
}
_MUSE_TOWER = {
    "patch_size": 4,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "pos_emb_height": 4,
    "pos_emb_width": 4,
}


def save_seeing(folder, family, **changes):
    """Random weights in mlx-vlm's own model, with patches of 4 pixels."""
    from mlx_vlm.utils import update_module_configs

    kind = "muse" if family == "muse_glimmer" else "qwen"
    plain = FAMILIES[kind]
    tokenizer = family_tokenizer(plain._replace(special=plain.special + _MARKERS[kind]))
    tokenizer.save_pretrained(folder)
    image, video, start, end = tokenizer.convert_tokens_to_ids(list(_MARKERS[kind]))
    text = target_config(family, vocab_size=VOCAB, **changes)
    config = {"model_type": family, "text_config": text, "eos_token_id": tokenizer.eos_token_id}
    config |= {"image_token_id": image, "video_token_id": video}
    if kind == "muse":
        text["rope_parameters"] = {"rope_theta": 100.0, "rope_type": "default"}
        text["layer_rope_theta"] = [100.0, 0] * (text["num_hidden_layers"] // 2)
        config |= {"vision_config": _MUSE_TOWER, "out_hidden_size": 128}
        config |= {"projector_hidden_size": 64}
        (folder / "processor_config.json").write_text('{"image_processor": {"patch_size": 4}}')
    else:
        published = json.loads((REFERENCE / "model" / "config.json").read_text())
        text |= {key: published["text_config"][key] for key in ("rope_parameters", "head_dim")}
        config |= {"vision_config": published["vision_config"] | {"model_type": family}}
        config |= {"vision_start_token_id": start, "vision_end_token_id": end}
        processor = REFERENCE / "model" / "preprocessor_config.json"
        (folder / processor.name).write_text(processor.read_text())
    (folder / "config.json").write_text(json.dumps(config))

    code = import_module(f"mlx_vlm.models.{family}")
    parsed = code.ModelConfig.from_dict(config)
    model = randomize(code.Model(update_module_configs(parsed, code, config, ["text", "vision"])))
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return folder


def noise(seed=0, width=40, height=24):
    from PIL import Image

    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    )


def encoded(image, format="PNG", **options):
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def data_url(data):
    data = data if isinstance(data, bytes) else encoded(data)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def part(data):
    """An image in a chat request."""
    return {"type": "image_url", "image_url": {"url": data_url(data)}}
