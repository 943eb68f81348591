"""What holds in every format that has a real template here."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash2_mlx.chat.events import ToolArguments, assistant_message
from dflash2_mlx.chat.grammars.schemas import tool_schemas
from dflash2_mlx.chat.reading.output import Output
from dflash2_mlx.chat.reading.scanner import Scanner
from dflash2_mlx.chat.template import ChatTemplate
from tests.support.formats import family_tokenizer

from .replies import (
    ANSWER,
    CALL,
    QUESTION,
    REASONED,
    TEXT,
    TOOLS,
    answer,
    calls,
    encode,
    format_of,
    prompt_of,
    raw_calls,
    read,
    reader_of,
    run,
    two_calls,
    written,
)

STREAMING = ["qwen", "muse", "gpt-oss"]
each_family = pytest.mark.parametrize("family", REASONED)


def read_pieces(family, pieces, cut_off=False):
    """As if each piece of text were one token."""
    out = Output(tool_schemas(TOOLS), ["STOP"])
    scan = Scanner(lambda scan: format_of(family).layout.read(scan, out, prompt_of(family), False))
    for piece in pieces:
        scan.feed(piece)
    scan.finish(cut_off)
    out.finish()
    return assistant_message(out.drain())


def spelled(family, text):
    return list(map(format_of(family).spelling.stream(), encode(family, text)))


@each_family
def test_reasoning_is_kept_apart_and_the_answer_is_not_trimmed(family):
    reader = reader_of(family)
    message = run(reader, encode(family, answer(family, TEXT + " \n<tool")))
    assert message == {
        "role": "assistant",
        "reasoning_content": "Hmm é.",
        "content": TEXT + " \n<tool",
    }
    assert reader.reasoning_tokens == {"qwen": 9, "qwen3": 11, "muse": 9, "gpt-oss": 9}[family]


@each_family
def test_parallel_calls(family):
    message = read(family, two_calls(family))
    assert calls(message) == [("write", {"text": TEXT, "lines": [1, 2]}), ("wait", {})]
    assert message["content"] is None


@each_family
def test_a_limit_on_calls_stops_the_reply(family):
    reader = reader_of(family, max_calls=1)
    assert [name for name, _ in calls(run(reader, encode(family, two_calls(family))))] == ["write"]
    assert reader.stopped and reader.calls == 1


@each_family
def test_without_tools_nothing_is_a_call(family):
    message = read(family, two_calls(family), tools=None)
    assert "tool_calls" not in message and "日本" in message["content"]


@each_family
def test_any_split_gives_the_same_message(family):
    pieces = spelled(family, two_calls(family))
    expected = read(family, two_calls(family))
    for cut in range(len(pieces)):
        assert read_pieces(family, ["".join(pieces[:cut]), "".join(pieces[cut:])]) == expected


@each_family
@given(data=st.data())
def test_jumbled_replies_read_the_same_whole_and_in_pieces(family, data):
    source = spelled(family, two_calls(family) + answer(family, "a STOP b"))
    spans = data.draw(st.lists(st.tuples(st.integers(0, len(source)), st.integers(1, 90))))
    start, cut_off = data.draw(st.integers(0, len(source))), data.draw(st.booleans())
    pieces = source[:start] + [piece for at, size in spans for piece in source[at : at + size]]
    message = read_pieces(family, pieces, cut_off)
    assert message == read_pieces(family, ["".join(pieces)], cut_off)
    assert b"STOP" not in (message["content"] or "").encode()


@each_family
def test_a_reply_cut_at_any_token_keeps_what_it_had(family):
    tokens = encode(family, two_calls(family))
    whole, counts = raw_calls(run(reader_of(family), tokens)), []
    for cut in range(len(tokens)):
        message = run(reader_of(family), tokens[:cut], cut_off=True)
        assert "\ufffd" not in json.dumps(message, ensure_ascii=False)
        assert "Hmm é.\n".startswith(message.get("reasoning_content", ""))
        found = written(message)
        assert [name for name, _ in found] == ["write", "wait"][: len(found)]
        if family in STREAMING:
            assert all(whole[n][1].startswith(text) for n, (_, text) in enumerate(found))
        counts.append(len(found))
    assert counts == sorted(counts)
    name_end = {"muse": "<|message|>", "gpt-oss": "<|channel|>"}.get(family, ">")
    head = two_calls(family).partition("write")[0] + "write" + name_end
    assert counts.index(1) == len(encode(family, head))


@each_family
def test_the_end_token_inside_the_reasoning(family):
    message = read(family, REASONED[family].partition("é")[0] + "so")
    assert message == {"role": "assistant", "reasoning_content": "Hmm so", "content": ""}


@each_family
def test_stop_strings_are_searched_in_the_answer_only(family):
    stop = ["Hmm", "print", "b c"]
    assert calls(read(family, two_calls(family), stop=stop))[0][1]["text"] == TEXT
    reader = reader_of(family, stop=stop)
    message = run(reader, encode(family, answer(family, "a b b c d")))
    assert (message["reasoning_content"], message["content"]) == ("Hmm é.", "a b ")
    assert reader.stopped


@each_family
def test_a_marker_that_is_spelled_out_is_text(family):
    before, after = REASONED[family].split("é")
    marker = {"muse": "<|eom|>", "gpt-oss": "<|end|>"}.get(family, "</think>")
    message = read(family, before + marker[:3], marker[3:] + after + ANSWER[family] + "Yes")
    assert (message["reasoning_content"], message["content"]) == (f"Hmm {marker}.", "Yes")


@pytest.mark.parametrize("family", STREAMING)
@pytest.mark.parametrize("values", [{"text": "word " * 400}, {"lines": list(range(400))}])
def test_long_arguments_come_as_they_are_written(family, values):
    reader, silence, longest = reader_of(family), 0, 0
    for token in encode(family, REASONED[family] + CALL[family]("write", **values)):
        has_spoken = any(isinstance(event, ToolArguments) for event in reader.feed(token))
        silence = 0 if has_spoken else silence + 1
        longest = max(longest, silence)
    assert longest < 140


@pytest.mark.parametrize("family", STREAMING)
@pytest.mark.parametrize("run_of", [" ", "\n", "<", "</parameter>", "<tool_call>", "<|start|>"])
def test_little_is_held_back_so_time_is_linear(family, run_of):
    for start in ("", answer(family, ""), two_calls(family).partition("日")[0]):
        reader = reader_of(family)
        run_tokens = encode(family, run_of) * (700 // len(run_of))
        for token in encode(family, start) + run_tokens:
            reader.feed(token)
            assert len(reader._scanner._text) < 500


@each_family
@pytest.mark.parametrize("has_calls", [False, True])
def test_a_reply_sent_back_renders_to_the_same_prefix(family, has_calls):
    reply = two_calls(family) if has_calls else answer(family, "Hi\n\n there.")
    if family == "gpt-oss" and has_calls:  # its template renders one call
        reply = REASONED[family] + CALL[family]("write", text=TEXT)
    template = ChatTemplate(family_tokenizer(family))
    message = read(family, reply)
    results = [{"role": "tool", "content": "Done"} for _ in calls(message)]
    later = template.prompt([*QUESTION, message, *(results or QUESTION)], TOOLS).text
    if family in ("qwen3", "gpt-oss") and not has_calls:  # they drop a finished turn's reasoning
        reply = reply.removeprefix(REASONED[family])
    assert later.startswith(template.prompt(QUESTION, TOOLS).text + reply)


@pytest.mark.parametrize("family", ["qwen", "qwen3"])
def test_reasoning_that_a_client_began_is_continued(family):
    template = ChatTemplate(family_tokenizer(family))
    begun = template.prompt([*QUESTION, {"role": "assistant", "reasoning_content": "So"}]).text
    message = read(family, "\nthen\n</think>\n\nYes", prompt=begun)
    assert (message["reasoning_content"], message["content"]) == ("\nthen", "Yes")


def test_a_marker_in_the_question_does_not_open_the_reasoning():
    asked = ChatTemplate(family_tokenizer("qwen3")).prompt([{"role": "user", "content": "<think>"}])
    assert read("qwen3", "Yes", prompt=asked.text)["content"] == "Yes"
