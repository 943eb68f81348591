"""A tiny target that a tiny drafter can learn: it recites the alphabet, over and over."""

import json
from string import ascii_uppercase as LETTERS

import mlx.core as mx

from dflash2_mlx.config import ModelConfig
from dflash2_mlx.loaded import load_model
from tests.support.tiny import save_drafter, save_target, tiny_tokenizer

SIZES = {"num_hidden_layers": 2}
TAPS = {"num_target_layers": 2, "target_layer_ids": [0, 1]}
TAPS |= {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}


def ids_of(text):
    return tiny_tokenizer().encode(text, add_special_tokens=False)


def letters(start, count, step=1):
    return "".join(LETTERS[(start + step * index) % 26] for index in range(count))


def save_counting_target(folder, step=1):
    path = save_target(folder, "qwen3", **SIZES) / "model.safetensors"
    weights = mx.load(str(path))
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] = weights[name] / 20  # so that a row is mostly its own token
    embedding = weights["model.embed_tokens.weight"] = 8 * weights["model.embed_tokens.weight"]
    weights["lm_head.weight"] = weights["lm_head.weight"] / 10
    own, following = (mx.array(ids_of(letters(start, 26))) for start in (0, step))
    weights["lm_head.weight"][following] = embedding[own] / 4
    mx.eval(weights)
    mx.save_safetensors(str(path), weights)
    return folder


def save_pair(folder, **changes):
    """The flags that load it."""
    target, drafter = save_counting_target(folder / "target"), folder / "drafter"
    return ["--model", target, "--draft-model", save_drafter(drafter, **TAPS | changes)]


def loaded(flags, **config):
    config = {"model": str(flags[1]), "draft_model": str(flags[3])} | config
    return load_model(ModelConfig(**config), lambda _: None)


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def write_texts(path):
    """Too short for a reply to come round to letters that it could copy."""
    texts = (letters(start, length) for start in range(26) for length in (23, 25))
    return write_lines(path, [{"text": text} for text in texts])
