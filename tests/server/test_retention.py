"""Saved prompts are not kept longer than their owner expects."""

import os
import plistlib
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.engine.disk import archive, points
from dflash2_mlx.engine.disk.folder import Folder, Name
from dflash2_mlx.engine.disk.opening import prepared_folder
from dflash2_mlx.server.app import serve_in_background
from dflash2_mlx.server.served import Served
from dflash2_mlx.system import backups
from tests.engine.running import running
from tests.engine.test_disk import ROOMY, held
from tests.support.formats import family_tokenizer
from tests.support.tiny import tiny_target

from .assembled import config_from
from .process import wait_until
from .scripted import CHAT, COMPLETIONS, MESSAGES, RESPONSES, plain_client

pytestmark = pytest.mark.usefixtures("probed_once")

DAY = 86_400
SECRET = "My password is hunter2, and I would like it to stay with me."
SAVE = "X-Dflash2-Save-Prompts"
SAYS_A = {ord("a") - ord("!"): 100}  # so that a reply has an item to refer to


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(points, "_SEGMENT", 16)
    return Folder(tmp_path / "prefixes")


@contextmanager
def serving(folder, **capacity):
    """When the block ends, the server has written all that it ever will."""
    tokenizer = family_tokenizer("qwen")

    def decoder():
        return Decoder(tiny_target("qwen3", vocab_size=len(tokenizer)))

    with (
        running(decoder, disk=(folder.path, ROOMY), **capacity) as engine,
        serve_in_background(Served(engine, tokenizer, 4096)) as url,
        plain_client(url) as http,
    ):
        yield http


def ask(http, route=RESPONSES, text=SECRET, headers=None, **fields):
    body = {"input": text, "prompt": text, "messages": [{"role": "user", "content": text}]}
    if route == RESPONSES:
        del body["prompt"]
    body |= {"max_tokens": 1, "max_output_tokens": 1, "reasoning_effort": "none"} | fields
    response = http.post(route, json=body, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()


def cached(response):
    return response["usage"]["input_tokens_details"]["cached_tokens"]


def point_count(folder):
    return sum(name.kind == "point" for name in folder.names())


def delete(http, response):
    assert http.delete(f"{RESPONSES}/{response['id']}").status_code == 200


@pytest.mark.parametrize("cache_bytes", [0, 10**8], ids=["evicted", "until the stop"])
def test_a_request_can_keep_its_conversation_off_the_disk(folder, cache_bytes):
    with serving(folder, cache_bytes=cache_bytes) as http:
        for route in (CHAT, COMPLETIONS, RESPONSES, MESSAGES):
            ask(http, route, store=False)
            ask(http, route, prompt_cache_retention="in_memory", headers={SAVE: "true"})
            ask(http, route, headers={SAVE: "false"})
        first = ask(http, prompt_cache_retention="in_memory")
        second = ask(http, text="And?", previous_response_id=first["id"])
        assert bool(cached(second)) == bool(cache_bytes)
    assert folder.names() == []


def test_an_agent_opts_in_with_a_header(folder):
    with serving(folder) as http:
        ask(http, store=False, headers={SAVE: "True"})
        refused = http.post(RESPONSES, json={"input": "a"}, headers={SAVE: "maybe"})
    assert point_count(folder) == 1
    assert refused.status_code == 400 and SAVE in refused.text


def test_a_saved_prompt_that_starts_like_a_private_one_takes_none_of_its_rest(folder, tmp_path):
    alone = Folder(tmp_path / "alone")
    for each in (folder, alone):
        with serving(each) as http:
            if each is folder:
                ask(http, instructions="Be brief. " * 5, store=False)
            ask(http, text="Hello", instructions="Be brief. " * 5)
    sizes = [{each.name: each.size for each in one.listing()} for one in (folder, alone)]
    assert sizes[0] and sizes[0] == sizes[1]


def test_deleting_a_response_removes_its_later_turns_too_and_no_other_conversation(folder):
    shared = SECRET[:40]  # two segments or more, with the turn's opening
    with serving(folder, cache_bytes=0) as http:
        ask(http, text=f"{shared} and more")
        wait_until(lambda: point_count(folder) == 1)
        others = set(folder.names())
        first = ask(http)
        ask(http, text="And?", previous_response_id=first["id"], instructions="Be brief.")
        wait_until(lambda: point_count(folder) == 4)
        delete(http, first)
        assert set(folder.names()) == others
        assert cached(ask(http, text=f"{shared} and more", store=False))
    assert set(folder.names()) == others


def test_a_response_that_is_deleted_before_its_write_leaves_memory_too(folder):
    with serving(folder) as http:
        delete(http, ask(http))
        wait_until(lambda: (h := http.get("/health").json())["live"] == h["cache_bytes"] == 0, 10)
        assert cached(ask(http, store=False)) == 0
    assert folder.names() == []


def test_a_response_that_is_deleted_during_its_write_leaves_no_file(folder, monkeypatch):
    with serving(folder, cache_bytes=0) as http, held(monkeypatch, "write") as began:
        response = ask(http)
        assert began.wait(60)
        with pytest.raises(Exception, match="timed out"):  # the answer waits for the disk
            http.delete(f"{RESPONSES}/{response['id']}", timeout=0.2)
        wait_until(lambda: http.get(f"{RESPONSES}/{response['id']}").status_code == 404)
    assert folder.names() == []


def test_deleting_removes_the_points_that_an_earlier_run_saved_of_the_same_text(folder):
    with serving(folder) as http:
        ask(http)
    with serving(folder) as http:
        response = ask(http)
        assert cached(response)
        delete(http, response)
        assert folder.names() == []


def joined(http, earlier, other):
    """A turn that continues one response, and refers to the reply of another."""
    items = [{"type": "item_reference", "id": other["output"][0]["id"]}]
    items.append({"role": "user", "content": "And?"})
    return ask(http, input=items, previous_response_id=earlier["id"])


def test_a_turn_that_joins_two_conversations_is_kept_no_longer_than_either(folder):
    with serving(folder, cache_bytes=0) as http:
        first = ask(http, text="Hello")
        wait_until(lambda: point_count(folder) == 1)
        joined(http, first, ask(http, prompt_cache_retention="in_memory", logit_bias=SAYS_A))
    assert point_count(folder) == 1

    folder.clear()
    with serving(folder, cache_bytes=0) as http:
        joined(http, ask(http, text="Hello"), secret := ask(http, logit_bias=SAYS_A))
        wait_until(lambda: point_count(folder) == 3)
        delete(http, secret)
        assert folder.names() == []


def test_turns_after_a_deleted_one_are_still_cached_in_memory(folder):
    with serving(folder) as http:
        first = ask(http)
        second = ask(http, text="And?", previous_response_id=first["id"])
        delete(http, first)
        third = ask(http, text="Why?", previous_response_id=second["id"])
        assert cached(ask(http, text="So?", previous_response_id=third["id"]))
    assert folder.names() == []


def aged(folder, *days):
    """Makes a file of each age."""
    folder.path.mkdir(parents=True, exist_ok=True)
    for age in days:
        (path := folder.path_of(Name("a" * 16, "point", age, "b" * 32))).touch()
        os.utime(path, (time.time() - age * DAY,) * 2)


def ages(folder):
    return sorted(name.length for name in folder.names())


def started_with(*flags):
    return prepared_folder(config_from(*flags).default)


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ([], [1, 6]),
        (["--prefix-cache-days", 30], [1, 6, 8]),
        (["--prefix-cache-days", 1.5], [1]),
        (["--prefix-cache-disk-gb", 0], [1, 6]),
    ],
)
def test_unused_points_are_removed_at_the_start(flags, kept):
    aged(Folder(), 1, 6, 8, 31)
    started_with(*flags)
    assert ages(Folder()) == kept


