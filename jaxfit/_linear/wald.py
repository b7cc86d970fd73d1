"""Wald's test of `q` linear restrictions, `R @ estimates = value`.

With the covariance `V` and `d = R @ estimates - value`, the statistic is `d' (R V R')**-1 d / q`.
`V` is never formed, since it has no digits left where columns nearly cancel. Concrete fits are
tested by NumPy in float64, and traced ones by JAX. Any leading axes are those of a batch.
"""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit._data import checks, spelling
from jaxfit._data.arrays import as_numbers
from jaxfit._data.precision import Data
from jaxfit._linear.significance import f_tail, least_share
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import warn

if TYPE_CHECKING:
    from jaxfit._linear.estimate import Estimate

_MOST_NAMES = 8
"""A message lists no more names than this."""


class WaldTest(NamedTuple):
    """The result of `wald_test`.

    Attributes:
        statistic: `F`. Wald's chi-squared is `F` times the number of restrictions.
        df: the number of restrictions, and the degrees of freedom of the errors. Those are infinite
            for a likelihood's classical errors, which makes this the chi-squared test.
        p_value: the probability of a larger `F`, if the restrictions hold.
    """

    statistic: Data | float
    df: tuple[Data | int, Data | float]
    p_value: Data | float


class _Restrictions(NamedTuple):
    matrix: Data
    """`(q, k)`."""
    are_names: bool
    """Whether each row picks one estimate. It is then left out if that is not fitted."""


def wald_test(fit: Estimate, restrictions: object, value: object) -> WaldTest:
    """`Estimate.wald_test`."""
    given, values = _read_restrictions(fit, restrictions), as_numbers(value, "value")
    checks.require(values, "value", checks.FINITE)
    is_concrete = not is_traced((fit, given.matrix, values))
    is_single = is_concrete and not fit.status.ndim
    xp, dtype = (np, np.dtype(np.float64)) if is_concrete else (jnp, fit._dtype)
    matrix = xp.asarray(given.matrix.astype(dtype))
    matrix = xp.broadcast_to(matrix, fit.status.shape + matrix.shape)
    errors = xp.asarray(fit._errors, dtype)[..., None, :]
    is_free = xp.asarray(fit._is_free)[..., None, :]
    is_held = ~is_free & ~xp.isnan(errors)
    # Each of these has a flag for each row and each estimate.
    is_involved = (matrix != 0) & ~is_held
    lacks_error = is_involved & xp.isnan(errors)
    is_active = is_involved.any(axis=-1)
    q = is_active.sum(axis=-1)

    with np.errstate(all="ignore"), jax.default_matmul_precision("highest"):
        matrix = xp.where(is_held, 0, matrix)
        is_redundant = xp.zeros_like(is_active)
        if not given.are_names:
            is_redundant = is_active & _depends_on_earlier_rows(xp, matrix, is_active, fit._dtype)
        is_empty = (q == 0) if given.are_names else ~is_active.all(axis=-1)
        dof, shrinkage = _denominator(xp, fit, is_involved, dtype)
        is_too_many = (fit._n_clusters is not None) & ((q > xp.asarray(fit._dof)) | ~(dof > 0))
        is_valid = ~(lacks_error.any(axis=(-2, -1)) | is_redundant.any(-1) | is_empty | is_too_many)
        centred, combinations = fit._about_centres(xp, matrix)
        differences = combinations - _by_row(xp, values.astype(dtype), is_active, given)
        chi_squared = _quadratic_form(
            xp, fit, centred, differences, is_active & is_valid[..., None]
        )
        statistic = xp.where(is_valid, chi_squared * shrinkage / q, xp.nan)[()]
        result = WaldTest(statistic=statistic, df=(q, dof[()]), p_value=f_tail(statistic, q, dof))
    if is_concrete and (has_failed := np.isnan(statistic)).any():
        first = np.unravel_index(has_failed.argmax(), has_failed.shape)
        one = jax.tree.map(lambda leaf: leaf[first], fit) if first else fit
        flags = (a[first] for a in (lacks_error, is_active, is_redundant, is_too_many))
        reason = _why_untestable(one, given, *flags)
        if is_single:
            raise ValueError(f"wald_test cannot test {reason}.")
        warn(f"wald_test is NaN for {has_failed.sum()} fits. In the first it cannot test {reason}.")
    return jax.tree.map(lambda number: number.item(), result) if is_single else result


