"""How a model writes its replies: found once, then asked for readers and grammars."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ...errors import DFlashError
from ...sampling.grammar import Constraint
from ..events import Event
from ..grammars.lark import ANY_TEXT, Lark
from ..grammars.schemas import Schema, strict_names, tool_schemas
from ..spelling import Speller, Spelling
from ..tags import QWEN
from ..traits import Probe, shown_format, shows_tools
from .call_format import QWEN_TAGS, CallFormat, named_format
from .channels import Channels, Harmony, Muse
from .inline import Inline
from .output import Output
from .scanner import Scanner

_NO_PLACE_FOR_TOOLS = (
    "This model's chat template has no place for tools. Start the server with a --chat-template "
    "that shows them, or use a model that was trained to call them."
)
_NO_FORMAT = (
    "This model's chat template shows no known format for tool calls. Start the server with "
    "--tool-call-format to name the one that the model writes."
)


class ReplyReader:
    """Reads one reply, a token at a time."""

    def __init__(self, spell: Speller, scanner: Scanner, output: Output) -> None:
        self.reasoning_tokens = 0  # with the markers that open and close the reasoning
        self._spell, self._scanner, self._output = spell, scanner, output

    @property
    def stopped(self) -> bool:
        """Whether a stop string or the last allowed call has ended the reply."""
        return self._output.stopped

    @property
    def stop_string(self) -> str | None:
        """The one that has ended the reply, if any has."""
        return self._output.stop_string

    @property
    def calls(self) -> int:
        return self._output.calls

    @property
    def is_reasoning(self) -> bool:
        return self._output.is_reasoning

    @property
    def is_inside_a_character(self) -> bool:
        return self._spell.is_inside_a_character

    @property
    def holds_whole_calls(self) -> bool:
        """Whether the reasoning so far ends with whole calls, which an end token would make."""
        return self._output.trial is not None and self._output.trial.has_whole_calls

    def feed(self, token: int) -> list[Event]:
        """Takes any token but the end token, and gives the events that it completes."""
        was_reasoning = self._output.is_reasoning
        self._scanner.feed(self._spell(token))
        self.reasoning_tokens += was_reasoning or self._output.is_reasoning
        return self._output.drain()

    def finish(self, cut_off: bool) -> list[Event]:
        """Ends the reply, and gives what was held back. An unfinished call gets arguments that no
        client can run."""
        self._scanner.finish(cut_off)
        self._output.finish()
        return self._output.drain()


@dataclass(frozen=True)
class ReplyFormat:
    spelling: Spelling
    layout: Inline | Channels
    tools_fault: str | None  # why a request can have no tools, with the remedy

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


def reply_format(tokenizer: TokenizerWrapper, calls: CallFormat | None = None) -> ReplyFormat:
    """`calls` beats the format of calls that the tokenizer and its template show."""
    spelling, probe = Spelling(tokenizer), _probe_of(tokenizer)
    layout: Inline | Channels
    if Harmony.tokens <= spelling.added.keys():
        layout = Harmony(spelling, tokenizer.eos_token_ids)
    elif Muse.tokens <= spelling.added.keys():
        layout = Muse(spelling)
    else:
        layout = Inline(tokenizer, spelling, calls or _own_format(tokenizer, probe))
    if calls and isinstance(layout, Channels):
        raise DFlashError(
            "This model makes its calls in messages of their own, which are always read. "
            "Leave out --tool-call-format."
        )
    if not shows_tools(probe):
        return ReplyFormat(spelling, layout, _NO_PLACE_FOR_TOOLS)
    return ReplyFormat(spelling, layout, None if layout.call_format else _NO_FORMAT)


def _own_format(tokenizer: TokenizerWrapper, probe: Probe) -> CallFormat | None:
    """A template with Qwen's tags beats the folder's parser, which beats what a template shows."""
    template = str(tokenizer.chat_template)
    if QWEN.block in template and QWEN.function in template:
        return named_format(QWEN_TAGS)
    if tokenizer.tool_parser:
        return named_format(tokenizer.tool_parser.__module__.rpartition(".")[2])
    return shown_format(probe)


def _probe_of(tokenizer: TokenizerWrapper) -> Probe:
    def probe(messages: list[dict[str, Any]], **variables: Any) -> str:
        opens = messages[-1]["role"] != "assistant"
        try:
            return tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=opens, **variables
            )
        except Exception:  # a template can raise anything, and there may be none
            return ""

    return probe
