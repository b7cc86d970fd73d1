"""Fixed effects as a fitted model holds them, and the look-up of new rows' labels among them."""

import contextlib
import numbers
from collections.abc import Hashable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._data import spelling
from jaxfit._data.frames import is_frame, label_columns
from jaxfit._data.precision import Data
from jaxfit._linear.labels import Labels, distinct_labels, positions_among
from jaxfit._parallel.mesh import row_by_row
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import Pytree, is_traced, static
from jaxfit._status import describe

_FEW_LABELS = 16
"""New labels are found by bisection if there are this many times as many fitted ones."""


class FixedEffects(Pytree):
    """The effects of the `L` levels of one absorbed column, as `LinearFit.effects` gives them.

    Their weighted mean over the fitted rows is zero, so the average level has the effect 0.

    Attributes:
        values: `(L,)`, or `(K, L)` for `K` outputs, in the units of the raw predictions.
        counts: `(L,)`, how many rows each level had.
        name: the column's name, or its position among the columns of `absorb`.
    """

    values: Array
    counts: Array
    """A level without rows has the effect 0, and counts as unseen."""
    _traced_labels: Array | None
    """If the fit's labels were traced, those: sorted, with the last one repeated to length `L`."""
    _labels: Labels | None = static()
    """The `L` labels otherwise."""
    name: Hashable = static()

    @property
    def labels(self) -> Data:
        """The `(L,)` sorted labels: entry `i` names `values[..., i]`."""
        if self._labels is not None:
            return self._labels.values
        assert self._traced_labels is not None
        return self._traced_labels

    def __repr__(self) -> str:
        return describe("FixedEffects", values=self.values).replace("(", f"({self.name!r}, ", 1)

    def _without_spare_levels(self) -> Self:
        """Traced labels get a level for each row. Drop the empty ones once they can be seen."""
        if self._labels is not None or is_traced(self) or self.counts.ndim > 1:
            return self
        is_used = np.asarray(self.counts) > 0
        return jax.tree.map(lambda array: jax.device_put(np.asarray(array)[..., is_used]), self)

    def _of_rows(self, column: Any, n_rows: int, holder: str) -> Data:
        """The `(n,)` or `(n, K)` effects of these labels, of the argument named `holder`."""
        is_hidden = is_traced(column) or not getattr(column, "is_fully_addressable", True)
        if hasattr(column, "factorize") and len(column) == n_rows and not is_traced(self):
            # pandas numbers its own text and categories several times as fast.
            by_row, column = column.factorize(use_na_sentinel=False)
            return self._of_rows(np.asarray(column), len(column), holder)[by_row]
        column = column if isinstance(column, Array) else _as_array(column)
        if not column.ndim:
            column = (jnp if is_traced(column) else np).broadcast_to(column, (n_rows,))
        if column.shape not in ((n_rows,), (n_rows, 1)):
            raise ValueError(
                f"{holder} must have one label for each of {n_rows} rows, not {column.shape}."
            )
        if is_hidden or is_traced(self._traced_labels):
            of_rows, of_levels = _as_comparable(column.reshape(n_rows), self.labels, holder)
            return row_by_row(_look_up, (of_levels, self.values), of_rows)
        wanted, row_codes = _distinct(np.asarray(column).ravel())
        known = np.asarray(self.labels).reshape(-1, self.counts.shape[-1])[0]
        counts = self.counts
        is_seen = np.ones(len(known), bool) if is_traced(counts) else np.asarray(counts) > 0
        seen = np.flatnonzero(is_seen.reshape(-1, len(known)).any(axis=0))
        # An unseen label gets the position of a zero that is appended to the effects.
        positions = np.append(seen, len(known))[_positions(wanted, known[seen], holder)]
        if (is_new := positions == len(known)).any():
            spelling.warn_about_new_levels(holder, wanted[is_new][:5].tolist())
        xp = jnp if is_traced(self.values) else np
        values = xp.asarray(self.values).T
        return xp.concatenate([values, xp.zeros_like(values[:1])])[positions][row_codes]


class Absorbed(Pytree):
    """All that `absorb` adds to a linear model."""

    effects: tuple[FixedEffects, ...]
    rank: Array
    """How many of the effects are independent, the intercept among them."""
    n_singletons: Array
    """How many rows an effect of their own fits exactly. They say nothing of the coefficients."""
    n_separated: Array
    """How many rows lie in a level whose best effect is infinite, such as one whose counts are all
    zero. They say nothing of the coefficients either."""
    takes_column: Array
    """`(p,)` flags for the columns of `X` that are a sum of effects, and have the coefficient 0."""

    def of_rows(self, absorb: object, n_rows: int) -> Data:
        """The sum of each row's effects, `(n,)` or `(n, K)`, for a prediction's `absorb`."""
        names = [column.name for column in self.effects]
        if absorb is None:
            raise ValueError(
                f"This model was fitted with absorb, so it needs each row's labels for "
                f"{_in_words(names)}: pass absorb=. For the prediction at the average level, use "
                "X @ coef.T + intercept."
            )
        parts = []
        for effects, column in zip(self.effects, _columns_for(names, absorb, n_rows), strict=True):
            holder = "absorb" if names == [0] else f"absorb[{effects.name!r}]"
            parts.append(effects._of_rows(column, n_rows, holder))
        return sum(parts[1:], parts[0])


