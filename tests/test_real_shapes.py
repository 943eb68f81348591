"""A cycle of Qwen3.8-27B in 4 bits with the kernels on, counted from its graph. Nothing runs."""

import math
from collections import Counter
from importlib.util import find_spec

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from dflash2_mlx import make_sampler
from dflash2_mlx.kernels import choice
from dflash2_mlx.kernels.choice import METAL
from dflash2_mlx.kernels.examples import binary_tree
from dflash2_mlx.kernels.forest import paths_of
from dflash2_mlx.planning.bidders import Claim
from dflash2_mlx.proposers.lattice import walk
from dflash2_mlx.proposers.protocol import DraftRequest
from dflash2_mlx.target.block import Block, Rows
from dflash2_mlx.tools.bench.official import with_our_weights
from tests.support.caches import caches_of
from tests.support.graphs import primitives
from tests.support.real_shapes import (
    CONTEXT,
    DFLASH,
    KEPT,
    VIEWS,
    as_on_metal,
    dispatches,
    owners,
    real_decoder,
    sequence_at_context,
    trace_from_memory,
    traced_cycle,
)
from tests.support.routes import all_by
from tests.support.soak import sized

MTP, DSPARK = "mlx-community--Qwen3.8-27B-MTP-4bit", "RedHatAI--Qwen3.8-27B-speculator.dspark"
# Of z-lab's drafter in `dflash` 0.1.0, on a CPU's graph. The last test checks it.
OFFICIAL_PRIMITIVES = 1885


@pytest.fixture
def decoder(request):
    """With DFlash 2, unless the test names another drafter's folder."""
    with real_decoder(getattr(request, "param", DFLASH)) as decoder:
        yield decoder


def bytes_read(graph):
    """Of weights, caches and states, once for each operation that reads them."""

    def size(array):
        return math.prod(array[1]) * array[2].size

    produced = {output[0] for event in graph for output in event["outputs"]}
    resident = {a[0]: size(a) for event in graph for a in event["inputs"] if a[0] not in produced}
    total = 0
    for event in graph:
        # A kernel's unused slots repeat an input, which it reads no more for that.
        sizes = [resident.get(name, 0) for name in dict.fromkeys(a[0] for a in event["inputs"])]
        if event["name"] in VIEWS:
            resident |= {output[0]: min(sizes[0], size(output)) for output in event["outputs"]}
        else:
            total += (
                min(sizes[0], size(event["outputs"][0]))
                if event["name"] == "Gather"
                else sum(sizes)
            )
    return total


def weight_reads(graph):
    """How often each quantized matrix is multiplied."""
    products = (event for event in graph if event["name"] == "QuantizedMatmul")
    by_matrix = Counter(event["inputs"][1][:2] for event in products)
    return sorted((shape, count) for (_, shape), count in by_matrix.items())


def walked(decoder, sequence, depth=7):
    (lattice,) = decoder.proposer.draft(
        [DraftRequest(sequence.prefix.states[decoder.proposer], 1, depth)]
    )
    return walk([(1, lattice.drawn(None))], METAL)[0]


@pytest.mark.parametrize(
    ("decoder", "drafts", "most"),
    [(DFLASH, 7, 1.15), (MTP, 3, 1.25), (DSPARK, 8, 1.2)],
    indirect=["decoder"],
)
def test_a_cycle_reads_little_more_than_a_plain_step(decoder, drafts, most):
    plain, drafting = (sequence_at_context(decoder, block_size=size) for size in (1, 1 + drafts))
    kept = min(KEPT, drafts)

    def plain_step():
        decoder.verify([plain], [block := Block.of(1)])
        return block.logits

    def cycle():
        decoder.verify([drafting], [block := walked(decoder, drafting, drafts)])
        decoder.keep_anchors([drafting])
        drafting.prefix.keep(list(range(1, kept)), [1] * (kept - 1))
        drafting.prefix.close_block()
        return block.logits, caches_of(drafting.prefix).arrays

    step = bytes_read(trace_from_memory(plain_step, *owners(decoder, [plain])))
    ratio = bytes_read(trace_from_memory(cycle, *owners(decoder, [drafting]))) / step
    print(f"plain step {step / 1e9:.2f} GB; a cycle {ratio:.3f} of that")
    assert 14e9 < step < 16e9
    assert 1.1 < ratio <= most


def test_an_exact_pass_multiplies_and_reads_no_more_from_4_to_16_rows(decoder):
    sequence, target = sequence_at_context(decoder, block_size=1), decoder.target

    def graph(rows, exact):
        def verify():
            parents = binary_tree(rows)
            block = Rows(sequence.prefix.cache, mx.array([1] * rows), parents, 0, True, exact)
            (verified,) = target.verify([block])
            target.undo(block.cache)
            return verified.logits

        return trace_from_memory(verify, *owners(decoder, [sequence]))

    def multiplied(graph):
        return [event for event in graph if event["name"] == "QuantizedMatmul"]

    def shapes(graph):
        return [(event["inputs"][0][1], event["inputs"][1][1]) for event in multiplied(graph)]

    with as_on_metal():
        for rows in sized([4], soak=range(4, 17)):
            ordinary, exact = graph(rows, False), graph(rows, True)
            assert shapes(exact) == shapes(ordinary)
            assert bytes_read(multiplied(exact)) == bytes_read(multiplied(ordinary))
            assert dispatches(exact).total() <= dispatches(ordinary).total()
        step = graph(1, True)
        assert Counter(shapes(step)) == Counter(shapes(graph(4, False)))
        assert dispatches(step)["Pad"] == 0  # the pass is filled up once, and not each product
        assert len(shapes(graph(17, True))) == 2 * len(shapes(step))


