"""The best constants that a fit starts from, and what kind of output each one is.

All of it is found by asking the loss, so a user's function is treated like a built-in loss.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._boosting.line_search import LeafPenalty, find_steps
from jaxfit._boosting.output import Leaves, Output, has_target_per_prediction, residual_scales
from jaxfit._boosting.regularization import may_have_spread, mean_links, step_unit
from jaxfit._boosting.state import OutputKinds
from jaxfit._data.rows import Rows
from jaxfit._data.targets import is_structure
from jaxfit._kernels import select_median
from jaxfit._kernels.rows import all_rows, sum_rows
from jaxfit.losses import Loss

_SWEEPS = 16
"""How often each constant is searched for in turn, unless the loss is a residual one."""
_ABSENT_CLASS = 1e-6
"""The share that is given to a class that never occurs, whose best logit is minus infinity."""


def is_on_target_scale(loss: Loss, rows: Rows) -> Array:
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


def medians(values: Array, weights: Array) -> Array:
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
    if target := _target_in_structure(loss, rows):
        rows = rows._replace(targets=target[0])
    if not (loss.has_identity_link and has_target_per_prediction(loss, rows.targets)):
        return median, jnp.ones_like(median)
    offsets = jnp.zeros_like(rows.targets)
    if rows.offsets is not None:
        offsets = jnp.where(is_on_target_scale[None], rows.offsets, 0)
        offsets = offsets if rows.targets.ndim == 2 else offsets[:, is_on_target_scale.argmax()]
    if target or rows.offsets is not None:
        median = medians(rows.targets - offsets, rows.tempered)
    predictions = jnp.atleast_2d((median[None] + offsets).T)
    return median, residual_scales(rows, predictions, min_weight, jnp.full_like(median, jnp.inf))


def best_constants(
    loss: Loss, rows: Rows, is_on_target_scale: Array, median: Array, scale: Array, is_traced: bool
) -> Array:
    """The `(K,)` constants that minimise the loss: from its own formula, or by line searches."""
    shares = rows.weights / sum_rows(rows.weights)

    def mean(values: Array) -> Array:
        return sum_rows(shares.reshape(-1, *[1] * (values.ndim - 1)) * values)

    guess = loss.best_constant(rows.targets, mean)
    if guess is None:
        guess = jnp.zeros(loss.n_outputs, scale.dtype)
    else:
        guess = jnp.reshape(guess, loss.n_outputs).astype(scale.dtype)
        # The built-in losses whose rows interact are the same at every constant.
        if rows.offsets is None or (loss.rows_interact and not loss.is_users):
            return guess
    if rows.offsets is not None:
        guess -= mean(rows.offsets)
    guess = jnp.where(is_on_target_scale, median, guess)
    if not loss.is_residual:
        # A function that takes the logarithm of its predictions cannot start from zero.
        fallback = median if has_target_per_prediction(loss, rows.targets) else 1
        gradients, _ = _output_at(loss, guess, rows, jnp.int32(0)).derivatives()
        guess = jnp.where(all_rows(jnp.isfinite(gradients)), guess, fallback)
    zero = jnp.zeros((), scale.dtype)
    no_penalty = LeafPenalty(l2=zero, typical_curvature=zero)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def improve(constants: Array, index: Array) -> tuple[Array, None]:
        unit = step_unit(scale, is_on_target_scale)[index]
        output = _output_at(loss, constants, rows, index).ready_to_search(unit)
        if output.loss.link == "logit" and has_target_per_prediction(output.loss, output.targets):
            output = _with_both_classes(output)
        one_leaf = Leaves(output, jnp.zeros(len(rows.weights), jnp.uint16), 1)
        (step,), _ = find_steps(one_leaf, no_penalty, unit, is_joint=False, is_traced=is_traced)
        return constants.at[index].add(step), None

    # Outputs depend on one another. And a search from far off ends early, since its tolerance
    # follows the slope that it began with.
    n_sweeps = 1 if loss.is_residual else _SWEEPS
    return lax.scan(improve, guess, jnp.tile(jnp.arange(len(guess)), n_sweeps))[0]


def _with_both_classes(output: Output) -> Output:
    """`output`, in which a class that never occurs has the share `_ABSENT_CLASS` of each row."""
    targets, is_absent = output.targets, output.weights == 0
    is_one_class = all_rows((targets == 0) | is_absent) | all_rows((targets == 1) | is_absent)
    return output._replace(
        targets=jnp.where(is_one_class, jnp.abs(targets - _ABSENT_CLASS), targets)
    )


def output_kinds(
    loss: Loss, constants: Array, rows: Rows, is_on_target_scale: Array
) -> OutputKinds:
    """What kind each output is, judged at the `(K,)` best constants."""
    curvatures = jnp.zeros_like(constants)
    if not loss.is_residual:
        curvatures = lax.map(
            lambda index: _output_at(loss, constants, rows, index).mean_curvature(),
            jnp.arange(len(constants)),
        )
    has_both_scales = is_on_target_scale.any() & ~is_on_target_scale.all()
    return OutputKinds(
        is_on_target_scale=is_on_target_scale,
        first_curvature=jnp.where(is_on_target_scale, 0, curvatures),
        has_spread=has_both_scales & may_have_spread(loss, rows),
        mean_link=mean_links(loss, constants, rows, is_on_target_scale),
    )


def _output_at(loss: Loss, constants: Array, rows: Rows, index: Array) -> Output:
    return Output.of(loss, rows.at(constants), rows, index)
