"""The keys by which vendors change DFlash 1, against its formulas in NumPy."""

from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from dflash2_mlx import load_drafter
from dflash2_mlx.drafter.formats.source import DrafterSource
from dflash2_mlx.drafter.formats.tensors import Packing
from dflash2_mlx.kernels.tree_attention import tree_attention
from dflash2_mlx.proposers import dflash
from dflash2_mlx.proposers.protocol import DraftRequest
from dflash2_mlx.tools.quantize_drafter import quantize_drafter
from tests.metal_on_cpu import kernels_on_cpu
from tests.support import layouts
from tests.support.tiny import (
    as_dflash1,
    as_dspark,
    as_mimo,
    save_drafter,
    tiny_drafter,
    tiny_target,
)

MASK, WINDOW, WIDTH = 3, 16, 32
# Rows of context, anchor, drafts. The first is longer than the window.
SEQUENCES = [(21, 5, 3), (2, 6, 5)]
FEATURES = np.random.default_rng(0).standard_normal((21, 192), np.float32)
ROPE = {"rope_theta": 10000.0}
# With a factor of 1, YaRN leaves the angles as they are.
YARN = ROPE | {"rope_type": "yarn", "factor": 1, "attention_factor": 1.5}
NO_TYPES = {"layer_types": None, "is_causal": None}

# The config's keys, and what they mean to `expected_logits`.
OPTIONS = {
    "none": ({}, {}),
    "partial": ({"partial_rotary_factor": 0.5}, {"rotated": 16}),
    "partial, inside": (
        {"rope_parameters": ROPE | {"partial_rotary_factor": 0.25}},
        {"rotated": 8},
    ),
    "partial YaRN": (
        {"rope_parameters": YARN, "partial_rotary_factor": 0.5},
        {"rotated": 16, "amplitude": 1.5},
    ),
    "interleaved": ({"is_neox_style": False}, {"interleaved": True}),
    "interleaved YaRN": (
        {"rope_is_neox_style": False, "rope_parameters": YARN | {"truncate": False}},
        {"interleaved": True, "amplitude": 1.5},
    ),
    "sinks": ({"attention_sink_bias": True}, {"sinks": True}),
    "sinks, as MiMo's target says": ({"add_swa_attention_sink_bias": True}, {"sinks": True}),
    "value scale": ({"attention_value_scale": 0.6}, {"value_scale": 0.6}),
    "mask row": ({"has_mask_embedding": True}, {"mask_row": True}),
    "own table": ({"has_embed_tokens": True}, {"own_table": True}),
    "use_swa": (NO_TYPES | {"use_swa": True}, {}),
    "causal use_swa": (NO_TYPES | {"use_swa": True, "dflash_query_causal": True}, {"causal": True}),
    "MiMo": (as_mimo(), {"rotated": 16, "sinks": True, "value_scale": 0.612, "mask_row": True}),
}