def fused_on_metal(queries, keys, mask):
    """MLX 0.32.5's choice for heads of 256: the vector kernel, or `attention_split`."""
    rows, group = queries.shape[2], queries.shape[1] // keys.shape[1]
    if rows > 8:
        return False
    splits = not isinstance(mask, mx.array) and rows * group <= 128 and keys.shape[2] >= 128
    return rows * group <= 32 or splits


@pytest.mark.parametrize("way", ["kernel", "twin", "mlx"])
def test_attention_at_32k_is_never_left_unfused(decoder, monkeypatch, way):
    choice.choose_attention.side_effect = lambda *_: all_by(way)
    sequence = sequence_at_context(decoder, 32_768, block_size=1)
    cache, real, calls = sequence.prefix.cache, mx.fast.scaled_dot_product_attention, {}
    sizes = sized([2, 5, 6, 8, 9, 16, 32], soak=range(2, 33))

    def watched(queries, keys, values, mask, **options):
        calls[queries.shape[2], isinstance(mask, mx.array)] = fused_on_metal(queries, keys, mask)
        return real(queries, keys, values, mask=mask, **options)

    def passes():
        for rows in sizes:
            for parents in (None, [-1, *[0] * (rows - 1)]):
                decoder.target.verify([Rows(cache, mx.array([1] * rows), parents, may_undo=True)])
                decoder.target.undo(cache)
        return mx.array(0)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", watched)
    trace_from_memory(passes, *owners(decoder, [sequence]))
    by_mlx = {(n, True) for n in sizes if n > 5} | {(n, False) for n in sizes if n > 8}
    unfused = {size for size, is_fused in calls.items() if not is_fused}
    assert unfused == (by_mlx if way == "mlx" else set())
    assert bool(calls) == (way != "kernel")


@pytest.mark.parametrize(
    ("blocks", "exact"),
    [([[-1]], False), ([[-1, 0, 0, 1, 2], [-1]], False), ([[-1, 0, 1, 2]], True)],
    ids=str,
)
def test_an_8_bit_kv_at_32k_is_read_by_the_kernel_alone(decoder, blocks, exact):
    def kv_bytes_read():
        batch = [sequence_at_context(decoder, 32_768, kv_bits=8, block_size=1) for _ in blocks]
        rows = [
            Rows(sequence.prefix.cache, mx.array([1] * len(parents)), parents, exact=exact)
            for sequence, parents in zip(batch, blocks, strict=True)
        ]

        def cycle():
            logits = [each.logits for each in decoder.target.verify(rows)]
            decoder.target.keep({each.cache: paths_of(each.parents)[-1] for each in rows})
            return logits, [caches_of(sequence.prefix).arrays for sequence in batch]

        with as_on_metal():
            graph = trace_from_memory(cycle, *owners(decoder, batch))
        readers = Counter()
        for event in graph:
            if event["name"] not in VIEWS:
                for _, shape, dtype in {each for each in event["inputs"] if is_kv(each[1])}:
                    readers[event["name"]] += math.prod(shape) * dtype.size
        return readers

    def is_kv(shape):
        return any(32_768 <= size <= 32_768 + 96 for size in shape)

    packed, in_16_bits = kv_bytes_read(), len(blocks) * 16 * 2 * 4 * 32_768 * 256 * 2
    print(f"{packed.total() / in_16_bits:.3f} of the bytes")
    assert set(packed) == {"CustomKernel"}  # so there is no copy, and no score is written
    assert 0.5 < packed.total() / in_16_bits <= 0.55


@pytest.mark.parametrize(("parents", "path"), [(None, [0, 1, 2]), ([-1, 0, 0, 1, 2], [0, 2, 4])])
def test_one_primitive_keeps_a_recurrent_layers_rows(decoder, parents, path):
    sequence = sequence_at_context(decoder, block_size=1)
    cache, added = sequence.prefix.cache, Counter()

    def cycle():
        (verified,) = decoder.target.verify([Rows(cache, mx.array([1] * 5), parents)])
        decoder.target.keep({cache: path})
        states = [
            entry.state
            for entry in caches_of(sequence.prefix).entries
            if not hasattr(entry, "offset")
        ]
        added.update(primitives(verified.logits, states) - primitives(verified.logits))
        return mx.array(0)

    trace_from_memory(cycle, *owners(decoder, [sequence]))
    assert added == {"CustomKernel": 48}


