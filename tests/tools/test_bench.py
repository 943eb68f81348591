import json
import time
from importlib.util import find_spec

import pytest

from dflash2_mlx import DFlashError, load_drafter
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.tools.bench import anatomy, passes
from dflash2_mlx.tools.bench.arms import GREEDY, Arm
from dflash2_mlx.tools.bench.measure import Run, measure
from dflash2_mlx.tools.bench.official import is_in_their_port
from dflash2_mlx.tools.bench.prompts import Workload, encode_cases, read_texts
from dflash2_mlx.tools.bench.summary import Row, summarise
from dflash2_mlx.tools.bench.vlm_batch import vlm_batch_arm
from tests.support import SMALL_DRAFTER
from tests.support.soak import sized
from tests.support.tiny import as_dflash1, save_target, tiny_drafter, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("probed_once")


@pytest.fixture
def target_folder(tmp_path):
    """On a CPU, recurrent layers read the long prompts one token at a time."""
    return save_target(tmp_path / "target", sized("qwen3", soak="qwen3_5"))


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(anatomy, "_ROUNDS", sized(1, soak=anatomy._ROUNDS))
    monkeypatch.setattr(passes, "_ROWS", sized((1, 4), soak=passes._ROWS))


def test_the_arms_are_interleaved_and_take_turns_going_first():
    arms = [Arm(name, lambda *_: iter([({0: [1]}, 0), ({0: [2, 3]}, 1)])) for name in "ab"]
    runs = list(measure(arms, [Workload("code", [[1]])] * 2, [GREEDY], max_tokens=3, repeats=2))
    assert "".join(run.arm for run in runs) == "abbabaab"
    assert {(tuple(run.tokens), run.cycles) for run in runs} == {((1, 2, 3), 1)}


