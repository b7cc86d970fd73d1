"""`Distribution` against SciPy, and the survival curves of `Cox` against their definition."""

import functools
import pickle
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from boosting_tools import N, slow
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxfit
from jaxfit import Status, fit_boosting, losses
from jaxfit.losses import Distribution

SCIPY = {
    "normal": stats.norm,
    "student_t": lambda location, scale: stats.t(4, location, scale),
    "lognormal": lambda median, sigma: stats.lognorm(sigma, scale=median),
    "gamma": lambda mean, shape: stats.gamma(shape, scale=mean / shape),
    "negative_binomial": lambda mean, d: stats.nbinom(1 / d, 1 / (1 + d * mean)),
    "weibull": lambda median, k: stats.weibull_min(k, scale=median / np.log(2) ** (1 / k)),
    "beta": lambda mean, precision: stats.beta(mean * precision, (1 - mean) * precision),
}
PARAMETERS = {
    "normal": [(0, 1), (-3, 0.1), (2e6, 1e6)],
    "student_t": [(0, 1), (-3, 0.1), (2e6, 1e6)],
    "lognormal": [(1, 1), (0.01, 3), (1e6, 0.2)],
    "gamma": [(1, 2), (5, 0.2), (1e6, 400)],
    "negative_binomial": [(3, 0.5), (40, 20), (1e6, 0.01), (30, 1e-4)],
    "weibull": [(1, 1), (0.01, 0.4), (1e6, 8)],
    "beta": [(0.5, 5), (0.1, 3), (0.7, 2000)],
}
# The limits of each case, as levels of the CDF: exact, left, right, wide and narrow.
LEVELS = np.array(
    [
        *((level, level) for level in (1e-4, 0.3, 0.999)),
        *((0, level) for level in (1e-4, 0.3, 0.9, 1)),
        *((level, 1) for level in (0.01, 0.5, 0.7, 1 - 1e-6)),
        *((0.1, 0.9), (1e-4, 1e-2), (0.99, 0.9999), (0.6, 0.7), (0.4, 0.401)),
    ]
)
SCALED = {"loc": "identity", "scale": "log"}
every_family = pytest.mark.parametrize("name", SCIPY)


def parameters_of(name, raw):
    inverse = {"normal": np.positive, "student_t": np.positive, "beta": special.expit}
    return inverse.get(name, np.exp)(raw[:, 0]), np.exp(raw[:, 1])


def cases(name, dtype):
    """Raw predictions and limits that `dtype` holds exactly, and the size of a unit of each."""
    first, second = np.repeat(PARAMETERS[name], len(LEVELS), axis=0).T.astype(float)
    levels = np.tile(LEVELS, (len(PARAMETERS[name]), 1)).T
    limits = SCIPY[name](first[None], second[None]).ppf(levels)
    limits = np.where(levels == 0, -np.inf, limits).astype(dtype).astype(float)
    link = {"normal": np.positive, "student_t": np.positive, "beta": special.logit}.get(
        name, np.log
    )
    raw = np.c_[link(first), np.log(second)].astype(dtype).astype(float)
    moved = SCIPY[name](*parameters_of(name, raw)).ppf([[0.3], [0.7]])
    width = np.subtract(*link(np.maximum(moved, 1) if name[:2] == "ne" else moved)[::-1])
    return raw, *limits, np.c_[width if link is np.positive else width.clip(0.01, 1), 1 + 0 * width]


def reference(name, raw, lower, upper):
    frozen, is_count = SCIPY[name](*parameters_of(name, raw)), name == "negative_binomial"
    below = lower - is_count
    is_high = frozen.cdf(below) > 0.5
    chance = np.where(
        is_high, frozen.sf(below) - frozen.sf(upper), frozen.cdf(upper) - frozen.cdf(below)
    )
    exact = (frozen.logpmf if is_count else frozen.logpdf)(np.where(lower == upper, lower, 0.5))
    return -np.where(lower == upper, exact, np.log(np.where(lower == upper, 1, chance)))


@jax.jit
def derivatives(loss, raw, targets, direction):
    """The rows' losses, their gradients, and their second derivatives along `direction`."""
    gradients, curvatures = jax.jvp(lambda F: loss.gradient(F, targets), (raw,), (direction,))
    return loss(raw, targets), gradients, (curvatures * direction).sum(axis=1)


