"""Exact SHAP values of a booster's trees, for rows on the host.

They add up over trees. Those of a tree are integrals of polynomials, which Gauss-Legendre
quadrature gives exactly. `_kernels/reference/shapley.py` has the formula.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxfit import _kernels
from jaxfit._data.bins import MAX_BINS, Binned
from jaxfit._data.rows import aligned
from jaxfit._parallel.programs import program
from jaxfit._trees.nodes import Nodes, one_axis, some_trees
from jaxfit._trees.padded import PaddedTrees, block_shape, padded
from jaxfit._trees.table import Trees

_DEPTH_STEP = 8
"""The depth is rounded up to a multiple of this, so that models share a compiled program."""
_REFERENCE_CELLS = 2**22
"""The reference kernel holds about this many pairs of a row and a split on a branch at once."""
_shap_values: Callable[..., jax.Array] = program("n_bins", "depth")(_kernels.shap_values)


def expected_values(trees: Trees) -> np.ndarray:
    """The `(K,)` float64 sums of the means of `(rounds, K)` trees, under their training weights."""
    values, weights = (np.asarray(field, np.float64) for field in (trees.value, trees.weight))
    totals = weights.sum(axis=-1)
    means = np.einsum("tkl,tkl->tk", values, weights) / np.where(totals > 0, totals, 1)
    is_split = trees.children[:, :, 0, 0] != trees.children[:, :, 0, 1]
    return np.where(is_split, means, values[:, :, 0]).sum(axis=0)


def contributions(trees: Trees, rows: Binned) -> np.ndarray:
    """The `(K, p, n)` float64 SHAP values of `(rounds, K)` trees. All arrays are NumPy's."""

    def widened(bins: Any) -> np.ndarray:
        """With the missing values in the last of all bins, so that models share a program."""
        return np.where(bins == rows.max_bins - 1, np.uint8(MAX_BINS - 1), bins)

    bins, places = widened(rows.by_column), np.asarray(rows.places)
    with jax.enable_x64(True), jax.default_device(_host_device()), jax.core.eval_context():
        if not rows.high_cardinality:
            return _of_bins(trees, bins)
        # Each tree has its own bins for these columns.
        values = np.zeros((trees.value.shape[1], *bins.shape))
        for i, k in np.ndindex(trees.value.shape[:2]):
            level_bins = np.pad(
                widened(trees.level_bins[i, k]), ((0, 0), (0, 1)), constant_values=MAX_BINS - 1
            )
            bins[list(rows.high_cardinality)] = np.take_along_axis(level_bins, places, 1)
            values[k] += _of_bins(some_trees(trees, np.s_[i : i + 1, k : k + 1]), bins)[0]
        return values


def _of_bins(trees: Trees, bins: np.ndarray) -> np.ndarray:
    """`contributions`, for `(p, n)` bins that all the trees share."""
    (p, n), (n_rounds, n_outputs, _) = bins.shape, trees.value.shape
    depth = Nodes.of(one_axis(trees)).depth if trees.capacity.best_first else trees.capacity.depth
    depth = _round_up(max(depth, 1), _DEPTH_STEP)
    # The integrand's degree is one less than the number of columns on a branch.
    rule = _gauss_rule(min(depth, _round_up(p, _DEPTH_STEP)) // 2)
    forest = PaddedTrees.of(trees._replace(value=trees.value.astype(np.float64)))
    weights = padded(trees.weight.astype(np.float64), forest.value.shape)
    size, width = block_shape(n, p)
    if not _kernels.skips_padding():
        size = min(1 << n.bit_length(), max(_REFERENCE_CELLS // (weights.shape[-1] * depth), 1))
    block, values = aligned((width, size), np.uint8, np.empty), np.empty((n_outputs, p, n))
    for first in range(0, n, size):
        n_rows = min(size, n - first)
        block[:p, :n_rows] = bins[:, first : first + size]
        counts = np.array([n_rows, p, n_rounds], np.int32)
        parts = _shap_values(block, *forest, weights, rule, counts, MAX_BINS, depth)
        values[..., first : first + size] = np.asarray(parts)[:, :p, :n_rows]
    return values


def _round_up(count: int, step: int) -> int:
    return count + -count % step


def _host_device() -> jax.Device:
    """A CPU, which has the native kernel and true float64, unless JAX was started without one."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return _kernels.default_device()


@functools.cache
def _gauss_rule(n: int) -> np.ndarray:
    """`(2, n)` points and weights that integrate a polynomial of degree below `2*n` over 0 to 1."""
    points, weights = np.polynomial.legendre.leggauss(n)
    return np.stack([points + 1, weights]) / 2
