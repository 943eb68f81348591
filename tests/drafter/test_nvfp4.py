"""A drafter in ModelOpt's NVFP4, against the format's definition written out in NumPy."""

import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx import DFlashError, load_drafter
from dflash2_mlx.drafter.formats import checkpoint
from dflash2_mlx.drafter.formats.adapter import Adapter, Tie
from dflash2_mlx.drafter.formats.source import DrafterSource
from dflash2_mlx.drafter.formats.tensors import Packing
from dflash2_mlx.tools.quantize_drafter import quantize_drafter
from tests.support import layouts
from tests.support.drafting import hidden_rows
from tests.support.tiny import as_dspark, save_drafter

DOWN = "layers.0.mlp.down_proj"


@pytest.fixture
def folders(tmp_path):
    """A DSpark drafter as NVIDIA stores one, and the same values unpacked."""
    config, tensors = layouts.read(save_drafter(tmp_path / "x", **as_dspark(intermediate_size=80)))
    stored, values = layouts.as_modelopt(tensors)
    method = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}}
    packed = layouts.write_with_fp8(tmp_path / "nvfp4", config | method, stored)
    return packed, layouts.write(tmp_path / "unpacked", config, values)


def outputs(drafter):
    block, features = (mx.random.normal((4, n), key=mx.random.key(n)) for n in (64, 192))
    head, ids = drafter.markov_head, mx.array([5, 200, 9, 0])
    parts = [hidden_rows(drafter, block, features), head(0, ids), head.markov_w2(ids)]
    return np.array(mx.concatenate(parts, axis=1))


@pytest.mark.parametrize("metal", [False, True])
def test_it_computes_with_the_stored_values(folders, monkeypatch, metal):
    expected = outputs(load_drafter(folders[1], None))
    monkeypatch.setattr(checkpoint, "on_metal", lambda: metal)
    monkeypatch.setitem(checkpoint.__dict__, "_packing", keeping_floats(checkpoint._packing))
    drafter = load_drafter(folders[0])
    np.testing.assert_allclose(outputs(drafter), expected, atol=1e-4)
    for layer in [drafter.fc, drafter.layers[1].mlp.up_proj, drafter.markov_head.markov_w2]:
        assert layer.weight.dtype == (mx.uint32 if metal else mx.float32)


def keeping_floats(packing):
    """Attention is stored in floats, and its rounding to 4 bits would hide any other error."""
    return lambda stored, *others: stored and packing(stored, *others)


def test_a_quantized_copy_has_only_mlxs_packings(folders, tmp_path):
    report = quantize_drafter(DrafterSource(folders[0]), tmp_path / "copy", Packing(8))
    assert max(report.errors.values()) < 0.01
    copied, values = layouts.read(tmp_path / "copy")[1], layouts.read(folders[1])[1]
    assert not [name for name in copied if "gains" in name]
    np.testing.assert_allclose(copied[f"{DOWN}.weight"], values[f"{DOWN}.weight"], rtol=1e-6)
    expected = outputs(load_drafter(folders[1], None))
    np.testing.assert_allclose(outputs(load_drafter(tmp_path / "copy")), expected, atol=0.15)


def test_a_tuning_is_added_at_loading_and_later(folders):
    source, change = DrafterSource(folders[0]), mx.random.normal((80, 64), key=mx.random.key(0))
    factors = {DOWN: {"lora_a": mx.eye(80), "lora_b": change}}
    tie = Tie("", source.mark)
    tuned = source.with_adapter(Adapter(factors, tie, tie, "tune", 1.1))
    reloading = checkpoint.Checkpoint(tuned).reloading(load_drafter(folders[0], None), [DOWN])
    next(reloading)
    with pytest.raises(StopIteration) as reloaded:
        next(reloading)
    expected = layouts.read(folders[1])[1][f"{DOWN}.weight"].T + change
    for drafter in [checkpoint.Checkpoint(tuned).load(None), reloaded.value.value]:
        error = drafter.layers[0].mlp.down_proj(mx.eye(80)) - expected
        assert mx.linalg.norm(error) < 0.15 * mx.linalg.norm(expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fc.weight_scale": mx.zeros((64, 6), mx.uint8)}, "quantized fc .* is no packing"),
        ({"fc.weight_scale_2": mx.ones(64)}, r"fc.weight is \[64, 96\] uint8"),
        ({"fc.weight_scale_2": mx.array(mx.inf)}, "fc.weight holds NaN"),
        ({"fc.pre_quant_scale": mx.ones(192)}, "fc.pre_quant_scale is not part"),
    ],
)
def test_a_wrong_tensor_is_named(folders, change, message):
    config, tensors = layouts.read(folders[0])
    with pytest.raises(DFlashError, match=message):
        load_drafter(layouts.write(folders[0], config, tensors | change))


def test_modelopts_fp8_is_refused(drafter_folder):
    config, tensors = layouts.read(drafter_folder)
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "FP8"}
    tensors |= {"fc.weight": mx.to_fp8(tensors["fc.weight"]), "fc.weight_scale": mx.array(1.0)}
    with pytest.raises(DFlashError, match="quantized with 'modelopt'"):
        load_drafter(layouts.write(drafter_folder, config, tensors))
