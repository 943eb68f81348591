"""`dflash2 tune`, and what becomes of its result."""

import json
import os
import re
import signal
import stat
import tempfile
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten, tree_map

from dflash2_mlx import DFlashError, load, load_drafter
from dflash2_mlx.cli import quantize
from dflash2_mlx.cli.main import main
from dflash2_mlx.drafter.formats import adapter as adapter_file
from dflash2_mlx.drafter.formats.adapter import FILE_NAME, Adapter
from dflash2_mlx.drafter.formats.source import DrafterSource
from dflash2_mlx.drafter.formats.tensors import Matrix, Packing
from dflash2_mlx.engine.disk.fingerprint import fingerprint
from dflash2_mlx.loading.target_files import TargetFiles
from dflash2_mlx.loading.tuned import Pair, remove_stored, with_its_adapter
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.tuning.data import read_lines
from dflash2_mlx.tuning.lessons import Lesson
from dflash2_mlx.tuning.shelf import Shelf
from dflash2_mlx.tuning.student import Student
from dflash2_mlx.tuning.tunable import Tunable, finished
from dflash2_mlx.tuning.tune import Run
from tests.support import layouts
from tests.support.soak import sized
from tests.support.tiny import (
    as_dflash1,
    as_dspark,
    as_laguna,
    as_mimo,
    save_drafter,
    save_head,
    save_target,
)

from .counting import (
    TAPS,
    letters,
    loaded,
    save_counting_target,
    save_pair,
    write_lines,
    write_texts,
)

pytestmark = [
    pytest.mark.usefixtures("probed_once"),
    pytest.mark.filterwarnings("ignore:The acceptance length"),  # the stock drafter is random
]
SHORT = ["--max-tokens", 12]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return save_pair(tmp_path_factory.mktemp("pair"))


@pytest.fixture
def data(tmp_path):
    return write_texts(tmp_path / "train.jsonl")


@pytest.fixture(scope="module")
def tuned(pair, tmp_path_factory):
    """The folder that a run has written."""
    folder = tmp_path_factory.mktemp("tuned")
    flags = *pair, *SHORT, "--data", write_texts(folder / "train.jsonl"), "--out", folder / "out"
    assert main(["tune", *map(str, flags)]) == 0
    return folder / "out"


@pytest.fixture
def stored(pair, tuned):
    Adapter.read(tuned).write(folder := Tunable(loaded(pair)).pair.folder)
    return folder


def generated(dflash2, *flags):
    """A reply, its acceptance length, and what was said beside it."""
    prompt = "--prompt", "KL", "--ignore-chat-template", "--block-size", 4, "-m", 22
    code, out, err = dflash2("generate", *flags, *prompt)
    assert (code, out) == (0, letters(12, 22) + "\n")
    return float(re.search(r"acceptance length ([\d.]+)", err)[1]), err


def weights_of(drafter):
    return dict(tree_flatten(drafter.parameters()))


def gain_in(out):
    return float(re.search(r"after \(([\d.]+) times\)", out)[1])


def test_a_stored_tuning_is_used_listed_skipped_and_removed(dflash2, pair, data):
    code, out, err = dflash2("tune", *pair, *SHORT, "--data", data)
    assert (code, gain_in(out) > 1.5, "Learning:" in err) == (0, True, True)
    name = re.search(r"Stored as (\w+)\.", out)[1]

    length, err = generated(dflash2, *pair)
    assert (length > 2, err.count("The drafter is tuned")) == (True, 1)
    stock, err = generated(dflash2, *pair, "--no-tuned")
    assert (stock < 1.2, "tuned" in err) == (True, False)
    assert load(pair[1], pair[3])[2].tuning
    assert not load(pair[1], pair[3], tuned=False)[2].tuning

    assert re.search(rf"{name} +\| {pair[1]} +\| {pair[3]} +\|", dflash2("tune", "--list")[1])
    assert "has the names" in dflash2("tune", "--remove", "../measured")[2]
    assert dflash2("tune", "--remove", name)[0] == 0
    assert "No tuning is stored" in dflash2("tune", "--list")[1]
    assert generated(dflash2, *pair)[0] == stock


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({}, ["--draft-bits", 4]),
        (as_dflash1(), []),
        (as_dspark(), []),
        *sized([], soak=[(as_laguna(), []), (as_mimo(), [])]),
    ],
)
def test_each_kind_learns(dflash2, tmp_path, data, changes, flags):
    code, out, _ = dflash2("tune", *save_pair(tmp_path, **changes), *flags, *SHORT, "--data", data)
    assert (code, gain_in(out) > 1.3) == (0, True)


