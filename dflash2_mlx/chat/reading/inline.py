"""Replies in one run of text: perhaps reasoning between two markers, then an answer with calls."""

import json

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ...errors import DFlashError
from ...sampling.grammar import Constraint
from .blocks import Blocks
from .lark import ANY_TEXT, Lark, either, literal
from .output import Output
from .scanner import SPACE, Reading, Scanner, discard
from .schemas import Schema
from .spelling import Spelling
from .tag_grammar import tagged_call
from .tags import QWEN, Tags

_LINE_BREAKS = r"/\n{1,2}/?"


class Inline:
    def __init__(self, tokenizer: TokenizerWrapper, spelling: Spelling) -> None:
        self._spelling = spelling
        self._start, self._end = tokenizer.think_start or "", tokenizer.think_end or ""
        self._opening, self._closing = spelling.pattern(self._start), spelling.pattern(self._end)
        self._framing = spelling.any_of(tokenizer.structural_markers)
        self._end_tokens = list(tokenizer.think_end_tokens or ())
        self._parser = _parser_name(tokenizer)
        self._calls: Tags | Blocks | None = None
        if self._parser:
            self._calls = QWEN if self._parser == "qwen3_coder" else Blocks(tokenizer, spelling)
        self.parses_tools = self._calls is not None

    def read(self, scan: Scanner, out: Output, prompt: str, is_json: bool) -> Reading[None]:
        if self._is_reasoning(prompt) or (
            self._may_reason(prompt) and (yield from scan.take(SPACE + self._opening))
        ):
            out.is_reasoning = True
            if not self._is_reasoning(prompt) or prompt.rstrip().endswith(self._start):
                yield from scan.before(r"[^\n]", discard)
            yield from scan.until(r"\n{0,32}" + self._closing, out.reasoning)
            out.is_reasoning = False
            yield from scan.before(r"[^\n]", discard)

        calls = self._calls if out.tools else None
        if calls and is_json and not (yield from scan.peek(calls.opening)):
            calls = None  # a string in the JSON may quote a call
        markers = f"(?P<call>{calls.opening})|{self._framing}" if calls else self._framing
        while marker := (yield from scan.until(markers, out.text)):
            if calls and marker["call"]:
                earlier = out.calls
                yield from calls.read(scan, out, marker)
                if out.calls > earlier:
                    out.end_passage()
                    yield from scan.before(r"\S", discard)

    def constraint(
        self, lark: Lark, prompt: str, answer: str | None, tools: dict[str, Schema], parallel: bool
    ) -> Constraint:
        options = [answer] if answer else []
        if tools:
            call = lark.rule(either([self._call(lark, *tool) for tool in tools.items()]))
            options.append(rf'{call} ("\n" {call})*' if parallel else call)
        # Calls may follow free text, but not JSON.
        reply = f"{answer} ({options[-1]})?" if answer == ANY_TEXT else either(options)
        if self._is_reasoning(prompt) and len(self._end_tokens) == 1:
            return Constraint(lark.source(f"{_LINE_BREAKS} {reply}"), self._end_tokens[0])
        reasoning = f"{ANY_TEXT} {lark.marker(self._end)} {_LINE_BREAKS}"
        if self._is_reasoning(prompt):
            reply = f"{reasoning} {reply}"
        elif self._may_reason(prompt) and self._closing != self._end:  # it has a token of its own
            reply = f"({lark.marker(self._start)} {reasoning})? {reply}"
        return Constraint(lark.source(reply))

    def _call(self, lark: Lark, name: str, parameters: Schema) -> str:
        if isinstance(self._calls, Tags):
            return tagged_call(lark, self._calls, name, parameters)
        if self._calls and self._parser == "json_tools":
            head = literal(f'\n{{"name": {json.dumps(name)}, "arguments": ')
            start, end = lark.marker(self._calls.start), lark.marker("}\n" + self._calls.end)
            return f"{start} {head} {lark.json(parameters)} {end}"
        raise DFlashError(
            f"This model's tool calls ({self._parser or 'none known'}) cannot be held to a "
            'grammar. Use tool_choice "auto", no `strict`, and no response_format beside tools.'
        )

    def _is_reasoning(self, prompt: str) -> bool:
        """Whether the prompt ends inside reasoning that the template or the client has opened."""
        if not self._start or self._start not in prompt:
            return False
        since = prompt.rpartition(self._start)[2]
        return self._end not in since and not self._spelling.tokens_in(since)

    def _may_reason(self, prompt: str) -> bool:
        return bool(self._start) and not prompt.rstrip().endswith(self._end)


def _parser_name(tokenizer: TokenizerWrapper) -> str | None:
    if tokenizer.tool_parser:
        return tokenizer.tool_parser.__module__.rpartition(".")[2]
    template = str(tokenizer.chat_template)  # of a tokenizer that mlx-lm's loader did not wrap
    return "qwen3_coder" if QWEN.block in template and QWEN.function in template else None
