"""The options of a linear fit: the loss, the penalties, the bounds and when to stop.

`Options` holds them as the user passed them, and `read_settings` checks them and returns the
`Settings` that compiled code takes. The arguments that describe rows are read in `data.py`.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._data import checks
from jaxfit._data.arrays import as_flag, as_numbers, as_scalar, as_size
from jaxfit._data.checks import NON_NEGATIVE, NON_NEGATIVE_FINITE, Range
from jaxfit._data.precision import Data, float_dtype
from jaxfit._parallel.pytree import Pytree, is_traced, static
from jaxfit.losses import Loss

MOST_COLUMNS = 4096
"""The most columns for which a fit forms a Gram matrix. A fit of more is matrix-free: it uses only
products with the table, and needs a penalty."""

Names = Sequence[Hashable] | None
"""The names of the coefficients, such as a dataframe's column labels, or None."""

_LOWER = Range(lambda v: v < np.inf, "a number or -inf")
_UPPER = Range(lambda v: v > -np.inf, "a number or inf")


class Options(NamedTuple):
    """A fitter's arguments other than its rows, unchecked. `fit_linear` describes them."""

    loss: object
    max_steps: object
    tol: object = None
    fit_intercept: object = False
    covariance: object = "robust"
    l1: object = 0.0
    l1_weights: object = None
    l2: object = 0.0
    bounds: object = None
    key: object = None
    """The random key of `fit_mm`."""
    varying: object = None
    column_names: tuple[Hashable, ...] | None = None
    output_names: tuple[Hashable, ...] | None = None
    """With these two, an estimator has messages name its encoded columns and its classes."""


class SolverStopping(NamedTuple):
    """The solver stops after `max_steps`, or at a step shorter than `tol` times the noise."""

    max_steps: Data
    tol: Data


class Lasso(NamedTuple):
    """The penalty `l1 * sum(l1_weights * |coef|)`, and the bounds `lower <= coef <= upper`.

    They belong together because one active-set solver handles both. `l1` is a scalar, which is 0
    in a fit with bounds alone, and the other fields have shape `(p,)`.
    """

    l1: Data
    l1_weights: Data
    lower: Data
    upper: Data

    @classmethod
    def idle(cls, n_columns: int) -> "Lasso":
        """No penalty and no bounds."""
        ones = np.ones(n_columns, float_dtype())
        return cls(l1=0 * ones[0], l1_weights=ones, lower=-np.inf * ones, upper=np.inf * ones)


class LinearPenalty(NamedTuple):
    """The penalties and the bounds on the coefficients, in the units of the user's data."""

    l2: Data
    lasso: Lasso | None = None
    """None for a fit without `l1` or bounds that is not matrix-free."""

    def is_valid(self) -> Array:
        """Whether the values, which may be traced, can be fitted with."""
        if self.lasso is None:
            return NON_NEGATIVE_FINITE.holds(self.l2)
        l1, l1_weights = self.lasso.l1, self.lasso.l1_weights
        lower, upper = self.lasso.lower, self.lasso.upper
        are_amounts = NON_NEGATIVE_FINITE.holds(jnp.hstack([self.l2, l1, l1_weights]))
        are_ordered = (lower <= upper) & _LOWER.holds(lower) & _UPPER.holds(upper)
        is_enough = len(l1_weights) <= MOST_COLUMNS or l1 + self.l2 > 0
        return are_amounts.all() & are_ordered.all() & is_enough

    @property
    def has_l1(self) -> bool:
        """Whether `l1` is positive, or is traced and so may be."""
        return self.lasso is not None and (is_traced(self.lasso.l1) or bool(self.lasso.l1 > 0))


class FitFlags(NamedTuple):
    """The options that decide a code path, and so are static arguments of compiled programs."""

    fit_intercept: bool
    is_classical: bool
    """Whether `covariance="classical"`."""
    has_l1: bool
    is_matrix_free: bool
    """Whether the fit forms no Gram matrix. None of over `MOST_COLUMNS` columns does."""
    varying: tuple[bool, ...] = ()
    """In a joint fit, flags for the outputs that depend on the columns. Otherwise empty."""
    is_joint_ridge: bool = False
    """Whether a joint fit is known to have `l2`. It then has no errors, which cost it dearly."""

    @property
    def is_factorised(self) -> bool:
        """Whether the fit ends by factorising its whole Gram matrix, for the rank and errors."""
        return not (self.has_l1 or self.is_matrix_free or self.is_joint_ridge)


