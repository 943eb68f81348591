"""The real small pair against replies recorded from the official loop."""

from itertools import groupby

import pytest

from dflash2_mlx import load_drafter, make_sampler, stream_generate
from dflash2_mlx.loading import pairing
from dflash2_mlx.sampling.acceptance import Match
from tests.support import SMALL_DRAFTER
from tests.support.replay import RECORDED
from tests.support.scripted import plain_reply, tokens_of
from tests.support.soak import combinations, sized

pytestmark = pytest.mark.usefixtures("probed_once")

WINDOW = 256


def reply_to(target, prompt, drafter, max_tokens=96, **options):
    return list(
        stream_generate(*target, prompt, max_tokens, drafter, **{"block_size": 8} | options)
    )


def emitted_per_cycle(reply):
    return [len(list(group)) for _, group in groupby(response.cycles for response in reply[1:])]


def cycles_before_the_official_mask_slips(prompt_length, emitted):
    """With a full window, the official loop writes a lone context row over the oldest one, yet
    masks as if the cache were in time order. Its next block then misses the newest row."""
    context = prompt_length
    for cycle, count in enumerate(emitted, start=1):
        context += count
        if count == 1 and context >= WINDOW:
            return cycle
    return len(emitted)


@pytest.fixture(scope="module")
def trained():
    return load_drafter(SMALL_DRAFTER, bits=None)


# Reply 3 outgrows the drafter's window.
@combinations(index=sized([3, 1], soak=range(len(RECORDED))), block_size=[8, 5])
def test_the_official_loops_tokens_and_cycles(small_target, trained, index, block_size):
    recorded = RECORDED[index]
    reply = reply_to(small_target, recorded["prompt_tokens"], trained, block_size=block_size)
    assert tokens_of(reply) == recorded["tokens"]
    ours, official = emitted_per_cycle(reply), recorded["emitted_per_cycle"][f"block{block_size}"]
    sound = cycles_before_the_official_mask_slips(len(recorded["prompt_tokens"]), official)
    assert ours[:sound] == official[:sound]
    assert sound >= len(official) - 2
    assert len(ours) <= len(official)


def test_the_shipped_4_bit_drafter_keeps_the_acceptance(small_target, replay, trained_cycles):
    drafter = load_drafter(pairing.SMALL_DRAFTER)
    cycles = replay.cycles(drafter)
    assert sum(trained_cycles) / sum(cycles) >= 0.95
    reply = reply_to(small_target, RECORDED[0]["prompt_tokens"], drafter, block_size=8)
    assert (tokens_of(reply), reply[-1].cycles) == (RECORDED[0]["tokens"], cycles[0])


def test_a_prompt_past_the_window_drafts_the_same_in_chunks(small_target, trained):
    (model, tokenizer), count = small_target, sized(12, soak=24)
    text = "".join(f"def times_{n}(x):\n    return x * {n}\n\n" for n in range(2, 24))
    assert len(tokenizer.encode(text)) > WINDOW
    whole = reply_to(small_target, text, trained, count)
    chunked = reply_to(small_target, text, trained, count, prefill_step_size=50)
    assert (
        tokens_of(whole)
        == tokens_of(chunked)
        == tokens_of(plain_reply(model, text, count, tokenizer))
    )
    assert emitted_per_cycle(whole) == emitted_per_cycle(chunked)
    assert whole[-1].acceptance_length > 2


def test_trees_and_auto_give_the_recorded_text(small_target, trained):
    recorded = RECORDED[0]
    walked = recorded["emitted_per_cycle"]["block8"][: sized(8, soak=None)]
    prompt, count = recorded["prompt_tokens"], 1 + sum(walked)
    tree = reply_to(small_target, prompt, trained, count, block_size=16, proposal="tree")
    auto = reply_to(small_target, prompt, trained, count, block_size="auto")
    assert tokens_of(tree) == tokens_of(auto) == recorded["tokens"][:count]
    assert tree[-1].cycles < len(walked)


def test_the_drafter_uses_the_targets_noise(small_target, trained, monkeypatch):
    def cycles():
        options = {"sampler": make_sampler(1.5, top_k=20, seed=0)}
        prompt = RECORDED[0]["prompt_tokens"]
        return reply_to(small_target, prompt, trained, 40, **options)[-1].cycles

    shared, real = cycles(), Match.draft_noise
    monkeypatch.setattr(
        Match, "draft_noise", lambda rule, ids, position: real(rule, ids, position + 1)
    )
    assert shared < 0.8 * cycles()
