"""The pure core of a fit: bin the table, find the best constant, then scan over the rounds."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._boosting.binning import bin_table
from jaxfit._boosting.grow import grow_tree
from jaxfit._boosting.histogram import root_histogram
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.packing import PackedBins
from jaxfit._boosting.scale import residual_scale
from jaxfit._boosting.step import Rows, best_constant, leaf_steps
from jaxfit._boosting.trees import Trees
from jaxfit._core.inputs import NON_NEGATIVE_FINITE, POSITIVE_FINITE, Range
from jaxfit._core.precision import Data, Wide
from jaxfit._core.quantiles import weighted_median
from jaxfit._core.status import Status
from jaxfit._core.sums import take
from jaxfit.losses import Loss

LEARNING_RATE = Range(lambda rate: (rate > 0) & (rate <= 1), "in (0, 1]")


class Layout(NamedTuple):
    """The options that decide shapes and code paths. Changing one compiles again."""

    n_trees: int
    max_depth: int
    max_bins: int
    line_search: str


class Settings(NamedTuple):
    """The options that are numbers. None means automatic."""

    learning_rate: Any
    min_leaf_weight: Any
    l2: Any


class Training(NamedTuple):
    """The training set as it arrives from the host."""

    X: Wide
    y: Wide
    weights: Data
    x_centres: Data
    y_centre: Data


class _Problem(NamedTuple):
    """What every round reads and none changes."""

    bins: PackedBins
    edges: Array
    targets: Array
    weights: Array
    bin_weights: Array
    loss: Loss
    settings: Settings
    first_scale: Array


class _State(NamedTuple):
    predictions: Array
    scale: Array


class _Round(NamedTuple):
    tree: Trees
    train_loss: Array
    gains: Array
    """`(p,)`, for pseudo-residuals divided by `size`."""
    size: Array


@functools.partial(jax.jit, static_argnames="layout")
def boost(data: Training, loss: Loss, settings: Settings, layout: Layout) -> Ensemble:
    """Fit an ensemble. Bad values give a status and NaN predictions."""
    data, loss, settings = _refuse_derivatives((data, loss, settings))
    weights = jnp.asarray(data.weights)
    settings = _fill_in(settings, weights.sum())
    targets = data.y.minus(jnp.asarray(data.y_centre))
    valid = _is_valid(targets, weights, loss, settings)
    # A bad problem is swapped for a trivial one, so that it cannot hold up a batch.
    targets = jnp.where(valid & (weights > 0), targets, 0)
    weights = jnp.where(valid, weights, 1)

    median, offset = jnp.zeros((2,), targets.dtype)
    if loss._has_identity_link:
        median = weighted_median(targets, weights)
        # Rows of weight zero must not overflow the loss, whatever the others' offset.
        targets = jnp.where(weights > 0, targets, median)
    if loss._is_residual:
        targets, offset, median = targets - median, median, offset

    bins, edges = bin_table(data.X.minus(jnp.asarray(data.x_centres)), weights, layout.max_bins)
    constant, scale = _start(targets, weights, median, loss, settings)
    packed = PackedBins.pack(bins, layout.max_bins)
    bin_weights = root_histogram(packed, weights)
    problem = _Problem(packed, edges, targets, weights, bin_weights, loss, settings, scale)
    state, rounds = lax.scan(
        lambda state, _: _boost_once(problem, state, layout),
        _State(jnp.full_like(targets, constant), scale),
        length=layout.n_trees,
    )
    # A loss function may close over the value that is being differentiated.
    constant, rounds = _refuse_derivatives((constant, rounds))

    finite = jnp.isfinite(state.predictions).all() & jnp.isfinite(rounds.size).all()
    status = jnp.select(
        [~valid, ~finite], [Status.INVALID_INPUT, Status.DIVERGED], Status.COMPLETED
    )
    largest = rounds.size.max(initial=jnp.finfo(targets.dtype).tiny)
    return Ensemble(
        loss=loss._with_scale(state.scale),
        n_trees=jnp.int32(layout.n_trees),
        train_loss=jnp.where(valid, rounds.train_loss, jnp.nan),
        status=status.astype(jnp.int32),
        _trees=rounds.tree,
        _base=jnp.where(valid & finite, offset + constant, jnp.nan),
        _y_centre=jnp.asarray(data.y_centre),
        _x_centres=jnp.asarray(data.x_centres),
        _gains=(jnp.square(rounds.size / largest)[:, None] * rounds.gains).sum(axis=0),
    )


@jax.custom_jvp
def _refuse_derivatives(inputs: Any) -> Any:
    return inputs


@_refuse_derivatives.defjvp
def _(primals: Any, tangents: Any) -> Any:
    # Forward mode would otherwise differentiate the searches' loops, and be silently wrong.
    raise NotImplementedError(
        "fit_boosting cannot be differentiated. Apply jax.lax.stop_gradient to its arguments, or "
        "differentiate a fitted model through .params and .with_params."
    )


def _fill_in(settings: Settings, total_weight: Array) -> Settings:
    # A leaf follows its majority, so it must be too heavy for outliers to fill by chance. Small
    # tables cannot afford that many rows, but one row alone could lead its leaf anywhere.
    leaf_weight = jnp.clip(total_weight / 10, jnp.where(total_weight < 4, 1, 2), 20)
    automatic = Settings(None, leaf_weight, jnp.ones_like(total_weight))
    return Settings(*(a if s is None else s for s, a in zip(settings, automatic, strict=True)))


def _is_valid(targets: Array, weights: Array, loss: Loss, settings: Settings) -> Array:
    return (
        (loss._targets.holds(targets) | (weights == 0)).all()
        & NON_NEGATIVE_FINITE.holds(weights).all()
        & POSITIVE_FINITE.holds(weights.sum())
        & loss._is_valid()
        & LEARNING_RATE.holds(settings.learning_rate)
        & NON_NEGATIVE_FINITE.holds(settings.min_leaf_weight)
        & NON_NEGATIVE_FINITE.holds(settings.l2)
    )


def _start(
    targets: Array, weights: Array, guess: Array, loss: Loss, settings: Settings
) -> tuple[Array, Array]:
    """The best constant, and the scale of the targets around `guess`."""
    predictions = jnp.full_like(targets, guess)
    scale = jnp.ones_like(guess)
    if loss._has_identity_link:
        uncapped = jnp.full_like(guess, jnp.inf)
        scale = residual_scale(targets, predictions, weights, settings.min_leaf_weight, uncapped)
    rows = Rows(loss._with_scale(scale), predictions, targets, weights)
    return best_constant(rows, _step_unit(scale)), scale


def _step_unit(scale: Array) -> Array:
    return jnp.where(scale > 0, scale, 1)


def _boost_once(problem: _Problem, state: _State, layout: Layout) -> tuple[_State, _Round]:
    bins, edges, targets, weights, bin_weights, loss, settings, first_scale = problem
    predictions, scale = state
    if loss._needs_scale:
        scale = residual_scale(targets, predictions, weights, settings.min_leaf_weight, scale)
    rows = Rows(loss._with_scale(scale), predictions, targets, weights)

    pseudo_residuals = jnp.where(weights > 0, -rows.slopes(jnp.zeros_like(predictions)), 0)
    # Gains are squares, which would overflow or vanish in extreme units.
    size = jnp.abs(pseudo_residuals).max()
    scaled = pseudo_residuals / jnp.where(size > 0, size, 1)
    splits, leaf = grow_tree(
        bins, scaled, weights, bin_weights, settings.min_leaf_weight, layout.max_depth
    )

    n_leaves = 2**layout.max_depth
    steps = leaf_steps(rows, leaf, n_leaves, settings.l2, _step_unit(scale), layout.line_search)
    is_split = splits.gain > 0
    tree = Trees(
        feature=jnp.where(is_split, splits.feature, 0),
        threshold=jnp.where(is_split, edges[splits.feature, splits.bin], jnp.inf),
        missing_left=splits.missing_left | ~is_split,
        value=settings.learning_rate * steps,
    )
    predictions = predictions + take(tree.value, leaf)

    row_losses = jnp.where(weights > 0, loss(predictions, targets, scale=first_scale), 0)
    train_loss = (weights / weights.sum() * row_losses).sum()
    gains = jnp.zeros(bins.n_features, size.dtype).at[tree.feature].add(splits.gain)
    return _State(predictions, scale), _Round(tree, train_loss, gains, size)
