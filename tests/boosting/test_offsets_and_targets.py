"""Offsets, several columns of targets, and structures of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from boosting_tools import N, assert_close, error, signal, slow
from scipy import optimize, special

import jaxfit
from jaxfit import Status, fit_boosting, losses

SMALL = {"n_trees": 12, "max_depth": 1, "learning_rate": 0.5}
POISSON, SQUARED = losses.Poisson(), losses.Squared()


@pytest.fixture
def counts(rng, X):
    """With exposures in units so small that `exp` of the constant alone would overflow."""
    exposure = rng.uniform(0.1, 10, N)
    return rng.poisson(exposure * np.exp(X[:, 0] / 2)), np.log(exposure) - 100


@pytest.fixture
def Y(rng, X, y):
    return np.c_[y, 1e9 + 100 * (X[:, 2] + 0.1 * rng.normal(size=N))]


def reloaded(model, tmp_path):
    jaxfit.save(model, tmp_path / "model.npz")
    return jaxfit.load(tmp_path / "model.npz")


def test_exposures(X, counts, tmp_path):
    y, offset = counts
    options = SMALL | {"offset": offset, "validation": (X, y, None, offset)}
    model = fit_boosting(X, y, POISSON, **options)
    assert model.params["base"] == pytest.approx(np.log(y.sum() / np.exp(offset).sum()), abs=1e-4)
    found = model.predict(X, offset=offset)
    assert found.sum() == pytest.approx(y.sum(), rel=1e-4)
    assert error(found / np.exp(offset + 100), np.exp(X[:, 0] / 2)) < 0.15
    assert_close(model.validation_loss[-1], np.mean(found - y * np.log(found)))
    assert_close(model.predict_raw(X, offset=0) + offset, np.log(found))
    assert_close(model.staged_predict(X, offset=offset)[-1] / found, 1)
    assert_close(jax.jit(model.predict)(X, offset=offset), found)
    assert_close(reloaded(model, tmp_path).predict(X, offset=offset), found, 0)

    first = fit_boosting(X, y, POISSON, **options | {"n_trees": 5})
    second = fit_boosting(X, y, POISSON, init=first, **options | {"n_trees": 7})
    assert_close(second.params["leaves"], model.params["leaves"], 0)
    with pytest.raises(ValueError, match="fitted with an offset, so it needs each row's"):
        model.predict(X)
    with pytest.raises(ValueError, match="init was fitted with an offset"):
        fit_boosting(X, y, POISSON, init=first)

    pytest.importorskip("shap")
    explained = jaxfit.explain(model, X, offset=offset)
    assert_close(explained.base_values + explained.values.sum(axis=1), np.log(found))


def test_an_offset_as_large_as_the_targets_loses_no_digits(rng, X, y):
    offset = 1e9 * rng.uniform(1, 2, N)
    plain = fit_boosting(X, y, **SMALL)
    model = fit_boosting(X, y + offset, offset=offset, **SMALL)
    assert_close(model.predict(X, offset=offset) - offset, plain.predict(X))
    assert_close(model.loss.delta, plain.loss.delta)
    with pytest.raises(ValueError, match="fitted without an offset"):
        plain.predict(X, offset=0)


@slow
def test_each_output_has_its_own_offset(rng, X, y):
    shift, options = 1e9 * rng.random(N), SMALL | {"loss": losses.Quantile([0.251, 0.751])}
    plain = fit_boosting(X, y, offset=0, **options).predict_raw(X, offset=0)
    offset = shift[:, None] + np.array([0, 3])
    model = fit_boosting(X, y + shift, offset=offset, **options)
    assert_close(model.predict_raw(X, offset=offset) - shift[:, None], plain, 1e-3)


def test_columns_are_fitted_as_if_alone(X, Y, dtype, tmp_path):
    model = fit_boosting(X, Y, **SMALL)
    found, alone = model.predict(X), [fit_boosting(X, own, **SMALL) for own in Y.T]
    assert model.loss.output_shape == (2,)
    for column, own in zip(found.T, alone, strict=True):
        assert_close(column, own.predict(X), 1e-4 * column.std())
    np.testing.assert_allclose(model.train_loss, sum(own.train_loss for own in alone), rtol=1e-4)
    assert_close(reloaded(model, tmp_path).predict(X), found, 0)
    second = fit_boosting(X, Y, init=fit_boosting(X, Y, **SMALL | {"n_trees": 0}), **SMALL)
    assert_close(second.predict(X), found, 0)


@slow
def test_several_labels_with_offsets(rng, X, tmp_path):
    loss, offset = losses.Logistic(), rng.normal(size=(N, 2)) / 2
    Y, options = rng.random((N, 2)) < special.expit(X[:, :2] + offset), SMALL | {"l2": 1}
    # Each output would draw its own factors on the gains.
    options["gain_jitter"] = 0
    model = reloaded(fit_boosting(X, Y, loss, offset=offset, **options), tmp_path)
    y, own = Y[:, 1], offset[:, 1]
    best = optimize.brentq(lambda constant: (special.expit(constant + own) - y).sum(), -5, 5)
    assert_close(model.params["base"][1], best, 1e-5)
    alone = fit_boosting(X, y, loss, offset=own, **options)
    assert_close(model.predict(X, offset=offset)[:, 1], alone.predict(X, offset=own))


def two_noises(predictions, targets):
    assert targets["kind"].dtype.kind == "i"
    return jnp.array([1.0, 0.25])[targets["kind"]] * (predictions - targets["y"]) ** 2


def test_a_dict_of_targets_reaches_the_loss(rng, X, y):
    kind, kept = rng.integers(0, 2, N), rng.random(N) < 0.9
    targets = {"y": np.where(kept, y, np.nan), "kind": kind}
    options = {"sample_weight": kept, "validation": (X, targets, kept)}
    model = fit_boosting(X, targets, two_noises, **SMALL | options | {"n_trees": 40})
    weights, found = kept * np.array([1, 0.25])[kind], np.asarray(model.predict(X))
    assert_close(model.params["base"], np.average(y, weights=weights))
    assert_close(model.validation_loss[-1], (weights * (found - y) ** 2).sum() / kept.sum())
    assert error(found, signal(X)) < 0.3


@slow
def test_a_loss_of_several_outputs_gets_the_columns_together(X):
    chances = special.softmax(X, axis=1)
    loss = losses.Custom(
        lambda raw, soft: -(soft * jax.nn.log_softmax(raw)).sum(axis=1), n_outputs=3, link="softmax"
    )
    assert error(fit_boosting(X, chances, loss, **SMALL | {"l2": 0}).predict(X), chances) < 0.05


@slow
def test_transforms(float64, rng, X, y):
    Y, offset, direction = np.c_[y, X[:, 2]], *rng.normal(size=(2, N, 2))

    @jax.jit
    @jax.vmap
    @jax.value_and_grad
    def score(offset):
        model = fit_boosting(X, Y, SQUARED, offset=offset, **SMALL)
        return jnp.square(model.predict(X, offset=offset) - Y).mean()

    points = offset[None] + np.array([0, 1e-7, np.nan])[:, None, None] * direction
    values, slopes = jax.device_get(score(points))
    eager = fit_boosting(X, Y, SQUARED, offset=offset, **SMALL).predict(X, offset=offset)
    assert values[0] == pytest.approx(np.square(np.asarray(eager) - Y).mean())
    assert (slopes[0] * direction).sum() == pytest.approx((values[1] - values[0]) / 1e-7, rel=1e-4)
    assert np.isnan(values[2])


@slow
def test_a_bad_array_of_a_structure_shows_in_the_status(X, y):
    def status(y):
        return fit_boosting(X, {"y": y, "kind": np.zeros(N, int)}, two_noises, **SMALL).status

    found = jax.vmap(status)(np.stack([y, np.where(y > 2, np.nan, y)]))
    assert found.tolist() == [Status.COMPLETED, Status.INVALID_INPUT]


@slow
def test_a_mesh_gives_the_model_of_one_device(float64, rng, X, y, mesh):
    y, loss, offset = {"y": y, "kind": np.arange(N) % 2}, two_noises, rng.normal(size=N)
    # The first device is left with nothing that counts.
    options = SMALL | {"offset": offset, "sample_weight": np.arange(N) >= 200}
    options |= {"validation": (X[:201], jax.tree.map(lambda a: a[:201], y), None, offset[:201])}
    options["metric"] = lambda predictions, targets: jnp.median(predictions - targets["y"])
    expected, found = (fit_boosting(X, y, loss, mesh=own, **options) for own in (None, mesh))
    assert_close(found.validation_loss, expected.validation_loss, 1e-9)
    assert_close(found.validation_metric, expected.validation_metric, 1e-9)
    rows = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    for predict in expected.predict, jax.jit(expected.predict):
        assert_close(predict(rows, offset=offset), found.predict(X, offset=offset), 1e-5)


ROWS = np.arange(10.0)
PAIR = np.c_[ROWS, ROWS]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"offset": ROWS[:9]}, "offset has 9 rows"),
        ({"offset": PAIR}, r"offset must have shape \(n,\)"),
        ({"y": PAIR, "offset": np.ones((10, 3))}, r"offset must have shape \(10,\) or \(10, 2\)"),
        ({"offset": np.where(ROWS, 0, -np.inf)}, "offset must be finite.*weight 0"),
        ({"offset": ROWS, "loss": losses.Softmax(10)}, "changes no probability"),
        ({"offset": ROWS, "validation": (ROWS, ROWS)}, "In validation, the rows need an offset"),
        ({"y": PAIR, "validation": (ROWS, ROWS)}, "In validation, y must be like the training"),
        ({"y": PAIR, "loss": losses.Normal()}, "has several outputs for one target"),
        ({"y": PAIR - 1, "loss": POISSON}, r"y\[0, 0\] is -1"),
        ({"y": (ROWS, ROWS)}, "takes one array"),
        ({"y": {"y": ROWS, "kind": [0]}, "loss": two_noises}, r"y\['kind'\] has shape \(1,\)"),
        ({"y": {"y": ROWS, "kind": [2**40] * 10}, "loss": two_noises}, "within int32"),
        ({"y": {"y": ROWS + 1e9, "kind": [0] * 10}, "loss": two_noises}, "cannot resolve"),
        (
            {"loss": lambda p, t: ROWS * (p - t) ** 2, "validation": (ROWS, ROWS)},
            "among the targets",
        ),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_boosting(**{"X": ROWS, "y": tuple(ROWS)} | arguments)