def test_no_kv_buffer_is_named_when_work_is_started(decoder):
    teach_cheap_rows(decoder)
    batch = [sequence_at_context(decoder, **options) for options in (TREE, AUTO)]
    traced_cycle(decoder, batch, cycles=2)
    named = [leaf for call in mx.async_eval.mock_calls for _, leaf in tree_flatten(call.args)]
    shapes = {leaf.shape for leaf in named if isinstance(leaf, mx.array)}
    assert (1, 48, 128, 128) in shapes  # the recurrent states are started early
    assert not [shape for shape in shapes if len(shape) == 4 and shape[1] in (4, 8)]


def teach_cheap_rows(decoder):
    """Without timings, `auto` begins with plain steps."""
    sequence = sequence_at_context(decoder, block_size="auto")
    copies = decoder.drafting.copier.new_state().copies(1)
    for _ in range(9):
        plan = sequence.planner.plan([Claim(sequence.bidder, CONTEXT, 0, copies)])
        plan.choose([None])
        plan.learn([Block.of(1)], [[1]], None, 1.0)


WALK, TREE, AUTO = {"block_size": 8}, {"block_size": 8, "proposal": "tree"}, {"block_size": "auto"}


@pytest.mark.parametrize(("options", "waits"), [(WALK, 1), (TREE, 2), (AUTO, 2)])
@pytest.mark.parametrize("decoder", [DFLASH, MTP, DSPARK], indirect=True)
def test_the_hosts_waits_in_a_cycle(decoder, options, waits):
    teach_cheap_rows(decoder)
    sequence = sequence_at_context(decoder, **options)
    traced_cycle(decoder, [sequence])
    assert sequence.generated + sequence.refused > 2  # it verified drafts
    assert mx.eval.call_count == waits


def test_eight_sequences_read_the_weights_as_often_as_one_and_wait_twice(decoder):
    teach_cheap_rows(decoder)
    alone = weight_reads(traced_cycle(decoder, [sequence_at_context(decoder, **WALK)]))
    kinds = [WALK, TREE, AUTO, {"block_size": 1}, {"block_size": 3}, TREE, AUTO, WALK]
    batch = [sequence_at_context(decoder, **options) for options in kinds]
    assert weight_reads(traced_cycle(decoder, batch)) == alone
    assert mx.eval.call_count == 2
    # The drafter and the target share the head, and nothing else is read twice.
    assert [shape for shape, count in alone if count > 1] == [(248_320, 640)]
    assert len(alone) > 64 * 7
    assert sum(sequence.generated + sequence.refused > 2 for sequence in batch) >= 5


@pytest.mark.parametrize("temp", [0.0, 0.7])
def test_the_dispatches_of_a_cycle(decoder, monkeypatch, temp):
    def keep_last_rows(paths, keep=decoder.target.keep):
        """The dearest case, in which every sequence's kept rows are out of place."""
        parts = {cache: decoder.target._open[cache].part for cache in paths}
        keep({cache: own.sight.forest.paths[own.place][-1] for cache, own in parts.items()})

    def count(sequences, **options):
        samplers = [make_sampler(temp, top_k=20, top_p=0.8, seed=seed) for seed in range(sequences)]
        batch = [
            sequence_at_context(decoder, sampler=each, exact=False, **options) for each in samplers
        ]
        return dispatches(traced_cycle(decoder, batch, look_ahead=False))

    monkeypatch.setattr(decoder.target, "keep", keep_last_rows)
    with as_on_metal():
        plain, plain_batch = (count(sequences, block_size=1) for sequences in (1, 8))
        one, eight = (count(sequences, **TREE) for sequences in (1, 8))
    print(*(each.total() for each in (plain, plain_batch, one, eight)), one, eight - one, sep="\n")
    assert 1500 < plain.total() < 1800
    assert one["SliceUpdate"] > 4 * 16  # rows were moved
    assert one.total() <= 1.05 * plain.total()
    assert plain_batch.total() <= plain.total()
    assert eight.total() <= 1.5 * one.total()


def test_the_drafter_has_half_the_official_primitives_at_most(decoder):
    sequence = sequence_at_context(decoder, **WALK)
    graph = trace_from_memory(
        lambda: walked(decoder, sequence).drafts, *owners(decoder, [sequence])
    )
    names = [event["name"] for event in graph]
    print(f"{len(names)} primitives")
    assert names.count("CustomKernel") == 5 * 4 + 4
    assert len(names) <= OFFICIAL_PRIMITIVES / 2


@pytest.mark.skipif(find_spec("dflash") is None, reason="z-lab's dflash package is not installed")
@pytest.mark.skipif(
    mx.metal.is_available(), reason="Metal fuses norms and attention: another count"
)
def test_the_official_count(decoder):
    from dflash import model_mlx

    official = with_our_weights(model_mlx, decoder.drafter).bind(decoder.model)
    cache, block = official.make_cache(), mx.array([[1] * 8])
    official.propose(block, mx.zeros((1, CONTEXT, 25600), mx.bfloat16), cache, 0.0, 1)
    features = [mx.zeros((1, KEPT, 25600), mx.bfloat16)]
    graph = trace_from_memory(
        lambda: official.propose(block, features[0], cache, 0.0, 1)[0], official, cache, features
    )
    assert len(graph) == OFFICIAL_PRIMITIVES
