"""One round of boosting, from top to bottom.

A round grows a tree on the gradients (`grow`), finds each leaf's step by a line search
(`line_search`), and adds `learning_rate` times that step to the predictions. The rules that hold
the steps back are in `regularization`. Last, it scores the new predictions.

Each output has its own tree, unless the config has `vector_leaves`. One tree then serves them all,
and its leaves step the outputs in turn, or together (`joint` and `classes`). In a `blend`, the
round is that of one of its two models, and the mean of the two gains half of the tree.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._boosting import regularization
from jaxfit._boosting.classes import Classes, Labels
from jaxfit._boosting.grow import grow, monotone_signs
from jaxfit._boosting.joint import JointRules, Whitened, joint_steps
from jaxfit._boosting.line_search import SEARCHED, LeafPenalty, find_steps
from jaxfit._boosting.output import Leaves, Output, residual_scales, scan_outputs
from jaxfit._boosting.state import Problem, Record, Snapshot, State, Tables
from jaxfit._data.rows import Rows
from jaxfit._kernels import computed_once, weighted_sum
from jaxfit._kernels.rows import row_numbers, sum_rows
from jaxfit._trees.monotone import make_monotone
from jaxfit._trees.predict import leaves_of, round_values
from jaxfit._trees.table import Trees
from jaxfit.losses import Loss


def boost_round(problem: Problem, tables: Tables, state: State) -> tuple[State, Record]:
    """Add one round's trees. Returns the new state, and what the round adds to the model."""
    in_turn = problem.for_turn(state.latest.n_rounds)
    this = _Round.of(in_turn, tables, state._replace(predictions=state.in_turn))
    predictions, trees = _method_for(problem)(this)
    after = state.after_turn(predictions, problem.n_models)
    if problem.n_models is not None:
        trees = trees._replace(value=trees.value / problem.n_models)

    held_out = state.latest.held_out
    if held_out is not None and tables.validation is not None:
        if problem.config.vector_leaves:
            first = jax.tree.map(lambda array: array[0], trees)
            held_out += trees.value[:, leaves_of(first, tables.validation)]
        else:
            held_out += round_values(trees, tables.validation)
    latest = with_score(problem, Snapshot(state.latest.n_rounds + 1, this.scale, held_out))
    rate = problem.config._top_rate
    after = after._replace(
        recent_steps=regularization.recent_steps(state, after.predictions, rate),
        latest=latest,
        kept=_snapshot_to_keep(problem, state.kept, latest),
        has_diverged=state.has_diverged | ~jnp.isfinite(trees.value).all(),
    )
    return after, Record(trees, *_mean_losses(problem, after), latest.score)


class _Round(NamedTuple):
    """What all the stages of one round read."""

    problem: Problem
    tables: Tables
    state: State
    scale: Array
    loss: Loss
    """At that scale."""
    rows: Rows
    """This round's sample."""
    column_key: Array
    split_key: Array

    @classmethod
    def of(cls, problem: Problem, tables: Tables, state: State) -> Self:
        rows, scale = problem.training, state.latest.scale
        if problem.loss.needs_scale:
            scale = residual_scales(rows, state.predictions, problem.min_leaf_weight, scale)
        # The key depends only on the round's number, so a resumed fit equals an unbroken one.
        key = jax.random.wrap_key_data(jnp.asarray(problem.seed), impl="threefry2x32")
        row_key, *keys = jax.random.split(jax.random.fold_in(key, state.latest.n_rounds), 3)
        loss = problem.loss.with_scale(scale)
        return cls(problem, tables, state, scale, loss, _sample_rows(problem, row_key), *keys)

    @property
    def projection_key(self) -> Array:
        # The trees fold the numbers of their outputs into this key, and none has this one.
        return jax.random.fold_in(self.split_key, self.loss.n_outputs)

    def tree(
        self, gradients: Array, curvatures: Array | None, is_jittered: Array | None, index: Array
    ) -> tuple[Trees, Array]:
        """A tree with no values yet, fitted to the `(n,)` gradients, and each row's leaf."""
        problem, key, n_rounds = self.problem, self.split_key, self.state.latest.n_rounds
        if problem.n_models is not None:
            n_rounds //= problem.n_models.astype(n_rounds.dtype)
        factors = regularization.gain_factors(
            problem, self.tables, is_jittered, self.column_key, key, index
        )
        grown, level_bins = grow(
            problem, self.tables, self.rows, gradients, curvatures, factors, key, n_rounds, index
        )
        capacity = problem.config._tree_capacity
        zeros = jnp.zeros(capacity.n_leaves, gradients.dtype)
        tree = Trees(
            splits=grown.splits,
            children=grown.children,
            root_gain=grown.root_gain,
            weight=zeros,
            value=zeros,
            level_bins=level_bins,
            capacity=capacity,
        )
        return tree, grown.leaves

    def in_order(self, tree: Trees, index: Array) -> Trees:
        """`tree` with its values clipped to the `monotone` constraints of output `index`."""
        config = self.problem.config
        if not config._signs.any():
            return tree
        return make_monotone(tree, monotone_signs(config, index), config.max_bins)

    def muted(self, tree: Trees, index: Array) -> Trees:
        """`tree` under the rule `last_rounds` for output `index`."""
        n_rounds = self.state.latest.n_rounds
        return regularization.mute_after_last_round(self.problem, tree, n_rounds, index)


