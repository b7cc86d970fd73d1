"""The covariance of the coefficients, from which standard errors and intervals follow.

Most formulas are a sandwich, `bread @ meat @ bread`. The bread is the inverse of the Hessian, and
the meat is the covariance of the gradient, summed over rows or clusters. Both are computed in a
basis in which the Hessian is close to the identity, so that float32 keeps its digits.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm

from jaxfit._data.weights import relative_weights
from jaxfit._kernels import InverseGramFactor, dot, maximum, weighted_sum
from jaxfit._kernels.rows import all_rows
from jaxfit._linear.clusters import ClusterHessians, by_cluster, sum_rows_by_cluster
from jaxfit._linear.design import Absorption, Design, Standardisation
from jaxfit._linear.labels import Clusters
from jaxfit._linear.levels import Levels
from jaxfit._linear.objective import (
    LEAST_DAMPING,
    Iterate,
    Objective,
    in_scales,
    psi_beside_kink,
    weighted_quantile,
)
from jaxfit._linear.solver import Factors
from jaxfit._numerics import known
from jaxfit._parallel.pytree import Pytree, static
from jaxfit.losses import Loss

_MOST_LEVERAGE = 0.95
"""HC3 divides by `1 - leverage`, and caps the leverage here."""
_MOST_POTENTIAL_LEVERAGE = 0.15
"""The cap on the leverage that a clipped row is credited with. It is low because a high-leverage
row that the loss clips would be clipped in most other samples too."""
_KERNEL_WIDTH = 0.6
"""A normal kernel of this standard deviation has the variance of a uniform one on [-1, 1]."""


class Method(enum.Enum):
    """The formula of the standard errors. Files hold the name, and `summary.py` words it."""

    HC3 = enum.auto()
    """The sandwich, with a correction for each row's leverage."""
    H1 = enum.auto()
    """Huber's first formula, which assumes noise of one spread in all rows."""
    FISHER = enum.auto()
    DISPERSION = enum.auto()
    """The inverse of the Fisher information, times the dispersion."""
    SANDWICH = enum.auto()
    MM = enum.auto()
    """The sandwich, with the uncertainty of the scale."""
    CR1 = enum.auto()
    CR2 = enum.auto()
    """The sandwich by cluster, with a correction for each cluster's leverage."""
    POWELL = enum.auto()
    """At a kink: the sandwich, with a kernel estimate of the noise's density in each row."""
    DENSITY = enum.auto()
    """At a kink: one such estimate for all rows."""
    POWELL_CR1 = enum.auto()
    POWELL_CR2 = enum.auto()
    NONE = enum.auto()
    """An early file's fit at a kink, which has no standard errors."""
    INTERACTING = enum.auto()
    """A fit without standard errors, since no formula can tell what one row adds to its loss."""

    @property
    def is_cr2(self) -> bool:
        return self in (Method.CR2, Method.POWELL_CR2)

    @property
    def is_for_kink(self) -> bool:
        """Whether the fit's loss has a kink, as absolute and quantile loss do."""
        return self.name.startswith("POWELL") or self in (Method.DENSITY, Method.NONE)


class Covariance(Pytree):
    """The `(k, k)` covariance `root @ middle @ root.T`, whose own entries could overflow."""

    root: Array | None
    middle: Array | None
    """Both are None if the fit has no covariance."""
    dof: Array
    """The degrees of freedom of Student's t, for intervals and tests."""
    method: Method = static()
    error_dofs: Array | None = None
    """With clusters, the `(k,)` degrees of freedom that replace `dof`. See `clusters.py`."""
    n_clusters: Array | None = None


class ScaledScores(NamedTuple):
    """Each row's term of the gradient, as `unit * values`, so that squares cannot overflow."""

    unit: Array
    values: Array


def choose_method(loss: Loss, is_classical: bool, is_clustered: bool) -> Method:
    """The formula for this loss and these options."""
    if loss.is_kinked:
        if is_clustered:
            return Method.POWELL_CR1 if is_classical else Method.POWELL_CR2
        return Method.DENSITY if is_classical else Method.POWELL
    if loss.rows_interact:
        return Method.INTERACTING
    if is_clustered:
        return Method.CR1 if is_classical else Method.CR2
    if not is_classical:
        return Method.HC3
    if loss.is_residual:
        return Method.H1
    if loss.is_likelihood:
        return Method.FISHER
    return Method.DISPERSION if has_dispersion(loss) else Method.SANDWICH


def has_dispersion(loss: Loss) -> bool:
    """Whether the loss fixes the targets' variance only up to a factor, as `Gamma` does."""
    return loss.predicts_mean and not (loss.has_identity_link or loss.is_likelihood)


