"""`train_huber`: one straight line, fitted by gradient descent on the Huber loss.

There are two loops. `_descend_plainly` is the textbook method, in the units of the data.
`_descend_standardised` runs when the caller leaves a number out, and does not depend on units.
Throughout, `psi = clip(residual, -delta, delta)` is the derivative of a row's loss.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxfit import losses
from jaxfit._data import checks
from jaxfit._data.arrays import as_numbers, as_scalar, as_vector, like
from jaxfit._data.dataset import holding_own_rows, own_rows
from jaxfit._data.frames import as_fitted_table
from jaxfit._data.precision import (
    Data,
    FloatPair,
    as_float_pair,
    copy_if_numpy,
    float_dtype,
    has_lost_digits,
    narrow,
)
from jaxfit._data.rows import padded_size
from jaxfit._descent.descend import (
    NOISE_ULPS,
    StoppingRule,
    as_stopping_rule,
    first_that_holds,
    is_stationary,
    iterate,
    minimise,
    nan_unless,
)
from jaxfit._kernels import NORMAL_MAD, by_platform, select_median
from jaxfit._kernels.reference.quantiles import select_median as median_from_sums
from jaxfit._model import Model, at_own_precision
from jaxfit._numerics import norm
from jaxfit._parallel.devices import crosses_whole, is_hidden
from jaxfit._parallel.hosts import local_row_numbers, local_span, require_agreement
from jaxfit._parallel.mesh import as_mesh, outside_mesh, place_rows, released, retyped, typed_mesh
from jaxfit._parallel.programs import in_standard_modes, program
from jaxfit._parallel.pytree import Pytree, is_tracing, static
from jaxfit._status import Status, describe, is_converged, warn_on_failure

_Pair = tuple[Array, Array]

_HUBER_K = 1.345
"""The default `delta` in standard deviations of the noise: 95% efficient if that is normal."""
_DEFAULT_ITERS = 10_000
_STANDARDISED_ADVICE = {
    Status.MAX_STEPS: (
        "The fit ran out of steps before it converged. Allow more steps with iters, or leave out "
        "learn_rate and delta: a delta far below the noise makes the steps short."
    ),
    Status.DIVERGED: (
        "The fit diverged: its steps overflow instead of settling. Leave out learn_rate, or keep "
        "it below 2. If it was left out, the floats cannot hold the line: rescale x or y."
    ),
}


class Line(Model):
    """`slope * x + intercept`, as returned by `train_huber`. An immutable pytree.

    Attributes:
        slope, intercept: scalars, in the units of `x` and `y`.
        status: why training stopped, as the integer of a `Status`.
        n_steps: the number of steps taken.
        path: None, or with `path=True` the pair `(slopes, intercepts)`, each `(iters + 1,)`.
            Entry `i` is the line after `i` steps, and NaN past `n_steps`.
        delta: the Huber threshold that was given or chosen, in the units of `y`.
    """

    slope: Array
    intercept: Array
    status: Array
    n_steps: Array
    path: _Pair | None
    delta: Array
    _x_centre: Array | None = None
    _y_at_centre: Array | None = None
    """A standardised fit predicts from this point on the line, in the middle of the data. Far from
    zero, `slope * x` and `intercept` would cancel and lose their digits."""

    @property
    def converged(self) -> Array:
        """Whether the line is the minimum, to within `tol` or as closely as the floats allow."""
        return is_converged(self.status)

    @property
    def params(self) -> _Pair:
        """The trainable floats, `(slope, intercept)`."""
        return self.slope, self.intercept

    @at_own_precision
    def with_params(self, params: Iterable[ArrayLike]) -> Self:
        """This result with another `(slope, intercept)`."""
        slope, intercept = like(tuple(params), self.params)
        line = self._replace(slope=slope, intercept=intercept)
        if self._x_centre is None or self._y_at_centre is None:
            return line
        rise = (slope - self.slope) * self._x_centre + (intercept - self.intercept)
        return line._replace(_y_at_centre=self._y_at_centre + rise)

    @at_own_precision
    def predict(self, x: ArrayLike) -> Array:
        """The line's height at `x`: `(n,)` for `(n,)` or `(n, 1)`, and a scalar for a scalar."""
        self._require_one_fit()
        values = as_numbers(x, "x")
        column = as_fitted_table(values if values.ndim else values[None], 1, None)
        if self._x_centre is None or self._y_at_centre is None:
            return self.slope * narrow(column).reshape(values.shape[:1]) + self.intercept
        centred = as_float_pair(copy_if_numpy(column)).minus(self._x_centre)
        return self.slope * centred.reshape(values.shape[:1]) + self._y_at_centre

    def __repr__(self) -> str:
        values = {"slope": self.slope, "intercept": self.intercept, "n_steps": self.n_steps}
        return describe("Line", self.status, **values)

    @property
    def _dtype(self) -> np.dtype:
        return self.slope.dtype


