"""Closing the reasoning for the model, in the real cycle."""

from functools import cache

import pytest

from dflash2_mlx import make_logits_processors, make_sampler
from dflash2_mlx.chat.reasoning import ReasoningRules
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.generation import start_alone
from dflash2_mlx.sampling.grammar import GrammarCompiler
from dflash2_mlx.target.options import CacheOptions
from tests.support.formats import family_tokenizer
from tests.support.scripted import PLANNED, Scripted
from tests.support.tiny import shallow_pair
from tests.support.writer import Writer

from .reading.replies import (
    REASONED,
    TOOLS,
    answer,
    calls,
    encode,
    format_of,
    prompt_of,
    qwen_call,
    reader_of,
    run,
)

each_family = pytest.mark.parametrize("family", REASONED)
PROMPT = list(range(40, 52))  # the rules go by the prompt's text, so its tokens can be few


@cache
def scripted():
    return Scripted(*shallow_pair("qwen3_5", vocab_size=272))


def grammar(family, schema):
    constraint = format_of(family).constraint(prompt_of(family), schema=schema)
    return GrammarCompiler(family_tokenizer(family), 272).compile(constraint)


def start(family, rules, **options):
    ends = frozenset(family_tokenizer(family).eos_token_ids)
    settings = Settings(**{"max_tokens": 200, "end_tokens": ends} | options)
    settings = rules.applied_to(settings, format_of(family), prompt_of(family), TOOLS)
    sequence = start_alone(scripted().decoder, PROMPT, settings, CacheOptions())
    scripted().decoder.read(sequence)
    return sequence


def finish(*batch, look_ahead=True):
    while live := [each for each in batch if not each.finish_reason]:
        scripted().decoder.step(live, look_ahead)
        assert not any(each.error for each in live)
    return [each.tokens[len(PROMPT) :] for each in batch]


def reply(family, script, rules, **options):
    writer = Writer(family_tokenizer(family), script, len(PROMPT))
    scripted().follow(PROMPT + writer.reply, skill=0.9)
    (tokens,) = finish(start(family, rules, block_size="auto", processors=[writer], **options))
    return run(reader_of(family), tokens[:-1])


def end_of(family):
    return family_tokenizer(family).eos_token


@each_family
@pytest.mark.parametrize("schema", [None, {"type": "integer"}])
def test_a_budget_closes_the_reasoning_between_characters(family, schema):
    script = answer(family, "12").replace("Hmm é.", "日本語" * 9)
    held_to = schema and grammar(family, schema)
    for budget in (0, 10, 11, 12):
        message = reply(family, script, ReasoningRules(budget), grammar=held_to)
        assert message["content"] == "12"
        assert budget - 2 <= len(message.get("reasoning_content", "").encode()) <= budget + 2


@each_family
def test_an_end_token_closes_the_reasoning_unless_that_is_turned_off(family):
    script = answer(family, "Six.").replace("é.", end_of(family))
    assert reply(family, script, ReasoningRules())["content"] == "Six."
    assert reply(family, script, ReasoningRules(99, closes_at_end_token=False))["content"] == ""


def test_so_it_does_under_a_grammar_and_after_a_quoted_marker():
    script = answer("qwen", "6").replace("é.", "`</think>` so<|im_end|>")
    message = reply("qwen", script, ReasoningRules(), grammar=grammar("qwen", {}))
    assert (message["reasoning_content"], message["content"]) == ("Hmm `</think>` so", "6")


def test_an_end_token_after_a_whole_call_ends_the_reply():
    script = f"So.\n{qwen_call('wait')}<|im_end|>\n</think>\n\nNo."
    message = reply("qwen", script, ReasoningRules())
    assert (calls(message), message["content"]) == ([("wait", {})], None)
    unfinished = script.replace("</function>\n</tool_call>", "")
    assert reply("qwen", unfinished, ReasoningRules())["content"] == "No."


def test_under_a_grammar_a_call_in_the_reasoning_does_not_end_the_reply():
    script = f"So.\n{qwen_call('wait')}<|im_end|>\n</think>\n\n6"
    message = reply("qwen", script, ReasoningRules(), grammar=grammar("qwen", {}))
    assert (calls(message), message["content"]) == ([], "6")


def test_only_the_first_end_token_closes_the_reasoning():
    closer = start("gpt-oss", ReasoningRules()).settings.steering()

    def reason():
        for token in encode("gpt-oss", "<|channel|>analysis<|message|>Hmm"):
            closer.advance(token, False)

    reason()
    closer.advance(closer.instead_of_end, True)
    while closer.forced is not None:
        closer.advance(closer.forced, False)
    reason()
    assert closer.instead_of_end is None


def test_a_model_that_reasons_again_is_made_to_answer():
    again = encode("gpt-oss", "<|channel|>analysis<|message|>")
    closer = start("gpt-oss", ReasoningRules(0)).settings.steering()
    forced = []
    for token in [*again, *again]:
        closer.advance(token, False)
        while (token := closer.forced) is not None:
            forced.append(token)
            closer.advance(token, False)
    following = "<|end|><|start|>assistant"
    assert forced == encode("gpt-oss", f"{following * 2}<|channel|>final<|message|>")


@pytest.mark.parametrize("rules", [ReasoningRules(9), ReasoningRules()], ids=["budget", "end"])
def test_drafts_batches_and_steps_that_start_early_change_nothing(rules):
    end, close = encode("qwen", "<|im_end|></think>")
    bias = {close: -100, end: 4 if rules.budget is None else -100}
    options = {
        "sampler": make_sampler(1.0, seed=5),
        "processors": make_logits_processors(bias),
        "max_tokens": 60,
    }
    scripted().follow()
    (expected,) = finish(start("qwen", rules, **options), look_ahead=False)
    assert 2 < expected.index(close) < len(expected) - 2
    assert finish(start("qwen", rules, **options)) == [expected]
    # The drafts go on past the place where the reasoning is closed.
    (free,) = finish(start("qwen", ReasoningRules(None, False), **options))
    scripted().follow(PROMPT + free, PROMPT + expected, skill=0.9)
    batch = [
        start("qwen", rules, **options, **planned) for planned in [{"block_size": 5}, *PLANNED]
    ]
    assert finish(*batch) == [expected] * len(batch)
    assert batch[0].acceptance_length > 1.3
