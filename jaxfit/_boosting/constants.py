"""The model without columns: the rows checked and centred for a loss, and its best constants.

A booster starts from these constants, and so does a linear fit of several outputs. All of it comes
from asking the loss, so a user's function is treated like a built-in loss.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._boosting.joint import joint_constants
from jaxfit._boosting.line_search import LeafPenalty, find_steps
from jaxfit._boosting.model import Origin
from jaxfit._boosting.output import (
    Leaves,
    Output,
    has_target_per_prediction,
    residual_scales,
)
from jaxfit._boosting.regularization import step_unit
from jaxfit._data.checks import FINITE, NON_NEGATIVE_FINITE, POSITIVE_FINITE
from jaxfit._data.precision import Data, FloatPair, choose_centres, float_dtype
from jaxfit._data.rows import Rows
from jaxfit._data.targets import is_structure, with_ranges
from jaxfit._kernels import select_median
from jaxfit._kernels.rows import all_rows, from_each, sum_rows
from jaxfit.losses import Loss

_SWEEPS = 16
"""How often each constant is searched for in turn, unless the loss is a residual one."""
_ABSENT_CLASS = 1e-6
"""The share that is given to a class that never occurs, whose best logit is minus infinity."""


class ConstantModel(NamedTuple):
    """The result of `constant_model`."""

    rows: Rows
    """`centred`, and less `shift`."""
    loss: Loss
    """With its scale bound."""
    shift: Array
    best: Array
    """`(K,)`, without derivatives."""
    is_valid: Array


def constant_model(rows: Rows, loss: Loss, is_valid: Array, may_shift: bool) -> ConstantModel:
    """All the steps of this module, for rows whose targets are already at the working precision.

    `is_valid` is the verdict of the checks so far. If the caller `may_shift` them, targets that
    have a location lose their median.
    """
    origin = Origin(centre=jnp.zeros((), rows.weights.dtype), median=None)
    is_valid &= can_fit(rows, origin, loss) & loss.is_valid()
    rows = usable(rows, origin, loss, is_valid)
    median = lax.stop_gradient(target_medians(loss, rows, origin))
    shift = median * bool(may_shift and loss.shifts_with_targets.any())
    rows = centred(rows, origin._replace(median=shift), loss, median)
    fixed_loss, fixed = lax.stop_gradient((loss, rows))
    is_on_target_scale = are_on_target_scale(fixed_loss.with_scale(jnp.ones_like(median)), fixed)
    middle, scale = median_and_scale(
        fixed_loss, fixed, is_on_target_scale, median - shift, jnp.zeros_like(median)
    )
    # A built-in family's own guess is near enough for Newton's method, and takes seconds less to
    # compile than the search. But outliers can throw off its guess at a location and a scale.
    may_guess = not (loss.is_users or loss.shifts_with_targets.any())
    best, _ = best_constants(
        fixed_loss.with_scale(scale), fixed, is_on_target_scale, middle, scale, False, may_guess
    )
    return ConstantModel(
        rows=rows,
        loss=loss.with_scale(scale),
        shift=shift,
        best=lax.stop_gradient(best),
        is_valid=is_valid,
    )


def centre_of(rows: Rows, loss: Loss) -> Data:
    """`Origin.centre` for a new model of these rows, which are still on the host."""
    shape = loss.output_shape if loss.is_per_column else ()
    if not loss.shifts_with_targets.any():
        return np.zeros(shape, float_dtype())
    columns = rows.targets if shape else loss._as_points(rows.targets)[:, None]
    return choose_centres(columns, rows.weights).reshape(shape)


def can_fit(rows: Rows, origin: Origin, loss: Loss) -> Array:
    """Whether the targets, offsets and weights of placed `rows` are all in range."""
    ranges = with_ranges(_less_centre(rows, origin).targets, loss.valid_targets)
    checks = [allowed.holds(array) for _, array, allowed in ranges]
    checks += [] if rows.offsets is None else [FINITE.holds(rows.offsets)]
    is_usable = jnp.array([check.reshape(len(check), -1).all(axis=1) for check in checks]).all(
        axis=0
    )
    is_usable = (is_usable | (rows.weights == 0)) & NON_NEGATIVE_FINITE.holds(rows.weights)
    return all_rows(is_usable) & POSITIVE_FINITE.holds(sum_rows(rows.weights))


def usable(rows: Rows, origin: Origin, loss: Loss, is_valid: Array) -> Rows:
    """Placed `rows` less the centre of their targets, and less any offsets that only shift those.

    An invalid problem is swapped for a trivial one, so that it cannot hold up a batch of fits.
    """
    rows = _less_centre(rows, origin).less_offsets(loss).where(is_valid, 1)
    targets, offsets = jax.tree.map(
        lambda array: jnp.where(is_valid, array, jnp.zeros_like(array)),
        (rows.targets, rows.offsets),
    )
    rows = rows._replace(targets=targets, offsets=_like_a_present_row(offsets, rows.weights))
    # What fills a row of weight zero is no real row, so its weight must have no derivative.
    return rows.where(rows.weights > 0)


def target_medians(loss: Loss, rows: Rows, origin: Origin) -> Array:
    """The median of `usable` targets, or of each column's. Zero if they are no single numbers."""
    zero = jnp.zeros_like(origin.centre)
    if not has_target_per_prediction(loss, rows.targets):
        return zero
    return _medians(_filled(rows.targets, rows.weights, zero), rows.capped_weights)


