import pytest

from fuser_dsl import testing
from fuser_dsl.store.database import Store
from fuser_dsl.tuning import workers


@pytest.fixture(autouse=True)
def store(monkeypatch):
    """An empty one for each test. All share the same workers, which only fail when asked to."""
    monkeypatch.setattr(workers, "RUNNER", "tuner_support:FaultyRunner")
    with testing.isolated_cache():
        yield Store.current()
