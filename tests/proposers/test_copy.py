"""The index of a context, and the copies that it gives."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash2_mlx.proposers.copy import CopyProposer


def index_of(tokens):
    index = CopyProposer().new_state()
    index.observe(tokens)
    return index


def continuation(index, anchor, count):
    """The length of the match, and the tokens that it gives."""
    copies, path = index.copies(anchor), ()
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
    *context, anchor = tokens
    grown = index_of([])
    for token in context:
        grown.observe([token])
    assert continuation(grown, anchor, 4) == continuation(index_of(context), anchor, 4) == expected


@given(*[st.lists(st.integers(0, 2), max_size=40)] * 3)
def test_a_saved_index_goes_its_own_way(shared, first, second):
    one = index_of(shared)
    other = one.copy()
    one.observe(first)
    other.observe(second)
    for index, text in [(one, shared + first), (other, shared + second)]:
        for anchor in range(3):
            assert continuation(index, anchor, 6) == continuation(index_of(text), anchor, 6)


def test_a_lookup_and_a_return_to_a_saved_point_hash_no_more_of_a_long_context():
    class Counted(int):
        hashes = 0

        def __hash__(self):
            Counted.hashes += 1
            return int(self)

    def hashes(length):
        text = [Counted(n % 4) for n in range(length)]
        index = index_of(text)
        saved = index.copy()
        index.observe(text[:20])
        Counted.hashes = 0
        assert continuation(saved, 0, 8)[1] == [1, 2, 3, 0] * 2
        return Counted.hashes

    assert 0 < hashes(400) == hashes(40_000)