@in_standard_modes
def train_huber(
    x: ArrayLike,
    y: ArrayLike,
    delta: ArrayLike | None = None,
    learn_rate: ArrayLike | None = None,
    iters: ArrayLike | None = None,
    *,
    tol: ArrayLike = 1e-8,
    path: bool = False,
    mesh: Mesh | None = None,
) -> Line:
    """Fit a line by gradient descent on the mean Huber loss.

    `train_huber(x, y)` works in any units: it standardises the data, takes `delta` from the noise,
    and gives the line in the units of `x` and `y`. That is the line of `fit_linear(x, y)`, and of
    statsmodels' `RLM`. The same is done whenever `delta`, `learn_rate` or `iters` is left out.

    With all three it is plain gradient descent on the data as it is. It starts from slope and
    intercept 0. Each step moves by `-learn_rate` times the gradient, and then stops if that
    gradient's Euclidean norm is below `tol`. Units then matter: with `x` centred and scaled to a
    standard deviation of 1, a `learn_rate` of 1 is stable and quick.

    Works under `jit`, `vmap` and `grad`. Derivatives with respect to `x`, `y` and `delta` are
    those of the minimum itself, and NaN if it was not reached.

    Args:
        x, y: shape `(n,)` or `(n, 1)`.
        delta: the residual, in the units of `y`, beyond which a row's gradient stops growing.
            None means 1.345 times the noise's scale, `median(|residuals|) / 0.6745`.
        learn_rate: the step size. On standardised data anything below 2 is stable, and None
            means 1.
        iters: the most steps to take. None means 10,000.
        tol: the gradient norm below which to stop. On standardised data it is relative to the
            mean size of the rows' gradients.
        path: whether to record every step's line, which needs a concrete `iters`.
        mesh: split the rows over the devices of this `jax.sharding.Mesh`, as in `fit_linear`.

    Raises:
        TypeError, ValueError: for input that cannot be fitted. Under a transform, bad values
            give `Status.INVALID_INPUT` and a NaN line instead.

    Warns:
        ConvergenceWarning: if the minimum was not reached. Under a transform, read `.status`.
    """
    standardises = delta is None or learn_rate is None or iters is None
    devices, arguments = as_mesh(mesh, x, "x"), (x, y, delta, learn_rate, iters, tol)
    callers_mesh = None if devices is None else typed_mesh(arguments)
    with outside_mesh(devices), holding_own_rows(devices, x, arguments):
        if devices is not None:
            x, y, delta, learn_rate, iters, tol = retyped(arguments, devices.abstract_mesh)
        x, y = _checked_rows(x, y)
        options = _checked_options(delta, learn_rate, iters, tol, path)
        require_agreement(devices, x, **options._asdict(), standardises=standardises)
        # Only the standardised descent centres `y`, and so can use digits that float32 lacks.
        targets = as_float_pair(y if standardises else y.astype(float_dtype()))
        rows = _LineRows(x=as_float_pair(x), y=targets, weights=None)
        if devices is not None:
            placed, row_numbers = jax.tree.map(
                lambda values: place_rows(values, devices), (rows, local_row_numbers(len(x)))
            )
            _, n_rows = local_span(len(x))
            line = _train_on_mesh(placed, row_numbers, n_rows, options, standardises, devices)
            line = released(line)
        elif is_tracing() or is_hidden((rows, options)) or crosses_whole(x):
            line = _train(rows, options, standardises)
        else:
            line = _train_padded(jax.tree.map(_padded, rows), len(x), options, standardises)
    warn_on_failure(line.status, "train_huber", _STANDARDISED_ADVICE if standardises else None)
    return retyped(line, callers_mesh)


