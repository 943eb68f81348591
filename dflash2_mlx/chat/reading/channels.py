"""Replies made of several messages, each with a header that says whom it is for.

<|start|>assistant HEADER <|message|> BODY END. The prompt ends before the first header.
"""

import re
from abc import ABC, abstractmethod
from functools import partial

from ...errors import DFlashError
from ...sampling.grammar import Constraint
from ..grammars.lark import ANY_TEXT, Lark, either, json_arguments
from ..grammars.schemas import Schema, declared_parameters
from ..grammars.tagged import tagged_call
from ..spelling import FLAG, SPACE, Spelling
from ..tags import ATEM
from .output import Output
from .quoting import Quoting
from .scanner import Reading, Scanner, discard
from .tagged_calls import TaggedCalls

START, MESSAGE, CHANNEL = "<|start|>", "<|message|>", "<|channel|>"

_CALL, _CONSTRAIN = "<|call|>", "<|constrain|>"

_CALLS = TaggedCalls(ATEM)
_OPENING = f"{ATEM.opening}|{SPACE}{ATEM.any_function}"


class Channels(ABC):
    reasons = True
    call_format: str  # its name
    end: str  # of a message that is not the last
    reasoning_header: str
    answer_header: str
    call_end: str | None = None  # hands the turn to the tool

    def __init__(self, spelling: Spelling) -> None:
        self._ends = spelling.any_of(filter(None, [self.end, self.call_end]))
        self._starts = spelling.any_of(mark for mark in (START, CHANNEL) if mark in spelling.added)
        # A header that has lost its end must not run through the body and into the next one.
        fields = rf"(?:to=|{FLAG})[^{{\n]{{0,400}}?{SPACE}"
        self._header = f"{SPACE}((?:{fields})??){spelling.pattern(MESSAGE)}"

    @abstractmethod
    def is_reasoning(self, header: str) -> bool: ...

    @abstractmethod
    def called(self, header: str, tools: dict[str, Schema]) -> str | None:
        """The function that the message is for, if it is for one."""

    @abstractmethod
    def calls_rule(self, lark: Lark, tools: dict[str, Schema], parallel: bool) -> str:
        """The grammar's rule for calls, from the first header on."""

    def read_call(self, scan: Scanner, out: Output, name: str) -> Reading[None]:
        out.start_call(name)
        has_arguments = yield from scan.before(r"\S", discard)
        yield from scan.rest(out.arguments)
        if not scan.is_cut_off:
            if not (has_arguments or declared_parameters(out.tools.get(name, {}))):
                out.arguments("{}")
            out.end_call()

    def read(self, scan: Scanner, out: Output, prompt: str, is_json: bool) -> Reading[None]:
        header, is_tools_turn, quoting = _open_header(prompt), False, Quoting()
        while True:
            if header is None:
                header = yield from self._read_header(scan)
            name = self.called(header, out.tools) if out.tools and not quoting.is_in_code else None
            # Without the right end tokens a model goes on to invent the tool's answer.
            if re.match(rf"{re.escape(START)}(?!assistant)", header) or (
                is_tools_turn and not name
            ):
                out.flush()
                out.stopped |= not scan.has_ended
                return
            out.is_reasoning = not name and self.is_reasoning(header)
            body = Scanner(partial(self._read_body, out=out, name=name, quoting=quoting))
            boundary = yield from scan.before(f"{self._ends}|{self._starts}", body.feed)
            body.finish(scan.is_cut_off and not boundary)
            out.is_reasoning = False
            out.end_passage()
            quoting.feed("\n\n" if boundary and boundary[0].endswith(self.end) else "")
            if not boundary:
                return
            yield from scan.take(self._ends)
            header, is_tools_turn = None, boundary[0].lstrip(FLAG) == self.call_end

    def closing(self, last: str, is_repeated: bool) -> str:
        """What ends a message of reasoning. A model that only opens another is made to answer."""
        following = f"{self.end}{START}assistant"
        return following + self.answer_header + MESSAGE if is_repeated else following

    def constraint(
        self, lark: Lark, prompt: str, answer: str | None, tools: dict[str, Schema], parallel: bool
    ) -> Constraint:
        for name in tools:
            if not re.fullmatch(r"[\w.-]{1,256}", name) or not self.called(f"to={name}", tools):
                raise DFlashError(f"This model cannot call a tool named {name!r:.80}. Rename it.")
        calls = [self.calls_rule(lark, tools, parallel)] if tools else []
        answers = [f"{lark.marker(self.answer_header + MESSAGE)} {answer}"] if answer else []
        reply, header = lark.rule(either(answers + calls)), _open_header(prompt)
        if header is None:
            opening = lark.marker(self.reasoning_header + MESSAGE)
            start = f"({opening} {ANY_TEXT} {self.next_message(lark)})? {reply}"
        elif self.is_reasoning(header):
            start = f"{ANY_TEXT} {self.next_message(lark)} {reply}"
        else:
            later_calls = [f"{self.next_message(lark)} {rule}" for rule in calls]
            start = either([answer, *later_calls] if answer else later_calls)
        return Constraint(lark.source(start))

    def next_message(self, lark: Lark) -> str:
        return lark.marker(f"{self.end}{START}assistant")

    def _read_header(self, scan: Scanner) -> Reading[str]:
        """Reads a message's header. Text without one is the answer."""
        if header := (yield from scan.take(self._header)):
            return header[1].replace(FLAG, "")
        if scan.has_ended:  # inside a header, which is a call if its recipient is complete
            begun: list[str] = []
            yield from scan.rest(begun.append)
            return re.sub(r"to=[^\s<]*\Z", "", "".join(begun))
        yield from scan.take(self._starts)
        return ""

    def _read_body(
        self, scan: Scanner, out: Output, name: str | None, quoting: Quoting
    ) -> Reading[None]:
        def show(text: str) -> None:
            quoting.feed(text)
            out.text(text)

        if name:
            return self.read_call(scan, out, name)
        return scan.rest(out.reasoning if out.is_reasoning else show)


