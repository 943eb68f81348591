"""What a sequence starts from."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..images.layout import PlacedImage, Span, keyed
from .cuts import EXACT_CHUNK, Cuts
from .settings import Settings


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]  # with a placeholder in each of an image's rows
    save_points: tuple[int, ...] = ()  # lengths at which later prompts may part from it, rising
    images: tuple[PlacedImage, ...] = ()
    cuts: Cuts | None = None  # of an exact prompt; any other is cut as memory and company allow

    def cut_for(self, settings: Settings) -> Self:
        """This prompt, with fixed cuts if its reply is to be exact."""
        if not settings.is_exact:
            return self
        grid = min(settings.prefill_step_size, EXACT_CHUNK)
        return replace(self, cuts=Cuts(grid, len(self.tokens) - 1))

    @property
    def spans(self) -> tuple[Span, ...]:
        return tuple(span for span, _ in self.images)

    @cached_property
    def key(self) -> list[int]:
        """What the prefix cache matches: one signed 64-bit number for each token.

        It is the token, or in an image's rows that image's own number. Fixed cuts change it too.
        """
        return key_of(self.tokens, self.spans, self.cuts)


def key_of(tokens: list[int], spans: tuple[Span, ...], cuts: Cuts | None) -> list[int]:
    key = keyed(tokens, spans)
    return cuts.marked(key) if cuts else key


def encode_raw(tokenizer: TokenizerWrapper, text: str, continues: bool = False) -> list[int]:
    """The tokens of text that no template wrote.

    They begin with the start token, unless the text has its own or `continues` earlier tokens.
    """
    has_start = tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)
    return tokenizer.encode(text, add_special_tokens=not (has_start or continues))
