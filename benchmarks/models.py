"""What is done with a fitted booster: predicting, explaining, saving and exporting."""

import importlib
import pickle
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import jaxfit
from benchmarks import peers
from benchmarks.boosting import DEFAULT_COLUMNS, at_defaults
from benchmarks.jobs import boost, table
from benchmarks.peers import Job
from benchmarks.report import Contest, Size, at_sizes, shape
from jaxfit.sklearn import BoostingRegressor

TRAINING_ROWS = 20_000
"""These fill trees of depth 6, whose shape is all that matters to the time of their use."""
MANY_ROWS, N_REQUESTS = 300_000, 100


def _equal_trees(size: Size) -> Iterator[Contest]:
    """These share a process, and so their fits. No two of them run the same program."""
    job, training = Job(size.rounds(100)), table(size.rows, 0)
    ours = boost(job, *training)
    # CatBoost's oblivious trees are another kind of model, which `_default_models` times.
    models = {name: m.fit(*training) for name, m in peers.boosters(job, peers.FASTEST).items()}
    X, y = table(size.scaled(MANY_ROWS, 2000), 1)
    predictors = {name: model.predict for name, model in models.items()}
    for rows in 1000, len(y):
        yield _predicting("`predict`", ours.predict, predictors, X[:rows], y[:rows])
        work, jitted = "`predict` under `jit`", jax.jit(lambda model, X: model.predict(X))
        contest = _predicting(work, partial(jitted, ours), predictors, X[:rows], y[:rows])
        yield contest._replace(target=1 if rows == 1000 else 2)
    if "hessboost" in models:
        booster = models["hessboost"].get_booster()
        predictors["hessboost"] = lambda row: booster.predict_row(row[0])
    yield _serving("`predict`", ours.predict, predictors, X)
    for rows in 10, size.scaled(2000, 20):
        contest = _explaining("`explain`", ours, models, X[:rows])
        yield contest._replace(target=1 if rows == 10 else 2, rivals=("XGBoost",))


def _default_models(size: Size) -> Iterator[Contest]:
    training = table(size.rows, 0, DEFAULT_COLUMNS)
    ours, catboost = (model.fit(*training) for model in at_defaults(size))
    X, y = table(size.scaled(MANY_ROWS, 2000), 1, DEFAULT_COLUMNS)
    arguments = "`predict` of default models", ours.predict, {"CatBoost": catboost.predict}
    yield _serving(*arguments, X)._replace(target=2)
    yield _predicting(*arguments, X, y)._replace(target=1.5)
    for rows in 10, size.scaled(2000, 20):
        yield _explaining("`explain` of default models", ours, {"CatBoost": catboost}, X[:rows])


def _predicting(
    work: str, ours: Callable, others: dict[str, Callable], X: np.ndarray, y: np.ndarray
) -> Contest:
    def call(predict: Callable) -> np.ndarray:
        return np.asarray(predict(X))

    calls = {name: partial(call, predict) for name, predict in others.items()}
    return Contest(work, shape(X), partial(call, ours), calls, lambda p: np.abs(p - y).mean())


def _serving(work: str, ours: Callable, others: dict[str, Callable], X: Any) -> Contest:
    """So few rows measure no error."""
    requests = [X[row : row + 1] for row in range(N_REQUESTS)]

    def serve(predict: Callable) -> None:
        for request in requests:
            np.asarray(predict(request))

    calls = {name: partial(serve, predict) for name, predict in others.items()}
    return Contest(work, f"{N_REQUESTS} calls of one row", partial(serve, ours), calls)


def _explaining(work: str, ours: Any, models: dict[str, Any], X: np.ndarray) -> Contest:
    # `explain` imports shap, which is no part of its first call.
    importlib.import_module("shap")
    calls = {name: partial(_shap_values, name, model, X) for name, model in models.items()}
    return Contest(work, shape(X), lambda: jaxfit.explain(ours, X).values, calls)


def _shap_values(name: str, model: Any, X: np.ndarray) -> np.ndarray:
    library = importlib.import_module(peers.MODULES[name])
    if name == "CatBoost":
        return model.get_feature_importance(library.Pool(X), type="ShapValues")
    if name == "LightGBM":
        return model.predict(X, pred_contrib=True)
    if name == "bonsai":
        return model.pred_contribs(X)
    return model.get_booster().predict(library.DMatrix(X), pred_contribs=True)


def _frames(size: Size) -> Iterator[Contest]:
    """The estimator, on a frame in which three of the columns are categories."""
    job, n = Job(size.rounds(100)), size.rows
    X, y = table(n + size.scaled(100_000, 1000), 0)
    frame = pd.DataFrame(X, dtype=np.float64).add_prefix("x")
    for name in "x1", "x5", "x12":
        frame[name] = pd.qcut(frame[name], 12, list("abcdefghijkl"))
    options = {"n_trees": job.n_trees, "max_depth": job.depth, "learning_rate": peers.RATE}
    ours = BoostingRegressor("squared", calibration_fraction=0.1, **options).fit(frame[:n], y[:n])
    models = peers.boosters(job, ["hessboost", "LightGBM"], is_small=True)
    others = {name: model.fit(frame[:n], y[:n]).predict for name, model in models.items()}
    arguments = "`predict` from a frame with categories", ours.predict, others
    yield _serving(*arguments, frame[n:])
    yield _predicting(*arguments, frame[n:], y[n:])
    for rows in frame[n : n + 100], frame[n:]:
        yield Contest("`predict_interval`", shape(rows), partial(ours.predict_interval, rows), {})


def _files(size: Size) -> Iterator[Contest]:
    """The peers go through pickle, which holds their own binary formats."""
    importlib.import_module("onnx")
    training = table(size.rows, 0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.npz")

        def with_jaxfit(model: jaxfit.Ensemble) -> Any:
            jaxfit.save(model, path)
            return jaxfit.load(path)

        def with_pickle(model: Any) -> Any:
            path.write_bytes(pickle.dumps(model))
            return pickle.loads(path.read_bytes())

        for job in Job(size.rounds(20)), Job(size.rounds(500)):
            ours, trees = boost(job, *training), f"{job.n_trees} trees"
            models = peers.boosters(job, peers.FASTEST)
            calls = {name: partial(with_pickle, m.fit(*training)) for name, m in models.items()}
            yield Contest("`save` and `load`", trees, partial(with_jaxfit, ours), calls)
            yield Contest("`to_onnx`", trees, partial(jaxfit.to_onnx, ours), {})


_row = partial(at_sizes, "Fitted boosters")
ROWS = {
    "equal-trees": _row(_equal_trees, {TRAINING_ROWS: 1}),
    "default-models": _row(_default_models, {5000: 1}),
    "frames": _row(_frames, {TRAINING_ROWS: 1}),
    "model-files": _row(_files, {2000: 1}),
}
