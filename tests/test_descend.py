import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.test_util import check_grads

from jaxfit import ConvergenceWarning, Status, datasets, descend

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 3))
Y = X @ [1.0, -2.0, 0.5] + 3 + RNG.normal(size=100)
SOLUTION = np.linalg.lstsq(np.c_[X, np.ones(100)], Y)[0]
START = {"weights": np.zeros(3), "rest": (0,)}


def squared_error(params):
    return jnp.mean((Y - X @ params["weights"] - params["rest"][0]) ** 2)


def flat(params):
    return np.r_[params["weights"], params["rest"][0]]


def rosenbrock(p):
    return (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2


OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.sgd(0.02, momentum=0.9),
    "adam": optax.adam(0.05),
    "lbfgs": optax.lbfgs(),
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(20)),
    "late start": optax.sgd(optax.linear_schedule(0.0, 0.1, 50, transition_begin=200)),
    "accumulated": optax.MultiSteps(optax.sgd(0.3), 40),
}


@pytest.mark.parametrize(
    "name",
    [n if n == "sgd" else pytest.param(n, marks=pytest.mark.slow) for n in OPTIMIZERS],
)
@pytest.mark.parametrize(
    "dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)], indirect=True
)
def test_any_optimizer_reaches_least_squares(dtype, name):
    result = descend(squared_error, START, OPTIMIZERS[name], max_steps=100_000)
    assert result.converged
    assert result.n_steps < 3000
    assert jax.tree.structure(result.params) == jax.tree.structure(START)
    assert result.params["rest"][0].dtype == dtype
    # Backtracking compares values, which resolve half as many digits as gradients do.
    digits = np.finfo(dtype).eps ** (0.5 if name == "backtracking" else 0.7)
    np.testing.assert_allclose(flat(result.params), SOLUTION, atol=max(3 * digits, 1e-7))


@pytest.mark.slow
def test_lbfgs_follows_a_curved_valley(dtype):
    result = descend(rosenbrock, jnp.array([-1.2, 1.0]), optax.lbfgs(), max_steps=1000)
    assert result.converged
    assert result.n_steps < 200
    np.testing.assert_allclose(result.params, 1, atol=1e-5 if dtype is np.float32 else 1e-8)


@pytest.mark.slow
def test_path_equals_an_optax_loop(float64):
    optimizer, params = optax.adam(0.1), jnp.array([-1.2, 1.0])
    with pytest.warns(ConvergenceWarning, match="ran out of steps"):
        result = descend(rosenbrock, params, optimizer, max_steps=20, path=True)
    state, expected = optimizer.init(params), [params]
    for _ in range(20):
        update, state = optimizer.update(jax.grad(rosenbrock)(expected[-1]), state)
        expected.append(expected[-1] + update)
    np.testing.assert_allclose(result.path, expected, atol=1e-12)
    assert repr(result) == "Descent(n_steps=20, status=MAX_STEPS)"


def test_it_moves_and_then_tests_the_gradient_it_moved_by():
    result = descend(lambda p: p**2 / 2, 1.0, optax.sgd(0.5), max_steps=99, tol=0.3)
    assert (result.n_steps, result.params) == (3, 0.125)


def test_the_loop_is_compiled_whole():
    fit = jax.jit(lambda p: descend(squared_error, p, optax.sgd(0.1), max_steps=10**6))
    program = fit.lower(START).as_text()
    assert "stablehlo.while" in program
    assert "callback" not in program


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective",
    [
        lambda p: 1e-12 * jnp.sum((p - 1) ** 2),
        lambda p: 1e4 * (p[0] - 1 / 3) ** 2 + 1e-4 * (p[1] - 1) ** 2,
    ],
    ids=["all too flat", "one too flat"],
)
def test_steps_lost_to_rounding_are_not_convergence(objective):
    with pytest.warns(ConvergenceWarning, match="Raise the learning rate"):
        result = descend(objective, jnp.full(2, 5.0), optax.sgd(4e-5), max_steps=10**6, tol=0)
    assert result.status == Status.STALLED
    assert result.n_steps < 1000


