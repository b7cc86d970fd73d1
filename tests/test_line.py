import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares

from jaxfit import ConvergenceWarning, Status, datasets, train_huber

N = 200


def noisy_line(seed=0, slope=2.0, intercept=1.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=N)
    y = slope * x + intercept + rng.normal(size=N) / 2
    y[:10] += 30
    return x, y


def python_loop(x, y, delta, learn_rate, iters, tol=1e-8):
    """Every position of the algorithm, in plain Python."""
    m = b = 0.0
    path = [(m, b)]
    for _ in range(iters):
        psi = [max(-delta, min(delta, yi - (m * xi + b))) for xi, yi in zip(x, y, strict=True)]
        dm = -sum(p * xi for p, xi in zip(psi, x, strict=True)) / len(x)
        db = -sum(psi) / len(x)
        m, b = m - learn_rate * dm, b - learn_rate * db
        path.append((m, b))
        if (dm**2 + db**2) ** 0.5 < tol:
            break
    return np.array(path)


def exact_line(x, y, delta):
    """SciPy finds which rows are clipped, and the minimum then solves a linear system."""
    A = np.c_[x, np.ones_like(x)]
    tight = {"xtol": 1e-15, "ftol": None, "gtol": 1e-13}
    r = least_squares(
        lambda p: y - A @ p, np.polyfit(x, y, 1), loss="huber", f_scale=delta, **tight
    ).fun
    inside = np.abs(r) <= delta
    return np.linalg.solve(A[inside].T @ A[inside], A.T @ np.where(inside, y, delta * np.sign(r)))


@pytest.mark.parametrize(
    ("delta", "learn_rate", "tol"),
    [(1.0, 0.5, 1e-8), (0.1, 1.0, 1e-8), (5.0, 0.02, 1e-8), (1.0, 2.1, 1e-8), (1.0, 0.1, 1e-3)],
)
def test_matches_a_python_loop_step_for_step(float64, delta, learn_rate, tol):
    x, y = noisy_line()
    expected = python_loop(x.tolist(), y.tolist(), delta, learn_rate, 5000, tol)
    plain = train_huber(x, y, delta, learn_rate, 5000, tol=tol)
    recorded = train_huber(x, y, delta, learn_rate, 5000, tol=tol, path=True)
    for line in plain, recorded:
        assert line.status == Status.CONVERGED
        assert line.n_steps == len(expected) - 1
        np.testing.assert_allclose(line.params, expected[-1], rtol=0, atol=1e-10)
    path = np.transpose(recorded.path)
    assert plain.path is None
    assert path.shape == (5001, 2)
    np.testing.assert_allclose(path[: len(expected)], expected, rtol=0, atol=1e-10)
    assert np.isnan(path[len(expected) :]).all()


@pytest.mark.slow
def test_a_long_table_takes_the_same_steps(dtype, rng):
    x, y = rng.normal(size=(2, 8 * 600 + 5)) + 1
    line = train_huber(x, y, 0.5, 0.5, 1000, tol=1e-3)
    expected = python_loop(x.tolist(), y.tolist(), 0.5, 0.5, 1000, 1e-3)
    assert line.n_steps == len(expected) - 1
    np.testing.assert_allclose(line.params, expected[-1], atol=10 * np.finfo(dtype).eps)


