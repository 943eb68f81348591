import pytest

from dflash2_mlx.kernels import attention_routes, choice
from tests.metal_on_cpu import kernels_on_cpu


@pytest.fixture
def launched():
    """Makes kernels runnable; lists the name of each one launched."""
    with kernels_on_cpu() as names:
        yield names


@pytest.fixture(autouse=True)
def nothing_is_chosen_yet():
    """Each test makes its own choices, and leaves none to a later one."""
    _forget_choices()
    yield
    _forget_choices()


def _forget_choices():
    checks = choice._checked_kernels, choice._checked_tree_delta, choice._checked_keep_rows
    for check in (*checks, attention_routes._checked_routes):
        check.cache_clear()
