"""The one door through which every fitter's data comes in.

`Dataset.read` turns the user's arguments into arrays of known shapes. `Dataset.rows` checks them
against a loss, and gives the `Rows` that compiled code works on. Dense, sparse, binned, traced and
sharded tables are all read here, and so are the rows that each of several processes holds.

Code that fits several times, such as the estimators and cross-validation, first calls
`Dataset.on_host`. It can then `take` some rows, or fit `without` them.
"""

import contextlib
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxfit._data import checks, frames
from jaxfit._data.arrays import as_numbers, as_vector, n_rows
from jaxfit._data.binned_table import BinnedTable
from jaxfit._data.frames import as_table
from jaxfit._data.precision import Data, combine_in_jax, copy_if_numpy, float_dtype
from jaxfit._data.rows import Rows, on_host, padded_size
from jaxfit._data.sparse import is_sparse, require_entries
from jaxfit._data.targets import is_structure, narrowed, read_structure, read_targets, with_ranges
from jaxfit._data.weights import move_to_accelerator, ones_for_rows, read_weights, weigh
from jaxfit._parallel.devices import is_hidden, is_resident, is_spread
from jaxfit._parallel.hashes import digest
from jaxfit._parallel.hosts import pooled, row_holders, together
from jaxfit._parallel.pytree import is_traced, is_tracing

if TYPE_CHECKING:
    from jaxfit.losses import Loss

FINITE_OFFSET = checks.FINITE._replace(
    words="finite (the log of an exposure of 0 is not: give such a row weight 0)"
)


