"""MTP and DSpark draft after an image too."""

import pytest

from dflash2_mlx import stream_generate
from tests.support.tiny import OTHER_KINDS, tiny_of_kind

from .seeing import FILES
from .test_reference import REPLY, TEXT, assert_recorded


@pytest.mark.parametrize("planned", [{"block_size": 4}, {"block_size": 9, "proposal": "tree"}])
@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_the_recorded_reply(reference, cases, kind, planned):
    drafter = tiny_of_kind(kind, vocab_size=128)
    options = {"images": FILES, "prefill_step_size": 7} | planned
    got = list(stream_generate(*reference, TEXT, REPLY, drafter, **options))
    assert_recorded(cases, [each.token for each in got], [each.logprobs for each in got])