def test_short_turns_interleave_replies_and_each_has_its_own_clock(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def arm(name, seconds):
        def run(*_):
            for cycle in range(4):
                now[0] += seconds
                order.append(name)
                yield {0: [1]}, cycle

        return Arm(name, run)

    runs = list(measure([arm("a", 1), arm("b", 3)], [Workload("code", [[1]])], [GREEDY], 4, 1, 1.5))
    assert "".join(order[8:]) == "aabbaabb"  # after the warm-up
    assert [(run.first_token_seconds, run.decode_seconds) for run in runs] == [(1, 3), (3, 9)]


@pytest.mark.parametrize("flags", [[], ["--exact"]])
def test_our_replies_are_exact_only_if_that_is_asked(dflash2, pair_flags, monkeypatch, flags):
    real, kinds = Decoder.start, set()

    def start(decoder, prefix, prompt, settings):
        kinds.add(settings.is_exact)
        return real(decoder, prefix, prompt, settings)

    monkeypatch.setattr(Decoder, "start", start)
    brief = ["--tasks", "chat", "--limit", 1, "--sampling", "sampled", "-m", 2, "--repeats", 1]
    assert dflash2("bench", *pair_flags, *brief, "--clients", 1, *flags)[0] == 0
    assert kinds == {bool(flags)}


def test_the_summarys_arithmetic():
    runs = [
        Run("plain", "code", "greedy", 0, [1] * 11, 10, 10, 0.5, 2.0, 7),
        Run("ours", "code", "greedy", 0, [1] * 11, 10, 2, 0.25, 0.4, 8),
        Run("plain", "code", "greedy", 1, [1] * 21, 20, 20, 0.5, 4.0, 7),
        Run("ours", "code", "greedy", 1, [2] * 21, 20, 8, 0.75, 1.6, 9),
    ]
    assert summarise(runs, ["plain", "ours"]) == [
        Row("code", "greedy", "plain", 5, 1, 1, 1, 1, 0.5, 7, 2, 2),
        Row("code", "greedy", "ours", 15, 3, 2.5, 5, 3, 0.5, 9, 2, 1),
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mine.txt", "one\r\n\r\ntwö\r\n".encode("utf-8-sig")),
        ("mine.json", '["one", {"prompt": "twö"}]'.encode()),
        (
            "other.jsonl",
            '{"task": "mine", "prompt": "one"}\n{"task": "mine", "prompt": "twö"}'.encode(),
        ),
    ],
)
def test_a_users_prompts(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_texts(tmp_path / name) == {"mine": ["one", "twö"]}


@pytest.mark.parametrize("content", [b"", b"[]", b"{", b"[3]", b'[{"text": "x"}]', b'["caf\xe9"]'])
def test_a_bad_prompt_file_is_named(tmp_path, content):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(DFlashError, match=r"bad\.json"):
        read_texts(tmp_path / "bad.json")


def test_a_prompt_file_must_be_utf8(tmp_path):
    (tmp_path / "mine.txt").write_text("one", encoding="utf-16")
    with pytest.raises(DFlashError, match="Save it as UTF-8"):
        read_texts(tmp_path / "mine.txt")


def test_a_bad_json_line_is_named_by_its_number(tmp_path):
    (tmp_path / "bad.jsonl").write_bytes(b'"one"\r\n\r\n{"prompt": }\r\n')
    with pytest.raises(DFlashError, match="line 3 column 12"):
        read_texts(tmp_path / "bad.jsonl")


def test_context_pads_before_the_prompt():
    bare, padded = (
        encode_cases({"a": ["hi"]}, tiny_tokenizer(), n)[0].prompts[0] for n in (0, 900)
    )
    assert (len(padded), padded[-len(bare) :]) == (900, bare)


def test_the_command(dflash2, pair_flags, tmp_path):
    flags = ["--loops", "plain", "walk", "tree", "auto", "copy", "--json", tmp_path / "out.json"]
    flags += ["--tasks", "code", "--limit", 2, "-m", 6, "--repeats", 1]
    code, out, _ = dflash2("bench", *pair_flags, *flags)
    assert code == 0
    assert all(heading in out for heading in ("tokens/s", "verify", "recall at 16", "2/2"))
    saved = json.loads((tmp_path / "out.json").read_text())
    assert [(row["sampling"], row["arm"], row["same_text"]) for row in saved["rows"]] == [
        (sampling, arm, same)
        for sampling, same in [("greedy", 2), ("sampled", None)]
        for arm in ("mlx-lm", "walk 4", "tree 4", "auto", "copy")
    ]
    assert saved["draft_seconds_by_context"].keys() == {"400", "4000"}
    assert "verify pass, ms" in out
    assert saved["passes"][0]["context"] == 1000
    assert saved["setting"].keys() >= {"chip", "mlx", "mlx-lm", "dflash2-mlx"}


def test_several_clients(dflash2, pair_flags, tmp_path, monkeypatch):
    flags = ["--clients", 2, 3, "--tasks", "chat", "--limit", 2, "-m", 6, "--sampling", "greedy"]
    flags += ["--repeats", 1, "--json", tmp_path / "out"]
    monkeypatch.setattr("dflash2_mlx.tools.bench.vlm_batch._their_model", lambda *_: 1 / 0)
    code, out, err = dflash2("bench", *pair_flags, *flags)
    assert (code, "over mlx-lm batch" in out) == (0, True)
    assert "mlx-vlm's drafted batch is left out" in err
    saved = json.loads((tmp_path / "out").read_text())
    assert [(row["task"], row["arm"], row["same_text"]) for row in saved["rows"]] == [
        (task, arm, 1)
        for task in ("2 clients", "3 clients")
        for arm in ("one at a time", "mlx-lm batch", "undrafted batch", "batch")
    ]
    assert [run["decoded"] for run in saved["runs"]] == [2 * 5] * 4 + [3 * 5] * 4


def test_mlx_vlms_batch_has_the_right_text_and_its_drafts_are_accepted(
    vision_extra, small_target, small_target_folder
):
    model, tokenizer = small_target
    arm = vlm_batch_arm(Decoder(model, load_drafter(SMALL_DRAFTER)), tokenizer, small_target_folder)
    steps = list(arm.run([tokenizer.encode(t) for t in ("1, 2, 3,", "1, 2, 3, 4,")], 7, GREEDY))
    texts = [tokenizer.decode([t for s in steps for t in s.tokens.get(i, ())]) for i in (0, 1)]
    assert texts == [" 4, 5, ", " 5, 6, "]
    assert steps[-1].cycles < 2 * 6


def test_the_servers_comparisons(dflash2, pair_flags, tmp_path):
    flags = ["--server", "--tasks", "chat", "--limit", 1, "-m", 6, "--repeats", 1, "--context", 200]
    code, out, _ = dflash2("bench", *pair_flags, *flags, "--json", tmp_path / "out.json")
    assert (code, "over the library" in out) == (0, True)
    saved = json.loads((tmp_path / "out.json").read_text())["server"]
    assert all(row["value"] > 0 and row["baseline"] > 0 for row in saved)
    # A random model writes no JSON unasked.
    assert [row["same_text"] for row in saved] == [None, 1, 1, 0, 1, None]
    assert "--loops has no use" in dflash2("bench", "--server", "--loops", "auto")[2]


def bench_small_pair(dflash2, path, *loops):
    flags = ["--tasks", "code", "--limit", 1, "-m", 24, "--repeats", 1, "--sampling", "greedy"]
    assert dflash2("bench", *flags, "--json", path, "--loops", *loops)[0] == 0
    return json.loads(path.read_text())


def test_acceptance_by_position_adds_up(dflash2, small_target_folder, tmp_path):
    saved = bench_small_pair(dflash2, tmp_path / "out.json", "walk")
    accepted = [position["accepted"] for position in saved["positions"]]
    assert 1 + sum(accepted) == pytest.approx(saved["rows"][0]["acceptance_length"], rel=0.3)
    assert all(p["recall_at_k"] >= max(p["recall_at_1"], p["accepted"]) for p in saved["positions"])


@pytest.mark.skipif(find_spec("dflash") is None, reason="z-lab's dflash package is not installed")
def test_the_official_arm_drafts_as_we_do(dflash2, small_target_folder, tmp_path):
    ours, official = bench_small_pair(dflash2, tmp_path / "out.json", "walk", "official")["runs"]
    assert (official["tokens"], official["cycles"]) == (ours["tokens"], ours["cycles"])


@pytest.mark.parametrize(
    "change", [{}, {"has_mask_embedding": True}, as_dflash1(architectures=["DFlashLaguna"])]
)
def test_the_official_arm_is_left_out_for_a_vendors_drafter(change):
    assert is_in_their_port(tiny_drafter(**change)) == (not change)
