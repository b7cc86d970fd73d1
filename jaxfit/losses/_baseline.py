"""The baseline hazard, which turns the relative hazards of a Cox model into survival curves.

`P(T > t) = exp(-H(t) * exp(F))`, for a row whose raw prediction is `F`. The cumulative baseline
hazard `H` is a step function, which is estimated from the training rows once the model is known.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_numbers
from jaxfit._data.checks import Range, require
from jaxfit._data.precision import Data, as_float_pair, copy_if_numpy
from jaxfit._data.rows import Rows, padded_size
from jaxfit._parallel.mesh import place_rows
from jaxfit._parallel.programs import program
from jaxfit.losses._base import Loss, LossTargets

_NUMBER = Range(lambda values: values == values, "free of NaN")
_MOST_STEPS = 4096
"""Of more distinct event times than this, a baseline keeps evenly spaced ones, and all of the last
1,024. Few rows are then at risk, so those steps are the highest."""


def event_times(loss: Loss, targets: LossTargets, n_rows: int) -> Array | None:
    """The times in the user's `targets` as `(n_rows, 2)`, or None if the loss has no baseline.

    The second column holds what rounding took from the first, so that timestamps stay apart.
    """
    times = loss._event_times(targets)
    if times is None:
        return None
    high, low = as_float_pair(times)
    xp = np if isinstance(high, np.ndarray) else jnp
    pairs = xp.stack([high, xp.zeros_like(high) if low is None else low], axis=1)
    return place_rows(pairs, None, n_rows)


class Baseline(NamedTuple):
    """The `m` steps of the cumulative baseline hazard, in order. Spare ones repeat the last."""

    times: Array
    """`(m, 2)`: the time of each step, as `event_times` gives it."""
    log_hazards: Array
    """`(m,)`: `log(H)` from that time on."""

    @classmethod
    def of(cls, loss: Loss, raw: Array, rows: Rows, times: Array) -> Self:
        """The baseline of the prepared training `rows`, which have `(n,)` raw predictions."""
        order, is_step, log_hazards = loss._hazard_steps(raw, rows.targets, rows.weights)
        size, numbers = min(padded_size(len(raw)), _MOST_STEPS), jnp.cumsum(is_step)
        n_steps, places = numbers[-1], jnp.arange(1, size + 1, dtype=numbers.dtype)
        # All steps are kept if they fit. Otherwise three quarters of the places take evenly spaced
        # steps, and the rest take the last ones. `spaced` is `places * n_steps / n_spaced`, in
        # parts that cannot overflow.
        n_spaced = size * 3 // 4
        early = jnp.minimum(places, n_spaced)
        spaced = early * (n_steps // n_spaced) + early * (n_steps % n_spaced) // n_spaced
        spaced = jnp.minimum(spaced, n_steps - (size - places))
        chosen = jnp.searchsorted(numbers, jnp.maximum(spaced, jnp.minimum(places, n_steps)))
        return cls(jnp.where(n_steps > 0, times[order[chosen]], 0), log_hazards[chosen])

    def calibrated(self, calibration: ArrayLike | None) -> Self:
        """For a model that adds this constant, if any, to the training predictions."""
        if calibration is None:
            return self
        return self._replace(log_hazards=self.log_hazards - calibration)

    def survival(self, raw: Data, times: Data) -> Array:
        """`(n, T)`: the chance to outlast each of `(T,)` times, for `(n,)` raw predictions."""
        high, low = as_float_pair(times)
        # A time that is already rounded has reached every step that rounds to it.
        return _survival(self, raw, high, np.inf if low is None else low[:, None])


def survival_curves(loss: Loss, baseline: Baseline | None, raw: Data, times: ArrayLike) -> Data:
    """What a model's `predict_survival` gives for its raw predictions and the user's `times`."""
    values = copy_if_numpy(as_numbers(times, "times"))
    if values.ndim != 1:
        raise ValueError(f"times must have shape (T,), not {values.shape}.")
    require(values, "times", _NUMBER)
    return (loss.survival_curves if baseline is None else baseline.survival)(raw, values)


@program()
def _survival(baseline: Baseline, raw: Data, high: Array, low: Array | float) -> Array:
    high, (steps_high, steps_low) = high[:, None], baseline.times.T[:, None]
    n_steps = ((high > steps_high) | (high == steps_high) & (low >= steps_low)).sum(axis=1)
    # The cap is far beyond any survival that does not round to 0, and keeps derivatives finite.
    log_hazards = jnp.minimum(raw[:, None] + baseline.log_hazards[n_steps - 1][None], 10)
    return jnp.exp(-jnp.exp(log_hazards) * (n_steps > 0)[None])
