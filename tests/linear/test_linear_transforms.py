"""Linear fits under `jit`, `vmap` and `grad`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from linear_tools import N, assert_close, problem
from reference_kernels import plain_jax

from jaxfit import Status, fit_linear, fit_mm, losses

slow = pytest.mark.slow
X, Y = problem()
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, N)


@slow
def test_a_jitted_vmap_equals_separate_fits_and_isolates_bad_lanes():
    tables, labels = map(np.stack, zip(*map(problem, range(8)), strict=True))
    weights, deltas = np.tile(WEIGHTS, (8, 1)), np.linspace(0.2, 3, 8)
    tables[2, 5, 1], labels[3, 0], weights[4, 9], weights[5], deltas[6] = np.nan, np.inf, -1, 0, -1
    tables[7, 0], labels[7, 0], weights[7, 0] = np.nan, np.nan, 0

    def fit(X, y, w, delta):
        return fit_linear(X, y, losses.Huber(delta), sample_weight=w)

    fits = jax.jit(jax.vmap(fit))(tables, labels, weights, deltas)
    predictions = jax.vmap(lambda fit: fit.predict(X))(fits)
    assert (fits.status[2:7] == Status.INVALID_INPUT).all()
    assert np.isnan(predictions[2:7]).all()
    for i in 0, 1, 7:
        alone = fit(tables[i], labels[i], weights[i], deltas[i])
        assert_close(predictions[i], alone.predict(X))
        assert_close(fits._errors[i], alone._errors)
    with pytest.raises(ValueError, match="holds a batch of fits"):
        fits.predict(X)


def linear(make_loss):
    return lambda X, y, w, c, l2: fit_linear(X, y, make_loss(c), sample_weight=w, l2=l2)


FITTERS = {
    "estimated scale": linear(lambda c: losses.Huber(k=c)),
    "delta": linear(losses.Huber),
    "Tukey": linear(lambda c: losses.Tukey(k=4 * c)),
    "Squared": linear(lambda c: losses.Squared()),
    "Quantile": linear(lambda c: losses.Quantile(c / 4)),
    "Poisson": linear(lambda c: losses.Poisson()),
    "closure in rho": linear(lambda c: losses.Residual(lambda u: losses.log_cosh(u, c))),
    "closure in a function": linear(lambda c: lambda f, y: losses.pseudo_huber(y - f, c)),
    "MM": lambda X, y, w, c, l2: fit_mm(X, y, sample_weight=w),
}


ARGUMENTS = X, Y + 9, WEIGHTS, np.array(1.2), np.array(3.0)


def outcome_of(name, *arguments):
    fit = FITTERS[name](*arguments)
    return fit.predict(X[:3]) @ np.array([1.0, -2.0, 0.5]) + fit.scale + fit.intercept + fit.coef[0]


@functools.cache
def with_gradients(name):
    return jax.jit(jax.value_and_grad(functools.partial(outcome_of, name), range(5)))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow if i else ()) for i, name in enumerate(FITTERS)]
)
def test_gradients_match_finite_differences(name, rng, float64):
    arguments, both = ARGUMENTS, with_gradients(name)
    for i, gradient in enumerate(both(*arguments)[1]):
        direction = rng.normal(size=gradient.shape)
        ahead, behind = (
            both(*arguments[:i], arguments[i] + step * direction, *arguments[i + 1 :])[0]
            for step in (1e-5, -1e-5)
        )
        # The solver's tolerance of 1e-10 blurs a difference over this step by up to 1e-6.
        assert_close((gradient * direction).sum(), (ahead - behind) / 2e-5, 1e-6, rtol=1e-5)


@slow
def test_the_gradient_of_a_penalised_median_that_interpolates_few_rows(float64):
    # An odd number of rows makes the intercept unique.
    X, y = problem(n=31)
    fit, design = fit_linear(X, y, losses.Absolute(), l2=30), np.c_[np.ones(31), X]
    residuals = y - fit.predict(X)
    exact = np.abs(residuals) < 1e-7
    assert 0 < exact.sum() < 4

    def from_optimality_conditions(X):
        rows = jnp.asarray(design).at[:, 1:].set(X)
        ridge, zeros = np.diag([0.0, 30, 30, 30]), np.zeros(2 * (exact.sum(),))
        matrix = jnp.block([[ridge, -rows[exact].T], [rows[exact], zeros]])
        pulls = rows[~exact].T @ np.sign(residuals[~exact])
        return jnp.linalg.solve(matrix, jnp.append(pulls, y[exact]))[1]

    found = jax.grad(lambda X: fit_linear(X, y, losses.Absolute(), l2=30).coef[0])(X)
    expected = jax.grad(from_optimality_conditions)(X)
    assert_close(found, expected, 1e-5 * np.abs(expected).max())


@slow
def test_second_derivatives_and_those_of_standard_errors(float64):
    def outcome(t):
        fit = fit_linear(X + t * X[::-1], Y + t * X[:, 0] ** 2, losses.PseudoHuber())
        return fit.coef[0] + 10 * fit.stderr[1]

    everything = jax.jit(lambda t: jax.jvp(jax.value_and_grad(outcome), (t,), (1.0,)))
    (_, reverse), (forward, second) = everything(0.1)
    differences = (np.array(everything(0.1 + 1e-5)[0]) - np.array(everything(0.1 - 1e-5)[0])) / 2e-5
    assert_close([reverse, forward, second], differences[[0, 0, 1]], 0, rtol=1e-5)


@slow
@pytest.mark.parametrize("loss", [losses.Huber(), losses.Absolute()], ids=repr)
def test_gradients_in_float32_on_awkward_data(loss):
    @jax.jit
    def slope_and_gradient(X, y, max_steps):
        return jax.value_and_grad(lambda y: fit_linear(X, y, loss, max_steps=max_steps).coef[0])(y)

    # A fit is linear in the direction of its own columns, with or without noise.
    twins = np.c_[X[:, :2], X[:, 1]]
    for table, y in (X, Y), (X, np.r_[1e30, Y[1:]]), (twins, Y), (X, X[:, 0]), (X, 1e-20 * Y):
        _, gradient = slope_and_gradient(table, y, 1000)
        assert_close(gradient @ np.c_[np.ones(N), X[:, :2]], [0, 1, 0], 1e-3)
    assert np.isnan(slope_and_gradient(X, Y, 1)[1]).any()


@slow
@pytest.mark.parametrize(
    ("name", "batched"), [("MM", 0), ("Quantile", 1), ("Tukey", 2), ("delta", 3), ("Poisson", 4)]
)
def test_the_gradient_of_a_batch_equals_separate_gradients(name, batched, float64):
    def given(value):
        return *ARGUMENTS[:batched], value, *ARGUMENTS[batched + 1 :]

    values = np.stack([ARGUMENTS[batched], 1.1 * ARGUMENTS[batched]])
    outcomes = jax.vmap(lambda value: outcome_of(name, *given(value)))
    together = jax.jit(jax.grad(lambda values: outcomes(values).sum()))(values)
    assert_close(together, [with_gradients(name)(*given(value))[1][batched] for value in values])


@slow
def test_a_bad_lane_leaves_the_others_gradients_alone():
    labels = np.stack([Y, np.r_[np.nan, Y[1:]]])
    gradient = jax.grad(lambda ys: jax.vmap(lambda y: fit_linear(X, y).coef[0])(ys)[0])(labels)
    assert_close(gradient @ X[:, 0], [1, 0])


@slow
def test_the_memory_of_a_gradient_does_not_grow_with_the_steps():
    def memory(max_steps):
        gradient = jax.grad(lambda y: fit_linear(X, y, max_steps=max_steps).coef[0])
        return jax.jit(gradient).lower(Y).compile().memory_analysis().temp_size_in_bytes

    assert memory(10**6) == memory(10) < 100 * X.nbytes


@slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", ["estimated scale", "Quantile", "Poisson", "MM"])
def test_lowers_for_accelerators_without_a_host_callback(name, platform):
    predictions = jax.jit(lambda X, y: FITTERS[name](X, y, None, 1.0, 0.0).predict(X))
    with plain_jax():
        export = jax.export.export(predictions, platforms=[platform])
        exported = export(jnp.asarray(X), jnp.asarray(Y))
    assert exported.out_avals[0].shape == Y.shape
    assert not re.search(r"custom_call @\w*callback", exported.mlir_module())