def recipient(header: str) -> str:
    found = re.search(r"\bto=([^\s<]+)", header)
    return found[1] if found else ""


def _open_header(prompt: str) -> str | None:
    """The header of the message that the prompt ends inside, if it does."""
    header, found, _ = prompt.rpartition(START)[2].partition(MESSAGE)
    return header if found else None


class Harmony(Channels):
    """gpt-oss: a message has a channel, and a call is JSON sent to `functions.NAME`."""

    call_format = "harmony"
    end, call_end = "<|end|>", _CALL
    tokens = frozenset({START, CHANNEL, MESSAGE, end, _CALL})
    reasoning_header, answer_header = f"{CHANNEL}analysis", f"{CHANNEL}final"

    def __init__(self, spelling: Spelling, end_tokens: set[int]) -> None:
        super().__init__(spelling)
        self._call_ends_reply = spelling.added[_CALL] in end_tokens

    def is_reasoning(self, header: str) -> bool:
        return re.search(rf"{re.escape(CHANNEL)}\s*analysis", header) is not None

    def called(self, header: str, tools: dict[str, Schema]) -> str | None:
        """The function that a message calls, on any channel: the model strays from `commentary`."""
        name = recipient(header)
        if name.startswith("functions."):
            return name.removeprefix("functions.")
        return name if name in tools else None

    def calls_rule(self, lark: Lark, tools: dict[str, Schema], parallel: bool) -> str:
        """The grammar's rule for one call, since the model ends its turn with each."""
        channel = lark.marker(f"{CHANNEL}commentary")
        content_type = f'(" "? {lark.marker(_CONSTRAIN)} "json" | " json")? {lark.marker(MESSAGE)}'
        options = []
        for name, parameters in tools.items():
            to = lark.marker(f" to=functions.{name}")
            # The model writes the first order, and its template the second.
            header = f"({channel} {to} | {to} {channel}) {content_type}"
            options.append(f"{header} {json_arguments(lark, parameters)}")
        return either(options) + ("" if self._call_ends_reply else f" {lark.marker(_CALL)}")


class Muse(Channels):
    """Muse Glimmer: a message goes to itself, to the user, or to a tool as a block of tags."""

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
