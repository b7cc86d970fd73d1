"""Laying ragged groups out as a few rectangular batches, and fitting those."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxfit._data.precision import Data, centred, float_dtype, loses_digits
from jaxfit._data.weights import weigh
from jaxfit._kernels.rows import holds_all_rows
from jaxfit._linear.arguments import Penalty
from jaxfit._linear.core import fit_one
from jaxfit._linear.model import LinearFit
from jaxfit._linear.problem import Form, Training
from jaxfit._linear.solver import Limits
from jaxfit._parallel.devices import array_module, has_accelerator
from jaxfit._parallel.mesh import ROWS, WHOLE, over_rows, place_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit.losses import Loss

_BATCH_ROWS = 2**17
"""A batch stays in cache, and waits only for the slowest of its own groups."""
_ACCELERATOR_BATCH_CELLS = 2**28
"""An accelerator wants all groups at once, so this only bounds the memory."""
_FREE_PADDING = 2**18
"""Fitting this many more rows takes less time than compiling another shape."""


def buckets(sizes: np.ndarray) -> list[np.ndarray]:
    """The groups that share each shape, largest first.

    A bucket takes groups until padding them to its first would more than double its rows.
    """
    left = np.argsort(-sizes, kind="stable")
    found = []
    while len(left):
        padded = sizes[left[0]] * np.arange(1, len(left) + 1)
        count = np.count_nonzero(padded <= 2 * sizes[left].cumsum() + _FREE_PADDING)
        found.append(left[:count])
        left = left[count:]
    return found


def lay_out(
    columns: tuple,
    given: tuple[Any, Data],
    index: np.ndarray,
    centre_x: bool,
    centre_y: bool,
    mesh: Mesh | None,
) -> tuple[list[Training], np.ndarray]:
    """Buckets with leading axes `(batches, groups)`, and each group's place among them all.

    `columns` are the first four fields of a `Training`, and `given` is from `read_weights`. A
    group's weights are relative to its own. Each device of a `mesh` gets whole batches.
    """
    (X, y, *others), (relative, counts) = columns, given
    sizes = np.bincount(index)
    by_group, starts = np.argsort(index, kind="stable"), sizes.cumsum() - sizes
    laid_out, places, taken = [], np.empty(len(sizes), np.int32), 0
    most_rows = _ACCELERATOR_BATCH_CELLS // (X.shape[1] + 8) if has_accelerator() else _BATCH_ROWS
    for members in buckets(sizes):
        width = sizes[members[0]]
        n_batches = -(-len(members) // max(1, most_rows // width))
        n_batches += -n_batches % (1 if mesh is None else mesh.size)
        places[members] = taken + np.arange(len(members))
        members = np.pad(members, (0, -len(members) % n_batches), "edge").reshape(n_batches, -1, 1)
        taken += members.size

        rows = by_group[starts[members] + np.minimum(np.arange(width), sizes[members] - 1)]
        inside = np.arange(width) < sizes[members]
        weights = weigh(None if relative is None else relative[rows], counts[rows] * inside)
        table, x_centres = _less_centres(X.take(rows, axis=0), weights.total, centre_x)
        targets, y_centres = _less_centres(y[rows][..., None], weights.total, centre_y)
        own = jax.tree.map(lambda values, rows=rows: values[rows], others)
        bucket = Training(
            table, targets[..., 0], own[0], own[1], *weights, x_centres, y_centres[..., 0]
        )
        laid_out.append(jax.tree.map(lambda a: place_rows(a, mesh), bucket) if mesh else bucket)
    return laid_out, places


def _less_centres(tables: Data, weights: Data, wanted: bool) -> tuple[Data, np.ndarray]:
    """`(..., n, p)` tables at the working precision, each less its own `(..., p)` centres.

    Groups may lie years apart and span minutes, so that no shared centre would do.
    """
    centres = np.zeros((*tables.shape[:-2], 1, tables.shape[-1]), float_dtype())
    if wanted and loses_digits(tables):
        xp = array_module(tables)
        present = np.ones(weights.shape, bool) if is_traced(weights) else xp.asarray(weights) > 0
        ordered = xp.where(present[..., None, :], xp.swapaxes(tables, -1, -2), np.nan)
        with np.errstate(over="ignore"):
            ordered = xp.sort(ordered.astype(np.float32).copy())
        middle = xp.isfinite(ordered).sum(axis=-1, keepdims=True) // 2
        medians = xp.swapaxes(xp.take_along_axis(ordered, middle, axis=-1), -1, -2)
        centres = xp.where(xp.isfinite(medians), medians, 0)
    return centred(tables, centres), centres[..., 0, :]


@program("form", "mesh")
def fit_buckets(
    laid_out: list[Training],
    places: Data,
    options: tuple[Loss, Penalty, Limits],
    form: Form,
    mesh: Mesh | None,
) -> LinearFit:
    """One fit for each group, in the order of `places`."""

    def fit_bucket(bucket: Training, options: tuple[Loss, Penalty, Limits]) -> LinearFit:
        def fit(data: Training) -> LinearFit:
            data = data._replace(clusters=data.clusters and data.clusters.renumbered())
            return fit_one(data, *options, form)

        with holds_all_rows(True):
            return lax.map(jax.vmap(fit), bucket)

    def merge(*leaves: Array) -> Array:
        return jnp.concatenate([lax.collapse(leaf, 0, 2) for leaf in leaves])[places]

    split = over_rows(fit_bucket, mesh, (ROWS, WHOLE), ROWS)
    return jax.tree.map(merge, *(split(bucket, options) for bucket in laid_out))
