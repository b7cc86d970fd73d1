"""Evaluating a function around a point, to learn which gradients can be accepted there.

`make_probe` builds a `Probe`, which moves each element of the input on its own and reports the
function's value and slope. `Neighbourhood` uses it to take finite differences, and to measure how
far rounding errors and kinks let a correct gradient differ from that of autodiff.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._data.precision import Data

FORWARD, REVERSE = "forward mode", "reverse mode"

FlatFunction = Callable[[Array], Array]
"""A function from all the input's elements, shape `(n,)`, to all its outputs, shape `(m,)`."""
Mode = Callable[[Data, Data], tuple[Array, Array]]
"""A mode of autodiff. It maps a point and a direction of 0s and 1s to the function's outputs, and
to terms whose sum is the slope of the summed outputs along that direction."""

# Every lane of a batch holds its own copy of the function's intermediate arrays.
_BATCH = 16
# It is irrational, since steps in a simple ratio can round alike and seem to confirm each other.
_STEP_RATIO = 14**0.5
# What JAX raises for a transform that a function does not support.
_UNSUPPORTED = (TypeError, ValueError, IndexError, NotImplementedError)


class Evaluation(NamedTuple):
    """What a `Probe` finds. Entry `i` is about the outputs that input element `i` may affect.

    Those are output `i` of an elementwise function, and otherwise all. Arrays are `(n,)` float64.
    """

    value: np.ndarray
    """The sum of those outputs."""
    size: np.ndarray
    """The sum of their absolute values, which sets the rounding error of `value`."""
    slope: np.ndarray
    """The derivative of `value` by autodiff."""


Probe = Callable[[np.ndarray, np.ndarray], Evaluation]
"""Maps `(x, moved)` to a sample whose entry `i` is taken at `x` with `moved[i]` for `x[i]`."""


def make_probe(
    fun: FlatFunction, x: np.ndarray, n_outputs: int
) -> tuple[Probe, dict[str, np.ndarray]]:
    """A probe of `fun`, and its gradient at `x` in each mode of autodiff that it supports."""
    compiles = _can_compile(fun, x)
    probes, gradients, reason = [], {}, None
    for name, transform in (FORWARD, _forward), (REVERSE, _reverse):
        try:
            probe = _probe_in_mode(partial(transform, fun), x, n_outputs, compiles)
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


def _can_compile(fun: FlatFunction, x: np.ndarray) -> bool:
    """Whether `fun` can be jitted. One with Python branches or boolean masks must run eagerly."""
    try:
        jax.eval_shape(jax.vmap(fun), x[None])
    except _UNSUPPORTED:
        return False
    return True


def _probe_in_mode(mode: Mode, x: np.ndarray, n_outputs: int, compiles: bool) -> Probe:
    mode = jax.jit(mode) if compiles else mode
    measure: Callable[[np.ndarray, np.ndarray], Data]
    if n_outputs == x.size and _is_elementwise(mode, x):
        measure = partial(_all_at_once, mode)
    elif compiles:
        measure = jax.jit(partial(_in_batches, mode))
    else:
        measure = partial(_one_by_one, mode)

    def probe(point: np.ndarray, moved: np.ndarray) -> Evaluation:
        value, size, slope = np.asarray(
            measure(point.astype(x.dtype), moved.astype(x.dtype)), float
        )
        return Evaluation(value=value, size=size, slope=slope)

    return probe


def _forward(fun: FlatFunction, x: Data, direction: Data) -> tuple[Array, Array]:
    return jax.jvp(fun, (jnp.asarray(x),), (jnp.asarray(direction),))


def _reverse(fun: FlatFunction, x: Data, direction: Data) -> tuple[Array, Array]:
    outputs, pull_back = jax.vjp(fun, jnp.asarray(x))
    return outputs, jnp.where(direction == 0, 0, pull_back(jnp.ones_like(outputs))[0])


def _is_elementwise(mode: Mode, x: np.ndarray) -> bool:
    """Whether output `i` depends on element `i` alone. Equal shapes do not show it: see softmax."""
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


