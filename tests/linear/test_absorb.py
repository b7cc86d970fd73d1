"""Fixed effects that are absorbed, against fits on their indicator columns."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from linear_tools import assert_close, least_pinball_total, pinball_total

from jaxfit import ConvergenceWarning, Status, fit_linear, losses
from jaxfit._linear.labels import Factor
from jaxfit._linear.levels import rank_of

N = 240
FIRM, YEAR = np.arange(N) // 8, np.arange(N) % 8
BOTH = FIRM, YEAR
SQUARED = losses.Squared()


def panel(seed=0):
    rng = np.random.default_rng(seed)
    effects = rng.normal(size=30)[FIRM] + rng.normal(size=8)[YEAR]
    X = rng.normal(size=(N, 3)) + effects[:, None] / 2
    signal = X @ [0.5, -0.3, 0.1] + effects
    return X, signal + rng.standard_t(4, N), rng.poisson(np.exp(1.5 + signal / 2)).astype(float)


def dummies(*factors):
    return np.hstack([np.eye(codes.max() + 1)[codes] for codes in factors])


def with_dummies(X, factors=BOTH):
    """`X`, then independent columns that span the indicators."""
    basis, sizes, _ = np.linalg.svd(dummies(*factors), full_matrices=False)
    return np.c_[X, basis[:, sizes > 1e-8]]


def digits(dtype):
    return 2e-4 if dtype == np.float32 else 1e-6


def test_least_squares_equals_the_fit_on_indicators(dtype):
    X, y, _ = panel()
    weights = np.random.default_rng(1).uniform(0.5, 2, N)
    fit = fit_linear(X, y, SQUARED, absorb=BOTH, sample_weight=weights, covariance="classical")
    reference = sm.WLS(y, with_dummies(X), weights).fit()
    assert (fit.status, fit.rank, fit._dof) == (Status.CONVERGED, 40, 200)
    assert_close(fit.coef, reference.params[:3], digits(dtype))
    assert_close(fit.stderr, reference.bse[:3], 0, digits(dtype))
    assert_close(fit.predict(X, absorb=BOTH), reference.fittedvalues, 10 * digits(dtype))
    assert_close(fit.r_squared, reference.rsquared, digits(dtype))


@pytest.mark.parametrize(
    "loss", [losses.Huber(), pytest.param(losses.Tukey(), marks=pytest.mark.slow)]
)
def test_a_robust_loss_equals_statsmodels_on_indicators(dtype, loss):
    X, y, _ = panel()
    y[::17] += 30
    fit = fit_linear(X, y, loss, absorb=BOTH, covariance="classical")
    model = sm.RLM(y, with_dummies(X), sm.robust.norms.HuberT())
    reference = model.fit(conv="coefs", tol=1e-12, maxiter=5000)
    if isinstance(loss, losses.Tukey):
        model = sm.RLM(y, with_dummies(X), sm.robust.norms.TukeyBiweight())
        reference = model.fit(conv="coefs", tol=1e-12, maxiter=5000, start_params=reference.params)
    assert fit.converged
    assert_close(fit.coef, reference.params[:3], digits(dtype))
    assert_close(fit.stderr, reference.bse[:3], 0, 10 * digits(dtype))


def test_poisson_sets_aside_a_level_of_zeros_and_equals_statsmodels(dtype):
    X, _, counts = panel()
    counts[FIRM == 0] = 0
    offset, kept = np.linspace(-0.5, 0.5, N), FIRM > 0
    fit = fit_linear(
        X,
        counts,
        losses.Poisson(),
        absorb=BOTH,
        offset=offset,
        clusters=FIRM,
        covariance="classical",
    )
    table = with_dummies(X[kept], (FIRM[kept], YEAR[kept]))
    reference = sm.GLM(counts[kept], table, sm.families.Poisson(), offset=offset[kept]).fit(
        tol=1e-13, cov_type="cluster", cov_kwds={"groups": FIRM[kept], "use_correction": False}
    )
    # The firms are nested in the clusters, so only the 8 years count beside the 3 columns.
    correction = np.sqrt(29 / 28 * 231 / (232 - 11))
    assert (fit.converged, fit._absorbed.n_separated, fit._dof) == (True, 8, 28)
    assert_close(fit.coef, reference.params[:3], digits(dtype))
    assert_close(fit.stderr, correction * reference.bse[:3], 0, digits(dtype))
    predicted = fit.predict(X, absorb=BOTH, offset=offset)
    assert_close(predicted, np.r_[np.zeros(8), reference.fittedvalues], 0, 10 * digits(dtype))


@pytest.mark.usefixtures("float64")
def test_effects_that_only_run_off_together_leave_the_coefficients_right():
    X, _, counts = panel()
    # Two panels, which only the zero counts of the first firm's last two rows connect.
    year, is_link = YEAR + 8 * (FIRM >= 15), np.isin(np.arange(N), [6, 7])
    year[is_link], counts[is_link] = 8, 0
    options = {"absorb": (FIRM, year), "clusters": FIRM, "covariance": "classical"}
    fit = fit_linear(X, counts, losses.Poisson(), offset=np.zeros(N), **options)
    table = with_dummies(X[~is_link], (FIRM[~is_link], year[~is_link]))
    reference = sm.GLM(counts[~is_link], table, sm.families.Poisson()).fit(tol=1e-13)
    assert fit.converged
    assert_close(fit.coef, reference.params[:3], 1e-8)


@pytest.mark.slow
def test_a_quantile_reaches_the_optimum_of_its_linear_programme(dtype):
    X, y, _ = panel()
    fit = fit_linear(X, y, losses.Quantile(0.3), absorb=BOTH)
    least = least_pinball_total(with_dummies(X), y, 0.3, np.ones(N))
    assert fit.converged
    assert_close(pinball_total(y - fit.predict(X, absorb=BOTH), 0.3), least, 0, digits(dtype))


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_penalties_bounds_and_sigma_leave_the_effects_free():
    X, y, _ = panel()
    table, sigma = np.c_[X, dummies(FIRM)[:, 1:], dummies(YEAR)[:, 1:]], 1 + YEAR / 4
    spare = np.zeros(36)
    fit = fit_linear(X, y, absorb=BOTH, l1=8.0, bounds=(None, 0.3), sigma=sigma)
    reference = fit_linear(
        table,
        y,
        l1=8.0,
        l1_weights=np.r_[1, 1, 1, spare],
        bounds=(None, np.r_[0.3, 0.3, 0.3, spare + np.inf]),
        sigma=sigma,
    )
    assert (fit.coef[0], fit.coef[2], fit.rank) == (0.3, 0, reference.rank)
    assert_close(fit.predict(X, absorb=BOTH), reference.predict(table), 1e-6)


def test_singletons_change_neither_a_robust_fit_nor_its_errors(dtype):
    X, y, _ = panel()
    # Once the 80 singleton firms are gone, the year of row 159 has no other row either.
    firm, year = np.where(np.arange(N) < 160, FIRM, np.arange(N) - 140), YEAR.copy()
    year[159:162] = 8
    options = {"absorb": (firm, year), "clusters": firm}
    fit = fit_linear(X, y, **options)
    without = fit_linear(X, y, sample_weight=np.arange(N) < 159, **options)
    assert (fit._absorbed.n_singletons, fit._dof, fit.rank) == (81, 19, without.rank + 81)
    for name in ("coef", "stderr", "scale"):
        assert_close(getattr(fit, name), getattr(without, name), 0, 5 * digits(dtype))
    assert_close(fit.predict(X, absorb=(firm, year))[159:], y[159:], 10 * digits(dtype))


def test_the_rank_of_nested_and_disconnected_factors_is_that_of_their_indicators():
    rng, rows = np.random.default_rng(0), np.arange(N)
    origin, target, time = np.indices((6, 8, 5)).reshape(3, -1)
    cases = [
        (FIRM, YEAR + 8 * (FIRM // 10), 0 * rows),
        (FIRM // 3, FIRM, YEAR),
        (YEAR, YEAR + 8 * (FIRM // 5), FIRM),
        (origin * 5 + time, target * 5 + time, origin * 8 + target),
        (rng.permutation(120)[rows // 2], rng.permutation(121)[(rows + 1) // 2], 0 * rows),
    ]
    rank = jax.jit(lambda codes, present: rank_of([Factor(c, 128) for c in codes], present))
    for factors in cases:
        for is_present in (rows >= 0, rows % 60 != 7):
            expected = np.linalg.matrix_rank(dummies(*factors)[is_present])
            assert rank(np.array(factors, np.int32), is_present) == expected


@pytest.mark.usefixtures("float64")
def test_errors_allow_for_the_leverage_of_the_effects():
    X, y, _ = panel()
    within = X - X.reshape(30, 8, 3).mean(axis=1)[FIRM]
    residuals = sm.OLS(y, with_dummies(X, [FIRM])).fit().resid
    bread = np.linalg.inv(within.T @ within)
    leverage = np.einsum("ij,jk,ik->i", within, bread, within)
    scores = within * (residuals / (1 - leverage) / np.sqrt(1 - 1 / 8))[:, None]
    expected = np.sqrt(np.diag(bread @ scores.T @ scores @ bread))
    assert_close(fit_linear(X, y, SQUARED, absorb=FIRM).stderr, expected, 0, 1e-6)

    # Pustejovsky and Tipton's CR2, from the hat matrix of all the columns.
    table = with_dummies(X, [FIRM])
    annihilator, sums = np.eye(N) - table @ np.linalg.pinv(table), []
    for rows in np.arange(N).reshape(30, 8):
        values, vectors = np.linalg.eigh(annihilator[np.ix_(rows, rows)])
        root = vectors[:, 1:] / np.sqrt(values[1:]) @ vectors[:, 1:].T
        sums.append(bread @ within[rows].T @ root @ residuals[rows])
    clustered = fit_linear(X, y, SQUARED, absorb=FIRM, clusters=FIRM)
    assert_close(clustered.stderr, np.linalg.norm(sums, axis=0), 0, 1e-4)


def test_two_ways_of_clustering_equal_the_formula_of_cameron_gelbach_and_miller(dtype):
    X, y, _ = panel()
    frame = pd.DataFrame({"firm": FIRM, "block": [f"b{i % 20 // 2}" for i in range(N)]})
    fit = fit_linear(X[:, :2], y, SQUARED, clusters=frame, covariance="classical")
    model = sm.OLS(y, sm.add_constant(X[:, :2]))
    first, second, both = (
        model.fit(cov_type="cluster", cov_kwds={"groups": g, "use_correction": False}).cov_params()
        for g in (FIRM, np.arange(N) % 20 // 2, FIRM * 10 + np.arange(N) % 20 // 2)
    )
    assert (fit._dof, fit._n_clusters.tolist()) == (9, [30, 10])
    assert_close(fit.covariance, (first + second - both) * 10 / 9 * 239 / 237, digits(dtype) / 100)
    for same in (
        frame.to_numpy(),
        frame.to_dict("list"),
        [frame.firm, frame.block],
        frame.to_numpy().tolist(),
    ):
        again = fit_linear(X[:, :2], y, SQUARED, clusters=same, covariance="classical")
        assert_close(again.stderr, fit.stderr, 0)


def test_a_column_that_the_effects_absorb_is_named(dtype):
    X, y, _ = panel()
    frame = pd.DataFrame({"a": X[:, 0], "age": 1970.3 + YEAR - 0.7 * FIRM, "b": X[:, 1]})
    reference = sm.OLS(y, with_dummies(X[:, :2])).fit()
    options = {"absorb": BOTH, "covariance": "classical", "sample_weight": np.ones(N)}
    with pytest.warns(ConvergenceWarning, match=r"absorb the columns \['age'\]"):
        fit = fit_linear(frame, y, SQUARED, **options)
    assert (fit.status, fit.coef[1], fit.coef.dtype) == (Status.RANK_DEFICIENT, 0, dtype)
    assert_close(fit.coef[::2], reference.params[:2], digits(dtype))
    assert_close(fit._errors[1::2], reference.bse[:2], 0, digits(dtype))

    frame["age"] += frame["b"]
    with pytest.warns(ConvergenceWarning, match=r"\['age', 'b'\] depend on one another"):
        fit = fit_linear(frame, y, SQUARED, **options)
    assert_close(fit._errors[1], reference.bse[0], 0, digits(dtype))
    assert_close(fit.predict(frame, absorb=BOTH), reference.fittedvalues, 10 * digits(dtype))


@pytest.mark.slow
def test_variation_that_float32_cannot_tell_from_the_effects_is_fitted_in_float64():
    X, y, _ = panel()
    fit = fit_linear(X + 1e6 * FIRM[:, None], y, SQUARED, absorb=BOTH)
    assert_close(fit.coef, sm.OLS(y, with_dummies(X)).fit().params[:3], 1e-6)


@pytest.mark.slow
def test_a_level_of_placeholders_changes_no_other_estimate():
    X, y, _ = panel()
    y[FIRM == 0] = 999_999_999
    with jax.enable_x64(True):
        expected = np.asarray(fit_linear(X, y, absorb=BOTH).coef)
    assert_close(fit_linear(X, y, absorb=BOTH).coef, expected, 1e-6)
    assert_close(fit_linear(np.c_[X, dummies(*BOTH)[:, 1:-1]], y).coef[:3], expected, 1e-4)
    with pytest.warns(ConvergenceWarning, match="float32 cannot see the noise"):
        assert fit_linear(X, y.astype(np.float32), absorb=BOTH).status == Status.LOST_DIGITS


def test_a_singleton_that_keeps_a_level_from_being_separated_is_predicted(dtype):
    X, _, counts = panel()
    year = np.where(np.arange(N) == 0, 8, YEAR)
    counts[:8] = [7, 0, 0, 0, 0, 0, 0, 0]
    options = {"absorb": (FIRM, year), "offset": np.zeros(N)}
    fit = fit_linear(X, counts, losses.Poisson(), clusters=FIRM, covariance="classical", **options)
    assert fit.converged
    assert_close(fit.predict(X, **options)[:8], counts[:8], 1e-3)


@pytest.mark.slow
def test_the_errors_of_huber_are_right_with_three_rows_in_each_level(rng):
    firm, X = np.arange(900) // 3, rng.normal(size=(900, 3))
    fits = jax.lax.map(lambda y: fit_linear(X, y, absorb=firm), rng.standard_t(4, (300, 900)))
    assert_close(fits.stderr.mean() / fits.coef.std(), 1, 0.07)


@pytest.mark.slow
def test_levels_of_many_rows_keep_the_digits_of_float32(rng):
    n = 400_000
    codes, weights = np.arange(n) * 3 // n, np.full(n, 0.1) + 0.13 * (np.arange(n) % 2)
    x = rng.normal(size=n) + 30 * codes
    y = x / 2 + 100 * codes + rng.normal(size=n)
    fit = fit_linear(x, y, SQUARED, absorb=codes, sample_weight=weights, covariance="classical")
    reference = sm.WLS(y, np.c_[x, dummies(codes)], weights).fit()
    assert fit.converged
    assert_close([fit.coef[0], fit.stderr[0]], [reference.params[0], reference.bse[0]], 0, 1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("loss", [losses.Huber(), losses.Poisson(), losses.Quantile(0.3)])
def test_derivatives_equal_finite_differences(loss, rng):
    X, y, counts = panel()
    y, weights = counts + 0.5 if loss.link == "log" else y, rng.uniform(0.5, 2, N)
    moves = rng.normal(size=(N, 3)), rng.normal(size=N), rng.normal(size=N)

    def result(step):
        fit = fit_linear(
            X + step * moves[0],
            y + step * moves[1],
            loss,
            sample_weight=weights + step * moves[2] * (loss.link == "log"),
            absorb=BOTH,
            clusters=FIRM,
        )
        errors = fit.stderr.sum() if loss.link == "log" else 0
        return fit.coef[0] + 3 * errors + jnp.sin(fit.predict_raw(X, absorb=BOTH)).mean()

    expected = (result(1e-5) - result(-1e-5)) / 2e-5
    assert_close(jax.grad(result)(0.0), expected, 0, 1e-3)


@pytest.mark.slow
def test_traced_labels_under_vmap_and_a_missing_one_spoils_only_its_own_fit():
    X, y, _ = panel()
    firms = np.stack([10.0 * FIRM, np.where(FIRM == 3, np.nan, FIRM)])
    fits = jax.vmap(lambda firm: fit_linear(X, y, absorb=(firm, YEAR), clusters=(firm, YEAR)))(
        firms
    )
    reference = fit_linear(X, y, absorb=BOTH, clusters=BOTH)
    assert fits.status[1] == Status.INVALID_INPUT
    assert_close(fits.coef[0], reference.coef)
    assert_close(fits._errors[0, 1:], reference.stderr, 0, 1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_a_mesh_gives_the_same_fit_and_gradient(mesh):
    X, _, counts = panel()

    def result(X, mesh):
        fit = fit_linear(X, counts, losses.Poisson(), absorb=BOTH, clusters=BOTH, mesh=mesh)
        return fit.coef[0], (fit.stderr, fit.rank, fit.predict(X, absorb=BOTH))

    split, whole = (jax.grad(result, has_aux=True)(X, where) for where in (mesh, None))
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-7), split, whole)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"absorb": FIRM, "fit_intercept": False}, "add up to an intercept"),
        ({"absorb": FIRM[1:]}, "absorb must have one label for each of 240 rows"),
        ({"absorb": {"firm": FIRM, "year": [None, *YEAR[1:]]}}, r"absorb\['year'\].*none missing"),
        ({"clusters": (FIRM, YEAR, YEAR)}, "one or two columns of labels, not 3"),
    ],
)
def test_bad_labels_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit_linear(*panel()[:2], **options)
