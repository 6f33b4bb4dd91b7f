import pytest

from trialhead._core import retries


@pytest.fixture(autouse=True)
def _retries_do_not_pause(monkeypatch):
    """A seeded schedule must not depend on the clock."""
    monkeypatch.setattr(retries, "FIRST_PAUSE_S", 0.0)
