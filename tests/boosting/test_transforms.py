"""`fit_boosting` and `Ensemble` under JAX's transforms."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference_kernels import plain_jax

from jaxfit import Status, fit_boosting, losses

N, LANES = 120, 4
SIZES = {"n_trees": 5, "max_depth": 3}


def fit(X, y, weights, k, learning_rate, min_leaf_weight, l2):
    options = {"learning_rate": learning_rate, "min_leaf_weight": min_leaf_weight, "l2": l2}
    # Rounding in the rows' own scales would decide between columns that tie in a leaf of two rows.
    options |= {"scale_widening": 0, "leaf_guard": 0}
    return fit_boosting(X, y, losses.Huber(k=k), sample_weight=weights, **options, **SIZES)


@jax.jit
def fit_all(problems):
    return jax.vmap(lambda problem: fit(**problem))(problems)


@jax.jit
def predict_all(models, X):
    return jax.vmap(lambda model, X: model.predict(X))(models, X)


@pytest.fixture
def problems(rng):
    """Arguments for `fit`, which all differ from lane to lane."""
    X = rng.normal(size=(LANES, N, 3))
    y = np.sin(2 * X[..., 0]) + X[..., 1] + 0.2 * rng.standard_t(2, (LANES, N))
    X[rng.random(X.shape) < 0.1] = np.nan
    arguments = {
        "X": X,
        "y": y,
        "weights": rng.integers(0, 4, (LANES, N)),
        "k": [1.345, 0.5, 2, 1],
        "learning_rate": [0.1, 0.5, 1, 0.3],
        "min_leaf_weight": [5, 1, 60, 10],
        "l2": [0, 1, 5, 0.5],
    }
    return {name: np.array(value, np.float32) for name, value in arguments.items()}


def lane(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


@pytest.fixture
def problem(problems):
    return lane(problems, 0)


def assert_same_model(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5, equal_nan=False)


def test_a_jitted_vmap_equals_separate_fits(problems):
    models = fit_all(problems)
    predictions = predict_all(models, problems["X"])
    for i in range(LANES):
        alone = fit(**lane(problems, i))
        assert_same_model(lane(models, i), alone)
        np.testing.assert_allclose(predictions[i], alone.predict(problems["X"][i]), atol=1e-5)
        np.testing.assert_allclose(
            models.feature_importances[i], alone.feature_importances, atol=1e-5
        )


@pytest.mark.slow
def test_a_batch_with_every_option_equals_separate_fits(rng, float64):
    X, X_new = rng.normal(size=(2, N, 3))
    X[:, 2], X_new[:, 2] = rng.integers(0, 5, (2, N))
    y, y_new = (t[:, 0] + t[:, 2] % 2 + rng.normal(size=N) for t in (X, X_new))
    options = {"categorical": [2], "monotone": [1, 0, 0], "max_depth": 3, "n_trees": 15}
    options |= {"learning_rate": 0.5, "validation": (X_new, y_new), "patience": 2}

    def one(key, subsample, q, X):
        loss = losses.Quantile(jnp.stack([q, q + 0.3]))
        return fit_boosting(X, y, loss, key=key, subsample=subsample, colsample=0.7, **options)

    tables = np.stack([X] * LANES)
    tables[3, 0, 2] = -1
    keys = jax.random.split(jax.random.key(0), LANES)
    arguments = keys, np.array([0.6, 0.8, 0.9, 0.9]), np.array([0.2, 0.4, 0.6, 0.5]), tables
    models = jax.jit(jax.vmap(one))(*arguments)
    assert models.status[3] == Status.INVALID_INPUT
    assert len(set(models.n_trees[:3].tolist())) > 1
    for i in range(3):
        pairs = map(jax.tree.leaves, (lane(models, i), one(*lane(arguments, i))))
        for a, b in zip(*pairs, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12)


@pytest.mark.slow
def test_a_traced_fit_continues_a_model(problem):
    X, y = problem["X"], problem["y"]
    half = fit_boosting(X, y, **SIZES)
    traced = jax.jit(lambda model: fit_boosting(X, y, init=model, **SIZES))(half)
    eager = fit_boosting(X, y, init=half, **SIZES)
    # A trace hides that the bins are the same, so that model holds them twice.
    assert_same_model(*((m.params, m.train_loss, m.staged_predict(X)) for m in (traced, eager)))


@pytest.mark.slow
def test_jit_equals_an_eager_fit(problem):
    assert_same_model(jax.jit(fit)(**problem), fit(**problem))


@pytest.mark.slow
def test_cross_validation_keeps_the_digits_of_closed_over_data(rng):
    elapsed = rng.integers(0, 300, N)
    times, y = 1_700_000_000 + elapsed, 1e9 + np.sin(elapsed / 30) + 0.1 * rng.normal(size=N)
    folds = np.arange(N) % LANES != np.arange(LANES)[:, None]

    def leaves(x, y, weights):
        return fit_boosting(x, y, sample_weight=weights, **SIZES).params["leaves"]

    together = jax.jit(jax.vmap(lambda weights: leaves(times, y, weights)))(folds)
    apart = [leaves(elapsed, y - 1e9, weights) for weights in folds]
    np.testing.assert_allclose(together, apart, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("y", np.s_[1, :10], np.nan),
        ("y", np.s_[1, :10], np.inf),
        ("weights", np.s_[1, 0], -1),
        ("weights", np.s_[1, 0], np.nan),
        ("weights", np.s_[1, 0], np.inf),
        ("weights", 1, 0),
        ("weights", 1, -1),
        ("k", 1, -1),
        ("k", 1, np.nan),
        ("learning_rate", 1, 2),
        ("learning_rate", 1, np.nan),
        ("min_leaf_weight", 1, np.nan),
        ("l2", 1, -1),
    ],
    ids=str,
)
def test_a_bad_lane_predicts_nan_and_spoils_no_other(problems, name, place, value):
    healthy = np.array(predict_all(fit_all(problems), problems["X"]))
    problems[name][place] = value
    models = fit_all(problems)

    expected = np.where(np.arange(LANES) == 1, Status.INVALID_INPUT, Status.COMPLETED)
    np.testing.assert_array_equal(models.status, expected)
    assert np.isnan(models.train_loss[1]).all()
    healthy[1] = np.nan
    np.testing.assert_array_equal(predict_all(models, problems["X"]), healthy)


def test_a_batch_of_models_says_how_to_predict(problems):
    models = fit_all(problems)
    assert "status=int32[4]" in repr(models)
    with pytest.raises(ValueError, match=r"batch of fits.*vmap"):
        models.predict(problems["X"][0])


def test_the_same_input_gives_the_same_bits(problem):
    first, second = (jax.tree.leaves(fit(**problem)) for _ in range(2))
    assert [np.asarray(a).tobytes() for a in first] == [np.asarray(a).tobytes() for a in second]


def test_new_numbers_compile_nothing(problem, compilations):
    X, y = problem["X"], problem["y"]

    def predictions(delta=1.0, **options):
        options = {"sample_weight": problem["weights"]} | options
        return np.asarray(fit_boosting(X, y, losses.Huber(delta), **options, **SIZES).predict(X))

    first = predictions(l2=1.0, min_leaf_weight=5.0)
    assert compilations
    compilations.clear()
    for change in [
        {"learning_rate": 1},
        {"learning_rate": np.float64(0.3)},
        {"delta": 2},
        {"delta": np.float32(0.2)},
        {"l2": 0},
        {"min_leaf_weight": 30},
        {"sample_weight": problem["weights"][::-1]},
    ]:
        assert (predictions(**{"l2": 1.0, "min_leaf_weight": 5.0} | change) != first).any()
    assert compilations == []


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (losses.Huber(), {}),
        pytest.param(losses.Logistic(), {"line_search": "tree"}, marks=pytest.mark.slow),
        pytest.param(
            losses.Normal(), {"categorical": [1], "subsample": 0.5}, marks=pytest.mark.slow
        ),
    ],
    ids=repr,
)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators_without_a_host_callback(platform, loss, options):
    def fit_and_predict(X, y):
        return fit_boosting(X, y, loss, **options).predict(X)

    X, y = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(100_000, 4), (100_000,)])
    with plain_jax():
        exported = jax.export.export(jax.jit(fit_and_predict), platforms=[platform])(X, y)
    assert exported.out_avals[0].shape[0] == y.shape[0]
    text = exported.mlir_module()
    assert "stablehlo.while" in text
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(send|recv|outfeed)", text)


def test_an_exported_prediction_agrees_on_the_thresholds(problem):
    side = np.arange(N, dtype=np.float32) % 2
    model = fit(**problem | {"X": np.tile(2 * side[:, None], 3), "y": side})
    X = np.tile(np.float32([[0], [1], [1.001], [2]]), 3)
    predictions = jax.export.export(jax.jit(model.predict))(X).call(X)
    assert predictions[0] == predictions[1] < predictions[2] == predictions[3]


def test_params_are_the_trainable_floats(problem):
    model, X = fit(**problem), problem["X"]
    params = model.params
    assert jax.tree.map(jnp.shape, params) == {"base": (), "leaves": (5, 8)}
    doubled = model.with_params(jax.tree.map(lambda p: 2 * np.asarray(p, np.float64), params))
    np.testing.assert_array_equal(doubled.predict(X), 2 * model.predict(X))

    gradient = jax.grad(lambda params: model.with_params(params).predict(X).sum())(params)
    # Each row counts once towards the constant, and once towards one leaf of each tree.
    assert gradient["base"] == N
    np.testing.assert_array_equal(gradient["leaves"].sum(axis=1), N)


def test_with_params_refuses_other_shapes(problem):
    model = fit(**problem)
    with pytest.raises(ValueError, match="params must have the shapes"):
        model.with_params({"base": 0.0, "leaves": np.zeros((5, 4))})
    with pytest.raises(ValueError, match="params must have the structure"):
        model.with_params(model.params["leaves"])


@pytest.mark.slow
@pytest.mark.parametrize("hold", [float, lambda value: np.full(N, value)], ids=["number", "array"])
def test_a_loss_function_is_compiled_again_just_when_what_it_reads_changes(rng, compilations, hold):
    X, y = rng.normal(size=(2, N))

    def shifted(predictions, targets):
        return (targets + shift - predictions) ** 2

    for value, is_new in (1.0, True), (1.001, True), (1.0, False):
        shift = hold(value)
        compilations.clear()
        model = fit_boosting(X, y, shifted, n_trees=0)
        assert bool(compilations) == is_new
        np.testing.assert_allclose(model.predict(X), y.mean() + value, rtol=1e-5)
