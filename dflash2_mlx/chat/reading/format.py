"""How a model writes its replies: found once, then asked for readers and grammars."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ...errors import DFlashError
from ...sampling.grammar import Constraint
from .channels import Channels
from .harmony import Harmony
from .inline import Inline
from .lark import ANY_TEXT, Lark
from .muse import Muse
from .output import Output
from .reader import ReplyReader
from .scanner import Scanner
from .schemas import Schema, strict_names, tool_schemas
from .spelling import Spelling


@dataclass(frozen=True)
class ReplyFormat:
    spelling: Spelling
    layout: Inline | Channels

    @property
    def parses_tools(self) -> bool:
        return self.layout.parses_tools

    @property
    def reasons(self) -> bool:
        return self.layout.reasons

    def reader(
        self,
        prompt_text: str,
        tools: list[dict[str, Any]] | None = None,
        stop: Sequence[str] = (),
        *,
        max_calls: int | None = None,
        answer_is_json: bool = False,
    ) -> ReplyReader:
        """A reader for the reply to this prompt.

        Without tools nothing is taken for a call. Only the answer is searched for `stop`.
        """
        out = Output(tool_schemas(tools), stop, max_calls, strict_names(tools))
        scanner = Scanner(lambda scan: self.layout.read(scan, out, prompt_text, answer_is_json))
        return ReplyReader(self.spelling.stream(), scanner, out)

    def plain_reader(self, stop: Sequence[str] = ()) -> ReplyReader:
        """A reader for a raw completion, all of which is text."""
        out = Output({}, stop)
        return ReplyReader(self.spelling.stream(), Scanner(lambda scan: scan.rest(out.text)), out)

    def constraint(
        self,
        prompt_text: str | None,
        *,
        schema: Schema | None = None,
        tools: list[dict[str, Any]] | None = None,
        call_required: bool = False,
        parallel: bool = True,
    ) -> Constraint:
        """The grammar that a reply must follow.

        After any reasoning: calls of `tools` or, unless `call_required`, an answer. That is JSON
        under `schema`, or else any text.

        `prompt_text` is None for a raw completion, which has neither reasoning nor calls.
        """
        lark = Lark(self.spelling)
        answer = None if schema is None or call_required else lark.json(schema)
        if prompt_text is None and answer:
            return Constraint(lark.source(rf"/[ \n]{{1,2}}/? {answer}"))
        if prompt_text is None or not (answer or tools):
            raise DFlashError("There is nothing to hold the reply to. Send tools or a schema.")
        if not (answer or call_required):
            answer = ANY_TEXT
        return self.layout.constraint(lark, prompt_text, answer, tool_schemas(tools), parallel)


def reply_format(tokenizer: TokenizerWrapper) -> ReplyFormat:
    spelling = Spelling(tokenizer)
    if Harmony.tokens <= spelling.added.keys():
        return ReplyFormat(spelling, Harmony(spelling, tokenizer.eos_token_ids))
    if Muse.tokens <= spelling.added.keys():
        return ReplyFormat(spelling, Muse(spelling))
    return ReplyFormat(spelling, Inline(tokenizer, spelling))
