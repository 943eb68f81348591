"""A drafter in z-lab's layout, written again as others publish it."""

import json

import gguf
import mlx.core as mx
import numpy as np

_GGUF_NAMES = [
    ("layers.", "blk."),
    ("self_attn.o_proj", "attn_output"),
    *((f"self_attn.{x}_proj", f"attn_{x}") for x in "qkv"),
    *((f"self_attn.{x}_norm", f"attn_{x}_norm") for x in "qk"),
    *((f"mlp.{x}_proj", f"ffn_{x}") for x in ("gate", "up", "down")),
    ("self_attn.g_proj", "attn_gate"),
    ("self_attn.attention_sink_bias", "attn_sinks.weight"),
    ("embed_tokens", "token_embd"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("attention_conv.", "attn_conv_"),
    ("mlp_conv.", "ffn_conv_"),
    ("base_kernel", "base"),
    ("kernel_projection", "proj"),
    ("hidden_norm", "enc.output_norm"),
    ("candidate_selector.", "selector_"),
    ("hidden_projection", "hidden"),
    ("_codebook", ".weight"),
]


def read(folder):
    tensors = mx.load(str(folder / "model.safetensors"))
    mx.eval(tensors)
    return json.loads((folder / "config.json").read_text()), tensors


def write(folder, config, tensors, shards=1, index=False):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    weight_map = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        part = {name: array for name, array in tensors.items() if weight_map[name] == file}
        mx.save_safetensors(str(folder / file), part)
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def quantized(tensors, linear_bits=lambda _: 4, codebook_bits=None, suffix=""):
    result = {}
    for name, array in tensors.items():
        module, is_codebook = name.removesuffix(".weight"), name.endswith("codebook")
        bits = codebook_bits if is_codebook else array.ndim == 2 and linear_bits(name)
        name += suffix * is_codebook
        if bits:
            names = (name, f"{module}.scales", f"{module}.biases")
            result |= zip(names, mx.quantize(array, bits=bits), strict=True)
        else:
            result[name] = array
    return result


def older_keys(config):
    """`block_size` at the top, `rope_theta`, and the window as `use_swa`."""
    config = dict(config, dflash_config=dict(config["dflash_config"], use_swa=True))
    config["block_size"] = config["dflash_config"].pop("block_size")
    config["dflash_config"]["swa_window_size"] = config.pop("sliding_window")
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    del config["layer_types"], config["num_target_layers"]
    return config | {"rope_scaling": None}


def speculators(config, **changes):
    layers, top = dict(config), dict(config["dflash_config"])
    for key in ("dflash_config", "is_causal", "num_target_layers"):
        del layers[key]
    top |= {
        "speculators_model_type": "dflash2" if top.get("selector_rank") else "dflash",
        "architectures": layers.pop("architectures"),
        "aux_hidden_state_layer_ids": [index + 1 for index in top.pop("target_layer_ids")],
        "draft_vocab_size": config["vocab_size"],
        "sliding_window_non_causal": True,
        "transformer_layer_config": layers,
    }
    return top | changes


def meta(config, tensors):
    """For a DFlash 1 drafter."""
    dropped = ("dflash_config", "is_causal", "num_target_layers", "vocab_size")
    flat = {key: value for key, value in config.items() if key not in dropped}
    flat |= config["dflash_config"]
    flat |= {"architectures": ["MuseGlimmerAssistantModel"], "model_type": "muse_glimmer_assistant"}
    names = {
        "fc.weight": "encoder.fc.weight",
        "hidden_norm.weight": "encoder.output_norm_enc.weight",
    }
    return flat, {names.get(name, name): array for name, array in tensors.items()}


def write_gguf(path, config, tensors, kind="BF16", fields=()):
    """`fields` are further keys, by their names in the file."""
    own, writer = config["dflash_config"], gguf.GGUFWriter(path, "dflash")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    if "is_causal" in config:
        writer.add_causal_attention(config["is_causal"])
    writer.add_sliding_window(config["sliding_window"])
    writer.add_array(
        "dflash.attention.sliding_window_pattern", [True] * config["num_hidden_layers"]
    )
    writer.add_array("dflash.target_layers", [index + 1 for index in own["target_layer_ids"]])
    for key in (
        "block_size",
        "conv_group_size",
        "conv_kernel_size",
        "selector_rank",
        "selector_top_k",
    ):
        if own.get(key):
            writer.add_uint32(f"dflash.{key}", own[key])
    for key, value in dict(fields).items():
        writer.add_key_value(f"dflash.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_token_list([f"t{index}" for index in range(1100)])
    writer.add_token_types([1] * 1100)
    writer.add_mask_token_id(own["mask_token_id"])
    for name, array in tensors.items():
        for ours, theirs in _GGUF_NAMES:
            name = name.replace(ours, theirs)
        stored = gguf.GGMLQuantizationType[kind if array.ndim == 2 else "F32"]
        data = gguf.quantize(np.array(array.astype(mx.float32)), stored)
        writer.add_tensor(
            "output_norm.weight" if name == "norm.weight" else name, data, raw_dtype=stored
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_modelopt(tensors):
    """Random NVFP4 in place of the matrices that NVIDIA quantizes, and the values that it means."""
    random, stored, values = np.random.default_rng(0), dict(tensors), dict(tensors)
    e2m1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    for name, array in tensors.items():
        if array.ndim != 2 or any(part in name for part in ("attn", "embed_tokens", "markov_w1")):
            continue
        codes = random.integers(16, size=array.shape, dtype=np.uint8)
        scales = random.integers(127, size=(len(array), array.shape[1] // 16), dtype=np.uint8)
        exponent, fraction = (scales >> 3).astype(int), (scales & 7) / 8
        e4m3 = np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - 7)
        factor = np.float32(random.uniform(2e-4, 6e-4))
        values[name] = mx.array(e2m1[codes] * e4m3.repeat(16, axis=1) * factor, mx.float32)
        stored |= {
            name: mx.array(codes[:, ::2] | codes[:, 1::2] << 4),
            f"{name}_scale": mx.array(scales),
            f"{name}_scale_2": mx.array(factor),
            name.replace(".weight", ".input_scale"): mx.array(0.5),
        }
    return stored, values


def write_with_fp8(folder, config, tensors):
    """Marks the scales as E4M3, a type that MLX cannot write."""
    path = write(folder, config, tensors) / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    for name in header:
        if name.endswith(".weight_scale"):
            header[name]["dtype"] = "F8_E4M3"
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    return folder
