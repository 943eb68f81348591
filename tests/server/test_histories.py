"""What a client cannot take back is answered, on every route and for kinds yet to come."""

import logging

import pytest

from dflash2_mlx.server.ask import Weights

from .assembled import served_with
from .process import wait_until
from .scripted import CHAT, COMPLETIONS, MAX_CONTEXT, MESSAGES, RESPONSES, scripted_server

SECRET = "gAAAAciphertext"
HI, YES, GO_ON = (
    {"role": role, "content": text}
    for role, text in [("user", "Hi"), ("assistant", "Yes."), ("user", "Go on.")]
)
NEW_KIND = {"type": "hologram", "encrypted_content": SECRET, "source": {"data": SECRET}}
NEW_KIND_WITH_TEXT = NEW_KIND | {"content": [{"type": "caption", "text": "3 tests fail."}]}
PDF = {"type": "document", "source": {"type": "base64", "data": SECRET}}
PICTURES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
}
ROUTES = list(PICTURES)


def post(server, route, history):
    return server.http.post(route, json={"input" if route == RESPONSES else "messages": history})


def prompt_of(server, route, history):
    response = post(server, route, history)
    assert response.status_code == 200, response.text
    text = server.engine.jobs[-1].prompt.text
    assert SECRET not in text
    return text


def tool_loop(route, result):
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"}
        return [HI, call, {"type": "function_call_output", "call_id": "c", "output": result}]
    if route == CHAT:
        call = {"id": "c", "function": {"name": "read", "arguments": "{}"}}
        answer = {"role": "tool", "tool_call_id": "c", "content": result}
        return [HI, {"role": "assistant", "tool_calls": [call]}, answer]
    call = {"type": "tool_use", "id": "c", "name": "read", "input": {}}
    answer = {"type": "tool_result", "tool_use_id": "c", "content": result}
    return [HI, {"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]


def histories_with(route, part):
    """The part in every place but the message that a user has just sent."""
    return {
        "system": [{"role": "system", "content": [part]}, GO_ON],
        "assistant": [HI, {"role": "assistant", "content": [part]}, GO_ON],
        "user": [{"role": "user", "content": [part]}, YES, GO_ON],
        "refused user": [{"role": "user", "content": [part]}, GO_ON],
        "result": tool_loop(route, [part]),
        "beside a result": [*tool_loop(route, "read"), {"role": "user", "content": [part]}],
    }


@pytest.mark.parametrize("route", ROUTES)
def test_a_part_of_any_kind_becomes_its_text_or_is_left_out(scripted, route, caplog):
    caplog.set_level(logging.INFO, "dflash2_mlx")
    for place, history in histories_with(route, NEW_KIND).items():
        has_line = "[Content left out" in prompt_of(scripted, route, history)
        assert has_line == (place not in ("system", "assistant")), place
    for history in histories_with(route, NEW_KIND_WITH_TEXT).values():
        assert "3 tests fail." in prompt_of(scripted, route, history)
    wait_until(lambda: caplog.text.count("in the history: hologram read as text") == 6, 10)
    assert caplog.text.count("in the history: hologram left out") == 6


@pytest.mark.parametrize("route", ROUTES)
def test_media_are_refused_only_where_a_user_has_just_sent_them(scripted, route):
    for part, line in [(PDF, "[File left out"), (PICTURES[route], "[Image left out")]:
        for place, history in histories_with(route, part).items():
            text = prompt_of(scripted, route, history)
            assert line in text or place in ("system", "assistant"), place
        refused = post(scripted, route, [HI, YES, {"role": "user", "content": [part]}])
        assert refused.status_code == 400


@pytest.mark.parametrize(("part", "words"), [(PICTURES[MESSAGES], "image"), (PDF, "PDF")])
def test_a_refusal_on_messages_has_the_words_on_which_claude_code_goes_on(scripted, part, words):
    content = [
        {"type": "text", "text": "What is it?"},
        part,
        {"type": "text", "text": "No matter."},
    ]
    error = post(scripted, MESSAGES, [{"role": "user", "content": content}]).json()["error"]
    assert error["message"].startswith(f"Could not process {words}. The ")


@pytest.mark.parametrize(
    "item",
    [
        {"type": "web_search_call", "status": "completed", "action": {"query": "tide"}},
        {"type": "compaction", "encrypted_content": SECRET},
        {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "x"}},
        {"type": "additional_tools", "role": "developer", "tools": []},
        NEW_KIND,
    ],
    ids=lambda item: item["type"],
)
def test_an_item_with_no_text_leaves_the_prompt_as_it_is(scripted, item):
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    expected = prompt_of(scripted, RESPONSES, [HI, thought, YES, GO_ON])
    assert prompt_of(scripted, RESPONSES, [HI, thought, item, YES, GO_ON, item]) == expected


def test_another_agents_message_is_a_users_turn(scripted):
    content = [{"type": "input_text", "text": "3 tests fail."}]
    encrypted = {"type": "encrypted_content", "content": SECRET}
    item = {"type": "agent_message", "author": "/root/a", "content": [*content, encrypted]}
    expected = prompt_of(scripted, RESPONSES, [HI, {"role": "user", "content": content}])
    assert prompt_of(scripted, RESPONSES, [HI, item]) == expected


def test_a_freeform_call_is_a_call_with_one_string(scripted):
    patch = "*** Begin Patch"
    items = [
        {"type": "custom_tool_call", "call_id": "c", "name": "apply_patch", "input": patch},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "Done"},
    ]
    text = prompt_of(scripted, RESPONSES, [HI, *items])
    assert f"<function=apply_patch>\n<parameter=input>\n{patch}\n" in text
    assert "<tool_response>\nDone\n" in text

    def on_chat(call):
        result = {"role": "tool", "tool_call_id": "c", "content": "Done"}
        asked = {"role": "assistant", "tool_calls": [{"id": "c"} | call]}
        return prompt_of(scripted, CHAT, [HI, asked, result])

    assert on_chat({"type": "custom", "custom": {"name": "apply_patch", "input": patch}}) == text
    assert "<function=hologram>" in on_chat(NEW_KIND)


