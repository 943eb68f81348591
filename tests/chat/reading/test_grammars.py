"""Grammars accept what a model would naturally write, and only what reads back as asked."""

import json
from functools import cache
from itertools import permutations
from sys import float_info

import jsonschema_rs
import numpy as np
import pytest

from dflash2_mlx import DFlashError
from dflash2_mlx.sampling.grammar import GrammarCompiler
from tests.support.formats import Family, family_tokenizer
from tests.support.soak import sized

from .replies import (
    ANSWER,
    CALL,
    REASONED,
    TOOLS,
    answer,
    calls,
    encode,
    format_of,
    prompt_of,
    reader_of,
    run,
    tool,
    two_calls,
)

each_family = pytest.mark.parametrize("family", REASONED)
tagged = pytest.mark.parametrize("family", ["qwen", "muse"])

POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer"}, "tags": {"type": "array", "maxItems": 2}},
    "required": ["x"],
    "additionalProperties": False,
}
VARIED = tool(
    "varied",
    ["text", "point"],
    text={"type": "string"},
    point={"$ref": "#/$defs/point"},
    unit={"enum": ["c", 'f"/', 3]},
    code={"type": "string", "pattern": r"^\d[a/]+$", "minLength": 3, "maxLength": 4},
    maybe={"anyOf": [{"$ref": "#/properties/code"}, {"type": "null"}]},
    some={"type": ["string", "array"], "items": {"type": "boolean"}},
    count={"type": "integer", "minimum": 1, "maximum": 9},
    never=False,
)
VARIED["function"]["parameters"] |= {"$defs": {"point": POINT}, "additionalProperties": False}
BARE = {"type": "function", "function": {"name": "bare"}}


@cache
def compiler(family):
    return GrammarCompiler(family_tokenizer(family), len(family_tokenizer(family)))


def grammar(family, prompt="", **options):
    prompt = prompt_of(family) if prompt == "" else prompt
    return compiler(family).compile(format_of(family).constraint(prompt, **options))


def required(family, *tools, **options):
    return grammar(family, tools=list(tools), call_required=True, **options)


def accepts(family, compiled, *pieces):
    tokens, matcher = encode(family, *pieces), compiled.matcher.deep_copy()
    if compiled.gate:
        tokens = tokens[tokens.index(compiled.gate.token) + 1 :]
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


def walk(family, compiled, rng):
    """Random tokens to the end. Closing tags are offered whole, or a string would never end."""
    ends = family_tokenizer(family).eos_token_ids
    phrases = ["</parameter>\n", "</atem:parameter>\n", "</function>", "</parameter>", *'"]}[']
    phrases = [encode(family, phrase) for phrase in phrases]
    matcher, tokens = compiled.matcher.deep_copy(), []
    while len(tokens) < 5000:
        step = phrases[rng.integers(len(phrases))]
        if rng.random() < 0.5 or matcher.validate_tokens(step) < len(step):
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
            markers = allowed[allowed >= 256]
            step = [int(rng.choice(markers if len(markers) and rng.random() < 0.2 else allowed))]
        assert not matcher.is_error(), matcher.get_error()
        if step[0] in ends:
            return [compiled.gate.token, *tokens] if compiled.gate else tokens
        matcher.consume_tokens(step)
        tokens += step
    pytest.fail("The walk did not end.")


@each_family
def test_json_follows_the_reasoning(family):
    compiled, value = grammar(family, schema=POINT), {"x": 1, "tags": [{"é": [None]}]}
    for style in ({}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}):
        assert accepts(family, compiled, answer(family, json.dumps(value, **style)))
    for bad in ('{"x": "1"}', '{"x": 1', '{"x": 1}\n', 'Sure: {"x": 1}', '\n\n\n{"x": 1}'):
        assert not accepts(family, compiled, answer(family, bad))
    assert (compiled.gate is not None) == (family == "qwen")


@pytest.mark.parametrize("family", ["qwen3", "muse", "gpt-oss"])
def test_reasoning_may_be_left_out(family):
    assert accepts(family, grammar(family, schema=POINT), ANSWER[family] + '{"x": 1}')


@each_family
def test_a_prompt_that_has_opened_the_answer(family):
    prompt = prompt_of(family, enable_thinking=False) + ANSWER[family]
    compiled = grammar(family, prompt, schema=POINT, tools=[BARE])
    assert accepts(family, compiled, '{"x": 1}')
    assert not accepts(family, compiled, answer(family, '{"x": 1}'))
    closing = REASONED[family].partition(".")[2] if ANSWER[family] else ""
    assert accepts(family, compiled, closing + CALL[family]("bare"))


