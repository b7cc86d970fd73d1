"""The problem for a loss of several outputs, of several targets, or of rows that interact.

The solver sees the `K` outputs of `n` rows end to end, as `K * n` fitted values, with a block of
`k` coefficients for each output. Each output is measured in a unit of its own, so that a mean in
millions can be fitted beside the logarithm of a spread. `joint_hessian.py` gives the solver the
curvature, and `joint_fit.py` runs it and makes the model.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._boosting.constants import constant_model
from jaxfit._data.rows import Rows
from jaxfit._kernels import Constraints, InverseGramFactor, dot, weighted_sum
from jaxfit._linear.arguments import FitFlags, Lasso, LinearPenalty
from jaxfit._linear.design import Design, Standardisation
from jaxfit._linear.levels import reciprocal
from jaxfit._linear.standardise import as_constraints
from jaxfit._numerics import scrambled
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import Pytree, static
from jaxfit.losses import Loss
from jaxfit.losses._base import LossTargets


class JointLoss(Pytree):
    """A loss of `K` outputs on `n` rows, as functions of the `(K * n,)` fitted values."""

    loss: Loss
    rows: Rows
    """The targets as the loss takes them, the design's weights, and any `(n, K)` offsets."""
    units: Array
    """`(K,)`. A raw prediction is its fitted value times this."""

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

    def row_hessians(self, fitted: Array) -> Callable[[Array], Array]:
        """From an output `j` to the `(K, n)` row `j` of each row's Hessian."""
        n_outputs, (_, change_of_psi) = len(self.units), jax.linearize(self.psi, fitted)

        def of_output(output: Array) -> Array:
            change = jnp.repeat(jnp.arange(n_outputs) == output, len(self.rows.weights))
            return -change_of_psi(change.astype(fitted.dtype)).reshape(n_outputs, -1)

        return of_output

    def diagonal(self, fitted: Array) -> Array:
        """The sizes of the `(K * n,)` diagonal of `hessian_times`, or a guess if rows interact."""
        if not self.loss.rows_interact:
            outputs, hessians = jnp.arange(len(self.units)), self.row_hessians(fitted)
            return jnp.abs(lax.map(lambda j: hessians(j)[j], outputs)).ravel()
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


class JointProblem(JointLoss):
    """A `JointLoss`, with the `k` coefficients of each output."""

    design: Design
    """That of all outputs, whose rows number `K * n`."""
    table: Design
    """That of one output. Its targets mean nothing."""
    whitening: InverseGramFactor
    """Of the Gram matrix of `table`, with the constant column only if the columns are centred."""
    y_shift: Array
    """What was taken from the targets, and so from the outputs that are locations."""
    start: Array
    """The coefficients of the best constants."""
    is_fitted: Array
    """`(K, k)`, False for each coefficient that is held at zero."""
    has_effects: Array
    """`(K,)` flags for the outputs that have absorbed effects."""
    is_shift_free: Array
    """Whether adding one number to all the predictions leaves the loss as it is."""
    is_centred: bool = static()
    """Whether the columns are centred, which they are unless `fit_intercept=False`."""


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
    constant = constant_model(rows, loss, scaling.is_valid, may_shift=flags.fit_intercept)
    scaling, levels = scaling._replace(is_valid=constant.is_valid), table.levels
    rows, best = constant.rows._replace(weights=table.weights, counts=table.counts), constant.best
    units, curvature, is_shift_free = _survey(constant.loss, rows, best)
    is_penalised = penalty.l2 + (0 if penalty.lasso is None else penalty.lasso.l1) > 0
    terms = _Terms.of(loss, flags, is_shift_free, jnp.asarray(is_penalised), levels is not None)
    is_intercept = jnp.arange(table.columns.shape[0]) == 0
    is_fitted = jnp.where(is_intercept[None], terms.intercept[:, None], terms.slopes[:, None])

    # Effects, or `fit_intercept=False`, have left the first column zero. Other outputs need it.
    table = given = table.of_columns()
    if levels is not None or not (flags.fit_intercept or all(flags.varying)):
        table = table._replace(columns=table.dense_columns.at[0].set(1))
    ridges = jnp.outer(jnp.square(units), table.ridge)
    to_whiten = (table if flags.fit_intercept else given)._replace(ridge=ridges.mean(0) / curvature)
    whitening = to_whiten.factorise(rows.weights)
    design = table._replace(
        weights=jnp.tile(table.weights, len(units)),
        ridge=ridges.ravel(),
        constraints=penalty.lasso and _constraints(penalty.lasso, scaling, units, is_fitted),
    )

    constants = (best - dot(terms.anchor.astype(best.dtype), best)) / units
    start = jnp.outer(constants * terms.intercept, is_intercept)
    if not flags.fit_intercept:
        # The columns come as near to a constant as they can, and one of them may well be constant.
        nearest = dot(whitening.root, dot(given.combine_rows(given.weights), whitening.root))
        start += jnp.outer(constants * terms.slopes, nearest)
    parts = [start.ravel()]
    if levels is not None:
        design = design.with_levels(levels.for_outputs(terms.effects))
        parts.append(jnp.repeat(constants * terms.effects, levels.factors[0].n_slots))
    start = jnp.concatenate(parts)
    problem = JointProblem(
        loss=constant.loss,
        rows=rows,
        units=units,
        design=design,
        table=table,
        whitening=whitening,
        y_shift=constant.shift,
        start=jnp.pad(start, (0, len(design.ridge) - len(start))),
        is_fitted=is_fitted,
        has_effects=terms.effects,
        is_shift_free=is_shift_free,
        is_centred=flags.fit_intercept,
    )
    return problem, scaling


