"""Making placed rows ready for the rounds: centred, and harmless where their weight is zero."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._boosting.model import Origin
from jaxfit._boosting.offsets import absorbed
from jaxfit._boosting.output import has_labels
from jaxfit._boosting.scale import medians
from jaxfit._data.checks import FINITE, NON_NEGATIVE_FINITE, POSITIVE_FINITE
from jaxfit._data.precision import FloatPair
from jaxfit._data.rows import Rows
from jaxfit._data.targets import with_ranges
from jaxfit._kernels.rows import all_rows, from_each, sum_rows
from jaxfit.losses import Loss


def is_valid(rows: Rows, origin: Origin, loss: Loss) -> Array:
    """Whether the rows, which a transform may have hidden from the host, can be fitted."""
    ranges = with_ranges(_less_centre(rows, origin).targets, loss.valid_targets)
    flags = [allowed.holds(leaf) for _, leaf, allowed in ranges]
    flags += [] if rows.offsets is None else [FINITE.holds(rows.offsets)]
    usable = jnp.array([own.reshape(len(own), -1).all(axis=1) for own in flags]).all(axis=0)
    usable = (usable | (rows.weights == 0)) & NON_NEGATIVE_FINITE.holds(rows.weights)
    return all_rows(usable) & POSITIVE_FINITE.holds(sum_rows(rows.weights))


def centred(
    training: Rows, validation: Rows | None, origin: Origin, loss: Loss, valid: Array
) -> tuple[Rows, Rows | None, Origin, Array]:
    """Both sets of rows, the origin with its median, and the median of the centred targets."""

    def usable(rows: Rows) -> Rows:
        # A bad problem is swapped for a trivial one, so that it cannot hold up a batch.
        rows = absorbed(_less_centre(rows, origin), loss).where(valid, 1)
        targets, offsets = jax.tree.map(
            lambda own: jnp.where(valid, own, jnp.zeros_like(own)), (rows.targets, rows.offsets)
        )
        # What fills an absent row is no real one, so its weight must have no derivative.
        rows = rows._replace(targets=targets, offsets=like_present(offsets, rows.weights))
        return rows.where(rows.weights > 0)

    rows, held_out = usable(training), validation and usable(validation)
    median = zero = jnp.zeros_like(origin.centre)
    if is_labelled := has_labels(loss, rows.targets):
        median = medians(_filled(rows.targets, rows.weights, zero), rows.tempered)
    if origin.median is None:
        origin = origin._replace(median=median if loss.shifts_with_targets.any() else zero)

    def filled(rows: Rows) -> Rows:
        if is_labelled:
            targets = _filled(rows.targets, rows.weights, median) - origin.median[None]
            return rows._replace(targets=targets)
        return rows._replace(targets=loss.prepare(like_present(rows.targets, rows.weights)))

    return filled(rows), held_out and filled(held_out), origin, median - origin.median


def like_present(arrays: Any, weights: Array) -> Any:
    """Arrays of `n` rows, in which each row of weight zero is a copy of one that counts."""

    def fill(own: Array) -> Array:
        row = (weights > 0).argmax()
        return _filled(own, weights, from_each(own[row])[(from_each(weights[row]) > 0).argmax()])

    return jax.tree.map(fill, arrays)


def _filled(values: Array, weights: Array, filler: Array) -> Array:
    is_present = (weights > 0).reshape(-1, *[1] * (values.ndim - 1))
    return jnp.where(is_present, values, filler[None])


def _less_centre(rows: Rows, origin: Origin) -> Rows:
    is_wide = isinstance(rows.targets, FloatPair)
    return rows._replace(targets=rows.targets.minus(origin.centre)) if is_wide else rows