def pearson_dispersion(design: Design, loss: Loss, at: Iterate, dof: Array) -> Array:
    """The weighted sum of the squared Pearson residuals, over the `dof` degrees of freedom."""
    return design.sum(at.psi * (at.psi / _information(design, loss, at))) / dof


def _information(design: Design, loss: Loss, at: Iterate) -> Array:
    """Each row's `(n,)` expected hessian, which is its hessian if its target were its mean."""
    raw = jnp.where(design.weights > 0, design.raw(at.fitted), 0)
    return loss.hessian(raw, loss.inverse_link(raw))


def estimate_covariance(
    method: Method,
    design: Design,
    loss: Loss,
    objective: Objective,
    at: Iterate,
    factors: Factors,
    scaling: Standardisation,
    clusters: Clusters | None,
    absorption: Absorption | None,
) -> Covariance:
    """The covariance of the coefficients of the design's columns at the solution `at`."""
    basis, psi, hessians = factors.hessian, at.psi, objective.hessians(at)
    levels, n_rows, error_dofs, n_clusters = design.levels, scaling.n_rows, None, None
    rank_for_clusters = factors.gram.rank
    if absorption is not None:
        design = absorption.informative(design.of_columns())
        n_rows, rank_for_clusters = (
            weighted_sum(1, design.counts),
            rank_for_clusters + absorption.rank_beyond_clusters,
        )
        rank = factors.gram.rank + absorption.rank
        factors = factors._replace(gram=factors.gram._replace(rank=rank))
    dof = n_rows - factors.gram.rank
    if method is Method.DISPERSION:
        hessians = _information(design, loss, at)
    if method.is_for_kink:
        basis = factors.gram
        # The row that an effect passes through is the one that its level's others are judged by.
        keeps_exact = levels is not None and method is not Method.DENSITY
        psi, hessians = _expected_at_kink(
            design, objective, at, basis, clusters is not None, keeps_exact
        )
    if loss.is_least_squares:
        # All rows have one hessian, so the Hessian is a multiple of the Gram matrix.
        basis = factors.gram
        bread = _inverse_gram_in_own_basis(design, basis) / design.mean(hessians)
    else:
        uses_each_hessian = clusters is not None or method in (Method.HC3, Method.POWELL)
        if uses_each_hessian:
            hessians = _shrunk_to_mean(design, hessians, factors.gram, objective.aims_at_targets)
        if levels is not None and method not in (Method.H1, Method.DENSITY):
            design = _orthogonal_to(levels, design, hessians)
        bread = design.inverse_gram(hessians, basis)

    if clusters is not None:
        unit, is_cr2 = _largest_size(psi), method.is_cr2
        sums = [sum_rows_by_cluster(design, way, design.weights * psi / unit) for way in clusters]
        curvature = ClusterHessians.of_rows(design, hessians, basis)
        meat, n_clusters, error_dofs = by_cluster(
            clusters, sums, curvature, scaling.gradients_of(basis.root), rank_for_clusters, is_cr2
        )
        if absorption is not None and is_cr2:
            # CR2 has corrected for the columns, and nested effects need no correction.
            meat *= (n_rows - 1) / (n_rows - absorption.rank_beyond_clusters)
        dof = n_clusters.min() - 1
        root, middle = unit * basis.root, dot(bread, dot(meat, bread))
    elif method is Method.HC3:
        if loss.is_likelihood and loss.link in ("logit", "log"):
            psi = jnp.hypot(psi, _spread_of_trials(design, loss))
        if levels is not None and absorption is not None:
            psi = _free_of_effects(levels, design, absorption, psi, hessians, loss, objective)
        scores = hc3_scores(design, psi, hessians, basis, bread, objective.aims_at_targets)
        root, middle = scores.unit * basis.root, _sandwich(design, scores.values, basis, bread)
    elif method in (Method.H1, Method.DENSITY):
        if method is Method.DENSITY:
            hessians = jnp.full_like(psi, design.mean(hessians))
        root, middle = _huber_h1(design, psi, hessians, factors.gram, n_rows)
    elif method is Method.FISHER:
        root, middle = basis.root * jnp.sqrt(scaling.weight_factor), bread
    elif method is Method.DISPERSION:
        root, middle = basis.root * jnp.sqrt(pearson_dispersion(design, loss, at, dof)), bread
    else:
        scores = _as_scaled(psi * relative_weights(design.weights, design.counts))
        middle = _sandwich(design, scores.values, basis, bread)
        root, middle = scores.unit * basis.root, middle * n_rows / dof
    root = jnp.where(design.sum(hessians) > 0, root, jnp.nan)
    return Covariance(
        root=root,
        middle=middle,
        dof=dof,
        method=method,
        error_dofs=error_dofs,
        n_clusters=n_clusters,
    )


