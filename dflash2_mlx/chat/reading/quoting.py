"""Follows a text that comes in pieces, to tell whether a call at its end would only be quoted."""

import re

_ITEM = r" {0,8}(?:[-*+]|\d{1,3}[.)]) {1,4}"  # what opens an item of a list
_FENCE = re.compile(r"[ \t]*(`{3,}(?=[^`]*\Z)|~{3,})(.*)")
_LATE_FENCE = re.compile(r"(?<!`)(`{3,})[\w+#.-]*\s*\Z")  # after other words
_PRE, _PRE_END = re.compile(r" {0,3}<pre\b"), "</pre>"
# A block quote, an indented block, or a list's item with no words yet.
_QUOTING_START = re.compile(rf"(?: {{0,3}}|{_ITEM})>|(?: {{4}}|\t|{_ITEM})\s*\Z")
_QUOTING_END = re.compile(
    r"""(?: (?<![^\s(:])(?:["']|[*_]{1,3})        # a quotation mark or emphasis that opens
          | [(\[\u201c\u2018\u201e\xab\u300c\u300e] # a mark that can only open
          | <(?:code|pre)\b[^<>]{0,80}> | <!--\ ?
          | (?:[^\W\d]|,|\be\.g\.|\bi\.e\.)\      # the middle of a sentence
        )\Z""",
    re.VERBOSE,
)


class Quoting:
    def __init__(self) -> None:
        self._line: list[str] = []
        # The marks that would close a fence, and a span of code, that opened before this line.
        self._fence = self._span = ""

    @property
    def is_in_code(self) -> bool:
        """Whether the text ends inside a code fence or between backticks."""
        return any(self._marks_after("".join(self._line)))

    def quotes(self, gap: str) -> bool:
        """Whether a call is quoted that follows the text after this white space."""
        ahead = Quoting()
        ahead._line, ahead._fence, ahead._span = self._line.copy(), self._fence, self._span
        ahead.feed(gap)
        line = "".join(ahead._line)
        return ahead.is_in_code or bool(_QUOTING_START.match(line) or _QUOTING_END.search(line))

    def feed(self, text: str) -> None:
        for number, piece in enumerate(text.split("\n")):
            if number:
                line, self._line = "".join(self._line), []
                self._fence, span = self._marks_after(line)
                self._span = span if line.strip() else ""  # a span ends with its paragraph
            self._line.append(piece)

    def _marks_after(self, line: str) -> tuple[str, str]:
        if self._fence == _PRE_END or (not self._fence and _PRE.match(line)):
            return "" if _PRE_END in line else _PRE_END, ""
        found = _FENCE.match(line if self._fence else re.sub(f"^{_ITEM}", "", line))
        if self._fence:
            closes = found and found[1].startswith(self._fence) and not found[2].strip()
            return "" if closes else self._fence, ""
        if found:
            return found[1], ""
        span = self._span
        for marks in re.findall(r"(?<!\\)`+", line):
            if not span:
                span = marks
            elif marks == span:
                span = ""
        late = _LATE_FENCE.search(line)
        return (span, "") if late and late[1] == span else ("", span)
