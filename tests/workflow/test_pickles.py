"""Pickles go through the file format, and lose nothing that the format cannot hold."""

import copy
import decimal
import io
import pickle
from typing import NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest
import released
import sklearn
from released import FRAME, GAPS, HERE, MODELS, SMALL, X, answers, opened, own_loss, wave, x, y
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import jaxfit
from jaxfit import losses
from jaxfit.sklearn import BoostingClassifier, BoostingRegressor, RobustRegressor

PUBLIC = {
    *(f"jaxfit.pickling.{name}" for name in jaxfit.pickling.__all__),
    *(f"jaxfit.losses.{name}" for name in losses.__all__),
    "jaxfit.FitInterrupted",
}


class Recorder(pickle.Unpickler):
    """Lists the globals that a pickle refers to."""

    def __init__(self, contents):
        super().__init__(io.BytesIO(contents))
        self.names = set()

    def find_class(self, module, name):
        self.names.add(f"{module}.{name}")
        return super().find_class(module, name)


def through_pickle(value, dumps=pickle.dumps):
    """`value` after a pickle that refers to nothing private of jaxfit."""
    recorder = Recorder(contents := dumps(value))
    result = recorder.load()
    assert {name for name in recorder.names if name.startswith("jaxfit")} <= PUBLIC
    assert b"jaxfit._" not in contents
    return result


def assert_same_answers(name, model, expected):
    actual = answers(name, model)
    for key, value in answers(name, expected).items():
        np.testing.assert_array_equal(actual[key], value, key, strict=True)


def assert_same_leaves(model, expected):
    assert jax.tree.structure(model) == jax.tree.structure(expected)
    for leaf, original in zip(jax.tree.leaves(model), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(leaf, original, strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_pickle_saves_to_the_same_file_and_names_nothing_private(name):
    files = io.BytesIO(), io.BytesIO()
    jaxfit.save(model := opened(name), files[0])
    jaxfit.save(twin := through_pickle(model), files[1])
    assert files[0].getvalue() == files[1].getvalue()
    assert type(twin) is type(model)
    assert vars(twin).keys() == vars(model).keys()
    assert joblib.hash(twin) == joblib.hash(model)


@pytest.mark.parametrize("name", ["line", "boosting", "boosting_classifier", "robust_regressor"])
def test_the_bytes_in_a_pickle_are_a_model_file(name):
    contents = pickle.dumps(opened(name))
    file = contents[contents.index(b"PK\3\4") : contents.index(b"PK\5\6") + 22]
    assert_same_answers(name, jaxfit.load(io.BytesIO(file)), opened(name))


@pytest.mark.parametrize(
    "file", sorted(HERE.glob("version*/models.pickle")), ids=lambda file: file.parent.name
)
def test_a_released_pickle_gives_the_answers_that_it_gave_then(file):
    models = Recorder(file.read_bytes()).load()
    for name, model in models["fitted"].items():
        actual = answers(name, model)
        saved = released.newest_file(name, int(file.parent.name.removeprefix("version")))
        for key, expected in np.load(saved.with_suffix(".answers.npz")).items():
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual[key], expected, 1e-5, 1e-5, err_msg=key)
            else:
                np.testing.assert_array_equal(actual[key], expected, key)
    assert models["fitted"]["boosting_custom"].loss.fn is own_loss
    assert models["fitted"]["curve"].predict(x).shape == x.shape
    estimator, expected = models["unfitted"], released.unfitted()
    assert (estimator.loss.k, estimator.metric) == (expected.loss.k, expected.metric)
    assert (estimator.config.l2, estimator.config.monotone) == (2, (1, 0, 0))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_an_estimator_travels_in_a_pipeline(protocol):
    pipeline = make_pipeline(FunctionTransformer(), opened("boosting_regressor"))
    twin = through_pickle(pipeline, lambda value: pickle.dumps(value, protocol))
    np.testing.assert_array_equal(twin.predict(FRAME), pipeline.predict(FRAME))


def test_joblib_and_cloudpickle(tmp_path):
    estimator = opened("robust_regressor").set_params(loss=losses.Huber(2.0))
    joblib.dump(estimator, path := tmp_path / "estimator.joblib")
    assert b"jaxfit._" not in path.read_bytes()
    for twin in joblib.load(path, mmap_mode="r"), through_pickle(estimator, cloudpickle.dumps):
        assert_same_answers("robust_regressor", twin, estimator)
        assert twin.loss.delta == 2
    curve = opened("curve").with_model(lambda params, x: params["size"] * x)
    np.testing.assert_array_equal(
        through_pickle(curve, cloudpickle.dumps).predict(x), curve.predict(x)
    )


class Rooted(losses.Loss):
    power: float = 2.0

    def formula(self, predictions, targets):
        return jnp.square(predictions - targets ** (1 / self.power))

    def inverse_link(self, raw):
        return raw**self.power


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [Rooted(), losses.Custom(own_loss, link="log", params=(0.5,))],
    ids=["subclass", "custom"],
)
def test_a_users_loss_travels_and_continues_the_fit(loss):
    model = jaxfit.fit_boosting(GAPS, np.abs(y), loss, **SMALL)
    twin = through_pickle(model)
    assert_same_leaves(twin, model)
    np.testing.assert_array_equal(twin.predict(GAPS), model.predict(GAPS))
    longer = (jaxfit.fit_boosting(GAPS, np.abs(y), m.loss, init=m, **SMALL) for m in (twin, model))
    assert_same_leaves(*longer)


