"""A model's rounds by the bins that they were fitted on. Continuing on new rows adds a stage."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._data.bins import Binning
from jaxfit._trees.table import Trees


class Stage(NamedTuple):
    """What a model had when a fit on other bins continued it, or has now."""

    columns: Binning
    level_bins: Array
    """That field of its trees, whose first axis is the model's capacity at the time."""
    n_trees: Array


def by_stage(trees: Trees, stages: Sequence[Stage]) -> Iterator[tuple[Binning, Trees, Any]]:
    """Each stage's columns, the rounds that it had room for, and how many of those it kept.

    The others add nothing, even if an optimiser has moved them.
    """
    first: Any = 0
    capacity = 0
    for columns, level_bins, end in stages:
        own, size = trees._replace(level_bins=level_bins), len(level_bins) - capacity
        if len(stages) > 1:
            own = jax.tree.map(lambda a, i=first, n=size: lax.dynamic_slice_in_dim(a, i, n), own)
        is_kept = (jnp.arange(size) < end - first)[:, None, None]
        yield columns, own._replace(value=jnp.where(is_kept, own.value, 0)), end - first
        first, capacity = end, len(level_bins)
