"""Filling in the middle: the prompt that asks a code model for the text between two others."""

from collections.abc import Mapping
from typing import NamedTuple

# Each family's markers, with the text before the gap as 0 and the text after it as 1.
_LAYOUTS: tuple[tuple[str | int, ...], ...] = (
    ("<|fim_prefix|>", 0, "<|fim_suffix|>", 1, "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", 0, "<fim_suffix>", 1, "<fim_middle>"),  # StarCoder, Granite
    ("<｜fim▁begin｜>", 0, "<｜fim▁hole｜>", 1, "<｜fim▁end｜>"),  # noqa: RUF001  DeepSeek
    ("[SUFFIX]", 1, "[PREFIX]", 0),  # Codestral
)
# What follows a middle in training. A chat model's own end tokens seldom include these.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>"),
    *("<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|repo_name|>", "<repo_name>"),
    *("<eos>", "</s>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
)


class Infill(NamedTuple):
    layout: tuple[str | int, ...]
    end_tokens: frozenset[int]

    def text(self, prefix: str, suffix: str) -> str:
        texts = prefix, suffix
        return "".join(texts[part] if isinstance(part, int) else part for part in self.layout)


def infill_of(added: Mapping[str, int]) -> Infill | None:
    """From a tokenizer's added tokens. None if they hold no family's markers."""
    for layout in _LAYOUTS:
        markers = [part for part in layout if isinstance(part, str)]
        if all(marker in added for marker in markers):
            ends = frozenset(added[name] for name in (*markers, *_ENDS) if name in added)
            return Infill(layout, ends)
    return None
