"""How a prompt's chunks are read, and the memory that this takes."""

import gc
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.prompt import Prompt
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.generation import start_alone
from dflash2_mlx.kernels import chunk_routes
from dflash2_mlx.target import reading
from dflash2_mlx.target.caches import SPARE_ROWS
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.reading import Chunk
from dflash2_mlx.target.size import cache_size, pass_size
from dflash2_mlx.target.target import Target
from tests.support.peaks import PROPORTIONED, measured_peak, proportioned_target
from tests.support.rounding import in_precision, rounding_by_rows
from tests.support.soak import combinations, sized
from tests.support.tiny import FAMILIES, random_prompt, tiny_target

PLAIN, QUANTIZED = CacheOptions(), CacheOptions(kv_bits=8, kv_group_size=32, quantized_kv_start=0)


def read(target, cache, rows, chunk=None):
    features = target.read(cache, mx.array(random_prompt(rows)), None, chunk)
    target.settle(cache)
    mx.eval(features)
    return features


def second_chunk(model, chunk, options=PLAIN):
    """The last layer's output for a chunk that follows 40 tokens."""
    target = Target(model, [len(model.layers) - 1])
    read(target, cache := target.new(options), 40, chunk)
    return read(target, cache, chunk.rows, chunk)


def test_a_chunks_peak_does_not_grow_with_the_depth():
    def beside_the_caches(layers):
        target = Target(proportioned_target("qwen3_5", layers))
        cache = target.new(PLAIN)
        with measured_peak() as peak:
            read(target, cache, 128)
        return peak.bytes - target.nbytes(cache)

    assert beside_the_caches(32) < 1.5 * beside_the_caches(8)


@combinations(family=PROPORTIONED, context=[2000, 2], score_bytes=[2 * 10**6, 10**9])
def test_a_chunk_takes_no_more_than_is_counted(family, context, score_bytes):
    model, chunk = proportioned_target(family, sized(24, soak=64)), Chunk(128, score_bytes)
    target = Target(model, range(1, 6))
    target.fill_with_noise(cache := target.new(PLAIN), context)
    target.reserve(cache, end := context + chunk.rows)
    with measured_peak() as peak:
        read(target, cache, chunk.rows, chunk)
    counted = pass_size(model, PLAIN).chunk_bytes(chunk, end)
    counted += cache_size(model, PLAIN).state_bytes(end)  # the one before the chunk is still held
    assert peak.bytes < counted
    assert peak.bytes > 0.3 * counted or mx.metal.is_available()  # which may write no scores


def test_a_sliding_layer_keeps_only_its_window():
    target = Target(tiny_target("llama"))
    read(target, cache := target.new(PLAIN), 200)
    assert target.nbytes(target.save(cache)) == cache_size(target.model, PLAIN).state_bytes(200)


def test_freed_caches_do_not_wait_for_the_garbage_collector():
    target = Target(tiny_target("qwen3_5"), [1, 3])
    read(target, target.new(PLAIN), 2)
    with measured_peak():
        before = mx.get_active_memory()
        gc.disable()
        try:
            read(target, cache := target.new(PLAIN), 30)
            target.free(cache)
            mx.synchronize()
            assert mx.get_active_memory() - before < 1000
        finally:
            gc.enable()


@pytest.mark.parametrize(
    ("family", "options"), [*((family, PLAIN) for family in FAMILIES), ("qwen3", QUANTIZED)]
)
def test_rows_that_take_turns_attend_as_they_do_together(family, options):
    model = tiny_target(family)
    expected = second_chunk(model, Chunk(70), options)
    with (
        patch.object(chunk_routes, "can_fuse", return_value=False),
        patch.object(reading, "_for_rows", side_effect=reading._for_rows) as turns,
    ):
        assert mx.allclose(
            second_chunk(model, Chunk(70, 1), options),
            expected,
            atol=2e-2 if options.kv_bits else 1e-4,
        )
    assert {call.args[:2] for call in turns.call_args_list} == {(0, 64), (64, 70)}


@pytest.mark.parametrize(("rows_that_fit", "is_fused"), [(100, True), (512, False), (600, False)])
def test_attention_is_fused_only_where_memory_is_short(rows_that_fit, is_fused):
    model = tiny_target("llama", num_hidden_layers=2, layer_types=["full_attention"] * 2)
    chunk = Chunk(600, rows_that_fit * 640 * pass_size(model, PLAIN).per_score)
    stock = mx.fast.scaled_dot_product_attention  # a CPU has no fused kernel
    with (
        patch.object(chunk_routes, "can_fuse", return_value=True),
        patch.object(chunk_routes, "fused_attention", side_effect=stock) as fused,
    ):
        assert mx.allclose(second_chunk(model, chunk), second_chunk(model, Chunk(600)), atol=1e-4)
    assert fused.call_count == (2 if is_fused else 0)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_the_chunked_delta_serves_from_the_size_at_which_it_won(family):
    expected = second_chunk(model := tiny_target(family), Chunk(50))
    with (
        patch.object(chunk_routes, "rows_to_chunk", return_value=50),
        patch.object(chunk_routes, "chunked_delta", side_effect=chunk_routes.chunked_delta) as way,
    ):
        assert mx.allclose(second_chunk(model, Chunk(50)), expected, atol=1e-4)
    assert [call.args[0].shape[1] for call in way.call_args_list] == [50] * 3


