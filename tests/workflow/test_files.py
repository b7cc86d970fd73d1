import datetime
import io
import json
import os
import pickle
import re
import tempfile
import zipfile

import jax
import numpy as np
import pandas as pd
import pytest
import released
from mutating import mutations, time_limit
from released import FRAME, GAPS, HERE, MODELS, SMALL, X, answers, newest_file, opened, x, y

import jaxfit
from jaxfit import losses
from jaxfit._io import values
from jaxfit._io.files import VERSION
from jaxfit.sklearn import BoostingRegressor, RobustRegressor

slow = pytest.mark.slow
QUICK = "line", "boosting", "robust_regressor"
NEWER_RULES = {"linear_start": False, "blend": False}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def reloaded(model, path):
    jaxfit.save(model, path)
    return jaxfit.load(path)


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_array_equal(found[key], value, strict=True, err_msg=key)


def assert_same_model(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert_same_bits(
        *(dict(enumerate(map(np.asarray, jax.tree.leaves(m)))) for m in (found, expected))
    )


@pytest.mark.parametrize(
    "file",
    [
        pytest.param(
            file, id=f"{file.parent.name}-{file.stem}", marks=slow if file.stem not in QUICK else ()
        )
        for file in sorted(HERE.glob("version*/*.npz"))
        if ".answers" not in file.name
    ],
)
def test_a_released_file_gives_the_answers_that_it_gave_then(file):
    found = answers(file.stem, jaxfit.load(file))
    for key, expected in np.load(file.with_suffix(".answers.npz")).items():
        assert found[key].dtype == expected.dtype
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(found[key], expected)
            continue
        # Another processor may fuse other multiplications.
        share = 1e-12 if "float64" in file.stem else 1e-5
        np.testing.assert_allclose(found[key], expected, rtol=share, atol=share, err_msg=key)


@pytest.mark.parametrize("name", MODELS)
def test_saving_a_released_file_again_loses_nothing(name, path):
    jaxfit.save(opened(name), path)
    found, released = dict(np.load(path)), dict(np.load(newest_file(name)))

    def without_nulls(fields):
        # An option that has been added since is written as null, and a rule as off.
        return {k: v for k, v in fields.items() if v is not (False if k in NEWER_RULES else None)}

    again, then = (
        json.loads(arrays.pop("metadata").item(), object_hook=without_nulls)
        for arrays in (found, released)
    )
    assert again == then | {"version": VERSION}
    assert_same_bits(found, released)


@pytest.mark.parametrize("name", [n for n in MODELS if (HERE / "version1" / f"{n}.npz").exists()])
@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_file_migrates_whole(name, version, path):
    """The files of versions 1 and 2 hold the same fits, but for rounding."""
    jaxfit.save(jaxfit.load(HERE / f"version{version}" / f"{name}.npz"), path)
    found, old, new = map(
        np.load, [path, *(HERE / f"version{v}" / f"{name}.npz" for v in (version, 2))]
    )
    trees = "feature", "cut", "missing_left", "left_levels", "children", "root_gain", "weight"
    # The arrays of options and labels are numbered by their place in the file.
    numbered = [[key for key in file if key.startswith("value.")] for file in (new, found, old)]
    names = {key: others for key, *others in zip(*numbered, strict=True)}
    for key in set(new) - {"metadata", "correlation"}:
        if key.removeprefix("spread.") in trees:
            np.testing.assert_allclose(1.0 * found[key], 1.0 * new[key], rtol=1e-4, err_msg=key)
        else:
            now, was = names.get(key, (key, key))
            np.testing.assert_array_equal(found[now], old[was], strict=True, err_msg=key)


@pytest.mark.parametrize("name", [n for n in MODELS if (HERE / "version3" / f"{n}.npz").exists()])
def test_a_file_of_version_3_keeps_every_array(name, path):
    jaxfit.save(jaxfit.load(HERE / "version3" / f"{name}.npz"), path)
    found, old = np.load(path), np.load(HERE / "version3" / f"{name}.npz")
    numbered = ([key for key in file if key.startswith("value.")] for file in (old, found))
    renamed = dict(zip(*numbered, strict=True))
    for key in set(old) - {"metadata", "correlation"}:
        np.testing.assert_array_equal(found[renamed.get(key, key)], old[key], key, strict=True)


@slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_same_bits_in_either_precision(name, path):
    is_wide, fit, _ = MODELS[name]
    with jax.enable_x64(is_wide):
        model = fit()
        expected = answers(name, model)
        jaxfit.save(model, path)
    for setting in False, True:
        with jax.enable_x64(setting):
            loaded = jaxfit.load(path)
            assert_same_bits(answers(name, loaded), expected)
            assert_same_bits(answers(name, pickle.loads(pickle.dumps(loaded))), expected)
    if hasattr(model, "get_params"):
        assert loaded.get_params() == model.get_params()
    elif name not in ("boosting_custom", "curve"):
        assert_same_model(loaded, model)


def test_a_transform_widens_a_model_and_never_narrows_it():
    with pytest.raises(ValueError, match="fitted in float64, but this transform runs in float32"):
        jax.jit(opened("linear_float64").predict)(X)
    model = opened("linear")
    with jax.enable_x64(True):
        wide = jax.jit(model.predict)(X)
    assert wide.dtype == np.float64
    np.testing.assert_allclose(wide, model.predict(X), atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_a_float64_model_is_never_narrowed_in_silence(path):
    model = opened("linear_float64")
    assert model.stderr.dtype == np.float64
    assert_same_model(model.with_params(model.params), model)
    narrowed = jax.device_put(jax.device_get(model))
    for use in narrowed.predict, lambda _: jaxfit.save(narrowed, path):
        with pytest.raises(ValueError, match="have been narrowed to float32"):
            use(X)
    with pytest.raises(ValueError, match="load would refuse it: it mixes float32 and float64"):
        jaxfit.save(model._replace(coef=narrowed.coef), path)
    assert not path.exists()


def test_a_loaded_custom_loss_says_why_it_cannot_be_called():
    loss = opened("boosting_custom").loss
    assert repr(loss) == "own_loss"
    with pytest.raises(RuntimeError, match="own_loss was not loaded"):
        loss(y, y)


@slow
def test_a_loaded_model_continues_as_the_original_does(path):
    options = SMALL | {"subsample": 0.7, "categorical": [1]}
    model = jaxfit.fit_boosting(GAPS, y, key=jax.random.key(3), **options)
    longer = (
        jaxfit.fit_boosting(GAPS, y, init=m, **options) for m in (reloaded(model, path), model)
    )
    assert_same_model(*longer)


@slow
@pytest.mark.parametrize(
    "fit",
    [
        lambda: jaxfit.train_huber(x, y, 1.0, 1.0, 200),
        lambda: jaxfit.fit_boosting(X, y, n_trees=0),
        lambda: jaxfit.fit_boosting(X, y, losses.Normal(), **SMALL),
        lambda: jax.vmap(lambda q: jaxfit.fit_boosting(X, y, losses.Quantile(q), **SMALL))(
            np.array([0.2, 2])
        ),
        lambda: jaxfit.fit_linear(pd.DataFrame(X, columns=[3, "b", ("c", 1)]), 0 * y),
        lambda: jaxfit.fit_groups(X, y, (np.arange(len(y)) % 3).astype("datetime64[D]")),
        lambda: jaxfit.fit_groups(X, y, FRAME["at"].dt.floor("100s")),
    ],
    ids=["no path", "no trees", "normal", "batch with a failure", "labels", "days", "instants"],
)
def test_unusual_models_come_back_whole(fit, path):
    model = fit()
    assert_same_model(reloaded(model, path), model)


@pytest.mark.parametrize(
    "loss",
    [
        *(losses.Absolute(), losses.Cauchy(k=2), losses.Gamma(), losses.Huber(3), losses.LogCosh()),
        *(losses.Logistic(), losses.Normal(), losses.Poisson(), losses.PseudoHuber()),
        *(losses.Quantile([0.1, 0.2]), losses.Softmax(3), losses.Squared(), losses.Tukey()),
        *(losses.StudentT(3), losses.Tweedie(1.5)),
    ],
    ids=repr,
)
def test_every_loss_comes_back(loss):
    arrays = {}
    assert_same_model(
        values.decode(json.loads(json.dumps(values.encode(loss, arrays))), arrays), loss
    )


@pytest.mark.parametrize(
    "value",
    [-np.inf, 2**70, "grün", (1, ("a", None)), {3: -1, "a": [True]}, datetime.date(2020, 2, 29)],
)
def test_options_and_labels_come_back(value):
    assert repr(values.decode(json.loads(json.dumps(values.encode(value, {}))), {})) == repr(value)


class Trickle(io.RawIOBase):
    """A stream that cannot seek, and moves a few bytes at a time."""

    held = b""

    def write(self, contents):
        self.held += contents[:999]
        return len(contents[:999])

    def read(self, size):
        block, self.held = self.held[: min(size, 999)], self.held[min(size, 999) :]
        return block


@pytest.mark.parametrize("kind", ["memory", "w+b", "a+b", "temporary"])
def test_a_file_object_is_used_from_where_it_stands_and_left_open(kind, path):
    model = opened("boosting")
    others = {"memory": io.BytesIO, "temporary": tempfile.NamedTemporaryFile}
    with others.get(kind, lambda: path.open(kind))() as file:
        file.write(b"header")
        jaxfit.save(model, file)
        with pytest.raises(ValueError, match=r"nothing left to read.*seek\(0\)"):
            jaxfit.load(file)
        file.seek(len(b"header"))
        assert_same_model(jaxfit.load(file), model)
        assert not file.closed


def test_a_stream_and_a_file_that_is_still_open_hold_the_whole_model(path):
    jaxfit.save(model := opened("robust_regressor"), stream := Trickle())
    with path.open("wb", buffering=2**20) as file:
        jaxfit.save(model, file)
        for source in path, stream:
            assert_same_model(jaxfit.load(source).model_, model.model_)


def test_a_second_model_in_a_file_is_not_taken_for_the_first():
    file = io.BytesIO()
    for name in "line", "boosting":
        jaxfit.save(opened(name), file)
    with pytest.raises(ValueError, match="holds several models"):
        jaxfit.load(io.BytesIO(file.getvalue()))


def test_what_is_no_binary_file_is_refused(path):
    model = opened("line")
    with path.open("w+") as file, tempfile.NamedTemporaryFile("w+") as temporary:
        for text in file, temporary, io.StringIO():
            with pytest.raises(TypeError, match=r"open as text. Use 'wb'"):
                jaxfit.save(model, text)
            with pytest.raises(TypeError, match=r"open as text. Use 'rb'"):
                jaxfit.load(text)
    with pytest.raises(TypeError, match=r"not bytes. Bytes go in an io.BytesIO"):
        jaxfit.load(b"PK")
    with pytest.raises(ValueError, match="The file is truncated"):
        jaxfit.load(io.BytesIO(b"PK"))
    with pytest.raises(ValueError, match="longer than the limit of 9 bytes"):
        jaxfit.load(io.BytesIO(bytes(2**21)), max_bytes=9)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    jaxfit.save(opened("line"), path)
    before = path.read_bytes()

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        jaxfit.save(opened("boosting"), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_the_name_a_link_and_the_permissions(tmp_path):
    file, link = tmp_path / "no suffix", tmp_path / "latest"
    file.touch(0o600)
    link.symlink_to(file)
    jaxfit.save(opened("line"), str(link))
    assert link.is_symlink()
    assert file.stat().st_mode & 0o777 == 0o600
    assert isinstance(jaxfit.load(file), jaxfit.Line)


@pytest.mark.parametrize(
    ("model", "message"), [({"a": 1}, "not dict"), (RobustRegressor(), "not fitted yet")]
)
def test_what_is_no_fitted_model_is_not_saved(model, message, path):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxfit.save(model, path)
    assert not path.exists()


def test_an_estimator_with_a_function_for_its_loss_loads_without_it(path):
    estimator = opened("boosting_regressor").set_params(loss=released.own_loss)
    loaded = reloaded(estimator, path)
    assert isinstance(loaded, BoostingRegressor)
    assert loaded.loss.__name__ == "own_loss"


def altered(path, name, change, version=VERSION):
    contents = dict(np.load(newest_file(name, version)))
    metadata = json.loads(str(contents.pop("metadata")))
    change(metadata, contents)
    np.savez(path, metadata=json.dumps(metadata), **contents)
    return path


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("line", lambda m, a: m.update(version=99), "format version 99.*Upgrade jaxfit"),
        ("line", lambda m, a: m.update(format="other"), "no jaxfit model file"),
        ("line", lambda m, a: m.update(kind="Forest"), "'Forest' is missing or unknown"),
        ("line", lambda m, a: a.pop("slope"), "'slope' is missing"),
        ("line", lambda m, a: m.update(absent=["slope"]), "marked absent"),
        ("line", lambda m, a: a.update(slope=np.array([print])), "pickled"),
        ("line", lambda m, a: a.update(slope=np.float64(1)), "mixes float32 and float64"),
        ("line", lambda m, a: a.update(status=np.int32(77)), "status is unknown"),
        ("linear", lambda m, a: a.update(coef=a["coef"][:2]), "shape of x_centres"),
        ("linear", lambda m, a: m["loss"]["loss"].update(k="1"), "no number"),
        ("groups", lambda m, a: a.update(group=a["group"] + 1), "outside the groups"),
        ("boosting", lambda m, a: a.update(feature=a["feature"] + 3), "outside the columns"),
        ("boosting", lambda m, a: a.update(feature=a["value"]), "feature has the dtype"),
        ("boosting", lambda m, a: a["value"].put(0, np.nan), "value holds NaN"),
        ("linear", lambda m, a: a["coef"].put(0, np.inf), "coef holds NaN or an infinity"),
        ("boosting", lambda m, a: a.update(n_trees=np.int32(7)), "n_trees exceeds"),
        ("boosting", lambda m, a: m.update(categorical=[5]), "categorical does not match"),
        ("boosting", lambda m, a: m.update(column_names=["a"]), "column_names"),
        (
            "boosting",
            lambda m, a: m.update(loss={"loss": {"name": "Softmax", "n_classes": 3}}),
            "outputs",
        ),
        ("robust_regressor", lambda m, a: m["columns"].pop(), "does not match the columns"),
        ("robust_regressor", lambda m, a: m["columns"].reverse(), "does not match the columns"),
        (
            "boosting_regressor",
            lambda m, a: m["columns"][0].update(kind="category"),
            "does not match",
        ),
        ("boosting_regressor", lambda m, a: a["calibration.scores"].__imul__(-1), "not in order"),
        ("boosting_classifier", lambda m, a: m.update(classes={"objects": ["a"]}), "classes"),
    ],
)
@pytest.mark.parametrize("version", [1, VERSION])
def test_a_bad_file_is_refused_with_its_fault(name, change, message, version, path):
    with pytest.raises(ValueError, match=message):
        jaxfit.load(altered(path, name, change, version))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("absorbed", lambda m, a: m.pop("absorbed"), "absorbed lacks its arrays"),
        ("absorbed", lambda m, a: m["absorbed"].reverse(), "labels of effects0"),
        ("absorbed", lambda m, a: a["effects1.values"].put(0, np.nan), "effects1.values holds"),
        ("absorbed", lambda m, a: a.update({"effects0.counts": np.ones(9, "f4")}), "of counts"),
        (
            "absorbing_regressor",
            lambda m, a: a[m["model"]["absorbed"][0][1]["array"]].put(-1, 9999),
            "effects do not match",
        ),
        ("binary_classifier", lambda m, a: m["model"].update(output_names=[1]), "output_names"),
    ],
)
def test_effects_or_outputs_that_do_not_match_are_refused(name, change, message, path):
    with pytest.raises(ValueError, match=message):
        jaxfit.load(altered(path, name, change))