SLIDES_BY_SWITCH = {"use_swa": True, "sliding_window": 8, "layer_types": None}


@pytest.mark.parametrize(
    ("family", "changes", "is_outdated"),
    [
        ("gemma4", {}, True),
        ("qwen3", {}, False),
        ("qwen3", {"is_neox_style": False}, True),
        ("qwen3", {"has_mask_embedding": True}, True),
        ("qwen3", SLIDES_BY_SWITCH | {"sliding_window_non_causal": False}, True),
        ("qwen3", SLIDES_BY_SWITCH | {"sliding_window_non_causal": True}, False),
    ],
)
def test_a_tuning_that_made_up_for_our_mistake_is_not_used(tmp_path, family, changes, is_outdated):
    config, tensors = layouts.read(save_drafter(tmp_path / "drafter", **changes))
    source = DrafterSource(
        layouts.write(tmp_path / "drafter", layouts.speculators(config, **changes), tensors)
    )
    files = TargetFiles(save_target(tmp_path / "target", family))
    pair = Pair.of(source, files, None)

    def used(source=source):
        return with_its_adapter(source, files, None, lambda _: None).adapter

    Adapter({}, *pair, "tune", 1.5).write(pair.folder)
    assert used()

    ties = {"drafter": pair.drafter._asdict(), "target": pair.target._asdict()}
    earlier = json.dumps({"format": 1, "made_by": "tune", "gain": 1.5, **ties})
    mx.save_safetensors(str(pair.folder / FILE_NAME), {}, {"dflash2_mlx_adapter": earlier})
    if not is_outdated:
        assert used()
        return
    with pytest.warns(RuntimeWarning, match="skipped.*computed this drafter wrongly"):
        assert not used()
    with pytest.raises(DFlashError, match="Tune it again"):
        used(source.with_adapter(Adapter.read(pair.folder)))


def test_the_default_model_says_that_it_is_tuned_too(dflash2, pair, stored, monkeypatch):
    monkeypatch.setattr("dflash2_mlx.loaded.SMALL_MODEL", str(pair[1]))
    assert "The drafter is tuned" in generated(dflash2, *pair[2:])[1]


@pytest.mark.parametrize("is_tuned", [False, True])
def test_quantize_compares_its_copy_with_what_it_has_read(
    dflash2, pair, tuned, stored, tmp_path, monkeypatch, is_tuned
):
    compared = []
    monkeypatch.setattr(quantize, "_acceptance", lambda own, *_: compared.append(own.drafter) or 1)
    if is_tuned:
        remove_stored(stored)
    flags = "--hf-path", tuned if is_tuned else pair[3], "--mlx-path", tmp_path / "copy"
    code, _, err = dflash2("quantize", *flags, *pair[:2])
    assert (code, bool(compared[0].tuning), "reveal" in err) == (0, is_tuned, is_tuned)


def test_a_folder_names_the_tuned_drafter_and_is_private(dflash2, pair, tuned):
    assert generated(dflash2, *pair[:3], tuned)[0] > 2
    assert [path.name for path in tuned.iterdir()] == [FILE_NAME]
    assert stat.S_IMODE((tuned / FILE_NAME).stat().st_mode) == 0o600
    assert (tuned / FILE_NAME).stat().st_size < (pair[3] / "model.safetensors").stat().st_size / 4


