"""Each rank's share of a model: its passes on real ranks, its size, and what cannot be divided."""

import math
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.tuner.utils import linear_to_lora_layers

from dflash2_mlx import DFlashError
from dflash2_mlx.loading import load
from dflash2_mlx.loading.target_files import TargetFiles, cast_target, open_target
from dflash2_mlx.ranks.division import read_share
from dflash2_mlx.ranks.pipeline import split
from dflash2_mlx.system.memory import weight_bytes
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.size import cache_size
from dflash2_mlx.target.target import Target
from tests.ranks.divisible import divisible_target, lone_division, lone_share
from tests.ranks.harness import ranks_running, script
from tests.support.peaks import measured_peak
from tests.support.real_shapes import real_decoder, sequence_at_context, traced_cycle
from tests.support.soak import SOAK, sized
from tests.support.tiny import save_target, tiny_target

# See `same_calls` for what each word asks.
QUICK = ["qwen3_5_moe,4-bit,stored", "llama", "qwen3_5,pipeline,kv-bits,exact", "llama,pipeline"]
TENSOR = [
    *["qwen3_5,exact", "qwen3_5,4-bit,exact,as-metal", "qwen3_5_moe,exact", "qwen3_moe,4-bit"],
    *["llama,4-bit,exact", "qwen3,kv-bits,exact,stored", "gpt_oss,exact", "gpt_oss,4-bit"],
    *["deepseek_v3", "deepseek_v3,4-bit"],
]
PIPELINE = [
    f"{case},pipeline"
    for case in [
        *["qwen3_5,exact,as-metal", "qwen3_5_moe,4-bit", "qwen3_next,stored", "llama,exact"],
        *["qwen3,kv-bits,exact", "qwen3,adapter", "nemotron_h,exact", "gpt_oss", "deepseek_v3"],
        "falcon_h1",  # whose kept rows are read again
    ]
]
LONG = {
    2: [*TENSOR, *PIPELINE, "gemma4,pipeline", "qwen3_5,pipeline,unequal"],
    3: [*PIPELINE, "gemma4,pipeline"],
    4: [*TENSOR, *PIPELINE],
}


@pytest.mark.parametrize("count", sized([2], soak=[2, 3, 4]))
def test_real_ranks_give_one_processs_logits_and_features(count):
    cases = sized(QUICK, soak=LONG[count] + QUICK * (count != 3))
    command = *script("tests.ranks.same_calls"), *cases
    with ranks_running(count, *command, env={"MLX_DISABLE_COMPILE": "1"}) as ranks:
        ranks.codes(seconds=60 * len(cases))  # waiting ranks spin, so four on two cores are slow
        assert ranks.succeed().split() == cases


def collectives_of(decoder, sequences, **options):
    """Their number in one cycle of rank 0, and their bytes."""
    batch = [sequence_at_context(decoder, exact=False, **options) for _ in range(sequences)]
    graph = traced_cycle(decoder, batch, look_ahead=False)
    arrays = [event["outputs"][0] for event in graph if event["name"] == "ArcTanh"]
    return len(arrays), sum(math.prod(shape) * dtype.size for _, shape, dtype in arrays)


# A hand-off has the hidden rows, and the outputs of layers 5 and 19.
@pytest.mark.parametrize(("pipeline", "count", "rows"), [(False, 128, 128), (True, 1, 3)])
def test_a_cycle_of_the_27b_has_the_collectives_of_a_plain_step(pipeline, count, rows):
    row = rows * 5120 * 2
    with real_decoder(divide=partial(lone_share, rank=0, size=2, pipeline=pipeline)) as decoder:
        counted = partial(collectives_of, decoder)
        assert counted(1, block_size=8, proposal="tree") == (count, 8 * row)
        if SOAK:
            assert counted(1, block_size=1) == (count, row)
            assert counted(8, block_size=8) == (count, 64 * row)


@pytest.mark.parametrize("pipeline", [False, True])
def test_a_rank_holds_only_its_share_even_while_it_loads(tmp_path, pipeline):
    sizes = {"num_hidden_layers": 8, "intermediate_size": 512, "linear_num_key_heads": 4}
    save_target(tmp_path, "qwen3_5", **sizes)
    whole = tiny_target("qwen3_5", **sizes)
    with measured_peak() as peak:
        cast_target(lazy := open_target(tmp_path)[0], mx.bfloat16)
        read_share(share := lone_share(lazy, 1, 2, pipeline))
    whole.set_dtype(mx.bfloat16)
    held, largest = weight_bytes(share), 64 * 512 * 4
    assert held < 0.51 * weight_bytes(whole)
    assert held <= peak.bytes < held + 3 * largest  # one weight as read, as cast and divided
    own, total = (cache_size(each, CacheOptions()) for each in (share, whole))
    assert (2 * own.per_token, 2 * own.fixed) == (total.per_token, total.fixed)


