"""Passes on one call's arguments so that a client can run them only once the call is whole.

What was streamed cannot be taken back, and many clients complete partial JSON by themselves. So
the last brace waits for the call's end, and a call that has none is spoiled for both kinds of
parser: the brace never comes, and each parameter comes again with a value of the wrong type.
"""

import json

from .json_prefix import JsonPrefix
from .schemas import Schema, declared_parameters, parameter_kinds

WRITTEN_KEY = "INVALID_JSON"  # has the text of spoiled arguments. The name is Anthropic's


class Arguments:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._json = JsonPrefix(starts="{")
        self._written: list[str] = []
        self._sent: list[str] = []

    @property
    def is_whole(self) -> bool:
        return self._json.is_whole

    def feed(self, text: str) -> str:
        """Takes more text, and gives what may be sent: valid JSON, short of the last brace."""
        self._written.append(text)
        good = self._json.feed(text)
        if not self._json.closing:
            good = good.removesuffix("}")
        if not self._sent:
            good = good.lstrip()
        if good:
            self._sent.append(good)
        return good

    def spoiled_ending(self) -> str:
        """The text that ends an unfinished call. Of a repeated key, parsers keep the last value."""
        closing = self._json.closing.removesuffix("}") if self._sent else "{"
        # Numbers stay text, as Python refuses to convert a very long one.
        given = json.loads("".join(self._sent) + closing + "}", parse_int=str)
        keys = [*given, *declared_parameters(self._schema)]
        wrong: dict[str, object] = {key: self._wrong_value(key) for key in keys}
        members = json.dumps(wrong | {WRITTEN_KEY: "".join(self._written)})[1:-1]
        return f"{closing}, {members}" if given else closing + members

    def _wrong_value(self, key: str) -> object:
        """A container, since validators convert one scalar to another."""
        return [] if "object" in parameter_kinds(self._schema, key) else {}
