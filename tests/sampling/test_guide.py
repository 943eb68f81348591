import json
import math
from functools import cache
from unittest.mock import Mock

import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx import DFlashError, make_logits_processors, make_sampler, stream_generate
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.generation import start_alone
from dflash2_mlx.sampling.grammar import Constraint, Gate, GrammarCompiler
from dflash2_mlx.sampling.guide import Guide
from dflash2_mlx.target.block import Block
from dflash2_mlx.target.options import CacheOptions
from tests.support.scripted import PLANNED, Scripted, tokens_of
from tests.support.soak import combinations, sized
from tests.support.tiny import VOCAB, random_prompt, shallow_pair, tiny_tokenizer

END, THINK_END = 257, 259
TOKENIZER, PROMPT = tiny_tokenizer([END]), random_prompt(12)
COMPILER = GrammarCompiler(TOKENIZER, VOCAB)
RECORD = r'start: "{\"name\": \"" /[a-z]{8,12}/ "\", \"sizes\": [" /[1-9](, [1-9]){3,5}/ "]}"'


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


@cache
def pair():
    return shallow_pair("qwen3_5")


def model():
    return pair()[0]


@cache
def scripted():
    return Scripted(*pair())


def generate(constraint, reply=(), **options):
    """The drafts follow `reply`, and are useless without one."""
    scripted().follow([*PROMPT, *reply], skill=0.8)
    decoder, grammar = scripted().decoder, COMPILER.compile(constraint)
    settings = Settings(max_tokens=90, end_tokens=frozenset([END]), grammar=grammar, **options)
    sequence = start_alone(decoder, PROMPT, settings, CacheOptions())
    decoder.read(sequence)
    while not sequence.finish_reason:
        decoder.step([sequence])
        assert sequence.error is None
    return sequence


@cache
def token_by_token(constraint, sampler):
    """The obvious way: a processor that masks one step at a time."""
    matcher = COMPILER.compile(constraint).matcher

    def mask(tokens, logits):
        reply = tokens.tolist()[len(PROMPT) :]
        if constraint.gate:
            gate = constraint.gate.token
            if gate not in reply:
                return mx.where(mx.arange(VOCAB) == END, -mx.inf, logits)
            reply = reply[reply.index(gate) + 1 :]
        matcher.reset()
        assert matcher.consume_tokens(reply)
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:VOCAB] > 0
        return mx.where(mx.array(allowed), logits, -mx.inf)

    options = {"sampler": sampler, "logits_processors": [mask]}
    return tokens_of(stream_generate(model(), TOKENIZER, PROMPT, 90, **options))


@pytest.mark.parametrize("gated", [False, True])
@combinations(
    sampler=[None, make_sampler(1.0, top_k=20, seed=3)],
    planned=[{"block_size": 1}, {"block_size": 5}, *PLANNED[::2]],
)
def test_speculating_equals_masking_token_by_token(sampler, gated, planned):
    free = tokens_of(stream_generate(model(), TOKENIZER, PROMPT, 14, sampler=sampler))
    constraint = Constraint(RECORD, Gate(free[-1]) if gated else None)
    expected = token_by_token(constraint, sampler)
    sequence = generate(constraint, expected, sampler=sampler, **planned)
    assert sequence.tokens[len(PROMPT) :] == expected
    answer = expected[free.index(free[-1]) + 1 if gated else 0 : -1]
    assert json.loads(TOKENIZER.decode(answer)).keys() == {"name", "sizes"}
    assert (sequence.acceptance_length > 1.3) == (planned["block_size"] != 1)


def test_forced_tokens_fill_blocks_that_a_useless_drafter_cannot():
    sequence = generate(Constraint(f'start: "{"forced " * 7}"'), block_size=8)
    assert (sequence.generated, sequence.cycles) == (50, 7)


def test_a_reply_cannot_end_before_its_grammar_starts():
    eager = make_logits_processors({END: 100, THINK_END: 50})
    sequence = generate(Constraint('start: "a"', Gate(THINK_END)), block_size=4, processors=eager)
    assert sequence.tokens[len(PROMPT) :] == [THINK_END, *encode("a"), END]