def centred(rows: Rows, origin: Origin, loss: Loss, filler: Array) -> Rows:
    """`usable` rows as the rounds take them, with harmless targets where the weight is zero."""
    if has_target_per_prediction(loss, rows.targets):
        targets = _filled(rows.targets, rows.weights, filler) - origin.median[None]
        return rows._replace(targets=targets)
    return rows._replace(targets=loss.prepare(_like_a_present_row(rows.targets, rows.weights)))


def _less_centre(rows: Rows, origin: Origin) -> Rows:
    if not isinstance(rows.targets, FloatPair):
        return rows
    return rows._replace(targets=rows.targets.minus(origin.centre))


def _like_a_present_row(arrays: Any, weights: Array) -> Any:
    """Arrays of `n` rows, in which each row of weight zero is a copy of one that counts."""

    def fill(array: Array) -> Array:
        row = (weights > 0).argmax()
        device = (from_each(weights[row]) > 0).argmax()
        return _filled(array, weights, from_each(array[row])[device])

    return jax.tree.map(fill, arrays)


def _filled(values: Array, weights: Array, filler: Array) -> Array:
    is_present = (weights > 0).reshape(-1, *[1] * (values.ndim - 1))
    return jnp.where(is_present, values, filler[None])


def are_on_target_scale(loss: Loss, rows: Rows) -> Array:
    """`(K,)`: which outputs predict the target itself, unlike its logarithm or its spread."""

    def of_output(index: Array) -> Array:
        zeros = jnp.zeros(loss.n_outputs, rows.weights.dtype)
        output = _output_at(loss, zeros, rows._replace(offsets=None), index)
        return output.loss.aims_at_targets(output.targets, rows.weights)

    if target := _target_in_structure(loss, rows):
        _, is_found = target
        return is_found[None]
    has_targets = loss.has_identity_link and has_target_per_prediction(loss, rows.targets)
    if loss.is_residual or not has_targets:
        return jnp.full(loss.n_outputs, loss.is_residual)
    return lax.map(of_output, jnp.arange(loss.n_outputs))


def _target_in_structure(loss: Loss, rows: Rows) -> tuple[Array, Array] | None:
    """Among a tuple or dict of targets, the `(n,)` array at which the loss is least.

    Returns that array, or zeros, and whether there is one. Returns None if there cannot be.
    """
    vectors = [array for array in jax.tree.leaves(rows.targets) if array.ndim == 1]
    is_plain = loss.has_identity_link and not (loss.output_shape or loss.rows_interact)
    if not (is_structure(rows.targets) and is_plain and vectors):
        return None
    candidates = jnp.stack([vector.astype(rows.weights.dtype) for vector in vectors])
    is_least = lax.map(lambda at: loss._is_least_at(at, rows.targets, rows.weights), candidates)
    return jnp.where(is_least.any(), candidates[is_least.argmax()], 0), is_least.any()


def _medians(values: Array, weights: Array) -> Array:
    """The weighted median of `(n,)` values, or of each of `(n, K)` columns."""
    if values.ndim == 1:
        return select_median(values, weights)
    return lax.map(lambda column: select_median(column, weights), values.T)