class Dataset(NamedTuple):
    """A table of `n` rows and `p` columns, with all that the user said about each row.

    The arrays keep the width that they came in, so 64-bit values still have all their digits.

    Attributes:
        X: `(n, p)`: an array, a CSR matrix or a `BinnedTable`.
        y: `(n,)`, `(n, K)`, or a tuple or dict of arrays with `n` rows.
        sample_weight: `(n,)`, or None for equal weights.
        frequency: `(n,)`, how many identical rows each row stands for, or None for one each.
        offset: `(n,)` or `(n, K)`, the known part of each raw prediction, or None.
        groups: `(n,)` labels of the rows that depend on one another, or None.
        column_names: the labels of a dataframe's columns, or None.
        sigma: `(n,)`, the size of each row's noise, or None. Only the linear fitters take it.
        absorb: the labels of fixed effects, or None. Only `fit_linear` takes them.
    """

    X: Any
    y: Any
    sample_weight: Data | None = None
    frequency: Data | None = None
    offset: Data | None = None
    groups: Any = None
    column_names: tuple[Hashable, ...] | None = None
    sigma: Data | None = None
    absorb: Any = None

    @classmethod
    def read(
        cls,
        X: object,
        y: object,
        sample_weight: object = None,
        frequency: object = None,
        offset: object = None,
        groups: object = None,
        *,
        n_columns: int | None = None,
        column_names: tuple[Hashable, ...] | None = None,
        groups_name: str = "groups",
        sigma: object = None,
        absorb: object = None,
    ) -> Self:
        """Read a fitter's arguments, or raise an error that names the one at fault.

        `n_columns` and `column_names` are those of an earlier table, which `X` must match.
        `groups_name` is the fitter's name for `groups`.
        """
        table, names = read_table(X, n_columns, column_names)
        given = {"X": table, "y": y, "sample_weight": sample_weight, "frequency": frequency}
        given |= {"offset": offset, groups_name: groups, "sigma": sigma, "absorb": absorb}
        table, *others, absorb = own_rows(given, names)
        return cls.of_table(table, *others)._replace(column_names=names, absorb=absorb)

    @classmethod
    def of_table(
        cls,
        table: Any,
        y: object,
        sample_weight: object = None,
        frequency: object = None,
        offset: object = None,
        groups: object = None,
        sigma: object = None,
    ) -> Self:
        """As `read`, for a table that has been read already."""
        rows_of = "X", table
        targets = read_targets(y, rows_of)
        if row_holders() is None and not is_sparse(table):
            sample_weight, frequency = (
                move_to_accelerator(sample_weight),
                move_to_accelerator(frequency),
            )
        relative, counts = read_weights(sample_weight, frequency, rows_of)
        return cls(
            X=table,
            y=targets,
            sample_weight=relative,
            frequency=None if frequency is None else counts,
            offset=as_offset(offset, rows_of, n_outputs=None),
            groups=groups,
            sigma=as_offset(sigma, rows_of, name="sigma"),
        )

    @classmethod
    def of_labels(
        cls,
        table: Any,
        labels: object,
        sample_weight: object = None,
        frequency: object = None,
        offset: object = None,
        *,
        n_outputs: int | None = None,
    ) -> Self:
        """An estimator's rows, `on_host`. It has read `labels` itself, since they may be text.

        `n_outputs` is the number of columns that `offset` may have, or None for any.
        """
        rows_of = "X", table
        relative, counts = read_weights(sample_weight, frequency, rows_of)
        dataset = cls(
            X=table,
            y=labels,
            sample_weight=relative,
            frequency=None if frequency is None else counts,
            offset=as_offset(offset, rows_of, n_outputs),
        ).on_host()
        if dataset.offset is not None:
            # A fit would check only its own rows, and not those that are held out from it.
            checks.require(dataset.offset, "offset", FINITE_OFFSET, dataset.counts)
        return dataset

    @property
    def n_rows(self) -> int:
        """The number of rows that this process holds."""
        return n_rows(self.X)

    def rows(self, loss: "Loss", can_centre: bool = True) -> tuple[Rows, Data]:
        """The rows as `loss` takes them, still on the host if they came from it.

        Concrete values that the loss cannot fit raise an error. `can_centre` says whether the
        model has a constant that can take up the centre of the targets.

        Returns:
            The rows, and the factor that takes a number from the units of `sample_weight` to those
            of the rows' weights.
        """
        counts = ones_for_rows(self.X) if self.frequency is None else self.frequency
        weights = weigh(self.sample_weight, counts)
        is_centred = can_centre and bool(loss.shifts_with_targets.any())
        may_lose_digits = loss.has_identity_link and not is_centred
        targets = _checked_targets(self.y, weights.total, loss, may_lose_digits)
        rows = Rows(targets, weights.total, weights.counts)
        if self.offset is not None:
            rows = _with_offset(rows, self.offset, loss)
        if may_lose_digits and not is_structure(targets):
            # This comes last, since an offset may have taken the large part of the targets away.
            checks.require_resolved(rows.targets, weights.total)
        return rows, weights.factor

    def padded_size(self, loss: "Loss", is_traced: bool) -> int:
        """How many rows to fit, so that tables of nearly one size share their compiled programs."""
        # Under a transform or on a device the shapes are the caller's.
        is_exact = is_traced or isinstance(self.X, jax.Array) or not loss._takes_padding
        return self.n_rows if is_exact else padded_size(self.n_rows)

    def on_host(self) -> Self:
        """This dataset in the form that the methods below need. `X` and `y` stay where they are.

        The weights, frequencies and offsets become NumPy float64 arrays. A row of weight 0 gets
        frequency 0, and weights or frequencies that are all 1 become None.
        """
        weights, frequency = _unless_ones(self.sample_weight), _unless_ones(self.frequency)
        offset = None if self.offset is None else np.asarray(self.offset, np.float64)
        dataset = self._replace(sample_weight=weights, frequency=frequency, offset=offset)
        return dataset if weights is None else dataset.without(weights == 0)

    @property
    def counts(self) -> np.ndarray:
        """`(n,)`: `frequency`, or ones that take no memory. A row of count 0 is not fitted."""
        return self._or_ones(self.frequency)

    @property
    def relative_weights(self) -> np.ndarray:
        """`(n,)`: `sample_weight`, or ones that take no memory."""
        return self._or_ones(self.sample_weight)

    @property
    def total_weights(self) -> np.ndarray:
        """`(n,)`: `relative_weights * counts`. It may be one of those, so never write to it."""
        if self.sample_weight is None:
            return self.counts
        if self.frequency is None:
            return self.relative_weights
        return self.relative_weights * self.counts

    @property
    def weighting(self) -> dict[str, Any]:
        """`sample_weight` and `frequency` as the keyword arguments of a fitter."""
        return {"sample_weight": self.sample_weight, "frequency": self.frequency}

    def take(self, chosen: np.ndarray) -> Self:
        """A copy of some rows, which are `chosen` by `(n,)` flags or by their numbers.

        `X` must be an array or a sparse matrix.
        """
        numbers = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        groups = None if self.groups is None else np.asarray(self.groups)
        by_row = self._replace(groups=groups, column_names=None)
        taken = jax.tree.map(lambda array: array[numbers], by_row)
        return taken._replace(column_names=self.column_names).on_host()

    def without(self, flags: np.ndarray) -> Self:
        """This dataset with frequency 0 in the rows of the `(n,)` flags.

        The table is not copied and keeps its shape, so a fit reuses its compiled programs.
        """
        return self._replace(frequency=self.counts * ~flags) if flags.any() else self

    def _or_ones(self, values: Data | None) -> np.ndarray:
        return np.broadcast_to(1.0, self.n_rows) if values is None else np.asarray(values)


def _unless_ones(values: Data | None) -> np.ndarray | None:
    """`values` in float64, or None if all are 1, since a fitter then need not check or copy any."""
    if values is None:
        return None
    floats = np.asarray(values, np.float64)
    return None if (floats == 1).all() else floats


