"""A completion request's body, and its `Ask`."""

from typing import Annotated, cast

from pydantic import BeforeValidator, Field, StrictInt

from ... import limits
from ...ask import Ask, RawPrompt
from ...errors import invalid, unsupported
from ...served import Served
from ..choices import ChoicesRequest, TopLogprobs
from ..fields import Items
from ..reasoning import BUDGET_NAMES
from .replies import CompletionReplies

TokenIds = Items[Annotated[StrictInt, Field(ge=0)]]
FalseIsNull = BeforeValidator(lambda value: None if value is False else value)  # and not 0


class CompletionRequest(ChoicesRequest):
    prompt: str | TokenIds | Items[str] | Items[TokenIds]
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
        return self._ask(prompts, self.logprobs)

    def replies(self, served: Served) -> CompletionReplies:
        texts = [p if isinstance(p, str) else served.tokenizer.decode(p) for p in self._prompts()]
        by_choice = [text for text in texts for _ in range(self.n or 1)]
        token_bytes = None if self.logprobs is None else served.grammars.llg_tokenizer
        return CompletionReplies(served.name, self, by_choice, bool(self.echo), token_bytes)

    def _prompts(self) -> list[RawPrompt]:
        given = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        return cast(list[RawPrompt], [given] if is_one else given)