def _checked_rows(x: ArrayLike, y: ArrayLike) -> tuple[Data, Data]:
    x, y = own_rows({"x": x, "y": y}, None)
    x = as_vector(x, "x")
    y = as_vector(y, "y", ("x", x))
    checks.require_rows(x, "x")
    for name, values in ("x", x), ("y", y):
        checks.require(values, name, checks.FINITE)
        checks.require_representable(values, name)
    return x, y


class _LineOptions(NamedTuple):
    delta: Data | None
    """None if it is to be taken from the residuals."""
    learn_rate: Data
    stop: StoppingRule


def _checked_options(
    delta: ArrayLike | None,
    learn_rate: ArrayLike | None,
    iters: ArrayLike | None,
    tol: ArrayLike,
    path: bool,
) -> _LineOptions:
    learn_rate = 1.0 if learn_rate is None else learn_rate
    iters = _DEFAULT_ITERS if iters is None else iters
    return _LineOptions(
        delta=None if delta is None else as_scalar(delta, "delta", checks.POSITIVE),
        learn_rate=as_scalar(learn_rate, "learn_rate", checks.POSITIVE_FINITE),
        stop=as_stopping_rule(iters, "iters", tol, path, n_params=2),
    )


class _LineRows(Pytree):
    """The `n` rows, and reductions over them that skip those that are only padding."""

    x: FloatPair
    y: FloatPair
    weights: Array | None
    """`(n,)`: equal weights that sum to 1, and 0 for padding. None if there is no padding."""
    is_sharded: bool = static(default=False)

    def mean(self, values: Array) -> Array:
        return values.mean() if self.weights is None else (self.weights * values).sum()

    def root_mean_square(self, values: Array) -> Array:
        return norm(values * (1 / len(values) if self.weights is None else self.weights) ** 0.5)

    def mean_abs_psi(self, residuals: Array, delta: Data) -> Array:
        return self.mean(jnp.minimum(jnp.abs(residuals), delta))

    def median(self, values: Array) -> Array:
        if self.weights is None:
            return select_median(values, jnp.ones_like(values))
        counts = (self.weights > 0).astype(values.dtype)
        # XLA can share out plain sums, but would gather all the rows for a native kernel.
        return (
            median_from_sums(values, counts)[0]
            if self.is_sharded
            else select_median(values, counts)
        )

    def less_median(self, values: FloatPair) -> tuple[Array, Array, Array]:
        """The values less their median, and that median as a float and its small remainder."""
        centre = lax.stop_gradient(self.median(values.high))
        centred, remainder = values.minus(centre), jnp.zeros_like(centre)
        if values.low is not None:
            remainder = lax.stop_gradient(self.median(centred))
            centred -= remainder
        if self.weights is not None:
            centred = jnp.where(self.weights > 0, centred, 0)
        return centred, centre, remainder


def _padded(values: Data) -> np.ndarray:
    """Repeat the last value, which changes no extreme, up to a size that other calls share."""
    return np.pad(np.asarray(values), (0, padded_size(len(values)) - len(values)), "edge")


@program("standardises")
def _train_padded(rows: _LineRows, n_rows: int, options: _LineOptions, standardises: bool) -> Line:
    """`_train` on the first `n_rows` rows."""
    y = rows.y.high
    weights = (jnp.arange(len(y)) < n_rows).astype(y.dtype) / n_rows
    return _train(rows._replace(weights=weights), options, standardises)


@program("standardises", "mesh")
def _train_on_mesh(
    rows: _LineRows,
    row_numbers: Array | None,
    n_rows: int,
    options: _LineOptions,
    standardises: bool,
    mesh: Mesh,
) -> Line:
    """`_train` on padded rows. Each reduction is a sum or a maximum, which XLA splits by itself.

    The padding follows the first `n_rows`, unless each process holds its own rows. It is then
    wherever `row_numbers` is 0.
    """
    y = rows.y.high
    is_present = jnp.arange(len(y)) < n_rows if row_numbers is None else row_numbers > 0
    rows = rows._replace(weights=is_present.astype(y.dtype) / n_rows, is_sharded=True)
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return _train(lax.with_sharding_constraint(rows, sharding), options, standardises)


