"""A fit in words."""

from typing import TYPE_CHECKING

import numpy as np
from jax import Array

from jaxfit._linear.inference import Method
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import Status

if TYPE_CHECKING:
    from jaxfit._linear.estimate import Estimate

ADVICE = {
    Status.MAX_STEPS: (
        "The fit ran out of steps before it converged. Raise max_steps. With a loss of your own, "
        "also check that it is smooth, or straight on both sides of the target."
    ),
    Status.STALLED: (
        "The fit stalled short of the minimum. The loss must be smooth, or straight on both "
        "sides of the target."
    ),
    Status.DIVERGED: "The loss or its derivatives overflowed or were NaN. Check the loss.",
}
"""In place of the advice on learning rates, which a linear fit does not have."""

MM_ADVICE = dict.fromkeys(
    ADVICE, "The fit did not settle on a minimum. Try another key, or enable jax_enable_x64."
)

CURVE_ADVICE = {
    Status.MAX_STEPS: (
        "The fit ran out of steps before it converged. Start nearer, or raise max_steps."
    ),
    Status.STALLED: (
        "The fit stalled short of a minimum. The curve must be smooth in its parameters, and "
        "defined all round the minimum. Start nearer, set bounds, or enable jax_enable_x64."
    ),
    Status.DIVERGED: "A derivative overflowed or was NaN. Start nearer, or set bounds.",
    Status.RANK_DEFICIENT: (
        "Where the fit ended, the rows do not determine every parameter. The curve may be flat "
        "there, or two parameters may do one job. Start nearer, or fix a parameter."
    ),
}


def why_no_errors(fit: "Estimate", errors: Array) -> str | None:
    """Why any of `errors` is NaN, as far as can be seen."""
    if fit._method in (Method.NONE, Method.INTERACTING):
        return fit._method.value
    if is_traced((fit, errors)):
        return None
    missing = np.isnan(np.asarray(errors)).reshape(*fit.status.shape, -1).any(axis=-1)
    is_penalised = getattr(fit, "_penalised", False)
    reasons = {
        "the fit did not converge": ~fit.converged,
        "l1 or l2 biases the coefficients, so that intervals would miss": is_penalised,
        "the rows all lie in one cluster": (fit._dof <= 0) & ("cluster" in fit._method.value),
        "the rows do not outnumber the coefficients": fit._dof <= 0,
        "over half the rows are exact, so the scale says nothing of the others": (
            (fit.scale == 0) & np.isnan(np.asarray(fit._errors)[..., 1:]).all(axis=-1)
        ),
        "columns are constant or depend on one another": fit.status == Status.RANK_DEFICIENT,
        "a coefficient lies on its bound": fit._on_bound,
        "so many rows lie on the fit that the noise has no density": fit._method.is_for_kink,
        "the loss has no curvature at the fit": True,
    }
    found = []
    for reason, holds in reasons.items():
        if (missing & np.asarray(holds)).any():
            found.append(reason)
        missing = missing & ~np.asarray(holds)
    return ", or ".join(found) or None


def require_one(fit: "Estimate") -> None:
    """Refuse to describe a batch, or what a transform hides."""
    if is_traced(fit) or fit.status.ndim:
        raise ValueError(
            "summary() describes one fit, outside any transform. Take fit i of a batch with "
            "jax.tree.map(lambda leaf: leaf[i], fits)."
        )


def describe_fit(
    fit: "Estimate", names: list[str], values: np.ndarray, advice: dict[Status, str] = ADVICE
) -> str:
    """The text of `summary`, for the `(k,)` estimates."""
    title = f"Loss {fit.loss!r}, scale {float(fit.scale):.6g}"
    title += f", {max(float(fit._dof), 0):.8g} residual degrees of freedom"
    return "\n".join([title, "", *_table(fit, names, values), "", *_notes(fit, advice)])


def _table(fit: "Estimate", names: list[str], values: np.ndarray) -> list[str]:
    # SciPy takes a while to import, and JAX longer still to compile its equivalents.
    from scipy.special import stdtr, stdtrit

    errors, dof = np.asarray(fit._errors, np.float64), float(fit._test_dof)
    with np.errstate(all="ignore"):
        reach, statistics = stdtrit(dof, 0.975) * errors, values / errors
    p_values = 2 * stdtr(dof, -np.abs(statistics))
    numbers = np.column_stack(
        [values, errors, values - reach, values + reach, statistics, p_values]
    )
    headings = "estimate", "std. error", "2.5%", "97.5%", "t" if dof < np.inf else "z", "p-value"
    formats, width = [(13, 6)] * 4 + [(11, 4), (11, 3)], max(map(len, names))
    lines = [
        " " * width + "".join(f"{h:>{w}}" for h, (w, _) in zip(headings, formats, strict=True))
    ]
    for name, row in zip(names, numbers, strict=True):
        cells = "".join(f"{v:>{w}.{d}g}" for v, (w, d) in zip(row, formats, strict=True))
        lines.append(f"{name:<{width}}" + cells.replace("nan", "  -"))
    return lines


def _notes(fit: "Estimate", advice: dict[Status, str]) -> list[str]:
    kind = "Pseudo " if fit._method.is_for_kink else "" if fit.loss.is_least_squares else "Robust "
    measures = {f"{kind}R-squared": float(fit.r_squared), "Deviance": float(fit.deviance)}
    notes = [f"{name}: {value:.6g}." for name, value in measures.items() if np.isfinite(value)]
    status = Status(int(fit.status))
    notes.append(f"Status: {status.name} after {int(fit.n_steps)} steps.")
    if status not in (Status.CONVERGED, Status.PRECISION_LIMIT):
        notes.append(advice.get(status, status.message))
    if np.isfinite(np.asarray(fit._errors)).any():
        notes.append(f"Standard errors: {fit._method.value}.")
    if reason := why_no_errors(fit, fit._errors):
        notes.append(f"No standard error is given where {reason}.")
    if fit.scale == 0:
        notes.append("Over half the rows are fitted exactly, which leaves no noise to measure.")
    return notes