def test_unused_points_are_removed_while_the_server_is_idle(folder, monkeypatch):
    with serving(folder):
        aged(folder, 6, 8)
        monkeypatch.setattr(archive, "time", lambda: time.time() + archive._EXPIRY_SECONDS)
        wait_until(lambda: ages(folder) == [6], 10)


def test_the_folder_is_marked_for_backups_even_after_it_is_cleared(folder):
    tag = folder.path / "CACHEDIR.TAG"
    aged(folder, 1)
    (folder.path / ".DS_Store").touch()
    with serving(folder) as http:
        assert tag.read_text().startswith("Signature: 8a477f597d28d172789f06886806bc55")
        folder.clear()
        assert not tag.exists()
        ask(http)
    assert tag.exists()


def test_on_a_mac_time_machine_skips_our_files_and_never_a_users_own(tmp_path, monkeypatch):
    marked = []

    def setxattr(path, name, value, size, position, options):
        assert name == b"com.apple.metadata:com_apple_backup_excludeItem"
        assert (plistlib.loads(value), size.value) == ("com.apple.backupd", len(value))
        marked.append(os.fsdecode(path))

    monkeypatch.setattr(backups, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(setxattr=setxattr))
    started_with("--prefix-cache-dir", tmp_path / "own")
    assert marked == [str(tmp_path / "own")]

    with pytest.warns(RuntimeWarning, match="holds other files too"):
        mixed = started_with("--prefix-cache-dir", tmp_path)
    with mixed.staged(Name("a" * 16, "point", 1, "b" * 32)) as path:
        path.touch()
    assert marked[1:] == [str(path)] and not (tmp_path / "CACHEDIR.TAG").exists()
