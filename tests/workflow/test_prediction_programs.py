"""The programs behind a booster's predictions: shared on the host, and native under `jit`."""

import gc
import weakref

import jax
import numpy as np
import pandas as pd
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from reference_kernels import plain_jax
from released import FRAME, GAPS, MODELS, opened

import jaxfit
from jaxfit import losses
from jaxfit._kernels import host_forest

ROWS = GAPS.astype(np.float32)


def widened(model, p):
    """The same model, with more columns that no tree reads, and with names for all."""

    def more(array):
        return np.r_[array, np.zeros((p - len(array), *array.shape[1:]), array.dtype)]

    columns = model._columns
    columns = columns._replace(centres=more(columns.centres), edges=more(columns.edges))
    return model._replace(_columns=columns, _column_names=tuple(f"c{j}" for j in range(p)))


@pytest.mark.parametrize(
    "method", ["predict", pytest.param("explain", marks=pytest.mark.slow)], ids=str
)
def test_small_tables_share_one_program(compilations, method):
    def run(model, X):
        return model.predict(X) if method == "predict" else jaxfit.explain(model, X).values

    first, others = opened("boosting_custom"), [opened("boosting"), opened("boosting_stepped")]
    run(first, GAPS)
    compilations.clear()
    for model in others:
        for n, p, dtype in (0, 3, "f8"), (1, 3, "f4"), (8192, 3, "f8"), (77, 32, "f8"):
            assert len(run(widened(model, p), np.zeros((n, p), dtype))) == n
    assert compilations == []


@pytest.mark.parametrize(
    "name",
    [
        "boosting",
        *(
            pytest.param(f"boosting_{name}", marks=pytest.mark.slow)
            for name in ("float64", "continued", "columns", "cox")
        ),
    ],
)
def test_the_host_gives_the_bits_of_the_reference(monkeypatch, name):
    model, (X,) = opened(name), MODELS[name][2]
    X = np.r_[X, X]
    with plain_jax():
        expected = model.predict(X)
    np.testing.assert_array_equal(model.predict(X), expected)
    np.testing.assert_array_equal(model.predict(X[:1]), np.asarray(expected)[:1])
    monkeypatch.setattr(host_forest, "_BLOCK_CELLS", 99)
    np.testing.assert_array_equal(model.predict(X), expected)


def test_a_link_is_inverted_for_every_row(rng):
    model, X = opened("boosting")._replace(loss=losses.Poisson()), rng.choice(ROWS, 8300)
    model = model.with_params(jax.tree.map(lambda a: np.asarray(a) / 9, model.params))
    np.testing.assert_allclose(model.predict(X), np.exp(model.predict_raw(X)), rtol=1e-6)


def test_a_model_is_not_kept_alive_and_a_copy_predicts_by_its_own_leaves():
    model = opened("boosting")._replace()
    before = np.asarray(model.predict(ROWS))
    other = model.with_params(model.params | {"leaves": 0 * np.asarray(model.params["leaves"])})
    assert np.ptp(np.asarray(other.predict(ROWS))) == 0 < np.ptp(before)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("n", [1, 240])
def test_pandas_labels_are_read_alike_in_few_rows_and_in_many(n):
    model, frame = opened("boosting_regressor"), FRAME[:n]
    expected = model.predict(frame.astype({"colour": object}))
    for dtype in (
        "category",
        "string",
        pd.CategoricalDtype(["x", *FRAME["colour"].dropna().unique()]),
    ):
        np.testing.assert_array_equal(model.predict(frame.astype({"colour": dtype})), expected)


def test_jit_calls_the_native_kernel_and_an_export_does_not():
    model = opened("boosting")
    predict = jax.jit(jax.vmap(model.predict))
    if jaxfit.kernels().name == "native":
        assert "jaxfit_" in predict.lower(ROWS[None]).as_text()
    assert "@jaxfit_" not in jax.export.export(predict)(ROWS[None]).mlir_module()
    np.testing.assert_allclose(predict(ROWS[None])[0], model.predict(ROWS), rtol=1e-6, atol=1e-6)


@pytest.mark.slow
def test_a_gradient_in_the_leaves_is_the_references_and_exports():
    model = opened("boosting")

    def slopes():
        return jax.jit(
            jax.grad(lambda params: (model.with_params(params).predict(ROWS) ** 2).sum())
        )

    with plain_jax():
        expected = slopes()(model.params)["leaves"]
    np.testing.assert_allclose(slopes()(model.params)["leaves"], expected, rtol=1e-5)
    exported = jax.export.export(slopes())(model.params)
    np.testing.assert_allclose(exported.call(model.params)["leaves"], expected, rtol=1e-5)


@pytest.mark.slow
def test_rows_on_automatic_axes_are_not_gathered(mesh):
    automatic = jax.sharding.Mesh(mesh.devices, mesh.axis_names)
    X = jax.device_put(ROWS, NamedSharding(automatic, PartitionSpec(mesh.axis_names)))
    model = opened("boosting")
    assert "all-gather" not in jax.jit(model.predict).lower(X).compile().as_text()
