import datetime
import importlib.metadata
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pandas as pd
import pytest
from released import (
    CLASSES,
    FRAME,
    GAPS,
    HERE,
    LABELS,
    MODELS,
    SHOPS,
    SMALL,
    N,
    X,
    keywords,
    opened,
    x,
    y,
)
from scipy import sparse

import jaxfit
from jaxfit import losses
from jaxfit._io import onnx_trees as trees
from jaxfit.sklearn import BoostingClassifier, BoostingRegressor, RobustRegressor

slow = pytest.mark.slow
QUICK = "line", "quantiles", "boosting", "robust_regressor", "boosting_classifier", "absorbed"
pytestmark = pytest.mark.filterwarnings("ignore:.* holds levels that were not fitted")


@pytest.fixture(scope="module")
def serve():
    """Gives the outputs, by name, of a model's graph in ONNX Runtime."""
    # The server imports it in another process, where its absence would only break the pipe.
    importlib.metadata.version("onnxruntime")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, HERE / "serve.py"], **pipes) as server:

        def run(model, inputs):
            graph = jaxfit.to_onnx(model)
            onnx.checker.check_model(graph, full_check=True)
            assert [own.name for own in graph.graph.input] == list(inputs)
            pickle.dump((graph.SerializeToString(), inputs), server.stdin)
            server.stdin.flush()
            answer = pickle.load(server.stdout)
            assert isinstance(answer, dict), answer
            return answer

        yield run


def as_inputs(rows):
    rows = rows.toarray() if sparse.issparse(rows) else rows
    if not isinstance(rows, pd.DataFrame):
        return {"X": np.asarray(rows, float).reshape(len(rows), *rows.shape[1:] or [1])}

    def values(column):
        if column.dtype.kind == "M":
            column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
        if column.dtype.kind == "m":
            return (column / pd.Timedelta(seconds=1)).to_numpy()
        if any(isinstance(value, str) for value in column):
            return column.astype(object).fillna("").to_numpy()
        return column.astype(float).to_numpy()

    return {str(name): values(column)[:, None] for name, column in rows.items()}


def check(serve, model, rows, offset=None, offset_name="offset", absorb=None):
    inputs, known = as_inputs(rows), {}
    if absorb is not None:
        inputs, known["absorb"] = inputs | as_inputs(absorb), absorb
    if offset is not None:
        inputs[offset_name], known["offset"] = offset.reshape(len(rows), -1), offset
    answer = serve(model, inputs)
    *labels, found = answer.values()
    if hasattr(model, "classes_"):
        assert labels[0].tolist() == model.predict(rows, **known).tolist()
    expected = getattr(model, "predict_proba", model.predict)(rows, **known)
    assert (found.shape, found.dtype) == (expected.shape, np.float64)
    # Relative to their size, a large centre would hide any error.
    is_large = np.abs(expected) > 1e6
    np.testing.assert_allclose(found[is_large], expected[is_large], rtol=0, atol=1e-5)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    return answer


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else slow)
        for name in MODELS
        if name not in ("curve", "groups")
    ],
)
def test_a_graph_predicts_as_its_model_does(serve, name):
    (rows,) = MODELS[name][2]
    answer = check(serve, opened(name), rows, **keywords(name))
    assert list(answer) == (
        ["labels", "probabilities"] if "classifier" in name else ["predictions"]
    )


@pytest.mark.slow
def test_a_linear_start_is_clipped_and_filled_in_as_in_the_model(serve, rng):
    table = rng.normal(size=(200, 3)) + np.array([0, 1e9, 0])
    targets = np.c_[table[:, 0], table[:, 1] - 1e9]
    model = jaxfit.fit_boosting(table, targets, n_trees=4, linear_start=True, blend=True)
    check(serve, model, table + rng.choice([0, 0, 5, -1e20, np.inf, np.nan], table.shape))


