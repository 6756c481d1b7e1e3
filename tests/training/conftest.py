import pytest


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing costs more than a tiny run. Fixtures of a wider scope still draw theirs."""
    monkeypatch.setattr("specdec.training.trainer.plot_curves", lambda *_: None)
