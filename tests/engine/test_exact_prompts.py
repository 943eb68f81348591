"""An exact prompt has the bits of a cold reading, wherever it goes on from."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
from mlx_lm.models.cache import KVCache

from dflash2_mlx import DFlashError, make_sampler, stream_generate
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.engine.disk import points
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.size import CacheSize, PassSize
from dflash2_mlx.target.target import Target
from tests.support.rounding import in_precision, rounding_by_rows
from tests.support.soak import sized
from tests.support.tiny import CACHE_KINDS, random_prompt, shallow_pair, tiny_tokenizer

from .running import Recorded, running

GRID = 16
PROMPT, POINTS = random_prompt(52), (19, 49)
EXACT = {"sampler": make_sampler(1.0, seed=1), "prefill_step_size": GRID, "block_size": 1}


@pytest.fixture(autouse=True)
def device(probed_once, monkeypatch):
    monkeypatch.setattr(points, "_SEGMENT", 8)
    with rounding_by_rows():
        yield


def model_of(family="qwen3_5"):
    return in_precision(shallow_pair(family)[0], "bfloat16")


def started(family="qwen3_5", **options):
    return running(lambda: Decoder(model_of(family)), **options)


def exact(prompt=PROMPT, points=POINTS, **settings):
    return Recorded(prompt, points, 2, **EXACT | {"max_tokens": 3} | settings)


def bits(recorded):
    return [(token.id, token.logprob) for token in recorded.emitted]


def cold(prompt, family="qwen3_5", **options):
    """By the library, which knows no saved point."""
    each = stream_generate(model_of(family), tiny_tokenizer(), prompt, 3, **EXACT | options)
    return [(own.token, own.logprobs[own.token].item()) for own in each]


@pytest.mark.parametrize("family", sized(["qwen3_5", "llama"], soak=CACHE_KINDS))
def test_a_retry_a_later_turn_and_a_new_chat_equal_a_cold_reading(family):
    with started(family) as engine:
        exact(exact=False).on(engine)  # someone else's, which is cut at its points
        first, retry = exact().on(engine), exact().on(engine)
        later = PROMPT + first.tokens + random_prompt(12, 1)
        turn = exact(later, (19, 65)).on(engine)
        chat = exact(PROMPT[:19] + random_prompt(9, 2), (19, 25)).on(engine)
        other_grid = exact(prefill_step_size=8).on(engine)
    replies = [first, retry, turn, chat, other_grid]
    assert [each.cached for each in replies] == [0, 51, 48, 16, 0]
    assert bits(first) == bits(retry) == cold(PROMPT, family)
    for each in (turn, chat):
        assert bits(each) == cold(each.job.prompt.tokens, family)


def test_without_it_the_saved_points_change_the_bits():
    with started() as engine:
        assert bits(exact(exact=False).on(engine)) != cold(PROMPT, exact=False)


def test_a_reply_after_a_prompt_that_ends_on_the_grid_is_read_again():
    with started() as engine:
        first = exact(PROMPT[:33], ()).on(engine)
        later = exact(PROMPT[:33] + first.tokens + [1, 2], ()).on(engine)
    assert later.cached == 32
    assert bits(later) == cold(later.job.prompt.tokens)


def test_the_disk_keeps_exact_points_apart_from_others(tmp_path):
    restarted = partial(started, disk=(tmp_path, 10**9))
    with restarted() as engine:
        exact(exact=False).on(engine)
    with restarted() as engine:
        first = exact().on(engine)
    with restarted() as engine:
        again, other = exact().on(engine), exact(exact=False).on(engine)
    assert [first.cached, again.cached, other.cached] == [0, 48, 49]
    assert bits(first) == bits(again) == cold(PROMPT)


def test_the_cuts_heed_neither_memory_nor_company():
    tight = {"pass_size": PassSize(1, 0, 0, None), "pass_bytes": 22_000}
    long = exact(random_prompt(600), (300, 590), prefill_step_size=2048)
    short = [exact(random_prompt(5, n), (), exact=n < 2) for n in range(4)]
    reading = patch.object(Target, "read", autospec=True, side_effect=Target.read)
    with started("qwen3", **tight) as engine:
        exact([1], ()).on(engine)  # so that the model's checks are over
        with reading as reads:
            engine.submit([each.job for each in [long, *short]])
            for each in [long, *short]:
                each.wait()
    # The two short prompts that are not exact share a pass.
    assert sorted(len(call.args[2]) for call in reads.call_args_list) == [4, 4, 87, 256, 256]
    assert all(call.args[4].exact for call in reads.call_args_list)


def test_no_point_is_used_whose_rows_have_been_quantized_since():
    options = CacheOptions(kv_bits=8, kv_group_size=32, quantized_kv_start=40)
    as_arguments, chat = vars(options), PROMPT[:19] + random_prompt(9, 2)
    with started("qwen3", cache_options=options) as engine:
        exact().on(engine)
        later = exact([*PROMPT, 1, 2], (19, 52)).on(engine)
        fresh = exact(chat, (19, 25)).on(engine)
        exact(chat, (19, 25), max_tokens=16).on(engine)  # this reply passes the 40th token
        again = exact(chat, (19, 25)).on(engine)
    assert [later.cached, fresh.cached, again.cached] == [48, 0, 0]
    assert bits(later) == cold([*PROMPT, 1, 2], "qwen3", **as_arguments)
    assert bits(fresh) == bits(again) == cold(chat, "qwen3", **as_arguments)


def test_a_running_reply_lends_no_point_that_it_has_quantized():
    options = CacheOptions(kv_bits=8, kv_group_size=32, quantized_kv_start=40)
    chat = exact(PROMPT[:19] + random_prompt(9, 2), (19, 25))
    with started("qwen3", cache_options=options) as engine:
        busy = exact(max_tokens=500)
        busy.job.listener = lambda update: (
            getattr(update, "tokens", None) == len(PROMPT) and engine.submit([chat.job])
        )
        engine.submit([busy.job])
        assert chat.wait().cached == 0


def test_a_job_has_its_key_before_it_is_looked_up():
    job = exact().job
    assert replace(job.prompt, cuts=None).key == PROMPT
    assert [index for index, each in enumerate(job.prompt.key) if each < 0] == [0, 50]


@pytest.mark.parametrize(("states", "cached"), [(4, 48), (5, 51)])
def test_the_point_at_its_end_is_kept_only_if_there_is_room(states, cached):
    claims = []
    with started("qwen3", size=CacheSize(0, fixed=10**7), room=states * 10**7) as engine:
        first = exact(on_update=lambda _: claims.append(engine.claimed_bytes))
        assert bits(first.on(engine)) == bits(retry := exact().on(engine))
    assert (max(claims), retry.cached) == (states * 10**7, cached)


def test_a_callers_cache_of_an_unknown_class_is_refused():
    class Unknown(KVCache):
        pass

    def unknown():
        return [Unknown() for _ in model_of("qwen3").layers]

    with pytest.raises(DFlashError, match=r"exact cannot be honoured: prompt_cache"):
        cold([1, 2], "qwen3", prompt_cache=unknown(), exact=True)
    with pytest.warns(match=r"same seed may give another text.*prompt_cache"):
        cold([1, 2], "qwen3", prompt_cache=unknown())
