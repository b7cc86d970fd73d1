"""Standard errors by cluster: the meat of the sandwich, and the degrees of freedom.

All vectors here are in a basis in which the Hessian is close to the identity. `H[g]` is the part of
cluster `g` in that Hessian.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._kernels import InverseGramFactor, dot, weighted_sum
from jaxfit._linear.design import Design
from jaxfit._linear.labels import Clusters, Factor
from jaxfit._linear.sparse import SparseColumns
from jaxfit._numerics import matrix_function

_MOST_CLUSTER_CELLS = 2**26
_MOST_CLUSTER_LEVERAGE = 0.9
_INVERSE_ROOT_SERIES = np.polynomial.Chebyshev.interpolate(
    lambda leverage: (1 - leverage) ** -0.5, 12, [0, _MOST_CLUSTER_LEVERAGE]
).coef
"""The Chebyshev series of `(1 - h) ** -0.5`. It is right to four digits up to
`_MOST_CLUSTER_LEVERAGE`, and beyond that it falls short and stays finite."""
_LEAST_CLUSTER_SHARE = 0.01
"""A cluster with less than this share of an estimate's variance cannot spoil its error."""
_N_LEADING_CLUSTERS = 32
"""The degrees of freedom allow for the correlations among this many clusters, those with the
largest shares. The others' would change an interval by under 1%."""


class Parts(NamedTuple):
    """Products with the Hessian `H[g]` of each cluster `g`."""

    times: Callable[[Array], Array]
    """From an `(n_slots, k)` vector for each cluster to its product with `H[g]`."""
    along: Callable[[Array], tuple[Array, Callable[[Array], Array]]]
    """From one vector `c` to each `c'H[g]c`, and a function that gives `H[g]c` for some `g`."""


class ClusterHessians(NamedTuple):
    """The Hessian of a fit, in the parts that the clusters contribute."""

    design: Design
    root: Array
    """`(k, k)`, from the basis to the design's coefficients."""
    bread: Array
    """`(k, k)`, the inverse of the whole Hessian."""
    parts: Callable[[Factor], Parts] | None
    """None serves CR1 alone, which then cannot tell if a cluster's noise is absorbed."""

    @classmethod
    def of_rows(cls, design: Design, hessians: Array, basis: InverseGramFactor) -> Self:
        """For a loss of one output, whose rows have these `(n,)` second derivatives."""
        hessians = jnp.maximum(hessians, 0)
        return cls(
            design=design,
            root=basis.root,
            bread=design.inverse_gram(hessians, basis),
            parts=functools.partial(_parts, design, design.weights * hessians, basis.root),
        )


def _parts(design: Design, weights: Array, root: Array, clusters: Factor) -> Parts:
    """The parts of a Hessian in which the rows have these `(n,)` weighted curvatures."""
    columns, (k, n) = design.columns, design.columns.shape
    if not isinstance(columns, SparseColumns) and clusters.n_slots * k <= n:
        return _as_matrices(dot(root.T, columns), weights, clusters)

    def times(vectors: Array) -> Array:
        if isinstance(columns, SparseColumns):
            fitted = columns.cluster_products(dot(vectors, root.T), clusters.codes)
            return dot(sum_rows_by_cluster(design, clusters, weights * fitted), root)
        turned = design._replace(columns=dot(root.T, columns))
        fitted = (turned.dense_columns * vectors.T[:, clusters.codes]).sum(axis=0)
        return sum_rows_by_cluster(turned, clusters, weights * fitted)

    def along(vector: Array) -> tuple[Array, Callable[[Array], Array]]:
        coef = dot(root, vector)
        sums = sum_rows_by_cluster(design, clusters, weights * design.fitted(coef))
        return dot(sums, coef), lambda chosen: dot(sums[chosen], root)

    return Parts(times=times, along=along)


def _as_matrices(columns: Array, weights: Array, clusters: Factor) -> Parts:
    """`_parts` where the matrices take no more room than the table. They spare a dozen passes."""
    k = len(columns)

    @jax.checkpoint
    def entry(pair: tuple[Array, Array]) -> Array:
        return clusters.sums(weights * columns[pair[0]] * columns[pair[1]])

    pairs, places = np.triu_indices(k), np.zeros((k, k), np.int32)
    places[pairs] = places.T[pairs] = np.arange(len(pairs[0]))
    matrices = lax.map(entry, pairs)[places]

    def along(vector: Array) -> tuple[Array, Callable[[Array], Array]]:
        images = (matrices * vector[:, None, None]).sum(axis=0)
        return dot(vector, images), lambda chosen: images[:, chosen].T

    return Parts(times=lambda vectors: (matrices * vectors.T[:, None]).sum(axis=0).T, along=along)


