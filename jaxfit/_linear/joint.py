"""The problem for a loss of several outputs, of several targets, or of rows that interact.

The solver sees the `K` outputs of `n` rows end to end, as `K * n` fitted values, with a block of
`k` coefficients for each output. Each output is measured in a unit of its own, so that a mean in
millions can be fitted beside the logarithm of a spread. `joint_hessian.py` gives the solver the
curvature, and `joint_fit.py` runs it and makes the model.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._boosting.constants import constant_model
from jaxfit._data.rows import Rows
from jaxfit._kernels import Constraints, InverseGramFactor
from jaxfit._kernels.rows import sum_rows
from jaxfit._linear.arguments import FitFlags, Lasso, LinearPenalty
from jaxfit._linear.design import Design, Standardisation
from jaxfit._linear.levels import reciprocal
from jaxfit._linear.standardise import as_constraints
from jaxfit._numerics import scrambled
from jaxfit._parallel.programs import program
from jaxfit.losses import Loss
from jaxfit.losses._base import LossTargets


class JointProblem(NamedTuple):
    """A loss of `K` outputs on `n` rows, and the `k` coefficients of each output."""

    design: Design
    """That of all outputs, whose rows number `K * n`."""
    table: Design
    """That of one output. Its targets mean nothing."""
    loss: Loss
    rows: Rows
    """The targets as the loss takes them, the design's weights, and any `(n, K)` offsets."""
    y_shift: Array
    """What was taken from the targets, and so from the outputs that are locations."""
    units: Array
    """`(K,)`. A raw prediction is its fitted value times this."""
    start: Array
    """The coefficients of the best constants."""
    whitening: InverseGramFactor
    """Of the Gram matrix of `table`."""
    is_fitted: Array
    """`(K, k)`, False for each coefficient that is held at zero."""
    has_effects: Array
    """`(K,)` flags for the outputs that have absorbed effects."""
    is_shift_free: Array
    """Whether adding one number to all the predictions leaves the loss as it is."""

    def raw(self, fitted: Array) -> Array:
        """The raw predictions of `(K * n,)` fitted values, in the shape that the loss takes."""
        raw = fitted.reshape(len(self.units), -1) * self.units[:, None]
        raw = raw if self.rows.offsets is None else raw + self.rows.offsets.T
        return raw.T if self.loss.output_shape else raw[0]

    def psi(self, fitted: Array) -> Array:
        """The `(K * n,)` negative gradients for the fitted values, per unit of a row's weight."""
        return _psi(self.loss, self.raw(fitted), self.rows.targets, self.rows.weights, self.units)

    def hessian_times(self, fitted: Array, change: Array) -> Array:
        """How `-psi` changes along a `(K * n,)` change of the fitted values."""
        return -jax.jvp(self.psi, (fitted,), (change,))[1]

    def hessians_with(self, fitted: Array, output: Array) -> Array:
        """`(K, n)`: each row's second derivatives for this `output` and for each of the outputs."""
        change = jnp.repeat(jnp.arange(len(self.units)) == output, len(self.rows.weights))
        return self.hessian_times(fitted, change.astype(fitted.dtype)).reshape(len(self.units), -1)

    def diagonal(self, fitted: Array) -> Array:
        """The sizes of the `(K * n,)` diagonal of `hessian_times`, or a guess if rows interact."""
        if not self.loss.rows_interact:
            outputs = jnp.arange(len(self.units))
            return jnp.abs(lax.map(lambda j: self.hessians_with(fitted, j)[j], outputs)).ravel()
        weights = self.rows.weights
        _, diagonal = self.loss.derivatives(self.raw(fitted), self.rows.targets, weights)
        factors = jnp.outer(jnp.square(self.units), reciprocal(weights))
        return (jnp.abs(jnp.atleast_2d(diagonal.T)) * factors).ravel()


@jax.jit
def _psi(loss: Loss, raw: Array, targets: LossTargets, weights: Array, units: Array) -> Array:
    """A fit needs this at many points, and `jit` differentiates the formula only once for all."""
    if loss.rows_interact:
        gradients = jnp.atleast_2d(jax.grad(loss.total)(raw, targets, weights).T)
        gradients *= reciprocal(weights)[None]
    else:
        gradients = jnp.atleast_2d(loss.gradient(raw, targets).T)
    return jnp.where(weights[None] > 0, -gradients * units[:, None], 0).ravel()


