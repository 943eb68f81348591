"""The library in a launched script gives one process's replies."""

import json
import threading

import mlx.core as mx
import pytest
from mlx_lm import convert

from dflash2_mlx import generate, load, load_drafter
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.known_decoders import decoder_for
from dflash2_mlx.target.target import Target
from tests.ranks.harness import ranks_running, script
from tests.ranks.replies import replies
from tests.support import SMALL_DRAFTER
from tests.support.soak import SOAK, sized
from tests.support.tiny import save_head, save_target

# Four ranks divide these.
HEADS = {"num_key_value_heads": 4, "linear_num_key_heads": 4}
MORE = [
    ("qwen3_5", 2, []),
    ("qwen3_5", 4, []),
    ("qwen3_5_moe", 4, ["--pipeline"]),
    ("qwen3_5_moe", 2, []),
    ("llama", 2, []),
    ("llama", 3, ["--pipeline"]),
]


def assert_alike(count, folders, flags):
    with ranks_running(count, *script("tests.ranks.replies"), *folders, *flags) as ranks:
        found = json.loads(ranks.succeed())
        assert not any(ranks.out(rank) + ranks.err(rank) for rank in range(1, count))
    model, drafter, head = folders
    assert found == replies(*load(model, drafter), load_drafter(head) if head else None)


@pytest.mark.parametrize(
    ("family", "count", "flags"), [("qwen3_5", 2, ["--pipeline"]), *sized([], soak=MORE)]
)
def test_replies_equal_one_process(family, count, flags, tmp_path, drafter_folder):
    model = save_target(tmp_path / "model", family, **HEADS)
    head = save_head(tmp_path / "head", **HEADS) if SOAK and family == "qwen3_5" else ""
    assert_alike(count, [model, drafter_folder, head], flags)


@pytest.mark.skipif(not SOAK, reason="it starts several ranks: set DFLASH2_SOAK")
@pytest.mark.parametrize(("count", "flags"), [(2, []), (4, ["--pipeline"])])
def test_replies_in_4_bits(count, flags, tmp_path, drafter_folder):
    """The sums stay in float32, where the ranks' order of adding decides no token."""
    whole = save_target(tmp_path / "whole", "qwen3_5", **HEADS)
    convert(str(whole), str(model := tmp_path / "model"), quantize=True, q_group_size=32)
    assert_alike(count, [model, drafter_folder, ""], flags)


@pytest.mark.skipif(not SOAK, reason="three ranks each load the small model: set DFLASH2_SOAK")
@pytest.mark.parametrize("flags", [[], ["--pipeline"]])
def test_the_small_pair_on_three_ranks(flags, small_target_folder):
    assert_alike(3, [small_target_folder, SMALL_DRAFTER, ""], flags)


def test_one_process_joins_nothing_and_has_the_plain_decoder(
    target_folder, drafter_folder, monkeypatch, probed_once
):
    monkeypatch.setattr(mx, "distributed", None)
    threads = set(threading.enumerate())
    model, tokenizer, drafter = load(target_folder, drafter_folder, pipeline=True)
    generate(model, tokenizer, [1, 2], max_tokens=3, draft_model=drafter)
    decoder = decoder_for(model, drafter)
    assert (type(decoder), type(decoder.target)) == (Decoder, Target)
    assert set(threading.enumerate()) <= threads
