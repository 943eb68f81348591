"""Trees from forecasts, copies from the context, and the calibration of both."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash2_mlx.decoding.calibration import CopyCalibration, LatticeCalibration
from dflash2_mlx.decoding.copying import ContextIndex
from dflash2_mlx.decoding.forecast import Calibrations, Forecast, HostLattice
from dflash2_mlx.decoding.tree import grow


def forecast(seed, context=(0,)):
    probabilities = np.random.default_rng(seed).dirichlet([0.5] * 3, (3, 3))
    lattice = HostLattice([[10, 11, 12], [20, 21, 22], [30, 31, 32]], probabilities)
    copies = ContextIndex().copies(list(context))
    return Forecast(Calibrations.fresh(), copies, lattice, 3), probabilities * 0.99


def paths_of(drafts):
    proposal = drafts.proposal(len(drafts.tokens))
    return [tuple(drafts.tokens[index] for index in path) for path in proposal.paths[1:]]


@given(st.integers(0, 99), st.integers(1, 39))
def test_a_tree_holds_the_likeliest_paths(seed, size):
    odds, p = forecast(seed)
    every = {(10 + a,): p[0, 0, a] for a in range(3)}
    for depth in (1, 2):
        for path, chance in [item for item in every.items() if len(item[0]) == depth]:
            for b in range(3):
                every[(*path, 10 * depth + 10 + b)] = chance * p[depth, path[-1] % 10, b]
    drafts = grow(odds, size, 99, True, 0.0)
    assert paths_of(drafts) == sorted(every, key=every.get, reverse=True)[:size]
    assert drafts.expected[-1] == pytest.approx(1 + sum(every[path] for path in paths_of(drafts)))


def test_a_chain_is_the_walk_and_stops_at_the_deepest_row():
    odds, p = forecast(0)
    first = p[0, 0].argmax()
    drafts = grow(odds, 9, 2, False, 0.0)
    assert drafts.tokens == [10 + first, 20 + p[1, first].argmax()]
    assert drafts.proposal(2).parents is None


def test_a_copy_is_a_branch_that_outlasts_the_lattice():
    odds, _ = forecast(0, [*range(100, 140), 11, 99, 98, 97, 96, 95, *range(100, 140)])
    paths = paths_of(grow(odds, 20, 6, True, 0.0))
    assert (11, 99, 98, 97, 96, 95) in paths
    assert len(set(paths)) == 20
    assert any(len(path) == 3 and path[1] != 99 for path in paths)


def test_a_path_of_the_lattice_joins_a_copy_that_the_anchor_does_not_start():
    walk = grow(forecast(0)[0], 3, 99, False, 0.0).tokens
    odds, _ = forecast(0, [7, *walk, 99, 98, 97, 8])
    assert grow(odds, 6, 99, False, 0.0).tokens == [*walk, 99, 98, 97]


def continuation(index, tokens, count):
    """The length of the match, and the tokens that it gives."""
    copies, path = index.copies(tokens), ()
    copy = first = copies.find(path)
    while copy and len(path) < count:
        path += (copy.token,)
        copy = copies.follow(copy, path)
    return first.matched if first else 0, list(path)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4], (0, [])),
        ([1, 2, 3, 4, 5, 6, 7, 2, 3], (2, [4, 5, 6, 7])),
        ([0, 1, 2, 3, 4, 5, 6, 7, 3, 4, 9, 0, 1, 2, 3, 4], (5, [5, 6, 7, 3])),
        ([9, 1, 2, 3, 1, 2], (2, [3, 1, 2, 3])),
    ],
)
def test_the_longest_and_latest_match_is_continued(tokens, expected):
    grown = ContextIndex()
    for end in range(1, len(tokens)):
        grown.copies(tokens[:end])
    assert continuation(grown, tokens, 4) == continuation(ContextIndex(), tokens, 4) == expected


def test_a_lookup_reads_no_more_of_a_long_context():
    class Counted(list):
        reads = 0

        def __getitem__(self, key):
            value = super().__getitem__(key)
            self.reads += len(value) if isinstance(key, slice) else 1
            return value

    def reads(length):
        index, tokens = ContextIndex(), Counted([1, 2, 3, 4] * (length // 4))
        continuation(index, tokens, 8)
        tokens.append(1)
        tokens.reads = 0
        continuation(index, tokens, 8)
        return tokens.reads

    assert 0 < reads(400) == reads(40_000)


def test_calibration_follows_what_happens():
    lattice, copy, stated = LatticeCalibration(), CopyCalibration(), np.array([0.8, 0.2])
    for right in [0, 1, 1, None] * 200:
        lattice.learn(stated, right)
        copy.learn(5, None, right == 0)
    assert lattice.chances(stated) == pytest.approx([0.25, 0.5], abs=0.08)
    assert copy.chance(5, None) == pytest.approx(0.25, abs=0.04)
    assert copy.chance(40, None) > 0.9
