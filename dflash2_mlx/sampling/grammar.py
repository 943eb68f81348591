"""llguidance's grammars, compiled for one model. Nothing here touches MLX."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..errors import DFlashError

# A string with a `maxLength` takes about six states and 3.5 kB for each character that is written.
_LIMITS = LLParserLimits(max_lexer_states=1_000_000)


@dataclass(frozen=True)
class Gate:
    """Tokens are free up to this one, such as `</think>`, and the grammar starts after it."""

    token: int
    is_quoted_after: Callable[[int], bool] = lambda _: False  # there it does not count


@dataclass(frozen=True)
class Constraint:
    lark: str
    gate: Gate | None = None


@dataclass(frozen=True)
class Grammar:
    matcher: LLMatcher  # at the start; each sequence takes a copy
    gate: Gate | None
    vocab_size: int


class GrammarCompiler:
    def __init__(self, tokenizer: TokenizerWrapper, vocab_size: int) -> None:
        """`vocab_size` is the width of the model's head."""
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lock = threading.Lock()
        self._converted: LLTokenizer | None = None

    @property
    def llg_tokenizer(self) -> LLTokenizer:
        """The tokenizer in llguidance's form. Making it takes seconds, once."""
        with self._lock:
            self._converted = self._converted or self._convert()
            return self._converted

    def prepare(self) -> None:
        """Converts the tokenizer before any request, as that holds the GIL. A fault is left for
        whoever needs a grammar."""
        with suppress(DFlashError):
            _ = self.llg_tokenizer

    def compile(self, constraint: Constraint) -> Grammar:
        matcher = LLMatcher(self.llg_tokenizer, constraint.lark, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults show only here
        if faults := [matcher.get_error()] * matcher.is_error() + matcher.get_grammar_warnings():
            raise DFlashError(f"The schema cannot be enforced: {brief(faults[0])}. Simplify it.")
        return Grammar(matcher, constraint.gate, self._vocab_size)

    def _convert(self) -> LLTokenizer:
        width = max(self._vocab_size, len(self._tokenizer))
        try:
            ends = sorted(self._tokenizer.eos_token_ids) or None
            return from_tokenizer(self._tokenizer._tokenizer, width, ends)
        except ValueError as error:
            raise DFlashError(
                f"llguidance cannot read this model's tokenizer: {brief(str(error))}. "
                "Ask for the format in the prompt instead."
            ) from error


def brief(error: str) -> str:
    """The cause in one of llguidance's errors, without our Lark source or its own options."""
    cause = error.strip().partition("\n")[0]
    if found := re.search(r"regex parse error:\n *(.*)\n(?s:.*?)\nerror: (.*)", error):
        cause = f"in the pattern {found[1]:.100}, {found[2]}"
    elif "coerce_one_of" in cause:
        cause = "oneOf needs options that plainly exclude each other, so use anyOf"
    cause = re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: ", "", cause)
    return cause[:300].rstrip(".")
