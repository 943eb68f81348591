"""A whole generation through the shipped kernels."""

from collections import Counter

import pytest

from dflash2_mlx import make_sampler, stream_generate
from dflash2_mlx.decoding import pair
from dflash2_mlx.kernels.choice import METAL, TWINS
from tests.metal_on_cpu import kernels_on_cpu
from tests.support.tiny import random_prompt, tiny_drafter, tiny_target, tiny_tokenizer


@pytest.mark.parametrize("temp", [0.0, 4.0])
def test_the_kernels_draft_what_their_twins_draft(monkeypatch, temp):
    model, drafter, prompt = tiny_target("qwen3_5"), tiny_drafter(), random_prompt(20)
    options = {"sampler": make_sampler(temp, seed=0), "max_tokens": 20, "draft_model": drafter}
    options["block_size"] = 4

    def run(kernels):
        paths = []

        def walk(*args):
            path, q = kernels.walk(*args)
            paths.append(path.tolist())
            return path, q

        watched = type(kernels)(**vars(kernels) | {"walk": walk})
        monkeypatch.setattr(pair, "choose_kernels", lambda _: watched)
        reply = stream_generate(model, tiny_tokenizer(), prompt, **options)
        return [(response.token, response.from_draft) for response in reply], paths

    expected = run(TWINS)
    with kernels_on_cpu() as launches:
        assert run(METAL) == expected
    cycles = len(expected[1])
    # Two layers of two sublayers of two sides; the selector's four dispatches.
    ours = Counter(name for name in launches if name.startswith("dflash2_"))
    assert {name: count / cycles for name, count in ours.items()} == {
        "dflash2_convolution": 8,
        "dflash2_top_k": 2,
        "dflash2_pair_scores": 1,
        "dflash2_walk": 1,
    }
