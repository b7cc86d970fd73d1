"""Held-out error and fitting time on real tables, with every library at its defaults."""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from scipy import stats
from sklearn.model_selection import KFold, StratifiedKFold

from benchmarks import tables
from benchmarks.tables import Table
from benchmarks.timing import verdict
from jaxfit.sklearn import BoostingClassifier, BoostingRegressor

Models = list[Any]
"""Of a library's several robust losses, the best on the held-out rows counts."""


def _jaxfit(table: Table, delta: float | None) -> Models:
    if table.has_classes:
        return [BoostingClassifier()]
    return [BoostingRegressor() if delta is None else BoostingRegressor("huber")]


def _lightgbm(table: Table, delta: float | None) -> Models:
    kind = lightgbm.LGBMClassifier if table.has_classes else lightgbm.LGBMRegressor
    robust = [{"objective": "l1"}, {"objective": "huber", "alpha": delta}]
    return [kind(verbose=-1, **loss) for loss in ([{}] if delta is None else robust)]


def _xgboost(table: Table, delta: float | None) -> Models:
    kind = xgboost.XGBClassifier if table.has_classes else xgboost.XGBRegressor
    smooth = {"objective": "reg:pseudohubererror", "huber_slope": delta}
    robust = [{"objective": "reg:absoluteerror"}, smooth]
    return [kind(enable_categorical=True, **loss) for loss in ([{}] if delta is None else robust)]


def _catboost(table: Table, delta: float | None) -> Models:
    kind = catboost.CatBoostClassifier if table.has_classes else catboost.CatBoostRegressor
    shared = {"cat_features": table.categorical, "allow_writing_files": False, "verbose": 0}
    robust = [{"loss_function": name} for name in ("MAE", f"Huber:delta={delta}")]
    return [kind(**shared, **loss) for loss in ([{}] if delta is None else robust)]


LIBRARIES = {"jaxfit": _jaxfit, "LightGBM": _lightgbm, "XGBoost": _xgboost, "CatBoost": _catboost}


def splits(table: Table, most: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Folds of a fourfold split, fewer as the held-out rows make one fold's figure surer."""
    kind = StratifiedKFold if table.has_classes else KFold
    count = min(most, 4 if len(table.y) < 5000 else 2)
    yield from list(kind(4).split(table.X, table.y))[:count]


def measure(
    library: Callable[[Table, float | None], Models], table: Table, is_dirty: bool, n_splits: int
) -> tuple[float, float]:
    """The mean held-out error, and the seconds that all the fits took."""
    X, errors, seconds = table.X, [], 0.0
    if library is _catboost:
        X = X.assign(**{name: X[name].cat.codes for name in table.categorical})
    for fitted, held in splits(table, n_splits):
        y, delta = table.y[fitted], None
        if is_dirty:
            # The peers do not find a threshold in the target's units for themselves.
            delta = float(stats.median_abs_deviation(y := tables.corrupted(y)))
        errors.append([])
        for model in library(table, delta):
            began = time.perf_counter()
            model.fit(X.iloc[fitted], y)
            seconds += time.perf_counter() - began
            errors[-1].append(_error(model, X.iloc[held], table.y[held], is_dirty))
    return np.nanmin(np.mean(errors, axis=0)), seconds


def _error(model: Any, X: pd.DataFrame, truth: np.ndarray, is_dirty: bool) -> float:
    if hasattr(model, "predict_proba"):
        return -np.log(model.predict_proba(X)[np.arange(len(X)), truth]).mean()
    residuals = model.predict(X) - truth
    return np.abs(residuals).mean() if is_dirty else np.sqrt(np.square(residuals).mean())


def compare(names: list[str], is_dirty: bool, n_splits: int) -> None:
    title = "MAE with a tenth of the labels corrupted" if is_dirty else "RMSE or log loss"
    print(f"\nHeld-out {title}, and seconds\n")
    print(f"| Table | Rows | {' | '.join(LIBRARIES)} | Ratio |\n|---|{'--:|' * 6}")
    ratios, totals = [], np.zeros(len(LIBRARIES))
    for table in map(tables.load, names):
        if is_dirty and table.has_classes:
            continue
        found = [measure(library, table, is_dirty, n_splits) for library in LIBRARIES.values()]
        (ours, *peers), seconds = np.transpose(found)
        ratios.append(ours / min(peers))
        totals += seconds
        cells = " | ".join(f"{error:.5g} ({spent:.1f})" for error, spent in found)
        print(f"| {table.name} | {len(table.y):,} | {cells} | {ratios[-1]:.3f} |", flush=True)
    mean, target = stats.gmean(ratios), 1.0 if is_dirty else 0.99
    verdict(f"{mean:.3f}x the best peer on each table", f"at most {target}", mean <= target)
    if not is_dirty:
        verdict(f"{max(ratios):.3f}x on the worst table", "at most 1.04", max(ratios) <= 1.04)
        time_ratio = totals[0] / totals[-1]
        verdict(f"{time_ratio:.2f}x CatBoost's {totals[-1]:.0f} s", "at most 1", time_ratio <= 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    groups = {"tuning": list(tables.TUNING), "set-aside": list(tables.SET_ASIDE)}
    names = [*groups, *tables.TUNING, *tables.SET_ASIDE]
    parser.add_argument("tables", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--labels", nargs="+", choices=("clean", "corrupted"))
    parser.add_argument("--splits", type=int, default=4, help="the most splits of a table")
    options = parser.parse_args()
    chosen = [name for given in options.tables for name in groups.get(given, [given])]
    for labels in options.labels or ("clean", "corrupted"):
        compare(chosen, labels == "corrupted", options.splits)


if __name__ == "__main__":
    main()