@pytest.mark.slow
@pytest.mark.parametrize("offset", [2020, 10_000])
def test_the_floor_of_a_narrow_valley_is_not_a_minimum(offset):
    def objective(p):
        return optax.huber_loss(p[0] * (offset + X[:, 1]) + p[1], Y).mean()

    with pytest.warns(ConvergenceWarning, match="centre and scale"):
        result = descend(
            objective, jnp.array([0, Y.mean()]), optax.sgd(0.4 / offset**2), max_steps=5000
        )
    assert result.status == Status.STALLED


@pytest.mark.slow
def test_adam_jittering_at_the_minimum_has_not_diverged():
    X, y = datasets.stackloss()
    A = np.c_[(X - X.mean(axis=0)) / X.std(axis=0), np.ones(len(y))]

    def status(max_steps):
        def objective(p):
            return optax.huber_loss(A @ p, y, delta=3).mean()

        return descend(objective, jnp.zeros(4), optax.adam(0.1), max_steps=max_steps).status

    assert Status.DIVERGED not in jax.vmap(status)(jnp.array([2000, 5000, 10_000])).tolist()


@pytest.mark.slow
def test_a_distant_start_does_not_loosen_the_stop():
    result = descend(lambda p: (p - 1) ** 2 / 2, 1e7, optax.sgd(1.9), max_steps=10**6)
    assert result.converged
    np.testing.assert_allclose(result.params, 1, rtol=1e-5)


@pytest.mark.slow
def test_redundant_parameters_reach_the_precision_limit():
    result = descend(
        lambda p: jnp.mean((Y - p.sum()) ** 2),
        jnp.arange(3.0),
        optax.sgd(0.1),
        max_steps=999,
        tol=0,
    )
    assert result.status == Status.PRECISION_LIMIT
    np.testing.assert_allclose(result.params.sum(), Y.mean(), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "rate", "steps"),
    [
        (lambda p: p**2, 1.5, 10),
        (lambda p: p**2, 1.5, 10**6),
        (jnp.abs, 0.7, 100),
        (lambda p: jnp.log(p) + (p + 9) ** 2, 0.4, 1000),
    ],
    ids=["growing", "overflowing", "bouncing", "out of its domain"],
)
def test_divergence_is_reported(objective, rate, steps):
    with pytest.warns(ConvergenceWarning, match="Lower the learning rate"):
        result = descend(objective, 1.0, optax.sgd(rate), max_steps=steps)
    assert result.status == Status.DIVERGED
    assert result.n_steps <= 1000


@pytest.mark.slow
def test_leaves_keep_their_dtypes():
    def objective(p):
        return (p[0].astype(jnp.float32) - 2) ** 2 + (p[1] - 3) ** 2

    result = descend(objective, [jnp.bfloat16(0), 0.0], optax.sgd(0.2), max_steps=999)
    assert [leaf.dtype for leaf in result.params] == [jnp.bfloat16, jnp.float32]
    np.testing.assert_allclose(np.array(result.params, float), [2, 3], rtol=1e-2)


def test_new_functions_on_new_arrays_compile_nothing(dtype, compilations):
    def solution(X, y):
        def objective(coef):
            return jnp.mean((y - X @ coef) ** 2)

        return descend(objective, np.zeros(3), optax.sgd(0.2), max_steps=999).params

    table, labels = X.astype(dtype), Y.astype(dtype)
    solution(table, labels)
    compilations.clear()
    # The arrays are first refilled, and then replaced.
    table[:, 0] *= -1
    for data in (table, labels), (X[::-1], 2 * Y):
        np.testing.assert_allclose(solution(*data), np.linalg.lstsq(*data)[0], rtol=1e-4)
    assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize("name", ["number", "array", "in a jit", "in a rule", "rate"])
