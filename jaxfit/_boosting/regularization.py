"""The rules that hold a round back, in the order in which `boost_round` applies them.

Each is a field of `BoostingConfig`, whose docstring has its formula and its reason.
`python -m benchmarks.ablation` measures what each is worth.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._boosting.line_search import LeafPenalty
from jaxfit._boosting.output import Leaves, Output, has_target_per_prediction
from jaxfit._boosting.state import Problem, State, Tables
from jaxfit._data.precision import rounding_level
from jaxfit._data.rows import Rows
from jaxfit._kernels import weighted_sum
from jaxfit._kernels.rows import sum_rows
from jaxfit._trees.table import Trees
from jaxfit.losses import Loss, Softmax
from jaxfit.losses._base import LINKS

_LONG_STEP = 3
"""In scales: a step beyond this widens its rows' scale."""
_FADING = 0.3
"""Each round takes this share, times the learning rate, from a row's recent step."""
_GUARD_SHARE = 1 / 6
"""`leaf_guard` is at most this share of the rows, so that a small table can still learn a group."""
LEAST_CURVATURE = 0.1
"""What `newton_weights` adds to each row's curvature, in units of the typical one."""


def step_unit(scale: Array, is_on_target_scale: Array) -> Array:
    """`(K,)`: the likely size of each output's step, which is the scale, or 1 on a link scale."""
    return jnp.where(is_on_target_scale & (scale > 0), scale, 1)


def can_widen_scales(loss: Loss) -> bool:
    """Whether `scale_widening` applies: the loss is of one residual, at an estimated threshold."""
    column = loss.column_loss
    is_plain = column.is_residual and not (column.output_shape or column.rows_interact)
    return is_plain and loss.needs_scale


class Widening(NamedTuple):
    """The rule `scale_widening`, for one output in one round.

    At the common threshold a steep group would count as outliers, draw few splits, and lag. A leaf
    steps with its majority, so a lone outlier widens nothing. The share is below 1 so that Huber's
    threshold stays below the recent step, or a leaf that is half outliers would step ever further.
    """

    loss: Loss
    """The loss of this output, which still needs its scale."""
    scale: Array
    share: Array
    recent_steps: Array
    """`(n,)`."""

    @classmethod
    def of(cls, problem: Problem, state: State, scale: Array, index: Array) -> Self | None:
        """The rule for output `index`, or None if it does not apply."""
        if state.recent_steps is None:
            return None
        return cls(
            loss=problem.loss.column_loss,
            scale=scale[index] if scale.ndim else scale,
            share=jnp.asarray(problem.config.scale_widening),
            recent_steps=state.recent_steps[index],
        )

    def by_row(self, output: Output) -> Output:
        """`output` with each row at its own scale, for growing the tree."""
        scales = self.scale + self.share * self._excess(self.recent_steps)
        return output._replace(loss=self.loss.with_scale(scales))

    def by_leaf(self, leaves: Leaves) -> Leaves:
        """`leaves` with each leaf's rows at their mean scale, so that none outvotes the rest."""
        # The rows' own scales would keep them from being summed in blocks.
        leaves = leaves._replace(output=leaves.output._replace(loss=self.loss))
        total, weight = leaves.in_blocks(
            lambda block, steps: block.sums(self._excess(steps)), self.recent_steps
        )
        excess = total / jnp.where(weight > 0, weight, 1)
        return leaves.at_scales(self.loss, self.scale, self.share * excess)

    def _excess(self, recent_steps: Array) -> Array:
        return jnp.maximum(recent_steps - _LONG_STEP * self.scale, 0)


def recent_steps(state: State, predictions: Array, rate: Array) -> Array | None:
    """`State.recent_steps` after a round at this `rate` has led to these `(K, n)` predictions."""
    if state.recent_steps is None:
        return None
    faded = (1 - _FADING * rate) * state.recent_steps
    return jnp.maximum(faded, jnp.abs(predictions - state.predictions) / rate)


