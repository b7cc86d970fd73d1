"""The sums of leaves, against a walk down each tree."""

import jax
import numpy as np
import pytest
from kernel_tools import (
    any_children,
    for_seeds,
    leaf_of,
    random_children,
    random_splits,
    random_table,
)

from jaxfit._kernels import Splits, TreeCapacity, predict
from jaxfit._kernels.choice import reference_of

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
