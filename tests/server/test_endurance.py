"""One process with a tiny model, under generated requests."""

import math
import os
import random
import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.support.soak import sized
from tests.support.tiny import save_drafter, save_target

from .process import server_process, wait_until
from .scripted import CHAT, COMPLETIONS, MESSAGES, RESPONSES, plain_client, raw_post

# Raise this for a longer search.
EXAMPLES = int(os.environ.get("DFLASH2_FUZZ_EXAMPLES", sized(3, soak=10)))
CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
LEAST = {"messages": [{"role": "user", "content": "a"}], "prompt": "a", "input": "a"}
CALLS = {
    CHAT: {"tools": TOOLS, "tool_choice": "required"},
    COMPLETIONS: {},
    RESPONSES: {"tools": [{"type": "function", "name": "f"}], "tool_choice": "required"},
    MESSAGES: {"tools": [{"name": "f"}], "tool_choice": {"type": "any"}},
}
FINISHED = re.compile(r'"(finish_reason|stop_reason)":"|"status":"(completed|incomplete)"')
GOOD = [
    {},
    {"temperature": 1, "top_k": 5, "seed": 1},
    {"temperature": 0.7, "top_p": 0.9, "n": 2},
    {"presence_penalty": 1, "repetition_penalty": 1.1, "logit_bias": {"7": 2}},
    {"block_size": 1, "stop": ["a", "e"]},
    {"block_size": 4, "logprobs": True},
    {"response_format": {"type": "json_object"}},
]
NO_SCHEMA = {"type": "json_schema", "schema": {"type": "no"}}
BAD = [
    {"temperature": "hot"},
    {"n": 0, "max_output_tokens": 0, "max_tokens": 0},
    {"logit_bias": {"9999": 1}},
    {
        "messages": [{"role": "user", "content": "a" * 2000}],
        "prompt": "a" * 2000,
        "input": "a" * 2000,
    },
    {
        "response_format": {"type": "json_schema", "json_schema": NO_SCHEMA},
        "text": {"format": NO_SCHEMA},
        "output_config": {"format": NO_SCHEMA},
    },
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    flags = ["--model", save_target(folder / "target")]
    flags += ["--draft-model", save_drafter(folder / "drafter"), "--reasoning-effort", "none"]
    flags += ["--max-context", 1200, "--max-tokens", 3]
    flags += ["--prefix-cache-gb", 0.005]  # so that conversations are evicted, and go to the disk
    with server_process(*flags, env=os.environ | {"DFLASH2_CACHE_DIR": str(folder)}) as running:
        running.folder = folder
        yield running


def mixed_request(server, http, seed):
    """Sends one, and tells what became of it."""
    rng = random.Random(seed)
    text = f"Question {rng.randrange(40)}"
    path = rng.choice(list(CALLS))
    body = {"messages": [{"role": "user", "content": text}], "input": text}
    body["stream"] = rng.random() < 0.5
    if path == "/v1/completions":  # Responses has another use for this name
        body["prompt"] = text
    if seed % 6 == 0:
        assert http.post(path, json=body | rng.choice(BAD)).status_code == 400
        return "refused"
    body |= CALLS[path] if seed % 50 == 2 else rng.choice(GOOD)  # its long prompt is slow to read
    if seed % 6 == 1:
        length = rng.choice([None, None, 10**6])  # the last never sends all of its body
        endless = {"max_tokens": 10**6, "max_output_tokens": 10**6}
        with raw_post(server.url, path, body | endless, length) as connection:
            if body["stream"] and not length:
                assert connection.recv(12) == b"HTTP/1.1 200"
        return "abandoned"
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    assert FINISHED.search(response.text)
    return "answered"


def memory_at_rest(server, http):
    """(MLX's bytes outside the prefix cache, the process's resident bytes outside MLX)"""

    def resting():
        status = http.get("/health").json()
        is_written = status["cache_bytes"] <= 5e6
        return status if status["live"] == status["waiting"] == 0 and is_written else None

    status = wait_until(resting)
    resident = subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.process.pid)])
    active, spare = status["active_bytes"], status["spare_bytes"]
    return active - status["cache_bytes"], 1024 * int(resident) - active - spare


def test_mixed_requests_leave_no_memory_behind(server):
    first, total = sized((60, 150), soak=(300, 1000))
    outcomes, memory = Counter(), []
    with plain_client(server.url) as http, ThreadPoolExecutor(8) as clients:
        for seeds in (range(first), range(first, total)):
            outcomes.update(clients.map(lambda seed: mixed_request(server, http, seed), seeds))
            memory.append(memory_at_rest(server, http))
    sixth = math.ceil(total / 6)
    assert outcomes == {"answered": total - 2 * sixth, "refused": sixth, "abandoned": sixth}
    assert "Traceback" not in server.log
    assert any(server.folder.glob("prefixes/**/*.safetensors"))
    (mlx_before, resident_before), (mlx_after, resident_after) = memory
    assert mlx_after - mlx_before < 2800 * (total - first)
    assert resident_after - resident_before < 30e6


def fuzz(operation, mode, statuses):
    @settings(
        max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(operation.as_strategy(generation_mode=mode))
    def check(case):
        fields = case.body if isinstance(case.body, dict) else {}
        for limit in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
            if fields.get(limit):  # or a reply would fill the context
                fields[limit] = 2
        if isinstance(options := fields.get("options"), dict) and options.get("num_predict"):
            options["num_predict"] = 2
        least = {"messages": LEAST["messages"]} if operation.path == "/tokenize" else LEAST
        # Some field of a generated body is nearly always refused, so each is also sent alone.
        alone = [
            operation.Case(body=least | {name: value}) for name, value in fields.items() if value
        ]
        for each in [case, *alone]:
            response = each.call_and_validate(checks=CHECKS, timeout=60)
            assert "The request failed with" not in response.text  # at a stream's end
            statuses[each.method, response.status_code] += 1

    check()


def test_requests_made_from_our_own_openapi_document(server):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    operations, statuses = [result.ok() for result in schema.get_all_operations()], Counter()
    for operation in operations:
        for mode in GenerationMode if operation.body else [GenerationMode.POSITIVE]:
            fuzz(operation, mode, statuses)
    print(statuses)
    assert len(operations) == 23
    assert min(statuses["POST", 200], statuses["POST", 400]) >= EXAMPLES
    assert "Traceback" not in server.log
