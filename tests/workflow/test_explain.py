import contextlib
import itertools
import math

import jax
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from reference_kernels import plain_jax
from released import FRAME, GAPS, MODELS, X, opened, y
from scipy import sparse

import jaxfit
from jaxfit._kernels import Splits
from jaxfit._trees import padded
from jaxfit._trees.table import Trees

slow = pytest.mark.slow


def expected_value(model, row, known):
    """The mean of the first output, when only the `known` columns of a row are."""
    trees, columns = jax.tree.map(np.asarray, (model._trees, model._columns))

    def goes_left(tree, node):
        column, cut, missing_left, left_levels = (field[node] for field in tree.splits)
        value = np.float32(row[column] - columns.centres[column])
        if np.isnan(value):
            return missing_left
        if cut < 0:
            return left_levels[0] >> list(columns.levels[0]).index(value) & 1
        return cut == 255 or value <= columns.edges[column, cut]

    def below(tree, node):
        """The mean and the training weight."""
        if node < 0:
            return float(tree.value[~node]), float(tree.weight[~node])
        means, weights = zip(*(below(tree, child) for child in tree.children[node]), strict=True)
        if tree.splits.feature[node] in known:
            return means[not goes_left(tree, node)], sum(weights)
        return np.average(means, weights=weights), sum(weights)

    rounds = (jax.tree.map(lambda a, i=i: a[i, 0], trees) for i in range(model.n_trees))
    return sum(below(tree, 0)[0] for tree in rounds)


def shapley_values(model, row):
    values = np.zeros(len(row))
    for order in itertools.permutations(range(len(row))):
        steps = [expected_value(model, row, order[:i]) for i in range(len(row) + 1)]
        values[list(order)] += np.diff(steps)
    return values / math.factorial(len(row))


@slow
@pytest.mark.parametrize("n_rows", [3, 20], ids=["each row", "each pattern"])
def test_contributions_are_shapley_values_with_categories_and_gaps(n_rows):
    model = opened("boosting")
    expected = [shapley_values(model, row) for row in GAPS[:n_rows]]
    np.testing.assert_allclose(jaxfit.explain(model, GAPS[:n_rows]).values, expected, atol=1e-9)


@slow
@pytest.mark.parametrize(
    "kernels", [contextlib.nullcontext, plain_jax], ids=["native", "reference"]
)
def test_either_kernel_gives_shapley_values(kernels):
    model = opened("boosting_cox")
    with kernels():
        found = jaxfit.explain(model, GAPS[:10])
    expected = [shapley_values(model, row) for row in GAPS[:10]]
    np.testing.assert_allclose(found.values, expected, atol=1e-12)
    mean = expected_value(model, GAPS[0], ()) + float(model.params["base"])
    np.testing.assert_allclose(found.base_values, mean, atol=1e-12)


def chain(depth):
    """One tree. Node `i` asks about column `i`, and sends a hundredth of its weight to a leaf."""
    model, nodes = opened("boosting_custom"), np.arange(depth, dtype=np.int32)
    children = np.c_[~nodes, np.r_[nodes[1:], ~depth]].astype(np.int32)
    weight = np.float32(np.r_[0.01 * 0.99**nodes, 0.99**depth])
    arrays = {"children": children, "weight": weight, "value": np.eye(depth + 1, dtype="f4")[-1]}
    arrays |= {"root_gain": weight[1:], "level_bins": np.zeros((0, 0), np.uint8)}
    splits = Splits(nodes, 0 * nodes, nodes < 0, np.zeros((depth, 0), np.uint32))
    trees = Trees.read(**jax.tree.map(lambda a: a[None, None], arrays | {"splits": splits}))
    zeros = np.zeros(depth, np.float32)
    edges = np.tile(np.float32([0] + [np.inf] * 14), (depth, 1))
    columns = model._columns._replace(centres=zeros, spreads=zeros, edges=edges)
    return model._replace(_trees=trees, _columns=columns, n_trees=np.int32(1))


@slow
@pytest.mark.parametrize("depth", [16, 100])
def test_a_long_branch_keeps_its_digits(depth):
    model = chain(depth)
    # By symmetry, a row that reaches the last leaf owes each column an equal part.
    expected = (1 - 0.99**depth) / depth
    np.testing.assert_allclose(jaxfit.explain(model, np.ones((1, depth))).values, expected, 1e-5)