def test_new_and_missing_labels_get_the_average_effect(serve):
    labels = LABELS.assign(region=LABELS.region.where(x > -1).replace("east", "south"))
    check(serve, opened("absorbed"), X, absorb=labels.assign(minute=LABELS.minute.where(x < 1) + 1))
    check(serve, opened("absorbing_regressor"), SHOPS[:N].replace("s5", "new"))


@slow
def test_a_linear_model_of_several_outputs_takes_an_offset_for_each(serve):
    check(serve, opened("normal")._replace(_has_offset=True), X, np.c_[x, x / 9])
    check(serve, opened("linear_classifier"), FRAME.assign(colour="new"))
    check(serve, RobustRegressor(losses.Normal(), method="m").fit(FRAME, y), FRAME)


@slow
def test_effects_export_in_every_form(serve):
    days = pd.DataFrame({"absorb0": FRAME["at"].dt.floor("60s"), "absorb1": x > 0})
    for loss in losses.Squared(), losses.Quantile([0.2, 0.8]):
        fit = jaxfit.fit_linear(X, y, loss, absorb=list(days.to_numpy().T), offset=x)
        check(serve, fit, X, x, absorb=days)
    codes = np.c_[SHOPS["size"], np.arange(len(SHOPS)) % 1080]
    for table, categorical in (SHOPS[["shop"]], ()), (codes, [1]):
        model = RobustRegressor("squared", categorical=categorical).fit(table, np.tile(y, 9))
        check(serve, model, table)
    with pytest.raises(ValueError, match="doubles cannot hold"):
        jaxfit.to_onnx(jaxfit.fit_linear(X, y, losses.Squared(), absorb=2**60 + LABELS.minute))


@slow
@pytest.mark.parametrize("name", ["boosting", "boosting_classifier", "robust_regressor"])
def test_a_model_of_the_first_format_exports(serve, name):
    check(serve, jaxfit.load(HERE / "version1" / f"{name}.npz"), *MODELS[name][2])


@pytest.mark.parametrize("name", ["quantiles", "boosting_continued", "boosting_float64"])
def test_one_row_and_none(serve, name):
    model = opened(name)
    whole, one, none = (serve(model, {"X": X[:n]})["predictions"] for n in (N, 1, 0))
    np.testing.assert_allclose(one, whole[:1], rtol=1e-12)
    assert none.shape == whole[:0].shape


def test_no_root_has_two_children_of_one_number():
    """Older runtimes than the one installed would take it for a leaf."""
    graph = jaxfit.to_onnx(opened("boosting_chosen")).graph
    (node,) = [node for node in graph.node if node.op_type == "TreeEnsemble"]
    lists = {own.name: np.array(own.ints) for own in node.attribute}
    assert (lists["nodes_truenodeids"] != lists["nodes_falsenodeids"])[lists["tree_roots"]].all()


def around(values):
    """Each value, with the floats next to it in both precisions and the points between those."""
    single = values.astype(np.float32)
    near = [np.nextafter(single, np.float32(side)).astype(float) for side in (-np.inf, np.inf)]
    points = np.concatenate([values, *near, *(own / 2 + single / 2 for own in near)])
    return np.concatenate([points, np.nextafter(points, -np.inf), np.nextafter(points, np.inf)])


@slow
@pytest.mark.parametrize("kind", ["plain", "timestamps", "signs", "tiny", "infinite"])
def test_values_on_and_beside_every_threshold_turn_as_in_predict(serve, dtype, kind, rng):
    tiny = float(np.finfo(dtype).tiny)
    column = {
        "plain": x,
        "timestamps": 1.7e9 + np.round(100 * x, 3),
        "signs": np.sign(x),
        "tiny": np.round(4 * x) * tiny,
        "infinite": np.where(np.abs(x) > 1, x * np.inf, x),
    }[kind]
    options = SMALL | {"n_trees": 20, "min_leaf_weight": 1}
    table = np.c_[np.where(np.arange(N) % 9, column, np.nan), np.zeros((N, 2))]
    model = jaxfit.fit_boosting(table, 9 * np.sign(x) + rng.normal(size=N), **options)
    edges = np.asarray(model._columns.edges, float)[0]
    edges, centre = edges[np.isfinite(edges)], float(model._columns.centres[0])
    odd = np.array([0, np.inf, np.nan, 5e-324, 1e-310, 1e-45, 1e-40, tiny, 3e38])
    values = np.concatenate([around(edges) + centre, around(edges + centre), odd, -odd])
    answer = check(serve, model, np.resize(values, 1000)[:, None] * np.ones(3))
    assert len(values) <= 1000
    assert len(np.unique(answer["predictions"])) > min(len(edges), 8)