@pytest.mark.parametrize("iters", [0, 1, 2, 7, 100])
def test_running_out_of_steps_warns_with_advice(dtype, iters):
    x, y = noisy_line()
    with pytest.warns(ConvergenceWarning, match="Allow more steps") as caught:
        line = train_huber(x, y, 1.0, 0.01, iters)
    assert caught[0].filename == __file__
    assert (line.status, line.n_steps, line.converged) == (Status.MAX_STEPS, iters, False)
    expected = python_loop(x, y, 1.0, 0.01, iters)[-1]
    np.testing.assert_allclose(line.params, expected, rtol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("learn_rate", [0.01, 0.1, 1.0, 1.8])
@pytest.mark.parametrize(("slope", "intercept"), [(2, 1), (0, 0), (3, 0), (0, 50), (-40, 0.01)])
def test_float32_stops_at_its_limit_on_the_minimum(learn_rate, slope, intercept):
    for seed in range(5):
        x, y = noisy_line(seed, slope, intercept)
        line = train_huber(x, y, 1.0, learn_rate, 1_000_000)
        expected = exact_line(x, y, 1.0)
        assert line.converged
        assert line.n_steps < 200 + 120 / learn_rate
        np.testing.assert_allclose(line.params, expected, atol=2e-5 * (1 + abs(expected).max()))


def test_the_precision_limit_has_its_own_status(dtype):
    line = train_huber(*noisy_line(), 1.0, 0.1, 1_000_000, tol=0)
    assert (line.status, line.converged) == (Status.PRECISION_LIMIT, True)
    assert line.n_steps < 1000
    assert "jax_enable_x64" in Status(int(line.status)).message


def test_a_minimum_at_zero_is_recognised_through_the_rounding_of_large_residuals():
    x, y = noisy_line()
    y = 1000 * (y - np.polyval(np.polyfit(x, y, 1), x))
    line = train_huber(x, y, np.inf, 0.5, 1_000_000)
    assert line.converged
    assert line.n_steps < 1000
    np.testing.assert_allclose(line.params, 0, atol=1e-3)


@pytest.mark.parametrize("learn_rate", [1e-30, 1e-12, 1e-8, 1e-5])
def test_too_small_a_learning_rate_is_not_called_converged(learn_rate):
    with pytest.warns(ConvergenceWarning, match="[Rr]aise the learning rate"):
        line = train_huber(*noisy_line(), 1.0, learn_rate, 1_000_000 if learn_rate > 1e-8 else 999)
    assert line.status == (Status.STALLED if learn_rate > 1e-8 else Status.MAX_STEPS)


@pytest.mark.parametrize("delta", [0.1, 1.0, np.inf])
@pytest.mark.parametrize("learn_rate", [20.0, 1e3, 1e30])
@pytest.mark.parametrize("iters", [20, 1000])
def test_too_large_a_learning_rate_is_reported_with_the_cure(dtype, delta, learn_rate, iters):
    with pytest.warns(ConvergenceWarning, match="Lower the learning rate"):
        line = train_huber(*noisy_line(), delta, learn_rate, iters)
    assert (line.status, line.converged) == (Status.DIVERGED, False)


def test_bounces_that_die_down_are_not_divergence():
    x, y = noisy_line()
    largest_curvature = np.linalg.eigvalsh([[x @ x / N, x.mean()], [x.mean(), 1]]).max()
    with pytest.warns(ConvergenceWarning, match="ran out of steps"):
        train_huber(x, y, np.inf, 1.95 / largest_curvature, 50)


@pytest.mark.parametrize("unit", [1, 10**3, 10**9])
@pytest.mark.parametrize("span", [N, 365 * 86400])
def test_raw_timestamps_are_never_called_converged(unit, span):
    seconds = np.linspace(0, span, N).astype(np.int64)
    x, y = (1_700_000_000 + seconds) * unit, seconds / span
    for learn_rate in 0.01, 0.5 / float(x[0]) ** 2:
        with pytest.warns(ConvergenceWarning, match="centre and scale"):
            assert not train_huber(x, y, 1.0, learn_rate, 2000).converged


@pytest.mark.parametrize("label", [1e9, 1e20, 1e30])
def test_a_huge_label_pulls_no_harder_than_a_large_one(dtype, label):
    x, y = noisy_line()
    lines = [train_huber(x, np.r_[first, y[1:]], 1.0, 0.5, 1000) for first in (1e3, label)]
    np.testing.assert_array_equal(*(line.params for line in lines))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "y"),
    [
        (np.linspace(-1, 1, N), np.full(N, 3.0)),
        (np.linspace(-1, 1, N), np.zeros(N)),
        (np.linspace(-1, 1, N), np.linspace(5, -1, N)),
        (np.ones(N), np.full(N, 7.3)),
        (np.zeros(N), np.full(N, 7.3)),
        ([0.7], [2.0]),
    ],
    ids=["constant y", "zero y", "perfect line", "constant x", "zero x", "one row"],
)
def test_degenerate_data_is_fitted_exactly(dtype, x, y):
    line = train_huber(x, y, 1.0, 0.5, 10_000)
    np.testing.assert_allclose(line.predict(x), y, atol=1e-5 if dtype is np.float32 else 1e-7)


@pytest.mark.parametrize(
    "convert",
    [list, pd.Series, pd.DataFrame, jnp.bfloat16, np.int8, np.int64, lambda v: v[:, None]],
)
def test_containers_and_dtypes_give_the_same_line(rng, convert):
    x = rng.integers(-2, 3, N).astype(float)
    y = 3 * x + rng.integers(0, 4, N)
    expected, line = (
        train_huber(x, y, 1, 0.3, 999),
        train_huber(convert(x), convert(y), 1, 0.3, 999),
    )
    np.testing.assert_allclose(line.params, expected.params, rtol=1e-6)
    np.testing.assert_allclose(line.predict(convert(x)), expected.predict(x), atol=1e-5)


