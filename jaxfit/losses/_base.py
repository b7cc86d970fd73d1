"""The base class of every loss: a formula, declared facts, and what follows from them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_numbers, as_scalar
from jaxfit._data.checks import FINITE, NON_NEGATIVE, Range, require
from jaxfit._data.precision import Data, as_floating, owned
from jaxfit._data.targets import is_structure, narrowed, read_structure
from jaxfit._kernels.rows import all_rows
from jaxfit._numerics import scrambled
from jaxfit._parallel.pytree import Pytree, is_traced
from jaxfit._status import describe

LINKS: dict[str, tuple[Callable, Callable]] = {
    "identity": (lambda mean: mean, lambda raw: raw),
    "log": (jnp.log, jnp.exp),
    "logit": (lambda mean: jnp.log(mean) - jnp.log1p(-mean), jax.nn.sigmoid),
    "softmax": (jnp.log, jax.nn.softmax),
}
"""Each link function and its inverse. Several outputs lie along the last axis."""
_PROBES = 4
"""Where a row's couplings add up to its diagonal, as in pairs, the error is then under half."""


class Loss(Pytree):
    """The base class of every loss. Subclass it with a `formula` or a `total`, and any facts.

    A subclass is a frozen dataclass and a pytree, and its annotated fields are its constants.
    Declare a fact as a class attribute without an annotation, or as a property.

    Attributes:
        is_residual: whether the loss depends on `targets - predictions` alone.
        is_kinked: whether it is straight on both sides of the target. Fitters also probe for this.
        rows_interact: whether one row's gradient depends on another's prediction. Also probed.
        is_least_squares: whether it is the squared residual.
        is_likelihood: whether it is a negative log-likelihood that has no free dispersion.
        predicts_mean: whether a built-in loss predicts the mean. Boosting probes the user's.
        is_self_concordant: whether its third derivative is never larger in size than its second.
        default_score_metric: the name of the metric that an estimator's `score` gives, or None for
            R-squared.
        log_link_variance_power: under the log link, the power of the mean that the variance grows with.
    """

    is_residual: ClassVar[bool] = False
    is_least_squares: ClassVar[bool] = False
    is_likelihood: ClassVar[bool] = False
    predicts_mean: ClassVar[bool] = False
    is_self_concordant: ClassVar[bool] = False
    default_score_metric: ClassVar[str | None] = None
    _constants: ClassVar[dict[str, Range]] = {}
    _fingerprint: object = dataclasses.field(default=None, init=False, metadata={"static": True})
    is_kinked: bool = dataclasses.field(default=False, init=False, metadata={"static": True})
    rows_interact: bool = dataclasses.field(default=False, init=False, metadata={"static": True})

    def __post_init__(self) -> None:
        for name, allowed in self._constants.items():
            if getattr(self, name) is None and name == "delta":
                continue
            value: Any = as_numbers(getattr(self, name), name)
            require(value, name, allowed)
            # Python numbers start no backend and adopt the precision of the data.
            plain = value.ndim == 0 and not is_traced(value)
            object.__setattr__(self, name, float(value) if plain else owned(value))

    def __call__(
        self,
        predictions: ArrayLike,
        targets: Any,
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
        rows = predictions.shape[: predictions.ndim - len(outputs := self.output_shape)]
        if is_structure(targets) or not isinstance(self.valid_targets, Range):
            self._require_form(targets := read_structure(targets))
            targets = jax.tree.map(jnp.asarray, narrowed(self._exact(targets)))
            shapes = [leaf.shape[:1] for leaf in jax.tree.leaves(targets)]
        else:
            shapes = [(targets := as_floating(targets)).shape]
        if predictions.shape != rows + outputs or not all(self._matches(rows, s) for s in shapes):
            cure = "Give them the same shape."
            if outputs and self._matches(rows, rows):
                cure = f"{self!r} needs the shapes (n, {outputs[0]}) and (n,)."
            found = (
                f"shape {predictions.shape}, but targets has shape {', '.join(map(str, shapes))}"
            )
            raise ValueError(f"predictions has {found}. {cure}")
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
        values, shape = jnp.asarray(self.formula(predictions, targets)), rows or shapes[0]
        if self.is_users and values.shape != shape:
            raise ValueError(
                f"loss must return one value per row, shape {shape}, not {values.shape}. "
                "Leave out any sum or mean. If its rows interact, take (predictions, targets, "
                "weights) and return the total."
            )
        return values

    def _matches(self, rows: tuple[int, ...], targets: tuple[int, ...]) -> bool:
        """Whether targets of this shape go with the predictions of these rows."""
        is_table = self.is_users and bool(self.output_shape) and targets[1:] > (1,)
        return not rows or targets in ((), rows) or (is_table and targets[:1] == rows)

    def _require_form(self, targets: Any) -> None:
        """Refuse targets whose structure is not that of the loss."""
        if isinstance(allowed := self.valid_targets, Range):
            if is_structure(targets) and (not self.is_users or self.shifts_with_targets.any()):
                raise TypeError(
                    f"y is a tuple or a dict of arrays, but {self!r} takes one array. For several "
                    "targets, stack them as the columns of an (n, K) array."
                )
            return
        words = jax.tree.map(lambda own: own.words, allowed, is_leaf=lambda n: isinstance(n, Range))
        found: Any = jax.tree.structure(tuple(targets) if isinstance(targets, tuple) else targets)
        is_flat = self.is_users or all(leaf.ndim == 1 for leaf in jax.tree.leaves(targets))
        wanted = jax.tree.structure(tuple(words) if isinstance(words, tuple) else words)
        if found != wanted or not is_flat:
            kind = type(words).__name__
            raise TypeError(f"{self!r} needs y as a {kind} of arrays of shape (n,): {words}.")

    def _exact(self, targets: Any) -> Any:
        """Targets that mean the same to this loss, and that the working precision can hold."""
        return targets

    def _checked_total(self, predictions: Array, targets: Any, weights: Array) -> Array:
        if (total := jnp.asarray(self.total(predictions, targets, weights))).ndim:
            raise ValueError(
                f"{self!r} takes the weights, so it must return one number, the total, and not "
                f"shape {total.shape}. To pass a constant, use losses.Custom(fn, params=...)."
            )
        return total

    def __repr__(self) -> str:
        given = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}
        return describe(type(self).__name__, **given)

    def formula(self, predictions: Array, targets: Any) -> Array:
        """The `(n,)` losses of raw `(n, *output_shape)` predictions.

        Targets are `(n,)` floats, or the tuple or dict of arrays that the fit was given.
        """
        raise NotImplementedError(f"{type(self).__name__} must define formula().")

    def gradient(self, predictions: Array, targets: Array) -> Array:
        """The derivative of each row's loss, in the shape of `predictions`."""
        return jax.grad(lambda raw: self(raw, targets).sum())(predictions)

    def hessian(self, predictions: Array, targets: Array) -> Array:
        """The `(n,)` derivatives of `gradient`, for a loss of one output."""
        ones = jnp.ones_like(predictions)
        return jax.jvp(lambda raw: self.gradient(raw, targets), (predictions,), (ones,))[1]

    def total(self, predictions: Array, targets: Any, weights: Array) -> Array:
        """The loss of all rows together. One whose rows interact defines this, not `formula`.

        `targets` come from `prepare`. A row of weight zero must change nothing.
        """
        return (weights * self.formula(predictions, targets)).sum()

    def prepare(self, targets: Any) -> Any:
        """The targets as `total` takes them. A fit calls this once, so sort them here."""
        return targets

    def derivatives(self, predictions: Array, targets: Any, weights: Array) -> tuple[Array, Array]:
        """The gradient of `total` and its hessian's diagonal, both in the shape of `predictions`.

        The diagonal only guides a search, so a bound serves, or by default Hutchinson's estimate.
        """
        slope = jax.grad(lambda raw: self.total(raw, targets, weights))
        gradients, product = jax.linearize(slope, predictions)
        # Absent rows are not numbered, so that they leave the others' signs as they are.
        is_present = jnp.broadcast_to(weights > 0, predictions.T.shape)
        numbers = jnp.cumsum(is_present).reshape(is_present.shape).T

        def estimate(probe: Array) -> Array:
            signs = jnp.sign(scrambled(numbers, probe, predictions.dtype) - 0.5)
            return signs * product(signs)

        return gradients, jax.vmap(estimate)(jnp.arange(_PROBES)).mean(axis=0)

    def best_constant(self, targets: Array, mean: Callable[[Array], Array]) -> Array | None:
        """The best raw prediction for all `(n,)` targets, of `output_shape`, or None to search.

        `mean` takes an `(n,)` or `(n, K)` array to its weighted mean over the rows.
        """
        return None

    def kinks_at(self, targets: Array) -> Array:
        """Whether each of `(n,)` rows has a gradient that jumps across zero at its target."""
        info = jnp.finfo(targets.dtype)
        nudge = jnp.maximum(jnp.abs(targets) * info.eps, info.tiny**0.5)
        return self._jumps(targets, nudge, 4 * nudge, 0, 1.5)

    def _jumps(self, targets: Array, near: Any, far: Any, least: float, most: float) -> Array:
        """Whether the gradient jumps at each target. A smooth one's rise grows with distance."""
        left, below, above, right = (
            self.gradient(targets + distance, targets) for distance in (-far, -near, near, far)
        )
        jump, rise = above - below, right - left
        return (below <= 0) & (above >= 0) & (rise >= least * jump) & (rise < most * jump)

    def aims_at_targets(self, targets: Array, weights: Array) -> Array:
        """Whether each of `(n,)` rows' losses is least at its target, and not on another scale."""
        if self.is_residual or not self.has_identity_link:
            return jnp.bool(self.is_residual)
        return self._is_least_at(targets, targets, weights)

    def _is_least_at(self, predictions: Array, targets: Any, weights: Array) -> Array:
        nudge = jnp.maximum(jnp.abs(predictions), 1) / 64
        below, above = (self.gradient(predictions + side * nudge, targets) for side in (-1, 1))
        return all_rows((below <= 0) & (above >= 0) | (weights == 0))

    @property
    def is_users(self) -> bool:
        """Whether the formula is the user's, which may hold an array as long as the rows."""
        return not type(self).__module__.startswith("jaxfit.losses.")

    @property
    def takes_weights(self) -> bool:
        """Whether the loss is defined by `total`, so that its rows may interact."""
        return overrides(self, "total")

    @property
    def is_convex(self) -> bool:
        """Whether the loss is known to be convex. If not, a linear fit starts from Huber's."""
        return not self.is_users

    @property
    def holds_tracers(self) -> bool:
        """Whether a transform hides a constant, or something that the formula closes over."""
        return is_traced(self) or type(self._fingerprint) is object

    @property
    def valid_targets(self) -> Any:
        """The `Range` of the targets that a fitter accepts, or a tuple or dict of one for each."""
        return FINITE

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one row's prediction: `()` or `(K,)`."""
        return ()

    @property
    def n_outputs(self) -> int:
        """`K`, the size of `output_shape`."""
        return math.prod(self.output_shape)

    @property
    def shifts_with_targets(self) -> np.ndarray:
        """`(K,)`. Adding one number to these outputs and to the targets changes nothing."""
        return np.full(self.n_outputs, self.is_residual)

    @property
    def rises_with_each_output(self) -> bool:
        """Whether raising a raw output can only raise the predictions."""
        return self.n_outputs == 1

    def one_output(self, raw: Array, targets: Array, index: Array) -> "tuple[Loss, Array, Array]":
        """The problem of moving row `index` of the `(K, n)` predictions, with the others held.

        Returns a loss of one output, with its `(n,)` predictions and targets.
        """
        if not self.output_shape:
            return self, raw[0], targets
        one = _OneOutput(self, raw, index)
        return one._replace(rows_interact=self.rows_interact), raw[index], targets

    @property
    def link(self) -> str:
        """`"identity"`, `"log"`, `"logit"` or `"softmax"`."""
        return "identity"

    @property
    def has_identity_link(self) -> bool:
        """Whether `link` is `"identity"`."""
        return self.link == "identity"

    def apply_link(self, mean: Array) -> Array:
        """From the targets' scale to raw predictions, in the same shape."""
        return LINKS[self.link][0](mean)

    def inverse_link(self, raw: Array) -> Array:
        """From raw `(..., *output_shape)` predictions to those of a model's `predict`."""
        return LINKS[self.link][1](raw)

    @property
    def needs_scale(self) -> bool:
        """Whether the loss is `s**2 * rho(r/s)`, and waits for the residuals' scale `s`."""
        return False

    def with_scale(self, scale: ArrayLike) -> Self:
        """This loss at the residuals' robust scale, if it has a use for one."""
        return self

    @property
    def log_link_variance_power(self) -> ArrayLike:
        return 1.0

    @property
    def point_shape(self) -> tuple[int, ...]:
        """The shape of one row's `point_prediction`."""
        return self.output_shape

    def point_prediction(self, predictions: Data) -> Data:
        """The part of a model's `(..., *output_shape)` predictions that estimates the target.

        It is what an estimator's `predict` returns, such as the mean of a mean and a spread.
        """
        return predictions

    @property
    def output_quantile_levels(self) -> ArrayLike | None:
        """The level that each output is the quantile of, or None if they are no quantiles."""
        return None

    def fold_groups(self, targets: Any) -> Data | None:
        """`(n,)` labels of the rows that cross-validation must keep in one fold, or None."""
        return None

    def fold_strata(self, targets: Any) -> Data | None:
        """`(n,)` values of which every fold should have its share, or None."""
        if is_structure(targets):
            return None
        return targets if targets.ndim == 1 else targets[:, 0]

    @property
    def needs_calibration(self) -> bool:
        """Whether the loss defines `calibration`."""
        return overrides(self, "calibration")

    def calibration(
        self, raw: np.ndarray, targets: np.ndarray, quantile: Callable[[np.ndarray, float], float]
    ) -> np.ndarray:
        """The `(K,)` constants to add to the raw predictions, so that they hold for new rows.

        A quantile or a spread is learned from training residuals, which overfitting shrinks.

        Args:
            raw: `(m, K)` raw predictions for rows that were held out.
            targets: `(m,)` or `(m, K)`, their targets.
            quantile: `quantile(values, level)` is the weighted quantile of `(m,)` values.
        """
        return np.zeros(self.n_outputs)

    @property
    def is_per_column(self) -> bool:
        """Whether each output has a column of the targets to itself."""
        return False

    @property
    def column_loss(self) -> "Loss":
        """The loss of one column of the targets, which is this one unless it `is_per_column`."""
        return self

    def _offsets_by_output(self, offset: Data) -> Data:
        """`(n, K)`. An `(n,)` offset moves the outputs that shift with the targets, or else all."""
        if offset.ndim == 2:
            return offset
        shifts, xp = self.shifts_with_targets, np if isinstance(offset, np.ndarray) else jnp
        return xp.where((shifts | ~shifts.any())[None], offset[:, None], 0)

    def _split_offsets(self, offsets: Data | None) -> tuple[Data | None, Data | None]:
        """Of `(n, K)` offsets, the part that amounts to a shift of the targets, and the rest."""
        shifts = self.shifts_with_targets
        if offsets is None or not shifts.any():
            return None, offsets
        if self.is_per_column:
            return offsets, None
        shift = offsets[:, shifts.argmax()]
        with np.errstate(invalid="ignore"):
            return shift, offsets - self._offsets_by_output(shift) if self.output_shape else None

    def _given(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self._constants if vars(self)[name] is not None}

    def _for_fit(self, targets: Any) -> Self:
        """With checked constants of the working dtype, so that new ones compile nothing."""
        given = self._given().items()
        return self._replace(**{k: as_scalar(v, k, self._constants[k]) for k, v in given})

    def is_valid(self) -> Array:
        """Whether the constants, which may be traced, can be fitted with."""
        checks = [jnp.all(self._constants[k].holds(v)) for k, v in self._given().items()]
        return jnp.all(jnp.array(checks, bool))


