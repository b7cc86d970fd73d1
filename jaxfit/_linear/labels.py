"""The labels that say which group each row belongs to."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._data import spelling
from jaxfit._data.arrays import as_vector, n_rows
from jaxfit._data.precision import Data
from jaxfit._data.rows import padded_size
from jaxfit._kernels import Metric, dot, weighted_sum
from jaxfit._kernels.rows import total
from jaxfit._linear.design import Design
from jaxfit._parallel.devices import is_spread
from jaxfit._parallel.hosts import holders, own_span, pooled
from jaxfit._parallel.pytree import Pytree, is_traced, static


class Labels:
    """Distinct labels, sorted. They stay on the host, where text and 64-bit numbers are safe."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.values.flags.writeable = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and np.array_equal(self.values, other.values)

    def __hash__(self) -> int:
        return len(self.values)

    def find(self, groups: Any, n_rows: int, held: Array) -> Data:
        """Which fit has each row's label, shape `(n,)`, where fit `i` has label `held[i]`.

        If `held` is traced, a label that it lacks gets a position past its end.
        """
        given, index = _as_typed(groups, n_rows)
        values = self.values if is_traced(held) else self.values[np.asarray(held)]
        if given.dtype.kind == values.dtype.kind == "M":
            # `tolist` gives dates or integers, depending on the unit.
            unit = np.promote_types(given.dtype, values.dtype)
            given, values = given.astype(unit), values.astype(unit)
        positions = {label: i for i, label in enumerate(values.tolist())}
        if len(positions) < len(values):
            raise ValueError("This LinearFit holds several fits for one group. Keep one of each.")
        found = spelling.matched(given.tolist(), positions)
        if (found < 0).any():
            raise ValueError(f"groups holds labels that were not fitted: {given[found < 0][:5]}.")
        if is_traced(held):
            places = jnp.full(len(values), len(held)).at[held].set(jnp.arange(len(held)))
            return places[found[index]]
        return found[index]


def distinct(groups: Any, n_rows: int, name: str = "groups") -> tuple[np.ndarray, np.ndarray]:
    """The sorted labels in `groups`, and each row's position among them."""
    typed, index = _as_typed(groups, n_rows, name)
    values, places = spelling.merged(typed, name)
    return values, places[index]


def _as_typed(groups: Any, n_rows: int, name: str = "groups") -> tuple[np.ndarray, np.ndarray]:
    if is_traced(groups):
        raise TypeError("groups decides the shape of the result, so it cannot be traced.")
    labels = np.asarray(groups)
    if labels.dtype.kind == "U" and isinstance(groups, list | tuple):
        # NumPy would turn a NaN or a number among the text into more text.
        labels = np.asarray(groups, object)
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} must have one label for each of {n_rows} rows, not {labels.shape}."
        )
    try:
        values, index = np.unique(labels.ravel(), return_inverse=True)
        complete = bool((values == values).all()) and None not in values.tolist()
    except TypeError:
        complete = False
    if not complete:
        raise ValueError(
            f"{name} must hold labels of one kind, with none missing. Drop the rows that have no "
            "label, or give them one."
        )
    return values, index


_MOST_CELLS = 2**26
_MOST_LEVERAGE = 0.9
_INVERSE_ROOT = np.polynomial.Chebyshev.interpolate(
    lambda leverage: (1 - leverage) ** -0.5, 12, [0, _MOST_LEVERAGE]
).coef
"""Right to four digits up to `_MOST_LEVERAGE`. Beyond it, it falls short and stays finite."""


