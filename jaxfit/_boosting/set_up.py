"""The compiled work before the first round: centring the rows, and finding the best constants.

It also finds what kind of output each one is, and the automatic values that depend on the rows. All
of it comes from asking the loss, so a user's function is treated like a built-in loss.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxfit._boosting import regularization
from jaxfit._boosting.config import BoostingConfig, automatic_l2, automatic_leaf_rows
from jaxfit._boosting.joint import joint_constants, loss_spread
from jaxfit._boosting.line_search import LeafPenalty, find_steps
from jaxfit._boosting.model import Origin
from jaxfit._boosting.output import (
    Leaves,
    Output,
    has_target_per_prediction,
    residual_scales,
    scan_outputs,
)
from jaxfit._boosting.regularization import may_have_spread, mean_links, step_unit
from jaxfit._boosting.state import (
    STATE_SPECS,
    OutputKinds,
    Snapshot,
    State,
    in_row_units,
)
from jaxfit._data.checks import FINITE, NON_NEGATIVE_FINITE, POSITIVE_FINITE
from jaxfit._data.precision import Data, FloatPair, choose_centres, float_dtype
from jaxfit._data.rows import Rows
from jaxfit._data.targets import is_structure, with_ranges
from jaxfit._kernels import select_median
from jaxfit._kernels.rows import all_rows, from_each, sum_rows
from jaxfit._parallel.mesh import ROWS, WHOLE, over_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit.losses import Loss
from jaxfit.losses._user import are_coupled

_SWEEPS = 16
"""How often each constant is searched for in turn, unless the loss is a residual one."""
_ABSENT_CLASS = 1e-6
"""The share that is given to a class that never occurs, whose best logit is minus infinity."""


class StartingPoint(NamedTuple):
    """What a model finds before its first round. Until then, only `origin.centre` is known."""

    origin: Origin
    base: Any = None
    base_remainder: Any = None
    first_scale: Any = None
    scale: Any = None
    """The residuals' scale after the model's last round."""
    n_rounds: Any = np.int32(0)


class SetUpInputs(NamedTuple):
    """What `set_up` takes."""

    training: Rows
    validation: Rows | None
    weight_factor: Data
    loss: Loss
    config: BoostingConfig
    first: StartingPoint
    has_codes: list[Array]
    """Whether the categorical columns of each table hold valid codes."""


class SetUpResults(NamedTuple):
    """What `set_up` gives. The fields that `Problem` has too are described there."""

    training: Rows
    validation: Rows | None
    weight_factor: Array
    loss: Loss
    config: BoostingConfig
    """With every automatic value filled in."""
    first: StartingPoint
    outputs: OutputKinds
    total_weight: Array
    filler: Array
    """The target that `centred` gives a row of weight zero."""
    is_valid: Array
    has_best_constants: Array
    state: State


def set_up(inputs: SetUpInputs, mesh: Mesh | None, under_transform: bool) -> SetUpResults:
    """Centre the rows, find the best constants, and fill in the config's last automatic values.

    `under_transform` says whether a transform may have kept some value from the host's checks.
    """
    # This is compiled apart from the bins and the rounds. It sees only the config's numbers and
    # their units, so that one program serves any columns and any kind of tree.
    config = inputs.config
    is_joint = inputs.loss.outputs_interact and bool(config.vector_leaves)
    numbers = BoostingConfig(min_leaf_unit=config.min_leaf_unit, vector_leaves=is_joint)
    numbers = numbers._replace(**config._numbers)
    ready = _set_up(inputs._replace(config=numbers), mesh, under_transform)
    for name, unit in ("min_leaf_weight", "min_leaf_unit"), ("l2", "l2_unit"):
        if getattr(config, name) is None:
            value = getattr(ready.config, name)
            is_known = not is_traced(value)
            config = config._replace(
                **{name: np.asarray(value) if is_known else value, unit: "rows"}
            )
    return ready._replace(config=config, loss=inputs.loss)


@program("mesh", "under_transform")
def _set_up(inputs: SetUpInputs, mesh: Mesh | None, under_transform: bool) -> SetUpResults:
    specs = SetUpInputs(*[WHOLE] * len(SetUpInputs._fields))._replace(
        training=ROWS, validation=ROWS
    )
    outputs = SetUpResults(*[WHOLE] * len(SetUpResults._fields))
    outputs = outputs._replace(training=ROWS, validation=ROWS, state=STATE_SPECS)
    core = functools.partial(_set_up_rows, under_transform=under_transform)
    return over_rows(core, mesh, (specs,), outputs)(inputs)


def _set_up_rows(inputs: SetUpInputs, under_transform: bool) -> SetUpResults:
    loss, config, first, origin = inputs.loss, inputs.config, inputs.first, inputs.first.origin
    is_valid = _is_valid(inputs) if under_transform else jnp.bool(True)
    rows = usable(inputs.training, origin, loss, is_valid)
    median = zero = jnp.zeros_like(origin.centre)
    if has_target_per_prediction(loss, rows.targets):
        median = _medians(_filled(rows.targets, rows.weights, zero), rows.capped_weights)
    if origin.median is None:
        origin = origin._replace(median=median if loss.shifts_with_targets.any() else zero)
    rows, held_out = centred(rows, origin, loss, median), None
    if inputs.validation is not None:
        held_out = centred(usable(inputs.validation, origin, loss, is_valid), origin, loss, median)

    unit_loss = loss.with_scale(jnp.ones_like(median))
    if under_transform and loss.is_users and loss.holds_tracers and not loss.rows_interact:
        # The host could not test whether its rows interact.
        is_valid &= all_rows(~are_coupled(unit_loss, rows.targets))
    n_rows, weight_factor = sum_rows(rows.sizes), jnp.where(is_valid, inputs.weight_factor, 1)
    is_on_target_scale = _are_on_target_scale(unit_loss, rows)
    if config.min_leaf_weight is None:
        least = automatic_leaf_rows(
            n_rows * jnp.asarray(config.subsample), is_on_target_scale.any()
        )
        config = config._replace(min_leaf_weight=least, min_leaf_unit="rows")

    shifts, has_best_constants = origin.median * loss.shifts_with_targets, jnp.bool(True)
    if first.base is None:
        least = in_row_units(config.min_leaf_weight, config.min_leaf_unit, weight_factor)
        middle, scale = _median_and_scale(
            loss, rows, is_on_target_scale, median - origin.median, least
        )
        best, has_best_constants = _best_constants(
            loss.with_scale(scale), rows, is_on_target_scale, middle, scale, under_transform
        )
        base = best + shifts
        remainder = lax.stop_gradient(best - (base - shifts))
        first = StartingPoint(origin, base, remainder, scale, scale, first.n_rounds)
    best = first.base - shifts + first.base_remainder
    find_kinds = _joint_kinds if config.vector_leaves else _output_kinds
    outputs = find_kinds(loss.with_scale(first.first_scale), best, rows, is_on_target_scale)
    if config.l2 is None:
        if config.vector_leaves:
            l2 = automatic_l2(n_rows, True, loss._spread_chances)
        else:
            l2 = automatic_l2(n_rows, outputs.first_curvature > 0, outputs.has_spread)
        config = config._replace(l2=l2.reshape(loss.output_shape))

    snapshot = Snapshot(first.n_rounds, first.scale, held_out.at(best) if held_out else None)
    state = State(
        predictions=rows.at(best),
        recent_steps=jnp.zeros_like(rows.at(best))
        if regularization.can_widen_scales(loss)
        else None,
        latest=snapshot,
        kept=snapshot,
        has_diverged=~jnp.isfinite(best).all(),
    )
    return SetUpResults(
        training=rows,
        validation=held_out,
        weight_factor=weight_factor,
        loss=loss,
        config=config,
        first=first,
        outputs=outputs,
        total_weight=sum_rows(rows.weights),
        filler=median,
        is_valid=is_valid,
        has_best_constants=has_best_constants,
        state=state,
    )


def _is_valid(inputs: SetUpInputs) -> Array:
    """The host's checks, for the values that a transform hid from it."""
    loss, origin = inputs.loss, inputs.first.origin
    checks = [inputs.config._is_valid(), loss.is_valid(), *inputs.has_codes]
    checks += [can_fit(rows, origin, loss) for rows in (inputs.training, inputs.validation) if rows]
    if loss.rows_interact and not loss.takes_weights:
        checks.append(jnp.asarray(inputs.config.subsample) == 1)
    return jnp.array(checks).all()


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


