"""The probe runs once for a model, and again when anything that it depends on has changed."""

import os
import runpy
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3

from dflash2_mlx.system import store
from dflash2_mlx.system.store import measurement_files
from dflash2_mlx.target import probe, probe_key
from dflash2_mlx.target.hollow import unread_products
from dflash2_mlx.target.probe_key import verdicts_file
from dflash2_mlx.target.rows import Tree
from dflash2_mlx.target.target import Target
from dflash2_mlx.target.trial import Trial
from tests.support.tiny import tiny_target

ALL_RIGHT = (None, True, True, True)


@pytest.fixture
def trials(monkeypatch):
    """Grows by one at each run of the probe."""
    runs = []
    monkeypatch.setattr(probe, "Trial", lambda *args: runs.append(1) or Trial(*args))
    return runs


def path_of(model, taps=(0,)):
    return verdicts_file(model, taps).path


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("qwen3_5", {}, ALL_RIGHT),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, (None, False, True)),
    ],
)
def test_an_equal_model_is_not_probed_again(trials, family, changes, expected):
    first, second = (Target(tiny_target(family, **changes)) for _ in range(2))
    assert first.verdicts == second.verdicts
    assert second.verdicts[: len(expected)] == expected
    assert len(trials) == len(measurement_files()) == 1
    assert not any(each._caches or each._snapshots or each._open for each in (first, second))


def test_another_process_finds_the_file():
    code = (
        "from tests.support.tiny import tiny_target\n"
        "from dflash2_mlx.target.probe_key import verdicts_file\n"
        "print(verdicts_file(tiny_target('gemma4'), [0]).path)"
    )
    # A command that ran in this process has set an `MLX_` variable that `os.environ` does not show.
    said = subprocess.check_output([sys.executable, "-c", code], text=True, env=os.environ)
    assert said.strip() == str(path_of(tiny_target("gemma4")))


def test_a_damaged_file_costs_one_probe(trials):
    model = tiny_target()
    assert Target(model).verdicts == ALL_RIGHT
    (path,) = measurement_files()
    path.write_text(path.read_text().replace("true", "false", 1))
    assert Target(model).verdicts == Target(model).verdicts == ALL_RIGHT
    assert len(trials) == 2


def test_what_follows_from_a_crash_is_not_stored(monkeypatch):
    model = tiny_target()
    with monkeypatch.context() as patch:
        patch.setattr(Tree, "mask", lambda *_: 1 / 0)
        assert not Target(model).verdicts.takes_trees
    with monkeypatch.context() as patch:
        patch.setattr(Target, "keep", lambda *_: 1 / 0)
        assert "cannot be followed" in Target(model).verdicts.fault
    assert Target(model).verdicts == ALL_RIGHT


def nudge(module):
    module.weight[0] += 1


CHANGES = {
    "a weight": lambda model, _: nudge(model.layers[0].mlp.down_proj),
    "a norm": lambda model, _: nudge(model.layers[3].input_layernorm),
    "the config": lambda model, _: setattr(model.args, "rope_theta", 5.0),
    "a layer's setting": lambda model, _: setattr(model.layers[2].self_attn, "scale", 1.0),
    "the type": lambda model, _: model.layers[3].mlp.set_dtype(mx.bfloat16),
    "the bits": lambda model, _: nn.quantize(model.layers[3]),
    "a patched method": lambda _, patch: patch.setattr(qwen3.MLP, "__call__", lambda _, x: x),
    "mlx": lambda _, patch: patch.setattr(mx, "__version__", "9"),
    "mlx-lm": lambda _, patch: patch.setattr(store, "version", lambda _: "9"),
    "our version": lambda _, patch: patch.setattr(probe_key, "version", lambda _: "9"),
    "the chip": lambda _, patch: patch.setattr(mx, "device_info", lambda: {"device_name": "M9"}),
    "an option of MLX": lambda _, patch: patch.setitem(os.environ, "MLX_ENABLE_TF32", "9"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_names_another_file(monkeypatch, change):
    model = tiny_target()
    before = path_of(model)
    assert path_of(tiny_target()) == before != path_of(model, taps=[1])
    CHANGES[change](model, monkeypatch)
    assert path_of(model) != before


def test_a_checkpoints_own_code_counts(tmp_path):
    source = "import mlx.nn as nn\nclass Own(nn.Module):\n    def __call__(self, x): return x * {}"
    model, file, paths = tiny_target(), tmp_path / "model.py", []
    for factor in (1, 1, 2):
        file.write_text(source.format(factor))
        model.layers[1].mlp = runpy.run_path(file)["Own"]()
        paths.append(path_of(model))
    assert paths[0] == paths[1] != paths[2]
    file.unlink()
    assert Target(model).verdicts == ALL_RIGHT
    assert not measurement_files()


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss"])
def test_the_weights_that_the_key_leaves_out_are_not_read(family):
    model = tiny_target(family)
    before, modules = path_of(model), dict(model.named_modules())
    for name in unread_products(model):
        modules[name].apply(lambda x: x * mx.nan)
    spoiled = [x.size for _, x in tree_flatten(model.parameters()) if mx.isnan(x).any()]
    assert sum(spoiled) > 0.6 * sum(x.size for _, x in tree_flatten(model.parameters()))
    assert path_of(model) == before
    assert Target(model).verdicts == ALL_RIGHT
