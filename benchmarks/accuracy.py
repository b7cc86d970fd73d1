"""Held-out error and fitting time on real tables, with every library at its defaults."""

import argparse
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

import catboost
import lightgbm
import numpy as np
import optuna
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


def _chimeraboost(table: Table, delta: float | None) -> Models:
    import chimeraboost

    shared = {"cat_features": table.categorical or None, "random_state": 0}
    if table.has_classes:
        return [chimeraboost.ChimeraBoostClassifier(**shared)]
    robust = [{"loss": "MAE"}, {"loss": "Huber", "delta": delta}]
    kind = chimeraboost.ChimeraBoostRegressor
    return [kind(**shared, **loss) for loss in ([{}] if delta is None else robust)]


class TunedLightGBM:
    """LightGBM after `N_TRIALS` of Optuna's search, each with early stopping, refitted to all rows.

    A trial is judged on three folds, or from 5,000 rows on one of them.
    """

    def __init__(self, has_classes: bool) -> None:
        self.has_classes = has_classes

    def fit(self, X: pd.DataFrame, y: np.ndarray) -> Any:
        """The refitted model."""
        kind = lightgbm.LGBMClassifier if self.has_classes else lightgbm.LGBMRegressor
        splitter = (StratifiedKFold if self.has_classes else KFold)(3)
        folds = list(splitter.split(X, y))[: 3 if len(y) < 5000 else 1]
        fixed = {"subsample_freq": 1, "verbose": -1, "n_jobs": 1}

        def score(trial: optuna.Trial) -> float:
            options = {
                "learning_rate": trial.suggest_float("learning_rate", 0.02, 0.2, log=True),
                "num_leaves": trial.suggest_int("num_leaves", 3, 127, log=True),
                "min_child_samples": trial.suggest_int("min_child_samples", 2, 100, log=True),
                "colsample_bytree": trial.suggest_float("colsample_bytree", 0.3, 1),
                "subsample": trial.suggest_float("subsample", 0.5, 1),
                "reg_lambda": trial.suggest_float("reg_lambda", 0.01, 100, log=True),
            }
            errors, rounds = [], []
            for fitted, held in folds:
                model = kind(n_estimators=2000, early_stopping_round=30, **options, **fixed)
                model.fit(X.iloc[fitted], y[fitted], eval_X=X.iloc[held], eval_y=y[held])
                errors.append(_error(model, X.iloc[held], y[held], is_dirty=False))
                rounds.append(model.best_iteration_)
            trial.set_user_attr("rounds", round(1.1 * np.mean(rounds)))
            return np.mean(errors)

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
        study.optimize(score, N_TRIALS)
        rounds = study.best_trial.user_attrs["rounds"]
        return kind(n_estimators=rounds, **study.best_params, **fixed).fit(X, y)


LIBRARIES = {
    "jaxfit": _jaxfit,
    "LightGBM": _lightgbm,
    "XGBoost": _xgboost,
    "ChimeraBoost": _chimeraboost,
    "CatBoost": _catboost,
}
if importlib.util.find_spec("chimeraboost") is None:
    print("ChimeraBoost is left out. It comes with the extra bench-accuracy.")
    del LIBRARIES["ChimeraBoost"]
N_TRIALS = 50


