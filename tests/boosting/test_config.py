"""`BoostingConfig`, and `model.config`."""

import dataclasses
import inspect

import jax
import numpy as np
import pytest
from boosting_tools import HUBER, LOGISTIC, N, assert_close, slow

import jaxfit
from jaxfit import BoostingConfig, Status, fit_boosting, losses

FEW = {"n_trees": 8, "max_depth": 3}
TUNED = BoostingConfig(**FEW, oblivious=True, first_depth=2, cuts_per_tree=12, min_leaf_weight=3)
RULES = (
    *("scale_widening", "leaf_guard", "kink_width", "standard_errors", "gain_jitter"),
    *("total_correction", "newton_weights", "balance_precision", "retry_stalled_trees"),
    *("noise_scaling", "side_damping"),
)
BAD_FIELDS = {
    "n_trees": -1,
    "learning_rate": 2,
    "max_depth": 17,
    "max_leaves": 1,
    "line_search": "newton",
    "min_leaf_weight": -1,
    "min_leaf_unit": "kg",
    "l2": np.nan,
    "l2_unit": None,
    "max_bins": 2,
    "categorical": ["colour"],
    "monotone": [2, 0, 0],
    "interactions": [0, 1],
    "subsample": 1.5,
    "colsample": 0,
    "patience": 1.5,
    "seed": -1,
    "vector_leaves": 1,
    "oblivious": "yes",
    "first_depth": 0,
    "cuts_per_tree": 0.5,
    "linear_start": "ridge",
    "blend": 0.5,
    "blend_leaf_weight": -1,
    "scale_widening": 2,
    "leaf_guard": "3",
    "kink_width": -1,
    "standard_errors": [1, 2],
    "gain_jitter": 100,
    "side_damping": -1,
    "total_correction": -0.5,
    "newton_weights": 1,
    "noise_scaling": 0.5,
    "balance_precision": "no",
    "retry_stalled_trees": 0,
    "last_rounds": -1,
    "calibration": np.inf,
}


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(BoostingConfig)])
def test_a_bad_field_is_named_and_every_field_is_described(X, y, name):
    with pytest.raises((TypeError, ValueError), match=name):
        fit_boosting(X, y, config=BoostingConfig(**{name: BAD_FIELDS[name]}))
    assert f"\n    {name}: " in inspect.getdoc(BoostingConfig)
    assert name in inspect.signature(fit_boosting).parameters


def test_mistakes_are_answered_with_the_cure(X, y):
    with pytest.raises(TypeError, match="jaxfit's is n_trees"):
        BoostingConfig(n_estimators=5)
    with pytest.raises(TypeError, match="n_tres"):
        fit_boosting(X, y, n_tres=5)
    with pytest.raises(TypeError, match=r"config must be a jaxfit\.BoostingConfig"):
        fit_boosting(X, y, config={"n_trees": 5})
    with pytest.raises(ValueError, match="oblivious trees take no max_leaves"):
        TUNED.replace(max_leaves=8)
    with pytest.raises(ValueError, match="calibration was found for another loss"):
        fit_boosting(X, y, calibration=0.5)
    with pytest.raises(ValueError, match="l2 must be one number, or one for each of the 2"):
        fit_boosting(X, y, losses.Normal(), l2=[1, 2, 3])


