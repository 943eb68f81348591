"""The choice among the ways of attention, and whole replies through each of them."""

from dataclasses import replace

import mlx.core as mx
import pytest

from dflash2_mlx import batch_generate, stream_generate
from dflash2_mlx.kernels import attention_routes, choice
from dflash2_mlx.kernels.attention_routes import (
    LEAST_CONTEXT,
    WAYS,
    Routes,
    checked_routes,
    choose_attention,
)
from dflash2_mlx.kernels.choice import TargetKernels
from dflash2_mlx.kernels.examples import AttentionShapes, attention_examples, binary_tree
from dflash2_mlx.kernels.forest import Forest, chain_of
from dflash2_mlx.kernels.row_attention import exact_twin
from dflash2_mlx.kernels.sight import Quantization, Sight
from dflash2_mlx.kernels.tree_attention import fused_calls, one_call, tiles_for, tree_attention
from dflash2_mlx.target.block import Rows
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.probe import Verdicts
from dflash2_mlx.target.target import Target
from tests.support.routes import all_by
from tests.support.scripted import Scripted, assert_same_reply, plain_reply, tokens_of
from tests.support.soak import sized
from tests.support.tiny import FAMILIES, random_prompt, tiny_target, tiny_tokenizer

SHAPES = AttentionShapes(2, 1, 64, mx.float32)
EIGHT_BITS = Quantization(group_size=64, bits=8)
PROMPT = random_prompt(LEAST_CONTEXT + 5)
TREE = {"block_size": 12, "proposal": "tree"}

pytestmark = pytest.mark.filterwarnings("error:Metal kernel:RuntimeWarning")


@pytest.fixture
def timed(monkeypatch, launched):
    """A GPU on which MLX is fastest for a chain of 3, the twin for a tree of 3, and else the
    kernel, but not for a batch of plain steps at a long context. Lists each timing's context."""
    contexts = []

    def best_seconds(ways, calls, _):
        ((*_, sight),) = calls
        contexts.append(sight.contexts[0])
        if len(sight.contexts) > 1:
            return [2 if sight.forest.is_plain and sight.contexts[0] > 2000 else 0, 1]
        best = fused_calls if sight.forest.branches[0] else one_call
        order = [best, tree_attention] if sight.forest.rows[0] <= 3 else [tree_attention, best]
        return [order.index(way) if way in order else 9 for way in ways]

    monkeypatch.setattr(attention_routes, "on_metal", lambda: True)
    monkeypatch.setattr(attention_routes, "ROWS", (3, 6))
    monkeypatch.setattr(attention_routes, "best_seconds", best_seconds)
    return contexts


def way_of(routes, parents, context=LEAST_CONTEXT):
    return routes.way_alone(Sight(Forest([parents]), [context]))


def test_each_size_takes_its_fastest_way_at_a_long_context(timed):
    routes = checked_routes(SHAPES)
    assert timed[:4] == [32_768] * 4
    assert (way_of(routes, chain_of(2)), way_of(routes, binary_tree(3))) == (one_call, fused_calls)
    assert {way_of(routes, binary_tree(rows)) for rows in range(4, 7)} == {tree_attention}
    assert way_of(routes, binary_tree(7)) is way_of(routes, binary_tree(5), 9) is one_call


@pytest.mark.parametrize(
    ("rows", "context", "shares"), [(1, 50, True), (1, 6000, False), (2, 6000, True), (7, 9, False)]
)
def test_a_batch_shares_one_launch_where_that_is_faster(timed, launched, rows, context, shares):
    routes = checked_routes(SHAPES)
    launched.clear()
    sight = Sight(Forest([[-1], chain_of(rows), [-1]]), [3, 20, context])
    routes.attend(*attention_examples(SHAPES, [sight])[0])
    assert launched.count("dflash2_tree_attention") == shares


def test_after_a_restart_the_kernel_is_checked_but_nothing_is_timed(timed, launched):
    first = checked_routes(SHAPES)
    timed.clear()
    launched.clear()
    assert (checked_routes(SHAPES), timed) == (first, [])
    assert launched


def test_a_wrong_kernel_serves_no_size_even_if_it_once_did(timed, monkeypatch):
    checked_routes(SHAPES)

    def as_chains(queries, stored, scale, sight):
        chains = Forest(list(map(chain_of, sight.forest.rows)))
        return tree_attention(queries, stored, scale, Sight(chains, sight.contexts))

    monkeypatch.setitem(WAYS, "kernel", as_chains)
    with pytest.warns(RuntimeWarning, match="tree_attention disagrees"):
        assert checked_routes(SHAPES) == Routes(["mlx", "mlx"], ["twin", "twin"])


@pytest.mark.parametrize(("group", "width"), [(2, 128), (4, 128), (6, 256), (8, 256)])
def test_the_check_runs_every_variant_that_a_reply_can_need(monkeypatch, group, width):
    checked = []
    monkeypatch.setattr(attention_routes, "fault_of", lambda _, __, calls: checked.extend(calls))
    attention_routes.kernel_fault(AttentionShapes(group, 1, width, mx.float32))
    built = {tiles_for(group * max(sight.forest.rows), width) for *_, sight in checked}
    assert built == {tiles_for(group * rows, width) for rows in range(1, 65)}


def test_heads_of_another_width_do_without_the_kernel(timed, launched):
    assert checked_routes(SHAPES._replace(width=96)).trees == ["twin", "twin"]
    assert launched == []


