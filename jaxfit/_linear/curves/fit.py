"""`fit_curve`, and what it checks on the host."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._data import checks
from jaxfit._data.arrays import as_vector
from jaxfit._data.precision import Data, float_dtype
from jaxfit._data.weights import as_weights
from jaxfit._linear import shell
from jaxfit._linear.clusters import as_clusters
from jaxfit._linear.curves import core
from jaxfit._linear.curves.formula import Formula, as_input, as_params, names_of, ravel
from jaxfit._linear.curves.model import CurveFit
from jaxfit._linear.penalties import as_sides
from jaxfit._linear.problem import Training
from jaxfit._linear.summary import CURVE_ADVICE
from jaxfit._parallel.mesh import place_rows
from jaxfit._parallel.programs import in_standard_modes
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import ConvergenceWarning, Status, warn, warn_on_failure
from jaxfit.losses import Huber, Loss
from jaxfit.losses._user import as_loss

_MOST_PARAMETERS = 4096


@in_standard_modes
def fit_curve(
    model: Callable[[Any, Any], Array],
    params: Any,
    X: Any,
    y: ArrayLike,
    loss: Loss | Callable[[Array, Array], Array] = Huber(),
    *,
    sample_weight: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    bounds: tuple[Any, Any] | None = None,
    covariance: Literal["robust", "classical"] = "robust",
    clusters: ArrayLike | None = None,
    max_steps: ArrayLike = 1000,
    tol: ArrayLike | None = None,
) -> CurveFit:
    """Fit `model(params, X)` to `y`, with the scale and the standard errors of `fit_linear`.

    The result is the minimum nearest to the start. Works under `jit`, `vmap` and `grad`, with the
    derivatives of the solution itself, which also reach arrays that `model` closes over.

    Args:
        model: a JAX function with forward-mode derivatives, which gives `(n,)` raw predictions.
        params: where to start: any pytree of up to 4,096 numbers.
        X: any pytree of arrays, which reaches `model` neither centred nor reshaped. A dataframe
            reaches it as a dict of its numeric columns, and integers as floats unless they index.
        y: shape `(n,)` or `(n, 1)`.
        bounds: `(lower, upper)`. Each is None, one number, or a pytree like `params`, in which a
            dict may leave keys out. A start outside them is moved onto them.
        loss, sample_weight, frequency, offset: as in `fit_linear`.
        covariance, clusters, max_steps, tol: likewise.

    Raises:
        TypeError, ValueError: for input that cannot be fitted, such as a curve that is NaN at its
            start. Under a transform, bad values give `Status.INVALID_INPUT` instead.

    Warns:
        ConvergenceWarning: if no single minimum was reached. Under a transform, read `.status`.
    """
    params, rows = as_params(params), ("y", as_vector(y, "y"))
    X = as_input(model, params, X)
    checks.require_rows(rows[1], "y")
    formula, start = Formula.of(model, params, X, len(rows[1])), ravel(jax.tree.leaves(params))
    if (k := len(start)) > _MOST_PARAMETERS:
        raise ValueError(f"params has {k} numbers, and the limit is {_MOST_PARAMETERS}.")
    shell.require_one_output(loss := as_loss(loss, len(rows[1])))
    if bounds is not None:
        lower, upper = as_sides(bounds)
        bounds = _side(lower, params, -np.inf), _side(upper, params, np.inf)
    penalty, limits, form = shell.as_options(
        loss,
        start,
        names=names_of(params),
        covariance=covariance,
        bounds=bounds,
        max_steps=max_steps,
        tol=tol,
    )
    if bounds is not None:
        start = (jnp if is_traced((start, penalty)) else np).clip(start, *penalty[-2:])

    weights, dtype = as_weights(sample_weight, frequency, rows), float_dtype()
    targets, shift = shell.as_targets(y, offset, rows, weights.total, loss, centres=False)
    weights = weights._replace(total=place_rows(weights.total, None))
    columns = X, targets.astype(dtype), shift, as_clusters(clusters, rows, weights.total)
    data = Training(*columns, *weights, np.zeros(k, dtype), np.zeros((), dtype))
    options = loss, penalty, limits
    is_hidden = is_traced((start, data, options)) or loss.holds_tracers or formula.holds_tracers
    frame, found = core.fit_one(formula, start, data, options, form, is_hidden)
    fit = core.assemble(frame, penalty, found, form)
    fit = fit._replace(
        params=formula.unravel(fit.params), _model=model, _has_offset=offset is not None
    )
    if not is_traced(fit.status):
        _report(fit.status, formula, start, data)
    return fit


def _side(given: Any, params: Any, far: float) -> Data:
    """One side of the bounds, with an entry for each parameter."""

    def filled(bound: Any, part: Any) -> list[Any]:
        leaves = jax.tree.leaves(part)
        if bound is None or np.isscalar(bound) or getattr(bound, "shape", None) == ():
            xp: Any = jnp if is_traced(bound) else np
            return [xp.full(leaf.shape, far if bound is None else bound) for leaf in leaves]
        if hasattr(part, "shape") and np.shape(bound) == part.shape:
            return [bound if hasattr(bound, "shape") else [far if b is None else b for b in bound]]
        parts = {} if hasattr(part, "shape") else _children(part)
        in_order = _is_positional(bound, part)
        given = dict(zip(parts, bound, strict=True)) if in_order else _children(bound)
        is_short = isinstance(bound, list | tuple) and len(given) < len(parts)
        if is_short or not (parts and given.keys() <= parts.keys()):
            raise ValueError(
                f"Each side of bounds must be None, one number, or a pytree like params. "
                f"{bound!r} does not match {jax.tree.map(np.shape, part)!r}."
            )
        pairs = ((given.get(name), own) for name, own in parts.items())
        return [entry for pair in pairs for entry in filled(*pair)]

    return ravel(filled(given, params))


def _is_positional(bound: Any, part: Any) -> bool:
    """Whether `bound` lists an entry for each item of a container that has an order of its own."""
    is_list = type(bound) in (list, tuple) or hasattr(bound, "shape")
    return is_list and isinstance(part, list | tuple) and len(bound) == len(part)


def _children(node: Any) -> dict[str, Any]:
    """By their keys, attributes or positions, as text."""
    found = jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in found}


def _report(status: Array, formula: Formula, start: Data, data: Training) -> None:
    """Raise or warn about a fit that failed."""
    if int(status) == Status.INVALID_INPUT:
        values, slopes = core.tangent(formula, start, data.X, data.weights)
        name = "model(params, X)"
        if jnp.isfinite(values).all():
            # On a CPU the maximum of many values can pass over a NaN, and a sum cannot.
            name, values = f"The derivative of {name}", jnp.abs(slopes / len(slopes)).sum(axis=0)
        if (bad := ~jnp.isfinite(values)).any():
            row = int(bad.argmax())
            raise ValueError(
                f"{name} is {float(values[row])} in row {row} at the start. Start from other "
                "params, or if that row of X is missing a value, drop it or give it weight 0."
            )
    if int(status) == Status.RANK_DEFICIENT:
        warn(f"fit_curve: {CURVE_ADVICE[Status.RANK_DEFICIENT]}", ConvergenceWarning)
    warn_on_failure(status, "fit_curve", CURVE_ADVICE)
