"""Relative weights, frequencies, and the robust covariance, against statsmodels."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from linear_tools import COEF, N, assert_close, coefficients, errors, fit, problem

from jaxfit import datasets, fit_groups, fit_linear, fit_mm, losses

slow = pytest.mark.slow
X, Y = problem()
DESIGN = sm.add_constant(X)
WEIGHTS = np.random.default_rng(1).lognormal(size=N)
FITTERS = {
    "linear": fit_linear,
    "mm": fit_mm,
    "groups": lambda X, y, **options: fit_groups(X, y, np.arange(N) % 2, **options),
}


@pytest.mark.parametrize("covariance", ["robust", pytest.param("classical", marks=slow)])
@pytest.mark.parametrize(
    "name", ["linear", *(pytest.param(n, marks=slow) for n in ("mm", "groups"))]
)
def test_the_scale_of_the_weights_changes_nothing(name, covariance):
    plain, *scaled = (
        FITTERS[name](X, Y, sample_weight=k * WEIGHTS, covariance=covariance)
        for k in (1, 1e-50, 0.03, 365)
    )
    for model in scaled:
        assert_close(coefficients(model), coefficients(plain))
        assert_close(errors(model), errors(plain), 0, rtol=1e-3)


@pytest.mark.parametrize("weights", [(0, 1, 2, 3), (2, 3), (5, 7, 11)], ids=str)
def test_whole_weights_give_the_coefficients_of_repeated_rows(rng, weights):
    counts = rng.choice(weights, 21)
    weighted = fit(X[:21], Y[:21], weights=counts / 10)
    repeated = fit(X[:21].repeat(counts, 0), Y[:21].repeat(counts))
    assert_close(coefficients(weighted), coefficients(repeated))
    assert_close(weighted.scale, repeated.scale)


def test_a_penalty_is_in_the_units_of_the_weights():
    small, large = (fit_linear(X, Y, sample_weight=k * WEIGHTS, l2=k * 50) for k in (1, 1000))
    assert_close(coefficients(large), coefficients(small))


@slow
@pytest.mark.parametrize(("covariance", "kind"), [("robust", "HC3"), ("classical", "nonrobust")])
def test_squared_loss_has_the_errors_of_weighted_least_squares(dtype, covariance, kind):
    model = fit_linear(X, Y, losses.Squared(), sample_weight=WEIGHTS, covariance=covariance)
    expected = sm.WLS(Y, DESIGN, WEIGHTS).fit(cov_type=kind).bse
    assert_close(errors(model), expected, 0, rtol=1e-4 if dtype is np.float32 else 1e-9)


@slow
def test_a_rate_has_the_same_errors_by_the_day_and_by_the_year(rng):
    days = rng.integers(1, 31, N)
    claims = rng.poisson(days / 15 * np.exp(X @ COEF / 4))
    glm = sm.GLM(claims, DESIGN, sm.families.Poisson(), exposure=days)
    fitted = glm.fit()
    left_out = (claims - fitted.mu) / (1 - fitted.get_hat_matrix_diag())
    robust = np.linalg.norm(left_out[:, None] * DESIGN @ fitted.cov_params(), axis=0)
    for exposure in days, days / 365:
        data = {"X": X, "y": claims / exposure, "loss": losses.Poisson(), "sample_weight": exposure}
        assert_close(errors(fit_linear(**data, covariance="classical")), fitted.bse, 0, rtol=1e-3)
        assert_close(errors(fit_linear(**data)), robust, 0, rtol=1e-3)


@pytest.mark.parametrize(
    ("fitter", "loss"),
    [
        (fit_linear, ()),
        pytest.param(fit_linear, (losses.Absolute(),), marks=slow),
        pytest.param(fit_mm, (), marks=slow),
    ],
    ids=["Huber", "Absolute", "MM"],
)
def test_a_heavy_row_does_not_set_the_scale(fitter, loss):
    y = X @ COEF + np.random.default_rng(2).normal(size=N)
    y[0] = X[0] @ COEF + 0.2
    for weight in 1.5 * N, 1e5:
        model = fitter(X, y, *loss, sample_weight=np.r_[weight, np.ones(N - 1)])
        assert model.scale == pytest.approx(1, rel=0.2)
        assert (np.abs(coefficients(model) - np.r_[0, COEF]) < 3 * errors(model)).all()


@slow
def test_shares_with_their_trials_have_the_errors_of_the_single_trials(rng):
    trials = rng.integers(1, 30, N)
    successes = rng.binomial(trials, 1 / (1 + np.exp(-X @ COEF / 2)))
    outcomes = np.concatenate([np.arange(n) < k for n, k in zip(trials, successes, strict=True)])
    fitted = sm.GLM(1.0 * outcomes, DESIGN.repeat(trials, 0), sm.families.Binomial()).fit()
    left_out = fitted.resid_response / (1 - fitted.get_hat_matrix_diag())
    robust = np.linalg.norm(left_out[:, None] * fitted.model.exog @ fitted.cov_params(), axis=0)
    for decimals, slack in (9, 1e-3), (2, 0.01):
        shares = (successes / trials).round(decimals)
        model = fit_linear(X, shares, losses.Logistic(), frequency=trials)
        assert_close(errors(model), robust, 0, slack)
    for shares in (successes / trials).clip(0.01, 0.99), (successes / trials).round(1):
        model = fit_linear(X, shares, losses.Logistic(), frequency=trials)
        assert_close(errors(model), robust, 0, 0.05)


@slow
def test_rates_with_their_exposures_as_frequency_have_the_errors_of_the_counts(rng):
    days = rng.integers(1, 31, N)
    claims = rng.poisson(days * np.exp(X @ COEF / 4))
    expected = sm.GLM(claims, DESIGN, sm.families.Poisson(), exposure=days).fit().bse
    model = fit_linear(X, claims / days, losses.Poisson(), frequency=days)
    assert_close(errors(model), expected, 0, 0.05)


def test_engels_slope_has_the_error_of_a_bootstrap():
    assert fit(*datasets.engel())._errors[1] == pytest.approx(0.032, rel=0.25)


def test_a_level_of_one_row_has_the_error_of_one_row(rng):
    table = np.c_[X[:, :2], np.arange(N) == 7]
    assert fit_linear(table, rng.normal(size=N)).stderr[2] == pytest.approx(1, rel=0.25)


@slow
def test_rows_that_interact_get_no_errors_and_a_reason(rng):
    order = np.argsort(-rng.exponential(np.exp(-X @ COEF)))

    def cox(risks, events):
        return events * (jnp.log(jnp.cumsum(jnp.exp(risks))) - risks)

    model = fit_linear(X[order], np.ones(N), cox, fit_intercept=False)
    assert_close(model.coef, COEF, 0.3)
    with pytest.warns(UserWarning, match="rows interact"):
        assert np.isnan(model.stderr).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frequency": WEIGHTS}, "frequency must be a whole number of rows.*sample_weight"),
        ({"frequency": Y > 3, "sample_weight": Y < 3}, "is zero in every row"),
        ({"covariance": "hc3"}, "covariance must be 'robust' or 'classical'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit_linear(X, Y, **options)
