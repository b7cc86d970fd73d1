"""The leading boosters under one set of options. Each is imported only when it is asked for."""

import importlib.util
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

RATE, QUANTILE = 0.1, 0.9
MODULES = {
    "hessboost": "hessboost",
    "bonsai": "bonsai",
    "LightGBM": "lightgbm",
    "XGBoost": "xgboost",
    "CatBoost": "catboost",
    "scikit-learn": "sklearn",
    "statsmodels": "statsmodels",
    "glum": "glum",
    "pyfixest": "pyfixest",
    "SciPy": "scipy",
}
"""Every peer, and the module that it is imported as."""


class Job(NamedTuple):
    """What every library is to fit."""

    n_trees: int = 100
    depth: int = 6
    loss: str = "squared"
    """Or `huber`, `absolute`, `quantile`, `poisson`, or `own` for a pseudo-Huber loss that the user
    writes. The peers' Huber losses need a threshold in the target's units, and get 1."""
    n_classes: int = 0
    """Zero for a regression. Classes have log loss."""
    leaves: int = 0
    """If not zero, trees grow leaf-wise to this many leaves, at any depth."""
    threads: int = os.cpu_count() or 1

    def objective(self, **by_loss: dict[str, Any]) -> dict[str, Any]:
        """A peer's options for the loss. Its classifier picks log loss by itself."""
        return {} if self.n_classes else by_loss[self.loss]


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(MODULES[name]) is not None


def pseudo_huber_derivatives(y: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradient of `sqrt(1 + r**2)`, and `gradient / r` in place of its vanishing curvature."""
    residuals = np.asarray(raw, np.float32).ravel() - y
    weights = 1 / np.sqrt(1 + residuals * residuals)
    return residuals * weights, weights


def lightgbm(job: Job) -> Any:
    from lightgbm import LGBMClassifier, LGBMRegressor

    return (LGBMClassifier if job.n_classes else LGBMRegressor)(
        **job.objective(
            squared={"objective": "l2"},
            huber={"objective": "huber", "alpha": 1.0},
            absolute={"objective": "l1"},
            quantile={"objective": "quantile", "alpha": QUANTILE},
            poisson={"objective": "poisson"},
            own={"objective": pseudo_huber_derivatives},
        ),
        n_estimators=job.n_trees,
        learning_rate=RATE,
        max_depth=-1 if job.leaves else job.depth,
        num_leaves=job.leaves or 2**job.depth,
        n_jobs=job.threads,
        verbose=-1,
    )


def _xgboost_options(job: Job) -> dict[str, Any]:
    """These serve hessboost too, which takes XGBoost's names."""
    options = job.objective(
        squared={"objective": "reg:squarederror"},
        huber={"objective": "reg:pseudohubererror"},
        absolute={"objective": "reg:absoluteerror"},
        quantile={"objective": "reg:quantileerror", "quantile_alpha": QUANTILE},
        poisson={"objective": "count:poisson"},
        own={"objective": pseudo_huber_derivatives},
    )
    options |= {"n_estimators": job.n_trees, "learning_rate": RATE, "n_jobs": job.threads}
    if job.leaves:
        return options | {"max_depth": 0, "max_leaves": job.leaves, "grow_policy": "lossguide"}
    return options | {"max_depth": job.depth}


def xgboost(job: Job) -> Any:
    from xgboost import XGBClassifier, XGBRegressor

    return (XGBClassifier if job.n_classes else XGBRegressor)(**_xgboost_options(job))


def hessboost(job: Job) -> Any:
    from hessboost.sklearn import HessboostClassifier, HessboostRegressor

    if job.loss == "own":
        return _HessboostWithOwnLoss(job)
    options = _xgboost_options(job)
    if job.loss == "quantile":
        options["params"] = {"quantile_alpha": options.pop("quantile_alpha")}
    return (HessboostClassifier if job.n_classes else HessboostRegressor)(**options)


class _HessboostWithOwnLoss(NamedTuple):
    """hessboost's estimators take no function as their objective, but its `train` does."""

    job: Job

    def fit(self, X: np.ndarray, y: np.ndarray) -> Any:
        from hessboost import DMatrix, train

        return train(
            {"eta": RATE, "max_depth": self.job.depth, "nthread": self.job.threads},
            DMatrix(X, label=y),
            self.job.n_trees,
            obj=lambda raw, _: pseudo_huber_derivatives(y, raw),
        )


def bonsai(job: Job) -> Any:
    from bonsai import BonsaiClassifier, BonsaiRegressor

    return (BonsaiClassifier if job.n_classes else BonsaiRegressor)(
        **job.objective(
            squared={"objective": "mse"},
            huber={"objective": "huber"},
            absolute={"objective": "mae"},
            quantile={"objective": "quantile", "quantile_alpha": QUANTILE},
            poisson={"objective": "poisson"},
        ),
        n_iters=job.n_trees,
        learning_rate=RATE,
        max_depth=min(job.leaves, 255) or job.depth,
        max_leaves=job.leaves or 2**job.depth,
        grower="leafwise" if job.leaves else "depthwise",
        n_threads=job.threads,
    )


def catboost(job: Job) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    return (CatBoostClassifier if job.n_classes else CatBoostRegressor)(
        **job.objective(squared={"loss_function": "RMSE"}, absolute={"loss_function": "MAE"}),
        iterations=job.n_trees,
        learning_rate=RATE,
        depth=job.depth,
        thread_count=job.threads,
        allow_writing_files=False,
        verbose=0,
    )


def default_catboost(has_classes: bool = False, **options: Any) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    make = CatBoostClassifier if has_classes else CatBoostRegressor
    return make(allow_writing_files=False, verbose=0, **options)


LEADERS = {"LightGBM": lightgbm, "XGBoost": xgboost, "CatBoost": catboost}
"""The best-known boosters, which serve nearly every task."""
BOOSTERS = {"hessboost": hessboost, "bonsai": bonsai} | LEADERS
FASTEST = "hessboost", "bonsai", "LightGBM", "XGBoost"
"""At equal trees CatBoost is slower than these, and its oblivious trees are less accurate."""


def boosters(job: Job, names: Iterable[str], is_small: bool = False) -> dict[str, Any]:
    """An unfitted estimator of each of these peers that is installed.

    Small work is also tried on one thread, since threads can cost more there than they gain.
    """
    models = {}
    for name in filter(is_installed, names):
        models[name] = BOOSTERS[name](job)
        if is_small:
            models[f"{name}, one thread"] = BOOSTERS[name](job._replace(threads=1))
    return models