class Settings(Pytree):
    """The checked options. The numbers are leaves, so that new values compile nothing."""

    loss: Loss
    penalty: LinearPenalty
    stopping: SolverStopping
    flags: FitFlags = static()

    def by_argument(self) -> dict[str, object]:
        """The settings under the names that the user knows, for comparing them across processes."""
        lasso = self.penalty.lasso
        return {
            "loss": self.loss,
            **self.stopping._asdict(),
            "l2": self.penalty.l2,
            **(dict.fromkeys(Lasso._fields) if lasso is None else lasso._asdict()),
            "fit_intercept": self.flags.fit_intercept,
            "covariance": self.flags.is_classical,
            "varying": self.flags.varying,
        }


def read_settings(
    options: Options,
    loss: Loss,
    n_columns: int,
    names: Names,
    takes_quantiles: bool = False,
    is_joint: bool = False,
) -> Settings:
    """Check the options of a fit of `n_columns` columns, or raise an error that names the bad one.

    `loss` is `options.loss` as a `Loss` object. It must have one output, unless the fit `is_joint`,
    or its outputs are quantiles and the fitter `takes_quantiles`.
    """
    if loss.output_shape and not (is_joint or (takes_quantiles and has_separate_outputs(loss))):
        raise ValueError(
            f"{loss!r} has several outputs, and this fit has one. Use fit_linear, with a number as "
            "any l1, or fit_boosting."
        )
    if options.varying is not None and not is_joint:
        raise ValueError(f"varying chooses among the outputs of one fit, and {loss!r} has one.")
    penalty = _read_penalty(options, loss, n_columns, names)
    if options.covariance not in ("robust", "classical"):
        raise ValueError(f"covariance must be 'robust' or 'classical', not {options.covariance!r}.")
    flags = FitFlags(
        # The built-in losses whose rows interact have no intercept, and lose nothing by centring.
        fit_intercept=as_flag(options.fit_intercept, "fit_intercept")
        or (is_joint and loss.rows_interact and not loss.is_users),
        is_classical=options.covariance == "classical",
        has_l1=penalty.has_l1,
        is_matrix_free=n_columns > MOST_COLUMNS,
        varying=_read_varying(options.varying, loss) if is_joint else (),
        is_joint_ridge=is_joint and not is_traced(penalty.l2) and bool(penalty.l2 > 0),
    )
    stopping = _read_stopping_rule(options, loss, flags)
    return Settings(loss=loss, penalty=penalty, stopping=stopping, flags=flags)


def has_separate_outputs(loss: Loss) -> bool:
    """Whether it is the built-in loss of several quantiles, which is taken apart into fits."""
    return loss.output_quantile_levels is not None and not loss.is_users


def _read_varying(varying: Any, loss: Loss) -> tuple[bool, ...]:
    """A flag for each output, from `"all"`, from positions and names, or from None."""
    if varying is None:
        # The regressions of the named families are those of the textbooks, with one spread.
        return tuple((loss._spread_chances < 1).tolist())
    places = range(loss.n_outputs)
    known: dict[Hashable, int] = {place: place for place in places}
    known |= {name: place for place, name in enumerate(getattr(loss, "parameters", ()))}
    chosen = np.array(varying, object, ndmin=1).tolist()
    if chosen == ["all"]:
        chosen = list(places)
    if not chosen or any(isinstance(each, bool | list) or each not in known for each in chosen):
        raise ValueError(f"varying must be 'all' or some of {list(known)}, not {varying!r}.")
    return tuple(place in map(known.get, chosen) for place in places)


def _read_stopping_rule(options: Options, loss: Loss, flags: FitFlags) -> SolverStopping:
    max_steps, tol = options.max_steps, options.tol
    if not (isinstance(max_steps, Array) and is_traced(max_steps)):
        max_steps = np.asarray(as_size(max_steps, "max_steps", 1))
    if tol is None and flags.is_matrix_free and loss.is_kinked:
        # Conjugate gradients slow down as the kink sharpens. At this tolerance the objective is
        # within about 0.05% of its minimum, and the rest would take ten to twenty times as long.
        tol = 1e-2
    elif tol is None:
        tol = 1e-5 if float_dtype() == np.float32 else 1e-10
    return SolverStopping(
        max_steps=max_steps.astype(np.int32), tol=as_scalar(tol, "tol", NON_NEGATIVE)
    )


