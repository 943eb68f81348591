"""What a request's fields ask of the engine."""

import json

import mlx.core as mx
import pytest

from dflash2_mlx import make_sampler
from dflash2_mlx.chat.reasoning import ReasoningRules
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.sampling.processors import process_row
from dflash2_mlx.server.dialects.chat_completions import ChatRequest
from dflash2_mlx.server.served import Defaults

from .scripted import (
    CHAT,
    COMPLETIONS,
    HELLO,
    MAX_CONTEXT,
    MESSAGES,
    RESPONSES,
    refusal_of,
    scripted_server,
)

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("first", "second")]
NAMED = {"type": "function", "function": {"name": "second"}}


def jobs_for(server, **fields):
    server.engine.jobs.clear()
    response = server.http.post(CHAT, json={"messages": HELLO} | fields)
    assert response.status_code == 200, response.text
    return server.engine.jobs


def prompt_for(server, **fields):
    return server.engine.tokenizer.decode(jobs_for(server, **fields)[0].prompt.tokens)


@pytest.fixture(scope="module")
def with_defaults():
    defaults = Defaults(
        Settings(8, "tree", max_tokens=50),
        make_sampler(0.7, top_p=0.9, top_k=20, seed=5),
        presence_penalty=1.5,
        template_variables={"reasoning_effort": "none"},
    )
    with scripted_server(defaults=defaults) as server:
        yield server


def test_nulls_and_unknown_fields_leave_the_defaults(with_defaults):
    nulls = dict.fromkeys(set(ChatRequest.model_fields) - {"messages"} | {"audio", "functions"})
    settings = jobs_for(with_defaults, **nulls, brand_new={"a": 1})[0].settings
    assert settings.sampler == make_sampler(0.7, top_p=0.9, top_k=20, seed=5)
    assert (settings.block_size, settings.max_tokens, len(settings.processors)) == (8, 50, 1)


def test_fields_beat_the_defaults_even_at_zero(with_defaults):
    fields = {"temperature": 0, "top_p": 1, "top_k": 0, "min_p": 0.1, "seed": 0, "block_size": 1}
    limits = {"max_tokens": 9, "max_completion_tokens": 70}
    settings = jobs_for(with_defaults, **fields, **limits, presence_penalty=0)[0].settings
    assert settings.sampler == make_sampler(0, top_p=1, min_p=0.1, seed=0)
    assert (settings.block_size, settings.max_tokens, settings.processors) == (1, 70, [])


def test_a_top_p_of_zero_is_greedy(with_defaults):
    assert jobs_for(with_defaults, top_p=0)[0].settings.sampler.temp == 0


@pytest.mark.parametrize("limit", [10**12, -1])
def test_the_token_limit_is_clamped_to_the_context(scripted, limit):
    (job,) = jobs_for(scripted, max_tokens=limit)
    assert job.settings.max_tokens == MAX_CONTEXT - len(job.prompt.tokens)


def test_each_choice_has_its_own_repeatable_seed(scripted):
    def seeds(seed):
        return [job.settings.sampler.seed for job in jobs_for(scripted, n=3, seed=seed)]

    assert seeds(1) == seeds(1)
    assert seeds(1)[0] == 1
    assert len({*seeds(1), *seeds(2)}) == 6
    assert seeds(None) == [None] * 3


def test_presence_and_frequency_count_only_the_reply(scripted):
    penalties = {"presence_penalty": 1, "frequency_penalty": 0.25, "logit_bias": {"2": 5}}
    (job,) = jobs_for(scripted, **penalties)
    tokens, logits = [*job.prompt.tokens, 1, 1], mx.zeros((1, scripted.engine.vocab_size))
    (row,) = process_row(job.settings.processors, tokens, logits).tolist()
    assert {token: value for token, value in enumerate(row) if value} == {1: -1.5, 2: 5}


def test_tools_reach_the_template_exactly_as_sent(scripted):
    function = {"parameters": {"z": None, "a": 1.0}, "strict": False, "name": "é", "x-more": 1}
    function["description"] = "Last."
    prompt = prompt_for(scripted, tools=[{"type": "function", "function": function}])
    assert json.dumps(function, ensure_ascii=False) in prompt