@program("standardises")
def _train(rows: _LineRows, options: _LineOptions, standardises: bool) -> Line:
    is_valid = jnp.isfinite(rows.x.high).all() & jnp.isfinite(rows.y.high).all()
    is_valid &= checks.POSITIVE_FINITE.holds(options.learn_rate)
    if options.delta is not None:
        is_valid &= checks.POSITIVE.holds(options.delta)
    if not standardises:
        return _descend_plainly(rows, options, is_valid)
    line = _descend_standardised(rows, options, is_valid)
    is_blurred = line.converged & (rows.x.low is None) & has_lost_digits(rows.x.high)
    return line._replace(status=jnp.where(is_blurred, Status.LOST_DIGITS, line.status))


def _descend_plainly(rows: _LineRows, options: _LineOptions, is_valid: Array) -> Line:
    x, y, delta, learn_rate = rows.x.high, rows.y.high, options.delta, options.learn_rate
    assert delta is not None

    def fast_gradient(params: _Pair) -> _Pair:
        return by_platform(params, rows, delta, cpu=_gradient_in_one_pass, gpu=jax.grad(_rows_loss))

    zero = jnp.zeros((), y.dtype)
    end = minimise(
        lambda params: _rows_loss(params, rows, delta),
        (zero, zero),
        optax.sgd(learn_rate),
        options.stop,
        is_valid=is_valid,
        magnitude=learn_rate * rows.mean_abs_psi(y, delta) * (1 + rows.root_mean_square(x)),
        fast_gradient=None if rows.is_sharded else fast_gradient,
        is_minimum=lambda params: _is_minimum(params, *lax.stop_gradient((rows, delta))),
    )
    slope, intercept = end.params
    return Line(
        slope=slope,
        intercept=intercept,
        status=end.status,
        n_steps=end.n_steps,
        path=end.path,
        delta=jnp.asarray(delta, y.dtype),
    )


def _mean_loss(
    params: _Pair, x: Array, y: Array, delta: Data, mean: Callable[[Array], Array] = jnp.mean
) -> Array:
    slope, intercept = params
    return mean(losses.huber(y - (slope * x + intercept), delta))


def _rows_loss(params: _Pair, rows: _LineRows, delta: Data) -> Array:
    return _mean_loss(params, rows.x.high, rows.y.high, delta, rows.mean)


