from itertools import islice

import pytest

from dflash2_mlx import load_drafter, stream_generate
from dflash2_mlx.chat.template import ChatTemplate
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.engine.conversation import Conversation
from dflash2_mlx.loading import pairing
from dflash2_mlx.target.options import CacheOptions
from tests.support.scripted import assert_same_reply, plain_reply
from tests.support.soak import combinations
from tests.support.tiny import CACHE_KINDS, tiny_drafter, tiny_target, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("probed_once")


def converse(model, template, drafter, block_size=8):
    settings = Settings(
        block_size, max_tokens=20, end_tokens=frozenset(template.tokenizer.eos_token_ids)
    )
    return Conversation(Decoder(model, drafter), template, settings, CacheOptions())


def last_prompt(conversation, template):
    return template.prompt(conversation.messages[:-1]).tokens


@combinations(
    family=CACHE_KINDS,
    variables=[{}, {"preserve_thinking": False}, {"enable_thinking": False}],
    block_size=["auto", 8],
)
def test_each_turn_equals_a_cold_one_and_reads_only_its_end(family, variables, block_size):
    model, template = tiny_target(family), ChatTemplate(tiny_tokenizer(), variables)
    conversation, earlier = converse(model, template, tiny_drafter(), block_size), 0
    for text, taken in [("one", 20), ("two", 3), ("three", 20)]:
        reply = conversation.reply(text)
        got = list(islice(reply, taken))
        reply.close()
        prompt = last_prompt(conversation, template)
        assert_same_reply(got, plain_reply(model, prompt, taken))
        assert got[0].prompt_tokens <= len(prompt) - earlier
        earlier = template.prompt(conversation.messages[:-1]).save_points[-1]


def test_the_drafter_remembers_earlier_turns(small_target):
    model, tokenizer = small_target
    template, drafter = ChatTemplate(tokenizer), load_drafter(pairing.SMALL_DRAFTER)
    conversation = converse(model, template, drafter)
    list(conversation.reply("Write a Python function that adds two numbers."))
    warm = list(conversation.reply("Again, please."))
    cold = list(
        stream_generate(
            model, tokenizer, last_prompt(conversation, template), 20, drafter, block_size=8
        )
    )
    assert [(r.token, r.cycles) for r in warm] == [(r.token, r.cycles) for r in cold]
    assert warm[0].prompt_tokens < 20


def test_the_history_holds_what_was_shown():
    conversation = converse(tiny_target(), ChatTemplate(tiny_tokenizer()), tiny_drafter())
    shown = "".join(response.text for response in conversation.reply("Why?"))
    reasoning = conversation.messages[-1]["reasoning_content"]
    assert shown == f"<think>\n{reasoning}\n</think>\n\n"
