"""Every automatic setting of a booster. `benchmarks/accuracy.py` checks a change to one."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._boosting.options import Layout
from jaxfit._boosting.output import Output, has_labels
from jaxfit._boosting.state import Fit, Problem, Style
from jaxfit._boosting.steps import Penalty
from jaxfit.losses._columns import PerColumn

_LEAST_HESSIAN = 0.1
"""In units of the typical one."""
_KINK_WIDTH = 0.03
_GAIN_JITTER = 1.2
FAR_SCALES = 3
STRIDE_SHARE = 2 / 3
"""Of a stride's excess over those, what widens the scale. Huber's threshold stays below the stride,
or a leaf that is half outliers would step ever further."""
STRIDE_FADING = 0.3
"""Times the learning rate, the share of a row's stride that each round takes away."""

# Pilots measure a fit by its distance: its rounds times its learning rate.
N_FOLDS = 5
PILOT_ROWS, CALIBRATION_ROWS = 2000, 10_000
"""Folds are added until they hold out this many."""
PILOT_RATE, CALIBRATION_RATE = 0.3, 0.1
MOST_PILOT_ROUNDS = 200
PLAIN_ROUNDS = 100
PATIENT_ROOM = 2
"""With patience, a fit may run this many times its plan: the validation rows have the last word."""
PATIENCE = 100
LAST_DEPTH = 7
"""Deeper trees have too many leaves for the native predictor's vectors."""
_ROUNDS = 1000
_FIRST_DEPTH = 2
_DISTANCE_PER_LEVEL = 5
_FEWEST_CUTS = 12
_LIGHT_LEAVES = {True: 3, False: 8}
"""The fewest rows in a leaf, by whether the tree is symmetric."""


def min_leaf_weight(n_rows: Array) -> Array:
    """A leaf follows its majority, so it must be too heavy for outliers to fill by chance.

    Small tables cannot afford that many rows, but one row alone could lead its leaf anywhere.
    """
    return jnp.clip(n_rows / 10, jnp.where(n_rows < 4, 1, 2), 20)


def step_unit(scale: Array, on_target_scale: Array) -> Array:
    """The likely size of each output's step."""
    return jnp.where(on_target_scale & (scale > 0), scale, 1)


def has_own_scales(problem: Problem) -> bool:
    """Whether strides widen thresholds. A given `l2` turns it off, with every other rule."""
    loss = problem.loss.column_loss
    is_plain = loss.is_residual and not (loss.output_shape or loss.rows_interact)
    return is_plain and problem.loss.needs_scale and problem.settings.l2 is None


def with_even_rows(problem: Problem, output: Output, index: Array) -> Output:
    """For a mean beside a spread, each row's loss over its precision.

    Rows that the mean misses would otherwise get a wide spread, weigh little, and stay missed.
    """
    if not _may_have_spread(problem):
        return output
    precision = output.derivatives(output.targets - output.predictions)[1]
    is_mean = _has_spread(problem) & problem.on_target_scale[index]
    return output.over(jnp.where(is_mean & (precision > 0), precision, 1))


def penalty(problem: Problem, output: Output, index: Array) -> Penalty:
    """How the steps of output `index` are held back. A given `l2` leaves only itself."""
    typical = _typical_hessian(problem, output, index)
    if problem.settings.l2 is not None:
        return Penalty(problem.settings.l2, typical)
    # Small tables of classes or counts overfit first.
    l2 = jnp.where(typical > 0, jnp.clip(1e5 / problem.n_rows, 5, 25), 3)
    # A spread is learned from training residuals, which overfitting shrinks.
    has_spread, least = _has_spread(problem), problem.settings.min_leaf_weight
    if problem.style is not None and has_own_scales(problem):
        least = jnp.maximum(least, min_leaf_weight(problem.n_rows))
    return Penalty(
        l2 * jnp.where(has_spread & (typical > 0), 10, 1),
        typical,
        guarded_weight=jnp.where(typical > 0, 0, least),
        stops_within_error=None if output.loss.is_residual else (typical > 0) & ~has_spread,
    )


def gain_factors(allowed: Array, penalty: Penalty, key: Array) -> Array:
    """`(p,)` factors on the features' gains in one tree, zero for those not `allowed`.

    Trees for classes and counts that always took the best feature would lean on a few, and be too
    sure of new rows. So the factors vary wherever leaves stop within their standard error.
    """
    factors = allowed.astype(penalty.l2.dtype)
    if penalty.stops_within_error is None:
        return factors
    draws = jax.random.uniform(key, allowed.shape, jnp.float32, -_GAIN_JITTER, _GAIN_JITTER)
    return jnp.where(penalty.stops_within_error, factors * jnp.exp(draws), factors)


def tree_targets(
    problem: Problem, output: Output, penalty: Penalty, unit: Array, by_leaf: bool
) -> tuple[Array, Array | None]:
    """The `(n,)` gradients that a tree fits, and the hessians that weigh them, if any."""
    gradients, hessians = output.derivatives()
    if output.may_be_kinked and problem.settings.l2 is None:
        # Rows that near their kink never reach it. At full strength they could not be told from
        # distant rows, and would hold their common leaf still.
        gradients *= jnp.minimum(output.distance_to_kink() / (_KINK_WIDTH * unit), 1)
    if not by_leaf or output.loss.is_residual:
        return gradients, None
    # Newton's weights favour flat leaves, whose steps only a ridge keeps in bounds.
    relative = jnp.where(hessians > 0, hessians, 0) / penalty.typical_hessian + _LEAST_HESSIAN
    return gradients, jnp.where(penalty.ridge > 0, relative, 1)


