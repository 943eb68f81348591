"""Requests as clients send them, against the real templates."""

import copy
import json

import pytest

from dflash2_mlx import DFlashError
from dflash2_mlx.chat.template import ChatTemplate
from tests.chat.histories import CALLING, TOOLS, call, prompt, result, said, template_of, user
from tests.support.formats import FAMILIES, family_tokenizer

every_family = pytest.mark.parametrize("family", FAMILIES)
calling_families = pytest.mark.parametrize("family", CALLING)
SYSTEM = {"role": "system", "content": "Be brief."}
IN_TURNS = """{% for m in messages %}
{% if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("Alternate.") }}{% endif %}
[{{ m.role }}]{{ m.content }}{% endfor %}"""


def in_order(text, *pieces):
    for piece in pieces:
        _, found, text = text.partition(piece)
        if not found:
            return False
    return True


@every_family
def test_a_plain_conversation_is_the_templates_own(family):
    messages = [SYSTEM, user("one"), said("two"), user("three")]
    expected = family_tokenizer(family).apply_chat_template(messages, add_generation_prompt=True)
    assert prompt(family, messages).tokens == expected


@every_family
def test_a_developer_is_the_system(family):
    developer = SYSTEM | {"role": "developer"}
    assert prompt(family, [developer, user("hi")]) == prompt(family, [SYSTEM, user("hi")])


@every_family
@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("opening", [[], [SYSTEM]], ids=["first", "second"])
def test_a_late_system_message_leaves_the_earlier_prefix(family, role, opening):
    tools = TOOLS if family in CALLING else None
    before = prompt(family, [*opening, user("one")], tools)
    late = {"role": role, "content": "Now in French."}
    after = prompt(family, [*opening, user("one"), said("two"), late, user("three")], tools)
    point = before.save_points[-1]
    assert after.tokens[:point] == before.tokens[:point]
    assert in_order(after.text, "two", "Now in French.", "three")
    assert after.text.count("Reads a file") == bool(tools)


@every_family
def test_a_second_system_message_leaves_the_first_turn(family):
    first_turn = prompt(family, [SYSTEM, user("hi")]).text.partition("user")[0]
    text = prompt(family, [SYSTEM, SYSTEM | {"content": "Be kind."}, user("hi")]).text
    assert text.startswith(first_turn)
    assert "Be kind." in text


def test_a_late_system_message_keeps_its_role_where_it_can():
    assert "system\nBe brief." in prompt("qwen3", [user("one"), said("two"), SYSTEM]).text


def test_a_template_that_knows_only_alternating_turns():
    text = template_of(IN_TURNS).prompt([SYSTEM, user("one"), user("two")]).text
    assert text == "[user]<system>\nBe brief.\n</system>\n\none\n\ntwo"


@every_family
def test_content_as_parts_or_null(family):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    sent = [SYSTEM | {"content": parts}, user(parts), said(None, tool_calls=None), user(None)]
    plain = [SYSTEM | {"content": "one\ntwo"}, user("one\ntwo"), said(""), user("")]
    assert prompt(family, sent) == prompt(family, plain)


@every_family
@pytest.mark.parametrize("messages", [[SYSTEM], [SYSTEM, said("Be")], [said("Be brief.")]])
def test_a_conversation_without_a_user(family, messages):
    assert "Be brief." in prompt(family, messages).text


@every_family
def test_a_last_assistant_message_is_continued(family):
    assert prompt(family, [user("Count."), said("One, two")]).text.endswith("One, two")
    assert prompt(family, [user("Count."), said("")]) == prompt(family, [user("Count.")])


@calling_families
def test_reasoning_that_was_cut_off_is_continued(family):
    assert prompt(family, [user("Why?"), said(None, reasoning="Let me")]).text.endswith("Let me")


@calling_families
@pytest.mark.parametrize("name", ["reasoning", "reasoning_content", "thinking"])
def test_earlier_reasoning_reaches_the_template(family, name):
    asked = said("I will look.", tool_calls=[call("a")], **{name: "Perhaps a file."})
    assert "Perhaps a file." in prompt(family, [user("Go."), asked, result("a")], TOOLS).text


