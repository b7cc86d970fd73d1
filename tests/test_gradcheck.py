"""check_gradients must catch wrong gradients, and stay quiet about right ones."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxfit import GradientReport, analytic, check_gradients, losses

# Tests share their shapes, because every new one compiles each eager operation again.
RESIDUALS = np.array([-7.0, -1.5, -0.6, -0.01, 0.3, 0.9, 2.0, 40.0])
N_ROWS = 64
FAULTS = {
    "sign": lambda g: -g,
    "factor of 2": lambda g: 2 * g,
    "NaN": lambda g: np.nan * g,
    "1% off": lambda g: 1.01 * g,
}
# Every check compiles two programs, so the quick run keeps float64 for the central cases.
slow_in_float64 = pytest.mark.parametrize(
    "dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)], indirect=True
)
# One compilation in place of one for each operation.
huber, huber_grad = jax.jit(losses.huber), jax.jit(analytic.huber_grad)
line_grad = jax.jit(analytic.line_grad)


def assert_passes(fun, grad_fun, *args):
    report = check_gradients(fun, grad_fun, *args)
    assert report.ok, report
    return report


def assert_fails(fun, grad_fun, *args):
    report = check_gradients(fun, grad_fun, *args)
    assert not report.ok, report
    return report


def row(report, method):
    """What the table shows for `method`: its gradient, then how many elements it rejects."""
    (line,) = (line for line in str(report).splitlines() if line.startswith(f"  {method}"))
    return line.removeprefix(f"  {method}").split(maxsplit=1)


def failures(report):
    return int(str(report).split(": ")[1].split()[0])


def every_scale(dtype):
    """Residuals and their thresholds, from 1e-30 to 1e30 or beyond."""
    extreme = 1e30 if dtype is np.float32 else 1e200
    delta = np.repeat([1 / extreme, 1e-12, 1, 1e12, extreme], RESIDUALS.size)
    return (np.tile(RESIDUALS, 5) * delta).astype(dtype), delta.astype(dtype)


@jax.jit
def line_loss(params, x, y, delta):
    return jnp.mean(losses.huber(y - (params[0] * x + params[1]), delta))


def host_line_grad(params, x, y, psi):
    """A line's gradient in NumPy, with an order of operations that rounds unlike JAX's."""
    m, b = np.asarray(params)
    pull = psi((y - b) - m * x)
    return -np.mean(pull * x), -np.mean(pull)


def noisy_line(rng, dtype):
    x = rng.normal(size=N_ROWS)
    return x.astype(dtype), (1.7 * x - 0.3 + rng.normal(size=N_ROWS)).astype(dtype)


def huber_minimum(x, y, delta):
    design, y, weights = np.stack([x, np.ones(len(x))], axis=1), y.astype(float), np.ones(len(x))
    for _ in range(200):
        params = np.linalg.solve(design.T * weights @ design, design.T * weights @ y)
        weights = delta / np.maximum(np.abs(y - design @ params), delta)
    return tuple(params.astype(x.dtype))


class TestCatches:
    @pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
    def test_a_fault_in_each_element_at_every_scale(self, dtype, fault):
        r, delta = every_scale(dtype)
        report = assert_fails(huber, lambda r, d: fault(huber_grad(r, d)), r, delta)
        assert failures(report) == r.size

    def test_a_missing_clip_exactly_where_it_matters(self, dtype):
        r, delta = every_scale(dtype)
        report = assert_fails(huber, lambda r, delta: r, r, delta)
        assert failures(report) == np.sum(np.abs(r) > delta)

    @slow_in_float64
    def test_one_wrong_small_element_among_large_ones(self, dtype):
        r, delta = every_scale(dtype)
        wrong = np.clip(r, -delta, delta)
        wrong[3] *= 2
        report = assert_fails(huber, lambda r, delta: wrong, r, delta)
        assert (report.worst, failures(report)) == ("x[3]", 1)

    @pytest.mark.parametrize(
        ("scale", "fault"), [(1e-15, "sign"), (1.0, "NaN"), (1e15, "factor of 2")]
    )
    @slow_in_float64
    def test_one_wrong_element_of_a_scalar_function(self, dtype, scale, fault):
        r = (RESIDUALS * scale).astype(dtype)
        wrong = np.clip(r, -scale, scale)
        wrong[4] = FAULTS[fault](wrong[4])
        report = assert_fails(lambda r: huber(r, scale).sum(), lambda r: wrong, r)
        assert (report.worst, failures(report)) == ("x[4]", 1)

    @slow_in_float64
    def test_a_fault_that_an_outlier_hides_from_the_value(self, dtype, rng):
        x, y = noisy_line(rng, dtype)
        y[5] = 1e9
        dm, db = line_grad((1.0, 0.5), x, y, 1.0)
        report = assert_fails(line_loss, lambda *_: (dm, 1.01 * db), (1.0, 0.5), x, y, 1.0)
        assert (report.worst, failures(report)) == ("x[1]", 1)

    @slow_in_float64
    def test_a_slope_outside_the_jump_at_a_kink_or_on_its_wrong_side(self, dtype):
        r = np.array([0, 0, 0, 1e-30, -1e-30, 1e-6, -1e-6, 1e30], dtype)
        wrong = np.array([1.01, -1.01, np.nan, -1, 1, 0, 0, 0], dtype)
        assert failures(assert_fails(losses.absolute, lambda r: wrong, r)) == r.size

    def test_an_error_that_only_float64_can_see(self, float64):
        assert_fails(jnp.sin, lambda x: jnp.cos(x) * (1 + 1e-6), RESIDUALS)

    def test_a_nan_from_autodiff(self):
        report = assert_fails(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), lambda x: 0.0, -1.0)
        assert row(report, "reverse mode") == ["nan", "1 of 1"]

    def test_a_nan_value_with_a_finite_slope(self):
        report = assert_fails(jnp.log, lambda x: 1 / x, -1.0)
        assert row(report, "finite differences") == ["nan", "1 of 1"]

    @pytest.mark.parametrize(
        ("rule", "count"),
        [(lambda r: 2 * jnp.clip(r, -1, 1), 8), (lambda r: r, 4), (jnp.zeros_like, 8)],
        ids=["factor of 2", "no clip", "zero"],
    )
    @slow_in_float64
    def test_a_wrong_custom_jvp_by_finite_differences(self, dtype, rule, count):
        fun = jax.custom_jvp(lambda r: huber(r))
        fun.defjvps(lambda tangent, _, r: rule(r) * tangent)
        report = assert_fails(fun, rule, RESIDUALS)
        assert row(report, "forward mode")[1] == row(report, "reverse mode")[1] == "0 of 8"
        assert row(report, "finite differences")[1] == f"{count} of 8"

    @pytest.mark.slow
    def test_a_stray_stop_gradient_in_a_scalar_function(self, dtype):
        report = assert_fails(lambda x: x @ lax.stop_gradient(x), lambda x: x, RESIDUALS / 9 + 3)
        assert row(report, "finite differences")[1] == "8 of 8"


class TestNoFalseAlarm:
    def test_at_every_scale(self, dtype):
        assert_passes(huber, huber_grad, *every_scale(dtype))

    @pytest.mark.parametrize(
        ("name", "constants", "kink"),
        [("huber", (1.345,), 1.345), ("absolute", (), 0), ("pinball", (0.2,), 0)],
    )
    @slow_in_float64
    def test_on_and_near_a_kink(self, dtype, name, constants, kink):
        eps = np.finfo(dtype).eps
        gaps = np.array([0, 1e-30, eps, 2 * eps, 10 * eps, 1e-6, 1e-4, 1e-2, 1e30])
        r = np.concatenate([side * kink + way * gaps for side in (-1, 1) for way in (-1, 1)])
        fun, grad_fun = getattr(losses, name), getattr(analytic, f"{name}_grad")
        assert_passes(jax.jit(fun), jax.jit(grad_fun), r.astype(dtype), *constants)

    @slow_in_float64
    def test_for_any_subgradient(self, dtype):
        slopes = np.linspace(-0.8, 0.2, 8).astype(dtype)
        assert_passes(losses.pinball, lambda r, q: slopes, np.zeros(8, dtype), 0.2)

    @slow_in_float64
    def test_with_every_residual_of_a_line_on_the_threshold(self, dtype, rng):
        x, _ = noisy_line(rng, dtype)
        y = (1.7 * x - 0.3 + rng.choice([-0.5, 0.5], N_ROWS)).astype(dtype)
        assert_passes(line_loss, line_grad, (1.7, -0.3), x, y, 0.5)

    @slow_in_float64
    def test_when_rounding_decides_the_side_of_a_kink(self, dtype, rng):
        x, _ = noisy_line(rng, dtype)
        assert_passes(
            jax.jit(lambda p, x, y: jnp.mean(losses.absolute(y - (p[0] * x + p[1])))),
            lambda p, x, y: host_line_grad(p, x, y, np.sign),
            (1.7, -0.3),
            x,
            1.7 * x - 0.3,
        )

    @pytest.mark.parametrize("outlier", [0, 1e9, pytest.param(1e30, marks=pytest.mark.slow)])
    @slow_in_float64
    def test_at_a_minimum(self, dtype, rng, outlier):
        x, y = noisy_line(rng, dtype)
        y[5] += outlier
        params = huber_minimum(x, y, 1.0)
        gradient = host_line_grad(params, x, y, lambda r: np.clip(r, -1, 1))
        assert np.abs(gradient).max() < 10 * np.finfo(dtype).eps
        assert_passes(line_loss, lambda *_: gradient, params, x, y, 1.0)

    @pytest.mark.slow
    def test_at_the_start_of_a_fit_with_an_outlier(self, dtype, rng):
        x, y = noisy_line(rng, dtype)
        y[5] = 1e9
        assert_passes(line_loss, line_grad, (0, 0), x, y, 1.0)

    @pytest.mark.slow
    def test_where_the_function_cancels_or_saturates(self, dtype, users_compiler, monkeypatch):
        x = np.array([0, 1e-20, 1e-9, 1e-4, 1e-2, 5, 12, 30], dtype)
        assert_passes(lambda x: jnp.log(jnp.cosh(x)), jnp.tanh, x)
        # Under the tests' compiler settings `tanh(12)` falls short of 1, and autodiff is wrong.
        program = f"""
