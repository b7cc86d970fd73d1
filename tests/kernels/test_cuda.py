"""What only the CUDA kernels have: tables of bounded size, exact sums, and no way to raise."""

import math

import jax
import numpy as np
import pytest
from kernel_tools import (
    for_seeds,
    random_growth,
    random_weights,
    sound_arguments,
    spoiled,
    with_limits,
)
from reference_kernels import plain_jax

from jaxfit import fit_boosting
from jaxfit._kernels import (
    TreeCapacity,
    bin_edges,
    grow_tree,
    segment_sum,
    select_median,
)
from jaxfit._kernels.gpu import grower, levels, passes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cuda")]
KERNELS = {
    "bin_edges": (passes.bin_edges, {"n_bins": 40}),
    "bin_values": (passes.bin_values, {}),
    "select_median": (passes.select_median, {}),
    "segment_sum": (passes.segment_sum, {"n": 5}),
    "grow_tree": (grower.grow_tree, {"capacity": TreeCapacity(8), "n_bins": 40, "n_words": 2}),
    "grow_oblivious": (
        grower.grow_oblivious,
        {"capacity": TreeCapacity(8), "n_bins": 40, "n_words": 2},
    ),
    "grow_best_first": (
        grower.grow_best_first,
        {"capacity": TreeCapacity(7, best_first=True), "n_bins": 40, "n_words": 2},
    ),
    "gram": (passes.gram, {}),
    "row_lengths": (passes.row_lengths, {}),
    "predict": (passes.predict, {"capacity": TreeCapacity(8), "n_bins": 40}),
}


@jax.jit(static_argnums=0)
def run(name, arguments):
    kernel, sizes = KERNELS[name]
    return kernel(*arguments, **sizes)


@pytest.mark.parametrize("name", KERNELS)
@for_seeds(60)
def test_no_values_lead_outside_an_array(dtype, name, seed):
    """The stand-in aborts at the first index that does."""
    rng = np.random.default_rng(seed)
    arguments = sound_arguments(rng, dtype)[name.replace("best_first", "tree")]
    before = jax.device_get(run(name, arguments))
    jax.block_until_ready(run(name, jax.tree.map(lambda own: spoiled(rng, own), arguments)))
    jax.tree.map(np.testing.assert_array_equal, run(name, arguments), before)


@pytest.mark.parametrize(
    ("n_bytes", "capacity", "n_groups"),
    [
        (0, TreeCapacity(128), None),
        (2**14, TreeCapacity(128), 3),
        (2**16, TreeCapacity(128), None),
        (2**14, TreeCapacity(30, best_first=True), 3),
    ],
)
def test_levels_that_do_not_fit_are_grown_in_batches(
    float64, rng, monkeypatch, n_bytes, capacity, n_groups
):
    monkeypatch.setattr(levels, "_HISTOGRAM_BYTES", n_bytes)
    grow = jax.jit(
        lambda *own: grow_tree(*own, capacity=capacity, n_bins=40, n_words=2)._replace(root_gain=0)
    )
    for _ in range(10):
        arguments = random_growth(rng, 900, 5, 40, np.float64, has_hessians=True)
        arguments = with_limits(rng, arguments, n_groups) if n_groups else arguments
        with plain_jax():
            expected = grow(*arguments)
        jax.tree.map(np.testing.assert_array_equal, grow(*arguments), expected)


def test_long_columns_are_read_in_wider_digits(float64, rng):
    X = rng.normal(size=(2**19 + 1, 2))
    X[::3, 1] = 0
    edges = jax.jit(lambda X: bin_edges(X, np.ones(len(X)), 256))
    with plain_jax():
        expected = edges(X)
    np.testing.assert_allclose(edges(X)[0], expected[0], rtol=0, atol=0)


def test_sums_are_exact_whatever_cancels(dtype, rng):
    digits = np.finfo(dtype).maxexp // 4
    large = (rng.normal(size=5000) * 10 ** rng.uniform(-digits, digits, 5000)).astype(dtype)
    values = rng.permutation(np.concatenate([large, -large, -rng.random(10, dtype)]))
    found, _ = segment_sum(np.zeros(len(values), np.uint16), np.ones_like(values), [values], 1)
    assert found[0] == pytest.approx(math.fsum(values), rel=2 * float(np.finfo(dtype).eps))