@pytest.mark.parametrize("bits", [None, 4])
def test_a_tuned_drafter_has_the_stock_ones_shapes_and_saved_points(pair, tuned, bits):
    stock, other = (weights_of(load_drafter(name, bits)) for name in (pair[3], tuned))
    assert {n: (x.shape, x.dtype) for n, x in stock.items()} == {
        n: (x.shape, x.dtype) for n, x in other.items()
    }
    changed = {
        name.split(".")[-2] for name in stock if not mx.array_equal(stock[name], other[name])
    }
    assert changed == {"q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    decoders = (loaded(pair, draft_model=str(name)).decoder for name in (pair[3], tuned))
    assert len({fingerprint(decoder, CacheOptions(), None) for decoder in decoders}) == 1


@pytest.mark.parametrize("bits", ["none", "4"])
def test_a_drafter_that_is_changed_in_memory_is_the_one_that_a_start_loads(pair, tuned, bits):
    tunable = Tunable(loaded(pair, draft_bits=bits))
    for name, adapter in ((tuned, Adapter.read(tuned)), (pair[3], None)):
        tunable.swap_in(finished(tunable.with_adapter(adapter)))
        expected = loaded(pair, draft_model=str(name), draft_bits=bits).decoder.drafter
        assert all(
            tree_map(mx.array_equal, weights_of(tunable.drafter), weights_of(expected)).values()
        )
        x = mx.ones((1, 64))
        assert mx.array_equal(tunable.drafter.layers[0].mlp(x), expected.layers[0].mlp(x))


def test_merged_factors_compute_what_was_trained(pair, tuned):
    tunable = Tunable(loaded(pair))
    student = Student(tunable.drafter, tunable.proposer, Adapter.read(tuned).factors)
    x = mx.random.normal((3, 64), key=mx.random.key(0))
    trained, merged, stock = (
        drafter.layers[0].mlp(x)
        for drafter in (student.drafter, load_drafter(tuned), tunable.drafter)
    )
    assert mx.allclose(trained, merged, atol=1e-4)
    assert not mx.allclose(trained, stock, atol=1e-2)


def test_a_small_change_survives_in_weights_that_are_stored_in_4_bits():
    dense, signs = mx.random.normal((2, 256, 256), key=mx.random.key(1))
    stored, change = Matrix((dense,)).repacked(Packing(4), mx.float32), 0.015 * mx.sign(signs)
    merged = stored.plus(change).repacked(Packing(4), mx.float32)
    kept = ((merged.unpacked() - stored.unpacked()) * change).sum() / (change * change).sum()
    assert 0.85 < kept < 1.15


def test_a_tuning_is_tied_to_its_drafter_and_its_target(dflash2, pair, tuned, stored, tmp_path):
    other = save_counting_target(tmp_path / "other", step=2)
    assert not load(other, pair[3])[2].tuning
    with pytest.warns(RuntimeWarning, match="was tuned for .*target, which had other weights"):
        assert load(other, tuned)[2].tuning

    adapter, changed = Adapter.read(tuned), save_drafter(tmp_path / "new", **TAPS, selector_rank=32)
    for name, cause in ((changed, "made for other weights"), (tmp_path / "gone", "does not exist")):
        replace(adapter, drafter=adapter.drafter._replace(name=str(name))).write(tmp_path / "moved")
        with pytest.raises(DFlashError, match=f"moved holds a tuning .* {cause}"):
            load_drafter(tmp_path / "moved")


def damage(kind, folder, monkeypatch):
    adapter, path = Adapter.read(folder), folder / FILE_NAME
    own = adapter.factors["layers.0.self_attn.q_proj"]
    if kind == "cut off":
        path.write_bytes(path.read_bytes()[:-9])
    elif kind == "from a later release":
        with monkeypatch.context() as patch:
            patch.setattr(adapter_file, "FORMAT", 2)
            adapter.write(folder)
    elif kind == "is damaged":
        mx.save_safetensors(str(path), {"a": mx.ones(1)}, {"dflash2_mlx_adapter": json.dumps([])})
    elif kind == "NaN":
        replace(adapter, factors={"fc": own | {"lora_b": own["lora_b"] * mx.nan}}).write(folder)
    else:
        replace(adapter, factors={"layers.0.self_attn.k_proj": own}).write(folder)


@pytest.mark.parametrize(
    "kind", ["cut off", "from a later release", "is damaged", "NaN", "not fit"]
)
def test_a_bad_adapter_is_refused_by_name_and_skipped_in_the_store(pair, stored, monkeypatch, kind):
    damage(kind, stored, monkeypatch)
    with pytest.raises(DFlashError, match=kind):
        load_drafter(stored)
    with pytest.warns(RuntimeWarning, match=f"stored tuning is skipped.*{kind}"):
        assert not load(pair[1], pair[3])[2].tuning


def test_a_result_that_does_not_win_replaces_nothing(dflash2, pair, stored, data, monkeypatch):
    before = (stored / FILE_NAME).read_bytes()
    monkeypatch.setattr(Student, "step", lambda student, *_: setattr(student, "steps", 1))
    code, out, _ = dflash2("tune", *pair, *SHORT, "--data", data)
    assert (code, gain_in(out), "nothing is kept" in out) == (0, 1.0, True)
    assert (stored / FILE_NAME).read_bytes() == before


@pytest.mark.parametrize(("presses", "code"), [(1, 0), (2, 130)])
def test_ctrl_c_keeps_the_best_so_far_and_a_second_one_nothing(
    dflash2, pair, data, tmp_path, monkeypatch, presses, code
):
    teach = Shelf.teach
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def interrupted(shelf, student, pace):
        teach(shelf, student, pace)
        for _ in range(presses if student.steps == 50 else 0):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Shelf, "teach", interrupted)
    got, out, _ = dflash2("tune", *pair, *SHORT, "--data", data, "--out", tmp_path / "out")
    assert (got, "in 50 steps" in out, (tmp_path / "out").exists()) == (code, not code, not code)
    assert not list(temporary.iterdir())


