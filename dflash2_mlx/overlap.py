"""How far two texts, or two lists of tokens, begin alike."""

from collections.abc import Sequence


def common_length(a: Sequence, b: Sequence) -> int:
    """The length of their common beginning, found by halving, as slices compare at C's speed."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low