def _are_named(names: list[Hashable]) -> bool:
    return names != list(range(len(names)))


def _in_words(names: list[Hashable]) -> str:
    return str(names) if _are_named(names) else f"{len(names)} column{'s' * (len(names) > 1)}"


def _columns_for(names: list[Hashable], absorb: object, n_rows: int) -> list[Any]:
    """The columns of `absorb` for the effects with these `names`: by name, or else in order."""
    columns = label_columns(absorb, n_rows)
    absent = [name for name in names if name not in columns]
    if _are_named(names) and _are_named(list(columns)):
        if not absent:
            return [columns[name] for name in names]
        # A series has whatever name it happened to get, but a table's names are meant.
        if is_frame(absorb) or isinstance(absorb, Mapping) or len(absent) < len(names):
            raise ValueError(
                f"absorb lacks the columns {absent}, which the model was fitted with."
                + spelling.near_misses(absent, columns)
            )
    if len(columns) != len(names):
        raise ValueError(
            f"absorb has {_in_words(list(range(len(columns))))} of labels, but the model was "
            f"fitted with {_in_words(names)}."
        )
    return list(columns.values())


def _as_array(labels: Any) -> Data:
    if is_traced(labels):
        return jnp.asarray(labels)
    array = np.asarray(labels)
    # NumPy would turn a NaN or a number in a list of text into more text.
    is_listed_text = array.dtype.kind == "U" and isinstance(labels, list | tuple)
    return np.asarray(labels, object) if is_listed_text else array


def _distinct(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels, missing ones included, and each row's `(n,)` position among them."""
    if labels.dtype.kind in "iU":
        return distinct_labels(labels, len(labels))
    if labels.dtype.kind != "O":
        return np.unique(labels, return_inverse=True)
    listed = labels.tolist()
    codes = {label: code for code, label in enumerate(dict.fromkeys(listed))}
    row_codes = np.fromiter(map(codes.__getitem__, listed), np.int32, len(listed))
    return np.fromiter(codes, object, len(codes)), row_codes


def _positions(wanted: np.ndarray, known: np.ndarray, holder: str) -> np.ndarray:
    """`positions_among`, for labels that may be of another dtype than the fitted ones."""
    new, fitted = _kind_of(wanted), _kind_of(known)
    if new and fitted and new != fitted:
        raise TypeError(
            f"{holder} holds {new}, but it was fitted with {fitted}. Convert it, so that its "
            "labels can be compared."
        )
    if new == "dates" and "M" in (wanted.dtype.kind, known.dtype.kind):
        wanted, known = (
            a if a.dtype.kind == "M" else np.where(a == a, a, np.array(None)).astype("M8[us]")
            for a in (wanted, known)
        )
    elif known.dtype == np.float32 and wanted.dtype.kind == "f":
        # The fit saw its labels after JAX had rounded them.
        wanted = wanted.astype(np.float32)
    if _FEW_LABELS * len(wanted) < len(known):
        # To hash all the known labels would take far longer than to predict a few rows.
        with contextlib.suppress(TypeError):
            nearest = np.searchsorted(known, wanted).clip(max=len(known) - 1)
            if known[nearest].tolist() == wanted.tolist():
                return nearest
    return positions_among(wanted, known)


def _kind_of(labels: np.ndarray) -> str | None:
    """What the first label that is not missing is, in words. None if that is anything else."""
    if labels.dtype.kind == "M":
        return "dates"
    for label in labels:
        if isinstance(label, str):
            return "text"
        if isinstance(label, numbers.Real | np.bool) and label == label:
            return "numbers"
        if hasattr(label, "toordinal") and label == label:
            return "dates"
    return None


def _as_comparable(wanted: Data, known: Data, holder: str) -> tuple[Array, Array]:
    """New and fitted labels, of which some are traced, in one dtype of JAX."""
    if any(labels.dtype.kind not in "biuf" for labels in (wanted, known)):
        raise TypeError(
            f"Traced labels are numbers, but {holder} or its fit has labels of another kind. Pass "
            "the labels to both as constants, or to both as numbers."
        )
    dtype = jnp.result_type(*(jax.dtypes.canonicalize_dtype(a.dtype) for a in (wanted, known)))
    for labels in wanted, known:
        is_whole = isinstance(labels, np.ndarray) and np.array_equal(labels, np.round(labels))
        if is_whole and (labels.astype(dtype) != labels).any():
            raise ValueError(
                f"{holder} or its fit has labels as large as {np.abs(labels).max()}, which a "
                f"transform's {dtype} cannot hold. Number them from 0, or enable jax_enable_x64."
            )
    return jnp.asarray(wanted.astype(dtype)), jnp.asarray(known.astype(dtype))


@program()
def _look_up(effects: tuple[Array, Array], wanted: Array) -> Array:
    """The effect of each `wanted` label, or else 0. `effects` are the sorted labels and values."""
    known, values = effects
    known = known.reshape(-1, known.shape[-1])[0]
    positions = jnp.searchsorted(known, wanted)
    positions = jnp.where(known[positions] == wanted, positions, len(known))
    return values.T.at[positions].get(mode="fill", fill_value=0)