def expected_logits(
    drafter, model, rows, anchor, drafts, *, rotated=WIDTH, interleaved=False, amplitude=1,
    sinks=False, value_scale=1, mask_row=False, own_table=False, causal=False,
):  # fmt: skip
    weights = {name: np.array(x, np.float64) for name, x in tree_flatten(drafter.parameters())}

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.weight"]

    def heads(name, x):
        return linear(name, x).reshape(len(x), -1, WIDTH)

    def rotate(x, positions):
        pair = np.arange(rotated // 2)
        real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + rotated // 2)
        angles = positions[:, None, None] * 1e4 ** (-2 * pair / rotated)
        turned = (x[..., real] + 1j * x[..., imaginary]) * amplitude * np.exp(1j * angles)
        x[..., real], x[..., imaginary] = turned.real, turned.imag
        return x

    table = (
        weights["embed_tokens.weight"] if own_table else np.array(model.model.embed_tokens.weight)
    )
    x = np.stack(
        [table[anchor], *[weights["mask_embedding"] if mask_row else table[MASK]] * drafts]
    )
    context = norm("hidden_norm", linear("fc", FEATURES[:rows]))
    positions = np.arange(rows + len(x))
    behind = positions[rows:, None] - positions
    seen = (behind < WINDOW) & ((behind >= 0) | (not causal))
    for layer in ("layers.0", "layers.1"):
        own, block = f"{layer}.self_attn", norm(f"{layer}.input_layernorm", x)
        both = np.concatenate([context, block])
        q = rotate(norm(f"{own}.q_norm", heads(f"{own}.q_proj", block)), positions[rows:])
        k = rotate(norm(f"{own}.k_norm", heads(f"{own}.k_proj", both)), positions).repeat(2, 1)
        v = heads(f"{own}.v_proj", both).repeat(2, 1) * value_scale
        odds = np.exp(np.einsum("qhd,khd->hqk", q, k) / WIDTH**0.5) * seen
        sink = np.exp(weights[f"{own}.attention_sink_bias"])[:, None, None] if sinks else 0
        mixed = np.einsum("hqk,khd->qhd", odds / (odds.sum(-1, keepdims=True) + sink), v)
        x = x + linear(f"{own}.o_proj", mixed.reshape(len(x), -1))
        inner = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (linear(f"{layer}.mlp.{name}_proj", inner) for name in ("gate", "up"))
        x = x + linear(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    return norm("norm", x)[1:] @ np.array(model.lm_head.weight).T


def lattices(drafter, model, sequences=SEQUENCES):
    """Each context is read in part beforehand, and in part along with the block."""
    proposer, requests = dflash.DFlashProposer(model, drafter), []
    for rows, anchor, drafts in sequences:
        state = proposer.new_state()
        state.observe([], mx.array(FEATURES[: rows // 2]))
        state.catch_up()
        state.observe([], mx.array(FEATURES[rows // 2 : rows]))
        requests.append(DraftRequest(state, anchor, drafts))
    return proposer.draft(requests)


def error_of(lattice, logits):
    expected = np.take_along_axis(logits, np.array(lattice.candidates), 1)
    return np.abs(np.array(lattice.scores[:, 0]) - expected).max()


@pytest.fixture(scope="module")
def model():
    return tiny_target()


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_gives_the_formulas_scores_alone_and_in_a_batch(model, option):
    keys, meaning = OPTIONS[option]
    drafter = tiny_drafter(**as_dflash1(**keys))
    got = lattices(drafter, model) + lattices(drafter, model, SEQUENCES[:1])
    for lattice, sequence in zip(got, SEQUENCES + SEQUENCES[:1], strict=True):
        assert error_of(lattice, expected_logits(drafter, model, *sequence, **meaning)) < 1e-3
    for left_out in meaning:
        rest = {name: value for name, value in meaning.items() if name != left_out}
        assert error_of(got[0], expected_logits(drafter, model, *SEQUENCES[0], **rest)) > 1e-2


def test_sinks_count_where_a_mac_would_take_the_kernel_that_has_none(model):
    keys, meaning = OPTIONS["sinks"]
    drafter = tiny_drafter(**as_dflash1(**keys))
    with (
        patch.object(dflash, "choose_drafters_attention", return_value=tree_attention),
        kernels_on_cpu(),
    ):
        got = lattices(drafter, model)
    for lattice, sequence in zip(got, SEQUENCES, strict=True):
        assert error_of(lattice, expected_logits(drafter, model, *sequence, **meaning)) < 1e-3


def test_nemotrons_dspark_has_dflashs_block_and_then_the_markov_head(model):
    keys = {"dspark_bonus_anchor": True, "dflash_query_causal": True, "is_causal": None}
    keys |= {"attention_sink_bias": True, "has_embed_tokens": True}
    drafter = tiny_drafter(**as_dspark(**keys, markov_rank=None, dspark_markov_rank=64))
    assert drafter.config.block_size == 4
    lattice, head = lattices(drafter, model)[0], drafter.markov_head
    logits = expected_logits(drafter, model, *SEQUENCES[0], sinks=True, own_table=True, causal=True)
    previous = SEQUENCES[0][1]
    for row, candidates, scores in zip(
        logits, np.array(lattice.candidates), np.array(lattice.scores), strict=True
    ):
        row += np.array(head.markov_w2.weight @ head.markov_w1.weight[previous])
        assert np.abs(scores - row[candidates]).max(-1).min() < 1e-3
        previous = int(row.argmax())


def test_a_quantized_copy_and_a_gguf_file_keep_the_options(model, tmp_path):
    keys = {"attention_sink_bias": True, "attention_value_scale": 0.5, "has_embed_tokens": True}
    folder = save_drafter(tmp_path / "source", **as_dflash1(**keys, partial_rotary_factor=0.5))
    fields = {"rope.dimension_count": 16, "attention.value_scale": 0.5}
    in_gguf = layouts.write_gguf(tmp_path / "a.gguf", *layouts.read(folder), fields=fields)
    meaning = {"rotated": 16, "sinks": True, "value_scale": 0.5, "own_table": True}
    logits = expected_logits(load_drafter(folder, bits=None), model, *SEQUENCES[0], **meaning)
    for index, source in enumerate([folder, in_gguf]):
        quantize_drafter(DrafterSource(source), copy := tmp_path / str(index), Packing(8))
        assert error_of(lattices(load_drafter(copy, bits=None), model)[0], logits) < 0.08


def test_the_format_decides_whether_gemmas_scale_applies(tmp_path):
    gemma = tiny_target("gemma4")
    table = gemma.language_model.model.embed_tokens.weight
    config, tensors = layouts.read(save_drafter(tmp_path / "z-lab"))
    layouts.write(tmp_path / "speculators", layouts.speculators(config), tensors)
    layouts.write_gguf(tmp_path / "plain.gguf", config, tensors)
    layouts.write_gguf(tmp_path / "own.gguf", config, tensors | {"embed_tokens.weight": table})
    for name, scale in [("z-lab", 8), ("speculators", 1), ("plain.gguf", 8), ("own.gguf", 1)]:
        quantize_drafter(DrafterSource(tmp_path / name), tmp_path / f"{name}-copy", Packing(4))
        for path in (tmp_path / name, tmp_path / f"{name}-copy"):
            block, _ = dflash.DFlashProposer(gemma, load_drafter(path)).embedded([7], [1])
            np.testing.assert_allclose(block, table[mx.array([7, MASK])] * scale, rtol=1e-2)
