"""The labels that say which group each row belongs to."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._data import spelling
from jaxfit._data.precision import Data
from jaxfit._parallel.pytree import is_traced


class Labels:
    """Distinct labels, sorted. They stay on the host, where text and 64-bit numbers are safe."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.values.flags.writeable = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and np.array_equal(self.values, other.values)

    def __hash__(self) -> int:
        return len(self.values)

    def find(self, groups: Any, n_rows: int, held: Array) -> Data:
        """Which fit has each row's label, shape `(n,)`, where fit `i` has label `held[i]`.

        If `held` is traced, a label that it lacks gets a position past its end.
        """
        given, index = _as_typed(groups, n_rows)
        values = self.values if is_traced(held) else self.values[np.asarray(held)]
        if given.dtype.kind == values.dtype.kind == "M":
            # `tolist` gives dates or integers, depending on the unit.
            unit = np.promote_types(given.dtype, values.dtype)
            given, values = given.astype(unit), values.astype(unit)
        positions = {label: i for i, label in enumerate(values.tolist())}
        if len(positions) < len(values):
            raise ValueError("This LinearFit holds several fits for one group. Keep one of each.")
        found = spelling.matched(given.tolist(), positions)
        if (found < 0).any():
            raise ValueError(f"groups holds labels that were not fitted: {given[found < 0][:5]}.")
        if is_traced(held):
            places = jnp.full(len(values), len(held)).at[held].set(jnp.arange(len(held)))
            return places[found[index]]
        return found[index]


def distinct(groups: Any, n_rows: int, name: str = "groups") -> tuple[np.ndarray, np.ndarray]:
    """The sorted labels in `groups`, and each row's position among them."""
    typed, index = _as_typed(groups, n_rows, name)
    values, places = spelling.merged(typed, name)
    return values, places[index]


def _as_typed(groups: Any, n_rows: int, name: str = "groups") -> tuple[np.ndarray, np.ndarray]:
    if is_traced(groups):
        raise TypeError("groups decides the shape of the result, so it cannot be traced.")
    labels = np.asarray(groups)
    if labels.dtype.kind == "U" and isinstance(groups, list | tuple):
        # NumPy would turn a NaN or a number among the text into more text.
        labels = np.asarray(groups, object)
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} must have one label for each of {n_rows} rows, not {labels.shape}."
        )
    try:
        values, index = np.unique(labels.ravel(), return_inverse=True)
        complete = bool((values == values).all()) and None not in values.tolist()
    except TypeError:
        complete = False
    if not complete:
        raise ValueError(
            f"{name} must hold labels of one kind, with none missing. Drop the rows that have no "
            "label, or give them one."
        )
    return values, index