def read_table(
    X: object, n_columns: int | None = None, names: tuple[Hashable, ...] | None = None
) -> tuple[Any, tuple[Hashable, ...] | None]:
    """`X` with shape `(n, p)`, and the names of its columns.

    `n_columns` and `names` are those of an earlier table. A dataframe's columns take their order.
    """
    if isinstance(X, BinnedTable):
        if n_columns not in (None, X.shape[1]):
            raise ValueError(f"X has {X.shape[1]} columns, but the model has {n_columns}.")
        if names and X.column_names not in (None, names):
            raise ValueError(
                f"X was binned with the columns {list(X.column_names or ())}, but the model has "
                f"{list(names)}. Bin them in that order."
            )
        return X, names or X.column_names
    names = names or frames.column_names(X)
    if n_columns is None:
        table = frames.as_any_table(X, "X")
        require_entries(table)
    else:
        table = frames.as_fitted_table(X, n_columns, names)
    checks.require_rows(table, "X")
    return on_host(table), names


def _checked_targets(targets: Any, weights: Data, loss: "Loss", may_lose_digits: bool) -> Any:
    targets = loss._read_targets(targets, weights)
    if not is_structure(targets):
        checks.require_targets(targets, loss.valid_targets, weights)
        return targets
    for name, array, allowed in with_ranges(targets, loss.valid_targets):
        checks.require(array, name, allowed, weights)
        if may_lose_digits and loss.is_users and array.dtype.kind == "f":
            checks.require_resolved(array, weights, name)
    return narrowed(loss._exact_targets(targets), weights)


def _with_offset(rows: Rows, offset: Data, loss: "Loss") -> Rows:
    """`rows` with `(n, K)` offsets. The host takes them from 64-bit targets before rounding."""
    n = len(offset)
    if offset.shape not in ((n,), (n, loss.n_outputs)):
        wanted = f"({n},) or ({n}, {loss.n_outputs})" if loss.output_shape else "(n,) or (n, 1)"
        raise ValueError(f"offset must have shape {wanted}, not {offset.shape}.")
    require_offset(offset, rows.weights)
    if offset.ndim == 1 and loss.link == "softmax" and not is_traced(offset) and n:
        with jax.core.eval_context():
            if offset.min() != offset.max():
                raise ValueError(
                    "One offset for all classes changes no probability. Give it shape (n, K)."
                )
    is_shift = loss.shifts_with_targets.any()
    if combine_in_jax(rows.targets, offset) if is_shift else is_hidden((rows.targets, offset)):
        rows = rows._replace(offsets=cast(jax.Array, loss._offsets_by_output(offset)))
    else:
        offsets = cast(jax.Array, loss._offsets_by_output(np.asarray(offset, np.float64)))
        rows = rows._replace(targets=jax.device_get(rows.targets), offsets=offsets)
        rows = rows.less_offsets(loss)
    with np.errstate(over="ignore"):
        return rows._replace(offsets=jax.tree.map(lambda a: a.astype(float_dtype()), rows.offsets))


def as_offset(
    offset: object, rows_of: tuple[str, Data], n_outputs: int | None = 1, name: str = "offset"
) -> Data | None:
    """`offset` with shape `(n,)`, or `(n, K)` for `K > 1` outputs. One number serves all rows.

    `n_outputs` is None if any `K` will do. Another argument of this form passes its `name`.
    """
    if offset is None:
        return None
    values, n = as_numbers(offset, name), n_rows(rows_of[1])
    if not values.ndim:
        is_for_jax = is_traced(values) or is_resident(rows_of[1]) or not isinstance(n, int)
        values = jnp.full(n, values.astype(float)) if is_for_jax else np.full(n, values)
    if n_outputs == 1 or values.shape[1:] in ((), (1,)):
        return on_host(as_vector(values, name, rows_of))
    n_outputs = n_outputs or values.shape[1]
    if values.shape != (n, n_outputs):
        raise ValueError(f"offset must have shape {(n,)} or {(n, n_outputs)}, not {values.shape}.")
    return on_host(copy_if_numpy(values))


def require_offset(offset: Data, weights: Data) -> None:
    """Refuse an offset that cannot be fitted with."""
    checks.require(offset, "offset", FINITE_OFFSET, weights)
    checks.require_representable(offset, "offset", weights)


def as_new_offset(offset: object, is_needed: bool, table: Data, n_outputs: int = 1) -> Data | None:
    """`as_offset` for a prediction."""
    if offset is None and is_needed:
        raise ValueError(
            "This model was fitted with an offset, so it needs each row's: pass offset=. For the "
            "prediction without one, such as the rate at an exposure of 1, pass offset=0."
        )
    if (values := as_offset(offset, ("X", table), n_outputs)) is not None:
        checks.require_representable(values, "offset")
    return values