def may_have_spread(loss: Loss, rows: Rows) -> bool:
    """Whether the loss could have outputs on both scales, like a mean and a spread."""
    if loss.is_per_column or not has_target_per_prediction(loss, rows.targets):
        return False
    return loss.n_outputs > 1 and loss.has_identity_link and not loss.is_residual


def balance_precision(problem: Problem, output: Output, index: Array) -> Output:
    """The rule `balance_precision`: each row's loss over its precision, for a mean."""
    if not (problem.config.balance_precision and may_have_spread(problem.loss, problem.training)):
        return output
    _, precision = output.derivatives(output.targets - output.predictions)
    is_mean = problem.outputs.has_spread & problem.outputs.is_on_target_scale[index]
    return output.divided_by(jnp.where(is_mean & (precision > 0), precision, 1))


def leaf_penalty(problem: Problem, output: Output, index: Array) -> LeafPenalty:
    """The rules `l2`, `leaf_guard` and `standard_errors`, for the search of output `index`."""
    config, curvature = problem.config, _typical_curvature(problem, output, index)
    penalty = LeafPenalty(l2=problem.l2[index], typical_curvature=curvature)
    if _may_clip_residuals(problem.loss, problem.training):
        n_rows = jnp.minimum(jnp.asarray(config.leaf_guard), _GUARD_SHARE * problem.total_weight)
        penalty = penalty._replace(guard_rows=jnp.where(curvature > 0, 0, n_rows))
    if not output.loss.is_residual:
        n_errors = jnp.where(is_noisy(problem, penalty), jnp.asarray(config.standard_errors), 0)
        penalty = penalty._replace(standard_errors=n_errors)
    return penalty


def _may_clip_residuals(loss: Loss, rows: Rows) -> bool:
    """Whether the loss could follow the majority of a leaf, so that `leaf_guard` applies."""
    is_of_residuals = loss.has_identity_link and has_target_per_prediction(loss, rows.targets)
    return is_of_residuals and not loss.column_loss.is_least_squares


def _typical_curvature(problem: Problem, output: Output, index: Array) -> Array:
    """The `c` of `BoostingConfig.l2`, or zero for an output on the target's scale.

    The mean curvature falls as classes come apart. Held at its first value it would stop a fit of
    separable classes short, and at its latest it would let a noisy one run away.
    """
    if output.loss.is_residual:
        return jnp.zeros_like(problem.total_weight)
    first, latest = problem.outputs.first_curvature[index], output.mean_curvature()
    is_curved = (first > 0) & (latest > 0)
    first, latest = jnp.where(is_curved, first, 1), jnp.where(is_curved, latest, 1)
    return is_curved * jnp.sqrt(first) * jnp.sqrt(latest)


def is_noisy(problem: Problem, penalty: LeafPenalty) -> Array:
    """Whether `standard_errors` and `gain_jitter` apply to the output, as to log-odds."""
    return (penalty.typical_curvature > 0) & ~problem.outputs.has_spread


def tree_targets(
    problem: Problem, output: Output, penalty: LeafPenalty, unit: Array
) -> tuple[Array, Array | None]:
    """The `(n,)` gradients that a tree fits, and the curvatures that weigh them, if any.

    These are the rules `kink_width` and `newton_weights`.
    """
    gradients, curvatures = output.derivatives()
    if output.may_be_kinked:
        # Rows that near their kink never reach it. At full strength they could not be told from
        # distant rows, and would hold their common leaf still.
        distance, width = output.distance_to_kink(), jnp.asarray(problem.config.kink_width) * unit
        gradients *= jnp.where(distance < width, distance / width, 1)
    if output.loss.is_residual or not problem.config.newton_weights:
        return gradients, None
    relative = jnp.where(curvatures > 0, curvatures, 0) / penalty.typical_curvature
    return gradients, jnp.where(penalty.typical_curvature > 0, relative + LEAST_CURVATURE, 1)


