"""Trees that grow leaf by leaf, and columns that may not interact."""

import math

import jax
import numpy as np
import pytest
from boosting_tools import N, assert_close, slow
from sklearn.ensemble import GradientBoostingRegressor

import jaxfit
from jaxfit import fit_boosting, losses
from jaxfit._kernels import TreeCapacity
from jaxfit._trees.table import Trees, has_stopped_short, shared_capacity

P, LEAVES = 18, 19
PLAIN = {"loss": losses.Squared(), "l2": 0, "min_leaf_weight": 3, "max_leaves": LEAVES}


def branches(model):
    """The columns on the way to each leaf."""

    def below(children, feature, at, above):
        if at < 0:
            return [above]
        above = [*above, feature[at]]
        return [own for child in children[at] for own in below(children, feature, child, above)]

    trees = model._trees.children[:, 0].tolist(), model._trees.splits.feature[:, 0].tolist()
    return [own for tree in zip(*trees, strict=True) for own in below(*tree, 0, [])]


@pytest.fixture(scope="module")
def chain():
    """Each column marks its own rows, so every split peels one of them off."""
    X = np.eye(P + 1, P, dtype=np.float32)[np.arange(N) % (P + 1)]
    model = fit_boosting(X, X @ (-1.3) ** np.arange(P), **PLAIN, n_trees=1)
    assert max(len(set(columns)) for columns in branches(model)) == P
    return model, np.float32(np.random.default_rng(0).random((N, P)) < 0.1)


def test_equals_sklearn_leaf_by_leaf(rng, dtype):
    X = rng.integers(0, 30, (N, P)).astype(float)
    y = np.exp(X[:, 0] / 8) + np.sin(X[:, 1]) * X[:, 2] / 5 + rng.normal(size=N)
    model = fit_boosting(X, y, **PLAIN, n_trees=5)
    options = {"max_leaf_nodes": LEAVES, "max_depth": None, "min_samples_leaf": 3}
    expected = GradientBoostingRegressor(n_estimators=5, **options).fit(X, y).predict(X)
    assert_close(model.predict(X), expected, atol=100 * np.finfo(dtype).eps * y.max())
    assert model.params["leaves"].shape == (5, LEAVES)
    assert max(map(len, branches(model))) > 6


def test_a_balanced_interaction_is_learned():
    X = np.pad(np.resize(np.indices((2, 2, 2)).reshape(3, -1).T, (N, 3)), ((0, 0), (0, P - 3)))
    y = X[:, 1] ^ X[:, 2]
    assert_close(fit_boosting(np.float32(X), y, **PLAIN).predict(X), y, atol=0.01)


@pytest.mark.parametrize(
    ("capacity", "children", "max_depth", "expected"),
    [
        (TreeCapacity(8), [[~0, ~4]], 3, True),
        (TreeCapacity(8), [[~0, ~4]], 2, False),
        (TreeCapacity(8), [[~0, ~0]], 2, True),
        (TreeCapacity(8), [[~0, ~0]], 1, False),
        (TreeCapacity(5, best_first=True), [[~0, ~1]], 3, True),
        (TreeCapacity(5, best_first=True), [[~0, ~1]], 2, False),
        (TreeCapacity(5, best_first=True), [[~0, ~0]], 2, True),
        (TreeCapacity(5, best_first=True), [[~0, 1], [~1, ~2]], 4, False),
    ],
)
def test_a_second_try_needs_room_for_two_more_levels(capacity, children, max_depth, expected):
    children = np.int32(children + [[~0, ~0]] * (capacity.n_leaves - 1 - len(children)))
    weights = np.float32(np.isin(np.arange(capacity.n_leaves), ~children))
    stopped = jax.jit(has_stopped_short, static_argnums=4)
    assert stopped(children, weights, 1.0, max_depth, capacity) == expected


@slow
def test_a_chain_predicts_alike_in_every_way(chain, tmp_path):
    model, X = chain
    expected = model.predict(X)
    jaxfit.save(model, tmp_path / "model")
    loaded = jaxfit.load(tmp_path / "model")
    jax.tree.map(np.testing.assert_array_equal, loaded._trees, model._trees)
    shape = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), P), X.dtype)
    exported = jax.export.export(jax.jit(loaded.predict), platforms=["cpu", "cuda"])(shape)
    for found in exported.call(X), model.staged_predict(X)[0], model.predict(X, smoothing=0):
        assert_close(found, expected, atol=1e-5)


@slow
def test_smoothing_weighs_each_leaf_by_its_chance(chain):
    model, X = chain
    tree, columns = jax.tree.map(lambda a: np.asarray(a)[0, 0], model._trees), model._columns
    # Columns that are nearly all zero have no spread between their quartiles to go by.
    model = model._replace(_columns=columns._replace(spreads=np.ones(P, np.float32)))
    gaps = np.asarray(columns.edges[:, 0] + columns.centres) - X

    def mean(at):
        if at < 0:
            return tree.value[~at]
        share = 1 / (1 + np.exp(-gaps[:, tree.splits.feature[at]] / 0.25))
        return share * mean(tree.children[at, 0]) + (1 - share) * mean(tree.children[at, 1])

    assert_close(
        model.predict(X, smoothing=0.25), model._base[0] + model._origin.centre + mean(0), 1e-5
    )


