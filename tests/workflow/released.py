"""The model files and pickles that releases have written, and the rows that they are asked about.

Running this file adds, to the current format's folder, each model that has no file or whose arrays
this format has changed. It replaces none: every later release must open them as they are.
"""

import io
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse

import jaxfit
from jaxfit import losses
from jaxfit._io.files import VERSION
from jaxfit.sklearn import BoostingClassifier, BoostingRegressor, LinearClassifier, RobustRegressor

HERE = Path(__file__).parent
N = 240

# The stream of RandomState is frozen, unlike that of default_rng.
_draw = np.random.RandomState(0)
x, _noise, _codes = _draw.normal(size=N), _draw.normal(size=N), _draw.randint(6, size=N)
_seconds = _draw.randint(300, size=N)
y = 2 * x + (_codes % 2) + _seconds / 100 + 0.3 * _noise + 30 * (np.arange(N) % 40 == 0)
X = np.c_[x, _codes, 1.7e9 + _seconds]
GAPS = np.where((np.arange(N) % 9 == 0)[:, None], X * [np.nan, 1, 1], X)
GROUPS = np.array(["east", "west", "north"])[_codes % 3]
FRAME = pd.DataFrame(
    {
        "size": x,
        "colour": np.array(["red", "green", "blue", "grün", None, "grey"])[_codes],
        "at": pd.to_datetime(1_700_000_000 + _seconds, unit="s", utc=True),
    }
)
SPARSE = sparse.hstack([GAPS * (x > -1)[:, None], sparse.eye_array(N, 600)], format="csr")
CLASSES = np.array(["low", "mid", "high"])[np.digitize(y, [1, 3])]
LABELS = pd.DataFrame({"region": GROUPS, "minute": _seconds // 60})
# Over 1,000 levels, and a missing one, which an estimator absorbs.
SHOPS = pd.DataFrame({"size": np.tile(x, 9), "shop": [f"s{i % 1080}" for i in range(9 * N)]})
SHOPS.loc[:1, "shop"] = None
SMALL = {"n_trees": 6, "max_depth": 3, "max_bins": 16, "learning_rate": 0.5}


def own_loss(predictions, targets, power):
    return jnp.exp(predictions) - targets**power * predictions


def wave(params, x):
    return params["size"] * x + params["shape"][0] * jnp.cos(x) + params["shape"][1]


def _boost(targets, loss, **options):
    return jaxfit.fit_boosting(GAPS, targets, loss, **SMALL | options)


def _continued():
    """In two stages, with more levels than bins."""
    options = SMALL | {"categorical": [1], "max_bins": 5}
    first = jaxfit.fit_boosting(GAPS[x < 0], y[x < 0], **options)
    return jaxfit.fit_boosting(GAPS, y, init=first, **options)


def _sparse():
    """In two stages, whose edges are ragged."""
    first = jaxfit.fit_boosting(SPARSE[:99], y[:99], categorical=[1], **SMALL)
    return jaxfit.fit_boosting(SPARSE, y, init=first, **SMALL)


def _stepped():
    """From a `Booster`, whose model takes an offset or none."""
    booster = jaxfit.Booster(GAPS, losses.Huber(), jaxfit.BoostingConfig(**SMALL))
    return booster.finish(booster.step(booster.step(booster.init(y), y), y))


# Each has whether it is fitted in float64, its fit, and the arguments of its predict.
MODELS = {
    "line": (False, lambda: jaxfit.train_huber(x, y, 1.0, 1.0, 200, path=True), (x,)),
    "line_standardised": (False, lambda: jaxfit.train_huber(X[:, 2], y), (X[:, 2],)),
    "linear": (False, lambda: jaxfit.fit_linear(X, y), (X,)),
    "linear_float64": (True, lambda: jaxfit.fit_mm(X, y), (X,)),
    "lasso": (False, lambda: jaxfit.fit_linear(X, y, l1=60, bounds=(0, 1.5)), (X,)),
    "quantiles": (False, lambda: jaxfit.fit_linear(X, y, losses.Quantile([0.2, 0.8])), (X,)),
    "exposures": (
        False,
        lambda: jaxfit.fit_linear(X, np.abs(y), losses.Poisson(), offset=x / 4, clusters=_codes),
        (X,),
    ),
    "absorbed": (
        False,
        lambda: jaxfit.fit_linear(X, y, absorb=LABELS, clusters=(_codes, _seconds // 30)),
        (X,),
    ),
    "absorbed_classes": (
        False,
        lambda: jaxfit.fit_linear(X, _seconds % 3, losses.Softmax(3), absorb=LABELS),
        (X,),
    ),
    "counts_exposures": (
        False,
        lambda: jaxfit.fit_linear(
            X, np.abs(y).round(), losses.Distribution("negative_binomial"), offset=x / 4
        ),
        (X,),
    ),
    "normal": (False, lambda: jaxfit.fit_linear(X, y, losses.Normal()), (X,)),
    "cox": (False, lambda: jaxfit.fit_linear(X[:, :2], (y, _codes > 0), losses.Cox()), (X[:, :2],)),
    "curve": (False, lambda: jaxfit.fit_curve(wave, {"size": 1, "shape": [1, 0]}, x, y), (x,)),
    "groups": (False, lambda: jaxfit.fit_groups(X, y, GROUPS), (X, GROUPS)),
    "boosting": (
        False,
        lambda: _boost(y, losses.Huber(), categorical=[1], validation=(X, y), monotone=[1, 0, 0]),
        (GAPS,),
    ),
    "boosting_float64": (True, lambda: _boost(y, losses.Quantile([0.1, 0.5, 0.9])), (GAPS,)),
    "boosting_custom": (
        False,
        lambda: _boost(np.abs(y), losses.Custom(own_loss, link="log", params=(0.5,))),
        (GAPS,),
    ),
    "boosting_continued": (False, _continued, (GAPS,)),
    "boosting_stepped": (False, _stepped, (GAPS,)),
    "boosting_sparse": (False, _sparse, (SPARSE,)),
    "boosting_exposures": (
        False,
        lambda: _boost(
            np.abs(y),
            losses.Poisson(),
            offset=x / 4,
            validation=(X, np.abs(y), None, x / 4),
            metric="mae",
        ),
        (GAPS,),
    ),
    "boosting_columns": (False, lambda: _boost(np.c_[y, 1e9 + x], losses.Huber()), (GAPS,)),
    "boosting_cox": (False, lambda: _boost((y, _codes > 0), losses.Cox(), max_leaves=5), (GAPS,)),
    "boosting_blend": (
        False,
        lambda: _boost(y, losses.Huber(), linear_start=True, blend=True, blend_leaf_weight=9),
        (GAPS,),
    ),
    "boosting_chosen": (
        False,
        lambda: BoostingRegressor("student_t", max_depth=3, learning_rate=0.5).fit(
            FRAME, y, X_cal=FRAME, y_cal=y
        ),
        (FRAME,),
    ),
    "robust_regressor": (
        False,
        lambda: RobustRegressor(calibration_fraction=0.25).fit(FRAME, y),
        (FRAME,),
    ),
    "absorbing_regressor": (
        False,
        lambda: RobustRegressor("squared").fit(SHOPS, np.tile(y, 9)),
        (SHOPS[:N],),
    ),
    "binary_classifier": (False, lambda: LinearClassifier().fit(FRAME, _noise > x), (FRAME,)),
    "linear_classifier": (False, lambda: LinearClassifier(l2=1).fit(FRAME, CLASSES), (FRAME,)),
    "boosting_regressor": (
        False,
        lambda: BoostingRegressor(
            calibration_fraction=0.25, monotone={"size": 1}, patience=3, **SMALL
        ).fit(FRAME, y),
        (FRAME,),
    ),
    "boosting_configured": (
        False,
        lambda: BoostingRegressor("huber", config=jaxfit.BoostingConfig(**SMALL)).fit(
            FRAME, y, X_cal=FRAME, y_cal=y
        ),
        (FRAME,),
    ),
    "boosting_classifier": (
        False,
        lambda: BoostingClassifier(**SMALL).fit(FRAME, CLASSES),
        (FRAME,),
    ),
}


def keywords(name):
    """The keyword arguments of a model's `predict`."""
    if name.startswith("absorbed"):
        return {"absorb": LABELS}
    return {"offset": x / 4} if name.endswith("exposures") else {}


def answers(name, model):
    """All that a model says about its rows, by the name of the method or attribute."""
    arguments = MODELS[name][2]
    if name == "curve":
        found = model.with_model(wave).predict(x), jax.tree.leaves(model.conf_int())
        return dict(zip(["predict", "conf_int"], map(np.asarray, found), strict=True))
    known = keywords(name)
    methods = ["predict", "predict_proba"]
    methods += ["predict_interval"] * (getattr(model, "_calibration", None) is not None)
    found = {m: getattr(model, m)(*arguments, **known) for m in methods if hasattr(model, m)}
    if hasattr(model, "conf_int"):
        found["conf_int"] = model.conf_int()
        if name == "cox":
            found["predict_survival"] = model.predict_survival(*arguments, [0, 2, 4])
        elif not model._is_joint:
            found["outlier_weights"] = model.outlier_weights(X, y, *arguments[1:], **known)
    attributes = "path intercept covariance feature_importances validation_loss coef_ train_score_"
    attributes += " l1 r_squared deviance validation_metric learning_rate_"
    found |= {a: getattr(model, a, None) for a in attributes.split()}
    return {key: np.asarray(value) for key, value in found.items() if value is not None}


def newest_file(name, version=VERSION):
    """The last file of this model up to a `version` of the format, or None if there is none."""
    files = (HERE / f"version{earlier}" / f"{name}.npz" for earlier in range(version, 0, -1))
    return next(filter(Path.exists, files), None)


def opened(name):
    return jaxfit.load(newest_file(name))


def _has_current_file(name):
    if newest_file(name) is None:
        return False
    jaxfit.save(opened(name), again := io.BytesIO())
    return set(np.load(io.BytesIO(again.getvalue()))) == set(np.load(newest_file(name)))


def unfitted():
    """An estimator with a loss, a config and a function among its parameters."""
    config = jaxfit.BoostingConfig(l2=2.0, monotone=[1, 0, 0])
    return BoostingRegressor(losses.Huber(k=2.0), config=config, metric=losses.squared)


def _to_pickle():
    """Some of the files' models, with the functions that those lack, and an unfitted estimator."""
    names = "line_standardised", "groups", "boosting_configured", "robust_regressor"
    fitted = {name: opened(name) for name in names}
    fitted["curve"], custom = opened("curve").with_model(wave), opened("boosting_custom")
    fitted["boosting_custom"] = custom._replace(loss=custom.loss._replace(fn=own_loss))
    return {"fitted": fitted, "unfitted": unfitted()}


def add_missing_files():
    folder = HERE / f"version{VERSION}"
    folder.mkdir(exist_ok=True)
    for name, (is_wide, fit, _) in MODELS.items():
        path = folder / f"{name}.npz"
        if not _has_current_file(name):
            with jax.enable_x64(is_wide):
                model = fit()
                jaxfit.save(model, path)
                np.savez_compressed(path.with_suffix(".answers.npz"), **answers(name, model))
    if not (folder / "models.pickle").exists():
        (folder / "models.pickle").write_bytes(pickle.dumps(_to_pickle(), protocol=4))


if __name__ == "__main__":
    # The pickle must refer to this file's functions as the tests import them, not under __main__.
    import released

    released.add_missing_files()
