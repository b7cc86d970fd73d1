"""Monotone constraints."""

import numpy as np
import pandas as pd
import pytest
from boosting_tools import ABSOLUTE, HUBER, LOGISTIC, N, error, fit, predict, slow
from scipy import optimize

from jaxfit import fit_boosting, losses

pytestmark = slow
SIGNS = [1, -1, 0]


def along(model, column, points):
    """Predictions as `column` rises, `(len(points), 50, ...)`."""
    tables = np.repeat(points[:, None], 50, axis=1)
    tables[..., column] = np.linspace(-4, 4, 50)
    found = predict(model, tables.reshape(N, 3))
    return found.reshape(len(points), 50, *found.shape[1:])


@pytest.mark.parametrize(
    ("loss", "line_search"),
    [
        (HUBER, "leaf"),
        (HUBER, "tree"),
        (ABSOLUTE, "leaf"),
        (losses.Quantile([0.2, 0.9]), "leaf"),
        (LOGISTIC, "leaf"),
    ],
    ids=repr,
)
def test_monotone_exactly_on_a_sine(rng, X, X_new, loss, line_search):
    y = np.sin(3 * X[:, 0]) + np.sin(3 * X[:, 1]) * X[:, 2] + X[:, 0] - X[:, 1]
    y += 0.3 * rng.standard_t(2, N)
    X[rng.random(X.shape) < 0.1] = X_new[rng.random(X.shape) < 0.1] = np.nan
    model = fit(X, y > 0 if loss is LOGISTIC else y, loss, monotone=SIGNS, line_search=line_search)
    for points in np.split(X_new[:120], 10):
        for column, sign in enumerate(SIGNS[:2]):
            rises = sign * np.diff(along(model, column, points), axis=1)
            assert rises.min() == 0 < rises.max()
    assert np.diff(along(model, 2, X_new[:12]), axis=1).min() < 0


def test_a_true_constraint_costs_no_accuracy(rng, X, X_new):
    def truth(table):
        return np.tanh(2 * table[:, 0]) - table[:, 1] + np.sin(2 * table[:, 2])

    y = truth(X) + 0.5 * rng.normal(size=N)
    free, constrained = (predict(fit(X, y, monotone=m), X_new) for m in (None, SIGNS))
    assert error(constrained, truth(X_new)) < error(free, truth(X_new))


def test_one_column_tends_to_isotonic_regression():
    x = np.arange(N) % 20
    y = np.sin(x / 1.5) + x / 10
    model = fit(x, y, losses.Huber(k=100), monotone=SIGNS)
    assert error(predict(model, x[:20]), optimize.isotonic_regression(y[:20]).x) < 0.02


@pytest.mark.parametrize("value", [-5, 5])
def test_missing_values_are_free(rng, X, value):
    missing = rng.random(N) < 0.3
    model = fit(np.where(missing, np.nan, X[:, 0]), value * missing, monotone=SIGNS)
    assert error(predict(model, [np.nan, 0]), [value, 0]) < 0.01


def test_a_continued_model_keeps_its_constraints_and_takes_column_names(X, X_new):
    frame, y = pd.DataFrame(X, columns=list("abc")), np.sin(3 * X[:, 0])
    model = fit_boosting(frame, y, init=fit(X, y, monotone=SIGNS))
    assert np.diff(along(model, 0, X_new[:12]), axis=1).min() == 0
    np.testing.assert_array_equal(model.predict(frame[list("cab")]), model.predict(X))