def by_cluster(
    clusters: Clusters,
    gradients: Sequence[Array],
    hessians: ClusterHessians,
    directions: Array,
    rank: Array,
    is_cr2: bool,
) -> tuple[Array, Array, Array]:
    """The meat of CR1 or CR2.

    With two ways of clustering it is the sum of their meats less that of their intersection
    (Cameron, Gelbach and Miller, 2011). The way with fewer clusters sets CR1's correction.

    Args:
        gradients: for each of `clusters`, the `(n_slots, k)` sums of its rows' weighted gradients
            for the design's coefficients.
        directions: `(k, k)`, with a row for each of the user's coefficients.
        rank: the number of coefficients for which CR1 corrects.

    Returns:
        The `(k, k)` meat, the number of clusters of each way, and the `(k,)` degrees of freedom of
        the errors of the user's coefficients.
    """
    design, bread = hessians.design, hessians.bread
    parts = [hessians.parts and hessians.parts(way) for way in clusters]
    n_rows = weighted_sum(1, design.counts)
    n_clusters = jnp.stack([(way.sums(design.counts) > 0).sum() for way in clusters[:2]])
    n_clusters = n_clusters.astype(bread.dtype)
    fewest, meats = n_clusters.min(), []
    for of_way, parts_of_way in zip(gradients, parts, strict=True):
        sums = dot(of_way, hessians.root)
        sums = _cr2_adjusted(sums, parts_of_way, bread) if is_cr2 and parts_of_way else sums
        meats.append(dot(sums.T, sums))
    meat = meats[0] if len(meats) == 1 else _made_definite(meats[0] + meats[1] - meats[2])
    if not is_cr2:
        meat *= fewest / (fewest - 1) * (n_rows - 1) / (n_rows - rank)
    has_missing_label = sum(design.sum(jnp.less(way.codes, 0)) for way in clusters) > 0
    dofs = [
        _degrees_of_freedom(parts_of_way, bread, directions)
        for parts_of_way in parts[:2]
        if parts_of_way
    ]
    least = functools.reduce(jnp.fmin, dofs, fewest - 1)
    error_dofs = least if is_cr2 else jnp.where(least == 0, 0, fewest - 1)
    return jnp.where(has_missing_label, jnp.nan, meat), n_clusters, error_dofs


def _made_definite(meat: Array) -> Array:
    """A difference of meats can have negative eigenvalues. Their sizes stand for them.

    To set them to zero would claim that some combination of the coefficients has no error.
    """
    return matrix_function(jnp.abs, meat)


def _degrees_of_freedom(parts: Parts, bread: Array, directions: Array) -> Array:
    """Bell and McCaffrey's (2002) degrees of freedom along each of the `(k, k)` directions.

    Let the unit vector `c` give a coefficient. The share of cluster `g` in its variance is
    `d[g] = c'H[g]c`, and its leverage along `c` is `h[g] = |H[g]c|**2 / d[g]`. With
    `p[g] = H[g]c / sqrt(1 - h[g])`,

        1 / dof = sum(d[g]**2) + sum over g != f of (p[g]'p[f])**2.

    The exact `p[g]` has `(I - H[g])**-0.5` in place of the square root. That would take a dozen
    times as long, and changes `dof` by a few percent.

    Where `h[g]` is near 1, the fit absorbs the noise of that cluster, and no residual shows it. The
    coefficient then gets 0 degrees of freedom, and so no error. One that the rows do not determine
    gets NaN.
    """
    bread, directions = lax.stop_gradient((bread, directions))

    def dof_of(gradient: Array) -> Array:
        gradient = gradient / jnp.abs(gradient).max()
        unit = dot(bread, gradient) / jnp.sqrt(dot(gradient, dot(bread, gradient)))
        shares, images_of = parts.along(unit)
        shares = lax.stop_gradient(shares)
        # On a CPU, XLA would sort all the shares to find the largest few in float64.
        _, leading = lax.top_k(shares.astype(jnp.float32), min(len(shares), _N_LEADING_CLUSTERS))
        leading_shares, images = shares[leading], lax.stop_gradient(images_of(leading))
        products = dot(images, dot(bread, images.T))
        leverage = jnp.diag(products) / jnp.where(leading_shares > 0, leading_shares, 1)
        is_absorbed = (leverage > _MOST_CLUSTER_LEVERAGE) & (leading_shares > _LEAST_CLUSTER_SHARE)
        rest = 1 - jnp.minimum(leverage, _MOST_CLUSTER_LEVERAGE)
        pairs = jnp.square(products) / jnp.outer(rest, rest)
        dof = 1 / (jnp.square(shares).sum() + 2 * jnp.triu(pairs, 1).sum())
        return jnp.where(is_absorbed.any(), 0, dof)

    return lax.stop_gradient(lax.map(dof_of, directions))


def _cr2_adjusted(sums: Array, parts: Parts, bread: Array) -> Array:
    """Bell and McCaffrey's (2002) `(I - H)**-0.5 @ sums`, where `H` is each cluster's leverage.

    The power is a Chebyshev series in `H`, which Clenshaw's recurrence evaluates by products alone.
    """

    def times_leverage(vectors: Array) -> Array:
        """The product with `H`, after its range is mapped onto the series' own, [-1, 1]."""
        return 2 / _MOST_CLUSTER_LEVERAGE * parts.times(dot(vectors, bread)) - vectors

    def clenshaw(carry: tuple[Array, Array], term: Array) -> tuple[tuple[Array, Array], None]:
        last, before = carry
        return (term * sums + 2 * times_leverage(last) - before, last), None

    terms = jnp.asarray(_INVERSE_ROOT_SERIES, sums.dtype)
    last, before = lax.scan(clenshaw, (terms[-1] * sums, 0 * sums), terms[-2:0:-1])[0]
    return terms[0] * sums + times_leverage(last) - before


def sum_rows_by_cluster(design: Design, clusters: Factor, factors: Array) -> Array:
    """The `(n_slots, k)` sums of the design's rows, each times its entry of `factors`."""
    if not isinstance(design.columns, SparseColumns):
        return lax.map(lambda column: clusters.sums(column * factors), design.columns).T
    k, n_entries = len(design.ridge), design.columns.by_row.values.size
    if clusters.n_slots * k > max(_MOST_CLUSTER_CELLS, n_entries):
        raise ValueError(
            f"Errors by cluster need a dense table of about {clusters.n_slots:,} clusters by "
            f"{k:,} coefficients, which is far larger than the sparse X. Use coarser "
            "clusters, or pass X.toarray()."
        )
    return design.columns.cluster_sums(factors, clusters.codes, clusters.n_slots)
