"""`fit_boosting` with its rows split over four virtual devices, padded, or binned in slabs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from boosting_tools import assert_close, error, signal
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as Spec
from reference_kernels import plain_jax

from jaxfit import Status, fit_boosting, losses
from jaxfit._data import binning

pytestmark = pytest.mark.slow


def problem(rng, n):
    """Sorted by its first column, so that no device's rows stand for the whole."""
    X = rng.normal(size=(n, 4))
    X[:, 0].sort()
    X[:, 3] = rng.zipf(1.3, n) % 97 * 100_003
    y = signal(X) + X[:, 3] % 3 + 0.3 * rng.standard_t(3, n)
    X[rng.random(X.shape) < 0.05] = np.nan
    return X, y


def on_rows(mesh, *arrays):
    return jax.device_put(arrays, NamedSharding(mesh, Spec(mesh.axis_names)))


def assert_same_model(actual, expected):
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("loss", [losses.Huber(), losses.Softmax(3)], ids=repr)
def test_a_mesh_gives_the_model_of_one_device(float64, rng, mesh, loss):
    (X, y), (X_new, y_new) = problem(rng, 501), problem(rng, 99)
    if isinstance(loss, losses.Softmax):
        y, y_new = np.digitize(y, [0, 2]), np.digitize(y_new, [0, 2])
    # The first device is left with nothing that counts.
    weights = rng.integers(0, 4, 501) * (np.arange(501) >= 130)
    options = {"n_trees": 30, "learning_rate": 0.7, "max_depth": 3, "max_bins": 16}
    options |= {"categorical": [3], "subsample": 0.8, "colsample": 0.8, "sample_weight": weights}
    options |= {"validation": (X_new, y_new), "patience": 3}
    expected = fit_boosting(X, y, loss, **options)
    assert 0 < expected.n_trees < 30
    assert_same_model(fit_boosting(X, y, loss, mesh=mesh, **options), expected)
    if isinstance(loss, losses.Huber):
        with plain_jax():
            assert_same_model(fit_boosting(X, y, loss, mesh=mesh, **options), expected)


def test_sharded_arrays_fit_continue_and_predict(float64, rng):
    (X, y), mesh = problem(rng, 500), jax.make_mesh((2, 2), ("a", "b"))
    loss, options = losses.Absolute(), {"max_depth": 2, "categorical": [3]}
    first = fit_boosting(X, y, loss, n_trees=6, **options)
    rows, targets = on_rows(mesh, X, y)
    with jax.set_mesh(mesh):
        model = fit_boosting(rows, targets, loss, n_trees=2, init=first, mesh=mesh, **options)
        stages = model.staged_predict(rows)
    alone = fit_boosting(X, y, loss, n_trees=2, init=first, **options)
    # The levels of a sharded column are not counted, so its model has room for more.
    assert_same_model(*((m.params, m.train_loss, m.predict(X)) for m in (model, alone)))
    predictions = model.predict(rows)
    assert not predictions.is_fully_replicated
    assert_close(predictions - targets, model.predict(X) - y, 1e-12)
    assert_close(stages, model.staged_predict(X), 1e-12)
    assert_close(model.staged_predict(rows) - targets[None], np.asarray(stages) - y, 1e-12)


def test_gradients_are_those_of_one_device(float64, rng, mesh):
    (X, y), weights = problem(rng, 203), rng.uniform(0.5, 2, 203)

    def score(y, weights, rate, mesh):
        options = {"n_trees": 3, "max_depth": 2, "learning_rate": rate, "mesh": mesh}
        return jnp.sin(fit_boosting(X, y, sample_weight=weights, **options).predict(X)).sum()

    gradient = jax.jit(jax.grad(score, (0, 1, 2)), static_argnums=3)
    assert_same_model(gradient(y, weights, 0.5, mesh), gradient(y, weights, 0.5, None))


def test_vmap_gives_each_lane_its_own_fit(float64, rng, mesh):
    X, y = problem(rng, 203)
    # The last lane is invalid, and must spoil no other.
    targets, rates = np.stack([y, y[::-1], y * np.inf]), np.array([0.3, 0.6, 0.3])

    def fit(y, rate, mesh):
        options = {"n_trees": 3, "max_depth": 2, "learning_rate": rate, "mesh": mesh}
        model = fit_boosting(X, y, losses.Squared(), **options)
        return model.predict(X), model.train_loss, model.status

    predictions, history, status = jax.vmap(fit, (0, 0, None))(targets, rates, mesh)
    assert status[2] == Status.INVALID_INPUT
    for i in range(2):
        assert_same_model((predictions[i], history[i], status[i]), fit(targets[i], rates[i], None))


