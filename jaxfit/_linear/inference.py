"""The covariance of a fit's coefficients."""

import enum
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.stats import norm

from jaxfit._data.weights import relative_weights
from jaxfit._kernels import Metric, dot, weighted_sum
from jaxfit._kernels.rows import max_rows
from jaxfit._linear.design import Design
from jaxfit._linear.labels import Clusters
from jaxfit._linear.objective import Objective, Point, in_scales, select_share, slopes_at_kink
from jaxfit._linear.problem import Frame
from jaxfit._linear.solver import Solution
from jaxfit._numerics import known
from jaxfit._parallel.pytree import Pytree, static
from jaxfit.losses import Loss

_MOST_LEVERAGE = 0.95
_MOST_SUPPOSED_LEVERAGE = 0.15
"""A remote row that the loss clips would be clipped in most other samples too."""
_KERNEL_WIDTH = 0.6
"""A normal kernel of this width has the variance of a uniform one of width 1."""


class Method(enum.Enum):
    """How standard errors are found, as `summary` words it."""

    HC3 = "the sandwich formula with a correction for leverage (HC3)"
    H1 = "Huber's H1, which assumes noise of one spread in all rows"
    FISHER = "the inverse of the Fisher information"
    SANDWICH = "the sandwich formula"
    MM = "the sandwich formula, with the uncertainty of the scale"
    CR1 = "the sandwich formula by cluster (CR1)"
    CR2 = "the sandwich formula by cluster, with a correction for leverage (CR2)"
    POWELL = "Powell's sandwich, with a kernel estimate of the noise's density in each row"
    DENSITY = "a kernel estimate of the noise's density, which assumes one spread in all rows"
    POWELL_CR1 = "Powell's sandwich by cluster (CR1)"
    POWELL_CR2 = "Powell's sandwich by cluster, with a correction for leverage (CR2)"
    NONE = "the file holds none for this loss. Fit the model again"
    INTERACTING = (
        "the loss's rows interact, and the formulas take each row alone. Bootstrap instead, by "
        "fitting to resampled rows"
    )

    @property
    def is_for_kink(self) -> bool:
        return self.name.startswith("POWELL") or self in (Method.DENSITY, Method.NONE)


class Covariance(Pytree):
    """`root @ middle @ root.T`, held apart since the product's entries can overflow."""

    root: Any
    middle: Any
    """Both are None if there is no covariance."""
    dof: Array
    method: Method = static()


def method_of(loss: Loss, is_classical: bool, is_clustered: bool) -> Method:
    """The formula for this loss and these options."""
    if loss.rows_interact and not loss.is_kinked:
        return Method.INTERACTING
    if is_clustered:
        return Method["POWELL_" * loss.is_kinked + ("CR1" if is_classical else "CR2")]
    if not is_classical:
        return Method.POWELL if loss.is_kinked else Method.HC3
    if loss.is_kinked or loss.is_residual:
        return Method.DENSITY if loss.is_kinked else Method.H1
    return Method.FISHER if loss.is_likelihood else Method.SANDWICH


def covariance_of(
    method: Method,
    design: Design,
    objective: Objective,
    at: Point,
    solution: Solution,
    frame: Frame,
    clusters: Clusters | None,
) -> Covariance:
    """The covariance of the design's coefficients."""
    basis, metric, psi, hessian = solution.basis, solution.metric, at.psi, objective.hessians(at)
    dof = frame.n_rows - basis.rank
    if method.is_for_kink:
        up, down = slopes_at_kink(design, objective)
        q, square = design.mean(up) / design.mean(up - down), -up * down
        density, unit = _density_at_zero(design, at, q, basis)
        # Without clusters only the mean square of psi matters, and that is known.
        typical = (square > 0) * jnp.sqrt(jnp.where(square > 0, square, 1))
        psi = unit * (psi if clusters else typical)
        metric, hessian = basis, (up - down) * density
    if clusters is not None or method in (Method.HC3, Method.POWELL):
        hessian = _steadied(design, hessian, basis, objective.is_direct)
    bread = design.inverse_gram(hessian, metric)

    if clusters is not None:
        size = _size(psi)
        sums = clusters.row_sums(design, design.weights * psi / size)
        filling, dof = clusters.filling(design, sums, hessian, metric, method.name.endswith("CR2"))
        root, middle = size * metric.root, dot(bread, dot(filling, bread))
    elif method is Method.HC3:
        size, scores = left_out(design, psi, hessian, metric, bread, objective.is_direct)
        root, middle = size * metric.root, _sandwich(design, scores, metric, bread)
    elif method in (Method.H1, Method.DENSITY):
        hessian = hessian if method is Method.H1 else jnp.full_like(psi, design.mean(hessian))
        root, middle = _h1(design, psi, hessian, basis, frame.n_rows)
    elif method is Method.FISHER:
        root, middle = metric.root * jnp.sqrt(frame.weight_factor), bread
    else:
        scores = psi * relative_weights(design.weights, design.counts)
        middle = _sandwich(design, scores / _size(scores), metric, bread)
        root, middle = _size(scores) * metric.root, middle * frame.n_rows / dof
    return Covariance(jnp.where(design.mean(hessian) > 0, root, jnp.nan), middle, dof, method)


