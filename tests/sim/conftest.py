import pytest

from siftline_sim import engine


@pytest.fixture
def few_batches(monkeypatch):
    """The stream comes in 12 batches, where a real run takes 200."""
    monkeypatch.setattr(engine, "_TICKS", 12)