@functools.cache
def evaluated(name, dtype):
    raw, lower, upper, units = cases(name, dtype)
    return jax.device_get(derivatives(Distribution(name), raw, (lower, upper), units))


@every_family
def test_values_and_two_derivatives_are_scipys(name, dtype):
    raw, lower, upper, units = cases(name, dtype)
    values, gradients, curvatures = evaluated(name, dtype)

    def stencil(direction, weights):
        steps = (raw + 0.01 * k * direction for k in range(-2, 3))
        return np.dot(weights, [reference(name, moved, lower, upper) for moved in steps]) / 12

    # In float64 the limit is the accuracy of the finite differences.
    tolerance = 2e-3 if dtype is np.float32 else 1e-5
    close = functools.partial(assert_allclose, rtol=tolerance, atol=tolerance)
    close(values, reference(name, raw, lower, upper), atol=tolerance / 10, rtol=tolerance / 1000)
    for k, direction in enumerate(np.eye(2)):
        close(gradients[:, k] * units[:, k], stencil(units * direction, [1, -8, 0, 8, -1]) / 0.01)
    expected = stencil(units, [-1, 16, -30, 16, -1]) / 0.01**2
    close(curvatures, expected, atol=10 * tolerance, rtol=10 * tolerance)


@every_family
def test_far_tails_stay_finite_and_keep_their_gradient(name):
    raw, lower, upper, units = cases(name, np.float32)
    raw[:] = 0, np.log(0.01) * Distribution(name)._family.spread_power ** -1
    far = {"beta": (1e-30, 1 - 1e-7), "negative_binomial": (0, 1e6)}
    low, high = far.get(name, (-1e6, 1e6) if name in ("normal", "student_t") else (1e-30, 1e6))
    limits = [(-np.inf, low), (high, np.inf), (low, high), (-np.inf, np.inf), (high, high)]
    lower[:], upper[:] = np.resize(limits, (len(raw), 2)).T
    values, gradients, curvatures = derivatives(Distribution(name), raw, (lower, upper), units)
    assert all(np.isfinite(part).all() for part in (values, gradients, curvatures))
    assert gradients[0, 0] > 0 > gradients[1, 0]
    assert_allclose(values[2:4], 0, atol=1e-5)


@every_family
def test_exact_values_the_frozen_distribution_and_the_start(name, rng):
    loss, (raw, *_) = Distribution(name), cases(name, np.float32)
    y = SCIPY[name](*parameters_of(name, raw)).ppf(0.3).astype(np.float32).astype(float)
    assert_allclose(jax.jit(loss)(raw, y), reference(name, raw, y, y), atol=2e-4)
    assert_allclose(loss.predictive_distribution(raw).ppf(0.3), y, rtol=1e-6)
    assert_allclose(loss.inverse_link(raw), np.c_[parameters_of(name, raw)], rtol=1e-5)

    truth = raw[2 * len(LEVELS)]
    sample = SCIPY[name](*PARAMETERS[name][2]).rvs(4000, random_state=rng).astype(np.float32)
    start = jax.jit(lambda y: loss.starting_constant(y, jnp.mean))(sample)
    assert_allclose(start[0], truth[0], rtol=0.03)
    assert_allclose(start[1], truth[1], atol=0.3)


def test_huge_counts_and_shapes_keep_their_digits():
    # With `gammaln`, float32 would be wrong here by more than 1.
    for name, parameters, y in [
        ("negative_binomial", (1, 1e-8), 3.0),
        ("negative_binomial", (1e7, 0.1), 1.2e7),
        ("gamma", (1, 1e7), 1 + 2**-11),
        ("beta", (0.5, 1e7), 0.5 + 2**-13),
    ]:
        raw = np.log([parameters]) * [[name != "beta", 1]]
        y = np.array([y])
        assert_allclose(jax.jit(Distribution(name))(raw, y), reference(name, raw, y, y), atol=2e-3)


def test_the_limits_of_a_count_are_both_included():
    loss, raw = Distribution("negative_binomial"), np.log([[3, 0.5]] * 4)
    chances = np.exp(-jax.jit(loss)(raw, (np.array([0, 2, 2, 3]), np.array([0, 2, 4, np.inf]))))
    pmf = SCIPY["negative_binomial"](3, 0.5).pmf(np.arange(5))
    assert_allclose(chances, [pmf[0], pmf[2], pmf[2:].sum(), 1 - pmf[:3].sum()], rtol=1e-5)


