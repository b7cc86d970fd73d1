"""Labels of rows, turned into integer codes: the groups of `fit_groups`, and clusters.

A label may be a number, text or a date. Compiled code sees only its position among the sorted
distinct labels.
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._data import spelling
from jaxfit._data.arrays import as_vector, n_rows
from jaxfit._data.precision import Data
from jaxfit._data.rows import padded_size
from jaxfit._kernels.rows import total
from jaxfit._parallel.devices import is_spread
from jaxfit._parallel.hosts import local_span, pooled, row_holders
from jaxfit._parallel.pytree import Pytree, is_traced, static


class Labels:
    """The sorted distinct labels of a grouped fit.

    They are a static field of the model and stay on the host, where text and 64-bit numbers are
    safe.
    """

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.values.flags.writeable = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and np.array_equal(self.values, other.values)

    def __hash__(self) -> int:
        return len(self.values)

    def find(self, groups: object, n_rows: int, fit_codes: Array) -> Data:
        """For each of the `(n,)` labels `groups`, the position in a batch of the fit that has it.

        Fit `i` of the batch has the label `values[fit_codes[i]]`. A label that no fit has raises
        an error, or if `fit_codes` is traced, gets a position past the end of the batch.
        """
        wanted, row_codes = _unique(groups, n_rows)
        fitted = self.values if is_traced(fit_codes) else self.values[np.asarray(fit_codes)]
        if wanted.dtype.kind == fitted.dtype.kind == "M":
            # `tolist` gives dates or integers, depending on the unit.
            unit = np.promote_types(wanted.dtype, fitted.dtype)
            wanted, fitted = wanted.astype(unit), fitted.astype(unit)
        position_of = {label: i for i, label in enumerate(fitted.tolist())}
        if len(position_of) < len(fitted):
            raise ValueError("This LinearFit holds several fits for one group. Keep one of each.")
        positions = spelling.matched(wanted.tolist(), position_of)
        if (positions < 0).any():
            unknown = wanted[positions < 0]
            raise ValueError(f"groups holds labels that were not fitted: {unknown[:5]}.")
        if is_traced(fit_codes):
            n_fits = len(fit_codes)
            fit_of_code = jnp.full(len(fitted), n_fits).at[fit_codes].set(jnp.arange(n_fits))
            return fit_of_code[positions[row_codes]]
        return positions[row_codes]


def encode_labels(
    labels: object, n_rows: int, name: str = "groups"
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct labels, and each row's `(n,)` position among them."""
    spellings, row_codes = _unique(labels, n_rows, name)
    distinct, code_of_spelling = spelling.merged(spellings, name)
    return distinct, code_of_spelling[row_codes]


def _unique(labels: object, n_rows: int, name: str = "groups") -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with the inverse, after checking that every row has one label."""
    if is_traced(labels):
        raise TypeError("groups decides the shape of the result, so it cannot be traced.")
    array = np.asarray(labels)
    if array.dtype.kind == "U" and isinstance(labels, list | tuple):
        # NumPy would turn a NaN or a number among the text into more text.
        array = np.asarray(labels, object)
    if array.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} must have one label for each of {n_rows} rows, not {array.shape}."
        )
    try:
        values, row_codes = np.unique(array.ravel(), return_inverse=True)
        is_complete = bool((values == values).all()) and None not in values.tolist()
    except TypeError:
        is_complete = False
    if not is_complete:
        raise ValueError(
            f"{name} must hold labels of one kind, with none missing. Drop the rows that have no "
            "label, or give them one."
        )
    return values, row_codes


class Clusters(Pytree):
    """Sets of rows whose errors may depend on one another, such as the pupils of one school."""

    codes: Data
    """`(n,)`, each row's cluster as an integer below `n_slots`. A traced NaN label becomes -1."""
    n_slots: int = static()
    """At least the number of clusters. It is padded, so that similar counts share a program."""

    def renumbered(self) -> Self:
        """The same clusters with codes below `n`, where the codes so far may be any numbers."""
        n = len(self.codes)
        codes = jnp.unique(self.codes, return_inverse=True, size=n)[1]
        return type(self)(codes=jnp.where(jnp.isnan(self.codes), -1, codes), n_slots=n)

    def sums(self, values: Array) -> Array:
        """Add up `(n, ...)` values by cluster, to shape `(n_slots, ...)`."""
        return total(jax.ops.segment_sum(values, self.codes, self.n_slots))


def as_clusters(labels: object, rows_of: tuple[str, Data], weights: Data) -> Clusters | None:
    """Read the argument `clusters`: labels of any kind, or numbers if they are traced.

    `rows_of` is the name and the value of the argument that sets the number of rows.
    """
    if labels is None:
        return None
    if is_traced(labels) or not getattr(labels, "is_fully_addressable", True):
        return Clusters(codes=as_vector(labels, "clusters", rows_of), n_slots=0).renumbered()
    labels = _fill_absent_rows(labels, weights)
    distinct, codes = encode_labels(labels, n_rows(rows_of[1]), "clusters")
    if row_holders() is not None:
        distinct, codes = _merge_across_processes(distinct, codes)
    if len(distinct) == 1:
        raise ValueError(
            f"clusters puts every row in the one cluster {distinct.tolist()[0]!r}, which "
            "leaves no others to compare it with. Use finer clusters, or leave them out."
        )
    return Clusters(codes=codes.astype(np.int32), n_slots=padded_size(len(distinct)))


def _fill_absent_rows(labels: object, weights: Data) -> object:
    """Give each row of weight zero the label of a row that counts, since it may have none."""
    if is_traced(weights) or is_spread(weights):
        return labels
    is_absent = np.asarray(weights) == 0
    if not is_absent.any():
        return labels
    filled = np.array(labels, object if isinstance(labels, list | tuple) else None)
    if filled.shape != is_absent.shape:
        return labels
    filled[is_absent] = filled[is_absent.argmin()]
    return filled


def _merge_across_processes(
    distinct: np.ndarray, codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels of all processes, and this process's `codes` as positions among them."""
    first, n_labels = local_span(len(distinct))
    parts = [part for part in pooled(distinct) if len(part)]
    if len({part.dtype.kind for part in parts}) > 1:
        # NumPy would turn one process's numbers into text like another's.
        parts = [part.astype(object) for part in parts]
    merged, merged_codes = encode_labels(np.concatenate(parts), n_labels, "clusters")
    return merged, merged_codes[first + codes]
