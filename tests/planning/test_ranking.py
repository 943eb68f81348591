"""Trees from forecasts, copies as their branches, and the calibration of both."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash2_mlx.planning.calibration import Calibration
from dflash2_mlx.planning.forecast import Forecast, Node
from dflash2_mlx.planning.ranking import Ranking, rank
from dflash2_mlx.proposers.lattice import HostLattice

from .replies import copies_after


def lattice(seed):
    probabilities = np.random.default_rng(seed).dirichlet([0.5] * 3, (3, 3))
    return HostLattice([[10, 11, 12], [20, 21, 22], [30, 31, 32]], probabilities)


def forecast(seed, text=(0,)):
    return Forecast(Calibration(), copies_after(text), lattice(seed))


def paths_of(ranking):
    paths = [()]
    for token, parent in zip(ranking.tokens, ranking.parents, strict=True):
        paths.append((*paths[parent], token))
    return paths[1:]


@given(st.integers(0, 99), st.integers(1, 39), st.sampled_from([0.0, 0.05]))
def test_a_tree_holds_the_likeliest_paths(seed, size, least):
    p = lattice(seed).probabilities * Calibration().trust
    every = {(10 + a,): p[0, 0, a] for a in range(3)}
    for depth in (1, 2):
        for path, chance in [item for item in every.items() if len(item[0]) == depth]:
            for b in range(3):
                every[(*path, 10 * depth + 10 + b)] = chance * p[depth, path[-1] % 10, b]
    best = [path for path in sorted(every, key=every.get, reverse=True) if every[path] >= least]
    ranking = rank(forecast(seed), size, 99, True, least)
    assert paths_of(ranking) == best[:size]
    assert ranking.chances == pytest.approx([every[path] for path in best[:size]])


def test_a_chain_is_the_walk_and_stops_at_the_deepest_row():
    p = lattice(0).probabilities
    first = p[0, 0].argmax()
    block = rank(forecast(0), 9, 2, False).as_block(0)
    assert (block.drafts.tolist(), block.parents) == ([10 + first, 20 + p[1, first].argmax()], None)


def test_the_best_drafts_of_a_tree_are_a_chain_until_they_fork():
    ranking = rank(forecast(0), 12, 99, True)
    chain = ranking.chain_length
    assert ranking.best(chain).as_block(0).parents is None
    assert ranking.best(chain + 1).as_block(0).parents == (
        -1,
        *range(chain),
        ranking.parents[chain],
    )
    assert ranking.parents[chain] < chain


def test_a_copy_is_a_branch_that_outlasts_the_lattice():
    text = [*range(100, 140), 11, 99, 98, 97, 96, 95, *range(100, 140)]
    paths = paths_of(rank(forecast(0, text), 20, 6, True))
    assert (11, 99, 98, 97, 96, 95) in paths
    assert len(set(paths)) == 20
    assert any(len(path) == 3 and path[1] != 99 for path in paths)


def test_a_path_of_the_lattice_joins_a_copy_that_the_anchor_does_not_start():
    walk = rank(forecast(0), 3, 99, False).tokens
    assert rank(forecast(0, [7, *walk, 99, 98, 97, 8]), 6, 99, False).tokens == [*walk, 99, 98, 97]


def test_calibration_follows_what_happens():
    calibration, stated = Calibration(), HostLattice([[1, 2]], np.array([[[0.8, 0.2]]]))
    copies = copies_after([5, 6, 7, 8, 9, 1, 0, 5, 6, 7, 8, 9])

    def chance_of_one(*sources):
        return Forecast(calibration, *sources).successors(Node(), 1.0, 0.0)[1][0]

    for token in [1, 2, 2, 3] * 200:
        Forecast(calibration, None, stated).learn(Node(), token)
        Forecast(calibration, copies).learn(Node(), token)
    assert chance_of_one(None, stated) == pytest.approx(0.25, abs=0.04)
    assert chance_of_one(copies) == pytest.approx(0.25, abs=0.04)
    assert calibration.copy_chance(40, None) > 0.9


def test_a_copy_is_likelier_the_longer_its_match_and_the_more_the_drafter_agrees():
    chance = Calibration().copy_chance
    assert chance(2, None) < chance(8, None) < chance(64, None) < 1
    assert 0 < chance(8, 0.0) < chance(8, None) < chance(8, 0.9)


def test_what_another_depth_would_have_given():
    # A chain of two with a leaf at each depth, and a copy below the first leaf.
    parents, chances = [0, 1, 0, 1, 3], [0.8, 0.64, 0.15, 0.1, 0.05]
    ranking = Ranking([0] * 5, parents, chances, [False] * 4 + [True])
    one, two, four = ranking.chances_by_depth(2, [1, 2, 4])
    assert (one, two) == ([0.8, 0.15, 0.05], chances)
    np.testing.assert_allclose(four, [0.8, 0.64, 0.8**3, 0.8**4, 0.15, 0.1, 0.05])
    assert ranking.chances_by_depth(2, [2]) == [two]
