"""Models by name: loaded on demand, kept together while they fit, and unloaded."""

import gc
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from copy import copy

import mlx.core as mx
import pytest

from dflash2_mlx.engine.disk.archive import Archive
from dflash2_mlx.engine.disk.folder import Folder
from dflash2_mlx.engine.rota import Rota
from dflash2_mlx.loading import capacity
from dflash2_mlx.loading.load import Opened
from dflash2_mlx.server import assembly, limits
from tests.engine.test_gpu_errors import WATCHDOG
from tests.support import edit_json
from tests.support.soak import sized
from tests.support.tiny import random_prompt, save_drafter, save_target

from .assembled import config_from
from .pooled import pooled
from .process import server_process, wait_until
from .scripted import COMPLETIONS, RESPONSES, events_of, plain_client, refusal_of

pytestmark = pytest.mark.usefixtures("probed_once", "hub")

PROMPT = random_prompt(80)


@pytest.fixture
def settings(tmp_path):
    """Writes a file with the models a, b and c, and gives its path."""
    families = {"a": "qwen3_5", "b": "qwen3", "c": "llama"}
    folders = {name: save_target(tmp_path / name, family) for name, family in families.items()}
    drafter = save_drafter(tmp_path / "drafter")

    def write(top="", more=""):
        tables = [f'[models.{name}]\nmodel = "{folder}"\n' for name, folder in folders.items()]
        tables[0] += f'draft-model = "{drafter}"\n'
        (path := tmp_path / "config.toml").write_text("\n".join([top, *tables, more]))
        return path

    return write


@pytest.fixture
def start(settings):
    return lambda *keys: pooled(config_from("--config", settings(*keys)))


def complete(server, model, **fields):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 4, "temperature": 0} | fields
    return server.http.post(COMPLETIONS, json=body)


def loaded(server):
    return [card["id"] for card in server.http.get("/v1/models").json()["data"] if card["loaded"]]


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def leave_room_for(count, server, monkeypatch):
    """Of the three models, whichever they are."""
    sizes = [slot.capacity for slot in server.pool.catalog.named]
    fixed = sorted(each.fixed_bytes for each in sizes)
    room = sum(fixed[-count:]) + max(each.longest_bytes for each in sizes)
    monkeypatch.setattr(capacity, "recommended_bytes", lambda: room)
    assert count == 3 or not capacity.fit_together(sizes)


def test_a_name_means_a_table_or_a_model_on_disk_or_else_the_default(
    start, hub, lm_studio, tmp_path, monkeypatch
):
    save_target(lm_studio / "x/on-disk", "qwen3")
    hub.repositories["x/on-the-hub"] = save_target(tmp_path / "x/folder", "qwen3")
    monkeypatch.chdir(tmp_path)
    strangers = ["gpt-4o", "x/on-the-hub", "x/folder", str(tmp_path / "x/folder"), "", None, "\0"]
    with start() as server:
        assert {complete(server, name).json()["model"] for name in strangers} == {"a"}
        assert loaded(server) == ["a"]
        replies = [complete(server, name).json() for name in ("a", "b", "x/on-disk")]
        assert loaded(server) == ["a", "b", "x/on-disk"]
        assert complete(server, str(tmp_path / "b")).json()["model"] == "b"
    assert [reply["model"] for reply in replies] == ["a", "b", "x/on-disk"]
    first, second, third = (reply["choices"][0]["text"] for reply in replies)
    assert first != second == third  # the last two have the same weights
    assert not hub.requests


def test_a_named_model_that_is_also_on_disk_is_listed_and_loaded_once(start, hub, lm_studio):
    folder = save_target(lm_studio / "x/on-disk", "qwen3")
    with start("", f'[models.d]\nmodel = "{folder}"') as server:
        assert complete(server, "x/on-disk").json()["model"] == "d"
        assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == [*"abcd"]


def test_a_card_says_what_is_known_before_and_after_a_load(start):
    with start() as server:
        before = server.http.get("/v1/models/b").json()
        after = server.http.get("/v1/models/b?load=true").json()
        assert server.http.post("/unload", json={"model": "b"}).json() == {"unloaded": ["b"]}
        assert server.http.get("/v1/models/b").json() == after | {"loaded": False}
        assert server.http.get("/v1/models/gpt-4o").json()["id"] == "a"
    assert (before["loaded"], before["max_context"]) == (False, None)
    assert after["loaded"] and after["max_context"] and before["fits_beside"] == ["a", "c"]
    assert "b is loaded when it is asked for, and can stay beside a." in server.said


