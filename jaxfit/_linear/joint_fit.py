"""Solving a `JointProblem`, and the standard errors and the model that follow."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import block_diag

from jaxfit._data.rows import Rows
from jaxfit._data.weights import relative_weights
from jaxfit._kernels import dot, gram, invert, maximum, weighted_sum
from jaxfit._kernels.rows import all_rows
from jaxfit._linear.absorption import absorb, fitted_effects, ranks_of_effects
from jaxfit._linear.arguments import FitFlags, Settings, SolverStopping
from jaxfit._linear.clusters import ClusterHessians, by_cluster
from jaxfit._linear.data import LinearData
from jaxfit._linear.derivatives import with_derivatives
from jaxfit._linear.design import Absorption, Design, Standardisation
from jaxfit._linear.effects import Absorbed
from jaxfit._linear.inference import Covariance, Method
from jaxfit._linear.joint import JointProblem, joint_problem
from jaxfit._linear.joint_hessian import (
    Basis,
    hessian_matrix,
    inverse_root,
    joint_objective,
    outer_sums,
)
from jaxfit._linear.labels import Clusters
from jaxfit._linear.levels import Levels, finest_tol, reciprocal
from jaxfit._linear.model import LinearFit
from jaxfit._linear.objective import Iterate
from jaxfit._linear.results import Determined, FitStatistics, linear_model
from jaxfit._linear.solver import Solution, solve
from jaxfit._linear.standardise import prepare
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import Status, is_converged
from jaxfit.losses import Loss, Squared
from jaxfit.losses._baseline import Baseline

_RUNAWAY_STEP = 0.1
"""At a minimum, Newton's step is nearly zero. Where the loss falls for ever, as `exp(-t)` does, it
still moves some row by about one unit, however small the gradient has become."""
_LEVEL_GAIN = 1e-6
"""The loss has all but stopped falling if Newton's step would gain less than this in a row."""


def fit_joint(data: LinearData, settings: Settings) -> LinearFit:
    """`fit_one` for a loss of several outputs, of several targets, or of rows that interact."""
    # The table and the weights are prepared as for least squares.
    no_targets = data.rows._replace(targets=0 * data.rows.weights, offsets=None)
    table, scaling = prepare(
        data._replace(rows=no_targets, event_times=None), settings._replace(loss=Squared())
    )
    absorption, flags = None, settings.flags
    if data.factors is not None:
        table, scaling, absorption = absorb(table, scaling, None, data.factors, data.clusters)
    problem, scaling = joint_problem(
        table, scaling, data.rows, settings.loss, settings.penalty, flags
    )
    is_differentiable = is_traced(problem) or settings.loss.holds_tracers
    fixed = lax.stop_gradient(problem) if is_differentiable else problem
    solution = _minimise(fixed, scaling.is_valid, settings.stopping)
    effects = None if absorption is None else _Effects(cast(Levels, table.levels), absorption)
    scaling, statistics = _statistics(
        problem,
        scaling,
        solution,
        data.clusters,
        data.event_times,
        effects,
        flags,
        is_differentiable,
    )
    return linear_model(scaling, settings.penalty, statistics, flags)


class _Effects(NamedTuple):
    levels: Levels
    """Those of one output."""
    absorption: Absorption
    is_finite: Array | bool = True
    """`(n,)`, False for a row with an effect that has run off towards infinity."""

    def of_finite_rows(self, table: Design) -> Design:
        """The rows from which to take averages: those, or all if there are none."""
        return table._replace(
            weights=table.weights * (self.is_finite | (table.sum(jnp.asarray(self.is_finite)) == 0))
        )


@program()
def _minimise(problem: JointProblem, is_valid: Array, stopping: SolverStopping) -> Solution:
    stopping = stopping._replace(max_steps=jnp.where(is_valid, stopping.max_steps, 0))
    scale = jnp.ones((), problem.start.dtype)
    solution = solve(problem.design, joint_objective(problem), problem.start, scale, stopping)
    return lax.stop_gradient(solution.without_matrices())


