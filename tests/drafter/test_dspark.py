"""DSpark: against outputs recorded from mlx-dspark, and the variants that must be refused."""

import json

import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx import DFlashError, load_drafter
from dflash2_mlx.drafter.context import ContextCache
from dflash2_mlx.drafter.formats.source import parse_config
from dflash2_mlx.kernels.choice import METAL, TWINS
from tests.metal_on_cpu import kernels_on_cpu
from tests.support import DATA
from tests.support.drafting import greedy_path, hidden_rows, lattice_of
from tests.support.tiny import as_dspark, tiny_drafter

FOLDER = DATA / "dspark"
RECORDING = mx.load(str(FOLDER / "expected" / "cases.safetensors"))
CASES = sorted({key.rpartition(".")[0] for key in RECORDING if ".case" in key})
PACKAGINGS = ["deepspec", "specforge", "speculators"]


def head(rows):
    return rows @ RECORDING["head"].T


def check_case(case, chunk, kernels):
    def expected(name):
        return RECORDING[f"{case}.{name}"]

    drafter = load_drafter(FOLDER / case.partition(".")[0], bits=None)
    features = RECORDING["features"][: expected("context_length").item()]
    context = ContextCache(drafter.config.windows)
    while len(features) > chunk:
        drafter.read(features[:chunk], context, upcoming=len(features) - chunk)
        features = features[chunk:]
    anchor, drafts = expected("block")[0].item(), expected("drafts").tolist()
    assert drafter.config.block_size == 1 + len(drafts)
    assert drafter.block_ids(anchor, len(drafts)) == expected("block").tolist()

    block = RECORDING["embedding"][expected("block")]
    hidden = hidden_rows(drafter, block, features, context, kernels)
    logits = drafter.markov_head(head(hidden), mx.array([anchor, *drafts[:-1]]))
    lattice = lattice_of(drafter, hidden, head, anchor, kernels)
    for name, got in [("hidden", hidden), ("base_logits", head(hidden)), ("logits", logits)]:
        np.testing.assert_allclose(got, expected(name), rtol=0, atol=1e-4)
    assert greedy_path(lattice, kernels) == drafts


@pytest.mark.parametrize("chunk", [7, 1000])
@pytest.mark.parametrize("case", CASES)
def test_dspark_reference_hidden_rows_logits_and_drafts(case, chunk):
    check_case(case, chunk, TWINS)


def test_dspark_reference_through_the_metal_kernels():
    firsts = [next(case for case in CASES if case.startswith(each)) for each in PACKAGINGS]
    with kernels_on_cpu():
        for case in firsts:
            check_case(case, 1000, METAL)


@pytest.mark.parametrize("draft_vocab_size", [None, 100])
def test_a_lattice_scores_each_pair_and_holds_a_walk_that_leaves_the_best_16(draft_vocab_size):
    drafter = tiny_drafter(**as_dspark(draft_vocab_size=draft_vocab_size))
    drafter.markov_head.markov_w1.weight *= 30
    hidden, weights = (mx.random.normal((n, 64), key=mx.random.key(n)) for n in (5, 260))
    ids = list(range(260))
    if draft_vocab_size:
        drafter.d2t, ids = mx.arange(100), list(range(0, 200, 2))
    unbiased = drafter.lm_head(hidden) if draft_vocab_size else hidden @ weights.T / 8
    lattice = lattice_of(drafter, hidden, lambda _: unbiased, anchor=9)

    walk, ranks, before = [9], [], [9] * 16
    for row, candidates, scores in zip(
        unbiased, lattice.candidates.tolist(), lattice.scores, strict=True
    ):
        best = drafter.markov_head(row, mx.array(walk[-1])).argmax().item()
        walk.append(ids[best])
        ranks.append((row > row[best]).sum().item())
        after_each = np.array(drafter.markov_head(row[None], mx.array(before)))
        np.testing.assert_allclose(scores, after_each[:, [*map(ids.index, candidates)]], atol=1e-4)
        assert len(set(candidates)) == 16
        before = candidates
    assert greedy_path(lattice) == walk[1:]
    assert max(ranks) >= 16


def test_the_best_score_is_a_candidate_though_16_others_are_likelier_without_the_bias():
    drafter = tiny_drafter(**as_dspark())
    unbiased = mx.where(mx.arange(260) < 20, 9.0, 0.0)[None]
    bias = (mx.arange(260) == 100) * 0.1 - unbiased  # leaves all but level
    drafter.markov_head.markov_w1.weight = mx.full((260, 64), 1 / 64)
    drafter.markov_head.markov_w2.weight = mx.repeat(bias.T, 64, axis=1)
    lattice = lattice_of(drafter, mx.zeros((1, 64)), lambda _: unbiased, anchor=9)
    assert greedy_path(lattice) == [100]


def config_of(packaging, **changes):
    raw = json.loads((FOLDER / packaging / "config.json").read_text())
    inner = raw.get("dflash_config") or raw.get("transformer_layer_config") or raw
    (inner if changes.keys() <= inner.keys() else raw).update(changes)
    return parse_config(raw, "config.json")


@pytest.mark.parametrize("packaging", PACKAGINGS)
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("markov_head_type", "gated"),
        ("markov_head_type", "rnn"),
        ("model_type", "gemma4"),
        ("enable_qwen35_gated_q_proj", True),
        ("log_snr_conditioning", True),
        ("dspark_fixup_head_type", "gru"),
    ],
)
def test_a_variant_is_refused(packaging, key, value):
    with pytest.raises(DFlashError, match=f"config.json: {key} is {value!r}"):
        config_of(packaging, **{key: value})


def test_taps_and_the_anchors_row():
    assert {config_of(each).target_layer_ids for each in PACKAGINGS} == {(0, 2, 4)}
    with pytest.raises(DFlashError, match="target_layer_ids must be"):
        config_of("deepspec", target_layer_ids=[-1, 2, 4])
    with pytest.raises(DFlashError, match="aux_hidden_state_layer_ids must be"):
        config_of("speculators", aux_hidden_state_layer_ids=[0, 3, 5])
    assert not config_of("speculators", sample_from_anchor=None).sample_from_anchor
    assert config_of("specforge", causal=True).causal == (True, True)


def test_keys_that_are_copies_of_a_qwen3_5_targets_change_nothing():
    copied = {"partial_rotary_factor": 0.25, "attn_output_gate": True, "mtp_num_hidden_layers": 1}
    assert config_of("deepspec", **copied) == config_of("deepspec")


@pytest.mark.parametrize("layout", ["deepspec", "speculators"])
def test_a_config_can_say_that_it_was_trained_with_its_partial_rope(layout):
    assert config_of(layout, partial_rotary_factor=0.5).has_usual_rope
    config = config_of(layout, partial_rotary_factor=0.5, rotates_whole_head=False)
    assert config.rope.dims == config.head_dim // 2