def _orthogonal_to(levels: Levels, design: Design, hessians: Array) -> Design:
    """The design with columns whose coefficients' errors do not depend on those of the effects.

    They are the residuals of a regression on the levels, weighted by the rows' `(n,)` hessians.
    """
    residuals, _ = levels.partial_out(design.dense_columns, _level_weights(design, hessians))
    return design._replace(columns=residuals)


def _level_weights(design: Design, hessians: Array) -> Array:
    """The rows' weighted curvatures. A level whose rows all have none weighs them alike."""
    curvatures = jnp.maximum(hessians, 0)
    return design.weights * (
        curvatures / design.mean(curvatures) + LEAST_DAMPING * (curvatures == 0)
    )


def _free_of_effects(
    levels: Levels,
    design: Design,
    absorption: Absorption,
    psi: Array,
    hessians: Array,
    loss: Loss,
    objective: Objective,
) -> Array:
    """Each row's `(n,)` psi, made to vary as it would if the effects were known.

    Taking out a level's mean multiplies the variance of a row's columns by
    `1 - 2 * leverage + sum(leverage**2)`, where the sum is over the level. For equal leverages that
    is HC2's `1 - leverage`, and HC3 would make errors 40% too large with two rows in each level.
    An outlier has no leverage under a robust loss, so its variance grows.
    """
    weights = _level_weights(design, hessians)
    leverage = levels.leverages(weights, design.counts, absorption.rank)
    squares = leverage
    if loss.has_identity_link and not loss.is_least_squares:
        # A level's leverages add up to 1, so the sum of their squares is their weighted mean.
        _, (_, means) = levels.partial_out(jnp.stack([leverage, leverage]), weights)
        squares = jnp.where(objective.aims_at_targets, levels.fitted(means).clip(0, 1), leverage)
    return psi / jnp.sqrt(jnp.maximum(1 - 2 * leverage + squares, 1 - _MOST_LEVERAGE))


def _spread_of_trials(design: Design, loss: Loss) -> Array:
    """The `(n,)` standard deviation of the outcomes within each row, if its target is their mean.

    A share of 0.3 with a frequency of 10 stands for three ones and seven zeros, and not for ten
    rows of 0.3, which would have no noise. The same goes for a rate of events. Targets that
    are all whole numbers are single outcomes.
    """
    means, counts = design.original_targets, design.counts
    are_means = (counts > 1) & ~all_rows(means == means.round())
    variances = means * (1 - (means if loss.link == "logit" else 1 / jnp.maximum(counts, 1)))
    varies = are_means & (variances > 0)
    return varies * jnp.sqrt(jnp.where(varies, variances, 1))


def _sandwich(design: Design, scores: Array, basis: InverseGramFactor, bread: Array) -> Array:
    meat = design.gram(design.counts * jnp.square(scores), basis.root)
    return dot(bread, dot(meat, bread))


def _huber_h1(
    design: Design, psi: Array, hessians: Array, gram: InverseGramFactor, n_rows: Array
) -> tuple[Array, Array]:
    """The `root` and `middle` of Huber's (1981) first covariance.

    It is `c**2 * sum(psi**2) / (n - rank) / mean(hessians)**2` times the inverse Gram matrix,
    where `c` corrects for small samples. For squared loss that is weighted least squares' own.
    """
    mean = design.mean(hessians)
    correction = 1 + gram.rank / n_rows * design.mean(jnp.square(hessians - mean)) / mean**2
    noise = correction * root_sum_square(psi, design.weights) / jnp.sqrt(n_rows - gram.rank) / mean
    return noise * gram.root, _inverse_gram_in_own_basis(design, gram)


def _inverse_gram_in_own_basis(design: Design, gram: InverseGramFactor) -> Array:
    """The identity matrix, but with the derivatives of the inverse Gram matrix that it equals."""
    return known(jnp.eye(len(gram.root)), design.inverse_gram(1, gram))


def hc3_scores(
    design: Design,
    psi: Array,
    hessians: Array,
    basis: InverseGramFactor,
    bread: Array,
    is_noisy: Array | bool,
) -> ScaledScores:
    """Each row's weighted `psi / (1 - leverage)`, which is about its psi had it been left out.

    `is_noisy` says whether the `(n,)` hessians depend on the noise, as a robust loss's do.
    """
    weights, relative = design.weights, relative_weights(design.weights, design.counts)
    leverage_per_curvature = relative * design.row_lengths(basis.root, bread)
    leverage, weighted_sizes = leverage_per_curvature * hessians, weights * jnp.abs(hessians)
    # A row where the loss is straight has no leverage, but would have had in another sample.
    usual_curvature = weighted_sum(jnp.abs(hessians), weighted_sizes)
    usual_curvature /= design.sum(jnp.abs(hessians))
    potential = jnp.minimum(leverage_per_curvature * usual_curvature, _MOST_POTENTIAL_LEVERAGE)
    leverage = jnp.where(is_noisy, jnp.maximum(leverage, potential), leverage)
    scores = psi / (1 - jnp.clip(leverage, 0, _MOST_LEVERAGE))
    # A row that alone decides a coefficient has no residual, so it gets the typical psi instead.
    typical = root_sum_square(psi, design.scale_weights) / jnp.sqrt(design.sum(1))
    is_interpolated = (leverage > _MOST_LEVERAGE) & (jnp.abs(scores) < typical)
    return _as_scaled(relative * jnp.where(is_interpolated, typical, scores))