def _method_for(problem: Problem) -> Callable[[_Round], tuple[Array, Trees]]:
    """The function that gives a round's new `(K, n)` predictions and its `K` trees."""
    loss, config = problem.loss, problem.config
    if not config.vector_leaves:
        return _tree_for_each_output
    if loss.outputs_interact:
        return _tree_with_joint_steps
    if loss.link in ("softmax", "logit") and not loss.is_users and config.line_search == "leaf":
        return _tree_of_classes
    return _tree_for_all_outputs


class _OneOutput(NamedTuple):
    """One output with the others held fixed, under the rules that apply to it."""

    this: _Round
    number: Array
    output: Output
    unit: Array
    widening: regularization.Widening | None
    penalty: LeafPenalty

    @classmethod
    def of(cls, this: _Round, index: Array, output: Output) -> Self:
        problem = this.problem
        unit = regularization.step_unit(this.scale, problem.outputs.is_on_target_scale)[index]
        output = output.ready_to_search(unit)
        widening = regularization.Widening.of(problem, this.state, this.scale, index)
        if widening is not None:
            output = widening.by_row(output)
        output = regularization.balance_precision(problem, output, index)
        penalty = regularization.leaf_penalty(problem, output, index)
        return cls(this, index, output, unit, widening, penalty)

    def tree_targets(self) -> tuple[Array, Array | None, Array | None]:
        """The `(n,)` gradients and curvatures for a tree, and whether `gain_jitter` applies."""
        problem, penalty = self.this.problem, self.penalty
        is_noisy = None
        if penalty.standard_errors is not None:
            is_noisy = regularization.is_noisy(problem, penalty)
        return *regularization.tree_targets(problem, self.output, penalty, self.unit), is_noisy

    def step(self, predictions: Array, tree: Trees, of_rows: Array) -> tuple[Array, Trees]:
        """The `(K, n)` predictions after this output's steps, and `tree` with those as values."""
        this, index, problem = self.this, self.number, self.this.problem
        leaves = Leaves(self.output, of_rows, tree.capacity.n_leaves)
        if self.widening is not None:
            leaves = self.widening.by_leaf(leaves)
        penalty = regularization.scale_by_noise(problem, self.penalty, leaves, index)
        is_joint = problem.config.line_search == "tree"
        steps, weights = find_steps(
            leaves, penalty, self.unit, is_joint=is_joint, is_traced=problem.is_traced
        )
        rate = jnp.asarray(problem.config.learning_rate)
        tree = tree._replace(weight=weights, value=(rate[index] if rate.ndim else rate) * steps)

        tree = this.in_order(tree, index)
        values = regularization.correct_total(problem, leaves, predictions, index, tree)
        tree = this.muted(tree._replace(value=values), index)
        # The predictions must gain the very bits that the model stores.
        tree = tree._replace(value=computed_once(tree.value))
        return predictions.at[index].set(predictions[index] + leaves.by_row(tree.value)), tree


def _tree_for_each_output(this: _Round) -> tuple[Array, Trees]:
    # Each output sees the steps of those before it. Steps that were all found from one point would
    # overshoot together: with two classes, by a factor of two.
    def add_tree(predictions: Array, index: Array, output: Output) -> tuple[Array, Trees]:
        one = _OneOutput.of(this, index, output)
        return one.step(predictions, *this.tree(*one.tree_targets(), index))

    return scan_outputs(add_tree, this.loss, this.state.predictions, this.rows)