def _are_on_target_scale(loss: Loss, rows: Rows) -> Array:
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


def _median_and_scale(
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


def _best_constants(
    loss: Loss, rows: Rows, is_on_target_scale: Array, median: Array, scale: Array, is_traced: bool
) -> tuple[Array, Array]:
    """The `(K,)` constants that minimise the loss, and whether the search for them settled.

    They come from the loss's own formula, or else from line searches along each output in turn.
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


def _output_kinds(
    loss: Loss, constants: Array, rows: Rows, is_on_target_scale: Array
) -> OutputKinds:
    """What kind each output is, judged at the `(K,)` best constants."""
    curvatures = jnp.zeros_like(constants)
    if not loss.is_residual:
        _, curvatures = scan_outputs(
            lambda raw, _, output: (raw, output.mean_curvature()), loss, rows.at(constants), rows
        )
    has_both_scales = is_on_target_scale.any() & ~is_on_target_scale.all()
    return OutputKinds(
        is_on_target_scale=is_on_target_scale,
        first_curvature=jnp.where(is_on_target_scale, 0, curvatures),
        has_spread=has_both_scales & may_have_spread(loss, rows),
        mean_link=mean_links(loss, constants, rows, is_on_target_scale),
        loss_spread=None,
    )


def _joint_kinds(
    loss: Loss, constants: Array, rows: Rows, is_on_target_scale: Array
) -> OutputKinds:
    """`_output_kinds` for joint steps, which find their own curvatures in each round."""
    return OutputKinds(
        is_on_target_scale=is_on_target_scale,
        first_curvature=jnp.zeros_like(constants),
        has_spread=jnp.bool(False),
        mean_link=None,
        loss_spread=loss_spread(loss, rows.at(constants), rows),
    )


def _output_at(loss: Loss, constants: Array, rows: Rows, index: Array) -> Output:
    return Output.of(loss, rows.at(constants), rows, index)
