"""Calls that are damaged, misplaced or only quoted."""

import re

import pytest

from tests.support.formats import Family

from .replies import (
    ANSWER,
    CALL,
    REASONED,
    calls,
    json_call,
    qwen_call,
    raw_calls,
    read,
    runnable,
    tool,
)

STRING = {"type": "string"}
EDIT = [
    tool("edit", ["path", "text", "line"], path=STRING, text=STRING, line={"type": "integer"}),
    tool("wait", ["why"], why=STRING),
]
START = "<tool_call>\n<function=write>\n"
END = "</function>\n</tool_call>"
tagged = pytest.mark.parametrize("family", ["qwen", "qwen3"])  # the second's own format is JSON
both_formats = pytest.mark.parametrize("call", [qwen_call, json_call])


def answer(text, family="qwen", **options):
    return read(family, REASONED[family] + text, **options)


@pytest.mark.parametrize("family", ["qwen", "muse"])
@pytest.mark.parametrize("lost", ["append", "mode"])
def test_the_lost_opening_tag_of_an_optional_parameter_is_noticed(family, lost):
    tools = [tool("write", ["content"], content=STRING, append={"type": "boolean"}, mode=STRING)]
    call = CALL[family]("write", content="a", **{lost: "true"})
    message = answer(re.sub(f"<[^<]*{lost}.?>\n?", "", call), family, tools=tools)
    assert len(raw_calls(message)) == 1 and runnable(message, tools) == []


@pytest.mark.parametrize("slip", ["", "</atem:parameter>" * 2])
def test_muses_doubled_or_lost_closing_tag_leaves_the_call_unfinished(slip):
    call = CALL["muse"]("write", text="a", lines=[1]).replace("</atem:parameter>", slip, 1)
    message = answer(call, "muse")
    assert len(raw_calls(message)) == 1 and runnable(message) == []


def test_a_parameter_that_is_given_twice_leaves_the_call_unfinished():
    row = "<parameter=text>\n{}\n</parameter>\n"
    assert runnable(answer(START + row.format("a") + row.format("b") + END)) == []


def test_xml_with_elements_of_the_same_name_arrives():
    text = '<parameter name="a">\n1\n</parameter>\n<parameter>\n2\n</parameter>\n<end/>'
    tools = [tool("write", text=STRING, mode=STRING)]
    assert calls(answer(qwen_call("write", text=text), tools=tools)) == [("write", {"text": text})]


@tagged
@pytest.mark.parametrize(
    "body",
    [
        "<parameter=text>\nab\n</parameter>\n</parameter>\n<parameter=lines>\n[1]\n</parameter>\n",
        "<parameter=text>\n<parameter=text>\nab\n</parameter>\n<parameter=lines>\n[1]\n</parameter>",
        "<parameter=text>\nab\n</parameter>\n</invoke>\n<parameter=lines>\n[1]\n</parameter>\n</a>\n",
        "<parameter=text>\nab\n</text>\n<parameter=lines>\n[1]\n</paramter>\n",
        "<parameter=text\nab\n<parameter=lines\n[1]\n",
        '<param=text>\nab\n</parameter>\n<parameter name="lines">\n[1]\n</parameter>\n',
        "<parameter=text>\nab\n</parameter>\n<parameter=lines>\n[1]\n</parameter>\n</function>\n",
        '{"text": "ab", "lines": [1]}\n',
    ],
)
def test_what_was_meant_is_recovered(family, body):
    message = answer(START + body + END + "\n</tool_call>", family)
    assert calls(message) == [("write", {"text": "ab", "lines": [1]})]
    assert message["content"] is None


@pytest.mark.parametrize(
    "body",
    [
        "ab\n</parameter>\n<parameter=lines>\n[1]\n</parameter>\n",
        "<parameter=lines>\n[1]\n</parameter>\nab\n</parameter>\n",
        "<parameter=text>\nab\n</parameter>\nparameter=lines>\n[1]\n</parameter>\n",
        "<parameter=text>\nab\n<parameter>\n",
        "<parameter=text>\n<b>a</b>\n</div>\n",
        "<parameter=text>\nab\n</parameter>\nAnd now:\n<parameter=lines>\n[1]\n</parameter>\n",
        "<parameter=text>\nab\n</parameter>\nThat is all.\n",
    ],
)
def test_where_it_would_have_to_guess_the_call_is_unfinished(body):
    message = answer(START + body + END + "\n" + qwen_call("wait"))
    assert len(raw_calls(message)) == 1 and runnable(message) == []


@pytest.mark.parametrize("second", [qwen_call("wait"), qwen_call("write", text="cd")])
@pytest.mark.parametrize(
    "ending", ["</parameter>\n</function>\nAnd now:\n", "</tool_call>\n", "An example:\n"]
)
def test_a_value_that_runs_into_another_call_is_unfinished(ending, second):
    message = answer(f"{START}<parameter=text>\nab\n{ending}{second}")
    assert len(raw_calls(message)) == 1 and runnable(message) == []