@pytest.mark.parametrize(
    ("choice", "shown", "is_enforced"),
    [
        ("auto", ["first", "second"], False),
        ("none", [], False),
        ("required", ["first", "second"], True),
        (NAMED, ["first", "second"], True),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}},
            ["second"],
            False,
        ),
    ],
)
def test_tool_choice(scripted, choice, shown, is_enforced):
    prompt = prompt_for(scripted, tools=TOOLS, tool_choice=choice)
    assert [name for name in ("first", "second") if f'"{name}"' in prompt] == shown
    assert (scripted.engine.jobs[0].settings.grammar is not None) == is_enforced


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"reasoning_effort": "high"}, True),
        ({"reasoning": {"effort": "minimal"}}, True),
        ({"enable_thinking": True}, True),
        ({"reasoning_effort": "max", "chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_a_request_overrides_the_default_effort(with_defaults, fields, thinks):
    assert prompt_for(with_defaults, **fields).endswith("<think>\n") == thinks


def test_an_agents_history_reaches_the_template(scripted):
    call = {"id": "1", "type": "function", "function": {"name": "first", "arguments": '{"k": "V"}'}}
    messages = [
        {"role": "developer", "content": "RULES"},
        {"role": "user", "content": [{"type": "text", "text": "PART"}]},
        {"role": "assistant", "content": None, "reasoning": "THOUGHT", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "RESULT"},
        {"role": "system", "content": "LATE"},
    ]
    prompt = prompt_for(scripted, messages=messages, tools=TOOLS)
    places = [
        prompt.index(text) for text in ("RULES", "PART", "THOUGHT", "\nV\n", "RESULT", "LATE")
    ]
    assert places == sorted(places)
    assert len(scripted.engine.jobs[0].prompt.save_points) >= 2


def test_what_the_loaded_pair_cannot_do_is_refused():
    with scripted_server("plain", has_drafter=False) as server:
        assert jobs_for(server, block_size="auto")[0].settings.most_drafts == 0
        for fields in ({"block_size": 4}, {"tools": TOOLS}):
            response = server.http.post(CHAT, json={"messages": HELLO} | fields)
            assert refusal_of(response)[0] == 400
            assert response.json()["error"]["param"] in fields


def test_models_and_health(scripted):
    (model,) = scripted.client.models.list()
    assert (model.id, model.max_context) == ("scripted", MAX_CONTEXT)
    assert scripted.client.models.retrieve("any/other-name") == model
    status = {"status": "ok", "ranks": 1, "live": 1, "waiting": 2, "cache_bytes": 3}
    status |= {"active_bytes": 4, "spare_bytes": 5, "peak_bytes": 6, "budget_bytes": 7}
    status |= {"learning": None}
    assert scripted.http.get("/health").json() == status


def test_strict_tools_are_held_to_their_schemas_and_others_are_not(scripted):
    def tool(name, strict, **value):
        parameters = {"type": "object", "properties": {"x": value}}
        function = {"name": name, "strict": strict, "parameters": parameters}
        return {"type": "function", "function": function}

    def allows(name, value):
        call = f"<tool_call>\n<function={name}>\n<parameter=x>\n{value}\n</parameter>\n</function>"
        tokens = scripted.engine.tokenizer.encode(f"\n\nWait.\n\n{call}\n</tool_call>")
        return scripted.engine.jobs[0].settings.grammar.matcher.deep_copy().consume_tokens(tokens)

    unenforceable = {"type": "array", "uniqueItems": True}
    prompt_for(scripted, tools=[tool("f", True, type="integer"), tool("g", False, **unenforceable)])
    assert [allows("f", 1), allows("f", "one"), allows("g", "one")] == [True, False, True]


def test_a_template_that_shows_the_schema_gets_it():
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": "zq7"}}}
    with scripted_server("muse") as muse:
        assert '{"const": "zq7"}' in prompt_for(muse, response_format=wanted)


def test_half_an_emoji_is_replaced(scripted):
    messages = [{"role": "user", "content": "a\ud83d \ude00\ud83d😀 \\ud83d\ude00"}]
    assert scripted.http.post(CHAT, content=json.dumps({"messages": messages})).is_success
    prompt = scripted.engine.tokenizer.decode(scripted.engine.jobs[0].prompt.tokens)
    assert "a\ufffd \ufffd\ufffd😀 \\ud83d\ufffd" in prompt


def test_reasoning_can_be_disabled_in_its_object(scripted):
    disabled = prompt_for(scripted, reasoning={"enabled": False})
    assert disabled == prompt_for(scripted, enable_thinking=False) != prompt_for(scripted)


def test_logprobs_of_false_ask_for_none(scripted):
    for logprobs in (False, 0):
        scripted.http.post(COMPLETIONS, json={"prompt": "a", "logprobs": logprobs})
    assert [job.top_logprobs for job in scripted.engine.jobs] == [None, 0]


def tool_of(name, schema, **fields):
    parameters = {"type": "object", "properties": {"x": schema}}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def allows_call(server, job, name, value, before=""):
    call = f"<function={name}>\n<parameter=x>\n{value}\n</parameter>\n</function>"
    tokens = server.engine.tokenizer.encode(f"{before}<tool_call>\n{call}\n</tool_call>")
    return job.settings.grammar.matcher.validate_tokens(tokens) == len(tokens)


def test_only_a_loose_tool_that_cannot_be_enforced_takes_any_arguments(scripted):
    unique = {"type": "array", "uniqueItems": True}
    tools = [tool_of("odd", unique), tool_of("plain", {"type": "integer"})]
    [job] = jobs_for(scripted, tools=tools, tool_choice="required")
    assert allows_call(scripted, job, "odd", "a") and allows_call(scripted, job, "plain", 1)
    assert not allows_call(scripted, job, "plain", "a")
    strict = {"tools": [tool_of("odd", unique, strict=True)], "tool_choice": "required"}
    assert refusal_of(scripted.http.post(CHAT, json={"messages": HELLO} | strict))[0] == 400


def test_a_continued_answer_may_go_on_to_a_strict_call(scripted):
    [job] = jobs_for(
        scripted,
        messages=[*HELLO, {"role": "assistant", "content": "I will"}],
        tools=[tool_of("f", {"type": "integer"}, strict=True)],
        continue_final_message=True,
        add_generation_prompt=False,
    )
    assert allows_call(scripted, job, "f", 1, " look.\n")
    assert not allows_call(scripted, job, "f", "a", " look.\n")


BODIES = {CHAT: {"messages": HELLO}, RESPONSES: {"input": "a"}, MESSAGES: {"messages": HELLO}}
each_chat_route = pytest.mark.parametrize("path", BODIES)


def job_on(server, path, **fields):
    server.engine.jobs.clear()
    response = server.http.post(path, json=BODIES[path] | fields)
    assert response.status_code == 200, response.text
    return server.engine.jobs[0]


def budget_of(job):
    """How many tokens of reasoning it may write; None if over 20."""
    steering = job.settings.steering()
    for count in range(20):
        if steering.forced is not None:
            return count
        steering.advance(64, False)
    return None


@each_chat_route
@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_budget": 7},
        {"thinking_token_budget": 7},
        {"reasoning_budget": 7, "thinking_budget": 9},
        {"reasoning": {"max_tokens": 7}},
        {"thinking": {"type": "enabled", "budget_tokens": 7}},
        {"chat_template_kwargs": {"thinking_budget": 7}},
    ],
)
def test_a_budget_in_any_spelling(scripted, path, fields):
    assert budget_of(job_on(scripted, path, **{"thinking": {"type": "enabled"}} | fields)) == 7


