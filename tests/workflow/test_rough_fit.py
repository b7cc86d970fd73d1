"""The rough booster that clears most tables of gross errors, and calls for the real one if not."""

import numpy as np
import pytest
from scipy import sparse

from jaxfit._auto import gross_errors
from jaxfit._auto.predictions import point_predictions
from jaxfit._auto.rough_fit import rough_fit
from jaxfit._data.dataset import Dataset

N = 600
X = np.random.default_rng(0).normal(size=(N, 3))
OPTIONS = {"categorical": [], "max_bins": 256, "mesh": None}


def roughly(table, y, categorical=(), max_bins=256, **rest):
    model = rough_fit(Dataset(table, y, **rest), categorical, max_bins)
    return None if model is None else point_predictions(model, table)


def test_it_takes_hubers_reweighted_steps(dtype, rng):
    """With one column of two values, every tree has those two leaves."""
    side, counts = np.arange(N) % 2, rng.integers(0, 3, N).astype(float)
    y = 1e9 + np.where(counts > 0, 50 * side + rng.standard_t(2, N), np.nan)
    sides, targets = np.repeat(side, counts.astype(int)), np.repeat(y, counts.astype(int))
    expected = np.full(2, np.quantile(targets, 0.5, method="inverted_cdf"))
    for _ in range(40):
        residuals = targets - expected[sides]
        with np.errstate(divide="ignore"):
            shares = np.minimum(1, 1.345 * np.median(abs(residuals)) / 0.67449 / abs(residuals))
        means = np.bincount(sides, shares * residuals) / np.bincount(sides, shares)
        expected += 0.3 * means * np.bincount(sides) / (np.bincount(sides) + 3)
    found = roughly(1.0 * side[:, None], y, frequency=counts)
    np.testing.assert_allclose(found - 1e9, expected[side] - 1e9, atol=1e-4)


@pytest.mark.parametrize("unit", [1, 1e-25, 1e25])
def test_it_follows_the_bulk_of_the_rows_in_any_units(rng, unit):
    is_bad = np.arange(N) % 10 == 0
    y = np.where(is_bad, 1e9, 3 * X[:, 0] + 0.3 * rng.normal(size=N))
    assert np.median(abs(roughly(X, unit * y) / unit - 3 * X[:, 0])) < 0.25


@pytest.mark.slow
def test_a_sparse_table_is_fitted_like_a_dense_one(rng):
    table, y = X * (X > 0), X[:, 0] + rng.normal(size=N)
    np.testing.assert_allclose(roughly(sparse.csr_array(table), y), roughly(table, y), atol=1e-5)


@pytest.mark.slow
def test_it_declines_if_the_levels_that_it_merges_matter(rng):
    levels, noise = np.arange(N) % 150, rng.normal(size=N)
    table, effects = np.c_[X, levels], 9 * rng.normal(size=150)
    assert roughly(table, noise, [3], max_bins=16) is not None
    assert roughly(table, noise + effects[levels], [3], max_bins=16) is None


@pytest.mark.filterwarnings("ignore:.* rows were set aside")
@pytest.mark.parametrize("where", ["nowhere", "training", "validation"])
def test_the_booster_is_fitted_only_if_there_may_be_errors(rng, monkeypatch, where):
    def fit_boosting(*arguments, **options):
        raise LookupError

    monkeypatch.setattr(gross_errors, "fit_boosting", fit_boosting)
    table = np.sign(X)
    rows = {name: Dataset(table, 100 * table[:, 0] + rng.normal(size=N)) for name in ("t", "v")}
    if where == "nowhere":
        assert not gross_errors.screen_targets(*rows.values(), **OPTIONS).outliers.any()
        return
    # These lie within the range of the other labels, so only their residuals give them away.
    rows[where[0]].y[:12] = 0
    with pytest.raises(LookupError):
        gross_errors.screen_targets(*rows.values(), **OPTIONS)
