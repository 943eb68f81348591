"""Refusing a prompt that the context cannot hold, without tokenizing all of a huge one."""

from dataclasses import dataclass

from mlx_lm.tokenizer_utils import TokenizerWrapper

from dflash2_mlx.chat.template import ChatTemplate

from .errors import TooLong

_SLICE = 2**16  # characters
_ADDED_BY_A_CUT = 64  # tokens, at most: a cut can split a word or a marker
# Text of this many characters for each token of the context is cheap enough to tokenize whole.
_USUAL_CHARACTERS = 6


@dataclass(frozen=True)
class BoundedTemplate(ChatTemplate):
    max_context: int = 0

    def encode(self, text: str) -> list[int]:
        check_text(self.tokenizer, text, self.max_context)
        return super().encode(text)


def check_text(tokenizer: TokenizerWrapper, text: str, max_context: int) -> None:
    """Counts a suspiciously long text slice by slice, and stops as soon as it is too long."""
    if len(text) <= max(_USUAL_CHARACTERS * max_context, _SLICE):
        return
    least = 0
    for start in range(0, len(text), _SLICE):
        piece = text[start : start + _SLICE].encode(errors="replace").decode()
        least += len(tokenizer.encode(piece, add_special_tokens=False)) - _ADDED_BY_A_CUT
        if least >= max_context:
            raise TooLong(least, max_context, is_exact=False)


def check_tokens(prompt: list[int], max_context: int) -> None:
    if len(prompt) >= max_context:
        raise TooLong(len(prompt), max_context)