def _tree_for_all_outputs(this: _Round) -> tuple[Array, Trees]:
    """Vector leaves for outputs that can step in turn, such as several targets."""
    loss, rows, before = this.loss, this.rows, this.state.predictions

    def tree_targets(predictions: Array, index: Array, output: Output) -> tuple[Array, tuple]:
        gradients, *rest = _OneOutput.of(this, index, output).tree_targets()
        gradients = jnp.where(rows.weights > 0, gradients, 0)
        # No output may outweigh the others by its units.
        size = sum_rows(rows.weights / this.problem.total_weight * jnp.abs(gradients))
        return predictions, (gradients / jnp.where(size > 0, size, 1), *rest)

    _, (gradients, curvatures, is_noisy) = scan_outputs(tree_targets, loss, before, rows)
    draws = jax.random.normal(this.projection_key, (loss.n_outputs, 1), jnp.float32)
    tree, of_rows = this.tree(
        (draws * gradients).sum(axis=0),
        None if curvatures is None else (jnp.square(draws) * curvatures).sum(axis=0),
        None if is_noisy is None else is_noisy.all(),
        jnp.int32(0),
    )

    def step(predictions: Array, index: Array, output: Output) -> tuple[Array, tuple[Array, Array]]:
        predictions, stepped = _OneOutput.of(this, index, output).step(predictions, tree, of_rows)
        return predictions, (stepped.value, stepped.weight)

    predictions, (values, weights) = scan_outputs(step, loss, before, rows)
    return predictions, tree._replace(weight=weights[0]).for_each_output(values)


def _tree_with_joint_steps(this: _Round) -> tuple[Array, Trees]:
    """Vector leaves for outputs that interact."""
    problem, config = this.problem, this.problem.config
    at = Whitened.at(this.loss, this.state.predictions, this.rows)
    gradients, curvatures = at.projected(this.projection_key)
    weights = regularization.newton_weights(problem, curvatures, this.rows)
    tree, of_rows = this.tree(gradients, weights, jnp.bool(True), jnp.int32(0))

    rules = JointRules(
        l2=problem.l2,
        learning_rate=jnp.asarray(config.learning_rate),
        side_damping=jnp.asarray(config.side_damping),
    )
    assert problem.outputs.loss_spread is not None
    size, spread = tree.capacity.n_leaves, problem.outputs.loss_spread
    steps = joint_steps(at, of_rows, size, rules, spread)
    tree = tree._replace(weight=steps.weights)
    values, is_held = _constrained(this, tree, steps.values)
    if is_held is not None:
        values = steps.holding(values, is_held)
    return _with_vector_leaves(this, tree, of_rows, values)


def _tree_of_classes(this: _Round) -> tuple[Array, Trees]:
    """Vector leaves for `Softmax`, or for `Logistic` on several labels."""
    problem, kind = this.problem, Labels if this.loss.is_per_column else Classes
    at = kind.at(this.state.predictions, this.rows)
    gradients, curvatures = at.projected(this.projection_key)
    weights = regularization.newton_weights(problem, curvatures, this.rows)
    tree, of_rows = this.tree(gradients, weights, None, jnp.int32(0))

    steps, leaf_weights = at.steps(problem, of_rows, tree.capacity.n_leaves)
    tree = tree._replace(weight=leaf_weights)
    values = jnp.reshape(jnp.asarray(problem.config.learning_rate), (-1, 1)) * steps
    return _with_vector_leaves(this, tree, of_rows, _constrained(this, tree, values)[0])


def _constrained(this: _Round, tree: Trees, values: Array) -> tuple[Array, Array | None]:
    """One tree's `(K, L)` values under `monotone` and `last_rounds`, and the outputs they bind."""
    config = this.problem.config
    if not config._signs.any() and config.last_rounds is None:
        return values, None

    def of_output(index: Array) -> Array:
        return this.muted(this.in_order(tree._replace(value=values[index]), index), index).value

    is_held = jnp.broadcast_to(config._signs.any(axis=1), len(values))
    if config.last_rounds is not None:
        is_held |= this.state.latest.n_rounds >= config.last_rounds
    return lax.map(of_output, jnp.arange(len(values))), is_held


def _with_vector_leaves(
    this: _Round, tree: Trees, of_rows: Array, values: Array
) -> tuple[Array, Trees]:
    # The predictions must gain the very bits that the model stores.
    values = computed_once(values.ravel()).reshape(values.shape)
    return this.state.predictions + values[:, of_rows], tree.for_each_output(values)


rematerialised = functools.partial(
    jax.checkpoint,
    prevent_cse=False,
    policy=jax.checkpoint_policies.save_only_these_names(SEARCHED),
)
"""A decorator for a round under a transform. A gradient then stores only the round's predictions,
leaves and steps, and computes the rest again."""