def splits(table: Table, most: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Folds of a fourfold split, fewer as the held-out rows make one fold's figure surer."""
    kind = StratifiedKFold if table.has_classes else KFold
    count = min(most, 4 if len(table.y) < 5000 else 2)
    yield from list(kind(4).split(table.X, table.y))[:count]


def measure(
    library: Callable[[Table, float | None], Models], table: Table, is_dirty: bool, n_splits: int
) -> tuple[float, float]:
    """The mean held-out error, and the seconds of CPU time that all the fits took."""
    X, errors, seconds = table.X, [], 0.0
    if library in (_catboost, _chimeraboost):
        X = X.assign(**{name: X[name].cat.codes for name in table.categorical})
    for fitted, held in splits(table, n_splits):
        y, delta = table.y[fitted], None
        if is_dirty:
            # The peers do not find a threshold in the target's units for themselves.
            delta = float(stats.median_abs_deviation(y := tables.corrupted(y)))
        errors.append([])
        for model in library(table, delta):
            began = time.process_time()
            fit = model.fit(X.iloc[fitted], y)
            seconds += time.process_time() - began
            errors[-1].append(_error(fit, X.iloc[held], table.y[held], is_dirty))
    return np.nanmin(np.mean(errors, axis=0)), seconds


def _error(model: Any, X: pd.DataFrame, truth: np.ndarray, is_dirty: bool) -> float:
    if hasattr(model, "predict_proba"):
        return -np.log(model.predict_proba(X)[np.arange(len(X)), truth]).mean()
    residuals = model.predict(X) - truth
    return np.abs(residuals).mean() if is_dirty else np.sqrt(np.square(residuals).mean())


def compare(names: list[str], is_dirty: bool, n_splits: int) -> None:
    title = "MAE with a tenth of the labels corrupted" if is_dirty else "RMSE or log loss"
    print(f"\nHeld-out {title}, and CPU seconds\n")
    print(
        f"| Table | Rows | {' | '.join(LIBRARIES)} | Ratio |\n|---|{'--:|' * (len(LIBRARIES) + 2)}"
    )
    ratios, of_amounts, totals = [], [], np.zeros(len(LIBRARIES))
    for table in map(tables.load, names):
        if is_dirty and table.has_classes:
            continue
        if not is_dirty:
            # These two compile, which is not timed here.
            for library in {_jaxfit, _chimeraboost} & {*LIBRARIES.values()}:
                measure(library, table, is_dirty, n_splits=1)
        found = [measure(library, table, is_dirty, n_splits) for library in LIBRARIES.values()]
        (ours, *peers), seconds = np.transpose(found)
        ratios.append(ours / min(peers))
        of_amounts += [] if table.has_classes else ratios[-1:]
        totals += seconds
        cells = " | ".join(f"{error:.5g} ({spent:.1f})" for error, spent in found)
        print(f"| {table.name} | {len(table.y):,} | {cells} | {ratios[-1]:.3f} |", flush=True)
    figures = [("the best peer's error on the median table", np.median(ratios), 0.99)]
    if not is_dirty:
        figures = [
            ("the best peer's error on each table", stats.gmean(ratios), 0.975),
            ("its error on tables of amounts", stats.gmean(of_amounts or [np.nan]), 0.98),
            ("its error on the worst table", max(ratios), 1.03),
            (f"CatBoost's {totals[-1]:.0f} s of CPU time", totals[0] / totals[-1], 0.65),
        ]
    for words, ratio, target in figures:
        verdict(f"{ratio:.3f}x {words}", f"at most {target}", ratio <= target)


def compare_with_tuned(names: list[str], n_splits: int) -> None:
    print(f"\nHeld-out RMSE or log loss, beside LightGBM after {N_TRIALS} trials\n")
    print("| Table | jaxfit | LightGBM | Ratio |\n|---|--:|--:|--:|")
    ratios, libraries = [], (_jaxfit, lambda table, _: [TunedLightGBM(table.has_classes)])
    for table in map(tables.load, names):
        found = [measure(library, table, False, n_splits) for library in libraries]
        ratios.append(found[0][0] / found[1][0])
        cells = " | ".join(f"{error:.5g} ({spent:.1f})" for error, spent in found)
        print(f"| {table.name} | {cells} | {ratios[-1]:.3f} |", flush=True)
    mean = stats.gmean(ratios)
    verdict(f"{mean:.3f}x the error of tuned LightGBM", "under 1", mean < 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    groups = {"tuning": list(tables.TUNING), "set-aside": list(tables.SET_ASIDE)}
    names = [*groups, *tables.TUNING, *tables.SET_ASIDE]
    parser.add_argument("tables", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--labels", nargs="+", choices=("clean", "corrupted"))
    parser.add_argument("--tuned", action="store_true", help="compare with tuned LightGBM alone")
    parser.add_argument("--splits", type=int, default=4, help="the most splits of a table")
    options = parser.parse_args()
    chosen = [name for given in options.tables for name in groups.get(given, [given])]
    if options.tuned:
        compare_with_tuned(chosen, options.splits)
        return
    for labels in options.labels or ("clean", "corrupted"):
        compare(chosen, labels == "corrupted", options.splits)


if __name__ == "__main__":
    main()
