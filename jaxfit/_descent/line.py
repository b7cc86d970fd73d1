"""A straight line, fitted by plain gradient descent on the Huber loss."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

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
from jaxfit._data.precision import Data, FloatPair, as_float_pair, float_dtype, narrow
from jaxfit._descent.descend import NOISE_ULPS, Stop, as_stop, is_stationary, minimise
from jaxfit._kernels import by_platform
from jaxfit._model import Model, at_own_precision
from jaxfit._numerics import norm
from jaxfit._parallel.hosts import own_numbers, own_span, require_agreement
from jaxfit._parallel.mesh import as_mesh, outside_mesh, place_rows, released, retyped, typed_mesh
from jaxfit._parallel.programs import in_standard_modes, program
from jaxfit._status import describe, is_converged, warn_on_failure


class Line(Model):
    """`slope * x + intercept`, as returned by `train_huber`. An immutable pytree.

    Attributes:
        slope, intercept: scalars.
        status: why training stopped, as the integer of a `Status`.
        n_steps: the number of steps taken.
        path: None, or with `path=True` the pair `(slopes, intercepts)`, each `(iters + 1,)`.
            Entry `i` is the line after `i` steps, and NaN past `n_steps`.
    """

    slope: Array
    intercept: Array
    status: Array
    n_steps: Array
    path: tuple[Array, Array] | None

    @property
    def converged(self) -> Array:
        """Whether the line is the minimum, to the tolerance or to the precision's limit."""
        return is_converged(self.status)

    @property
    def params(self) -> tuple[Array, Array]:
        """The trainable floats, `(slope, intercept)`."""
        return self.slope, self.intercept

    @at_own_precision
    def with_params(self, params: Any) -> Self:
        """This result with another `(slope, intercept)`."""
        slope, intercept = like(tuple(params), self.params)
        return self._replace(slope=slope, intercept=intercept)

    @at_own_precision
    def predict(self, x: ArrayLike) -> Array:
        """The line's height at `x`: `(n,)` for `(n,)` or `(n, 1)`, and a scalar for a scalar."""
        self._require_one_fit()
        values = as_numbers(x, "x")
        column = as_fitted_table(values if values.ndim else values[None], 1, None)
        return self.slope * narrow(column).reshape(values.shape[:1]) + self.intercept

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
    delta: ArrayLike,
    learn_rate: ArrayLike,
    iters: ArrayLike,
    *,
    tol: ArrayLike = 1e-8,
    path: bool = False,
    mesh: Mesh | None = None,
) -> Line:
    """Fit a line by gradient descent on the mean Huber loss, from slope and intercept 0.

    Each step moves by `-learn_rate` times the gradient, and then stops if that gradient's
    Euclidean norm is below `tol`. As in any plain descent, units matter: with `x` centred and
    scaled to a standard deviation of 1, a `learn_rate` of 1 is stable and quick.

    Works under `jit`, `vmap` and `grad`. Derivatives with respect to `x`, `y` and `delta` are
    those of the minimum itself, and NaN if it was not reached.

    Args:
        x, y: shape `(n,)` or `(n, 1)`.
        delta: the residual, in the units of `y`, beyond which a row's gradient stops growing.
        learn_rate: the step size.
        iters: the most steps to take.
        tol: the gradient norm below which to stop.
        path: whether to record every step's line, which needs a concrete `iters`.
        mesh: split the rows over the devices of this `jax.sharding.Mesh`, as in `fit_linear`.

    Raises:
        TypeError, ValueError: for input that cannot be fitted. Under a transform, bad values
            give `Status.INVALID_INPUT` and a NaN line instead.

    Warns:
        ConvergenceWarning: if the minimum was not reached. Under a transform, read `.status`.
    """
    devices, given = as_mesh(mesh, x, "x"), (x, y, delta, learn_rate, iters, tol)
    callers_mesh = None if devices is None else typed_mesh(given)
    with outside_mesh(devices), holding_own_rows(devices, x, given):
        if devices is not None:
            x, y, delta, learn_rate, iters, tol = retyped(given, devices.abstract_mesh)
        x, y = own_rows({"x": x, "y": y}, None)
        x = as_vector(x, "x")
        y = as_vector(y, "y", ("x", x))
        checks.require_rows(x, "x")
        for name, values in ("x", x), ("y", y):
            checks.require(values, name, checks.FINITE)
            checks.require_representable(values, name)
        options: dict[str, Any] = {
            "delta": as_scalar(delta, "delta", checks.POSITIVE),
            "learn_rate": as_scalar(learn_rate, "learn_rate", checks.POSITIVE_FINITE),
            "stop": as_stop(iters, "iters", tol, path, n_params=2),
        }
        if devices is None:
            line = _train(_Rows(as_float_pair(x), narrow(y), None), **options)
        else:
            require_agreement(devices, x, **options)
            rows = as_float_pair(x), y.astype(float_dtype()), own_numbers(len(x))
            placed = jax.tree.map(lambda own: place_rows(own, devices), rows)
            line = released(_train_split(placed, own_span(len(x))[1], options, devices))
    warn_on_failure(line.status, "train_huber")
    return retyped(line, callers_mesh)


