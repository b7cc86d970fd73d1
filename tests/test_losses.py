"""The losses against independent references, and the objects that wrap them."""

import dataclasses
import decimal
import functools
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats
from sklearn.metrics import mean_tweedie_deviance

from jaxfit import analytic, losses
from jaxfit.losses._user import as_loss, as_loss_object

# The textbook formulas, which need hundreds of digits to survive their own cancellation.
TEXTBOOK = {
    "squared": lambda r, _: r * r,
    "absolute": lambda r, _: abs(r),
    "pinball": lambda r, q: max(q * r, (q - 1) * r),
    "huber": lambda r, d: r * r / 2 if abs(r) <= d else d * (abs(r) - d / 2),
    "pseudo_huber": lambda r, d: d * d * ((1 + (r / d) ** 2).sqrt() - 1),
    "tukey": lambda r, d: d * d / 6 * (1 - max(1 - (r / d) ** 2, 0) ** 3),
    "cauchy": lambda r, d: d * d / 2 * (1 + (r / d) ** 2).ln(),
    "log_cosh": lambda r, d: d * d * (abs(r / d) + ((1 + (-2 * abs(r / d)).exp()) / 2).ln()),
}
THRESHOLDED = {
    "huber": losses.Huber,
    "pseudo_huber": losses.PseudoHuber,
    "tukey": losses.Tukey,
    "cauchy": losses.Cauchy,
    "log_cosh": losses.LogCosh,
}
# Multiples of the threshold, on both sides of every place where a function changes its formula.
RATIOS = np.array([1e-8, 1e-3, 0.3, 0.75, 1.001, 1.5, 7, 99, 101, 399, 401, 1e6])
RATIOS = np.concatenate([-RATIOS, RATIOS])
PREDICTIONS = np.array([0.5, -1.0, 2.0, 0.0, 30.0], np.float32)
TARGETS = np.array([1.0, 0.0, 0.0, 0.0, 1.0], np.float32)

every_function = pytest.mark.parametrize("name", TEXTBOOK)
every_threshold = pytest.mark.parametrize("name", THRESHOLDED)


def with_constant(function, name):
    return (lambda r, _: function(r)) if name in ("squared", "absolute") else function


@functools.cache
def compiled(name):
    fun = with_constant(getattr(losses, name), name)
    closed_form = with_constant(getattr(analytic, f"{name}_grad"), name)

    def one(r, constant):
        both = jax.value_and_grad(lambda r: fun(r, constant))
        (value, reverse), (forward, second) = jax.jvp(both, (r,), (jnp.ones_like(r),))
        return {
            "value": value,
            "reverse": reverse,
            "forward": forward,
            "analytic": closed_form(r, constant),
            "second": second,
            "second_reverse": jax.grad(jax.grad(fun))(r, constant),
            "by_constant": jax.grad(fun, 1)(r, constant),
        }

    return jax.jit(jax.vmap(one))


def evaluate(name, r, constant, dtype):
    """A function and its derivatives, padded to one length so that each compiles only once."""
    r, constant = np.broadcast_arrays(np.asarray(r, dtype), np.asarray(constant, dtype))
    results = compiled(name)(np.resize(r, 256), np.resize(constant, 256))
    return {key: np.asarray(value)[: r.size] for key, value in results.items()}


def grid(name, dtype):
    """Residuals and constants in small, ordinary and large units."""
    units = np.repeat([1e-9, 1.345, 1e9], RATIOS.size)
    constants = np.repeat([0.01, 0.5, 0.9], RATIOS.size) if name == "pinball" else units
    return (np.tile(RATIOS, 3) * units).astype(dtype), constants.astype(dtype)


def exact(name, r, constants):
    """Values, first and second derivatives, from differences of 150-digit numbers."""
    rows = []
    with decimal.localcontext(prec=150):
        for point, constant in zip(r.tolist(), constants.tolist(), strict=True):
            x, h = Decimal(point), abs(Decimal(point)) * Decimal("1e-30")
            left, mid, right = (TEXTBOOK[name](x + k * h, Decimal(constant)) for k in (-1, 0, 1))
            rows.append([mid, (right - left) / (2 * h), (right - 2 * mid + left) / h**2])
    return np.array(rows, float).T