@slow
@pytest.mark.parametrize("most_bins", [64, 3])
def test_wide_categories_with_several_outputs_and_unseen_codes(serve, monkeypatch, most_bins, rng):
    monkeypatch.setattr(trees, "_MAX_PER_TREE_COLUMNS", most_bins)
    codes = np.c_[3 * rng.integers(40, size=N), rng.integers(4, size=N), rng.integers(25, size=N)]
    targets = np.c_[codes @ [1, 9, 0] % 7, codes[:, 2] % 5 + codes[:, 1]]
    codes = np.where(rng.random((N, 3)) < 0.1, np.nan, codes)
    model = jaxfit.fit_boosting(codes, targets, categorical=[0, 1, 2], **SMALL)
    assert model._columns.high_cardinality == (0, 2)
    assert np.asarray(model.feature_importances).all()
    check(serve, model, np.r_[codes[:120], codes[120:] + 1])


@slow
def test_trees_that_do_not_split_and_rounds_that_were_not_kept(serve):
    flat = jaxfit.fit_boosting(np.ones((N, 3)), y, **SMALL)
    check(serve, flat.with_params(jax.tree.map(lambda own: own + 1, flat.params)), GAPS)
    for n_trees in 0, 2:
        check(serve, opened("boosting")._replace(n_trees=jnp.int32(n_trees)), GAPS)


class Shifted(losses.Loss):
    link = "logit"

    def formula(self, predictions, targets):
        return jax.nn.softplus(predictions) - targets * predictions


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("boosting", Shifted()),
        ("boosting", losses.Ranking()),
        ("linear", losses.Logistic()),
        ("boosting_float64", losses.Custom(jnp.add, n_outputs=3, link="softmax")),
    ],
    ids=["own", "ranking", "logistic", "softmax"],
)
@slow
def test_links(serve, name, loss):
    check(serve, opened(name)._replace(loss=loss), X)


@slow
def test_crossed_quantiles_are_sorted(serve):
    for name in "quantiles", "boosting_float64":
        model = opened(name)
        model = model.with_params(jax.tree.map(lambda own: -np.asarray(own), model.params))
        assert (np.diff(model.predict_raw(X)) < 0).any()
        check(serve, model, X)


@slow
@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("name", ["boosting_chosen", "boosting_columns"])
def test_offsets_move_the_outputs_that_they_move_in_predict(serve, name, width):
    model = opened(name)
    model, rows = (model.model_, model.encode(FRAME)) if name.endswith("chosen") else (model, X)
    check(serve, model._replace(_has_offset=True), rows, np.c_[x, x / 9][:, :width])


@slow
@pytest.mark.parametrize("kind", [RobustRegressor, BoostingRegressor])
def test_a_large_centre_keeps_its_digits(serve, kind):
    model = kind("huber", **({} if kind is RobustRegressor else SMALL)).fit(FRAME, y + 1e9)
    check(serve, model, FRAME)
    check(serve, model.model_, model.encode(FRAME))


