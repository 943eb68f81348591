"""OpenAI's `/v1/completions`: its body to an `Ask`, and pieces to its wire."""

from codecs import getincrementaldecoder
from collections.abc import Iterator
from typing import Annotated, Literal, cast

from llguidance import LLTokenizer
from pydantic import BaseModel, BeforeValidator, Field, StrictInt

from dflash2_mlx.chat.events import Text
from dflash2_mlx.engine.job import Emitted

from .. import limits
from ..ask import Ask, RawPrompt
from ..errors import invalid, unsupported
from ..reply import FinishReason, Piece
from ..served import Served
from .choices import ChoicesReplies, ChoicesRequest, Reply, TopLogprobs, finite_logprob
from .fields import BUDGET_NAMES, Items

TokenIds = Items[Annotated[StrictInt, Field(ge=0)]]
FalseIsNull = BeforeValidator(lambda value: None if value is False else value)  # and not 0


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


class CompletionRequest(ChoicesRequest):
    prompt: str | TokenIds | Items[str] | Items[TokenIds]
    suffix: str | None = Field(None, description="The text after the reply")
    echo: bool | None = None
    logprobs: Annotated[TopLogprobs | None, FalseIsNull] = None

    def ask(self) -> Ask:
        if self.echo and self.logprobs is not None:
            raise unsupported("echo", "The prompt is not scored: drop either `echo` or `logprobs`.")
        for name in BUDGET_NAMES:
            if self.sent.get(name) not in (None, -1):
                raise unsupported(name, "A completion is raw text. Use /v1/chat/completions.")
        if len(prompts := self._prompts()) > limits.PROMPTS:
            message = f"A request holds at most {limits.PROMPTS} prompts. Send the rest in another."
            raise invalid("prompt", message)
        return self._ask(prompts, self.logprobs, self.suffix or "")

    def replies(self, served: Served) -> CompletionReplies:
        texts = [p if isinstance(p, str) else served.tokenizer.decode(p) for p in self._prompts()]
        by_choice = [text for text in texts for _ in range(self.n or 1)]
        token_bytes = None if self.logprobs is None else served.grammars.llg_tokenizer
        return CompletionReplies(served.name, self, by_choice, bool(self.echo), token_bytes)

    def _prompts(self) -> list[RawPrompt]:
        given = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        return cast(list[RawPrompt], [given] if is_one else given)
