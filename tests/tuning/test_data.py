"""Reading the user's lines, and finding the replies in them."""

import json

import pytest

from dflash2_mlx import DFlashError
from dflash2_mlx.chat.template import ChatTemplate
from dflash2_mlx.tuning import data
from dflash2_mlx.tuning.data import Line, read_lines
from dflash2_mlx.tuning.lessons import Lesson
from tests.support.tiny import tiny_tokenizer

from .counting import write_lines

TEXTS = [{"text": text} for text in ("uno", "dos", "tres", "cuatro", "año\u2028cinco")]
TOOLS = [{"type": "function", "function": {"name": "ls", "parameters": {"type": "object"}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "ls", "arguments": '{"path": "src"}'}}


def said(*turns):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


def test_all_three_shapes_are_read_from_a_folder(tmp_path):
    chats = [{"messages": said("a"), "tools": TOOLS}, {"prompt": "b", "completion": "c"}]
    write_lines(tmp_path / "train.jsonl", TEXTS)
    write_lines(tmp_path / "valid.jsonl", [*chats, {"prompt": "d"}])
    (tmp_path / "._train.jsonl").write_bytes(b"\0\5\26\7")  # as macOS leaves on other volumes
    found = {line.place: line for line in read_lines(tmp_path)}
    assert len(found) == 8
    assert [found[f"{tmp_path}/valid.jsonl, line {n}"][3:] for n in (1, 2, 3)] == [
        (tuple(said("a")), TOOLS),
        (tuple(said("b", "c")), None),
        (tuple(said("d")), None),
    ]


def test_a_file_as_an_editor_saves_it_is_read_as_a_clean_one(tmp_path):
    clean = read_lines(write_lines(tmp_path / "clean.jsonl", TEXTS))
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in TEXTS)
    (saved := tmp_path / "saved.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert [line.text for line in read_lines(saved)] == [line.text for line in clean]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a"', "not JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"text": "\xff"}', "not UTF-8"),
        (b'{"text": "\\ud800"}', "not UTF-8"),
        (b'["a"]', "no text to learn from"),
        (b'{"text": " "}', "no text to learn from"),
        (b'{"prompt": "a", "completion": 1}', "no text to learn from"),
        (b'{"messages": "a"}', '"messages" must be a list'),
        (b'{"messages": []}', "empty"),
        (b'{"messages": [{"role": "bot"}]}', "role 'bot'"),
        (b'{"prompt": "a", "tools": [1]}', '"tools" must be a list'),
        (b'{"text": "' + b"a" * 200_000 + b'"}', "over 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr(data, "_MOST_LINE_BYTES", 150_000)
    path = write_lines(tmp_path / "train.jsonl", TEXTS)
    path.write_bytes(path.read_bytes() + b"\n" + line)
    with pytest.raises(DFlashError, match=f"train.jsonl, line 7: .*{cause}"):
        read_lines(path)


def test_too_little_data_is_refused(tmp_path):
    with pytest.raises(DFlashError, match=r"no \.jsonl file"):
        read_lines(tmp_path)
    with pytest.raises(DFlashError, match="has 2 different"):
        read_lines(write_lines(tmp_path / "a.jsonl", TEXTS[:2] * 9))


def test_of_a_log_that_repeats_a_conversation_only_the_longest_counts(tmp_path):
    log = [{"messages": said(*"abcd"[:turns])} for turns in (2, 4, 3, 4)]
    lines = read_lines(write_lines(tmp_path / "log.jsonl", [*log, *TEXTS]))
    assert [len(line.messages) for line in lines if line.messages] == [4]


def lesson_of(messages, most_tokens=10**4):
    """It, and the text of each stretch that it takes for the model's own."""
    template = ChatTemplate(tokenizer := tiny_tokenizer())
    tokenizer.eos_token_ids = set(tokenizer.encode("<|im_end|>"))
    lesson = Lesson(Line("here", 0, "", tuple(messages), TOOLS), template, most_tokens)
    return lesson, [tokenizer.decode(lesson.tokens[at.start : at.stop]) for at in lesson.written]


def test_each_reply_is_found_and_a_last_question_gets_one():
    lesson, written = lesson_of(said("one", "ONE", "two", "TWO", "three"))
    assert [text.split()[-1] for text in written] == ["ONE", "TWO"]
    assert (lesson.needs_reply, lesson.question) == (True, lesson.tokens)


def test_a_last_reply_keeps_its_reasoning_and_its_call():
    reply = {"role": "assistant", "reasoning_content": "Look.", "tool_calls": [CALL]}
    lesson, (written,) = lesson_of([*said("List it."), reply])
    assert written.startswith("Look.")
    assert written.endswith("src\n</parameter>\n</function>\n</tool_call>")
    assert not lesson.needs_reply
    assert lesson.question == lesson.tokens[: lesson.written[0].start]


def test_of_a_line_that_is_too_long_the_beginning_counts():
    turns = said("one", "ONE", "two", "TWO", "three")
    whole, _ = lesson_of(turns)
    lesson, written = lesson_of(turns, whole.written[0].stop + 3)
    assert (lesson.needs_reply, [text.split()[-1] for text in written]) == (False, ["ONE"])
