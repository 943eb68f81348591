import pytest

from dflash2_mlx.chat.template import ChatTemplate
from tests.chat.histories import CALLING, TOOLS, call, prompt, result, said, user
from tests.support.formats import FAMILIES, family_tokenizer

SYSTEM = {"role": "system", "content": "You are a careful programmer."}


def saved(made, index):
    return made.tokens[: made.save_points[index]]


@pytest.mark.parametrize("family", FAMILIES)
def test_another_chat_shares_the_whole_system_turn(family):
    tools = TOOLS if family in CALLING else None
    one, other = (prompt(family, [SYSTEM, user(text)], tools) for text in ("Hello", "Help"))
    assert saved(one, 0) == saved(other, 0)
    assert one.text.startswith(family_tokenizer(family).decode(saved(one, 0)) + "Hello")


@pytest.mark.parametrize("family", CALLING)
def test_each_step_of_an_agent_extends_the_point_before_the_last_reply(family):
    history = [SYSTEM, user("Go.")]
    for id in "abc":
        before = prompt(family, history, TOOLS)
        history += [said(None, reasoning="Hm.", tool_calls=[call(id)]), result(id)]
        point = saved(before, -1)
        assert prompt(family, history, TOOLS).tokens[: len(point)] == point
        opening = family_tokenizer(family).decode(before.tokens[len(point) :])
        assert opening.startswith(("<|im_start|>assistant", "<|start|>assistant"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_continued_reply_has_the_points_of_a_new_one(family):
    new = prompt(family, [SYSTEM, user("Go.")])
    assert prompt(family, [SYSTEM, user("Go."), said("I")]).save_points == new.save_points


def test_system_messages_that_open_the_chat_give_a_point_each_side_of_the_later_ones():
    made = prompt("qwen", [SYSTEM, SYSTEM | {"content": "It is Monday."}, user("Go.")])
    texts = [family_tokenizer("qwen").decode(saved(made, index)) for index in range(3)]
    assert [("Monday" in text, "Go." in text) for text in texts] == [(0, 0), (1, 0), (1, 1)]


def test_no_system_turn_gives_no_point():
    assert len(prompt("plain", [user("Go.")]).save_points) == 1


def test_a_token_across_a_boundary_is_left_out(small_target):
    tokenizer = small_target[1]
    source = "{{ messages[0].content }} {{ 'Answer:' if add_generation_prompt }}"
    made = ChatTemplate(tokenizer, {"chat_template": source}).prompt([user("What is it?")])
    assert "What is it?".startswith(tokenizer.decode(saved(made, -1)))
    assert made.save_points[-1] >= 3


def test_a_long_conversation_is_tokenized_once(monkeypatch):
    real, lengths = ChatTemplate.encode, []

    def encode(self, text, most_tokens=None):
        lengths.append(len(text))
        return real(self, text, most_tokens)

    monkeypatch.setattr(ChatTemplate, "encode", encode)
    made = prompt("qwen", [SYSTEM, *[user("word " * 100), said("Yes.")] * 20, user("Go.")])
    assert sum(lengths) < 1.05 * len(made.text)
