"""What the `ollama` package makes of Ollama's API, over a scripted engine."""

import json
import math
from itertools import islice

import ollama
import pytest

from dflash2_mlx.engine.job import Failed
from dflash2_mlx.server import limits
from dflash2_mlx.server.dialects.ollama.options import keep_seconds
from dflash2_mlx.server.http.guards import Access
from tests.support.formats import Family

from .scripted import CHAT, HELLO, MAX_CONTEXT, OLLAMA_CHAT, OLLAMA_GENERATE, scripted_server
from .test_chat_replies import ARGUMENTS, CALL, PARAMETERS
from .test_responses import LONG_REPLY

READ = {"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}


def calls_of(*messages):
    calls = [call for message in messages for call in message.tool_calls or ()]
    return [(call.function.name, call.function.arguments) for call in calls]


def gist(*lines):
    said = [line.message for line in lines]
    return (
        "".join(each.thinking or "" for each in said),
        "".join(each.content for each in said),
        calls_of(*said),
        [token for line in lines for token in line.logprobs or ()],
        (lines[-1].done_reason, lines[-1].prompt_eval_count, lines[-1].eval_count),
    )


def chat(server, text, **fields):
    """The whole reply, once the streamed one is known to add up to the same."""
    server.engine.reply = text
    whole = server.ollama.chat("x", HELLO, **fields)
    lines = list(server.ollama.chat("x", HELLO, stream=True, **fields))
    assert gist(*lines) == gist(whole)
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    return whole


def job_for(server, path=OLLAMA_CHAT, **fields):
    response = server.http.post(path, json={"messages": HELLO, "prompt": "Hello"} | fields)
    assert response.status_code == 200, response.text
    return server.engine.jobs[-1]


def test_streamed_and_whole_agree_wherever_the_reply_is_cut(scripted):
    whole = chat(scripted, LONG_REPLY, tools=[READ], logprobs=True)
    assert (whole.model, whole.message.thinking, whole.done_reason) == ("scripted", "Hm é.", "stop")
    assert calls_of(whole.message) == [("read", ARGUMENTS), ("read", {"path": "b"})]
    assert len(whole.logprobs) == whole.eval_count - 1
    for limit in range(1, whole.eval_count, 13):
        cut = chat(scripted, LONG_REPLY, tools=[READ], options={"num_predict": limit})
        assert (cut.done_reason, cut.eval_count) == ("length", limit)


def test_an_unfinished_call_cannot_be_run(scripted):
    text = CALL[: CALL.index("</parameter>") - 2]
    ((_, arguments),) = calls_of(chat(scripted, text, tools=[READ], think=False).message)
    assert arguments["path"] == {} and "INVALID_JSON" in arguments


def test_a_stream_is_the_default_and_has_one_object_on_each_line(scripted):
    scripted.engine.reply = "a\u2028b\nc\x85"
    response = scripted.http.post(OLLAMA_GENERATE, json={"prompt": "a", "think": False})
    *lines, last = map(json.loads, response.text.splitlines())
    assert response.headers["content-type"].startswith("application/x-ndjson")
    assert "".join(line["response"] for line in lines) == scripted.engine.reply
    parts = [last[f"{part}_duration"] for part in ("load", "prompt_eval", "eval")]
    assert min(parts) > 0 and 10**5 < last["total_duration"] < 10**11
    assert last["prompt_eval_cached_count"] == 1


def test_a_waiting_client_gets_lines_that_it_can_parse(scripted, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    scripted.engine.reply = None
    stream = scripted.ollama.generate("x", "a" * 2000, stream=True)
    assert [(line.response, line.done) for line in islice(stream, 3)] == [("", False)] * 3
    scripted.engine.play(scripted.engine.next_job(), "Hm.</think>Hi")
    lines = list(stream)
    assert "".join(line.thinking or "" for line in lines) == "Hm."
    assert "".join(line.response for line in lines) == "Hi"


def test_a_failure_in_a_stream(scripted, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    scripted.engine.reply = None
    next(stream := scripted.ollama.chat("x", HELLO, stream=True))
    scripted.engine.next_job().listener(Failed(RuntimeError()))
    with pytest.raises(ollama.ResponseError, match=r"^The request failed with RuntimeError"):
        list(stream)


@pytest.mark.parametrize("think", [None, False, "low"])
def test_the_prompt_is_the_one_that_a_chat_completion_gets(scripted, think):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    expected = job_for(scripted, CHAT, messages=messages, think=think).prompt.tokens
    scripted.ollama.chat("x", messages, think=think)
    scripted.ollama.generate("x", "Hello", system="Be brief.", think=think)
    assert [job.prompt.tokens for job in scripted.engine.jobs[1:]] == [expected] * 2


def test_results_find_their_calls_by_name_or_by_id(scripted):
    def order(*results):
        calls = [{"id": f"id-{n}", "function": {"name": n, "arguments": {}}} for n in "ab"]
        turn = {"role": "Assistant", "thinking": "Both.", "tool_calls": calls}
        sent = [{"role": "tool", "content": f"of {name}"} | whose for name, whose in results]
        text = job_for(scripted, messages=[*HELLO, turn, *sent]).prompt.text
        return text.index("Both.") < text.index("of a") < text.index("of b")

    assert order(("b", {"tool_name": "b"}), ("a", {"tool_name": "a"}))
    assert order(("b", {"tool_call_id": "id-b"}), ("a", {"tool_call_id": "id-a"}))
    assert order(("a", {}), ("b", {}))


def test_raw_and_suffix_use_no_template():
    markers = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
    with scripted_server(Family(added=markers)) as server:
        server.engine.reply = " <think>"
        assert server.ollama.generate("x", "a", raw=True).response == " <think>"
        server.ollama.generate("x", "", suffix="b")
        shown = server.ollama.show("x")
    prompts = [server.engine.tokenizer.decode(job.prompt.tokens) for job in server.engine.jobs]
    assert prompts == ["a", "<|fim_prefix|><|fim_suffix|>b<|fim_middle|>"]
    assert shown.capabilities == ["completion", "insert"] and ".Suffix" in shown.template


def test_options(scripted):
    options = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "seed": 3}
    sampler = job_for(scripted, options=options).settings.sampler
    assert [sampler.temp, sampler.top_k, sampler.top_p, sampler.min_p, sampler.seed] == [
        *options.values()
    ]
    hints = {"seed": -1, "num_predict": -2, "num_ctx": 8, "num_gpu": 1, "mirostat": 0}
    job = job_for(scripted, options=hints)
    assert job.settings.sampler.seed is None
    assert job.settings.max_tokens == MAX_CONTEXT - len(job.prompt.tokens)
    assert chat(scripted, "a;b", think=False, options={"stop": [";"]}).message.content == "a"


@pytest.mark.parametrize(
    ("last_n", "windows"), [(None, [64, 0]), (9, [9, 9]), (-1, [0, 0]), (0, [])]
)
def test_how_far_penalties_look(scripted, last_n, windows):
    options = {"repeat_penalty": 1.2, "presence_penalty": 1, "repeat_last_n": last_n}
    processors = job_for(scripted, options=options).settings.processors
    assert [each.looks_back for each in processors] == windows
    assert [each.penalty for each in processors] == [1.2, 1][: len(windows)]


@pytest.mark.parametrize(
    ("format", "allowed"), [("", None), ("json", "{}"), ({"type": "array"}, "[]")]
)
def test_format(scripted, format, allowed):
    grammar = job_for(scripted, format=format, think=False).settings.grammar
    for text in ("{}", "[]") if allowed else ():
        tokens = scripted.engine.tokenizer.encode(text)
        assert (grammar.matcher.validate_tokens(tokens) == 2) == (text == allowed)
    assert (grammar is None) == (allowed is None)


def test_keep_alive():
    given = [None, 0, "0", 90, "1h30m", "5m0s", "1.5s", "300ms", -1, "-1m", 1e300]
    expected = [None, 0, 0, 90, 5400, 300, 1.5, 0.3, math.inf, math.inf, math.inf]
    assert list(map(keep_seconds, given)) == expected


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"options": {"mirostat": 2}}, "options.mirostat is not supported"),
        ({"options": {"typical_p": 0.7}}, "options.typical_p is not supported"),
        ({"options": {"temperature": "hot"}}, "options.temperature: "),
        ({"options": [1]}, "options: "),
        ({"template": "{{ .Prompt }}"}, "raw"),
        ({"context": [1]}, "/api/chat"),
        ({"keep_alive": "soon"}, "1h30m"),
        ({"keep_alive": "soon", "prompt": ""}, "1h30m"),
        ({"format": "xml"}, "format: "),
        ({"think": "hard"}, "must be one of"),
        ({"top_logprobs": 2}, "logprobs: true"),
        ({"raw": True, "system": "a"}, "system is not supported"),
        ({"suffix": "a"}, "no fill-in-the-middle markers"),
        ({"images": ["AAAA"]}, "The image at images[0] cannot be used"),
        ({"prompt": "a" * MAX_CONTEXT}, "maximum context length"),
    ],
)
def test_refused(scripted, fields, words):
    response = scripted.http.post(OLLAMA_GENERATE, json={"prompt": "a"} | fields)
    assert response.status_code == 400
    assert words in response.json()["error"]
    assert not scripted.engine.jobs


