"""`dflash2 serve` on real ranks: its one model, its saved prompts, images and failures."""

import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import mlx.core as mx
import pytest

from dflash2_mlx import DFlashError, generate, load
from dflash2_mlx.engine.disk.folder import Folder
from dflash2_mlx.server import assembly
from tests.engine.test_gpu_errors import WATCHDOG
from tests.images.seeing import VOCAB, noise, part, save_seeing
from tests.server.assembled import config_from
from tests.server.pooled import pooled
from tests.server.process import wait_until
from tests.server.scripted import CHAT, COMPLETIONS, RESPONSES, plain_client, refusal_of
from tests.support.soak import SOAK
from tests.support.tiny import random_prompt, save_drafter, save_target

from .harness import DFLASH2, ranks_running

soak = pytest.mark.skipif(not SOAK, reason="starts several ranks; set DFLASH2_SOAK=1")
WAYS = {"tensor": [], "pipeline": ["--pipeline"]}
both_ways = pytest.mark.parametrize("way", WAYS)
ONLY_ON_DISK = ["--prefix-cache-gb", 0]
PROMPT = random_prompt(40)


@pytest.fixture
def model(tmp_path):
    return save_target(tmp_path / "model", "qwen3_5")


@pytest.fixture
def folders(tmp_path):
    return [Folder(tmp_path / f"rank-{rank}" / "prefixes") for rank in range(2)]


@pytest.fixture
def serve(tmp_path):
    @contextmanager
    def served(model, *flags, code=0, program=DFLASH2, count=2, but=None):
        """Gives a client, and at the end stops rank 0 and expects that code of all ranks."""
        command = [*program, "serve", "--port", 0, "--model", model, *flags]
        with ranks_running(count, *command, homes=tmp_path) as ranks:
            with plain_client(ranks.printed(r"Serving \S+ at (\S+)/v1")[1]) as http:
                http.ranks = ranks
                yield http
            if not code:
                ranks.processes[0].send_signal(signal.SIGINT)
            assert set(ranks.codes(60, but)) == {code}, ranks.logs
            assert "Traceback" not in ranks.logs

    return served


def complete(http, prompt=PROMPT, **fields):
    """The text, and how many tokens were cached."""
    body = {"model": "any/name", "prompt": prompt, "max_tokens": 6, "temperature": 0} | fields
    response = http.post(COMPLETIONS, json=body)
    assert response.is_success, http.ranks.logs
    reply = response.json()
    return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def alone(model, prompt=PROMPT):
    text = generate(*load(model, False)[:2], prompt, max_tokens=6)
    return text.replace("\ufffd", "").replace("Ā", "\0")  # mlx-lm leaves a zero byte undecoded


def points_in(folder):
    return [folder.path_of(name) for name in folder.names() if name.kind == "point"]


def await_writes(http):
    """With `ONLY_ON_DISK`, a new prompt waits until all ranks have written the last one."""
    complete(http, [1], store=False, max_tokens=1)


@pytest.mark.parametrize("way", [pytest.param("tensor", marks=soak), "pipeline"])
def test_a_point_serves_only_while_every_rank_has_its_share(serve, model, folders, way, dflash2):
    def asked():
        answer = complete(http)
        await_writes(http)
        return answer

    text = alone(model)
    with serve(model, "--no-draft", *ONLY_ON_DISK, *WAYS[way]) as http:
        complete(http, store=False)
        await_writes(http)
        assert [folder.names() for folder in folders] == [[], []]
        assert [asked(), asked()] == [(text, 0), (text, 39)]
        (own,), (theirs,) = map(points_in, folders)

        for lost in (theirs, own):
            lost.unlink()
            assert [asked(), asked()] == [(text, 0), (text, 39)]
        theirs.write_bytes(own.read_bytes())
        assert [asked(), asked()] == [(text, 0), (text, 39)]
        assert "Rank 1: A saved point is lost" in http.ranks.err()

        stored = http.post(RESPONSES, json={"input": "A secret", "max_output_tokens": 1}).json()
        await_writes(http)
        assert all(len(points_in(folder)) > 1 for folder in folders)
        assert http.delete(f"{RESPONSES}/{stored['id']}").is_success
        assert list(map(points_in, folders)) == [[own], [theirs]]

        assert refusal_of(http.post("/unload")) == (409, "stays_loaded")
        body = {"model": "a", "prompt": "a", "keep_alive": 0, "options": {"num_predict": 1}}
        assert http.post("/api/generate", json=body).is_success
        assert http.get("/health").json()["ranks"] == 2
        status = dflash2("status", "--port", http.base_url.port)[1]
        assert re.search(r"Loaded: .* tokens\nIt runs on 2 ranks", status)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('[models.a]\nmodel = "x/a"\n[models.b]\nmodel = "x/b"', "one model.* a, b"),
        ('idle-unload = "5m"', "--idle-unload .* 2 ranks"),
    ],
)
def test_what_needs_a_second_load_is_refused(tmp_path, monkeypatch, settings, message):
    (path := tmp_path / "config.toml").write_text(settings)
    rank = SimpleNamespace(place=SimpleNamespace(size=2))
    monkeypatch.setattr(assembly, "joined_rank", lambda: rank)
    with pytest.raises(DFlashError, match=message), pooled(config_from("--config", path)):
        pass


