"""Boosting on sparse tables. The reference is the same table as a dense array."""

import io
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxfit
from jaxfit import fit_boosting, losses
from jaxfit._data.bins import Ragged
from jaxfit.sklearn import BoostingClassifier, BoostingRegressor, RobustRegressor

N, P = 700, 600
SMALL = {"n_trees": 8, "max_depth": 3, "learning_rate": 0.5}


def table(seed=0, p=P):
    """Columns of every kind: rare, signed, full, with gaps, of timestamps, and of codes."""
    rng = np.random.default_rng(seed)
    X = rng.integers(1, 4, (N, p)) * (rng.random((N, p)) < 0.01).astype(float)
    X[:, 0] = rng.normal(size=N).astype(np.float32) * (rng.random(N) < 0.5)
    X[:, 1] = rng.normal(size=N).astype(np.float32)
    X[:, 2] = np.where(rng.random(N) < 0.1, np.nan, rng.integers(3, size=N))
    X[:, 3] = (1.7e9 + rng.integers(40, size=N)) * (rng.random(N) < 0.7)
    X[:, 4], X[:, 5], X[:, 6] = rng.integers(5, size=N), rng.integers(40, size=N), 0
    X[:, -1] = rng.random(N) < 0.2
    y = 2 * X[:, 0] + X[:, 1] + np.isnan(X[:, 2]) + 3 * (X[:, 3] > 1.7e9 + 20) + 2 * X[:, -1]
    return X, y + 2 * (X[:, 4] % 2) + 2 * (X[:, 5] % 3 == 0) + 0.1 * rng.normal(size=N)


X, y = table()
NEW, NEW_y = table(1)
S, NEW_S = sparse.csr_array(X), sparse.csr_array(NEW)


def assert_same(model, dense):
    expected = dense.predict(NEW)
    for found in model.predict(NEW_S), model.predict(NEW), dense.predict(NEW_S):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def model():
    return fit_boosting(S, y, losses.Squared(), **SMALL)


def test_a_sparse_fit_is_the_dense_one(dtype):
    model = fit_boosting(S, y, losses.Squared(), **SMALL)
    assert isinstance(model._columns.edges, Ragged)
    assert_same(model, fit_boosting(X, y, losses.Squared(), **SMALL))
    assert np.abs(model.predict(NEW_S) - NEW_y).mean() < 0.5 * np.abs(NEW_y - y.mean()).mean()


@pytest.mark.extended
def test_with_categories_weights_constraints_and_validation():
    options = SMALL | {"categorical": [4, 5], "max_bins": 16, "max_leaves": 6, "colsample": 0.9}
    options |= {"frequency": np.arange(N) % 3, "monotone": np.arange(P) == 0}
    model, dense = (
        fit_boosting(own, y > 4, losses.Logistic(), validation=(new, NEW_y > 4), **options)
        for own, new in ((S, NEW_S), (X, NEW))
    )
    assert model._columns.high_cardinality == (5,)
    assert model.feature_importances[5] > 0
    assert_same(model, dense)
    np.testing.assert_allclose(model.validation_loss, dense.validation_loss, rtol=1e-5)


@pytest.mark.parametrize("form", ["csc_matrix", "coo_array", "lil_array", "twice"])
def test_any_format_and_repeated_entries(model, form):
    if form == "twice":
        halves = np.repeat(S.data / 2, 2), np.repeat(S.indices, 2), 2 * S.indptr
        given = sparse.csr_array(halves, S.shape)
    else:
        given = getattr(sparse, form)(S)
    n_stored = given.nnz
    found = fit_boosting(given, y, losses.Squared(), **SMALL).predict(given)
    np.testing.assert_array_equal(found, model.predict(S))
    assert given.nnz == n_stored


def test_a_table_without_entries_gives_the_best_constant(model):
    empty = sparse.csr_array(S.shape)
    found = fit_boosting(empty, y, losses.Squared(), **SMALL).predict(S)
    np.testing.assert_allclose(found, y.mean(), rtol=1e-5)
    np.testing.assert_array_equal(model.predict(empty), model.predict(np.zeros(S.shape)))
    assert model.predict(S[:0]).shape == (0,)


