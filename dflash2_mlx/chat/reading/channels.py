"""Replies made of several messages, each with a header that says whom it is for.

<|start|>assistant HEADER <|message|> BODY END. The prompt ends before the first header.
"""

import re
from abc import ABC, abstractmethod
from functools import partial

from ...errors import DFlashError
from ...sampling.grammar import Constraint
from .lark import ANY_TEXT, Lark, either
from .output import Output
from .quoting import Quoting
from .scanner import SPACE, Reading, Scanner, discard
from .schemas import Schema, declared_parameters
from .spelling import FLAG, Spelling

START, MESSAGE, CHANNEL = "<|start|>", "<|message|>", "<|channel|>"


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