def _quadratic_form(
    xp: ModuleType, fit: Estimate, matrix: Data, differences: Data, is_active: Data
) -> Data:
    """`d' (R V R')**-1 d` for the active rows, or NaN if `R V R'` is singular within rounding.

    With `(R @ root).T = Q @ T` for an orthonormal `Q`, all the cancellation lies in the triangular
    `T`, and what is left to invert is `Q' @ middle @ Q`.
    """
    root, middle = (xp.asarray(a, matrix.dtype) for a in (fit._root, fit._middle))
    if not root.shape[-1]:
        return xp.full(fit.status.shape, xp.nan)
    root, middle = (xp.where(xp.isfinite(a), a, 0) for a in (root, middle))
    loadings = xp.where(is_active[..., None], matrix @ root, 0)
    sizes = _without_derivatives(xp, xp.abs(loadings).max(axis=-1))
    has_variance = ((sizes > 0) | ~is_active).all(axis=-1)
    is_active = sizes > 0
    sizes = xp.where(is_active, sizes, 1)
    # Each inactive row gets a direction of its own, with a difference of zero, and so adds nothing.
    identity = xp.broadcast_to(
        xp.eye(sizes.shape[-1], dtype=root.dtype), (*sizes.shape, sizes.shape[-1])
    )
    spare = identity * ~is_active[..., None]
    basis, triangle = xp.linalg.qr(xp.concatenate([loadings / sizes[..., None], spare], -1).mT)
    main, extra = basis[..., : root.shape[-1], :], basis[..., root.shape[-1] :, :]
    core = main.mT @ middle @ main
    sums = _without_derivatives(xp, xp.abs(main).mT @ xp.abs(middle) @ xp.abs(main))
    largest = sums.max(axis=(-2, -1))
    core += largest[..., None, None] * (extra.mT @ extra)

    least = xp.linalg.eigvalsh(_without_derivatives(xp, core))[..., 0]
    has_variance &= least > least_share(fit._dtype) * largest
    has_variance &= (xp.diagonal(triangle, axis1=-2, axis2=-1) != 0).all(axis=-1)
    triangle, core = (
        xp.where(has_variance[..., None, None], a, identity) for a in (triangle, core)
    )
    whitened = xp.linalg.solve(triangle.mT, xp.where(is_active, differences / sizes, 0)[..., None])
    chi_squared = (whitened * xp.linalg.solve(core, whitened)).sum(axis=(-2, -1))
    return xp.where(has_variance, chi_squared, xp.nan)


def _denominator(
    xp: ModuleType, fit: Estimate, is_involved: Data, dtype: np.dtype
) -> tuple[Data, Data | int]:
    """The degrees of freedom of the errors, and the factor by which they shrink `F`.

    With CR2 this is the approximate Hotelling test of Tipton and Pustejovsky (2015), which takes
    `R V R'` for a Wishart matrix of `m` degrees of freedom: `F * (m - q + 1) / m` has Fisher's
    distribution with `m - q + 1`. They set `m` to `q * (q + 1)` over the total variance of that
    matrix's standardised entries. Here row `i` has the least degrees of freedom `f[i]` of its
    estimates. A diagonal entry then has the variance `2 / f[i]`, and any other at most
    `1 / sqrt(f[i] * f[j])`. So one estimate gets its own `t` test, and several a cautious one.
    """
    dofs = xp.asarray(fit._test_dof, dtype)[..., None, :]
    by_row = xp.where(is_involved, dofs, xp.inf).min(axis=-1)
    if not fit._method.is_cr2:
        return by_row.min(axis=-1), 1
    q = is_involved.any(axis=-1).sum(axis=-1).astype(dtype)
    by_row = _without_derivatives(xp, by_row)
    wishart = q * (q + 1) / ((1 / by_row).sum(axis=-1) + (by_row**-0.5).sum(axis=-1) ** 2)
    return wishart - q + 1, (wishart - q + 1) / wishart


