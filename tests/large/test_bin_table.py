"""`bin_table`. The references are a fit of the table itself, and NumPy's quantiles."""

import pickle
import tracemalloc

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse

from jaxfit import bin_table, fit_boosting, losses
from jaxfit._kernels import RowBins

N = 900
SMALL = {"loss": losses.Squared(), "n_trees": 8, "max_depth": 3, "learning_rate": 0.5}
BINS = {"categorical": [2, 3], "max_bins": 16}
_draw = np.random.default_rng(0)
X = np.c_[
    np.where(np.arange(N) % 9, _draw.normal(size=N), np.nan),
    1.7e9 + _draw.integers(300, size=N),
    _draw.integers(5, size=N),
    _draw.integers(40, size=N),
]
y = np.nan_to_num(X[:, 0]) + (X[:, 1] - 1.7e9) / 100 + X[:, 2] % 2 + 2 * (X[:, 3] % 3 == 0)
FRAME = pd.DataFrame(X, columns=["size", "at", "kind", "place"])


def blocks(table, *ends):
    return lambda: (table[a:b] for a, b in zip((0, *ends), (*ends, None), strict=True))


def assert_same_bins(table, other):
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(table), jax.tree.leaves(other))


@pytest.fixture(scope="module")
def table():
    return bin_table(blocks(X, 0, 1, 400, 400), **BINS)


def test_a_fit_is_that_of_the_table_itself(dtype):
    table = bin_table(blocks(X, 1, 400), **BINS)
    assert (table.shape, len(table), table.nbytes) == ((N, 4), N, N * (8 + 4))
    found, expected = fit_boosting(table, y, **SMALL), fit_boosting(X, y, **SMALL, **BINS)
    np.testing.assert_array_equal(found.predict(X), expected.predict(X))
    assert (found.feature_importances > 0).all()


def test_one_table_serves_many_fits_and_is_continued(table):
    whole = fit_boosting(table, y, **SMALL)
    first = fit_boosting(pickle.loads(pickle.dumps(table)), y, **SMALL | {"n_trees": 3})
    rest = fit_boosting(table, y, **SMALL | {"n_trees": 5}, init=first)
    np.testing.assert_array_equal(rest.predict(X), whole.predict(X))


@pytest.mark.extended
def test_a_large_table_is_fitted_without_a_second_copy(table, monkeypatch):
    is_held = np.arange(N) % 4 == 0
    options = SMALL | {"sample_weight": ~is_held, "validation": (table, y, is_held)}
    expected = fit_boosting(table, y, **options)
    monkeypatch.setattr("jaxfit._boosting.tables._MOST_CELLS_TWICE", 0)
    found = fit_boosting(table, y, **options)
    np.testing.assert_array_equal(found.predict(X), expected.predict(X))
    squares = np.square(found.predict(X) - y)[is_held]
    assert found.validation_loss[-1] == pytest.approx(squares.mean(), rel=1e-4)
    monkeypatch.setattr("jaxfit._boosting.fit.run", lambda fit, _: found._replace(loss=fit))
    fit = fit_boosting(table, y, **options).loss
    assert isinstance(bins := fit.tables.training.by_column, RowBins)
    assert np.shares_memory(bins.by_row, table._by_row)


@pytest.mark.slow
def test_under_transforms_and_on_a_mesh(table, mesh):
    expected = fit_boosting(table, y, **SMALL).predict(X)
    fit = jax.jit(jax.vmap(lambda table, y: fit_boosting(table, y, **SMALL), (None, 0)))
    lane = jax.tree.map(lambda own: own[1], fit(table, np.stack([-y, y])))
    np.testing.assert_allclose(lane.predict(X), expected, rtol=0, atol=1e-4)
    shared = fit_boosting(table, y, **SMALL, mesh=mesh)
    np.testing.assert_allclose(shared.predict(X), expected, rtol=0, atol=1e-4)


def test_any_source_gives_the_same_bins(table, tmp_path):
    pq.write_table(pa.table(FRAME), tmp_path / "rows.parquet", row_group_size=250)
    np.save(tmp_path / "rows.npy", X)
    file = pq.ParquetFile(tmp_path / "rows.parquet")

    def refilled():
        buffer = np.empty((100, 4))
        for first in range(0, N, 100):
            buffer[:] = X[first : first + 100]
            yield buffer

    named = [
        lambda: file.iter_batches(170),
        lambda: map(file.read_row_group, range(file.num_row_groups)),
        lambda: [FRAME[:300], FRAME[300:].iloc[:, ::-1].astype({"kind": int})],
        lambda: pl.from_pandas(FRAME).iter_slices(333),
        FRAME,
    ]
    for source in *named, np.load(tmp_path / "rows.npy", mmap_mode="r"), refilled:
        assert_same_bins(found := bin_table(source, **BINS), table)
        is_named = any(source is own for own in named)
        assert found.column_names == (tuple(FRAME.columns) if is_named else None)
    model = fit_boosting(bin_table(FRAME, **BINS), y, **SMALL)
    np.testing.assert_array_equal(model.predict(FRAME.iloc[:, ::-1]), model.predict(X))


