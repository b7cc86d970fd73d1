"""`table`, `wald_test` and `confidence_band`, against statsmodels, and the notes of `summary`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from linear_tools import N, assert_close, assert_near, problem
from scipy import optimize, sparse, stats

from jaxfit import fit_curve, fit_groups, fit_linear, losses
from jaxfit._linear.significance import f_tail
from jaxfit.sklearn import RobustRegressor

X, NOISY = problem()
Y = NOISY - 20 * (np.arange(N) % 10 == 0) - X @ [0.9, -1.95, 0.5]
DESIGN, FRAME = sm.add_constant(X), pd.DataFrame(X, columns=["a", "b", "c"])
COUNTS = np.random.default_rng(1).poisson(np.exp(0.5 + 0.1 * X[:, 0]))
CLUSTERS = np.arange(N) % 12
MATRIX, VALUE = np.array([[1, 2, 0, 0], [0, 1, -1, 0.5]]), np.array([3.1, 0.1])
SQUARED = losses.Squared()

CASES = {
    "classical": (Y, SQUARED, {"covariance": "classical"}, lambda: sm.OLS(Y, DESIGN).fit()),
    "HC3": (Y, SQUARED, {}, lambda: sm.OLS(Y, DESIGN).fit(cov_type="HC3", use_t=True)),
    "CR1": (
        Y,
        SQUARED,
        {"covariance": "classical", "clusters": CLUSTERS},
        lambda: sm.OLS(Y, DESIGN).fit(
            cov_type="cluster", cov_kwds={"groups": CLUSTERS}, use_t=True
        ),
    ),
    "poisson": (
        COUNTS,
        losses.Poisson(),
        {"covariance": "classical"},
        lambda: sm.GLM(COUNTS, DESIGN, sm.families.Poisson()).fit(tol=1e-14),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_tables_tests_and_bands_are_those_of_statsmodels(case, dtype):
    y, loss, options, fit_peer = CASES[case]
    fit, peer = fit_linear(FRAME, y, loss, **options), fit_peer()
    table = pd.DataFrame(fit.table(0.9))
    assert list(table) == ["name", "coef", "stderr", "statistic", "p_value", "lower", "upper"]
    assert list(table["name"]) == ["intercept", "a", "b", "c"]
    expected = np.c_[peer.params, peer.bse, peer.tvalues, peer.pvalues, peer.conf_int(0.1)]
    assert_near(table.iloc[:, 1:], expected, dtype, 10)

    for test, restrictions in [
        (fit.wald_test(["a", "c"]), np.eye(4)[[1, 3]]),
        (fit.wald_test(MATRIX, VALUE), (MATRIX, VALUE)),
    ]:
        expected = peer.wald_test(restrictions, scalar=True)
        statistic = expected.statistic / (1 if peer.use_t else 2)
        assert_near([test.statistic, test.p_value], [statistic, expected.pvalue], dtype, 10)
        assert test.df == (2, expected.df_denom if peer.use_t else np.inf)

    prediction = peer.get_prediction(DESIGN[:9])
    if case == "CR1":
        # statsmodels takes this band's degrees of freedom from the rows, unlike its tests'.
        prediction.df, prediction.dist_args = 11, (11,)
    assert_near(fit.confidence_band(FRAME[:9], 0.9), prediction.conf_int(alpha=0.1), dtype)
    assert_near(fit.confidence_band(sparse.csr_array(X[:9])), prediction.conf_int(), dtype)


def test_years_and_their_squares_keep_their_digits(dtype):
    years = 1990.0 + np.arange(N) % 30
    y = Y + 2e-4 * (years - 2000) ** 2
    table = np.c_[years, years**2, X[:, 0]]
    centred = sm.add_constant(np.c_[years - 2005, (years - 2005) ** 2, X[:, 0]])
    fit, peer = fit_linear(table, y, SQUARED), sm.OLS(y, centred).fit(cov_type="HC3", use_t=True)
    expected = peer.f_test(np.eye(4)[1:3]).statistic
    for test in fit.wald_test(["x0", "x1"]), jax.jit(lambda fit: fit.wald_test(["x0", "x1"]))(fit):
        assert_near(test.statistic, expected, dtype, 30)
    # The prediction for 2005 is a restriction on the intercept, which lies 2,000 years away.
    test = fit.wald_test([1, 2005, 2005**2, 0], 3)
    assert_near(test.statistic, peer.f_test(([1, 0, 0, 0], 3)).statistic, dtype, 100)
    widths = np.diff(peer.get_prediction(centred).conf_int())
    assert_near(np.diff(fit.confidence_band(table)), widths, dtype, 30)


def test_a_band_keeps_its_width_far_from_zero():
    near, far = (fit_linear(X, Y + shift, SQUARED).confidence_band(X) for shift in (0, 1e9))
    assert_close(far - 1e9, near)


def test_under_cr2_one_estimate_gets_its_t_test_and_several_hotellings():
    fit = fit_linear(FRAME, Y, SQUARED, clusters=CLUSTERS)
    table, dofs = fit.table(), np.asarray(fit._error_dofs)
    for row, name in enumerate(table["name"]):
        test = fit.wald_test(name)
        assert_close(test.statistic, table["statistic"][row] ** 2, 0, 1e-5)
        assert_close([test.p_value, test.df[1]], [table["p_value"][row], dofs[row]], 1e-6, 1e-5)
    assert_close(fit.confidence_band(np.zeros((1, 3)))[0], fit.conf_int()[0])
    # With the same rows in every cluster, the test is Hotelling's on the clusters' own slopes.
    same = np.tile(X[:20], (12, 1))
    slopes = np.linalg.lstsq(sm.add_constant(X[:20]), Y.reshape(12, 20).T)[0][1:]
    mean = slopes.mean(axis=1)
    expected = 12 * mean @ np.linalg.solve(np.cov(slopes), mean) * (12 - 3) / (3 * 11)
    test = fit_linear(same, Y, SQUARED, clusters=np.arange(N) // 20).wald_test(["x0", "x1", "x2"])
    assert_close([test.statistic, *test.df], [expected, 3, 9], 0, 1e-3)


@pytest.mark.parametrize("q", [1, 3, 40])
def test_the_traced_tail_of_f_is_scipys(q, dtype):
    dof, tail = np.meshgrid([2, 30, 230, 500, 2e4, 1e7, np.inf], [0.9, 0.05, 1e-6])
    statistic = np.where(np.isinf(dof), stats.chi2.isf(tail, q) / q, stats.f.isf(tail, q, dof))
    found = jax.jit(f_tail)(statistic.astype(dtype), q, dof.astype(dtype))
    assert_close(found, tail, 0, 1e-3 if dtype is np.float32 else 1e-8)


def results(fit):
    table = fit.table()
    del table["name"]
    return (
        table,
        fit.wald_test(["x0", "x2"], [0.1, 0]),
        fit.wald_test(MATRIX),
        fit.confidence_band(X),
    )


def test_transforms_give_the_same_results(dtype):
    fits = [fit_linear(X, y, SQUARED) for y in (Y, Y[::-1])]
    batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *fits)
    expected = jax.tree.map(lambda *leaves: np.stack(leaves), *map(results, fits))
    found = jax.jit(jax.vmap(results))(batch)
    jax.tree.map(lambda a, b: assert_near(a, b, dtype, 10), found, expected)
    assert_near(batch.wald_test(MATRIX).p_value, expected[2].p_value, dtype)
    assert list(batch.table()["fit"]) == [0] * 4 + [1] * 4


def test_a_transform_may_close_over_a_fit():
    fit = fit_linear(X, Y, SQUARED)
    jax.tree.map(assert_close, jax.jit(lambda: results(fit))(), results(fit))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_band_stays_on_the_mesh_of_its_rows(kind):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType[kind],))
    fit, rows = fit_linear(X, Y, SQUARED), jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    for band in fit.confidence_band(rows), jax.jit(fit.confidence_band)(rows):
        assert band.sharding.num_devices == 4
        assert_close(band, fit.confidence_band(X))


@pytest.mark.slow
def test_gradients_match_finite_differences(float64):
    def numbers(y):
        table, by_name, by_matrix, band = results(fit_linear(X, y, SQUARED))
        return jnp.stack([table["p_value"][2], by_name.p_value, by_matrix.statistic, band[0, 1]])

    direction = np.random.default_rng(2).normal(size=N)
    expected = (numbers(Y + 1e-5 * direction) - numbers(Y - 1e-5 * direction)) / 2e-5
    assert_close(jax.jit(jax.jacrev(numbers))(Y) @ direction, expected, 1e-8, 1e-5)


def decay(params, x):
    return params["size"] * jnp.exp(-params["shape"][0] * x) + params["shape"][1]


def test_a_curves_band_is_that_of_the_delta_method(dtype):
    def in_numpy(x, rate, floor, size):
        return size * np.exp(-rate * x) + floor

    x = np.linspace(0, 5, N)
    y = in_numpy(x, 0.8, 0.5, 3) + 0.1 * X[:, 0]
    start = {"size": 2, "shape": [1, 0]}
    fit = fit_curve(decay, start, x, y, SQUARED, covariance="classical")
    best = optimize.curve_fit(in_numpy, x, y, [1, 0, 2], xtol=1e-14, ftol=1e-14)[0]
    decayed = np.exp(-best[0] * x)
    jacobian = np.c_[-best[2] * x * decayed, np.ones(N), decayed]
    # The curve's linearisation at the fit is an ordinary regression on its Jacobian.
    peer = sm.OLS(y - in_numpy(x, *best) + jacobian @ best, jacobian).fit()
    shift = (in_numpy(x, *best) - jacobian @ best)[:, None]
    expected = peer.get_prediction(jacobian).conf_int() + shift
    for band in fit.confidence_band(x), jax.jit(lambda fit: fit.confidence_band(x))(fit):
        assert_near(band, expected, dtype)
    assert fit.table()["name"] == ["shape.0", "shape.1", "size"]
    assert_near(fit.table()["stderr"], peer.bse, dtype, 10)
    expected = peer.f_test((np.eye(3)[:2], [0.8, 0.5])).pvalue
    assert_near(fit.wald_test("shape", [0.8, 0.5]).p_value, expected, dtype, 30)
    assert fit.confidence_band(1.0).shape == (2,)
    slope = jax.grad(lambda p: fit.with_params(p).confidence_band(x)[5, 1])(fit.params)["size"]
    assert_close(slope, decayed[5], 0.01)


@pytest.mark.slow
def test_quantiles_and_groups_have_a_result_for_each_fit():
    quantiles = fit_linear(X, Y, losses.Quantile([0.25, 0.75]))
    labels = np.where(np.arange(N) % 2, "odd", "even")
    groups = fit_groups(X, Y, labels, SQUARED)
    assert list(quantiles.table()["quantile"]) == [0.25] * 4 + [0.75] * 4
    assert list(groups.table()["group"]) == ["even"] * 4 + ["odd"] * 4
    for i in 0, 1:
        for batch, band in [
            (quantiles, quantiles.confidence_band(X)[i::2, i]),
            (groups, groups.confidence_band(X, groups=labels)[i::2]),
        ]:
            one = jax.tree.map(lambda leaf, i=i: leaf[i], batch)
            assert_close(band, one.confidence_band(X[i::2]))
            assert_close(batch.wald_test(MATRIX).statistic[i], one.wald_test(MATRIX).statistic)
            assert_close(batch.table()["upper"][4 * i : 4 * i + 4], one.table()["upper"])
    twins = np.where((labels == "odd")[:, None], X[:, [0, 0, 2]], X)
    with pytest.warns(UserWarning, match=r"NaN for 1 fits.*\['x1'\].*depend on one another"):
        assert list(np.isnan(fit_groups(twins, Y, labels, SQUARED).wald_test("x1").p_value)) == [
            0,
            1,
        ]


@pytest.mark.parametrize(
    ("table", "options", "arguments", "message"),
    [
        (FRAME, {}, ("A",), r"'A', which is none of the estimates.*It has \['a'\]"),
        (FRAME, {}, ([],), "at least one"),
        (FRAME, {}, (np.eye(3),), r"a column for each of the 4 estimates \['intercept', 'a'"),
        (FRAME, {}, (["a", "b"], [1, 2, 3]), "each of the 2 restrictions"),
        (FRAME, {}, ([0, 1, np.nan, 0],), "restrictions.*finite"),
        (FRAME, {}, ([*MATRIX, MATRIX.sum(axis=0) / 3],), "row 2 .* follows from the rows before"),
        (FRAME, {}, (np.tri(5, 4),), "row 4 .* follows from the rows before"),
        (FRAME, {}, (MATRIX * [[1], [0]],), "row 1 of restrictions: it is all zeros"),
        (FRAME, {"l2": 1.0}, ("b",), r"\['b'\].*l1 or l2 biases"),
        (FRAME, {"fit_intercept": False}, ("intercept",), r"\['intercept'\]"),
        (FRAME.assign(c=FRAME.a), {}, (["b", "c"],), r"test \['c'\].*depend on one another"),
        (
            FRAME,
            {"clusters": CLUSTERS % 3, "covariance": "classical"},
            (["a", "b", "c"],),
            r"3 restrictions at once, on \['a', 'b', 'c'\]: the 3 clusters",
        ),
    ],
)
def test_a_restriction_that_cannot_be_tested_is_named(table, options, arguments, message):
    fit = fit_linear(table, Y, SQUARED, **options)
    with pytest.raises(ValueError, match=message):
        fit.wald_test(*arguments)


def test_what_depends_on_a_missing_error_is_nan():
    fit = fit_linear(np.c_[X[:, :2], np.full(N, 7)], Y, SQUARED)
    assert np.isnan(jax.jit(lambda fit: fit.wald_test(["x0", "x2"]).p_value)(fit))
    with pytest.warns(UserWarning, match="columns are constant"):
        band = fit.confidence_band([[0, 1, 7], [0, 1, 8]])
    assert np.isnan(band).tolist() == [[False, False], [True, True]]
    with pytest.warns(UserWarning, match="l1 or l2 biases"):
        assert np.isnan(fit_linear(X, Y, SQUARED, l2=1.0).confidence_band(X)).all()


def test_a_summary_omits_an_intercept_that_is_not_fitted():
    fit = fit_linear(FRAME, Y, SQUARED, fit_intercept=False)
    assert "\nintercept" not in fit.summary()
    assert fit.table()["coef"][0] == fit.table()["stderr"][0] == 0


def test_a_category_is_tested_by_its_name_and_folded_in_the_summary():
    frame = FRAME.assign(shop=[f"s{i % 20:02}" for i in range(N)])
    fit = RobustRegressor("squared", covariance="classical").fit(frame, Y).model_
    dummies = sm.OLS(Y, np.c_[DESIGN, np.eye(20)[np.arange(N) % 20, 1:]]).fit()
    statistic, p_value, _ = dummies.compare_f_test(sm.OLS(Y, DESIGN).fit())
    test = fit.wald_test("shop")
    assert_close([test.statistic, test.p_value, *test.df], [statistic, p_value, 19, N - 23])
    text = fit.summary()
    assert text.count("\nshop=") == 5
    assert "\n... and 14 more levels of shop: see table()\n" in text
    assert len(fit.table()["name"]) == 23


@pytest.mark.parametrize(
    ("case", "changes", "lines"),
    [
        ("classical", {}, ["Sample: 240 rows.", "errors: classical, which assume noise"]),
        ("HC3", {"frequency": np.full(N, 5)}, ["Sample: 1,200 rows.", "heteroscedasticity (HC3)"]),
        ("CR1", {}, ["240 rows in 12 clusters.", "clustered (CR1), with 11 degrees of freedom"]),
        (
            "HC3",
            {"clusters": (CLUSTERS, np.arange(N) // 12)},
            [
                "in 12 clusters and 20 clusters.",
                "in two ways, with a correction for leverage (CR2)",
            ],
        ),
        ("poisson", {}, ["classical, from the likelihood's observed information"]),
        ("poisson", {"covariance": "robust"}, ["robust to a misspecified variance"]),
    ],
)
def test_the_summary_states_the_sample_and_names_the_errors(case, changes, lines):
    y, loss, options, _ = CASES[case]
    text = fit_linear(X, y, loss, **options | changes).summary()
    assert all(line in text for line in lines), text
