"""The leading boosters under one set of options. Each is imported only when it is asked for."""

import os
from typing import Any, NamedTuple

RATE = 0.1


class Job(NamedTuple):
    """What every library is to fit."""

    n_trees: int = 100
    depth: int = 6
    is_robust: bool = False
    """The peers' Huber losses need a threshold in the target's units, so they use absolute loss."""

    def __str__(self) -> str:
        loss = "Huber beside absolute loss" if self.is_robust else "squared loss"
        return f"{self.n_trees} trees of depth {self.depth}, {loss}"


def lightgbm(job: Job, on_gpu: bool = False) -> Any:
    """Its builds on PyPI have no CUDA support, so it always runs on the CPU."""
    from lightgbm import LGBMRegressor

    return LGBMRegressor(
        objective="l1" if job.is_robust else "l2",
        n_estimators=job.n_trees,
        learning_rate=RATE,
        max_depth=job.depth,
        num_leaves=2**job.depth,
        n_jobs=os.cpu_count(),
        verbose=-1,
    )


def xgboost(job: Job, on_gpu: bool = False) -> Any:
    from xgboost import XGBRegressor

    return XGBRegressor(
        objective="reg:absoluteerror" if job.is_robust else "reg:squarederror",
        n_estimators=job.n_trees,
        learning_rate=RATE,
        max_depth=job.depth,
        n_jobs=os.cpu_count(),
        device="cuda" if on_gpu else "cpu",
    )


def catboost(job: Job, on_gpu: bool = False) -> Any:
    from catboost import CatBoostRegressor

    return CatBoostRegressor(
        loss_function="MAE" if job.is_robust else "RMSE",
        iterations=job.n_trees,
        learning_rate=RATE,
        depth=job.depth,
        thread_count=os.cpu_count(),
        task_type="GPU" if on_gpu else "CPU",
        allow_writing_files=False,
        verbose=0,
    )


def sklearn(job: Job, on_gpu: bool = False) -> Any:
    """It always runs on the CPU."""
    from sklearn.ensemble import HistGradientBoostingRegressor

    return HistGradientBoostingRegressor(
        loss="absolute_error" if job.is_robust else "squared_error",
        max_iter=job.n_trees,
        learning_rate=RATE,
        max_depth=job.depth,
        max_leaf_nodes=None,
        early_stopping=False,
    )


LEADERS = {"LightGBM": lightgbm, "XGBoost": xgboost, "CatBoost": catboost}
