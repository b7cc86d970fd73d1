"""Labels of rows, turned into integer codes: groups, clusters, and the levels of fixed effects.

A label may be a number, text or a date. Compiled code sees only its position among the sorted
distinct labels.
"""

from collections.abc import Hashable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._data import spelling
from jaxfit._data.arrays import as_vector, n_rows
from jaxfit._data.frames import label_columns
from jaxfit._data.precision import Data
from jaxfit._data.rows import padded_size
from jaxfit._kernels.rows import total
from jaxfit._parallel.devices import is_spread
from jaxfit._parallel.hosts import local_span, pooled, row_holders
from jaxfit._parallel.pytree import Pytree, is_traced, static


class Labels:
    """The sorted distinct labels of a grouped fit, or of a set of fixed effects.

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
        wanted, row_codes = distinct_labels(groups, n_rows)
        fitted = self.values if is_traced(fit_codes) else self.values[np.asarray(fit_codes)]
        if len(set(fitted.tolist())) < len(fitted):
            raise ValueError("This LinearFit holds several fits for one group. Keep one of each.")
        positions = positions_among(wanted, fitted)
        if (positions < 0).any():
            unknown = wanted[positions < 0]
            raise ValueError(f"groups holds labels that were not fitted: {unknown[:5]}.")
        if is_traced(fit_codes):
            n_fits = len(fit_codes)
            fit_of_code = jnp.full(len(fitted), n_fits).at[fit_codes].set(jnp.arange(n_fits))
            return fit_of_code[positions[row_codes]]
        return positions[row_codes]


def positions_among(wanted: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The position of each `wanted` label among the `known`, however it is spelled, or -1."""
    if wanted.dtype.kind == known.dtype.kind == "M":
        # `tolist` gives dates or integers, depending on the unit.
        unit = np.promote_types(wanted.dtype, known.dtype)
        wanted, known = wanted.astype(unit), known.astype(unit)
    return spelling.matched(wanted.tolist(), {label: i for i, label in enumerate(known.tolist())})