def median_and_scale(
    loss: Loss, rows: Rows, is_on_target_scale: Array, median: Array, min_weight: Array
) -> tuple[Array, Array]:
    """The median and the robust scale of the targets less their offsets.

    `median` is that of the targets alone, which spares a second search if there are no offsets.
    """
    target = _target_in_structure(loss, rows)
    if loss._takes_limits and rows.targets.ndim == 2:
        target = loss._as_points(rows.targets), jnp.bool(True)
    if target:
        rows = rows._replace(targets=target[0])
    if not (loss.has_identity_link and has_target_per_prediction(loss, rows.targets)):
        return median, jnp.ones_like(median)
    offsets = jnp.zeros_like(rows.targets)
    if rows.offsets is not None:
        offsets = jnp.where(is_on_target_scale[None], rows.offsets, 0)
        offsets = offsets if rows.targets.ndim == 2 else offsets[:, is_on_target_scale.argmax()]
    if target or rows.offsets is not None:
        median = _medians(rows.targets - offsets, rows.capped_weights)
    predictions = jnp.atleast_2d((median[None] + offsets).T)
    return median, residual_scales(rows, predictions, min_weight, jnp.full_like(median, jnp.inf))


def best_constants(
    loss: Loss,
    rows: Rows,
    is_on_target_scale: Array,
    median: Array,
    scale: Array,
    is_traced: bool,
    may_guess: bool = False,
) -> tuple[Array, Array]:
    """The `(K,)` constants that minimise the loss, and whether the search for them settled.

    They come from the loss's own formula, or else from line searches along each output in turn.
    If the caller `may_guess`, the point from which those would start will do.
    """
    shares = rows.weights / sum_rows(rows.weights)

    def mean(values: Array) -> Array:
        return sum_rows(shares.reshape(-1, *[1] * (values.ndim - 1)) * values)

    guess = loss.best_constant(rows.targets, mean)
    # The built-in losses whose rows interact are the same at every constant.
    is_exact = rows.offsets is None or (loss.rows_interact and not loss.is_users)
    if guess is None:
        guess, is_exact = loss.starting_constant(rows.targets, mean), False
    guess = jnp.zeros(loss.n_outputs) if guess is None else jnp.reshape(guess, loss.n_outputs)
    guess = guess.astype(scale.dtype)
    if is_exact:
        return guess, jnp.bool(True)
    if rows.offsets is not None:
        guess -= mean(rows.offsets)
    if may_guess:
        return guess, jnp.bool(False)
    guess = jnp.where(is_on_target_scale, median, guess)
    if not loss.is_residual:
        # A function that takes the logarithm of its predictions cannot start from zero.
        fallback = median if has_target_per_prediction(loss, rows.targets) else 1
        gradients, _ = _output_at(loss, guess, rows, jnp.int32(0)).derivatives()
        guess = jnp.where(all_rows(jnp.isfinite(gradients)), guess, fallback)
    units, zero = step_unit(scale, is_on_target_scale), jnp.zeros((), scale.dtype)

    def search(constants: Array, index: Array, pull: Array | None = None) -> Array:
        output = _output_at(loss, constants, rows, index).ready_to_search(units[index])
        if output.loss.link == "logit" and has_target_per_prediction(output.loss, output.targets):
            output = _with_both_classes(output)
        penalty = LeafPenalty(l2=zero, typical_curvature=zero)
        if pull is not None:
            penalty = LeafPenalty(l2=zero + 1, typical_curvature=pull / units[index])
        one_leaf = Leaves(output, jnp.zeros(len(rows.weights), jnp.uint16), 1)
        return find_steps(one_leaf, penalty, units[index], is_joint=False, is_traced=is_traced)[0][
            0
        ]

    if loss.outputs_interact:
        return joint_constants(loss, guess, rows, search)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def improve(constants: Array, index: Array) -> tuple[Array, None]:
        return constants.at[index].add(search(constants, index)), None

    # Outputs depend on one another. And a search from far off ends early, since its tolerance
    # follows the slope that it began with.
    n_sweeps = 1 if loss.is_residual else _SWEEPS
    return lax.scan(improve, guess, jnp.tile(jnp.arange(len(guess)), n_sweeps))[0], jnp.bool(True)


def _with_both_classes(output: Output) -> Output:
    """`output`, in which a class that never occurs has the share `_ABSENT_CLASS` of each row."""
    targets, is_absent = output.targets, output.weights == 0
    is_one_class = all_rows((targets == 0) | is_absent) | all_rows((targets == 1) | is_absent)
    return output._replace(
        targets=jnp.where(is_one_class, jnp.abs(targets - _ABSENT_CLASS), targets)
    )


def _output_at(loss: Loss, constants: Array, rows: Rows, index: Array) -> Output:
    return Output.of(loss, rows.at(constants), rows, index)