import jax.numpy as jnp, jaxfit
x = jnp.array({x.tolist()}, "{x.dtype}")
report = jaxfit.check_gradients(jnp.tanh, lambda x: 1 / jnp.cosh(x) ** 2, x)
assert report.ok, report"""
        monkeypatch.setenv("JAX_ENABLE_X64", str(dtype is np.float64))
        subprocess.run([sys.executable, "-c", program], check=True)

    @pytest.mark.slow
    def test_where_only_one_term_notices_small_steps(self, dtype):
        x = np.geomspace(1e3 * np.finfo(dtype).eps, 1, 2000, dtype=dtype)
        assert_passes(lambda x: jnp.exp(x) - 1 - x, np.expm1, x)
        assert_passes(lambda x: 1 - jnp.cos(x), np.sin, x)

    @slow_in_float64
    def test_at_an_exact_fit_through_the_origin(self, dtype, rng):
        x, _ = noisy_line(rng, dtype)
        x -= x.mean()
        y = 1.7 * x
        # One last bit in each residual, all the same way, is the most that rounding can add.
        gradient = (0.0, np.mean(np.spacing(np.abs(y))))
        assert_passes(line_loss, lambda *_: gradient, (1.7, 0.0), x, y, 1.0)

    def test_at_the_edge_of_the_domain_with_nan_debugging_on(self):
        with jax.debug_nans(True):
            assert_passes(lambda x: x**1.5, lambda x: 1.5 * x**0.5, 0.0)

    def test_for_outputs_that_only_look_elementwise(self):
        assert_passes(lambda x: jnp.cumsum(x**2), lambda x: 2 * x * np.arange(8, 0, -1), RESIDUALS)

    @pytest.mark.slow
    def test_for_float32_data_under_x64(self, float64, rng):
        x, y = noisy_line(rng, np.float32)
        gradient = host_line_grad(np.float32([1.1, 0.2]), x, y, lambda r: np.clip(r, -1, 1))
        report = assert_passes(line_loss, lambda *_: gradient, (1.1, 0.2), x, y, 1.0)
        assert "float32" in str(report)


class TestKindsOfFunction:
    def test_a_nested_pytree(self):
        point = {"b": 0.5, "layers": [RESIDUALS.reshape(4, 2), None]}

        @jax.jit
        def fun(p):
            return p["b"] * jnp.sin(p["layers"][0]).sum()

        def grad_fun(p, error=0.0):
            w = np.asarray(p["layers"][0])
            dw = np.cos(w) / 2
            dw[2, 1] += error
            return {"b": np.sin(w).sum(), "layers": [dw, None]}

        assert_passes(fun, grad_fun, point)
        assert assert_fails(fun, lambda p: grad_fun(p, 0.1), point).worst == "x['layers'][0][2, 1]"

    def test_an_elementwise_function_of_a_pytree(self):
        report = assert_fails(
            lambda p: jax.tree.map(jnp.square, p),
            lambda p: {"a": 2 * p["a"], "b": p["b"]},
            {"a": RESIDUALS, "b": 3},
        )
        assert (report.worst, failures(report)) == ("x['b']", 1)

    @pytest.mark.slow
    def test_an_array_stands_for_a_tuple_of_scalars_and_the_reverse(self):
        assert_passes(lambda p: p[0] * p[1], lambda p: np.array([p[1], p[0]]), (2.0, 3.0))
        assert_passes(lambda p: p[0] * p[1], lambda p: (p[1], p[0]), np.array([2.0, 3.0]))

    def test_elementwise_work_does_not_grow_with_the_square_of_the_size(self):
        sizes = []

        def fun(x):
            jax.debug.callback(lambda x: sizes.append(x.size), x)
            return x**2

        assert_passes(fun, lambda x: 2 * x, np.linspace(1, 2, 1000))
        assert 0 < len(sizes) < 200

    @pytest.mark.parametrize("factor", [1, 2])
    @slow_in_float64
    def test_a_custom_vjp(self, dtype, factor):
        fun = jax.custom_vjp(lambda x: jnp.sin(x).sum())
        fun.defvjp(lambda x: (jnp.sin(x).sum(), x), lambda x, g: (factor * g * jnp.cos(x),))
        report = check_gradients(fun, lambda x: factor * jnp.cos(x), RESIDUALS)
        assert report.ok == (factor == 1), report
        assert row(report, "forward mode") == ["unavailable"]

    @slow_in_float64
    def test_a_while_loop_is_kept_within_its_domain(self, dtype):
        seen = []

        def root(x):
            jax.debug.callback(seen.append, x)
            _, z = lax.while_loop(
                lambda s: s[0] < 30, lambda s: (s[0] + 1, (s[1] + x / s[1]) / 2), (0, x)
            )
            return z

        report = assert_passes(root, lambda x: 0.5 / jnp.sqrt(x), np.abs(RESIDUALS))
        assert row(report, "reverse mode") == ["unavailable"]
        assert row(report, "finite differences")[1] == "0 of 8"
        assert np.min(seen) > 0
        assert_fails(root, lambda x: 1 / jnp.sqrt(x), np.abs(RESIDUALS))

    @pytest.mark.slow
    def test_python_branches(self):
        def fun(p):
            return p[0] * p[1] if p[0] > 0 else -p[1]

        assert_passes(fun, lambda p: (p[1], p[0]), (2.0, 3.0))
        assert assert_fails(fun, lambda p: (p[1], -1.0), (2.0, 3.0)).worst == "x[1]"


class TestReport:
    def test_the_table(self):
        report = check_gradients(huber, lambda r: r, RESIDUALS)
        assert isinstance(report, GradientReport)
        assert report.ok is bool(report) is False
        assert str(report).splitlines()[:2] == [
            "Gradient check FAILED: 4 of 8 elements disagree (float32).",
            "Worst element: x[7] = 40.0",
        ]
        assert row(report, "grad_fun") == ["40"]
        assert row(report, "forward mode") == row(report, "reverse mode") == ["1", "4 of 8"]
        difference, count = row(report, "finite differences")
        assert (float(difference), count) == (pytest.approx(1, rel=2e-3), "4 of 8")

    def test_a_kink_leaves_finite_differences_inconclusive(self):
        report = check_gradients(jnp.abs, jnp.sign, 0.0)
        assert report.ok is bool(report) is True
        assert report.worst == "x"
        assert row(report, "finite differences") == ["inconclusive", "0 of 0"]


class TestRefuses:
    @pytest.mark.parametrize(
        ("fun", "grad_fun", "args", "error", "words"),
        [
            (jnp.sin, jnp.cos, (), TypeError, "must start with the point"),
            (jnp.sin, jnp.cos, ({},), ValueError, "holds no numbers"),
            (jnp.sin, jnp.cos, ("1",), TypeError, r"args\[0\] holds text"),
            (jnp.sin, jnp.cos, (1j,), TypeError, "real numbers"),
            (lambda x: None, jnp.cos, (1.0,), TypeError, "fun must return numbers"),
            (jnp.sin, lambda x: None, (1.0,), ValueError, "grad_fun must return the shapes"),
            (jnp.sin, lambda x: 1.0, (RESIDUALS,), ValueError, r"\(8,\), not \(\)"),
            (jnp.sin, lambda x: x[:, None], (RESIDUALS,), ValueError, r"\(8,\), not \(8, 1\)"),
            (lambda p: p["a"], lambda p: {"b": 1}, ({"a": 1},), ValueError, "return the shapes"),
            (np.sin, np.cos, (1.0,), TypeError, "neither forward nor reverse"),
        ],
    )
    def test_bad_arguments(self, fun, grad_fun, args, error, words):
        with pytest.raises(error, match=words):
            check_gradients(fun, grad_fun, *args)

    def test_a_traced_point(self):
        with pytest.raises(TypeError, match="outside jit"):
            jax.jit(lambda x: check_gradients(jnp.sin, jnp.cos, x).ok)(1.0)


def test_products_are_taken_at_full_precision_whatever_the_default(rng):
    matrix = rng.normal(size=(5, 5)).astype(np.float32)

    def product(x):
        """Rounds its factors as a TPU would, which a CPU never does."""
        if jax.config.jax_default_matmul_precision == "highest":
            return x @ matrix
        return (x.astype(jnp.bfloat16) @ matrix.astype(jnp.bfloat16)).astype(np.float32)

    with jax.default_matmul_precision("bfloat16"):
        assert check_gradients(product, lambda x: matrix.sum(axis=1), matrix[0])