@pytest.mark.extended
def test_bins_follow_neither_the_order_nor_the_sizes_of_blocks(monkeypatch, rng):
    monkeypatch.setattr("jaxfit._data.binned_table._MAX_SAMPLE_ROWS", 2**15)
    monkeypatch.setattr("jaxfit._data.binned_table._SLAB_CELLS", 2**16)
    n = 1_000_000
    rising = np.c_[np.sort(rng.lognormal(size=n)), np.arange(n) == n // 3].astype(np.float32)
    tracemalloc.start()
    table = bin_table(blocks(rising, 10, 700_000), categorical=[1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes + 6e6
    assert_same_bins(table, bin_table(blocks(rising, *range(999, n, 999)), categorical=[1]))
    for rows in rising, rising[::-1]:
        found = bin_table(rows, categorical=[1])
        shares = np.searchsorted(rising[:, 0], found._columns.edges[0, :-1]) / n
        # Kolmogorov's bound, which a uniform sample passes but once in a thousand.
        assert np.abs(shares - np.arange(1, 255) / 255).max() < 1.95 / 2**7.5
        expected = [np.searchsorted(found._columns.edges[0], rows[:, 0]), rows[:, 1]]
        np.testing.assert_array_equal(found._by_row[:n, :2].T, expected)


def test_progress_counts_the_rows(capsys):
    bin_table(blocks(X, 400), **BINS, progress=True)
    assert "900/900" in capsys.readouterr().err


ONCE = iter([X])
SHUFFLED = lambda: [_draw.permutation(X)]  # noqa: E731


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (lambda: [X, X, X[:, :3]], "block 2, counting from 0: X has 3 columns, but the first .* 4"),
        (lambda: [FRAME, FRAME.rename(columns={"at": "on"})], "block 1.*'on'.*first.*'at'"),
        (lambda: [FRAME, FRAME.assign(y=y)], "block 1.*'y'"),
        (lambda: [FRAME, X], "block 1.*no column names"),
        (lambda: [FRAME, FRAME.assign(kind="a")], "block 1.*'kind'.*text"),
        (lambda: [X, -X], r"block 1.*X\[\d+, 2\] is -\d, but a category code"),
        (lambda: [X, X * [1, 1e300 / 2e9, 1, 1]], "block 1.*range of float32"),
        (lambda: [(X, y)], "block 0.*tuple"),
        (sparse.csr_array(X), "sparse. Pass it to fit_boosting"),
        (lambda: [], "no rows"),
        (lambda: X, "returned one table"),
        (lambda: None, "returned None"),
        (lambda: iter(X), "block 0.*could be a row or a column"),
        ("rows.npy", "opens no files"),
        (pl.LazyFrame(X), "lazy frame"),
        (iter([X]), "pass a function"),
        ([X, X], "pass a function"),
        (lambda: ONCE, "900 rows and then 0"),
        (SHUFFLED, "same order .* differ"),
    ],
)
def test_bad_blocks_are_refused(batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bin_table(batches, **BINS)


def test_columns_with_equal_bins_are_still_told_apart_by_name():
    flags = pd.DataFrame({"a": np.arange(N) % 2, "b": np.arange(N) // 2 % 2})
    table, swapped = bin_table(flags), bin_table(flags[["b", "a"]])
    model = fit_boosting(table, y, **SMALL)
    with pytest.raises(ValueError, match=r"\['b', 'a'\], but the model has \['a', 'b'\]"):
        fit_boosting(swapped, y, **SMALL, init=model)
    with pytest.raises(ValueError, match="In validation, X was binned with the columns"):
        fit_boosting(table, y, **SMALL, validation=(swapped, y))
    with pytest.raises(ValueError, match="X has 4 columns, but the model has 2"):
        fit_boosting(bin_table(X), y, **SMALL, init=model)


def test_what_needs_the_values_is_refused(table):
    model, other = fit_boosting(table, y, **SMALL), bin_table(X[::-1] * [2, 1, 1, 1], **BINS)
    with pytest.raises(TypeError, match="BinnedTable holds no values"):
        model.predict(table)
    for options in {"init": model}, {"validation": (table, y)}:
        with pytest.raises(ValueError, match="cannot be given other bins"):
            fit_boosting(other, y, **SMALL, **options)
    for options in {"categorical": [2]}, {"max_bins": 32}:
        with pytest.raises(ValueError, match="must be that of bin_table"):
            fit_boosting(table, y, **options)
    with pytest.raises(ValueError, match=r"monotone must be 0 for the categorical columns \[2\]"):
        fit_boosting(table, y, monotone=[1, 0, 1, 0])
    with pytest.raises(ValueError, match="y has 899 rows, but X has 900"):
        fit_boosting(table, y[1:])
    with jax.enable_x64(True), pytest.raises(ValueError, match="binned in float32"):
        fit_boosting(table, y)