def encode_labels(
    labels: object, n_rows: int, name: str = "groups"
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct labels, and each row's `(n,)` position among them."""
    spellings, row_codes = distinct_labels(labels, n_rows, name)
    distinct, code_of_spelling = spelling.merged(spellings, name)
    return distinct, row_codes if len(distinct) == len(spellings) else code_of_spelling[row_codes]


def distinct_labels(
    labels: object, n_rows: int, name: str = "groups"
) -> tuple[np.ndarray, np.ndarray]:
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
        values, row_codes = _unique(array.ravel())
        is_complete = bool((values == values).all()) and None not in values.tolist()
    except TypeError:
        is_complete = False
    if not is_complete:
        raise ValueError(
            f"{name} must hold labels of one kind, with none missing. Drop the rows that have no "
            "label, or give them one."
        )
    return values, row_codes


def _unique(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with the inverse. To sort a million labels would take longer than their fit."""
    if labels.dtype.kind in "OU":
        listed = labels.tolist()
        distinct = sorted(dict.fromkeys(listed))
        code_of = {label: code for code, label in enumerate(distinct)}
        codes = np.fromiter(map(code_of.__getitem__, listed), np.int32, len(listed))
        return np.fromiter(distinct, labels.dtype, len(distinct)), codes
    if labels.dtype.kind == "i" and len(labels):
        least = int(labels.min())
        if int(labels.max()) - least < 4 * len(labels):
            steps = np.subtract(labels, least, dtype=np.intp)
            occurs = np.bincount(steps) > 0
            codes = (occurs.cumsum(dtype=np.int32) - 1).take(steps)
            return (np.flatnonzero(occurs) + least).astype(labels.dtype), codes
    return np.unique(labels, return_inverse=True)


class Factor(Pytree):
    """One column of labels, as compiled code takes it."""

    codes: Data
    """`(n,)`, each row's level as an integer below `n_slots`. A traced NaN label becomes -1."""
    n_slots: int = static()
    """At least the number of levels. It is padded, so that similar counts share a program."""

    def renumbered(self) -> Self:
        """The same levels with codes below `n`, where the codes so far may be any numbers."""
        n = len(self.codes)
        codes = jnp.unique(self.codes, return_inverse=True, size=n)[1].astype(jnp.int32)
        return type(self)(codes=jnp.where(jnp.isnan(self.codes), -1, codes), n_slots=n)

    def crossed_with(self, other: Self) -> Self:
        """The factor that has a level for each pair of this one's level and the `other`'s."""
        if isinstance(self.codes, np.ndarray) and isinstance(other.codes, np.ndarray):
            pairs = self.codes.astype(np.int64) * other.n_slots + other.codes
            distinct, codes = _encode_in_all_processes(pairs, len(pairs), "clusters")
            return type(self)(codes=codes, n_slots=padded_size(len(distinct)))
        both, n = jnp.stack([self.codes, other.codes], axis=1), len(self.codes)
        inverse = jnp.unique(both, axis=0, return_inverse=True, size=n)[1]
        return type(self)(codes=inverse.reshape(n).astype(jnp.int32), n_slots=n)

    def sums(self, values: Array) -> Array:
        """Add up `(n, ...)` values by level, to shape `(n_slots, ...)`."""
        return total(jax.ops.segment_sum(values, self.codes, self.n_slots))


class LabelledFactor(NamedTuple):
    """A `Factor`, with the name of its column and the labels that its codes stand for."""

    factor: Factor
    name: Hashable
    labels: Labels | Array
    """If they are traced, they are `(n_slots,)` and sorted, and the last fills the spare slots."""


def read_factors(
    labels: object, argument: str, rows_of: tuple[str, Data], weights: Data
) -> list[LabelledFactor]:
    """Read an `argument` of one or more columns: labels of any kind, or numbers if traced.

    `rows_of` is the name and the value of the argument that sets the number of rows.
    """
    n, factors = n_rows(rows_of[1]), []
    columns = label_columns(labels, n)
    for name, column in columns.items():
        holder = argument if len(columns) == 1 else f"{argument}[{name!r}]"
        if is_traced(column) or not getattr(column, "is_fully_addressable", True):
            values = as_vector(column, holder, rows_of)
            distinct = jnp.unique(values, size=n, fill_value=jnp.nanmax(values))
            factor = Factor(codes=values, n_slots=0).renumbered()
            factors.append(LabelledFactor(factor=factor, name=name, labels=distinct))
        else:
            known, codes = _encode_in_all_processes(_fill_absent_rows(column, weights), n, holder)
            factor = Factor(codes=codes, n_slots=padded_size(len(known)))
            factors.append(LabelledFactor(factor=factor, name=name, labels=Labels(known)))
    return factors


Clusters = tuple[Factor, ...]
"""Sets of rows whose errors may depend on one another, such as the pupils of one school. This holds
one factor, or for two ways of clustering three: the two, and their intersection."""


def as_clusters(labels: object, rows_of: tuple[str, Data], weights: Data) -> Clusters | None:
    """Read the argument `clusters`. The other arguments are those of `read_factors`."""
    if labels is None:
        return None
    ways = read_factors(labels, "clusters", rows_of, weights)
    if len(ways) not in (1, 2):
        raise ValueError(f"clusters takes one or two columns of labels, not {len(ways)}.")
    for way in ways:
        if isinstance(way.labels, Labels) and len(way.labels.values) == 1:
            raise ValueError(
                f"clusters puts every row in the one cluster {way.labels.values.tolist()[0]!r}, "
                "which leaves no others to compare it with. Use finer clusters, or leave them out."
            )
    factors = tuple(way.factor for way in ways)
    return factors if len(ways) == 1 else (*factors, factors[0].crossed_with(factors[1]))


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


def _encode_in_all_processes(
    labels: object, n_rows: int, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels of all processes, and this process's int32 positions among them."""
    distinct, codes = encode_labels(labels, n_rows, name)
    if row_holders() is None:
        return distinct, codes.astype(np.int32, copy=False)
    first, n_labels = local_span(len(distinct))
    parts = [part for part in pooled(distinct) if len(part)]
    if len({part.dtype.kind for part in parts}) > 1:
        # NumPy would turn one process's numbers into text like another's.
        parts = [part.astype(object) for part in parts]
    merged, merged_codes = encode_labels(np.concatenate(parts), n_labels, name)
    return merged, merged_codes[first + codes].astype(np.int32)
