"""The methods of `Dataset` with which an estimator holds rows out and fits several times."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

from jaxfit._data.dataset import Dataset

X = np.arange(12.0).reshape(6, 2)
Y = np.arange(6.0)


def test_default_weights_take_no_memory_and_reach_no_fitter():
    plain = Dataset.of_labels(X, Y)
    all_ones = Dataset.read(X, Y, np.ones(6), np.ones(6)).on_host()
    for rows in plain, all_ones, plain.take(Y > 1), plain.without(Y < 0):
        assert rows.weighting == {"sample_weight": None, "frequency": None}
        assert rows.counts.strides == rows.total_weights.strides == (0,)


def test_a_row_of_weight_zero_does_not_count():
    rows = Dataset.of_labels(X, Y, [0, 1, 2, 3, 4, 5], [1, 2, 0, 1, 1, 1])
    assert rows.counts.tolist() == [0, 2, 0, 1, 1, 1]
    assert rows.total_weights.tolist() == [0, 2, 0, 3, 4, 5]


def test_rows_are_left_out_without_a_copy_of_the_table():
    rows = Dataset.of_labels(X, Y, frequency=np.full(6, 2))
    fewer = rows.without(Y > 3)
    assert fewer.X is X
    assert fewer.counts.tolist() == [2, 2, 2, 2, 0, 0]
    assert rows.counts.tolist() == [2] * 6


@pytest.mark.parametrize("table", [X, sparse.csr_array(X)], ids=["dense", "sparse"])
@pytest.mark.parametrize("chosen", [np.array([1, 4]), Y % 3 == 1], ids=["numbers", "flags"])
def test_taking_rows_takes_all_that_belongs_to_them(table, chosen):
    rows = Dataset.read(table, {"time": Y}, Y + 1, Y + 2, -Y, list("abcdef")).on_host()
    taken = rows._replace(column_names=("u", "v")).take(chosen)
    np.testing.assert_array_equal(sparse.csr_array(taken.X).toarray(), X[[1, 4]])
    assert taken.y["time"].tolist() == [1, 4]
    assert taken.total_weights.tolist() == [2 * 3, 5 * 6]
    assert taken.offset.tolist() == [-1, -4]
    assert taken.groups.tolist() == ["b", "e"]
    assert taken.column_names == ("u", "v")


def test_an_offset_must_be_finite_only_in_the_rows_that_count():
    offset = np.where(Y == 0, -np.inf, 0)
    Dataset.of_labels(X, Y, sample_weight=Y, offset=offset)
    with pytest.raises(ValueError, match="offset must be finite"):
        Dataset.of_labels(X, Y, offset=offset)


@pytest.mark.slow
def test_the_automatic_choices_need_no_scikit_learn():
    script = (
        "import sys; from jaxfit._auto import gross_errors, intervals, lasso, leverage; "
        "assert 'sklearn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
