"""`Ensemble`: the fitted booster, and its predictions."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit import _kernels
from jaxfit._boosting.config import BoostingConfig, seed_of
from jaxfit._boosting.host import HostModel, Start
from jaxfit._boosting.linear_part import LinearPart
from jaxfit._data.arrays import as_scalar, like
from jaxfit._data.bins import Binned, Binning, require_codes
from jaxfit._data.checks import NON_NEGATIVE_FINITE, require_representable
from jaxfit._data.dataset import as_new_offset
from jaxfit._data.frames import as_fitted_table
from jaxfit._data.precision import Data, FloatPair, as_float_pair, copy_if_numpy, is_blurred
from jaxfit._data.rows import Entries, in_blocks, on_host, with_full_columns
from jaxfit._data.sparse import Matrix, is_sparse
from jaxfit._model import Model, at_own_precision, once_per_model
from jaxfit._parallel.devices import eagerly, is_hidden
from jaxfit._parallel.mesh import on_mesh_of, row_by_row
from jaxfit._parallel.programs import in_standard_modes, program, require_no_fork
from jaxfit._parallel.pytree import is_traced, static
from jaxfit._status import describe
from jaxfit._trees.nodes import some_trees
from jaxfit._trees.predict import round_values, smoothed_value, total_of_table, total_value
from jaxfit._trees.table import Trees, as_shares
from jaxfit.losses import Loss
from jaxfit.losses._baseline import Baseline, survival_curves


class Origin(NamedTuple):
    """What is taken from the targets, in two parts, so that float32 resolves the rest.

    Each is one number, or `(K,)` for as many columns of targets.
    """

    centre: Data
    """The part that is taken from 64-bit values before they are rounded."""
    median: Any
    """The median of what remains, or zero. A model's base includes it."""


class Stage(NamedTuple):
    """The rounds of a model that share one binning. Continuing on other rows adds a stage."""

    columns: Binning
    level_bins: Array
    """That field of the model's trees when the stage ended. Its first axis is the capacity then."""
    n_trees: Array
    """The number of rounds that had been kept when the stage ended."""


