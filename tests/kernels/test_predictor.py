"""The sums of leaves and their SHAP values, against walks down each tree."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from kernel_tools import (
    any_children,
    for_seeds,
    goes_left,
    leaf_of,
    random_children,
    random_splits,
    random_table,
)

from jaxfit._kernels import (
    ColumnBins,
    HostForest,
    Splits,
    TreeCapacity,
    predict,
    predict_values,
    shap_values,
)
from jaxfit._kernels.choice import is_native, reference_of

predicted = jax.jit(predict, static_argnums=4)


def children_in(rng, capacity):
    return (
        any_children(rng, capacity.n_leaves)
        if capacity.best_first
        else random_children(rng, capacity.depth)
    )


@pytest.mark.parametrize(
    ("n", "capacity", "n_bins", "has_levels"),
    [
        (1, TreeCapacity(2), 3, False),
        (4100, TreeCapacity(16), 256, False),
        (70, TreeCapacity(128), 40, False),
        (9, TreeCapacity(64), 256, True),
        (70, TreeCapacity(256), 256, True),
        (70, TreeCapacity(512), 40, True),
        (4100, TreeCapacity(16, best_first=True), 256, False),
        (70, TreeCapacity(150, best_first=True), 40, True),
    ],
)
@for_seeds(4)
def test_predictions(dtype, kernels, n, capacity, n_bins, has_levels, seed):
    rng, shape = np.random.default_rng(seed), (3, 2)
    table = random_table(rng, n, 4, n_bins).astype(np.uint8)
    splits = random_splits(rng, (*shape, capacity.n_leaves - 1), 4, n_bins, has_levels)
    children = np.array([[children_in(rng, capacity) for _ in range(2)] for _ in range(3)])
    values = rng.normal(size=(*shape, capacity.n_leaves)).astype(dtype)

    expected = np.zeros((2, n), dtype)
    for tree in np.ndindex(shape):
        own = Splits(*(field[tree] for field in splits))
        leaves = [leaf_of(own, children[tree], row, n_bins) for row in table]
        expected[tree[1]] += values[tree][leaves]
    np.testing.assert_array_equal(
        predicted(table.T, splits, children, values, n_bins, capacity), expected
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_rounds", "capacity"),
    [
        (0, TreeCapacity(4)),
        (45, TreeCapacity(4)),
        (3, TreeCapacity(128)),
        (23, TreeCapacity(256)),
        (23, TreeCapacity(31, True)),
    ],
)
def test_an_accelerator_takes_trees_in_groups(rng, n_rounds, capacity):
    table, shape = (
        random_table(rng, 70, 4, 40).astype(np.uint8),
        (n_rounds, 2, capacity.n_leaves - 1),
    )
    splits = random_splits(rng, shape, 4, 40, has_levels=True)
    children = np.int32([children_in(rng, capacity) for _ in range(2 * n_rounds)])
    values = rng.integers(-9, 9, (n_rounds, 2, capacity.n_leaves)).astype(np.float32)
    arguments = table.T, splits, children.reshape(*shape, 2), values, 40, capacity
    with reference_of("gpu"):
        found = predicted(*arguments)
    np.testing.assert_array_equal(found, predicted(*arguments))


def random_forest(rng, shape, capacity, p, n_bins):
    splits = random_splits(rng, (*shape, capacity.n_leaves - 1), p, n_bins, has_levels=True)
    children = np.int32([children_in(rng, capacity) for _ in np.ndindex(shape)])
    return splits, children.reshape(*shape, -1, 2), rng.normal(size=(*shape, capacity.n_leaves))


@pytest.mark.parametrize("n", [5, 1100])
def test_values_are_centred_and_binned_with_all_their_digits(dtype, stages, rng, n):
    capacity, centres = TreeCapacity(16), np.array([1e9, 0, 0, 0], dtype)
    splits, children, leaves = random_forest(rng, (11, 2), capacity, 4, 40)
    leaves[-1] = 0
    # The second column is so skewed that most of its edges share a bucket.
    X = np.c_[rng.normal(size=n), np.exp(9 * rng.normal(size=n)), rng.integers(-1, 50, (n, 2))]
    edges = np.sort(rng.choice(X, 39), axis=0).T.astype(dtype)
    edges[3] = np.r_[np.arange(0, 40, 2), [np.inf] * 19]
    X[:3] = np.array([[np.nan], [np.inf], [-np.inf]])
    X += centres[None]

    centred = (X - centres[None]).astype(dtype).T
    bins = np.array([np.searchsorted(*pair) for pair in zip(edges, centred, strict=True)])
    bins[np.isnan(centred)] = bins[3, ~np.isin(centred[3], edges[3, :20])] = 39
    trees = splits, children, leaves.astype(dtype)
    columns = ColumnBins(centres, edges, np.arange(4) == 3)
    expected = predicted(bins.astype(np.uint8), *trees, 40, capacity)
    if is_native():
        np.testing.assert_array_equal(HostForest(columns, *trees).total_value(X), expected)
    # A program has only the model's precision, so its caller centres 64-bit rows.
    rows, columns = (
        (X, columns) if dtype == X.dtype else (centred.T, columns._replace(centres=0 * centres))
    )
    found = jax.jit(predict_values)(rows, columns, *trees, np.int32(10), capacity)
    np.testing.assert_array_equal(found, expected)


@pytest.fixture
def model_on_host(dtype, rng):
    """The arguments of a `HostForest` of four columns, the last of which is categorical."""
    if not is_native():
        pytest.skip("Needs the native kernels.")
    splits, children, leaves = random_forest(rng, (30, 2), TreeCapacity(16), 4, 40)
    edges = np.tile(np.arange(-19, 20, dtype=dtype), (4, 1))
    columns = ColumnBins(np.zeros(4, dtype), edges, np.arange(4) == 3)
    return columns, splits, children, leaves.astype(dtype)


def test_numpys_rows_are_predicted_in_any_dtype_and_layout(model_on_host, dtype, rng):
    X = rng.integers(-25, 25, (9000, 4))
    bins = np.clip(X + 19, 0, 39)
    bins[abs(X[:, 3]) > 19, 3] = 39
    # Only the missing values may have the last bin.
    X[:, :3], bins[:, :3] = X[:, :3].clip(max=19), bins[:, :3].clip(max=38)
    trees = model_on_host[1:]
    expected = np.asarray(predicted(bins.T.astype(np.uint8), *trees, 40, TreeCapacity(16)))
    subnormal = np.where(X == 0, np.finfo(dtype).tiny / 4, X).astype(dtype)
    unaligned = np.frombuffer(b"." + X.astype(dtype).tobytes(), dtype, offset=1).reshape(X.shape)
    tables = [X, subnormal, unaligned, *(X.astype(kind, order="F") for kind in ("f4", "f8", ">f4"))]
    forest = HostForest(*model_on_host)
    for rows in slice(None), slice(None, None, -7), slice(3), slice(0):
        with ThreadPoolExecutor(3) as pool:
            for sums in pool.map(forest.total_value, [table[rows] for table in tables]):
                np.testing.assert_array_equal(sums, expected[:, rows])


def test_a_forest_on_the_host_refuses_bad_arrays(model_on_host):
    columns, splits, children, leaves = model_on_host
    with pytest.raises(ValueError, match="wrong shape"):
        HostForest(columns, splits, children[1:], leaves)
    with pytest.raises(ValueError, match="wrong shape"):
        HostForest(*model_on_host).total_value(np.zeros((2, 3)))
    unsound = HostForest(columns, splits, children + 99, leaves)
    for n in 1, 100, 100:
        with pytest.raises(ValueError, match="outside its tree"):
            unsound.total_value(np.zeros((n, 4)))


@pytest.mark.parametrize("capacity", [TreeCapacity(16), TreeCapacity(14, True)], ids=str)
@for_seeds(3)
def test_shap_values_are_means_over_all_orders_of_the_columns(float64, stages, capacity, seed):
    rng, p, shape = np.random.default_rng(seed), 4, (2, 2)
    table = random_table(rng, 90, p, 6).astype(np.uint8)
    splits, children, values = random_forest(rng, shape, capacity, p, 6)
    weights = rng.random(values.shape) * (rng.random(values.shape) < 0.7)

    def below(tree, node, row, known):
        """The mean when only these columns are known, and the training weight."""
        if node < 0:
            return values[*tree, ~node], weights[*tree, ~node]
        (left, w), (right, v) = (below(tree, at, row, known) for at in children[*tree, node])
        if splits.feature[*tree, node] in known:
            return left if goes_left(splits, (*tree, node), row, 6) else right, w + v
        return (w * left + v * right) / (w + v or 1), w + v

    points, point_weights = np.polynomial.legendre.leggauss(5)
    arguments = splits, children, values, weights, np.stack([points + 1, point_weights]) / 2
    explained = jax.jit(shap_values, static_argnums=(7, 8))
    found = explained(table.T, *arguments, np.int32([90, p, 2]), 6, capacity.depth)
    for i in 0, 50, 89:
        expected = np.zeros((2, p))
        for tree, order in itertools.product(np.ndindex(shape), itertools.permutations(range(p))):
            means = [below(tree, 0, table[i], order[:size])[0] for size in range(p + 1)]
            expected[tree[1], list(order)] += np.diff(means) / math.factorial(p)
        np.testing.assert_allclose(np.asarray(found)[..., i], expected, atol=1e-13)