def _depends_on_earlier_rows(
    xp: ModuleType, matrix: Data, is_active: Data, dtype: np.dtype
) -> Data:
    """`(q,)` flags, of which the first that is set is for a combination of the rows before it."""
    # Columns may be in any units, and rows have any sizes.
    scaled = _without_derivatives(xp, xp.where(is_active[..., None], matrix, 0))
    for axis in -2, -1:
        sizes = xp.abs(scaled).max(axis=axis, keepdims=True)
        scaled = scaled / xp.where(sizes > 0, sizes, 1)
    q, k = matrix.shape[-2:]
    padded = xp.concatenate([scaled, xp.zeros((*scaled.shape[:-1], max(q - k, 0)))], axis=-1)
    remainders = xp.diagonal(xp.linalg.qr(padded.mT, mode="r"), axis1=-2, axis2=-1)
    return xp.abs(remainders) < 8 * np.finfo(dtype).eps * k**0.5


def _by_row(xp: ModuleType, values: Data, is_active: Data, given: _Restrictions) -> Data:
    """The argument `value`, which has no entry for a name's output that is not fitted."""
    if not values.ndim:
        return xp.asarray(values)
    n_rows = is_active.shape[-1]
    if given.are_names and xp is np:
        n_rows = int(is_active.sum(axis=-1).max()) or len(values)
    is_unknown = given.are_names and xp is not np
    if values.ndim > 1 or (len(values) > n_rows if is_unknown else len(values) != n_rows):
        raise ValueError(
            f"value must be one number, or one for each of the {n_rows} restrictions, not shape "
            f"{values.shape}."
        )
    positions = xp.maximum(is_active.cumsum(axis=-1) - 1, 0)
    # Too few values, which a transform may hide, give NaN.
    return xp.append(values, xp.nan)[xp.minimum(positions, len(values))]


def _without_derivatives(xp: ModuleType, values: Data) -> Data:
    return values if xp is np else jax.lax.stop_gradient(values)


# Reading the restrictions, and naming the one at fault.


def _read_restrictions(fit: Estimate, restrictions: Any) -> _Restrictions:
    k = fit._errors.shape[-1]
    if isinstance(restrictions, Mapping) or _as_names(restrictions) is not None:
        positions = list(dict.fromkeys(_positions(fit, restrictions)))
        if not positions:
            raise ValueError("wald_test needs at least one restriction.")
        return _Restrictions(matrix=np.equal.outer(positions, np.arange(k)), are_names=True)
    matrix = as_numbers(restrictions, "restrictions")
    if matrix.ndim not in (1, 2) or matrix.shape[-1] != k or not matrix.size:
        raise ValueError(
            f"restrictions must be names, or a matrix with a column for each of the {k} estimates "
            f"{_listed(_full_names(fit))}, not shape {matrix.shape}."
        )
    checks.require(matrix, "restrictions", checks.FINITE)
    return _Restrictions(matrix=matrix.reshape(-1, k), are_names=False)


def _as_names(names: Any) -> list[str] | None:
    """One name or a collection of them as a list, or None if this is a matrix."""
    if isinstance(names, str):
        return [names]
    if isinstance(names, jax.Array) or not (
        hasattr(names, "__iter__") and hasattr(names, "__len__")
    ):
        return None
    if len(getattr(names, "shape", (0,))) != 1:
        return None
    is_text = not len(names) or any(isinstance(name, str) for name in names)
    return [str(name) for name in names] if is_text else None


