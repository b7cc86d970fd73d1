"""Penalised tables that are too wide for a Gram matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from linear_tools import assert_close, pinball_total, strain
from scipy import sparse
from sklearn.linear_model import ElasticNet, QuantileRegressor

import jaxfit
from jaxfit import ConvergenceWarning, Status, fit_linear, fit_path, losses
from jaxfit._kernels.choice import reference_of
from jaxfit.sklearn import RobustRegressor

slow = pytest.mark.slow
N, P, SQUARED = 500, 4200, losses.Squared()


def words(n, p, length=12):
    """Counts of words that are common or rare, beside a column of years; and a signal."""
    rng = np.random.default_rng(0)
    columns = ((p - 1) ** rng.random(n * length)).astype(np.int32)
    rows = np.arange(n, dtype=np.int32).repeat(length)
    counts = sparse.csr_array((np.ones(n * length), (rows, columns)), (n, p - 1))
    years = rng.integers(2000, 2020, n)
    signal = counts[:, :30] @ rng.normal(size=30) / 3 + (years - 2010) / 20
    return sparse.hstack([counts, sparse.csr_array(years[:, None])], "csr"), signal


X, SIGNAL = words(N, P)
RNG = np.random.default_rng(1)
Y, ONES = SIGNAL + RNG.standard_t(3, N) / 2, np.ones(N)
LABELS = 1.0 * (RNG.logistic(size=N) < SIGNAL)


@pytest.mark.parametrize("sigma", [None, pytest.param(np.linspace(3, 0.5, N), marks=slow)])
def test_the_elastic_net_is_that_of_scikit_learn(sigma):
    fit = fit_linear(X, Y, SQUARED, sigma=sigma, l1=4.0, l2=2.0)
    weights = ONES if sigma is None else sigma**-2
    peer = ElasticNet(3 / weights.sum(), l1_ratio=2 / 3, tol=1e-14, max_iter=10**5)
    peer.fit(X, Y, None if sigma is None else weights)
    assert fit.converged
    assert_close(fit.coef, peer.coef_, 1e-4)
    np.testing.assert_array_equal(fit.coef == 0, np.abs(peer.coef_) < 1e-9)


def test_a_wide_ridge_fit_has_no_errors_and_is_saved_whole(tmp_path):
    fit = fit_linear(X, Y, SQUARED, l2=1.0)
    centred = X.toarray() - X.mean(axis=0)
    assert_close(fit.coef, centred.T @ np.linalg.solve(centred @ centred.T + np.eye(N) / 2, Y))
    with pytest.warns(UserWarning, match="l1 or l2 biases"):
        assert np.isnan(fit.stderr).all()
    with pytest.raises(ValueError, match="4,201 coefficients has no covariance"):
        _ = fit.covariance
    jaxfit.save(fit, tmp_path / "model")
    np.testing.assert_array_equal(jaxfit.load(tmp_path / "model").predict(X), fit.predict(X))


def test_a_wide_table_needs_a_penalty():
    with pytest.raises(ValueError, match="limit is 4096 without a penalty"):
        fit_linear(X, Y, bounds=(0, None))


@slow
def test_huber_meets_the_conditions_of_optimality_within_bounds():
    weights = np.arange(N) % 3
    fit = fit_linear(X, Y, l1=1.0, bounds=(-0.1, 0.3), frequency=weights)
    assert fit.converged
    assert (fit.coef.min(), fit.coef.max()) == (np.float32(-0.1), np.float32(0.3))
    centred = X.toarray() - X.mean(axis=0)
    moved = fit._replace(_x_centres=fit._x_centres - np.float32([[1], [0]]) * X.mean(axis=0)[None])
    assert strain(moved, centred, Y, weights, 1.0, np.float32(-0.1), np.float32(0.3)) < 1e-4
    residuals = (Y - fit.predict(X)).repeat(weights)
    assert_close(fit.scale, np.median(np.abs(residuals)) / 0.6745, 0, 1e-3)


@slow
def test_a_dense_logistic_fit_is_optimal_unless_a_free_column_separates_the_classes():
    dense = X.toarray() - 2010 * (np.arange(P) == P - 1)
    fit = fit_linear(dense, LABELS, losses.Logistic(), l1=0.5)
    assert strain(fit, dense, LABELS, ONES, 0.5) < 1e-4
    dense[:, 0] = LABELS * (np.arange(N) < 20)
    with pytest.warns(ConvergenceWarning):
        fit = fit_linear(dense, LABELS, losses.Logistic(), l1=0.5, l1_weights=np.arange(P) > 0)
    assert fit.status == Status.UNBOUNDED


@slow
def test_a_quantile_fit_nears_the_optimum_of_the_linear_program():
    def objective(coef, predictions):
        return pinball_total(Y - predictions, 0.7) + np.abs(coef).sum()

    peer = QuantileRegressor(quantile=0.7, alpha=1 / N).fit(X, Y)
    least = objective(peer.coef_, peer.predict(X))
    for tol, excess in (None, 1e-3), (1e-5, 5e-5):
        fit = fit_linear(X, Y, losses.Quantile(0.7), l1=1.0, tol=tol)
        assert objective(fit.coef, fit.predict(X)) < least * (1 + excess)


@slow
def test_a_path_holds_the_single_fits():
    path = fit_path(X, Y, SQUARED, n_penalties=5, l2=1.0)
    assert not path.coef[0].any()
    assert_close(path.l1[0], 2 * np.abs((Y - Y.mean()) @ X).max(), 0, 1e-5)
    for l1, coef in zip(path.l1[1:], path.coef[1:], strict=True):
        assert_close(coef, fit_linear(X, Y, SQUARED, l1=float(l1), l2=1.0).coef)


@slow
def test_derivatives_match_differences():
    def outcome(numbers):
        fit = fit_linear(X, Y + numbers[2] * LABELS, l1=numbers[0], l2=numbers[1])
        return jnp.square(fit.predict(X) - SIGNAL).mean() + fit.scale

    with jax.enable_x64(True):
        at, both = np.array([1.0, 2.0, 0.0]), jax.jit(jax.value_and_grad(outcome))
        slopes = [(both(at + step)[0] - both(at - step)[0]) / 2e-5 for step in 1e-5 * np.eye(3)]
        assert_close(both(at)[1], slopes, 1e-5, 1e-3)
        assert np.isnan(both(np.zeros(3))[0]), "Without a penalty the fit is invalid."


def test_the_estimator_sets_aside_a_mistyped_year():
    spoilt = X.tolil()
    spoilt[7, -1] = 20150
    model = RobustRegressor("squared", method="screen", l2=1.0).fit(spoilt, Y)
    assert np.flatnonzero(model.outliers_).tolist() == [7]
    assert_close(model.coef_, fit_linear(X, Y, SQUARED, l2=1.0, frequency=np.arange(N) != 7).coef)


@slow
def test_memory_follows_the_entries_and_not_the_cells():
    # The dense table would take 80 GB, and its Gram matrix 40 GB.
    table, signal = words(200_000, 100_000, length=2)
    model = RobustRegressor("squared", l1=5.0, tol=1e-3).fit(table, signal)
    assert_close(model.predict(table), signal, 0.1)


def test_a_gpus_way_of_adding_a_rows_entries_gives_their_sum():
    fit = fit_linear(X, Y, SQUARED, l2=1.0)
    for rows in X, X[:1]:
        with reference_of("gpu"):
            found = fit.predict(rows)
        assert_close(found, rows @ np.float64(fit.coef) + float(fit.intercept))