@pytest.mark.parametrize("name", ["curve", "robust_regressor", "exposures"])
def test_a_correlation_of_version_7_gives_the_same_tests(name):
    old, new = (getattr(m, "model_", m) for m in (jaxfit.load(newest_file(name, 7)), opened(name)))
    np.testing.assert_array_equal(old._n_rows, np.nan if name == "exposures" else new._n_rows)
    np.testing.assert_array_equal(old._n_clusters, new._n_clusters)
    found, expected = (fit.wald_test(fit.table()["name"][1:3]).statistic for fit in (old, new))
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_a_band_from_version_7_is_right_or_missing():
    found, expected = (
        jaxfit.load(newest_file("curve", version)).with_model(released.wave).confidence_band(x)
        for version in (7, 8)
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)
    # Its errors were about the origin, which is 1.7e9 away in the last column.
    with pytest.warns(UserWarning, match="lost in rounding"):
        assert np.isnan(jaxfit.load(newest_file("linear", 7)).confidence_band(X)).all()
    assert np.isfinite(opened("linear").confidence_band(X)).all()


@pytest.mark.parametrize(
    ("array", "value"),
    [*(("children", child) for child in (0, 7, ~8, ~5)), ("cut", 256)],
)
def test_nodes_that_form_no_tree_are_refused(array, value, path):
    with pytest.raises(ValueError, match="the nodes do not form trees"):
        jaxfit.load(altered(path, "boosting", lambda m, a: a[array][2, 0, 0:1].fill(value)))


