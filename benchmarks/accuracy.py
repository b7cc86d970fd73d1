"""Held-out error of `fit_boosting` beside LightGBM, XGBoost and CatBoost on real tables."""

from collections.abc import Callable
from typing import Any

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from scipy import stats

import jaxfit
from benchmarks.tables import Table, tables
from benchmarks.timing import verdict
from jaxfit import losses

TREES, DEPTH, RATE = 200, 6, 0.1
TARGETS = {"clean": 1.02, "dirty": 1.04}

Split = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The training table and labels, and the held-out table."""


def main() -> None:
    for labels, target in TARGETS.items():
        print(f"\nHeld-out MAE or log loss, {labels} labels, {TREES} trees of depth {DEPTH}\n")
        print(f"| Table | Task | jaxfit | {' | '.join(PEERS)} | Ratio |\n|---|---|{'--:|' * 5}")
        ratios = []
        for table in tables():
            if labels == "dirty" and table.task != "regression":
                continue
            ours, *peers = (error(fit, table, labels) for fit in (_jaxfit, *PEERS.values()))
            ratios.append(ours / min(peers))
            figures = " | ".join(f"{figure:.5g}" for figure in (ours, *peers))
            print(f"| {table.name} | {table.task} | {figures} | {ratios[-1]:.3f} |", flush=True)
        mean = stats.gmean(ratios)
        verdict(f"{mean:.3f}x the best peer on each table", f"at most {target}", mean <= target)


def error(fit: Callable[[Table, Split], list[np.ndarray]], table: Table, labels: str) -> float:
    """The least error, on the last quarter of the rows, among the predictions that `fit` gives."""
    n = len(table.y) * 3 // 4
    y, truth = table.y[:n], table.y[n:]
    if labels == "dirty":
        y = y + 50 * y.std() * (np.random.default_rng(0).random(n) < 0.1)
    candidates = fit(table, (table.X[:n], y, table.X[n:]))
    if table.task == "regression":
        return np.nanmin([np.abs(predictions - truth).mean() for predictions in candidates])
    return min(-np.log(chances[np.arange(len(truth)), truth]).mean() for chances in candidates)


def _jaxfit(table: Table, split: Split) -> list[np.ndarray]:
    X, y, X_new = split
    loss: losses.Loss = losses.Huber()
    if table.task != "regression":
        loss = losses.Logistic() if table.task == "binary" else losses.Softmax(table.y.max() + 1)
    shared = {"n_trees": TREES, "max_depth": DEPTH, "learning_rate": RATE}
    model = jaxfit.fit_boosting(X, y, loss, categorical=table.categorical, **shared)
    found = np.asarray(model.predict(X_new), np.float64)
    return [np.column_stack([1 - found, found]) if table.task == "binary" else found]


def _lightgbm(table: Table, split: Split) -> list[np.ndarray]:
    shared = {"n_estimators": TREES, "max_depth": DEPTH, "num_leaves": 2**DEPTH, "verbose": -1}
    choices = [{"objective": name, "alpha": _delta(split)} for name in ("l1", "l2", "huber")]
    kinds = lightgbm.LGBMRegressor, lightgbm.LGBMClassifier
    return _predictions(table, split, kinds, shared, choices, _categories)


def _xgboost(table: Table, split: Split) -> list[np.ndarray]:
    shared = {"n_estimators": TREES, "max_depth": DEPTH, "enable_categorical": True}
    choices: list[dict[str, Any]] = [
        {"objective": "reg:absoluteerror"},
        {"objective": "reg:squarederror"},
        {"objective": "reg:pseudohubererror", "huber_slope": _delta(split)},
    ]
    kinds = xgboost.XGBRegressor, xgboost.XGBClassifier
    return _predictions(table, split, kinds, shared, choices, _categories)


def _catboost(table: Table, split: Split) -> list[np.ndarray]:
    shared = {"iterations": TREES, "depth": DEPTH, "cat_features": table.categorical}
    shared |= {"allow_writing_files": False, "verbose": 0}
    choices = [{"loss_function": name} for name in ("MAE", "RMSE", f"Huber:delta={_delta(split)}")]
    kinds = catboost.CatBoostRegressor, catboost.CatBoostClassifier
    return _predictions(table, split, kinds, shared, choices, lambda c: c.fillna(-1).astype(int))


PEERS = {"LightGBM": _lightgbm, "XGBoost": _xgboost, "CatBoost": _catboost}


def _delta(split: Split) -> float:
    """A Huber threshold in the target's units, which the peers do not find for themselves."""
    return float(np.median(np.abs(split[1] - np.median(split[1])))) or 1.0


def _categories(codes: pd.Series) -> pd.Series:
    return codes.astype("Int64").astype(pd.CategoricalDtype(range(int(codes.max()) + 1)))


def _predictions(
    table: Table,
    split: Split,
    kinds: tuple[Any, Any],
    shared: dict[str, Any],
    regression_losses: list[dict[str, Any]],
    encode: Callable[[pd.Series], pd.Series],
) -> list[np.ndarray]:
    """A peer's predictions under each loss that it offers for the task."""
    (X, y, X_new), (regressor, classifier) = split, kinds
    frame = pd.DataFrame(np.concatenate([X, X_new]))
    for column in table.categorical:
        frame[column] = encode(frame[column])
    train, new = frame[: len(X)], frame[len(X) :]
    if table.task != "regression":
        return [classifier(learning_rate=RATE, **shared).fit(train, y).predict_proba(new)]
    models = (regressor(learning_rate=RATE, **shared, **loss) for loss in regression_losses)
    return [model.fit(train, y).predict(new) for model in models]


if __name__ == "__main__":
    main()
