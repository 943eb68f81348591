"""Costs that outlast the process."""

import json
import shutil

import pytest

from dflash2_mlx import generate, stream_generate
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.known_decoders import decoder_for
from dflash2_mlx.planning.planner import Planner
from dflash2_mlx.proposers.protocol import Depths
from dflash2_mlx.system import store
from dflash2_mlx.target.options import CacheOptions
from tests.engine.running import Recorded, running
from tests.server.process import wait_until
from tests.support import DATA
from tests.support.tiny import tiny_drafter, tiny_target, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("probed_once")

COLD = Planner(Depths.of_block(4), True).measured()


def after_a_reply():
    """What a new process knows after one reply."""
    model, drafter = tiny_target(), tiny_drafter()
    generate(model, tiny_tokenizer(), [1, 2, 3], max_tokens=12, draft_model=drafter)
    return decoder_for(model, drafter).drafting.planners.of(CacheOptions()).measured()


def at_the_start(model=None, options=None):
    decoder = Decoder(model or tiny_target(), tiny_drafter())
    return decoder.drafting.planners.of(options or CacheOptions()).measured()


def test_a_new_process_starts_from_what_the_last_one_measured():
    before, after = after_a_reply(), at_the_start()
    assert before["plain_timings"]["count"] > 0
    assert after["plain_timings"]["count"] >= before["plain_timings"]["count"]
    assert after["costs"]["logs"] == before["costs"]["logs"] != COLD["costs"]["logs"]


def test_the_costs_of_exact_passes_are_stored_apart():
    options = {"max_tokens": 12, "draft_model": tiny_drafter(), "exact": True}
    generate(tiny_target(), tiny_tokenizer(), [1, 2, 3], **options)
    planners = Decoder(tiny_target(), tiny_drafter()).drafting.planners
    assert planners.of(CacheOptions()).measured() == COLD
    assert planners.of(CacheOptions(), exact=True).measured() != COLD


def test_the_server_stores_its_costs_when_it_falls_idle(cache_folder):
    with running("qwen3") as engine:
        Recorded([1, 2, 3], block_size="auto").on(engine)
        wait_until(lambda: list(cache_folder.glob("measured/costs-*.json")))
    assert at_the_start() != COLD


def test_a_chat_stores_its_costs(dflash2, pair_flags, cache_folder):
    assert dflash2("chat", *pair_flags, "--max-tokens", 8, stdin=b"Hello\n")[0] == 0
    assert list(cache_folder.glob("measured/costs-*.json"))


def test_another_model_cache_or_mlx_starts_cold(monkeypatch):
    after_a_reply()
    assert at_the_start(tiny_target(intermediate_size=64)) == COLD
    assert at_the_start(options=CacheOptions(kv_bits=8, kv_group_size=32)) == COLD
    monkeypatch.setattr("mlx.core.__version__", "0.33.0")
    assert at_the_start() == COLD


def test_a_later_release_of_ours_goes_on_from_it(monkeypatch):
    after_a_reply()
    real = store.version
    monkeypatch.setattr(store, "version", lambda name: "9" if name == "dflash2-mlx" else real(name))
    assert at_the_start() != COLD


def resealed(text, change):
    """With a right checksum, as another release might write it."""
    stored = json.loads(text)
    change(stored["value"])
    return json.dumps(stored | {"sha256": store._digest(stored["value"])})


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: text.replace('"count": ', '"count": 1'),
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"chip": "', '"chip": "Another '),
        lambda text: resealed(text, lambda value: value["costs"]["logs"].pop()),
        lambda text: resealed(text, lambda value: value["plain_timings"].update(more=1)),
    ],
)
def test_a_damaged_or_foreign_file_costs_only_the_measuring(cache_folder, damage):
    after_a_reply()
    (path,) = cache_folder.glob("measured/costs-*")
    path.write_text(damage(path.read_text()))
    assert at_the_start() == COLD


def test_a_folder_that_cannot_be_written_costs_only_the_measuring(cache_folder):
    cache_folder.write_text("a file in the folder's place")
    assert after_a_reply() != COLD
    assert at_the_start() == COLD


def test_a_folder_in_a_home_that_does_not_exist_is_no_error(monkeypatch):
    monkeypatch.setenv("DFLASH2_CACHE_DIR", "~no-such-user/cache")
    assert at_the_start() == COLD


def test_plain_steps_store_nothing(cache_folder):
    list(stream_generate(tiny_target(), tiny_tokenizer(), [1, 2, 3], 5))
    assert not cache_folder.exists()


def test_format_1_still_opens(cache_folder, monkeypatch):
    (path,) = (DATA / "measured-format-1").iterdir()
    stored = json.loads(path.read_text())
    shutil.copytree(path.parent, cache_folder / "measured")
    monkeypatch.setattr(store, "_machine", lambda: stored["machine"])
    assert at_the_start()["costs"]["logs"] == stored["value"]["costs"]["logs"]
