import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from dflash2_mlx import DFlashError, load_drafter
from dflash2_mlx.drafter.formats import checkpoint
from dflash2_mlx.loading import pairing
from tests.support import SMALL_DRAFTER
from tests.support.tiny import save_drafter, tiny_drafter


def parameters(drafter):
    return dict(tree_flatten(drafter.parameters()))


def bits_by_layer(drafter):
    linear = nn.Linear | nn.QuantizedLinear
    modules = drafter.named_modules()
    return {path: getattr(m, "bits", None) for path, m in modules if isinstance(m, linear)}


def rewrite(folder, change):
    path = str(folder / "model.safetensors")
    tensors = mx.load(path)
    mx.eval(tensors)
    mx.save_safetensors(path, change(tensors))


@pytest.mark.parametrize("bits", [4, 8, None])
def test_linear_layers_are_quantized_as_read(drafter_folder, bits):
    drafter = load_drafter(drafter_folder, bits=bits)
    assert set(bits_by_layer(drafter).values()) == {bits}
    stored = mx.load(str(drafter_folder / "model.safetensors"))
    expected = mx.quantize(stored["fc.weight"], bits=bits)[0] if bits else stored["fc.weight"]
    assert mx.array_equal(drafter.fc.weight, expected)
    codebook = drafter.candidate_selector.successor_codebook
    assert mx.array_equal(codebook, stored["candidate_selector.successor_codebook"])


@pytest.mark.parametrize(("metal", "bits"), [(True, 4), (False, None)])
def test_the_default_is_4_bits_on_metal_and_unpacked_on_a_cpu(
    drafter_folder, monkeypatch, metal, bits
):
    monkeypatch.setattr(checkpoint, "on_metal", lambda: metal)
    for folder in (drafter_folder, pairing.SMALL_DRAFTER):
        assert set(bits_by_layer(load_drafter(folder)).values()) == {bits}


def test_a_width_that_does_not_divide_into_groups_stays():
    bits = bits_by_layer(tiny_drafter(bits=4, intermediate_size=80))
    assert (bits["layers.0.mlp.down_proj"], bits["layers.0.mlp.up_proj"]) == (None, 4)


def test_a_quantized_file_is_narrowed_but_never_widened(drafter_folder):
    eight = parameters(load_drafter(drafter_folder, bits=8))
    rewrite(drafter_folder, lambda _: eight)
    again = parameters(load_drafter(drafter_folder, bits=None))
    assert all(mx.array_equal(again[name], array) for name, array in eight.items())
    assert set(bits_by_layer(load_drafter(drafter_folder, bits=4)).values()) == {4}
    with pytest.warns(RuntimeWarning, match="fewer than 8 bits"):
        assert set(bits_by_layer(load_drafter(pairing.SMALL_DRAFTER, bits=8)).values()) == {4}


def test_the_shipped_drafter_is_the_trained_one_in_4_bits():
    assert sum(path.stat().st_size for path in pairing.SMALL_DRAFTER.iterdir()) < 15e6
    shipped = parameters(load_drafter(pairing.SMALL_DRAFTER, bits=None))
    for name, trained in parameters(load_drafter(SMALL_DRAFTER, bits=None)).items():
        if f"{name.removesuffix('weight')}scales" in shipped:
            packed = [shipped[name.replace("weight", p)] for p in ("weight", "scales", "biases")]
            shipped[name] = mx.dequantize(*packed, bits=4)
        assert mx.abs(shipped[name] - trained).max() <= mx.abs(trained).max() / 7, name


def test_float16_weights_are_held_in_bfloat16(drafter_folder):
    rewrite(drafter_folder, lambda tensors: {k: v.astype(mx.float16) for k, v in tensors.items()})
    types = {array.dtype for array in parameters(load_drafter(drafter_folder, bits=4)).values()}
    assert types == {mx.bfloat16, mx.uint32}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != "fc.weight"}, "fc.weight is missing"),
        (lambda t: t | {"extra.weight": mx.ones(3)}, "extra.weight is not part"),
        (lambda t: t | {"norm.weight": mx.ones(65)}, r"norm.weight is \[65\] float32, but \[64\]"),
        (lambda t: t | {"norm.weight": mx.ones(64, mx.int32)}, r"norm.weight is \[64\] int32"),
        (lambda t: t | {"norm.weight": mx.full(64, mx.nan)}, "norm.weight holds NaN"),
        (lambda t: t | {"lm_head.weight": mx.ones(3)}, "lm_head.weight is not part"),
        (lambda t: t | {"fc.scales": mx.ones((64, 3))}, "quantized fc .* is no packing"),
    ],
)
def test_a_wrong_tensor_is_named(drafter_folder, change, message):
    rewrite(drafter_folder, change)
    with pytest.raises(DFlashError, match=f"model.safetensors: .*{message}"):
        load_drafter(drafter_folder)


@pytest.mark.parametrize("bits", [3, 0, "4", 4.0, True])
def test_other_bit_widths_are_refused(drafter_folder, bits):
    with pytest.raises(DFlashError, match="must be 4, 8 or None"):
        load_drafter(drafter_folder, bits=bits)


def test_a_path_with_spaces_under_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save_drafter(tmp_path / "my drafters" / "[tiny]", block_size=6)
    assert load_drafter("~/my drafters/[tiny]").config.block_size == 6
