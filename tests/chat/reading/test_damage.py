"""A search for damage that turns a call into another one that a client could run."""

import json
import random
import re

import pytest

from dflash2_mlx.chat.events import assistant_message
from tests.support.formats import Family
from tests.support.soak import sized

from .replies import (
    BETWEEN_CALLS,
    CALL,
    REASONED,
    encode,
    format_of,
    reader_of,
    runnable,
    tool,
)

STRING = {"type": "string"}
TOOLS = [
    tool("write", ["content"], content=STRING, append={"type": "boolean"}, mode=STRING),
    tool("clean", path=STRING, depth={"type": "integer"}),
]
# Parts of values. Those in the second list are more than some formats can carry.
PLAIN = ["a", "b c", "true", "7", "=", "/"]
HARD = ["\n", " ", '"', "{", "}", "<", ">", "<b>", "</b>", "\n</div>", "```", "</@>x", "\n</@>\nx"]


def text_of(value):
    return value if isinstance(value, str) else json.dumps(value)


def rows(head, row, tail, between="", spell=text_of):
    def write(name, **values):
        written = [row.replace("KEY", k).replace("VALUE", spell(v)) for k, v in values.items()]
        return head.replace("NAME", name) + between.join(written) + tail

    return write


def marked(mark):
    return lambda value: mark + value + mark if isinstance(value, str) else json.dumps(value)


def glm(prefix):
    row = "<@arg_key>KEY</@arg_key><@arg_value>VALUE</@arg_value>".replace("@", prefix)
    return rows(f"<{prefix}tool_call>NAME", row, f"</{prefix}tool_call>")


def in_json(head, tail):
    return rows(head + "{", '"KEY": VALUE', "}" + tail, ", ", json.dumps)


def kimi_k3(name, **values):
    written = "".join(
        f'<|open|>argument key="{key}" type="{"string" if isinstance(value, str) else "json"}"'
        f"<|sep|>{text_of(value)}<|close|>argument<|sep|>"
        for key, value in values.items()
    )
    call = f'<|open|>call tool="{name}"<|sep|>{written}<|close|>call<|sep|>'
    return f"<|open|>tools<|sep|>{call}<|close|>tools<|sep|>"


PARSED = {
    "function_gemma": rows(
        "<start_function_call>call:NAME{",
        "KEY:VALUE",
        "}<end_function_call>",
        ",",
        marked("<escape>"),
    ),
    "gemma4": rows("<|tool_call>call:NAME{", "KEY:VALUE", "}<tool_call|>", ",", marked('<|"|>')),
    "glm47": glm(""),
    "json_tools": in_json('<tool_call>[{"name": "NAME", "arguments": ', "}]</tool_call>"),
    "kimi_k2": in_json(
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.NAME:0"
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
    "kimi_k3": kimi_k3,
    "laguna": glm(""),
    "longcat": glm("longcat_"),
    "minicpm5": rows('<function name="NAME">', '<param name="KEY">VALUE</param>', "</function>"),
    "minimax_m2": rows(
        '<minimax:tool_call>\n<invoke name="NAME">\n',
        '<parameter name="KEY">VALUE</parameter>\n',
        "</invoke>\n</minimax:tool_call>",
    ),
    "mistral": in_json("[TOOL_CALLS]NAME[ARGS]", ""),
    "muse_spark": lambda name, **values: CALL["muse"](name, **values).partition("|>")[2],
    "pythonic": rows("<|tool_call_start|>[NAME(", "KEY=VALUE", ")]<|tool_call_end|>", ", ", repr),
}
TAG = re.compile(r"</?[\w|][^<>\n]*>|\[[A-Z_]+\]")


def slips(tag, others, rng):
    """A tag lost, doubled, cut short, misspelled, or replaced by another. A name in it stays."""
    word = re.match(r"[^=]*", tag)[0]
    places = rng.sample(range(len(word)), 3)
    spelled = [tag[:at] + new + tag[at + 1 :] for at in places for new in ("", "x", tag[at] * 2)]
    spelled += [tag[1:], tag[:-1], tag.replace("/", ""), tag[: len(word) // 2]]
    # A tag that is whole beside a stray letter cannot be told from a value with that letter.
    spelled = [slip for slip in spelled if tag not in slip]
    closings = [other for other in others if other.startswith("</") and other != tag]
    return ["", tag * 2, f"{tag}\n{tag}", *spelled, *closings]


class Reply:
    """Two calls with random values. `text` has a stand-in for each, so that its tags are ours."""

    def __init__(self, name, rng):
        self.family = name if name in CALL else Family(tool_parser=name)
        closing = "atem:parameter" if name == "muse" else "parameter"
        parts = PLAIN + [part.replace("@", closing) for part in HARD] * (name in CALL)
        self._values = ["".join(rng.choices(parts, k=rng.randint(0, 3))) for _ in range(3)]
        calls = [
            ("write", {"content": "@0", "append": True, "mode": "@1"}),
            ("clean", {"path": "@2", "depth": 3}),
        ]
        for _, values in calls:
            for key in rng.sample(sorted(values), len(values)):
                value = values.pop(key)
                if key == "content" or rng.random() < 0.7:
                    values[key] = value
        rng.shuffle(calls)
        self._is_json = name in ("qwen3", "gpt-oss")
        self.meant = [
            (n, json.loads(self.filled(json.dumps(values), is_json=True))) for n, values in calls
        ]
        write = CALL.get(name) or PARSED[name]
        self.text = BETWEEN_CALLS.get(name, "").join(write(n, **values) for n, values in calls)

    def filled(self, text, is_json):
        def value(found):
            chosen = self._values[int(found[1])]
            return json.dumps(chosen)[1:-1] if is_json else chosen

        return re.sub(r"@(\d)", value, text)

    def read(self, text):
        """Reads it in one piece, which is quicker than by tokens and gives the same."""
        text = REASONED.get(self.family, "") + self.filled(text, self._is_json)
        reader, spell = reader_of(self.family, TOOLS), format_of(self.family).spelling.stream()
        reader._scanner.feed("".join(map(spell, encode(self.family, text))))
        return assistant_message(reader.finish(cut_off=False))

    def wrong_calls(self, text):
        # A value's own bracket can mend a tag. That is an undamaged call of another value.
        tags = [TAG.findall(self.filled(each, self._is_json)) for each in (text, self.text)]
        if not self.text.startswith(text) and tags[0] == tags[1]:
            return []
        return [call for call in runnable(self.read(text), TOOLS) if call not in self.meant]


def with_a_slip(text, rng):
    tags = list(TAG.finditer(text))
    for tag in tags:
        before, after = text[: tag.start()], text[tag.end() :]
        for slip in slips(tag[0], sorted({each[0] for each in tags}), rng):
            yield before + slip + after
        yield before + after.removeprefix("\n")


def ended_early(text, rng):
    return (text[:end] for end in range(len(text)))


@pytest.mark.parametrize("damage", [with_a_slip, ended_early])
@pytest.mark.parametrize("name", [*CALL, *PARSED])
def test_no_damage_gives_a_wrong_call(name, damage):
    whole, is_tagged = 0, name in ("qwen", "muse") and damage is with_a_slip
    for seed in range(sized(30 if is_tagged else 4, soak=400)):
        reply = Reply(name, rng := random.Random(seed))
        whole += runnable(reply.read(reply.text), TOOLS) == reply.meant
        damaged = list(damage(reply.text, rng))
        for text in [reply.text, *rng.sample(damaged, sized(12, soak=40))]:
            assert not reply.wrong_calls(text), (seed, text)
    assert whole