@pytest.mark.parametrize(
    "library", ["numpyro.distributions", pytest.param("distrax", marks=pytest.mark.slow)]
)
def test_a_users_family_is_censored_like_a_built_in_one(library):
    loss = Distribution(__import__(library, fromlist=["Normal"]).Normal, SCALED)
    raw, lower, upper, units = cases("normal", np.float32)
    found = derivatives(loss, raw, (lower, upper), units)
    # numpyro has no survival function, and `1 - cdf` resolves 1e-6 to only a few percent.
    rows = np.resize((LEVELS[:, 0] < 0.99999) | (library == "distrax"), len(raw))
    for actual, expected in zip(found, evaluated("normal", np.float32), strict=True):
        scale = units if actual.ndim == 2 else 1
        assert_allclose((actual * scale)[rows], (expected * scale)[rows], rtol=2e-3, atol=2e-3)


def test_a_users_limits_may_lie_outside_the_support():
    import numpyro.distributions as dist

    loss, raw = (
        Distribution(dist.Weibull, {"scale": "log", "concentration": "log"}),
        np.ones((1, 2)),
    )
    truth, times = stats.weibull_min(np.e, scale=np.e), np.array([-1.0, 0, 2])
    assert_allclose(loss.survival_curves(raw, times)[0], truth.sf(times), rtol=1e-5)
    wide, tight = ((np.array([lower]), np.array([2.0])) for lower in (-5.0, -np.inf))
    assert_allclose(loss(raw, wide), -truth.logcdf(2), rtol=1e-5)
    assert_allclose(*(loss.gradient(jnp.asarray(raw), y) for y in (wide, tight)), equal_nan=False)


def test_a_cdf_alone_gives_finite_tails_and_an_impossible_row_gives_nan():
    import numpyro.distributions as dist

    loss = Distribution(dist.Weibull, {"scale": "log", "concentration": "log"})
    limits = np.array([[0, 1], [2, np.inf], [50, np.inf], [1, 1e30], [-1, -1]]).T
    values, gradients, curvatures = derivatives(
        loss, np.zeros((5, 2)), tuple(limits), np.ones((5, 2))
    )
    assert_allclose(np.array(values)[[0, 1, 3]], [-np.log1p(-np.exp(-1)), 2, 1], rtol=1e-5)
    assert np.isfinite(np.c_[values, gradients, curvatures][:4]).all()
    assert np.isnan(gradients[4, 0])


def with_row_7(value, filler=1.0):
    return np.where(np.arange(N) == 7, value, filler)


