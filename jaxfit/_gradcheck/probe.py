"""A function's value and slope when each element of its input is moved on its own."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

FORWARD, REVERSE = "forward mode", "reverse mode"

Flat = Callable[[Array], Array]
"""A function from all the input's elements, shape `(n,)`, to all its outputs, shape `(m,)`."""
Mode = Callable[[Any, Any], tuple[Array, Array]]
"""Maps a point and a 0/1 direction to the outputs, and terms that sum to their slope along it."""

# Every lane of a batch holds its own copy of the function's intermediate arrays.
_BATCH = 16
# What JAX raises for a transform that a function does not support.
_UNSUPPORTED = (TypeError, ValueError, IndexError, NotImplementedError)


class Sample(NamedTuple):
    """Entry `i` describes the outputs that element `i` may affect. All are float64, `(n,)`."""

    value: np.ndarray
    """Their sum."""
    size: np.ndarray
    """The sum of their absolute values, which sets the rounding error of `value`."""
    slope: np.ndarray
    """The derivative of `value` by autodiff."""


Probe = Callable[[np.ndarray, np.ndarray], Sample]
"""Maps `(x, moved)` to a sample whose entry `i` is taken at `x` with `moved[i]` for `x[i]`."""


def explore(fun: Flat, x: np.ndarray, n_outputs: int) -> tuple[Probe, dict[str, np.ndarray]]:
    """A probe of `fun`, and its gradient at `x` in each mode of autodiff that it supports."""
    compiles = _can_compile(fun, x)
    probes, gradients, reason = [], {}, None
    for name, transform in (FORWARD, _forward), (REVERSE, _reverse):
        try:
            probe = _make_probe(partial(transform, fun), x, n_outputs, compiles)
            gradients[name] = probe(x, x).slope
            probes.append(probe)
        except _UNSUPPORTED as error:
            # A custom_vjp has no forward mode, and a while_loop no reverse mode.
            reason = error
    if not probes:
        raise TypeError(
            "JAX can differentiate fun in neither forward nor reverse mode. "
            "Write it with jax.numpy, or give it a jax.custom_jvp."
        ) from reason
    return probes[0], gradients


def _can_compile(fun: Flat, x: np.ndarray) -> bool:
    """Python branches and boolean masks can be differentiated, but only eagerly."""
    try:
        jax.eval_shape(jax.vmap(fun), x[None])
    except _UNSUPPORTED:
        return False
    return True


def _make_probe(mode: Mode, x: np.ndarray, n_outputs: int, compiles: bool) -> Probe:
    mode = jax.jit(mode) if compiles else mode
    measure: Callable[[np.ndarray, np.ndarray], Any]
    if n_outputs == x.size and _is_elementwise(mode, x):
        measure = partial(_all_at_once, mode)
    elif compiles:
        measure = jax.jit(partial(_in_batches, mode))
    else:
        measure = partial(_one_by_one, mode)

    def probe(point: np.ndarray, moved: np.ndarray) -> Sample:
        return Sample(*np.asarray(measure(point.astype(x.dtype), moved.astype(x.dtype)), float))

    return probe


def _forward(fun: Flat, x: Any, direction: Any) -> tuple[Array, Array]:
    return jax.jvp(fun, (jnp.asarray(x),), (jnp.asarray(direction),))


def _reverse(fun: Flat, x: Any, direction: Any) -> tuple[Array, Array]:
    outputs, pull_back = jax.vjp(fun, jnp.asarray(x))
    return outputs, jnp.where(direction == 0, 0, pull_back(jnp.ones_like(outputs))[0])


def _is_elementwise(mode: Mode, x: np.ndarray) -> bool:
    """Whether output `i` depends on element `i` alone. A softmax has the shape, and does not."""
    outputs = np.asarray(mode(x, np.ones_like(x))[0])
    shift = np.where(x == 0, 1, x) * np.random.default_rng(0).uniform(0.05, 0.1, x.size)
    moved = (x + shift).astype(x.dtype)
    # Any two indices differ in some bit, so each element moves while each other one stays.
    for bit in range((x.size - 1).bit_length()):
        ones = (np.arange(x.size) >> bit) % 2 == 1
        for moves in ones, ~ones:
            values, slopes = np.asarray(mode(np.where(moves, moved, x), moves.astype(x.dtype)))
            still = np.array_equal(values[~moves], outputs[~moves], equal_nan=True)
            if not still or (np.abs(slopes[~moves]) > 0).any():
                return False
    return True


def _all_at_once(mode: Mode, x: np.ndarray, moved: np.ndarray) -> Any:
    outputs, slopes = np.asarray(mode(moved, np.ones_like(x)))
    return outputs, np.abs(outputs), slopes


def _in_batches(mode: Mode, x: Any, moved: Any) -> Array:
    measure = partial(_move_one, mode, x, moved)
    return lax.map(measure, jnp.arange(x.size), batch_size=min(_BATCH, x.size)).T


def _one_by_one(mode: Mode, x: np.ndarray, moved: np.ndarray) -> np.ndarray:
    return np.transpose([_move_one(mode, x, moved, index) for index in range(x.size)])


def _move_one(mode: Mode, x: Any, moved: Any, index: Any) -> Array:
    chosen = jnp.arange(x.size) == index
    outputs, slopes = mode(jnp.where(chosen, moved, x), chosen.astype(x.dtype))
    return jnp.stack([outputs.sum(), jnp.abs(outputs).sum(), slopes.sum()])
