"""A day's work on a server whose memory is short, with the default settings."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from dflash2_mlx.decoding.prefix import Prefix
from dflash2_mlx.engine.disk.opening import prepared_folder
from dflash2_mlx.loaded import load_model
from dflash2_mlx.loading import capacity
from dflash2_mlx.server.app import serve_in_background
from dflash2_mlx.server.assembly import assemble
from dflash2_mlx.target import size
from tests.images.seeing import VOCAB, noise, part, save_seeing
from tests.support.peaks import measured_peak
from tests.support.soak import sized
from tests.support.tiny import save_drafter

from .assembled import config_from
from .process import wait_until
from .scripted import CHAT, plain_client, raw_post

CONTEXT, LAYERS, TURNS = 1000, sized(6, soak=24), sized(3, soak=9)
# A hybrid, a sliding model and a mixture of experts. As in real models, the KV outweighs a pass.
WIDE_KV = {"num_hidden_layers": LAYERS, "num_key_value_heads": 4}
MODELS = {
    "qwen3_5": {"full_attention_interval": 2},
    "muse_glimmer": {
        "layer_types": ["sliding_attention", "full_attention"] * (LAYERS // 2),
        "sliding_window": 128,
    },
    "qwen3_5_moe": {"full_attention_interval": 2, "num_experts": 16, "num_experts_per_tok": 8},
}


@pytest.fixture
def served(request, vision_extra, monkeypatch, tmp_path):
    """With room for two conversations of the longest kind."""
    folder = save_seeing(tmp_path / "target", request.param, **WIDE_KV, **MODELS[request.param])
    drafter = save_drafter(tmp_path / "drafter", vocab_size=VOCAB, num_target_layers=LAYERS)
    flags = ["--model", folder, "--draft-model", drafter, "--max-context", CONTEXT]
    config = config_from(*flags, "--max-image-pixels", 4096).default
    model = load_model(config, print)
    # These are sized for real models.
    monkeypatch.setattr(capacity, "SHRUNK_CHUNK", 64)
    monkeypatch.setattr(capacity, "_LEAST_CONTEXT", 1)
    monkeypatch.setattr(capacity, "_PAUSED_BYTES", 0)
    monkeypatch.setattr(size, "LEAST_SCORE_BYTES", 300_000)
    ample = assemble(model, print).engine.capacity
    needed = 2 * ample.bytes_for(CONTEXT, 2) + capacity._least_pass(ample.pass_size, 64, CONTEXT)
    monkeypatch.setattr(capacity, "recommended_bytes", lambda: ample.model_bytes + needed)
    return assemble(model, print, prepared_folder(config))


def converse(url, http, user):
    """An agent's turns. Users share a system prompt, and ask on the side or leave at times."""
    rng, messages = random.Random(user), []

    def words(most):
        return "".join(rng.choices("abcdefgh ", k=rng.randrange(most // 2, most)))

    for turn in range(TURNS):
        if turn % 3 == 0:
            messages = [{"role": "system", "content": "Be brief. " * 30}]
        image = [part(noise(rng.randrange(20)))] if (user + turn) % 3 == 1 else []
        content = [*image, {"type": "text", "text": words(130)}]
        messages.append({"role": "user", "content": content})
        body = {"messages": messages, "max_tokens": 6, "reasoning_effort": "none"}
        if (user + turn) % 4 == 2:
            with raw_post(url, CHAT, body | {"stream": True, "max_tokens": 10**6}) as connection:
                assert connection.recv(12) == b"HTTP/1.1 200"
        if (user + turn) % 4 == 3:
            aside = {"messages": [{"role": "user", "content": words(40)}], "n": 2, "temperature": 1}
            assert http.post(CHAT, json=body | aside).is_success
        response = http.post(CHAT, json=body)
        assert response.is_success, response.text
        messages.append({"role": "assistant", "content": words(20)})


def a_day(engine, url):
    """Gives /health before it and after it."""

    def at_rest():
        health = http.get("/health").json()
        return health if health.get("live") == health.get("waiting") == 0 else None

    try:
        with plain_client(url) as http, ThreadPoolExecutor(4) as users:
            first = wait_until(at_rest)
            list(users.map(lambda user: converse(url, http, user), range(4)))
            return first, wait_until(at_rest)
    finally:
        engine.stop()


@pytest.mark.parametrize("served", sized(["qwen3_5"], soak=list(MODELS)), indirect=True)
def test_a_days_peak_stays_within_the_budget(served, monkeypatch):
    engine, plan, restores, load = served.engine, served.engine.capacity, [], Prefix.load
    monkeypatch.setattr(Prefix, "load", lambda *args: restores.append(load(*args)))
    with (
        measured_peak() as peak,
        serve_in_background(served) as url,
        ThreadPoolExecutor(1) as clients,
    ):
        day = clients.submit(a_day, engine, url)
        engine.run()
    first, last = day.result()
    budget = plan.room + plan.pass_bytes
    assert restores
    assert 0.35 * budget < peak.bytes <= budget
    assert last["peak_bytes"] - first["active_bytes"] == pytest.approx(peak.bytes, rel=0.02)
    assert last["budget_bytes"] == capacity.recommended_bytes()
    others = last["active_bytes"] - first["active_bytes"] - last["cache_bytes"]
    assert abs(others) < 0.05 * budget