def root_sum_square(values: Array, weights: Array) -> Array:
    """`sqrt(sum(weights * values**2))`, in any units."""
    size = _size(values)
    total = weighted_sum(jnp.square(values / size), weights)
    return size * jnp.sqrt(jnp.where(total > 0, total, 1)) * (total > 0)


def _size(values: Array) -> Array:
    size = max_rows(jnp.abs(lax.stop_gradient(values)))
    return jnp.where(size > 0, size, 1)


def _h1(
    design: Design, psi: Array, hessian: Array, basis: Metric, n_rows: Array
) -> tuple[Array, Array]:
    """Huber's (1981) first covariance. For squared loss it is that of weighted least squares."""
    mean = design.mean(hessian)
    correction = 1 + basis.rank / n_rows * design.mean(jnp.square(hessian - mean)) / mean**2
    noise = correction * root_sum_square(psi, design.weights) / jnp.sqrt(n_rows - basis.rank) / mean
    return noise * basis.root, known(jnp.eye(len(basis.root)), design.inverse_gram(1, basis))


def _sandwich(design: Design, scores: Array, metric: Metric, bread: Array) -> Array:
    filling = design.gram(design.counts * jnp.square(scores), metric.root)
    return dot(bread, dot(filling, bread))


def _steadied(design: Design, hessian: Array, basis: Metric, is_random: Any) -> Array:
    """Hessians drawn towards their mean, if they depend on the noise as a robust loss's do.

    A few rows may determine a coefficient, and by chance all lie where the loss is straight.
    """
    plain = known(jnp.eye(len(basis.root)), design.inverse_gram(1, basis))
    lengths = design.row_lengths(basis.root, plain)
    leverage = relative_weights(design.weights, design.counts) * lengths
    share = jnp.where(is_random, jnp.square(jnp.minimum(leverage, 1)), 0)
    return hessian + share * (design.mean(hessian) - hessian)


def _density_at_zero(design: Design, at: Point, q: Array, basis: Metric) -> tuple[Array, Array]:
    """Each row's `(n,)` estimate of the density of its residual at zero, in a unit; and that unit.

    The kernel's width takes in the share of the rows that Hall and Sheather (1988) recommend.
    """
    weights, z = design.weights, norm.ppf(q)
    n_rows = design.sum(1) / design.mean(relative_weights(weights, design.counts))
    half = (1.96**2 * 1.5 * norm.pdf(z) ** 2 / (2 * z**2 + 1) / n_rows) ** (1 / 3)
    # The fit passes through `rank` rows, whose residuals say nothing of the noise.
    passed = basis.rank / weighted_sum(1, design.counts)
    share = passed + (1 - passed) * 2 * jnp.minimum(half, jnp.minimum(q, 1 - q))
    width = select_share(jnp.abs(at.residuals), weights, share) * _KERNEL_WIDTH
    width = jnp.maximum(width, at.scale)
    density = norm.pdf(jnp.clip(in_scales(at.residuals, width), -10, 10))
    is_passed = jnp.abs(at.residuals) <= 2 * at.scale
    mean = (design.mean(density) - passed * norm.pdf(0.0)) / (1 - passed)
    is_tied = design.mean(is_passed) > share
    return jnp.where(is_tied, 0, jnp.where(is_passed, mean, density)), width


def left_out(
    design: Design, psi: Array, hessian: Array, metric: Metric, bread: Array, is_random: Any
) -> tuple[Array, Array]:
    """A unit, and in it each row's `(n,)` weighted psi over one less its leverage."""
    weights, relative = design.weights, relative_weights(design.weights, design.counts)
    reach = relative * design.row_lengths(metric.root, bread)
    leverage, sizes = reach * hessian, weights * jnp.abs(hessian)
    # A row on a straight part has no leverage, but would have had in another sample.
    bend = weighted_sum(jnp.abs(hessian), sizes) / design.sum(jnp.abs(hessian))
    otherwise = jnp.minimum(reach * bend, _MOST_SUPPOSED_LEVERAGE)
    leverage = jnp.where(is_random, jnp.maximum(leverage, otherwise), leverage)
    scores = psi / (1 - jnp.clip(leverage, 0, _MOST_LEVERAGE))
    # A row that alone decides a coefficient has no residual, so the others' must speak for it.
    typical = root_sum_square(psi, weights) / jnp.sqrt(design.sum(1))
    is_hidden = (leverage > _MOST_LEVERAGE) & (jnp.abs(scores) < typical)
    scores = relative * jnp.where(is_hidden, typical, scores)
    return _size(scores), scores / _size(scores)