class TestFunctions:
    def test_every_function_is_covered(self):
        assert {name for name in losses.__all__ if name.islower()} == set(TEXTBOOK)

    @every_function
    def test_against_the_textbook_in_high_precision(self, name, dtype):
        r, constants = grid(name, dtype)
        found, eps = evaluate(name, r, constants, dtype), np.finfo(dtype).eps
        value, first, second = exact(name, r, constants)
        assert {part.dtype for part in found.values()} == {np.dtype(dtype)}
        assert_allclose(found["value"], value, rtol=8 * eps)
        for method in "reverse", "forward", "analytic":
            assert_allclose(found[method], first, rtol=32 * eps, err_msg=method)
        for method in "second", "second_reverse":
            assert_allclose(found[method], second, rtol=0, atol=32 * eps, err_msg=method)

    @pytest.mark.parametrize(
        ("name", "reference"),
        [
            ("huber", lambda r: special.huber(1.5, r)),
            ("huber", lambda r: jax.jit(optax.huber_loss)(r, delta=1.5)),
            ("pseudo_huber", lambda r: special.pseudo_huber(1.5, r)),
            ("cauchy", lambda r: 1.125 * (stats.cauchy.logpdf(0) - stats.cauchy.logpdf(r / 1.5))),
            ("log_cosh", lambda r: 2.25 * np.asarray(jax.jit(optax.log_cosh)(r / 1.5))),
            ("squared", optax.squared_error),
        ],
    )
    def test_against_other_libraries(self, name, reference, float64):
        r = np.linspace(-9, 9, 36)
        assert_allclose(evaluate(name, r, 1.5, np.float64)["value"], reference(r), rtol=1e-13)

    def test_the_gradient_of_huber_is_exactly_the_clip(self, dtype, rng):
        delta = dtype(1.345)
        edges = [0, 1e-30, np.nextafter(delta, 0), delta, np.nextafter(delta, 2), 1e30, np.inf]
        r = np.concatenate([edges, np.negative(edges), 2 * rng.normal(size=200)]).astype(dtype)
        found, expected = evaluate("huber", r, delta, dtype), np.clip(r, -delta, delta)
        for method in "reverse", "forward", "analytic":
            assert_array_equal(found[method], expected, err_msg=method)
        assert_array_equal(found["second"][:6], [1, 1, 1, 1, 0, 0])

    @pytest.mark.slow
    def test_the_default_threshold_outside_jit(self):
        r = np.float32([-1e30, -1, 0, 0.3, 2])
        assert_array_equal(jax.vmap(jax.grad(losses.huber))(r), np.clip(r, -1, 1))
        assert_array_equal(analytic.huber_grad(r), np.clip(r, -1, 1))

    @every_function
    def test_derivatives_are_finite_at_zero_the_threshold_and_1e30(self, name, dtype):
        for constant in [0.2] if name == "pinball" else [1e-9, 1.345, 1e6]:
            r = np.array([0, constant, -constant, 1e30, -1e30])
            found = evaluate(name, r, constant, dtype)
            if name == "squared" and dtype is np.float32:
                del found["value"]  # 1e60 is beyond float32.
            for key, values in found.items():
                assert np.isfinite(values).all(), (key, constant, values)
            assert found["reverse"][0] == found["forward"][0] == found["analytic"][0] == 0
            curvature = {"squared": 2, "absolute": 0, "pinball": 0}.get(name, 1)
            assert found["second"][0] == pytest.approx(curvature)

    @every_function
    def test_derivatives_are_right_at_1e30(self, name, dtype):
        r, constants = np.array([1e30, -1e30], dtype), np.full(2, 0.75, dtype)
        found, first = evaluate(name, r, constants, dtype), exact(name, r, constants)[1]
        for method in "reverse", "forward", "analytic":
            assert_allclose(found[method], first, rtol=8 * np.finfo(dtype).eps, err_msg=method)

    @every_threshold
    def test_a_threshold_of_zero_gives_zeros(self, name):
        found = evaluate(name, [0, 1e-9, -2, 1e30], 0, np.float32)
        for key in "value", "reverse", "forward", "analytic":
            assert_array_equal(found[key], 0, err_msg=key)
        assert np.isfinite([found["second"], found["by_constant"]]).all()

    @every_threshold
    def test_the_derivative_by_the_threshold(self, name, float64):
        # Scaling r and delta together scales the loss by the square: Euler's identity.
        r, delta = grid(name, np.float64)
        found = evaluate(name, r, delta, np.float64)
        total = r * found["reverse"] + delta * found["by_constant"]
        assert_allclose(total, 2 * found["value"], rtol=1e-13)

    @every_function
    def test_a_nan_residual_reaches_the_value_and_the_derivative(self, name):
        found = evaluate(name, [np.nan], 0.5, np.float32)
        assert np.isnan([found[key] for key in ("value", "reverse", "forward", "analytic")]).all()

    @every_function
    def test_dtypes(self, name, float64):
        constant = np.float64(0.5)
        for function in getattr(losses, name), getattr(analytic, f"{name}_grad"):
            call = with_constant(function, name)
            for given, expected in (np.float32, np.float32), (np.int32, np.float64):
                result = jax.eval_shape(call, np.ones((2, 3), given), constant)
                assert (result.shape, result.dtype) == ((2, 3), expected)

    def test_lists_and_large_integers(self):
        assert_array_equal(losses.squared([-3, 2]), [9, 4])
        assert_array_equal(losses.squared(np.array([2**40, 0])), [2.0**80, 0])

    @every_threshold
    @pytest.mark.parametrize("delta", [-1.0, np.nan])
    def test_a_bad_threshold_is_refused(self, name, delta):
        for function in getattr(losses, name), getattr(analytic, f"{name}_grad"):
            with pytest.raises(ValueError, match="delta must be zero or more"):
                function(1.0, delta)

    @pytest.mark.parametrize("q", [0, 1, 90, np.nan])
    def test_a_bad_quantile_is_refused(self, q):
        for function in losses.pinball, analytic.pinball_grad:
            with pytest.raises(ValueError, match="q must be strictly between 0 and 1"):
                function(1.0, q)