def test_the_model_that_was_used_least_recently_leaves_and_finds_its_prefix_later(
    start, monkeypatch, caplog
):
    caplog.set_level("INFO")
    with start("max-context = 200") as server:
        leave_room_for(2, server, monkeypatch)
        first = complete(server, "b")
        complete(server, "a")
        complete(server, "c")
        assert loaded(server) == ["a", "c"]
        assert server.http.get("/health").json()["budget_bytes"] == capacity.recommended_bytes()
        again = complete(server, "b")
        assert loaded(server) == ["b", "c"]
    assert (cached(first), cached(again)) == (0, len(PROMPT) - 1)
    assert again.json()["choices"] == first.json()["choices"]
    assert "Unloading b, as c does not fit beside it." in caplog.text


def test_a_model_finishes_its_replies_before_it_makes_way(start, monkeypatch):
    with start("max-context = 300") as server, ThreadPoolExecutor(2) as others:
        leave_room_for(1, server, monkeypatch)
        slot, goes_on, stages = server.pool.catalog.default, threading.Event(), []
        engine = weakref.ref(slot.served.engine)
        step = type(engine())._step

        def held_step(*args):
            goes_on.wait(60)
            stages.append(server.pool.catalog.named[1].progress)
            step(*args)

        monkeypatch.setattr(type(engine()), "_step", held_step)
        options = {"max_tokens": 20, "logit_bias": {"257": -100}, "stream": True, "block_size": 1}
        long = others.submit(complete, server, "a", **options)
        wait_until(lambda: server.pool.status().live)
        other = others.submit(complete, server, "b")
        wait_until(lambda: server.pool.status().waiting)
        goes_on.set()
        assert events_of(long.result())[-1]["choices"][0]["finish_reason"] == "length"
        assert other.result().json()["model"] == "b"
        assert loaded(server) == ["b"] and engine() is None
    assert "Loading b: waiting for a to finish and leave." in stages


def test_requests_for_models_that_never_fit_together_are_all_answered(start, monkeypatch):
    with start("max-context = 200") as server, ThreadPoolExecutor(6) as users:
        leave_room_for(1, server, monkeypatch)
        names = list("abcabc" * sized(1, soak=10))
        replies = list(users.map(lambda name: complete(server, name).json(), names))
    assert [reply["model"] for reply in replies] == names
    assert len({reply["choices"][0]["text"] for reply in replies}) == 3


@pytest.mark.parametrize("fault", ["not on disk", "config", "reading"])
def test_a_model_that_does_not_load_fails_only_its_own_requests(
    start, hub, tmp_path, monkeypatch, recwarn, fault
):
    with start("", '[models.absent]\nmodel = "x/absent"') as server:
        name, cause = "b", "server's log"
        if fault == "not on disk":
            name, cause = "absent", "dflash2 pull x/absent"
        elif fault == "config":
            edit_json(tmp_path / "b/config.json", hidden_size="wide")
            cause = "hidden_size"
        else:
            monkeypatch.setattr(Opened, "read", lambda _: 1 / 0)
        response = complete(server, name)
        assert refusal_of(response) == (424, "load_failed") and cause in response.text
        assert loaded(server) == ["a"] and complete(server, "a").is_success
    assert "Requests for absent will fail" in str(recwarn.pop().message)
    assert not hub.requests


def test_a_request_that_has_waited_too_long_is_told_how_far_the_load_is(start, monkeypatch):
    read, goes_on = Opened.read, threading.Event()
    with start() as server:
        monkeypatch.setattr(Opened, "read", lambda opened: goes_on.wait(60) and read(opened))
        with monkeypatch.context() as brief:
            brief.setattr(limits, "LOAD_SECONDS", 0.05)
            response = wait_until(lambda: "read" in (got := complete(server, "b")).text and got)
        assert server.http.get("/health").is_success
        goes_on.set()
        assert complete(server, "b").json()["model"] == "b"
    assert refusal_of(response) == (503, "loading")
    assert "Loading b: 0 bytes of its " in response.json()["error"]["message"]


def test_only_a_model_with_idle_unload_leaves_by_itself(start):
    with start("", 'idle-unload = "0.3s"') as server:  # in the table of c
        complete(server, "b")
        complete(server, "c")
        wait_until(lambda: loaded(server) == ["a", "b"], 20)
        assert cached(complete(server, "c")) == len(PROMPT) - 1


def test_unloading_returns_all_memory_and_a_stored_response_can_still_be_deleted(start):
    gc.collect()
    before = mx.get_active_memory()
    with start() as server:
        body = {"input": "Hello. " * 20, "max_output_tokens": 16}
        stored = server.http.post(RESPONSES, json=body).json()["id"]
        complete(server, "b")
        weights = mx.get_active_memory() - before
        assert refusal_of(server.http.post("/unload", json={"model": "d"}))[1] == "model_not_found"
        assert server.http.post("/unload").json() == {"unloaded": ["a", "b"]}
        health = server.http.get("/health").json()
        assert health["active_bytes"] - before < 0.01 * weights and health["spare_bytes"] == 0
        saved = len(Folder().names())
        assert server.http.delete(f"{RESPONSES}/{stored}").is_success
        assert 0 < len(Folder().names()) < saved
        assert server.http.post("/unload").json() == {"unloaded": []}


