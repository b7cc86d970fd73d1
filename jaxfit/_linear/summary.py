"""A fit in words."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_scalar
from jaxfit._linear.design import MOST_COLUMNS
from jaxfit._linear.inference import Method
from jaxfit._model import Model, at_own_precision
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced, static
from jaxfit._status import Status, is_converged, warn
from jaxfit.losses import Loss
from jaxfit.losses._functions import PROBABILITY


def student_quantile(level: Array, dof: Array) -> Array:
    """The `t` within which Student's distribution has mass `level`. `dof` may be infinite."""
    z = -special.ndtri((1 - level) / 2)
    # Fisher's series, from Abramowitz and Stegun 26.7.5, takes over where `betainc` loses digits.
    terms = (1, 1), (5, 16, 3), (3, 19, 17, -15), (79, 776, 1482, -1920, -945)
    series = z + sum(
        z * jnp.polyval(jnp.array(term, z.dtype), z * z) / divisor / dof**power
        for power, (term, divisor) in enumerate(zip(terms, (4, 96, 384, 92160), strict=True), 1)
    )
    few, tail = lax.stop_gradient((jnp.minimum(dof, 100), 1 - level))

    def halve(i: Array, log_t: Array) -> Array:
        beyond = special.betainc(few / 2, 0.5, few / (few + jnp.exp(2 * log_t)))
        return log_t + jnp.where(beyond > tail, 20, -20) * jnp.exp2(-i.astype(z.dtype))

    exact = jnp.exp(lax.fori_loop(0, 50, halve, jnp.zeros_like(series)))
    return jnp.where(dof < 100, exact, series)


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


class Estimate(Model):
    """`k` estimated numbers, with their errors and the noise's scale."""

    scale: Array
    loss: Loss
    status: Array
    n_steps: Array
    rank: Array
    r_squared: Array
    deviance: Array
    _positive_scale: Array
    """The solver's scale, which stops at rounding level where `scale` is 0."""
    _errors: Array
    """`(k,)` standard errors."""
    _correlation: Array
    """`(k, k)`, or `(0, 0)` if there are no errors."""
    _dof: Array
    _on_bound: Array
    _method: Method = static()

    @property
    def converged(self) -> Array:
        """Whether the fit is a minimum. With `Status.RANK_DEFICIENT` it is one of many."""
        return is_converged(self.status)

    @property
    @at_own_precision
    def covariance(self) -> Array:
        """`(k, k)`, for the `k` rows of `summary` in their order."""
        if (k := self._errors.shape[-1]) > MOST_COLUMNS + 1 and not self._correlation.shape[-1]:
            raise ValueError(f"A penalised fit of {k:,} coefficients has no covariance.")
        errors = self._checked(self._errors)
        correlation = self._correlation if self._correlation.shape[-1] else jnp.nan
        return errors[..., :, None] * correlation * errors[..., None, :]

    @property
    def _dtype(self) -> Any:
        return self.scale.dtype

    @property
    def _test_dof(self) -> Any:
        """Of Student's t. Fisher's information estimates no spread, and so takes the normal."""
        return self._dof + (jnp.inf if self._method is Method.FISHER else 0)

    def _checked(self, errors: Array) -> Array:
        if reason := why_no_errors(self, errors):
            warn(f"Standard errors are NaN where {reason}.")
        return errors

    def _limits(self, values: Array, level: ArrayLike) -> Array:
        """The `(k, 2)` confidence limits of the `(k,)` values."""
        errors, share = self._checked(self._errors), as_scalar(level, "level", PROBABILITY)
        return _intervals(values, errors, self._test_dof, share)


@program()
def _intervals(values: Array, errors: Array, dof: Array, level: Any) -> Array:
    width = student_quantile(level, dof)[..., None] * errors
    return jnp.stack([values - width, values + width], axis=-1)
