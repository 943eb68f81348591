"""Replies in one run of text: perhaps reasoning between two markers, then an answer with calls."""

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ...errors import DFlashError
from ...sampling.grammar import Constraint, Gate
from ..grammars.lark import ANY_TEXT, Lark, either, json_arguments, literal
from ..grammars.schemas import Schema
from ..grammars.tagged import tagged_call
from ..spelling import SPACE, Spelling
from ..tags import QWEN
from .call_format import QWEN_TAGS, CallFormat, JsonFormat
from .inline_calls import InlineCalls
from .output import Output
from .scanner import Reading, Scanner, discard

_LINE_BREAKS = r"/\n{1,2}/?"
_QUOTES = "\"'`\u201c\u2018"


class Inline:
    def __init__(
        self, tokenizer: TokenizerWrapper, spelling: Spelling, calls: CallFormat | None
    ) -> None:
        self._spelling = spelling
        self._start, self._end = tokenizer.think_start or "", tokenizer.think_end or ""
        self._opening, self._closing = spelling.pattern(self._start), spelling.pattern(self._end)
        self._framing = spelling.any_of(tokenizer.structural_markers)
        self._end_tokens = list(tokenizer.think_end_tokens or ())
        template = str(tokenizer.chat_template)
        # Only a model that closes its reasoning on a new line is known to quote the marker when
        # it follows a quotation mark. The others end reasoning that way.
        self._closes_on_a_new_line = any(n + self._end in template for n in ("\n", r"\n"))
        self._format, self.call_format = calls, calls.name if calls else None
        self._calls = InlineCalls(tokenizer, spelling, calls) if calls else None
        self.reasons = bool(self._start)

    def read(self, scan: Scanner, out: Output, prompt: str, is_json: bool) -> Reading[None]:
        calls = self._calls if out.tools else None
        if self._is_reasoning(prompt) or (
            self._may_reason(prompt) and (yield from scan.take(SPACE + self._opening))
        ):
            out.is_reasoning = True
            if not self._is_reasoning(prompt) or prompt.rstrip().endswith(self._start):
                yield from scan.before(r"[^\n]", discard)
            # No grammar checks the reasoning, so a strict tool gets no call from there.
            yield from self._read_reasoning(scan, out, None if out.strict else calls)

        if calls and is_json and not (yield from scan.peek(calls.opening)):
            calls = None  # a string in the JSON may quote a call
        if calls:
            yield from calls.read_answer(scan, out)
        while (yield from scan.until(self._framing, out.text)):
            pass

    def closing(self, last: str, is_repeated: bool) -> str:
        """What ends reasoning whose latest text is `last`."""
        needs_break = self._closes_on_a_new_line and not last.endswith("\n")
        return "\n" + self._end if needs_break else self._end

    def constraint(
        self, lark: Lark, prompt: str, answer: str | None, tools: dict[str, Schema], parallel: bool
    ) -> Constraint:
        reply = answer or ""
        if tools:
            start = self._format.start if self._format else ""
            rest = lark.rule(either([self._call(lark, *tool) for tool in tools.items()]))
            later = rf' ("\n" {lark.marker(start)} {rest})*' if parallel else ""
            reply = self._answer_or_calls(lark, answer, start, rest + later)
        if self._is_reasoning(prompt) and len(self._end_tokens) == 1:
            gate = Gate(self._end_tokens[0], self._is_quotation_mark)
            return Constraint(lark.source(f"{_LINE_BREAKS} {reply}"), gate)
        end = lark.marker(self._end)
        reasoning = f"{ANY_TEXT} {end} {_LINE_BREAKS}"
        if self._closes_on_a_new_line:
            quoted, closed = (f"/(?s:.*)[{sign}{_QUOTES}]/" for sign in ("", "^"))
            reasoning = f"({quoted} {end})* {closed}? {end} {_LINE_BREAKS}"
        if self._is_reasoning(prompt):
            reply = f"{reasoning} {reply}"
        elif self._may_reason(prompt) and self._closing != self._end:  # it has a token of its own
            reply = f"({lark.marker(self._start)} {reasoning})? {reply}"
        return Constraint(lark.source(reply))

    def _read_reasoning(
        self, scan: Scanner, out: Output, calls: InlineCalls | None
    ) -> Reading[None]:
        thoughts = Scanner(
            lambda inner: calls.read_reasoning(inner, out) if calls else inner.rest(out.reasoning)
        )
        quote = f"[{_QUOTES}]" if self._closes_on_a_new_line else "(?!)"
        closing = rf"(?:(?P<quote>{quote})|\n{{0,32}}){self._closing}"
        while found := (yield from scan.before(closing, thoughts.feed, flags=True)):
            scan.skip(found[0])
            if not found["quote"]:
                out.is_reasoning = False
                break
            thoughts.feed(found[0])
        goes_on = yield from scan.before(r"[^\n]", discard)
        thoughts.finish(cut_off=bool(goes_on) or scan.is_cut_off)

    def _is_quotation_mark(self, token: int) -> bool:
        return self._closes_on_a_new_line and self._spelling.text(token).endswith(tuple(_QUOTES))

    def _answer_or_calls(self, lark: Lark, answer: str | None, start: str, rest: str) -> str:
        """The rule for a reply. `rest` is for calls, after the marker that starts the first."""
        calls = f"{lark.marker(start)} {rest}"
        if answer != ANY_TEXT:  # calls may follow free text, but not JSON
            return either([answer, calls] if answer else [calls])
        if self._spelling.tokens_in(start):
            return f"{answer} ({calls})?"
        # Free text could spell this marker, and go on with a call that nothing checks.
        if start:
            return either([answer, f"{lark.shortest(f'{ANY_TEXT} {literal(start)}')} {rest}"])
        return either([lark.terminal(rf'{ANY_TEXT} & ~/[\s\[]*\{{\s*"(name|type)"(?s:.*)/'), calls])

    def _call(self, lark: Lark, name: str, parameters: Schema) -> str:
        """The rule for a call, after the marker that starts it."""
        if isinstance(calls := self._format, JsonFormat):
            head = literal(f'{calls.before}{{"name": {literal(name)}, "{calls.key}": ')
            end = lark.marker("}" + calls.after + calls.end)
            return f"{head} {json_arguments(lark, parameters)} {end}"
        if self.call_format == QWEN_TAGS:
            return tagged_call(lark, QWEN, name, parameters)
        raise DFlashError(
            f"This model's tool calls ({self.call_format or 'none known'}) cannot be held to a "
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
