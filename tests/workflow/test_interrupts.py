"""Ctrl-C in a boosting estimator, whose trees are of no use without its encoding."""

import pickle

import numpy as np
import pytest
from released import CLASSES, FRAME, SMALL, y

from jaxfit import FitInterrupted
from jaxfit.sklearn import BoostingClassifier, BoostingRegressor, _boosting

pytestmark = pytest.mark.slow
LONG = SMALL | {"n_trees": 30}


def press_ctrl_c(*_, **__):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("kind", "labels"),
    [(BoostingRegressor, y), (BoostingClassifier, CLASSES)],
    ids=["y", "classes"],
)
def test_the_estimator_is_fitted_with_the_trees_so_far(kind, labels):
    model = kind(**LONG)
    with pytest.raises(FitInterrupted, match=r"10 rounds so far.*\.estimator") as stop:
        model.fit(FRAME, labels, callback=press_ctrl_c)
    assert stop.value.estimator is model
    expected = kind(**LONG).fit(FRAME, labels, callback=lambda _: True)
    for found in model, pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(found.predict(FRAME), expected.predict(FRAME))
        assert list(found.named_importances_) == list(expected.named_importances_)


def test_only_the_estimators_own_trees_are_kept(monkeypatch):
    whole = BoostingRegressor(calibration_fraction=0.25, **SMALL).fit(FRAME, y)

    def interrupt_helper(*_, **__):
        raise FitInterrupted(whole._calibration.spread)

    model = BoostingRegressor(calibration_fraction=0.25, **SMALL)
    with monkeypatch.context() as patch:
        patch.setattr(_boosting, "screen_targets", interrupt_helper)
        with pytest.raises(KeyboardInterrupt) as stop:
            model.fit(FRAME, y)
    assert (stop.type, hasattr(model, "model_")) == (KeyboardInterrupt, False)
    monkeypatch.setattr(_boosting, "fit_spread", interrupt_helper)
    with pytest.raises(FitInterrupted):
        model.fit(FRAME, y)
    np.testing.assert_array_equal(model.predict(FRAME), whole.predict(FRAME))


def test_a_warm_start_still_resumes_from_its_checkpoint(tmp_path):
    model, path = BoostingRegressor("huber", warm_start=True, **LONG), tmp_path / "fit.npz"
    with pytest.raises(FitInterrupted) as stop:
        model.fit(FRAME, y, callback=press_ctrl_c, checkpoint=path)
    assert stop.value.estimator.n_iter_ == 10
    assert model.fit(FRAME, y, checkpoint=path).n_iter_ == 30
