"""What the linear tests share. Each shape costs a compilation, hence the padding."""

import jax
import numpy as np
from scipy import optimize, sparse

from jaxfit import fit_linear, losses

N, P = 240, 3
COEF = np.array([1.0, -2.0, 0.5])
HUBER = losses.Huber()


def padded(X):
    """`X` with constant columns and rows of NaN added."""
    X = np.asarray(X).reshape(len(X), -1)
    X = np.pad(X, ((0, 0), (0, P - X.shape[1])))
    return X if len(X) == N else np.concatenate([X, np.full((N - len(X), P), np.nan)])


def fit(X, y, *loss, weights=None, fitter=fit_linear, **options):
    spare = (0, N - len(y))
    y = np.pad(np.asarray(y, np.float64), spare, constant_values=np.nan)
    weights = np.pad(np.ones(len(X)) if weights is None else weights, spare)
    if "frequency" in options:
        options["frequency"] = np.pad(options["frequency"], spare)
    return fitter(padded(X), y, *loss, sample_weight=weights, **options)


def predict(model, X):
    return np.asarray(model.predict(padded(X)), np.float64)[: len(X)]


def coefficients(model):
    return np.append(model.intercept, model.coef).astype(np.float64)


def errors(model):
    return np.append(model.intercept_stderr, model.stderr).astype(np.float64)


def problem(seed=0, n=N):
    """A plane with normal noise and a tenth of the labels shifted."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, P))
    return X, 3 + X @ COEF + 0.5 * rng.normal(size=n) + 20 * (np.arange(n) % 10 == 0)


def assert_close(actual, expected, atol=1e-4, rtol=0):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)


def assert_near(actual, expected, dtype, factor=1):
    share = factor * (1e-4 if dtype is np.float32 else 1e-7)
    assert_close(np.asarray(actual, float), np.asarray(expected, float), share / 10, share)


def pinball_total(residuals, q, weights=1):
    return (weights * np.maximum(q * residuals, (q - 1) * residuals)).sum()


def least_pinball_total(X, y, q, weights):
    """The optimum of quantile regression, as that of its dual linear program."""
    design = sparse.csr_array(np.c_[np.ones(len(X)), X].T)
    bounds = np.c_[(q - 1) * weights, q * weights]
    return -optimize.linprog(-y, A_eq=design, b_eq=np.zeros(design.shape[0]), bounds=bounds).fun


def strain(fit, X, y, weights, l1, lower=-np.inf, upper=np.inf):
    """How far the conditions of optimality are from holding, as a share of a gradient's size."""
    coef = np.asarray(fit.coef, float)
    with jax.enable_x64(True):
        psi = -weights * np.asarray(fit.loss.gradient(X @ coef + float(fit.intercept), y))
    up = np.where(coef < upper, psi @ X - np.where(coef >= 0, l1, -l1), 0)
    down = np.where(coef > lower, -psi @ X - np.where(coef <= 0, l1, -l1), 0)
    return max(up.max(), down.max(), abs(psi.sum())) / np.abs(psi).sum()
