"""An exact pass gives each row the bits of an exact plain step, on devices that round by rows."""

from itertools import product
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.tuner.utils import linear_to_lora_layers

from dflash2_mlx.kernels.launch import on_metal
from dflash2_mlx.target import exact_check, products
from dflash2_mlx.target.block import Rows
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.target import Target
from tests.decoding import test_vendor_targets as vendors
from tests.support.rounding import CLASSES, in_precision, rounding_by_rows
from tests.support.soak import sized
from tests.support.tiny import FAMILIES, random_prompt, tiny_target
from tests.target.shapes import BUSHY, path_to

PLAIN = CacheOptions()
DEVICES = [CLASSES, (2, 8), (1, 5, 11, 14)]
TEXT = random_prompt(30, seed=1)
on_the_test_device = pytest.mark.skipif(on_metal(), reason="Metal rounds by its own classes")


def bits(verified, row):
    return [x[row].view(mx.uint8).tolist() for x in (verified.logits, verified.features)]


class Reader:
    """A sequence that goes through `TEXT`, with decoys in the rows that are off its path."""

    def __init__(self, target, options=PLAIN, exact=True, shift=0):
        self.cache, self.done = target.new(options), 0
        self._fields = {"exact": exact, "shift": shift}
        target.read(self.cache, mx.array(random_prompt(9)))

    def block(self, parents, last):
        self.path, tokens = path_to(last, parents), [7] * len(parents)
        for depth, row in enumerate(self.path):
            tokens[row] = TEXT[self.done + depth]
        return Rows(self.cache, mx.array(tokens), parents, **self._fields)


def passed(target, blocks):
    """(position, bits) of each kept row. `blocks` has each reader's parents and last kept row."""
    rows, found = [reader.block(*shape) for reader, shape in blocks.items()], []
    for reader, own, verified in zip(blocks, rows, target.verify(rows), strict=True):
        assert len(verified.logits) == len(verified.features) == len(own.tokens)
        found += [(reader.done + i, bits(verified, row)) for i, row in enumerate(reader.path)]
        reader.done += len(reader.path)
    target.keep({reader.cache: reader.path for reader in blocks})
    return found


def chain(rows, kept):
    return list(range(-1, rows - 1)), kept - 1


def rows_unlike_plain_steps(target, options=PLAIN, **fields):
    one, other, plain = (Reader(target, options, **fields) for _ in range(3))
    step, found = chain(1, 1), []
    for blocks in [
        {one: chain(2, 2)},
        {one: ([-1, 0, 0], 2)},
        {other: chain(19, 3)},
        {one: (BUSHY, 7), other: chain(11, 2)},
        {one: step, other: step},
        {other: chain(2, 1), one: step},
        {other: (BUSHY, 5)},
        {one: step},
    ]:
        found += passed(target, blocks)
    steps = dict(row for _ in range(one.done) for row in passed(target, {plain: step}))
    return sum(own != steps[position] for position, own in found)


QUICK = [
    ("qwen3_5", "4 bits", DEVICES[0]),
    ("qwen3", "4 bits", DEVICES[1]),
    ("llama", "bfloat16", DEVICES[2]),
    ("nemotron_h", "bfloat16", DEVICES[0]),
    ("qwen3_moe", "float32", DEVICES[0]),
]
EVERY = [*product(FAMILIES, ["4 bits", "bfloat16"], DEVICES)]
EVERY += product(FAMILIES, ["float16", "float32"], DEVICES[:1])


@pytest.mark.parametrize(("family", "precision", "classes"), sized(QUICK, soak=EVERY), ids=str)
def test_blocks_trees_and_batches_have_the_bits_of_plain_steps(family, precision, classes):
    with rounding_by_rows(classes):
        target = Target(in_precision(tiny_target(family), precision), [0, 2])
        assert target.exact_fault(PLAIN) is None
        assert rows_unlike_plain_steps(target) == 0


@pytest.mark.parametrize("family", sized(["kimi_k25"], soak=vendors.CHANGES))
def test_of_the_vendors_models_only_latent_attention_is_a_fault(family):
    with rounding_by_rows():
        target = Target(in_precision(vendors.target(family, None), "4 bits"), [0])
        if family == "kimi_k25":
            assert "it multiplies by" in target.exact_fault(PLAIN)
        else:
            assert target.exact_fault(PLAIN) is None
            assert rows_unlike_plain_steps(target) == 0


