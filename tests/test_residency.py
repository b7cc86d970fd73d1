"""Rows on an accelerator stay there, and a large NumPy table crosses to it once.

Without an accelerator, jaxfit is told that the CPU is one.
"""

import contextlib
import math
import re
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit
from jaxfit import losses
from jaxfit._parallel import devices
from jaxfit.sklearn import BoostingClassifier, BoostingRegressor, RobustRegressor

N = 10_007
"""More than any sample or model here holds, so that a read of the rows is told by its size."""
TREES = {"n_trees": 3, "max_depth": 2}


def _problem():
    rng = np.random.default_rng(0)
    X = np.float32(np.c_[rng.normal(size=(N, 3)), rng.integers(0, 4, N) * 300])
    y = np.float32(X[:, 0] - X[:, 1] + rng.standard_t(4, N))
    return {
        "X": X,
        "y": y,
        "x": X[:, 0].copy(),
        "weights": np.float32(rng.integers(0, 3, N)),
        "counts": np.int32(rng.integers(1, 3, N)),
        "offset": np.float32(rng.integers(0, 8, N) / 8),
        "classes": np.int32(np.digitize(y, [-1, 1])),
        "times": np.int32(X[:, :2] * 100) + np.int32(2_000_000_000),
        "twins": np.c_[X[:, :2], X[:, 0]],
    }


ROWS, GROUPS = _problem(), np.arange(N) % 3


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(devices, "_is_accelerator", lambda device: True)


@pytest.fixture
def reading_at_most(accelerator, monkeypatch):
    """Gives a context in which the host may read no JAX array of over so many values."""
    if sys.version_info < (3, 12) and jax.default_backend() == "cpu":
        pytest.skip("NumPy reads a CPU's arrays as buffers, which Python 3.12 can first watch.")
    kind = type(jnp.zeros(1))

    @contextlib.contextmanager
    def watch(most):
        reads = []

        def watched(read):
            def call(array, *args):
                reads.append(array.shape)
                return read(array, *args)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(kind, "_value", property(watched(kind._value.fget)))
            if hasattr(kind, "__buffer__"):
                patch.setattr(kind, "__buffer__", watched(kind.__buffer__))
            yield
        # Only a chunk's trees have four axes.
        assert not [shape for shape in reads if math.prod(shape) > most and len(shape) != 4]

    return watch


@pytest.mark.parametrize("read", [np.asarray, np.isfinite, jax.device_get, lambda a: a.tolist()])
def test_the_watch_sees_a_read(reading_at_most, read):
    with pytest.raises(AssertionError), reading_at_most(N - 1):
        read(jnp.ones(N))


def boosted(X, y, loss=losses.Huber(), **options):
    model = jaxfit.fit_boosting(X, y, loss, **TREES, **options)
    return model.predict(X, offset=options.get("offset"))


def linear(X, y, *loss, fitter=jaxfit.fit_linear, **options):
    return fitter(X, y, *loss, **options).predict(X, offset=options.get("offset"))


def continued(X, y, weights, offset, **_):
    options = {"sample_weight": weights, "offset": offset, "categorical": [3]}
    first = jaxfit.fit_boosting(X, y, **TREES, **options)
    held = {"validation": (X, y, weights, offset), "metric": "mae"}
    return boosted(X, y, init=first, **held, **options)


def by_groups(X, y, weights, **_):
    return jaxfit.fit_groups(X, y, GROUPS, sample_weight=weights).predict(X, GROUPS)


def curve(x, y, weights, **_):
    return jaxfit.fit_curve(lambda p, x: p * x, 0.5, x, y, sample_weight=weights).predict(x)


def from_bins(X, y, **_):
    return jaxfit.fit_boosting(jaxfit.bin_table(X, categorical=[3]), y, **TREES).predict(X)