class Ensemble(Model):
    """Boosted trees, as returned by `fit_boosting`. An immutable pytree.

    Its arrays have room for every round that was asked for, their `capacity`. Rounds past `n_trees`
    add nothing, and their history is NaN.

    Attributes:
        loss: the training loss. A threshold that was estimated is bound at its last value.
        n_trees: the number of rounds that were kept, as an integer array.
        train_loss: `(capacity,)`, the weighted mean loss after each round. An estimated threshold
            is held at its first value here, so that rounds can be compared.
        validation_loss: the same for the validation rows, or None without any.
        validation_metric: `(capacity,)`, their `metric` after each round, or None without one.
        status: `Status.COMPLETED`, `Status.STOPPED_EARLY`, or why the predictions are NaN.
    """

    loss: Loss
    n_trees: Array
    train_loss: Array
    validation_loss: Array | None
    status: Array
    _trees: Trees
    _base: Array
    """`(K,)`. The best constants, relative to `_origin.centre`."""
    _base_remainder: Array
    """What rounding took from the base when the median was added. Only further rounds use it."""
    _origin: Origin
    _columns: Binning
    _first_scale: Array
    _scale: Array
    """The residuals' robust scale at the best constants, and after the last round that was kept."""
    _seed: Array
    """The data of the key from which each round derives its own."""
    _learning_rates: Array
    """`(capacity,)`: each round's, or NaN if a file of an early format did not record it."""
    _monotone: tuple[Any, ...] = static()
    validation_metric: Array | None = None
    _has_offset: bool | None = static(default=False)
    """Whether `predict` needs an offset, or refuses one. None means that it may have one."""
    _earlier: tuple[Stage, ...] = ()
    """The stages before the last, whose own binning is `_columns`."""
    _column_names: tuple[Hashable, ...] | None = static(default=None)
    _config: BoostingConfig | None = None
    """Without its seed, which would be static there. That is `_seed`."""
    _baseline: Baseline | None = None
    """The baseline hazard of a Cox model, from the rows of the last fit that ran to its end."""
    _linear: LinearPart | None = None
    """That of `BoostingConfig.linear_start`."""

    @at_own_precision
    def predict(
        self, X: ArrayLike, *, offset: ArrayLike | None = None, smoothing: ArrayLike | None = None
    ) -> Array:
        """Predictions on the target's scale: `(n,)`, or `(n, K)` for a loss with `K` outputs.

        They are probabilities for `Logistic` and `Softmax`, sorted for several quantiles, the
        mean and the standard deviation for `Normal`, and the parameters of a `Distribution`.

        Args:
            X: shape `(n, p)`, dense or sparse.
            offset: shape `(n,)` or `(n, K)`, or one number, if the model was fitted with one.
            smoothing: turns each numeric split into a logistic curve this wide, in units of its
                column's spread, so that predictions have gradients with respect to `X`. The cost
                then grows with the number of leaves, and `X` must be dense.
        """
        return self._on_rows(_predict, X, offset, _as_smoothing(smoothing))

    @at_own_precision
    def predict_raw(
        self, X: ArrayLike, *, offset: ArrayLike | None = None, smoothing: ArrayLike | None = None
    ) -> Array:
        """`predict` before the link, as the loss takes it: start, trees and any offset."""
        return self._on_rows(_predict_raw, X, offset, _as_smoothing(smoothing))

    @at_own_precision
    def staged_predict(self, X: ArrayLike, *, offset: ArrayLike | None = None) -> Array:
        """`(capacity, n)` or `(capacity, n, K)`: entry `i` is `predict` after `i + 1` rounds."""
        return self._on_rows(_predict_stages, X, offset, axis=1)

    @at_own_precision
    def predict_distribution(self, X: ArrayLike, *, offset: ArrayLike | None = None) -> Any:
        """The distributions of the `n` rows' targets, for `Distribution`, `Normal` and `StudentT`.

        For a built-in family they are one frozen distribution of `scipy.stats`, with `ppf`, `cdf`,
        `rvs` and the rest, so this does not work under a transform. For the user's own family they
        are the object that its function returns.
        """
        return self.loss.predictive_distribution(self.predict_raw(X, offset=offset))

    @at_own_precision
    def predict_survival(
        self, X: ArrayLike, times: ArrayLike, *, offset: ArrayLike | None = None
    ) -> Data:
        """`(n, T)`: the probability that each row's time is later than each of the `(T,)` times.

        It serves every loss that `predict_distribution` does, and `Cox`. The curves of `Cox` step
        down at the training rows' event times, of which at most 4,096 are kept, and stay level
        after the last. They work under a transform.
        """
        return survival_curves(self.loss, self._baseline, self.predict_raw(X, offset=offset), times)

    @property
    @at_own_precision
    def feature_importances(self) -> Array:
        """`(p,)` shares of the splits' total gain. They sum to 1, or are 0 without any split.

        Each output counts equally. A term of a `linear_start` counts by its variance, beside the
        variance that the trees explain.
        """
        if self._linear is None:
            return self._trees.gain_shares(self._n_columns, by_output=False)
        return as_shares(self.output_importances.sum(axis=-2))

    @property
    @at_own_precision
    def output_importances(self) -> Array:
        """`(K, p)`: the `feature_importances` of each of the loss's `K` raw outputs.

        With `vector_leaves`, a split's gain for an output is the weighted sum of squares that it
        explains in that output's leaf values. Under joint steps an output also makes up for what
        the others still miss, so a column that drives another output strongly can rank high.
        """
        shares = self._trees.gain_shares(self._n_columns, by_output=True)
        return shares if self._linear is None else _with_linear_shares(self, self._linear, shares)

    @property
    def config(self) -> BoostingConfig | None:
        """The config of the fit, with every automatic value filled in. It repeats the fit.

        `n_trees` is the number of rounds that was asked for, even if the fit stopped early. A
        continued model has the config of the last call. A model from a file of a format before
        version 7 has None.
        """
        if self._config is None:
            return None
        return self._config._for_reading()._replace(seed=seed_of(self._seed))

    @property
    def column_names(self) -> tuple[Hashable, ...] | None:
        """The labels of the `p` columns, if the fit was given a dataframe."""
        return self._column_names

    @property
    @at_own_precision
    def params(self) -> dict[str, Array]:
        """The trainable floats: a scalar `"base"`, and `"leaves"` of `(capacity, L)`.

        `L` is `max_leaves` if that was given, and otherwise `2**max_depth`. With `K` outputs the
        shapes are `(K,)` and `(capacity, K, L)`. The slopes of a `linear_start` stay fixed.
        """
        base, leaves = self._base, self._trees.value
        if not self.loss.output_shape:
            base, leaves = base[..., 0], leaves[..., 0, :]
        return {"base": base, "leaves": leaves}

    @at_own_precision
    def with_params(self, params: object) -> Self:
        """The same splits with other `params`."""
        params = like(params, self.params)
        trees = self._trees._replace(value=params["leaves"].reshape(self._trees.value.shape))
        return self._replace(_base=params["base"].reshape(self._base.shape), _trees=trees)

    def __repr__(self) -> str:
        return describe("Ensemble", self.status, loss=self.loss, n_trees=self.n_trees)

    @property
    def _stages(self) -> tuple[Stage, ...]:
        return (*self._earlier, Stage(self._columns, self._trees.level_bins, self.n_trees))

    def _by_stage(self) -> Iterator[tuple[Binning, Trees, Array]]:
        """Each stage's binning, the trees that it had room for, and how many rounds it kept.

        The trees of the other rounds add nothing, even if an optimiser has moved them.
        """
        first: Any = 0
        capacity = 0
        for stage in self._stages:
            trees, size = (
                self._trees._replace(level_bins=stage.level_bins),
                len(stage.level_bins) - capacity,
            )
            if self._earlier:
                take = functools.partial(
                    lax.dynamic_slice_in_dim, start_index=first, slice_size=size
                )
                trees = jax.tree.map(take, trees)
            n_kept = stage.n_trees - first
            is_kept = (jnp.arange(size) < n_kept)[:, None, None]
            yield stage.columns, trees._replace(value=jnp.where(is_kept, trees.value, 0)), n_kept
            first, capacity = stage.n_trees, len(stage.level_bins)

    def _stages_on_host(self) -> Iterator[tuple[Binning, Trees]]:
        """Each stage's binning and the rounds that it kept, in NumPy arrays."""
        first, trees = 0, jax.tree.map(np.asarray, self._trees)
        for stage in jax.tree.map(np.asarray, self._stages):
            kept = slice(first, int(stage.n_trees))
            yield stage.columns, some_trees(trees._replace(level_bins=stage.level_bins), kept)
            first = kept.stop

    @once_per_model
    @at_own_precision
    @eagerly
    def _on_host(self) -> HostModel | None:
        """The model as the native kernel takes it outside any program, if it can."""
        self._require_one_fit()
        if is_traced(self) or not all(stage.columns.is_plain for stage in self._stages):
            return None
        stages = [
            _kernels.HostForest(columns.for_kernel(np), trees.splits, trees.children, trees.value)
            for columns, trees in self._stages_on_host()
        ]
        start = Start.of(self.loss, self._base, self._origin.centre, np)
        linear = self._linear and self._linear.on_host()
        return HostModel(stages, linear, start, None if _is_identity(self.loss) else self.loss)

    def _predict_encoded(self, X: Matrix, offset: ArrayLike | None, *, is_raw: bool) -> np.ndarray:
        """`predict` or `predict_raw` in NumPy, for a model that is `_less_centre`.

        An estimator has encoded `X`. For one row, most of the time would go to reading it again.
        """
        require_no_fork()
        is_ready = type(X) is np.ndarray and offset is None and not self._has_offset
        model = self._on_host() if is_ready and _kernels.skips_padding() else None
        if model is None or X.shape[1:] != (self._n_columns,):
            return np.asarray((self.predict_raw if is_raw else self.predict)(X, offset=offset))
        require_representable(X, "X", dtype=model.start.base.dtype)
        return model.predict(cast(np.ndarray, X), None, is_raw=is_raw)

    def _calibrated(self, calibration: ArrayLike | None) -> Self:
        """With `BoostingConfig.calibration` added to the predictions, and recorded."""
        if calibration is None or self._config is None:
            return self
        # Further rounds must not see it, or they would fit it away.
        return self._replace(
            _base=self._base + calibration,
            _base_remainder=self._base_remainder - calibration,
            _config=self._config._replace(calibration=calibration),
        )

    @property
    def _n_columns(self) -> int:
        return self._columns.centres.shape[-1]

    @property
    def _dtype(self) -> np.dtype:
        return self._base.dtype

    @once_per_model
    def _less_centre(self) -> tuple[Self, np.ndarray]:
        """A model of the targets less their centre, and that centre, for adding in float64."""
        centre = np.asarray(self._origin.centre)
        shifts = self.loss.shifts_with_targets.reshape(self.loss.output_shape)
        origin = self._origin._replace(centre=np.zeros_like(centre))
        return self._replace(_origin=origin), centre * shifts

    @once_per_model
    def _is_blurred(self) -> bool:
        """Whether the predictions are so far from zero that float32 would blur them."""
        return is_blurred(self._origin.centre, self._first_scale)

    def _is_blurred_after(self, shift: Data) -> bool:
        """The same, once each row's `shift` has been added."""
        largest = np.fmax.reduce(np.abs(shift), initial=0).astype(self._dtype)
        return is_blurred(np.abs(np.asarray(self._origin.centre)) + largest, self._first_scale)

    def _table(self, X: ArrayLike) -> Any:
        """`X` as checked `(n, p)` rows, with the columns in their fitted order."""
        self._require_one_fit()
        table = on_host(as_fitted_table(X, self._n_columns, self._column_names))
        require_codes(table, self._columns.categorical)
        high_cardinality = tuple(
            {j for stage in self._stages for j in stage.columns.high_cardinality}
        )
        return with_full_columns(table, high_cardinality) if is_sparse(table) else table

    def _offsets(self, offset: ArrayLike | None, table: Data) -> Data | None:
        """The `offset` argument of a prediction as `(n, K)`, with all its digits."""
        if offset is not None and self._has_offset is False:
            raise ValueError("This model was fitted without an offset, so leave out offset=.")
        values = as_new_offset(offset, bool(self._has_offset), table, self.loss.n_outputs)
        if values is None:
            return None
        values = values.astype(self._dtype) if is_hidden(values) else np.asarray(values, np.float64)
        return self.loss._offsets_by_output(values)

    def _on_rows(
        self,
        method: Callable,
        X: ArrayLike,
        offset: ArrayLike | None,
        *options: Data | None,
        axis: int = 0,
    ) -> Any:
        """Apply a compiled `method` to the rows of `X`, which lie along `axis` of its result.

        Rows that are traced or on a device go through at once. Rows on the host go in blocks, and
        the result is float64 if float32 would blur it.
        """
        offsets = self._offsets(offset, table := self._table(X))

        def essentials(model: Self) -> Self:
            # No `method` reads these, which would compile more programs and slow each call.
            return model._replace(_config=None, _baseline=None, _column_names=None)

        def narrow(offsets: Data | None) -> Data | None:
            return None if offsets is None else offsets.astype(self._dtype)

        def at_once() -> Array:
            is_dense = not is_sparse(table)
            X = (
                as_float_pair(copy_if_numpy(table))
                if is_dense
                else Entries.of(table, table.shape[0], table.nnz + 1)
            )
            return row_by_row(method, essentials(self), (X, narrow(offsets)), *options, axis=axis)

        # A `HostModel` gives only the last predictions, with no smoothing.
        is_plain = method in (_predict, _predict_raw) and all(option is None for option in options)
        is_on_host = isinstance(table, np.ndarray) and not isinstance(offsets, Array)
        is_direct = is_plain and is_on_host and _kernels.skips_padding()
        if not is_direct or self._on_host() is None:
            if is_traced((self, table, offsets, options)):
                with _kernels.portable(True):
                    return at_once()
            if isinstance(table, Array) or is_hidden(offsets):
                return on_mesh_of(X, at_once())

        def by_block(model: Self, offsets: Data | None) -> Array:
            if is_direct and (host := model._on_host()) is not None:
                results = host.predict(table, narrow(offsets), is_raw=method is _predict_raw)
                return _as_jax_array(results)
            model = essentials(model)
            return in_blocks(
                lambda *rows: method(model, rows, *options), table, narrow(offsets), axis=axis
            )

        shift, rest = self.loss._split_offsets(offsets)
        if not (self._is_blurred() if shift is None else self._is_blurred_after(shift)):
            return by_block(self, offsets)
        relative, centre = self._less_centre()
        if shift is not None:
            centre = centre + (self.loss._offsets_by_output(shift) if centre.ndim else shift)
        return np.asarray(by_block(relative, rest), np.float64) + centre