@pytest.mark.extended
def test_stages_of_both_kinds_are_saved_and_loaded(model):
    later = fit_boosting(NEW, NEW_y, losses.Squared(), init=model, **SMALL)
    last = fit_boosting(S, y, losses.Squared(), init=later, **SMALL)
    jaxfit.save(last, file := io.BytesIO())
    stages = jaxfit.load(io.BytesIO(file.getvalue())).staged_predict(NEW_S)
    expected = [own.predict(NEW) for own in (model, later, last)]
    np.testing.assert_allclose(stages[7::8], expected, rtol=0, atol=1e-5)


@pytest.mark.extended
def test_gradients_flow_through_a_sparse_fit_and_its_predictions():
    def gradient(rows):
        def first(y):
            return fit_boosting(rows, y, losses.Squared(), n_trees=2, max_depth=1).predict(rows)[0]

        return jax.jit(jax.grad(first))(jnp.asarray(y))

    np.testing.assert_allclose(gradient(S), gradient(X), rtol=0, atol=1e-7)


def test_explanations_add_up(model):
    found = jaxfit.explain(model, NEW_S[:5])
    totals = found.base_values + found.values.sum(axis=1)
    np.testing.assert_allclose(totals, model.predict(NEW)[:5], rtol=1e-5)


def test_a_billion_empty_columns_are_refused_at_once(rng):
    places = np.arange(3000) // 3, rng.integers(10**9, size=3000)
    X, y = sparse.coo_array((np.ones(3000), places), (1000, 10**9)), np.arange(1000) % 2
    estimators = BoostingRegressor(), BoostingClassifier(), RobustRegressor()
    fitters = fit_boosting, jaxfit.tune_boosting, jaxfit.fit_linear, jaxfit.fit_path
    for fitter in *fitters, lambda X, _: jaxfit.Booster(X), *(one.fit for one in estimators):
        with pytest.raises(ValueError, match="the limit is 4,194,304 columns"):
            fitter(X, y)


@pytest.mark.extended
def test_memory_follows_the_entries(rng):
    n, p = 20_000, 200_000
    wide = sparse.random_array((n, p), density=3 / p, format="csr", rng=rng)
    flags = rng.random(n) < 0.1
    wide = sparse.hstack([wide, sparse.csr_array(flags[:, None] * 1.0)], format="csr")
    tracemalloc.start()
    model = fit_boosting(wide, 1.0 * flags, losses.Squared(), **SMALL)
    found, (_, peak) = model.predict(wide), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(found, flags, atol=0.01)
    # A byte for each column and bin would be 51 MB.
    assert peak < 50e6
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(model)) < 4e6


@pytest.mark.slow
@pytest.mark.parametrize("p", [10, P])
def test_the_estimators_choose_as_for_the_dense_table(p):
    X, y = table(p=p)
    labels = np.where(y > 4, "high", "low")
    found, expected = (
        BoostingClassifier(learning_rate=0.3).fit(own, labels).predict_proba(own)
        for own in (sparse.csr_array(X), X)
    )
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_regressor_sets_errors_aside_and_gives_intervals():
    is_wrong = np.arange(N) % 70 == 0
    regressor = BoostingRegressor(calibration_fraction=0.2, n_trees=60, learning_rate=0.2)
    regressor.fit(S, y + 1e3 * is_wrong)
    assert regressor.outliers_.any()
    assert not regressor.outliers_[~is_wrong].any()
    lower, upper = regressor.predict_interval(NEW_S, level=0.8).T
    assert 0.7 < ((lower <= NEW_y) & (NEW_y <= upper)).mean() < 0.9


def test_refusals_name_their_cause(model, mesh):
    with pytest.raises(TypeError, match=r"sparse X .* Leave out mesh="):
        fit_boosting(S, y, mesh=mesh)
    with pytest.raises(TypeError, match="smoothing needs dense rows"):
        model.predict(S, smoothing=0.1)
    row = np.flatnonzero(X[:, 0])[0]
    with pytest.raises(ValueError, match=rf"X\[{row}, 0\] is .* category code"):
        fit_boosting(S, y, categorical=[0, 4])
    with pytest.raises(ValueError, match="X has 599 columns"):
        model.predict(S[:, 1:])
