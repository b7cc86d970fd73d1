"""A rough, robust booster, whose residuals show whether a table may hold gross errors.

Most tables hold none. To learn that from `fit_boosting` would take as long as the user's own fit,
and would compile a second booster. So this one has none of its rules and no line search. With the
residuals `r` and Huber's weights `w = min(1, 1.345 * scale / |r|)`, each round fits a tree to
`w * r`, and a leaf steps towards `sum(w * r) / sum(w)`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._boosting.arguments import Arguments, read_task
from jaxfit._boosting.config import BoostingConfig, automatic_leaf_rows
from jaxfit._boosting.model import Ensemble, Origin
from jaxfit._boosting.output import residual_scales
from jaxfit._boosting.start import place
from jaxfit._boosting.state import Tables
from jaxfit._data.dataset import Dataset
from jaxfit._data.precision import Data, float_dtype
from jaxfit._data.rows import Rows, padded_to
from jaxfit._data.samples import quantile
from jaxfit._kernels import Bins, Features, TreeCapacity, grow_tree, segment_sum
from jaxfit._parallel.programs import in_standard_modes, program
from jaxfit._status import Status
from jaxfit._trees.table import Trees
from jaxfit.losses import Huber, Squared

N_ROUNDS, LEARNING_RATE = 40, 0.3
"""These learn the bulk of the rows, and stop before they learn the errors. Longer steps leave wider
residuals, whose tails look light."""
_CAPACITY = TreeCapacity(2**6)
_L2 = 3
_MOST_SHARED_VARIANCE = 0.25
"""The rows of a level may share this much of the residuals' variance, which widens them by 15%."""


@in_standard_modes
def rough_fit(rows: Dataset, categorical: Sequence[int], max_bins: int) -> Ensemble | None:
    """A model of the `(n,)` targets that serves only to predict. It ignores `sample_weight`.

    Of a column with more levels than bins, it tells only the commonest levels apart. The result is
    None if the others matter, since their effects could then hide an error.
    """
    config = BoostingConfig(n_trees=N_ROUNDS, categorical=categorical, max_bins=max_bins)
    placed = place(read_task(Arguments(rows.X, rows.y, Huber(), config, frequency=rows.frequency)))
    counts, origin, dtype = rows.counts, placed.inputs.first.origin, float_dtype()
    median = quantile(rows.y[counts > 0], counts[counts > 0], 0.5).astype(np.float64)
    weights = placed.inputs.training.weights
    with np.errstate(over="ignore", invalid="ignore"):
        targets = padded_to(np.where(counts > 0, rows.y - median, 0).astype(dtype), weights.shape)
    least = np.asarray(automatic_leaf_rows(counts.sum()), dtype)
    trees, clipped = _all_rounds(placed.bins, Rows(targets, weights), least)

    is_fitted, n_levels = np.asarray(weights) > 0, placed.bins.level_shape[1]
    for levels in np.asarray(placed.bins.training.places):
        is_known = is_fitted & (levels < n_levels)
        if not _shared_variance(levels[is_known], clipped[is_known]) <= _MOST_SHARED_VARIANCE:
            return None
    zero = np.zeros((), dtype)
    fields: dict[str, Any] = {
        "loss": Squared(),
        "n_trees": np.int32(N_ROUNDS),
        "train_loss": np.zeros(N_ROUNDS, dtype),
        "validation_loss": None,
        "status": np.int32(Status.COMPLETED),
        "_trees": trees,
        "_base": np.full(1, median - origin.centre, dtype),
        "_base_remainder": zero[None],
        "_origin": Origin(origin.centre, zero),
        "_columns": placed.binning._replace(
            high_cardinality=(), all_levels=np.zeros((0, 0), dtype)
        ),
        "_first_scale": zero,
        "_scale": zero,
        "_seed": np.zeros(2, np.uint32),
        "_learning_rates": np.full(N_ROUNDS, LEARNING_RATE, dtype),
        "_monotone": (),
    }
    return Ensemble(**fields)


def _all_rounds(tables: Tables, rows: Rows, min_leaf_weight: Data) -> tuple[Trees, np.ndarray]:
    """The `(rounds, 1)` trees, and the `(n,)` clipped residuals that the last was fitted to."""
    # A compiled loop would take twice as long to compile, for stacking its trees.
    state: Any = np.zeros_like(rows.targets), np.full((), np.inf, rows.targets.dtype)
    inputs, trees = jax.device_put((tables, rows, min_leaf_weight)), []
    for _ in range(N_ROUNDS):
        state, tree, clipped = _round(*inputs, *state)
        trees.append(tree)
    return jax.tree.map(lambda *arrays: np.stack(arrays)[:, None], *trees), np.asarray(clipped)


@program()
def _round(
    tables: Tables, rows: Rows, min_leaf_weight: Array, predictions: Array, scale: Array
) -> tuple[tuple[Array, Array], Trees, Array]:
    """The next `(n,)` predictions and scale, the tree that led to them, and what it fitted."""
    scale = residual_scales(rows, predictions[None], min_leaf_weight, scale)
    residuals, threshold = rows.targets - predictions, Huber.k * scale
    shares = jnp.where(jnp.abs(residuals) > threshold, threshold / jnp.abs(residuals), 1)
    clipped = shares * residuals

    bins: Any = tables.training.by_column
    factors, no_signs = jnp.asarray(tables.is_column), jnp.zeros(len(tables.is_column), jnp.int32)
    # The sign of the gradients does not change the splits.
    grown = grow_tree(
        bins=bins if tables.by_row is None else Bins(tables.by_row, bins),
        gradients=clipped,
        hessians=None,
        weights=rows.weights,
        features=Features(factors[None], no_signs, jnp.asarray(tables.is_categorical)),
        min_leaf_weight=min_leaf_weight,
        max_depth=_CAPACITY.depth,
        capacity=_CAPACITY,
        n_bins=tables.training.max_bins,
        n_words=tables.n_words,
    )
    totals, total_shares, weights = segment_sum(
        grown.leaves, rows.weights, [clipped, shares], _CAPACITY.n_leaves
    )
    steps = totals / jnp.where(total_shares > 0, total_shares, 1) * weights / (weights + _L2)
    values, no_levels = LEARNING_RATE * steps, jnp.zeros((0, 0), jnp.uint8)
    tree = Trees(
        grown.splits, grown.children, grown.root_gain, weights, values, no_levels, _CAPACITY
    )
    predictions += values.at[grown.leaves].get(mode="promise_in_bounds")
    return (predictions, scale), tree, clipped


def _shared_variance(levels: np.ndarray, residuals: np.ndarray) -> float:
    """The share of the variance of `(n,)` residuals that their `(n,)` levels could predict.

    Each residual is multiplied by the mean of the others of its level, so ids explain nothing.
    """
    residuals = residuals.astype(np.float64)
    others = np.bincount(levels, residuals)[levels] - residuals
    means = others / np.maximum(np.bincount(levels)[levels] - 1, 1)
    return residuals @ means / max(residuals @ residuals, np.finfo(np.float64).tiny)
