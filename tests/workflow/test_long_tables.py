"""On a long table the estimators sort only a sample and a tail, and choose as if by all rows."""

import numpy as np
import pytest

from jaxfit import losses
from jaxfit._auto.folds import dealt_splits
from jaxfit._auto.gross_errors import _flag_errors, _suits_huber
from jaxfit._data import samples
from jaxfit._data.dataset import Dataset
from jaxfit.sklearn import BoostingRegressor, RobustRegressor

N = 3 * samples.FEW_ROWS
ONES, ZEROS = np.ones(N), np.zeros(N)
NOISES = {
    "normal": lambda rng: rng.normal(size=N),
    "student": lambda rng: rng.standard_t(3, N),
    "skewed": lambda rng: rng.standard_t(3, N) + 3 * (rng.random(N) < 0.02),
    "lognormal": lambda rng: rng.lognormal(size=N),
    "rare events": lambda rng: 1.0 * (np.arange(N) % 100_000 == 1),
    "rare amounts": lambda rng: rng.lognormal(size=N) * (rng.random(N) < 0.01),
}


def by_all_rows(monkeypatch, function, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(samples, "FEW_ROWS", N)
        return function(*arguments)


@pytest.mark.parametrize("n_errors", [0, 1, 100, N // 20])
@pytest.mark.parametrize("noise", NOISES)
def test_the_same_rows_are_set_aside(rng, monkeypatch, noise, n_errors):
    y, counts = NOISES[noise](rng), rng.integers(0, 3, N) if n_errors == 100 else ONES
    y[rng.choice(N, n_errors, replace=False)] = 1e5 * rng.uniform(1, 1.5, n_errors)
    expected = by_all_rows(monkeypatch, _flag_errors, y, ZEROS, counts)
    np.testing.assert_array_equal(_flag_errors(y, ZEROS, counts), expected)
    if not noise.startswith("rare"):
        np.testing.assert_array_equal(expected, (y >= 1e5) & (counts > 0))


@pytest.mark.parametrize("noise", NOISES)
def test_the_same_loss_is_chosen(rng, monkeypatch, noise):
    rows = Dataset(np.empty((N, 1)), NOISES[noise](rng))
    expected = by_all_rows(monkeypatch, _suits_huber, rows, ZEROS)
    assert _suits_huber(rows, ZEROS) == expected == (noise == "student")


@pytest.mark.parametrize("share", [0.001, 0.5, 0.9, 0.9999])
@pytest.mark.parametrize("noise", ["student", "rare amounts"])
def test_a_selected_quantile_is_exact(rng, noise, share):
    values, counts = NOISES[noise](rng), rng.random(N) * (rng.random(N) < 0.7)
    expected = np.quantile(values, share, weights=counts, method="inverted_cdf")
    assert samples.select_quantile(values, counts, share) == expected


def test_folds_share_a_rare_class_and_follow_no_period(rng):
    y = np.arange(N) % 5
    y[rng.choice(N, 20, replace=False)] = 5
    for labels, spread in (y, 1), (1.0 * y, 20):
        rows = Dataset(np.empty((N, 1)), labels)
        splits = dealt_splits(rows, losses.Squared(), np.random.RandomState(0))
        shares = np.array([split.held for split in splits])
        np.testing.assert_array_equal(shares.sum(axis=0), 1)
        assert np.abs(shares[:, y == 5].sum(axis=1) - 4).max() <= spread
        np.testing.assert_allclose(shares[:, y == 0].mean(axis=1), 0.2, atol=0.01)


@pytest.mark.slow
def test_one_binning_serves_the_search_and_the_fit(rng):
    X = np.c_[rng.normal(size=(N, 2)) + 1e9, rng.integers(0, 300, N)]
    y = X[:, 0] + X[:, 2] % 2 + rng.normal(size=N)
    options = {"n_trees": 3, "categorical": [2]}
    chosen, given = (BoostingRegressor(loss, **options).fit(X, y) for loss in ("auto", "squared"))
    np.testing.assert_array_equal(chosen.predict(X), given.predict(X))
    y[1234] = 0
    model = BoostingRegressor(calibration_fraction=0.01, **options).fit(X, y)
    assert np.flatnonzero(model.outliers_).tolist() == [1234]
    assert isinstance(model.loss_, losses.Squared)


@pytest.mark.slow
def test_a_lone_mistyped_x_is_found(rng):
    y = (X := rng.normal(size=(N + 1, 3))).sum(axis=1) + rng.normal(size=N + 1)
    X[-1, 1] = 9999
    assert np.flatnonzero(RobustRegressor().fit(X, y).outliers_).tolist() == [N]
