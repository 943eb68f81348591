"""Pieces to the wire, for `/v1/completions`."""

from codecs import getincrementaldecoder
from collections.abc import Iterator
from typing import Literal

from llguidance import LLTokenizer
from pydantic import BaseModel

from dflash2_mlx.chat.events import Text
from dflash2_mlx.engine.job import Emitted

from ...choice import FinishReason, Piece
from ..choices import ChoicesReplies, ChoicesRequest, Reply, finite_logprob


class TextLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class TextChoice(BaseModel):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishReason | None


class Completion(Reply):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class CompletionReplies(ChoicesReplies[TextChoice]):
    def __init__(
        self,
        model: str,
        request: ChoicesRequest,
        prompts: list[str],
        echo: bool,
        token_bytes: LLTokenizer | None,
    ) -> None:
        """A prompt for each choice. `token_bytes` is None without log-probabilities."""
        super().__init__("cmpl", model, request)
        self._echoes = [prompt if echo else "" for prompt in prompts]
        self._logprobs = [
            None if token_bytes is None else _Scorer(token_bytes, len(prompt)) for prompt in prompts
        ]

    def _whole(self, choices: list[Piece]) -> Completion:
        return self._chunk(*(self._choice(piece, self._echoes[piece.choice]) for piece in choices))

    def _chunk(self, *choices: TextChoice) -> Completion:
        return Completion(**self._head, object="text_completion", choices=list(choices))

    def _first_steps(self) -> Iterator[TextChoice]:
        for index, text in enumerate(self._echoes):
            if text:
                yield TextChoice(index=index, text=text, logprobs=None, finish_reason=None)

    def _steps(self, piece: Piece) -> Iterator[TextChoice]:
        yield self._choice(piece)

    def _choice(self, piece: Piece, before: str = "") -> TextChoice:
        logprobs = self._logprobs[piece.choice]
        return TextChoice(
            index=piece.choice,
            text=before + "".join(event.text for event in piece.events if isinstance(event, Text)),
            logprobs=logprobs.of(piece.scored) if logprobs else None,
            finish_reason=piece.finish_reason,
        )


class _Scorer:
    """Log-probabilities for one choice of a completion. It counts characters, so give it tokens in
    order."""

    def __init__(self, tokenizer: LLTokenizer, prompt_characters: int) -> None:
        self._tokenizer, self._offset = tokenizer, prompt_characters
        self._decoder = getincrementaldecoder("utf-8")("replace")

    def of(self, tokens: list[Emitted]) -> TextLogprobs:
        return TextLogprobs(
            tokens=[self._name(token.id) for token in tokens],
            token_logprobs=[finite_logprob(token.logprob) for token in tokens],
            top_logprobs=[self._alternatives(token) for token in tokens],
            text_offset=[self._advance(token.id) for token in tokens],
        )

    def _alternatives(self, token: Emitted) -> dict[str, float]:
        """A token's alternatives, among which this older shape always has the chosen one."""
        pairs = [*token.top_logprobs, (token.id, token.logprob)]
        return {self._name(other): finite_logprob(logprob) for other, logprob in pairs}

    def _name(self, token: int) -> str:
        data = self._tokenizer.decode_bytes([token])
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _advance(self, token: int) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(self._tokenizer.decode_bytes([token])))
        return start
