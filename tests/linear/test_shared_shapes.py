"""Padding lets tables share programs, and changes no result."""

import jax
import numpy as np
import pytest
from linear_tools import assert_close, coefficients, errors, least_pinball_total, pinball_total

from jaxfit import Status, fit_groups, fit_linear, fit_mm, losses
from jaxfit._data.rows import is_small

needs_shared_shape = pytest.mark.skipif(not is_small(1, 1), reason="needs the native CPU kernels")


def table(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) * rng.uniform(1, 5, p) + 10
    return X, X @ rng.normal(size=p) + rng.standard_t(3, n)


@needs_shared_shape
def test_small_tables_of_any_shape_and_names_share_their_programs(compilations):
    pd = pytest.importorskip("pandas")
    X, y = table(100, 3)
    fit_linear(X, y).predict(X)
    fit_linear(X, y, sample_weight=np.abs(y))
    compilations.clear()
    for n, p in (9, 1), (2500, 12), (8192, 32):
        X, y = table(n, p)
        frame = pd.DataFrame(X, columns=[f"{n}:{j}" for j in range(p)])
        fit = fit_linear(frame, y, l2=1e-3)
        predictions = np.asarray(fit.predict(frame))
        fit_linear(X.astype(np.float32), y, sample_weight=np.abs(y)).predict(X.astype(np.float32))
        assert not compilations
        assert_close(predictions, np.c_[np.ones(n), X] @ coefficients(fit), 1e-3)
        assert fit.rank.tolist() == p + 1


@pytest.mark.parametrize(("n", "p"), [(40, 2), (500, 32)])
def test_least_squares_has_the_errors_of_the_table_itself(dtype, n, p):
    X, y = table(n, p)
    A = np.c_[np.ones(n), X]
    inverse = np.linalg.pinv(A)
    scores = (y - A @ (inverse @ y)) / (1 - np.diag(A @ inverse))
    fit, slack = fit_linear(X, y, losses.Squared()), 2000 * np.finfo(dtype).eps
    assert (fit.status, fit.rank, fit._dof) == (Status.CONVERGED, p + 1, n - p - 1)
    assert_close(fit.coef, (inverse @ y)[1:], slack)
    assert_close(errors(fit), np.linalg.norm(inverse * scores, axis=1), 0, slack)
    assert fit.covariance.shape == (p + 1, p + 1)


def test_a_ridge_does_not_count_the_padding_and_zeros_of_the_user_stay_zero():
    X, y = table(50, 3)
    X[:, 2] = 0
    assert fit_linear(X, y, losses.Squared(), l2=1.0).rank == 4
    fit = fit_linear(X, y, losses.Squared())
    assert (fit.status, fit.rank, fit.coef[2]) == (Status.RANK_DEFICIENT, 3, 0)


@pytest.mark.parametrize("has_rare_column", [False, True])
def test_a_long_table_reaches_its_own_minimum_from_that_of_a_sample(dtype, has_rare_column):
    X, y = table(140_000, 2)
    y[::10] += 50
    if has_rare_column:
        X[:, 1] = np.isin(np.arange(len(X)), [1, 2, 3])
    fit = fit_linear(X, y)
    A = np.c_[np.ones(len(X)), X - X.mean(axis=0)]
    residuals = y - np.c_[np.ones(len(X)), X] @ coefficients(fit)
    scale = np.median(np.abs(residuals)) / 0.6744897501960817
    psi = np.clip(residuals / scale, -1.345, 1.345)
    assert_close(fit.scale, scale, 0, np.finfo(dtype).eps ** 0.6)
    assert_close(psi @ A / len(X), 0, np.finfo(dtype).eps ** 0.6)


@pytest.mark.parametrize("digits", [1, -1], ids=["in a band", "too many ties for a band"])
def test_a_long_table_reaches_the_least_pinball_loss(dtype, digits):
    X, y = table(33_000, 1)
    X, y = X.round(0), (3 * y).round(digits)
    fit = fit_linear(X, y, losses.Quantile(0.3))
    rows, counts = np.unique(np.c_[X, y], axis=0, return_counts=True)
    least = least_pinball_total(rows[:, :1], rows[:, 1], 0.3, counts)
    found = pinball_total(y - np.c_[np.ones(len(X)), X] @ coefficients(fit), 0.3)
    assert fit.converged
    assert_close(found, least, 0, 1e-5)


def test_groups_of_any_number_share_two_programs(compilations):
    def fit(n_groups, size):
        X, y = table(n_groups * size, 2)
        fits = fit_groups(X, y, np.arange(len(y)) % n_groups, losses.Squared())
        last = slice(n_groups - 1, None, n_groups)
        exact = np.linalg.lstsq(np.c_[np.ones(size), X[last]], y[last])[0]
        assert_close(np.asarray(fits.coef)[-1], exact[1:])

    fit(3, 70), fit(100, 70)
    compilations.clear()
    fit(5, 80), fit(700, 90)
    assert not compilations


@pytest.mark.slow
def test_mm_fits_of_nearly_one_size_share_a_program(compilations):
    X, y = table(120, 2)
    fit_mm(X[:70], y[:70])
    compilations.clear()
    fit = fit_mm(X, y)
    assert not compilations
    unpadded = jax.jit(fit_mm)(X, y)
    assert_close(coefficients(fit), coefficients(unpadded), 1e-3)
    assert_close(errors(fit), errors(unpadded), 0, 1e-3)
