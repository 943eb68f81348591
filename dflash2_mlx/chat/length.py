"""Refusing a prompt that the context cannot hold, without tokenizing all of a huge one."""

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..errors import DFlashError

_SLICE = 2**16  # characters
_ADDED_BY_A_CUT = 64  # tokens, at most: a cut can split a word or a marker
# Text of this many characters for each token of the context is cheap enough to tokenize whole.
_USUAL_CHARACTERS = 6


class PromptTooLong(DFlashError):
    """Unless `is_exact`, the prompt has `tokens` or more."""

    def __init__(self, tokens: int, max_context: int, is_exact: bool = True) -> None:
        super().__init__(
            f"The prompt has {'' if is_exact else 'at least '}{tokens:,} tokens, and the model's "
            f"context holds {max_context:,}, reply included. Shorten the prompt."
        )
        self.tokens, self.max_context, self.is_exact = tokens, max_context, is_exact


def check_text(tokenizer: TokenizerWrapper, text: str, max_context: int | None) -> None:
    """Counts a suspiciously long text slice by slice, and stops as soon as it is too long."""
    if max_context is None or len(text) <= max(_USUAL_CHARACTERS * max_context, _SLICE):
        return
    least = 0
    for start in range(0, len(text), _SLICE):
        piece = text[start : start + _SLICE].encode(errors="replace").decode()
        least += len(tokenizer.encode(piece, add_special_tokens=False)) - _ADDED_BY_A_CUT
        if least >= max_context:
            raise PromptTooLong(least, max_context, is_exact=False)


def check_tokens(prompt: list[int], max_context: int) -> None:
    if len(prompt) >= max_context:
        raise PromptTooLong(len(prompt), max_context)
