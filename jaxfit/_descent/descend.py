"""The host shell of a descent on the user's own objective."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_numbers
from jaxfit._data.checks import FINITE, require, require_representable
from jaxfit._data.precision import as_floating
from jaxfit._descent.loop import Descent, as_stop, minimise
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import Status, warn_on_failure


def descend(
    objective: Callable[[Any], Array],
    params: Any,
    optimizer: optax.GradientTransformation,
    *,
    max_steps: ArrayLike,
    tol: ArrayLike = 1e-8,
    path: bool = False,
) -> Descent:
    """Minimise a function with an optax optimizer, in one compiled loop.

    Each step takes the gradient by autodiff and moves, and then stops if that gradient's
    Euclidean norm is below `tol`. The loop also stops when rounding leaves it no headway.

    Works under `jit`, `vmap` and `grad`. Derivatives with respect to what `objective` closes over
    are those of the minimum itself, and NaN if none was reached. Every call outside `jit`
    compiles afresh, since the closure may have changed: put repeated calls in a jitted function.

    Args:
        objective: a JAX function from `params` to a scalar.
        params: where to start. Any pytree of real arrays or numbers.
        optimizer: such as `optax.sgd(0.1)`, `optax.adam(0.01)` or `optax.lbfgs()`.
        max_steps: the most steps to take.
        tol: the gradient norm below which to stop.
        path: whether to record every position, which needs a concrete `max_steps`.

    Warns:
        ConvergenceWarning: if no minimum was reached. Under a transform, read `.status`.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be one such as optax.sgd(0.1), not {optimizer!r}.")
    params = jax.tree.map_with_path(_as_parameter, params)
    n_params = sum(leaf.size for leaf in jax.tree.leaves(params))
    if n_params == 0:
        raise ValueError("params holds no numbers.")
    stop = as_stop(max_steps, "max_steps", tol, path, n_params)

    def scalar_objective(params: Any) -> Array:
        value = jnp.asarray(objective(params))
        if value.ndim:
            raise ValueError(
                f"objective must return a scalar, not shape {value.shape}. Take a mean or a sum."
            )
        return value

    result = jax.jit(lambda start, stop: minimise(scalar_objective, start, optimizer, stop))(
        params, stop
    )
    if not is_traced(result.status) and result.status == Status.INVALID_INPUT:
        raise ValueError(
            "objective has a NaN or infinite gradient at the starting params. "
            "Check its data for missing values, or start elsewhere."
        )
    warn_on_failure(result.status, "descend")
    return result


def _as_parameter(where: Any, leaf: Any) -> Array:
    name = f"params{jax.tree_util.keystr(where)}"
    values = as_numbers(leaf, name)
    require(values, name, FINITE)
    require_representable(values, name)
    values = as_floating(values)
    # A Python number's dtype is provisional, and would change on its way round the loop.
    return values.astype(values.dtype)
