"""The short and the long version of a check. DFLASH2_SOAK chooses the long one."""

import os
from itertools import cycle, islice, product

import pytest

SOAK = bool(os.environ.get("DFLASH2_SOAK"))


def sized(short, *, soak):
    return soak if SOAK else short


def combinations(**values):
    """Parametrizes a test so that each value occurs, and in a soak run each combination."""
    lists = values.values()
    each_value = islice(zip(*map(cycle, lists), strict=True), max(map(len, lists)))
    return pytest.mark.parametrize(tuple(values), list(sized(each_value, soak=product(*lists))))
