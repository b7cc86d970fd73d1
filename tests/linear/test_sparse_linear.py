"""Sparse tables that are narrow enough for a Gram matrix, against their dense twins."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from linear_tools import assert_close, coefficients, errors
from scipy import sparse

from jaxfit import Status, fit_groups, fit_linear, fit_mm, losses
from jaxfit._auto.leverage import _find_sparse_high_leverage, find_high_leverage
from jaxfit._linear.data import scale_sparse
from jaxfit._linear.labels import Labels
from jaxfit.sklearn import RobustRegressor

slow = pytest.mark.slow
N, SQUARED = 300, losses.Squared()


def table(n_dropped=1):
    """Two factors, scattered amounts and timestamps; and a signal."""
    rng = np.random.default_rng(0)
    factors = [np.eye(k)[rng.integers(k, size=N), n_dropped:] for k in (4, 6)]
    amounts = rng.normal(size=(N, 4)) * (rng.random((N, 4)) < 0.3)
    X = np.column_stack([*factors, amounts, 1.7e9 + 10 * rng.normal(size=N)])
    return X, (X - X.mean(axis=0)) @ np.append(rng.normal(size=X.shape[1] - 1) / 3, 0.03)


X, SIGNAL = table()
S = sparse.csr_array(X)
Y = SIGNAL + np.random.default_rng(1).standard_t(3, N)
COUNTS = np.random.default_rng(2).poisson(np.exp(SIGNAL)).astype(float)


def test_least_squares_and_its_errors_are_the_textbook_ones(dtype):
    fit = fit_linear(S, Y, SQUARED)
    design = np.c_[np.ones(N), X - X.mean(axis=0)]
    solver = np.linalg.pinv(design)
    hat = design @ solver
    hc3 = np.linalg.norm(solver * (Y - hat @ Y) / (1 - np.diag(hat)), axis=1)
    tol = 2e-5 if dtype == np.float32 else 1e-7
    assert_close(fit.coef, (solver @ Y)[1:], tol)
    assert_close(fit.stderr, hc3[1:], 0, tol)
    assert_close(fit.predict(S), hat @ Y, tol)


@slow
@pytest.mark.parametrize(
    ("loss", "y", "options"),
    [
        (losses.Poisson(), COUNTS, {"clusters": np.arange(N) % 30, "offset": SIGNAL / 5}),
        (losses.Huber(), Y, {"l1": 3.0, "bounds": (-0.2, None), "sample_weight": np.arange(N) % 3}),
    ],
)
def test_a_sparse_fit_is_the_dense_one(loss, y, options):
    ours, dense = (fit_linear(own, y, loss, **options) for own in (S, X))
    assert_close(ours.coef, dense.coef)
    assert_close(ours.scale, dense.scale)
    np.testing.assert_allclose(ours._errors, dense._errors, rtol=1e-4)


@slow
def test_whole_factors_and_empty_columns_lose_their_errors_alone():
    dense = np.c_[table(n_dropped=0)[0], np.zeros(N)]
    fit, full_rank = fit_linear(sparse.coo_matrix(dense), Y, SQUARED), fit_linear(S, Y, SQUARED)
    assert (fit.status, fit.rank, fit.coef.dtype) == (Status.RANK_DEFICIENT, 14, np.float32)
    assert_close(fit.predict(sparse.csr_array(dense)), full_rank.predict(S))
    with pytest.warns(UserWarning, match="depend on one another"):
        found = np.asarray(fit.stderr)
    assert np.isnan(found[[*range(10), -1]]).all()
    assert_close(found[10:-1], full_rank.stderr[8:], 0, 1e-4)


@pytest.mark.parametrize("l2", [1e-2, 1e3], ids=["too weak for iterations", "strong"])
def test_a_ridge_on_many_rare_columns_and_some_that_nearly_cancel_is_exact(rng, dtype, l2):
    n, p = 600, 200
    dense = 1.0 * (rng.random((n, p)) < 0.03)
    dense[:, :8] = (rng.uniform(1, 2, n) * (rng.random(n) < 0.4))[:, None] ** np.arange(1, 9)
    y, centred = dense[:, 8:].sum(axis=1) + rng.normal(size=n), dense - dense.mean(axis=0)
    exact = np.linalg.solve(centred.T @ centred + l2 / 2 * np.eye(p), centred.T @ y)
    fit = fit_linear(sparse.csr_array(dense), y, SQUARED, l2=l2)
    assert (fit.converged, fit.rank, fit._root.shape) == (True, p + 1, (0, 0))
    assert_close(centred @ fit.coef, centred @ exact, 2e-4 if dtype == np.float32 else 1e-7)


@slow
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (losses.Logistic(), {"l2": 1.0, "offset": SIGNAL / 5}),
        (losses.Huber(), {"l1": 1.0, "bounds": (-0.2, None), "sample_weight": np.arange(N) % 3}),
    ],
)
def test_a_penalised_fit_of_many_rare_columns_is_the_dense_one(rng, dtype, loss, options):
    dense = 1.0 * (rng.random((N, 150)) < 0.05)
    y = dense[:, :20].sum(axis=1) - 1 + rng.logistic(size=N)
    y = y if loss.is_residual else 1.0 * (y > 0)
    ours, twin = (fit_linear(own, y, loss, **options) for own in (sparse.csr_array(dense), dense))
    assert ours.converged
    assert_close(coefficients(ours), coefficients(twin), 1e-4 if dtype == np.float32 else 1e-7)
    np.testing.assert_array_equal(ours.coef == 0, twin.coef == 0)


def test_products_keep_their_digits_in_a_basis_in_which_the_columns_cancel(rng):
    n = 5000
    dense = rng.normal(size=(n, 12)) * (rng.random((n, 12)) < rng.random((n, 1)) ** 3)
    dense[:, 1] = dense[:, 0] * (1 + 1e-3 * rng.normal(size=n))
    found = scale_sparse(sparse.csr_array(dense), np.ones(n), True, n, needs_gram=True)[0]
    design = np.c_[np.ones(n), dense / found.units]
    basis = np.linalg.inv(np.linalg.qr(design, "r"))
    gram, lengths = jax.jit(
        lambda columns, basis: (
            columns.gram(jnp.ones(n), basis),
            columns.row_lengths(basis, jnp.eye(13)),
        )
    )(found.values, basis)
    assert_close(gram, np.eye(13), 1e-3)
    assert_close(lengths, np.square(design @ basis).sum(axis=1), 0, 2e-3)


def test_every_format_is_read_alike_and_left_as_it_was():
    rows, columns = np.nonzero(X)
    halves = np.append(np.tile(X[rows, columns] / 2, 2), 0)
    places = np.append(np.tile(rows, 2), 0)[::-1], np.append(np.tile(columns, 2), 0)[::-1]
    messy = sparse.coo_array((halves[::-1], places), X.shape)
    expected = fit_linear(S, Y, SQUARED)
    for own in messy, sparse.csc_matrix(X), sparse.lil_array(X):
        np.testing.assert_array_equal(fit_linear(own, Y, SQUARED).coef, expected.coef)
    assert messy.nnz == len(halves)
    for whole in X.astype(np.int64), X > 0, 0 * X, X[:0]:
        assert_close(expected.predict(sparse.csr_array(whole)), expected.predict(whole), 1e-4, 1e-6)


def test_bad_entries_count_only_in_rows_with_weight():
    spoilt, weights = S.copy(), np.arange(N) > 0
    spoilt.data[0] = np.nan
    with pytest.raises(ValueError, match=r"X must be finite, but X\[0, \d+\] is nan"):
        fit_linear(spoilt, Y, SQUARED)
    ours, clean = (fit_linear(own, Y, SQUARED, frequency=weights) for own in (spoilt, S))
    np.testing.assert_array_equal(coefficients(ours), coefficients(clean))
    np.testing.assert_array_equal(errors(ours), errors(clean))


def test_what_needs_every_cell_is_refused():
    mesh = jax.make_mesh((2,), ("rows",))
    for name, call in {
        "MM regression": lambda: fit_mm(S, Y),
        "fit_groups": lambda: fit_groups(S, Y, np.arange(N) % 2),
        "mesh": lambda: fit_linear(S, Y, mesh=mesh),
    }.items():
        with pytest.raises(TypeError, match=f"{name} takes no sparse X"):
            call()


@slow
def test_the_methods_that_take_rows_agree_with_the_dense_ones():
    fit = fit_linear(S, Y, SQUARED)
    robust = fit._replace(loss=losses.Huber().with_scale(1.0))
    assert_close(robust.outlier_weights(S, Y), robust.outlier_weights(X, Y))
    for ours, dense in zip(fit.diagnose(S, Y), fit.diagnose(X, Y), strict=True):
        assert_close(ours, dense)
    assert_close(jax.jit(lambda own: own.predict(S))(fit), fit.predict(X))

    other = fit_linear(S, COUNTS, SQUARED)
    batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), fit, other)
    outputs = batch._replace(_has_outputs=True)
    assert_close(outputs.predict(S), outputs.predict(X))
    labels = np.arange(N) % 2
    grouped = batch._replace(_labels=Labels(np.arange(2)), _group=jnp.arange(2))
    assert_close(grouped.predict(S, labels), grouped.predict(X, labels))


@slow
def test_the_estimator_fills_gaps_and_sets_aside_mistyped_rows_as_for_a_dense_table():
    dense = np.c_[X[:, 4:], np.arange(N) % 3]
    dense[:5, 4], dense[5:10, 8], dense[20, 8] = np.nan, np.nan, 1.8e9
    dense[:, 5] *= np.arange(N) < 60
    dense[25, 5] = 1e5
    options = {"categorical": [9], "calibration_fraction": 0.2, "random_state": 1}
    ours, twin = (RobustRegressor("squared", method="screen", **options) for _ in range(2))
    ours.fit(given := sparse.csc_array(dense), Y), twin.fit(dense, Y)
    assert sparse.issparse(ours.encode(given))
    assert_close(ours.encode(given).toarray(), twin.encode(dense), 0)
    assert np.flatnonzero(ours.outliers_).tolist() == [20, 25]
    assert_close(ours.coef_, twin.coef_)
    assert_close(ours.predict_interval(given[30:]), twin.predict_interval(dense[30:]))


def test_the_search_for_high_leverage_finds_those_of_the_dense_table(rng):
    n, counts = 2000, rng.integers(3, size=2000).astype(float)
    dense = rng.standard_t(1, (n, 40)) * (rng.random((n, 40)) < np.geomspace(0.002, 0.8, 40))
    dense[:, :20:2] = np.round(dense[:, :20:2])
    for own in dense, dense[:, :15], dense > 0:
        expected = find_high_leverage(1.0 * own, counts, np.flatnonzero(counts))
        assert expected.is_separated.any() or own.dtype == bool
        found = _find_sparse_high_leverage(sparse.csr_array(own), counts, np.flatnonzero(counts))
        np.testing.assert_equal(found, expected)


@slow
def test_cross_validation_chooses_the_penalty_of_the_dense_table():
    ours, twin = (RobustRegressor("squared", l1="cv", method="m").fit(own, Y) for own in (S, X))
    assert_close(ours.l1_, twin.l1_, 0, 1e-4)
    assert_close(ours.coef_, twin.coef_)


@pytest.mark.slow
def test_a_weak_lasso_follows_columns_that_nearly_cancel(rng):
    X = rng.random((2000, 60)) * (rng.random((2000, 60)) < 0.08)
    X[:, 1] = X[:, 0] * (1 + 1e-4 * rng.normal(size=2000))
    y = X @ rng.normal(size=60) + 0.3 * rng.normal(size=2000) + 1e3 * (X[:, 1] - X[:, 0])
    found, expected = (
        fit_linear(table, y, losses.Squared(), l1=1e-5) for table in (sparse.csr_array(X), X)
    )
    assert expected.coef[1] > 100
    np.testing.assert_allclose(found.coef[1], expected.coef[1], rtol=0.5)