def test_a_parameter_ends_a_value_that_has_not_begun():
    message = answer(f"{START}<parameter=text>\n<parameter=lines>\n[1]\n</parameter>\n{END}")
    assert calls(message) == [("write", {"text": "", "lines": [1]})]


@pytest.mark.parametrize(
    "text",
    [
        "<function=wait>",
        qwen_call("wait"),
        f"Like so:\n{qwen_call('write', text='a', lines=[1])}\nor\n{qwen_call('wait')}\nDone.",
        'START = "<tool_call>\\n<function=wait>"',
        "<function=wait>\n</function>",
        "<parameter=other>\n1\n</parameter>",
        "a\n</parameter>\n</config>",
        "<parameter>a</parameter>\n<parameter>b</parameter>",
        "Write <parameter=lines> there",
        "a\n<parameter=text>\nb",
        "<div>\n</div>",
        "a\n</function>",
        "```\n",
    ],
)
def test_a_value_may_quote_tags(text):
    assert calls(answer(qwen_call("write", text=text))) == [("write", {"text": text})]


def test_the_end_token_inside_a_quoted_call_leaves_the_call_unfinished():
    message = answer(f"{START}<parameter=text>\n{START}<parameter=text>\nab\n</parameter>")
    assert len(raw_calls(message)) == 1 and runnable(message) == []


def test_markup_that_a_value_opened_stays_when_its_closing_tag_is_missing():
    message = answer(f"{START}<parameter=text>\n<div>\n</div>\n{END}")
    assert calls(message) == [("write", {"text": "<div>\n</div>"})]


@tagged
def test_a_call_without_its_opening_tag(family):
    bare = qwen_call("wait").removeprefix("<tool_call>\n")
    assert calls(answer(f"{bare}\n{bare}", family)) == [("wait", {})] * 2
    strict = tool("wait")
    strict["function"]["strict"] = True
    for text, tools in [(f"Write {bare}", [tool("wait")]), (bare, EDIT[:1]), (bare, [strict])]:
        assert answer(text, family, tools=tools)["content"] == text


def test_a_line_that_only_speaks_of_a_function_is_text():
    text = "The tags:\n<function=wait> opens a call."
    assert answer(text)["content"] == text


@tagged
@pytest.mark.parametrize(
    ("tag", "slip"),
    [
        ("<tool_call>", "<tool_call>\n<tool_call>"),
        ("</tool_call>", "</tool_call>\n</tool_call>"),
        ("</tool_call>", "</function>\n</tool_call>"),
        ("</tool_call>", "</tool_call>\n</function>"),
        ("\n</tool_call>", ""),
        ('"arguments"', '"parameters"'),
    ],
)
def test_a_damaged_call_in_json_is_recovered(family, tag, slip):
    written = json_call("write", text="a </b>")
    message = answer(f"{written.replace(tag, slip)}\n{json_call('wait')}", family)
    assert calls(message) == [("write", {"text": "a </b>"}), ("wait", {})]
    assert message["content"] is None


@tagged
def test_arguments_beside_the_name_are_not_dropped(family):
    message = answer('<tool_call>\n{"name": "write", "text": "ab"}\n</tool_call>', family)
    assert len(raw_calls(message)) == 1 and runnable(message) == []
    assert calls(answer('<tool_call>\n{"name": "wait"}\n</tool_call>', family)) == [("wait", {})]


@tagged
@both_formats
def test_a_call_in_the_reasoning_is_made_only_if_nothing_follows(family, call):
    start, written = REASONED[family].partition("Hmm")[0], call("wait")
    for ending in ("", "\n", "\n</think>\n\n"):
        message = read(family, f"{start}So.\n\n{written}\n{written}{ending}")
        assert (calls(message), message["reasoning_content"]) == ([("wait", {})] * 2, "So.")
    for thought, rest in [(f"{written}\nNo.", ""), (written, "\n</think>\n\nNo.")]:
        message = read(family, start + thought + rest)
        assert (calls(message), message["reasoning_content"]) == ([], thought)
    assert calls(read(family, start + written, cut_off=True)) == []


def test_a_strict_tool_gets_no_call_from_the_reasoning():
    strict = tool("wait")
    strict["function"]["strict"] = True
    message = read("qwen", qwen_call("wait"), tools=[strict])
    assert (calls(message), message["reasoning_content"]) == ([], qwen_call("wait"))


def test_the_reasoning_may_close_inside_a_call_that_it_drafts():
    message = read("qwen", f"{START}<parameter=text>\nNo.\n</think>\n\nHi")
    assert (calls(message), message["content"]) == ([], "Hi")


