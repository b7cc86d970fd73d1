"""Splits and whole trees, against brute force and from one set of kernels to the other."""

import itertools

import jax
import numpy as np
import pytest
from kernel_tools import (
    as_bins,
    for_seeds,
    goes_left,
    leaf_of,
    plain_features,
    random_growth,
    random_splits,
    random_table,
    with_limits,
)
from reference_kernels import plain_jax

from jaxfit._kernels import TreeCapacity, grow_tree, n_words, native, rounding_level
from jaxfit._kernels.choice import is_native
from jaxfit._kernels.reference import grower, search
from jaxfit._kernels.tables import SplitLimits

slow = pytest.mark.slow


@jax.jit(static_argnums=(1, 2))
def grow(arguments, capacity, n_bins):
    return grow_tree(*arguments, capacity=capacity, n_bins=n_bins, n_words=n_words(n_bins))


@jax.jit
def best_split(*arguments):
    return (native if is_native() else search).best_split(*arguments, n_words=1)


@jax.jit
def partition(*arguments):
    return (native if is_native() else grower).partition(*arguments, n_bins=40)


def gain_of(sums, is_left, least, direction=0):
    """Of dividing a `(n_bins, 3)` histogram, or zero if that is not allowed."""
    (g, w, h), (G, W, H) = sums[is_left].sum(axis=0), sums[~is_left].sum(axis=0)
    if min(w, W) < least or direction * (g / h - G / H) < 0:
        return 0
    return g**2 / h + G**2 / H - (g + G) ** 2 / (h + H)


@for_seeds(30)
def test_no_split_gains_more_than_the_best(dtype, stages, seed):
    rng, p, n_bins = np.random.default_rng(seed), 3, 5
    weights = rng.integers(0, 4, (p, n_bins)) + 3 * np.eye(p, n_bins)
    sums = weights[..., None] * rng.uniform([-1, 1, 0.5], [1, 1, 2], (p, n_bins, 3))
    directions, least = np.int32([rng.integers(-1, 2), 0, 0]), rng.choice([0.5, 3])
    # Levels are drawn towards their mean by the least weight, and are then only near the best.
    is_categorical = np.array([False, False, least < 1])
    least = 1e-9 if least < 1 else least
    features = plain_features(p, dtype)._replace(monotone=directions, is_categorical=is_categorical)
    limits = SplitLimits(*dtype([least, 1e-6, 0]))
    splits, (gain,) = jax.device_get(best_split(sums[None].astype(dtype), features, limits))

    gains = [0]
    for j, is_left in itertools.product(range(p), itertools.product([True, False], repeat=n_bins)):
        is_left = np.array(is_left)
        if is_categorical[j] or (np.diff(is_left[:-1] * 1) <= 0).all():
            # No direction binds the missing values alone.
            is_ordered = len(set(is_left[:-1][weights[j, :-1] > 0])) > 1
            gains.append(gain_of(sums[j], is_left, least, directions[j] * is_ordered))
    sides = np.array([goes_left(splits, 0, [own] * p, n_bins) for own in range(n_bins)])
    found = gain, gain_of(sums[splits.feature[0]], sides, least)
    np.testing.assert_allclose(found, max(gains), rtol=200 * np.finfo(dtype).eps)


@for_seeds(10)
def test_partitions(stages, seed):
    rng = np.random.default_rng(seed)
    table, slots = random_table(rng, 200, 5, 40), rng.integers(-1, 7, 200, np.int32)
    splits = random_splits(rng, (6,), 5, 40, has_levels=True)
    expected = [
        0 <= slot < 6 and not goes_left(splits, slot, row, 40)
        for slot, row in zip(slots, table, strict=True)
    ]
    assert partition(as_bins(table), splits, slots).tolist() == expected


def exact_root_gains(tree, gradients, hessians, weights):
    """The reference's own gains carry the rounding of sums that may be far larger than they are."""
    terms = np.longdouble([gradients, np.ones_like(weights) if hessians is None else hessians])
    terms = np.where(weights > 0, weights * terms, 0)
    gains = np.zeros(len(tree.children))

    def sums_under(child):
        if child < 0:
            return terms[:, tree.leaves == ~child].sum(axis=1)
        (g, h), (G, H) = sides = [sums_under(own) for own in tree.children[child]]
        gains[child] = np.sqrt(h * H / (h + H)) * abs(g / h - G / H)
        return sum(sides)

    if tree.children[0, 0] != tree.children[0, 1]:
        sums_under(0)
    return gains