@program("flags")
def joint_problem(
    table: Design,
    scaling: Standardisation,
    rows: Rows,
    loss: Loss,
    penalty: LinearPenalty,
    flags: FitFlags,
) -> tuple[JointProblem, Standardisation]:
    """Set `loss` on the design of one output."""
    varying, fit_intercept = flags.varying, flags.fit_intercept
    constant = constant_model(rows, loss, scaling.is_valid, may_shift=fit_intercept)
    scaling = scaling._replace(is_valid=constant.is_valid)
    (k, n), n_outputs = table.columns.shape, loss.n_outputs
    rows = constant.rows._replace(weights=table.weights, counts=table.counts)
    best, omitted = constant.best * fit_intercept, cast(Array, None)
    one_output = table.of_columns()
    if table.levels is not None:
        # An output without effects needs the intercept that they replaced.
        one_output = one_output._replace(columns=table.dense_columns.at[0].set(1))
    problem = JointProblem(
        design=one_output,
        table=one_output,
        loss=constant.loss,
        rows=rows,
        y_shift=constant.shift,
        units=jnp.ones_like(best),
        start=omitted,
        whitening=cast(InverseGramFactor, None),
        is_fitted=omitted,
        has_effects=omitted,
        is_shift_free=omitted,
    )
    units, curvature, is_shift_free = _survey(lax.stop_gradient(problem), jnp.repeat(best, n))

    # A free shift is fixed in the first output. If each row has one, as with a softmax, that output
    # has no slopes either, unless a penalty decides them.
    is_penalised = penalty.l2 + (0 if penalty.lasso is None else penalty.lasso.l1) > 0
    is_anchor = is_shift_free & (jnp.arange(n_outputs) == 0)
    is_reference = is_anchor & (all(varying) and not loss.rows_interact)
    has_slopes = jnp.array(varying) & ~(is_reference & ~is_penalised)
    has_effects = jnp.array(varying) & ~is_reference & (table.levels is not None)
    has_intercept = fit_intercept & ~is_anchor & ~has_effects
    is_fitted = jnp.where(jnp.arange(k)[None] == 0, has_intercept[:, None], has_slopes[:, None])

    ridges = jnp.outer(jnp.square(units), one_output.ridge)
    design = one_output._replace(
        weights=jnp.tile(table.weights, n_outputs),
        ridge=ridges.ravel(),
        constraints=penalty.lasso and _constraints(penalty.lasso, scaling, units, is_fitted),
    )
    constants = (best - is_shift_free * best[0]) / units
    start = jnp.pad((constants * has_intercept)[:, None], ((0, 0), (0, k - 1))).ravel()
    if table.levels is not None:
        design = design.with_levels(table.levels.for_outputs(has_effects))
        effects = jnp.repeat(constants * has_effects, table.levels.factors[0].n_slots)
        start = jnp.append(start, effects)
    penalised = one_output._replace(ridge=ridges.mean(axis=0) / curvature)
    return problem._replace(
        design=design,
        units=units,
        start=jnp.pad(start, (0, len(design.ridge) - len(start))),
        whitening=penalised.factorise(rows.weights),
        is_fitted=is_fitted,
        has_effects=has_effects,
        is_shift_free=is_shift_free,
    ), scaling


def _survey(problem: JointProblem, constants: Array) -> tuple[Array, Array, Array]:
    """Measure the loss at the `(K * n,)` best constants, where `problem` has units of 1.

    Returns:
        The `(K,)` units, each the length of a typical row's own Newton step; the typical curvature
        in those units; and `is_shift_free`.
    """
    constants, weights = lax.stop_gradient(constants), problem.rows.weights

    def mean_sizes(values: Array) -> Array:
        shares = weights / sum_rows(weights)
        return sum_rows(jnp.abs(values).reshape(-1, len(weights)).T * shares[:, None])

    gradients, curvatures = map(mean_sizes, (problem.psi(constants), problem.diagonal(constants)))
    units = gradients / curvatures
    units = jnp.where(jnp.isfinite(units) & (units > 0), units, 1)
    # A power of two changes no digit of a bound or a prediction.
    units = jnp.ldexp(jnp.ones_like(units), jnp.frexp(units * 2**0.5)[1] - 1)
    curvature = (gradients * units).mean()

    places = jnp.arange(len(constants))
    scattered = constants + jnp.repeat(units, len(weights)) * scrambled(places, 0, units.dtype)
    shifted, moved = (
        mean_sizes(problem.hessian_times(scattered, change)).sum()
        for change in (jnp.ones_like(constants), scrambled(places, 1, units.dtype))
    )
    is_shift_free = shifted < jnp.finfo(units.dtype).eps ** 0.5 * moved
    return units, jnp.where(curvature > 0, curvature, 1), is_shift_free


def _constraints(
    lasso: Lasso, scaling: Standardisation, units: Array, is_fitted: Array
) -> Constraints:
    """The L1 penalty and the bounds of all outputs. They hold what is not fitted at zero."""

    def of_output(unit: Array) -> Constraints:
        return as_constraints(jnp, lasso, scaling._replace(units=scaling.units / unit), True)

    return jax.tree.map(
        lambda each: jnp.where(is_fitted, each, 0).ravel(), jax.vmap(of_output)(units)
    )