def test_booleans_count_as_zero_and_one():
    x = np.arange(N) % 2 == 0
    np.testing.assert_allclose(train_huber(x, ~x, 1.0, 1.0, 999).params, (-1, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [], "y": []}, ValueError, "x has no rows"),
        ({"y": [1.0, 2.0]}, ValueError, "y has 2 rows, but x has 3"),
        ({"y": [1, np.nan, 3]}, ValueError, r"y must be finite, but y\[1\] is nan"),
        ({"x": [1, 2, np.inf]}, ValueError, r"x must be finite, but x\[2\] is inf"),
        ({"y": [1, 2, 1e300]}, ValueError, "y must lie within the range of float32"),
        ({"y": ["1", "2", "3"]}, TypeError, "y holds text"),
        ({"x": np.ones((3, 2))}, ValueError, r"x must have shape \(n,\)"),
        ({"delta": 0}, ValueError, "delta must be positive"),
        ({"delta": np.nan}, ValueError, "delta must be positive"),
        ({"learn_rate": -0.1}, ValueError, "learn_rate must be positive"),
        ({"learn_rate": [0.1, 0.2]}, ValueError, "learn_rate must be one number"),
        ({"iters": -1}, ValueError, "iters must be from 0"),
        ({"iters": 2.5}, TypeError, "iters must be an integer"),
        ({"iters": 10**9, "path": True}, ValueError, "With path=True, iters must be from 0"),
        ({"tol": -1}, ValueError, "tol must be zero or more"),
    ],
)
def test_bad_input_is_named(change, error, message):
    good = {"x": [1, 2, 3], "y": [1, 2, 3], "delta": 1.0, "learn_rate": 0.1, "iters": 10}
    with pytest.raises(error, match=message):
        train_huber(**good | change)


def test_a_path_needs_a_concrete_limit():
    with pytest.raises(TypeError, match=r"With path=True, iters .* cannot be traced"):
        jax.jit(lambda iters: train_huber(*noisy_line(), 1.0, 0.1, iters, path=True))(10)


@pytest.mark.slow
def test_vmap_equals_separate_fits_and_a_bad_lane_spoils_no_other(float64):
    x, y = noisy_line()
    ys = np.stack([y, np.r_[np.nan, y[1:]], -y, y, y])
    deltas, rates = np.array([1, 1, 2, -1, 1.0]), np.array([0.5, 0.5, 0.1, 0.5, 50])
    lines = jax.vmap(lambda *lane: train_huber(x, *lane, 500, path=True))(ys, deltas, rates)
    good, bad = Status.CONVERGED, Status.INVALID_INPUT
    assert lines.status.tolist() == [good, bad, good, bad, Status.DIVERGED]
    assert np.isnan(jax.vmap(lambda line: line.predict(x))(lines)[1::2][:2]).all()
    for lane in 0, 2:
        expected = python_loop(x, ys[lane], deltas[lane], rates[lane], 500)
        assert lines.n_steps[lane] == len(expected) - 1
        np.testing.assert_allclose(lines.path[0][lane, : len(expected)], expected[:, 0], atol=1e-10)
    assert "float64[5]" in repr(lines)
    with pytest.raises(ValueError, match="batch of fits"):
        lines.predict(x)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "path"), [(jax.jacrev, False), (jax.jacfwd, True)])
def test_derivatives_match_differences_of_an_independent_solver(dtype, rng, mode, path):
    x, y = noisy_line(seed=1)
    dx, dy = rng.normal(size=(2, N))

    def fit(t):
        moved = x + t[0] * dx, y + t[1] * dy, 1 + t[2]
        return jnp.stack(train_huber(*moved, 0.5 + t[3], 999, tol=1e-12, path=path).params)

    def reference(t):
        return exact_line(x + t[0] * dx, y + t[1] * dy, 1 + t[2])

    expected = [(reference(1e-4 * e) - reference(-1e-4 * e)) / 2e-4 for e in np.eye(4)]
    np.testing.assert_allclose(jax.jit(mode(fit))(jnp.zeros(4)).T, expected, atol=1e-5)


