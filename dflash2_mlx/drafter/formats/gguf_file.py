"""A drafter in llama.cpp's GGUF format, presented with z-lab's keys and tensor names."""

import re
import struct
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np

from ...checks import whole_number
from ...errors import DFlashError
from ...system.files import check_present
from .keys import Keys
from .tensors import TensorFiles

_KEYS = {
    "attention.causal": "is_causal",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.value_scale": "attention_value_scale",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "embedding_scale": "input_embedding_scale",
    "feed_forward_length": "intermediate_size",
    "logit_scale": "output_multiplier",
    "rope.freq_base": "rope_theta",
}
_SAME_KEYS = (
    "block_size conv_group_size conv_kernel_size final_logit_softcapping sample_from_anchor "
    "selector_rank selector_top_k"
)
_ROPE_KEYS = {
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.type": "rope_type",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_MODULES = {
    "enc.output_norm": "hidden_norm",
    "output_norm": "norm",
    "token_embd": "embed_tokens",
    "selector_hidden": "candidate_selector.hidden_projection",
    "selector_predecessor": "candidate_selector.predecessor_codebook",
    "selector_successor": "candidate_selector.successor_codebook",
    "attn_conv_base": "attention_conv.base_kernel",
    "attn_conv_proj": "attention_conv.kernel_projection",
    "attn_gate": "self_attn.g_proj",
    "attn_k": "self_attn.k_proj",
    "attn_k_norm": "self_attn.k_norm",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_q": "self_attn.q_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_sinks": "self_attn.attention_sink_bias",
    "attn_v": "self_attn.v_proj",
    "ffn_conv_base": "mlp_conv.base_kernel",
    "ffn_conv_proj": "mlp_conv.kernel_projection",
    "ffn_down": "mlp.down_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_up": "mlp.up_proj",
}
_LONGEST_ARRAY_READ = 1024
_LONGEST_ARRAY = 2**22


class GgufFile:
    def __init__(self, path: Path) -> None:
        check_present(path)
        self._path = path
        try:
            reader = _Reader(path)
            self._fields = {name: f.contents() for name, f in reader.fields.items() if f.data}
        except Exception as error:  # the reader has no error of its own
            raise self._damaged(error) from None
        self._tensors = {_our_name(tensor.name): tensor for tensor in reader.tensors}
        if (kind := self._fields.get("general.architecture")) != "dflash":
            raise DFlashError(
                f"{path} is not a DFlash drafter (architecture: {kind!r:.40}). "
                "`dflash2 models` lists drafters."
            )

    def config(self) -> Keys:
        fields = {name.removeprefix("dflash."): value for name, value in self._fields.items()}
        names = _KEYS | {name: name for name in _SAME_KEYS.split()}
        keys = {ours: fields[theirs] for theirs, ours in names.items() if theirs in fields}
        rope = {ours: fields[theirs] for theirs, ours in _ROPE_KEYS.items() if theirs in fields}
        if rope.get("rope_type", "none") != "none":
            keys["rope_scaling"] = rope
        pattern = fields.get("attention.sliding_window_pattern")
        if isinstance(pattern, list):
            keys["layer_types"] = [f"{'sliding' if s else 'full'}_attention" for s in pattern]
        elif keys.get("sliding_window"):
            keys["use_swa"] = True
        if codebook := self._tensors.get("candidate_selector.successor_codebook.weight"):
            keys["vocab_size"] = int(codebook.shape[-1])
        keys["architectures"] = ["DFlash2DraftModel" if codebook else "DFlashDraftModel"]
        if fields.get("decoder_arch") == "laguna":
            keys = {"is_causal": True} | keys | {"architectures": ["DFlashLagunaForCausalLM"]}
        if table := self._tensors.get("embed_tokens.weight"):
            # llama.cpp takes these rows as they are. So does speculators, whose files have them.
            keys |= {"has_embed_tokens": True, "takes_target_scale": False}
            keys["vocab_size"] = int(table.shape[-1])
        if "rope.dimension_count" in fields:
            rotated, head = (
                whole_number(f"{self._path}: {name}", fields.get(name), 1)
                for name in ("rope.dimension_count", "attention.key_length")
            )
            keys["partial_rotary_factor"] = rotated / head
        taps = fields.get("target_layers")
        return keys | {
            "model_type": "qwen3",
            "attention_bias": "layers.0.self_attn.q_proj.bias" in self._tensors,
            "attention_sink_bias": "layers.0.self_attn.attention_sink_bias.weight" in self._tensors,
            "dflash_config": {
                "mask_token_id": fields.get("tokenizer.ggml.mask_token_id"),
                # llama.cpp names the layer whose input is read.
                "target_layer_ids": [
                    whole_number(f"{self._path}: target_layers", index) - 1
                    for index in (taps if isinstance(taps, list) else [])
                ],
            },
        }

    def tensors(self) -> TensorFiles:
        try:
            outlines = {name: mx.zeros(_shape(t), mx.bfloat16) for name, t in self._tensors.items()}
        except (TypeError, ValueError, OverflowError) as error:
            raise self._damaged(error) from None
        return TensorFiles(self._path, outlines, self._read)

    def _read(self, name: str) -> mx.array:
        tensor = self._tensors[name]
        # Not through the reader's map, whose pages would stay resident.
        data = np.fromfile(
            self._path, tensor.data.dtype, tensor.data.size, offset=tensor.data_offset
        )
        try:
            with np.errstate(all="ignore"):  # NaN from a damaged file is refused by the caller
                values = gguf.dequantize(data.reshape(tensor.data.shape), tensor.tensor_type)
        except NotImplementedError as error:
            raise self._damaged(error) from None
        return mx.array(values).astype(mx.bfloat16)

    def _damaged(self, error: Exception) -> DFlashError:
        return DFlashError(
            f"{self._path} is cut off or damaged ({type(error).__name__}: {error!s:.120}). "
            "Delete it and download it again."
        )


class _Reader(gguf.GGUFReader):
    """Reads a GGUF file's header.

    Skips the tokenizer's long arrays: parsing them takes many seconds, and with a damaged length it
    never ends.
    """

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == gguf.GGUFValueType.ARRAY:
            view = self.data.data
            item_type, count = struct.unpack_from("<IQ", view, orig_offs)
            if count > _LONGEST_ARRAY or item_type == gguf.GGUFValueType.ARRAY:
                raise ValueError(f"an array of {count} items of type {item_type}")
            if count > _LONGEST_ARRAY_READ:
                end = orig_offs + 12
                if item_type == gguf.GGUFValueType.STRING:
                    for _ in range(count):
                        end += 8 + struct.unpack_from("<Q", view, end)[0]
                else:
                    end += count * np.dtype(self.gguf_scalar_to_np[item_type]).itemsize
                return end - orig_offs, [], [], []
        return super()._get_field_parts(orig_offs, raw_type)


def _shape(tensor: gguf.ReaderTensor) -> tuple[int, ...]:
    return tuple(reversed(tensor.shape.tolist()))  # GGUF lists the fastest axis first


def _our_name(name: str) -> str:
    parts = re.fullmatch(r"(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias)?", name, re.DOTALL)
    assert parts is not None
    layer, module, suffix = parts.groups("")
    return f"{f'layers.{layer}.' if layer else ''}{_MODULES.get(module, module)}{suffix}"