class Clusters(Pytree):
    """Each row's `(n,)` cluster, as a number below `n_slots`, or -1 for a missing traced one."""

    codes: Data
    n_slots: int = static()

    def renumbered(self) -> Self:
        """With any numbers as codes replaced by ones below `n`."""
        n = len(self.codes)
        codes = jnp.unique(self.codes, return_inverse=True, size=n)[1]
        return type(self)(jnp.where(jnp.isnan(self.codes), -1, codes), n)

    def sums(self, values: Array) -> Array:
        """The `(n_slots, ...)` sums of `(n, ...)` values."""
        return total(jax.ops.segment_sum(values, self.codes, self.n_slots))

    def row_sums(self, design: Design, factors: Array) -> Array:
        """The `(n_slots, k)` sums of the design's rows, each times its factor."""
        if not design.is_sparse:
            return self.sums((design.columns * factors[None]).T)
        k, n_entries = len(design.ridge), design.columns.by_row.values.size
        if self.n_slots * k > max(_MOST_CELLS, n_entries):
            raise ValueError(
                f"Errors by cluster need a dense table of about {self.n_slots:,} clusters by "
                f"{k:,} coefficients, which is far larger than the sparse X. Use coarser "
                "clusters, or pass X.toarray()."
            )
        return design.columns.cluster_sums(factors, self.codes, self.n_slots)

    def filling(
        self, design: Design, scores: Array, hessian: Array, metric: Metric, is_cr2: bool
    ) -> tuple[Array, Array]:
        """The sandwich's filling in the basis `metric.root`, and its degrees of freedom.

        `scores` are the clusters' `(n_slots, k)` weighted gradients.
        """
        sums, n = dot(scores, metric.root), weighted_sum(1, design.counts)
        count = (self.sums(design.weights) > 0).sum().astype(sums.dtype)
        if is_cr2:
            sums = self._corrected(sums, design, jnp.maximum(hessian, 0), metric)
        factor = 1 if is_cr2 else count / (count - 1) * (n - 1) / (n - metric.rank)
        factor *= jnp.where(design.sum(jnp.less(self.codes, 0)) > 0, jnp.nan, 1)
        return factor * dot(sums.T, sums), count - 1

    def _corrected(self, sums: Array, design: Design, hessian: Array, metric: Metric) -> Array:
        """Bell and McCaffrey's (2002) `(I - H)**-0.5 @ sums`, for each cluster's leverage `H`.

        As a polynomial in `H`, by Clenshaw's rule, it needs no matrix for each cluster.
        """
        root, bread = metric.root, design.inverse_gram(hessian, metric)
        rows: Any = None if design.is_sparse else dot(design.columns.T, root)

        def through_rows(vectors: Array) -> Array:
            if design.is_sparse:
                along = design.columns.cluster_products(dot(vectors, root.T), self.codes)
                return dot(self.row_sums(design, along * design.weights * hessian), root)
            along = (rows * vectors[self.codes]).sum(axis=1) * design.weights * hessian
            return self.sums(rows * along[:, None])

        def mapped(vectors: Array) -> Array:
            return 2 / _MOST_LEVERAGE * through_rows(dot(vectors, bread)) - vectors

        def step(pair: tuple[Array, Array], term: Array) -> tuple[tuple[Array, Array], None]:
            return (term * sums + 2 * mapped(pair[0]) - pair[1], pair[0]), None

        terms = jnp.asarray(_INVERSE_ROOT, sums.dtype)
        first, second = lax.scan(step, (terms[-1] * sums, 0 * sums), terms[-2:0:-1])[0]
        return terms[0] * sums + mapped(first) - second


def as_clusters(given: Any, rows_of: tuple[str, Data], weights: Data) -> Clusters | None:
    """The argument `clusters`: labels of any kind, or numbers if they are traced."""
    if given is None:
        return None
    if is_traced(given) or not getattr(given, "is_fully_addressable", True):
        return Clusters(as_vector(given, "clusters", rows_of), 0).renumbered()
    is_known = not (is_traced(weights) or is_spread(weights))
    is_absent = np.asarray(weights) == 0 if is_known else np.zeros(1, bool)
    if is_absent.any() and np.shape(given) == is_absent.shape:
        # A row without weight may lack its label too.
        given = np.array(given, object if isinstance(given, list | tuple) else None)
        given[is_absent] = given[is_absent.argmin()]
    names, codes = distinct(given, n_rows(rows_of[1]), "clusters")
    if holders() is not None:
        (first, n), every = own_span(len(names)), [own for own in pooled(names) if len(own)]
        if len({own.dtype.kind for own in every}) > 1:
            # NumPy would turn one process's numbers into text like another's.
            every = [own.astype(object) for own in every]
        names, places = distinct(np.concatenate(every), n, "clusters")
        codes = places[first + codes]
    if len(names) == 1:
        raise ValueError(
            f"clusters puts every row in the one cluster {names.tolist()[0]!r}, which "
            "leaves no others to compare it with. Use finer clusters, or leave them out."
        )
    return Clusters(codes.astype(np.int32), padded_size(len(names)))
