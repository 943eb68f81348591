"""The tags that Qwen and Muse write around a call's bare values, and the patterns that find them.

The patterns also find the damaged forms that `tagged_calls` recovers from.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from .spelling import FLAG, SPACE

NAME = r'(?!=)[^<>"\n]{1,256}'
# A tag counts whether it is a token of its own or spelled out.
ANY_CLOSING = rf"{FLAG}?</[\w:.-]{{1,32}}>"
# Any closing tag, or a line with what is left of a tag.
_STRAY = rf"(?:{SPACE}{ANY_CLOSING}|\n(?=[^\n]{{0,32}}[<>])[^\n=]{{1,32}}+(?=\n))"
_STRAYS = _STRAY + "{0,6}?"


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
        return f"(?:{SPACE}{FLAG}?{re.escape(self.block)}){{1,2}}{SPACE}{self.any_function}"

    @property
    def call_start(self) -> str:
        """A pattern for the start of a call that a value quotes, laid out as a real one."""
        return rf"{re.escape(self.block)}\n{re.escape(self.function)}"

    @property
    def any_function(self) -> str:
        """A pattern with the group `name`, and the group `unclosed` if its bracket is missing."""
        end = rf"(?:{re.escape(self.name_end)}|(?P<unclosed>)(?=\n))"
        return f"{re.escape(self.function)}(?P<name>{NAME}){end}"

    @property
    def after_call(self) -> str:
        return f"{FLAG}?{_either([self.block_end, self.function, self.block])}"

    def any_parameter(self, declared: Iterable[str]) -> str:
        """A pattern with the group `key`. The tag of a declared parameter may be misspelled."""
        exact = f"{re.escape(self.parameter)}(?P<key>{NAME}){re.escape(self.name_end)}"
        return f"(?:{self._loose_parameter(declared)}|{exact})"

    def one_of_parameters(self, keys: list[str]) -> str:
        """A pattern for the tag that opens one of them, with or without its bracket."""
        return rf"{re.escape(self.parameter)}{_either(keys)}(?:{re.escape(self.name_end)}|\n)"

    def value_end(self, awaited: list[str]) -> str:
        """A pattern for the end of a value, up to the next tag. The group `tail` stops before that.

        Nothing in a value is escaped, so a closing tag counts only before what may follow it.
        `awaited` are the declared parameters that have not been given yet.
        """
        closing, other = re.escape(self.parameter_end), rf"(?:\n?{ANY_CLOSING})?"
        later = f"{re.escape(self.parameter)}|{self.after_call}|{self._loose_parameter(awaited)}"
        endings = [
            (f"(?:{self.padding})?{closing}{_STRAYS}{SPACE}", later),
            (f"{other}\n?{re.escape(self.function_end)}{_STRAYS}{SPACE}", self.after_call),
            (f"{other}\n", self.one_of_parameters(awaited)),
        ]
        return "|".join(f"(?P<tail>{tail})(?:{following})" for tail, following in endings)

    @property
    def closing_sequence(self) -> str:
        """What a grammar keeps out of a value: `value_end` at its plainest, for another engine."""
        ends = _either([self.parameter_end, self.function_end])
        following = _either([self.parameter, self.block_end, self.function, self.block])
        return f"{ends}(?:{SPACE}</[a-z_:]+>)*{SPACE}{following}"

    def _loose_parameter(self, keys: Iterable[str]) -> str:
        return rf'<[\w:]{{1,24}}(?: \w{{1,8}})?= ?"?(?P<key>{_either(keys)})"?(?:>|(?=\n))'


def _either(texts: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, texts)) or '(?!)'})"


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
