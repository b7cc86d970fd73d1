"""A function's value and slope when each element of its input is moved on its own."""

from collections.abc import Callable, Iterator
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


# Irrational, because steps in a simple ratio can round alike and so seem to confirm each other.
_RATIO = 14**0.5


class Neighbourhood:
    """The function behind `probe` around the point `x`, which it evaluates in `dtype`."""

    def __init__(self, probe: Probe, x: np.ndarray, dtype: np.dtype) -> None:
        self.probe, self.x, self.centre = probe, x, probe(x, x)
        self.eps, self.tiny = float(np.finfo(dtype).eps), float(np.finfo(dtype).tiny)
        # The relative error up to which a finite difference counts: 2e-3, or 5e-7 in float64.
        self.confidence = self.eps**0.4
        # A small element may be an offset to something of ordinary size. If it is too small for
        # its effect on the value to be represented, it is taken to be in small units instead.
        underflows = (x != 0) & (self.centre.slope != 0) & (abs(x * self.centre.slope) < self.tiny)
        self.unit = np.where(underflows, np.abs(x), np.maximum(np.abs(x), 1))
        # The error of a value: its own rounding, and that of the element that was moved.
        terms = self.centre.size + np.abs(x * self.centre.slope)
        self.rounding = 4 * (self.eps * terms + self.tiny)

    def slack(self) -> tuple[np.ndarray, np.ndarray]:
        """How far a correct gradient may lie below the true one, and how far above."""
        low, high = self._slopes_within_rounding()
        # Where the function is flat, its slopes are nothing but scatter, and a few samples
        # understate that. The cap keeps the jump at a kink from being taken for scatter.
        scatter = np.nan_to_num(np.fmin(4 * (high - low), self.rounding / self.unit))
        noise = scatter + 64 * (self.eps * self._steepest_slope() + self.tiny)
        return self.centre.slope - low + noise, high - self.centre.slope + noise

    def finite_difference(self, given: np.ndarray) -> np.ndarray:
        """The trustworthy central difference nearest to `given`, or NaN where there is none."""
        best = older = old = old_error = np.full_like(self.x, np.nan)
        slope, bend = self.centre.slope, np.zeros_like(self.x)
        for step, left, right in self._ladder():
            new = (right.value - left.value) / (2 * step)
            # The previous rung is judged, now that both of its neighbours are known.
            error = np.max([old_error, np.abs(old - older), np.abs(old - new)], axis=0)
            trusted = error < self.confidence * np.abs(old)
            nearer = np.isnan(best) | (np.abs(old - given) < np.abs(best - given))
            best = np.where(trusted & nearer, old, best)
            # Small steps can be lost in one term only, as in `exp(x) - 1 - x`. Unlike a wrong
            # derivative, the mismatch that this leaves fades at the next larger steps.
            wrong = np.abs(best - slope) > self.confidence * np.abs(slope)
            small = step < self.eps ** (1 / 3) * self.unit
            faded = small & (np.abs(new - slope) < np.abs(best - slope) / 4)
            best = np.where(wrong & faded, np.nan, best)
            # Beyond a kink or a curve, estimates can agree with each other on some other slope.
            bend = np.maximum(bend, np.abs((left.slope + right.slope) / 2 - slope))
            older, old, old_error = old, new, bend + self.rounding / step
        return best

    def _slopes_within_rounding(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest slope that rounding can produce: both sides of a kink."""
        low = high = self.centre.slope
        for slope in self._nearby_slopes():
            low, high = np.fmin(low, slope), np.fmax(high, slope)
        return low, high

    def _nearby_slopes(self) -> Iterator[np.ndarray]:
        # The rounding of one element can carry another across a kink, as in `y - (m*x + b)`.
        jitter = np.zeros_like(self.x)
        for nudge in (1, *np.random.default_rng(0).uniform(-1, 1, (2, self.x.size))):
            points = self.x * (1 - 4 * self.eps * nudge), self.x * (1 + 4 * self.eps * nudge)
            left, right = (self.probe(point, point) for point in points)
            yield from (left.slope, right.slope)
            jitter = np.fmax(jitter, self._change(left, right) - self.rounding)

        # The function may round more coarsely than its input, as `(x + 1000) - y` does. That
        # reaches just past the first steps that it notices at all, and at most to half the digits.
        # At an exact fit the value is nothing but jitter, and smaller changes are rounding too.
        rungs_noticed = np.zeros(self.x.size, int)
        for step, left, right in self._ladder():
            lost = (rungs_noticed < 3) | (self._change(left, right) < jitter)
            near = lost & (step < self.eps**0.5 * self.unit)
            if not near.any():
                return
            noticed = rungs_noticed > 0
            for side in left, right:
                yield np.where(near, side.slope, np.nan)
                noticed |= (side.value != self.centre.value) | (side.slope != self.centre.slope)
            rungs_noticed += noticed

    def _steepest_slope(self) -> np.ndarray:
        """The steepest secant. At a minimum it shows how large the terms that cancel are."""
        steepest = np.zeros_like(self.x)
        for step, left, right in self._ladder():
            change = np.clip(self._change(left, right) - self.rounding, 0, self.centre.size)
            steepest = np.fmax(steepest, change / step)
        return steepest

    def _ladder(self) -> Iterator[tuple[np.ndarray, Sample, Sample]]:
        """Growing steps with the samples either side, all NaN for an element that has finished."""
        magnitude = np.where(self.x == 0, 1, np.abs(self.x))
        step = np.maximum(np.where(self.x == 0, self.eps, magnitude) * self.eps, self.tiny)
        climbing = np.isfinite(self.x) & np.isfinite(self.centre.value)
        while climbing.any():
            left, right = self._sample(-step, climbing), self._sample(step, climbing)
            yield np.where(climbing, step, np.nan), left, right
            # Stopping early keeps to inputs that the function's author had in mind: an iteration
            # for a square root may never end on a negative number.
            change = self._change(left, right)
            climbing &= (change <= self.centre.size / 32) | (step < magnitude / 20)
            climbing &= np.isfinite(change) & (step < self.unit / self.eps**1.5)
            step = step * _RATIO

    def _sample(self, step: np.ndarray, wanted: np.ndarray) -> Sample:
        sample = self.probe(self.x, np.where(wanted, self.x + step, self.x))
        return Sample(*(np.where(wanted, part, np.nan) for part in sample))

    def _change(self, left: Sample, right: Sample) -> np.ndarray:
        value = self.centre.value
        return np.maximum(np.abs(left.value - value), np.abs(right.value - value))