@pytest.mark.parametrize(("may_unpack", "products"), [(True, 2 * 7), (False, 0)])
def test_weights_are_unpacked_from_the_size_at_which_that_won_if_they_fit(may_unpack, products):
    model = tiny_target(
        "llama", num_hidden_layers=2, layer_types=["full_attention"] * 2, mlp_bias=True
    )
    nn.quantize(model, bits=4)
    expected, real = second_chunk(model, Chunk(50)), chunk_routes.unpacked_product
    with (
        patch.object(chunk_routes, "rows_to_unpack", return_value=50) as timed,
        patch.object(chunk_routes, "unpacked_product", side_effect=real) as way,
    ):
        got = second_chunk(model, Chunk(50, may_unpack=may_unpack))
    assert mx.allclose(got, expected, atol=1e-4)
    assert (timed.call_count, way.call_count) == (1, products)
    assert pass_size(model, PLAIN).unpacked == 2 * 4 * 64 * (3 * 128 + 2 * 128 + 2 * 64)


def test_an_exact_chunk_takes_no_way_that_memory_or_a_timing_chose():
    model = tiny_target("qwen3_5", num_hidden_layers=2, full_attention_interval=2)
    in_precision(model, "4 bits")

    def read(chunk):
        with rounding_by_rows():
            target = Target(model, [1])
            return target.read(target.new(PLAIN), mx.array(random_prompt(70)), chunk=chunk)

    expected = read(Chunk(70, exact=True))
    with patch.multiple(chunk_routes, rows_to_chunk=lambda _: 9, rows_to_unpack=lambda _: 9):
        assert mx.array_equal(read(Chunk(70, 1, exact=True)), expected)
        assert not mx.array_equal(read(Chunk(70, 1)), expected)


def share_of_kv_copied(decoder, sequence):
    """Reads the prompt and takes one step. A buffer that has moved was copied."""

    def buffers():
        mx.synchronize()
        entries = decoder.target.prompt_cache(sequence.prefix.cache)
        parts = [(e.offset, e.state[:2]) for e in entries if e.keys is not None]
        flat = [(n, x) for n, pair in parts for each in pair for x in _parts(each)]
        return [(np.array(x, copy=False).ctypes.data, n * x.nbytes // x.shape[2]) for n, x in flat]

    copied, now = 0, buffers()
    while not sequence.generated:
        decoder.read(sequence) if sequence.is_reading else decoder.step([sequence])
        sequence.prefix.settle()
        before, now = now, buffers()
        copied += sum(
            size for (old, size), (new, _) in zip(before, now, strict=False) if old != new
        )
    return copied / sum(size for _, size in now)


def _parts(keys):
    return [keys] if isinstance(keys, mx.array) else keys


def narrow_decoder(layers):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    return Decoder(tiny_target(num_hidden_layers=layers, **heads))


# The last layer's attention is never computed, so one layer reads 32K at once.
@pytest.mark.parametrize(("layers", "length"), [(1, 32_768), (2, sized(4096, soak=32_768))])
def test_reading_a_prompt_copies_no_kv(layers, length):
    decoder, settings = narrow_decoder(layers), Settings(prefill_step_size=512)
    sequence = start_alone(decoder, random_prompt(length), settings, PLAIN)
    assert share_of_kv_copied(decoder, sequence) == 0


@pytest.mark.parametrize("options", [PLAIN, QUANTIZED])
def test_a_later_turn_copies_the_earlier_ones_once(options):
    decoder, prompt, settings = (
        narrow_decoder(1),
        random_prompt(4000),
        Settings(prefill_step_size=256),
    )
    first = start_alone(decoder, prompt[:1001], settings, options)
    while first.is_reading:
        decoder.read(first)
    second = decoder.start(first.prefix, Prompt(prompt), settings)
    assert share_of_kv_copied(decoder, second) == 1000 / 4000


def test_buffers_that_an_abandoned_reply_left_too_long_are_cut_down():
    target = Target(tiny_target(num_hidden_layers=1))
    read(target, cache := target.new(PLAIN), 10)
    point = target.save(cache)
    read(target, cache, 3000)
    target.restore(cache, point)
    target.reserve(cache, 100)
    assert target.nbytes(cache) <= (100 + SPARE_ROWS) * cache_size(target.model, PLAIN).per_token


def test_a_cache_that_will_be_quantized_is_not_reserved_at_full_width():
    target, options = Target(tiny_target()), CacheOptions(None, 4, 32, quantized_kv_start=100)
    target.reserve(cache := target.new(options), 50_000)
    assert target.nbytes(cache) <= cache_size(target.model, PLAIN).kv_bytes(100)