class _OneOutput(Loss):
    """A loss of several outputs, as a function of one of them."""

    whole: Loss
    raw: Array
    """`(K, n)`."""
    index: Array

    @property
    def is_users(self) -> bool:
        return self.whole.is_users

    def formula(self, predictions: Array, targets: Array) -> Array:
        return self.whole.formula(self._among_others(predictions), targets)

    def gradient(self, predictions: Array, targets: Array) -> Array:
        if not overrides(self.whole, "gradient"):
            return super().gradient(predictions, targets)
        return self.whole.gradient(self._among_others(predictions), targets)[:, self.index]

    @property
    def takes_weights(self) -> bool:
        return self.whole.takes_weights

    def total(self, predictions: Array, targets: Any, weights: Array) -> Array:
        return self.whole.total(self._among_others(predictions), targets, weights)

    def derivatives(self, predictions: Array, targets: Any, weights: Array) -> tuple[Array, Array]:
        first, second = self.whole.derivatives(self._among_others(predictions), targets, weights)
        return first[:, self.index], second[:, self.index]

    def _matches(self, rows: tuple[int, ...], targets: tuple[int, ...]) -> bool:
        return self.whole._matches(rows, targets)

    def _among_others(self, predictions: Array) -> Array:
        chosen = jnp.arange(len(self.raw))[:, None] == self.index
        return jnp.where(chosen, predictions[None], self.raw).T


def overrides(loss: Loss, member: str) -> bool:
    """Whether `loss` has another `member` than the base class gives it."""
    return getattr(type(loss), member) is not getattr(Loss, member)
