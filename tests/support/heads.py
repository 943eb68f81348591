"""An MTP head in each of the layouts that are published."""

import json
import shutil

import mlx.core as mx

from tests.support import DATA, edit_json

REFERENCE = DATA / "mtp"


def tensors_in(folder, name="model.safetensors"):
    mx.eval(tensors := mx.load(str(folder / name)))
    return tensors


def as_qwens(tensors, prefix="mtp.", minus=1):
    return {prefix + name: x - minus if "norm" in name else x for name, x in tensors.items()}


def beside(target, folder, tensors, name="mtp.safetensors", **config):
    """As in MTPLX's packs."""
    shutil.copytree(target, folder)
    (folder / name).parent.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / name), tensors)
    edit_json(folder / "config.json", **config)
    return folder


def in_shards(target, folder, tensors):
    """As Qwen publishes it: the last shard has the head, and some of the model."""
    shutil.copytree(target, folder, ignore=shutil.ignore_patterns("model.safetensors"))
    first = tensors_in(target)
    shards = {"model-00001-of-00002.safetensors": first}
    shards["model-00002-of-00002.safetensors"] = tensors | dict([first.popitem()])
    for name, shard in shards.items():
        mx.save_safetensors(str(folder / name), shard)
    index = {"weight_map": {key: name for name, shard in shards.items() for key in shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
