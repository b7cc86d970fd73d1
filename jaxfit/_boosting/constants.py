"""The constants that a fit starts from, and what kind of output each one is."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._boosting.automatic import step_unit
from jaxfit._boosting.interacting import interacting_steps
from jaxfit._boosting.leaves import Leaves
from jaxfit._boosting.output import Output, has_labels
from jaxfit._boosting.scale import medians, residual_scales
from jaxfit._boosting.steps import Penalty, leaf_steps
from jaxfit._data.rows import Rows
from jaxfit._data.targets import is_structure
from jaxfit._kernels.rows import all_rows, sum_rows
from jaxfit.losses import Loss

_SWEEPS = 16
_TRACE = 1e-6


def on_target_scale(loss: Loss, rows: Rows) -> Array:
    """`(K,)`, which outputs predict the target itself, unlike its logarithm or its spread."""

    def one_output(index: Array) -> Array:
        zeros = jnp.zeros(loss.n_outputs, rows.weights.dtype)
        output = _at(loss, zeros, rows._replace(offsets=None), index)
        return output.loss.aims_at_targets(output.targets, rows.weights)

    if found := _labels_among(loss, rows):
        return found[1][None]
    if loss.is_residual or not (loss.has_identity_link and has_labels(loss, rows.targets)):
        return jnp.full(loss.n_outputs, loss.is_residual)
    return lax.map(one_output, jnp.arange(loss.n_outputs))


def _labels_among(loss: Loss, rows: Rows) -> tuple[Array, Array] | None:
    """In a structure, the `(n,)` array at which the loss is least, and whether there is one."""
    vectors = [leaf for leaf in jax.tree.leaves(rows.targets) if leaf.ndim == 1]
    is_plain = loss.has_identity_link and not (loss.output_shape or loss.rows_interact)
    if not (is_structure(rows.targets) and is_plain and vectors):
        return None
    candidates = jnp.stack([own.astype(rows.weights.dtype) for own in vectors])
    fits = lax.map(lambda own: loss._is_least_at(own, rows.targets, rows.weights), candidates)
    return jnp.where(fits.any(), candidates[fits.argmax()], 0), fits.any()


def middle_and_scale(
    loss: Loss, rows: Rows, direct: Array, median: Array, min_weight: Array
) -> tuple[Array, Array]:
    """The median and the robust scale of the labels less their offsets. `median` ignores those."""
    if found := _labels_among(loss, rows):
        rows = rows._replace(targets=found[0])
    if not (loss.has_identity_link and has_labels(loss, rows.targets)):
        return median, jnp.ones_like(median)
    known = jnp.zeros_like(rows.targets)
    if rows.offsets is not None:
        known = jnp.where(direct[None], rows.offsets, 0)
        known = known if rows.targets.ndim == 2 else known[:, direct.argmax()]
    if found or rows.offsets is not None:
        median = medians(rows.targets - known, rows.tempered)
    raw = jnp.atleast_2d((median[None] + known).T)
    return median, residual_scales(rows, raw, min_weight, jnp.full_like(median, jnp.inf))


def best_constants(
    loss: Loss, rows: Rows, direct: Array, median: Array, scale: Array, is_traced: bool
) -> Array:
    """The `(K,)` constants that minimise the loss. `direct` is from `on_target_scale`."""
    shares = rows.weights / sum_rows(rows.weights)

    def mean(values: Array) -> Array:
        return sum_rows(shares.reshape(-1, *[1] * (values.ndim - 1)) * values)

    if (known := loss.best_constant(rows.targets, mean)) is not None:
        known = jnp.reshape(known, loss.n_outputs).astype(scale.dtype)
        # The built-in losses whose rows interact are the same at every constant.
        if rows.offsets is None or (loss.rows_interact and not loss.is_users):
            return known

    guess = jnp.zeros(loss.n_outputs, scale.dtype) if known is None else known
    guess = jnp.where(direct, median, guess if rows.offsets is None else guess - mean(rows.offsets))
    no_penalty = Penalty(*[jnp.zeros((), scale.dtype)] * 2)
    if not loss.is_residual:
        # A function that takes the logarithm of its predictions cannot start from zero.
        fallback = median if has_labels(loss, rows.targets) else 1
        gradients, _ = _at(loss, guess, rows, jnp.int32(0)).derivatives()
        guess = jnp.where(all_rows(jnp.isfinite(gradients)), guess, fallback)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def improve(constants: Array, index: Array) -> tuple[Array, None]:
        unit = step_unit(scale, direct)[index]
        output = _at(loss, constants, rows, index).settled(unit)
        if output.loss.link == "logit" and has_labels(output.loss, output.targets):
            output = _with_both_classes(output)
        leaves = Leaves(output, jnp.zeros(len(rows.weights), jnp.uint16), 1)
        find_steps = interacting_steps if loss.rows_interact else leaf_steps
        (step,), _ = find_steps(leaves, no_penalty, unit, is_joint=False, is_traced=is_traced)
        return constants.at[index].add(step), None

    # Outputs depend on one another. And a search from far off ends early, since its tolerance
    # follows the slope that it began with.
    n_sweeps = 1 if loss.is_residual else _SWEEPS
    return lax.scan(improve, guess, jnp.tile(jnp.arange(len(guess)), n_sweeps))[0]


def first_hessians(loss: Loss, constants: Array, rows: Rows, direct: Array) -> Array:
    """`(K,)`, the mean hessian at the constants. Zero for outputs on the target's scale."""
    if loss.is_residual:
        return jnp.zeros_like(constants)
    indices = jnp.arange(len(constants))
    hessians = lax.map(lambda index: _at(loss, constants, rows, index).mean_hessian(), indices)
    return jnp.where(direct, 0, hessians)


def _with_both_classes(output: Output) -> Output:
    """A class that never occurs has its best logit at minus infinity, so it is given a trace."""
    targets, absent = output.targets, output.weights == 0
    is_one_class = all_rows((targets == 0) | absent) | all_rows((targets == 1) | absent)
    return output._replace(targets=jnp.where(is_one_class, jnp.abs(targets - _TRACE), targets))


def _at(loss: Loss, constants: Array, rows: Rows, index: Array) -> Output:
    return Output.of(loss, rows.at(constants), rows, index)
