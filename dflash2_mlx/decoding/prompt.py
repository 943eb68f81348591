"""What a sequence starts from."""

from dataclasses import dataclass
from functools import cached_property

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..images.layout import PlacedImage, Span, keyed


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]  # with a placeholder in each of an image's rows
    save_points: tuple[int, ...] = ()  # lengths at which later prompts may part from it, rising
    images: tuple[PlacedImage, ...] = ()

    @property
    def spans(self) -> tuple[Span, ...]:
        return tuple(span for span, _ in self.images)

    @cached_property
    def key(self) -> list[int]:
        """What the prefix cache matches: one signed 64-bit number for each token.

        It is the token, or in an image's rows that image's own number.
        """
        return keyed(self.tokens, self.spans)


def encode_raw(tokenizer: TokenizerWrapper, text: str, continues: bool = False) -> list[int]:
    """The tokens of text that no template wrote.

    They begin with the start token, unless the text has its own or `continues` earlier tokens.
    """
    has_start = tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)
    return tokenizer.encode(text, add_special_tokens=not (has_start or continues))
