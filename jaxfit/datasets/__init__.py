"""Small public-domain tables, as float64 NumPy arrays."""

from importlib import resources

import numpy as np

__all__ = ["engel", "stackloss"]


def engel() -> tuple[np.ndarray, np.ndarray]:
    """Engel's 235 Belgian working-class households of 1857, from Koenker and Bassett (1982).

    Returns:
        Yearly income and yearly spending on food, in francs. Each has shape `(235,)`.
    """
    table = _read("engel.csv")
    return table[:, 0], table[:, 1]


def stackloss() -> tuple[np.ndarray, np.ndarray]:
    """21 days of a plant that oxidises ammonia to nitric acid, from Brownlee (1965).

    Returns:
        X: `(21, 3)`. Air flow, cooling water temperature and acid concentration.
        y: `(21,)`. The ammonia that escapes, in tenths of a percent.
    """
    table = _read("stackloss.csv")
    return table[:, :-1], table[:, -1]


def _read(name: str) -> np.ndarray:
    with (resources.files(__name__) / name).open() as file:
        return np.loadtxt(file, delimiter=",", skiprows=1)
