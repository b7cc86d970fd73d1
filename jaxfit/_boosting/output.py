"""The training rows as one tree sees them: one `Output` of the loss, grouped into `Leaves`.

The loss is seen only through its values and their derivatives, so any loss will do.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._data.rows import Rows
from jaxfit._data.targets import Targets, is_vector
from jaxfit._kernels import NORMAL_MAD, segment_sum, select_median, weighted_sum
from jaxfit._kernels.rows import sum_rows
from jaxfit._numerics import with_value
from jaxfit.losses import Logistic, Loss
from jaxfit.losses._base import LossTargets, overrides

_MOST_ROWS_AT_ONCE = 2**22
_N_BLOCKS = 32
"""Longer tables are summed in this many blocks, a number that divides every padded size."""
_FEW_CLASSES = 16
"""Up to this many, it is quickest for each class to read all the others' logits."""

_Result = TypeVar("_Result")


def has_target_per_prediction(loss: Loss, targets: Targets) -> bool:
    """Whether each prediction has one number as its target, which it could be near or equal to."""
    return not loss.rows_interact and (loss.is_per_column or is_vector(targets))


class Output(NamedTuple):
    """One output of the loss, as a function of a shift of its `(n,)` predictions."""

    loss: Loss
    """A loss of one output, in which any others are held fixed."""
    predictions: Array
    targets: LossTargets
    weights: Array
    counts: Array | None
    interacting_derivatives: tuple[Array, Array] | None = None
    """If rows interact, the `derivatives`, which are then known only with no shift."""

    @classmethod
    def of(cls, loss: Loss, predictions: Array, rows: Rows, index: Array) -> Self:
        """Output `index`, at the `(K, n)` raw predictions."""
        one_loss, raw, targets = loss.one_output(predictions, rows.targets, index)
        output = cls(one_loss, raw, targets, rows.weights, rows.counts)
        if not loss.rows_interact:
            return output
        gradients, curvatures = one_loss.derivatives(raw, targets, rows.weights)
        # These include the weights, and everything that sums them weighs them again.
        per_weight = (rows.weights > 0) / jnp.where(rows.weights > 0, rows.weights, 1)
        derivatives = gradients * per_weight, jnp.maximum(curvatures, 0) * per_weight
        return output._replace(interacting_derivatives=derivatives)

    def ready_to_search(self, unit: Array) -> Self:
        """The same output, in a form that resolves steps of about `unit` well.

        Rows that the last search left beside their kink are put on it, or rounding would decide
        the sign of their gradient. A residual loss starts from zero, since a small step is resolved
        against the residual but lost against the prediction.
        """
        predictions = self.predictions
        if self.may_be_kinked:
            rounding = 2 * jnp.finfo(unit.dtype).eps * (unit + jnp.abs(predictions))
            exact = with_value(self.targets, predictions)
            predictions = jnp.where(self.distance_to_kink() <= rounding, exact, predictions)
        if not self.loss.is_residual or self.loss.rows_interact:
            return self._replace(predictions=predictions)
        return self._replace(predictions=jnp.zeros_like(unit), targets=self.targets - predictions)

    def divided_by(self, divisors: Array) -> Self:
        """With each row's loss divided by its entry of the `(n,)` divisors."""
        return self._replace(
            loss=_Divided(self.loss, divisors)._replace(_is_smooth=self.loss._is_smooth)
        )

    @property
    def may_be_kinked(self) -> bool:
        """Whether the gradient may jump at the targets. A user's loss is tested row by row."""
        if not has_target_per_prediction(self.loss, self.targets):
            return False
        is_known = self.loss.is_residual or self.loss._is_smooth or not self.loss.is_users
        return self.loss.is_kinked if is_known else self.loss.has_identity_link

    def distance_to_kink(self) -> Array:
        """How far each prediction is from its target if the loss has a kink there, or else inf."""
        is_kinked = self.loss.is_kinked or self.loss.kinks_at(self.targets)
        return jnp.where(is_kinked, jnp.abs(self.targets - self.predictions), jnp.inf)

    def values(self, shift: Array) -> Array:
        """Each row's loss, once its prediction has moved by `shift`."""
        return self.loss(self.predictions + shift, self.targets)

    def gradients(self, shift: Array) -> Array:
        """The `(n,)` derivatives of `values`."""
        moved = self.predictions + shift
        gradients = self.loss.gradient(moved, self.targets)
        if self.loss.is_residual or not (self.loss.has_identity_link and self.loss.is_users):
            return gradients
        # A gradient can stay finite beyond the loss's domain. A search turns back at NaN.
        gradients = jnp.where(jnp.isnan(self.values(shift)), jnp.nan, gradients)
        if not self.may_be_kinked:
            return jnp.where(self.weights == 0, 0, gradients)
        # At a kink autodiff takes one side, so exact rows would pass for rows on that side, and
        # no split could tell them apart.
        is_on_kink = (moved == self.targets) & self.loss.kinks_at(self.targets)
        return jnp.where(is_on_kink | (self.weights == 0), 0, gradients)

    def derivatives(self, shift: Array | None = None) -> tuple[Array, Array]:
        """The `(n,)` gradients and curvatures, by default with no shift."""
        if self.interacting_derivatives is not None:
            return self.interacting_derivatives
        shift = jnp.zeros_like(self.weights) if shift is None else shift
        if overrides(self.loss, "hessian"):
            return self.gradients(shift), self.loss.hessian(self.predictions + shift, self.targets)
        return jax.jvp(self.gradients, (shift,), (jnp.ones_like(shift),))

    def mean_curvature(self) -> Array:
        """The weighted mean of the rows' curvatures."""
        _, curvatures = self.derivatives()
        return weighted_sum(curvatures, self.weights) / jnp.maximum(sum_rows(self.weights), 1)