class TestLineGradients:
    def test_against_autodiff(self, dtype, rng):
        x, y = rng.normal(size=(2, 50)).astype(dtype)
        y[0] = 1e9

        @jax.jit
        def gradients(params, x, y):
            def by_autodiff(loss):
                return jax.grad(lambda p: loss(y - (p[0] * x + p[1])).mean())(params)

            found = analytic.line_grad(params, x, y, 0.7), analytic.squared_line_grad(params, x, y)
            return found, (by_autodiff(lambda r: losses.huber(r, 0.7)), by_autodiff(jnp.square))

        assert_allclose(*gradients((2.0, 1.0), x, y), rtol=16 * np.finfo(dtype).eps)

    def test_a_column_is_not_broadcast(self):
        # Residuals (0.5, 3) clip to (0.5, 1).
        assert analytic.line_grad((1, 0), [1, 2], [[1.5], [5]], 1.0) == (-1.25, -0.75)

    def test_unequal_lengths_are_refused(self):
        with pytest.raises(ValueError, match="y has 1 rows, but x has 2"):
            analytic.line_grad((1, 0), [1, 2], [1], 1.0)


class TestObjects:
    @every_threshold
    def test_the_default_k_is_95_percent_efficient(self, name, float64):
        k = THRESHOLDED[name]().k
        # Simpson's rule in two pieces, because the derivative may have a corner at k.
        pieces = []
        for r in np.linspace(0, k, 255), np.linspace(k, 9, 255):
            psi = evaluate(name, r, k, np.float64)["reverse"]
            pieces.append(2 * integrate.simpson([r * psi, psi**2] * stats.norm.pdf(r), x=r))
        # Under normal noise the mean of psi' equals that of r*psi.
        mean_curvature, variance = np.sum(pieces, axis=0)
        assert mean_curvature**2 / variance == pytest.approx(0.95, abs=1e-4)

    @every_threshold
    def test_the_threshold_is_delta_or_k_times_the_scale(self, name):
        cls = THRESHOLDED[name]
        expected = evaluate(name, TARGETS - PREDICTIONS, 1.5, np.float32)["value"]

        @jax.jit
        def call(fixed, adaptive, p, t):
            return [fixed(p, t), fixed(p, t, scale=9.0), adaptive(p, t, scale=0.5)]

        for found in call(cls(1.5), cls(k=3), PREDICTIONS, TARGETS):
            assert_allclose(found, expected, rtol=1e-6)

    def test_the_residual_is_targets_minus_predictions(self):
        r = TARGETS - PREDICTIONS
        assert_array_equal(losses.Squared()(PREDICTIONS, TARGETS), r**2)
        assert_array_equal(losses.Absolute()(PREDICTIONS, TARGETS), abs(r))
        assert_array_equal(losses.Quantile(0.75)(PREDICTIONS, TARGETS), np.fmax(0.75 * r, -r / 4))

    def test_logistic_keeps_its_digits_on_confident_predictions(self, dtype):
        raw = np.repeat(np.array([-1e30, -50, -20, -1, 0, 1, 20, 50, 1e30], dtype), 2)
        labels = np.tile([0, 1], 9)
        first = jax.value_and_grad(losses.Logistic())
        both = jax.jit(jax.vmap(lambda f, y: jax.jvp(lambda f: first(f, y), (f,), (dtype(1),))))
        (value, slope), (_, curvature) = both(raw, labels)
        sign, eps = 2.0 * labels - 1, np.finfo(dtype).eps
        right, wrong = special.expit(sign * raw), special.expit(-sign * raw)
        assert_allclose(value, -special.log_expit(sign * raw), rtol=8 * eps)
        assert_allclose(slope, -sign * wrong, rtol=32 * eps)
        assert_allclose(curvature, right * wrong, rtol=32 * eps)

    def test_logistic_with_soft_labels(self):
        expected = jax.jit(optax.sigmoid_binary_cross_entropy)(PREDICTIONS, 0.25)
        assert_allclose(jax.jit(losses.Logistic())(PREDICTIONS, 0.25), expected, rtol=1e-6)

    def test_poisson_is_the_negative_log_likelihood_less_a_constant(self, dtype):
        raw, counts = np.array([-3, 0, 0.5, 4], dtype), np.array([0, 1, 7, 50])
        expected = -stats.poisson.logpmf(counts, np.exp(raw)) - special.gammaln(counts + 1)
        assert_allclose(losses.Poisson()(raw, counts), expected, rtol=64 * np.finfo(dtype).eps)

    def test_the_other_likelihoods_against_scipy_and_scikit_learn(self, dtype, rng):
        raw, y = rng.normal(size=(5, 3)).astype(dtype), rng.gamma(2, size=5).astype(dtype)
        codes, mean, close = np.array([0, 2, 1, 1, 0]), np.exp(raw[:, 0]), 64 * np.finfo(dtype).eps

        @jax.jit
        def evaluate_all(raw, y):
            return [
                losses.Softmax(3)(raw, codes),
                losses.Normal()(raw[:, :2], y),
                losses.Gamma()(raw[:, 0], y),
                losses.Quantile([0.1, 0.5, 0.8])(raw, y),
                # A deviance is twice the loss beyond that of a perfect prediction.
                2 * (losses.Tweedie(1.3)(raw[:, 0], y) - losses.Tweedie(1.3)(jnp.log(y), y)),
            ]

        r, q = y[:, None] - raw, np.array([0.1, 0.5, 0.8])
        expected = [
            -special.log_softmax(raw, axis=1)[np.arange(5), codes],
            -stats.norm.logpdf(y, raw[:, 0], np.exp(raw[:, 1])),
            -stats.gamma.logpdf(y, 1, scale=mean),
            np.fmax(q * r, (q - 1) * r).sum(axis=1),
            [mean_tweedie_deviance([a], [b], power=1.3) for a, b in zip(y, mean, strict=True)],
        ]
        assert_allclose(evaluate_all(raw, y), expected, rtol=close, atol=close)

    def test_several_outputs_need_their_own_axis(self):
        for predictions in np.ones(5), np.ones((5, 2)), np.ones((4, 3)), 0.0:
            with pytest.raises(ValueError, match=r"Softmax\(3\) needs the shapes \(n, 3\) and"):
                losses.Softmax(3)(predictions, np.ones(5))

    def test_custom_gives_integers_only_to_a_function_that_needs_them(self):
        costs = jnp.array([1.0, 10.0])
        by_class = losses.Custom(lambda p, t: costs[t] * p)
        assert_array_equal(by_class(np.ones(2), np.array([1, 0])), [10, 1])
        assert losses.Custom(lambda p, t: t**2 - p)(0.0, np.array([2**20]))[0] == 2.0**40

    def test_a_users_rho_takes_standardised_residuals(self):
        own = losses.Residual(lambda u: losses.huber(u, 3.0))
        expected = losses.Huber(1.5)(PREDICTIONS, TARGETS)
        assert_allclose(own(PREDICTIONS, TARGETS, scale=0.5), expected, rtol=1e-6)
        with pytest.raises(ValueError, match="needs the residuals' scale"):
            own(PREDICTIONS, TARGETS)
        with pytest.raises(TypeError, match="rho must be a function"):
            losses.Residual(losses.Huber())

    @pytest.mark.parametrize(
        "loss", [losses.Squared(), losses.Huber(1), losses.Logistic(), as_loss(optax.l2_loss, 3)]
    )
    def test_mismatched_shapes_are_refused(self, loss):
        for targets in np.ones((5, 1)), np.ones(1), np.ones(4):
            with pytest.raises(ValueError, match=r"predictions has shape \(5,\), but targets"):
                loss(PREDICTIONS, targets)

    @every_threshold
    def test_a_missing_or_negative_scale_is_refused(self, name):
        with pytest.raises(ValueError, match="needs the residuals' scale"):
            THRESHOLDED[name]()(PREDICTIONS, TARGETS)
        with pytest.raises(ValueError, match="scale must be zero or more"):
            THRESHOLDED[name]()(PREDICTIONS, TARGETS, scale=-1)

    @pytest.mark.parametrize(
        ("build", "error", "words"),
        [
            (lambda: losses.Huber(0), ValueError, "delta must be positive and finite"),
            (lambda: losses.Tukey(np.inf), ValueError, "delta must be positive and finite"),
            (lambda: losses.Cauchy(k=np.nan), ValueError, "k must be positive and finite"),
            (lambda: losses.Huber("auto"), TypeError, "delta holds text"),
            (lambda: losses.Huber(k=None), TypeError, "k must hold real numbers"),
            (lambda: losses.Quantile(1), ValueError, "q must be strictly between 0 and 1"),
            (lambda: losses.Softmax(1), ValueError, "n_classes must be from 2"),
            (lambda: losses.Tweedie(2), ValueError, "power must be strictly between 1"),
            (lambda: losses.Custom(jnp.add, link="probit"), ValueError, "link must be one of"),
            (
                lambda: losses.Custom(jnp.add, link="softmax"),
                ValueError,
                "n_outputs must be from 2",
            ),
            (lambda: losses.Custom(jnp.add, params=1.0), TypeError, "params must be a tuple"),
            (lambda: losses.Custom(losses.Huber()), TypeError, "fn must be a function"),
            (lambda: as_loss(losses.Huber([1, 2]), 3), ValueError, "delta must be one number"),
            (lambda: as_loss(losses.Huber, 3), TypeError, r"Write Huber\(\)"),
            (lambda: as_loss(losses.huber, 3), TypeError, "takes a residual"),
            (lambda: as_loss("huber", 3), TypeError, "loss must be an object"),
            (lambda: as_loss(jnp.dot, 3)(TARGETS, TARGETS), ValueError, "one value per row"),
        ],
    )
    def test_bad_constants_and_losses_are_refused(self, build, error, words):
        with pytest.raises(error, match=words):
            build()

    def test_each_class_has_its_own_tree_structure(self):
        objects = [losses.Squared(), losses.Absolute(), losses.Logistic(), losses.Quantile(0.5)]
        objects += [cls(delta) for cls in THRESHOLDED.values() for delta in (None, 1.0)]
        structures = [jax.tree.structure(loss) for loss in objects]
        assert [structures.count(structure) for structure in structures] == [1] * len(objects)

    def test_constants_are_leaves(self, compilations):
        slope = jax.jit(jax.grad(lambda loss: loss(0.0, 10.0)))
        assert slope(losses.Huber(1)).delta == 9
        compilations.clear()
        assert float(slope(losses.Huber(np.float64(2))).delta) == 8
        assert not compilations

    def test_a_loss_can_be_built_under_a_transform(self):
        values = jax.jit(jax.vmap(lambda delta: losses.Huber(delta)(0.0, 10.0)))(np.array([1, 2]))
        assert_array_equal(values, [9.5, 18])

    def test_a_loss_is_immutable(self):
        with pytest.raises(dataclasses.FrozenInstanceError):
            losses.Huber().delta = 2

    @pytest.mark.parametrize(
        ("loss", "text"),
        [
            (losses.Huber(), "Huber(k=1.345)"),
            (losses.Tukey(2), "Tukey(delta=2)"),
            (losses.Quantile(0.9), "Quantile(q=0.9)"),
            (losses.Squared(), "Squared()"),
            (losses.Huber(np.ones(3)), "Huber(delta=float64[3])"),
            (as_loss(optax.huber_loss, 3), "huber_loss"),
        ],
    )
    def test_repr(self, loss, text):
        assert repr(loss) == text


