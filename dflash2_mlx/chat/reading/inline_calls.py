"""Finds the calls in running text, and tells those that are made from those that are quoted.

1. What the model wrote decides the format, whichever one its folder names.
2. A line that opens an offered function is a call, even without the tag that opens a block.
3. A call that the text quotes is text: in code, in a block quote, or in the middle of a sentence.
4. A call inside the reasoning is reasoning, unless it is the last thing in the reply.

Under the last two rules a call is read on trial, and held back until it is known where it ends.
"""

from re import Match

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..spelling import FLAG, SPACE, Spelling
from ..tags import ATEM, QWEN
from .blocks import Blocks, JsonCalls
from .call_format import QWEN_JSON, QWEN_TAGS, CallFormat, JsonFormat
from .output import Output
from .quoting import Quoting
from .scanner import Reading, Scanner, Sink, discard
from .tagged_calls import TaggedCalls

Format = TaggedCalls | Blocks
Opening = tuple[Format, Match[str]]

_TAGGED = TaggedCalls(QWEN)
_BARE = QWEN.any_function + r"(?=[ \t\r]{0,8}[\n<{])"  # before other words, it is only spoken of


class InlineCalls:
    def __init__(self, tokenizer: TokenizerWrapper, spelling: Spelling, calls: CallFormat) -> None:
        self._has_tags = calls.start == QWEN.block
        self._formats: list[Format] = []
        if self._has_tags:
            self._formats += [_TAGGED, JsonCalls(spelling, QWEN_JSON)]
        elif isinstance(calls, JsonFormat):
            self._formats.append(JsonCalls(spelling, calls))
        if calls.start == ATEM.block:
            self._formats.append(TaggedCalls(ATEM))
        elif not isinstance(calls, JsonFormat) and calls.name != QWEN_TAGS:
            self._formats.append(Blocks(spelling, calls))
        self._framing = spelling.any_of(tokenizer.structural_markers)
        self.opening = "|".join(each.opening for each in self._formats)
        # A call without a marker is not searched for, as it can only open the answer.
        self._any_start = self.opening if calls.start else "(?!)"
        if self._has_tags:
            self._any_start += rf"|{SPACE}\n{_BARE}"

    def read_reasoning(self, scan: Scanner, out: Output) -> Reading[None]:
        """Reads a text that holds the reasoning alone. It is cut off if the reply goes on."""
        quoting = Quoting()
        while (yield from self._to_made_call(scan, out, out.reasoning, self._any_start, quoting)):
            scan.mark()
            out.trial = trial = Output(out.tools, strict=out.strict)
            while (yield from self._read_block(scan, trial)):
                pass
            goes_on = yield from scan.before(r"\S", discard)
            out.trial = None
            if goes_on or scan.is_cut_off or not trial.has_whole_calls:
                out.reasoning(scan.recall())
                continue
            scan.rewind()
            while (yield from self._read_block(scan, out)):
                pass
            return

    def read_answer(self, scan: Scanner, out: Output) -> Reading[None]:
        quoting, stops = Quoting(), f"{self._any_start}|(?P<framing>{self._framing})"
        while (yield from self._to_made_call(scan, out, out.text, stops, quoting)):
            earlier = out.calls
            yield from self._read_block(scan, out)
            if out.calls > earlier:
                quoting = Quoting()
                out.end_passage()
                yield from scan.before(r"\S", discard)

    def _to_made_call(
        self, scan: Scanner, out: Output, sink: Sink, stops: str, quoting: Quoting
    ) -> Reading[bool]:
        """Hands on the text before the next call that is not quoted, and gives whether there is
        one."""

        def show(text: str) -> None:
            quoting.feed(text)
            sink(text)

        follows_a_quoted_call = False
        while True:
            if not (found := (yield from self._call_here(scan, out))):
                follows_a_quoted_call = False
                if not (found := (yield from self._to_next_call(scan, out, show, stops))):
                    return False
            opening = found[1][0]
            gap = opening.removesuffix(opening.lstrip())
            if not (follows_a_quoted_call or quoting.quotes(gap)):
                return True
            # It is read as a call, so that a fence in one of its values closes none around it.
            scan.mark()
            yield from self._read_block(scan, Output(out.tools, strict=out.strict))
            sink(scan.recall())
            quoting.feed(gap + "call")
            follows_a_quoted_call = True

    def _to_next_call(
        self, scan: Scanner, out: Output, sink: Sink, stops: str
    ) -> Reading[Opening | None]:
        """Hands on the text before the next call. Of the other `stops`, `framing` is dropped."""
        while not (call := (yield from self._call_here(scan, out))):
            if not (found := (yield from scan.before(stops, sink))):
                return None
            if call := (yield from self._call_here(scan, out)):
                break
            scan.skip(found[0])
            if not found.groupdict().get("framing"):
                sink(found[0].replace(FLAG, ""))
        return call

    def _call_here(self, scan: Scanner, out: Output) -> Reading[Opening | None]:
        for each in self._formats:
            if (opening := (yield from scan.peek(each.opening))) and each.accepts(opening, out):
                return each, opening
        bare = (yield from scan.peek(rf"(?:{SPACE}\n)?{_BARE}")) if self._has_tags else None
        # No grammar has checked such a call, so a strict tool gets none.
        return (_TAGGED, bare) if bare and bare["name"] in out.tools.keys() - out.strict else None

    def _read_block(self, scan: Scanner, out: Output) -> Reading[bool]:
        """Reads the calls that start here, and gives whether any does."""
        if found := (yield from self._call_here(scan, out)):
            each, opening = found
            scan.skip(opening[0])
            yield from each.read(scan, out, opening)
        return found is not None