def scan_outputs(
    step: Callable[[Array, Array, Output], tuple[Array, _Result]],
    loss: Loss,
    predictions: Array,
    rows: Rows,
) -> tuple[Array, _Result]:
    """Call `step(predictions, index, output)` for each output in turn, as `lax.scan` does.

    It may change row `index` of the `(K, n)` predictions. A class of a softmax sees the others only
    through the log-sum-exp of their logits. Running totals over the classes before it and after it
    give that at a cost that is linear in `K`.
    """
    indices = jnp.arange(loss.n_outputs, dtype=jnp.int32)
    if loss.link != "softmax" or loss.is_users or loss.n_outputs <= _FEW_CLASSES:
        return lax.scan(lambda F, k: step(F, k, Output.of(loss, F, rows, k)), predictions, indices)

    def of_class(
        carry: tuple[Array, Array], inputs: tuple[Array, Array, Array]
    ) -> tuple[tuple[Array, Array], _Result]:
        (predictions, before), (index, logits, after) = carry, inputs
        flags = jnp.equal(rows.targets, index).astype(logits.dtype)
        log_odds = logits - jnp.logaddexp(before, after)
        output = Output(Logistic(), log_odds, flags, rows.weights, rows.counts)
        predictions, result = step(predictions, index, output)
        return (predictions, jnp.logaddexp(before, predictions[index])), result

    nothing = jnp.full_like(predictions[0], jnp.finfo(predictions.dtype).min / 2)
    _, after = lax.scan(
        lambda total, logits: (jnp.logaddexp(total, logits), total),
        nothing,
        predictions,
        reverse=True,
    )
    (ends, _), results = lax.scan(of_class, (predictions, nothing), (indices, predictions, after))
    return ends, results


class _Divided(Loss):
    """The loss `whole`, with each row's value divided by its entry of the `(n,)` divisors."""

    whole: Loss
    divisors: Array

    @property
    def is_users(self) -> bool:
        return self.whole.is_users

    def formula(self, predictions: Array, targets: Array) -> Array:
        return self.whole.formula(predictions, targets) / self.divisors

    def gradient(self, predictions: Array, targets: Array) -> Array:
        return self.whole.gradient(predictions, targets) / self.divisors


