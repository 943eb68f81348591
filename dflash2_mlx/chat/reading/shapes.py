"""What an undamaged block looks like, in each format that one of mlx-lm's parsers reads.

Those parsers pick out what they recognize. With one tag damaged they drop a parameter, or join two
values, and report no fault. So a block goes to its parser only if it has its format's shape.
"""

import ast
import re

import regex  # type: ignore[import-untyped]  # unlike `re`, it matches nested brackets

_NAME = r"[\w.-]++"
_QUOTED_NAME = rf"""(?:"[^"<>]++"|'[^'<>]++'|{_NAME})"""
_JSON = r'(?P<json>[{[](?:"(?:[^"\\]|\\.)*+"|[^][{}"]|(?&json))*+[]}])'


def _without(*tags: str) -> str:
    """A pattern for a value, which holds none of these tags."""
    return f"(?:(?!{'|'.join(map(re.escape, tags))}).)*+"


def _keys_and_values(prefix: str) -> str:
    key, value = f"{prefix}arg_key>", f"{prefix}arg_value>"
    text = _without(f"<{key}", f"</{key}", f"<{value}", f"</{value}")
    gap = r"(?:\s|\\n)*+"
    return rf"{_JSON}|{_NAME}(?:{gap}<{key}[^<>]++</{key}{gap}<{value}{text}</{value})*+"


def _elements(tag: str) -> str:
    value = _without(f"<{tag} name", f"</{tag}>")
    return rf"(?:\s*<{tag} name={_QUOTED_NAME}>{value}</{tag}>)*+\s*"


def _kimi_k3() -> str:
    def element(name: str, inner: str) -> str:
        attributes = r'(?: \w+="[^"]*+")*+'
        return rf"\s*<\|open\|>{name}{attributes}<\|sep\|>{inner}\s*<\|close\|>{name}<\|sep\|>"

    text = _without("<|open|>", "<|close|>", "<|sep|>")
    arguments = f"(?:{element('json', text)}|(?:{element('argument', text)})*+)"
    return f"(?:{element('call', arguments)})++"


_ESCAPED = f"<escape>{_without('<escape>', '}')}<escape>"  # its parser ends a call at any brace
_GEMMA_MARK = '<|"|>'
_GEMMA_STRING = f"{re.escape(_GEMMA_MARK)}{_without(_GEMMA_MARK)}{re.escape(_GEMMA_MARK)}"
_KIMI_CALL = rf"\s*{_NAME}:\d+\s*<\|tool_call_argument_begin\|>\s*{_JSON}\s*"
_SHAPES = {
    "function_gemma": rf"call:\w+\{{(?:[\w.-]+:(?:{_ESCAPED}|[^,{{}}<>]++)(?:,|(?=\}})))*+\}}",
    "gemma4": rf"(?:\s*call:[\w-]+(?P<map>\{{(?:{_GEMMA_STRING}|[^{{}}<>]|(?&map))*+\}}))++",
    "glm47": _keys_and_values(""),
    "kimi_k2": rf"(?:\s*<\|tool_call_begin\|>{_KIMI_CALL}<\|tool_call_end\|>)++",
    "kimi_k3": _kimi_k3(),
    "laguna": _keys_and_values(""),
    "longcat": _keys_and_values("longcat_"),
    "minicpm5": rf"{_QUOTED_NAME}>{_elements('param')}",
    "minimax_m2": rf"(?:\s*<invoke name={_QUOTED_NAME}>{_elements('parameter')}</invoke>)++",
    "mistral": rf"(?:(?:[\w-]+\s*\[ARGS\]\s*)?{_JSON}\s*(?:\[TOOL_CALLS\]\s*|\Z))++",
}


def has_shape(format_name: str, body: str) -> bool:
    """Whether the text between a block's markers is undamaged. True for a format unknown here."""
    if format_name == "pythonic":
        return _is_list_of_calls(body.strip())
    return regex.fullmatch(_SHAPES.get(format_name, ".*"), body.strip(), regex.DOTALL) is not None


def _is_list_of_calls(text: str) -> bool:
    try:
        calls = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return isinstance(calls, ast.List) and all(
        isinstance(call, ast.Call) and not call.args for call in calls.elts
    )
