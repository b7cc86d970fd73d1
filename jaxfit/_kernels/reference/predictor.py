"""Prediction: taking binned rows down trees, and adding up the values of their leaves."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._kernels.platforms import by_platform
from jaxfit._kernels.tables import Compact, Splits, TreeCapacity

_MANY_ROWS, _FEW_LEVELS, _GROUP_BYTES = 4096, 6, 40
"""A CPU compares whole columns for this many rows or more, in trees of up to `_FEW_LEVELS`. An
accelerator takes as many trees at once as need `_GROUP_BYTES` for each row."""


def predict(
    bins: Array | Compact,
    splits: Splits,
    children: Array,
    values: Array,
    *,
    n_bins: int,
    capacity: TreeCapacity,
) -> Array:
    """The `(K, n)` sums of the leaf `values` that `(p, n)` bins reach in `(rounds, K)` trees."""
    cpu, gpu = (
        functools.partial(method, n_bins=n_bins, capacity=capacity)
        for method in (_tree_by_tree, _in_groups)
    )
    return by_platform(bins, splits, children, values, cpu=cpu, gpu=gpu)


def goes_right(bins: Array | Compact, splits: Splits, nodes: Array, n_bins: int) -> Array:
    """The `(n,)` flags of whether row `i` of `(p, n)` bins goes right at the node `nodes[i]`."""
    rows = jnp.arange(bins.shape[1], dtype=jnp.int32)
    row_bins = bins[splits.feature[nodes], rows].astype(jnp.int32)
    left = row_bins <= splits.cut[nodes]
    if splits.left_levels.size:
        left |= (
            splits.left_levels[nodes, row_bins // 32] >> (row_bins % 32).astype(jnp.uint32) & 1 == 1
        )
    return ~jnp.where(row_bins == n_bins - 1, splits.missing_left[nodes], left)


def _tree_by_tree(
    bins: Array | Compact,
    splits: Splits,
    children: Array,
    values: Array,
    n_bins: int,
    capacity: TreeCapacity,
) -> Array:
    """Predict one tree at a time, which suits a CPU's caches."""
    n, is_shallow = bins.shape[1], not capacity.best_first and capacity.depth <= _FEW_LEVELS
    is_long = not jax.export.is_symbolic_dim(n) and n >= _MANY_ROWS

    def one_tree(tree: tuple[Splits, Array, Array]) -> Array:
        splits, children, values = tree
        if is_long and is_shallow and not (splits.left_levels.size or isinstance(bins, Compact)):
            return values[_leaves_by_every_split(bins, splits, children, n_bins)]

        def descend(at: Array) -> Array:
            return children[at, goes_right(bins, splits, at, n_bins).astype(jnp.int32)]

        return values[_leaves(descend, jnp.zeros(n, jnp.int32), capacity, unroll=False)]

    # A gradient would otherwise keep every row's leaf in every tree.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_round(sums: Array, trees: tuple[Splits, Array, Array]) -> tuple[Array, None]:
        return sums + lax.map(one_tree, trees), None

    zeros = jnp.zeros((values.shape[1], n), values.dtype)
    return lax.scan(add_round, zeros, (splits, children, values))[0]


def _leaves_by_every_split(bins: Array, splits: Splits, children: Array, n_bins: int) -> Array:
    """Each row's leaf in one shallow tree, by evaluating every split on every row.

    On a CPU, comparing whole columns is faster than looking up one cell for each row.
    """
    m = len(children)

    # Place 1 is the root, and the children of place `i` are `2*i` and `2*i + 1`.
    def descend(place: Array, nodes: Array) -> Array:
        node = nodes[place]
        return nodes.at[2 * place + jnp.arange(2)].set(jnp.where(node < 0, node, children[node]))

    nodes = lax.fori_loop(1, m + 1, descend, jnp.zeros(2 * m + 2, jnp.int32))
    feature, cut, missing_left, _ = jax.tree.map(lambda field: field[nodes], splits)
    n_left, leaves = jnp.minimum(cut + 1, n_bins - 1).astype(bins.dtype), (~nodes).astype(jnp.uint8)

    def below(place: int) -> Array:
        if place > m:
            return leaves[place]
        column = lax.dynamic_index_in_dim(
            bins, feature[place], 0, False, allow_negative_indices=False
        )
        left = (column < n_left[place]) | (missing_left[place] & (column == n_bins - 1))
        return jnp.where(left, below(2 * place), below(2 * place + 1))

    return below(1)


def _in_groups(
    bins: Array | Compact,
    splits: Splits,
    children: Array,
    values: Array,
    n_bins: int,
    capacity: TreeCapacity,
) -> Array:
    """Predict dozens of trees at once, since an accelerator pays for each pass that it launches."""
    (n_rounds, n_outputs, n_leaves), n = values.shape, bins.shape[1]
    zeros = jnp.zeros((n_outputs, n), values.dtype)
    if not n_rounds:
        return zeros
    # Between levels XLA stores each row's node in each tree of the group, so a small type pays.
    children = children.astype(np.min_scalar_type(-n_leaves))
    splits, children = jax.tree.map(lambda field: lax.collapse(field, 0, 3), (splits, children))
    n_groups = -(-n_rounds // max(_GROUP_BYTES // (n_outputs * children.dtype.itemsize), 1))
    size = -(-n_rounds // n_groups)

    def one_tree(tree: Array) -> Array:
        def descend(at: Array) -> Array:
            node = tree * (n_leaves - 1) + at
            side = goes_right(bins, splits, node, n_bins).astype(jnp.int32)
            return children.ravel()[2 * node + side]

        leaves = _leaves(descend, jnp.zeros(n, children.dtype), capacity, unroll=True)
        return values.ravel()[tree * n_leaves + leaves]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_group(sums: Array, group: Array) -> tuple[Array, None]:
        rounds = group * size + jnp.arange(size, dtype=jnp.int32)[:, None]
        trees = rounds * n_outputs + jnp.arange(n_outputs, dtype=jnp.int32)[None]
        leaf_values = jax.vmap(jax.vmap(one_tree))(trees)
        return sums + jnp.where(rounds[..., None] < n_rounds, leaf_values, 0).sum(axis=0), None

    return lax.scan(add_group, zeros, jnp.arange(n_groups, dtype=jnp.int32))[0]


def _leaves(descend: Callable, roots: Array, capacity: TreeCapacity, unroll: bool) -> Array:
    """Each row's leaf, starting from its root.

    `descend` maps the rows' nodes to the children that they go to.
    """

    def advance(at: Array) -> Array:
        return jnp.where(at < 0, at, descend(jnp.maximum(at, 0)))

    if not capacity.best_first:
        return ~lax.fori_loop(0, capacity.depth, lambda _, at: advance(at), roots, unroll=unroll)
    # A leaf-wise tree is seldom as deep as its capacity allows, so stop once every row is at a
    # leaf.
    return ~lax.while_loop(
        lambda state: (state[0] < capacity.depth) & (state[1] >= 0).any(),
        lambda state: (state[0] + 1, advance(state[1])),
        (0, roots),
    )[1]
