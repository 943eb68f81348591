import pytest

from tests.metal_on_cpu import kernels_on_cpu


@pytest.fixture
def launched():
    """Makes kernels runnable; lists the name of each one launched."""
    with kernels_on_cpu() as names:
        yield names