@soak
@both_ways
@pytest.mark.usefixtures("vision_extra")
def test_images_turns_and_batches_equal_one_processs_across_a_restart(serve, tmp_path, way):
    model = save_seeing(tmp_path / "seeing", "qwen3_5")
    drafter = save_drafter(tmp_path / "drafter", vocab_size=VOCAB)
    flags = ["--draft-model", drafter, "--reasoning-effort", "none"]
    seen = [{"role": "user", "content": [part(noise()), {"type": "text", "text": "What? " * 100}]}]
    second = [*seen, {"role": "assistant", "content": "Noise"}, {"role": "user", "content": "Why?"}]
    other = [{"role": "user", "content": [part(noise(1)), seen[0]["content"][1]]}]
    several = [[{"role": "user", "content": "abcd"[n] * (40 + 200 * n)}] for n in range(4)]

    def chat(http, messages):
        body = {"messages": messages, "max_tokens": 12, "temperature": 0, "logprobs": True}
        reply = http.post(CHAT, json=body).json()
        scores = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"][0]["message"], scores, cached

    def assert_equal(got, wanted):
        for (message, scores, _), (expected, its_scores, _) in zip(got, wanted, strict=True):
            assert (message, scores) == (expected, pytest.approx(its_scores, abs=1e-3))

    with pooled(config_from("--model", model, *flags, "--prefix-cache-disk-gb", 0)) as one:
        wanted = [chat(one.http, each) for each in (seen, second, other, *several)]
    assert wanted[0][1] != pytest.approx(wanted[2][1], abs=1e-3)
    with serve(model, *flags, *WAYS[way]) as http, ThreadPoolExecutor(5) as clients:
        got = [chat(http, seen), chat(http, second)]
        got += clients.map(lambda each: chat(http, each), [other, *several])
    assert_equal(got, wanted)
    assert got[1][2] == wanted[1][2] > 512
    with serve(model, *flags, *WAYS[way]) as http:
        assert_equal([again := chat(http, second)], wanted[1:2])
    assert again[2] > got[1][2]


@soak
def test_in_one_folder_a_share_serves_only_its_own_rank_and_division(serve, model, tmp_path):
    flags = ["--no-draft", "--prefix-cache-dir", tmp_path / "all"]

    def first_answer(*more, count=2):
        with serve(model, *flags, *more, count=count) as http:
            return complete(http)

    text = alone(model)
    assert [first_answer(), first_answer("--pipeline")] == [(text, 0)] * 2
    assert first_answer("--pipeline", count=3) == (text, 0)
    assert first_answer("--pipeline", count=3) == first_answer() == (text, 39)

    # Only the follower's weights change, but so does all that rank 0's layers compute.
    weights = mx.load(str(model / "model.safetensors"))
    name = next(name for name in weights if name.endswith("layers.0.mlp.down_proj.weight"))
    mx.eval(changed := weights | {name: -weights[name]})
    mx.save_safetensors(str(model / "model.safetensors"), changed, {"format": "mlx"})
    assert text != (text := alone(model))
    assert [first_answer("--pipeline"), first_answer("--pipeline")] == [(text, 0), (text, 39)]
    assert len(points_in(Folder(tmp_path / "all"))) == 2 + 2 + 3 + 2


@soak
def test_a_follower_whose_disk_stalls_costs_a_miss(serve, model, folders):
    with serve(model, "--no-draft", *ONLY_ON_DISK, "--pipeline") as http:
        text, _ = complete(http)
        await_writes(http)
        (share,) = points_in(folders[1])
        share.unlink()
        os.mkfifo(share)  # whose reader waits for ever
        assert complete(http) == (text, 0)
        assert "a follower's disk is too slow" in http.ranks.err()