_Rows = tuple[FloatPair | Entries, Array | None]
"""The `(n, p)` table, and any `(n, K)` offsets."""


_as_jax_array = eagerly(jax.device_put)


def _is_identity(loss: Loss) -> bool:
    """Whether the predictions are the raw ones. A subclass may sort or convert some outputs."""
    return loss.has_identity_link and type(loss).inverse_link is Loss.inverse_link


def _with_linear_shares(model: Ensemble, linear: LinearPart, tree_shares: Array) -> Array:
    """The trees' `(K, p)` shares of their gain, joined with those of the linear terms.

    A leaf that has moved by `v` at the rate `r` has explained `(2/r - 1) * v**2` in each row.
    """
    values, weights = jnp.asarray(model._trees.value), model._trees.weight
    # In this unit no square overflows.
    unit = jnp.maximum(jnp.abs(values).max(axis=(-3, -1), initial=0), linear.spreads.max(axis=-1))
    unit = jnp.where(unit > 0, unit, 1)[..., None]
    by_tree = (as_shares(weights) * jnp.square(values / unit[..., None, :, :])).sum(axis=-1)
    explained = jnp.nansum((2 / model._learning_rates - 1)[..., None] * by_tree, axis=-2)
    return as_shares(tree_shares * explained[..., None] + jnp.square(linear.spreads / unit))