class Expectile(losses.Loss):
    share: float
    is_residual = True

    def formula(self, predictions, targets):
        r = targets - predictions
        return jnp.where(r > 0, self.share, 1 - self.share) * r**2


def subclass(base=losses.Loss, **members):
    return type("Own", (base,), {"formula": lambda self, p, t: (p - t) ** 2} | members)


class TestBestConstant:
    WEIGHTS = np.array([1, 2, 0, 3, 0.5], np.float32)

    def best(self, loss, targets, weights=WEIGHTS):
        return loss.best_constant(jnp.asarray(targets), lambda v: weights @ v / weights.sum())

    @pytest.mark.parametrize(
        ("loss", "targets"),
        [
            (losses.Squared(), [3, -1, 9, 2, 0.5]),
            (losses.Logistic(), [0, 1, 1, 0.25, 1]),
            (losses.Poisson(), [0, 1, 9, 4, 2]),
            (losses.Gamma(), [3, 1, 9, 4, 2]),
            (losses.Tweedie(1.4), [0, 1, 9, 4, 0]),
            (losses.Softmax(3), [0, 1, 1, 2, 2]),
        ],
        ids=lambda value: repr(value) if isinstance(value, losses.Loss) else "",
    )
    def test_the_gradient_vanishes_there_for_any_weights(self, loss, targets):
        targets = np.float32(targets)

        def balance(weights):
            constant = self.best(loss, targets, weights)
            assert constant.shape == loss.output_shape
            raw = jnp.broadcast_to(constant, (5, *constant.shape))
            return weights @ loss.gradient(raw, targets)

        # The second vanishes only if the constant's own derivative is right.
        for found in jax.jit(lambda w: (balance(w), jax.jacrev(balance)(w)))(self.WEIGHTS):
            assert_allclose(found, 0, atol=1e-5)

    @pytest.mark.parametrize(
        ("loss", "targets", "means"),
        [
            (losses.Logistic(), [0, 0, 1, 0, 0], 1e-6),
            (losses.Logistic(), [1, 1, 0, 1, 1], 1 - 1e-6),
            (losses.Poisson(), [0, 0, 7, 0, 0], 1e-6),
            (losses.Tweedie(1.5), [0, 0, 7, 0, 0], 1e-6),
            (losses.Softmax(3), [0, 0, 1, 2, 0], [7 / 13, 1e-6, 6 / 13]),
        ],
    )
    def test_what_never_occurs_gets_a_trace(self, loss, targets, means):
        def best(weights):
            return self.best(loss, np.float32(targets), weights)

        constant, slopes = jax.jit(lambda w: (best(w), jax.jacrev(best)(w)))(self.WEIGHTS)
        assert np.isfinite(constant).all()
        assert np.isfinite(slopes).all()
        assert_allclose(jax.jit(loss.inverse_link)(constant), means, rtol=1e-5)

    def test_other_losses_leave_it_to_a_search(self):
        for loss in losses.Huber(), losses.Quantile(0.5), losses.Normal(), Expectile(0.5):
            assert self.best(loss, TARGETS) is None