@pytest.fixture
def by_twin(monkeypatch):
    """Routes every covered block to the twin, and lists their contexts."""
    contexts = []

    def twin(*call):
        contexts.extend(call[-1].contexts)
        return fused_calls(*call)

    monkeypatch.setitem(WAYS, "twin", twin)
    monkeypatch.setattr(choice, "choose_attention", lambda *_: all_by("twin"))
    return contexts


def assert_exact(model, blocks, count=14, tolerance=2e-4, **options):
    expected, scripted = plain_reply(model, PROMPT, count, **options), Scripted(model)
    for block in blocks:
        following = scripted.follow(
            PROMPT + tokens_of(expected), lengths=[9, 2], **block, **options
        )
        got = list(stream_generate(model, tiny_tokenizer(), PROMPT, count, **following))
        assert_same_reply(got, expected, tolerance)
        assert got[-1].acceptance_length > 1.5


@pytest.mark.parametrize(
    "family", sized(["qwen3_5", "llama", "muse_glimmer", "gpt_oss", "gemma4"], soak=FAMILIES)
)
def test_the_text_stays_mlx_lms_and_windows_and_sinks_keep_mlxs_way(by_twin, family):
    assert_exact(tiny_target(family), [TREE, {"block_size": 12}])
    assert bool(by_twin) == (family != "gpt_oss")
    assert all(context >= len(PROMPT) for context in by_twin)


def test_a_bounded_cache_keeps_mlxs_way(by_twin):
    assert_exact(tiny_target("qwen3", head_dim=64), [TREE], max_kv_size=258)
    assert by_twin == []


def test_a_quantized_cache_is_timed_apart_and_for_a_single_row_too(timed, monkeypatch):
    monkeypatch.setattr(attention_routes, "best_seconds", lambda ways, *_: [1, 1, 0][-len(ways) :])
    plain, packed = checked_routes(SHAPES), checked_routes(SHAPES, EIGHT_BITS)
    assert (way_of(plain, [-1]), way_of(packed, [-1])) == (one_call, tree_attention)
    assert checked_routes(SHAPES, Quantization(64, 6)) == Routes(["mlx"] * 2, ["mlx"] * 2)


def test_a_quantized_caches_way_is_chosen_before_the_first_row(monkeypatch):
    asked = []
    monkeypatch.setattr(choice, "choose_attention", lambda _, *how: asked.append(how) or one_call)
    Target(tiny_target("qwen3_5", head_dim=64)).new(CacheOptions(kv_bits=8))
    assert asked == [(EIGHT_BITS, False)]


def test_an_exact_way_is_never_timed_and_one_that_rounds_by_rows_is_dropped(timed, monkeypatch):
    kernel = choose_attention(SHAPES, exact=True)
    assert (kernel.func, timed) == (tree_attention, [])

    def by_rows(queries, *call, **options):
        return kernel(queries, *call, **options) * (1 + 1e-6 * queries.shape[2])

    monkeypatch.setattr(attention_routes, "_exact_kernel", by_rows)
    with pytest.warns(RuntimeWarning, match="other bits in a block"):
        assert choose_attention(SHAPES, exact=True) is exact_twin


def test_a_saved_point_in_8_bits_and_plain_caches_share_a_pass(launched):
    model, launches = tiny_target("qwen3", head_dim=64, num_hidden_layers=1), []
    options, verdicts = CacheOptions(kv_bits=8, quantized_kv_start=20), Verdicts(None, *[True] * 3)

    def kernel(queries, stored, *rest):
        launches.append([own.quantization for own in stored])
        return tree_attention(queries, stored, *rest)

    def logits(choose):
        target = Target(model, (), replace(TargetKernels.chosen_at_first_use(), attention=choose))
        caches, found = [target.new(options) for _ in range(3)], []
        for cache, length in zip(caches, (30, 18, 4), strict=True):
            target.read(cache, mx.array(PROMPT[:length]))
        caches.insert(0, target.fork(caches[0], target.save(caches[0])))
        for _ in range(2):  # the third is quantized between the two
            rows = [Rows(cache, mx.arange(3) + cache, [-1, 0, 0]) for cache in caches]
            found += [each.logits for each in target.verify(rows, verdicts=verdicts)]
            target.keep({cache: [0, 2] for cache in caches})
        return mx.concatenate(found)

    assert mx.allclose(logits(lambda *_: kernel), logits(choose_attention), atol=1e-3)
    assert launches[1:] == [[EIGHT_BITS] * 2, [None] * 2, [EIGHT_BITS] * 3, [None]]


def test_each_sequence_of_a_batch_is_routed_by_its_own_context(by_twin):
    model, prompts = tiny_target("qwen3_5"), [PROMPT, PROMPT[:9]]
    expected = [tokens_of(plain_reply(model, prompt, 10)) for prompt in prompts]
    options = Scripted(model).follow(*map(list.__add__, prompts, expected), **TREE)
    got = batch_generate(
        model, tiny_tokenizer(), prompts, None, 10, return_token_ids=True, **options
    )
    assert got.token_ids == expected
    assert min(by_twin) == len(PROMPT)


def test_a_whole_reply_through_the_targets_kernels(timed, launched, monkeypatch):
    monkeypatch.setattr(choice, "on_metal", lambda: True)
    monkeypatch.setattr(choice, "_twin_is_faster", lambda *_: False)
    model = tiny_target("qwen3_5", head_dim=64)
    assert Scripted(model).decoder.target.verdicts.takes_trees
    launched.clear()
    assert_exact(model, [{"block_size": 6, "proposal": "tree"}, {"block_size": 6}], count=10)
    for name in ("tree_attention", "tree_attention_merge", "tree_delta", "path_delta", "top_k"):
        assert f"dflash2_{name}" in launched