@tagged
@both_formats
@pytest.mark.parametrize("fence", ["```", "~~~", "  ````"])
def test_a_call_in_a_fence_is_text(family, call, fence):
    written = call("write", text="```\na\n```")
    example = f"So:\n{fence}xml\n{written}\n{written}\n{fence}\nNow:"
    message = answer(f"{example}\n{call('wait')}", family)
    assert (calls(message), message["content"]) == ([("wait", {})], example)
    assert calls(answer(f"Do not run this:\n{fence}\n{written}", family)) == []
    assert len(calls(answer(f"{fence}\na\n{fence}\n{written}\n{fence}", family))) == 1
    assert calls(answer(f"{fence}\n{written}", family, cut_off=True)) == []


@pytest.mark.parametrize("between", ["then ``` would close it, or", "```xml"])
def test_only_a_line_of_its_own_closes_a_fence(between):
    text = f"```\n{qwen_call('wait')}\n{between}\n{qwen_call('wait')}\n```"
    assert answer(text) == answer("Hi") | {"content": text}


@pytest.mark.parametrize("ending", ["```", "\n``` is how it goes."])
def test_an_example_whose_fence_closes_sloppily_is_not_run(ending):
    text = f"```\n{qwen_call('wait')}{ending}"
    assert answer(text)["content"] == text
    assert calls(answer(f"{text}\n{qwen_call('write', text='a')}")) == []


@both_formats
@pytest.mark.parametrize(
    "quoted",
    [
        "Never write `@`.",
        "Never write ``a ` and\n@``.",
        "It said:\n> @",
        "Like so:\n\n    @",
        'The file has "@" in it.',
        "You could write @ for that.",
        "Such as @\n@",
        "- Do not run: ```xml\n\n@",
        "Do not run: ```c++\n\n@",
        "- ~~~\n@\n~~~",
        "Examples:\n- @\n- others",
        "1. @ is how it looks.",
        "- > @",
        "Never write **@** here.",
        "A call (@) has tags.",
        "Write a block, e.g. @ or the like.",
        "\u4e0d\u8981\u300c@\u300d",
        "<!-- @ -->",
        "Do not run:\n<pre>\n@\n</pre>",
        'Do not run: <code class="xml">@</code>',
    ],
)
def test_a_quoted_call_is_text(call, quoted):
    text = quoted.replace("@", call("wait"))
    assert answer(text) == answer("Hi") | {"content": text}
    assert "tool_calls" not in read("qwen", text.rpartition("</tool_call>")[0] + "</tool_call>")


@pytest.mark.parametrize(
    "before",
    [
        *("I will.", "Now: ", "I use `a`.\n", 'I read "a"', "A stray `.\n\n", "> Hm\n\n"),
        *("**Reading**", "- One.\n- Two.\n", "<pre>\na\n</pre>\n", "- ```\n  a\n  ```\n"),
    ],
)
def test_a_call_after_other_text_is_made(before):
    assert calls(answer(before + qwen_call("wait"))) == [("wait", {})]


@pytest.mark.parametrize("family", ["muse", "gpt-oss"])
def test_a_message_that_a_fence_quotes_is_no_call(family):
    quoted = f"{ANSWER[family]}Do not run this:\n```\n<|start|>assistant{CALL[family]('wait')}"
    assert calls(answer(quoted, family)) == []
    assert calls(answer(quoted.replace("```", "```\n```"), family)) == [("wait", {})]


def test_text_after_a_call_does_not_join_the_fence_before_it():
    call = qwen_call("wait")
    assert len(calls(answer(f"```\na\n```\n{call}\nAnd:\n{call}\n```\nb\n```"))) == 2


@tagged
@pytest.mark.parametrize("quote", "`'\"")
def test_a_quoted_marker_does_not_close_the_reasoning(family, quote):
    thought = f"It has {quote}</think>{quote} in it."
    message = read(family, REASONED[family].replace("Hmm é.", thought) + "Done")
    assert (message["reasoning_content"], message["content"]) == (thought, "Done")


def test_a_model_that_closes_on_the_same_line_may_end_with_a_quotation():
    message = read(
        Family(added=("<|channel>", "<channel|>")), '<|channel>thought\n"Hi"<channel|>Hi'
    )
    assert message["content"] == "Hi"


@pytest.mark.parametrize(
    "arguments", ['{"text": "a"}, "arguments": {"lines": [1]}', '{"text": "a", "text": "b"}']
)
def test_a_json_call_that_repeats_a_key_is_unfinished(arguments):
    text = f'<tool_call>\n{{"name": "write", "arguments": {arguments}}}\n</tool_call>'
    message = answer(text, "qwen3")
    assert message["tool_calls"] and runnable(message) == []