def _all_at_once(mode: Mode, x: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """The three rows of a `Evaluation` for an elementwise function, which one call gives."""
    outputs, slopes = np.asarray(mode(moved, np.ones_like(x)))
    return np.stack([outputs, np.abs(outputs), slopes])


def _in_batches(mode: Mode, x: Data, moved: Data) -> Array:
    measure = partial(_move_one, mode, x, moved)
    return lax.map(measure, jnp.arange(x.size), batch_size=min(_BATCH, x.size)).T


def _one_by_one(mode: Mode, x: np.ndarray, moved: np.ndarray) -> np.ndarray:
    return np.transpose([_move_one(mode, x, moved, index) for index in range(x.size)])


def _move_one(mode: Mode, x: Data, moved: Data, index: Array | int) -> Array:
    """Entry `index` of the three arrays of a `Evaluation`."""
    chosen = jnp.arange(x.size) == index
    outputs, slopes = mode(jnp.where(chosen, moved, x), chosen.astype(x.dtype))
    return jnp.stack([outputs.sum(), jnp.abs(outputs).sum(), slopes.sum()])


class Neighbourhood:
    """The function behind `probe` around the point `x`, where it is evaluated in `dtype`.

    No one step size suits every function. So each element of `x` is moved by a sequence of growing
    steps, from its last bit up to a distance over which the function changes markedly. Every array
    here is float64, with one entry for each element.
    """

    def __init__(self, probe: Probe, x: np.ndarray, dtype: np.dtype) -> None:
        self.probe, self.x, self.centre = probe, x, probe(x, x)
        self.eps, self.tiny = float(np.finfo(dtype).eps), float(np.finfo(dtype).tiny)
        # A finite difference is trusted up to this relative error: 2e-3, or 5e-7 in float64.
        self.trusted_error = self.eps**0.4
        # `unit` is the scale on which an element acts. A small element may be added to something
        # of ordinary size, so that is at least 1, unless the element's effect would underflow.
        underflows = (x != 0) & (self.centre.slope != 0) & (abs(x * self.centre.slope) < self.tiny)
        self.unit = np.where(underflows, np.abs(x), np.maximum(np.abs(x), 1))
        # The error of a value comes from its own rounding, and from that of the moved element.
        terms = self.centre.size + np.abs(x * self.centre.slope)
        self.rounding = 4 * (self.eps * terms + self.tiny)

    def tolerances(self) -> tuple[np.ndarray, np.ndarray]:
        """How far a correct gradient may lie below that of autodiff, and how far above."""
        low = high = self.centre.slope
        for slope in self._slopes_within_rounding():
            low, high = np.fmin(low, slope), np.fmax(high, slope)
        # Where the function is flat, its slopes are nothing but rounding noise, and a few samples
        # understate their range. The cap keeps the jump at a kink from being taken for noise.
        scatter = np.nan_to_num(np.fmin(4 * (high - low), self.rounding / self.unit))
        noise = scatter + 64 * (self.eps * self._steepest_secant() + self.tiny)
        return self.centre.slope - low + noise, high - self.centre.slope + noise

    def finite_difference(self, claimed: np.ndarray) -> np.ndarray:
        """The trusted central difference nearest to the `claimed` gradient, or NaN without one.

        A difference is trusted if it agrees with those of the next smaller and larger steps.
        """
        best = older = old = old_error = np.full_like(self.x, np.nan)
        slope, nonlinearity = self.centre.slope, np.zeros_like(self.x)
        for step, left, right in self._growing_steps():
            new = (right.value - left.value) / (2 * step)
            # The previous step is judged, now that both of its neighbours are known.
            error = np.max([old_error, np.abs(old - older), np.abs(old - new)], axis=0)
            is_trusted = error < self.trusted_error * np.abs(old)
            is_nearer = np.isnan(best) | (np.abs(old - claimed) < np.abs(best - claimed))
            best = np.where(is_trusted & is_nearer, old, best)
            # A small step can be lost to rounding in one term only, as in `exp(x) - 1 - x`. Unlike
            # a wrong derivative, the mismatch that this leaves fades at the next larger steps.
            disagrees = np.abs(best - slope) > self.trusted_error * np.abs(slope)
            is_small = step < self.eps ** (1 / 3) * self.unit
            has_faded = is_small & (np.abs(new - slope) < np.abs(best - slope) / 4)
            best = np.where(disagrees & has_faded, np.nan, best)
            # Beyond a kink or a curve, estimates can agree with each other on some other slope.
            nonlinearity = np.maximum(nonlinearity, np.abs((left.slope + right.slope) / 2 - slope))
            older, old, old_error = old, new, nonlinearity + self.rounding / step
        return best

    def _slopes_within_rounding(self) -> Iterator[np.ndarray]:
        """The slopes at points that rounding cannot tell from `x`, such as both sides of a kink."""
        # The rounding of one element can carry another across a kink, as in `y - (m*x + b)`.
        jitter = np.zeros_like(self.x)
        for nudge in (1, *np.random.default_rng(0).uniform(-1, 1, (2, self.x.size))):
            points = self.x * (1 - 4 * self.eps * nudge), self.x * (1 + 4 * self.eps * nudge)
            left, right = (self.probe(point, point) for point in points)
            yield from (left.slope, right.slope)
            jitter = np.fmax(jitter, self._change(left, right) - self.rounding)

        # The function may round more coarsely than its input, as `(x + 1000) - y` does. So steps
        # count as rounding until the third that changes its result, and at most to half the digits.
        # They also count while they change it by less than `jitter`, as happens at an exact fit.
        n_noticed = np.zeros(self.x.size, int)
        for step, left, right in self._growing_steps():
            is_lost = (n_noticed < 3) | (self._change(left, right) < jitter)
            is_rounding = is_lost & (step < self.eps**0.5 * self.unit)
            if not is_rounding.any():
                return
            noticed = n_noticed > 0
            for side in left, right:
                yield np.where(is_rounding, side.slope, np.nan)
                noticed |= (side.value != self.centre.value) | (side.slope != self.centre.slope)
            n_noticed += noticed

    def _steepest_secant(self) -> np.ndarray:
        """The largest `change / step`. At a minimum it shows the size of the terms that cancel."""
        steepest = np.zeros_like(self.x)
        for step, left, right in self._growing_steps():
            change = np.clip(self._change(left, right) - self.rounding, 0, self.centre.size)
            steepest = np.fmax(steepest, change / step)
        return steepest

    def _growing_steps(self) -> Iterator[tuple[np.ndarray, Evaluation, Evaluation]]:
        """Each step, with the samples at `x - step` and `x + step`. A finished element has NaN."""
        magnitude = np.where(self.x == 0, 1, np.abs(self.x))
        step = np.maximum(np.where(self.x == 0, self.eps, magnitude) * self.eps, self.tiny)
        is_active = np.isfinite(self.x) & np.isfinite(self.centre.value)
        while is_active.any():
            left, right = self._sample(-step, is_active), self._sample(step, is_active)
            yield np.where(is_active, step, np.nan), left, right
            # Stopping early keeps to inputs that the function's author had in mind: an iteration
            # for a square root may never end on a negative number.
            change = self._change(left, right)
            is_active &= (change <= self.centre.size / 32) | (step < magnitude / 20)
            is_active &= np.isfinite(change) & (step < self.unit / self.eps**1.5)
            step = step * _STEP_RATIO

    def _sample(self, step: np.ndarray, is_active: np.ndarray) -> Evaluation:
        sample = self.probe(self.x, np.where(is_active, self.x + step, self.x))
        return jax.tree.map(lambda part: np.where(is_active, part, np.nan), sample)

    def _change(self, left: Evaluation, right: Evaluation) -> np.ndarray:
        """The larger of the two sides' changes of the value."""
        value = self.centre.value
        return np.maximum(np.abs(left.value - value), np.abs(right.value - value))