def assert_same_tree(arguments, capacity, n_bins):
    found = jax.device_get(grow(arguments, capacity, n_bins))
    with plain_jax():
        expected = jax.device_get(grow(arguments, capacity, n_bins))
    exact = (tree._replace(root_gain=None) for tree in (found, expected))
    jax.tree.map(np.testing.assert_array_equal, *exact)
    gains = exact_root_gains(expected, *arguments[1:4])
    rounding = rounding_level(found.root_gain.dtype) * gains.max()
    np.testing.assert_allclose(found.root_gain, gains, rtol=0, atol=rounding)
    return found


@pytest.mark.parametrize(
    ("n", "p", "n_bins", "depth", "has_hessians"),
    [
        (300, 5, 40, 4, False),
        pytest.param(300, 5, 40, 4, True, marks=slow),
        pytest.param(1, 1, 3, 1, False, marks=slow),
        pytest.param(900, 70, 16, 3, True, marks=slow),
        pytest.param(900, 3, 256, 9, False, marks=slow),
    ],
)
@for_seeds(25)
def test_trees_equal_the_reference(dtype, compiled, n, p, n_bins, depth, has_hessians, seed):
    arguments = random_growth(np.random.default_rng(seed), n, p, n_bins, dtype, has_hessians)
    tree = assert_same_tree(arguments, TreeCapacity(2**depth), n_bins)
    reached = [leaf_of(tree.splits, tree.children, row, n_bins) for row in arguments[0].by_row]
    assert tree.leaves.tolist() == reached


@slow
@pytest.mark.parametrize("has_hessians", [False, True])
@for_seeds(8)
def test_trees_equal_the_reference_when_threads_share_a_node(compiled, has_hessians, seed):
    rng = np.random.default_rng(seed)
    assert_same_tree(
        random_growth(rng, 600_000, 9, 8, np.float32, has_hessians), TreeCapacity(8), 8
    )


