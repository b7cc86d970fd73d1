"""A wider threshold for the rows whose leaves have lately stepped by many scales.

At the common threshold a steep group would count as outliers, draw few splits, and lag. A leaf
steps with its majority, so a lone outlier widens nothing.
"""

import jax.numpy as jnp
from jax import Array

from jaxfit._boosting.automatic import FAR_SCALES, STRIDE_FADING, STRIDE_SHARE, min_leaf_weight
from jaxfit._boosting.leaves import Leaves
from jaxfit._boosting.output import Output
from jaxfit._boosting.state import Problem, State


def after_round(state: State, predictions: Array, rate: Array) -> Array | None:
    """`State.strides` once the predictions have become these."""
    if state.strides is None:
        return None
    faded = (1 - STRIDE_FADING * rate) * state.strides
    return jnp.maximum(faded, jnp.abs(predictions - state.predictions) / rate)


def widths(strides: Array, scale: Array) -> Array:
    """What each of `(n,)` rows adds to the common `scale`."""
    return jnp.maximum(strides - FAR_SCALES * scale, 0) * STRIDE_SHARE


def at_scales(problem: Problem, output: Output, scales: Array) -> Output:
    """With each row at its own entry of the `(n,)` scales."""
    loss = problem.loss.column_loss
    return output._replace(loss=loss.with_scale(scales))


def by_leaf(problem: Problem, leaves: Leaves, scale: Array, strides: Array) -> tuple[Leaves, Array]:
    """With each leaf's rows at their mean width, so that none outvotes the rest, and the means."""
    loss = problem.loss.column_loss
    # The rows' own scales would keep them from being summed in blocks.
    leaves = leaves._replace(output=leaves.output._replace(loss=loss))
    total, weight = leaves.in_blocks(lambda own, strides: own.sums(widths(strides, scale)), strides)
    means = total / jnp.where(weight > 0, weight, 1)
    return leaves.at_scales(loss, scale, means), means


def bounded(problem: Problem, steps: Array, weights: Array, unit: Array, widths: Array) -> Array:
    """A light leaf may be all outliers, so it steps too little to add to its mean width."""
    most = FAR_SCALES * unit + widths / STRIDE_SHARE
    return jnp.where(weights < min_leaf_weight(problem.n_rows), steps.clip(-most, most), steps)