def shallow(family="qwen3", precision="bfloat16", **changes):
    return in_precision(tiny_target(family, num_hidden_layers=1, **changes), precision)


@on_the_test_device
def test_ordinary_passes_do_not():
    with rounding_by_rows():
        assert rows_unlike_plain_steps(Target(shallow(), [0]), exact=False) > 10


def test_one_exact_block_makes_the_whole_pass_exact():
    with rounding_by_rows():
        target = Target(shallow(), [0])
        alone = passed(target, {Reader(target): chain(1, 1)})
        both = {Reader(target): chain(1, 1), Reader(target, exact=False): chain(1, 1)}
        assert passed(target, both) == alone * 2


def with_lora(model, dtype):
    linear_to_lora_layers(model, 1, {"rank": 4, "scale": 2.0, "dropout": 0.0})
    for module in model.modules():
        if "lora_b" in module:
            module.lora_a = module.lora_a.astype(dtype)
            module.lora_b = mx.random.normal(module.lora_b.shape, dtype, key=mx.random.key(0)) / 4
    return model


@pytest.mark.parametrize(
    ("family", "precision", "dtype"),
    [("qwen3", "4 bits", mx.bfloat16), ("qwen3_moe", "bfloat16", mx.float32)],
)
def test_an_adapter_is_exact_and_still_applied(family, precision, dtype):
    model = with_lora(shallow(family, precision), dtype)
    with rounding_by_rows():
        target = Target(model, [0])
        assert target.exact_fault(PLAIN) is None
        assert rows_unlike_plain_steps(target) == 0
        tokens = mx.array([TEXT[:8]])
        assert mx.array_equal(target.exact_products.model(tokens), model(tokens))


def test_experts_are_exact_on_both_sides_of_mlx_lms_sorting():
    model = shallow("qwen3_moe", num_experts=8, num_experts_per_tok=6)  # sorted from 11 rows
    with rounding_by_rows():
        assert rows_unlike_plain_steps(Target(model, [0])) == 0


def test_a_quantized_kv_is_exact_with_the_positions_after_an_image():
    options = CacheOptions(kv_bits=8, kv_group_size=32, quantized_kv_start=4)
    with rounding_by_rows():
        target = Target(shallow(), [0])
        assert target.exact_fault(options) is None
        assert rows_unlike_plain_steps(target, options, shift=-3) == 0


class Mixing(nn.Module):
    """Multiplies by a matrix of its own, or by one that it makes up."""

    def __init__(self, is_own):
        super().__init__()
        if is_own:
            self.mixture = mx.eye(64)

    def __call__(self, x):
        return x @ self.get("mixture", mx.eye(64, dtype=x.dtype) * 1.1)


@on_the_test_device
@pytest.mark.parametrize(
    ("is_own", "cause"), [(True, "by model.layers.0.mlp.mixture in"), (False, "gives other bits")]
)
def test_a_product_outside_a_module_is_a_fault(is_own, cause):
    model = shallow()
    model.layers[0].mlp = in_precision(Mixing(is_own), "bfloat16")
    with rounding_by_rows():
        assert cause in Target(model).exact_fault(PLAIN)


def test_a_mixer_that_reads_rows_again_is_a_fault():
    model = tiny_target("qwen3_5", num_hidden_layers=2, full_attention_interval=2)
    with patch("dflash2_mlx.target.caches.is_gated_delta", return_value=False):
        assert "reading them again" in Target(model).exact_fault(PLAIN)


def test_another_process_measures_and_checks_nothing_again():
    model = shallow()
    with rounding_by_rows():
        assert (first := Target(model)).exact_fault(PLAIN) is None
    with (
        patch.object(products, "best_class") as measured,
        patch.object(exact_check, "_fault_in_passes", return_value="unlike") as checked,
    ):
        assert (second := Target(model)).exact_fault(PLAIN) is None
        assert second.exact_products.classes == first.exact_products.classes
        assert not measured.called and not checked.called
        assert second.exact_fault(CacheOptions(kv_bits=8, kv_group_size=32)) == "unlike"


def test_a_crash_is_a_fault_that_is_not_stored():
    model = shallow()
    with patch.object(exact_check, "_pass", side_effect=MemoryError("no room")):
        assert "MemoryError: no room" in (target := Target(model)).exact_fault(PLAIN)
    assert not target._caches and not target._snapshots
    assert Target(model).exact_fault(PLAIN) is None
