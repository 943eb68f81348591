"""Short ways to write a client's messages."""

from functools import cache

from dflash2_mlx.chat.template import ChatTemplate
from tests.support.formats import family_tokenizer

CALLING = ["qwen", "qwen3", "muse", "gpt-oss"]
_PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": _PATH}}
    for name, text in [("read", "Reads a file"), ("write", "Writes a file")]
]


@cache
def _template(family):
    return ChatTemplate(family_tokenizer(family))


def prompt(family, *args, **options):
    return _template(family).prompt(*args, **options)


def template_of(source):
    return ChatTemplate(family_tokenizer("plain"), {"chat_template": source})


def user(content):
    return {"role": "user", "content": content}


def said(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(id, name="read", arguments='{"path": "a.py"}'):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(id, content="Done."):
    return {"role": "tool", "tool_call_id": id, "content": content}