FITS = {
    "boosting": lambda X, y, **_: boosted(X, y),
    "continued": continued,
    "classes": lambda X, classes, counts, **_: boosted(
        X, classes, losses.Softmax(3), frequency=counts
    ),
    "boosted integers": lambda times, y, **_: boosted(times, y),
    "bin_table": from_bins,
    "linear": lambda X, y, **_: linear(X, y),
    "weighted": lambda X, y, weights, counts, offset, **_: linear(
        X, y, sample_weight=weights, frequency=counts, offset=offset
    ),
    "poisson": lambda X, classes, offset, **_: linear(X, classes, losses.Poisson(), offset=offset),
    "linear integers": lambda times, y, weights, **_: linear(times, y, sample_weight=weights),
    "path": lambda X, y, **_: jaxfit.fit_path(X, y, losses.Squared(), n_penalties=3).coef,
    "mm": lambda X, y, **_: linear(X, y, fitter=jaxfit.fit_mm),
    "groups": by_groups,
    "groups of integers": lambda times, y, weights, **_: by_groups(times, y, weights),
    "curve": curve,
    "line": lambda x, y, **_: jaxfit.train_huber(x, y, 1.0, 1.0, 200).predict(x),
}
QUICK = "boosting", "linear", "weighted", "line"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in FITS]
)
def test_a_fit_reads_no_rows_and_equals_that_from_numpy(name, request):
    expected = np.asarray(FITS[name](**ROWS))
    with request.getfixturevalue("reading_at_most")(N - 1):
        found = FITS[name](**jax.device_put(ROWS))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def estimated(estimator, X, y, **options):
    estimator.fit(X, y, **options)
    method = getattr(estimator, "predict_proba", estimator.predict)
    return method(X)[:, 0] if hasattr(estimator, "classes_") else method(X)


