"""The headers of gpt-oss and Muse, in the forms that the models write."""

import pytest

from .replies import ANSWER, REASONED, calls, encode, prompt_of, read, reader_of, run

NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.wait <|constrain|>json",
        "<|channel|>commentary to=functions.wait<|constrain|>json",
        "<|channel|>analysis to=functions.wait code",
        " to=functions.wait<|channel|>commentary",
        "<|channel|>commentary to=wait",
    ],
)
def test_harmony_headers_of_a_call(header):
    message = read("gpt-oss", header + '<|message|>{"seconds":1}')
    assert calls(message) == [("wait", {"seconds": 1})] and "reasoning_content" not in message


def test_several_messages_become_paragraphs():
    parts = [("analysis", "a"), ("commentary", "b"), ("analysis to=python", "c"), ("final", "d")]
    message = read("gpt-oss", NEXT.join(f"<|channel|>{to}<|message|>{text}" for to, text in parts))
    assert message == {"role": "assistant", "reasoning_content": "a\n\nc", "content": "b\n\nd"}


@pytest.mark.parametrize(
    "invented", ["functions.wait to=assistant<|channel|>commentary", "assistant<|channel|>final"]
)
def test_a_model_that_runs_past_its_call_is_stopped(invented):
    reader = reader_of("gpt-oss")
    reply = f" to=functions.wait<|message|>{{}}<|call|><|start|>{invented}<|message|>Done"
    message = run(reader, encode("gpt-oss", reply))
    assert calls(message) == [("wait", {})] and message["content"] is None and reader.stopped


@pytest.mark.parametrize("family", ["muse", "gpt-oss"])
def test_text_without_a_header_is_the_answer(family):
    assert read(family, "Hello there")["content"] == "Hello there"
    assert read(family, "<|message|>Hello")["content"] == "Hello"


@pytest.mark.parametrize("family", ["muse", "gpt-oss"])
def test_a_prompt_that_ends_inside_a_message_is_continued(family):
    prompt = prompt_of(family)
    assert read(family, " to=me", prompt=prompt + ANSWER[family] + "Give")["content"] == " to=me"
    start, rest = REASONED[family].split("é")
    message = read(family, f"so{rest}{ANSWER[family]}Yes", prompt=prompt + start)
    assert (message["reasoning_content"], message["content"]) == ("so.", "Yes")


def test_muse_may_make_two_calls_in_a_block_or_write_json():
    invoke = '<atem:invoke name="wait.wait">\n</atem:invoke>\n'
    block = f" to=wait<|message|><atem:function_calls>\n{invoke * 2}</atem:function_calls>"
    assert calls(read("muse", block)) == [("wait", {})] * 2
    assert calls(read("muse", ' to=wait<|message|>{"seconds": 1}')) == [("wait", {"seconds": 1})]
