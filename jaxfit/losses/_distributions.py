"""`Distribution`: the negative log-likelihood of a family, whose targets may be censored.

The built-in families are in `_families.py`, and `_UsersFamily` below gives the user's own the same
form. A fit holds the pair `(lower, upper)` as one `(n, 2)` array, which it can centre like any `y`.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._data import checks
from jaxfit._data.checks import FINITE, POSITIVE_FINITE, Range
from jaxfit._data.precision import Data, combine_in_jax, float_dtype, loses_digits
from jaxfit._data.rows import on_host
from jaxfit._data.targets import is_structure, is_vector
from jaxfit._parallel.devices import eagerly, is_hidden
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced, static
from jaxfit._status import describe
from jaxfit.losses._base import LINKS, Loss, LossTargets, Mean, WeightedQuantile, on_host_for_scipy
from jaxfit.losses._families import FAMILIES, Family, OfLocationScale, only_where
from jaxfit.losses._functions import PROBABILITY
from jaxfit.losses._likelihoods import StudentT
from jaxfit.losses._special import Tails

PARAMETER_RANGES = {"identity": FINITE, "log": POSITIVE_FINITE, "logit": PROBABILITY}
"""The links that a parameter may have, and the values that it can then take."""
_RELATIVE_FLOOR = 8
"""In units of rounding: the least relative noise of a family without a location."""


class Distribution(Loss):
    """The negative log-likelihood of a family of distributions, with an output for each parameter.

    A model's `predict` gives the `(n, K)` parameters, and its `predict_distribution` the whole
    distributions. An `(n,)` offset moves the first parameter alone, on the scale of its link.

    Targets are `(n,)`, or the tuple `(lower, upper)` for censored ones, which says that
    `lower <= y <= upper`. Equal limits are an exact value, and a limit may be infinite.

    Args:
        family: `"normal"`, `"student_t"`, `"lognormal"`, `"gamma"`, `"negative_binomial"`,
            `"weibull"` or `"beta"`. Or a JAX function that takes each parameter by name, with shape
            `(n,)`, and returns an object with `log_prob`, such as a distribution of numpyro or
            distrax. For censored targets the object needs `log_cdf` or `cdf` too. If it has an
            `event_shape`, the targets are `(n, *event_shape)`.
        links: for a function, each parameter's name with its link, `"identity"`, `"log"` or
            `"logit"`, in the order of the outputs. For example, `{"loc": "identity", "scale":
            "log"}`.
        start: for a function, a first guess at some of the parameters, by name. The others start
            from a raw value of zero.
        df: the degrees of freedom of `"student_t"`. None means 4.
    """

    family: Any = static()
    links: Any = static(default=None)
    _: dataclasses.KW_ONLY
    start: Mapping[str, ArrayLike] | None = None
    df: ArrayLike | None = None
    _floor: ArrayLike = dataclasses.field(default=0.0, init=False)
    """As `LocationScale._floor`, for a family with a location."""
    # What a user's family says of itself. They are fields, since a model file lacks the function.
    _event_shape: tuple[int, ...] = dataclasses.field(
        default=(), init=False, metadata={"static": True}
    )
    _is_discrete: bool = dataclasses.field(default=False, init=False, metadata={"static": True})
    _constants: ClassVar[dict[str, Range]] = {"df": POSITIVE_FINITE}
    is_likelihood: ClassVar[bool] = True
    outputs_interact = True

    def __post_init__(self) -> None:
        if self.family == "student_t":
            vars(self)["df"] = (StudentT() if self.df is None else StudentT(self.df)).df
        elif self.df is not None:
            raise ValueError(f"df belongs to the family 'student_t', not to {self.family!r}.")
        if callable(self.family):
            vars(self)["links"] = _read_links(self.links)
            vars(self)["start"] = _read_start(self.start, dict(self.links))
            vars(self).update(_UsersFamily(self).facts())
        elif not (isinstance(self.family, str) and self.family in FAMILIES):
            raise ValueError(
                f"family must be one of {list(FAMILIES)}, or a function from the parameters to an "
                f"object with log_prob, not {self.family!r}."
            )
        elif self.links is not None or self.start is not None:
            raise ValueError(
                f"The family {self.family!r} has the links {dict(self._family.links)}, and finds "
                "its own start. To choose those, pass a function as the family."
            )

    def __repr__(self) -> str:
        if self.df is not None:
            return describe("Distribution", family=self.family, df=self.df)
        return f"Distribution({getattr(self.family, '__name__', None) or repr(self.family)})"

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the parameters, in the order of the outputs."""
        return tuple(name for name, _ in self._family.links)

    def formula(self, predictions: Array, targets: LossTargets) -> Array:
        family, raw = self._family, self._by_parameter(predictions)
        values = [jnp.asarray(y, raw.dtype) for y in self._limits(targets) or [targets]]
        if not self._event_shape:
            _, *values = jnp.broadcast_arrays(raw[..., 0], *values)
            raw = jnp.broadcast_to(raw, (*values[0].shape, self.n_outputs))
        losses = -(family.log_density if len(values) == 1 else family.log_probability)(raw, *values)
        if self.is_users:
            # A gradient can stay finite where a row is impossible. A search turns back at NaN.
            return losses + jnp.where(jnp.isfinite(losses), 0, jnp.nan) * raw[..., 0]
        # Rows that are fitted exactly would otherwise drive their spread to zero.
        floor = self._floor if self._has_location else _RELATIVE_FLOOR * jnp.finfo(raw.dtype).eps
        return losses + jnp.square(floor * jnp.exp(-family.spread_power * raw[..., 1])) / 2

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (len(self.parameters),) if len(self.parameters) > 1 else ()

    @property
    def link(self) -> str:
        # A user's first parameter need not be on the scale of the targets.
        return "identity" if self.is_users else self._family.links[0][1]

    def inverse_link(self, raw: Array) -> Array:
        columns = zip(
            self._family.links, jnp.unstack(self._by_parameter(raw), axis=-1), strict=True
        )
        values = [LINKS[link][1](column) for (_, link), column in columns]
        return jnp.stack(values, axis=-1).reshape(raw.shape)

    @property
    def valid_targets(self) -> Range:
        return FINITE if self._event_shape else self._family.valid_targets

    @property
    def shifts_with_targets(self) -> np.ndarray:
        return (np.arange(self.n_outputs) == 0) & self._has_location

    @property
    def is_users(self) -> bool:
        return callable(self.family) or super().is_users

    @property
    def predicts_mean(self) -> bool:  # type: ignore[override]
        return self.family == "normal"

    def with_scale(self, scale: ArrayLike) -> Self:
        if not isinstance(family := self._family, OfLocationScale):
            return self
        return self._replace(_floor=family.loss.with_scale(scale)._floor)

    def starting_constant(self, targets: LossTargets, mean: Mean) -> Array | None:
        if callable(self.family):
            return self._raw_start() if self.start else None
        if (limits := self._limits(targets)) is None:
            return jnp.stack(self._family.moment_estimates(targets, mean))
        # A row whose limits exclude nothing has no value to speak of.
        (low, high), points = self._family.support, jnp.asarray(self._as_points(targets))
        counts = ((limits[0] > low) | (limits[1] < high)).astype(points.dtype)

        def mean_of_others(values: Array) -> Array:
            return mean(jnp.where(counts > 0, values, 0)) / mean(counts)

        return jnp.stack(self._family.moment_estimates(points, mean_of_others))

    def point_prediction(self, predictions: Data) -> Data:
        if not callable(self.family):
            return predictions[..., 0]
        means = _users_means(self, predictions.reshape(-1, self.n_outputs))
        rows = predictions.shape[: predictions.ndim - len(self.output_shape)]
        means = means.reshape(rows + self._event_shape)
        return (
            np.asarray(means, predictions.dtype) if isinstance(predictions, np.ndarray) else means
        )

    @property
    def point_shape(self) -> tuple[int, ...]:
        return self._event_shape

    @property
    def log_link_variance_power(self) -> float:
        return 1.0 if self._family.is_discrete else 2.0

    def fold_strata(self, targets: LossTargets) -> Data | None:
        return super().fold_strata(self._as_points(targets))

    def calibration(
        self, raw: np.ndarray, targets: np.ndarray, quantile: WeightedQuantile
    ) -> np.ndarray:
        # The spread is rescaled until 90% of the rows have their CDF between 0.05 and 0.95. A count
        # or a censored row has a range of such values, from which it draws one.
        family, raw = self._family, raw.astype(np.float64)
        lower, upper = self._limits(targets) or (targets, targets)
        draws = np.random.default_rng(0).random(len(raw))

        def excess(log_width: float) -> float:
            cdf = family.frozen(raw + np.array([[0, log_width / family.spread_power]])).cdf
            with np.errstate(over="ignore"):
                levels = (1 - draws) * cdf(lower - int(family.is_discrete)) + draws * cdf(upper)
            return quantile(np.abs(2 * levels - 1), 0.9) - 0.9

        return np.array([0, _nearest_root(excess) / family.spread_power])

    def predictive_distribution(self, raw: Data) -> Any:
        if not callable(self.family):
            return self._family.frozen(on_host_for_scipy(raw))
        return _UsersFamily(self).at(self._by_parameter(jnp.asarray(raw)))

    def survival_curves(self, raw: Data, times: Data) -> Data:
        if not callable(self.family):
            return super().survival_curves(raw, times)
        return _users_survival(self, raw, times.astype(float_dtype()))

    # The rest is private to jaxfit.

    @property
    def _family(self) -> Family:
        return _UsersFamily(self) if callable(self.family) else FAMILIES[self.family](self.df)

    @property
    def _has_location(self) -> bool:
        return isinstance(self._family, OfLocationScale)

    @property
    def _parametrisation(self) -> object:
        return self.links if callable(self.family) else self.family

    @property
    def _spread_chances(self) -> np.ndarray:
        return np.full(self.n_outputs, 0.5) if callable(self.family) else np.array([0.0, 1.0])

    @property
    def _takes_limits(self) -> bool:
        return not self._event_shape

    def _by_parameter(self, raw: Array) -> Array:
        """Raw predictions with a last axis for the parameters, even if there is only one."""
        return raw if self.output_shape else raw[..., None]

    def _raw_start(self) -> Array:
        """The raw prediction at which the parameters of a user's family are those of `start`."""
        given, dtype = self.start or {}, float_dtype()
        raw = [
            LINKS[link][0](jnp.asarray(given[name], dtype))
            if name in given
            else jnp.zeros((), dtype)
            for name, link in self.links
        ]
        return jnp.stack(raw).reshape(self.output_shape)

    def _limits(self, targets: LossTargets) -> tuple[Any, Any] | None:
        """The lower and the upper limits, or None if the targets are exact."""
        if is_structure(targets):
            return targets[0], targets[1]
        return None if self._event_shape or targets.ndim < 2 else (targets[:, 0], targets[:, 1])

    def _as_points(self, targets: LossTargets) -> Data:
        limits = self._limits(targets)
        return targets if limits is None else self._family.points(*limits)

    def _offsets_by_output(self, offset: Data) -> Data:
        if offset.ndim == 2:
            return offset
        xp = np if isinstance(offset, np.ndarray) else jnp
        return xp.where((np.arange(self.n_outputs) == 0)[None], offset[:, None], 0)

    def _shapes_match(self, rows: tuple[int, ...], targets: tuple[int, ...]) -> bool:
        return not rows or targets in ((), rows, rows + (self._event_shape or (2,)))

    def _require_form(self, targets: LossTargets) -> None:
        if is_structure(targets):
            is_pair = isinstance(targets, tuple) and len(targets) == 2
            if self._event_shape or not (is_pair and all(map(is_vector, targets))):
                pair = "" if self._event_shape else ", or the tuple (lower, upper) of (n,) limits"
                raise TypeError(f"{self!r} needs y as one array{pair}.")
        elif targets.shape[1:] != self._event_shape:
            raise ValueError(
                f"Each row of y has the shape {targets.shape[1:]}, but one value of {self!r} has "
                f"the shape {self._event_shape}. Pass censored values as the tuple (lower, upper). "
                "For several targets together, the family needs their shape as its event_shape."
            )

    def _for_fit(self, targets: LossTargets) -> Self:
        if callable(self.family) and is_structure(targets):
            _UsersFamily(self).require_smooth_tails(len(targets[0]))
        # An uncensored normal or t has a tree for each parameter. Joint steps would neglect the
        # location of the noisy rows.
        is_apart = self._has_location and self._limits(targets) is None
        return super()._for_fit(targets)._replace(outputs_interact=not is_apart)

    def _read_targets(self, targets: LossTargets, weights: Data) -> LossTargets:
        if is_structure(targets):
            targets = (jnp if combine_in_jax(*targets) else np).stack(targets, axis=1)
        if not (is_traced((targets, weights)) or self.holds_tracers):
            self._require_support(targets, weights)
        return targets

    @eagerly
    def _require_support(self, targets: Data, weights: Data) -> None:
        """Refuse the first row of positive weight that the family cannot give, and say why."""

        def require(holds: Data, fault: str) -> None:
            is_bad = ~holds.reshape(len(holds), -1).all(axis=1) & (weights > 0)
            if is_bad.any():
                row = checks.first_place(is_bad)
                raise ValueError(f"y{row} is {checks.entry(targets, row).tolist()}, {fault}")

        allowed = self.valid_targets
        rule = f"but the values of {self!r} must be {allowed.words}."
        if (limits := self._limits(targets)) is None:
            require(targets == targets, "which is missing. Drop such rows, or give them weight 0.")
        else:
            require(targets == targets, "and a limit is missing. An open end is inf or -inf.")
            require(
                limits[0] <= limits[1],
                "whose lower limit is above its upper one. If y is (time, event), pass "
                "(time, np.where(event, time, np.inf)).",
            )
        require(allowed.holds(targets), rule)
        if loses_digits(targets) and not is_hidden(targets):
            with np.errstate(over="ignore"):
                rounded = targets.astype(float_dtype())
            require(allowed.holds(rounded), f"which float32 rounds off, {rule} Use jax_enable_x64.")
        if callable(self.family):
            require(
                on_host(_is_possible(self, targets)),
                f"which has no finite log probability under {self!r} at its starting parameters. "
                "If it does lie in the family's support, pass a start= that is nearer to it.",
            )

    def _weighted_calibration(
        self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        if not callable(self.family):
            return super()._weighted_calibration(raw, targets, weights)
        # Nothing says which of a user's parameters is a spread, so all are moved to the maximum of
        # the held-out likelihood. Each is measured in units of its own information.
        from scipy.optimize import minimize

        shares = weights / weights.sum(dtype=np.float64)

        def evaluate(shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            moved = (raw + shift[None]).astype(raw.dtype).reshape(len(raw), *self.output_shape)
            values, gradients = _values_and_gradients(self, moved, targets)
            return np.asarray(values, float), np.asarray(gradients, float).reshape(raw.shape)

        before, gradients = evaluate(origin := np.zeros(self.n_outputs))
        if not np.isfinite(sizes := np.sqrt(shares @ gradients**2)).all():
            return origin
        units = 1 / np.where(sizes > 0, sizes, np.inf)

        def rise(steps: np.ndarray) -> tuple[float, np.ndarray]:
            values, gradients = evaluate(steps * units)
            if not (np.isfinite(values).all() and np.isfinite(gradients).all()):
                return np.finfo(np.float32).max.item(), origin
            return shares @ (values - before), shares @ gradients * units

        return minimize(rise, origin, jac=True, method="BFGS", options={"gtol": 1e-4}).x * units


def _nearest_root(falling: Callable[[float], float]) -> float:
    """The root of a falling function that is nearest to 0, or else where it comes closest to one.

    It is looked for in steps of 0.1 up to 6, and placed between two steps by a straight line.
    """
    values = [falling(0.0)]
    step = math.copysign(0.1, values[0])
    for i in range(1, 61):
        values.append(falling(i * step))
        if values[-1] * step < 0:
            return step * (i - values[-1] / (values[-1] - values[-2]))
    return step * int(np.nanargmin(np.abs(values)))


def _read_links(links: Any) -> tuple[tuple[str, str], ...]:
    """The `links` of a user's family as pairs, which are hashable as a static field must be."""
    pairs = tuple(links.items()) if hasattr(links, "items") else links
    if not (pairs and isinstance(pairs, tuple) and all(np.shape(p) == (2,) for p in pairs)):
        raise TypeError(
            "links must be a dict from the name of each of the family's parameters to its link, "
            f"such as {{'loc': 'identity', 'scale': 'log'}}, not {links!r}."
        )
    for name, link in pairs:
        if link not in PARAMETER_RANGES:
            raise ValueError(
                f"The link of {name!r} must be one of {list(PARAMETER_RANGES)}, not {link!r}. For "
                "any other, choose 'identity' and transform the parameter in the function."
            )
    return pairs


def _read_start(start: Any, links: dict[str, str]) -> dict[str, Any] | None:
    if start is None:
        return None
    if not hasattr(start, "items") or set(start) - set(links) or any(map(np.ndim, start.values())):
        raise ValueError(f"start must be a dict of numbers for some of {list(links)}, not {start}.")
    for name, value in start.items():
        checks.require(value, f"start[{name!r}]", PARAMETER_RANGES[links[name]])
    return {name: value if is_traced(value) else float(value) for name, value in start.items()}


class _UsersFamily(Family):
    """The family of a `Distribution` that was given a function."""

    def __init__(self, loss: Distribution) -> None:
        self._loss, self.links, self.is_discrete = loss, loss.links, loss._is_discrete
        self.words = "whole numbers" if self.is_discrete else "finite"

    def at(self, raw: Array) -> Any:
        """The user's object for the `(n, K)` raw parameters."""
        return self._loss.family(
            **{name: LINKS[link][1](raw[..., k]) for k, (name, link) in enumerate(self.links)}
        )

    def facts(self) -> dict[str, Any]:
        """The `_event_shape` and `_is_discrete` of the family, from tracing it on one row."""
        found: dict[str, Any] = {}

        def inspect(raw: Array) -> None:
            try:
                made = self.at(raw)
            except TypeError as error:
                error.add_note(f"The family is called with the names in links: {dict(self.links)}.")
                raise
            if not hasattr(made, "log_prob"):
                raise TypeError(
                    f"The family must return an object with log_prob, not a {type(made).__name__}. "
                    "For a function that returns the loss itself, use losses.Custom."
                )
            if len(batch := getattr(made, "batch_shape", (1,))) != 1:
                raise self._shape_error((1,), tuple(batch))
            found["_event_shape"] = tuple(map(int, getattr(made, "event_shape", ())))
            found["_is_discrete"] = bool(getattr(made, "is_discrete", False))

        jax.eval_shape(inspect, jax.ShapeDtypeStruct((1, len(self.links)), float_dtype()))
        return found

    def log_density(self, raw: Array, y: Array) -> Array:
        # The middle of two counts may be no count.
        made, y = self.at(raw), jnp.floor(y) if self.is_discrete else y
        with warnings.catch_warnings():
            # A fit probes the loss with targets of its own, of which numpyro would warn.
            warnings.filterwarnings("ignore", "Out-of-support values")
            values = made.log_prob(y)
        if raw.ndim > 1 and values.shape != raw.shape[:-1]:
            raise self._shape_error(raw.shape[:-1], values.shape)
        support = getattr(made, "support", None)
        return jnp.where(support(y), values, -jnp.inf) if callable(support) else values

    def log_tails(self, raw: Array, y: Array) -> Tails:
        def log_cdf(raw: Array) -> Array:
            made = self.at(raw)
            if (logarithm := _call_if_defined(made, "log_cdf", y)) is not None:
                return logarithm
            if (value := _call_if_defined(made, "cdf", y)) is None:
                raise TypeError(
                    f"Censored targets and survival curves need a CDF, but the object of "
                    f"{self._loss!r} has neither log_cdf nor cdf."
                )
            return jnp.log(value)

        def log_survival(raw: Array) -> Array:
            value = _call_if_defined(self.at(raw), "log_survival_function", y)
            return jnp.log(-jnp.expm1(log_cdf(raw))) if value is None else value

        support = getattr(self.at(raw), "support", None)
        is_below = y < getattr(support, "lower_bound", -jnp.inf)
        is_above = y > getattr(support, "upper_bound", jnp.inf)

        def guarded(log_tail: Callable[[Array], Array], is_none: Array, is_all: Array) -> Array:
            # The user's formula may not hold outside the support, and may give no finite
            # derivatives at a probability near 0, or at 1.
            fixed = jnp.select([is_none, is_all], [-jnp.inf, 0], lax.stop_gradient(log_tail(raw)))
            least = math.log(jnp.finfo(raw.dtype).tiny)
            is_smooth = (fixed > least / 4) & (fixed < 0)
            return jnp.where(
                is_smooth,
                log_tail(only_where(is_smooth, raw)),
                jnp.where(fixed == -jnp.inf, least, fixed),
            )

        return guarded(log_cdf, is_below, is_above), guarded(log_survival, is_above, is_below)

    def require_smooth_tails(self, n_rows: int) -> None:
        """Refuse a CDF that JAX cannot differentiate twice in the parameters."""

        def total(raw: Array, y: Array) -> Array:
            return jnp.add(*self.log_tails(raw, y)).sum()

        def curvature(raw: Array, y: Array) -> object:
            return jax.jvp(lambda raw: jax.grad(total)(raw, y), (raw,), (raw,))

        shapes = (n_rows, len(self.links)), (n_rows,)
        arguments = [jax.ShapeDtypeStruct(shape, float_dtype()) for shape in shapes]
        jax.eval_shape(total, *arguments)
        try:
            jax.eval_shape(curvature, *arguments)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise TypeError(
                f"Censored targets need second derivatives of the CDF of {self._loss!r}, which JAX "
                "lacks, as it does in the shapes of a gamma, a beta or a negative binomial. Use "
                "the built-in family of that name, or hold the shape fixed."
            ) from error

    def _shape_error(self, rows: tuple[int, ...], found: tuple[int, ...]) -> ValueError:
        return ValueError(
            f"The family of {self._loss!r} must give one distribution for each row, but for "
            f"parameters of shape {rows} it gives the shape {found}. Use the parameters "
            "elementwise. For several targets, stack along the last axis and make that axis the "
            "event, as numpyro's to_event(1) and distrax's Independent do."
        )


def _call_if_defined(made: object, method: str, *arguments: Array) -> Any:
    """What a method or an attribute of the user's object gives, or None if it has no such one."""
    try:
        member = getattr(made, method, None)
        return member(*arguments) if callable(member) else member
    except NotImplementedError:
        return None


@program()
def _is_possible(loss: Distribution, targets: Data) -> Array:
    """`(n,)`: whether each row has a finite loss at the starting parameters."""
    raw = jnp.broadcast_to(loss._raw_start(), (len(targets), *loss.output_shape))
    return jnp.isfinite(loss.formula(raw, targets))


@program()
def _values_and_gradients(loss: Distribution, raw: Data, targets: Data) -> tuple[Array, Array]:
    return loss(raw, targets), loss.gradient(jnp.asarray(raw), targets)


@program()
def _users_means(loss: Distribution, parameters: Data) -> Array:
    """The means of a user's family at the `(n, K)` parameters."""
    made = loss.family(**dict(zip(loss.parameters, parameters.T, strict=True)))
    if (means := _call_if_defined(made, "mean")) is None:
        raise TypeError(
            f"The object of {loss!r} has no mean to give as a prediction. Use "
            "predict_distribution, or the model's predict for the parameters."
        )
    return means


@program()
def _users_survival(loss: Distribution, raw: Data, times: Data) -> Array:
    def at(time: Array) -> Array:
        parameters = loss._by_parameter(jnp.asarray(raw))
        return jnp.exp(loss._family.log_tails(parameters, jnp.full(len(raw), time))[1])

    return jax.vmap(at, out_axes=1)(jnp.asarray(times))