@pytest.mark.slow
def test_an_unconverged_line_has_nan_derivatives():
    x, y = noisy_line()
    gradient = jax.vmap(jax.grad(lambda d, n: train_huber(x, y, d, 0.5, n).slope), (None, 0))
    assert np.isnan(gradient(1.0, jnp.array([3, 999]))).tolist() == [True, False]


def test_new_numbers_compile_nothing(compilations):
    train_huber(*noisy_line(), 1.0, 0.5, 1000)
    compilations.clear()
    train_huber(*noisy_line(1), 2, np.float64(0.3), 2000, tol=1e-4)
    assert compilations == []


@pytest.mark.parametrize("options", [(), (1.0, 0.5, 1000)], ids=["standardised", "plain"])
def test_a_nearby_number_of_rows_compiles_nothing(dtype, compilations, rng, options):
    x = rng.normal(size=4200)
    y = 2 * x + 1 + rng.standard_t(2, len(x))
    train_huber(x, y, *options)
    compilations.clear()
    line = train_huber(x[3:], y[3:], *options)
    assert compilations == []
    psi = np.clip(
        y - float(line.slope) * x - float(line.intercept), -float(line.delta), float(line.delta)
    )
    np.testing.assert_allclose([psi[3:].mean(), (psi * x)[3:].mean()], 0, atol=1e-5)


def test_it_lowers_for_accelerators_without_a_host_callback():
    exported = jax.export.export(
        jax.jit(lambda x, y: train_huber(x, y, 1.0, 0.5, 1000).params), platforms=["cuda", "tpu"]
    )(*np.float32(noisy_line()))
    assert "stablehlo.while" in exported.mlir_module()
    assert "custom_call" not in exported.mlir_module()


def test_the_line_is_a_model():
    x, y = noisy_line()
    line = train_huber(x, y, 1.0, 0.5, 1000, tol=1e-4)
    other = pickle.loads(pickle.dumps(line)).with_params((3, 4))
    assert other.predict([0, 1]).tolist() == [4, 7]
    assert other.predict(2).tolist() == 10
    assert repr(other) == f"Line(slope=3, intercept=4, n_steps={line.n_steps}, status=CONVERGED)"
    assert jax.grad(lambda p: line.with_params(p).predict(5.0))(line.params) == (5, 1)
    with pytest.raises(ValueError, match="2 columns, but the model was fitted on 1"):
        line.predict(np.ones((4, 2)))
    with pytest.raises(AttributeError):
        line.slope = 0


INCOME, FOOD = datasets.engel()
ROWS = np.arange(len(FOOD))
EVEN = np.linspace(-1, 1, len(FOOD))


def rlm(x, y):
    """statsmodels' Huber line, whose scale is also `median(|r|) / 0.6745`."""
    from statsmodels.api import RLM, add_constant

    return RLM(y, add_constant(x)).fit(conv="coefs", tol=1e-12, maxiter=1000)


@pytest.mark.parametrize(
    ("x_unit", "x_shift", "y_unit", "y_shift"),
    [(1, 0, 1, 0), (1e-15, 0, 1e-25, 0), (1e25, 0, -1e30, 0), (0.1, 1.7e9, 1, 0), (1, 0, 1, 1e9)],
)
def test_with_no_numbers_it_is_statsmodels_line_in_any_units(
    dtype, x_unit, x_shift, y_unit, y_shift
):
    expected, x = rlm(INCOME, FOOD), x_unit * INCOME + x_shift
    line, rtol = train_huber(x, y_unit * FOOD + y_shift), 1e-5 if dtype is np.float32 else 1e-7
    intercept, slope = y_unit * expected.params / [1, x_unit]
    assert line.converged
    assert line.n_steps < 30
    np.testing.assert_allclose(line.params, [slope, intercept + y_shift - slope * x_shift], rtol)
    np.testing.assert_allclose(line.delta, 1.345 * abs(y_unit) * expected.scale, rtol)
    for same in line, line.with_params(line.params), pickle.loads(pickle.dumps(line)):
        np.testing.assert_allclose(same.predict(x), y_unit * expected.fittedvalues + y_shift, rtol)


@pytest.mark.parametrize(
    "y",
    [FOOD + 1e4 * (ROWS % 10 < 3), np.maximum(INCOME - 1000, 0), FOOD + 1e3 * INCOME],
    ids=["30% outliers", "mostly zeros", "steep"],
)
def test_hard_targets_give_statsmodels_line(float64, y):
    np.testing.assert_allclose(train_huber(INCOME, y).params, rlm(INCOME, y).params[::-1], 1e-6)