def _as_smoothing(smoothing: ArrayLike | None) -> Data | None:
    return None if smoothing is None else as_scalar(smoothing, "smoothing", NON_NEGATIVE_FINITE)


def _raw(model: Ensemble, rows: _Rows, smoothing: Array | None) -> Array:
    X, offsets = rows

    def of_stage(columns: Binning, trees: Trees, n_kept: Array) -> Array:
        if smoothing is None:
            return total_of_table(trees, n_kept, columns, X)
        if isinstance(X, Entries):
            raise TypeError("smoothing needs dense rows. Pass X.toarray(), a block at a time.")
        widths = (smoothing * columns.spreads).at[np.array(columns.categorical, int)].set(0)
        totals = smoothed_value(trees, X, columns, widths)
        return jnp.where(NON_NEGATIVE_FINITE.holds(smoothing), totals, jnp.nan)

    totals = [of_stage(*stage) for stage in model._by_stage()]
    totals += [] if model._linear is None else [model._linear.values(X)]
    return _add_start(model, functools.reduce(jnp.add, totals), offsets)


_predict_raw = program()(_raw)


@program()
def _predict(model: Ensemble, rows: _Rows, smoothing: Array | None) -> Array:
    return model.loss.inverse_link(_raw(model, rows, smoothing))