@program("flags", "is_differentiable")
def _statistics(
    problem: JointProblem,
    scaling: Standardisation,
    solution: Solution,
    clusters: Clusters | None,
    event_times: Array | None,
    effects: _Effects | None,
    flags: FitFlags,
    is_differentiable: bool,
) -> tuple[Standardisation, FitStatistics]:
    """The statistics of the fit, and a standardisation with a leading axis of outputs."""
    design, loss, objective = problem.design, problem.loss, joint_objective(problem)
    if is_differentiable:
        solution = with_derivatives(design, objective, solution)
    at = objective.at(solution.coef, design.fitted(solution.coef), solution.scale)
    method = _choose_method(loss, flags.is_classical, clusters is not None)
    covariance = Covariance(root=None, middle=None, dof=scaling.n_rows, method=method)
    if effects is not None:
        effects = _with_separated_levels(problem, at, effects, clusters)
    determined, is_unbounded = None, _pushes_one_way(problem, at) & flags.fit_intercept
    has_stopped = is_converged(solution.status) | (solution.status == Status.STALLED)
    if flags.is_factorised:
        curvature = _Curvature.at(problem, at)
        determined = curvature.determined(problem)
        runs_away, is_level = _runs_away(problem, at, curvature)
        is_unbounded |= runs_away
        # A fit that runs away may creep on until it is out of steps.
        has_stopped |= is_level & (solution.status == Status.MAX_STEPS)
        if method is not Method.INTERACTING:
            absorption = effects and effects.absorption
            covariance = _covariance(method, problem, scaling, at, curvature, clusters, absorption)
        rank = curvature.rank_by_output(problem)
    else:
        is_free = problem.is_fitted.ravel()
        if design.constraints is not None:
            is_free &= ~design.constraints.holds(at.coef)[: len(is_free)]
        rank = is_free.sum(dtype=jnp.int32)
        covariance = covariance._replace(dof=scaling.n_rows - rank // len(problem.units))
    status = jnp.where(is_unbounded & has_stopped, Status.UNBOUNDED, solution.status)

    coef, absorbed = at.coef[: design.n_of_columns].reshape(problem.is_fitted.shape), None
    if effects is not None:
        intercepts, absorbed = _effects_by_output(problem, scaling, effects, at.coef)
        coef = coef.at[:, 0].add(intercepts)
        rank += 0 if flags.is_factorised else absorbed.rank
    shift, units = _free_shift(problem, at, effects), problem.units
    raw, rows = problem.raw(at.fitted) - shift, problem.rows
    by_output = scaling._replace(
        units=scaling.units[None] / units[:, None],
        intercept_unit=1 / units,
        y_centre=scaling.y_centre * loss.shifts_with_targets,
        y_shift=problem.y_shift * loss.shifts_with_targets - shift,
    )
    if loss.rows_interact and covariance.root is not None:
        covariance = covariance._replace(root=_about_average_row(problem, covariance.root))
    return by_output, FitStatistics(
        solution=solution._replace(coef=coef, status=status),
        rank=rank,
        determined=determined,
        covariance=covariance,
        has_collapsed=jnp.bool(False),
        r_squared=jnp.full_like(at.scale, jnp.nan),
        deviance=2 * _total(loss, raw, rows) / scaling.weight_factor,
        loss=loss,
        absorbed=absorbed,
        is_fitted=problem.is_fitted.ravel(),
        baseline=None if event_times is None else Baseline.of(loss, raw, rows, event_times),
    )


def _with_separated_levels(
    problem: JointProblem, at: Iterate, effects: _Effects, clusters: Clusters | None
) -> _Effects:
    """`effects`, with the levels marked in which one has no finite best value.

    The solver has followed such an effect until its rows hardly count. Where that has happened to
    all of a row's effects, the row is set aside as separated.
    """
    problem, at = lax.stop_gradient((problem, at))
    design, absorption, n_outputs = problem.design, effects.absorption, len(problem.units)
    levels = cast(Levels, design.levels)
    gradients = jnp.abs(levels.sums(design.weights * at.psi))
    curvatures = levels.sums(design.weights * problem.diagonal(at.fitted))
    runs_off = (gradients >= _RUNAWAY_STEP * curvatures) & (levels.sums(design.weights) > 0)
    by_row = levels.fitted(runs_off.astype(at.scale.dtype)).reshape(n_outputs, -1) > 0
    is_separated = (by_row | ~problem.has_effects[:, None]).all(axis=0)
    counts = lax.stop_gradient(problem.table.counts)
    is_informative = absorption.is_informative & ~is_separated
    ranks = ranks_of_effects(effects.levels.factors, clusters, is_informative)
    absorption = absorption._replace(
        is_informative=is_informative,
        n_singletons=weighted_sum(~absorption.is_informative & ~is_separated, counts),
        n_separated=weighted_sum(is_separated, counts),
        rank=ranks[0],
        rank_beyond_clusters=ranks[1],
    )
    return effects._replace(absorption=absorption, is_finite=~by_row.any(axis=0))


def _effects_by_output(
    problem: JointProblem, scaling: Standardisation, effects: _Effects, solution: Array
) -> tuple[Array, Absorbed]:
    """`fitted_effects` for each output, from all the coefficients of the `solution`."""
    design, shape, n_outputs = problem.design, problem.loss.output_shape, len(problem.units)
    assert design.levels is not None
    coef, stacked = jnp.split(solution, [design.n_of_columns])
    values = jnp.hstack([part.reshape(n_outputs, -1) for part in design.levels.by_factor(stacked)])
    values -= dot(coef.reshape(n_outputs, -1), effects.absorption.loadings)
    intercepts, absorbed = fitted_effects(
        effects.of_finite_rows(problem.table)._replace(levels=effects.levels),
        scaling._replace(intercept_unit=1 / problem.units.reshape(shape)),
        effects.absorption,
        values.reshape(*shape, -1),
    )
    # Where rows interact, a free shift takes one effect away.
    n_lost = problem.is_shift_free & problem.loss.rows_interact
    n_sets = problem.has_effects.sum(dtype=jnp.int32)
    return intercepts, absorbed._replace(rank=absorbed.rank * n_sets - n_lost)


def _free_shift(problem: JointProblem, at: Iterate, effects: _Effects | None) -> Array:
    """What to take from all the raw predictions, if that changes nothing, to make them canonical.

    Where rows interact, the average row then predicts 0. Where every output has slopes, as in a
    penalised softmax, the outputs add up to 0 in that row.
    """
    table = problem.table if effects is None else effects.of_finite_rows(problem.table)
    means = jax.vmap(table.mean)(at.fitted.reshape(len(problem.units), -1)) * problem.units
    return jnp.where(_has_free_shift(problem), means.mean(), 0)


def _has_free_shift(problem: JointProblem) -> Array:
    return problem.is_shift_free & problem.is_fitted[:, 1].all() & problem.is_centred


def _pushes_one_way(problem: JointProblem, at: Iterate) -> Array:
    """Whether all rows push some output the same way, as they do a class that never occurs."""
    signs = jnp.sign(at.psi).reshape(len(problem.units), -1)
    is_absent = problem.rows.weights[None] == 0
    return jnp.stack([jax.vmap(all_rows)((signs == side) | is_absent) for side in (1, -1)]).any()


def _about_average_row(problem: JointProblem, root: Array) -> Array:
    """The covariance's `root`, for predictions from which the `_free_shift` has been taken."""
    table, units = problem.table, problem.units
    by_output = root.reshape(*problem.is_fitted.shape, -1)
    means = dot(table.combine_rows(table.weights) / table.sum(1), by_output) * units[:, None]
    shifts = jnp.where(_has_free_shift(problem), means.mean(axis=0), 0)
    return by_output.at[:, 0].subtract(shifts[None] / units[:, None]).reshape(root.shape)


def _total(loss: Loss, raw: Array, rows: Rows) -> Array:
    if loss.rows_interact:
        return loss.total(raw, rows.targets, rows.weights)
    return weighted_sum(jnp.where(rows.weights > 0, loss(raw, rows.targets), 0), rows.weights)


def _choose_method(loss: Loss, is_classical: bool, is_clustered: bool) -> Method:
    if loss.rows_interact and not loss.takes_weights:
        return Method.INTERACTING
    if is_clustered:
        return Method.CR1
    return Method.FISHER if is_classical and loss.is_likelihood else Method.SANDWICH


class _Curvature(NamedTuple):
    """The Hessian at the solution, in `basis`."""

    basis: Basis
    matrix: Array
    loadings: Array | None
    """With effects, their best response to each direction of the basis."""
    root: Array
    """Of the inverse of `matrix`."""
    flat_directions: Array
    """As columns, the directions that have no curvature, or zeros."""

    @classmethod
    def at(cls, problem: JointProblem, at: Iterate) -> "_Curvature":
        basis = Basis.of(problem)
        matrix, loadings = hessian_matrix(problem, at, basis, finest_tol(at.scale.dtype))
        root, flat = inverse_root(lax.stop_gradient(matrix), basis.is_free.ravel())
        return cls(basis=basis, matrix=matrix, loadings=loadings, root=root, flat_directions=flat)

    @property
    def rank(self) -> Array:
        return self.root.any(axis=0).sum(dtype=jnp.int32)

    def rank_by_output(self, problem: JointProblem) -> Array:
        """The rank for each output with slopes: what the rows lose in degrees of freedom."""
        return self.rank // jnp.maximum(problem.is_fitted[:, 1].sum(dtype=jnp.int32), 1)

    def determined(self, problem: JointProblem) -> Determined:
        """What the columns determine in each output that has slopes, less the flat directions."""
        projector, identity = problem.whitening.projector, jnp.eye(problem.is_fitted.shape[1])
        blocks = (jnp.where(flags[1], projector, identity) for flags in problem.is_fitted)
        flat = dot(self.basis.matrix, self.flat_directions)
        flat *= jnp.sqrt(reciprocal(jnp.square(flat).sum(axis=0)))[None]
        return Determined(rank=self.rank, projector=block_diag(*blocks) - dot(flat, flat.T))

    def fitted(self, problem: JointProblem, coordinates: Array) -> Array:
        """The change of the fitted values along a direction of the basis, with its best effects."""
        coef = dot(self.basis.matrix, coordinates)
        if self.loadings is not None:
            coef = jnp.append(coef, -dot(coordinates, self.loadings))
        return problem.design.fitted(coef)


def _runs_away(problem: JointProblem, at: Iterate, curvature: _Curvature) -> tuple[Array, Array]:
    """Whether the loss falls for ever along some coefficients, and whether it is level at `at`.

    The first answer holds only where the second is yes, or the solver has stopped.
    """
    problem, at, curvature = lax.stop_gradient((problem, at, curvature))
    design, objective, k = problem.design, joint_objective(problem), problem.design.n_of_columns
    gradient = design.negative_gradient(at.psi, at.coef)
    descent = dot(gradient[:k], curvature.basis.matrix)
    if curvature.loadings is not None:
        descent -= dot(curvature.loadings, gradient[k:])
    step = dot(curvature.root, dot(descent, curvature.root))
    moves = jnp.abs(design.of_columns().fitted(dot(curvature.basis.matrix, step)))
    # A row far out in some column moves a long way at the least change, but by a tiny share.
    moves = jnp.where((design.weights > 0) & (moves > jnp.abs(at.fitted) / 1e3), moves, 0)
    is_moving = maximum(moves) > _RUNAWAY_STEP

    def has_flattened() -> Array:
        """A direction may have gone so far that its curvature is lost in rounding."""
        start = objective.at(problem.start, design.fitted(problem.start), at.scale)
        return _Curvature.at(problem, start).rank > curvature.rank

    is_flat = lax.cond(curvature.flat_directions.any(), has_flattened, lambda: jnp.bool(False))
    is_level = dot(descent, step) < _LEVEL_GAIN * problem.table.sum(1)
    if design.constraints is None:
        return is_moving | is_flat, is_level
    is_held = design.constraints.holds(at.coef)[:k] & problem.is_fitted.ravel()
    return (is_moving | is_flat) & ~is_held.any(), is_level


def _covariance(
    method: Method,
    problem: JointProblem,
    scaling: Standardisation,
    at: Iterate,
    curvature: _Curvature,
    clusters: Clusters | None,
    absorption: Absorption | None,
) -> Covariance:
    """The inverse of the Hessian, or the sandwich of which that is the bread."""
    table, basis, turn = problem.table, curvature.basis, curvature.root
    whitened = dot(turn.T, dot(curvature.matrix, turn))
    root, bread = dot(basis.matrix, turn), invert(whitened + jnp.diag(~turn.any(axis=0)))
    rank = rank_for_clusters = curvature.rank_by_output(problem)
    if absorption is not None:
        table = absorption.informative(table)
        rank, rank_for_clusters = rank + absorption.rank, rank + absorption.rank_beyond_clusters
    n_rows = weighted_sum(1, table.counts)
    if method is Method.FISHER:
        root *= jnp.sqrt(scaling.weight_factor)
        return Covariance(root=root, middle=bread, dof=n_rows - rank, method=method)

    scores_along = _scores(problem, at, curvature)
    if clusters is not None:
        sums = lax.map(
            lambda vector: [way.sums(table.weights * scores_along(vector)) for way in clusters],
            turn.T,
        )
        identity = jnp.eye(len(turn), dtype=turn.dtype)
        hessians = ClusterHessians(design=table, root=identity, bread=bread, parts=None)
        meat, n_clusters, _ = by_cluster(
            clusters, [each.T for each in sums], hessians, root, rank_for_clusters, is_cr2=False
        )
        return Covariance(
            root=root,
            middle=dot(bread, dot(meat, bread)),
            dof=n_clusters.min() - 1,
            method=method,
            n_clusters=n_clusters,
        )
    squares = table.weights * relative_weights(table.weights, table.counts)
    if absorption is None and not problem.loss.rows_interact:
        psi = at.psi.reshape(len(problem.units), -1)
        meat = outer_sums(problem, basis, squares, lambda j: psi[j][None] * psi)
        meat = dot(turn.T, dot(meat, turn))
    else:
        meat = gram(lax.map(scores_along, turn.T), squares)
    middle = dot(bread, dot(meat, bread)) * n_rows / (n_rows - rank)
    return Covariance(root=root, middle=middle, dof=n_rows - rank, method=method)


def _scores(problem: JointProblem, at: Iterate, curvature: _Curvature) -> Callable[[Array], Array]:
    """From a direction of the basis to how the loss's slope along it grows with each row's weight.

    That is the `(n,)` infinitesimal jackknife. For Cox's loss it gives the score residuals of Lin
    and Wei (1989), and where rows do not interact, their own gradients.
    """
    rows = problem.rows

    def by_weight(fitted: Array) -> Array:
        return jax.grad(problem.loss.total, 2)(problem.raw(fitted), rows.targets, rows.weights)

    def scores_along(vector: Array) -> Array:
        change = curvature.fitted(problem, vector)
        if problem.loss.rows_interact:
            return jnp.where(rows.weights > 0, jax.jvp(by_weight, (at.fitted,), (change,))[1], 0)
        return -(at.psi * change).reshape(len(problem.units), -1).sum(axis=0)

    return scores_along
