"""`Loss`, the base class of every loss, and all that a fitter may ask of one.

A fitter never tests a loss's class. It reads the facts and calls the methods that are defined here,
so a user's subclass can have everything that a built-in loss has.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_numbers, as_scalar
from jaxfit._data.checks import FINITE, NON_NEGATIVE, Range, require
from jaxfit._data.precision import Data, as_floating, copy_if_numpy
from jaxfit._data.samples import select_quantile
from jaxfit._data.targets import is_range, is_structure, narrowed, read_structure
from jaxfit._kernels.rows import all_rows
from jaxfit._numerics import scrambled
from jaxfit._parallel.pytree import Pytree, SameCode, is_traced
from jaxfit._status import describe

LossTargets: TypeAlias = Any
"""The targets in the form that a particular loss takes, which each subclass narrows: an array, a
tuple or a dict of arrays, or the result of its `prepare`."""
Mean: TypeAlias = Callable[[Array], Array]
"""Takes an `(n,)` or `(n, K)` array to its weighted mean over the rows."""
WeightedQuantile: TypeAlias = Callable[[np.ndarray, float], float]
"""Takes `(n,)` values and a level from 0 to 1 to the weighted quantile of the values."""

LINKS: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
    "identity": (lambda mean: mean, lambda raw: raw),
    "log": (jnp.log, jnp.exp),
    "logit": (lambda mean: jnp.log(mean) - jnp.log1p(-mean), jax.nn.sigmoid),
    "softmax": (jnp.log, jax.nn.softmax),
}
"""Each link function and its inverse. Several outputs lie along the last axis."""

_FEW_OUTPUTS = 8
_N_PROBES = 4
"""The number of random vectors in Hutchinson's estimate of a hessian's diagonal. If a row's other
entries add up to its diagonal, as in a pairwise loss, the relative error is then under a half."""


class Loss(Pytree):
    """The base class of every loss.

    A subclass must define `formula`, or `total` if its rows interact. Every other member has a
    default that is correct for any loss. In the order in which they are listed, the members are:

    1. The loss itself: `formula`, or `total` and `prepare`.
    2. Its outputs and targets: `output_shape`, `link`, `valid_targets` and the like.
    3. Shortcuts for the fitter, from `gradient` to `one_output`.
    4. Answers for the estimators and models, from `point_prediction` to `survival_curves`.
    5. What is derived from the above, from `n_outputs` on. Do not override these.

    A subclass is a frozen dataclass and a pytree, and its annotated fields are its constants.
    Declare a fact as a class attribute without an annotation, or as a property.

    Attributes:
        is_residual: whether the loss depends on `targets - predictions` alone.
        is_kinked: whether it is piecewise linear with a kink at the target, like the absolute
            loss. Fitters also test for this.
        rows_interact: whether one row's gradient depends on another's prediction. Fitters also
            test for this.
        outputs_interact: whether its outputs must step together, as `a` and `b` must in
            `a + b * price`. Boosting also tests for this: see `BoostingConfig.vector_leaves`.
        is_least_squares: whether it is the squared residual.
        is_likelihood: whether it is a negative log-likelihood with no dispersion to estimate.
        predicts_mean: whether its best prediction is the mean of the targets. Boosting tests a
            user's loss for this.
        is_self_concordant: whether its third derivative is never larger in size than its second.
        default_score_metric: the name of the metric that a regressor's `score` gives, such as
            `"concordance"`, or None for R-squared.
    """

    is_residual: ClassVar[bool] = False
    is_least_squares: ClassVar[bool] = False
    is_likelihood: ClassVar[bool] = False
    predicts_mean: ClassVar[bool] = False
    is_self_concordant: ClassVar[bool] = False
    default_score_metric: ClassVar[str | None] = None
    # The constants of a built-in loss, with the values that each may take.
    _constants: ClassVar[dict[str, Range]] = {}
    # These six are fields, so that `as_loss` can record what it finds out about a user's loss.
    _fingerprint: object = dataclasses.field(default=None, init=False, metadata={"static": True})
    _is_smooth: bool = dataclasses.field(default=False, init=False, metadata={"static": True})
    _is_rowwise: bool = dataclasses.field(default=False, init=False, metadata={"static": True})
    is_kinked: bool = dataclasses.field(default=False, init=False, metadata={"static": True})
    rows_interact: bool = dataclasses.field(default=False, init=False, metadata={"static": True})
    outputs_interact: bool = dataclasses.field(default=False, init=False, metadata={"static": True})

    def __init_subclass__(cls) -> None:
        # A user may well call a constant `calibration`. The dataclass would then take the inherited
        # method for that field's default value.
        if "calibration" in inspect.get_annotations(cls) and "calibration" not in vars(cls):
            cls.calibration = dataclasses.field()  # type: ignore[method-assign]
        super().__init_subclass__()

    def __post_init__(self) -> None:
        for name, allowed in self._constants.items():
            # A threshold of None waits for `with_scale`.
            if getattr(self, name) is None and name == "delta":
                continue
            value = as_numbers(getattr(self, name), name)
            require(value, name, allowed)
            # Python numbers start no backend and adopt the precision of the data.
            is_number = value.ndim == 0 and not is_traced(value)
            object.__setattr__(self, name, float(value) if is_number else copy_if_numpy(value))

    def _compared(self, constants: tuple[Any, ...]) -> tuple[Any, ...]:
        # A lambda that is written inside a loop or a function is a new object at every fit.
        is_known = isinstance(self._fingerprint, str)
        return tuple(map(SameCode.of, constants)) if is_known else constants

    def __repr__(self) -> str:
        arguments = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}
        return describe(type(self).__name__, **arguments)

    def __call__(
        self,
        predictions: ArrayLike,
        targets: LossTargets,
        *,
        scale: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> Array:
        """The loss of each row, or the one total of a loss that `takes_weights`.

        Args:
            predictions: raw predictions, shape `(n,)` or a scalar. A loss with `K` outputs takes
                `(n, K)` or `(K,)`.
            targets: shape `(n,)` or a scalar, or the tuple or dict of arrays that the loss takes.
            scale: the residuals' robust scale, for a loss that was given no `delta`.
            weights: shape `(n,)`, for a loss that `takes_weights`. None stands for ones.
        """
        predictions = as_floating(predictions)
        rows = predictions.shape[: predictions.ndim - len(self.output_shape)]
        if is_structure(targets) or not isinstance(self.valid_targets, Range):
            targets = read_structure(targets)
            self._require_form(targets)
            targets = jax.tree.map(jnp.asarray, narrowed(self._exact_targets(targets)))
            target_shapes = [leaf.shape[:1] for leaf in jax.tree.leaves(targets)]
        else:
            targets = as_floating(targets)
            target_shapes = [targets.shape]
        self._require_matching_shapes(predictions.shape, rows, target_shapes)

        if self.takes_weights:
            weights = jnp.ones(rows, predictions.dtype) if weights is None else as_floating(weights)
            return self._checked_total(predictions, self.prepare(targets), weights)
        if weights is not None:
            raise TypeError(f"{self!r} gives one value per row. Multiply those by the weights.")
        if self.needs_scale:
            if scale is None:
                raise ValueError(
                    f"{self!r} needs the residuals' scale. Pass scale=, construct it with delta=, "
                    "or use a fitted model's .loss."
                )
            require(scale, "scale", NON_NEGATIVE)
            self = self.with_scale(scale)
        values, shape = jnp.asarray(self.formula(predictions, targets)), rows or target_shapes[0]
        if self.is_users and values.shape != shape:
            raise ValueError(
                f"loss must return one value per row, shape {shape}, not {values.shape}. "
                "Leave out any sum or mean. If its rows interact, take (predictions, targets, "
                "weights) and return the total."
            )
        return values

    # 1. The loss itself.

    def formula(self, predictions: Array, targets: LossTargets) -> Array:
        """The `(n,)` losses of raw `(n, *output_shape)` predictions.

        Targets are `(n,)` floats, or the tuple or dict of arrays that the fit was given.
        """
        raise NotImplementedError(f"{type(self).__name__} must define formula().")

    def total(self, predictions: Array, targets: LossTargets, weights: Array) -> Array:
        """The loss of all rows together. Define this in place of `formula` if the rows interact.

        `targets` come from `prepare`. A row of weight zero must change nothing.
        """
        return (weights * self.formula(predictions, targets)).sum()

    def prepare(self, targets: LossTargets) -> LossTargets:
        """The targets as `total` takes them. A fit calls this once, so do any sorting here."""
        return targets

    # 2. Its outputs and targets.

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one row's raw prediction: `()`, or `(K,)` for `K` outputs."""
        return ()

    @property
    def link(self) -> str:
        """The link function: `"identity"`, `"log"`, `"logit"` or `"softmax"`."""
        return "identity"

    def apply_link(self, mean: Array) -> Array:
        """Convert values on the scale of the targets to raw predictions of the same shape."""
        link, _ = LINKS[self.link]
        return link(mean)

    def inverse_link(self, raw: Array) -> Array:
        """Convert raw `(..., *output_shape)` predictions to those of a model's `predict`."""
        _, inverse = LINKS[self.link]
        return inverse(raw)

    @property
    def valid_targets(self) -> Any:
        """The `Range` of targets that a fit accepts, or a tuple or a dict of one for each array."""
        return FINITE

    def is_valid(self) -> Array:
        """Whether the constants are allowed. If traced ones are not, a fit has `INVALID_INPUT`."""
        constants = self._constant_values().items()
        checks = [jnp.all(self._constants[name].holds(value)) for name, value in constants]
        # An empty constant crashes the compiler of JAX 0.11.2 in a fit on a mesh.
        return jnp.all(jnp.array([True, *checks]))

    @property
    def shifts_with_targets(self) -> np.ndarray:
        """`(K,)` flags for the outputs that are locations, for which a fit may centre the targets.

        Adding one number to these outputs and to the targets must leave the loss unchanged.
        """
        return np.full(self.n_outputs, self.is_residual)

    @property
    def rises_with_each_output(self) -> bool:
        """Whether raising a raw output never lowers a prediction, as `monotone=` requires."""
        return self.n_outputs == 1

    @property
    def needs_scale(self) -> bool:
        """Whether the loss is `s**2 * rho(r/s)`, and still lacks the residuals' scale `s`."""
        return False

    def with_scale(self, scale: ArrayLike) -> Self:
        """This loss with the residuals' robust scale filled in, if it has a use for one."""
        return self

    # 3. Shortcuts for the fitter.

    def gradient(self, predictions: Array, targets: LossTargets) -> Array:
        """The derivative of each row's loss, in the shape of `predictions`."""
        return jax.grad(lambda raw: self(raw, targets).sum())(predictions)

    def hessian(self, predictions: Array, targets: LossTargets) -> Array:
        """The `(n,)` second derivatives of the rows' losses, for a loss of one output."""
        ones = jnp.ones_like(predictions)
        return jax.jvp(lambda raw: self.gradient(raw, targets), (predictions,), (ones,))[1]

    def derivatives(
        self, predictions: Array, targets: LossTargets, weights: Array
    ) -> tuple[Array, Array]:
        """The gradient of `total` and its hessian's diagonal, both in the shape of `predictions`.

        The diagonal only guides a line search, so an upper bound will do. The default is
        Hutchinson's estimate: the mean of `z * (H @ z)` over four vectors `z` of random signs.
        """
        gradient = jax.grad(lambda raw: self.total(raw, targets, weights))
        gradients, hessian_times = jax.linearize(gradient, predictions)
        # Rows of weight zero are not numbered, so that they do not change the other rows' signs.
        is_present = jnp.broadcast_to(weights > 0, predictions.T.shape)
        numbers = jnp.cumsum(is_present).reshape(is_present.shape).T

        def estimate(probe: Array) -> Array:
            signs = jnp.sign(scrambled(numbers, probe, predictions.dtype) - 0.5)
            return signs * hessian_times(signs)

        return gradients, jax.vmap(estimate)(jnp.arange(_N_PROBES)).mean(axis=0)

    def best_constant(self, targets: LossTargets, mean: Mean) -> Array | None:
        """The one raw prediction that is best for all rows, or None to have the fit search for it.

        The result has `output_shape`. `mean` takes an `(n,)` or `(n, K)` array to its weighted mean
        over the rows.
        """
        return None

    def starting_constant(self, targets: LossTargets, mean: Mean) -> Array | None:
        """Where the search for the best constant starts, or None for zero.

        The arguments and the shape are those of `best_constant`.
        """
        return None

    @property
    def is_convex(self) -> bool:
        """Whether the loss is known to be convex. If not, a linear fit starts from a Huber fit."""
        return not self.is_users

    def one_output(
        self, raw: Array, targets: LossTargets, index: Array
    ) -> "tuple[Loss, Array, LossTargets]":
        """The loss as a function of output `index` alone, with the other outputs held fixed.

        Args:
            raw: `(K, n)` raw predictions.
            targets: the targets of the `n` rows.
            index: the output that is free, which may be traced.

        Returns:
            A loss of one output, its `(n,)` raw predictions and its targets.
        """
        if not self.output_shape:
            return self, raw[0], targets
        loss = _OneOutput(whole=self, raw=raw, index=index)
        loss = loss._replace(rows_interact=self.rows_interact, _is_smooth=self._is_smooth)
        return loss, raw[index], targets

    # 4. Answers for the estimators and the models.

    def point_prediction(self, predictions: Data) -> Data:
        """The part of a model's `(..., *output_shape)` predictions that estimates the target.

        An estimator's `predict` returns it, and metrics such as `"rmse"` score it. `Normal` picks
        the mean from its mean and standard deviation. It must work on NumPy and JAX arrays.
        """
        return predictions

    @property
    def point_shape(self) -> tuple[int, ...]:
        """The shape of one row's `point_prediction`. Override both, or neither."""
        return self.output_shape

    @property
    def output_quantile_levels(self) -> ArrayLike | None:
        """If the outputs are quantiles of the target, their levels, in `output_shape`. Or None."""
        return None

    @property
    def log_link_variance_power(self) -> ArrayLike:
        """Under the log link, the `p` for which the targets' variance is a multiple of `mean**p`.

        It is 1 for `Poisson` and by default, and 2 for `Gamma`.
        """
        return 1.0

    def fold_groups(self, targets: LossTargets) -> Data | None:
        """`(n,)` labels, such that cross-validation keeps equal ones in one fold, or None.

        `Ranking` gives the queries, since a query that is split can be neither learned nor scored.
        """
        return None

    def fold_strata(self, targets: LossTargets) -> Data | None:
        """`(n,)` values that cross-validation spreads evenly over its folds, or None.

        The default is the targets or their first column, and None for a tuple or a dict.
        """
        if is_structure(targets):
            return None
        return targets if targets.ndim == 1 else targets[:, 0]

    def calibration(
        self, raw: np.ndarray, targets: np.ndarray, quantile: WeightedQuantile
    ) -> np.ndarray:
        """The `(K,)` constants to add to the raw predictions, so that they are right for new rows.

        Override it if an output is a quantile or a spread. Those are learned from the training
        residuals, which overfitting shrinks. It runs on the host, in NumPy.

        Args:
            raw: `(m, K)` raw predictions for rows that were held out.
            targets: `(m,)` or `(m, K)`, their targets.
            quantile: `quantile(values, level)` is the weighted quantile of `(m,)` values.
        """
        return np.zeros(self.n_outputs)

    def predictive_distribution(self, raw: Data) -> Any:
        """What `predict_distribution` gives for raw `(..., *output_shape)` predictions."""
        raise TypeError(
            f"{self!r} predicts no distribution. Fit with losses.Distribution, Normal or StudentT. "
            "For survival curves, Cox serves too."
        )

    def survival_curves(self, raw: Data, times: Data) -> Data:
        """`(n, T)`: the probability that each row's target exceeds each of the `(T,)` times.

        The default asks the `sf` of the `predictive_distribution`, as SciPy's have one.
        """
        return self.predictive_distribution(raw[:, None]).sf(on_host_for_scipy(times)[None])

    # 5. What is derived from the above.

    @property
    def n_outputs(self) -> int:
        """`K`, the number of raw predictions for each row."""
        return math.prod(self.output_shape)

    @property
    def has_identity_link(self) -> bool:
        """Whether `link` is `"identity"`."""
        return self.link == "identity"

    @property
    def takes_weights(self) -> bool:
        """Whether the loss defines `total`, and so takes the weights and returns one number."""
        return overrides(self, "total")

    @property
    def needs_calibration(self) -> bool:
        """Whether the loss overrides `calibration`, with a method of the same three arguments."""
        if not overrides(self, "calibration"):
            return False
        try:
            inspect.signature(self.calibration).bind("raw", "targets", "quantile")
        except (TypeError, ValueError):
            # The name stands for something else of the user's, such as a constant.
            return False
        return True

    @property
    def is_per_column(self) -> bool:
        """Whether this is a fitted model's loss that applies one loss to each column of `y`."""
        return False

    @property
    def column_loss(self) -> "Loss":
        """The loss of one column of `y`, which is this loss itself unless it `is_per_column`."""
        return self

    @property
    def _takes_padding(self) -> bool:
        """Whether rows of weight zero can be added without its noticing."""
        return not self.is_users or self.column_loss._is_rowwise

    @property
    def is_users(self) -> bool:
        """Whether the formula is the user's."""
        return not type(self).__module__.startswith("jaxfit.losses.")

    @property
    def holds_tracers(self) -> bool:
        """Whether a constant, or a value that the formula closes over, is traced."""
        # The fingerprint of a formula that closes over a tracer is a bare object.
        return is_traced(self) or type(self._fingerprint) is object

    def kinks_at(self, targets: Array) -> Array:
        """For each of `(n,)` rows, whether the gradient jumps across zero at the target."""
        info = jnp.finfo(targets.dtype)
        near = jnp.maximum(jnp.abs(targets) * info.eps, info.tiny**0.5)
        return self._gradient_jumps(targets, near, far=4 * near, min_ratio=0, max_ratio=1.5)

    def aims_at_targets(self, targets: Array, weights: Array) -> Array:
        """Whether every row's loss is least where the raw prediction equals its `(n,)` target."""
        if self.is_residual or not self.has_identity_link:
            return jnp.bool(self.is_residual)
        return self._is_least_at(targets, targets, weights)

    # The rest is private to jaxfit.

    def _gradient_jumps(
        self, targets: Array, near: Array | float, far: Array, min_ratio: float, max_ratio: float
    ) -> Array:
        """For each row, whether the gradient changes its sign at the target by a jump.

        Its rise from `-far` to `+far` is divided by its rise from `-near` to `+near`. That ratio is
        about 1 at a kink and `far/near` for a smooth loss, and must lie within the two limits.
        """
        left, below, above, right = (
            self.gradient(targets + distance, targets) for distance in (-far, -near, near, far)
        )
        jump, rise = above - below, right - left
        return (below <= 0) & (above >= 0) & (rise >= min_ratio * jump) & (rise < max_ratio * jump)

    def _is_least_at(self, predictions: Array, targets: LossTargets, weights: Array) -> Array:
        """Whether every row of positive weight has a minimum of its loss near its prediction."""
        nudge = jnp.maximum(jnp.abs(predictions), 1) / 64
        below, above = (self.gradient(predictions + side * nudge, targets) for side in (-1, 1))
        return all_rows((below <= 0) & (above >= 0) | (weights == 0))

    def _offsets_by_output(self, offset: Data) -> Data:
        """Expand an `(n,)` offset to `(n, K)`. It moves the locations, or else all outputs."""
        if offset.ndim == 2:
            return offset
        shifts, xp = self.shifts_with_targets, np if isinstance(offset, np.ndarray) else jnp
        return xp.where((shifts | ~shifts.any())[None], offset[:, None], 0)

    def _split_offsets(self, offsets: Data | None) -> tuple[Data | None, Data | None]:
        """Split `(n, K)` offsets into a shift that can be taken from the targets, and the rest.

        The shift has the shape of the targets. Either part is None if there is none.
        """
        shifts = self.shifts_with_targets
        if offsets is None or not shifts.any():
            return None, offsets
        if self.is_per_column:
            return offsets, None
        shift = offsets[:, shifts.argmax()]
        if not self.output_shape:
            return shift, None
        with np.errstate(invalid="ignore"):
            return shift, offsets - self._offsets_by_output(shift)

    def _exact_targets(self, targets: LossTargets) -> LossTargets:
        """Targets that mean the same to this loss, and that the working precision holds exactly."""
        return targets

    def _read_targets(self, targets: LossTargets, weights: Data) -> LossTargets:
        """The targets in the form that a fit holds, after any checks that a `Range` cannot word."""
        return targets

    @property
    def _spread_chances(self) -> np.ndarray:
        """`(K,)`: 1 for the spread of a family, 0 for another output, and 1/2 if it is unknown."""
        return np.zeros(self.n_outputs)

    @property
    def _takes_limits(self) -> bool:
        """Whether `y` may be the tuple `(lower, upper)` of a censored target."""
        return False

    def _as_points(self, targets: LossTargets) -> LossTargets:
        """The targets, with one value in place of each pair of limits."""
        return targets

    @property
    def _parametrisation(self) -> object:
        """What the outputs mean, if the class does not say. A continued fit must keep it."""
        return None

    def _weighted_calibration(
        self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """`calibration`, for held-out rows with these `(m,)` weights."""

        def quantile(values: np.ndarray, level: float) -> float:
            return float(select_quantile(values, weights.astype(np.float64), level))

        return self.calibration(raw, targets, quantile)

    def _event_times(self, targets: LossTargets) -> Data | None:
        """The `(n,)` times in the user's targets, if the model needs a baseline hazard. Or None."""
        return None

    def _hazard_steps(
        self, predictions: Array, targets: LossTargets, weights: Array
    ) -> tuple[Array, Array, Array]:
        """The cumulative baseline hazard, for a loss that has `_event_times`.

        Returns:
            Three `(n,)` arrays: the rows in order of time, flags for those at which the hazard
            completes a step, and its logarithm at each.
        """
        raise NotImplementedError

    def _for_fit(self, targets: LossTargets) -> Self:
        """This loss with checked constants of the working dtype, so that new ones compile nothing.

        Only the shapes and dtypes of `targets` are known.
        """
        constants = {
            name: as_scalar(value, name, self._constants[name])
            for name, value in self._constant_values().items()
        }
        return self._replace(**constants)

    def _constant_values(self) -> dict[str, ArrayLike]:
        """The values of the `_constants` that are not None."""
        return {name: vars(self)[name] for name in self._constants if vars(self)[name] is not None}

    def _require_form(self, targets: LossTargets) -> None:
        """Refuse a tuple or a dict where the loss takes one array, and the other way round."""
        allowed = self.valid_targets
        if isinstance(allowed, Range):
            if is_structure(targets) and (not self.is_users or self.shifts_with_targets.any()):
                raise TypeError(
                    f"y is a tuple or a dict of arrays, but {self!r} takes one array. For several "
                    "targets, stack them as the columns of an (n, K) array. Censored targets need "
                    "losses.Distribution(family)."
                )
            return

        def form(tree: object) -> object:
            # A named tuple may stand for a plain one.
            return jax.tree.structure(tuple(tree) if isinstance(tree, tuple) else tree)

        words = jax.tree.map(lambda each: each.words, allowed, is_leaf=is_range)
        is_flat = self.is_users or all(leaf.ndim == 1 for leaf in jax.tree.leaves(targets))
        if form(targets) != form(words) or not is_flat:
            kind = type(words).__name__
            raise TypeError(f"{self!r} needs y as a {kind} of arrays of shape (n,): {words}.")

    def _require_matching_shapes(
        self, shape: tuple[int, ...], rows: tuple[int, ...], target_shapes: list[tuple[int, ...]]
    ) -> None:
        """Refuse predictions whose `shape` does not suit the targets or the outputs."""
        outputs = self.output_shape
        if shape == rows + outputs and all(self._shapes_match(rows, s) for s in target_shapes):
            return
        cure = "Give them the same shape."
        if outputs and self._shapes_match(rows, rows):
            cure = f"{self!r} needs the shapes (n, {outputs[0]}) and (n,)."
        listed = ", ".join(map(str, target_shapes))
        raise ValueError(f"predictions has shape {shape}, but targets has shape {listed}. {cure}")

    def _shapes_match(self, rows: tuple[int, ...], targets: tuple[int, ...]) -> bool:
        """Whether targets of this shape go with predictions for `rows`, which is `(n,)` or `()`."""
        has_columns = self.is_users and bool(self.output_shape) and targets[1:] > (1,)
        return not rows or targets in ((), rows) or (has_columns and targets[:1] == rows)

    def _checked_total(self, predictions: Array, targets: LossTargets, weights: Array) -> Array:
        total = jnp.asarray(self.total(predictions, targets, weights))
        if total.ndim:
            raise ValueError(
                f"{self!r} takes the weights, so it must return one number, the total, and not "
                f"shape {total.shape}. To pass a constant, use losses.Custom(fn, params=...)."
            )
        return total


class _OneOutput(Loss):
    """The default of `Loss.one_output`: a loss of several outputs, with all but one fixed."""

    whole: Loss
    raw: Array
    """`(K, n)`: the raw predictions at which the other outputs are held."""
    index: Array
    """The output that is free."""

    @property
    def is_users(self) -> bool:
        return self.whole.is_users

    @property
    def takes_weights(self) -> bool:
        return self.whole.takes_weights

    def formula(self, predictions: Array, targets: LossTargets) -> Array:
        return self.whole.formula(self._all_outputs(predictions), targets)

    def total(self, predictions: Array, targets: LossTargets, weights: Array) -> Array:
        return self.whole.total(self._all_outputs(predictions), targets, weights)

    def gradient(self, predictions: Array, targets: LossTargets) -> Array:
        if not overrides(self.whole, "gradient"):
            return super().gradient(predictions, targets)
        return self.whole.gradient(self._all_outputs(predictions), targets)[:, self.index]

    def derivatives(
        self, predictions: Array, targets: LossTargets, weights: Array
    ) -> tuple[Array, Array]:
        first, second = self.whole.derivatives(self._all_outputs(predictions), targets, weights)
        return first[:, self.index], second[:, self.index]

    def _shapes_match(self, rows: tuple[int, ...], targets: tuple[int, ...]) -> bool:
        return self.whole._shapes_match(rows, targets)

    def _all_outputs(self, predictions: Array) -> Array:
        """The `(n, K)` raw predictions, with these `(n,)` for the free output."""
        if len(self.raw) <= _FEW_OUTPUTS:
            # XLA cancels this stacking against the slices in a formula.
            columns = [jnp.where(self.index == k, predictions, F) for k, F in enumerate(self.raw)]
            return jnp.stack(columns, axis=1)
        is_free = jnp.arange(len(self.raw))[:, None] == self.index
        return jnp.where(is_free, predictions[None], self.raw).T


def on_host_for_scipy(values: Data) -> np.ndarray:
    """Concrete `values` in float64."""
    if is_traced(values):
        raise TypeError(
            "This distribution is SciPy's, which cannot run under jit, vmap or grad. Use predict "
            "there, which gives its parameters."
        )
    return np.asarray(values, np.float64)


def overrides(loss: Loss, member: str) -> bool:
    """Whether the class of `loss` replaces the `member` of `Loss` with its own."""
    return getattr(type(loss), member) is not getattr(Loss, member)
