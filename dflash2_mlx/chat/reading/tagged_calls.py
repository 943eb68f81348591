"""Reads calls in tags, whole or damaged. A damaged one comes out as meant, or visibly unfinished.

The rules of recovery:

1. A value ends at its closing tag, if the next tag follows. Stray tags between the two are passed
   over, and a tag that is doubled counts once.
2. Without its closing tag, a value ends where the call does, or at a line that opens a declared
   parameter that has not been given yet.
3. The tag that opens a declared parameter, or an offered function, may be spelled wrongly.
4. A call that a value opens is quoted: none of its tags ends the value.
5. Where those rules would lose text or have to guess, the call is left unfinished. That includes
   each place where a parameter that the call lacks may have been lost.

Muse's values have no lines of their own, so a doubled or missing closing tag is always in doubt.
"""

import re
from collections.abc import Iterator
from re import Match

import regex  # type: ignore[import-untyped]  # unlike `re`, it finds near misses

from ..grammars.schemas import declared_parameters, parameter_kinds
from ..spelling import FLAG, SPACE
from ..tags import ANY_CLOSING, NAME, Tags
from .output import Output
from .scanner import Reading, Scanner, discard
from .values import ValueWriter

# How a value of each JSON type ends.
_ENDINGS = {
    "string": "",
    "boolean": "(?i:true|false)",
    "null": "null|None",
    "number": r"\d",
    "array": r"\]",
    "object": r"\}",
}


class TaggedCalls:
    def __init__(self, tags: Tags) -> None:
        self.tags, self.opening = tags, tags.opening

    def accepts(self, opening: Match[str], out: Output) -> bool:
        """Whether a match of `opening` starts a call."""
        return opening["unclosed"] is None or _listed_name(opening, out) in out.tools

    def read(self, scan: Scanner, out: Output, opening: Match[str]) -> Reading[None]:
        """Reads the rest of a block, which may hold several calls."""
        function: Match[str] | None = opening
        while function:
            yield from scan.take(SPACE + re.escape(self._tag_of(function)))
            yield from _Call(self.tags, scan, out, _listed_name(function, out)).read()
            function = yield from scan.take(SPACE + self.tags.any_function)
        while (yield from scan.take(SPACE + ANY_CLOSING, whole=False)):
            pass

    def _tag_of(self, function: Match[str]) -> str:
        return self.tags.function + function["name"] + self.tags.name_end