@pytest.mark.parametrize(("place", "value"), [(0, 1), (1, 99), (2, -1), (-1, 10**6)])
def test_ragged_edges_that_are_not_the_columns_are_refused(place, value, path):
    with pytest.raises(ValueError, match="edges"):
        jaxfit.load(
            altered(path, "boosting_sparse", lambda m, a: a["edge_starts"].put(place, value))
        )


def test_foreign_files_are_refused(path):
    for write in np.savez, np.save, lambda file, array: pickle.dump(array, file):
        with path.open("wb") as file:
            write(file, np.ones(3))
        with pytest.raises(ValueError, match="no jaxfit model file"):
            jaxfit.load(path)


def test_sizes_are_checked_before_anything_is_allocated(path):
    jaxfit.save(opened("line"), path)
    with pytest.raises(ValueError, match=r"the limit is 100. If you trust it, raise max_bytes"):
        jaxfit.load(path, max_bytes=100)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (2**50,)}
    )
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("vast.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"vast.npy does not hold"):
        jaxfit.load(path)


def test_damage_anywhere_is_refused_or_harmless(path):
    original, whole = opened("linear"), newest_file("linear").read_bytes()
    refused = 0
    for place in range(0, len(whole), 11):
        path.write_bytes(whole[:place])
        with pytest.raises(ValueError, match="truncated"):
            jaxfit.load(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            loaded = jaxfit.load(path)
        except ValueError:
            refused += 1
        else:
            assert_same_model(loaded, original)
    assert refused > len(whole) / 11 / 2


@pytest.mark.filterwarnings("ignore:Column .* of X holds")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "line" else slow)
        for name in (*QUICK, "groups", "boosting_continued", "boosting_classifier")
    ],
)
def test_a_file_with_one_value_changed_is_refused_or_is_a_sound_model(name, rng):
    arguments, outcomes = MODELS[name][2], set()
    shape = opened(name).predict(*arguments).shape
    for change, contents in mutations((HERE / f"version7/{name}.npz").read_bytes(), rng, 100):
        with time_limit():
            try:
                predictions = jaxfit.load(io.BytesIO(contents)).predict(*arguments)
            except ValueError as error:
                # Or it is a sound model of columns, groups or offsets that these rows lack.
                causes = r"The file (is|has) .{9}|X lacks the|X.* code|This LinearFit|.* offset"
                assert re.match(causes, str(error)), change  # noqa: PT017
                outcomes.add("refused")
                continue
        assert predictions.shape == shape, change
        assert predictions.dtype.kind != "f" or np.isfinite(predictions).all(), change
        outcomes.add("sound")
    assert outcomes == {"refused", "sound"}


