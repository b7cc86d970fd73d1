"""Derivatives through a fit, and a fitted model inside a training step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from boosting_tools import N, assert_close, error, fit, predict, signal, slow
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score

from jaxfit import fit_boosting, losses

ROWS = 80


def insensitive(predictions, targets, width):
    return jnp.maximum(jnp.abs(targets - predictions) - width, 0)


# The loss for a constant `c`, and other options.
CASES = {
    "estimated threshold": (lambda c: losses.Huber(k=2 * c), {"l2": None, "min_leaf_weight": None}),
    "flat minima": (lambda c: losses.Huber(c / 10), {"l2": 0, "sample_weight": None}),
    "one search per tree": (losses.PseudoHuber, {"line_search": "tree"}),
    "quantiles": (lambda c: losses.Quantile(jnp.stack([c / 2, c])), {}),
    "absolute, one search per tree": (lambda c: losses.Absolute(), {"line_search": "tree"}),
    "kinks that move": (lambda c: losses.Custom(insensitive, params=(c / 4,)), {}),
    "closed over": (lambda c: lambda p, t: optax.huber_loss(p, t, delta=c), {}),
    "tweedie": (lambda c: losses.Tweedie(1 + c), {}),
    "softmax": (lambda c: losses.Softmax(3), {}),
    "normal": (lambda c: losses.Normal(), {}),
    "student": (lambda c: losses.StudentT(4 * c), {}),
    "every option": (
        losses.Huber,
        {"monotone": [1, -1, 0], "categorical": [2], "subsample": 0.8, "patience": 2},
    ),
}


@slow
@pytest.mark.parametrize("case", CASES)
def test_gradients_match_finite_differences(rng, float64, case):
    make_loss, options = CASES[case]
    X, X_new = rng.normal(size=(2, ROWS, 3))
    X[:, 2], X_new[:, 2] = rng.integers(0, 4, (2, ROWS))
    y, y_new = (signal(t) + t[:, 2] % 2 + 0.4 * rng.standard_t(2, ROWS) for t in (X, X_new))
    if case in ("tweedie", "softmax"):
        y, y_new = (np.digitize(v, [0, 1]) if case == "softmax" else np.abs(v) for v in (y, y_new))
    point = {"y": 1.0 * y, "w": rng.uniform(0.5, 2, ROWS), "rate": 0.4, "l2": 0.7, "c": 0.6}
    point = jax.tree.map(np.float64, point)

    @jax.jit
    @jax.value_and_grad
    def held_out_loss(at):
        given = {"l2": at["l2"], "sample_weight": at["w"], "min_leaf_weight": 4} | options
        model = fit_boosting(
            X,
            y if case == "softmax" else at["y"],
            make_loss(at["c"]),
            n_trees=4,
            max_depth=3,
            learning_rate=at["rate"],
            validation=(X_new, y_new),
            **given,
        )
        return model.validation_loss[0] + jnp.square(model.predict(X_new) - 0.5).mean()

    gradient = held_out_loss(point)[1]
    assert abs(gradient["rate"]) > 1e-4
    for name, value in point.items():
        for move in 1e-7 * rng.normal(size=(3, *np.shape(value))):
            up, down = (held_out_loss(point | {name: value + s * move})[0] for s in (1, -1))
            found = np.vdot(gradient[name], move)
            assert found == pytest.approx(float(up - down) / 2, rel=1e-5, abs=1e-13), name


@slow
def test_a_loss_that_is_not_convex_on_many_tables(float64):
    @jax.jit
    def predictions_and_changes(X, y, move):
        options = {"n_trees": 10, "max_depth": 3, "learning_rate": 0.4, "min_leaf_weight": 4}
        return jax.jvp(
            lambda y: fit_boosting(X, y, losses.Tukey(), **options).predict(X), (y,), (move,)
        )

    for rng in map(np.random.default_rng, range(60)):
        X, move = rng.normal(size=(ROWS, 3)), rng.normal(size=ROWS)
        y = signal(X) + 0.4 * rng.standard_t(2, ROWS)
        up, down = (predictions_and_changes(X, y + h * move, move)[0] for h in (1e-7, -1e-7))
        assert_close(predictions_and_changes(X, y, move)[1], (up - down) / 2e-7, 1e-5)


@slow
def test_forward_and_second_derivatives_of_a_batch(rng, float64):
    X = rng.normal(size=(ROWS, 3))
    y = signal(X) + 0.4 * rng.standard_t(2, ROWS)
    folds = np.arange(ROWS) % 3 == np.arange(3)[:, None]

    def cross_validated(delta):
        def one(held_out):
            options = {"n_trees": 3, "max_depth": 2, "sample_weight": ~held_out}
            model = fit_boosting(X, y, losses.PseudoHuber(delta), **options)
            return jnp.square(model.predict(X) - y).mean(where=held_out)

        return jax.vmap(one)(folds).sum()

    both = jax.jit(lambda delta: jax.jvp(jax.value_and_grad(cross_validated), (delta,), (1.0,)))
    (_, slope), tangents = both(0.8)
    differences = (np.array(both(0.8 + 1e-6)[0]) - np.array(both(0.8 - 1e-6)[0])) / 2e-6
    np.testing.assert_allclose(tangents, differences, rtol=1e-5)
    np.testing.assert_allclose(slope, tangents[0], rtol=1e-10)


@slow
def test_gradients_are_finite_beside_awkward_rows(X, y):
    y[:2], X[2], X[3] = [1e30, np.nan], np.nan, np.inf

    @jax.jit
    @jax.grad
    def gradient(at):
        model = fit_boosting(X, at["y"], sample_weight=at["w"], n_trees=20)
        return jnp.square(model.predict(X)).mean()

    for labels in np.where(X[:, 0] > 0.5, y, 0), np.ones(N), y:
        found = gradient({"y": labels, "w": 1.0 * (np.arange(N) != 1)})
        assert np.isfinite([found["y"], found["w"]]).all()
    assert found["y"][0] == found["y"][1] == 0 != found["y"][2:].sum()
    assert found["w"][1] == 0


@slow
def test_the_gradient_of_the_weights_finds_corrupted_labels(rng):
    X, y = load_breast_cancer(return_X_y=True)
    training, clean = np.split(rng.permutation(len(y)), [400])
    flipped = rng.random(400) < 0.1

    def held_out_loss(weights):
        options = {"n_trees": 50, "max_depth": 3, "validation": (X[clean], y[clean])}
        model = fit_boosting(
            X[training], y[training] ^ flipped, losses.Logistic(), sample_weight=weights, **options
        )
        return model.validation_loss[-1]

    assert roc_auc_score(flipped, jax.grad(held_out_loss)(jnp.ones(400))) > 0.95


def test_smoothing_tends_to_the_hard_prediction(rng, X, y, X_new):
    X[rng.random(X.shape) < 0.1] = np.nan
    X_new[:3] = np.array([np.nan, np.inf, -np.inf])[:, None]
    model = fit(X, y)
    hard = model.predict(X_new)
    gaps = [error(model.predict(X_new, smoothing=s), hard) for s in (1, 0.1, 0.01, 1e-3, 1e-4)]
    assert (np.diff(gaps) < 0).all()
    for smoothing in 1e-12, 0:
        assert_close(model.predict(X_new, smoothing=smoothing), hard, 1e-5)
    with pytest.raises(ValueError, match="smoothing must be finite and not negative"):
        model.predict(X_new, smoothing=-1)


def test_a_smoothed_step_is_a_logistic_curve_in_the_columns_units(X):
    side = np.arange(N) % 2
    for unit in 1, 1e6:
        model, x = fit(unit * 2.0 * side, side), np.linspace(-1, 3, N)
        found = model.predict(unit * np.column_stack([x, x, x]), smoothing=0.3)
        # The quartiles of the values 0 and 2 are those of a normal variable of spread 1.4826.
        assert_close(found, 1 / (1 + np.exp((1 - x) / (0.3 * 1.482602))), 1e-3)
    assert_close(model.predict(np.full((N, 3), 1e6), smoothing=1e-30), 0, 1e-3)


@slow
def test_smoothed_gradients_follow_the_signal(X, y, X_new):
    X_new = X_new / 2
    X_new[0, :2] = np.nan, np.inf
    model = fit(X, y)
    slopes = np.asarray(jax.grad(lambda X: model.predict(X, smoothing=0.1).sum())(X_new))
    assert not slopes[0, :2].any()
    assert np.corrcoef(slopes[1:, 0], np.cos(2 * X_new[1:, 0]))[0, 1] > 0.95
    assert_close(slopes[1:, 1:].mean(axis=0), [1, 0], 0.15)


@slow
def test_leaves_are_tuned_beside_a_network(rng, X, y):
    model, optimizer = fit(X, y, callback=lambda so_far: so_far.n_trees == 30), optax.adam(0.01)
    mixed = X @ np.array([[1, 0.5, 0], [-0.5, 1, 0], [0, 0, 1]])

    def objective(params):
        tuned = model.with_params(params["trees"])
        return jnp.square(tuned.predict(mixed @ params["layer"], smoothing=0.05) - y).mean()

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(objective)(params), state)
        return optax.apply_updates(params, updates), state

    start = params = {"trees": model.params, "layer": jnp.eye(3)}
    state = optimizer.init(params)
    for _ in range(80):
        params, state = step(params, state)
    assert objective(params) < 0.15 < 1 < objective(start)
    for part in start:
        assert objective(params | {part: start[part]}) > 1.5 * objective(params)
    assert not params["trees"]["leaves"][30:].any()
    assert np.isfinite(predict(model.with_params(params["trees"]), X)).all()
