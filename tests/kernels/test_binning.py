"""The bins against NumPy's sort."""

import jax
import numpy as np
import pytest
from kernel_tools import for_seeds, random_weights
from reference_kernels import plain_jax

from jaxfit._kernels import bin_edges, bin_values
from jaxfit._kernels.choice import reference_of


@jax.jit(static_argnums=2)
def bin_table(X, weights, max_bins):
    edges, spreads = bin_edges(X, weights, max_bins)
    return bin_values(X, edges), edges, spreads


def columns(rng, n, max_bins):
    normal, row = rng.normal(size=n), np.arange(n) % 20
    return {
        "normal": normal,
        "sorted": np.sort(normal),
        "many magnitudes": normal * 10 ** rng.uniform(-30, 30, n),
        "neighbouring floats": 1 + rng.integers(0, 1000, n) * 2.0**-23,
        "mostly zero": np.where(rng.random(n) < 0.7, 0, normal),
        "holes": np.select([row < 4, row == 5, row == 6], [np.nan, np.inf, -np.inf], normal),
        "as many values as bins": rng.integers(0, max_bins - 1, n),
        "one value too many": rng.integers(0, max_bins, n),
        "rare values": np.minimum(rng.geometric(0.5, n), max_bins - 1),
        "signed zeros": rng.choice([-0.0, 0.0, 1.0], n),
        "constant": np.full(n, 3.0),
        "all missing": np.full(n, np.nan),
    }


def expected_bins(values, counts, n_bins):
    """The bin of each of `values`, none of which is missing or of weight zero."""
    cuts = np.unique(values)
    if len(cuts) > n_bins:
        held = np.bincount(np.searchsorted(cuts, values), counts).astype(int)
        # A value that would fill two bins counts as filling one.
        frequent = held * n_bins >= 1.999 * held.sum()
        if frequent.any():
            held = np.where(frequent, held[~frequent].sum(), held * (n_bins - frequent.sum()))
        ranks = -(-np.arange(1, n_bins + 1) * held.sum() // n_bins)
        cuts = np.unique(cuts[np.searchsorted(held.cumsum(), ranks)])
    return np.searchsorted(cuts, values)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("n", "max_bins", "precision"),
    [
        (3000, 256, "float32"),
        # Long columns are read in wider digits. At this length every quantile falls exactly on a
        # row's end; one just beside it could move by a row in float32.
        (51_000, 256, "float32"),
        pytest.param(3000, 256, "float64", marks=pytest.mark.slow),
        pytest.param(50_001, 16, "float64", marks=pytest.mark.slow),
        pytest.param(5, 256, "float32", marks=pytest.mark.slow),
        pytest.param(100, 3, "float32", marks=pytest.mark.slow),
    ],
)
def test_bins_are_the_quantiles(rng, kernels, n, max_bins, precision, weighted):
    named = columns(rng, n, max_bins)
    X = np.column_stack(list(named.values())).astype(precision)
    counts = np.arange(n) % 4 if weighted else np.ones(n, int)
    with jax.enable_x64(precision == "float64"):
        found = bin_table(X, counts.astype(precision), max_bins)

    for name, values, bins, edges in zip(named, X.T, *map(np.asarray, found[:2]), strict=True):
        missing = np.isnan(values)
        np.testing.assert_array_equal(bins == max_bins - 1, missing, name)
        used = ~missing & (counts > 0)
        expected = expected_bins(values[used], counts[used], max_bins - 1)
        if n == 51_000 and name in ("mostly zero", "holes"):
            # A frequent value takes the quantiles off the rows' ends, so each may move by a row.
            moved = np.bincount(bins[used]).cumsum() - np.bincount(expected).cumsum()
            assert np.abs(moved).max() <= 1, name
        else:
            np.testing.assert_array_equal(bins[used], expected, name)
        # Training goes by the bins and prediction by the edges, so the two must agree.
        assert (edges[:-1] <= edges[1:]).all(), name
        np.testing.assert_array_equal(np.searchsorted(edges, values[used]), bins[used], name)


@pytest.mark.extended
def test_a_long_column_of_whole_numbers_with_frequent_ones(rng, kernels):
    """It condenses to a few hundred items, and is then read again in full."""
    X = np.round(rng.exponential(np.geomspace(40, 400, 12), (51_000, 12))).astype(np.float32)
    for values, bins in zip(X.T, bin_table(X, np.ones(len(X), np.float32), 256)[0], strict=True):
        np.testing.assert_array_equal(bins, expected_bins(values, np.ones(len(X), int), 255))


@pytest.mark.parametrize("n", [3000, pytest.param(50_001, marks=pytest.mark.slow)])
@for_seeds(5)
def test_bins_equal_the_reference(float64, compiled, n, seed):
    rng = np.random.default_rng(seed)
    max_bins = 256 if n == 3000 else 16
    X, weights = np.column_stack(list(columns(rng, n, max_bins).values())), random_weights(rng, n)
    found = bin_table(X, weights.astype(float), max_bins)
    with plain_jax():
        expected = bin_table(X, weights.astype(float), max_bins)
    with reference_of("gpu"):
        np.testing.assert_array_equal(bin_values(X, expected[1]), expected[0])
    np.testing.assert_array_equal(found[0], expected[0])
    np.testing.assert_array_equal(found[1], expected[1])
    np.testing.assert_allclose(found[2], expected[2], rtol=1e-15)


def test_subnormal_values_are_binned_as_zero(dtype, kernels):
    tiny = np.finfo(dtype).tiny
    values = np.array([-1, -tiny, -tiny / 2, 0, tiny / 4, tiny / 2, tiny, 1], dtype)[:, None]
    edges, _ = bin_edges(values, np.ones(8, dtype), 8)
    assert edges[0, :5].tolist() == [-0.5, -tiny, 0, 0.5, np.inf]
    assert bin_values(values, edges)[0].tolist() == [0, 1, 2, 2, 2, 2, 3, 4]


def test_a_code_is_binned_by_its_place_among_the_levels_or_else_as_missing(dtype, kernels):
    codes = np.array([0, 3, 7, 9, 1, 12, -1, 3.5, np.nan, np.inf], dtype)
    edges = np.array([[0, 3, 7, 9], [0, 3, np.inf, np.inf], [0, 3, 7, 9]], dtype)
    bins = jax.jit(bin_values)(np.tile(codes[:, None], 3), edges, np.array([True, True, False]))
    assert bins.tolist() == [
        [0, 1, 2, 3, 4, 4, 4, 4, 4, 4],
        [0, 1, 4, 4, 4, 4, 4, 4, 4, 4],
        [0, 1, 2, 3, 1, 4, 0, 2, 4, 4],
    ]