def test_a_users_shard_map_gives_each_device_its_own_fit(float64, rng, mesh):
    X, y = problem(rng, 203)
    targets, specs = np.stack([y, -y, 2 * y, y[::-1]]), Spec("data")

    def fit(y):
        return fit_boosting(X, y[0], n_trees=3, max_depth=2).predict(X)[None]

    each = jax.shard_map(fit, mesh=mesh, in_specs=specs, out_specs=specs)
    found = jax.jit(each)(jax.device_put(targets, NamedSharding(mesh, specs)))
    assert_close(found, np.concatenate([fit(own[None]) for own in targets]), atol=1e-9)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_split_fit_lowers_for_accelerators(mesh, platform):
    X, y = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(100_000, 4), (100_000,)])
    fit = jax.jit(lambda X, y: fit_boosting(X, y, mesh=mesh).train_loss)
    with plain_jax():
        exported = jax.export.export(fit, platforms=[platform])(X, y)
    assert exported.nr_devices == 4
    assert "all_reduce" in exported.mlir_module()


def test_float32_at_scale_is_as_accurate(rng, mesh):
    (X, y), (X_new, y_new) = problem(rng, 60_001), problem(rng, 20_000)
    models = (fit_boosting(X, y, n_trees=30, mesh=devices) for devices in (mesh, None))
    split, whole = (error(model.predict(X_new), y_new) for model in models)
    assert split == pytest.approx(whole, rel=0.01)


def test_no_collective_grows_with_the_rows(mesh, largest_collective):
    rows, n = NamedSharding(mesh, Spec("data")), 4_000_000
    X, y = (jax.ShapeDtypeStruct(shape, np.float32, sharding=rows) for shape in [(n, 3), (n,)])
    fit = jax.jit(lambda X, y: fit_boosting(X, y, categorical=[1], mesh=mesh).predict(X))
    # The largest is the table of digits from which a column's edges are found.
    assert largest_collective(fit, X, y) == 511 * 256


def test_bad_sharded_input_is_named(rng, mesh, small_device):
    X, y = problem(rng, 500)
    with pytest.raises(ValueError, match="Pass their mesh as mesh="):
        fit_boosting(*on_rows(mesh, X, y))
    with pytest.raises(ValueError, match="Pass their mesh as mesh="):
        jax.jit(fit_boosting)(*on_rows(jax.make_mesh((4,), ("data",)), X, y))
    with pytest.raises(ValueError, match=r"9\.3 GiB of predictions"):
        fit_boosting(np.zeros(10**6), np.zeros(10**6), losses.Softmax(5000), n_trees=1, mesh=mesh)
    with pytest.raises(ValueError, match="mesh= cannot split"):
        fit_boosting(X, y, lambda p, t: y * (p - t) ** 2, mesh=mesh)
    X[400, 3] = -1
    with pytest.raises(ValueError, match=r"X\[400, 3\] is -1"):
        fit_boosting(*on_rows(mesh, X, y), categorical=[3], mesh=mesh)


def test_folds_and_new_numbers_compile_nothing(rng, compilations):
    X, y = problem(rng, 1003)

    def fit(n, **options):
        held_out = X[n:], y[n:]
        options |= {"validation": held_out, "categorical": [3], "subsample": 0.9}
        return fit_boosting(X[:n], y[:n], **options).predict(held_out[0])

    fit(802, loss=losses.Huber(1.0), key=jax.random.key(0))
    compilations.clear()
    assert len(fit(803, loss=losses.Huber(2.0), key=jax.random.key(1), learning_rate=0.3)) == 200
    assert compilations == []


def test_slabs_of_columns_give_the_same_model(rng, monkeypatch):
    X, y = problem(rng, 500)
    X = np.column_stack([rng.normal(size=(500, 5)) + 1e9, X])

    def fit():
        return fit_boosting(X, y, n_trees=3, categorical=[8])

    whole = fit()
    monkeypatch.setattr(binning, "_SLAB_CELLS", 0)
    jax.tree.map(np.testing.assert_array_equal, fit(), whole)
