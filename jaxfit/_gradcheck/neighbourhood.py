"""What the surroundings of a point say about the gradients that can be accepted there.

No one step suits every function, so each element climbs a ladder of growing steps, from its last
bit up to a distance over which the function changes markedly. Every array here is float64, with
one entry per element.
"""

from collections.abc import Iterator

import numpy as np

from jaxfit._gradcheck.probe import Probe, Sample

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
