"""The training pass against drafting itself."""

import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.kernels.choice import TWINS
from dflash2_mlx.proposers.lattice import walk
from dflash2_mlx.proposers.protocol import DraftRequest
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.tuning import examples
from dflash2_mlx.tuning.examples import Example, Recorder
from dflash2_mlx.tuning.lessons import Teacher
from dflash2_mlx.tuning.scoring import hidden_rows, score
from tests.support.scripted import plain_reply, tokens_of
from tests.support.tiny import (
    as_dflash1,
    as_dspark,
    as_laguna,
    as_mimo,
    random_prompt,
    tiny_drafter,
    tiny_target,
)

pytestmark = pytest.mark.usefixtures("probed_once")

PROMPT = random_prompt(23)
KINDS = {
    "DFlash 2": {},
    "causal, with a full layer": {
        "is_causal": True,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "DFlash 1": as_dflash1(),
    "DSpark": as_dspark(),
    "DSpark with few tokens": as_dspark(draft_vocab_size=100),
    "Laguna": as_laguna(),
    "MiMo, with its own table": as_mimo(has_embed_tokens=True),
}


def decoder_of(kind="DFlash 2", bits=None):
    return Decoder(tiny_target("qwen3"), tiny_drafter(bits, **KINDS[kind]))


def teacher_of(decoder, max_tokens=40):
    settings = Settings(block_size=4, max_tokens=max_tokens)
    return Teacher(decoder, Recorder(decoder.proposer), settings, 2)


def reply_of(decoder, max_tokens=40):
    (example,) = filter(None, teacher_of(decoder, max_tokens).answer([PROMPT]))
    return example


def drafted(decoder, tokens):
    """The lattice of a real draft whose anchor is the last of `tokens`."""
    prefix, proposer = decoder.new_prefix(CacheOptions()), decoder.proposer
    features = decoder.target.read(prefix.cache, mx.array(tokens[:-1]))
    (state := prefix.states[proposer]).observe(tokens[:-1], features)
    return proposer.draft([DraftRequest(state, tokens[-1], decoder.drafter.config.drafts)])[0]


@pytest.mark.parametrize(("kind", "bits"), [*((kind, None) for kind in KINDS), ("DFlash 2", 4)])
def test_the_training_pass_gives_the_scores_of_drafting(kind, bits):
    decoder, anchors = decoder_of(kind, bits), np.array([37, 0, 9, 10])
    example, drafter, proposer = reply_of(decoder), decoder.drafter, decoder.proposer
    hidden = hidden_rows(drafter, proposer, example, anchors)
    tokens, depths = example.tokens[anchors].tolist(), [drafter.config.drafts] * 4
    lattices = drafter.lattices(hidden, proposer.target.logits, tokens, depths, [None] * 4, TWINS)
    for anchor, lattice in zip(anchors, lattices, strict=True):
        real = drafted(decoder, PROMPT + example.tokens[: anchor + 1].tolist())
        assert mx.array_equal(lattice.candidates, real.candidates)
        np.testing.assert_allclose(lattice.scores, real.scores, atol=2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_draft_is_right_where_a_greedy_walk_takes_the_pick(kind):
    decoder = decoder_of(kind)
    example = reply_of(decoder, 12)
    lattice = drafted(decoder, PROMPT + example.tokens[:3].tolist())
    path = walk([(0, lattice.drawn(None))], TWINS)[0].drafts.tolist()

    def scores(picks):
        tokens = np.array([*example.tokens[:3], *picks, *example.tokens[3 + len(picks) :]])
        changed = Example(tokens, np.roll(tokens, -1), example.end, example.context)
        return score(decoder.drafter, decoder.proposer, changed, np.array([2]))

    right, wrong = scores(path), scores([*path[:-1], path[-1] ^ 1])
    assert right.is_right.all()
    assert wrong.is_right[0].tolist() == [True] * (len(path) - 1) + [False]
    assert right.loss[0, 1] == wrong.loss[0, 1] > 0


def test_a_pick_counts_until_the_text_leaves_the_targets_way_or_ends():
    decoder = decoder_of()
    example = reply_of(decoder, 12)
    example.picks[4] ^= 1
    counts = score(decoder.drafter, decoder.proposer, example, np.array([1, 3, 4, 9])).counts
    assert counts.tolist() == [[1, 1, 1], [1, 1, 0], [1, 0, 0], [1, 1, 0]]


def test_a_reply_and_the_same_text_read_back_give_one_example(tmp_path):
    decoder = decoder_of()
    written, tokens = reply_of(decoder), tokens_of(plain_reply(decoder.model, PROMPT, 40))
    assert (written.tokens.tolist(), written.picks.tolist()) == (tokens[:-1], tokens[1:])

    work = [(PROMPT + tokens, [range(len(PROMPT), len(PROMPT) + 40)], False)]
    (read,) = filter(None, teacher_of(decoder)._run(work))
    read.write(tmp_path / "example.safetensors")
    read = Example.read(tmp_path / "example.safetensors")
    assert (read.picks.tolist(), read.end) == (tokens[1:], written.end)
    np.testing.assert_allclose(read.context, written.context, atol=1e-4)


def test_of_a_long_reply_the_end_is_kept_with_its_whole_window(monkeypatch):
    monkeypatch.setattr(examples, "MOST_ANCHORS", 30)
    monkeypatch.setattr("dflash2_mlx.drafter.context.SPARE_ROWS", 8)
    example = reply_of(decoder_of(), 60)
    assert (len(example.tokens), example.end) == (30, len(PROMPT) + 59)
    assert {keys.shape[2] for keys, _ in example.context} == {30 + 15}
