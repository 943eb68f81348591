import pytest

from .scripted import scripted_server


@pytest.fixture(scope="module")
def shared_scripted():
    with scripted_server() as server:
        yield server


@pytest.fixture
def scripted(shared_scripted):
    shared_scripted.engine.reset()
    return shared_scripted
