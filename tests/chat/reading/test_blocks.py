"""The families that mlx-lm's parsers read, and other families' markers of reasoning."""

import pkgutil

import pytest
from mlx_lm import tool_parsers

from dflash2_mlx import DFlashError
from tests.support.formats import Family

from .replies import (
    TOOLS,
    calls,
    format_of,
    json_call,
    muse_call,
    qwen_call,
    raw_calls,
    read,
    runnable,
    written,
)

GLM = "<tool_call>write<arg_key>text</arg_key><arg_value>é</arg_value></tool_call>"
WRITTEN = {
    "function_gemma": "<start_function_call>call:write{text:<escape>é<escape>}<end_function_call>",
    "gemma4": '<|tool_call>call:write{text:<|"|>é<|"|>}<tool_call|>',
    "glm47": GLM,
    "json_tools": json_call("write", text="é"),
    "kimi_k2": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.write:0"
        '<|tool_call_argument_begin|>{"text": "é"}<|tool_call_end|><|tool_calls_section_end|>'
    ),
    "kimi_k3": (
        '<|open|>tools<|sep|><|open|>call tool="write"<|sep|><|open|>argument key="text"<|sep|>é'
        "<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|>"
    ),
    "laguna": GLM,
    "longcat": GLM.replace("</", "</longcat_")
    .replace("<a", "<longcat_a")
    .replace("<t", "<longcat_t"),
    "minicpm5": '<function name="write"><param name="text">é</param></function>',
    "minimax_m2": (
        '<minimax:tool_call>\n<invoke name="write">\n<parameter name="text">é</parameter>\n'
        "</invoke>\n</minimax:tool_call>"
    ),
    "mistral": '[TOOL_CALLS]write[ARGS]{"text": "é"}',
    "muse_spark": muse_call("write", text="é").partition("<|message|>")[2],
    "pythonic": '<|tool_call_start|>[write(text="é")]<|tool_call_end|>',
    "qwen3_coder": qwen_call("write", text="é"),
}


def test_every_parser_has_an_example():
    assert {module.name for module in pkgutil.iter_modules(tool_parsers.__path__)} == set(WRITTEN)


@pytest.mark.parametrize("parser", WRITTEN)
def test_calls_whole_and_cut_at_every_point(parser):
    family, call = Family(tool_parser=parser), WRITTEN[parser]
    message = read(family, f"I will.\n{call}{call}")
    assert calls(message) == [("write", {"text": "é"})] * 2 and message["content"] == "I will."
    for cut in range(len(call)):
        message = read(family, call[:cut], cut_off=True)
        if cut > call.index("write") + len("write") + (parser in ("minimax_m2", "muse_spark")):
            assert [name for name, _ in raw_calls(message)] == ["write"]
        elif "write" not in call[:cut]:
            assert message == {"role": "assistant", "content": call[:cut]}


@pytest.mark.parametrize("parser", ["glm47", "laguna"])
def test_a_string_between_glms_tags_keeps_its_white_space(parser):
    lines = "\n<arg_key>lines</arg_key>\n<arg_value> [1]\n</arg_value>\n</tool_call>"
    call = GLM.replace("é", "    a < b\n").replace("</tool_call>", lines)
    message = read(Family(tool_parser=parser), call)
    assert calls(message) == [("write", {"text": "    a < b\n", "lines": [1]})]


@pytest.mark.parametrize(
    "body", ["", "{", "3", "[]", '{"name": 1}', '{"name": "\\ud800"}', "[" * 2000]
)
def test_a_block_without_a_name_is_text(body):
    text = f"So\n<tool_call>{body}</tool_call> there"
    assert read("qwen3", text) == {"role": "assistant", "content": text}


@pytest.mark.parametrize("arguments", ['{"text": oops}', '{"text": NaN}'])
def test_a_broken_block_with_a_name_stays_a_call(arguments):
    message = read(
        "qwen3", f'<tool_call>{{"name": "write", "arguments": {arguments}}}\n</tool_call>'
    )
    assert written(message) == [("write", arguments + "}\n")] and not runnable(message)


def test_half_a_surrogate_pair_stays_escaped():
    reply = r'<tool_call>{"name": "write", "arguments": {"text": "\ud800"}}</tool_call>'
    assert raw_calls(read("qwen3", reply)) == [("write", r'{"text": "\ud800"}')]


@pytest.mark.parametrize(
    ("tokens", "reply"),
    [
        (("<|channel>", "<channel|>"), "<|channel>thought\nHmm\n<channel|>Yes"),
        (("<longcat_think>", "</longcat_think>"), "<longcat_think>Hmm</longcat_think>\nYes"),
        (
            ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"),
            "<|open|>think<|sep|>Hmm<|close|>think<|sep|>"
            "<|open|>response<|sep|>Yes<|close|>response<|sep|><|close|>message<|sep|>",
        ),
    ],
)
def test_other_markers_of_reasoning(tokens, reply):
    message = read(Family(added=tokens), reply)
    assert (message["reasoning_content"], message["content"]) == ("Hmm", "Yes")


def test_a_model_with_neither_writes_only_text():
    text = "\n<think>a</think>" + json_call("wait") + " "
    assert read("plain", text) == {"role": "assistant", "content": text}
    assert format_of("plain").layout.call_format is None


@pytest.mark.parametrize("family", ["plain", Family(tool_parser="gemma4")])
def test_calls_that_cannot_be_required_are_refused(family):
    with pytest.raises(DFlashError, match='tool_choice "auto"'):
        format_of(family).constraint("", tools=TOOLS, call_required=True)
