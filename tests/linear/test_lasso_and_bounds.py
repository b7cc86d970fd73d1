"""`l1=`, `bounds=` and `fit_path`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from linear_tools import assert_close, coefficients, errors, pinball_total, problem, strain
from scipy import optimize
from sklearn.linear_model import ElasticNet, QuantileRegressor, lasso_path

from jaxfit import ConvergenceWarning, Status, fit_groups, fit_linear, fit_path, losses

slow = pytest.mark.slow
SQUARED = losses.Squared()


def sparse_problem(n=64, p=90, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1))
    return X, X[:, :3] @ [1, -1, 0.5] + 0.3 * rng.normal(size=n), rng.uniform(0.5, 2, n)


def test_an_elastic_net_of_more_columns_than_rows_equals_scikit_learns(dtype):
    X, y, weights = sparse_problem()
    fit = fit_linear(X, y, SQUARED, sample_weight=weights, l1=6, l2=4)
    peer = ElasticNet(5 / weights.sum(), l1_ratio=0.6, tol=1e-14, max_iter=10**5).fit(X, y, weights)
    assert_close(
        coefficients(fit), np.r_[peer.intercept_, peer.coef_], 2e-5 if dtype is np.float32 else 1e-9
    )
    np.testing.assert_array_equal(fit.coef == 0, peer.coef_ == 0)
    assert fit.rank == 1 + np.count_nonzero(peer.coef_)
    with pytest.warns(UserWarning, match="l1 or l2 biases"):
        assert np.isnan(fit.covariance).all()


def test_bounds_equal_scipys_and_are_met_exactly():
    X, y = problem()
    lower, upper = [None, -1.7, 0], np.array([0.3, np.inf, np.inf])
    fit = fit_linear(X, y, SQUARED, bounds=(lower, upper))
    bounds = [-np.inf, -np.inf, -1.7, 0], np.r_[np.inf, upper]
    peer = optimize.lsq_linear(np.c_[np.ones(len(X)), X], y, bounds, "bvls")
    assert_close(coefficients(fit), peer.x)
    assert fit.coef[0] == np.float32(0.3)
    with pytest.warns(UserWarning, match="lies on its bound"):
        np.testing.assert_array_equal(np.isnan(errors(fit)), peer.active_mask != 0)
    assert_close(
        errors(fit_linear(X, y, SQUARED, bounds=(-9, 9))), errors(fit_linear(X, y, SQUARED))
    )


@slow
@pytest.mark.parametrize(
    "loss",
    [losses.Huber(), losses.Tukey(), losses.Poisson(), lambda f, y: jnp.hypot(y - f, 1)],
    ids=["Huber", "Tukey", "Poisson", "a user's"],
)
def test_every_loss_reaches_its_minimum(dtype, loss):
    for seed in range(4):
        X, y, weights = sparse_problem(seed=seed)
        y = np.exp(y).round() if isinstance(loss, losses.Poisson) else y + 20 * (np.arange(64) < 6)
        bounds, factors = [(-np.inf, np.inf), (-0.5, 0.6)][seed % 2], np.arange(90) % 3
        factors[3:] += 1
        options = {"sample_weight": weights, "bounds": bounds, "l1_weights": factors}
        fit = fit_linear(X, y, loss, l1=5, **options)
        assert 0 < np.count_nonzero(fit.coef) < 40
        assert (
            strain(fit, X, y, weights, 5 * factors, *np.array(bounds, dtype))
            < 1e3 * np.finfo(dtype).eps ** 0.75 / 50
        )


@slow
def test_a_quantile_lasso_reaches_the_linear_programmes_optimum(dtype):
    X, y, weights = sparse_problem()
    fit = fit_linear(X, y, losses.Quantile(0.7), sample_weight=weights, l1=2)
    peer = QuantileRegressor(quantile=0.7, alpha=2 / weights.sum()).fit(X, y, weights)
    ours, theirs = (
        pinball_total(y - own[0] - X @ own[1:], 0.7, weights) + 2 * np.abs(own[1:]).sum()
        for own in (coefficients(fit), np.r_[peer.intercept_, peer.coef_])
    )
    assert_close(ours, theirs, 0, 1e-5 if dtype is np.float32 else 1e-9)
    np.testing.assert_array_equal(fit.coef == 0, np.abs(peer.coef_) < 1e-9)


@slow
@pytest.mark.parametrize(("n", "p", "ratio"), [(64, 90, 1e-2), (2000, 12, 1e-3)])
def test_a_path_equals_scikit_learns(dtype, n, p, ratio):
    X, y, _ = sparse_problem(n, p)
    path = fit_path(X + 5, y + 1e4, SQUARED, n_penalties=20)
    X, y = X - X.mean(axis=0), y - y.mean()
    alphas = np.abs(y @ X).max() / n * np.geomspace(1, ratio, 20)
    coef = lasso_path(X, y, alphas=alphas, tol=1e-14, max_iter=10**5)[1].T
    slack = 1e-4 if dtype is np.float32 else 1e-8
    assert_close(path.l1, 2 * n * alphas, 0, slack)
    assert_close(path.coef, coef, slack)
    assert_close(path.r_squared, 1 - np.square(y - coef @ X.T).mean(axis=1) / y.var(), slack)
    assert np.count_nonzero(path.coef, axis=1)[:2].clip(0, 1).tolist() == [0, 1]


@slow
@pytest.mark.parametrize("loss", [losses.Huber(), losses.Quantile(0.3), losses.Poisson()], ids=str)
def test_a_path_holds_the_fits_of_its_penalties(loss):
    X, y, weights = sparse_problem(20_000 if loss.is_likelihood else 200, 20)
    y = np.exp(y / 2).round() if loss.is_likelihood else y
    options = {"sample_weight": weights, "offset": X[:, 5] / 4, "bounds": (-0.4, None), "l2": 1}
    path = fit_path(X, y, loss, n_penalties=8, **options)
    assert not path.coef[0].any()
    for i in 1, 4, 7:
        fit = fit_linear(X, y, loss, l1=path.l1[i], **options)
        assert_close(np.r_[path.intercept[i], path.coef[i]], coefficients(fit), 2e-4)
    assert_close(fit_path(X, y, loss, l1=path.l1, **options).coef, path.coef, 2e-4)


@slow
@pytest.mark.parametrize("fitter", ["fit_linear", "fit_path"])
def test_gradients_match_finite_differences(float64, fitter):
    X, y, weights = sparse_problem(40, 6)

    @jax.jit
    def outcome(numbers):
        l1, top, tilt, shift = numbers
        given = X + tilt * X[::-1], y + shift * X[:, 4] ** 2
        options = {"sample_weight": weights, "bounds": (None, top)}
        if fitter == "fit_path":
            return fit_path(*given, n_penalties=3, min_ratio=l1 / 50, **options).coef[-1] @ X[0]
        return fit_linear(*given, l1=l1, **options).coef @ X[0]

    at, steps = np.array([2.0, 0.7, 0.1, 0.1]), 1e-5 * np.eye(4)
    expected = [(outcome(at + step) - outcome(at - step)) / 2e-5 for step in steps]
    assert np.abs(expected).min() > 1e-4
    assert_close(jax.grad(outcome)(at), expected, 1e-5)


@slow
def test_lanes_groups_and_meshes_give_the_same_fit(mesh):
    X, y = problem()
    options = {"bounds": (-1.5, None)}
    fit = fit_linear(X, y, l1=60, **options)
    lanes = jax.vmap(lambda l1: fit_linear(X, y, l1=l1, **options))(np.array([60.0, -1]))
    assert lanes.status[1] == Status.INVALID_INPUT
    groups = fit_groups(np.r_[X, X], np.r_[y, -y], np.arange(480) // 240, l1=60, **options)
    for coef in lanes.coef[0], groups.coef[0], fit_linear(X, y, l1=60, mesh=mesh, **options).coef:
        assert_close(coef, fit.coef)


@slow
def test_a_penalty_or_a_bound_holds_classes_that_separate():
    X, _ = problem()
    y, loss = X[:, 0] > 0, losses.Logistic()
    assert fit_linear(X, y, loss, l1=0.1).converged
    assert fit_linear(X, y, loss, bounds=(None, 30)).coef[0] == 30
    with pytest.warns(ConvergenceWarning, match="no minimum"):
        fit_linear(X, y, loss, bounds=(0, None))


def test_bad_penalties_and_bounds_are_named():
    for fitter, options, words in [
        (fit_linear, {"l1": -1}, "l1 must be finite and not negative"),
        (fit_linear, {"bounds": ([0, 2, 0], 1)}, r"cross for coefficient 1.*\(lower, upper\)"),
        (fit_linear, {"bounds": [(0, 1)] * 3}, "bounds must be one pair"),
        (
            fit_linear,
            {"bounds": ([0, 0], 1)},
            r"bounds\[0\] must be one number, or one for each of",
        ),
        (fit_linear, {"bounds": (0, np.nan)}, r"bounds\[1\] must be a number or inf"),
        (fit_linear, {"bounds": [(0, 1), (0, 5)]}, "could be a pair for each"),
        (fit_path, {"l1": [1, 2]}, "from the largest to the least"),
        (fit_path, {"min_ratio": 2}, "min_ratio must be strictly between"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            fitter(*problem(), **options)


@slow
def test_ties_in_most_targets_do_not_hand_the_fit_to_the_penalty():
    X, y = problem()
    y = np.where(y > 4, y, 0)
    plain, path = fit_linear(X, y), fit_path(X, y, n_penalties=8)
    assert_close(fit_linear(X, y, l1=0.01).coef, plain.coef, 1e-2)
    assert_close(path.coef[-1], plain.coef, 2e-2)
    assert path.l1[0] > 10
    assert not fit_path(X, np.ones(len(X)), n_penalties=8).coef.any()


@slow
def test_a_series_goes_by_its_labels():
    X, y = problem()
    frame, lower = pd.DataFrame(X, columns=[*"abc"]), pd.Series({"b": -np.inf, "a": 2, "c": 0})
    assert_close(fit_linear(frame, y, bounds=(lower, None)).coef[:2], [2, -2], 0.3)
    with pytest.raises(ValueError, match="has the labels"):
        fit_linear(frame.rename(columns=str.upper), y, bounds=(lower, None))


def test_idle_bounds_on_columns_that_nearly_cancel_give_least_squares(rng):
    x = rng.uniform(0, 1, 1000)
    X, y = x[:, None] ** np.arange(1, 8)[None], np.sin(12 * x) + 0.1 * rng.normal(size=1000)
    fit = fit_linear(X, y, losses.Squared(), bounds=(-1e6, 1e6))
    _, (least,), *_ = np.linalg.lstsq(np.c_[np.ones(1000), X], y)
    assert fit.converged
    assert np.square(y - X @ np.float64(fit.coef) - float(fit.intercept)).sum() < 1.01 * least


@pytest.mark.slow
def test_a_weak_lasso_on_columns_that_nearly_cancel_reaches_its_minimum(rng):
    x = rng.uniform(0, 1, 1000)
    powers, y = x[:, None] ** np.arange(1, 8), np.sin(12 * x) + 0.1 * rng.normal(size=1000)
    fit = fit_linear(powers, y, losses.Squared(), l1=1e-9)
    assert_close(fit.predict(powers), np.polynomial.Polynomial.fit(x, y, 7)(x), 1e-3)
