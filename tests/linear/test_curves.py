"""`fit_curve`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import nist
import numpy as np
import pandas as pd
import pytest
from linear_tools import assert_close, coefficients, errors, problem
from scipy import optimize

import jaxfit
from jaxfit import ConvergenceWarning, Status, fit_curve, fit_linear, losses
from jaxfit._data.rowwise import is_rowwise

slow = pytest.mark.slow
TIMES = np.linspace(0, 5, 60)
START, TRUTH = {"height": 1, "rate": 2, "rest": 0}, {"height": 3.0, "rate": 0.8, "rest": 0.5}


def decay(params, times):
    return params["height"] * jnp.exp(-params["rate"] * times) + params["rest"]


def flat(params):
    return np.array(jax.tree.leaves(params), float)


Y = 3 * np.exp(-0.8 * TIMES) + 0.5 + 0.05 * np.random.default_rng(0).normal(size=60)
Y[5::10] += 4


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "Misra1a" else slow) for name in nist.MODELS]
)
def test_nists_certified_values_are_reached_from_both_starts(float64, name):
    case = nist.problem(name)
    for start in case["starts"]:
        given = nist.MODELS[name], start, case["x"], case["y"], losses.Squared()
        fit = fit_curve(*given, covariance="classical")
        assert_close(fit.params, case["values"], 0, 1e-8)
        # The residuals of Lanczos1 are 1e-13, of which float64 holds three digits.
        found, certified = np.r_[fit.stderr, fit.scale], np.r_[case["errors"], case["scale"]]
        assert_close(found, certified, 0, 1e-2 if name == "Lanczos1" else 1e-7)


def logistic(params, days):
    return params[0] / (1 + jnp.exp(-params[1] * (days - params[2]))) + params[3]


def peak(params, x):
    return params[0] * jnp.exp(-(((x - params[1]) / params[2]) ** 2) / 2)


def scipys_fit(model, start, x, y):
    """The least-squares parameters and their covariance, in float64 and without autodiff."""
    with jax.enable_x64(True):
        return optimize.curve_fit(lambda x, *b: np.asarray(model(b, x)), x, y, start, xtol=1e-13)


@slow
def test_a_logistic_that_overflows_float32_equals_scipys(rng):
    days = np.arange(365.0)
    y = np.asarray(logistic([500, 0.3, 250, 20], days)) + 5 * rng.normal(size=365)
    # A steep start overflows in most rows, and the solution still does in some.
    y = np.r_[y[:100], y[:-100]]
    params, covariance = scipys_fit(logistic, [500, 0.3, 350, 20], days, y)
    for start in [500, 0.5, 340, 0], [300, 2, 345, 1]:
        fit = fit_curve(logistic, start, days, y, losses.Squared(), covariance="classical")
        assert_close(fit.params, params, 0, 1e-4)
        assert_close(fit.stderr, np.sqrt(np.diag(covariance)), 0, 1e-3)


@slow
@pytest.mark.parametrize("noise", [0, 1e-3, 5])
def test_a_logistic_that_is_flat_in_most_rows_converges(rng, noise):
    days, truth = np.arange(365.0), [500, 0.3, 250, 0]
    y = 500 / (1 + np.exp(-0.3 * (days - 250))) + noise * rng.normal(size=365)
    fit = fit_curve(logistic, [500, 0.5, 240, 0], days, y)
    assert fit.n_steps < 50
    assert_close(fit.params, truth, 1e-3 + noise / 5)
    assert_close(fit.params[1], 0.3, 1e-5 + noise / 250)


@slow
def test_a_start_that_is_far_too_low_converges_and_no_step_raises_the_loss(rng):
    start = {"height": 1, "rate": 1, "rest": 50}
    bounds = {"height": 0, "rate": 0, "rest": 50}, {"rest": 50}
    targets = 1000 * np.exp(-1.3 * TIMES) + 50 + rng.normal(size=(40, 60))

    def after(max_steps, y):
        fit = fit_curve(
            decay, start, TIMES, y, losses.Squared(), bounds=bounds, max_steps=max_steps
        )
        return fit.params["rate"], fit.converged, jnp.square(y - fit.predict(TIMES)).sum()

    paths = jax.jit(jax.vmap(jax.vmap(after, (0, None)), (None, 0)))(np.arange(1, 31), targets)
    rates, converged, totals = map(np.asarray, paths)
    assert converged[:, -1].all()
    assert_close(rates[:, -1], 1.3, 0.01)
    assert (totals[:, 1:] <= totals[:, :-1] * (1 + 1e-4)).all()


@pytest.mark.parametrize("changes", [{"rest": 1e-8}, {"height": 0}, {"height": 1e-6}, {"rate": 50}])
def test_a_parameter_may_start_with_almost_no_effect(changes):
    fit = fit_curve(decay, START | changes, TIMES, Y)
    assert_close(flat(fit.params), flat(fit_curve(decay, START, TIMES, Y).params))


@slow
def test_empty_bins_do_not_set_the_scale(rng):
    fit = jax.jit(jax.vmap(lambda x, y: fit_curve(peak, np.array([2, 0.3, 2]), x, y), (None, 0)))
    for reach, height, n_strays in (10, 3, 0), (50, 30, 0), (20, 10, 20):
        x = np.linspace(-reach, reach, 200)
        counts = rng.poisson(height * np.exp(-((x / 1.5) ** 2) / 2), (200, 200)).astype(float)
        counts[:, :n_strays] = 1e3
        fits = fit(x, counts)
        assert fits.converged.all()
        low, high = np.asarray(fits.conf_int())[:, 2].T
        # With so few counts, least squares also falls short by up to 0.05.
        assert_close(np.median(fits.params[:, 2]), 1.5, 0.1)
        assert ((low < 1.5) & (high > 1.5)).mean() > 0.88


@slow
@pytest.mark.parametrize("baseline", [10, -0.02])
def test_nor_do_empty_bins_on_a_baseline(rng, baseline):
    def raised(params, x):
        return peak(params[:3], x) + params[3]

    x = np.linspace(-10, 10, 200)
    counts = rng.poisson(3 * np.exp(-((x / 1.5) ** 2) / 2), (200, 200)) + baseline
    fits = jax.jit(jax.vmap(lambda y: fit_curve(raised, np.array([2, 0.3, 2, 0]), x, y)))(counts)
    low, high = np.asarray(fits.conf_int())[:, 2].T
    assert_close(np.median(fits.params[:, 2]), 1.5, 0.1)
    assert ((low < 1.5) & (high > 1.5)).mean() > 0.88


@slow
def test_least_squares_moves_from_a_start_that_is_exact_in_most_bins(rng):
    x = np.linspace(-50, 50, 200)
    counts = rng.poisson(30 * np.exp(-((x / 1.5) ** 2) / 2))
    fit = fit_curve(peak, [20, 0.3, 2], x, counts, losses.Squared())
    assert_close(fit.params, scipys_fit(peak, [20, 0.3, 2], x, counts)[0], 1e-3)


@slow
def test_doses_of_zero_are_fitted_and_spoil_no_gradient(float64, rng):
    doses, noise = np.r_[np.zeros(6), np.geomspace(0.01, 100, 24)], rng.normal(size=30)

    def outcome(numbers, doses):
        bump, stretch, power = numbers

        def response(params, doses):
            return jnp.exp(params[0]) / (1 + (doses / params[1]) ** (power * params[2]))

        y = 100 / (1 + (doses / 2) ** 0.7) + bump * noise
        fit = fit_curve(response, [4, 1, 1], stretch * doses, y)
        return sum(fit.params) + fit.scale + fit.stderr[1] + fit.predict(doses).mean()

    at, with_gradient = np.array([2.0, 1.1, 0.9]), jax.jit(jax.value_and_grad(outcome))
    value, gradient = with_gradient(at, doses)
    # At a tiny dose in place of zero, autodiff has no trouble.
    assert_close(value, with_gradient(at, doses + 1e-30)[0], 1e-6)
    ahead, behind = (
        np.array([with_gradient(at + step, doses)[0] for step in size * np.eye(3)])
        for size in (1e-4, -1e-4)
    )
    assert_close(gradient, (ahead - behind) / 2e-4, 1e-4)


def test_a_huber_curve_equals_scipys_at_its_scale(dtype):
    fit = fit_curve(decay, START, TIMES, Y)
    residuals = Y - np.asarray(fit.predict(TIMES))
    peer = optimize.least_squares(
        lambda b: b[0] * np.exp(-b[1] * TIMES) + b[2] - Y,
        flat(START),
        loss="huber",
        f_scale=1.345 * float(fit.scale),
        **dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15),
    )
    slack = 1e-5 if dtype is np.float32 else 1e-7
    assert_close(flat(fit.params), peer.x, slack)
    assert_close(fit.scale, np.median(np.abs(residuals)) / 0.6744897501960817, slack)
    low, high = flat(fit.conf_int()).T
    assert ((low < flat(TRUTH)) & (flat(TRUTH) < high)).all()
    assert "\nrate " in fit.summary()


@slow
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (losses.Tukey(), {}),
        (losses.Quantile(0.3), {}),
        (losses.Poisson(), {"offset": np.linspace(0, 1, 240), "clusters": np.arange(240) % 9}),
    ],
    ids=["Tukey", "Quantile", "Poisson"],
)
def test_a_plane_is_fitted_as_fit_linear_does(float64, loss, options):
    X, y = problem()
    y, options = (
        np.abs(y) if loss.is_likelihood else y,
        options | {"sample_weight": 1 + X[:, 0] ** 2},
    )
    fit = fit_curve(lambda b, X: b[0] + X @ b[1], (0, np.zeros(3)), X, y, loss, **options)
    plane, shift = fit_linear(X, y, loss, **options), {"offset": options.get("offset")}
    assert_close(np.hstack(fit.params), coefficients(plane), 1e-7)
    assert_close(np.hstack(fit.stderr), errors(plane), 1e-7)
    assert_close(fit.predict(X, **shift), plane.predict(X, **shift), 1e-6)


@slow
def test_bounds_equal_scipys():
    bounds = {"rest": 0.7}, {"rate": 0.9}
    fit = fit_curve(decay, START, TIMES, Y, losses.Huber(0.1), bounds=bounds)
    peer = optimize.least_squares(
        lambda b: b[0] * np.exp(-b[1] * TIMES) + b[2] - Y,
        [1, 0.5, 1],
        bounds=([-np.inf, -np.inf, 0.7], [np.inf, 0.9, np.inf]),
        loss="huber",
        f_scale=0.1,
        ftol=1e-14,
    )
    assert_close(flat(fit.params), peer.x)
    assert fit.params["rest"] == np.float32(0.7)


def test_units_do_not_matter():
    plain, units = fit_curve(decay, START, TIMES, Y), np.array([1e-15, 1e-9, 1e-15])
    fit = fit_curve(
        decay, dict(zip(START, flat(START) * units, strict=True)), 1e9 * TIMES, 1e-15 * Y
    )
    assert_close(flat(fit.params) / units, flat(plain.params))
    assert_close(flat(fit.stderr) / units, flat(plain.stderr), 0, 1e-3)


@slow
def test_intervals_cover_and_a_bad_lane_spoils_no_other(rng):
    noise = 0.05 * rng.standard_t(3, (2000, 60)) * (1 + np.exp(-TIMES))
    noise[0, 3] = np.nan
    fits = jax.jit(jax.vmap(lambda y: fit_curve(decay, START, TIMES, y)))(
        np.asarray(decay(TRUTH, TIMES)) + noise
    )
    assert fits.status[0] == Status.INVALID_INPUT
    assert fits.converged[1:].all()
    low, high = flat(jax.tree.map(lambda leaf: leaf[1:], fits).conf_int()).T
    coverage = ((low < flat(TRUTH)) & (flat(TRUTH) < high)).mean()
    print(f"coverage {coverage:.1%}")
    assert 0.93 <= coverage <= 0.97


@slow
def test_gradients_match_finite_differences(float64):
    def outcome(numbers):
        tilt, bump, power, floor = numbers

        def model(params, times):
            return decay(params, times) + power * jnp.sin(times)

        data = TIMES + tilt * TIMES**2, Y + bump * np.cos(TIMES)
        fit = fit_curve(model, START, *data, bounds=({"rest": floor}, None))
        return fit.params["rate"] + fit.scale

    at, steps, jitted = np.array([0.01, 0.02, 0.03, 0.6]), 1e-6 * np.eye(4), jax.jit(outcome)
    expected = [(jitted(at + step) - jitted(at - step)) / 2e-6 for step in steps]
    assert np.abs(expected).min() > 1e-2
    assert_close(jax.grad(outcome)(at), expected, 1e-3)


@slow
def test_a_dose_of_zero_a_frame_and_containers_of_the_users_own(rng, tmp_path):
    class Hill(NamedTuple):
        top: float
        half: float
        power: float

    def response(params, frame):
        rise = (frame["dose"] / params.half) ** params.power
        return params.top * rise / (1 + rise)

    frame, start = pd.DataFrame({"dose": np.r_[0, np.geomspace(0.01, 100, 59)]}), Hill(1, 1, 1)
    y = response(Hill(5, 2, 0.7), frame) + 0.01 * rng.normal(size=60)
    fit = fit_curve(response, start, frame, y)
    assert_close(fit.params, [5, 2, 0.7], 0.03)
    jaxfit.save(fit, tmp_path / "fit")
    loaded = jaxfit.load(tmp_path / "fit")
    with pytest.raises(RuntimeError, match="with_model"):
        loaded.predict(frame)
    loaded = loaded.with_model(response, like=start)
    np.testing.assert_array_equal(loaded.predict(frame), fit.predict(frame))
    assert loaded.summary() == fit.summary()


def test_a_function_is_compiled_for_what_it_computes(compilations):
    fit_curve(decay, START, TIMES, Y)
    compilations.clear()
    fit_curve(lambda params, times: decay(params, times), TRUTH, TIMES, 2 * Y)
    assert not compilations


def test_a_nearby_number_of_rows_compiles_nothing(dtype, compilations):
    fit_curve(decay, START, TIMES, Y, losses.Squared(), covariance="classical")
    compilations.clear()
    fit = fit_curve(decay, START, TIMES[:53], Y[:53], losses.Squared(), covariance="classical")
    assert not compilations
    expected, covariance = optimize.curve_fit(
        lambda t, a, b, c: a * np.exp(-b * t) + c,
        TIMES[:53],
        Y[:53],
        flat(TRUTH),
        xtol=1e-14,
        ftol=1e-14,
    )
    assert_close(flat(fit.params), expected, 0, 1e-3)
    assert_close(flat(fit.stderr), np.sqrt(np.diag(covariance)), 0, 1e-3)


ROWWISE = {
    "columns": lambda p, X: p[0] * X["table"][:, 0] + jnp.exp(X["table"][..., 1] * p[1]),
    "picked columns": lambda p, X: X["table"][:, [1, 0]] @ p,
    "rows second": lambda p, X: X["transposed"][0] * p[0] + p @ X["transposed"],
    "stacked": lambda p, X: jnp.column_stack([X["x"], jnp.ones_like(X["x"])]) @ p,
    "peaks": lambda p, X: jax.nn.sigmoid(X["x"].reshape(-1, 1) - p[None]).sum(axis=1),
    "groups": lambda p, X: jnp.where(X["x"] > 1, p[X["group"]], 0),
    "polynomial": lambda p, X: jnp.polyval(p, X["x"]),
    "pieces": lambda p, X: jnp.piecewise(X["x"], [X["x"] > 1], [p[0], p[1]]),
    "mapped": lambda p, X: jax.vmap(lambda row: row @ p)(X["table"]),
}
NOT_ROWWISE = {
    "holds rows": lambda p, X: p[0] * TIMES + X["x"],
    "mean": lambda p, X: p[0] * (X["x"] - X["x"].mean()),
    "cumsum": lambda p, X: jax.lax.cumsum(p[0] * X["x"], reverse=True),
    "length": lambda p, X: p[0] * X["x"] / len(X["x"]),
    "size": lambda p, X: p[0] * X["x"] / X["x"].size,
    "grid": lambda p, X: p[0] * np.linspace(0, 1, X["x"].shape[0]),
    "last": lambda p, X: p[0] * X["x"] / X["x"][-1],
    "rolled": lambda p, X: p[0] * jnp.roll(X["x"], 1),
    "sorted": lambda p, X: p[0] * jnp.sort(X["x"]),
    "picked rows": lambda p, X: p[0] * X["x"][X["group"] - 1],
    "pairs": lambda p, X: p[0] * jnp.abs(X["x"][:, None] - X["x"][None]).sum(axis=1),
    "reshaped": lambda p, X: p @ X["table"].reshape(2, -1),
    "scanned": lambda p, X: jax.lax.scan(lambda s, x: (s + x, s), p[0], X["x"], reverse=True)[1],
    "in a jit": lambda p, X: jax.jit(jax.nn.softmax)(p[0] * X["x"]),
}


@pytest.mark.parametrize("name", ROWWISE | NOT_ROWWISE)
def test_rows_are_padded_only_if_the_curve_keeps_them_apart(name):
    table, model = np.c_[TIMES, Y], (ROWWISE | NOT_ROWWISE)[name]
    X = {"x": TIMES, "table": table, "transposed": table.T, "group": np.arange(60) % 2}
    assert jax.eval_shape(model, np.ones(2), X).shape == (60,)
    assert is_rowwise(model, np.ones(2), X, 60) == (name in ROWWISE)


@slow
def test_a_curve_whose_rows_interact_is_fitted_on_its_own_rows(dtype):
    def model(params, times):
        return params[0] * (times - times.mean()) + params[1] * jnp.cumsum(times)[::-1]

    # A start of zero hides the interaction from any trial of the curve.
    fit = fit_curve(model, np.zeros(2), TIMES, Y, losses.Squared())
    columns = np.c_[TIMES - TIMES.mean(), np.cumsum(TIMES)[::-1]]
    assert_close(fit.params, np.linalg.lstsq(columns, Y)[0])


@slow
def test_a_change_to_a_variable_that_the_curve_reads_is_seen():
    def model(params, times):
        return decay(params, times) + lift

    rests = []
    for lift in 0, 1:  # noqa: B007
        rests.append(fit_curve(model, START, TIMES, Y).params["rest"])
    assert_close(rests[0] - rests[1], 1)


def test_bad_input_is_named():
    for changes, words in [
        ({"params": START | {"rate": -1e3}}, r"is inf in row 2 at the start. Start from other"),
        ({"X": np.r_[TIMES[:-1], np.nan]}, "is nan in row 59 at the start"),
        ({"params": START | {"rate": np.nan}}, r"params\['rate'\] must be finite"),
        ({"X": TIMES[:, None]}, r"shape \(60,\), not \(60, 1\)"),
        ({"X": TIMES + 1.7e9}, "Subtract their offset"),
        ({"bounds": ({"rate": 2}, 1)}, "bounds cross"),
        ({"bounds": ({"speed": 2}, None)}, "pytree like params"),
    ]:
        with pytest.raises(ValueError, match=words):
            fit_curve(**{"model": decay, "params": START, "X": TIMES, "y": Y} | changes)


def test_a_start_where_the_curve_is_flat_gives_a_warning():
    with pytest.warns(ConvergenceWarning, match="may be flat"):
        fit_curve(decay, START | {"rate": 1e4}, TIMES + 1, Y)


def test_a_start_that_is_far_too_large_leaves_the_fit_robust():
    plain, small = fit_curve(decay, START, TIMES, Y), fit_curve(decay, START, TIMES, 1e-9 * Y)
    assert_close(flat(small.params) / [1e-9, 1, 1e-9], flat(plain.params))
    assert_close(small.scale / 1e-9, plain.scale)


@slow
def test_arrays_inside_a_jitted_function_tell_it_from_another():
    def lifted(lift):
        return jax.jit(lambda params, times: decay(params, times) + np.full(60, lift, np.float32))

    rests = [fit_curve(lifted(lift), START, TIMES, Y).params["rest"] for lift in (0, 1)]
    assert_close(rests[0] - rests[1], 1)


@slow
def test_integers_do_not_overflow_and_may_still_index():
    def model(params, X):
        return params["cubic"] * X["x"] ** 3 + params["levels"][X["batch"]]

    frame = pd.DataFrame({"x": 50 * np.arange(60), "batch": np.arange(60) % 2, "note": "text"})
    y = 1e-9 * frame["x"] ** 3 + frame["batch"]
    fit = fit_curve(model, {"cubic": 1e-8, "levels": np.zeros(2)}, frame, y)
    assert_close(fit.predict(frame), y)


@slow
def test_bounds_go_by_name_and_may_lie_where_the_curve_is_infinitely_steep():
    class Params(NamedTuple):
        square: float
        height: float

    def model(params, times):
        return params.height * jnp.exp(-jnp.sqrt(params.square) * times) + 0.5

    fit = fit_curve(model, Params(9, 1), TIMES, Y, bounds=({"height": 2, "square": 0}, None))
    assert_close(fit.params, [0.64, 3], 0.1)


@slow
def test_a_gap_in_a_row_without_weight_spoils_no_gradient():
    def rate(y, times):
        return fit_curve(decay, START, times, y, sample_weight=TIMES > 0).params["rate"]

    assert_close(jax.grad(rate)(Y, np.r_[np.nan, TIMES[1:]]), jax.grad(rate)(Y, TIMES))


@pytest.mark.slow
def test_a_curve_that_reads_its_length_is_not_padded_like_one_that_holds_that_number():
    x = np.arange(50.0)
    y = 3 * x / 50 + np.sin(x) / 100
    exact = (x @ y) / (x @ x) * 50
    fit_curve(lambda slope, x: slope * x / 50, 1.0, x, y, losses.Squared())
    # The other covariance needs a new program, which traces the curve again.
    options = {"loss": losses.Squared(), "covariance": "classical"}
    assert_close(fit_curve(lambda slope, x: slope * x / len(x), 1.0, x, y, **options).params, exact)


@pytest.mark.extended
def test_a_curve_is_not_fitted_with_an_array_that_an_earlier_one_has_changed(rng):
    def line_times(factors):
        return lambda params, x: (params * factors)[0] * x + (params * factors)[1]

    y, factors = 2 * TIMES + 1 + 0.01 * rng.normal(size=60), np.ones(2, np.float32)
    fit_curve(line_times(factors), np.ones(2), TIMES, y, losses.Squared())
    factors[:] = 4
    fit = fit_curve(line_times(np.ones(2, np.float32)), np.ones(2), TIMES, y)
    np.testing.assert_allclose(fit.params, [2, 1], atol=0.02)