@soak
def test_a_followers_files_keep_to_the_budget_and_expire(serve, model, folders):
    with serve(model, "--no-draft", *ONLY_ON_DISK, "--prefix-cache-disk-gb", 0.0003) as http:
        for seed in range(12):
            complete(http, random_prompt(200, seed))
            await_writes(http)
    files = folders[1].listing()
    assert 0 < len(files) < 12 and sum(each.size for each in files) <= 300_000
    os.utime(folders[1].path_of(files[0].name), (time.time() - 8 * 86_400,) * 2)
    with serve(model, "--no-draft", "--prefix-cache-disk-gb", 0):
        assert folders[1].listing() == files[1:]


@soak
def test_the_drafter_learns_on_rank_0(serve, model, drafter_folder):
    with serve(model, "--draft-model", drafter_folder, "--learn") as http:
        for seed in range(8):
            complete(http, random_prompt(20, seed), max_tokens=80)
        wait_until(lambda: http.get("/health").json()["learning"]["steps"], 60)
        assert complete(http)[0] == alone(model)


SMALL_FOLLOWER = """
import os, sys
from dflash2_mlx.cli.main import main
from dflash2_mlx.loading import capacity

if os.environ["MLX_RANK"] == "1":
    capacity.recommended_bytes = lambda: 1
sys.exit(main())
"""


@soak
def test_a_follower_with_little_memory_limits_the_context(serve, model):
    with serve(model, "--no-draft", program=[sys.executable, "-c", SMALL_FOLLOWER]) as http:
        assert "Memory limits the context to 4,096 tokens" in http.ranks.err()  # of 8,192


FAILING = f"""
import os, sys
from dflash2_mlx.cli.main import main
from dflash2_mlx.decoding.prefix import Prefix
from dflash2_mlx.target.target import Target

def failing(real):
    def call(*args, **options):
        if os.path.exists(os.environ["FAULT"]):
            raise RuntimeError({WATCHDOG!r})
        return real(*args, **options)
    return call

if os.environ["MLX_RANK"] == sys.argv[1] == "0":
    Prefix.extend = failing(Prefix.extend)  # between two orders
elif os.environ["MLX_RANK"] == sys.argv[1]:
    Target.settle = failing(Target.settle)
sys.exit(main(sys.argv[2:]))
"""


@soak
@pytest.mark.parametrize("rank", [0, 1])
def test_a_gpu_error_on_any_rank_ends_all(serve, model, tmp_path, monkeypatch, rank):
    monkeypatch.setenv("FAULT", str(fault := tmp_path / "fault"))
    with serve(model, "--no-draft", code=1, program=[sys.executable, "-c", FAILING, rank]) as http:
        fault.touch()
        response = http.post(COMPLETIONS, json={"prompt": PROMPT})
        assert response.status_code == 503 and "The GPU did not finish" in response.text
        http.ranks.printed(f"Rank {rank} failed: The GPU did not finish")


@soak
@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_follower_ends_running_and_waiting_requests(serve, model, end):
    body = {"prompt": PROMPT, "max_tokens": 8000, "logit_bias": {"5": 100}}
    with (
        serve(model, "--no-draft", "--max-live", 1, code=1, but=1) as http,
        ThreadPoolExecutor() as clients,
    ):
        replies = [clients.submit(http.post, COMPLETIONS, json=body, timeout=60) for _ in range(2)]
        wait_until(lambda: (h := http.get("/health").json())["live"] == h["waiting"] == 1)
        http.ranks.processes[1].send_signal(end)
        for response in (each.result() for each in replies):
            assert refusal_of(response) == (503, "rank_failed") and "Rank 1 " in response.text


@soak
@pytest.mark.parametrize("count", [2, 3])
def test_the_doctor_measures_the_link(count):
    with ranks_running(count, *DFLASH2, "doctor") as ranks:
        report = ranks.succeed()
        assert not ranks.out(1)
    figures = dict(re.findall(r"^(\w[\w -]+?)  +([\d.,]+) (?:ms|[kMG]B/s)", report, re.MULTILINE))
    assert [*figures] == ["sum", "hand-off", "bandwidth", "one machine", "tensor", "pipeline"]
    assert all(float(each.replace(",", "")) > 0 for each in figures.values())
    assert f"between {count} ranks" in report and "suits this link" in report