def _read_penalty(options: Options, loss: Loss, n_columns: int, names: Names) -> LinearPenalty:
    l2 = as_scalar(options.l2, "l2", NON_NEGATIVE_FINITE)
    l1 = as_scalar(options.l1, "l1", NON_NEGATIVE_FINITE)
    active = [name for name, value in (("l2", l2), ("l1", l1)) if is_traced(value) or value > 0]
    if active and loss.is_kinked and loss.needs_scale:
        raise ValueError(
            f"{loss!r} is straight on both sides of zero, so it has no scale to weigh {active[0]} "
            "against. Use losses.Absolute() or losses.Quantile(q)."
        )
    if n_columns > MOST_COLUMNS and not active:
        raise ValueError(
            f"X has {n_columns} columns, and this fit's limit is {MOST_COLUMNS} without a penalty. "
            "Give it l1 or l2."
        )
    needs_lasso = "l1" in active or options.bounds is not None or n_columns > MOST_COLUMNS
    if not needs_lasso and options.l1_weights is None:
        return LinearPenalty(l2=l2)
    lasso = Lasso.idle(n_columns)._replace(l1=l1)
    if options.l1_weights is not None:
        ordered = in_order(options.l1_weights, "l1_weights", names)
        l1_weights = _one_per_coefficient(ordered, "l1_weights", NON_NEGATIVE_FINITE, n_columns)
        lasso = lasso._replace(l1_weights=l1_weights)
    if options.bounds is not None:
        lower, upper = _read_bounds(options.bounds, n_columns, names)
        lasso = lasso._replace(lower=lower, upper=upper)
    return LinearPenalty(l2=l2, lasso=lasso if needs_lasso else None)


def _read_bounds(bounds: object, n_columns: int, names: Names) -> tuple[Data, Data]:
    """The `(p,)` lower and upper bounds. None, for a side or an entry, means no bound."""

    def read_side(side: object, name: str, allowed: Range, unbounded: float) -> Data:
        side = in_order(side, name, names)
        if isinstance(side, list | tuple):
            side = [unbounded if entry is None else entry for entry in side]
        return _one_per_coefficient(unbounded if side is None else side, name, allowed, n_columns)

    lower_side, upper_side = as_sides(bounds)
    lower = read_side(lower_side, "bounds[0]", _LOWER, -np.inf)
    upper = read_side(upper_side, "bounds[1]", _UPPER, np.inf)
    if not is_traced((lower, upper)) and (lower > upper).any():
        j = int(np.flatnonzero(lower > upper)[0])
        raise ValueError(
            f"bounds cross for coefficient {(names or range(n_columns))[j]!r}: the lower is "
            f"{lower[j]:g} and the upper is {upper[j]:g}. Pass them as (lower, upper)."
        )
    return lower, upper


def as_sides(bounds: Any) -> tuple[object, object]:
    """Split the argument `bounds` into its lower and its upper side, which stay unchecked."""
    if not hasattr(bounds, "__len__") or isinstance(bounds, dict | str) or len(bounds) != 2:
        raise TypeError(
            f"bounds must be one pair (lower, upper), such as (0, None), not {bounds!r}. "
            "Each side may hold a number for each coefficient."
        )
    if isinstance(bounds, list) and all(isinstance(side, tuple) for side in bounds):
        raise TypeError(
            f"bounds={bounds!r} could be a pair for each coefficient. Pass one pair of lists, "
            "([lowers], [uppers])."
        )
    return bounds[0], bounds[1]


def in_order(values: Any, name: str, names: Names) -> Any:
    """Put a pandas Series that is indexed by column name into the order of the columns.

    Any other value is returned as it is. `name` is the argument's, for the error message.
    """
    if not (names and hasattr(values, "reindex")):
        return values
    if sorted(map(repr, values.index)) == sorted(map(repr, names)):
        return values.reindex(list(names))
    if list(values.index) != list(range(len(values))):
        raise ValueError(f"{name} has the labels {list(values.index)}, and not {list(names)}.")
    return values


def _one_per_coefficient(value: object, name: str, allowed: Range, n_columns: int) -> Data:
    """Check one number or `(p,)` numbers, and return them with shape `(p,)`."""
    array = as_numbers(value, name)
    if array.shape not in ((), (n_columns,)):
        raise ValueError(
            f"{name} must be one number, or one for each of the {n_columns} coefficients, not "
            f"shape {array.shape}."
        )
    checks.require(array, name, allowed)
    checks.require_representable(array, name)
    xp = jnp if is_traced(array) else np
    return xp.broadcast_to(xp.asarray(array), (n_columns,)).astype(float_dtype())
