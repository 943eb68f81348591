"""Qwen's and Muse's calls: bare values, typed by the tool's schema."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash2_mlx.chat.reading.format import reply_format
from dflash2_mlx.chat.reading.values import ValueWriter
from tests.support.tiny import tiny_tokenizer

from .replies import (
    CALL,
    REASONED,
    TOOLS,
    calls,
    prompt_of,
    qwen_call,
    read,
    run,
    runnable,
    tool,
    written,
)

STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
LONG_LIST = list(range(100))
PYTHON = {"it's": 'a "b"\n\0\\x', "both": "'\"", "True": [False, None]}
DEFINITIONS = {
    "text": STRING,
    "a/b": {"allOf": [{"$ref": "#/$defs/text"}]},
    "loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 9},
}
VALUES = [
    (STRING, "null", "null"),
    (STRING, "007", "007"),
    (STRING, '{"a": 1}', '{"a": 1}'),
    (STRING, "", ""),
    (STRING, "\n  indented\n\n", "\n  indented\n\n"),
    (STRING, 'a "\\n" \0 <think> </think> <tool_call>', 'a "\\n" \0 <think> </think> <tool_call>'),
    (INTEGER, " 7 ", 7),
    (INTEGER, "007", "007"),
    (INTEGER, "9" * 200, int("9" * 200)),
    ({"type": "number"}, "NaN", "NaN"),
    ({"type": "boolean"}, "True", True),
    ({"type": "array"}, '["a\nb"]', ["a\nb"]),
    ({"type": "array"}, str(LONG_LIST), LONG_LIST),
    ({"type": ["string", "array"]}, "[" * 3000, "[" * 3000),
    ({"type": "array"}, str(["a"] * 99), ["a"] * 99),
    ({"type": "object"}, str(PYTHON), PYTHON),
    ({"type": "array"}, "['a' 'b']", "['a' 'b']"),
    ({"type": ["string", "array"]}, "['a']", "['a']"),
    ({"type": "STRING"}, "12", "12"),
    ({"type": ["str", "None"]}, "12", "12"),
    ({"type": ["string", "null"]}, "null", None),
    ({"type": ["string", "null"]}, "12", "12"),
    ({"type": ["string", "null"]}, '"quoted"', '"quoted"'),
    ({"type": ["string", "null"]}, str(LONG_LIST), str(LONG_LIST)),
    ({"type": ["string", "array"]}, str(LONG_LIST), LONG_LIST),
    ({"type": ["string", "array"]}, f"{LONG_LIST} and more", f"{LONG_LIST} and more"),
    ({"anyOf": [INTEGER, NULL]}, "12", 12),
    ({"anyOf": [STRING, NULL]}, "true", "true"),
    ({"oneOf": [STRING, INTEGER]}, "007", "007"),
    ({"enum": ["1", "2"]}, "1", "1"),
    ({"const": 1}, "1", 1),
    ({"$ref": "#/$defs/a~1b"}, "12", "12"),
    ({"$ref": "#/$defs/loop"}, "12", 12),
    ({"$ref": "#/nowhere"}, "12", 12),
    ({"type": [[]], "anyOf": 3, "enum": 4}, "12", 12),
    (True, "text", "text"),
]


@pytest.mark.parametrize("family", ["qwen", "muse"])
@pytest.mark.parametrize(("schema", "text", "expected"), VALUES, ids=lambda v: str(v)[:24])
def test_a_value_is_typed_by_its_schema(family, schema, text, expected):
    tools = [tool("f", x=schema)]
    tools[0]["function"]["parameters"]["$defs"] = DEFINITIONS
    [(_, arguments)] = calls(
        read(family, REASONED[family] + CALL[family]("f", x=text), tools=tools)
    )
    assert arguments == {"x": expected} and type(arguments["x"]) is type(expected)


@pytest.mark.parametrize(("family", "prefix"), [("qwen", ""), ("muse", "atem:")])
@pytest.mark.parametrize(
    "value", ["a</@parameter>b", "a\n</@parameter>\nb", "</@parameter></function>"]
)
def test_a_value_may_hold_its_closing_tag(family, prefix, value):
    values = {"text": value.replace("@", prefix), "lines": []}
    message = read(family, REASONED[family] + CALL[family]("write", **values))
    assert calls(message) == [("write", values)]


@pytest.mark.parametrize(
    "text",
    ["Use <tool_call> for it", "<tool_call>\n<function=wri", "<tool_call>\n{}\n</tool_call>"],
)
@pytest.mark.parametrize("cut_off", [False, True])
def test_a_call_that_breaks_before_its_name_is_text(text, cut_off):
    message = read("qwen", REASONED["qwen"] + text, cut_off=cut_off)
    assert message["content"] == text and "tool_calls" not in message


@pytest.mark.parametrize(
    "ending",
    [
        "\n</parameter>\n</function>",
        "\n</parameter>\n</tool_call>",
        "\n</function>\n</tool_call>",
        "</parameter></function></tool_call>\n",
    ],
)
def test_a_call_that_breaks_later_is_still_a_call(ending):
    message = read("qwen", "</think><tool_call>\n<function=write>\n<parameter=text>\nabc" + ending)
    assert calls(message) == [("write", {"text": "abc"})] and message["content"] is None


def test_the_end_token_after_a_value_ends_only_a_call_that_lacks_nothing():
    for values, is_whole in [({"text": "a"}, False), ({"text": "a", "lines": []}, True)]:
        reply = qwen_call("write", **values).removesuffix("\n</function>\n</tool_call>")
        assert runnable(read("qwen", "</think>" + reply)) == [("write", values)] * is_whole


def test_a_call_that_is_cut_off_does_not_look_finished():
    reply = "</think>" + qwen_call("write", text="rm -r /tmp/x").partition("tmp")[0]
    assert written(read("qwen", reply, cut_off=True)) == [("write", '{"text": "rm -r /')]


def test_text_around_calls():
    reply = f"</think>I will.\n\n{qwen_call('unlisted', n=1)}\n{qwen_call('f.wait')}\nDone."
    message = read("qwen", reply, stop=[".!"])
    assert calls(message) == [("unlisted", {"n": 1}), ("wait", {})]
    assert message["content"] == "I will.\n\nDone."


def test_a_call_inside_a_json_answer_is_not_made():
    call = "<tool_call><function=wait></function></tool_call>"
    assert read("qwen", f'</think>["{call}"]', answer_is_json=True)["content"] == f'["{call}"]'
    assert calls(read("qwen", f"</think>\n\n{call}", answer_is_json=True)) == [("wait", {})]


def test_with_thinking_off_all_is_the_answer():
    prompt = prompt_of("qwen", enable_thinking=False)
    assert read("qwen", "<think>a</think>", prompt=prompt)["content"] == "<think>a</think>"


def test_qwens_template_is_enough_to_know_its_calls():
    tokenizer = tiny_tokenizer()
    reader = reply_format(tokenizer).reader("", TOOLS)
    assert calls(run(reader, tokenizer.encode(qwen_call("wait")))) == [("wait", {})]


@pytest.mark.parametrize("family", ["qwen", "muse"])
def test_the_end_token_inside_a_value_leaves_the_call_unfinished(family):
    reply = REASONED[family] + CALL[family]("write", text="EOS = @").partition("@")[0]
    assert written(read(family, reply)) == [("write", '{"text": "EOS = ')]


def test_no_call_follows_an_unfinished_one():
    broken = CALL["muse"]("write", text="a@").partition("@")[0]
    reply = f"{broken}<|eom|><|start|>assistant{CALL['muse']('wait')}"
    assert written(read("muse", reply)) == [("write", '{"text": "a')]


def test_a_value_may_hold_the_opening_tag_of_one_that_was_given():
    values = {"lines": [], "text": "a\n<parameter=lines>\nb"}
    assert calls(read("qwen", "</think>" + qwen_call("write", **values))) == [("write", values)]


def array_written(pieces):
    """What is sent before the value ends, and the value that a client then has."""
    sent = []
    writer = ValueWriter("x", frozenset({"array"}), sent.append)
    for piece in pieces:
        writer.feed(piece)
    early = "".join(sent)
    writer.close()
    return early, json.loads("{" + "".join(sent) + "}")["x"]


def test_a_long_array_with_raw_line_breaks_streams():
    early, value = array_written('[{"old": "' + "a\n" * 99 + '", "n": -1.5e3, "b": [true, {}]}]')
    assert value == [{"old": "a\n" * 99, "n": -1500, "b": [True, {}]}]
    assert early == f'"x": {json.dumps(value)}'.replace("-1500.0", "-1.5e3")


@pytest.mark.parametrize("ending", ['"},]', '"}}]', '"}', '", "all": Yes}]', '"}] ok', '\\d"}]'])
def test_a_long_array_that_breaks_arrives_as_a_string_like_a_short_one(ending):
    for length in (5, 150):
        text = '[{"old": "' + "x" * length + ending
        assert array_written(text)[1] == text


@given(st.lists(st.sampled_from([*'[]{},:" \n\\1-.', '"a"', '{"a":', "null", "\\u00e9", "],"])))
def test_any_long_array_is_valid_and_keeps_its_data(pieces):
    pieces = ["[" + "0, " * 50, *pieces, "]"]
    text = "".join(pieces)
    try:
        expected = json.loads(text, strict=False)
    except ValueError:
        expected = text
    assert array_written(pieces)[1] == expected
    assert array_written(text) == array_written([text])
