"""The MTP proposer, against outputs recorded from MTPLX's head."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx import load, make_sampler, stream_generate
from dflash2_mlx.drafter.lattice import Draw
from dflash2_mlx.kernels.choice import METAL, TWINS
from dflash2_mlx.planning.calibration import Calibration
from dflash2_mlx.planning.forecast import Forecast
from dflash2_mlx.planning.ranking import rank
from dflash2_mlx.proposers import mtp
from dflash2_mlx.proposers.lattice import HostLattice, walk
from dflash2_mlx.proposers.mtp import MtpProposer
from dflash2_mlx.proposers.protocol import MOST_UNREAD, DraftRequest
from dflash2_mlx.sampling.noise import Noise
from dflash2_mlx.target.parts import TargetParts
from tests.metal_on_cpu import kernels_on_cpu
from tests.support.graphs import primitives
from tests.support.heads import REFERENCE, beside, tensors_in
from tests.support.scripted import PLANNED, plain_reply, tokens_of
from tests.support.tiny import random_prompt, tiny_head, tiny_target

pytestmark = pytest.mark.usefixtures("probed_once")

CASES = mx.load(str(REFERENCE / "expected" / "cases.safetensors"))
PROMPT, REPLY, ACCEPTED = (CASES[name].tolist() for name in ("prompt", "reply", "accepted"))


@pytest.fixture(scope="module")
def pair():
    return load(REFERENCE / "target", REFERENCE / "head", draft_bits=None)


def check_recording(model, tokenizer, head, **options):
    real, logits = TargetParts.logits, []

    def recorded(self, hidden):
        logits.append(real(self, hidden))
        return logits[-1]

    with patch.object(TargetParts, "logits", recorded):
        got = list(
            stream_generate(model, tokenizer, PROMPT, len(REPLY) + 4, head, block_size=4, **options)
        )
    assert tokens_of(got)[: len(REPLY)] == REPLY
    cycles = [list(own) for _, own in groupby(got[1 : len(REPLY)], lambda each: each.cycles)]
    assert [sum(each.from_draft for each in cycle) for cycle in cycles] == ACCEPTED
    expected = CASES["draft_logits"].flatten(0, 1)
    np.testing.assert_allclose(mx.concatenate(logits)[: len(expected)], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("prefill_step_size", [1, 5, 2048])
@pytest.mark.parametrize("layout", ["sidecar", "original"])
def test_mtp_reference_logits_and_accepted_drafts(pair, tmp_path, layout, prefill_step_size):
    if layout == "original":
        original = tensors_in(REFERENCE / "original", "mtp.safetensors")
        pack = beside(REFERENCE / "target", tmp_path / "pack", original)
        pair = load(pack, pack, draft_bits=None)
    check_recording(*pair, prefill_step_size=prefill_step_size)


def test_mtp_reference_through_the_metal_kernels():
    with kernels_on_cpu(), patch.object(mtp, "choose_kernels", return_value=METAL):
        check_recording(*load(REFERENCE / "target", REFERENCE / "head", draft_bits=None))


@pytest.mark.parametrize("planned", PLANNED, ids=str)
def test_planned_blocks_give_the_same_text_and_accept_drafts(pair, planned):
    model, tokenizer, head = pair
    got = list(stream_generate(model, tokenizer, PROMPT, len(REPLY), head, **planned))
    assert tokens_of(got) == REPLY
    if planned["block_size"] != "auto":  # which goes by the clock
        assert got[-1].acceptance_length > 1.5


def state_after(proposer, rows, at_once=1000):
    state, tokens = proposer.new_state(), random_prompt(rows)
    features = mx.random.normal((rows, 64), key=mx.random.key(rows))
    for start in range(0, rows, at_once):
        state.observe(tokens[start : start + at_once], features[start : start + at_once])
    return state


def test_plain_steps_feed_the_head_and_leave_no_long_graph():
    proposer, rows = MtpProposer(tiny_target("qwen3_5"), tiny_head()), 3 * MOST_UNREAD
    whole, stepped = state_after(proposer, rows), state_after(proposer, rows, at_once=1)
    assert not primitives(stepped.cache.state) and len(stepped.arrays) <= MOST_UNREAD + 3
    got, expected = proposer.draft([DraftRequest(each, 1, 3) for each in (stepped, whole)])
    np.testing.assert_allclose(got.scores, expected.scores, atol=1e-4)
    assert stepped.cache.offset == whole.cache.offset == rows - 1


@pytest.mark.parametrize(("rows", "expected"), [(20, "sss"), (21, "sswsw")])
def test_at_a_long_context_a_step_starts_only_after_the_last(monkeypatch, rows, expected):
    proposer, events = MtpProposer(tiny_target("qwen3_5"), tiny_head()), []
    monkeypatch.setattr(mtp, "_WAIT_FROM_ROWS", 20)
    monkeypatch.setattr(mx, "synchronize", lambda: events.append("w"))
    proposer.draft([DraftRequest(state_after(proposer, rows), 1, 3)], lambda _: events.append("s"))
    assert "".join(events) == expected


def test_a_head_that_reads_rows_before_the_norm():
    model, head = tiny_target("qwen3_5"), tiny_head()
    normed = state_after(MtpProposer(model, head), 3).last_row()
    head.config = replace(head.config, reads_normed=False)
    raw = state_after(MtpProposer(model, head), 3).last_row()
    assert not mx.allclose(raw, normed)
    np.testing.assert_allclose(model.language_model.model.norm(raw), normed, atol=1e-6)


def test_the_walk_follows_the_sampled_stem_and_runners_up_are_leaves():
    proposer, noise = MtpProposer(tiny_target("qwen3_5"), tiny_head()), Noise(0)
    draw = Draw(0.7, lambda candidates, _: noise.gumbel(candidates.shape))  # new at each call
    (lattice,) = proposer.draft([DraftRequest(state_after(proposer, 5), 1, 4, draw)])
    noisy = lattice.drawn(draw)
    host = HostLattice.read(*noisy.on_host())
    stem = [row[slot] for row, slot in zip(host.candidates, host.stem, strict=True)]
    assert any(host.stem) and walk([(1, noisy)], TWINS)[0].drafts.tolist() == stem

    tree = rank(Forecast(Calibration(), None, host), 63, 63, branches=True)
    assert len(tree.tokens) == 63
    assert {tree.tokens[parent - 1] for parent in tree.parents if parent} == set(stem[:-1])


def test_the_head_shares_the_targets_noise(pair):
    """With the target's own logits in place of its own, it must then be right every time."""
    model, tokenizer, head = pair
    options = {"sampler": make_sampler(1.5, top_k=16, seed=4), "max_tokens": 17}
    text = tokens_of(stream_generate(model, tokenizer, PROMPT, **options))
    rows = iter(model(mx.array([PROMPT + text]))[0, len(PROMPT) :].reshape(-1, 1, 128))
    coming = (row for index, row in enumerate(rows) if index % 4 != 3)
    with patch.object(TargetParts, "logits", lambda *_: next(coming, mx.zeros((1, 128)))):
        planned = {"block_size": 4, "logits_processors": [lambda _, logits: logits]}
        got = list(
            stream_generate(model, tokenizer, PROMPT, draft_model=head, **planned, **options)
        )
    assert tokens_of(got) == text != tokens_of(plain_reply(model, PROMPT, 17, tokenizer))
    assert got[-1].acceptance_length == 4


def test_a_head_with_yarn_drafts_on_another_thread_than_it_was_loaded_on():
    rope = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1000}
    proposer = MtpProposer(tiny_target("qwen3_5"), tiny_head(rope_parameters=rope))

    def draft():
        mx.eval(proposer.draft([DraftRequest(state_after(proposer, 3), 1, 2)])[0].scores)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(draft).result()
