"""Laguna's drafter, against outputs recorded from mlx-vlm with vLLM's arithmetic."""

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from dflash2_mlx import DFlashError, load_drafter
from dflash2_mlx.drafter.context import ContextCache
from dflash2_mlx.drafter.formats.source import DrafterSource
from dflash2_mlx.drafter.formats.tensors import Packing
from dflash2_mlx.proposers.dflash import DFlashProposer
from dflash2_mlx.proposers.protocol import DraftRequest
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.target import Target
from dflash2_mlx.tools.quantize_drafter import quantize_drafter
from tests.support import DATA, layouts
from tests.support.drafting import greedy_path, hidden_rows

pytestmark = pytest.mark.usefixtures("probed_once")

FOLDER = DATA / "laguna"
RECORDING = mx.load(str(FOLDER / "expected" / "cases.safetensors"))


@pytest.fixture(scope="module")
def model():
    return load_model(FOLDER / "target")[0]


def hidden_of(drafter, model, case=4, chunk=1000):
    features = RECORDING["features"][: RECORDING[f"case{case}.context_length"].item()]
    context = ContextCache(drafter.config.windows)
    while len(features) > chunk:
        drafter.read(features[:chunk], context, upcoming=len(features) - chunk)
        features = features[chunk:]
    block = model.model.embed_tokens(RECORDING[f"case{case}.block"])
    return hidden_rows(drafter, block, features, context)


@pytest.mark.parametrize("chunk", [7, 1000])
@pytest.mark.parametrize("case", range(5))
def test_the_recorded_hidden_rows(model, case, chunk):
    hidden = hidden_of(load_drafter(FOLDER / "drafter", bits=None), model, case, chunk)
    np.testing.assert_allclose(hidden, RECORDING[f"case{case}.hidden"], rtol=0, atol=1e-4)


def test_the_recorded_drafts_of_six_replies_in_one_batch(model):
    proposer = DFlashProposer(model, load_drafter(FOLDER / "drafter", bits=None))
    target, runs = Target(model, proposer.layer_ids), []
    for run in range(6):
        prompt, reply, drafts, accepted = (
            RECORDING[f"run{run}.{name}"].tolist()
            for name in ("prompt", "reply", "drafts", "accepted")
        )
        tokens = prompt + reply
        features = target.read(target.new(CacheOptions()), mx.array(tokens))
        anchors = np.cumsum([len(prompt), *(kept + 1 for kept in accepted[:-1])]).tolist()
        runs.append((proposer.new_state(), tokens, features, [0, *anchors], drafts))

    for cycle in range(max(len(drafts) for *_, drafts in runs)):
        requests, expected = [], []
        for state, tokens, features, anchors, drafts in runs:
            if cycle < len(drafts):
                first, anchor = anchors[cycle : cycle + 2]
                state.observe(tokens[first:anchor], features[first:anchor])
                requests.append(DraftRequest(state, tokens[anchor], 4))
                expected.append(drafts[cycle])
        assert list(map(greedy_path, proposer.draft(requests))) == expected


def test_it_quantizes_alike_at_load_by_the_tool_and_with_its_projections_joined(model, tmp_path):
    config, tensors = layouts.read(FOLDER / "drafter")
    quantize_drafter(DrafterSource(FOLDER / "drafter"), tmp_path / "tool", Packing(8))

    def bits(name):
        return 8 * (tensors[name].shape[1] % 64 == 0 and "g_proj" not in name)

    layouts.write(tmp_path / "joined", config, layouts.quantized(tensors, bits))
    at_load = load_drafter(FOLDER / "drafter", bits=8)
    assert "scales" in at_load.layers[0].self_attn.k_proj
    expected = hidden_of(at_load, model)
    np.testing.assert_allclose(expected, RECORDING["case4.hidden"], atol=0.15)
    for name in ("tool", "joined"):
        assert mx.array_equal(hidden_of(load_drafter(tmp_path / name, bits=None), model), expected)


def test_from_gguf(tmp_path):
    drafter = load_drafter(FOLDER / "drafter", bits=None)
    drafter.set_dtype(mx.bfloat16)
    weights = dict(tree_flatten(drafter.parameters()))
    tensors = {name: array for name, array in weights.items() if "aux_hidden" not in name}
    tensors["enc.aux_norm.weight"] = mx.stack([norm.weight for norm in drafter.aux_hidden_norms])
    config = layouts.read(FOLDER / "drafter")[0] | {"rope_parameters": {"rope_theta": 5e5}}
    path = layouts.write_gguf(
        tmp_path / "a.gguf", config, tensors, fields={"decoder_arch": "laguna"}
    )
    loaded = load_drafter(path, bits=None)
    assert loaded.config.causal == (True,) * 3
    got = dict(tree_flatten(loaded.parameters()))
    assert got.keys() == weights.keys()
    assert all(mx.array_equal(got[name], weights[name]) for name in weights)


@pytest.mark.parametrize("damage", [lambda joined: joined[:-16], lambda joined: joined[0, 0]])
def test_joined_projections_of_another_size_are_refused(tmp_path, damage):
    config, tensors = layouts.read(FOLDER / "drafter")
    name = "layers.1.self_attn.qkv_proj.weight"
    with pytest.raises(DFlashError, match=r"layers\.1\.self_attn\.q_proj\.weight is missing"):
        load_drafter(layouts.write(tmp_path, config, tensors | {name: damage(tensors[name])}))