@slow
def test_a_sparse_table_is_explained_as_the_dense_one():
    model = opened("boosting_cox")
    found = jaxfit.explain(model, sparse.csr_array(X[:10]))
    np.testing.assert_array_equal(found.values, jaxfit.explain(model, X[:10]).values)


@slow
@pytest.mark.parametrize("name", [name for name in MODELS if name.startswith("boosting")])
def test_contributions_sum_to_the_raw_prediction(name):
    model, (rows,) = opened(name), MODELS[name][2]
    inner, table = (model.model_, model.encode(rows)) if rows is FRAME else (model, rows)
    known = {"offset": X[:, 0]} if name.endswith("exposures") else {}
    raw, found = inner.predict_raw(table, **known), jaxfit.explain(model, rows, **known)
    total = found.base_values + found.values.sum(axis=1)
    np.testing.assert_allclose(total, raw, atol=1e-12 if "float64" in name else 1e-5)
    names = list(FRAME) if rows is FRAME else [f"x{j}" for j in range(rows.shape[1])]
    assert found.feature_names == names


@slow
def test_an_explanation_shows_levels_dates_and_classes_in_plots():
    import polars as pl
    import shap

    matplotlib.use("agg")
    frame = pl.DataFrame(FRAME[:2].fillna({"colour": "red"}).to_dict("list"))
    found = jaxfit.explain(opened("boosting_classifier"), frame)
    assert list(found.output_names) == ["high", "low", "mid"]
    assert list(found.display_data[0]) == [*frame.row(0)[:2], f"{frame[0, 'at']:%Y-%m-%dT%H:%M:%S}"]
    row = jaxfit.explain(opened("boosting_regressor"), frame)[0]
    for draw in shap.plots.bar, shap.plots.waterfall:
        # shap draws on the current figure, which may be one that another test left open.
        pyplot.figure()
        draw(row, show=False)
    pyplot.close("all")


@slow
def test_deep_trees_in_blocks_with_values_on_thresholds_and_infinities(monkeypatch):
    monkeypatch.setattr(padded, "SMALL_ROWS", 0)
    monkeypatch.setattr(padded, "_BLOCK_CELLS", 0)
    model = jaxfit.fit_boosting(X, y, n_trees=2, max_depth=10, min_leaf_weight=1, l2=0)
    rows = np.r_[X, X]
    rows[:3, 0] = np.inf, -np.inf, np.nan
    thresholds = np.asarray(model._columns.edges)[0, :230]
    rows[3 : 3 + len(thresholds), 0] = thresholds.astype(float) + float(model._columns.centres[0])
    found = jaxfit.explain(model, rows)
    total = found.base_values + found.values.sum(axis=1)
    np.testing.assert_allclose(total, model.predict_raw(rows), atol=1e-5)


@slow
def test_each_tree_has_its_own_bins_for_a_column_of_many_levels():
    options = {"n_trees": 3, "max_bins": 4, "categorical": [1], "max_depth": 3}
    model = jaxfit.fit_boosting(X, np.c_[X[:, 1] % 3 + X[:, 0], y], **options)
    assert model._columns.high_cardinality
    rows = np.r_[GAPS, [[0, 77, 1.7e9], [0, np.nan, 1.7e9]]]
    found = jaxfit.explain(model, rows)
    total = found.base_values + found.values.sum(axis=1)
    np.testing.assert_allclose(total, model.predict_raw(rows), atol=1e-5)


@slow
def test_what_has_no_explanation_is_refused():
    model = opened("boosting")
    with pytest.raises(TypeError, match=r"takes a fitted Ensemble.* not RobustRegressor"):
        jaxfit.explain(opened("robust_regressor"), FRAME)
    with pytest.raises(ValueError, match="batch"):
        jaxfit.explain(jax.tree.map(lambda leaf: leaf[None], model), X)
    with pytest.raises(ValueError, match="predicts NaN"):
        jaxfit.explain(model.with_params(model.params | {"base": np.nan}), X)
    with pytest.raises(TypeError, match="not under jit"):
        jax.jit(lambda X: jaxfit.explain(model, X).values)(X)
