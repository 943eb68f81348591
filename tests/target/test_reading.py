"""How a prompt's chunks are read, and the memory that this takes."""

import mlx.core as mx

from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.size import cache_size
from dflash2_mlx.target.target import Target
from tests.support.peaks import measured_peak, proportioned_target
from tests.support.tiny import random_prompt, tiny_target


def read(target, cache, rows):
    features = target.read(cache, mx.array(random_prompt(rows)))
    target.settle(cache)
    mx.eval(features)
    return features


def test_a_chunks_peak_does_not_grow_with_the_depth():
    def beside_the_caches(layers):
        target = Target(proportioned_target("qwen3_5", layers))
        cache = target.new(CacheOptions())
        with measured_peak() as peak:
            read(target, cache, 128)
        return peak.bytes - target.nbytes(cache)

    assert beside_the_caches(32) < 1.5 * beside_the_caches(8)


def test_a_sliding_layer_keeps_only_its_window():
    target = Target(tiny_target("llama"))
    read(target, cache := target.new(CacheOptions()), 200)
    window = cache_size(target.model, CacheOptions()).state_bytes(200)
    assert target.nbytes(target.save(cache)) == window
