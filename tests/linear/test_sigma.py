"""Rows whose noise is known: `sigma=`, and precisions as `sample_weight`."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from linear_tools import COEF, N, assert_close, coefficients, errors, problem, strain
from scipy import optimize, sparse

import jaxfit
from jaxfit import Status, fit_curve, fit_groups, fit_linear, fit_mm, fit_path, losses

slow = pytest.mark.slow
X, _NOISY = problem()
DESIGN, TRUTH = sm.add_constant(X), np.r_[3, COEF]
SIGMA = np.random.default_rng(1).lognormal(size=N)
Y = DESIGN @ TRUTH + SIGMA * (_NOISY - DESIGN @ TRUTH)
TIMES = np.linspace(0, 5, 60)
LEVELS = 1000 * np.exp(-1.3 * TIMES)


def decay(params, times):
    return params[0] * jnp.exp(-params[1] * times)


def test_huber_equals_statsmodels_on_rows_over_sigma():
    fit = fit_linear(X, Y, sigma=SIGMA, covariance="classical")
    peer = sm.RLM(Y / SIGMA, DESIGN / SIGMA[:, None]).fit(conv="coefs", maxiter=500, tol=1e-12)
    assert_close(coefficients(fit), peer.params)
    assert_close(errors(fit), peer.bse, 0, 1e-3)
    assert_close(fit.scale, peer.scale)
    assert_close(fit.predict(X), DESIGN @ peer.params)
    assert_close(fit.outlier_weights(X, Y, sigma=SIGMA), peer.weights, 1e-3)
    for unit in 1e-20, 1e20:
        scaled = fit_linear(X, unit * Y, sigma=unit * SIGMA, covariance="classical")
        assert_close(np.asarray(scaled.conf_int()) / unit, fit.conf_int())
        assert_close(scaled.scale, fit.scale)
    file = io.BytesIO()
    jaxfit.save(fit, file)
    with pytest.raises(ValueError, match="fitted with sigma"):
        jaxfit.load(io.BytesIO(file.getvalue())).outlier_weights(X, Y)


@slow
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_squared_loss_is_weighted_least_squares(form):
    fit = fit_linear(form(X), Y, losses.Squared(), sigma=SIGMA)
    peer = sm.WLS(Y, DESIGN, SIGMA**-2).fit(cov_type="HC3")
    assert_close(coefficients(fit), peer.params)
    assert_close(errors(fit), peer.bse, 0, 1e-3)
    assert_close([fit.scale, fit.r_squared], [peer.scale**0.5, peer.rsquared])


@slow
def test_a_path_is_in_the_units_of_the_rows_over_sigma():
    path = fit_path(X, Y, losses.Squared(), sigma=SIGMA, n_penalties=4)
    for i in range(4):
        fit = jax.tree.map(lambda leaf, i=i: leaf[i], path)
        assert strain(fit, X, Y, SIGMA**-2, float(fit.l1)) < 1e-4


@slow
def test_groups_and_mm_take_sigma():
    groups = np.arange(N) % 2
    fits = fit_groups(X, Y, groups, sigma=SIGMA)
    # A row of weight zero may hold any sigma.
    odd = np.where(groups, SIGMA, np.nan)
    alone = fit_linear(X, Y, sigma=odd, sample_weight=groups, covariance="classical")
    assert_close(fits.coef[1], alone.coef)
    mm = fit_mm(X, Y, sigma=SIGMA)
    assert mm.scale == pytest.approx(0.55, rel=0.2)
    assert (np.abs(coefficients(mm) - TRUTH) < np.minimum(3 * errors(mm), 0.05)).all()


@slow
def test_a_curve_equals_scipy_on_residuals_over_sigma(rng):
    sigma = 0.05 * LEVELS
    y = LEVELS + sigma * rng.standard_t(3, 60)
    fit = fit_curve(decay, np.array([500, 1]), TIMES, y, sigma=sigma)
    peer = optimize.least_squares(
        lambda b: (b[0] * np.exp(-b[1] * TIMES) - y) / sigma,
        [500, 1],
        loss="huber",
        f_scale=1.345 * float(fit.scale),
        ftol=1e-14,
    )
    assert_close(fit.params, peer.x, 0, 1e-4)
    assert_close(fit.scale, np.median(np.abs(peer.fun)) / 0.67449, 1e-3)


@slow
@pytest.mark.parametrize("case", ["plane", "decay"])
def test_intervals_cover_with_sigma_and_with_precisions(rng, case):
    if case == "plane":
        truth, sigma = TRUTH, rng.lognormal(0, 1.5, (500, 60))
        y = DESIGN[:60] @ TRUTH + sigma * rng.normal(size=sigma.shape)
    else:
        truth, sigma = np.array([1000, 1.3]), np.tile(0.05 * LEVELS, (500, 1))
        y = LEVELS + sigma * rng.normal(size=sigma.shape)

    def fit(y, sigma, weights):
        if case == "plane":
            return fit_linear(X[:60], y, sigma=sigma, sample_weight=weights)
        return fit_curve(decay, np.array([500, 1]), TIMES, y, sigma=sigma, sample_weight=weights)

    fit_all, ones = jax.jit(jax.vmap(fit)), np.ones_like(sigma)
    for least, noise in (0.93, (sigma, ones)), (0.9, (ones, sigma**-2)):
        fits = fit_all(y, *noise)
        assert fits.converged.all()
        low, high = np.asarray(fits.conf_int()).T
        covered = ((truth > low.T) & (truth < high.T)).mean()
        print(f"coverage {covered:.1%}")
        assert least <= covered <= 0.98
    sigma[0, 5] = 0
    assert (fit_all(y, sigma, ones).status == Status.INVALID_INPUT).nonzero()[0].tolist() == [0]


@slow
def test_the_gradient_for_sigma_matches_finite_differences(float64):
    def slope(power):
        return fit_linear(X, Y, sigma=SIGMA**power).coef[0]

    assert_close(jax.grad(slope)(1.0), (slope(1 + 1e-5) - slope(1 - 1e-5)) / 2e-5, 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": SIGMA * (np.arange(N) != 5)}, r"positive and finite, but sigma\[5\] is 0"),
        ({"sigma": SIGMA[1:]}, "sigma has 239 rows"),
        ({"sigma": 2, "loss": losses.Poisson()}, "sigma divides the residuals"),
    ],
)
def test_a_bad_sigma_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit_linear(X, np.abs(Y), **options)