def newton_weights(problem: Problem, curvatures: Array, rows: Rows) -> Array | None:
    """The rule `newton_weights` for vector leaves, from the `(n,)` curvatures of a projection."""
    if not problem.config.newton_weights:
        return None
    curvatures = jnp.where((curvatures > 0) & (rows.weights > 0), curvatures, 0)
    typical = sum_rows(rows.weights / problem.total_weight * curvatures)
    return curvatures / jnp.where(typical > 0, typical, 1) + LEAST_CURVATURE


def gain_factors(
    problem: Problem,
    tables: Tables,
    is_jittered: Array | None,
    column_key: Array,
    jitter_key: Array,
    index: Array,
) -> Array:
    """`(p,)` factors on the columns' gains in the tree of output `index`.

    These are the rules `colsample`, which gives a column the factor 0, and `gain_jitter`. A column
    of padding has the factor 0 too.
    """
    config, dtype = problem.config, problem.total_weight.dtype
    factors, n_columns = jnp.asarray(tables.is_column, dtype), len(tables.is_column)
    if config.colsample is not None:
        order = jax.random.permutation(jax.random.fold_in(column_key, index), n_columns)
        n_chosen = jnp.maximum(jnp.round(jnp.multiply(config.colsample, n_columns)), 1)
        factors = (order < n_chosen).astype(dtype)
    if is_jittered is None:
        return factors
    # Draws in float32 are the same at either precision.
    reach, key = jnp.asarray(config.gain_jitter, jnp.float32), jax.random.fold_in(jitter_key, index)
    draws = jax.random.uniform(key, (n_columns,), jnp.float32, -reach, reach)
    return jnp.where(is_jittered, factors * jnp.exp(draws), factors)


def scale_by_noise(
    problem: Problem, penalty: LeafPenalty, leaves: Leaves, index: Array
) -> LeafPenalty:
    """The rule `noise_scaling`: `penalty` times the variance that is left within the `leaves`."""
    output, links = leaves.output, candidate_links(problem.loss)
    is_of_labels = [link in ("logit", "softmax") for link in links]
    if not problem.config.noise_scaling or output.loss.is_residual or all(is_of_labels):
        return penalty
    if output.loss.rows_interact:
        return penalty
    applies = is_noisy(problem, penalty)
    if problem.outputs.mean_link is not None:
        applies &= ~jnp.array([False, *is_of_labels])[problem.outputs.mean_link[index] + 1]
    curvature = jnp.where(applies, output.mean_curvature(), 1)

    def sums(block: Leaves) -> list[Array]:
        gradients, _ = block.output.derivatives()
        residuals = jnp.where(applies & (block.output.weights > 0), gradients, 0) / curvature
        return block.sums(residuals, residuals**2)

    totals, squares, weights = leaves.in_blocks(sums)
    within = squares - totals * (totals / jnp.where(weights > 0, weights, 1))
    variance = within.sum() / jnp.maximum(weights.sum(), 1)
    noise = jnp.where(
        applies & (variance < 1), jnp.maximum(variance, rounding_level(within.dtype)), 1
    )
    return penalty._replace(
        typical_curvature=noise * penalty.typical_curvature,
        standard_errors=jax.tree.map(lambda n_errors: noise * n_errors, penalty.standard_errors),
    )


def correct_total(
    problem: Problem, leaves: Leaves, predictions: Array, index: Array, tree: Trees
) -> Array:
    """The rule `total_correction`: the `(L,)` values of `tree`, shifted to keep the total.

    Penalised steps leave part of each leaf's gradient unspent, and more of it in some leaves than
    in others. The total of the `(K, n)` predictions would then drift from that of the targets.
    """
    if problem.outputs.mean_link is None:
        return tree.value
    share = jnp.asarray(problem.config.total_correction)

    def shift_under(link: str) -> Array:
        link, raw, targets = _against_the_rest(link, leaves.output, predictions, index)
        return _restoring_shift(link, raw + leaves.by_row(tree.value), targets, problem)

    branches = [functools.partial(shift_under, link) for link in candidate_links(problem.loss)]
    shift = lax.switch(
        problem.outputs.mean_link[index] + 1, [lambda: jnp.zeros((), tree.value.dtype), *branches]
    )
    return tree.value + jnp.where((share == 0) | (tree.weight == 0), 0, share * shift)