def mixed_frame(rng):
    """Every kind of column, with gaps, under the names that a graph has a use for."""
    seconds = pd.to_timedelta(rng.integers(10**9, size=(3, N)).ravel(), "ms").to_numpy()
    seconds = seconds.reshape(3, N)
    frame = pd.DataFrame(
        {
            "predictions": x,
            "labels": rng.choice(["a", "b", "grün"], N),
            "probabilities": pd.array(rng.random(N) < 0.5, "boolean"),
            "offset": pd.Categorical(rng.choice([0, 2.5, 2**40 + 1], N)),
            "offset_": pd.Categorical(rng.random(N) < 0.5),
            "X": pd.Timestamp("2024-01-01") + pd.Series(seconds[0]),
            "constant_0": pd.Timestamp("2024-06-01", tz="Asia/Tokyo") + pd.Series(seconds[1]),
            "Concat_1": seconds[2],
        }
    )
    frame = frame.mask(rng.random(frame.shape) < 0.1)
    frame[7], frame["whole"] = pd.Categorical(rng.choice(["z", "", "y"], N), ["z", "y", ""]), x**2
    return frame, sum(column.rank().fillna(0) > N / 2 for _, column in frame.items()).to_numpy()


@slow
@pytest.mark.parametrize("kind", [RobustRegressor, BoostingRegressor, BoostingClassifier])
def test_every_kind_of_column_with_gaps_unseen_levels_and_awkward_names(serve, kind, rng):
    frame, targets = mixed_frame(rng)
    options = {} if kind is RobustRegressor else SMALL | {"n_trees": 30}
    model = kind(**options) if kind is BoostingClassifier else kind("poisson", **options)
    model.fit(frame, targets > 4 if kind is BoostingClassifier else targets, offset=x / 9)
    new = frame.astype({"offset": float, 7: object})
    new.loc[:9, "labels"], new.loc[10:19, "offset"], new.loc[20:29, 7] = "new", 2**40, "new"
    new.loc[30:39, "whole"], new.loc[40:49, "offset"] = np.nan, -0.0
    answer = check(serve, model, new, x / 9, "offset__")
    assert list(answer) in (["predictions_"], ["labels_", "probabilities_"])


@slow
def test_categories_that_held_only_gaps(serve):
    frame = FRAME.assign(colour=None, at=pd.Categorical([np.nan] * N))
    model = BoostingRegressor("huber", **SMALL).fit(frame, y)
    texts = np.resize(np.array(["", "new"], object), (N, 1))
    found = serve(model, {"size": x[:, None], "colour": texts, "at": texts})["predictions"]
    np.testing.assert_allclose(found, model.predict(frame), rtol=1e-5, atol=1e-5)


@slow
@pytest.mark.parametrize("kind", [RobustRegressor, BoostingRegressor])
def test_every_spelling_that_the_fit_saw_is_matched(serve, kind, tmp_path):
    colours = FRAME["colour"].str.normalize("NFD") + np.resize([" ", "\xa0", "  "], N)
    # This spelling lies only in a row that is not fitted.
    frame, weights = FRAME.assign(colour=["RED", *colours[1:]]), np.arange(N) > 0
    model = kind("huber", **({} if kind is RobustRegressor else SMALL)).fit(frame, y, weights)
    jaxfit.save(model, tmp_path / "model.npz")
    for rows in frame, FRAME:
        check(serve, jaxfit.load(tmp_path / "model.npz"), rows)
    if kind is BoostingRegressor:
        undated = frame.assign(at=0.0)
        model.fit(FRAME.assign(at=0.0), y, X_val=undated, y_val=y)
        check(serve, model, undated)


def test_a_spelling_that_the_fit_never_saw_is_a_new_level(serve):
    model = opened("robust_regressor")
    found = serve(model, as_inputs(FRAME.assign(colour="Red ")))["predictions"]
    np.testing.assert_allclose(found, model.predict(FRAME.assign(colour="?")), rtol=1e-5, atol=1e-5)


