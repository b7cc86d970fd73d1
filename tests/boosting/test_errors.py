"""Input that `fit_boosting` refuses, before it compiles anything."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from jaxfit import fit_boosting, losses

X = np.arange(20.0).reshape(10, 2)
Y = np.arange(10.0) % 2


def spoiled(values, bad):
    values = values.copy()
    values[3] = bad
    return values


BAD_VALUES = [
    ({"y": spoiled(Y, np.nan)}, r"y must be finite, but y\[3\] is nan"),
    ({"y": spoiled(Y, -np.inf)}, r"y must be finite, but y\[3\] is -inf"),
    ({"y": jnp.asarray(spoiled(Y, np.nan), jnp.bfloat16)}, "y must be finite"),
    ({"y": [None, *Y[1:]]}, r"y must be finite, but y\[0\]"),
    ({"y": pd.Series([pd.NA, *Y[1:]], dtype="Float64")}, r"y must be finite, but y\[0\]"),
    ({"y": spoiled(Y, 1e300)}, "y must lie within the range of float32"),
    ({"y": Y[:9]}, "y has 9 rows, but X has 10"),
    ({"y": X[:, :, None]}, r"y must have shape \(10,\), or \(10, K\).*not \(10, 2, 1\)"),
    ({"y": Y[None]}, "y must have shape"),
    ({"y": 1.0}, "y must have shape"),
    ({"y": spoiled(Y, 2), "loss": losses.Logistic()}, r"y must be in \[0, 1\].*y\[3\] is 2"),
    ({"y": 2 * Y - 1, "loss": losses.Logistic()}, r"y must be in \[0, 1\]"),
    ({"y": spoiled(Y, np.nan), "loss": losses.Logistic()}, r"y must be in \[0, 1\]"),
    ({"X": X[:0], "y": Y[:0]}, "X has no rows"),
    ({"X": [], "y": []}, "X has no rows"),
    ({"X": X[:, :0]}, "X must have shape"),
    ({"X": X[:, :, None]}, "X must have shape"),
    ({"X": [[1, 2], [3]], "y": [1, 2]}, "X must be a rectangular array"),
    ({"X": spoiled(X, 1e300)}, r"X must lie within the range of float32.*X\[3, 0\]"),
    ({"X": X * [1, 1e-50]}, r"X\[:, 1\] is too small for float32"),
    ({"sample_weight": spoiled(Y, -1)}, "sample_weight must be finite and not negative"),
    ({"sample_weight": spoiled(Y, np.nan)}, r"sample_weight\[3\] is nan"),
    ({"sample_weight": spoiled(Y, np.inf)}, r"sample_weight\[3\] is inf"),
    ({"sample_weight": 0 * Y}, "sample_weight is zero in every row"),
    ({"frequency": 1e38 * Y}, "the total of frequency must lie within"),
    ({"sample_weight": Y[:9]}, "sample_weight has 9 rows, but X has 10"),
    ({"sample_weight": 2.0}, "sample_weight must have shape"),
    ({"learning_rate": 0}, r"learning_rate must be in \(0, 1\]"),
    ({"learning_rate": 1.5}, r"learning_rate must be in \(0, 1\]"),
    ({"learning_rate": np.nan}, r"learning_rate must be in \(0, 1\]"),
    ({"learning_rate": [0.1, 0.2]}, "learning_rate must be one number.*vmap"),
    ({"l2": -1}, "l2 must be finite and not negative"),
    ({"min_leaf_weight": np.inf}, "min_leaf_weight must be finite and not negative"),
    ({"n_trees": -1}, "n_trees must be from 0"),
    ({"n_trees": 10**9}, "the device has 4.0 GiB"),
    ({"max_depth": 0}, "max_depth must be from 1 to 16"),
    ({"max_depth": -1}, "max_depth must be from 1 to 16"),
    ({"max_depth": 40}, "max_depth must be from 1 to 16"),
    ({"max_depth": 16, "X": np.zeros((10, 100_000))}, "the device has 4.0 GiB. Lower max_depth"),
    ({"max_bins": 2}, "max_bins must be from 3 to 256"),
    ({"max_bins": 257}, "max_bins must be from 3 to 256"),
    ({"line_search": "newton"}, "line_search must be 'leaf' or 'tree'"),
    ({"loss": losses.Quantile([0.9, 0.1])}, "q must be one number or a list of increasing"),
    ({"y": Y - 1, "loss": losses.Poisson()}, r"y must be in \[0, inf\) for Poisson"),
    ({"y": Y - 1, "loss": losses.Tweedie(1.5)}, r"y must be in \[0, inf\) for Tweedie"),
    ({"loss": losses.Gamma()}, r"y must be in \(0, inf\) for Gamma, but y\[0\] is 0"),
    ({"y": spoiled(Y, 3), "loss": losses.Softmax(3)}, "y must be a whole number from 0 to 2"),
    ({"y": spoiled(Y, 0.5), "loss": losses.Softmax(3)}, "y must be a whole number from 0 to 2"),
    ({"y": Y + 1e9, "loss": lambda p, t: (p - t) ** 2}, "float32 cannot resolve"),
    ({"y": Y * 1e-50}, "is too small for float32"),
    ({"loss": losses.Softmax(10**6)}, "GiB of trees.*the device has 4.0 GiB"),
    (
        {"X": np.zeros(10**6), "y": np.zeros(10**6), "loss": losses.Softmax(5000), "n_trees": 1},
        "37.3 GiB of predictions, and the device has 4.0 GiB",
    ),
    ({"categorical": [2]}, r"categorical names the columns \[2\], but X has 2"),
    ({"X": spoiled(X, -1), "categorical": [1]}, r"X\[3, 1\] is -1.*NaN for a missing one"),
    ({"X": spoiled(X, 0.5), "categorical": [1]}, r"X\[3, 1\] is 0.5.*a whole number"),
    ({"X": spoiled(X, 2**24 + 1), "categorical": [0]}, "a whole number from 0 to 16777215"),
    ({"X": spoiled(X, np.inf), "categorical": [0]}, r"X\[3, 0\] is inf"),
    ({"monotone": [1]}, "monotone must hold -1, 0 or 1 for each of the 2 columns"),
    ({"monotone": [2, 0]}, "monotone must hold -1, 0 or 1"),
    ({"monotone": [0, 1], "categorical": [1]}, r"monotone must be 0 for the categorical.*\[1\]"),
    ({"monotone": [0, 1], "loss": losses.Softmax(2)}, "monotone cannot be kept with Softmax"),
    ({"monotone": [0, 1], "loss": losses.Normal()}, "monotone cannot be kept with Normal"),
    ({"subsample": 0}, r"subsample must be in \(0, 1\]"),
    ({"colsample": 2}, r"colsample must be in \(0, 1\]"),
    ({"patience": 5}, "patience needs held-out rows"),
    ({"patience": 0, "validation": (X, Y)}, "patience must be a whole number of rounds"),
    ({"validation": (X[:, 0], Y)}, "In validation, X has 1 columns"),
    ({"validation": (X, Y[:4])}, "In validation, y has 4 rows"),
    ({"validation": (X[:0], Y[:0])}, "In validation, X has no rows"),
    ({"validation": (X, spoiled(Y, np.nan))}, "In validation, y must be finite"),
    ({"validation": (X, Y, -Y)}, "In validation, sample_weight must be finite and not negative"),
    ({"loss": lambda p, t: (p[:, 0] - t) ** 2 + p[:, 1]}, r"Custom\(<lambda>, n_outputs=K\)"),
    ({"loss": lambda p, t: (p[..., 0] - t) ** 2 + p[..., 1] ** 2}, "n_outputs=K"),
    ({"loss": lambda p, t: (lambda a, b, c: (a + b + c - t) ** 2)(*p.T)}, "n_outputs=K"),
    ({"loss": lambda p, t, w: w @ ((p[:, 0] - t) ** 2 + p[:, 1])}, "n_outputs=K"),
    ({"loss": lambda p, t: ((p - t) ** 2).mean()}, "loss must return one value per row"),
    ({"loss": lambda p, t: (p[:, None] - t[None, :]) ** 2}, "loss must return one value per row"),
]

BAD_TYPES = [
    ({"y": ["a"] * 10}, "y holds text"),
    ({"y": pd.Series(["1"] * 10)}, "y holds text"),
    ({"y": None}, "y must hold real numbers, not None"),
    ({"y": Y + 1j}, "y must hold real numbers"),
    ({"X": pd.DataFrame({"size": Y, "colour": ["red"] * 10})}, "'colour' of X holds text"),
    ({"X": pd.DataFrame({"size": Y, "shop": pd.Categorical(range(10))})}, "'shop' of X holds cat"),
    ({"X": pd.Series(range(10), dtype="category")}, "X holds categories"),
    ({"X": pd.DataFrame({"at": pd.date_range("2020", periods=10, tz="UTC")})}, "X holds dates"),
    ({"X": np.arange(10).astype("datetime64[s]")}, "X holds dates"),
    (
        {"X": pd.DataFrame({"y": Y, "when": pd.date_range("2024", periods=10)})},
        "'when' of X holds dates",
    ),
    ({"y": sparse.csr_array(X)}, r"y must be a dense array.*y.toarray\(\)"),
    ({"y": spoiled(Y.astype(str), "#DIV/0!")}, r"'#DIV/0!' at position \[3\].*to_numeric"),
    ({"categorical": 1}, "categorical must be a list of column indices"),
    ({"categorical": ["colour"]}, "categorical must be a list of column indices"),
    ({"categorical": [False, True]}, "categorical must be a list of column indices"),
    ({"validation": [(X, Y)]}, "validation must be one tuple"),
    ({"init": 3}, "init must be an Ensemble"),
    ({"key": 0}, "key must be one JAX random key"),
    ({"callback": "print"}, "callback must be a function"),
    ({"progress": "yes"}, "progress must be True or False"),
    ({"n_trees": 10.0}, "n_trees must be an integer"),
    ({"max_depth": 2.5}, "max_depth must be an integer"),
    ({"learning_rate": "0.1"}, "learning_rate holds text"),
    ({"loss": "huber"}, r"loss must be an object such as jaxfit.losses.Huber\(\)"),
    ({"loss": losses.Huber}, r"Write Huber\(\)"),
    ({"loss": losses.huber}, "losses.huber takes a residual"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD_VALUES)
def test_bad_values(small_device, arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_boosting(**{"X": X, "y": Y} | arguments)


@pytest.mark.parametrize(("arguments", "message"), BAD_TYPES)
def test_bad_types(arguments, message):
    with pytest.raises(TypeError, match=message):
        fit_boosting(**{"X": X, "y": Y} | arguments)


@pytest.mark.parametrize("name", ["n_trees", "max_depth", "max_bins"])
def test_a_size_cannot_be_traced(name):
    with pytest.raises(TypeError, match=f"{name} decides the shape.*static_argnames"):
        jax.jit(lambda size: fit_boosting(X, Y, **{name: size}))(4)