def test_a_change_to_a_variable_that_is_read_is_seen(name):
    read = {"number": 1.0, "rate": 1.0} | dict.fromkeys(
        ["array", "in a jit", "in a rule"], np.ones(2)
    )

    def objective(p):
        identity = jax.custom_jvp(lambda p: p)
        identity.defjvps(lambda change, _, p: change * read["in a rule"])
        inner = jax.jit(lambda p: p * read["in a jit"])
        return -(identity(inner(p)) * read["array"]).sum() * read["number"]

    # This optimizer counts its steps from a Python 0, and first moves at the second.
    optimizer = optax.GradientTransformation(
        lambda _: 0, lambda gradient, count, _: (-(count * read["rate"]) * gradient, count + 1)
    )
    for expected in 1, 1 + 2**-22:
        read[name] = read[name] * expected
        with pytest.warns(ConvergenceWarning):
            found = descend(objective, np.zeros(2), optimizer, max_steps=2).params
        np.testing.assert_array_equal(found, [expected] * 2)


def logarithm(a, optimizer=OPTIMIZERS["lbfgs"]):
    """`log(a)`, as the minimum of `exp(p) - a*p`."""
    return descend(lambda p: jnp.exp(p) - a * p, 0.0, optimizer, max_steps=500, tol=1e-12)


@pytest.mark.slow
def test_vmap_of_grad_through_lbfgs(dtype):
    a = jnp.array([0.5, 2.0, np.nan, 7.0])
    (value, result), slope = jax.jit(
        jax.vmap(jax.value_and_grad(lambda a: ((r := logarithm(a)).params, r), has_aux=True))
    )(a)
    assert result.converged.tolist() == [True, True, False, True]
    assert result.status[2] == Status.INVALID_INPUT
    np.testing.assert_allclose(
        [value, slope], [np.log(a), 1 / a], rtol=100 * np.finfo(dtype).eps ** 0.75
    )


@pytest.mark.slow
def test_second_derivatives_are_those_of_the_minimum(float64):
    second = jax.jit(jax.hessian(lambda a: logarithm(a, optax.sgd(0.3)).params))
    np.testing.assert_allclose(second(2.0), -1 / 4, rtol=1e-9)


@pytest.mark.slow
def test_derivatives_of_a_pytree_minimum_match_finite_differences(float64):
    @jax.jit
    def ridge(penalty, start):
        def objective(params):
            return squared_error(params) + jnp.sum(penalty * params["weights"] ** 2)

        first = {"weights": start, "rest": (0.0,)}
        return descend(objective, first, optax.sgd(0.1), max_steps=999, tol=1e-13).params

    check_grads(ridge, (jnp.array([0.1, 1.0, 2.0]), jnp.ones(3)), order=1, modes=["rev"])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"objective": lambda p: p**2}, ValueError, r"must return a scalar, not shape \(2,\)"),
        ({"objective": lambda p: jnp.sum(p * np.nan)}, ValueError, "NaN or infinite gradient"),
        ({"params": {"a": [1.0, np.nan]}}, ValueError, r"params\['a'\]\[1\] must be finite"),
        ({"params": {"a": "one"}}, TypeError, r"params\['a'\] holds text"),
        ({"params": 1j}, TypeError, "params must hold real numbers"),
        ({"params": ()}, ValueError, "params holds no numbers"),
        ({"optimizer": optax.adam}, TypeError, "optimizer must be"),
        ({"max_steps": -1}, ValueError, "max_steps must be from 0"),
        ({"tol": np.nan}, ValueError, "tol must be zero or more"),
    ],
)
def test_bad_input_is_named(change, error, message):
    good = {"objective": jnp.sum, "params": np.ones(2), "optimizer": optax.sgd(0.1), "max_steps": 9}
    with pytest.raises(error, match=message):
        descend(**good | change)
