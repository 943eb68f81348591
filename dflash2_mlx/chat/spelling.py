"""What each token spells.

mlx-lm's detokenizers drop a leading space, write U+FFFD for half a character, and copy the whole
text at every token, so replies are put together from the tokens' bytes instead.
"""

import codecs
import re
from collections.abc import Callable, Iterable

from mlx_lm.tokenizer_utils import TokenizerWrapper
from transformers.convert_slow_tokenizer import bytes_to_unicode

# Goes before a marker's own token, to tell it from the same letters spelled out by other tokens.
# It is half a surrogate pair, which no bytes decode to.
FLAG = "\ud800"

_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}

SPACE = r"[ \t\r\n]{0,32}"


class Speller:
    """Gives the characters that each token completes. Bytes that form none are dropped."""

    def __init__(self, bytes_of: Callable[[int], bytes], flagged: set[int]) -> None:
        self._bytes_of, self._flagged = bytes_of, flagged
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")

    def __call__(self, token: int) -> str:
        return FLAG * (token in self._flagged) + self._decoder.decode(self._bytes_of(token))

    @property
    def is_inside_a_character(self) -> bool:
        return bool(self._decoder.getstate()[0])


class Spelling:
    def __init__(self, tokenizer: TokenizerWrapper) -> None:
        self.added: dict[str, int] = tokenizer.get_added_vocab()
        self._tokenizer, self._size = tokenizer, len(tokenizer)
        self._lead = tokenizer.encode("a", add_special_tokens=False)
        self._flagged: set[int] = set()
        self._known: dict[int, bytes] = {}
        self._encoded: dict[str, tuple[int, ...]] = {}

    def tokens_in(self, text: str) -> list[str]:
        """The added tokens of the form <…> or […]."""
        return [part for part in re.findall(r"<[^<>]+>|\[/?\w+\]", text) if part in self.added]

    def split(self, marker: str) -> list[str]:
        """Splits a marker into added tokens and the text between them."""
        found = self.tokens_in(marker)
        parts = re.split(f"({'|'.join(map(re.escape, found))})", marker) if found else [marker]
        return [part for part in parts if part]

    def pattern(self, marker: str) -> str:
        """A regular expression for a marker.

        Matches the marker in its own tokens only, which are flagged from here on.
        """
        parts = self.split(marker)
        self._flagged.update(self.added[part] for part in parts if part in self.added)
        return "".join(FLAG * (part in self.added) + re.escape(part) for part in parts)

    def any_of(self, markers: Iterable[str]) -> str:
        return f"(?:{'|'.join(map(self.pattern, markers)) or '(?!)'})"

    def stream(self) -> "Speller":
        return Speller(self._bytes, self._flagged)

    def text(self, token: int) -> str:
        """The whole characters in one token."""
        return self._bytes(token).decode(errors="ignore")

    def encode(self, marker: str) -> tuple[int, ...]:
        if marker not in self._encoded:
            self._encoded[marker] = tuple(self._tokenizer.encode(marker, add_special_tokens=False))
        return self._encoded[marker]

    def _bytes(self, token: int) -> bytes:
        if token not in self._known:
            # A model's head can be wider than its vocabulary.
            self._known[token] = self._look_up(token) if token < self._size else b""
        return self._known[token]

    def _look_up(self, token: int) -> bytes:
        # After another token, because SentencePiece drops the space of the first.
        text = self._decode([*self._lead, token]).removeprefix(self._decode(self._lead))
        if "\ufffd" in text:
            name = self._tokenizer.convert_ids_to_tokens(token)
            if re.fullmatch("<0x[0-9A-F]{2}>", name):
                return bytes.fromhex(name[3:5])
            if set(name) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[letter] for letter in name)
        return text.encode()

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