def test_keys_for_all_models_bend_to_one_that_cannot_use_them(start, tmp_path):
    edit_json(tmp_path / "b/config.json", max_position_embeddings=120)
    with start('max-context = 200\nlearn = true\nproposal = "tree"') as server:
        assert complete(server, "b").is_success
        cards = server.http.get("/v1/models").json()["data"]
    assert [(card["max_context"], card["learned_gain"]) for card in cards[:2]] == [
        (200, 1),
        (120, None),
    ]


def test_resident_memory_does_not_grow_with_loads(settings):
    def after_rounds(count):
        for _ in range(count):
            body = {"prompt": PROMPT, "max_tokens": 4}
            assert http.post(COMPLETIONS, json=body).is_success
            assert http.post("/unload").json() == {"unloaded": ["a"]}
        resident = subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.process.pid)])
        return 1024 * int(resident), http.get("/health").json()["active_bytes"]

    with server_process("--config", settings()) as server, plain_client(server.url) as http:
        resident, active = after_rounds(3)
        later_resident, later_active = after_rounds(sized(8, soak=50))
    assert later_active == active
    assert later_resident - resident < 5e6


@pytest.mark.parametrize("error", [RuntimeError(WATCHDOG), OSError(28, "No space left on device")])
def test_an_error_while_a_model_leaves_does_not_end_the_server(start, monkeypatch, caplog, error):
    with start() as server:
        engine = weakref.ref(server.pool.catalog.default.served.engine)

        def fail(_):
            raise copy(error)

        with monkeypatch.context() as failing:
            failing.setattr(Archive, "close", fail)
            assert server.http.post("/unload").json() == {"unloaded": ["a"]}
        assert engine() is None and complete(server, "a").is_success
    assert "a may not have saved its prompts" in caplog.text


@pytest.mark.parametrize("change", ["load", "unload"])
def test_a_gpu_error_that_a_load_or_an_unload_meets_fails_the_reply_that_ran(
    start, monkeypatch, change
):
    def synchronize(*streams):
        if errors and (other.stage if change == "load" else other.leaving):
            raise errors.pop()
        wait(*streams)

    with start() as server, ThreadPoolExecutor(1) as user:
        other, errors, wait = server.pool.catalog.named[1], [], mx.synchronize
        assert change == "load" or complete(server, "b").is_success
        monkeypatch.setattr(mx, "synchronize", synchronize)
        reply = user.submit(complete, server, "a", max_tokens=1000, logit_bias={"257": -100})
        wait_until(lambda: any(x.sequence.generated for x in server.pool._rota.live))
        errors.append(RuntimeError(WATCHDOG))
        assert change == "load" or server.http.post("/unload", json={"model": "b"}).is_success
        assert complete(server, "b").is_success
        assert reply.result().is_server_error and complete(server, "a").is_success


def test_a_named_model_that_cannot_be_looked_at_does_not_stop_the_start(start, monkeypatch):
    def open_model(config, *args, **options):
        if config.model.endswith("b"):
            raise PermissionError(1, "Operation not permitted", config.model)
        return opens(config, *args, **options)

    opens = assembly.open_model
    monkeypatch.setattr(assembly, "open_model", open_model)
    with pytest.warns(match="Requests for b will fail.*not permitted"), start() as server:
        assert refusal_of(complete(server, "b")) == (424, "load_failed")
        assert complete(server, "c").is_success


def test_new_requests_do_not_hold_back_a_model_that_is_leaving(start):
    with start() as server, ThreadPoolExecutor(2) as users:
        slot = server.pool.catalog.default
        server.pool._ticket_for(slot, None)  # as a request that is still being planned
        unloading = users.submit(server.http.post, "/unload")
        wait_until(lambda: slot.leaving)
        late = users.submit(complete, server, "a")
        try:
            wait_until(lambda: slot.awaiting, 10)
        finally:
            slot.tickets = slot.tickets[1:]
        assert unloading.result().json() == {"unloaded": ["a"]} and late.result().is_success


def test_weights_are_not_read_until_other_models_replies_leave_room(start, monkeypatch):
    with start() as server, ThreadPoolExecutor(1) as user, monkeypatch.context() as crowded:
        crowded.setattr(Rota, "is_within_room", False)
        reply = user.submit(complete, server, "b")
        wait_until(lambda: "to free memory" in (server.pool.catalog.named[1].progress or ""), 10)
        assert complete(server, "a").is_success and loaded(server) == ["a"]
        crowded.undo()
        assert reply.result().is_success
