"""`offset=`, in fits and in predictions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from linear_tools import COEF, N, assert_close, coefficients, errors, problem

from jaxfit import Status, fit_groups, fit_linear, fit_mm, losses

X, Y = problem()
_rng = np.random.default_rng(1)
OFFSET, WEIGHTS = np.log(_rng.uniform(0.1, 5, N)), _rng.uniform(0.5, 2, N)
COUNTS = _rng.poisson(np.exp(1 + X @ COEF / 4 + OFFSET))
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("loss", "family", "y"),
    [
        (losses.Poisson(), sm.families.Poisson(), COUNTS),
        pytest.param(losses.Logistic(), sm.families.Binomial(), 1.0 * (COUNTS > 4), marks=slow),
        pytest.param(losses.Tweedie(1.5), sm.families.Tweedie(var_power=1.5), COUNTS, marks=slow),
    ],
    ids=["Poisson", "Logistic", "Tweedie"],
)
def test_a_fit_with_exposures_equals_statsmodels(dtype, loss, family, y):
    fit = fit_linear(X, y, loss, offset=OFFSET, sample_weight=WEIGHTS, covariance="classical")
    peer = sm.GLM(y, sm.add_constant(X), family, offset=OFFSET, var_weights=WEIGHTS).fit(tol=1e-13)
    slack = 2e-5 if dtype is np.float32 else 1e-7
    assert_close(coefficients(fit), peer.params, slack)
    assert_close(fit.predict(X, offset=OFFSET), peer.fittedvalues, 0, 2 * slack)
    assert_close(fit.deviance, peer.deviance, 0, slack)
    assert_close(errors(fit), peer.bse, 0, 10 * slack)
    if not loss.is_likelihood:
        assert f"Dispersion: {str(peer.scale)[:4]}" in fit.summary()
    residuals = fit.diagnose(X, y, sample_weight=WEIGHTS, offset=OFFSET).residuals
    spread = 1 if loss.is_likelihood else np.square(peer.resid_pearson).mean() ** 0.5
    assert_close(residuals, peer.resid_pearson / spread)


def test_a_constant_in_the_offset_moves_only_the_intercept():
    near, far = (fit_linear(X, COUNTS, losses.Poisson(), offset=OFFSET + c) for c in (0, 100))
    assert_close(coefficients(far), coefficients(near) - [100, 0, 0, 0])


@pytest.mark.parametrize(
    "fitter",
    [
        fit_linear,
        pytest.param(fit_mm, marks=slow),
        pytest.param(
            lambda *a, **k: fit_linear(*a, lambda f, y: jnp.hypot(y - f, 1), **k), marks=slow
        ),
        pytest.param(lambda *a, **k: fit_linear(*a, lambda f, y: jnp.abs(y - f), **k), marks=slow),
    ],
    ids=["Huber", "MM", "a user's loss", "a user's kinked loss"],
)
def test_with_no_link_an_offset_comes_off_the_targets(fitter):
    fit, plain = fitter(X, Y + 9 * OFFSET, offset=9 * OFFSET), fitter(X, Y)
    assert_close(coefficients(fit), coefficients(plain))
    assert_close(fit.predict(X, offset=9 * OFFSET), plain.predict(X) + 9 * OFFSET)
    weights = fit.outlier_weights(X, Y + 9 * OFFSET, offset=9 * OFFSET)
    assert_close(weights, plain.outlier_weights(X, Y), 2e-3)


def test_a_huge_offset_costs_no_digits():
    offset = 1e9 * (2 + OFFSET)
    found = fit_linear(X, Y + offset, offset=offset).predict(X, offset=offset)
    assert_close(found - offset, fit_linear(X, Y).predict(X))


@slow
def test_groups_take_their_own_rows_of_the_offset():
    groups = np.arange(N) % 2
    fits = fit_groups(X, COUNTS, groups, losses.Poisson(), offset=OFFSET)
    odd = fit_linear(X, COUNTS, losses.Poisson(), offset=OFFSET, frequency=groups)
    found = fits.predict(X, groups, offset=OFFSET)
    assert_close(found[1::2], odd.predict(X, offset=OFFSET)[1::2], 0, 1e-4)


@slow
def test_derivatives_reach_the_offset_and_a_bad_one_spoils_only_its_lane(float64):
    def fit(shift):
        return fit_linear(X, COUNTS, losses.Poisson(), offset=OFFSET + shift * X[:, 1])

    assert_close(jax.jit(jax.jacrev(lambda shift: fit(shift).coef))(0.3), [0, -1, 0], 1e-9)
    statuses = jax.vmap(fit)(np.array([0.3, np.nan])).status
    assert statuses.tolist() == [Status.CONVERGED, Status.INVALID_INPUT]


def test_bad_offsets_are_named():
    fit = fit_linear(X, Y, offset=OFFSET)
    assert_close(fit.predict(X, offset=0), fit.predict(X, offset=OFFSET) - OFFSET)
    for call, words in [
        (lambda: fit.predict(X), "fitted with an offset.*pass offset="),
        (lambda: fit.predict(X, offset=OFFSET[1:]), "offset has 239 rows"),
        (
            lambda: fit_linear(X, Y, offset=np.r_[-np.inf, OFFSET[1:]]),
            r"exposure of 0.*offset\[0\]",
        ),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_an_offset_can_take_the_digits_that_no_intercept_does():
    large = np.full(len(Y), 1e9)
    fit = fit_linear(X, Y + large, offset=large, fit_intercept=False)
    assert_close(fit.coef, fit_linear(X, Y, fit_intercept=False).coef, 1e-4)