def test_a_model_keeps_its_config_and_an_earlier_file_has_none():
    model, old = opened("boosting"), jaxfit.load(HERE / "version6" / "boosting.npz")
    assert (model.config.learning_rate, model.config.monotone) == (0.5, (1, 0, 0))
    assert (model._learning_rates == 0.5).all()
    assert old.config is None
    assert np.isnan(old._learning_rates).all()
    assert opened("boosting_configured").config == jaxfit.BoostingConfig(**SMALL, **NEWER_RULES)
    stepped = opened("boosting_stepped")
    np.testing.assert_allclose(stepped.predict(X, offset=1), stepped.predict(X) + 1, atol=1e-5)


def test_a_later_release_can_add_or_drop_a_field_of_the_config(path):
    def change(metadata, arrays):
        fields = metadata["config"]["config"]
        del fields["scale_widening"], fields["newton_weights"], fields["patience"]
        fields["since_dropped"] = 3

    expected = opened("boosting").config.replace(scale_widening=0, newton_weights=False)
    assert expected != opened("boosting").config
    assert jaxfit.load(altered(path, "boosting", change)).config == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"learning_rate": 2.0}, "config.learning_rate is out of range"),
        ({"learning_rate": "fast"}, "config.learning_rate is no float"),
        ({"subsample": {"array": "train_loss"}}, r"config.subsample has the shape \(6,\)"),
        ({"line_search": "forest"}, "line_search must be"),
        ({"max_depth": -1}, "max_depth must be"),
    ],
)
def test_a_bad_config_is_refused_with_its_field(fields, message, path):
    with pytest.raises(ValueError, match=f"damaged or inconsistent: {message}"):
        jaxfit.load(altered(path, "boosting", lambda m, a: m["config"]["config"].update(fields)))


@slow
def test_a_batch_keeps_each_config_even_if_one_is_invalid(path):
    fit = jax.vmap(lambda rate: jaxfit.fit_boosting(X, y, **SMALL | {"learning_rate": rate}))
    models = fit(np.array([0.25, 7.0]))
    assert_same_model(loaded := reloaded(models, path), models)
    assert jax.tree.map(lambda leaf: leaf[0], loaded).config.learning_rate == 0.25


def test_a_released_checkpoint_opens_as_its_model(path):
    """It was written by `fit_boosting(GAPS, y, **options)` below, in format version 6."""
    path.write_bytes((HERE / "checkpoints" / "version6.npz").read_bytes())
    expected = np.load(HERE / "checkpoints" / "version6.answers.npz")["predict"]
    np.testing.assert_allclose(jaxfit.load(path).predict(GAPS), expected, rtol=1e-5, atol=1e-5)
    options = SMALL | {"categorical": [1], "checkpoint": path}
    with pytest.raises(ValueError, match=r"the release of jaxfit.*init=jaxfit.load"):
        jaxfit.fit_boosting(GAPS, y, **options)