def test_reasoning_inside_the_content_is_not_wrapped_twice():
    inside, apart = said("<think>\nHm.\n</think>\n\nYes."), said("Yes.", reasoning="Hm.")
    assert prompt("qwen", [user("a"), inside, user("b")]) == prompt(
        "qwen", [user("a"), apart, user("b")]
    )
    assert prompt("qwen", [user("a"), said("<think>\nHm")]).text.endswith("assistant\n<think>\nHm")


@calling_families
@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ('{"path": "é.py", "lines": [1, 2]}', {"path": "é.py", "lines": [1, 2]}),
        ("", {}),
        (None, {}),
        ('{"path": "a.py", "text": "def f(', {"path": "a.py", "text": "def f("}),
        ('{"path": "a.py", "te', {"path": "a.py"}),
        ("a.py", {"arguments": "a.py"}),
        ("[" * 5000, {"arguments": "[" * 5000}),
    ],
    ids=range(7),
)
def test_arguments_as_a_string(family, sent, meant):
    def history(arguments):
        return [user("Go."), said("", tool_calls=[call("a", arguments=arguments)]), result("a")]

    expected = family_tokenizer(family).apply_chat_template(
        history(meant), tokenize=False, add_generation_prompt=True
    )
    assert prompt(family, history(sent)).text == expected


def test_arguments_cut_at_any_point():
    whole = json.dumps({"text": 'a "b"\n\\ é 😀', "n": -1.5e-7, "deep": [{"ok": True}, None]})
    for end in range(len(whole)):
        asked = said(None, tool_calls=[call("a", arguments=whole[:end])])
        assert "<function=read>" in prompt("qwen", [user("Go."), asked, result("a")]).text


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{{ a if a is string else a | tojson }}", '{"path":"a.py"}'),
        ("{{ '' + a }}", '{"path":"a.py"}'),
        ("{{ a | tojson }}", '{"path": "a.py"}'),
        ("{{ a if a is string else a | items | map('join', '=') | join }}", "path=a.py"),
    ],
)
def test_arguments_keep_their_spelling_where_the_template_writes_json(written, expected):
    source = (
        "{% for m in messages %}{% for c in m.tool_calls %}{% set a = c.function.arguments %}"
        "{{ c.function.name }} " + written + "{% endfor %}{% endfor %}"
    )
    asked = said(None, tool_calls=[call("a", arguments='{"path":"a.py"}')])
    assert template_of(source).prompt([user("Go."), asked, result("a")]).text == f"read {expected}"


@pytest.mark.parametrize(
    ("family", "header"), [("muse", "<|start|>tool {}<"), ("gpt-oss", "<|start|>functions.{} ")]
)
@pytest.mark.parametrize("ids", [("a", "b"), ("b", "a"), (None, None)])
def test_results_of_parallel_calls_are_named_for_their_functions(family, header, ids):
    asked = said(None, tool_calls=[call("a", "read"), call("b", "write")])
    names = ["write", "read"] if ids[0] == "b" else ["read", "write"]
    results = [result(id, f"from {name}") for id, name in zip(ids, names, strict=True)]
    text = prompt(family, [user("Go."), asked, *results], TOOLS).text
    for name in names:
        assert f"from {name}" in text.partition(header.format(name))[2].partition("<|start|>")[0]


def test_call_ids_are_shortened_for_a_template_that_insists():
    source = """{% for m in messages %}{% for c in m.tool_calls %}
    {% if c.id | length != 9 %}{{ raise_exception("Nine.") }}{% endif %}
    {{ c.function.name }} {{ c.id }} {% endfor %}{{ m.tool_call_id }}{% endfor %}"""
    history = [user("Go."), said(None, tool_calls=[call("call_12345678")]), result("call_12345678")]
    name, asked, answered = template_of(source).prompt(history).text.split()
    assert (name, asked) == ("read", answered)


@calling_families
def test_a_tool_needs_only_a_name(family):
    bare = [{"type": "function", "function": {"name": "ping", "description": None}}]
    assert "ping" in prompt(family, [user("Go.")], bare).text


def test_a_template_without_tools_refuses_them_and_keeps_earlier_calls():
    with pytest.raises(DFlashError, match="no place for tools"):
        prompt("plain", [user("Go.")], TOOLS)
    history = [user("Go."), said(None, tool_calls=[call("a")]), result("a", "It says hi.")]
    assert in_order(prompt("plain", history, []).text, "read", "a.py", "It says hi.")


