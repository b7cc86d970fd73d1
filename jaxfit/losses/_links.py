"""How raw predictions relate to the target's scale."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Link(NamedTuple):
    """A link function and its inverse. Several outputs lie along the last axis."""

    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]


LINKS = {
    "identity": Link(lambda mean: mean, lambda raw: raw),
    "log": Link(jnp.log, jnp.exp),
    "logit": Link(lambda mean: jnp.log(mean) - jnp.log1p(-mean), jax.nn.sigmoid),
    "softmax": Link(jnp.log, jax.nn.softmax),
}
