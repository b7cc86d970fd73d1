"""Whole fits on each set of kernels, and with every platform's methods on this device."""

import re

import jax
import numpy as np
import pytest
from reference_kernels import plain_jax

from jaxfit import fit_boosting, fit_groups, fit_linear, fit_mm, losses, train_huber
from jaxfit._kernels.choice import reference_of

slow = pytest.mark.slow


def mixed_table(rng, n):
    X = rng.normal(size=(n, 5))
    X[:, 4] = rng.integers(0, 12, n)
    y = np.sin(2 * X[:, 0]) + X[:, 1] * (X[:, 4] % 3) + 0.3 * rng.standard_t(3, n)
    return np.where(rng.random(X.shape) < 0.05, np.nan, X), y


@slow
@pytest.mark.parametrize("loss", [losses.Huber(), losses.Logistic()], ids=repr)
def test_whole_fits_agree(float64, rng, loss, request):
    (X, y), weights = mixed_table(rng, 700), rng.uniform(0, 2, 700)
    y = y > 0 if isinstance(loss, losses.Logistic) else y

    def fitted():
        options = {"n_trees": 8, "max_depth": 4, "categorical": [4], "sample_weight": weights}
        return fit_boosting(X, y, loss, **options).predict(X)

    expected = fitted()
    for name in "cpu", "gpu", "tpu":
        with reference_of(name):
            np.testing.assert_allclose(fitted(), expected, rtol=0, atol=1e-9)
    request.getfixturevalue("cuda")
    np.testing.assert_allclose(fitted(), expected, rtol=0, atol=1e-9)


@slow
@pytest.mark.parametrize("loss", [losses.Squared(), losses.Normal()], ids=repr)
def test_predictions_agree(rng, loss):
    model = fit_boosting(*mixed_table(rng, 700), loss, n_trees=20, max_depth=4)
    X, _ = mixed_table(rng, 20_001)
    X[:50, 0], X[50:100, 1] = np.inf, -np.inf
    on_threshold = model._columns.edges[:, 5] + model._columns.centres
    X[100] = np.asarray(on_threshold, np.float64)
    few = np.concatenate([model.predict_raw(part) for part in np.split(X[:4000], 2)])
    compared = model.predict_raw(X)
    np.testing.assert_array_equal(compared[:4000], few)

    def total(params):
        return model.with_params(params).predict_raw(X).sum()

    counts = jax.grad(total)(model.params)["leaves"].sum(axis=-1)
    np.testing.assert_array_equal(counts, len(X))
    with plain_jax():
        np.testing.assert_array_equal(model.predict_raw(X), compared)


@slow
def test_large_fits_are_as_good_on_either_kernels(rng):
    (X, y), (X_new, y_new) = mixed_table(rng, 50_000), mixed_table(rng, 20_000)

    def error():
        return np.abs(fit_boosting(X, y, n_trees=30, categorical=[4]).predict(X_new) - y_new).mean()

    expected = error()
    with plain_jax():
        assert error() == pytest.approx(expected, rel=0.01)


GROUPS = np.arange(5000) % 3
PIPELINES = {
    "line": lambda X, y: train_huber(X[:, 0], y, 1.0, 0.1, 100).predict(X[:, 0]),
    "linear": lambda X, y: fit_linear(X, y).predict(X),
    "quantile": lambda X, y: fit_linear(X, y, losses.Quantile(0.3)).predict(X),
    "mm": lambda X, y: fit_mm(X, y).predict(X),
    "groups": lambda X, y: fit_groups(X, y, GROUPS).predict(X, groups=GROUPS),
    "boosting": lambda X, y: fit_boosting(X, y).predict(X),
    "classes": lambda X, y: fit_boosting(X, y, losses.Softmax(3), categorical=[0]).predict(X),
    "smoothed": lambda X, y: fit_boosting(X, y, losses.Squared()).predict(X, smoothing=0.1),
}


@slow
@pytest.mark.parametrize("name", PIPELINES)
def test_fits_and_predictions_lower_for_accelerators(name):
    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(5000, 6), (5000,)])
    function, shapes = jax.jit(PIPELINES[name]), list(shapes)
    for target in "cuda", "tpu":
        with plain_jax():
            text = jax.export.export(function, platforms=[target])(*shapes).mlir_module()
        assert "callback" not in text
        if name == "boosting":
            # The table has three limbs for each of three sums.
            has_limbs = re.search(r"tensor<[\dx]+x3x3xi32>", text)
            assert bool(has_limbs) == (target == "cuda")
            assert ("dot_general" in text) == (target == "tpu")


@slow
@pytest.mark.parametrize("name", ["linear", "boosting"])
def test_float64_on_a_tpu_is_refused_with_the_cause(float64, name):
    shapes = (jax.ShapeDtypeStruct(shape, np.float64) for shape in [(5000, 6), (5000,)])
    with pytest.raises(TypeError, match=r"in float64 on a TPU.*Turn jax_enable_x64 off"):
        jax.jit(PIPELINES[name]).trace(*shapes).lower(lowering_platforms=("tpu",))


@slow
def test_linear_fits_agree_with_an_accelerators_blocks(float64, rng, monkeypatch):
    monkeypatch.setattr("jaxfit._kernels.reference.algebra._LEAST_SLAB_CELLS", 2 * 4 * 4096)
    X = rng.normal(size=(5 * 4096 + 7, 3))
    y = X.sum(axis=1) + rng.standard_t(3, len(X))

    def results():
        fit, line = fit_linear(X, y), train_huber(X[:, 0], y, 1.0, 1.0, 500)
        return np.hstack([fit.coef, fit.stderr, line.params])

    expected = results()
    with reference_of("gpu"):
        np.testing.assert_allclose(results(), expected, rtol=1e-7)