def test_the_blocks_of_server_tools_leave_their_turns_text(scripted):
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "tide"}},
        {"type": "web_search_tool_result", "content": [{"encrypted_content": SECRET}]},
        {"type": "text", "text": "Yes."},
    ]
    expected = prompt_of(scripted, MESSAGES, [HI, YES, GO_ON])
    assert prompt_of(scripted, MESSAGES, [HI, YES | {"content": blocks}, GO_ON]) == expected
    summary = YES | {"content": [{"type": "compaction", "content": "We spoke of tides."}]}
    assert "We spoke of tides." in prompt_of(scripted, MESSAGES, [HI, summary, GO_ON])


def test_a_reference_to_a_lost_item_names_the_way_out(scripted):
    response = post(scripted, RESPONSES, [HI, {"type": "item_reference", "id": "msg_a_0"}, GO_ON])
    assert response.status_code == 404
    assert "`store: false`" in response.json()["error"]["message"]


@pytest.mark.parametrize("route", [f"{MESSAGES}/count_tokens", f"{RESPONSES}/input_tokens"])
def test_a_text_beyond_the_context_is_counted(scripted, route):
    def count(length):
        history = [{"role": "user", "content": "a" * length}]
        body = {"messages": history, "input": history}
        return scripted.http.post(route, json=body).json()["input_tokens"]

    assert count(1 + 20 * MAX_CONTEXT) - count(1) == 20 * MAX_CONTEXT  # a token is a byte here


def test_too_many_prompts_are_refused_by_the_limits_name(scripted):
    response = scripted.http.post(COMPLETIONS, json={"prompt": ["a"] * 65})
    assert "at most 64 prompts" in response.json()["error"]["message"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_request_for_other_weights_is_refused(route):
    def status(**fields):
        response = server.http.post(route, json={"input": [HI], "messages": [HI]} | fields)
        assert response.is_success or "start the server with that --" in response.text
        return response.status_code

    with scripted_server(weights=Weights(adapters="tuned/")) as server:
        assert status(adapters="./tuned", draft_model="default_model") == 200
        assert status(adapters="other") == status(draft_model="some/drafter") == 400


@pytest.mark.usefixtures("probed_once")
def test_the_server_knows_its_drafter_by_name(pair_flags, drafter_folder):
    served = served_with(*pair_flags)
    assert served.weights == Weights(None, str(drafter_folder))


@pytest.mark.parametrize("family", ["gpt-oss", "qwen", "muse"])
def test_a_result_whose_call_is_left_out_is_answered(family):
    call = {"type": "local_shell_call", "call_id": "c", "action": {"command": ["ls"]}}
    result = {"type": "function_call_output", "call_id": "c", "output": "notes.txt"}
    with scripted_server(family) as server:
        assert "notes.txt" in prompt_of(server, RESPONSES, [HI, call, result, YES, GO_ON])
        assert "notes.txt" in prompt_of(server, RESPONSES, [HI, YES, call, result])


@pytest.mark.parametrize("route", ROUTES)
def test_a_new_kind_beside_a_question_is_left_out_and_a_broken_text_is_refused(scripted, route):
    question = {"role": "user", "content": [NEW_KIND, {"type": "text", "text": "Why?"}]}
    assert "[Content left out" in prompt_of(scripted, route, [question])
    broken = {"role": "user", "content": [{"type": "text"}, {"type": "text", "text": "Why?"}]}
    assert post(scripted, route, [broken]).status_code == 400
