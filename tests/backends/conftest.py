import pytest


@pytest.fixture
def card(monkeypatch):
    """Makes device=cuda a stand-in, which is returned."""
    return pytest.importorskip("tests.backends.stand_ins").install(monkeypatch)