def _typical_hessian(problem: Problem, output: Output, index: Array) -> Array:
    """The unit of an output's ridge, or zero if it has none.

    The mean hessian falls as classes come apart. Held at its first value it would stop a fit of
    separable classes short, and at its latest it would let a noisy one run away.
    """
    if output.loss.is_residual:
        return jnp.zeros_like(problem.n_rows)
    first, latest = problem.first_hessians[index], output.mean_hessian()
    bends = (first > 0) & (latest > 0)
    return bends * jnp.sqrt(jnp.where(bends, first, 1)) * jnp.sqrt(jnp.where(bends, latest, 1))


def _may_have_spread(problem: Problem) -> bool:
    loss = problem.loss
    if isinstance(loss, PerColumn) or not has_labels(loss, problem.training.targets):
        return False
    return loss.n_outputs > 1 and loss.has_identity_link and not loss.is_residual


def _has_spread(problem: Problem) -> Array:
    """Whether the loss has both kinds of output, like a mean and a spread."""
    kinds = problem.on_target_scale
    return kinds.any() & ~kinds.all() if _may_have_spread(problem) else jnp.bool(False)


def depth(problem: Problem, n_rounds: Array, layout: Layout) -> Array:
    """Trees begin shallow, so main effects are learned before interactions can fit the noise."""
    assert problem.style is not None
    n_added = (n_rounds * problem.settings.learning_rate / _DISTANCE_PER_LEVEL).astype(jnp.int32)
    return jnp.minimum(problem.style.first_depth + n_added, layout.max_depth)


def can_pilot(n_rows: float) -> bool:
    """Whether a fold would hold enough rows to judge by."""
    return n_rows >= 30


def styles(fit: Fit) -> list[Problem]:
    """The ways of growing that pilots compare first.

    Symmetric trees suit smooth targets, and free ones deep interactions and large tables.
    """
    problem, layout, n_rows = fit.problem, fit.layout, float(fit.problem.n_rows)
    n_cuts = max(_FEWEST_CUTS, n_rows**0.5 / 3)
    kept = np.where(
        layout.is_categorical, 256, np.ceil(256 * n_cuts / fit.start._columns.n_bins).clip(max=256)
    )
    first_depth = np.int32(
        layout.max_depth if layout.room.best_first or fit.start.n_trees else _FIRST_DEPTH
    )
    factors = np.ones(len(kept), problem.n_rows.dtype)
    style: Any = Style(None, kept.astype(np.uint16), factors, first_depth)

    def grown_as(is_oblivious: np.bool | None) -> Problem:
        least, loss = problem.settings.min_leaf_weight, problem.loss
        # Any other residual loss has nothing to keep a light leaf from following outliers.
        if layout.limits_rows and (
            loss.predicts_mean or has_own_scales(problem) or not loss.is_residual
        ):
            least = jnp.minimum(least, _LIGHT_LEAVES[bool(is_oblivious)])
        settings = problem.settings._replace(min_leaf_weight=least)
        return problem._replace(settings=settings, style=style._replace(is_oblivious=is_oblivious))

    is_free = not layout.room.best_first and layout.interactions is None and layout.max_depth > 1
    # A symmetric tree holds a histogram for every leaf.
    is_small = n_rows <= 1e5 and len(kept) * layout.room.n_leaves <= 2**16
    is_small &= fit.tables.by_row is not None
    return [*map(grown_as, (np.True_, np.False_) if is_free and is_small else [None])]


def variations(fit: Fit) -> list[tuple[dict[str, np.ndarray], float]]:
    """Changes to the best style that pilots try, and the standard errors that each must win by."""
    changes, n_bins, has_levels = [], fit.start._columns.n_bins, fit.layout.is_categorical
    if (n_bins[~has_levels] > 2 * _FEWEST_CUTS).any():
        # Trees that cannot cut at a sharp step blur it. Elsewhere they gain the more from the
        # final fit's shorter steps, which no pilot shows.
        changes.append(({"kept_cuts": np.full(len(n_bins), 256, np.uint16)}, 2.0))
    if (n_bins[has_levels] > 10).any():
        # Many levels that mean little draw more splits than the kernel's allowance for luck stops.
        factors = np.where(has_levels, 4 / np.maximum(n_bins, 4), 1)
        changes.append(({"gain_factors": factors.astype(fit.problem.n_rows.dtype)}, 0.0))
    return changes


def last_hope(n_rounds: int) -> float:
    """The round at which a pilot gives up, if its best was after `n_rounds`."""
    return 1.3 * n_rounds + 15


def distance(n_rounds: int, rate: float) -> float:
    """That of the final fit, from the best pilot's, which may have been cut short."""
    return max(n_rounds * rate * (1.4 if n_rounds > 0.9 * MOST_PILOT_ROUNDS else 1.05), 0.5)


def learning_rate(distance: float, problem: Problem) -> float:
    """Short steps average more random trees. Many outputs cannot afford as many rounds."""
    n_rounds, patience = (
        _ROUNDS / max(problem.loss.n_outputs / 2, 1) ** 0.5,
        problem.settings.patience,
    )
    # The rounds that patience waits for must go some way.
    least = 0.01 if patience is None else np.clip(2 / float(patience), 0.01, 0.1)
    return float(f"{np.clip(distance / n_rounds, least, PILOT_RATE):.2g}")


def most_rounds(rate: float | None) -> int:
    """The most that pilots could choose at a given or an automatic `rate`."""
    wanted = distance(MOST_PILOT_ROUNDS, max(PILOT_RATE, rate)) / rate if rate else 1.05 * _ROUNDS
    return min(math.ceil(wanted), 20_000)