@slow
@pytest.mark.parametrize("kind", [RobustRegressor, BoostingRegressor])
def test_an_estimator_of_an_array_has_one_input_unless_that_holds_text(serve, kind):
    model = kind("huber", categorical=[1], **({} if kind is RobustRegressor else SMALL))
    check(serve, model.fit(X * [1, 1.5, 1], y), GAPS)
    table = X.astype(object)
    table[:, 1] = np.array([*"abcdef"])[X[:, 1].astype(int)]
    found = serve(model.fit(table, y), as_inputs(pd.DataFrame(table).add_prefix("x")))
    np.testing.assert_allclose(found["predictions"], model.predict(table), rtol=1e-5, atol=1e-5)


@slow
def test_labels_of_each_type_and_several_at_once(serve):
    model = opened("boosting_classifier")
    for classes in [-5, 3, 2**60], [1.0, 2.0, 7.0], np.array([1, 2, 3], np.uint8):
        model.classes_ = np.array(classes)
        assert check(serve, model, FRAME)["labels"].dtype == model.classes_.dtype
    check(serve, BoostingClassifier(**SMALL).fit(GAPS, np.c_[CLASSES == "low", x > 0]), GAPS)


@slow
def test_a_graph_grows_with_the_trees_and_not_with_the_columns(serve):
    model, p = opened("boosting_custom"), 50_000
    more = {
        name: np.pad(own := getattr(model._columns, name), [(0, p - 3), (0, 0)][: own.ndim])
        for name in ("centres", "edges", "spreads")
    }
    wide = model._replace(_columns=model._columns._replace(**more))
    assert jaxfit.to_onnx(wide).ByteSize() < jaxfit.to_onnx(model).ByteSize() + 10
    found = serve(wide, {"X": np.pad(GAPS[:9], [(0, 0), (0, p - 3)])})["predictions"]
    np.testing.assert_allclose(found, model.predict(GAPS)[:9], rtol=1e-5)


class Squashed(losses.Squared):
    def inverse_link(self, raw):
        return jnp.tanh(raw)


class MeanOfLog(losses.Normal):
    def point_prediction(self, predictions):
        return np.exp(predictions[..., 0] + predictions[..., 1] ** 2 / 2)


def with_loss(name, loss):
    estimator = opened(name)
    estimator.model_ = estimator.model_._replace(loss=loss)
    return estimator


class Subclass(RobustRegressor):
    pass


def with_column(**fields):
    model = opened("boosting_regressor")
    size, colour, at = model._encoding.columns
    model._encoding = model._encoding._replace(columns=(size, colour._replace(**fields), at))
    return model


def with_classes(classes):
    model = opened("boosting_classifier")
    model.classes_ = np.array(classes)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: opened("curve"), "CurveFit"),
        (lambda: opened("groups"), "batch, as from fit_groups"),
        (lambda: jax.tree.map(lambda a: a[None], opened("boosting")), "Ensemble is a batch"),
        (lambda: opened("linear")._replace(loss=Squashed()), "Squashed.* own inverse_link"),
        (lambda: opened("boosting")._replace(loss=Squashed()), "Squashed.* own inverse_link"),
        (lambda: opened("boosting")._replace(_base=np.float32([np.nan])), "predicts NaN"),
        (lambda: opened("line")._replace(slope=np.float32(np.nan)), "predicts NaN"),
        (lambda: with_loss("boosting_chosen", MeanOfLog()), "MeanOfLog.* point_prediction"),
        (lambda: "model.npz", "not str"),
        (BoostingRegressor, "not fitted"),
        (Subclass, "Subclass, a subclass"),
        (lambda: with_column(name=""), "cannot name an input ''"),
        (lambda: with_column(levels=("", "red", None)), "'colour' was fitted with both gaps"),
        (lambda: with_column(levels=(1, 2**53 + 1)), "'colour' has the level 9007199254740993"),
        (lambda: with_classes([datetime.date(2024, 1, d) for d in (1, 2, 3)]), "class datetime"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxfit.to_onnx(make())


def test_a_traced_model_is_refused():
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(jaxfit.to_onnx)(opened("line"))