def revised(lark, paths, most=8, deepest=8, gate=None):
    guide = Guide(COMPILER.compile(Constraint(lark, gate)), frozenset([END]))
    block = Block.of_paths(0, [tuple(encode(path)) for path in ["", *paths]])
    block = guide.revise(block, most, deepest)
    tokens = block.drafts.tolist()
    return [TOKENIZER.decode([tokens[index] for index in path]) for path in block.paths[1:]]


def test_forbidden_drafts_go_and_forced_ones_take_their_rows():
    lark = 'start: ("a" | "bcd") /[0-9]+/'
    assert revised(lark, ["a", "x", "x1", "a1", "ax"]) == ["a", "a1"]
    assert revised(lark, ["b", "bx", "bx1", "a"]) == ["b", "bc", "bcd", "a"]
    assert revised(lark, ["b", "x"]) == ["b", "bc"]
    assert revised(lark, ["b", "x", "y"], deepest=1) == ["b"]
    assert revised('start: "abcdef"', [], most=4) == ["a", "ab", "abc", "abcd"]


def test_the_grammar_may_start_inside_a_block():
    paths = ["x", "x</think>", "x</think>y", "xy"]
    got = revised('start: "a" /[0-9]/', paths, gate=Gate(THINK_END))
    assert got == ["x", "x</think>", "x</think>a", "xy"]


def test_refused_drafts_leave_no_trace_in_later_masks(small_target):
    tokenizer = small_target[1]
    opening, key, colon, quote, comma = tokenizer.convert_tokens_to_ids(
        ['{"', "a", '":', 'Ġ"', '",']
    )
    any_object = Constraint('start: %json {"type": "object"}')
    guide = Guide(GrammarCompiler(tokenizer, len(tokenizer)).compile(any_object), frozenset())
    guide.commit([opening, key])
    guide.revise(Block.of(key, [colon, opening]), 8, 8)  # inside a nested key
    guide.commit([colon, quote])  # inside a value
    allowed = np.unpackbits(guide.revise(Block.of(quote), 8, 8).allowed[0], bitorder="little")
    assert (allowed[comma], allowed[colon]) == (True, False)


@pytest.mark.parametrize("schema", [{"type": "nothing"}, {"type": "array", "uniqueItems": True}])
def test_a_schema_that_cannot_be_enforced_is_refused(schema):
    with pytest.raises(DFlashError, match="cannot be enforced"):
        COMPILER.compile(Constraint(f"start: %json {json.dumps(schema)}"))


def test_masks_after_rollbacks_equal_those_of_a_fresh_matcher(small_target):
    tokenizer, rng = small_target[1], np.random.default_rng(0)
    any_object = Constraint('start: %json {"type": "object"}')
    grammar = GrammarCompiler(tokenizer, len(tokenizer)).compile(any_object)
    pieces = ['{"', "a", '":', 'Ġ"', '",', '"', "1", ",", "Ġ[", "]", "Ġ{", '"],', "},"]
    pool = tokenizer.convert_tokens_to_ids(pieces)
    guide, reply = Guide(grammar, frozenset()), []
    for _ in range(sized(40, soak=400)):
        paths = {(): None}
        for _ in range(60):
            parent = list(paths)[rng.integers(len(paths))]
            path = (*parent, int(rng.choice(pool)))
            fresh = grammar.matcher.deep_copy()
            if fresh.consume_tokens([*reply, *path]) and not fresh.is_accepting():
                paths[path] = None
        block = guide.revise(Block.of_paths(0, list(paths)), 16, 16)
        rows = [block.drafts[mx.array(path, mx.uint32)].tolist() for path in block.paths]
        for row, bits in zip(rows, block.allowed, strict=True):
            fresh = grammar.matcher.deep_copy()
            fresh.consume_tokens([*reply, *row])
            assert bits.tobytes() == fresh.compute_bitmask()[: len(bits)]
        kept = rows[rng.integers(len(rows))]
        guide.commit(kept)
        reply += kept


def test_a_cycle_copies_no_matcher_and_sends_a_bit_for_each_token():
    guide = Guide(COMPILER.compile(Constraint("start: /[a-z]+/")), frozenset([END]))
    guide._matcher = watched = Mock(wraps=guide._matcher)
    block = guide.revise(Block.of_paths(0, [tuple(encode(x)) for x in ("", "a", "b", "ab")]), 8, 8)
    assert watched.compute_bitmask.called and not watched.deep_copy.called
    assert block.allowed.nbytes == 4 * math.ceil(VOCAB / 8)
