"""Small tables, and losses that the user writes anew, share their compiled programs."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit
from jaxfit import losses
from jaxfit._data.rows import SMALL_ROWS, is_small

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU pads so far.")


@pytest.fixture(autouse=True)
def _padding_as_users_get_it():
    with mock.patch("jaxfit._boosting.start.SMALL_ROWS", SMALL_ROWS):
        yield


def table(n, p):
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, p))
    X[:, -1] = rng.choice([0, 3, 4, 70, np.nan], n)
    return X, np.sin(X[:, 0]) + (X[:, -1] == 3) + rng.normal(size=n) / 10


def test_tables_of_any_rows_columns_and_dtype_share_a_program(compilations):
    jaxfit.fit_boosting(*table(100, 2), n_trees=2)
    compilations.clear()
    shares = is_small(1, 1)
    for n, p, dtype in [(30, 32, np.float32), (8192, 3, np.float64)][: 2 * shares]:
        X, y = (array.astype(dtype) for array in table(n, p))
        model = jaxfit.fit_boosting(X, y, n_trees=3, categorical=[-1])
        assert model.config.categorical == (p - 1,)
    assert compilations == []


@pytest.mark.parametrize("fields", [{}, {"cuts_per_tree": 8}], ids=str)
def test_padding_changes_no_split(dtype, fields):
    """A table on the device keeps its own shape."""
    X, y = (array.astype(dtype) for array in table(300, 4))
    weights = (np.arange(300) < 250).astype(dtype)
    X[-3:, -1] = 5
    options = {"n_trees": 5, "categorical": [3], "sample_weight": weights, **fields}
    padded = jaxfit.fit_boosting(X, y, losses.Squared(), **options)
    exact = jax.jit(lambda y: jaxfit.fit_boosting(X, y, losses.Squared(), **options))(y)
    jax.tree.map(np.testing.assert_array_equal, padded._trees.splits, exact._trees.splits)
    jax.tree.map(np.testing.assert_array_equal, padded._columns, exact._columns)
    np.testing.assert_allclose(padded.predict(X), exact.predict(X), atol=50 * np.finfo(dtype).eps)


def lopsided(predictions, targets, ratio):
    return jnp.where(predictions > targets, 1, ratio) * (predictions - targets) ** 2


@pytest.mark.parametrize(
    "make",
    [lambda r: lambda p, t: lopsided(p, t, r), lambda r: functools.partial(lopsided, ratio=r)],
    ids=["lambda", "partial"],
)
def test_a_users_loss_compiles_once_for_what_it_computes(compilations, make):
    def constant(n, ratio):
        y = np.arange(n) % 2.0
        return float(jaxfit.fit_boosting(np.ones(n), y, make(ratio), n_trees=1).params["base"])

    # The expectile of zeros and ones in equal numbers is ratio / (1 + ratio).
    assert constant(100, 3.0) == pytest.approx(0.75, abs=1e-4)
    compilations.clear()
    assert constant(110, 3.0) == pytest.approx(0.75, abs=1e-4)
    assert compilations == []
    assert constant(110, 4.0) == pytest.approx(0.8, abs=1e-4)


@pytest.mark.parametrize(
    "unit",
    [lambda t: t.mean(), len, lambda t: 2.0 if t.shape == (100,) else 1.0],
    ids=["mean", "length", "branch"],
)
def test_a_loss_that_reads_other_rows_sees_no_padding(unit):
    X, y = table(100, 2)
    y = np.exp(y)
    model = jaxfit.fit_boosting(X, y, lambda p, t: (p - t) ** 2 / unit(t), n_trees=1)
    expected = np.mean((np.asarray(model.predict(X)) - y) ** 2) / unit(y)
    assert float(model.train_loss[0]) == pytest.approx(expected, rel=1e-4)


def test_a_derivative_rule_may_hold_an_array_of_rows():
    y, factors = np.arange(100) % 2.0, np.float32(1 + 2 * (np.arange(100) % 2))

    @jax.custom_jvp
    def tilted(residuals):
        return residuals**2

    tilted.defjvps(lambda tangent, _, residuals: 2 * factors * residuals * tangent)
    model = jaxfit.fit_boosting(np.ones(100), y, lambda p, t: tilted(p - t), n_trees=1)
    assert float(model.params["base"]) == pytest.approx(0.75, abs=1e-4)


def test_a_link_is_applied_with_devices_set_and_without_jit():
    X, y = table(100, 2)
    model = jaxfit.fit_boosting(X, y > 0, losses.Logistic(), n_trees=2)
    expected = np.asarray(model.predict(X))
    with jax.set_mesh(jax.make_mesh((1,), ("rows",))):
        np.testing.assert_array_equal(model.predict(X), expected)
    with jax.disable_jit():
        np.testing.assert_allclose(model.predict(X), expected, rtol=1e-6)