def _sample_rows(problem: Problem, key: Array) -> Rows:
    """The training rows, with weight zero for those that `subsample` leaves out of this round."""
    rows, share = problem.training, problem.config.subsample
    if share is None:
        return rows

    # Each row draws by its own number, so that neither padding nor a mesh changes the sample.
    def draw(row: Array) -> Array:
        return jax.random.key_data(jax.random.fold_in(key, row))[0] >> 8

    numbers = row_numbers(len(rows.weights)) if problem.row_numbers is None else problem.row_numbers
    # A config that is an argument of `jit` hides a share of 1, which should cost no draws.
    is_drawn = lax.cond(
        jnp.less(share, 1),
        lambda: jax.vmap(draw)(numbers) < share * 2**24,
        lambda: jnp.ones(len(numbers), bool),
    )
    return rows.where(is_drawn)


def with_score(problem: Problem, snapshot: Snapshot) -> Snapshot:
    """`snapshot` with the metric of its validation rows, if the fit has a metric."""
    if problem.metric is None or problem.validation is None or snapshot.held_out is None:
        return snapshot
    score = problem.metric(problem.loss, snapshot.held_out, problem.validation)
    return snapshot._replace(score=score)


def _snapshot_to_keep(problem: Problem, kept: Snapshot, latest: Snapshot) -> Snapshot:
    """With `patience`, the one that predicts the validation rows better. Otherwise the latest."""
    rows, before, after = problem.validation, kept.held_out, latest.held_out
    if problem.config.patience is None or rows is None or before is None or after is None:
        return latest
    # Both are judged at the latest threshold. At their own, the later round would always win.
    rise, _ = loss_change(problem.loss.with_scale(latest.scale), before, after, rows)
    if problem.metric is not None and latest.score is not None and kept.score is not None:
        by_metric = problem.metric.worsening(kept.score, latest.score)
        rise = jnp.where(by_metric == 0, rise, by_metric)
    return jax.tree.map(functools.partial(jnp.where, rise < 0), latest, kept)


def is_out_of_patience(problem: Problem, state: State) -> Array:
    """Whether `patience` rounds have passed since the best one."""
    if problem.config.patience is None:
        return jnp.bool(False)
    return state.latest.n_rounds - state.kept.n_rounds >= problem.config.patience


def loss_change(loss: Loss, before: Array, after: Array, rows: Rows) -> tuple[Array, Array]:
    """How the mean loss, and each row's loss, change from one `(K, m)` prediction to another."""
    old, new = (_row_losses(loss, raw, rows) for raw in (before, after))
    # A huge row's losses cancel to rounding error, but its slope is exact. Wherever the slope
    # explains the difference as well as rounding allows, it is the better measure.
    move = after - before
    _, by_slope = jax.jvp(lambda raw: _row_losses(loss, raw, rows), (before + move / 2,), (move,))
    rounding = 4 * jnp.finfo(old.dtype).eps * (jnp.abs(old) + jnp.abs(new))
    changes = jnp.where(jnp.abs(new - old - by_slope) > rounding, new - old, by_slope)
    return _mean(changes, rows.weights, sum_rows(rows.weights)), changes


def _mean_losses(problem: Problem, state: State) -> tuple[Array, Array | None]:
    """The training loss and any validation loss, at the first scale so that rounds compare."""
    loss, held_out = problem.loss.with_scale(problem.first_scale), state.latest.held_out
    values = _row_losses(loss, state.predictions, problem.training)
    training = _mean(values, problem.training.weights, problem.total_weight)
    if problem.validation is None or held_out is None:
        return training, None
    weights = problem.validation.weights
    values = _row_losses(loss, held_out, problem.validation)
    return training, _mean(values, weights, sum_rows(weights))


def _row_losses(loss: Loss, raw: Array, rows: Rows) -> Array:
    """The `(n,)` losses of `(K, n)` predictions, or their weighted total if the rows interact."""
    predictions = raw.T if loss.output_shape else raw[0]
    if loss.rows_interact:
        return loss.total(predictions, rows.targets, rows.weights)
    return loss(predictions, rows.targets)


def _mean(losses: Array, weights: Array, total_weight: Array) -> Array:
    """The weighted mean of what `_row_losses` gave."""
    if not losses.ndim:
        return losses / total_weight
    return weighted_sum(jnp.where(weights > 0, losses, 0) / total_weight, weights)
