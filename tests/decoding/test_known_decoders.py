import gc
import weakref

import mlx.nn as nn
import pytest

from dflash2_mlx import stream_generate
from dflash2_mlx.decoding.known_decoders import decoder_for
from tests.support.scripted import assert_same_reply, plain_reply
from tests.support.tiny import randomize, tiny_drafter, tiny_target, tiny_tokenizer


@pytest.mark.parametrize("dropped", ["model", "drafter"])
def test_a_decoder_lasts_as_long_as_its_model_and_drafter(dropped):
    held = {"model": tiny_target(), "drafter": tiny_drafter()}
    list(stream_generate(held["model"], tiny_tokenizer(), [1], 3, held["drafter"]))
    decoder = weakref.ref(decoder_for(**held))
    assert decoder() is decoder_for(**held) is not decoder_for(held["model"], None)
    norm = weakref.ref(held[dropped].layers[0].input_layernorm.weight)
    del held[dropped]
    gc.collect()
    assert (decoder(), norm()) == (None, None)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: randomize(model, seed=5),
        lambda model: nn.quantize(model, bits=4),
        lambda model: setattr(model.layers[3].self_attn, "scale", 1.0),
    ],
    ids=["weights", "modules", "an attribute"],
)
def test_a_model_that_was_changed_is_seen_as_it_is_now(change):
    model, options = tiny_target("qwen3_5"), {"block_size": 4, "proposal": "tree"}
    arguments = (model, tiny_tokenizer(), [1, 2], 5, tiny_drafter())
    list(stream_generate(*arguments, **options))
    change(model)
    assert_same_reply(list(stream_generate(*arguments, **options)), plain_reply(model, [1, 2], 5))
