"""Finds the calls in running text, and tells those that are made from those that are quoted.

1. What the model wrote decides the format, whichever one its folder names.
2. A line that opens an offered function is a call, even without the tag that opens a block.
3. A call inside a code fence is text, unless the reply ends without closing the fence.
4. A call inside the reasoning is reasoning, unless it is the last thing in the reply.

Under the last two rules a call is read on trial, and held back until it is known what it is.
"""

import re
from re import Match

from mlx_lm.tokenizer_utils import TokenizerWrapper

from .blocks import Blocks
from .fences import Fences
from .json_calls import JsonCalls
from .output import Output
from .scanner import SPACE, Reading, Scanner, Sink, discard
from .spelling import FLAG, Spelling
from .tagged_calls import TaggedCalls
from .tags import QWEN

Format = TaggedCalls | Blocks

_TAGGED = TaggedCalls(QWEN)
_BARE = QWEN.any_function + r"(?=[ \t\r]{0,8}[\n<{])"  # before other words, it is only spoken of


class InlineCalls:
    def __init__(self, tokenizer: TokenizerWrapper, spelling: Spelling, parser: str) -> None:
        start, end = tokenizer.tool_call_start, tokenizer.tool_call_end
        self._has_tags = parser == "qwen3_coder" or start == QWEN.block
        self._formats: list[Format] = []
        if self._has_tags:
            self._formats += [_TAGGED, JsonCalls(spelling)]
        if parser != "qwen3_coder":
            self._formats.append(Blocks(spelling, start, end, tokenizer.tool_parser))
        self._framing = spelling.any_of(tokenizer.structural_markers)
        self.opening = "|".join(each.opening for each in self._formats)
        self._any_start = self.opening + (rf"|{SPACE}\n{_BARE}" if self._has_tags else "")

    def read_reasoning(self, scan: Scanner, out: Output) -> Reading[None]:
        """Reads a text that holds the reasoning alone. It is cut off if the reply goes on."""
        while (yield from self._to_next_call(scan, out, out.reasoning, self._any_start)):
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
        heeds_fences = True
        fences, stops = Fences(), f"{self._any_start}|(?P<framing>{self._framing})"

        def show(text: str) -> None:
            fences.feed(text)
            out.text(text)

        while (yield from self._to_next_call(scan, out, show, stops)):
            if heeds_fences and fences.open:
                scan.mark()
                if (yield from self._is_example(scan, out, fences)):
                    out.text(scan.recall())
                    continue
                scan.rewind()
                heeds_fences = False
            earlier = out.calls
            yield from self._read_block(scan, out)
            if out.calls > earlier:
                fences.pass_call()
                out.end_passage()
                yield from scan.before(r"\S", discard)

    def _is_example(self, scan: Scanner, out: Output, fences: Fences) -> Reading[bool]:
        """Reads on to the fence's next marks, outside any call, or else to the reply's end.

        Even marks that do not close the fence count here, so that a sloppy example is not run.
        """
        marks = re.escape(fences.open)
        trial, stops = Output(out.tools), f"{self._any_start}|(?P<end>{marks})"
        while (yield from self._to_next_call(scan, out, fences.feed, stops)):
            yield from self._read_block(scan, trial)
            fences.pass_call()
        if found := (yield from scan.take(marks)):
            fences.feed(found[0])
        return bool(found) or scan.is_cut_off or not trial.has_whole_calls

    def _to_next_call(self, scan: Scanner, out: Output, sink: Sink, stops: str) -> Reading[bool]:
        """Hands on the text before the next call, and gives whether there is one.

        Of the other `stops`, the group `framing` is dropped and the group `end` ends the search.
        """
        while not (yield from self._call_here(scan, out)):
            if not (found := (yield from scan.before(stops, sink))):
                return False
            groups = found.groupdict()
            if groups.get("end"):
                return False
            if (yield from self._call_here(scan, out)):
                break
            scan.skip(found[0])
            if not groups.get("framing"):
                sink(found[0].replace(FLAG, ""))
        return True

    def _call_here(self, scan: Scanner, out: Output) -> Reading[tuple[Format, Match[str]] | None]:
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