@pytest.mark.parametrize(
    ("x", "y", "slope", "intercept"),
    [
        (EVEN, 2 * EVEN + 1 + 50 * (ROWS % 9 == 0), 2, 1),
        (EVEN, np.where(ROWS < 9, 1e30, 7.3), 0, 7.3),
        (EVEN, 0 * EVEN, 0, 0),
        (0 * EVEN + 3.3, EVEN + 2, 0, 2),
    ],
    ids=["exact but for outliers", "constant but for outliers", "zero y", "constant x"],
)
def test_with_no_numbers_degenerate_data_is_fitted_exactly(dtype, x, y, slope, intercept):
    line = train_huber(x, y)
    assert line.converged
    np.testing.assert_allclose(line.params, (slope, intercept), atol=100 * np.finfo(dtype).eps)


def test_the_numbers_that_are_given_are_used_on_standardised_data(float64):
    for delta in 1.0, 100.0:
        line = train_huber(INCOME, FOOD, delta)
        assert line.delta == delta
        np.testing.assert_allclose(line.params, exact_line(INCOME, FOOD, delta), 1e-6)
    usual, slow = train_huber(INCOME, FOOD), train_huber(INCOME, FOOD, learn_rate=0.1)
    assert slow.n_steps > 5 * usual.n_steps
    np.testing.assert_allclose(slow.params, usual.params, 1e-6)
    with pytest.warns(ConvergenceWarning, match="Allow more steps with iters"):
        assert train_huber(INCOME, FOOD, iters=3).n_steps == 3
    with pytest.warns(ConvergenceWarning, match="keep it below 2"):
        assert train_huber(INCOME, FOOD, learn_rate=5.0).status == Status.DIVERGED


def test_a_standardised_path_is_in_the_units_of_the_data():
    line = train_huber(INCOME, FOOD, iters=40, path=True)
    path = np.transpose(line.path)
    np.testing.assert_allclose(path[0], (0, np.median(FOOD)), 1e-6)
    np.testing.assert_allclose(path[line.n_steps], line.params, 1e-6)
    assert np.isnan(path[line.n_steps + 1 :]).all()
    moved = line.with_params((2.0, 3.0))
    np.testing.assert_allclose(moved.predict(INCOME), 2 * INCOME + 3, 1e-6)


@pytest.mark.slow
def test_with_no_numbers_a_bad_lane_spoils_no_other():
    ys = np.stack([FOOD, np.r_[np.nan, FOOD[1:]], -1e6 * FOOD])
    lines = jax.jit(jax.vmap(train_huber, (None, 0)))(INCOME, ys)
    assert lines.converged.tolist() == [True, False, True]
    assert lines.status[1] == Status.INVALID_INPUT
    slope = rlm(INCOME, FOOD).params[1]
    np.testing.assert_allclose(lines.slope, [slope, np.nan, -1e6 * slope], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [jax.jacrev, jax.jacfwd])
def test_derivatives_include_the_chosen_delta(dtype, rng, mode):
    dx, dy = rng.normal(size=(2, len(FOOD)))

    def fit(t):
        line = train_huber(INCOME + t[0] * dx, FOOD + t[1] * dy)
        return jnp.stack([line.intercept, line.slope, line.delta / 1.345, line.predict(500.0)])

    def reference(t):
        fit = rlm(INCOME + t[0] * dx, FOOD + t[1] * dy)
        return np.r_[fit.params, fit.scale, fit.params @ [1, 500]]

    expected = [(reference(1e-3 * e) - reference(-1e-3 * e)) / 2e-3 for e in np.eye(2)]
    np.testing.assert_allclose(jax.jit(mode(fit))(jnp.zeros(2)).T, expected, rtol=1e-3)


@pytest.mark.slow
def test_with_no_numbers_a_mesh_gives_the_same_line(float64, mesh, largest_collective):
    def slope(x, y, mesh=mesh):
        return train_huber(x, y, mesh=mesh).slope

    x = INCOME + 1.7e9
    np.testing.assert_allclose(slope(x, FOOD), slope(x, FOOD, None), 1e-12)
    split, whole = (jax.grad(slope, 1)(x, FOOD, devices) for devices in (mesh, None))
    np.testing.assert_allclose(split, whole, 1e-7, 1e-15)
    rows = jax.device_put((x[:232], FOOD[:232]), jax.NamedSharding(mesh, jax.P("data")))
    assert 0 < largest_collective(jax.jit(slope), *rows) < 20
