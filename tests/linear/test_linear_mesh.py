"""Lines and linear fits with their rows split over four virtual devices."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as Spec
from linear_tools import assert_close, coefficients, problem
from linear_tools import fit as fit_padded

from jaxfit import ConvergenceWarning, Status, fit_groups, fit_linear, fit_mm, losses, train_huber

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float64")]

# Not a multiple of the four devices. Each shape costs a compilation.
N = 62


def table():
    X, y = problem(n=N)
    weights = np.random.default_rng(1).integers(0, 4, N).astype(float)
    # The first device is left with nothing that counts.
    weights[:16] = 0
    return X, y, weights


def sharded(mesh, spec, X, *vectors):
    rows = NamedSharding(mesh, Spec(spec[0]))
    return jax.device_put(X, NamedSharding(mesh, spec)), *jax.device_put(vectors, rows)


def square_mesh(kind=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind))


def assert_same_fit(actual, expected):
    assert (int(actual.status), int(actual.rank)) == (int(expected.status), int(expected.rank))
    assert_close(coefficients(actual), coefficients(expected), 1e-9)
    assert_close(actual.scale, expected.scale, 1e-9)
    np.testing.assert_allclose(actual._errors, expected._errors, rtol=0, atol=1e-9)


def soft_absolute(predictions, targets):
    return jnp.sqrt(1 + (targets - predictions) ** 2)


@pytest.mark.parametrize(
    "loss",
    [losses.Huber(), losses.Quantile(0.3), losses.Logistic(), soft_absolute],
    ids=["huber", "quantile", "logistic", "user"],
)
def test_a_mesh_gives_the_fit_of_one_device(mesh, loss):
    X, y, weights = table()
    if isinstance(loss, losses.Logistic):
        y = (X[:, 0] + np.random.default_rng(2).logistic(size=N) > 0).astype(float)
    X[3], y[5] = np.nan, np.inf
    split = fit_linear(X, y, loss, sample_weight=weights, mesh=mesh)
    assert split.converged
    assert_same_fit(split, fit_padded(X, y, loss, weights=weights))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("is_set", [False, True])
def test_sharded_arrays_fit_and_predict(kind, is_set):
    X, y, weights = table()
    expected, mesh = fit_padded(X, y, weights=weights), square_mesh(kind)
    rows, targets, counts = sharded(mesh, Spec("b"), X, y, weights)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        fit = fit_linear(rows, targets, sample_weight=counts, mesh=mesh)
        predictions, shares = fit.predict(rows), fit.outlier_weights(rows, targets)
    assert_same_fit(fit, expected)
    assert not predictions.is_fully_replicated
    assert_close(predictions - targets, expected.predict(X) - y, 1e-9)
    assert_close(shares, expected.outlier_weights(X, y), 1e-9)
    assert fit.summary() == expected.summary()


def test_transforms_give_the_derivatives_of_one_device():
    X, y, weights = table()
    mesh = square_mesh()

    def score(X, y, weights, k, mesh):
        fit = fit_linear(X, y, losses.Huber(k=k), sample_weight=weights, mesh=mesh)
        return jnp.sin(fit.predict(X)).sum() + fit.scale + fit.stderr.sum()

    def derivatives(mesh, *data):
        each = jax.value_and_grad(functools.partial(score, mesh=mesh), (0, 1, 2, 3))
        # The last lane is invalid, and must spoil no other.
        found = jax.jit(jax.vmap(each, (None, None, None, 0)))(*data, np.array([1, 1.5, -1]))
        assert np.isnan(np.asarray(found[0])[2])
        return [np.asarray(leaf)[:2] for leaf in jax.tree.leaves(found)]

    # Fractional weights keep the median away from its kinks.
    weights *= np.linspace(0.9, 1.2, N)
    with jax.set_mesh(mesh):
        actual = derivatives(mesh, *sharded(mesh, Spec("a"), X, y, weights))
    for found, expected in zip(actual, derivatives(None, X, y, weights), strict=True):
        assert_close(found, expected, 1e-8)


def test_no_collective_grows_with_the_rows(mesh, largest_collective):
    rows, n = NamedSharding(mesh, Spec("data")), 400_000
    X, y = (jax.ShapeDtypeStruct(shape, float, sharding=rows) for shape in [(n, 3), (n,)])
    fit = jax.jit(lambda X, y: fit_linear(X, y, sample_weight=y * y, mesh=mesh))
    # The largest is a matrix over the four coefficients.
    assert largest_collective(fit, X, y) == 16


def test_bad_sharded_values_are_named():
    mesh = square_mesh()

    def fit(X, y, weights):
        X, y, weights = sharded(mesh, Spec("a"), X, y, weights)
        fit_linear(X, y, sample_weight=weights, mesh=mesh)

    X, y, weights = table()
    weights[50] = 1
    at = np.arange(N) == 50
    with pytest.raises(ValueError, match="column 2 holds nan in row 50"):
        fit(np.where(np.outer(at, [0, 0, 1]), np.nan, X), y, weights)
    with pytest.raises(ValueError, match=r"y\[50\] is inf"):
        fit(X, np.where(at, np.inf, y), weights)
    with pytest.raises(ValueError, match=r"sample_weight\[50\] is -1"):
        fit(X, y, np.where(at, -1, weights))
    with pytest.raises(ValueError, match="zero in every row"):
        fit(X, y, 0 * weights)


def test_lost_rank_is_noticed_in_a_sharded_table():
    X, y, weights = table()
    mesh = square_mesh()

    def fit(gap):
        close = np.c_[X[:, :2], X[:, 0] + gap * X[:, 2]]
        rows, targets, counts = sharded(mesh, Spec("a"), close, y, weights)
        return fit_linear(rows, targets, sample_weight=counts, mesh=mesh)

    assert fit(0).status == Status.RANK_DEFICIENT
    X[np.flatnonzero(weights)[-1]] = 1e15
    with pytest.warns(ConvergenceWarning, match="coefficients could be fitted"):
        fit(1)


def test_what_cannot_be_split_is_refused(mesh):
    X, y, weights = table()
    held = losses.Custom(lambda p, t, w: w * (p - t) ** 2, params=(weights,))
    for loss in held, lambda p, t: weights * (p - t) ** 2:
        with pytest.raises(ValueError, match="mesh= cannot split"):
            fit_linear(X, y, loss, mesh=mesh)
    with pytest.raises(ValueError, match="one value per row"):
        fit_linear(X, y, lambda p, t: ((p - t) ** 2).sum(), mesh=mesh)
    with pytest.raises(ValueError, match="Pass their mesh as mesh="):
        fit_linear(*sharded(square_mesh(), Spec("a"), X, y))
    with pytest.raises(TypeError, match="mesh must be"):
        fit_linear(X, y, mesh=jax.devices())


def test_sigma_and_a_heavy_row_are_split_with_their_rows(mesh):
    X, y, weights = table()
    options = {"sample_weight": np.r_[weights[:-1], 1e3], "sigma": np.linspace(3, 0.5, N)}
    assert_same_fit(*(fit_linear(X, y, **options, mesh=m) for m in (mesh, None)))


def test_offsets_and_clusters_are_split_with_their_rows(mesh):
    X, y, weights = table()
    options = {"sample_weight": weights, "offset": X[:, 0] ** 2 / 9, "clusters": np.arange(N) % 7}
    split, whole = (
        fit_linear(X, abs(y), losses.Poisson(), **options, mesh=m) for m in (mesh, None)
    )
    assert_same_fit(split, whole)
    assert_close(split.deviance, whole.deviance, 1e-8)


@pytest.mark.parametrize("n", [N, 4001])
def test_fit_mm_on_a_mesh(mesh, n):
    X, y = problem(n=n)
    X[1::7, 1] += 300
    weights = np.arange(n) > n // 4
    split = fit_mm(X, y, sample_weight=weights, mesh=mesh)
    whole = fit_mm(X, y, sample_weight=weights)
    assert_close(split.conf_int(), whole.conf_int(), 1e-8)
    assert (np.abs(split.coef - np.array([1, -2, 0.5])) < 4 * split.stderr).all()
    assert split.stderr.max() < 0.3


def test_fit_groups_on_a_mesh():
    X, y = problem()
    groups, mesh = np.arange(len(y)) % 7, square_mesh()
    whole = fit_groups(X, y, groups)
    for rows, targets in (X, y), sharded(mesh, Spec("b"), X, y):
        split = fit_groups(rows, targets, groups, mesh=mesh)
        assert_close(split.conf_int(), whole.conf_int(), 1e-9)
        assert_close(split.predict(X, groups), whole.predict(X, groups), 1e-9)


def test_train_huber_on_a_mesh(largest_collective):
    (X, y), mesh = problem(n=N), square_mesh()

    def slope(x, y, mesh=mesh):
        return train_huber(x, y, 1.0, 1.0, 500, mesh=mesh).slope

    rows, expected = sharded(mesh, Spec("b"), X[:, 0], y), slope(X[:, 0], y, None)
    assert_close([slope(X[:, 0], y), slope(*rows), jax.jit(slope)(*rows)], expected, 1e-12)
    assert_close(jax.grad(slope, 1)(X[:, 0], y), jax.grad(slope, 1)(X[:, 0], y, None), 1e-9)
    many = sharded(mesh, Spec(("a", "b")), *np.tile([X[:, 0], y], 16))
    assert 0 < largest_collective(jax.jit(slope), *many) < 10
