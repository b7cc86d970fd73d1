"""The compiled work before the first round, which starts from the best constants of `constants.py`.

It also finds what kind of output each one is, and the automatic values that depend on the rows. All
of it comes from asking the loss, so a user's function is treated like a built-in loss.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxfit._boosting import regularization
from jaxfit._boosting.config import BoostingConfig, automatic_l2, automatic_leaf_rows
from jaxfit._boosting.constants import (
    are_on_target_scale,
    best_constants,
    can_fit,
    centred,
    median_and_scale,
    target_medians,
    usable,
)
from jaxfit._boosting.joint import loss_spread
from jaxfit._boosting.model import Origin
from jaxfit._boosting.output import (
    scan_outputs,
)
from jaxfit._boosting.regularization import may_have_spread, mean_links
from jaxfit._boosting.state import (
    STATE_SPECS,
    OutputKinds,
    Snapshot,
    State,
    in_row_units,
)
from jaxfit._data.precision import Data
from jaxfit._data.rows import Rows
from jaxfit._kernels.rows import all_rows, sum_rows
from jaxfit._parallel.mesh import ROWS, WHOLE, over_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit.losses import Loss
from jaxfit.losses._user import are_coupled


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
    median, zero = target_medians(loss, rows, origin), jnp.zeros_like(origin.centre)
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
    is_on_target_scale = are_on_target_scale(unit_loss, rows)
    if config.min_leaf_weight is None:
        least = automatic_leaf_rows(
            n_rows * jnp.asarray(config.subsample), is_on_target_scale.any()
        )
        config = config._replace(min_leaf_weight=least, min_leaf_unit="rows")

    shifts, has_best_constants = origin.median * loss.shifts_with_targets, jnp.bool(True)
    if first.base is None:
        least = in_row_units(config.min_leaf_weight, config.min_leaf_unit, weight_factor)
        middle, scale = median_and_scale(
            loss, rows, is_on_target_scale, median - origin.median, least
        )
        best, has_best_constants = best_constants(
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