ESTIMATORS = {
    "regressor": lambda X, y, **_: estimated(
        BoostingRegressor(categorical=[3], calibration_fraction=0.2, **TREES), X, y
    ),
    "pilots": lambda X, y, **_: estimated(
        BoostingRegressor("squared", learning_rate=0.3, max_depth=2), X, y, X_val=X, y_val=y
    ),
    "classifier": lambda X, y, **_: estimated(BoostingClassifier(patience=2, **TREES), X, y > 0),
    "linear": lambda X, y, **_: estimated(RobustRegressor(categorical=[3]), X, y),
    "lasso": lambda X, y, **_: estimated(RobustRegressor("squared", l1="cv", method="m"), X, y),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_reads_no_table(name, request, monkeypatch):
    monkeypatch.setattr("jaxfit._auto.leverage._SAMPLE_ROWS", 400)
    monkeypatch.setattr("jaxfit._auto.leverage._MAX_CENTRAL_FIT_ROWS", 2000)
    monkeypatch.setattr("jaxfit.sklearn._encoding._MEDIAN_SAMPLE_ROWS", 400)
    monkeypatch.setattr("jaxfit._data.samples._SAMPLE_ROWS", 400)
    monkeypatch.setattr("jaxfit._data.samples.FEW_ROWS", 1000)
    X, y = ROWS["X"].copy(), ROWS["y"].copy()
    X[5, 0], X[6, 1], y[7] = 1e4, np.nan, 1e4
    expected = ESTIMATORS[name](X, y)
    # Labels and predictions come to the host, the latter perhaps with padding.
    with request.getfixturevalue("reading_at_most")(2 * N - 1):
        found = ESTIMATORS[name](*jax.device_put((X, y)))
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


def test_a_checkpoint_reads_no_rows_and_knows_its_own(reading_at_most, tmp_path):
    X, y = jax.device_put((ROWS["X"], ROWS["y"]))
    with reading_at_most(N - 1):
        first, again = (boosted(X, y, checkpoint=tmp_path / "fit") for _ in range(2))
    np.testing.assert_array_equal(first, again)
    with pytest.raises(ValueError, match="the labels"):
        boosted(X, y.at[:2].set(y[1::-1]), checkpoint=tmp_path / "fit")


def test_arrays_that_jit_closes_over_are_checked(accelerator):
    X, y, weights = jax.device_put((ROWS["X"], ROWS["y"], ROWS["weights"]))

    def fit(y):
        return jax.eval_shape(lambda l2: linear(X, y, l2=l2, sample_weight=weights), 1.0)

    assert fit(y).shape == (N,)
    with pytest.raises(ValueError, match="y must be finite"):
        fit(y * np.nan)


def spoiled(name, value, *place):
    rows = {key: array.copy() for key, array in ROWS.items()}
    # The first row has no weight, so it is the second fault that a weighted fit names.
    rows["weights"][[7, 11]] = 0, 1
    rows[name][([7, 11], *place)] = value
    return rows


@pytest.mark.parametrize(
    ("fit", "rows"),
    [
        ("boosting", spoiled("y", np.nan)),
        ("continued", spoiled("X", 0.5, 3)),
        ("continued", spoiled("offset", np.inf)),
        ("continued", spoiled("weights", -1)),
        ("continued", ROWS | {"weights": 0 * ROWS["weights"]}),
        ("classes", spoiled("classes", 3)),
        ("classes", spoiled("counts", -2)),
        ("weighted", spoiled("X", -np.inf, 2)),
        ("groups", spoiled("X", np.nan, 1)),
        ("line", spoiled("x", np.nan)),
    ],
)
def test_errors_are_those_of_numpy_input(fit, rows, request):
    with pytest.raises(ValueError, match=r"must be|is zero") as expected:
        FITS[fit](**rows)
    watch = request.getfixturevalue("reading_at_most")
    with watch(N - 1), pytest.raises(ValueError, match=re.escape(str(expected.value))):
        FITS[fit](**jax.device_put(rows))


def test_dependent_columns_are_judged_on_a_sample(reading_at_most, monkeypatch):
    monkeypatch.setattr("jaxfit._linear.faults.RANK_SAMPLE_ROWS", 100)
    X, y = jax.device_put((ROWS["twins"], ROWS["y"]))
    with reading_at_most(N - 1):
        assert jaxfit.fit_linear(X, y).status == jaxfit.Status.RANK_DEFICIENT


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("fit", [boosted, linear])
def test_a_large_table_crosses_once_as_it_lies(fit, order, request, monkeypatch):
    X, y = np.asarray(ROWS["X"], order=order), ROWS["y"]
    expected, sent, put = np.asarray(fit(X, y)), [], jax.device_put
    request.getfixturevalue("accelerator")
    monkeypatch.setattr(devices, "_LARGE_CELLS", N - 1)
    monkeypatch.setattr("jaxfit._data.binning._SLAB_CELLS", N - 1)
    monkeypatch.setattr(jax, "device_put", lambda a, **options: sent.append(a) or put(a, **options))
    np.testing.assert_allclose(fit(X, y), expected, rtol=1e-4, atol=1e-4)
    (table,) = (a for a in sent if isinstance(a, np.ndarray) and a.ndim == 2 and a.size >= N)
    assert table.flags.c_contiguous
    assert np.shares_memory(table, X)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1.0, 1e-60])
def test_long_numpy_weights_may_have_any_unit(unit, request, monkeypatch):
    X, y, weights = ROWS["X"], ROWS["y"], np.float64(ROWS["weights"])
    expected = np.asarray(linear(X, y, sample_weight=weights))
    request.getfixturevalue("accelerator")
    monkeypatch.setattr(devices, "_LARGE_CELLS", N - 1)
    np.testing.assert_allclose(linear(X, y, sample_weight=unit * weights), expected, atol=1e-4)


def test_default_weights_take_no_memory_on_the_host(accelerator, monkeypatch):
    monkeypatch.setattr(devices, "_LARGE_CELLS", N)
    x = jnp.linspace(0, 1, 2**20)
    # The call after one that compiles reads the process's list of mappings, which can be long.
    boosted(x, x), boosted(x, x)
    tracemalloc.start()
    try:
        boosted(x, x)
        assert tracemalloc.get_traced_memory()[1] < len(x)
    finally:
        tracemalloc.stop()