@slow
def test_shapley_values_of_a_branch_of_many_columns(chain):
    model, X = chain
    tree = jax.tree.map(lambda a: np.asarray(a)[0, 0], model._trees)
    coalitions = np.arange(2**P)
    sizes = np.bitwise_count(coalitions)
    shares = np.array([1 / (P * math.comb(P - 1, size)) for size in range(P)])

    def below(at, row):
        """The mean for each set of known columns, and the training weight."""
        if at < 0:
            return float(tree.value[~at]), float(tree.weight[~at])
        (left, w), (right, W) = (below(child, row) for child in tree.children[at])
        j = tree.splits.feature[at]
        known = right if row[j] else left
        return np.where(coalitions >> j & 1, known, (w * left + W * right) / (w + W)), w + W

    for row, found in zip(X[:3], jaxfit.explain(model, X[:3]).values, strict=True):
        means = below(0, row)[0]
        for j in range(P):
            lacking = coalitions[coalitions >> j & 1 == 0]
            expected = shares[sizes[lacking]] @ (means[lacking + 2**j] - means[lacking])
            assert found[j] == pytest.approx(expected, abs=1e-9)


@slow
def test_shapley_values_keep_their_digits_on_a_branch_of_a_hundred_columns():
    X = np.eye(101, 100)[np.arange(N) % 101]
    y = X @ (np.arange(1, 101) * (-1) ** np.arange(100))
    model = fit_boosting(X, y, **PLAIN | {"max_leaves": 101}, n_trees=1)
    assert max(map(len, branches(model))) == 100
    found = jaxfit.explain(model, X)
    assert_close(found.base_values + found.values.sum(axis=1), model.predict(X), atol=1e-5)


def test_trees_of_two_rooms_share_one_and_files_show_which(chain):
    deep = jax.tree.map(np.asarray, chain[0]._trees)
    stump = Trees.blank((1, 1), TreeCapacity(2), 0, (0, 0), np)
    stump = stump._replace(children=np.int32([[[[~0, ~1]]]]), value=np.float32([[[1, 2]]]))
    assert stump.enlarged(TreeCapacity(8), np).value.tolist() == [[[1, 0, 0, 0, 2, 0, 0, 0]]]
    assert stump.enlarged(TreeCapacity(3, best_first=True), np).value.tolist() == [[[1, 2, 0]]]

    def reread(trees, **changes):
        arrays = trees._asdict() | changes
        return Trees.read(**{name: own for name, own in arrays.items() if name != "capacity"})

    for trees in (
        deep.enlarged(shared_capacity(deep.capacity, TreeCapacity(32)), np),
        stump.enlarged(TreeCapacity(8), np),
    ):
        assert reread(trees).capacity == trees.capacity
        assert reread(trees).is_sound()
        swapped = np.where(trees.children < 0, ~(~trees.children ^ 5), trees.children)
        assert not reread(trees, children=swapped).is_sound()


@slow
def test_constraints_hold_on_a_mesh_and_the_fit_continues_another(rng, chain, mesh):
    X, signs = rng.normal(size=(N, P)), [1, -1] + [0] * (P - 2)
    y = np.sin(3 * X[:, :5]).sum(axis=1) + X[:, 0] * X[:, 2] + X[:, 1] * X[:, 3] + X[:, 0]
    options = PLAIN | {"max_leaves": 25, "max_depth": 7, "n_trees": 20, "monotone": signs}
    model = fit_boosting(X, y, **options, interactions=[[0, 1], [1, 2, 3]], mesh=mesh)
    used = {frozenset(columns) for columns in branches(model)}
    assert all(own <= {0, 1} or own <= {1, 2, 3} or len(own) == 1 for own in used)
    assert {frozenset(own) for own in ([0, 1], [1, 2, 3], [4])} <= used
    assert max(map(len, branches(model))) == 7
    for column, sign in enumerate(signs[:2]):
        tables = np.repeat(X[:12, None], 50, axis=1)
        tables[..., column] = np.linspace(-4, 4, 50)
        rises = sign * np.diff(model.predict(tables.reshape(N, P)).reshape(12, 50))
        assert rises.min() == 0 < rises.max()

    first, rows = chain
    longer = fit_boosting(rows, y, losses.Squared(), init=first, max_depth=5, n_trees=0)
    assert longer.params["leaves"].shape == (1, 32)
    np.testing.assert_array_equal(longer.predict(rows), first.predict(rows))


@slow
def test_gradients_under_vmap_equal_finite_differences(rng, float64):
    X, targets, direction = (rng.normal(size=shape) for shape in ((60, 2), (2, 60), 60))

    def score(y):
        options = PLAIN | {"max_leaves": 5, "n_trees": 2, "monotone": [1, 0]}
        return (fit_boosting(X, y, **options).predict(X) ** 2).sum()

    moved = targets[None] + 1e-6 * np.multiply.outer([[-1], [0], [1]], direction)
    scores, gradients = jax.jit(jax.vmap(jax.value_and_grad(score)))(moved.reshape(6, 60))
    expected = (scores[4:] - scores[:2]) / 2e-6
    np.testing.assert_allclose(gradients[2:4] @ direction, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_leaves": 1}, ValueError, "max_leaves must be from 2 to 65536"),
        ({"max_leaves": 2**16 + 1}, ValueError, "max_leaves must be from 2 to 65536"),
        ({"max_leaves": 3.0}, TypeError, "max_leaves must be an integer"),
        ({"max_leaves": 3, "max_depth": 0}, ValueError, "max_depth must be from 1"),
        ({"interactions": [0, 1]}, TypeError, "a list of lists of column indices"),
        ({"interactions": [["a"]]}, TypeError, "a list of lists of column indices"),
        ({"interactions": [[True, False]]}, TypeError, "a list of lists of column indices"),
        ({"interactions": [[0, 3]]}, ValueError, r"names the columns \[3\], but X has 3"),
    ],
)
def test_bad_options(X, y, options, error, message):
    with pytest.raises(error, match=message):
        fit_boosting(X, y, **options)
