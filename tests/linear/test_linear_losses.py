"""Each kind of loss, against statsmodels, scikit-learn and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from linear_tools import (
    COEF,
    N,
    assert_close,
    coefficients,
    errors,
    least_pinball_total,
    pinball_total,
    problem,
)
from scipy import optimize, special, stats
from sklearn import linear_model

from jaxfit import ConvergenceWarning, Status, fit_linear, fit_path, losses
from jaxfit._linear.significance import student_quantile

pytestmark = pytest.mark.slow
X, Y = problem()
DESIGN = sm.add_constant(X)
WEIGHTS = np.random.default_rng(1).integers(1, 4, N)
CLASSES = 1.0 * (np.random.default_rng(2).random(N) < special.expit(X @ COEF))
COUNTS = np.random.default_rng(3).poisson(np.exp(1 + X @ COEF))


@pytest.fixture
def tolerance(dtype):
    return {"atol": 0, "rtol": 1e-7 if dtype is np.float64 else 3e-4}


@pytest.mark.parametrize("n", [N, 300_000], ids=["small", "blocked"])
@pytest.mark.parametrize(
    ("loss", "norm"),
    [(losses.Huber(), sm.robust.norms.HuberT()), (losses.Tukey(), sm.robust.norms.TukeyBiweight())],
    ids=["Huber", "Tukey"],
)
def test_m_estimates_match_rlm(loss, norm, n, tolerance):
    X, y = problem(n=n)
    # Sorted labels are the worst case for a running total.
    X, y = X[np.argsort(y)], np.sort(y)
    model = fit_linear(X, y, loss, covariance="classical")
    expected = sm.RLM(y, sm.add_constant(X), norm).fit(conv="coefs", tol=1e-12, maxiter=500)
    assert_close(coefficients(model), expected.params, **tolerance)
    assert_close(model.scale, expected.scale, **tolerance)
    assert_close(model.covariance, expected.cov_params(), 1e-3 / n, rtol=tolerance["rtol"])
    assert_close(model.outlier_weights(X, y), expected.weights, tolerance["rtol"])


def test_least_squares_matches_ols(tolerance):
    model, expected = (
        fit_linear(X, Y, losses.Squared(), covariance="classical"),
        sm.OLS(Y, DESIGN).fit(),
    )
    assert_close(coefficients(model), expected.params, **tolerance)
    assert_close(model.scale**2, expected.scale, **tolerance)
    assert_close(model.conf_int(0.9), expected.conf_int(0.1), tolerance["rtol"])
    assert_close(model.outlier_weights(X, Y), 1)


def test_no_intercept(tolerance):
    model = fit_linear(X + 5, Y, fit_intercept=False, covariance="classical")
    expected = sm.RLM(Y, X + 5).fit(conv="coefs", tol=1e-12, maxiter=500)
    assert (model.intercept, model.rank) == (0, 3)
    assert model.status != Status.RANK_DEFICIENT
    assert_close(model.coef, expected.params, **tolerance)
    assert_close(model.stderr, expected.bse, **tolerance)


@pytest.mark.parametrize(
    ("loss", "y", "family"),
    [
        (losses.Logistic(), CLASSES, sm.families.Binomial()),
        (losses.Poisson(), COUNTS, sm.families.Poisson()),
        (losses.Poisson(), COUNTS * 1e6, sm.families.Poisson()),
        (losses.Poisson(), COUNTS * 1e-6, sm.families.Poisson()),
    ],
    ids=["Logistic", "Poisson", "large counts", "small rates"],
)
def test_links_match_glm(loss, y, family, tolerance):
    model = fit_linear(X, y, loss, frequency=WEIGHTS, covariance="classical")
    expected = sm.GLM(y, DESIGN, family, freq_weights=WEIGHTS).fit(
        tol=1e-10, tol_criterion="params"
    )
    assert_close(coefficients(model), expected.params, **tolerance)
    assert_close(model.predict(X), expected.fittedvalues, **tolerance)
    assert_close(errors(model), expected.bse, **tolerance)
    assert_close(model.conf_int(), expected.conf_int(), **tolerance)
    assert_close(model.outlier_weights(X, y), 1)


@pytest.mark.parametrize("unit", [1, 1e6, 1e-6])
@pytest.mark.parametrize(
    ("loss", "family", "y"),
    [
        (losses.Gamma(), sm.families.Gamma(sm.families.links.Log()), COUNTS + 0.5),
        (losses.Tweedie(1.4), sm.families.Tweedie(var_power=1.4), COUNTS),
        (losses.Custom(lambda f, y: jnp.exp(f) - y * f, link="log"), sm.families.Poisson(), COUNTS),
    ],
    ids=["Gamma", "Tweedie", "Custom"],
)
def test_amounts_match_glm(loss, family, y, unit, tolerance):
    model = fit_linear(X, y * unit, loss, covariance="classical")
    # statsmodels' reweighting diverges on Gamma here, and its Newton's method needs a near start.
    start = np.linalg.lstsq(DESIGN, np.log((y + 0.5) * unit))[0]
    expected = sm.GLM(y * unit, DESIGN, family).fit(
        start, method="newton", max_start_irls=0, tol=1e-12, cov_type="HC0"
    )
    assert_close(coefficients(model), expected.params, **tolerance)
    if loss.is_users:
        assert_close(errors(model), expected.bse * np.sqrt(N / expected.df_resid), **tolerance)
    else:
        # These are the errors of the default fit, which is by reweighting.
        information = -expected.model.hessian(expected.params, expected.scale, observed=False)
        assert_close(errors(model), np.diag(np.linalg.inv(information)) ** 0.5, **tolerance)
        assert_close(model.dispersion, expected.scale, 0, tolerance["rtol"])
    assert_close(model.outlier_weights(X, y * unit), 1)


@pytest.mark.parametrize("loss", [losses.Softmax(2), losses.Normal()])
def test_a_path_refuses_several_outputs(loss):
    with pytest.raises(ValueError, match="has several outputs, and this fit has one"):
        fit_path(X, CLASSES, loss)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (losses.Logistic(), X[:, 0] + X[:, 1] > 0),
        (losses.Logistic(), np.where(np.arange(N) < 9, 1, CLASSES)),
        (losses.Logistic(), np.zeros(N)),
        (losses.Poisson(), np.where(np.arange(N) < 9, 0, COUNTS)),
    ],
    ids=["separable", "one pure level", "one class", "a level without counts"],
)
def test_a_loss_without_a_minimum_is_reported(loss, y, dtype):
    table = np.c_[X[:, :2], np.arange(N) < 9]
    with pytest.warns(ConvergenceWarning, match="no minimum"):
        assert fit_linear(table, y, loss).status == Status.UNBOUNDED
    if y.any():
        assert fit_linear(table, y, loss, l2=0.01).converged


def test_ridge_is_in_the_units_of_the_columns(tolerance):
    table = X * [0.01, 1, 100] + 50
    options = {"sample_weight": WEIGHTS}
    # Squared loss is r**2 here and in Ridge, whose penalty lacks the half.
    ridge = linear_model.Ridge(alpha=2).fit(table, Y, **options)
    model = fit_linear(table, Y, losses.Squared(), l2=4, **options)
    assert_close(coefficients(model), np.r_[ridge.intercept_, ridge.coef_], **tolerance)
    with pytest.warns(UserWarning, match="l2 biases"):
        assert np.isnan(model.stderr).all()

    logistic = linear_model.LogisticRegression(C=1 / 4, tol=1e-12, solver="newton-cholesky")
    expected = logistic.fit(table, CLASSES, **options).coef_[0]
    model = fit_linear(table, CLASSES, losses.Logistic(), l2=4, **options)
    assert_close(model.coef, expected, **tolerance)


@pytest.mark.parametrize("delta", [None, 1e-3, 0.7, 1e4])
def test_a_penalised_huber_fit_solves_its_equations(delta, float64):
    model = fit_linear(X, Y, losses.Huber(delta), l2=30)
    residuals = Y - DESIGN @ coefficients(model)
    scale = np.median(np.abs(residuals)) / stats.norm.ppf(0.75)
    threshold = delta or 1.345 * scale
    assert_close(model.scale, scale, 1e-8)
    assert_close(DESIGN.T @ residuals.clip(-threshold, threshold), np.r_[0, 30 * model.coef], 1e-7)


@pytest.mark.parametrize("q", [0.001, 0.1, 0.5, 0.77, 0.99])
@pytest.mark.parametrize("kind", ["continuous", "ties", "heavy tails", "large"])
def test_quantiles_reach_the_optimum_of_the_linear_program(kind, q, rng, dtype):
    X, y = problem(n=20_000 if kind == "large" else N)
    if kind == "ties":
        X, y = np.round(X), np.round(y)
    if kind == "heavy tails":
        X, y = np.exp(2 * X), y + rng.standard_cauchy(N)
    weights = rng.integers(0, 4, len(y))
    model = fit_linear(X, y, losses.Quantile(q), sample_weight=weights)
    total = pinball_total(y - sm.add_constant(X) @ coefficients(model), q, weights)
    rtol = 1e-8 if dtype is np.float64 else 1e-3
    assert_close(total, least_pinball_total(X, y, q, weights), 0, rtol)


def test_a_penalised_median_matches_its_dual(float64):
    model = fit_linear(X, Y, losses.Absolute(), l2=20, fit_intercept=False)

    def dual(signs):
        return np.square(X.T @ signs).sum() / 40 - Y @ signs, X @ (X.T @ signs) / 20 - Y

    options = {"ftol": 0, "gtol": 1e-12}
    best = optimize.minimize(dual, np.zeros(N), jac=True, bounds=[(-1, 1)] * N, options=options)
    assert_close(model.coef, X.T @ best.x / 20, 1e-6)


@pytest.mark.parametrize(
    ("own", "built_in"),
    [
        (losses.Residual(lambda u: losses.huber(u, 1.345)), losses.Huber()),
        (losses.Residual(jnp.abs), losses.Absolute()),
        (optax.huber_loss, losses.Huber(1.0)),
        (optax.squared_error, losses.Squared()),
        (lambda f, y: jnp.abs(y - f), losses.Absolute()),
        (lambda f, y: jnp.maximum(0.8 * (y - f), -0.2 * (y - f)), losses.Quantile(0.8)),
        (lambda f, y: losses.tukey(y - f, 2.0), losses.Tukey(2.0)),
    ],
    ids=["rho", "kinked rho", "optax Huber", "optax squared", "absolute", "pinball", "bisquare"],
)
def test_a_users_copy_of_a_residual_loss_gives_the_same_fit(own, built_in):
    y = 1000 + Y
    assert_close(fit_linear(X, y, own).predict(X), fit_linear(X, y, built_in).predict(X), 5e-3)


def test_a_users_kinked_loss_may_weigh_rows_by_their_targets():
    y = 20 + Y
    relative = fit_linear(X, y, lambda f, y: jnp.abs(y - f) / y)
    weighted = fit_linear(X, y, losses.Absolute(), sample_weight=20 / y)
    assert_close(coefficients(relative), coefficients(weighted))


@pytest.mark.parametrize(
    ("own", "y", "family"),
    [
        (optax.sigmoid_binary_cross_entropy, CLASSES, sm.families.Binomial()),
        (lambda f, y: jnp.exp(f) - y * f, COUNTS, sm.families.Poisson()),
    ],
    ids=["logistic", "Poisson"],
)
def test_a_users_function_on_another_scale_gets_sandwich_errors(own, y, family):
    model, expected = (
        fit_linear(X, y, own, covariance="classical"),
        sm.GLM(y, DESIGN, family).fit(cov_type="HC0"),
    )
    assert_close(coefficients(model), expected.params, 3e-4)
    assert_close(errors(model), expected.bse * np.sqrt(N / (N - 4)), 0, rtol=1e-3)


def insensitive(predictions, targets):
    return jnp.maximum(jnp.abs(targets - predictions) - 0.3, 0)


@pytest.mark.parametrize("seed", range(4))
def test_a_loss_with_kinks_elsewhere_is_solved_or_reported(seed, float64):
    X, y = problem(seed)
    best = least_pinball_total(np.r_[X, X], np.r_[y - 0.3, y + 0.3], 0.5, np.ones(2 * N)) - 0.3 * N
    # Newton's method cannot certify a corner, so it must say so, however close it comes.
    with pytest.warns(ConvergenceWarning, match="smooth, or straight on both sides"):
        model = fit_linear(X, y, insensitive)
    assert model.status in (Status.STALLED, Status.MAX_STEPS)
    assert not model.converged
    # The Huber fit that it starts from is 1.5e-4 above the optimum.
    assert -1e-9 < insensitive(model.predict(X), y).sum() / best - 1 < 3e-5
    with pytest.warns(UserWarning, match="did not converge"):
        assert np.isnan(model.stderr).all()


def test_a_changed_closure_is_not_served_from_the_cache():
    k = 1.0
    loss = losses.Residual(lambda u: losses.huber(u, k))
    before = fit_linear(X, Y, loss).intercept
    k = 3.0
    assert fit_linear(X, Y, loss).intercept > before + 0.05


@pytest.mark.parametrize("dof", [0.5, 1, 2, 7.5, 99, 100, 1e4, 1e9])
def test_intervals_use_students_quantiles(dof, dtype):
    for level in 0.5, 0.95, 0.999:
        found = jax.jit(student_quantile)(dtype(level), dtype(dof))
        assert_close(
            found, stats.t.ppf((1 + level) / 2, dof), 0, 1e-7 if dtype is np.float64 else 3e-4
        )
