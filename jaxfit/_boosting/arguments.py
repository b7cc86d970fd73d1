"""Reading and checking the arguments of a boosting fit, on the host.

`Arguments` holds them as the user passed them, and `read_task` turns those into a `Task`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh

from jaxfit._boosting.config import BoostingConfig, resolve, seed_words
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.tables import binned_like, require_shareable
from jaxfit._data.arrays import as_key
from jaxfit._data.binned_table import BinnedTable
from jaxfit._data.dataset import Dataset, holding_own_rows
from jaxfit._data.precision import Data, float_dtype
from jaxfit._data.targets import Targets
from jaxfit._parallel.hosts import pooled, require_agreement
from jaxfit._parallel.mesh import as_mesh, outside_mesh, retyped, typed_mesh
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit.losses import Loss
from jaxfit.losses._user import as_loss, as_split_loss

MetricArgument = str | Callable[..., Array]


class Arguments(NamedTuple):
    """The arguments that `fit_boosting` and `tune_boosting` share. Only the config is checked."""

    X: object
    y: object
    loss: object
    config: BoostingConfig
    sample_weight: object = None
    frequency: object = None
    offset: object = None
    groups: object = None
    validation: object = None
    metric: MetricArgument | None = None
    init: Ensemble | None = None
    key: Array | None = None
    checkpoint: object = None
    mesh: Mesh | None = None


class Task(NamedTuple):
    """The checked arguments of a fit."""

    data: Dataset
    validation: Dataset | None
    loss: Loss
    config: BoostingConfig
    """As the user gave it, with what it takes from `init` or from a `BinnedTable`."""
    metric: MetricArgument | None
    init: Ensemble | None
    seed: Data
    """`(2,)`: the data of the key from which each round derives its own."""
    mesh: Mesh | None

    @property
    def resolved_config(self) -> BoostingConfig:
        return resolve(self.config, self.data.X.shape[1], self.loss)


@contextlib.contextmanager
def on_own_mesh(arguments: Arguments) -> Iterator[tuple[Arguments, AbstractMesh | None]]:
    """The context in which a fit runs, which changes nothing without a mesh.

    Yields the arguments on jaxfit's own axes of the mesh, and the mesh that the caller's arrays
    are typed with, if any, for the result to be `retyped` with.
    """
    mesh = as_mesh(arguments.mesh, arguments.X)
    require_shareable(arguments.X, mesh)
    if mesh is None:
        yield arguments, None
        return
    arrays = arguments._replace(mesh=None)
    callers_mesh = typed_mesh(arrays)
    with outside_mesh(mesh), holding_own_rows(mesh, arguments.X, arrays):
        yield retyped(arrays, mesh.abstract_mesh)._replace(mesh=mesh), callers_mesh


def read_task(arguments: Arguments) -> Task:
    """Check the arguments, within `on_own_mesh`. An error names the one at fault."""
    config, init, mesh = arguments.config, arguments.init, arguments.mesh
    if arguments.validation is None and config.patience is not None:
        raise ValueError("patience needs held-out rows to judge by. Pass validation=(X, y).")
    if init is not None:
        _require_init(init)
    seed = as_seed(arguments.key, config, init)
    data = Dataset.read(
        arguments.X,
        arguments.y,
        arguments.sample_weight,
        arguments.frequency,
        arguments.offset,
        arguments.groups,
        n_columns=None if init is None else init._n_columns,
        column_names=None if init is None else init._column_names,
    )
    validation = _read_validation(arguments.validation, data)
    sees_other_rows = mesh is not None or validation is not None
    loss = (as_split_loss if sees_other_rows else as_loss)(
        arguments.loss, sum(pooled(data.n_rows)), data.y
    )
    require_weighable(loss, data, config, mesh)
    if validation is not None:
        with in_validation():
            require_weighable(loss, validation, config, mesh)
    if init is not None:
        config = _continuing(config, init, loss, data)
    if isinstance(data.X, BinnedTable):
        config = binned_like(config, data.X._columns, "bin_table")
    require_agreement(
        mesh,
        data.X,
        loss=loss,
        key=seed,
        init=init,
        metric=arguments.metric
        if isinstance(arguments.metric, str)
        else callable(arguments.metric),
        offset=data.offset is None,
        checkpoint=arguments.checkpoint is None,
        **vars(config),
    )
    return Task(data, validation, loss, config, arguments.metric, init, seed, mesh)


def as_seed(key: object, config: BoostingConfig, init: Ensemble | None) -> Data:
    """`Task.seed`, from the first of these three that has one."""
    if key is not None:
        return _drawn_seed(as_key(key))
    if config.seed is None and init is not None:
        return init._seed
    return seed_words(config.seed or 0)


@program()
def _drawn_seed(key: Array) -> Array:
    return jax.random.bits(key, (2,), jnp.uint32)


@contextlib.contextmanager
def in_validation() -> Iterator[None]:
    """A block whose errors say that they are about the validation rows."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"In validation, {error}") from None