def test_layers_are_split_by_each_ranks_room():
    cuts = range(1, 12)
    assert split([1] * 12, cuts, [10, 10, 10]) == [range(8, 12), range(4, 8), range(4)]
    assert split([1] * 12, cuts, [10, 30]) == [range(9, 12), range(9)]
    assert split([1] * 12, cuts, [-5, 0, 30]) == [range(11, 12), range(10, 11), range(10)]
    assert split([9] + [1] * 11, cuts, [10, 10]) == [range(2, 12), range(2)]
    assert split([1] * 12, [1, 2], [10, 10]) == [range(2, 12), range(2)]


def in_4_bits():
    nn.quantize(model := divisible_target("qwen3"), 64, 4)
    return model


def with_adapter():
    linear_to_lora_layers(model := tiny_target(), 1, {"rank": 2, "scale": 1.0, "dropout": 0.0})
    return model


@pytest.mark.parametrize(
    ("make", "size", "reason"),
    [
        (partial(tiny_target, "llama"), 4, "n_kv_heads is 2 in model.layers.0.self_attn"),
        (partial(tiny_target, "qwen3_5"), 4, "num_k_heads is 2 in .*linear_attn"),
        (partial(tiny_target, "qwen3"), 3, "n_heads is 4"),
        (partial(tiny_target, "qwen3", intermediate_size=65), 2, "sizes do not divide .*65"),
        (in_4_bits, 4, "down_proj has 2 quantization groups of 64"),
        (with_adapter, 2, "an adapter cannot be divided"),
        (partial(tiny_target, "gemma4"), 2, "has no `shard"),
        (partial(divisible_target, "minimax"), 2, "sums that we cannot keep in order"),
        (partial(tiny_target, "iquestloopcoder"), 2, "sums that we cannot keep in order"),
    ],
)
def test_what_tensors_cannot_divide_is_refused(make, size, reason):
    with pytest.raises(DFlashError, match=f"{size} ranks cannot share .*{reason}.*Add --pipeline"):
        lone_share(make(), 0, size)


def with_a_trunk(between=lambda rows: rows, mask=lambda _: None, end=lambda rows: rows[-1]):
    """`mask` and `end` get all the rows so far, by layer."""
    model = tiny_target()

    class Trunk(type(model.model)):
        def __call__(self, tokens, caches, *_):
            earlier = [self.embed_tokens(tokens)]
            for layer, cache in zip(self.layers, caches, strict=True):
                earlier.append(layer(between(earlier[-1]), mask(earlier), cache))
            return end(earlier)

    model.model.__class__ = Trunk
    return model


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"between": lambda rows: 2 * rows}, "works on the rows between layers 0 and 1"),
        ({"end": sum}, "its head reads more than the last layer's output"),
        ({"mask": lambda earlier: earlier[-1].sum(-1)}, "layers such as 1 use the keys or state"),
    ],
)
def test_a_model_with_more_than_rows_between_its_layers_is_not_cut(change, reason):
    lone_share(with_a_trunk(), 0, 2, pipeline=True)
    with pytest.raises(DFlashError, match=f"--pipeline cannot cut .*{reason}"):
        lone_share(with_a_trunk(**change), 0, 2, pipeline=True)


@pytest.mark.parametrize(
    ("family", "size", "reason"),
    [
        ("gemma4", 4, "layers such as 4 use the keys or state of layer 2. Use at most 3"),
        ("qwen3", 5, "it has 4 layers. Use at most 4"),
    ],
)
def test_too_many_stages_are_refused(family, size, reason):
    with pytest.raises(DFlashError, match=reason):
        lone_share(divisible_target(family), 0, size, pipeline=True)


def test_a_share_is_refused_before_the_weights_are_fetched(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "launched", lambda: True)
    monkeypatch.setattr(load, "this_rank", lambda: lone_division(0, 3))  # for its group
    monkeypatch.setattr(load, "followers_working_sets", lambda own: [own, own])
    (save_target(tmp_path) / "model.safetensors").write_bytes(b"")
    with pytest.raises(DFlashError, match="3 ranks cannot share"):
        load.open_models(TargetFiles(tmp_path), [])


@pytest.mark.parametrize("pipeline", [False, True])
def test_a_share_cannot_be_mistaken_for_the_model(pipeline):
    share = lone_share(tiny_target(), 0, 2, pipeline)
    with pytest.raises(DFlashError, match="one rank's share"):
        share(mx.array([[1]]))
    with pytest.raises(DFlashError, match="prompt_cache cannot hold"):
        Target(share).new(CacheOptions(), [])
