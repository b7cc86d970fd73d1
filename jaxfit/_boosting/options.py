"""The options of a fit, and their checks."""

from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxfit._data.arrays import as_scalar
from jaxfit._data.checks import NON_NEGATIVE_FINITE, Range
from jaxfit._kernels import TreeCapacity, n_words
from jaxfit._parallel.pytree import is_traced
from jaxfit._trees.options import Groups


class Layout(NamedTuple):
    """The options that decide shapes and code paths. Changing one compiles again."""

    room: TreeCapacity
    max_depth: int
    interactions: Groups | None
    max_bins: int
    line_search: str
    categorical: tuple[int, ...]
    high_cardinality: tuple[int, ...]
    n_levels: int
    """The categorical columns that may have more levels than bins, and the room for those."""
    monotone: tuple[int, ...]
    mesh: Mesh | None
    limits_rows: bool
    """Whether `min_leaf_weight` is automatic, and so counts rows whatever they weigh."""
    validates: bool
    is_traced: bool
    """Whether a transform hides some input. If not, the host has checked every value and nothing
    can ask for derivatives, which makes a far smaller program."""
    has_metric: bool = False

    @property
    def by_leaf(self) -> bool:
        return self.line_search == "leaf"

    @property
    def is_categorical(self) -> np.ndarray:
        return np.isin(np.arange(len(self.monotone)), self.categorical)

    @property
    def level_shape(self) -> tuple[int, int]:
        return len(self.high_cardinality), self.n_levels

    @property
    def n_words(self) -> int:
        return n_words(self.max_bins) if self.categorical else 0


class Settings(NamedTuple):
    """The options that are numbers. None means automatic, or not in use."""

    learning_rate: Any
    min_leaf_weight: Any
    l2: Any
    subsample: Any
    colsample: Any
    patience: Any


_SHARE = Range(lambda share: (share > 0) & (share <= 1), "in (0, 1]")
RANGES = {
    "learning_rate": _SHARE,
    "min_leaf_weight": NON_NEGATIVE_FINITE,
    "l2": NON_NEGATIVE_FINITE,
    "subsample": _SHARE,
    "colsample": _SHARE,
    "patience": Range(lambda n: (n >= 1) & (n % 1 == 0), "a whole number of rounds, from 1"),
}


def as_settings(given: Settings) -> Settings:
    """Checked numbers of the working dtype."""
    optional = "min_leaf_weight", "l2", "patience"
    checked = {
        name: as_scalar(value, name, RANGES[name])
        for name, value in given._asdict().items()
        if value is not None or name not in optional
    }
    # A fit that keeps everything has no sampling to compile or to run.
    shares = {name: checked[name] for name in ("subsample", "colsample")}
    whole = {name: None for name, share in shares.items() if not is_traced(share) and share == 1}
    return given._replace(**checked | whole)


def as_monotone(monotone: Any, n_columns: int, categorical: tuple[int, ...]) -> tuple[int, ...]:
    """One of -1, 0 and 1 for each column."""
    if monotone is None:
        return (0,) * n_columns
    if is_traced(monotone):
        raise TypeError("monotone decides a code path, so it cannot be traced. Close over it.")
    signs = np.atleast_1d(np.asarray(monotone))
    if signs.shape != (n_columns,) or not np.isin(signs, (-1, 0, 1)).all():
        raise ValueError(
            f"monotone must hold -1, 0 or 1 for each of the {n_columns} columns, not {monotone!r}."
        )
    if unordered := [index for index in categorical if signs[index]]:
        raise ValueError(f"monotone must be 0 for the categorical columns {unordered}.")
    return tuple(int(sign) for sign in signs)