def _shrunk_to_mean(
    design: Design, hessians: Array, gram: InverseGramFactor, is_noisy: Array | bool
) -> Array:
    """Move each row's hessian towards the mean by `leverage**2`, if the hessians are noisy.

    A few rows may determine a coefficient, and by chance all lie where the loss is straight. Its
    standard error would then be huge.
    """
    lengths = design.row_lengths(gram.root, _inverse_gram_in_own_basis(design, gram))
    leverage = relative_weights(design.weights, design.counts) * lengths
    share = jnp.where(is_noisy, jnp.square(jnp.minimum(leverage, 1)), 0)
    return hessians + share * (design.mean(hessians) - hessians)


def _expected_at_kink(
    design: Design,
    objective: Objective,
    at: Iterate,
    gram: InverseGramFactor,
    is_clustered: bool,
    keeps_exact: bool,
) -> tuple[Array, Array]:
    """The `(n,)` psi and hessians that stand in for a kinked loss's own, up to one common factor.

    A row's expected hessian is the jump in psi times the density of its residual at zero.
    """
    above, below = psi_beside_kink(design, objective)
    level, psi_variance = design.mean(above) / design.mean(above - below), -above * below
    density, bandwidth = _density_at_zero(design.for_scale(), at, level, gram, keeps_exact)
    # Without clusters only the mean square of psi matters, and that is known exactly.
    typical = (psi_variance > 0) * jnp.sqrt(jnp.where(psi_variance > 0, psi_variance, 1))
    return bandwidth * (at.psi if is_clustered else typical), (above - below) * density


def _density_at_zero(
    design: Design, at: Iterate, level: Array, gram: InverseGramFactor, keeps_exact: bool
) -> tuple[Array, Array]:
    """Powell's kernel estimate of the density of each row's residual at zero.

    The kernel takes in the share of the rows that Hall and Sheather (1988) recommend for the
    quantile `level`. The density is zero if more rows than that lie on the fit. Unless
    it `keeps_exact`, a row that lies on the fit gets the mean density of the others.

    Returns:
        The `(n,)` densities times the bandwidth, and the bandwidth.
    """
    weights, z = design.weights, norm.ppf(level)
    n_rows = design.sum(1) / design.mean(relative_weights(weights, design.counts))
    half_share = (1.96**2 * 1.5 * norm.pdf(z) ** 2 / (2 * z**2 + 1) / n_rows) ** (1 / 3)
    # The fit passes through `rank` rows, whose residuals say nothing of the noise.
    exact_share = gram.rank / weighted_sum(1, design.counts)
    half_share = jnp.minimum(half_share, jnp.minimum(level, 1 - level))
    share = exact_share + (1 - exact_share) * 2 * half_share
    bandwidth = weighted_quantile(jnp.abs(at.residuals), weights, share) * _KERNEL_WIDTH
    bandwidth = jnp.maximum(bandwidth, at.scale)
    density = norm.pdf(jnp.clip(in_scales(at.residuals, bandwidth), -10, 10))
    is_exact = jnp.abs(at.residuals) <= 2 * at.scale
    mean_of_others = (design.mean(density) - exact_share * norm.pdf(0.0)) / (1 - exact_share)
    has_many_ties = design.mean(is_exact) > share
    density = density if keeps_exact else jnp.where(is_exact, mean_of_others, density)
    return jnp.where(has_many_ties, 0, density), bandwidth


def root_sum_square(values: Array, weights: Array) -> Array:
    """`sqrt(sum(weights * values**2))`, without overflow, and with a finite derivative at zero."""
    scaled = _as_scaled(values)
    total = weighted_sum(jnp.square(scaled.values), weights)
    return scaled.unit * jnp.sqrt(jnp.where(total > 0, total, 1)) * (total > 0)


def _as_scaled(values: Array) -> ScaledScores:
    unit = _largest_size(values)
    return ScaledScores(unit=unit, values=values / unit)


def _largest_size(values: Array) -> Array:
    """`max(|values|)`, or 1 if that is zero, without derivatives."""
    size = maximum(jnp.abs(values))
    return jnp.where(size > 0, size, 1)
