"""An offset's share of each output, and the part of it that can be taken from the targets."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfit._data.precision import Data
from jaxfit._data.rows import Rows
from jaxfit.losses import Loss
from jaxfit.losses._columns import PerColumn


def by_output(offset: Data, loss: Loss) -> Data:
    """`(n, K)`. An `(n,)` offset moves the outputs that shift with the targets, or else all."""
    if offset.ndim == 2:
        return offset
    shifts = loss.shifts_with_targets
    return _module(offset).where((shifts | ~shifts.any())[None], offset[:, None], 0)


def split(offsets: Data | None, loss: Loss) -> tuple[Data | None, Data | None]:
    """Of `(n, K)` offsets, what amounts to a shift of the targets, in their shape, and the rest."""
    shifts = loss.shifts_with_targets
    if offsets is None or not shifts.any():
        return None, offsets
    if isinstance(loss, PerColumn):
        return offsets, None
    shift = offsets[:, shifts.argmax()]
    with np.errstate(invalid="ignore"):
        return shift, offsets - by_output(shift, loss) if loss.output_shape else None


def absorbed(rows: Rows, loss: Loss) -> Rows:
    """The same problem with the targets less their offsets, whose difference keeps its digits."""
    shift, rest = split(rows.offsets, loss)
    with np.errstate(invalid="ignore", over="ignore"):
        return rows if shift is None else rows._replace(targets=rows.targets - shift, offsets=rest)


def _module(array: Data) -> Any:
    return np if isinstance(array, np.ndarray) else jnp