class _Call:
    def __init__(self, tags: Tags, scan: Scanner, out: Output, name: str) -> None:
        self._tags, self._scan, self._out, self._name = tags, scan, out, name
        self._schema = out.tools.get(name, {})
        self._declared = declared_parameters(self._schema)
        self._values: dict[str, str] = {}  # as they were written, up to their last closing tag
        self._closings = ""  # the tags since the last value

    def read(self) -> Reading[None]:
        self._out.start_call(self._name)
        yield from self._scan.before(r"\S", discard)
        has_json = yield from self._scan.peek(r"\{")
        if (yield from self._read_json() if has_json else self._read_parameters()):
            self._out.end_call()
        else:
            self._out.abandon_call()

    def _read_json(self) -> Reading[bool]:
        """Passes on arguments that the model wrote as JSON. Gives whether they are whole."""
        end = f"{SPACE}{re.escape(self._tags.function_end)}(?={SPACE}{self._tags.after_call})"
        found = yield from self._scan.before(end, self._out.arguments, whole=False)
        yield from self._scan.take(end)
        return bool(found) or not self._scan.is_cut_off

    def _read_parameters(self) -> Reading[bool]:
        """Gives whether they are whole."""
        scan, tags = self._scan, self._tags
        self._out.arguments("{")
        while tag := (yield from scan.take(tags.any_parameter(self._writable), whole=False)):
            yield from scan.take(tags.padding)
            yield from scan.take(rf"\n?{re.escape(tag[0])}{tags.padding}")
            if tag["key"] in self._values or not (yield from self._read_value(tag["key"])):
                return False
        if not (yield from self._read_end()) or self._has_swallowed_a_parameter():
            return False
        self._out.arguments("}")
        return True

    def _read_end(self) -> Reading[bool]:
        """Gives whether the call ends here, and not with text that belongs to no parameter."""
        scan, tags = self._scan, self._tags
        while not (yield from scan.peek(SPACE + tags.after_call, whole=False)):
            is_closed = tags.function_end in self._closings
            if is_closed and not self._missing:
                return True
            if not (closing := (yield from scan.take(SPACE + ANY_CLOSING, whole=False))):
                has_text = yield from scan.peek(r"(?s).")
                return not has_text and (is_closed or not (self._missing or scan.is_cut_off))
            if tags.parameter_end in closing[0] and self._declared:
                return False
            self._closings += closing[0]
        if self._missing and tags.function_end not in self._closings:
            # The block's closing tag may stand in the place of a parameter's opening one.
            yield from scan.take(f"{SPACE}{FLAG}?{re.escape(tags.block_end)}")
            following = yield from scan.peek(SPACE + tags.after_call, whole=False)
            return bool(following) or not (yield from scan.peek(r"(?s)."))
        return True

    def _read_value(self, key: str) -> Reading[bool]:
        """Gives whether it is whole."""
        tags = self._tags
        self._out.arguments(", " if self._values else "")
        value = ValueWriter(key, parameter_kinds(self._schema, key), self._out.arguments)
        awaited = [each for each in self._missing if each != key]
        if (tail := (yield from self._read_to_end(value, awaited))) is None:
            return False
        before, closing, self._closings = tail.rpartition(tags.parameter_end)
        self._values[key] = value.text + before
        if closing and self._has_text_among_the_closings():
            return False
        if closing:
            rest = self._before_closing(value.text, tail)
        else:
            rest = self._without_closing(key, value.text, tail)
        if rest is None:
            return False
        value.feed(rest)
        value.close()
        return True

    def _read_to_end(self, value: ValueWriter, awaited: list[str]) -> Reading[str | None]:
        """Feeds the value, and gives the tags that end it. None if the reply ends inside it, as
        when a model quotes its end token."""
        scan, tags = self._scan, self._tags
        if (yield from scan.peek(tags.one_of_parameters(awaited))):
            return ""
        while end := (yield from scan.before(tags.value_end(awaited), value.feed, whole=False)):
            scan.skip(end["tail"])
            tail = end["tail"].replace(FLAG, "")
            if not self._quotes_an_open_call(value.text):
                return tail
            value.feed(tail)
        tail = scan.dropped.replace(FLAG, "")
        is_closed = tags.parameter_end in tail and tail.rstrip().endswith(">")
        if scan.is_cut_off or not is_closed or self._quotes_an_open_call(value.text):
            return None
        return tail

    def _has_text_among_the_closings(self) -> bool:
        """Whether the strays after a value hold more than tags, so that text would be lost."""
        tags = self._tags
        known = "|".join(map(regex.escape, [tags.function_end, tags.block_end]))
        left = re.sub(ANY_CLOSING, " ", self._closings).split()
        return not all(regex.fullmatch(f"(?:{known}){{e<=2}}", each) for each in left)

    def _quotes_an_open_call(self, text: str) -> bool:
        since_last_call = text.rpartition(self._tags.function_end)[2]
        return re.search(self._tags.call_start, since_last_call) is not None

    def _before_closing(self, text: str, tail: str) -> str | None:
        """The part of `tail` that still belongs to the value, which has `text` so far.

        Of several closing tags the first is the value's own, unless the value quotes it. None if
        that is in doubt.
        """
        tags = self._tags
        *earlier, last = _places(tags.parameter_end, tail)
        ours = f"{re.escape(tags.parameter_end)}|{re.escape(tags.function_end)}"
        opener = tags.parameter.rstrip('="').removesuffix(" name")

        def is_quoted(place: int) -> bool:
            before = text + tail[:place]
            is_in_place = before.endswith(tags.padding) or (
                not before and tail.startswith("\n", len(tags.parameter_end))
            )
            closes_a_quoted_tag = before.count(opener) > before.count(tags.parameter_end)
            has_text_after = re.sub(ours, "", tail[place:last]).strip()
            return bool(not is_in_place or closes_a_quoted_tag or has_text_after)

        place = next((place for place in earlier if not is_quoted(place)), last)
        return tail[:place].removesuffix(tags.padding) if tags.padding or place == last else None

    def _without_closing(self, key: str, text: str, tail: str) -> str | None:
        """The same for a value that lacks its closing tag."""
        tags, closing = self._tags, self._tags.parameter_end
        if closing in text or not tags.padding:  # the first may be its own, before stray text
            return None
        last = tail.partition(tags.function_end)[0].removesuffix("\n")
        if last and (_resembles(closing, last) or last.strip() == f"</{key}>"):
            return last.partition("<")[0].removesuffix(tags.padding)  # it stands in its place
        if last:
            return last if "<" + last.strip("\n</>") in text else None
        # A blank last line may be the value's, or the one that the tag stood on. A bracket may be
        # what is left of the tag.
        line = text.rpartition("\n")[2][-len(closing) - 2 :]
        is_in_doubt = text.endswith("\n") or re.search(f"[<>]|{closing.strip('</>')}", line)
        return None if is_in_doubt else ""

    def _has_swallowed_a_parameter(self) -> bool:
        """Whether a tag inside a value may be a real one, beside which another tag was lost."""
        tags = self._tags
        quoted_call = f"(?s){tags.call_start}.*?{re.escape(tags.function_end)}"
        takes_any_key = not self._declared or self._schema.get("additionalProperties")
        for value in self._values.values():
            text = re.sub(quoted_call, "", value)
            if takes_any_key and f"\n{tags.parameter}" in text:
                return True
            if any(self._opening_of(key) + tags.padding in text for key in self._missing):
                return True
            for place in _places(tags.parameter_end, text):
                before, after = text[:place], text[place + len(tags.parameter_end) :]
                if any(self._may_be_lost_between(before, after, key) for key in self._missing):
                    return True
        return False

    def _may_be_lost_between(self, before: str, after: str, key: str) -> bool:
        """Whether a closing tag between these parts of a value may precede the parameter `key`."""
        tags, tag = self._tags, self._opening_of(key)
        if self._declared[key] or _resembles(tag, after.lstrip()[: len(tag) + 2], key):
            return True
        # XML has elements of this name too. Each that a value opens accounts for a closing tag.
        element = re.escape(tags.parameter_end.replace("/", "")[:-1])
        elements = len(re.findall(rf"(?!{re.escape(tags.parameter)}){element}[ >]", before))
        if elements > before.count(tags.parameter_end) or not re.match(r"[ \r]*\n", after):
            return False
        endings = "|".join(_ENDINGS[kind] for kind in parameter_kinds(self._schema, key))
        return re.search(rf"(?:{endings})\Z", after.rstrip()[-8:]) is not None

    def _opening_of(self, key: str) -> str:
        return self._tags.parameter + key + self._tags.name_end

    @property
    def _missing(self) -> list[str]:
        return [key for key in self._writable if key not in self._values]

    @property
    def _writable(self) -> list[str]:
        return [key for key in self._declared if re.fullmatch(NAME, key)]


def _places(tag: str, text: str) -> Iterator[int]:
    return (found.start() for found in re.finditer(re.escape(tag), text))


def _resembles(tag: str, text: str, key: str = "") -> bool:
    """Whether the text holds a bracket and the tag, with at most two slips outside its `key`."""
    has_bracket = "<" in text or ">" in text
    near_miss = f"(?:{regex.escape(tag)}){{e<=2}}"
    return has_bracket and key in text and regex.search(near_miss, text) is not None


def _listed_name(function: Match[str], out: Output) -> str:
    """The declared tool that a name stands for.

    Models put a namespace before a function that has none.
    """
    name = function["name"].strip()
    bare = name.partition(".")[2]
    return bare if name not in out.tools and bare in out.tools else name