def test_a_config_is_an_immutable_value_whose_numbers_are_leaves():
    config = BoostingConfig(learning_rate=0.5, l2=2, monotone=np.array([1, 0]))
    assert repr(config) == "BoostingConfig(learning_rate=0.5, l2=2, monotone=(1, 0))"
    assert jax.tree.leaves(config) == [0.5, 2.0]
    assert len({config, config.replace(l2=2.0), config.replace(l2=3)}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.l2 = 3


@pytest.mark.parametrize("loss", [HUBER, LOGISTIC], ids=repr)
def test_a_models_config_is_complete_and_repeats_the_fit(rng, X, y, loss, compilations):
    y, weights = y if loss is HUBER else y > 0, 1e6 * rng.uniform(0.1, 2, N)
    model = fit_boosting(X, y, loss, sample_weight=weights, key=jax.random.key(3), **FEW)
    config = model.config
    assert (config.learning_rate, config.min_leaf_weight) == (0.1, 20)
    assert config.l2 == (3 if loss is HUBER else 25)
    assert all(getattr(config, name) is not None for name in (*RULES, "seed", "oblivious"))
    expected = model.predict(X)
    again = fit_boosting(X, y, loss, sample_weight=weights, config=config)
    np.testing.assert_array_equal(again.predict(X), expected)
    assert again.config == config == config.replace(l2=config.l2, monotone=None)

    compilations.clear()
    for change in {"learning_rate": 0.3}, {"l2": 500}:
        other = fit_boosting(X, y, loss, sample_weight=weights, config=config, **change)
        assert other.config == config.replace(**change)
        assert not np.array_equal(other.predict(X), expected)
    assert compilations == []


@pytest.mark.parametrize("loss", [HUBER, LOGISTIC], ids=repr)
def test_l2_switches_nothing_else(X, y, loss):
    y = y + 30 * (X[:, 2] > 1.5) if loss is HUBER else y > 0
    automatic = fit_boosting(X, y, loss, **FEW)
    given = fit_boosting(X, y, loss, l2=automatic.config.l2, **FEW)
    np.testing.assert_array_equal(given.predict(X), automatic.predict(X))
    none, tiny = (fit_boosting(X, y, loss, l2=l2, **FEW).predict(X) for l2 in (0, 1e-9))
    assert_close(none, tiny)


def test_the_textbook_form_has_every_rule_off(X, y):
    config = fit_boosting(X, y, losses.Squared(), max_depth=1, line_search="tree", l2=0).config
    assert [name for name in RULES if getattr(config, name)] == []


@slow
def test_each_output_may_have_its_own_l2(X, y):
    Y = np.c_[y, X[:, 2]]
    both = fit_boosting(X, Y, losses.Squared(), l2=[0, 300], **FEW).predict(X)
    for found, column, l2 in zip(both.T, Y.T, (0, 300), strict=True):
        assert_close(found, fit_boosting(X, column, losses.Squared(), l2=l2, **FEW).predict(X))


@slow
def test_a_config_is_an_argument_of_jit_vmap_and_grad(float64, X, y):
    config = fit_boosting(X, y, config=TUNED, seed=5).config

    def error(config):
        return ((fit_boosting(X, y, config=config).predict(X) - y) ** 2).mean()

    rates = [0.1 - 1e-6, 0.1, 0.1 + 1e-6, 0.6]
    configs = [config.replace(learning_rate=rate) for rate in rates]
    expected = [float(error(one)) for one in configs]
    stacked = jax.tree.map(lambda *leaves: np.array(leaves), *configs)
    errors, gradients = jax.jit(jax.vmap(jax.value_and_grad(error)))(stacked)
    np.testing.assert_allclose(errors, expected, rtol=1e-9)
    assert gradients.learning_rate[1] == pytest.approx((expected[2] - expected[0]) / 2e-6, rel=1e-4)
    assert np.isfinite(jax.tree.leaves(gradients)).all()


@slow
def test_a_bad_traced_field_spoils_only_its_own_fit(X, y):
    def status(cuts):
        return fit_boosting(X, y, config=TUNED, cuts_per_tree=cuts).status

    found = jax.vmap(status)(np.array([12, 0, np.nan]))
    assert found.tolist() == [Status.COMPLETED, Status.INVALID_INPUT, Status.INVALID_INPUT]


@slow
def test_few_cuts_work_on_a_table_that_is_held_only_by_row(monkeypatch, X, y):
    config, table = TUNED.replace(oblivious=False), jaxfit.bin_table(X)
    expected = fit_boosting(table, y, config=config).predict(X)
    monkeypatch.setattr("jaxfit._boosting.tables._MOST_CELLS_TWICE", 0)
    np.testing.assert_array_equal(fit_boosting(table, y, config=config).predict(X), expected)


def test_a_model_that_is_continued_at_a_lower_rate_keeps_its_threshold(rng, X, y):
    """Read at the new rate, the earlier rounds' steps would look a hundred times as long."""
    spoiled = y + 1e6 * (rng.random(N) < 0.1)
    first = fit_boosting(X, spoiled, learning_rate=0.5, **FEW)
    options = {"learning_rate": 0.005, "init": first, **FEW}
    later, plain = (fit_boosting(X, spoiled, scale_widening=own, **options) for own in (None, 0))
    assert_close(later.predict(X), plain.predict(X), atol=0.02)