class TestSubclasses:
    def test_every_public_member_is_documented(self):
        for name, member in vars(losses.Loss).items():
            if not name.startswith("_"):
                is_fact = isinstance(member, bool | None)
                assert f"{name}:" in losses.Loss.__doc__ if is_fact else member.__doc__, name

    def test_nothing_is_assumed_of_it(self):
        for loss in subclass()(), losses.Custom(jnp.subtract), losses.Residual(jnp.square):
            assert (loss.is_users, loss.is_convex, loss.is_likelihood) == (True, False, False)
        assert (losses.Huber().is_users, losses.Huber().is_convex) == (False, True)
        assert subclass(is_convex=True)().is_convex

    def test_derivatives_follow_from_the_formula(self):
        loss, r = Expectile(0.75), TARGETS - PREDICTIONS
        found = jax.jit(lambda *pair: (loss.gradient(*pair), loss.hessian(*pair)))
        hessian = np.where(r > 0, 1.5, 0.5)
        assert_allclose(found(PREDICTIONS, TARGETS), [-hessian * r, hessian])
        assert repr(loss) == "Expectile(share=0.75)"

    def test_each_output_gets_an_overridden_gradient(self):
        loss = subclass(
            output_shape=(2,),
            formula=lambda self, p, t: p.sum(axis=1),
            gradient=lambda self, p, t: p * p[:, ::-1] ** 2,
        )()

        @jax.jit
        def second(raw):
            one, *pair = loss.one_output(raw, TARGETS, jnp.int32(1))
            assert one.is_users
            return one.gradient(*pair), one.hessian(*pair)

        found = second(np.stack([PREDICTIONS, TARGETS]))
        assert_allclose(found, [TARGETS * PREDICTIONS**2, PREDICTIONS**2])

    def test_a_declared_kink_survives_traced_constants(self):
        kind = subclass(
            __annotations__={"k": float},
            formula=lambda self, p, t: self.k * jnp.abs(p - t),
            is_kinked=True,
        )
        assert jax.jit(lambda k: as_loss(kind(k), 5))(1.0).is_kinked

    def test_constants_of_any_type_give_one_structure(self):
        given = [as_loss(Expectile(share), 5) for share in (1, 0.5, np.float64(0.1))]
        assert len({(jax.tree.structure(loss), jax.typeof(loss.share)) for loss in given}) == 1

    @pytest.mark.parametrize("member", ["formula", "gradient", "hessian", "best_constant"])
    def test_a_changed_closure_gives_another_structure(self, member):
        def method(self, first, second):
            return k * (second(first) if member == "best_constant" else first - second)

        loss, structures = subclass(**{member: method}, is_kinked=True)(), []
        for k in 1.0, 1.0, 2.0:  # noqa: B007
            structures.append(jax.tree.structure(as_loss(loss, 5)))
        assert structures[0] == structures[1] != structures[2]

    @pytest.mark.parametrize(
        ("function", "kinks", "is_straight"),
        [
            (lambda p, t: jnp.abs(t - p), True, True),
            (lambda p, t: jnp.maximum(0, 1 - t * p), True, True),
            (lambda p, t: jnp.abs(t - p) + (t - p) ** 2, True, False),
            (lambda p, t: jnp.maximum(jnp.abs(t - p) - 0.3, 0), False, False),
            (optax.huber_loss, False, False),
        ],
        ids=["absolute", "hinge", "bent", "dead zone", "Huber"],
    )
    def test_kinks_are_probed_for(self, function, kinks, is_straight):
        loss = as_loss(function, 5)
        assert loss.is_kinked is is_straight
        assert jax.jit(loss.kinks_at)(np.ones(5, np.float32)).tolist() == [kinks] * 5

    @pytest.mark.parametrize(
        ("kind", "error", "words"),
        [
            (type("Own", (losses.Loss,), {}), NotImplementedError, r"Own must define formula\(\)"),
            (subclass(formula=lambda self, p, t: p @ t), ValueError, "one value per row"),
            (subclass(gradient=lambda self, p, t: p @ t), ValueError, r"gradient must have shape"),
            (subclass(link="probit"), ValueError, "link must be one of"),
            (subclass(n_outputs=2), ValueError, r"output_shape = \(K,\)"),
            (subclass(valid_targets=(0, 1)), TypeError, r"must be a losses\.Range"),
            (subclass(link="log", __annotations__={"link": str}), TypeError, "link is a fact"),
            (subclass(losses.Squared), TypeError, "replaces the formula of Squared"),
        ],
    )
    def test_mistakes_are_named(self, kind, error, words):
        with pytest.raises(error, match=words):
            as_loss(kind(), 5)