def _positions(fit: Estimate, restrictions: Any) -> list[int]:
    """The estimates that names stand for, output by output."""
    outputs, names = fit._outputs or [None], fit._names
    if not isinstance(restrictions, Mapping):
        restrictions = dict.fromkeys(outputs, restrictions)
    elif fit._outputs is None:
        raise TypeError(
            "A dict of restrictions picks outputs, and this fit has one. Pass the names in a list, "
            "and what they should equal as value=."
        )
    places: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        places.setdefault(name, []).append(place)
    positions = []
    for output, wanted in restrictions.items():
        if output not in outputs:
            raise ValueError(f"This fit has no output {output!r}. It has {_listed(outputs)}.")
        first = outputs.index(output) * len(names)
        listed = _as_names(wanted)
        for name in [str(wanted)] if listed is None else listed:
            found = places.get(name) or _entries_of(name, fit)
            positions += [first + place for place in found]
    return positions


def _entries_of(name: str, fit: Estimate) -> list[int]:
    """The places of a category's indicators, or of the entries of a curve's parameter."""
    names = fit._names
    starts = tuple(name + sign for sign in fit._entry_signs)
    if found := [place for place, known in enumerate(names) if known.startswith(starts)]:
        return found
    if name in map(str, getattr(fit, "effects", ())):
        raise ValueError(
            f"wald_test cannot test {name!r}: its effects are absorbed, and so have no standard "
            "errors. Fit it as indicator columns of X."
        )
    similar = difflib.get_close_matches(name, names)
    hint = f" Did you mean one of {similar}?" if similar else ""
    raise ValueError(
        f"wald_test cannot test {name!r}, which is none of the estimates {_listed(names)}."
        + (spelling.near_misses([name], names).removesuffix(" Rename them.") or hint)
    )


def _full_names(fit: Estimate) -> list[str]:
    outputs = fit._outputs
    return [f"{name} for {o}" for o in outputs for name in fit._names] if outputs else fit._names


def _listed(names: list[Any]) -> str:
    return str(names[:_MOST_NAMES])[:-1] + (", ...]" if len(names) > _MOST_NAMES else "]")


def _why_untestable(
    fit: Estimate,
    given: _Restrictions,
    lacks_error: np.ndarray,
    is_active: np.ndarray,
    is_redundant: np.ndarray,
    is_too_many: np.ndarray,
) -> str:
    """What one fit cannot test and why, as the rest of a sentence."""
    names, is_named = np.array(_full_names(fit), object), np.asarray(given.matrix) != 0
    tested = _listed(names[is_named.any(axis=0)].tolist())
    if (is_missing := lacks_error.any(axis=0)).any():
        reason = fit._why_missing(is_missing) or "the absorbed effects include the intercept"
        return f"{_listed(names[is_missing].tolist())}: there is no standard error where {reason}"
    if given.are_names and not is_active.any():
        return f"{tested}, which the model holds fixed"
    if not (given.are_names or is_active.all()):
        row = int(is_active.argmin())
        held = names[is_named[row]].tolist()
        fault = f"the model holds {_listed(held)} fixed" if held else "it is all zeros"
        return f"row {row} of restrictions: {fault}"
    if is_redundant.any():
        return f"row {is_redundant.argmax()} of restrictions, which follows from the rows before it"
    if is_too_many:
        assert fit._n_clusters is not None
        return (
            f"{is_active.sum()} restrictions at once, on {tested}: the "
            f"{float(np.min(np.asarray(fit._n_clusters))):,.0f} clusters give too few degrees of "
            "freedom. Test fewer, or use finer clusters"
        )
    return (
        f"{tested}: some combination of these has no variance, as when the fit is exact, has no "
        "intercept to test, or has too few rows or clusters that tell them apart. A model from a "
        "file before format 8 may have rounded the variance away"
    )