def test_json_in_a_completion_a_plain_model_and_after_a_longer_marker():
    assert accepts("qwen", grammar("qwen", None, schema=POINT), ' {"x": 1}')
    assert accepts("plain", grammar("plain", schema=POINT), '{"x": 1}')
    gemma = Family(added=("<|channel>", "<channel|>"))
    reply = '<|channel>thought\nHmm\n<channel|>{"x": 1}'
    assert accepts(gemma, grammar(gemma, schema=POINT), reply)


@pytest.mark.parametrize("space", [" " * 5, "\n" * 3, "\n" + " " * 65, "\n \n "])
def test_a_schema_cannot_lift_the_bound_on_whitespace(space):
    lifted = {"whitespace_pattern": r"\s+", "key_separator": r":\s*"}
    compiled = grammar("plain", schema=POINT | {"x-guidance": lifted})
    assert not accepts("plain", compiled, f'{{"x":{space}1}}')


@each_family
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "string", "not": {"const": "a"}},
        {"type": "string", "pattern": "(?=a)"},
        {"type": "strin"},
        {"$ref": "#/nowhere"},
        {"const": "\ud800"},
    ],
    ids=ascii,
)
def test_a_schema_that_cannot_be_honoured_is_refused(family, schema):
    with pytest.raises(DFlashError):
        grammar(family, schema=schema | {"x-guidance": {"lenient": True}})
    with pytest.raises(DFlashError):
        required(family, tool("f", ["x"], x=schema))


@tagged
def test_what_tags_cannot_express_is_refused(family):
    tied = tool("f", a={}, b={})
    tied["function"]["parameters"]["anyOf"] = [{"required": ["a"]}, {"required": ["b"]}]
    with pytest.raises(DFlashError, match="anyOf"):
        required(family, tied)
    for unwritable in (tool("a>b"), tool("f", **{"a\nb": {}})):
        with pytest.raises(DFlashError, match="Rename"):
            required(family, unwritable)


@each_family
def test_a_schemas_text_stays_data(family):
    text = '"} | /.*/\nstart: /.*/ // \\ 🙂'
    slash = {"type": "string", "pattern": "^a/ | /.\\\\/\n$"}
    compiled = required(family, tool("f", ["é /"], **{"é /": {"const": text}}, p=slash))
    for values, is_valid in [
        ({"é /": text}, True),
        ({"é /": text, "p": "a/ "}, True),
        ({"é /": text, "p": "b"}, False),
        ({"é /": "b"}, False),
    ]:
        assert accepts(family, compiled, REASONED[family] + CALL[family]("f", **values)) == is_valid


def test_a_value_cannot_open_a_call_that_the_reader_would_take_for_quoted():
    compiled = required("qwen", *TOOLS)
    start, end = (REASONED["qwen"] + CALL["qwen"]("write", text="@")).split("@")
    assert accepts("qwen", compiled, f"{start}<tool_", f"call> and <function=wait>{end}")
    assert not accepts("qwen", compiled, f"{start}<tool_", f"call>\n<function=wait>{end}")


@each_family
def test_required_calls(family):
    compiled, start, call = required(family, *TOOLS), REASONED[family], CALL[family]
    assert accepts(family, compiled, start + call("write", text="a</parameter>\tb\n", lines=[1]))
    assert accepts(family, compiled, two_calls(family)) == (family != "gpt-oss")
    assert not accepts(family, required(family, *TOOLS, parallel=False), two_calls(family))
    for bad in ("", call("other"), call("write"), call("wait", seconds="soon")):
        assert not accepts(family, compiled, start + bad)
    assert not accepts(family, compiled, answer(family, "No."))


@each_family
def test_optional_calls_leave_the_answer_free(family):
    compiled, start, call = grammar(family, tools=TOOLS), REASONED[family], CALL[family]
    for text in ("", "No <b>call</b>.\n\n\n\n"):
        assert accepts(family, compiled, answer(family, text))
    assert accepts(family, compiled, start + call("wait", seconds=3))
    assert not accepts(family, compiled, start + call("wait", seconds="soon"))
    if family == "qwen":
        assert accepts(family, compiled, f"{start}One moment.\n\n{call('wait', seconds=3)}")


@tagged
def test_bare_values_of_every_kind(family):
    compiled = required(family, VARIED)

    def allows(**values):
        call = CALL[family]("varied", text="", point='{"x": 1}', **values)
        return accepts(family, compiled, REASONED[family] + call)

    good = {"unit": ["c", 3], "code": ["1a/"], "maybe": ["null", "1aa"], "some": ["x", "[true]"]}
    bad = {"unit": ["k", 4], "code": ["1a", "1aaaa"], "some": ["[1]"], "count": [0], "never": [1]}
    assert all(allows(**{key: value}) for key, values in good.items() for value in values)
    assert not any(allows(**{key: value}) for key, values in bad.items() for value in values)


