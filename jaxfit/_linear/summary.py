"""What a fitted linear model and a fitted curve both report: errors, intervals and `summary()`."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_scalar
from jaxfit._data.precision import Data
from jaxfit._data.spelling import printable
from jaxfit._kernels import dot
from jaxfit._linear.arguments import MOST_COLUMNS
from jaxfit._linear.inference import Method
from jaxfit._model import Model, at_own_precision
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced, static
from jaxfit._status import Status, is_converged, warn
from jaxfit.losses import Loss
from jaxfit.losses._functions import PROBABILITY

LINEAR_ADVICE = {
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
"""What to tell the user in place of `Status.message`, which speaks of learning rates."""


class Estimate(Model):
    """The base of `LinearFit` and `CurveFit`: `k` estimates, their errors, and the noise's scale.

    `LinearFit` describes the public fields.
    """

    scale: Array
    loss: Loss
    status: Array
    n_steps: Array
    rank: Array
    r_squared: Array
    deviance: Array
    dispersion: Array | None
    _positive_scale: Array
    """The solver's scale, which stops at rounding level where `scale` is 0."""
    _errors: Array
    """`(k,)` standard errors, and NaN where there is no valid one."""
    _root: Array
    _middle: Array
    """Both `(k, k)`, or `(0, 0)` if there are no errors. `_root @ _middle @ _root.T` is the
    covariance, with the prediction at the centres of the columns in place of an intercept. In this
    form it keeps its digits when columns nearly cancel."""
    _n_rows: Array
    """The size of the sample, in which a row counts `frequency` times. NaN if it is not known."""
    _n_clusters: Array | None
    """How many clusters each of the one or two columns of `clusters` has."""
    _dof: Array
    """The residual degrees of freedom: the rows less the rank, or the clusters less one."""
    _error_dofs: Array | None
    """With clusters, the `(k,)` degrees of freedom of each error, and 0 where it has none."""
    _on_bound: Array
    """Whether any estimate lies on its bound."""
    _method: Method = static()

    @property
    def converged(self) -> Array:
        """Whether the fit is a minimum. With `Status.RANK_DEFICIENT` it is one of many."""
        return is_converged(self.status)

    @property
    @at_own_precision
    def covariance(self) -> Array:
        """The `(k, k)` covariance of the estimates, in the order in which `summary` lists them."""
        k, has_root = self._errors.shape[-1], self._root.shape[-1] > 0
        if k > MOST_COLUMNS + 1 and not has_root:
            raise ValueError(f"A penalised fit of {k:,} coefficients has no covariance.")
        errors = self._warn_if_missing()
        if not has_root:
            return errors[..., :, None] * errors[..., None, :]
        root = self._root_of_estimates
        covariance = dot(root, dot(self._middle, root.mT))
        return jnp.where(
            jnp.isnan(errors[..., :, None] + errors[..., None, :]), jnp.nan, covariance
        )

    @property
    def _root_of_estimates(self) -> Array:
        """`_root`, with a row for each estimate."""
        return self._root

    @property
    def _dtype(self) -> np.dtype:
        return self.scale.dtype

    @property
    def _test_dof(self) -> Array:
        """Student's `(k,)` or `(1,)` degrees of freedom: infinite if no variance was estimated."""
        if self._error_dofs is not None:
            return self._error_dofs
        return self._dof[..., None] + (jnp.inf if self._method is Method.FISHER else 0)

    def _warn_if_missing(self, is_wanted: np.ndarray | bool = True) -> Array:
        """Return `_errors`, with a warning that says why if any that `is_wanted` is NaN."""
        if reason := _why_no_errors(self, is_wanted):
            warn(f"Standard errors are NaN where {reason}.")
        return self._errors

    def _confidence_limits(self, estimates: Array, level: ArrayLike) -> Array:
        """The `(k, 2)` lower and upper limits of the `(k,)` estimates."""
        errors = self._warn_if_missing()
        return _intervals(estimates, errors, self._test_dof, as_scalar(level, "level", PROBABILITY))


@program()
def _intervals(estimates: Array, errors: Array, dof: Array, level: Data) -> Array:
    margin = student_quantile(jnp.asarray(level), dof) * errors
    return jnp.stack([estimates - margin, estimates + margin], axis=-1)


def student_quantile(level: Array, dof: Array) -> Array:
    """The `t` with `P(|T| <= t) = level` under Student's distribution. `dof` may be infinite.

    It is written in JAX so that confidence intervals work under a transform.
    """
    z = -special.ndtri((1 - level) / 2)
    # Fisher's series, from Abramowitz and Stegun 26.7.5, takes over where `betainc` loses digits.
    terms = (1, 1), (5, 16, 3), (3, 19, 17, -15), (79, 776, 1482, -1920, -945)
    series = z + sum(
        z * jnp.polyval(jnp.array(term, z.dtype), z * z) / divisor / dof**power
        for power, (term, divisor) in enumerate(zip(terms, (4, 96, 384, 92160), strict=True), 1)
    )
    small_dof, tail = lax.stop_gradient((jnp.minimum(dof, 100), 1 - level))

    def bisect(i: Array, log_t: Array) -> Array:
        beyond = special.betainc(small_dof / 2, 0.5, small_dof / (small_dof + jnp.exp(2 * log_t)))
        return log_t + jnp.where(beyond > tail, 20, -20) * jnp.exp2(-i.astype(z.dtype))

    exact = jnp.exp(lax.fori_loop(0, 50, bisect, jnp.zeros_like(series)))
    return jnp.where(dof < 100, exact, series)


