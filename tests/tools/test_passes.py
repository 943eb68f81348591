"""The benchmark's table of verify passes."""

import json
from unittest.mock import patch

import mlx.core as mx
import pytest
from mlx_lm.models.cache import RotatingKVCache

from dflash2_mlx.target.block import Rows
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.target import Target
from dflash2_mlx.tools.bench import benchmark, passes
from tests.support.caches import caches_in
from tests.support.tiny import CACHE_KINDS, tiny_target

pytestmark = pytest.mark.usefixtures("probed_once")


@pytest.fixture(autouse=True)
def few_sizes(monkeypatch):
    monkeypatch.setattr(passes, "_ROWS", (1, 4))


@pytest.mark.parametrize("family", CACHE_KINDS)
@pytest.mark.parametrize("context", [1, 2, 300])
def test_a_filled_cache_stands_at_its_context(family, context):
    target = Target(tiny_target(family))
    target.fill_with_noise(handle := target.new(CacheOptions()), context)
    cache = caches_in(target, handle)
    assert {getattr(entry, "offset", context) for entry in cache.entries} == {context}
    sliding = [entry for entry in cache.entries if isinstance(entry, RotatingKVCache)]
    assert context < 300 or all(entry.keys.shape[2] < 2 * entry.max_size for entry in sliding)
    (verified,) = target.verify([Rows(handle, mx.array([1, 2]))])
    assert mx.isfinite(verified.logits).all()


def test_each_cost_is_of_the_block_that_it_names():
    target, seen = Target(tiny_target()), []
    assert target.verdicts.takes_trees

    def verify(blocks, **options):
        ((cache, tokens, parents, *_),) = blocks
        seen.append((caches_in(target, cache).length // 100, len(tokens), parents))
        return Target.verify(target, blocks, **options)

    with patch.object(target, "verify", verify):
        costs = passes.pass_costs(target, 300, repeats=2)
    assert [(cost.shape, cost.rows) for cost in costs] == [("chain", 1), ("chain", 4), ("tree", 4)]
    assert seen == [(3, 1, None), (3, 4, None), (3, 4, [-1, 0, 0, 1])] * 3


def test_the_command_needs_no_drafter_and_stays_within_the_model(dflash2, target_folder, tmp_path):
    flags = ["--passes", 50, 9000, 20_000, "--repeats", 1, "--json", tmp_path / "out.json"]
    code, out, err = dflash2("bench", "--model", target_folder, *flags)
    assert code == 0
    assert all(part in out for part in ("verify pass, ms", "4 rows", "tree", "8,000"))
    assert "after 8,000 tokens at most" in err
    saved = json.loads((tmp_path / "out.json").read_text())["passes"]
    assert [cost["context"] for cost in saved] == [50] * 3 + [8000] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--passes", 0], "--passes must be"),
        (["--passes", "--server"], "--server has no use with --passes"),
        (["--passes", "--context", 9], "--context has no use with --passes"),
    ],
)
def test_a_bad_flag(dflash2, flags, message):
    code, _, err = dflash2("bench", *flags)
    assert (code, message in err) == (1, True)


def test_an_unknown_cache_is_refused(dflash2, target_folder, monkeypatch):
    monkeypatch.setattr(benchmark, "can_fill_with_noise", lambda model: False)
    code, _, err = dflash2("bench", "--model", target_folder, "--passes")
    assert (code, "Use --context" in err) == (1, True)
