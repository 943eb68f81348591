"""Muse Glimmer: a message goes to itself, to the user, or to a tool as a block of tags."""

from .channels import MESSAGE, START, Channels, recipient
from .lark import Lark, either
from .output import Output
from .scanner import SPACE, Reading, Scanner, discard
from .schemas import Schema
from .tag_grammar import tagged_call
from .tagged_calls import TaggedCalls
from .tags import ATEM

_CALLS = TaggedCalls(ATEM)
_OPENING = f"{ATEM.opening}|{SPACE}{ATEM.any_function}"


class Muse(Channels):
    call_format = "muse"
    end = "<|eom|>"
    tokens = frozenset({START, MESSAGE, end})
    reasoning_header, answer_header = " to=self", " to=user"

    def is_reasoning(self, header: str) -> bool:
        return recipient(header) == "self"

    def called(self, header: str, tools: dict[str, Schema]) -> str | None:
        name = recipient(header)
        return None if name in ("", "self", "user", "commentary") else name

    def read_call(self, scan: Scanner, out: Output, name: str) -> Reading[None]:
        """Reads one call.

        The header has named the function, so it is a call even without its block.
        """
        if not (yield from scan.peek(_OPENING, whole=False)):
            yield from super().read_call(scan, out, name)
        while opening := (yield from scan.until(_OPENING, discard)):
            yield from _CALLS.read(scan, out, opening)

    def calls_rule(self, lark: Lark, tools: dict[str, Schema], parallel: bool) -> str:
        options = [
            f"{lark.marker(f' to={name}{MESSAGE}')} {lark.marker(ATEM.block)} "
            + tagged_call(lark, ATEM, name, parameters)
            for name, parameters in tools.items()
        ]
        call = lark.rule(either(options))
        return f"{call} ({self.next_message(lark)} {call})*" if parallel else call