def _why_no_errors(fit: Estimate, is_wanted: np.ndarray | bool = True) -> str | None:
    """Why errors that are wanted are NaN, or None if none is, or a transform hides them."""
    if fit._method in (Method.NONE, Method.INTERACTING):
        return fit._method.value
    if is_traced(fit):
        return None
    is_penalised = getattr(fit, "_penalised", False)
    is_absorbed = fit._error_dofs is not None and (np.asarray(fit._error_dofs) == 0).any(axis=-1)
    applies_to = {
        "the fit did not converge": ~fit.converged,
        "l1 or l2 biases the coefficients, so that intervals would miss": is_penalised,
        "the rows all lie in one cluster": (fit._dof <= 0) & ("cluster" in fit._method.value),
        "the rows do not outnumber the coefficients": fit._dof <= 0,
        "over half the rows are exact, so the scale says nothing of the others": (
            (fit.scale == 0) & np.isnan(np.asarray(fit._errors)[..., 1:]).all(axis=-1)
        ),
        "a column varies in only one cluster, or nearly so, and the fit absorbs its noise": (
            is_absorbed
        ),
        "columns are constant or depend on one another": fit.status == Status.RANK_DEFICIENT,
        "a coefficient lies on its bound": fit._on_bound,
        "so many rows lie on the fit that the noise has no density": fit._method.is_for_kink,
        "the loss has no curvature at the fit": True,
    }
    # Each fit of a batch is explained by the first reason that applies to it.
    is_missing = np.isnan(np.asarray(fit._errors)) & is_wanted
    if (is_fitted := getattr(fit, "_is_fitted", None)) is not None:
        is_missing &= np.asarray(is_fitted)
    is_unexplained = is_missing.any(axis=-1)
    reasons = []
    for reason, applies in applies_to.items():
        if (is_unexplained & np.asarray(applies)).any():
            reasons.append(reason)
        is_unexplained = is_unexplained & ~np.asarray(applies)
    return ", or ".join(reasons) or None


def require_single_fit(fit: Estimate) -> None:
    """Refuse to summarise a batch of fits, or a fit that a transform hides."""
    if is_traced(fit) or fit.status.ndim:
        raise ValueError(
            "summary() describes one fit, outside any transform. Take fit i of a batch with "
            "jax.tree.map(lambda leaf: leaf[i], fits)."
        )


def summary_text(
    fit: Estimate, names: list[str], estimates: np.ndarray, advice: dict[Status, str]
) -> str:
    """The text of `summary()` for the `(k,)` estimates. `advice` words a failed status."""
    title = f"Loss {fit.loss!r}, scale {float(fit.scale):.6g}"
    title += f", {max(float(fit._dof), 0):.8g} residual degrees of freedom"
    return "\n".join([title, "", *_table(fit, names, estimates), "", *_notes(fit, advice)])


def _table(fit: Estimate, names: list[str], estimates: np.ndarray) -> list[str]:
    # SciPy takes a while to import, and JAX longer still to compile its equivalents.
    from scipy.special import stdtr, stdtrit

    errors, dof = np.asarray(fit._errors, np.float64), np.asarray(fit._test_dof, np.float64)
    with np.errstate(all="ignore"):
        margin, statistics = stdtrit(dof, 0.975) * errors, estimates / errors
    p_values = 2 * stdtr(dof, -np.abs(statistics))
    columns = [
        # The heading, the values, the width, and the significant digits.
        ("estimate", estimates, 13, 6),
        ("std. error", errors, 13, 6),
        ("2.5%", estimates - margin, 13, 6),
        ("97.5%", estimates + margin, 13, 6),
        ("t" if dof[0] < np.inf else "z", statistics, 11, 4),
        ("p-value", p_values, 11, 3),
    ]
    names = list(map(printable, names))
    if fit._error_dofs is not None and fit._method in (Method.CR2, Method.POWELL_CR2):
        columns.insert(-1, ("df", np.where(np.isnan(errors), np.nan, dof), 9, 3))
    name_width = max(map(len, names))
    lines = [f"{name:<{name_width}}" for name in ["", *names]]
    for heading, values, width, digits in columns:
        cells = ["-" if np.isnan(value) else f"{float(value):.{digits}g}" for value in values]
        lines = [
            f"{line}{cell:>{width}}" for line, cell in zip(lines, [heading, *cells], strict=True)
        ]
    return lines


def _notes(fit: Estimate, advice: dict[Status, str]) -> list[str]:
    kind = "Pseudo " if fit._method.is_for_kink else "" if fit.loss.is_least_squares else "Robust "
    measures = {f"{kind}R-squared": float(fit.r_squared), "Deviance": float(fit.deviance)}
    if fit.dispersion is not None:
        measures["Dispersion"] = float(fit.dispersion)
    notes = [f"{name}: {value:.6g}." for name, value in measures.items() if np.isfinite(value)]
    status = Status(int(fit.status))
    notes.append(f"Status: {status.name} after {int(fit.n_steps)} steps.")
    if status not in (Status.CONVERGED, Status.PRECISION_LIMIT):
        notes.append(advice.get(status, status.message))
    if np.isfinite(np.asarray(fit._errors)).any():
        notes.append(f"Standard errors: {fit._method.value}.")
    if reason := _why_no_errors(fit):
        notes.append(f"No standard error is given where {reason}.")
    if fit.scale == 0:
        notes.append("Over half the rows are fitted exactly, which leaves no noise to measure.")
    return notes
