"""A reply that its caller neither finishes nor closes."""

import gc
from itertools import islice

import pytest
from mlx_lm.models.cache import make_prompt_cache

from dflash2_mlx import stream_generate
from tests.support.tiny import random_prompt, tiny_drafter, tiny_target, tiny_tokenizer


@pytest.mark.parametrize("block_size", [1, 6])
def test_in_a_garbage_cycle_it_still_leaves_the_cache_at_what_was_yielded(probed_once, block_size):
    model, drafter = tiny_target(), tiny_drafter()
    options = {"block_size": block_size, "prompt_cache": (cache := make_prompt_cache(model))}
    cycle = [stream_generate(model, tiny_tokenizer(), random_prompt(10), 30, drafter, **options)]
    cycle.append(cycle)
    assert len(list(islice(cycle[0], 4))) == 4
    del cycle
    gc.collect()
    assert cache[0].offset == 14