class Leaves(NamedTuple):
    """The rows of one output, and the leaf of one tree that each is in."""

    output: Output
    of_rows: Array
    """`(n,)` uint16: each row's leaf."""
    size: int
    """`L`, the number of leaves that the tree has room for."""
    scaled: tuple[Loss, Array, Array] | None = None
    """The arguments of `at_scales`, from which a block of rows finds its own scales."""

    def at_scales(self, loss: Loss, scale: Array, extra_scales: Array) -> Self:
        """With `loss` at the common `scale`, plus each leaf's entry of the `(L,)` extra scales."""
        output = self.output._replace(loss=loss.with_scale(scale + self.by_row(extra_scales)))
        return self._replace(output=output, scaled=(loss, scale, extra_scales))

    @property
    def extra_scales(self) -> Array | int:
        """What `at_scales` has added to the scale of each leaf."""
        return 0 if self.scaled is None else self.scaled[2]

    def by_row(self, values: Array) -> Array:
        """`(n,)`: each row's entry of the leaves' `(L,)` values."""
        return values.at[self.of_rows].get(mode="promise_in_bounds")

    def sums(self, *values: Array) -> list[Array]:
        """Each leaf's weighted sum of each of the `(n,)` values, and last its weight."""
        return segment_sum(self.of_rows, self.output.weights, values, self.size)

    def fixed_sums(self, *values: Array) -> list[Array]:
        """`sums` without derivatives, which would slow them down."""
        weights, values = lax.stop_gradient((self.output.weights, values))
        return segment_sum(self.of_rows, weights, values, self.size)

    def in_blocks(self, sums: Callable[..., list[Array]], *arrays: Array) -> list[Array]:
        """`sums(self, *arrays)`, added up over blocks of rows. Any `arrays` are `(n,)`.

        A kernel reads whole arrays, so what it sums would take as much memory as a table's bins.
        """
        n_blocks = self._n_blocks()
        if n_blocks == 1:
            return sums(self, *arrays)
        by_row = self.output._replace(loss=self._unscaled_loss), self.of_rows, arrays
        parts, structure = jax.tree.flatten(by_row)

        def of_block(blocks: list[Array | None]) -> list[Array]:
            pairs = zip(parts, blocks, strict=True)
            output, of_rows, arrays = jax.tree.unflatten(
                structure, [scalar if block is None else block for scalar, block in pairs]
            )
            leaves = Leaves(output, of_rows, self.size)
            return sums(leaves if self.scaled is None else leaves.at_scales(*self.scaled), *arrays)

        blocks = [a.reshape(n_blocks, -1, *a.shape[1:]) if a.ndim else None for a in parts]
        # An accelerator would pay for each block's launches.
        return lax.platform_dependent(
            cpu=lambda: [part.sum(axis=0) for part in lax.map(of_block, blocks)],
            default=lambda: sums(self, *arrays),
        )

    @property
    def _unscaled_loss(self) -> Loss:
        return self.output.loss if self.scaled is None else self.scaled[0]

    def _n_blocks(self) -> int:
        n_rows, loss = len(self.of_rows), self._unscaled_loss
        if n_rows <= _MOST_ROWS_AT_ONCE:
            return 1
        # There is no telling whether an array inside a loss has an entry for each row.
        has_arrays = loss.is_users or any(constant.ndim for constant in jax.tree.leaves(loss))
        return 1 if has_arrays else math.gcd(n_rows, _N_BLOCKS)


def sums_by_leaf(of_rows: Array, weights: Array, values: Array, size: int) -> tuple[Array, Array]:
    """The `(m, L)` weighted sums of `(m, n)` values over each of `L` leaves, and their weights."""
    # The kernel sums up to three arrays in one pass.
    groups = (list(values[first : first + 3]) for first in range(0, len(values), 3))
    results = [segment_sum(of_rows, weights, group, size) for group in groups]
    return jnp.stack([sums for result in results for sums in result[:-1]]), results[0][-1]


def residual_scales(rows: Rows, predictions: Array, min_weight: Array, previous: Array) -> Array:
    """The robust scale at `(K, n)` predictions: one, or `(K,)` for as many columns of targets.

    The scale is `median(|r|) / 0.6745`, an estimate of the noise's standard deviation. With over
    half the rows exact that would be zero, and the others could never be learned. The median is
    then taken over those others, provided they could fill a leaf of `min_weight`. It is capped by
    the `previous` scale, since what a finished fit leaves inexact are its outliers.
    """

    def of_column(targets: Array, predictions: Array, previous: Array) -> Array:
        weights, sizes = rows.capped_weights, jnp.abs(targets - predictions)
        is_exact = sizes <= 4 * jnp.finfo(targets.dtype).eps * jnp.abs(predictions)
        sizes = jnp.where(is_exact, 0, sizes)

        def of_inexact_rows() -> Array:
            inexact = jnp.where(sizes > 0, weights, 0)
            total = sum_rows(inexact)
            scale = select_median(sizes, jnp.where(total > 0, inexact, weights)) / NORMAL_MAD
            return jnp.where(total >= min_weight, jnp.minimum(scale, previous), 0)

        median = select_median(sizes, weights)
        return lax.cond(median == 0, of_inexact_rows, lambda: median / NORMAL_MAD)

    if rows.targets.ndim == 1:
        return of_column(rows.targets, predictions[0], previous)
    return lax.map(lambda column: of_column(*column), (rows.targets.T, predictions, previous))
