"""Symmetric trees, against brute force and from one set of kernels to the other."""

import itertools

import jax
import numpy as np
import pytest
from kernel_tools import as_bins, for_seeds, leaf_of, plain_features, random_growth, with_limits
from reference_kernels import plain_jax

from jaxfit._kernels import Thinning, TreeCapacity, grow_tree, n_words
from jaxfit._trees.table import Trees


@jax.jit(static_argnums=(1, 2))
def grow(arguments, capacity, n_bins):
    return grow_tree(*arguments, True, capacity=capacity, n_bins=n_bins, n_words=n_words(n_bins))


def by_brute_force(table, gradients, least, depth):
    """Each row's leaf."""

    def squares(rows):
        return gradients[rows].sum() ** 2 / rows.sum()

    leaves = np.zeros(len(table), int)
    for _ in range(depth):
        best, sides = 0, False
        for column, cut in itertools.product(table.T, range(table.max())):
            gain, right = 0, np.zeros(len(table), bool)
            for node in leaves == np.unique(leaves)[:, None]:
                halves = node & (column <= cut), node & (column > cut)
                if min(half.sum() for half in halves) >= least:
                    gain += sum(map(squares, halves)) - squares(node)
                    right |= halves[1]
            best, sides = (gain, right) if gain > best * (1 + 1e-9) else (best, sides)
        leaves = 2 * leaves + sides
    return leaves


@for_seeds(10)
def test_each_level_takes_the_split_that_gains_most_in_all(dtype, kernels, seed):
    rng, ones = np.random.default_rng(seed), np.ones(80, dtype)
    table, gradients = rng.integers(0, [3, 7, 10], (80, 3)), rng.normal(size=80).astype(dtype)
    arguments = as_bins(table), gradients, None, ones, plain_features(3, dtype), dtype(4), 4
    grown = jax.device_get(grow(arguments, TreeCapacity(16), 12))
    np.testing.assert_array_equal(grown.leaves, by_brute_force(table, np.float64(gradients), 4, 4))
    assert [leaf_of(*grown[:2], row, 12) for row in table] == grown.leaves.tolist()


@pytest.mark.parametrize("has_hessians", [False, True])
@for_seeds(40)
def test_the_tree_is_the_references(dtype, compiled, has_hessians, seed):
    rng = np.random.default_rng(seed)
    arguments = with_limits(rng, random_growth(rng, 300, 4, 40, dtype, has_hessians))
    found = jax.device_get(grow(arguments, TreeCapacity(16), 40))
    with plain_jax():
        expected = jax.device_get(grow(arguments, TreeCapacity(16), 40))
    for name in "splits", "children", "leaves":
        jax.tree.map(np.testing.assert_array_equal, getattr(found, name), getattr(expected, name))
    np.testing.assert_allclose(found.root_gain, expected.root_gain, rtol=2e-3)
    assert Trees(*found[:3], np.ones(16), np.ones(16), None, TreeCapacity(16)).is_sound()


@pytest.mark.parametrize("is_oblivious", [False, True])
@for_seeds(12)
def test_a_padded_and_thinned_table_gives_the_references_tree(dtype, compiled, is_oblivious, seed):
    """The last rows have no weight and mostly equal bins, and the last columns are ruled out."""
    rng = np.random.default_rng(seed)
    bins, gradients, _, weights, features, *limits = random_growth(rng, 900, 11, 40, dtype, False)
    table, n, p = bins.by_column.T.copy(), rng.integers(50, 900), rng.integers(1, 12)
    table[n + rng.integers(20) :], weights[n:], features.gain_factors[:, p:] = table[0], 0, 0
    kept = np.where(features.is_categorical, 256, rng.integers(30, 257, 11))
    thinning = Thinning(kept.astype(np.uint16), rng.integers(0, 256, 11).astype(np.uint16))
    arguments = as_bins(table), gradients, None, weights, features, *limits, is_oblivious, thinning
    found = jax.device_get(grow_thinned(*arguments))
    with plain_jax():
        expected = jax.device_get(grow_thinned(*arguments))
    for name in "splits", "children", "leaves":
        jax.tree.map(np.testing.assert_array_equal, getattr(found, name), getattr(expected, name))
    assert [leaf_of(*found[:2], row, 40) for row in table] == found.leaves.tolist()


@jax.jit
def grow_thinned(*arguments):
    return grow_tree(*arguments, capacity=TreeCapacity(16), n_bins=40, n_words=n_words(40))
