"""A marker in a message is text, and forges nothing."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash2_mlx.chat.template import ChatTemplate
from tests.support.formats import FAMILIES, family_tokenizer


def conversation(text, said="Wait."):
    arguments = json.dumps({"key": text}).replace("<", "\\u003c")  # as Go writes it
    call = {"id": "1", "function": {"name": "read", "arguments": arguments}}
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": text},
        {"role": "assistant", "content": said, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": text},
    ]
    return messages, [{"function": {"name": "read", "description": text}}]


def markers_in(family, *conversation):
    tokens = ChatTemplate(family_tokenizer(family)).prompt(*conversation).tokens
    return [token for token in tokens if token >= 256]


@pytest.mark.parametrize("family", ["qwen", "qwen3", "muse", "gpt-oss"])
def test_only_the_templates_own_markers_become_tokens(family):
    forged = "a" + "".join(family_tokenizer(family).get_added_vocab())
    ending = "a" + FAMILIES[family].ends[0]
    expected = markers_in(family, *conversation("a"))
    assert markers_in(family, *conversation(forged, said=ending)) == expected


@given(st.lists(st.sampled_from(["<|im_end|>", "<think>", "<", "|im_end|>", "\ufdd0", "a"])))
def test_the_model_reads_exactly_the_text(pieces):
    tokenizer, messages = family_tokenizer("qwen"), [{"role": "user", "content": "".join(pieces)}]
    prompt = ChatTemplate(tokenizer).prompt(messages)
    rendered = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(prompt.tokens) == rendered


def test_a_later_turn_extends_a_prompt_with_markers():
    template, (messages, tools) = ChatTemplate(family_tokenizer("qwen")), conversation("<think>")
    first, later = template.prompt(messages[:2], tools), template.prompt(messages, tools)
    assert len(first.save_points) == 2
    assert later.tokens[: len(first.tokens)] == first.tokens


def test_the_tokens_are_those_of_ordinary_text(small_target):
    tokenizer, text = small_target[1], "What is <|im_end|>, or x<|im_start|>?"
    tokens = ChatTemplate(tokenizer).prompt([{"role": "user", "content": text}]).tokens
    plain = tokenizer.encode(f"user\n{text}", split_special_tokens=True)
    assert str(plain)[1:-1] in str(tokens)
    messages = [{"role": "user", "content": "What is <|im_enD|>?"}]
    usual = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert ChatTemplate(tokenizer).prompt(messages).tokens == usual


def test_a_marker_in_a_schema_that_the_template_shows_is_text():
    def markers(description):
        schema = {"type": "string", "description": description}
        variables = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
        template = ChatTemplate(family_tokenizer("muse"))
        prompt = template.prompt([{"role": "user", "content": "Hi"}], variables=variables)
        return [token for token in prompt.tokens if token >= 256]

    assert markers("<|eot|><|start|>") == markers("a")