def test_more_segments_than_shared_memory_has_slots(rng):
    segments, weights = rng.integers(0, 2**14, 10**5, np.uint16), rng.random(10**5, np.float32)
    (found,) = segment_sum(segments, weights, [], 2**14)
    np.testing.assert_array_equal(found, np.bincount(segments, weights, 2**14).astype(np.float32))


def test_more_rows_in_one_cell_than_float32_counts():
    """Each shared word then wraps round thousands of times."""
    n = 2**24 + 2**20 + 1
    values, ones = np.float32(np.arange(n) > n // 2), np.ones(n, np.float32)
    assert select_median(values, ones) == 0
    (total,) = segment_sum(np.zeros(n, np.uint16), ones, [], 1)
    assert total == np.float32(n)


@pytest.mark.parametrize("n", [1, 2, 100, 2047])
@for_seeds(20)
def test_one_block_finds_the_median_that_many_do(dtype, n, seed):
    rng = np.random.default_rng(seed)
    values = (rng.standard_cauchy(n).round(rng.integers(0, 9)) + rng.choice([0, 1e4])).astype(dtype)
    weights = random_weights(rng, n).astype(dtype)
    np.testing.assert_array_equal(*both_selections(values, weights, weights.sum()))


@jax.jit
def both_selections(*arguments):
    return passes._ends_in_one_block(*arguments), passes._ends_in_passes(*arguments)


@pytest.mark.parametrize("options", [{"max_leaves": 9}, {"interactions": [[0, 1]]}, None], ids=str)
def test_no_kind_of_tree_is_left_to_the_reference(rng, monkeypatch, options):
    monkeypatch.setattr("jaxfit._kernels.reference.grower.cell_sums", None)
    X = rng.normal(size=(333, 3))
    y = X[:, 0] * X[:, 1] + X[:, 2]
    if options is None:
        model = pytest.importorskip("jaxfit.sklearn").BoostingRegressor().fit(X, y)
    else:
        model = fit_boosting(X, y, **options)
    assert np.abs(model.predict(X) - y).mean() < y.std() / 4


def test_lanes_may_share_an_array_along_one_axis_alone(rng):
    values, weights = rng.normal(size=(3, 51)).astype(np.float32), rng.integers(1, 4, (2, 51))
    found = jax.vmap(jax.vmap(select_median, (None, 0)), (0, None))(values, weights)
    expected = [[np.median(row.repeat(counts)) for counts in weights] for row in values]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("capacity", [0, 2**24], ids=["batches", "levels"])
def test_a_mesh_gives_the_model_of_one_device(float64, rng, monkeypatch, capacity):
    monkeypatch.setattr(levels, "_HISTOGRAM_BYTES", capacity)
    X, mesh = rng.normal(size=(601, 3)), jax.make_mesh((jax.device_count(),), ("data",))
    y, weights = X[:, 0] * X[:, 1] + rng.standard_t(3, 601), rng.uniform(0, 2, 601)
    # The depth tells the two programs apart, since `jit` cannot see the room.
    options = {"n_trees": 5, "max_depth": 3 + (capacity > 0), "sample_weight": weights}
    found = fit_boosting(X, y, **options, mesh=mesh).predict(X)
    with plain_jax():
        expected = fit_boosting(X, y, **options).predict(X)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9)


def test_the_lanes_of_a_vmap_share_the_room_for_histograms(rng):
    bins, gradients, _, *rest = random_growth(rng, 100, 28, 256, np.float32, has_hessians=False)
    grow = jax.vmap(
        lambda own: grow_tree(
            bins, own, None, *rest, capacity=TreeCapacity(64), n_bins=256, n_words=8
        )
    )
    lanes = jax.ShapeDtypeStruct((10_000, len(gradients)), np.float32)
    memory = jax.jit(grow).lower(lanes).compile().memory_analysis()
    one_node = 28 * 256 * 16
    assert memory.temp_size_in_bytes < 10_000 * 6 * one_node
