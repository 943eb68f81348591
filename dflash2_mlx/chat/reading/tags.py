"""Calls written as tags around bare values, as Qwen and Muse write them."""

import re
from dataclasses import dataclass
from re import Match

from .output import Output
from .scanner import SPACE, Reading, Scanner, discard
from .schemas import parameter_kinds
from .values import ValueWriter

NAME = r'[^<>"\n]{1,256}'


@dataclass(frozen=True)
class Tags:
    block: str
    block_end: str
    function: str  # then a name, then `name_end`
    function_end: str
    parameter: str  # the same
    parameter_end: str
    name_end: str
    padding: str  # on both sides of a value

    @property
    def opening(self) -> str:
        """A pattern for a call's start, up to the end of its first name. A call that breaks before
        that is text."""
        return SPACE + re.escape(self.block) + SPACE + self._named(self.function, "name")

    @property
    def value_end(self) -> str:
        """A pattern for the end of a value.

        Nothing in a value is escaped, so a closing tag counts only before what may follow it.
        """
        after_value = _either(self.parameter, self.block_end)
        after_function = _either(self.block_end, self.function, self.block)
        closing = re.escape(self.parameter_end) + SPACE
        function_end = re.escape(self.function_end) + SPACE + after_function
        return f"(?:{closing}{after_value}|(?:{closing})?{function_end})"

    def read(self, scan: Scanner, out: Output, opening: Match[str]) -> Reading[None]:
        """Reads the rest of a block, which may hold several calls."""
        function: Match[str] | None = opening
        while function:
            yield from self._read_call(scan, out, _listed_name(function["name"].strip(), out))
            function = yield from scan.take(SPACE + self._named(self.function, "name"))
        yield from scan.take(SPACE + re.escape(self.block_end), whole=False)

    def _read_call(self, scan: Scanner, out: Output, name: str) -> Reading[None]:
        out.start_call(name)
        out.arguments("{")
        ends = _either(self.function_end, self.block_end)
        any_tag, comma = f"{self._named(self.parameter, 'key')}|{ends}", ""
        while (tag := (yield from scan.until(any_tag, discard))) and tag["key"]:
            out.arguments(comma)
            kinds = parameter_kinds(out.tools.get(name, {}), tag["key"])
            value = ValueWriter(tag["key"], kinds, out.arguments)
            if not (yield from self._read_value(scan, value)):
                return
            value.close()
            comma = ", "
        if tag or not scan.is_cut_off:
            out.arguments("}")
            out.end_call()

    def _read_value(self, scan: Scanner, value: ValueWriter) -> Reading[bool]:
        """Reads a value, and gives whether it is whole. A model that quotes its end token ends the
        reply inside a value."""
        yield from scan.take(self.padding)
        end = yield from scan.before(f"(?:{self.padding})?{self.value_end}", value.feed, False)
        return bool(end) or (self.parameter_end in scan.dropped and not scan.is_cut_off)

    def _named(self, tag: str, group: str) -> str:
        return f"{re.escape(tag)}(?P<{group}>{NAME}){re.escape(self.name_end)}"


def _either(*tags: str) -> str:
    return f"(?:{'|'.join(map(re.escape, tags))})"


def _listed_name(name: str, out: Output) -> str:
    """The declared tool that a name stands for.

    Models put a namespace before a function that has none.
    """
    bare = name.partition(".")[2]
    return bare if name not in out.tools and bare in out.tools else name


QWEN = Tags(
    block="<tool_call>",
    block_end="</tool_call>",
    function="<function=",
    function_end="</function>",
    parameter="<parameter=",
    parameter_end="</parameter>",
    name_end=">",
    padding="\n",
)
ATEM = Tags(
    block="<atem:function_calls>",
    block_end="</atem:function_calls>",
    function='<atem:invoke name="',
    function_end="</atem:invoke>",
    parameter='<atem:parameter name="',
    parameter_end="</atem:parameter>",
    name_end='">',
    padding="",
)