def test_what_clients_probe(scripted):
    assert all(scripted.http.head(path).is_success for path in ("/", "/api/version", "/api/tags"))
    version = scripted.http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)  # the least that Copilot takes
    shown = scripted.ollama.show("any")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    family = shown.modelinfo["general.architecture"]
    assert shown.modelinfo[f"{family}.context_length"] == MAX_CONTEXT
    assert shown.parameters == f"num_ctx {MAX_CONTEXT}"


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("pull", "dflash2 pull"),
        ("create", "settings file"),
        ("delete", "dflash2 rm"),
        ("embed", "makes no embeddings"),
        ("embeddings", "makes no embeddings"),
    ],
)
def test_what_is_not_our_job_names_the_remedy(scripted, method, words):
    with pytest.raises(ollama.ResponseError) as refusal:
        getattr(scripted.ollama, method)("x")
    assert refusal.value.status_code == 404 and words in refusal.value.error


def test_the_guards_refuse_in_ollamas_words():
    with scripted_server(access=Access(api_key="key")) as server:
        for name in ("chat", "generate", "show", "tags", "ps", "version"):
            refusal = server.http.post(f"/api/{name}", json={})
            assert refusal.status_code == 401 and refusal.json()["error"].startswith("The API key")
        key = {"Authorization": "Bearer key"}
        foreign = server.http.get("/api/tags", headers=key | {"Origin": "http://other.test"})
        assert foreign.status_code == 403 and "--allowed-origins" in foreign.json()["error"]
        with ollama.Client(server.url, headers=key, trust_env=False) as client:
            assert client.chat("x", HELLO).message.content == "Hi"
