"""The kernels on sparse bins and on rows alone. The reference is the table with both layouts."""

import contextlib

import jax
import numpy as np
import pytest
from kernel_tools import N_BINS, N, as_sparse_bins, for_seeds, random_growth, spoiled, with_limits
from reference_kernels import plain_jax

from jaxfit import _kernels
from jaxfit._kernels import RowBins, TreeCapacity

P = 11


@jax.jit(static_argnums=0)
def grown(capacity, bins, *rest):
    """A tree, and the leaves that `predict` finds in it."""
    tree = _kernels.grow_tree(bins, *rest, capacity=capacity, n_bins=N_BINS, n_words=2)
    numbers = np.arange(capacity.n_leaves, dtype=tree.root_gain.dtype)
    forest = jax.tree.map(lambda own: own[None, None], (*tree[:2], numbers))
    return tree, _kernels.predict(getattr(bins, "by_column", bins), *forest, N_BINS, capacity)[0]


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("best_first", [False, True])
@for_seeds(40)
def test_native_trees_have_the_same_bits_in_any_layout(dtype, best_first, seed):
    rng = np.random.default_rng(seed)
    growth = random_growth(rng, N, P, N_BINS, dtype, has_hessians=seed % 2)
    bins, *rest = with_limits(rng, growth, 3) if best_first else growth
    expected = grown(capacity := TreeCapacity(16, best_first), bins, *rest)
    for other in as_sparse_bins(rng, bins), RowBins(bins.by_row, P):
        jax.tree.map(np.testing.assert_array_equal, grown(capacity, other, *rest), expected)


@pytest.mark.slow
@for_seeds(10)
def test_the_reference_grows_the_same_trees_in_any_layout(float64, seed):
    rng = np.random.default_rng(seed)
    bins, *rest = random_growth(rng, N, P, N_BINS, np.float64, has_hessians=True)
    expected, _ = grown(TreeCapacity(8), bins, *rest)
    for other in as_sparse_bins(rng, bins), RowBins(bins.by_row, P):
        with plain_jax():
            tree, leaves = grown(TreeCapacity(8), other, *rest)
        jax.tree.map(np.testing.assert_array_equal, tree[:2], expected[:2])
        np.testing.assert_allclose(tree.root_gain, expected.root_gain, rtol=1e-9)
        np.testing.assert_array_equal([tree.leaves, leaves], [expected.leaves] * 2)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("n", [N, pytest.param(20_000, marks=pytest.mark.slow)])
@for_seeds(60)
def test_any_entries_give_a_native_tree_or_an_error(n, seed):
    rng = np.random.default_rng(seed)
    bins, *rest = random_growth(rng, n, P, N_BINS, np.float32, has_hessians=True)
    arguments = TreeCapacity(16), as_sparse_bins(rng, bins), *rest
    before = jax.device_get(grown(*arguments))
    shuffled = jax.tree.map(lambda a: rng.permutation(a) if a.size > n + 1 else a, arguments)
    for faulty in shuffled, jax.tree.map(lambda own: spoiled(rng, own), arguments):
        with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
            jax.block_until_ready(grown(*faulty))
    jax.tree.map(np.testing.assert_array_equal, grown(*arguments), before)
