"""Tokens to characters, and stop strings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm import tokenizer_utils
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from dflash2_mlx.chat.reading.format import reply_format
from dflash2_mlx.chat.reading.output import StopFilter

from .replies import encode, format_of, run

TEXT = " a , é\0 日本 🙂 \ufffd <think> \n "


def sentencepiece():
    names = ["▁", "a", "▁a", "é", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {name: index for index, name in enumerate(names)}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer_utils.TokenizerWrapper(PreTrainedTokenizerFast(tokenizer_object=core))


def assert_spells(tokenizer):
    reading, tokens = reply_format(tokenizer), tokenizer.encode(TEXT, add_special_tokens=False)
    assert run(reading.plain_reader(), tokens)["content"] == TEXT
    for cut in range(len(tokens)):
        assert TEXT.startswith(run(reading.plain_reader(), tokens[:cut], True)["content"])


def test_a_completion_is_exactly_what_sentencepiece_tokens_spell():
    assert_spells(sentencepiece())


def test_a_completion_is_exactly_what_the_small_targets_tokens_spell(small_target_folder):
    assert_spells(tokenizer_utils.load(small_target_folder))


def test_stray_bytes_and_unused_tokens_spell_nothing():
    tokens = [
        *encode("qwen", "日")[1:],
        10**6,
        *encode("qwen", "</think>é"),
        encode("qwen", "é")[0],
    ]
    assert run(format_of("qwen").plain_reader(), tokens)["content"] == "</think>é"


@pytest.mark.parametrize(("text", "expected"), [(" a ENx END b", " a ENx "), (" a EN", " a EN")])
def test_a_completion_ends_before_its_stop_string(text, expected):
    reader = format_of("plain").plain_reader(["END", ""])
    assert run(reader, encode("plain", text))["content"] == expected
    assert reader.stopped == (text != expected)


@given(st.lists(st.text("ab", max_size=5)), st.lists(st.text("ab", min_size=2, max_size=5)))
def test_stops_equal_a_search_after_every_character(pieces, stops):
    text = expected = "".join(pieces)
    for end in reversed(range(len(text) + 1)):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, ending))]
    stop_filter = StopFilter(stops)
    shown = "".join(stop_filter.feed(piece) for piece in pieces if not stop_filter.matched)
    assert shown + stop_filter.flush() == expected
