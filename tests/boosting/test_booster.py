"""`Booster`: a round at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from boosting_tools import HUBER, N, assert_close, error, signal, slow
from scipy import sparse

import jaxfit
from jaxfit import Booster, BoostingConfig, Status, fit_boosting, losses

CONFIG = BoostingConfig(n_trees=8, max_depth=3, learning_rate=0.5)


def scanned(booster, y, n_steps=CONFIG.n_trees, key=None, **rows):
    def step(state, _):
        return booster.step(state, y, **rows), None

    return jax.lax.scan(step, booster.init(y, key=key, **rows), length=n_steps)[0]


def test_steps_give_the_model_of_fit_boosting(dtype, X, y, compilations):
    booster = Booster(X, HUBER, CONFIG)
    state = booster.step(booster.init(y + 1e6), y + 1e6)
    compilations.clear()
    for _ in range(7):
        state = booster.step(state, y + 1e6)
    assert compilations == []
    model, expected = booster.finish(state), fit_boosting(X, y + 1e6, config=CONFIG)
    assert (model.status, model.n_trees, model.config) == (Status.COMPLETED, 8, expected.config)
    assert_close(model.predict(X), expected.predict(X))
    np.testing.assert_allclose(model.train_loss, expected.train_loss, rtol=1e-5)
    np.testing.assert_allclose(state.predictions, expected.predict(X), rtol=1e-6)
    with pytest.raises(ValueError, match="room for n_trees=8"):
        booster.step(state, y)


@slow
@pytest.mark.parametrize("case", ["sampled", "exposures", "classes", "cox", "columns", "own"])
def test_a_scan_gives_the_model_of_fit_boosting(float64, rng, X, y, case):
    weights, offset = rng.uniform(0.5, 2, N), rng.normal(size=N)
    loss, y, rows = {
        "sampled": (HUBER, y, {"sample_weight": weights, "key": jax.random.key(1)}),
        "exposures": (losses.Poisson(), rng.poisson(np.exp(y / 3 + offset)), {"offset": offset}),
        "classes": (losses.Softmax(3), np.digitize(y, [-1, 1]), {}),
        "cox": (losses.Cox(), (-y, weights > 0.8), {}),
        "columns": (losses.Squared(), np.c_[y, X[:, 0]], {"offset": offset}),
        "own": (lambda p, t: jnp.cosh(p - t), y / 3, {}),
    }[case]
    config = CONFIG.replace(subsample=0.6, colsample=0.7) if case == "sampled" else CONFIG
    booster, known = Booster(X, loss, config), {"offset": 0} if "offset" in rows else {}
    state = jax.jit(lambda booster: scanned(booster, y, **rows))(booster)
    expected = fit_boosting(X, y, loss, config=config, **rows).predict_raw(X, **known)
    assert_close(booster.finish(state).predict_raw(X, **known), expected, atol=1e-8)
    assert_close(state.predictions, expected, atol=1e-8)


@slow
@pytest.mark.parametrize("kind", ["sparse", "binned", "frame"])
def test_any_table_serves(X, y, kind):
    X = np.c_[X[:, :2] * (X[:, :2] > 0), np.arange(N) % 5]
    table = {
        "sparse": lambda: sparse.csr_array(X),
        "binned": lambda: jaxfit.bin_table(X, categorical=[2]),
        "frame": lambda: pd.DataFrame(X, columns=list("abc")),
    }[kind]()
    booster = Booster(table, HUBER, CONFIG, categorical=[2])
    model, expected = (
        booster.finish(scanned(booster, y)),
        fit_boosting(table, y, config=booster.config),
    )
    assert_close(model.predict(X), expected.predict(X))
    assert model.column_names == expected.column_names


@slow
def test_each_step_fits_what_is_left_of_its_own_targets_and_offsets(float64, rng):
    """With one group in each leaf, a round moves each group by half of its mean residual."""
    group = np.arange(N) % 4
    targets, offsets, weights = rng.normal(size=(3, 8, N)) + group
    weights = np.abs(weights)
    booster = Booster(group, losses.Squared(), CONFIG, l2=0, min_leaf_weight=0)

    def fit(targets, offsets, weights):
        def step(state, rows):
            return booster.step(state, rows[0], sample_weight=rows[2], offset=rows[1]), None

        state, _ = jax.lax.scan(step, booster.init(targets[0]), (targets, offsets, weights))
        return booster.finish(state).predict(np.arange(4))

    def by_hand(targets, offsets, weights):
        means, members = jnp.full(4, targets[0].mean()), np.eye(4)[group]
        for y, offset, w in zip(targets, offsets, weights, strict=True):
            steps = (w * (y - offset - means[group])) @ members / (w @ members)
            means += 0.5 * steps + 0.5 * (w @ steps[group]) / w.sum()
        return means

    (found, backward), (expected, by_rule) = (
        jax.vjp(function, targets, offsets, weights) for function in (fit, by_hand)
    )
    assert_close(found, expected, atol=1e-10)
    for ours, theirs in zip(backward(jnp.arange(4.0)), by_rule(jnp.arange(4.0)), strict=True):
        assert_close(ours, theirs, atol=1e-10)


@slow
def test_each_round_draws_its_own_rows(X, y):
    booster = Booster(X, HUBER, CONFIG, subsample=0.5)
    model = booster.finish(scanned(booster, y))
    assert len(set(model._trees.weight.sum(axis=(1, 2)).tolist())) > 4


@slow
def test_bad_values_and_spare_steps_show_in_the_status(X, y):
    booster = Booster(X, HUBER, CONFIG)

    def fit(later, n_steps):
        def step(_, state):
            return booster.step(state, later)

        return booster.finish(jax.lax.fori_loop(0, n_steps, step, booster.init(y)))

    later = np.array([y, y, np.r_[np.nan, y[1:]], y])
    models = jax.vmap(fit)(later, np.array([8, 3, 8, 9]))
    bad = Status.INVALID_INPUT
    assert models.status.tolist() == [Status.COMPLETED, Status.STOPPED_EARLY, bad, bad]
    predictions = jax.vmap(lambda model: model.predict(X))(models)
    assert_close(
        predictions[:2], fit_boosting(X, y, config=CONFIG).staged_predict(X)[np.array([7, 2])]
    )
    assert np.isnan(predictions[2:]).all()


@slow
def test_a_line_and_a_booster_train_on_each_others_residuals(rng, X, X_new, tmp_path):
    def truth(X):
        return signal(X) + 5 * X[:, 2]

    y = truth(X) + 0.3 * rng.normal(size=N)
    booster = Booster(X, HUBER, CONFIG, n_trees=100, learning_rate=0.1)

    def step(carry, _):
        coef, state = carry
        coef += 0.5 * X.T @ (y - state.predictions - X @ coef) / N
        return (coef, booster.step(state, y, offset=X @ coef)), None

    (coef, state), _ = jax.lax.scan(step, (jnp.zeros(3), booster.init(y)), length=100)
    jaxfit.save(booster.finish(state), tmp_path / "model")
    model = jaxfit.load(tmp_path / "model")
    found = model.predict(X_new, offset=X_new @ coef)
    assert error(found, truth(X_new)) < 0.6 * error(fit_boosting(X, y).predict(X_new), truth(X_new))
    assert_close(found, model.predict(X_new) + X_new @ coef)
    parts = jaxfit.explain(model, X_new[:8])
    assert_close(parts.base_values + parts.values.sum(axis=1), model.predict(X_new[:8]))
    assert jaxfit.to_onnx(model).graph.input[0].name == "X"
    assert fit_boosting(X, y, init=model, config=CONFIG).n_trees == 108


def test_constant_first_targets_do_not_freeze_the_threshold(X):
    booster, y = Booster(X, HUBER, CONFIG), 5.0 * (X[:, 0] > 0.5)
    state = booster.init(np.zeros(N))
    for _ in range(8):
        state = booster.step(state, y)
    assert error(state.predictions, y) < 0.1


def test_mistakes_are_answered_with_the_cure(X, y):
    booster = Booster(X, HUBER, CONFIG)
    state = booster.init(y)
    for call, message in [
        (lambda: Booster(X, patience=5), "no held-out rows for patience"),
        (lambda: booster.init(y[:9]), "y has 9 rows"),
        (lambda: booster.step(state, np.c_[y, y]), "y must be like that of init"),
        (lambda: booster.step(state, y * np.nan), "y must be finite"),
        (
            lambda: booster.step(state._replace(_start=state._start._replace(_has_offset=True)), y),
            "every step needs one",
        ),
        (lambda: Booster(X[::-1], HUBER, CONFIG).step(state, y), "another table, loss or config"),
        (lambda: Booster(X, HUBER, CONFIG, l2=9).step(state, y), "another table, loss or config"),
        (lambda: booster.step(y, state), "state must come from init or step"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
