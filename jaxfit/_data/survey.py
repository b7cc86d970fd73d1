"""The first pass over a table in blocks: what its bins are chosen from."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxfit import _kernels
from jaxfit._data import checks
from jaxfit._data.batch import padded_size
from jaxfit._data.bins import Columns
from jaxfit._data.categories import level_edges, listed_levels, room_for_levels
from jaxfit._data.precision import Data, Wide, choose_centres, float_dtype, widen
from jaxfit._jax.programs import program

_SAMPLE_CELLS, _FEWEST_ROWS, _MOST_ROWS = 2**25, 2**15, 2**20
_WITNESSES = 4096


class Survey:
    """A uniform sample of the rows, and how often each category's levels occur in all of them.

    Each row draws by its number, so the sample does not depend on where the blocks end.
    """

    def __init__(self, p: int, categorical: tuple[int, ...]) -> None:
        self.n_rows, self._categorical = 0, categorical
        self._size = int(np.clip(_SAMPLE_CELLS // p, _FEWEST_ROWS, _MOST_ROWS))
        self._generator = np.random.default_rng(0)
        self._sample = np.empty((0, p), bool)
        self._numbers = np.empty(0, np.int64)
        self._counts = [np.zeros(0, np.int64) for _ in categorical]

    def add(self, rows: np.ndarray) -> None:
        """Take in the next rows, whose category codes have been checked."""
        numbers = self.n_rows + np.arange(len(rows))
        self.n_rows += len(rows)
        # Reservoir sampling: row `i` replaces a random one of `i + 1`, if that is in the sample.
        draws = (self._generator.random(len(rows)) * (numbers + 1)).astype(np.int64)
        places = np.where(numbers < self._size, numbers, draws)
        n_kept = min(self.n_rows, self._size)
        dtype = np.result_type(self._sample, rows)
        self._sample = self._sample.astype(dtype, copy=False)
        if n_kept > len(self._numbers):
            # Growing by each slab would copy the sample as many times.
            room = min(4 * n_kept, self._size)
            self._sample = _lengthened(self._sample, room)
            self._numbers = _lengthened(self._numbers, room)
        chosen = np.flatnonzero(places < n_kept)[::-1]
        places, last = np.unique(places[chosen], return_index=True)
        self._sample[places], self._numbers[places] = rows[chosen[last]], numbers[chosen[last]]
        for i, column in enumerate(rows.T[j] for j in self._categorical):
            codes = column[column == column].astype(np.int64)
            self._counts[i] = _lengthened(self._counts[i], codes.max(initial=0) + 1)
            np.add.at(self._counts[i], codes, 1)

    def witnesses(self) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of some rows and those rows, by which a second pass is known to be alike."""
        some = slice(0, self.n_rows, -(-min(self.n_rows, self._size) // _WITNESSES))
        return self._numbers[some].copy(), self._sample[some].copy()

    def columns(self, max_bins: int) -> Columns:
        """The bins, on the host."""
        sample, dtype = self._sample[: self.n_rows], float_dtype()
        checks.require_no_underflow(sample, "X")
        centres = choose_centres(sample, np.ones(len(sample)))
        centres[list(self._categorical)] = 0
        spare = 0, padded_size(len(sample)) - len(sample)
        weights: Any = np.pad(np.ones(len(sample), dtype), spare)
        width, parts = max(1, _SAMPLE_CELLS // 8 // len(weights)), []
        for own in (slice(j, j + width) for j in range(0, len(centres), width)):
            slab = widen(np.pad(sample[:, own], (spare, (0, 0))))
            parts.append(jax.device_get(_edges(slab, centres[own], weights, max_bins)))
        edges, spreads = map(np.concatenate, zip(*parts, strict=True))

        def listed(columns: tuple[int, ...], room: int) -> np.ndarray:
            found = [listed_levels(counts[j], room) for j in columns]
            return np.array(found, dtype).reshape(len(columns), room)

        counts = dict(zip(self._categorical, self._counts, strict=True))
        wide, room = room_for_levels(
            {j: int((c > 0).sum()) for j, c in counts.items()}, max_bins - 1
        )
        levels = listed(self._categorical, max_bins - 1)
        edges[list(self._categorical)] = level_edges(levels)
        return Columns(centres, levels, edges, spreads, self._categorical, listed(wide, room), wide)


def _lengthened(values: np.ndarray, n: int) -> np.ndarray:
    """With zeros added, up to `n` rows or more."""
    spare = ((0, n - len(values)), *[(0, 0)] * (values.ndim - 1))
    return np.pad(values, spare) if n > len(values) else values


@program("max_bins")
def _edges(slab: Wide, centres: Data, weights: Array, max_bins: int) -> tuple[Array, Array]:
    return _kernels.bin_edges(slab.minus(centres), weights, max_bins)
