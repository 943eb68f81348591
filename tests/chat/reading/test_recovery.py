"""Calls that are damaged, misplaced or only quoted."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash2_mlx.chat.reading.tags import ATEM
from tests.support.formats import Family
from tests.support.soak import sized

from .replies import (
    BETWEEN_CALLS,
    CALL,
    REASONED,
    calls,
    json_call,
    qwen_call,
    raw_calls,
    read,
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


def made(message):
    """The calls that a client could run."""
    whole = []
    for name, arguments in raw_calls(message):
        try:
            whole.append((name, json.loads(arguments)))
        except ValueError:
            break
    return whole


@st.composite
def damaged(draw, tag):
    """The tag dropped, doubled or misspelled. The name in it stays as it is."""
    word = re.match(r"[^=]*", tag)[0]
    at, letter = draw(st.integers(0, len(word) - 1)), draw(st.sampled_from("x_/ "))
    slips = [tag[:at] + new + tag[at + 1 :] for new in ("", letter, tag[at] * 2)]
    slips = [slip for slip in slips if tag not in slip]  # or it is whole, beside a stray letter
    return draw(st.sampled_from(["", tag * 2, f"{tag}\n{tag}", *slips]))


texts = st.text(" \nab{}\"'`=/", min_size=1, max_size=12).filter(str.strip)


@pytest.mark.parametrize("family", ["qwen", "qwen3", "muse"])
@settings(max_examples=sized(400, soak=20_000))
@given(path=texts, text=texts, data=st.data())
def test_one_damaged_tag_never_gives_a_wrong_value(family, path, text, data):
    meant = [("edit", {"path": path, "text": text, "line": 3}), ("wait", {"why": text})]
    meant = data.draw(st.permutations(meant))
    reply = BETWEEN_CALLS[family].join(CALL[family](name, **values) for name, values in meant)
    tag = data.draw(st.sampled_from(list(re.finditer(r"<[^|<>]+>", reply))))
    new, after = data.draw(damaged(tag[0])), reply[tag.end() :]
    has_a_line = reply[: tag.start()].endswith("\n") and tag[0] != ATEM.parameter_end
    if not new and has_a_line and data.draw(st.booleans()):
        after = after.removeprefix("\n")  # with its line
    message = answer(reply[: tag.start()] + new + after, family, tools=EDIT)
    assert [call for call in made(message) if call not in meant] == []
    if len(made(message)) < len(meant):
        assert message["content"] or len(raw_calls(message)) > len(made(message))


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
    assert len(raw_calls(message)) == 1 and made(message) == []


@pytest.mark.parametrize("second", [qwen_call("wait"), qwen_call("write", text="cd")])
@pytest.mark.parametrize(
    "ending", ["</parameter>\n</function>\nAnd now:\n", "</tool_call>\n", "An example:\n"]
)
def test_a_value_that_runs_into_another_call_is_unfinished(ending, second):
    message = answer(f"{START}<parameter=text>\nab\n{ending}{second}")
    assert len(raw_calls(message)) == 1 and made(message) == []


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
    assert len(raw_calls(message)) == 1 and made(message) == []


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
    assert len(raw_calls(message)) == 1 and made(message) == []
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
def test_a_call_in_a_fence_is_made_only_if_the_fence_never_closes(family, call, fence):
    written = call("write", text="```\na\n```")
    example = f"So:\n{fence}xml\n{written}\n{written}\n{fence}\nNow:"
    message = answer(f"{example}\n{call('wait')}", family)
    assert (calls(message), message["content"]) == ([("wait", {})], example)
    assert len(calls(answer(f"{fence}\n{written}", family))) == 1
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
    assert calls(answer(f"{text}\n{qwen_call('write', text='a')}")) == [("write", {"text": "a"})]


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