def test_a_request_beats_the_servers_budget_and_a_completion_has_none():
    with scripted_server(defaults=Defaults(reasoning=ReasoningRules(5))) as server:
        budgets = [budget_of(job_on(server, CHAT, thinking_budget=n)) for n in (None, 9, -1)]
        assert budgets == [5, 9, None]
        server.http.post(COMPLETIONS, json={"prompt": "<think>"})
        assert server.engine.jobs[-1].settings.steering is None
        refused = server.http.post(COMPLETIONS, json={"prompt": "a", "thinking_budget": 3})
        assert refusal_of(refused) == (400, "unsupported_parameter")


@each_chat_route
@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"thinking": {"type": "disabled"}}, False),
        ({"think": False}, False),
        ({"think": True}, True),
        ({"think": "low"}, True),
        ({"thinking": True}, True),
    ],
)
def test_a_switch_in_any_spelling(scripted, with_defaults, path, fields, thinks):
    for server in (scripted, with_defaults):
        assert job_on(server, path, **fields).prompt.text.endswith("<think>\n") == thinks


@each_chat_route
def test_hints_and_a_byte_order_mark_change_nothing(scripted, path):
    hints = {
        "verbosity": "low",
        "service_tier": "flex",
        "store": True,
        "prompt_cache_retention": "24h",
        "prompt_cache_options": {"mode": "explicit"},
        "prediction": {"type": "content", "content": "a"},
    }
    plain = job_on(scripted, path).prompt
    body = json.dumps(BODIES[path] | hints).encode("utf-8-sig")
    assert scripted.http.post(path, content=body).status_code == 200
    assert scripted.engine.jobs[-1].prompt == plain


@pytest.mark.parametrize("name", ["", None])
def test_a_call_without_a_name_in_the_history_is_answered(scripted, name):
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": name}]}
    item = {"type": "function_call", "call_id": "c", "name": name, "arguments": "{}"}
    for job in (
        job_on(scripted, MESSAGES, messages=[*HELLO, used, *HELLO]),
        job_on(scripted, RESPONSES, input=[*HELLO, item, *HELLO]),
    ):
        assert "<function=unnamed>" in job.prompt.text


def test_mlx_lms_other_sampling_fields(scripted):
    fields = {"xtc_probability": 0.5, "xtc_threshold": 0.2, "temperature": 1}
    penalties = {"presence_penalty": 1, "presence_context_size": 1}
    job = job_on(scripted, CHAT, **fields, **penalties)
    assert job.settings.sampler == make_sampler(1, xtc_probability=0.5, xtc_threshold=0.2)
    tokens, logits = [*job.prompt.tokens, 1, 2], mx.zeros((1, 4))
    row = process_row(job.settings.processors, tokens, logits)
    assert row.tolist() == [[0, 0, -1, 0]]
