"""The raw predictions that trees give to binned rows, exact or with smoothed splits."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit import _kernels
from jaxfit._data.bins import Binned, Binning
from jaxfit._data.precision import FloatPair
from jaxfit._data.rows import Entries
from jaxfit._kernels.reference.predictor import goes_right
from jaxfit._trees.table import Trees, along_branches

_BLOCK_CELLS = 2**20
"""A smoothed prediction holds about this many pairs of a row and a leaf at once."""


def total_value(trees: Trees, rows: Binned) -> Array:
    """The `(K, n)` sums of the leaf values that the rows reach in `(rounds, K)` trees."""
    if not rows.high_cardinality:
        return _kernels.predict(
            rows.by_column, trees.splits, trees.children, trees.value, rows.max_bins, trees.capacity
        )
    zeros = jnp.zeros((trees.value.shape[1], rows.places.shape[1]), trees.value.dtype)
    return with_rounds(zeros, trees, rows)


def total_of_table(
    trees: Trees, n_rounds: Array, columns: Binning, X: FloatPair | Entries
) -> Array:
    """`total_value` for `(n, p)` rows that are not binned. Rounds past `n_rounds` hold zeros."""
    if isinstance(X, Entries) or not columns.is_plain:
        return total_value(trees, columns.bins(X))
    values, bins = X.high, columns.for_kernel()
    if X.low is not None:
        values, bins = X.minus(bins.centres), bins._replace(centres=jnp.zeros_like(bins.centres))
    forest = trees.splits, trees.children, trees.value, jnp.asarray(n_rounds, jnp.int32)
    return _kernels.predict_values(values, bins, *forest, trees.capacity)


def with_rounds(totals: Array, trees: Trees, rows: Binned) -> Array:
    """The `(K, n)` totals, plus the values of `(rounds, K)` trees, added one round at a time."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add(totals: Array, one_round: Trees) -> tuple[Array, None]:
        return totals + round_values(one_round, rows), None

    return lax.scan(add, totals, trees)[0]


def round_values(trees: Trees, rows: Binned) -> Array:
    """The `(K, n)` values of one round's `K` trees, differentiable in the leaf values.

    The kernel only finds each row's leaf, and JAX looks up the value, so that a derivative does not
    need the slower reference.
    """

    def one_tree(tree: Trees) -> Array:
        return tree.value.at[leaves_of(tree, rows)].get(mode="promise_in_bounds")

    return lax.map(one_tree, trees)


def leaves_of(tree: Trees, rows: Binned) -> Array:
    """`(n,)`: the leaf of one tree that each row reaches."""
    numbers = jnp.arange(tree.capacity.n_leaves, dtype=tree.value.dtype)
    splits, children, values = jax.tree.map(
        lambda a: a[None, None], (tree.splits, tree.children, numbers)
    )
    bins = rows.for_tree(tree.level_bins)
    (leaves,) = _kernels.predict(bins, splits, children, values, rows.max_bins, tree.capacity)
    return leaves.astype(jnp.int32)


def turns(tree: Trees, rows: Binned) -> Array:
    """The `(nodes, n)` flags of whether each node of one tree would send each row right."""
    bins = rows.for_tree(tree.level_bins)
    nodes = lax.broadcasted_iota(jnp.int32, (len(tree.children), bins.shape[1]), 0)
    return jax.vmap(lambda node: goes_right(bins, tree.splits, node, rows.max_bins))(nodes)


def smoothed_value(trees: Trees, X: FloatPair, columns: Binning, widths: Array) -> Array:
    """Like `total_value`, but with soft numeric splits, so that it has a gradient in `X`.

    A row goes left in the share `sigmoid((threshold - x) / width)`, where `widths` is `(p,)`. A
    split stays hard if its width is zero or the value is missing.
    """
    values, bins = X.minus(columns.centres), columns.bins(X)

    def one_tree(tree: Trees, values: Array, bins: Binned) -> Array:
        feature, cut = tree.splits.feature, tree.splits.cut
        thresholds = columns.edges[feature, jnp.clip(cut, 0, columns.max_bins - 2)]
        gap, width = thresholds[:, None] - values.T[feature], widths[feature][:, None]
        is_soft = jnp.isfinite(gap) & (width > 0)
        # A tiny gap sends a value on the threshold left as the width shrinks, as a hard split does.
        gap += jnp.where(gap == 0, jnp.finfo(gap.dtype).tiny ** 0.5, 0)
        soft = jax.nn.sigmoid(jnp.where(is_soft, gap, 0) / jnp.where(is_soft, width, 1))
        return _mean_value(tree, jnp.where(is_soft, soft, ~turns(tree, bins)))

    # Blocks of rows bound the memory, and the checkpoints do so for a gradient.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one_row(row: tuple[Array, Binned]) -> Array:
        values, bins = row[0][None], jax.tree.map(lambda field: field[:, None], row[1])

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def one_round(round_trees: Trees) -> Array:
            return jax.vmap(lambda tree: one_tree(tree, values, bins)[0])(round_trees)

        return lax.map(one_round, trees).sum(axis=0)

    size = max(1, _BLOCK_CELLS // (trees.value.shape[1] * trees.capacity.n_leaves))
    return lax.map(one_row, (values, jax.tree.map(jnp.transpose, bins)), batch_size=size).T


def _mean_value(tree: Trees, left_shares: Array) -> Array:
    """One tree's `(n,)` mean leaf values, if rows go left at its nodes in `(nodes, n)` shares."""
    if tree.capacity.best_first:
        shares = jnp.stack([left_shares, 1 - left_shares], axis=1)
        reached = along_branches(tree.children, shares, jnp.multiply, 1)
        return (reached * tree.value[jnp.maximum(~tree.children, 0), None]).sum(axis=(0, 1))
    # A depthwise tree is laid out as a complete one, in which a leaf fills all the places under it.
    # Pairs of siblings are then averaged from the bottom up.
    levels = [jnp.zeros(1, jnp.int32)]
    for _ in range(tree.capacity.depth):
        nodes = levels[-1]
        levels.append(jnp.where(nodes[:, None] < 0, nodes[:, None], tree.children[nodes]).ravel())
    below = tree.value[~levels.pop(), None]
    for nodes in reversed(levels):
        share = jnp.where(nodes[:, None] < 0, 1, left_shares[nodes])
        below = share * below[::2] + (1 - share) * below[1::2]
    return below[0]
