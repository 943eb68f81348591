"""A caller's cache holds exactly the prompt and the tokens yielded."""

import signal
from itertools import islice
from unittest.mock import DEFAULT, patch

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

from dflash2_mlx import make_sampler, stream_generate
from dflash2_mlx.target.caches import FullKV
from tests.support.graphs import primitives
from tests.support.scripted import (
    PLANNED,
    Scripted,
    assert_same_reply,
    plain_reply,
    tokens_of,
)
from tests.support.soak import sized
from tests.support.tiny import CACHE_KINDS, random_prompt, tiny_target, tiny_tokenizer

PROMPT = random_prompt(14)


class Case:
    def __init__(self, family):
        self.model = tiny_target(family)
        self.scripted = Scripted(self.model)
        self.reply = tokens_of(plain_reply(self.model, PROMPT, 30))

    def start(self, max_tokens=30, end_tokens=(), prompt=PROMPT, cache=None, reply=None, **options):
        self.cache = cache or make_prompt_cache(self.model)
        options = {"block_size": 6, "prompt_cache": self.cache} | options
        options = self.scripted.follow(prompt + (reply or self.reply), **options)
        return stream_generate(
            self.model, tiny_tokenizer(end_tokens), prompt, max_tokens, **options
        )

    def assert_cache_holds(self, tokens):
        assert {entry.offset for entry in self.cache if hasattr(entry, "offset")} == {len(tokens)}
        assert not primitives([entry.state for entry in self.cache])
        got = self.model(mx.array([[9]]), cache=self.cache)[0, -1]
        np.testing.assert_allclose(got, self.model(mx.array([[*tokens, 9]]))[0, -1], atol=2e-4)


@pytest.fixture(scope="module", params=[*CACHE_KINDS, "gemma4", "nemotron_h"])
def case(request):
    return Case(request.param)


def test_closed_after_any_token(case):
    for count in range(1, sized(9, soak=13)):
        stream = case.start(lengths=[5, 2, 0])
        assert tokens_of(islice(stream, count)) == case.reply[:count]
        stream.close()
        case.assert_cache_holds(PROMPT + case.reply[:count])


@pytest.mark.parametrize("planned", [{"block_size": 1}, PLANNED[0], PLANNED[2]], ids=str)
def test_however_it_ends_with_trees_and_pipelined_steps(case, planned):
    for count in sized((1, 6), soak=(1, 2, 3, 6, 7, 9)):
        end = case.reply[count - 1]
        for options in ({}, {"max_tokens": count}, {"end_tokens": [end]}):
            stream = case.start(**options, **planned)
            got = tokens_of(islice(stream, count))
            stream.close()
            assert (
                got == case.reply[: case.reply.index(end) + 1 if "end_tokens" in options else count]
            )
            case.assert_cache_holds(PROMPT + got)


def test_ctrl_c_while_refused_rows_are_dropped(case, monkeypatch):
    real = FullKV.keep
    stream = case.start(lengths=[2])
    got = list(islice(stream, 4))
    monkeypatch.setattr(
        FullKV, "keep", lambda *args: (signal.raise_signal(signal.SIGINT), real(*args))
    )
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    case.assert_cache_holds(PROMPT + tokens_of(got))


def test_ctrl_c_while_a_pipelined_step_waits(case):
    stream = case.start(block_size=1)
    got = list(islice(stream, 4))
    interrupt_once = patch.object(
        mx, "eval", wraps=mx.eval, side_effect=[KeyboardInterrupt, DEFAULT]
    )
    with interrupt_once, pytest.raises(KeyboardInterrupt):
        next(stream)
    case.assert_cache_holds(PROMPT + tokens_of(got))


def test_a_seed_gives_the_same_text_from_a_cached_start(case):
    options = {"sampler": make_sampler(1.0, seed=0), "max_tokens": sized(8, soak=30)}
    whole, cache = tokens_of(case.start(**options)), make_prompt_cache(case.model)
    case.model(mx.array([PROMPT[:9]]), cache=cache)
    assert tokens_of(case.start(prompt=PROMPT[9:], cache=cache, **options)) == whole


def test_max_tokens_anywhere_in_a_block(case):
    for count in range(1, sized(8, soak=10)):
        stream = case.start(max_tokens=count, lengths=[5])
        got = list(islice(stream, count))  # the generator is neither exhausted nor closed
        assert [response.finish_reason for response in got] == [None] * (count - 1) + ["length"]
        case.assert_cache_holds(PROMPT + case.reply[:count])
        assert list(stream) == []


def test_an_end_token_anywhere_in_a_block(case):
    for end in set(case.reply[: sized(7, soak=9)]):
        expected = case.reply[: case.reply.index(end) + 1]
        got = list(case.start(end_tokens=[end], lengths=[5]))
        assert (tokens_of(got), got[-1].finish_reason) == (expected, "stop")
        case.assert_cache_holds(PROMPT + expected)


def test_a_processor_that_raises_in_the_middle_of_a_block(case):
    def processor(tokens, logits):
        if len(tokens) == len(PROMPT) + 10:
            raise KeyError("from the caller")
        return logits

    got = []
    with pytest.raises(KeyError, match="from the caller"):
        got.extend(case.start(logits_processors=[processor], lengths=[5]))
    assert len(got) == 7
    case.assert_cache_holds(PROMPT + tokens_of(got))


def test_an_interrupt_between_two_layers(case, monkeypatch):
    stream = case.start(lengths=[5])
    got = list(islice(stream, 7))
    layer_class = type(case.model.layers[0])
    real, calls = layer_class.__call__, iter(range(1000))

    def interrupted(*args, **kwargs):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return real(*args, **kwargs)

    monkeypatch.setattr(layer_class, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    case.assert_cache_holds(PROMPT + tokens_of(got))


@pytest.mark.parametrize("added", [1, 5])
def test_a_cache_that_mlx_lm_filled(case, added):
    cache = make_prompt_cache(case.model)
    first = tokens_of(plain_reply(case.model, PROMPT, 6, prompt_cache=cache))
    more = random_prompt(added, seed=3)
    expected = plain_reply(case.model, PROMPT + first + more, 20)
    reply = tokens_of(expected)
    assert_same_reply(
        list(case.start(20, prompt=more, cache=cache, reply=reply, lengths=[1, 5, 0])), expected
    )
