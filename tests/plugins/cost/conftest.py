import pytest

from tests.plugins.cost.rig import Pool


@pytest.fixture(autouse=True)
def no_observer_fails(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call")] == []


@pytest.fixture
def pool():
    return Pool()