class _Rows(NamedTuple):
    x: FloatPair
    y: Array
    shares: Array | None
    """`(n,)`, and zero for the rows that pad a mesh's devices. None on one device."""

    def mean(self, values: Array) -> Array:
        return values.mean() if self.shares is None else (self.shares * values).sum()

    def root_mean_square(self, values: Array) -> Array:
        return norm(values * (1 / len(values) if self.shares is None else self.shares) ** 0.5)

    def mean_psi(self, residuals: Array, delta: Data) -> Array:
        return self.mean(jnp.minimum(jnp.abs(residuals), delta))


@program("mesh")
def _train_split(placed: tuple, n_rows: int, options: dict[str, Any], mesh: Mesh) -> Line:
    """Every reduction is a plain sum or maximum, so XLA can share out the work by itself."""
    x, y, numbers = placed
    is_present = jnp.arange(len(y)) < n_rows if numbers is None else numbers > 0
    rows = _Rows(x, y, is_present.astype(y.dtype) / n_rows)
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return _train(lax.with_sharding_constraint(rows, sharding), **options)


@program()
def _train(rows: _Rows, delta: Data, learn_rate: Data, stop: Stop) -> Line:
    x, y = rows.x.high, rows.y
    valid = jnp.isfinite(x).all() & jnp.isfinite(y).all()
    valid &= checks.POSITIVE.holds(delta) & checks.POSITIVE_FINITE.holds(learn_rate)

    def fast_gradient(params: Any) -> Any:
        return by_platform(params, x, y, delta, cpu=_gradient_in_one_pass, gpu=jax.grad(_mean_loss))

    zero = jnp.zeros((), y.dtype)
    end = minimise(
        lambda params: _mean_loss(params, x, y, delta, rows.mean),
        (zero, zero),
        optax.sgd(learn_rate),
        stop,
        valid=valid,
        size=learn_rate * rows.mean_psi(y, delta) * (1 + rows.root_mean_square(x)),
        fast_gradient=fast_gradient if rows.shares is None else None,
        is_minimum=lambda params: _is_minimum(params, *lax.stop_gradient((rows, delta))),
    )
    slope, intercept = end.params
    return Line(slope, intercept, end.status, end.n_steps, end.path)


def _mean_loss(params: Any, x: Array, y: Array, delta: Data, mean: Callable = jnp.mean) -> Array:
    slope, intercept = params
    return mean(losses.huber(y - (slope * x + intercept), delta))


def _gradient_in_one_pass(params: Any, x: Array, y: Array, delta: Data) -> tuple[Array, Array]:
    """`jax.grad(_mean_loss)`, arranged to halve the traffic to memory.

    XLA's CPU backend stores every row's term before it sums them, once for each parameter. Held
    as one complex number and added strip to strip, the terms take one kernel and little space.
    """
    row_gradients = jax.vmap(jax.grad(_mean_loss), in_axes=(None, 0, 0, None))

    def terms(rows: slice) -> Array:
        return lax.complex(*row_gradients(params, x[rows], y[rows], delta))

    n_strips = 8 if len(x) >= 4096 else 1
    length = len(x) // n_strips
    strips = [terms(slice(i * length, (i + 1) * length)) for i in range(n_strips)]
    total = sum(strips[1:], strips[0]).sum() + terms(slice(n_strips * length, None)).sum()
    return total.real / len(x), total.imag / len(x)


def _is_minimum(params: tuple[Array, Array], rows: _Rows, delta: Data) -> Array:
    """Whether no tilt or shift beyond rounding would improve the line.

    With `x` far from zero the loss is a valley so narrow that its floor looks level from any
    point on it. The question is therefore put for `x` centred and scaled.
    """
    (slope, intercept), (x, y, shares) = params, rows
    residuals = y - (slope * x.high + intercept)
    # XLA would gather sharded rows in order to index the first.
    first = 0 if shares is None else shares.argmax()
    centred = x.minus(jnp.where(jnp.arange(len(y)) == first, x.high, 0).sum())
    centred -= rows.mean(centred)
    spread = rows.root_mean_square(centred)
    standard = centred / jnp.where(spread > 0, spread, 1)

    eps = jnp.finfo(y.dtype).eps
    signal = jnp.abs(slope) * spread + rows.mean_psi(residuals, delta)
    rounding = eps * (jnp.abs(slope) * rows.root_mean_square(x.high) + jnp.abs(intercept))
    return is_stationary(
        jax.grad(lambda change: _mean_loss(change, standard, residuals, delta, rows.mean)),
        jnp.zeros(2, y.dtype),
        jnp.sqrt(eps) * signal + NOISE_ULPS * rounding,
    )