@pytest.mark.parametrize("total", [2**24 * 0.99, 2**24 * 1.01, 2**30])
@pytest.mark.parametrize("largest", [1e-30, 1, 3e38])
def test_whole_weights_of_any_total_give_the_tree_of_their_ratios(on_cpu, rng, total, largest):
    """A cell counts whole weights beside its gradients, but only while they fit."""
    table, counts = rng.integers(0, 30, (300, 5)), rng.integers(1, 4, 300)
    gradients = np.sin(table).sum(axis=1) + 5

    def tree(gradients, weights):
        rows = np.float32(gradients), None, np.float32(weights)
        arguments = as_bins(table), *rows, plain_features(5, np.float32), np.float32(0), 4
        return grow(arguments, TreeCapacity(16), 40).leaves

    with plain_jax():
        expected = tree(gradients, counts)
    found = tree(gradients / gradients.max() * largest, counts * (total // counts.sum()))
    np.testing.assert_array_equal(found, expected)


@slow
def test_native_trees_equal_the_reference_when_a_node_is_parted_in_pieces(on_cpu, rng):
    """These are also more rows than a packed cell can count."""
    *rows, features, _, depth = random_growth(rng, 17_000_000, 2, 8, np.float32, True)
    rows[1], rows[3] = np.nan_to_num(rows[1]), np.full(17_000_000, 0.3, np.float32)
    features = features._replace(gain_factors=np.ones((1, 2), "f"), monotone=np.zeros(2, "i"))
    tree = assert_same_tree((*rows, features, np.float32(1), depth), TreeCapacity(4), 8)
    assert len(np.unique(tree.leaves)) == 4


@for_seeds(25)
@pytest.mark.extended
def test_trees_equal_the_reference_with_factors_by_level_and_any_depth(dtype, compiled, seed):
    rng = np.random.default_rng(seed)
    assert_same_tree(
        with_limits(rng, random_growth(rng, 300, 5, 40, dtype, False)), TreeCapacity(16), 40
    )


@pytest.mark.parametrize("capacity", [TreeCapacity(16), TreeCapacity(13, best_first=True)], ids=str)
@for_seeds(25)
@pytest.mark.extended
def test_trees_equal_the_reference_with_groups(dtype, compiled, capacity, seed):
    rng = np.random.default_rng(seed)
    arguments = with_limits(rng, random_growth(rng, 300, 5, 40, dtype, True), n_groups=3)
    assert_same_tree(arguments, capacity, 40)


@slow
@pytest.mark.parametrize("n_leaves", [2, 3, 40])
@for_seeds(25)
def test_leaf_wise_trees_equal_the_reference(dtype, compiled, n_leaves, seed):
    arguments = random_growth(np.random.default_rng(seed), 300, 5, 40, dtype, False)
    assert_same_tree(arguments, TreeCapacity(n_leaves, best_first=True), 40)


def grown_greedily(table, gradients, features, max_depth, n_leaves):
    """Each row's leaf, from trying every cut of every leaf at each step."""
    factors, groups = features.gain_factors, [set(np.flatnonzero(own)) for own in features.groups]

    def best_cut(rows, above):
        found = [(0, 0, None, None)]
        for j in range(table.shape[1]) if len(above) < max_depth else ():
            if len({*above, j}) == 1 or any({*above, j} <= group for group in groups):
                for cut in np.unique(table[rows, j])[:-1]:
                    sides = rows[table[rows, j] <= cut], rows[table[rows, j] > cut]
                    gain = sum(gradients[own].sum() ** 2 / len(own) for own in sides)
                    gain -= gradients[rows].sum() ** 2 / len(rows)
                    found.append((gain * factors[len(above) % len(factors), j], gain, j, sides))
        return *max(found, key=lambda own: own[0])[1:], rows, above

    leaves = [best_cut(np.arange(len(table)), ())]
    while len(leaves) < n_leaves and max(gains := [leaf[0] for leaf in leaves]) > 0:
        _, j, sides, _, above = leaves[(i := np.argmax(gains))]
        leaves[i : i + 1] = [best_cut(rows, (*above, j)) for rows in sides]
    return sum(i * np.isin(np.arange(len(table)), leaf[3]) for i, leaf in enumerate(leaves))


@pytest.mark.parametrize("capacity", [TreeCapacity(16), TreeCapacity(13, best_first=True)], ids=str)
@for_seeds(12)
def test_trees_equal_a_greedy_search(dtype, compiled, capacity, seed):
    rng, ones = np.random.default_rng(seed), np.ones(300, dtype)
    table = rng.integers(0, 7, (300, 5))
    gradients = dtype(np.exp(table / 3).prod(axis=1) ** 0.5 + 9 * rng.normal(size=300))
    plain = as_bins(table), gradients, ones, ones, plain_features(5, dtype), dtype(1), None
    *_, features, _, max_depth = arguments = with_limits(rng, plain, n_groups=3)
    limits = min(max_depth, capacity.depth), capacity.n_leaves
    expected = grown_greedily(table, np.float64(gradients), features, *limits)
    found = np.asarray(grow(arguments, capacity, 40).leaves)
    without_gaps = found if capacity.best_first else np.unique(found, return_inverse=True)[1]
    np.testing.assert_array_equal(without_gaps, expected)


@slow
def test_more_leaves_than_can_hold_a_histogram_grow_alike(rng, float64, compiled):
    table, ones = rng.integers(0, 7, (3000, 130)), np.ones(3000)
    rows = np.sin(table[:, :9]).sum(axis=1) + rng.normal(size=3000), ones, ones
    arguments = as_bins(table), *rows, plain_features(130, np.float64), 5.0, 99
    assert_same_tree(arguments, TreeCapacity(150, best_first=True), 8)


def test_of_leaves_that_tie_the_one_with_the_lowest_feature_splits(kernels):
    dtype = np.float32
    table, ones = np.indices((2, 2, 2, 5)).reshape(4, -1).T, np.ones(40, dtype)
    gradients = dtype(9 * table[:, 0] + np.where(table[:, 0], table[:, 1], table[:, 2]))
    arguments = as_bins(table), gradients, None, ones, plain_features(4, dtype), dtype(1), 9
    tree = grow(arguments, TreeCapacity(3, best_first=True), 40)
    assert (tree.splits.feature.tolist(), tree.children.tolist()) == ([0, 1], [[~0, 1], [~1, ~2]])


def test_ties_go_to_the_lowest_feature_and_then_the_lowest_bin(dtype, kernels):
    table = np.zeros((300, 5), int)
    table[:, [1, 3]] = np.arange(300)[:, None] // 100 * 7
    gradients, weights = dtype(table[:, 1] == 7), np.ones(300, dtype)
    arguments = as_bins(table), gradients, None, weights, plain_features(5, dtype), dtype(1), 4
    splits = grow(arguments, TreeCapacity(16), 40).splits
    assert (splits.feature[:2].tolist(), splits.cut[:2].tolist()) == ([1, 1], [0, 7])


@pytest.mark.parametrize(
    "capacity",
    [TreeCapacity(16), pytest.param(TreeCapacity(13, best_first=True), marks=slow)],
    ids=str,
)
def test_lanes_of_a_vmap_equal_single_trees(rng, compiled, capacity):
    bins, gradients, _, *rest = random_growth(rng, 300, 5, 40, np.float32, False)
    scrambled = np.nan_to_num(gradients) * rng.normal(size=(3, 7, 300)).astype(np.float32)
    scrambled[1, 2] = np.nan

    def one(gradients):
        return grow((bins, gradients, None, *rest), capacity, 40)

    together = jax.device_get(jax.vmap(jax.vmap(one))(scrambled))
    for lane in np.ndindex(3, 7):
        own = jax.tree.map(lambda field, lane=lane: field[lane], together)
        jax.tree.map(np.testing.assert_array_equal, own, one(scrambled[lane]))
