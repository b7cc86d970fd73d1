"""What XLA makes of each fit for an H100, and for eight. `-s` prints the figures."""

import h100
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from reference_kernels import plain_jax

import jaxfit
from jaxfit._boosting.model import _predict
from jaxfit._data.binning import bin_dense
from jaxfit._data.bins import Binning
from jaxfit._data.precision import as_float_pair
from jaxfit._parallel.mesh import as_mesh

pytestmark = pytest.mark.h100
N, P = 10**7, 28
INPUT_BYTES = 4 * N * P


class Cards:
    def __init__(self, count):
        self.count, self.all = count, Mesh(np.array(h100.devices(count)), ("data",))
        self.mesh = self.all if count > 1 else None
        self.X, self.y = self.shape((N, P), "data"), self.shape((N,), "data")

    def shape(self, shape, *axes, dtype="float32"):
        sharding = NamedSharding(self.all, PartitionSpec(*axes if self.mesh else ()))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def check(self, name, program, steps, *most):
        """The `most` launches, nodes and waits are for one card, and last for eight."""
        found = h100.n_launches(steps), h100.n_launches(steps, True), h100.n_waits(steps)
        share = program.temporary_bytes * self.count / INPUT_BYTES
        print(f"\n{name} on {self.count}: launches, nodes and waits {found}, memory {share:.2f}x")
        assert found[0] > 0
        assert np.less_equal(found, most[0 if self.count == 1 else -1]).all()
        assert share <= 2


@pytest.fixture(params=[1, 8])
def cards(request):
    return Cards(request.param)


def test_a_round_of_boosting(cards):
    program = h100.compiled(
        lambda X, y: jaxfit.fit_boosting(X, y, mesh=cards.mesh), cards.X, cards.y
    )
    (rounds,) = (loop for loop in h100.loops_of(program.steps) if loop.n_turns == 100)
    steps = rounds.parts["body"]
    search = h100.loops_of(steps)[-1]
    probe = search.parts["body"] + search.parts["condition"]
    cards.check("A round", program, steps, (5, 102, 2), (71, 142, 4))
    cards.check("A probe of the line search", program, probe, (3, 12, 0), (7, 17, 0))


def test_deep_trees(cards):
    def fit(X, y):
        return jaxfit.fit_boosting(X, y, max_depth=14, mesh=cards.mesh)

    program = h100.compiled(fit, cards.X, cards.y)
    (rounds,) = (loop for loop in h100.loops_of(program.steps) if loop.n_turns == 100)
    cards.check("A round of depth 14", program, rounds.parts["body"], (17, 213, 2), (693, 1294, 4))


def test_binning(cards):
    def binned(X, weights):
        columns = Binning.unfitted(np.zeros(P, np.float32), ())
        return bin_dense(X, weights, columns, 256, 0, as_mesh(cards.mesh, None))

    program = h100.compiled(binned, cards.X, cards.y)
    cards.check("Binning", program, program.steps, (40, 40, 0))


@pytest.mark.parametrize("is_traced", [False, True], ids=["eager", "traced"])
def test_predictions(cards, is_traced):
    small = jax.ShapeDtypeStruct((100, P), "float32"), jax.ShapeDtypeStruct((100,), "float32")
    model = jax.eval_shape(jaxfit.fit_boosting, *small)
    model = jax.tree.map(lambda own: cards.shape(own.shape, dtype=own.dtype), model)

    def on_own_rows(model, X):
        return model.predict(X) if is_traced else _predict(model, (as_float_pair(X), None), None)

    specs = {
        "in_specs": (PartitionSpec(), PartitionSpec("data")),
        "out_specs": PartitionSpec("data"),
    }
    predict = jax.shard_map(on_own_rows, mesh=cards.all, **specs, check_vma=False)
    program = h100.compiled(predict, model, cards.X)
    cards.check(f"predict, {is_traced=}", program, program.steps, (40, 40, 0))


def test_a_step_of_a_linear_fit(cards):
    program = h100.compiled(lambda X, y: jaxfit.fit_linear(X, y, mesh=cards.mesh), cards.X, cards.y)
    loops = [loop for loop in h100.loops_of(program.steps) if "_minimise" in loop.scope]
    cards.check("A linear step", program, loops[-1].parts["body"], (4, 57, 2), (25, 72, 2))


def test_a_step_of_the_line():
    card = Cards(1)
    program = h100.compiled(lambda x, y: jaxfit.train_huber(x, y, 1, 1, 100), card.y, card.y)
    loop = h100.loops_of(program.steps)[0]
    card.check("A step of the line", program, loop.parts["body"], (40, 40, 0))


def test_the_reference_holds_no_array_of_rows_by_leaves():
    card = Cards(1)
    leaves = card.shape((N,), dtype="uint16")
    with plain_jax():
        program = h100.compiled(
            lambda leaves, y: jaxfit._kernels.segment_sum(leaves, y, [y * y], 2**14), leaves, card.y
        )
    assert program.temporary_bytes < 100 * N


@pytest.mark.parametrize("name", ["mm", "groups"])
def test_the_other_fits_compile(name):
    card, groups = Cards(1), np.arange(10**5) % 1000
    fit = {"mm": jaxfit.fit_mm, "groups": lambda X, y: jaxfit.fit_groups(X, y, groups)}[name]
    program = h100.compiled(fit, card.shape((len(groups), 5)), card.shape((len(groups),)))
    assert program.temporary_bytes < 2**30
