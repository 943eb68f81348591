"""The format of calls, found from what a template writes or asks for."""

from copy import deepcopy

import pytest

from dflash2_mlx import DFlashError
from dflash2_mlx.chat.reading.call_format import named_format
from dflash2_mlx.chat.reading.format import reply_format
from dflash2_mlx.chat.template import ChatTemplate
from dflash2_mlx.sampling.grammar import GrammarCompiler
from tests.support.formats import family_tokenizer

from .replies import QUESTION, TOOLS, calls, encode, run
from .test_grammars import accepts

OBJECT = '{"name": "write", "arguments": {"text": "a"}}'
MADE = [("write", {"text": "a"})]
LLAMA = OBJECT.replace("arguments", "parameters")


def tokenizer_with(written="", asked=""):
    """ChatML that lists the tools, says `asked`, and writes each earlier call like `written`."""
    values = "{{ c.function.arguments | tojson }}"
    call = written.replace("write", "{{ c.function.name }}").replace('{"text": "a"}', values)
    call = call.replace("text", "{{ c.function.arguments | first }}")
    call = call.replace(">a<", ">{{ c.function.arguments.values() | first }}<")
    shared = family_tokenizer("plain")
    tokenizer = type(shared)(deepcopy(shared._tokenizer))
    tokenizer.chat_template = (
        "{% if tools %}<tools>{{ tools | tojson }}</tools>\n" + asked + "{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return tokenizer


def read(reply_format, text):
    return run(reply_format.reader("", TOOLS), encode("plain", text))


@pytest.mark.parametrize(
    "call",
    [
        f"<tool_call>\n{OBJECT}\n</tool_call>",
        f"<tool_call>[{OBJECT}]</tool_call>",
        f"<TOOLCALL>[{OBJECT}]</TOOLCALL>",
        f"<|tool_call|>[{OBJECT}]",
        f"functools[{OBJECT}]",
        LLAMA,
        f"[{OBJECT}]",
        '[TOOL_CALLS]write[ARGS]{"text": "a"}',
        "<tool_call>write<arg_key>text</arg_key><arg_value>a</arg_value></tool_call>",
    ],
)
def test_a_call_is_read_as_the_template_writes_one(call):
    found = reply_format(tokenizer_with(written=call))
    assert found.tools_fault is None
    assert read(found, call)["content"] is None and calls(read(found, call)) == MADE


@pytest.mark.parametrize("shape", ["<tool_call>[@]</tool_call>", "<call>\n@\n</call>"])
def test_a_template_that_only_asks_for_a_format_gets_earlier_calls_in_it(shape):
    example = '{"name": <function-name>, "arguments": <args>}'
    tokenizer = tokenizer_with(asked="Reply like " + shape.replace("@", example))
    message = read(reply_format(tokenizer), call := shape.replace("@", OBJECT))
    assert calls(message) == MADE
    history = [*QUESTION, message, {"role": "tool", "content": "Done"}]
    assert f"assistant\n{call}<|im_end|>" in ChatTemplate(tokenizer).prompt(history, TOOLS).text


@pytest.mark.parametrize("text", [f"Send\n{LLAMA}", '{"name": "Ada", "parameters": {}}', "{}"])
def test_bare_json_is_a_call_only_as_the_whole_answer_and_with_a_tools_name(text):
    found = reply_format(tokenizer_with(written=LLAMA))
    assert read(found, text) == {"role": "assistant", "content": text}


@pytest.mark.parametrize("call", [f"<tool_call>[{OBJECT}]</tool_call>", LLAMA])
def test_a_strict_tool_is_held_to_its_schema_without_a_markers_token(call):
    tokenizer = tokenizer_with(written=call)
    constraint = reply_format(tokenizer).constraint("", tools=TOOLS)
    grammar = GrammarCompiler(family_tokenizer("plain"), len(tokenizer)).compile(constraint)
    assert accepts("plain", grammar, call) and accepts("plain", grammar, "Only <words>.")
    assert not accepts("plain", grammar, call.replace('"a"', "1"))


def test_a_list_has_several_calls():
    found = reply_format(family_tokenizer("plain"), named_format("json_tools"))
    assert calls(read(found, f"<tool_call>[{OBJECT},\n{OBJECT}]</tool_call>")) == MADE * 2


def test_each_fault_names_its_remedy():
    assert "--chat-template" in reply_format(family_tokenizer("plain")).tools_fault
    assert "--tool-call-format" in reply_format(tokenizer_with()).tools_fault
    assert reply_format(tokenizer_with(), named_format("pythonic")).tools_fault is None
    with pytest.raises(DFlashError, match=r"Choose from bare_json, .*qwen3_coder"):
        named_format("../json")
    with pytest.raises(DFlashError, match="Leave out --tool-call-format"):
        reply_format(family_tokenizer("gpt-oss"), named_format("json_tools"))
