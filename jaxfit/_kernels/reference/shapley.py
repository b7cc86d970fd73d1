"""SHAP values of trees, leaf by leaf.

A row reaches a leaf if each column on the leaf's branch passes all its splits. Let each column be
known with probability `t`. It then lets the row through with the chance `f = s*t + w*(1 - t)`,
where `s` is 1 if the row passes its splits and `w` is the share of the training weight that does.
The leaf gives a column the integral of `value * prod(f) * (s - w) / f` over `t` from 0 to 1. That
is Owen's multilinear extension, and the integrand is a polynomial.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._kernels.reference.predictor import goes_right
from jaxfit._kernels.tables import Splits


def shap_values(
    bins: Array,
    splits: Splits,
    children: Array,
    values: Array,
    weights: Array,
    rule: Array,
    counts: Array,
    *,
    n_bins: int,
    depth: int,
) -> Array:
    """The `(K, p, n)` SHAP values of `(rounds, K)` trees, for `(p, n)` bins."""
    n = bins.shape[1]

    def one_tree(tree: tuple[Splits, Array, Array, Array]) -> Array:
        splits, children, values, weights = tree
        edges = _branches(children, depth)
        is_edge, nodes = edges < children.size, jnp.minimum(edges // 2, len(children) - 1)
        below = jnp.zeros(children.size).at[edges].add(weights[:, None], mode="drop").reshape(-1, 2)
        totals = below.sum(axis=1, keepdims=True)
        shares = (below / jnp.where(totals > 0, totals, 1))[nodes, edges % 2]
        every_node = lax.broadcasted_iota(jnp.int32, (len(children), n), 0)
        turns = jax.vmap(lambda node: goes_right(bins, splits, node, n_bins))(every_node)
        fails = turns[nodes] != (edges % 2 == 1)[..., None]

        # A column's first split on a branch stands for all its splits there.
        features = splits.feature[nodes]
        is_same = (features[:, :, None] == features[:, None]) & is_edge[:, None]
        is_first = is_edge & (is_same.argmax(axis=2) == jnp.arange(depth)[None])
        is_merged = is_same & is_first[..., None]
        w = jnp.where(is_merged, shares[:, None], 1).prod(axis=2)[..., None]
        s = ~(is_merged[..., None] & fails[:, None]).any(axis=2)

        def add_point(sums: Array, point: Array) -> tuple[Array, None]:
            t, weight = point
            f = s * t + w * (1 - t)
            leaves = weight * values[:, None, None] * f.prod(axis=1, keepdims=True)
            return sums + leaves * jnp.where(s, (1 - w) / (t + w * (1 - t)), -1 / (1 - t)), None

        parts = lax.scan(add_point, jnp.zeros(s.shape), rule.T)[0]
        return jnp.zeros(bins.shape).at[features].add(parts)

    def add_round(index: Array, sums: Array) -> Array:
        trees = jax.tree.map(lambda field: field[index], (splits, children, values, weights))
        return sums + lax.map(one_tree, trees)

    return lax.fori_loop(0, counts[2], add_round, jnp.zeros((values.shape[1], *bins.shape)))


def _branches(children: Array, depth: int) -> Array:
    """The `(leaves, depth)` edges above each leaf of one tree, as places in `children.ravel()`.

    Past the root, and for a leaf that is not in use, the place is `children.size`.
    """
    m, flat, none = len(children), children.ravel(), children.size
    places = jnp.arange(none, dtype=jnp.int32)
    is_used = jnp.repeat(children[:, 0] != children[:, 1], 2)
    # The edge into each node, and then into each leaf.
    ends = jnp.where(is_used, jnp.where(flat < 0, m + ~flat, flat), 2 * m + 1)
    into = jnp.full(2 * m + 1, none, jnp.int32).at[ends].set(places, mode="drop")

    def climb(edges: Array, _: None) -> tuple[Array, Array]:
        return jnp.where(edges < none, into[edges // 2], none), edges

    return lax.scan(climb, into[m:], length=depth)[1].T
