"""A table of bin edges that stores only those in use, for very many columns with few each."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._jax.pytree import Pytree, static


class Ragged(Pytree):
    """Stands in for a `(p, width)` array whose rows rise, and end in any number of +inf."""

    values: Any
    """The rows in turn, without those ends. One more +inf keeps it from being empty."""
    starts: Any
    """`(p + 1,)` int32."""
    width: int = static()

    @classmethod
    def of(cls, table: Any) -> Self:
        if isinstance(table, cls):
            return table
        p, width = table.shape
        return cls(table.ravel(), width * jnp.arange(p + 1, dtype=jnp.int32), width)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.starts.shape[:-1], self.starts.shape[-1] - 1, self.width

    @property
    def lengths(self) -> Any:
        return self.starts[1:] - self.starts[:-1]

    def is_sound(self) -> bool:
        """Whether NumPy arrays, with any leading axes, hold what this class describes."""
        size, lengths = self.values.shape[-1], np.diff(self.starts)
        ends = self.starts[..., :1] == 0, self.starts[..., -1:] < size
        if not (lengths.size and np.all(ends) and ((lengths >= 0) & (lengths < self.width)).all()):
            return False
        begins = np.zeros(self.values.shape, bool)
        np.put_along_axis(begins, self.starts, True, -1)
        is_rising = begins[..., 1:] | (self.values[..., :-1] <= self.values[..., 1:])
        return bool(is_rising.all() and not np.isnan(self.values).any())

    def __getitem__(self, index: Any) -> Any:
        """`[rows]`, or `[rows, places]` for two arrays of indices."""
        if not isinstance(index, tuple):
            rows = np.arange(self.shape[0])[index][..., None]
            index = rows, np.arange(self.width).reshape(*[1] * (rows.ndim - 1), -1)
        xp = jnp if any(isinstance(a, Array) for a in jax.tree.leaves((self, index))) else np
        (rows, places), starts = index, xp.asarray(self.starts)
        at = starts[rows] + places
        return xp.where(at < starts[rows + 1], xp.take(self.values, at, mode="clip"), xp.inf)

    def count_below(self, rows: Array, values: Array) -> Array:
        """For each value, how many lie below it in its own row."""
        at, ends = jnp.asarray(self.starts)[rows], jnp.asarray(self.starts)[rows + 1]
        first = at
        for power in reversed(range(self.width.bit_length())):
            after = at + 2**power
            is_below = jnp.take(self.values, after - 1, mode="clip") < values
            at = jnp.where((after <= ends) & is_below, after, at)
        return at - first