@in_standard_modes
@program()
def predict_binned(model: Ensemble, by_row: Array, places: Array) -> Array:
    """`predict`, for the padded bins of the `BinnedTable` that alone the model was fitted on."""
    columns = model._columns
    bins = Binned(
        by_row[:, : model._n_columns].T, places, columns.high_cardinality, columns.max_bins
    )
    return model.loss.inverse_link(_add_start(model, total_value(model._trees, bins), None))


@program()
def _predict_stages(model: Ensemble, rows: _Rows) -> Array:
    X, offsets = rows
    linear = None if model._linear is None else model._linear.values(X)

    def add_round(bins: Binned, totals: Array, trees: Trees) -> tuple[Array, Array]:
        totals += round_values(trees, bins)
        whole = totals if linear is None else totals + linear
        return totals, model.loss.inverse_link(_add_start(model, whole, offsets))

    n = X.pattern.n_rows if isinstance(X, Entries) else len(X.high)
    totals, parts, is_kept = jnp.zeros((len(model._base), n), model._dtype), [], []
    for columns, trees, n_kept in model._by_stage():
        totals, part = lax.scan(functools.partial(add_round, columns.bins(X)), totals, trees)
        parts.append(part)
        is_kept.append(jnp.arange(len(part)) < n_kept)
    if not model._earlier:
        return parts[0]
    (kept,) = jnp.nonzero(jnp.concatenate(is_kept), size=len(model.train_loss), fill_value=-1)
    return jnp.concatenate(parts)[kept]


def _add_start(model: Ensemble, totals: Array, offsets: Array | None) -> Array:
    return Start.of(model.loss, model._base, model._origin.centre).add(totals, offsets)