def mute_after_last_round(problem: Problem, tree: Trees, n_rounds: Array, index: Array) -> Trees:
    """The rule `last_rounds`: `tree` with no values or gains, if output `index` has had its own."""
    if problem.config.last_rounds is None:
        return tree
    is_kept = n_rounds < jnp.ravel(problem.config.last_rounds)[index]
    return tree._replace(
        value=jnp.where(is_kept, tree.value, 0), root_gain=jnp.where(is_kept, tree.root_gain, 0)
    )


def mean_links(loss: Loss, constants: Array, rows: Rows, is_on_target_scale: Array) -> Array | None:
    """`OutputKinds.mean_link`, found at the `(K,)` best constants.

    An output predicts the mean if its gradient is in proportion to that mean less the target. A
    built-in loss declares so, and a user's is tested under each link that it might have.
    """
    if not has_target_per_prediction(loss, rows.targets):
        return None
    if not loss.is_users:
        is_mean = is_on_target_scale | (not loss.has_identity_link)
        return jnp.where(is_mean, 0, -1) if loss.predicts_mean else None
    predictions = rows.at(constants)

    def normalised(values: Array) -> Array:
        return rows.weights * values / sum_rows(rows.weights * jnp.abs(values))

    def of_output(index: Array) -> Array:
        output = Output.of(loss, predictions, rows, index)
        gradients = normalised(output.gradients(jnp.zeros_like(rows.weights)))

        def misfit(link: str) -> Array:
            link, raw, targets = _against_the_rest(link, output, predictions, index)
            _, inverse_link = LINKS[link]
            return sum_rows(jnp.abs(normalised(inverse_link(raw) - targets) - gradients))

        misfits = jnp.stack([misfit(link) for link in candidate_links(loss)])
        misfits = jnp.where(misfits < 1e-3, misfits, jnp.inf)
        return jnp.where(jnp.isfinite(misfits).any(), misfits.argmin(), -1)

    return lax.stop_gradient(lax.map(of_output, jnp.arange(len(constants))))


def candidate_links(loss: Loss) -> tuple[str, ...]:
    """The links by which `loss` might predict a mean. A bare function declares none."""
    if loss.is_users and loss.has_identity_link:
        may_have_classes = loss.output_shape and not loss.is_per_column
        return tuple(link for link in LINKS if may_have_classes or link != "softmax")
    return (loss.link,)


def _against_the_rest(
    link: str, output: Output, predictions: Array, index: Array
) -> tuple[str, Array, Array]:
    """The link, `(n,)` raw predictions and targets of one output, taken by itself.

    Under the softmax, that is the log-odds of one class against all the others.
    """
    if link != "softmax":
        return link, output.predictions, output.targets
    if not output.loss.is_users:
        return "logit", output.predictions, output.targets
    _, log_odds, flags = Softmax(len(predictions)).one_output(predictions, output.targets, index)
    return "logit", log_odds, flags


def _restoring_shift(link: str, raw: Array, targets: Array, problem: Problem) -> Array:
    """The constant to add to `(n,)` raw predictions, for their total to be that of the targets."""
    weights = problem.training.weights
    if link == "identity":
        return weighted_sum(targets - raw, weights) / problem.total_weight
    if link == "log":
        wanted, predicted = weighted_sum(targets, weights), weighted_sum(jnp.exp(raw), weights)
        return jnp.log(jnp.where(wanted > 0, wanted / predicted, 1))
    # One Newton step is enough, since the next round takes another. The 1 in the curvature keeps
    # it short once the classes have come apart.
    probabilities = jax.nn.sigmoid(raw)
    curvature = weighted_sum(probabilities * (1 - probabilities), weights) + 1
    return jnp.clip(weighted_sum(targets - probabilities, weights) / curvature, -1, 1)
