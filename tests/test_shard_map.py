"""Inside a user's `jax.shard_map`, with its default checks, each device runs a fit of its own.

Every case is a function of one device's targets `y` and of a number `shared` that all devices hold.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as Spec
from reference_kernels import plain_jax

import jaxfit
from jaxfit import losses
from jaxfit._parallel.programs import in_standard_modes, program

X = np.random.default_rng(0).normal(size=(60, 2)).astype(np.float32)
NOISE = np.random.default_rng(1).normal(size=(4, 60)).astype(np.float32)
TARGETS = np.float32([[1], [-2], [3], [0.5]]) * X[:, 0] + X[:, 1] + NOISE / 4
SHARED = np.float32(0.5)
GROUPS = np.arange(60) % 2
SPLIT, WHOLE = Spec("data"), Spec()


def linear(y, shared):
    return jaxfit.fit_linear(X, y, l2=shared).predict(X)


def path(y, shared):
    return jaxfit.fit_path(X, y, n_penalties=3, l2=shared).coef.ravel()


def mm(y, shared):
    return jaxfit.fit_mm(X * shared, y).conf_int().ravel()


def curve(y, shared):
    # The model closes over the replicated number.
    return jaxfit.fit_curve(lambda a, X: a * X[:, 0] + shared * X[:, 1], 1.0, X, y).predict(X)


def groups(y, shared):
    return jaxfit.fit_groups(X, y, GROUPS, l2=shared).predict(X, GROUPS)


def boosting(y, shared):
    return jaxfit.fit_boosting(X, y, n_trees=3, max_depth=2, learning_rate=shared).predict(X)


def booster(y, shared):
    stepper = jaxfit.Booster(X * shared, n_trees=3, max_depth=2)
    state = lax.scan(lambda state, _: (stepper.step(state, y), None), stepper.init(y), length=3)[0]
    return stepper.finish(state).predict(X)


def line(y, shared):
    return jaxfit.train_huber(X[:, 0], y, 2 * shared, 0.5, 500, tol=1e-5).predict(X[:, 0])


def descent(y, shared):
    def objective(coef):
        return jnp.mean((X @ coef - y) ** 2) + shared * jnp.sum(coef**2)

    return jaxfit.descend(objective, np.zeros(2), optax.sgd(0.2), max_steps=500, tol=1e-5).params


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


FITS = linear, path, mm, curve, groups, boosting, line, descent


def on_each_device(fit, mesh, out_specs=SPLIT):
    """`fit` of each row of the targets, with the results stacked."""
    return jax.shard_map(
        lambda targets, shared: jax.tree.map(lambda leaf: leaf[None], fit(targets[0], shared)),
        mesh=mesh,
        in_specs=(SPLIT, WHOLE),
        out_specs=out_specs,
    )


def placed(targets, mesh):
    return jax.device_put(targets, NamedSharding(mesh, SPLIT))


def one_by_one(fit, targets=TARGETS):
    """What `on_each_device` should give, from one device."""
    compiled = jax.jit(fit)
    return jax.tree.map(lambda *rows: np.stack(rows), *(compiled(y, SHARED) for y in targets))


def assert_close(actual, expected):
    assert all(np.isfinite(leaf).all() and np.any(leaf) for leaf in jax.tree.leaves(expected))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, 1e-4, 1e-4), actual, expected)


def squares_of(fit):
    return lambda targets, shared: jnp.sum(fit(targets, shared) ** 2)


@pytest.mark.parametrize(
    "fit", [line, *slow(linear, path, mm, curve, groups, boosting, booster, descent)]
)
def test_each_device_gets_its_own_fit(fit, mesh):
    results = jax.jit(on_each_device(fit, mesh))(placed(TARGETS, mesh), SHARED)
    assert_close(results, one_by_one(fit))


@pytest.mark.parametrize("fit", slow(*FITS))
def test_a_gradient_from_outside_sums_over_devices_for_the_replicated_argument(fit, mesh):
    by_targets, by_shared = one_by_one(jax.grad(squares_of(fit), (0, 1)))
    gradient = jax.jit(jax.grad(squares_of(on_each_device(fit, mesh)), (0, 1)))
    with jax.set_mesh(mesh):
        results = gradient(placed(TARGETS, mesh), SHARED)
    assert_close(results, (by_targets, by_shared.sum()))


@pytest.mark.parametrize("fit", slow(linear, boosting, descent))
def test_vmap_and_grad_inside(fit, mesh):
    by_targets, by_shared = one_by_one(jax.grad(squares_of(fit), (0, 1)))
    gradient = jax.grad(squares_of(jax.vmap(fit, (0, None))), (0, 1))
    specs = SPLIT, WHOLE
    mapped = jax.jit(jax.shard_map(gradient, mesh=mesh, in_specs=specs, out_specs=specs))
    results = mapped(placed(TARGETS.repeat(2, axis=0), mesh), SHARED)
    assert_close(results, (by_targets.repeat(2, axis=0), 2 * by_shared.sum()))


@pytest.mark.parametrize("fit", slow(linear, boosting))
def test_the_reference_kernels(fit, mesh):
    with plain_jax():
        results = jax.jit(on_each_device(fit, mesh))(placed(TARGETS, mesh), SHARED)
    assert_close(results, one_by_one(fit))


@pytest.mark.slow
def test_models_leave_a_shard_map_and_a_concrete_model_predicts_inside_one(mesh):
    def fit(y, shared):
        return jaxfit.fit_boosting(X, y, n_trees=3, max_depth=2, learning_rate=shared)

    models = jax.jit(on_each_device(fit, mesh))(placed(TARGETS, mesh), SHARED)
    model = jax.tree.map(lambda leaf: np.asarray(leaf)[2], models)
    predict = jax.shard_map(model.predict, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT)
    assert_close(predict(placed(X, mesh)), one_by_one(boosting)[2])


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax.sgd, optax.lbfgs])
def test_a_descent_takes_a_learning_rate_for_each_device(optimizer, mesh):
    def fit(rate, shared):
        def objective(coef):
            return jnp.mean((X @ coef - shared * TARGETS[0]) ** 2)

        chosen = optimizer(rate) if optimizer is optax.sgd else optimizer()
        start = jnp.zeros(2) if optimizer is optax.sgd else jnp.full(2, rate)
        return jaxfit.descend(objective, start, chosen, max_steps=2).params

    rates = np.float32([0.1, 0.2, 0.3, 0.4])
    results = jax.jit(on_each_device(fit, mesh))(placed(rates, mesh), SHARED)
    assert_close(results, one_by_one(fit, rates))


@pytest.mark.slow
def test_a_descent_on_the_mean_over_devices_is_one_shared_fit(mesh):
    def fit(y, shared):
        def objective(coef):
            return lax.pmean(jnp.mean((X @ coef - y) ** 2), "data") + shared * jnp.sum(coef**2)

        return jaxfit.descend(
            objective, np.zeros(2), optax.sgd(0.2), max_steps=500, tol=1e-5
        ).params

    result = jax.jit(on_each_device(fit, mesh, WHOLE))(placed(TARGETS, mesh), SHARED)
    assert_close(result, one_by_one(descent, TARGETS.mean(axis=0, keepdims=True)))


@pytest.mark.slow
def test_a_model_that_closes_over_a_varying_array_is_refused(mesh):
    def fit(y, shared):
        return jaxfit.fit_curve(lambda a, X: a * y, 1.0, X, y).params

    with pytest.raises(TypeError, match="cannot close over an array that differs between devices"):
        jax.eval_shape(on_each_device(fit, mesh), placed(TARGETS, mesh), SHARED)


@pytest.mark.slow
def test_a_field_of_the_loss_may_vary(mesh):
    def fit(delta, shared):
        return jaxfit.fit_linear(X, TARGETS[0], losses.Huber(delta), l2=shared).coef

    deltas = np.float32([0.1, 0.2, 0.3, 0.4])
    results = jax.jit(on_each_device(fit, mesh))(placed(deltas, mesh), SHARED)
    assert_close(results, one_by_one(fit, deltas))


@in_standard_modes
def toy_init(y):
    return {"level": y.mean(), "n_steps": 0, "key": jax.random.key(0)}


@in_standard_modes
@program()
def toy_step(state, y, rate):
    """Like a fit, it loops from a constant and differentiates at one."""
    slope = jax.grad(lambda shift: jnp.mean((state["level"] + shift - y**2) ** 2))
    shift = lax.fori_loop(0, 2, lambda _, shift: shift - rate * slope(shift) / 4, 0.0)
    return state | {"level": state["level"] + shift, "n_steps": state["n_steps"] + 1}


def toy(y, shared):
    def step(state, _):
        return toy_step(state, y, shared), None

    return lax.scan(step, toy_init(y), length=3)[0]["level"]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, *slow(jax.checking_leaks)])
def test_a_state_is_a_scan_carry_and_varies_only_along_the_axes_of_its_inputs(mode):
    mesh = jax.make_mesh((2, 2), ("data", "unused"))
    by_targets, by_shared = one_by_one(jax.grad(squares_of(toy), (0, 1)), TARGETS[:2])
    gradient = jax.jit(jax.grad(squares_of(on_each_device(toy, mesh)), (0, 1)))
    with jax.set_mesh(mesh), mode():
        results = gradient(placed(TARGETS[:2], mesh), SHARED)
    assert_close(results, (by_targets, by_shared.sum()))


@pytest.mark.slow
def test_second_derivatives_without_jit(mesh):
    def curvature(fit):
        return jax.grad(jax.grad(squares_of(fit), 1), 1)

    with jax.set_mesh(mesh):
        result = curvature(on_each_device(toy, mesh))(placed(TARGETS, mesh), SHARED)
    assert_close(result, one_by_one(curvature(toy)).sum())
