import pytest
from boosting_tools import N, P, signal


@pytest.fixture
def X(rng):
    return rng.normal(size=(N, P))


@pytest.fixture
def y(rng, X):
    return signal(X) + 0.3 * rng.normal(size=N)


@pytest.fixture
def X_new(rng, y):
    return rng.normal(size=(N, P))


@pytest.fixture
def small_device(monkeypatch):
    monkeypatch.setattr("jaxfit._boosting.tables.device_bytes", lambda: 4 * 2**30)
