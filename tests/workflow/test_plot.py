import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from released import FRAME, GAPS, GROUPS, X, opened, x, y

from jaxfit import losses, plot

matplotlib.use("agg")
pytestmark = pytest.mark.slow


@pytest.fixture
def ax():
    figure, ax = pyplot.subplots()
    yield ax
    figure.canvas.draw()
    pyplot.close("all")


def test_a_loss_is_drawn_with_its_derivative(ax):
    assert plot.loss_curves(losses.Huber(2), losses.absolute, ax=ax) is ax
    r, values = ax.lines[0].get_xydata().T
    np.testing.assert_allclose(values, np.where(abs(r) < 2, r**2 / 2, 2 * abs(r) - 2), atol=1e-5)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), np.clip(r, -2, 2), atol=1e-6)
    assert [text.get_text() for text in ax.get_legend().texts] == ["Huber(delta=2)", "absolute"]
    assert len(plot.loss_curves().lines) == 8


@pytest.mark.parametrize(("name", "rows"), [("line", x), ("robust_regressor", FRAME)])
def test_the_planted_outliers_are_marked(name, rows, ax):
    plot.fit(opened(name), rows, y, cutoff=5, ax=ax)
    np.testing.assert_array_equal(ax.collections[1].get_offsets()[:, 1], y[::40])


def test_the_kinds_of_outlier_are_told_apart(ax):
    table, labels = X.copy(), y.copy()
    table[[1, 2], 0] += 20
    labels[1] += 40
    plot.outliers(opened("linear_float64"), table, labels, cutoff=5, ax=ax)
    _, bad_labels, agreeing, disagreeing = (points.get_offsets() for points in ax.collections)
    assert (len(bad_labels) + len(disagreeing), (agreeing[:, 0] > 15).sum()) == (7, 1)
    assert (disagreeing[:, 0] > 15).sum() == 1


def test_one_group_is_drawn_by_its_label(ax):
    fits, own = opened("groups"), GROUPS == "west"
    plot.fit(fits, X[own], y[own], group="west", ax=ax)
    drawn = np.concatenate([points.get_offsets()[:, 0] for points in ax.collections])
    np.testing.assert_allclose(np.sort(drawn), np.sort(fits.predict(X, GROUPS)[own]), atol=1e-5)


def test_the_descent_ends_at_the_lowest_contour(ax):
    line = opened("line")
    path = plot.descent(line, x, y, 1.0, ax=ax).lines[0].get_xydata()
    assert len(path) == line.n_steps + 1
    np.testing.assert_array_equal(path[[0, -1]], [(0, 0), line.params])
    least = float(losses.huber(y - line.predict(x)).mean())
    assert ax.collections[0].zmin == pytest.approx(least, 1e-5)
    ax.clear()
    assert plot.descent(line, x, y, ax=ax).collections[0].zmin == pytest.approx(least, 1e-5)


def test_the_last_stage_is_the_model(ax):
    model = opened("boosting")
    grid, curve = plot.stages(model, GAPS, y, ax=ax).lines[-1].get_xydata().T
    rows = np.tile(
        [0, np.bincount(X[:, 1].astype(int)).argmax(), np.median(X[:, 2])], (len(grid), 1)
    )
    rows[:, 0] = grid
    np.testing.assert_allclose(curve, model.predict(rows), atol=1e-5)


def test_dates_are_drawn_as_dates(ax):
    plot.stages(opened("boosting_regressor"), FRAME, y, column="at", rounds=[2], ax=ax)
    assert ax.get_xlabel() == "at"
    assert ax.lines[0].get_xdata()[0] == FRAME["at"].min().to_datetime64()


def test_curves_and_bars_hold_the_model_s_figures(ax):
    model = opened("boosting_regressor")
    training, validation = plot.learning_curve(model, ax=ax).lines
    np.testing.assert_array_equal(training.get_ydata(), -model.train_score_)
    np.testing.assert_array_equal(validation.get_ydata(), -model.validation_score_)
    bars = plot.importances(model, top=2)
    drawn = zip(bars.get_yticklabels(), bars.patches, strict=True)
    expected = list(model.named_importances_.items())[1::-1]
    assert [(label.get_text(), bar.get_width()) for label, bar in drawn] == expected


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.loss_curves(losses.Poisson()), "no function of one residual"),
        (lambda: plot.loss_curves(lambda p, t: p - t), "residual alone"),
        (lambda: plot.importances(opened("linear")), "takes a fitted Ensemble"),
        (lambda: plot.fit(opened("groups"), X, GROUPS), "Name one with group="),
        (lambda: plot.fit(opened("boosting_float64"), X, y), "one amount for each row"),
        (lambda: plot.stages(opened("boosting"), X, y, column=1), "numeric columns"),
        (lambda: plot.stages(opened("boosting"), X, y, rounds=[0]), "from 1 to 6"),
    ],
)
def test_what_cannot_be_drawn_is_refused(draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw()


@pytest.mark.parametrize(
    ("name", "shown"), [("price_$_per_$",) * 2, ("$5 to $10",) * 2, ("net\r\n\tkg", r"net\r\n\tkg")]
)
def test_a_name_is_shown_as_its_text(name, shown, ax):
    names, labels = (name, "b", "c"), pd.Series(y, name=name)
    trees = opened("boosting")._replace(_column_names=names)
    plot.importances(trees, ax=ax)
    texts = [ax.get_yticklabels()[-1]]
    for drawn in (
        plot.stages(trees, GAPS, labels),
        plot.fit(opened("line"), pd.Series(x, name=name), labels),
    ):
        drawn.figure.canvas.draw()
        texts += [drawn.xaxis.label, drawn.yaxis.label]
    assert {(text.get_text(), text.get_parse_math()) for text in texts} == {(shown, False)}
    summary = opened("linear")._replace(_column_names=names).summary().splitlines()
    (row,) = [place for place, line in enumerate(summary) if line.startswith(shown)]
    assert len({len(line) for line in summary[row - 2 : row + 3]}) == 1