def test_a_users_float64_constants_keep_their_digits():
    with jax.enable_x64(True):
        loss = losses.Custom(own_loss, params=({"power": jnp.asarray(0.1)},))
    model = opened("linear_float64")._replace(loss=loss)
    assert_same_leaves(through_pickle(model), model)


class Wave(NamedTuple):
    shape: list
    size: float


def test_a_curve_keeps_its_function_and_its_containers():
    curve = opened("curve").with_model(wave, like=Wave([0, 0], 0))
    twin = through_pickle(curve)
    assert_same_leaves(twin, curve)
    assert type(twin.params) is Wave


@pytest.mark.parametrize(
    "value",
    [
        *(losses.Huber(k=2.0), losses.Quantile([0.1, 0.9]), losses.Softmax(3), losses.Cox()),
        *(losses.Residual(losses.huber), losses.Custom(own_loss, params=(2.0,)), Rooted(3.0)),
        jaxfit.BoostingConfig(l2=[1.0, 2.0], interactions=[[0, 1]], seed=2**63),
        *(own_loss, losses.squared, {1, 2}, range(3), np.float32(0.5), decimal.Decimal(1)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_parameter_comes_back_as_it_was(value):
    for estimator in RobustRegressor(), opened("robust_regressor"):
        twin = through_pickle(estimator.set_params(loss=value))
        assert hasattr(twin, "model_") == hasattr(estimator, "model_")
        assert (type(twin.loss), repr(twin.loss)) == (type(value), repr(value))
        assert_same_leaves(twin.loss, value)


def test_labels_that_no_file_can_hold_come_back():
    estimator = opened("boosting_classifier")
    estimator.classes_ = np.array([decimal.Decimal(i) for i in range(3)])
    with pytest.raises(TypeError, match="cannot hold Decimal"):
        jaxfit.save(estimator, io.BytesIO())
    twin = through_pickle(estimator)
    np.testing.assert_array_equal(twin.predict(FRAME), estimator.predict(FRAME), strict=True)


class Doubled(RobustRegressor):
    def __init__(self, factor=2):
        self.factor = factor

    def predict(self, X):
        return self.factor * super().predict(X)

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "connection"}

    def __setstate__(self, state):
        self.__dict__ = state | {"connection": "reopened"}


def test_a_users_subclass_travels_with_its_own_state():
    estimator, fitted = Doubled(3), opened("robust_regressor")
    assert through_pickle(estimator).factor == 3
    vars(estimator).update({k: v for k, v in vars(fitted).items() if k not in fitted.get_params()})
    estimator.connection = lambda: "which pickle refuses"
    for twin in through_pickle(estimator), copy.deepcopy(estimator):
        assert (type(twin), twin.connection) == (Doubled, "reopened")
        assert vars(twin).keys() == vars(estimator).keys()
        np.testing.assert_array_equal(twin.predict(FRAME), 3 * fitted.predict(FRAME))


def test_extra_attributes_travel_even_if_they_refer_back():
    estimator = opened("boosting_regressor")
    with sklearn.config_context(enable_metadata_routing=True):
        estimator.set_fit_request(sample_weight="exposure")
        estimator.metric, estimator.notes = estimator.score, {"of": estimator}
        estimator._sklearn_output_config = {"transform": "pandas"}
        for twin in through_pickle(estimator), copy.deepcopy(estimator):
            assert twin.get_metadata_routing().fit.requests["sample_weight"] == "exposure"
            assert twin.notes["of"] is twin.metric.__self__ is twin
            assert twin._sklearn_output_config == {"transform": "pandas"}


@pytest.mark.parametrize("kind", [BoostingClassifier, BoostingRegressor, RobustRegressor])
def test_an_unfitted_estimator_travels(kind):
    assert vars(through_pickle(estimator := kind(random_state=3))) == vars(estimator)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fit",
    [jaxfit.train_huber, jaxfit.fit_linear, lambda x, y: jaxfit.fit_boosting(x, y, **SMALL)],
    ids=["line", "linear", "boosting"],
)
def test_batches_and_failed_fits_travel(fit):
    models = jax.vmap(fit)(np.stack([x, x, np.nan * x]), np.stack([y, np.nan * y, np.nan * y]))
    assert models.status[1] == jaxfit.Status.INVALID_INPUT
    for model in models, jax.tree.map(lambda leaf: leaf[2], models):
        assert_same_leaves(through_pickle(model), model)


def test_an_interruption_travels_with_its_model():
    twin = through_pickle(jaxfit.FitInterrupted(model := opened("boosting")))
    assert type(twin) is jaxfit.FitInterrupted
    assert_same_leaves(twin.model, model)


def test_a_pytree_that_holds_no_fit_is_pickled_by_its_fields():
    for change in jnp.ndim, lambda leaf: 0.5 * leaf, lambda leaf: None:
        tree = jax.tree.map(change, opened("linear"))
        assert_same_leaves(pickle.loads(pickle.dumps(tree)), tree)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_copies_need_no_file_and_work_under_a_trace(clone, monkeypatch):
    model, wide, estimator = map(opened, ["linear", "linear_float64", "robust_regressor"])
    monkeypatch.delattr("jaxfit._io.files.encode")
    assert_same_leaves(jax.jit(clone)(model), model)
    assert_same_leaves(clone(wide), wide)
    assert jax.jit(lambda delta: clone(losses.Huber(delta)).delta)(2.0) == 2
    assert (clone(estimator).model_ is estimator.model_) == (clone is copy.copy)
    assert_same_answers("robust_regressor", clone(estimator), estimator)
    assert not hasattr(sklearn.clone(estimator), "model_")
    np.testing.assert_array_equal(clone(model).predict(X), model.predict(X))