@pytest.mark.parametrize(
    ("name", "y", "message"),
    [
        ("gamma", with_row_7(0), r"y\[7\] is 0.0, .* positive and finite"),
        ("normal", with_row_7(np.inf), r"y\[7\] is inf, .* must be finite"),
        ("negative_binomial", with_row_7(1.5), r"y\[7\] is 1.5, .* whole number"),
        ("beta", with_row_7(1, 0.5), r"y\[7\] is 1.0, .* between 0 and 1"),
        ("beta", with_row_7(1 - 1e-12, 0.5), r"y\[7\] .* float32 rounds"),
        ("normal", (with_row_7(3), np.ones(N)), r"y\[7\] is \[3.0, 1.0\], whose lower limit is"),
        ("weibull", (np.ones(N), with_row_7(np.nan)), r"y\[7\] .* An open end is inf"),
        ("weibull", (with_row_7(-1), np.ones(N)), r"y\[7\] is \[-1.0, 1.0\], .* positive"),
        ("weibull", (with_row_7(-np.inf), with_row_7(0)), r"y\[7\] is \[-inf, 0.0\]"),
        ("normal", (with_row_7(np.inf), with_row_7(np.inf)), r"y\[7\] is \[inf, inf\]"),
        ("normal", np.ones((N, 2)), r"as the tuple \(lower, upper\)"),
        ("normal", (np.ones(N),) * 3, r"or the tuple \(lower, upper\)"),
    ],
)
def test_bad_targets_are_refused_with_their_row(X, name, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_boosting(X, y, Distribution(name))


def test_bad_families_are_refused_with_the_cure(X):
    import numpyro.distributions as dist

    def by_row(loc, scale):
        return SimpleNamespace(log_prob=lambda y: -jnp.square((y - loc) / scale)[:, None])

    def plain(loc, scale):
        return SimpleNamespace(log_prob=lambda y: -jnp.square((y - loc) / scale))

    gamma, ones = Distribution(dist.Gamma, {"concentration": "log", "rate": "log"}), np.ones(N)
    for call, message in [
        (lambda: Distribution("poisson"), "family must be one of"),
        (lambda: Distribution("gamma", df=3), "df belongs to"),
        (lambda: Distribution("gamma", SCALED), "pass a function"),
        (lambda: Distribution(dist.Normal), "links must be a dict"),
        (lambda: Distribution(dist.Normal, {"loc": "probit"}), "link of 'loc' must be"),
        (lambda: Distribution(dist.Normal, {"mean": "log"}), "the names in links"),
        (lambda: Distribution(dist.Normal, SCALED, start={"scale": 0}), "must be positive"),
        (lambda: Distribution(dist.Normal, SCALED, start={"mean": 0}), "start must be a dict"),
        (lambda: Distribution(lambda loc, scale: loc, SCALED), "use losses.Custom"),
        (lambda: Distribution(lambda **p: dist.Normal(jnp.c_[*p.values()]), SCALED), "to_event"),
        (lambda: fit_boosting(X, ones, Distribution(by_row, SCALED)), "for each row"),
        (lambda: fit_boosting(X, (ones, ones), Distribution(plain, SCALED)), "need a CDF"),
        (lambda: fit_boosting(X, (ones, ones), gamma), "Use the built-in family"),
        (lambda: fit_boosting(X, with_row_7(-2), gamma), r"y\[7\] is -2.0, .* support"),
        (lambda: losses.Huber().predictive_distribution(ones), "predicts no distribution"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def censored(y, X):
    """A fifth of the rows are open below, a fifth open above, and a fifth lie in an interval."""
    kind, cut = np.arange(len(y)) % 5, np.median(y) + 0.3 * y.std() * X[:, 2]
    lower = np.where((kind == 0) & (y > cut), cut, y)
    upper = np.where((kind == 1) & (y < cut), cut, y)
    limits = np.where(upper > y, -np.inf, lower), np.where(lower < y, np.inf, upper)
    return limits[0] - 0.02 * y.std() * (kind == 2), limits[1] + 0.02 * y.std() * (kind == 2)


@slow
def test_censored_normal_targets_follow_their_units_and_offsets(X, X_new, rng):
    y = 2 * X[:, 0] + np.exp(0.5 * X[:, 1]) * rng.normal(size=N)
    lower, upper = censored(y, X)
    fit = functools.partial(fit_boosting, X, loss=Distribution("normal"), n_trees=60, max_depth=2)
    model = fit((lower, upper), offset=0)
    plain = np.asarray(model.predict(X_new, offset=0))
    assert np.abs(plain[:, 0] - 2 * X_new[:, 0]).mean() < 0.4
    assert np.corrcoef(np.log(plain[:, 1]), X_new[:, 1])[0, 1] > 0.7
    for factor, shift, offset in (1e-9, 0, 0), (1e6, 0, 0), (1, 1e9, 0), (1, 0, 1e6 * X[:, 2]):
        moved = fit(
            (factor * lower + shift + offset, factor * upper + shift + offset), offset=offset
        )
        frozen = moved.predict_distribution(X_new, offset=0)
        found = np.c_[frozen.mean() - shift, frozen.std()] / factor
        assert np.abs(found - plain).mean() < 0.01

    exact = np.where(X[:, 0] > 0, 3.0, y)
    for targets in exact, np.full(N, 3.0):
        model = fit((targets, targets), offset=0, learning_rate=1.0)
        assert model.status == Status.COMPLETED
        assert np.isfinite(model.predict(X, offset=0)).all()
    with pytest.raises(ValueError, match="same kind of loss"):
        fit((lower, upper), offset=0, init=model, loss=Distribution("student_t"))


@slow
@pytest.mark.parametrize("name", ["gamma", "weibull", "lognormal"])
def test_amounts_follow_their_units_and_exact_rows_do_no_harm(name, X, X_new, rng):
    y = SCIPY[name](np.exp(X[:, 0]), 0.5 if name == "lognormal" else 3).rvs(random_state=rng)
    fit = functools.partial(fit_boosting, X, loss=Distribution(name), n_trees=60, max_depth=2)
    plain = np.log(fit(y).predict(X_new))
    assert np.abs(plain[:, 0] - X_new[:, 0]).mean() < 0.2
    for factor in 1e-9, 1e6:
        found = np.log(fit(factor * y).predict(X_new) / np.array([[factor, 1]]))
        assert np.abs(found - plain).mean() < 0.01
    for targets in np.where(X[:, 0] > 0, 3.0, y), np.full(N, 3.0):
        model = fit(targets, learning_rate=1.0)
        assert model.status == Status.COMPLETED
        assert np.isfinite(model.predict(X)).all()
        assert_allclose(np.median(model.predict(X)[X[:, 0] > 0.1, 0]), 3, rtol=1e-3)


@slow
def test_an_exposure_moves_the_mean_of_a_count_alone(X, rng):
    exposure, loss = rng.uniform(1, 100, N), Distribution("negative_binomial")
    y = SCIPY["negative_binomial"](2 * exposure, 0.25).rvs(random_state=rng)
    model = fit_boosting(X, y, loss, offset=np.log(exposure), n_trees=2)
    rates = model.predict(X, offset=0)
    assert_allclose(rates.mean(axis=0), [2, 0.25], rtol=0.15)
    assert_allclose(model.predict(X, offset=np.log(10)), rates * np.array([[10, 1]]), rtol=1e-5)
    curves = model.predict_survival(X, [0, 2], offset=0)
    frozen = SCIPY["negative_binomial"](*np.array(rates, float).T)
    assert_allclose(curves, np.c_[frozen.sf(0), frozen.sf(2)], rtol=1e-5)
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda X: model.predict_survival(X, [1.0], offset=0))(X)
    # Counts that vary less than Poisson's have no best dispersion but zero.
    for y in rng.binomial(4, 0.5, N), np.zeros(N, int):
        model = fit_boosting(X, y, loss, offset=0, n_trees=30, learning_rate=1.0)
        assert_allclose(model.predict_distribution(X, offset=0).mean().mean(), y.mean(), atol=0.1)


@pytest.mark.parametrize("name", ["gamma", "weibull"])
def test_the_third_derivatives_that_the_gradient_of_a_fit_needs(name, float64):
    raw, lower, upper, units = cases(name, np.float64)

    def curvatures(raw):
        return derivatives(Distribution(name), raw, (lower, upper), units)[2]

    _, found = jax.jvp(curvatures, (raw,), (units,))
    expected = (curvatures(raw + 1e-4 * units) - curvatures(raw - 1e-4 * units)) / 2e-4
    assert_allclose(found, expected, rtol=1e-4, atol=1e-3)


@slow
def test_a_family_of_two_targets(X, rng):
    import numpyro.distributions as dist

    def pair(first, second, scale):
        return dist.Normal(jnp.stack([first, second], axis=-1), scale[:, None]).to_event(1)

    loss = Distribution(pair, {"first": "identity", "second": "identity", "scale": "log"})
    y = X[:, :2] + 0.5 * rng.normal(size=(N, 2))
    made = fit_boosting(X, y, loss, n_trees=150, max_depth=2).predict_distribution(X)
    assert np.abs(made.mean - X[:, :2]).mean() < 0.25
    assert_allclose(made.variance.mean(), 0.25, rtol=0.25)
    with pytest.raises(TypeError, match="needs y as one array"):
        fit_boosting(X, tuple(y.T), loss)


def cox_curves(raw, time, event, weights, raw_new, times):
    """Breslow's estimate with Efron's rule for ties, one event time after another."""
    hazards, risks = np.zeros(len(times)), weights * np.exp(np.asarray(raw, float))
    for moment in np.unique(time[event & (weights > 0)]):
        tied = event & (time == moment) & (weights > 0)
        sets = risks[time >= moment].sum() - np.arange(tied.sum()) / tied.sum() * risks[tied].sum()
        hazards += (times >= moment) * (weights[tied].mean() / sets).sum()
    return np.exp(-np.outer(np.exp(np.asarray(raw_new, float)), hazards))


@pytest.fixture
def patients(X, rng):
    """Timestamps with many ties, which float32 could not tell apart."""
    time = 1.7e9 + np.ceil(20 * rng.exponential(np.exp(-X[:, 0])))
    weights = rng.uniform(0.5, 2, N) * (rng.random(N) < 0.9)
    return (
        time,
        rng.random(N) < 0.7,
        weights,
        0.3 * X[:, 1],
        1.7e9 + np.array([0, 1, 1.5, 7, 40, 1e5]),
    )


@slow
def test_cox_curves_with_weights_offsets_ties_and_early_stopping(X, X_new, patients, tmp_path):
    time, event, weights, offset, times = patients
    options = {"sample_weight": weights, "offset": offset, "learning_rate": 0.5, "patience": 3}
    options["validation"] = X_new, (time, event), None, offset
    fit = functools.partial(fit_boosting, X, (time, event), losses.Cox(), **options)

    def check(model):
        raw, new = (model.predict_raw(rows, offset=offset) for rows in (X, X_new))
        curves = model.predict_survival(X_new, times, offset=offset)
        assert_allclose(curves, cox_curves(raw, time, event, weights, new, times), atol=1e-5)
        return curves

    first = fit(n_trees=3, patience=100, validation=(X, (time, event), None, offset))
    model = fit(n_trees=20, init=first)
    assert 0 < first.n_trees <= model.n_trees < 20
    check(first)
    jaxfit.save(model, tmp_path / "cox.npz")
    for copy in jaxfit.load(tmp_path / "cox.npz"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.predict_survival(X_new, times, offset=offset), check(model))

    def stop(model):
        raise KeyboardInterrupt

    with pytest.raises(jaxfit.FitInterrupted) as interrupt:
        fit(n_trees=1, init=first, callback=stop)
    with pytest.raises(ValueError, match="holds no baseline hazard"):
        interrupt.value.model.predict_survival(X, times, offset=0)
    check(fit(n_trees=0, init=interrupt.value.model))
    for bad, message in (3.0, r"shape \(T,\)"), ([np.nan], "free of NaN"):
        with pytest.raises(ValueError, match=message):
            model.predict_survival(X, bad, offset=0)


@slow
def test_cox_curves_from_a_booster_and_under_a_transform(X, patients):
    time, event, weights, _, times = patients
    time, times = time - 1.7e9, times - 1.7e9
    booster = jaxfit.Booster(X, losses.Cox(), n_trees=2, max_depth=2)
    state = booster.step(booster.init((time[::-1], event)), (time, event), weights)
    model = booster.finish(state)
    raw = model.predict_raw(X)
    expected = cox_curves(raw, time, event, weights, raw, times)
    assert_allclose(model.predict_survival(X, times), expected, atol=1e-5)

    @jax.jit
    def traced(time, times):
        model = fit_boosting(X, (time, event), losses.Cox(), n_trees=2, max_depth=2)
        return model.predict_raw(X), model.predict_survival(X, times)

    raw, curves = traced(time, times)
    assert_allclose(curves, cox_curves(raw, time, event, np.ones(N), raw, times), atol=1e-5)


def test_a_baseline_of_many_events_is_bounded_and_is_statsmodels(rng):
    from statsmodels.duration.hazard_regression import PHReg

    from jaxfit._data.rows import Rows
    from jaxfit.losses._baseline import Baseline

    x, n = rng.normal(size=6000), 6000
    time = rng.permutation(n).astype(np.float32)
    loss, event = losses.Cox(), np.arange(n) % 6 > 0

    @jax.jit
    def baseline_of(x, time, event):
        rows = Rows(loss.prepare((time, event)), jnp.ones(n))
        return Baseline.of(loss, x, rows, jnp.c_[time, 0 * time])

    baseline = baseline_of(x, time, event)
    ((moments, before, _),) = PHReg(time, x[:, None], event).baseline_cumulative_hazard(np.ones(1))
    assert baseline.times.shape == (4096, 2)
    assert baseline.times[-1, 0] == moments[-1]
    # statsmodels gives the hazard just before each event.
    curve = baseline.survival(np.zeros(1), moments - 0.5)[0]
    assert_allclose(curve, np.exp(-before), atol=1e-3)
    is_kept = np.isin(moments[:-1], baseline.times[:, 0])
    assert_allclose(curve[1:][is_kept], np.exp(-before[1:][is_kept]), atol=1e-5)
