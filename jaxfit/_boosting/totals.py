"""Keeping the total of the predictions at that of the labels, for a loss that predicts a mean.

Penalised steps leave part of each leaf's excess unspent, and more of it in some leaves than in
others. So each tree ends with a shift of all its leaves that restores the total.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._boosting.output import Output, has_labels
from jaxfit._boosting.state import Problem
from jaxfit._data.rows import Rows
from jaxfit._kernels.rows import sum_rows
from jaxfit.losses import Loss, Softmax
from jaxfit.losses._base import LINKS
from jaxfit.losses._columns import PerColumn


def mean_links(loss: Loss, constants: Array, rows: Rows, direct: Array) -> Array | None:
    """`(K,)`: the place among `_links` by which each output predicts the mean, or else -1.

    An output does so if its gradient is in proportion to that mean less the target.
    """
    if not has_labels(loss, rows.targets):
        return None
    if not loss.is_users:
        is_mean = direct | (not loss.has_identity_link)
        return jnp.where(is_mean, 0, -1) if loss.predicts_mean else None
    raw = rows.at(constants)

    def shares(values: Array) -> Array:
        return rows.weights * values / sum_rows(rows.weights * jnp.abs(values))

    def one_output(index: Array) -> Array:
        output = Output.of(loss, raw, rows, index)
        gradients = shares(output.gradients(jnp.zeros_like(rows.weights)))
        scales = (_own_scale(link, output, raw, index) for link in _links(loss))
        excesses = (shares(LINKS[link][1](own) - targets) for link, own, targets in scales)
        misfits = jnp.stack([sum_rows(jnp.abs(excess - gradients)) for excess in excesses])
        misfits = jnp.where(misfits < 1e-3, misfits, jnp.inf)
        return jnp.where(jnp.isfinite(misfits).any(), misfits.argmin(), -1)

    return lax.stop_gradient(lax.map(one_output, jnp.arange(len(constants))))


def restoring_shift(
    problem: Problem, output: Output, raw: Array, index: Array, steps: Array
) -> Array:
    """What to add to output `index` of the `(K, n)` predictions, after its `(n,)` steps."""
    assert problem.mean_links is not None

    def shift(link: str) -> Array:
        link, own, targets = _own_scale(link, output, raw, index)
        return _shift(link, own + steps, targets, problem.training.weights)

    shifts = [functools.partial(shift, link) for link in _links(problem.loss)]
    return lax.switch(problem.mean_links[index] + 1, [lambda: jnp.zeros((), raw.dtype), *shifts])


def _links(loss: Loss) -> tuple[str, ...]:
    """A bare function declares no link, and may have any."""
    if loss.is_users and loss.has_identity_link:
        has_classes = loss.output_shape and not isinstance(loss, PerColumn)
        return tuple(link for link in LINKS if has_classes or link != "softmax")
    return (loss.link,)


def _own_scale(link: str, output: Output, raw: Array, index: Array) -> tuple[str, Array, Array]:
    """The link, predictions and targets of one output. A class is set against all the others."""
    if link != "softmax":
        return link, output.predictions, output.targets
    if output.loss.is_users:
        return "logit", *Softmax(len(raw)).one_output(raw, output.targets, index)[1:]
    return "logit", output.predictions, output.targets


def _shift(link: str, raw: Array, targets: Array, weights: Array) -> Array:
    if link == "identity":
        return sum_rows(weights * (targets - raw)) / sum_rows(weights)
    if link == "log":
        wanted, found = sum_rows(weights * targets), sum_rows(weights * jnp.exp(raw))
        return jnp.log(jnp.where(wanted > 0, wanted / found, 1))
    # One Newton step is enough, since the next round takes another. The added row keeps it short
    # once the classes have come apart.
    chances = jax.nn.sigmoid(raw)
    bend = sum_rows(weights * chances * (1 - chances)) + 1
    return jnp.clip(sum_rows(weights * (targets - chances)) / bend, -1, 1)
