"""Tokenizers with one token for each byte, and a family's markers and chat template."""

import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mlx_lm import tokenizer_utils
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from . import CHECKPOINTS

CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Family(NamedTuple):
    checkpoint: str | None = None  # whose real template it has; None for bare ChatML
    ends: tuple[str, ...] = ("<|im_end|>", "<|endoftext|>")
    special: tuple[str, ...] = ("<|im_start|>",)
    added: tuple[str, ...] = ()  # whole tokens that are not marked special
    bos: str | None = None
    tool_parser: str | None = None  # mlx-lm's, where no template tells it


_QWEN_MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
FAMILIES = {
    "qwen": Family("mlx-community--Qwen3.8-27B-4bit", added=_QWEN_MARKERS),
    "qwen3": Family("Qwen--Qwen3-4B", added=_QWEN_MARKERS),  # mlx-lm's json_tools
    "muse": Family(
        "meta-models--Muse-Glimmer-30B",
        ends=("<|eot|>", "<|end_of_text|>"),
        special=("<|start|>", "<|message|>", "<|eom|>"),
        bos="<|begin_of_text|>",
    ),
    "gpt-oss": Family(
        "openai--gpt-oss-20b",
        ends=("<|return|>", "<|call|>", "<|endoftext|>"),
        special=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
        bos="<|startoftext|>",
    ),
    "plain": Family(),
}


@cache
def family_tokenizer(family: str | Family):
    """As mlx-lm loads it. Shared between tests: do not change it."""
    family = FAMILIES[family] if isinstance(family, str) else family
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*family.ends, *family.special])
    core.add_tokens(list(family.added))
    template = CHATML
    if family.checkpoint:
        template = (CHECKPOINTS / family.checkpoint / "chat_template.jinja").read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder:
        PreTrainedTokenizerFast(
            tokenizer_object=core,
            bos_token=family.bos,
            eos_token=family.ends[0],
            chat_template=template,
        ).save_pretrained(folder)
        return tokenizer_utils.load(
            Path(folder),
            eos_token_ids=[core.token_to_id(end) for end in family.ends],
            defaults={"tool_parser_type": family.tool_parser},
        )