def _gradient_in_one_pass(params: _Pair, rows: _LineRows, delta: Data) -> _Pair:
    """`jax.grad(_rows_loss)`, arranged to halve the traffic to memory.

    XLA's CPU backend stores every row's term before it sums them, once for each parameter. Here a
    row's two terms are one complex number, and eight strips of rows are added to each other before
    the sum. That takes one kernel, and an eighth of the space.
    """
    x, y, weights = rows.x.high, rows.y.high, rows.weights
    row_gradients = jax.vmap(jax.grad(_mean_loss), in_axes=(None, 0, 0, None))

    def terms(start: int, stop: int) -> Array:
        pair = row_gradients(params, x[start:stop], y[start:stop], delta)
        # Only the last strips can reach into the padding, and so need the weights read.
        if weights is not None and padded_size(stop) == len(x):
            pair = [jnp.where(weights[start:stop] > 0, part, 0) for part in pair]
        return lax.complex(*pair)

    # A padded size has a large power of two in it. Strips that far apart would evict each other
    # from the processor's cache.
    n_strips, length = (8, len(x) // 8 - 80) if len(x) >= 4096 else (1, len(x))
    strips = [terms(i * length, (i + 1) * length) for i in range(n_strips)]
    total = sum(strips[1:], strips[0]).sum() + terms(n_strips * length, len(x)).sum()
    n_rows = len(x) if weights is None else 1 / weights[0]
    return total.real / n_rows, total.imag / n_rows


def _is_minimum(params: _Pair, rows: _LineRows, delta: Data) -> Array:
    """Whether no change of the slope or the intercept beyond rounding would improve the line.

    With `x` far from zero the loss is a valley so narrow that its floor looks level from any
    point on it. The test is therefore made with `x` standardised.
    """
    (slope, intercept), x, y = params, rows.x, rows.y.high
    residuals = y - (slope * x.high + intercept)
    # A masked sum picks out the first `x`, since XLA would gather sharded rows to index one.
    first = 0 if rows.weights is None else rows.weights.argmax()
    centred = x.minus(jnp.where(jnp.arange(len(y)) == first, x.high, 0).sum())
    centred -= rows.mean(centred)
    spread = rows.root_mean_square(centred)
    standard = centred / jnp.where(spread > 0, spread, 1)

    eps = jnp.finfo(y.dtype).eps
    signal = jnp.abs(slope) * spread + rows.mean_abs_psi(residuals, delta)
    rounding = eps * (jnp.abs(slope) * rows.root_mean_square(x.high) + jnp.abs(intercept))
    return is_stationary(
        jax.grad(lambda change: _mean_loss(change, standard, residuals, delta, rows.mean)),
        jnp.zeros(2, y.dtype),
        jnp.sqrt(eps) * signal + NOISE_ULPS * rounding,
    )


class _Standardisation(NamedTuple):
    """`x` centred and scaled under the rows' Huber weights, `psi / residual`."""

    weights: Array
    """`(n,)`, divided by their mean."""
    mean_weight: Array
    x: Array
    """`(n,)`, with weighted mean 0 and variance 1. It is all 0 if `x` is constant."""
    mean: Array
    spread: Array
    """The weighted standard deviation, or 1 if `x` is constant."""

    @classmethod
    def at(cls, residuals: Array, delta: Array, x: Array, rows: _LineRows) -> Self:
        sizes = jnp.abs(residuals)
        weights = jnp.where(sizes <= delta, 1, delta / sizes)
        mean_weight = rows.mean(weights)
        weights /= mean_weight
        mean = rows.mean(weights * x)
        spread = rows.root_mean_square(jnp.sqrt(weights) * (x - mean))
        spread = jnp.where(spread > 0, spread, 1)
        standard = (x - mean) / spread
        return cls(weights=weights, mean_weight=mean_weight, x=standard, mean=mean, spread=spread)

    def moved(self, params: _Pair, step: Array) -> _Pair:
        """`(slope, intercept)` after a `(2,)` step of those two on the standardised `x`."""
        (slope, intercept), slope_change = params, step[0] / self.spread
        return slope + slope_change, intercept + (step[1] - slope_change * self.mean)


class _LineState(NamedTuple):
    params: _Pair
    """The slope and the intercept for the centred data."""
    step: Array
    status: Array


def _descend_standardised(rows: _LineRows, options: _LineOptions, is_valid: Array) -> Line:
    """Descend from the level line through the median, standardising `x` again at each step.

    Under the Huber weights `w`, the loss lies below a parabola with the curvature `mean(w)` in
    every direction. The step `-gradient / mean(w)` goes to its minimum, and so cannot overshoot. At
    a `learn_rate` of 1 this is iteratively reweighted least squares.
    """
    x, x_centre, x_remainder = rows.less_median(rows.x)
    y, y_centre, y_remainder = rows.less_median(rows.y)
    eps, stop, learn_rate = jnp.finfo(y.dtype).eps, options.stop, options.learn_rate
    least_delta = lax.stop_gradient(_least_delta(y, y_centre))

    def residuals_of(params: _Pair) -> Array:
        slope, intercept = params
        return y - (slope * x + intercept)

    def delta_for(residuals: Array) -> Array:
        if options.delta is not None:
            return jnp.asarray(options.delta, y.dtype)
        return jnp.maximum(_HUBER_K / NORMAL_MAD * rows.median(jnp.abs(residuals)), least_delta)

    def negative_gradient(residuals: Array, delta: Array, standard_x: Array) -> Array:
        psi = jnp.clip(residuals, -delta, delta)
        return jnp.stack([rows.mean(psi * standard_x), rows.mean(psi)])

    def advance(state: _LineState) -> _LineState:
        (slope, intercept), residuals = state.params, residuals_of(state.params)
        delta = delta_for(residuals)
        standard = _Standardisation.at(residuals, delta, x, rows)
        downhill = negative_gradient(residuals, delta, standard.x)
        step, mean_psi = downhill / standard.mean_weight, rows.mean_abs_psi(residuals, delta)
        moved = standard.moved(state.params, step * learn_rate)
        # A step is uncertain by the rounding of the fitted values, and of the sum of psi.
        fitted_size = rows.root_mean_square(jnp.sqrt(standard.weights) * (slope * x))
        rounding = 4 * eps * (fitted_size + jnp.abs(intercept) + mean_psi / standard.mean_weight)
        status = first_that_holds(
            (~jnp.isfinite(jnp.stack(moved)).all(), Status.DIVERGED),
            (norm(downhill) <= stop.tol * mean_psi, Status.CONVERGED),
            # A low rate loses its steps to rounding sooner, but a tiny one must not pass for done.
            (norm(step) * jnp.clip(learn_rate, 1 / 16, 1) <= rounding, Status.PRECISION_LIMIT),
            (state.step + 1 >= stop.max_steps, Status.MAX_STEPS),
        )
        return _LineState(params=moved, step=state.step + 1, status=status)

    zero = jnp.zeros((), y.dtype)
    start = _LineState(params=(zero, zero), step=jnp.int32(0), status=stop.first_status(is_valid))
    end, path = iterate(advance, start, stop.recorded_steps)

    # The derivatives are those of the root of the gradient, through which `delta` moves as well.
    residuals = residuals_of(end.params)
    standard = lax.stop_gradient(_Standardisation.at(residuals, delta_for(residuals), x, rows))

    def gradient_after(step: Array) -> Array:
        moved_residuals = residuals_of(standard.moved(end.params, step))
        # With a constant `x` any slope would fit, so an equation of its own holds it in place.
        pin = jnp.where(standard.x.any(), 0, step.at[1].set(0))
        standard_x = (x - standard.mean) / standard.spread
        return negative_gradient(moved_residuals, delta_for(moved_residuals), standard_x) + pin

    step = _differentiable_zero(gradient_after, y.dtype, is_converged(end.status))
    params = nan_unless(end.status != Status.INVALID_INPUT, standard.moved(end.params, step))

    def above_centre(params: _Pair) -> Array:
        """The line's height above `y_centre`, at `x_centre`."""
        slope, intercept = params
        return intercept + (y_remainder - slope * x_remainder)

    def in_given_units(params: _Pair) -> _Pair:
        slope, _ = params
        return slope, (y_centre - slope * x_centre) + above_centre(params)

    slope, intercept = in_given_units(params)
    return Line(
        slope=slope,
        intercept=intercept,
        status=end.status,
        n_steps=end.step,
        path=None if path is None else in_given_units(path),
        delta=delta_for(residuals_of(params)),
        _x_centre=x_centre,
        _y_at_centre=y_centre + above_centre(params),
    )


def _least_delta(centred_y: Array, y_centre: Array) -> Array:
    """A `delta` too small to show in `y`, for when most rows are exact and the scale is 0."""
    sizes = jnp.abs(centred_y)
    smallest = jnp.where(sizes > 0, sizes, jnp.inf).min()
    smallest = jnp.minimum(smallest, jnp.where(y_centre != 0, jnp.abs(y_centre), jnp.inf))
    info = jnp.finfo(centred_y.dtype)
    return jnp.maximum(jnp.where(jnp.isfinite(smallest), info.eps * smallest, 0), info.tiny)


def _differentiable_zero(
    equations: Callable[[Array], Array], dtype: np.dtype, is_root: Array
) -> Array:
    """`(2,)` zeros, with the derivatives of a root of two `equations`, or NaN unless `is_root`."""

    def solve(linear: Callable[[Array], Array], right_side: Array) -> Array:
        (a, b), (c, d) = jax.jacfwd(linear)(jnp.zeros(2, dtype))
        inverse = jnp.array([[d, -b], [-c, a]]) / jnp.where(is_root, a * d - b * c, jnp.nan)
        return (inverse * right_side[None]).sum(axis=1)

    return lax.custom_root(equations, jnp.zeros(2, dtype), lambda _, zeros: zeros, solve)
