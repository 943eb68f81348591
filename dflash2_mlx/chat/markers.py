"""Keeps a marker such as <|im_end|> plain text where it stands in a message.

A marker in a message is broken with `_ESCAPE` before the template runs. So the markers that are
whole afterwards are the template's own, and only they become their tokens.
"""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import Tokenizer

from .messages import Message

_ESCAPE = "\ufdd0"  # a noncharacter. Where a message has one, it is doubled


class Markers:
    def __init__(self, tokenizer: TokenizerWrapper) -> None:
        self._tokenizer = tokenizer
        own = [tokenizer.think_start, tokenizer.think_end]
        own += [tokenizer.tool_call_start, tokenizer.tool_call_end]
        written = " ".join(filter(None, own))
        framing = f"{tokenizer.chat_template} {written}"
        # Some vocabularies add ordinary text too, such as runs of blanks or <table>.
        markers = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or (token.content.startswith(("<", "[")) and token.content in framing)
        ]
        self._any = _pattern(markers)
        self._of_turns = _pattern(marker for marker in markers if marker not in written)

    def escaped(self, value: Any) -> Any:
        """Any JSON value, with the markers in its strings escaped."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.escaped, value))
        return _escaped(self._any, value) if isinstance(value, str) else value

    def escaped_message(self, message: Message) -> Message:
        """An assistant's own text keeps the markers of reasoning and calls, as it wrote them."""
        if message["role"] != "assistant":
            return self.escaped(message)
        return {
            key: _escaped(self._of_turns, value) if isinstance(value, str) else self.escaped(value)
            for key, value in message.items()
        }

    def encode(self, text: str) -> list[int]:
        """The tokens of a rendered conversation."""
        if _ESCAPE not in text:
            return self._encode_with_markers(text)
        tokens = []
        for has_escape, run in groupby(self._any.split(text), lambda part: _ESCAPE in part):
            encode = self._encode_as_text if has_escape else self._encode_with_markers
            tokens += encode("".join(run))
        return tokens

    def _encode_with_markers(self, text: str) -> list[int]:
        # The template wrote the special tokens, and we check the length ourselves.
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _encode_as_text(self, text: str) -> list[int]:
        pieces = [
            piece.replace(2 * _ESCAPE, _ESCAPE)
            for piece in re.findall(f"(?:{2 * _ESCAPE}|[^{_ESCAPE}]++)++", text)
        ]
        if not self._tokenizer.is_fast:  # its markers cannot be left out, so they stay in pieces
            return [token for piece in pieces for token in self._encode_with_markers(piece)]
        full = self._tokenizer.backend_tokenizer
        bare = Tokenizer(full.model)  # which shares the vocabulary, and has no added tokens
        bare.normalizer, bare.pre_tokenizer = full.normalizer, full.pre_tokenizer
        return bare.encode("".join(pieces)).ids


def _pattern(markers: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((each for each in markers if len(each) > 1), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _escaped(markers: re.Pattern[str], text: str) -> str:
    text, count = text.replace(_ESCAPE, 2 * _ESCAPE), 1
    while count:  # again, as one marker may overlap another
        text, count = markers.subn(lambda found: found[0][0] + _ESCAPE + found[0][1:], text)
    return text
