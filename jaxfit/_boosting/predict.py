"""The values that trees give to the rows of a table, as `Columns.read` gives it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._boosting.packing import has_bit
from jaxfit._boosting.trees import Trees
from jaxfit._core.sums import IN_BOUNDS, take

_BLOCK_CELLS = 2**18


def round_values(trees: Trees, X: Array) -> Array:
    """The `(K, n)` values of one round's `K` trees for an `(n, p)` table."""
    return jax.vmap(_descend_tree, in_axes=(0, None))(trees, X)


def total_value(trees: Trees, X: Array) -> Array:
    """The `(n, K)` sums over `(n_trees, K)` trees."""
    return _sum_in_blocks(_descend_tree, trees, X, 1)


def smoothed_value(trees: Trees, X: Array, widths: Array) -> Array:
    """`total_value`, with each numeric split a logistic curve of its column's `(p,)` width."""
    one_tree = functools.partial(_spread_over_leaves, widths=widths)
    return _sum_in_blocks(one_tree, trees, X, 2**trees.depth)


def _sum_in_blocks(
    one_tree: Callable[[Trees, Array], Array], trees: Trees, X: Array, cells_per_tree: int
) -> Array:
    """Blocks of rows bound the memory, and the checkpoint does so for a gradient."""
    (n, p), (n_trees, n_outputs) = X.shape, trees.value.shape[:2]
    n_blocks = max(1, min(n, -(-n * n_trees * n_outputs * cells_per_tree // _BLOCK_CELLS)))
    blocks = jnp.pad(X, ((0, -n % n_blocks), (0, 0))).reshape(n_blocks, -(-n // n_blocks), p)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one_block(block: Array) -> Array:
        return jax.vmap(jax.vmap(lambda tree: one_tree(tree, block)))(trees).sum(axis=0).T

    return lax.map(one_block, blocks).reshape(-1, n_outputs)[:n]


def _goes_left(tree: Trees, node: Array, x: Array) -> Array:
    left, missing = x <= take(tree.threshold, node), jnp.isnan(x)
    if n_words := tree.left_levels.shape[-1]:
        # A numeric split has no levels, so any bit will do for its values.
        level = jnp.clip(x.astype(jnp.int32), 0, 32 * n_words - 1)
        left |= has_bit(tree.left_levels, node, level) & ~missing
    return left | (missing & take(tree.missing_left, node))


def _descend_tree(tree: Trees, X: Array) -> Array:
    rows = jnp.arange(len(X), dtype=jnp.int32)

    def one_level(_: Array, node: Array) -> Array:
        x = X.at[rows, take(tree.feature, node)].get(**IN_BOUNDS)
        return 2 * node + ~_goes_left(tree, node, x)

    node = lax.fori_loop(0, tree.depth, one_level, jnp.ones_like(rows))
    return take(tree.value, node - len(tree.value))


def _spread_over_leaves(tree: Trees, X: Array, widths: Array) -> Array:
    x = take(X.T, tree.feature)
    nodes = jnp.broadcast_to(jnp.arange(len(x), dtype=jnp.int32)[:, None], x.shape)
    gap, width = tree.threshold[:, None] - x, take(widths, tree.feature)[:, None]
    is_soft = jnp.isfinite(gap) & (width > 0)
    # So that in the limit a value on the threshold goes left, as it does without smoothing.
    gap += jnp.where(gap == 0, jnp.finfo(x.dtype).tiny ** 0.5, 0)
    soft = jax.nn.sigmoid(jnp.where(is_soft, gap, 0) / jnp.where(is_soft, width, 1))
    left_share = jnp.where(is_soft, soft, _goes_left(tree, nodes, x))

    values = tree.value[:, None]
    for level in reversed(range(tree.depth)):
        share = left_share[2**level : 2 ** (level + 1)]
        values = share * values[::2] + (1 - share) * values[1::2]
    return values[0]