def test_a_full_disk_ends_the_gathering_and_loses_nothing(dflash2, pair, data, monkeypatch):
    save, room = mx.save_safetensors, iter(range(10 + 12))  # those held back, and some to learn

    def save_while_there_is_room(file, *contents):
        save(file, *contents)
        if isinstance(file, str) and next(room, None) is None:
            os.truncate(file, 100)  # MLX does not notice a failure of the last write

    monkeypatch.setattr(mx, "save_safetensors", save_while_there_is_room)
    code, out, err = dflash2("tune", *pair, *SHORT, "--data", data)
    assert (code, "Stored as" in out, "No more text is gathered" in err) == (0, True, True)


def test_calls_count_only_in_a_reply(pair, tmp_path):
    said = {"messages": [{"role": "user", "content": "Hi", "tool_calls": [1]}]}
    lines = read_lines(write_lines(tmp_path / "a.jsonl", [said, *({"text": c} for c in "abcd")]))
    (line,) = (line for line in lines if line.messages)
    assert Lesson(line, loaded(pair).template(), 1000).needs_reply


def test_it_stops_at_its_time(pair, data, tmp_path):
    standings = []  # each pass takes a second
    model, lines = loaded(pair, max_tokens=12), read_lines(data)
    outcome = Run(model, lines, tmp_path, standings.append, lambda: len(standings)).go(80)
    assert 70 <= len(standings) <= 80
    assert 0 < outcome.tokens < 42 * 21
    with pytest.raises(DFlashError, match="Raise --minutes"):
        Run(model, lines, tmp_path, standings.append, lambda: len(standings)).go(5)


def test_what_cannot_work_is_refused_before_any_work(
    dflash2, pair, tuned, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(Run, "go", lambda *_: pytest.fail("it has begun"))
    hybrid, head = save_target(tmp_path / "hybrid", "qwen3_5"), save_head(tmp_path / "head")
    tools = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": 1}]}
    with_tools = write_lines(tmp_path / "tools.jsonl", [*({"text": c} for c in "abcde"), tools])
    for flags, cause in [
        (["--model", hybrid, "--draft-model", head], "head is an MTP head, which cannot be tuned"),
        (["--model", hybrid], "no drafter to tune"),
        ([*pair, "--data", with_tools], "tools.jsonl, line 6: "),
        ([*pair, "--minutes", "nan"], "--minutes must be"),
        ([*pair, "--max-tokens", 0], "--max-tokens must be"),
        ([*pair, "--out", data / "below"], "cannot be written"),
        ([*pair, "--out", tuned], "would replace without a comparison"),
        ([*pair, "--out", pair[3]], "holds a model or a drafter"),
    ]:
        code, _, err = dflash2("tune", "--data", data, *flags)
        assert (code, cause in err) == (1, True), err