_GLOBAL = "Join each process's rows with jax.make_array_from_process_local_data"


def holding_own_rows(
    mesh: Mesh | None, X: object, others: object
) -> contextlib.AbstractContextManager:
    """The context of a fit. `X` alone decides: beside a global one, host arrays hold all rows."""
    if mesh is None or not mesh.is_multi_process or is_traced([X]) or is_spread([X]):
        return contextlib.nullcontext()
    # Only some processes may be tracing, and they would wait for the others for ever.
    if is_traced(others) or is_tracing():
        raise ValueError(
            "mesh spans several processes, which cannot compare their rows under jit, vmap or "
            f"grad. {_GLOBAL}, and pass the global arrays as arguments."
        )
    return together(mesh, has_own_rows=True)


def own_rows(rows: dict[str, Any], columns: tuple[Hashable, ...] | None) -> list[Any]:
    """The arguments that describe one set of rows, in forms and dtypes common to all processes.

    The first is the table, whose `columns` may have names. If every process was given the same
    rows, they are one copy, of which each takes a share.
    """
    if (hosts := row_holders()) is None:
        return list(rows.values())
    (name, X), *others = rows.items()
    if spread := [name for name, value in rows.items() if is_spread(value)]:
        raise ValueError(
            f"{spread[0]} is a global array, but the table holds this process's own rows. Pass "
            f"host arrays throughout. Or: {_GLOBAL}, for the table too."
        )
    if is_sparse(X):
        raise TypeError(f"On a mesh of several processes {name} must be dense: {name}.toarray().")
    table = np.asarray(as_table(X, name))
    rows = {name: table} | {name: _read(value, name, len(table)) for name, value in others}
    forms = {name: jax.tree.map(_form, value) for name, value in rows.items()}
    forms[name] = f"the columns {list(columns)}" if columns else f"{table.shape[1]} column(s)"
    _require_alike(pooled(forms), hosts.indices)

    leaves, structure = jax.tree.flatten(list(rows.values()))
    every = pooled((len(table), [leaf.dtype for leaf in leaves]))
    # An empty array's dtype is mostly an accident.
    dtypes = zip(*([own for n, own in every if n] or [every[0][1]]), strict=True)
    leaves = [_as_common(leaf, own) for leaf, own in zip(leaves, dtypes, strict=True)]
    # The table comes last, so that it is read only if all else is the same.
    in_order = sorted(leaves, key=lambda leaf: leaf.ndim)
    if len({n for n, _ in every}) == 1 and all(map(_is_same_everywhere, in_order)):
        first, end = (len(table) * (hosts.place + i) // len(every) for i in (0, 1))
        # An array of another length must stay so, to be refused.
        share = slice(first, None if end == len(table) else end)
        leaves = [leaf[share] if leaf.ndim else leaf for leaf in leaves]
    return jax.tree.unflatten(structure, leaves)


def _read(value: object, name: str, n: int) -> Any:
    if value is None:
        return None
    if name in ("clusters", "groups", "absorb"):
        # NumPy would turn a NaN or a number among text into more text.
        columns = [
            np.asarray(column, object if isinstance(column, list | tuple) else None)
            for column in frames.label_columns(value, n).values()
        ]
        return columns[0] if len(columns) == 1 else np.stack(columns, axis=1, dtype=object)
    is_structured = name == "y" and is_structure(value)
    arrays = read_structure(value) if is_structured else as_numbers(value, name)
    return jax.tree.map(np.asarray, arrays)


def _form(leaf: np.ndarray) -> str:
    return f"shape {leaf.shape[1:]} for each row" if leaf.ndim > 1 else "one value for each row"


def _require_alike(forms: list[dict[str, Any]], indices: list[int]) -> None:
    for index, own in zip(indices, forms, strict=True):
        for name, form in own.items():
            if form != forms[0][name]:
                raise ValueError(
                    f"{name} has {forms[0][name]} on process {indices[0]}, but {form} on process "
                    f"{index}. Only the rows may differ. A process without any passes arrays of "
                    "the same form with 0 rows."
                )


def _as_common(leaf: np.ndarray, dtypes: tuple[np.dtype, ...]) -> np.ndarray:
    """Where one process holds integers and another floats, they would compile other programs."""
    is_labels = any(dtype.kind in "OUSTMm" for dtype in dtypes)
    return leaf if is_labels else leaf.astype(np.result_type(*dtypes), copy=False)


def _is_same_everywhere(leaf: np.ndarray) -> bool:
    return len(set(pooled(digest(repr(leaf.tolist()) if leaf.dtype.hasobject else leaf)))) == 1