class _Terms(NamedTuple):
    """`(K,)` flags for the outputs that have each kind of term.

    An output that varies has slopes, and either effects or any intercept. Any other is a constant.
    If a common shift leaves the loss as it is, one output is the anchor, and has no intercept:

    - Where some outputs are constants, such as an ordinal model's cut points, the first of those.
    - Where rows interact, as in Cox's loss, the first output, which keeps its slopes and effects.
    - Otherwise each row's shift is free, as in a softmax. The first output is then the reference,
      and has no terms at all, unless a penalty decides its slopes.
    """

    anchor: Array
    intercept: Array
    slopes: Array
    effects: Array

    @classmethod
    def of(
        cls, loss: Loss, flags: FitFlags, is_shift_free: Array, is_penalised: Array, absorbs: bool
    ) -> Self:
        varies, place = jnp.array(flags.varying), flags.varying.index(min(flags.varying))
        needs_anchor = flags.fit_intercept or all(flags.varying)
        anchor = is_shift_free & needs_anchor & (jnp.arange(len(varies)) == place)
        is_reference = anchor & varies & (not loss.rows_interact)
        effects = varies & ~is_reference & absorbs
        return cls(
            anchor=anchor,
            intercept=(flags.fit_intercept | ~varies) & ~anchor & ~effects,
            slopes=varies & (is_penalised | ~is_reference),
            effects=effects,
        )


def _survey(loss: Loss, rows: Rows, best: Array) -> tuple[Array, Array, Array]:
    """Measure the loss at its `(K,)` best constants.

    Returns:
        The `(K,)` units, each the length of a typical row's own Newton step; the typical curvature
        in those units; and `is_shift_free`.
    """
    unscaled = lax.stop_gradient(JointLoss(loss=loss, rows=rows, units=jnp.ones_like(best)))
    weights = unscaled.rows.weights
    constants = jnp.repeat(best, len(weights))

    def mean_sizes(values: Array) -> Array:
        by_output = jnp.abs(values).reshape(-1, len(weights))
        return jax.vmap(weighted_sum, (0, None))(by_output, weights) / weighted_sum(1, weights)

    gradients, curvatures = map(mean_sizes, (unscaled.psi(constants), unscaled.diagonal(constants)))
    units = gradients / curvatures
    units = jnp.where(jnp.isfinite(units) & (units > 0), units, 1)
    # A power of two changes no digit of a bound or a prediction.
    units = jnp.ldexp(jnp.ones_like(units), jnp.frexp(units * 2**0.5)[1] - 1)
    curvature = (gradients * units).mean()

    # A free shift has no curvature anywhere, so it is tried at a scattered point.
    places = jnp.arange(len(constants))
    scattered = constants + jnp.repeat(units, len(weights)) * scrambled(places, 0, units.dtype)
    shifted, moved = (
        mean_sizes(unscaled.hessian_times(scattered, change)).sum()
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
