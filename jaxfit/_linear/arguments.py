"""A linear fit's penalties and bounds, as the user gives them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._data import checks
from jaxfit._data.arrays import as_numbers, as_scalar
from jaxfit._data.checks import NON_NEGATIVE_FINITE, Range
from jaxfit._data.precision import Data, float_dtype
from jaxfit._linear.design import MOST_COLUMNS
from jaxfit._parallel.pytree import is_traced
from jaxfit.losses import Loss

_LOWER = Range(lambda v: v < np.inf, "a number or -inf")
_UPPER = Range(lambda v: v > -np.inf, "a number or inf")


class Penalty(NamedTuple):
    """In the user's units. The last four are None if nothing needs them."""

    l2: Any
    l1: Any = None
    l1_weights: Any = None
    lower: Any = None
    upper: Any = None
    """The last three are `(p,)`."""

    def is_valid(self) -> Array:
        """Whether the values, which may be traced, can be fitted with."""
        if self.l1 is None:
            return NON_NEGATIVE_FINITE.holds(self.l2)
        amounts = NON_NEGATIVE_FINITE.holds(jnp.hstack([self.l2, self.l1, self.l1_weights]))
        ordered = (self.lower <= self.upper) & _LOWER.holds(self.lower) & _UPPER.holds(self.upper)
        is_held = len(self.l1_weights) <= MOST_COLUMNS or self.l1 + self.l2 > 0
        return amounts.all() & ordered.all() & is_held

    @property
    def has_l1(self) -> bool:
        """Whether `l1` may be positive."""
        return self.l1 is not None and (is_traced(self.l1) or bool(self.l1 > 0))


def as_penalty(
    loss: Loss, p: int, l2: Any, l1: Any, l1_weights: Any, bounds: Any, names: Any
) -> Penalty:
    """The checked arguments, if a fit of `p` columns can minimise them together with `loss`.

    `names` are the labels of the columns, or None.
    """
    l2, l1 = as_scalar(l2, "l2", NON_NEGATIVE_FINITE), as_scalar(l1, "l1", NON_NEGATIVE_FINITE)
    given = [name for name, own in (("l2", l2), ("l1", l1)) if is_traced(own) or own > 0]
    if given and loss.is_kinked and loss.needs_scale:
        raise ValueError(
            f"{loss!r} is straight on both sides of zero, so it has no scale to weigh {given[0]} "
            "against. Use losses.Absolute() or losses.Quantile(q)."
        )
    if p > MOST_COLUMNS and not given:
        raise ValueError(
            f"X has {p} columns, and this fit's limit is {MOST_COLUMNS} without a penalty. "
            "Give it l1 or l2."
        )
    l1_weights = in_order(1 if l1_weights is None else l1_weights, "l1_weights", names)
    weights = _each(l1_weights, "l1_weights", NON_NEGATIVE_FINITE, p)
    if "l1" not in given and bounds is None and p <= MOST_COLUMNS:
        return Penalty(l2)
    return Penalty(
        l2, l1, weights, *as_bounds((None, None) if bounds is None else bounds, p, names)
    )


def as_sides(bounds: Any) -> tuple[Any, Any]:
    """The lower and the upper bounds, unchecked."""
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


def in_order(values: Any, name: str, names: Any) -> Any:
    """A pandas Series that has labels, in the order of the columns' `names`."""
    if not (names and hasattr(values, "reindex")):
        return values
    if sorted(map(repr, values.index)) == sorted(map(repr, names)):
        return values.reindex(list(names))
    if list(values.index) != list(range(len(values))):
        raise ValueError(f"{name} has the labels {list(values.index)}, and not {list(names)}.")
    return values


def as_bounds(bounds: Any, p: int, names: Any) -> tuple[Data, Data]:
    """`(p,)` lower and upper bounds. None, for a side or an entry, is no bound."""

    def side(given: Any, name: str, allowed: Range, far: float) -> Data:
        if isinstance(given := in_order(given, name, names), list | tuple):
            given = [far if entry is None else entry for entry in given]
        return _each(far if given is None else given, name, allowed, p)

    lower, upper = as_sides(bounds)
    lower, upper = (
        side(lower, "bounds[0]", _LOWER, -np.inf),
        side(upper, "bounds[1]", _UPPER, np.inf),
    )
    if not is_traced((lower, upper)) and (crossed := np.flatnonzero(lower > upper)).size:
        j = crossed[0]
        raise ValueError(
            f"bounds cross for coefficient {(names or range(p))[j]!r}: the lower is {lower[j]:g} "
            f"and the upper is {upper[j]:g}. Pass them as (lower, upper)."
        )
    return lower, upper


def _each(value: Any, name: str, allowed: Range, p: int) -> Data:
    array = as_numbers(value, name)
    if array.shape not in ((), (p,)):
        raise ValueError(
            f"{name} must be one number, or one for each of the {p} coefficients, not shape "
            f"{array.shape}."
        )
    checks.require(array, name, allowed)
    checks.require_representable(array, name)
    xp: Any = jnp if is_traced(array) else np
    return xp.broadcast_to(xp.asarray(array), (p,)).astype(float_dtype())
