"""Small public tables, as NumPy arrays. All but `gapminder` are in the public domain."""

import csv
from importlib import resources

import numpy as np

__all__ = ["engel", "gapminder", "stackloss"]


def engel() -> tuple[np.ndarray, np.ndarray]:
    """Engel's 235 Belgian working-class households of 1857, from Koenker and Bassett (1982).

    Returns:
        Yearly income and yearly spending on food, in francs. Each has shape `(235,)`.
    """
    table = _read("engel.csv")
    return table[:, 0], table[:, 1]


def gapminder() -> dict[str, np.ndarray]:
    """A panel of 142 countries, every five years from 1952 to 2007.

    The data is from [Gapminder](https://www.gapminder.org/data/), under the licence
    [CC BY 3.0](https://creativecommons.org/licenses/by/3.0/). This is Jennifer Bryan's excerpt of
    it, the R package `gapminder` (CC0), with other names for three columns.

    Returns:
        Columns of shape `(1704,)`, for `pandas.DataFrame` or `polars.DataFrame`: `country`,
        `continent`, `year`, `life_expectancy` at birth in years, `population`, and
        `gdp_per_capita` in US dollars, adjusted for inflation.
    """
    with (resources.files(__name__) / "gapminder.csv").open(encoding="utf-8") as file:
        columns = zip(*csv.reader(file), strict=True)
    dtypes = str, str, np.int64, np.float64, np.int64, np.float64
    pairs = zip(columns, dtypes, strict=True)
    return {column[0]: np.array(column[1:]).astype(dtype) for column, dtype in pairs}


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