@tagged
def test_parameters_that_the_schema_does_not_list(family):
    open_ended = tool("f", ["a"], n={"type": "boolean"})
    open_ended["function"]["parameters"]["additionalProperties"] = {"type": "integer"}
    compiled, start = required(family, open_ended), REASONED[family]
    assert accepts(family, compiled, start + CALL[family]("f", a=1, b=2))
    for bad in ({"b": 2}, {"a": 1, "b": "x"}, {"a": 1, "n": 2}):
        assert not accepts(family, compiled, start + CALL[family]("f", **bad))


@pytest.mark.parametrize("family", sized(["qwen"], soak=list(REASONED)))
def test_a_long_string_with_a_limit_does_not_exhaust_the_lexer(family):
    compiled = required(family, tool("f", x={"type": "string", "maxLength": 65535}))
    start = "" if compiled.gate else REASONED[family]
    for token in encode(family, start + CALL[family]("f", x="x = [1];\n" * 6_700)):
        compiled.matcher.compute_bitmask()
        assert compiled.matcher.consume_token(token), compiled.matcher.get_error()


def test_gpt_oss_may_write_its_usual_header():
    header = "<|channel|>commentary to=functions.bare <|constrain|>json<|message|>"
    assert accepts("gpt-oss", required("gpt-oss", BARE), header + "{}")


@each_family
def test_random_walks_read_back_as_valid_json_or_calls(family):
    tools, rng, seen = [VARIED, BARE], np.random.default_rng(0), set()
    compiled = grammar(family, schema=POINT, tools=tools)
    schemas = {"varied": VARIED["function"]["parameters"], "bare": {"const": {}}, None: POINT}
    for _ in range(40):
        message = run(reader_of(family, tools, answer_is_json=True), walk(family, compiled, rng))
        assert bool(message["content"]) != ("tool_calls" in message)
        for name, value in calls(message) or [(None, json.loads(message["content"]))]:
            jsonschema_rs.validate(schemas[name], value)
            seen.add(name)
    assert seen == set(schemas)


@each_family
def test_parameters_come_in_any_order_and_each_once(family):
    number = {"type": "integer"}
    compiled = required(family, tool("f", ["b", "c"], a=number, b=number, c=number, dd=number))

    def allows(keys):
        call = CALL[family]("f", **dict.fromkeys(keys, 1)).replace("twice", "b")
        return accepts(family, compiled, REASONED[family] + call)

    assert all(map(allows, [*permutations("abc"), "cb", ["dd", "c", "a", "b"]]))
    assert not any(map(allows, ["", "ab", "c", ["b", "c", "twice"]]))


@each_family
@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^src/|\.md$", ["src/a.py", "a.md"], ["a/src/b", "a.mdx"]),
        (r"(^|/)a(b$|[$|])", ["ab", "x/ab", "a$x", "a|"], ["xab", "abx"]),
        (r"^(?:a|b)+\\$", ["ab\\"], ["ab", "a\\b"]),
    ],
)
def test_anchors_bind_to_their_own_alternative(family, pattern, good, bad):
    compiled = required(family, tool("f", x={"type": "string", "pattern": pattern}))
    for text in good + bad:
        reply = REASONED[family] + CALL[family]("f", x=text)
        assert accepts(family, compiled, reply) == (text in good), text


@each_family
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -(2**62), 0.5),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, 2**62, -1),
        ({"type": "integer", "exclusiveMaximum": 2**63, "minimum": 1 - 2**53}, 7, -(2**53) - 9),
        ({"type": "number", "minimum": -float_info.max, "maximum": float_info.max}, 1.5, [1]),
        ({"type": "number", "minimum": 0, "maximum": float_info.max}, 1.5, -1),
        ({"type": "number", "minimum": float_info.min, "maximum": 2**63 - 1}, 0.001, 0),
        ({"type": "array", "items": {"type": "string", "maxLength": 2**53 - 1}}, ["a"], [1]),
        ({"type": "array", "items": {"type": "STRING", "format": "path"}}, ["a"], [1]),
        ({"type": "dict", "properties": {"format": {"const": {"type": "A"}}}}, {}, {"format": 1}),
    ],
)
def test_schemas_as_generators_write_them(family, schema, good, bad):
    as_call, as_answer = required(family, tool("f", x=schema)), grammar(family, schema=schema)
    for value in (good, bad):
        written = json.dumps(value) if family in ("qwen", "muse") else value
        call = REASONED[family] + CALL[family]("f", x=written)
        assert accepts(family, as_call, call) == (value is good)
        assert accepts(family, as_answer, answer(family, json.dumps(value))) == (value is good)


def test_a_quoted_marker_does_not_start_the_grammar():
    reply = '<think>\nIt has `</think>` in it.\n</think>\n\n{"x": 1}'
    assert accepts("qwen3", grammar("qwen3", schema=POINT), reply)
    assert not accepts("qwen3", grammar("qwen3", schema=POINT), '<think>\n`</think>{"x": 1}')
