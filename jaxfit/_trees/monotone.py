"""Enforcing monotone constraints on the leaf values of a finished tree.

Splits are chosen to respect the constraints, but the line search then changes the leaf values, and
can reverse their order. This clips them back, one level of the tree at a time.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._numerics import with_value
from jaxfit._trees.table import Trees, outermost_leaves

_REFINEMENTS = 4
"""How many fixed-point steps move a node's boundary towards the one that clips least."""


def make_monotone(tree: Trees, monotone: Array, max_bins: int) -> Trees:
    """One tree, with its leaf values clipped so that each constrained split is in order.

    Where a node's feature has 1 in the `(p,)` array `monotone`, no leaf on the node's left may lie
    above a leaf on its right. With -1 it is the reverse, and 0 means no constraint.
    """
    leaves = jnp.arange(len(tree.value), dtype=jnp.int32)
    # Missing values have no place in the order, so no constraint binds a split that isolates them.
    directions = jnp.where(tree.splits.cut < max_bins - 2, monotone[tree.splits.feature], 0)
    first_on_right = outermost_leaves(tree.children, 0, tree.capacity)[:, 1]

    # Clipping keeps the order of values and stays within their range, so no level undoes another.
    def one_level(steps: Array, nodes: Array) -> tuple[Array, Array]:
        """Clip at one level. `nodes` holds each leaf's ancestor there, or -1 if it has none."""
        is_right = leaves >= first_on_right[nodes]
        direction = jnp.where((nodes >= 0) & (tree.weight > 0), directions[nodes], 0)
        side = jnp.where(is_right, direction, -direction)
        boundary = _boundary(steps, tree.weight, nodes, side)
        below = jnp.maximum(tree.children[nodes, is_right.astype(jnp.int32)], -1)
        steps = jnp.where(side * (steps - boundary) < 0, boundary, steps)
        return steps, jnp.where(nodes < 0, -1, below)

    # A leaf-wise tree has far fewer levels than its capacity allows, so empty ones are skipped.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def any_level(steps: Array, nodes: Array) -> tuple[Array, Array]:
        return lax.cond((nodes >= 0).any(), one_level, lambda *same: same, steps, nodes)

    advance = any_level if tree.capacity.best_first else one_level
    root = tree.value, jnp.zeros_like(leaves)
    steps, _ = lax.fori_loop(0, tree.capacity.depth, lambda _, state: advance(*state), root)
    return tree._replace(value=steps)


def _boundary(steps: Array, weights: Array, node: Array, side: Array) -> Array:
    """For each leaf, the value at which its `node` is to separate its two sides.

    `side` is -1 for a leaf that must lie below the boundary, 1 above, and 0 for no constraint. The
    boundary that moves the leaves least is the weighted mean of those on the wrong side of it. Any
    boundary makes them monotone, so a few steps towards that one are enough.
    """
    zeros, fixed = jnp.zeros_like(steps), lax.stop_gradient(steps)
    highest = (zeros - jnp.inf).at[node].max(jnp.where(side < 0, fixed, -jnp.inf))[node]
    lowest = (zeros + jnp.inf).at[node].min(jnp.where(side > 0, fixed, jnp.inf))[node]
    overlap = lowest < highest

    def mean_of_misplaced(below: Array, above: Array) -> Array:
        counted = jnp.where(
            (side < 0) & (fixed >= above) | (side > 0) & (fixed <= below), weights, 0
        )
        total = zeros.at[node].add(counted)[node]
        mean = zeros.at[node].add(counted * steps)[node] / jnp.where(total > 0, total, 1)
        return with_value(jnp.clip(mean, lowest, highest), mean)

    boundary = mean_of_misplaced(highest, lowest)
    boundary = lax.fori_loop(0, _REFINEMENTS, lambda _, b: mean_of_misplaced(b, b), boundary)
    return jnp.where(overlap, boundary, steps)
