"""Pieces to the wire, for `/v1/completions`."""

from collections.abc import Iterator
from secrets import token_hex
from time import time

from llguidance import LLTokenizer

from dflash2_mlx.chat.events import Text

from .choice import Piece
from .logprobs import LegacyLogprobs
from .wire import Completion, TextChoice


class CompletionReplies:
    def __init__(
        self, model: str, prompts: list[str], echo: bool, token_bytes: LLTokenizer | None
    ) -> None:
        """A prompt for each choice. `token_bytes` is None without log-probabilities."""
        self._id, self._created, self._model = f"cmpl-{token_hex(12)}", int(time()), model
        self._echoes = [prompt if echo else "" for prompt in prompts]
        self._logprobs = [
            None if token_bytes is None else LegacyLogprobs(token_bytes, len(prompt))
            for prompt in prompts
        ]

    def whole(self, choices: list[Piece]) -> Completion:
        return self.chunk(*(self._choice(piece, self._echoes[piece.choice]) for piece in choices))

    def opening(self, choice: int) -> Iterator[Completion]:
        if text := self._echoes[choice]:
            yield self.chunk(TextChoice(index=choice, text=text, logprobs=None, finish_reason=None))

    def chunks(self, piece: Piece) -> Iterator[Completion]:
        yield self.chunk(self._choice(piece))

    def chunk(self, *choices: TextChoice) -> Completion:
        return Completion(
            id=self._id,
            object="text_completion",
            created=self._created,
            model=self._model,
            choices=list(choices),
        )

    def _choice(self, piece: Piece, before: str = "") -> TextChoice:
        logprobs = self._logprobs[piece.choice]
        return TextChoice(
            index=piece.choice,
            text=before + "".join(event.text for event in piece.events if isinstance(event, Text)),
            logprobs=logprobs.of(piece.scored) if logprobs else None,
            finish_reason=piece.finish_reason,
        )