@pytest.mark.parametrize(
    "loss", [losses.Logistic(), losses.Poisson(), losses.Gamma(), losses.Tweedie(1.3)], ids=repr
)
def test_a_self_concordant_loss_bends_no_faster_than_it_declares(loss, rng, float64):
    raw, targets = jnp.linspace(-20, 20, 200), jnp.asarray(rng.random(200))
    second, third = jax.jvp(lambda raw: loss.hessian(raw, targets), (raw,), (jnp.ones(200),))
    assert loss.is_self_concordant
    assert (jnp.abs(third) <= second * (1 + 1e-12)).all()


def weighted_quantile(weights):
    return lambda values, level: np.quantile(values, level, weights=weights, method="inverted_cdf")


class TestAnswers:
    """What the estimators ask of a loss."""

    def test_the_defaults_assume_nothing(self, rng):
        loss, y = Expectile(0.3), rng.normal(size=(5, 2))
        assert loss.point_prediction(y) is y
        assert loss.point_shape == ()
        assert loss.output_quantile_levels is None
        assert loss.default_score_metric is None
        assert loss.log_link_variance_power == 1
        assert loss.fold_groups(y) is None
        assert_array_equal(loss.fold_strata(y), y[:, 0])
        assert_array_equal(loss.fold_strata(y[:, 1]), y[:, 1])
        assert loss.fold_strata({"y": y}) is None
        assert not loss.needs_calibration
        assert_array_equal(loss.calibration(y[:, :1], y[:, 1], np.quantile), [0])
        assert not loss.is_per_column
        assert loss.column_loss is loss

    @pytest.mark.parametrize(
        ("loss", "family"), [(losses.Normal(), stats.norm), (losses.StudentT(3), stats.t(3).dist)]
    )
    def test_a_distribution_predicts_its_median(self, loss, family, rng):
        raw = rng.normal(size=(6, 2)).astype(np.float32)
        shapes = [3] * family.numargs
        expected = family.median(*shapes, loc=raw[:, 0], scale=np.exp(raw[:, 1]))
        predictions = loss.inverse_link(raw)
        for point in (
            loss.point_prediction(predictions),
            loss.point_prediction(np.array(predictions)),
        ):
            assert point.shape == (6, *loss.point_shape)
            assert_allclose(point, expected, rtol=1e-6)

    @pytest.mark.parametrize(
        "loss", [losses.Softmax(3), losses.Quantile([0.1, 0.5, 0.9])], ids=repr
    )
    def test_other_outputs_are_all_predicted(self, loss):
        assert loss.point_shape == (3,)
        assert loss.point_prediction(np.eye(3)).shape == (3, 3)

    @pytest.mark.parametrize("q", [0.2, [0.1, 0.5, 0.75]])
    def test_calibrated_quantiles_cover_their_levels(self, q, rng):
        loss, counts = losses.Quantile(q), rng.integers(1, 4, 500)
        raw, y = rng.normal(size=(500, loss.n_outputs)), rng.exponential(size=500)
        assert_array_equal(loss.output_quantile_levels, q)
        assert loss.needs_calibration
        shifts = loss.calibration(raw, y, weighted_quantile(counts))
        covered = np.repeat(y[:, None] - raw <= shifts, counts, axis=0).mean(axis=0)
        assert (covered >= q).all()
        assert (covered < np.add(q, 3 / counts.sum())).all()

    @pytest.mark.parametrize(
        ("loss", "noise"), [(losses.Normal(), stats.norm()), (losses.StudentT(3), stats.t(3))]
    )
    def test_calibration_finds_the_missing_factor_of_a_scale(self, loss, noise, rng):
        raw, n = rng.normal(size=(20_000, 2)), 20_000
        y = raw[:, 0] + 2.5 * np.exp(raw[:, 1]) * noise.ppf((np.arange(n) + 0.5) / n)
        assert loss.needs_calibration
        shifts = loss.calibration(raw, y, weighted_quantile(np.ones(n)))
        assert_allclose(shifts, [0, np.log(2.5)], atol=1e-3)
        # Rows that are all exact say nothing about the scale.
        assert_array_equal(loss.calibration(raw, raw[:, 0], np.quantile), [0, 0])

    @pytest.mark.parametrize(
        "loss", [losses.Poisson(), losses.Gamma(), losses.Tweedie(1.3)], ids=repr
    )
    def test_the_variance_power_is_that_of_the_deviance(self, loss, rng, float64):
        y, raw = rng.gamma(2, size=50), rng.normal(size=50)
        deviance = 2 * (loss(raw, y) - loss(np.log(y), y)).mean()
        power = loss.log_link_variance_power
        assert_allclose(deviance, mean_tweedie_deviance(y, np.exp(raw), power=power), rtol=1e-10)

    def test_folds_share_out_events_and_keep_queries_whole(self):
        targets = np.array([3.0, 1.0, 2.0, 2.0]), np.array([1, 0, 0, 1])
        assert_array_equal(losses.Cox().fold_strata(targets), targets[1])
        assert losses.Cox().fold_groups(targets) is None
        assert losses.Cox().default_score_metric == "concordance"
        assert_array_equal(losses.Ranking().fold_groups(targets), targets[1])
        assert losses.Ranking().fold_strata(targets) is None
        assert losses.Ranking().default_score_metric == "ndcg"

    def test_several_targets_are_answered_for_column_by_column(self, rng):
        raw, y = rng.normal(size=(2, 101, 3))
        loss = as_loss(losses.Quantile(0.25), 101, y)
        assert loss.is_per_column
        assert isinstance(loss.column_loss, losses.Quantile)
        assert loss.point_shape == (3,)
        assert loss.needs_calibration
        assert_allclose(loss.calibration(raw, y, np.quantile), np.quantile(y - raw, 0.25, axis=0))
        assert not as_loss(losses.Huber(), 101, y).needs_calibration
        assert as_loss(losses.Gamma(), 101, y).log_link_variance_power == 2

    def test_a_subclass_can_ask_for_calibration(self):
        kind = subclass(calibration=lambda self, raw, targets, quantile: np.ones(1))
        assert as_loss(kind(), 5).needs_calibration

    @pytest.mark.parametrize(
        "name", ["quantiles", "variance_power", "default_metric", "calibration"]
    )
    @pytest.mark.parametrize("form", ["constant", "default", "attribute", "method"])
    def test_likely_names_are_left_to_the_user(self, name, form):
        def formula(self, predictions, targets):
            value = getattr(self, name)
            return (value() if form == "method" else value) * (predictions - targets) ** 2

        members, arguments = {
            # A field without a default comes next, which a default for the first would forbid.
            "constant": ({"__annotations__": {name: float, "other": float}}, (2.0, 1.0)),
            "default": ({"__annotations__": {name: float}, name: 2.0}, ()),
            "attribute": ({name: 2.0}, ()),
            "method": ({name: lambda self: 2.0}, ()),
        }[form]
        loss = as_loss(subclass(formula=formula, **members)(*arguments), 5)
        assert_allclose(loss(PREDICTIONS, TARGETS), 2 * (PREDICTIONS - TARGETS) ** 2)
        assert not loss.needs_calibration
        assert loss.output_quantile_levels is None
        assert loss.default_score_metric is None
        assert loss.log_link_variance_power == 1


def test_a_loss_object_is_kept_and_a_function_is_wrapped():
    loss = losses.Huber()
    assert as_loss_object(loss) is loss
    assert as_loss_object(optax.l2_loss).fn is optax.l2_loss
