"""Log-probabilities in OpenAI's two shapes."""

from codecs import getincrementaldecoder

from llguidance import LLTokenizer

from dflash2_mlx.engine.job import Emitted

from .wire import Alternative, ChatLogprobs, TextLogprobs, TokenLogprob

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


def chat_logprobs(tokenizer: LLTokenizer, tokens: list[Emitted]) -> ChatLogprobs:
    def alternative(token: int, logprob: float | None) -> Alternative:
        data = tokenizer.decode_bytes([token])
        text = data.decode(errors="backslashreplace")
        return Alternative(token=text, bytes=list(data), logprob=_finite(logprob))

    return ChatLogprobs(
        content=[
            TokenLogprob(
                **dict(alternative(token.id, token.logprob)),
                top_logprobs=[alternative(*other) for other in token.top_logprobs],
            )
            for token in tokens
        ]
    )


class LegacyLogprobs:
    """Log-probabilities for one choice of a completion. It counts characters, so give it tokens in
    order."""

    def __init__(self, tokenizer: LLTokenizer, prompt_characters: int) -> None:
        self._tokenizer, self._offset = tokenizer, prompt_characters
        self._decoder = getincrementaldecoder("utf-8")("replace")

    def of(self, tokens: list[Emitted]) -> TextLogprobs:
        return TextLogprobs(
            tokens=[self._name(token.id) for token in tokens],
            token_logprobs=[_finite(token.logprob) for token in tokens],
            top_logprobs=[self._alternatives(token) for token in tokens],
            text_offset=[self._advance(token.id) for token in tokens],
        )

    def _alternatives(self, token: Emitted) -> dict[str, float]:
        """A token's alternatives, among which this older shape always has the chosen one."""
        pairs = [*token.top_logprobs, (token.id, token.logprob)]
        return {self._name(other): _finite(logprob) for other, logprob in pairs}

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


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _LOWEST else _LOWEST