@calling_families
def test_the_request_is_left_as_it_was(family):
    asked = said("So.", reasoning="Hm.", tool_calls=[call("a"), call("b")])
    request = [[SYSTEM, asked, result("a"), result("b"), SYSTEM], [{"function": {"name": "f"}}]]
    sent = copy.deepcopy(request)
    prompt(family, *sent)
    assert sent == request


def test_media_that_a_client_would_send_again_become_a_line():
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    history = [user(image), said(None, tool_calls=[call("a")]), result("a", image)]
    assert prompt("qwen", history).text.count("[Image left out") == 2


@pytest.mark.parametrize(
    ("calls", "results", "expected"),
    [
        ("abc", "cab", "120"),
        ("abc", "ca", "1-0"),  # or the second result would pass for b's
        ("abc", "a", "0"),
        ("aaa", "aaa", "012"),
        ("abc", ["", "a", "x"], "102"),
        ("ab", "aa", "0-1"),
    ],
)
def test_results_stand_in_the_order_of_their_calls(calls, results, expected):
    sent = [result(call_id, f"#{number}") for number, call_id in enumerate(results)]
    history = [user("Go."), said(None, tool_calls=list(map(call, calls))), *sent]
    text = prompt("qwen", history).text.replace("[No result", "#-")
    assert "".join(part[0] for part in text.split("<tool_response>\n#")[1:]) == expected


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user([{"type": "image_url", "image_url": {"url": "data:,"}}])], "not images"),
        ([user("See.") | {"images": ["AAAA"]}], "not images"),
        ([user([{"type": "input_audio", "input_audio": {}}])], "not audio"),
        ([user([{"type": "file"}]), said("It is")], "files from the newest user message"),
        ([user([{"type": "text", "text": None}])], "not text"),
        ([user(7)], "not text"),
        ([user("\ud800")], "UTF-8"),
        ([{"role": "narrator", "content": "a"}], "role 'narrator'"),
        ([said("a", reasoning=["b"])], "must be a string"),
        ([said(None, tool_calls=[{"type": "function"}]), user("a")], "not a function"),
        ([user("a"), said(None, tool_calls=[call("a")])], "Send their results"),
        ([], "empty"),
    ],
)
def test_refusals_name_their_cause(messages, cause):
    with pytest.raises(DFlashError, match=cause):
        prompt("qwen", messages)


@pytest.mark.parametrize(
    "name", ["chat_template", "tokenize", "tools", "messages", "add_generation_prompt", "self"]
)
def test_variables_cannot_be_the_renderers_parameters(name):
    with pytest.raises(DFlashError, match=f"{name} is not a variable"):
        prompt("qwen", [user("hi")], variables={name: "{{ 6 * 7 }}"})


def test_a_variable_is_text_and_beats_the_default():
    template = ChatTemplate(family_tokenizer("muse"), {"current_date": "default"})
    assert "date: default." in template.prompt([user("hi")]).text
    text = template.prompt([user("hi")], variables={"current_date": "{{ 6 * 7 }}"}).text
    assert "date: {{ 6 * 7 }}." in text


@calling_families
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "enum": [7, 8], "default": 7},
        {"type": "string", "enum": ["a"], "default": None},
        {"type": "string", "default": None},
        {"oneOf": [{"type": "string"}, {"type": "integer"}], "default": 7},
    ],
)
def test_a_default_of_any_type_is_shown(family, schema):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"x": dict(schema)}}}}]
    label = "default: " if family == "gpt-oss" else '"default": '
    assert label + json.dumps(schema["default"]) in prompt(family, [user("hi")], tools).text
    assert tools[0]["function"]["parameters"]["properties"]["x"] == schema


@pytest.mark.parametrize(
    "part", [{"type": "reasoning", "text": "Hm."}, {"type": "thinking", "thinking": "Hm."}]
)
def test_a_part_may_hold_the_reasoning(part):
    in_parts = said([part, {"type": "text", "text": "So"}])
    in_field = said("So", reasoning_content="Hm.")
    assert prompt("qwen", [user("hi"), in_parts]) == prompt("qwen", [user("hi"), in_field])
