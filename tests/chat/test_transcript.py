import pytest

from dflash2_mlx.chat.reading.format import reply_format
from dflash2_mlx.engine.conversation import Transcript
from tests.chat.histories import prompt, said, user
from tests.support.formats import family_tokenizer

REPLIES = {
    "qwen": "Let me see.\n</think>\n\nBecause.",
    "qwen3": "<think>\nLet me see.\n</think>\n\nBecause.",
    "muse": " to=self<|message|>Let me see.<|eom|><|start|>assistant to=user<|message|>Because.",
    "gpt-oss": "<|channel|>analysis<|message|>Let me see.<|end|>"
    "<|start|>assistant<|channel|>final<|message|>Because.",
}


def read(family, reply):
    tokenizer = family_tokenizer(family)
    transcript = Transcript(reply_format(tokenizer).reader(prompt(family, [user("Why?")]).text))
    tokens = tokenizer.encode(reply, add_special_tokens=False)
    return transcript, "".join(transcript.add(token, None) for token in tokens)


@pytest.mark.parametrize("family", REPLIES)
def test_every_family_reads_alike(family):
    transcript, shown = read(family, REPLIES[family])
    shown += transcript.add(family_tokenizer(family).eos_token_id, "stop")
    assert shown == "<think>\nLet me see.\n</think>\n\nBecause."
    assert transcript.message() == said("Because.", reasoning_content="Let me see.")


@pytest.mark.parametrize("family", ["qwen", "muse"])
def test_a_reply_stopped_early_renders_back_as_it_was_written(family):
    transcript, _ = read(family, REPLIES[family])
    again = prompt(family, [user("Why?"), transcript.message(), user("Sure?")]).text
    assert again.startswith(prompt(family, [user("Why?")]).text + REPLIES[family])