def _read_validation(validation: object, training: Dataset) -> Dataset | None:
    """The `validation` argument. A dataframe's columns are matched to the training table's."""
    if len(set(pooled(validation is None))) > 1:
        raise ValueError(
            "Only some processes were given validation. One without held-out rows passes arrays "
            "with 0 rows."
        )
    if validation is None:
        return None
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3, 4):
        raise TypeError("validation must be one tuple, (X, y[, sample_weight[, offset]]).")
    X, y, sample_weight, offset = [*validation, None, None][:4]
    with in_validation():
        data = Dataset.read(
            X,
            y,
            sample_weight,
            offset=offset,
            n_columns=training.X.shape[1],
            column_names=training.column_names,
        )
        require_like(data.y, form_of(training.y), "the training rows'")
        if (data.offset is None) != (training.offset is None):
            raise ValueError(
                "the rows need an offset if, and only if, the training rows have one. Pass "
                "validation=(X, y, sample_weight, offset), where sample_weight may be None."
            )
    return data


def form_of(targets: Targets) -> str:
    """The structure of the targets and the shape of one row of each array, in words."""
    return str(jax.tree.map(lambda array: f"shape {array.shape[1:]}", targets))


def require_like(targets: Targets, form: str, whose: str) -> None:
    """Refuse targets unless `form_of` gives `form` for them."""
    if form_of(targets) != form:
        raise ValueError(f"y must be like {whose}, {form} for each row.")


def require_weighable(
    loss: Loss, data: Dataset, config: BoostingConfig, mesh: Mesh | None = None
) -> None:
    """Refuse the options that a loss whose rows interact cannot honour."""
    if not loss.rows_interact:
        return
    faults: dict[str, str] = {}
    if mesh is not None:
        faults["mesh"] = "each device would see only its own. Fit on one device"
    if data.frequency is not None:
        faults["frequency"] = (
            "it would not see the copies of a row. Repeat the rows, or use sample_weight"
        )
    if not loss.takes_weights:
        cure = (
            "a row of weight zero would still act on the others. Write the loss as a function of "
            "(predictions, targets, weights) that returns the total. An estimator's held-out "
            "rows are such weights too, unless they are given as X_val"
        )
        if data.sample_weight is not None:
            faults["sample_weight"] = cure
        share = config.subsample
        if share is not None and not is_traced(share) and (np.asarray(share) < 1).any():
            faults["subsample"] = cure
    for name, cure in faults.items():
        raise ValueError(f"{name} cannot be used with {loss!r}, whose rows interact: {cure}.")


def _require_init(init: object) -> None:
    """Refuse an `init` that is no single, sound model at the working precision."""
    if not isinstance(init, Ensemble):
        raise TypeError(f"init must be an Ensemble from fit_boosting, not {type(init).__name__}.")
    init._require_one_fit()
    if init._base.dtype != float_dtype():
        raise ValueError(
            f"init was fitted in {init._base.dtype}, but JAX now works in {float_dtype()}. "
            "Set jax_enable_x64 as it was."
        )
    if not is_traced(init._base) and not np.isfinite(np.asarray(init._base)).all():
        raise ValueError(f"init predicts NaN, so it cannot be continued: {init!r}.")


def _continuing(
    config: BoostingConfig, init: Ensemble, loss: Loss, data: Dataset
) -> BoostingConfig:
    """`config` with the constraints, categories and `max_bins` of `init`, if the two agree."""
    if not _is_same_kind(init.loss, loss):
        raise ValueError(
            f"init was fitted with {init.loss!r}, but loss is {loss!r}. Pass the same kind of loss."
        )
    if init._has_offset not in (None, data.offset is not None):
        had = "with an offset, so pass" if init._has_offset else "without an offset, so leave out"
        raise ValueError(f"init was fitted {had} offset=.")
    if config.monotone is None:
        config = config._replace(monotone=init._monotone)
    signs = resolve(config, init._n_columns, loss)._signs
    if ((signs != 0) & (signs != np.array(init._monotone))).any():
        raise ValueError(
            f"init was fitted with monotone={list(init._monotone)}, and further trees cannot "
            "make it monotone in another way."
        )
    # The start of `init` stays, and its constant already holds any calibration.
    config = config.replace(linear_start=init._linear is not None)
    return binned_like(config, init._columns, "init")._replace(calibration=None)


def _is_same_kind(old: Loss, new: Loss) -> bool:
    """Whether one loss may continue the model of the other. Their constants may differ."""
    facts = "link", "output_shape", "is_per_column", "_parametrisation"
    if any(getattr(old, fact) != getattr(new, fact) for fact in facts):
        return False
    old, new = old.column_loss, new.column_loss
    # Of a user's class, a model file keeps only the repr. And a notebook may define it again.
    has_same_name = repr(old).partition("(")[0] == repr(new).partition("(")[0]
    return type(old) is type(new) or (old.is_users and new.is_users and has_same_name)
