"""Trees as fixed-shape arrays, and the values they give to rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._core.sums import IN_BOUNDS, take

_BLOCK_CELLS = 2**18


class Trees(NamedTuple):
    """Complete binary trees. Each field is `(2**depth,)` for one, or `(n_trees, 2**depth)`.

    The first three fields are indexed by heap node: 0 is unused, 1 is the root, and node `i` has
    children `2*i` and `2*i + 1`. A node that does not split sends every row left: its threshold
    is +inf and `missing_left` is set. Leaves that no row can reach hold zero.
    """

    feature: Array
    threshold: Array
    """Relative to the column's centre. A value at or below it goes left."""
    missing_left: Array
    value: Array
    """By leaf, from the left. The learning rate is already applied."""


def tree_values(trees: Trees, X: Array) -> Array:
    """Every tree's value for each row of the centred `(n, p)` table: `(n_trees, n)`."""
    return jax.vmap(_descend_tree, in_axes=(0, None))(trees, X)


def total_value(trees: Trees, X: Array) -> Array:
    """The `(n,)` sum of `tree_values`, in blocks of rows to bound the memory."""
    n, p = X.shape
    n_blocks = max(1, min(n, -(-n * len(trees.value) // _BLOCK_CELLS)))
    blocks = jnp.pad(X, ((0, -n % n_blocks), (0, 0))).reshape(n_blocks, -(-n // n_blocks), p)
    return lax.map(lambda block: tree_values(trees, block).sum(axis=0), blocks).ravel()[:n]


def _descend_tree(tree: Trees, X: Array) -> Array:
    n_leaves = len(tree.value)
    rows = jnp.arange(len(X), dtype=jnp.int32)

    def one_level(_: Array, node: Array) -> Array:
        x = X.at[rows, take(tree.feature, node)].get(**IN_BOUNDS)
        left = (x <= take(tree.threshold, node)) | (jnp.isnan(x) & take(tree.missing_left, node))
        return 2 * node + ~left

    node = lax.fori_loop(0, n_leaves.bit_length() - 1, one_level, jnp.ones_like(rows))
    return take(tree.value, node - n_leaves)
