"""From findings to a model in the user's units.

The arrays are small, so NumPy does this work unless it is traced, and nothing is compiled for it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfit._kernels import Metric
from jaxfit._linear.arguments import Penalty
from jaxfit._linear.findings import Findings
from jaxfit._linear.inference import Covariance
from jaxfit._linear.model import LinearFit
from jaxfit._linear.problem import Form, Frame
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import Status, is_converged


def on_either(function: Callable) -> Callable:
    """From `function(xp, frame, penalty, found, form)` to a function that chooses its `xp`."""

    @program("form")
    def traced(frame: Frame, penalty: Penalty, found: Findings, form: Form) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(jnp, frame, penalty, found, form)

    def call(frame: Frame, penalty: Penalty, found: Findings, form: Form) -> Any:
        if is_traced((frame, penalty, found)):
            return traced(frame, penalty, found, form)
        with np.errstate(all="ignore"):
            result = function(np, *jax.tree.map(np.asarray, (frame, penalty, found)), form)
        return jax.device_put(result)

    return call


@on_either
def assemble(xp: Any, frame: Any, penalty: Penalty, found: Any, form: Form) -> LinearFit:
    """The linear model."""
    solution, units, to_user = found.solution, frame.units, None
    if form.is_factorised:
        first = xp.append(xp.ones_like(frame.shift), -frame.x_centres.sum(axis=0) / units)
        to_user = xp.diag(xp.append(first[0], 1 / units))
        to_user = xp.vstack([first, to_user[1:]])
    # An exact fit's zeros come out as the solver's last threshold, which is not part of the answer.
    is_exact = frame.valid & is_converged(solution.status) & (solution.spread == 0)
    is_residue = is_exact & (xp.abs(solution.coef) <= 2 * solution.scale)
    coef = solution.coef - _fixed(xp, xp.where(is_residue, solution.coef, 0))
    slopes, on_bound = within_bounds(xp, coef[1:], units, penalty)

    is_absent = xp.arange(len(coef)) < (not form.intercept)
    fields = estimate_fields(xp, frame, found, to_user, xp.append(False, on_bound), is_absent)
    l1 = xp.zeros_like(penalty.l2) if penalty.l1 is None else penalty.l1
    is_penalised, is_usable = (
        (penalty.l2 > 0) | (not form.is_factorised),
        ~xp.isnan(fields["scale"]),
    )
    return LinearFit(
        **fields | {"_errors": xp.where(is_penalised, xp.nan, fields["_errors"])},
        coef=xp.where(is_usable, slopes, xp.nan),
        l1=l1,
        _base=xp.where(is_usable, frame.shift + coef[0], xp.nan),
        _y_centre=frame.y_centre,
        _y_spread=frame.scale,
        _x_centres=frame.x_centres,
        _penalised=is_penalised,
        _group=xp.zeros((), xp.int32),
    )


def within_bounds(xp: Any, coef: Any, units: Any, penalty: Penalty) -> tuple[Any, Any]:
    """`coef / units`, with exactly the user's bound where it lies on one, and flags for those."""
    if penalty.l1 is None:
        return coef / units, xp.zeros(len(coef), bool)
    is_low, is_high = coef <= penalty.lower * units, coef >= penalty.upper * units
    slopes = xp.where(is_low, penalty.lower, xp.where(is_high, penalty.upper, coef / units))
    return slopes, is_low | is_high


def estimate_fields(
    xp: Any, frame: Any, found: Any, to_user: Any, on_bound: Any, is_absent: Any
) -> dict[str, Any]:
    """The fields of an `Estimate` of `to_user @ coef`, some of whose `(k,)` entries are absent."""
    solution, covariance, rank = found.solution, found.covariance, found.rank
    is_usable = frame.valid & (solution.status != Status.DIVERGED)
    is_minimum, status = frame.valid & is_converged(solution.status), solution.status
    errors = xp.full(len(on_bound), xp.nan, solution.scale.dtype)
    correlation = xp.zeros((0, 0), errors.dtype)
    if solution.basis is not None:
        # A loss that ignores far rows can be left with none for some column.
        has_lost = solution.metric.rank < rank
        lesser = jax.tree.map(
            functools.partial(xp.where, has_lost), solution.metric, solution.basis
        )
        rank, is_free = lesser.rank, _undetermined(xp, lesser, _fixed(xp, to_user)) & ~is_absent
        status = xp.where(is_minimum & (rank < (~is_absent).sum()), Status.RANK_DEFICIENT, status)
        if covariance.root is not None:
            errors, correlation = _errors_and_correlation(xp, covariance, to_user)
            is_known = is_minimum & (covariance.dof > 0) & (frame.n_rows > found.rank)
            errors = xp.where(
                is_known & ~(is_free | on_bound | found.has_collapsed), errors, xp.nan
            )
    return {
        "scale": xp.where(is_usable, solution.spread, xp.nan),
        "loss": found.loss,
        "status": xp.where(frame.valid, status, Status.INVALID_INPUT).astype(xp.int32),
        "n_steps": solution.n_steps,
        "rank": rank,
        "r_squared": xp.where(is_usable, found.r_squared, xp.nan),
        "deviance": xp.where(is_usable, found.deviance, xp.nan),
        "_positive_scale": solution.scale,
        "_errors": errors,
        "_correlation": correlation,
        "_dof": covariance.dof,
        "_on_bound": on_bound.any(),
        "_method": covariance.method,
    }


def _fixed(xp: Any, values: Any) -> Any:
    return values if xp is np else lax.stop_gradient(values)


def _errors_and_correlation(xp: Any, covariance: Covariance, to_user: Any) -> tuple[Any, Any]:
    """`(k,)` standard errors and `(k, k)` correlations of `to_user @ coef`."""
    root = to_user @ covariance.root
    sizes = _fixed(xp, xp.abs(root).max(axis=1))
    root = root / xp.where(sizes == 0, 1, sizes)[:, None]
    matrix = root @ (covariance.middle @ root.T)
    errors = xp.sqrt(xp.where(sizes == 0, 1, xp.diag(matrix)))
    return sizes * errors, matrix / xp.outer(errors, errors)


def _undetermined(xp: Any, metric: Metric, to_user: Any) -> Any:
    """`(k,)`, which entries of `to_user @ coef` could change without changing the fit."""
    constant = xp.diag(metric.projector) == 0
    free = (xp.eye(len(constant), dtype=to_user.dtype) - metric.projector) * ~constant[None]
    shares = xp.abs(to_user @ free).max(axis=1) / xp.abs(to_user).max(axis=1)
    limit = xp.finfo(shares.dtype).eps ** 0.5 * xp.maximum(xp.linalg.norm(free), 1)
    return (shares > limit) | constant
