"""Newton steps on all `K` outputs of a loss together, for outputs that interact.

In `a + b * price` with prices near 10, a step in `a` or `b` alone gains almost nothing, and a step
in both gains a lot. So the direction comes from the loss's `K x K` curvature, and a line search
along it finds the length. All algebra is done on whitened gradients. That keeps the digits of an
ill-conditioned loss, and makes the steps the same under any linear change of the outputs.

Arrays of rows are `(K, n)`, and those of `L` leaves `(L, K)` or `(L, K, K)`.
"""

import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxfit._boosting.line_search import LeafPenalty, find_steps
from jaxfit._boosting.output import Leaves, Output, sums_by_leaf
from jaxfit._data.precision import rounding_level
from jaxfit._data.rows import Rows
from jaxfit._kernels.rows import max_rows, sum_rows, total
from jaxfit._numerics import matrix_function, with_value
from jaxfit.losses import Loss
from jaxfit.losses._base import LossTargets

_FLAT = 1e-4
"""A direction with less than this share of the usual curvature has none, as in an absolute loss."""
_LEAST_CURVATURE = 1e-6
"""The floor on a leaf's mean curvature in any direction, as a share of the table's."""
_SETTLED = 1e-4
"""The constants are a minimum if a step lowers the mean loss by under this share of its spread."""
_PLATEAU, _FLATTENING = 3e-3, 0.8
"""A move only flattens the loss if it gains under the first share of the spread, and shrinks some
output's gradients to under the second share of their size."""
_SLIGHT_RIDGE = 1e-3
"""As a share of a search's first slope. A slope that fades as `exp(-t)` meets it near `t = 5`."""

# An accelerator would otherwise round the factors of a product to about three digits.
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class Whitened(NamedTuple):
    """The loss at some predictions, in coordinates in which the rows' gradients are white.

    That is, their mean outer product is the identity. A direction in which no row has a gradient,
    such as a common shift of a softmax's logits, has a coordinate that moves nothing.
    """

    loss: Loss
    predictions: Array
    rows: Rows
    basis: Array
    """`(K, K)`: column `j` is the move of the outputs for a unit of coordinate `j`."""
    gradients: Array
    """In these coordinates, and zero for a row of weight zero."""

    @classmethod
    def at(cls, loss: Loss, predictions: Array, rows: Rows) -> Self:
        gradients = _gradients(loss, predictions, rows)
        shares, info = rows.weights / sum_rows(rows.weights), jnp.finfo(gradients.dtype)

        def mean_products(values: Array) -> Array:
            return total(_einsum("in,jn->ij", shares[None] * values, values))

        # One pass would lose the digits of gradients that are nearly collinear. So a first gets
        # near, and a second one corrects it. The result does not depend on the first.
        fixed = lax.stop_gradient(gradients)
        sizes = max_rows(jnp.abs(fixed).T)
        sizes = jnp.where(sizes > info.tiny, sizes, 1)[:, None]
        variances, axes = jnp.linalg.eigh(lax.stop_gradient(mean_products(fixed / sizes)))
        floor = info.eps * jnp.where(variances[-1] > 0, variances[-1], 1)
        basis = axes / jnp.sqrt(jnp.maximum(variances, floor))[None] / sizes

        products = mean_products(_mixed(basis, gradients))
        is_kept = jnp.diag(products) > info.eps**0.5
        ridge = jnp.where(is_kept, rounding_level(info.dtype) * jnp.diag(products), 1)
        root = jnp.linalg.cholesky(products * is_kept[None] * is_kept[:, None] + jnp.diag(ridge))
        basis = solve_triangular(root, basis.T * is_kept[:, None], lower=True).T
        return cls(loss, predictions, rows, basis, _mixed(basis, gradients))

    def curvatures_along(self, direction: Array) -> Array:
        """Each row's Hessian times the `(K,)` direction, in these coordinates."""
        move = _einsum("ij,j->i", self.basis, direction)
        _, changes = jax.jvp(
            lambda raw: _gradients(self.loss, raw, self.rows),
            (self.predictions,),
            (jnp.broadcast_to(move[:, None], self.predictions.shape),),
        )
        return _mixed(self.basis, changes)

    def projected(self, key: Array) -> tuple[Array, Array]:
        """The `(n,)` gradients and curvatures along a random direction, for a tree to fit."""
        # Whitening leaves a rotation free, which would depend on how the outputs are written. The
        # gradients fix it, as `K` sums of them with weights that no rotation changes.
        gradients, n_outputs = lax.stop_gradient(self.gradients), len(self.basis)
        lengths = jnp.sqrt(jnp.square(gradients).sum(axis=0))
        waves = jnp.cos((1 + jnp.arange(n_outputs)[:, None]) * lengths[None])
        sums = total(
            _einsum("in,jn->ij", gradients, lax.stop_gradient(self.rows.weights)[None] * waves)
        )
        axes, triangle = jnp.linalg.qr(sums)
        # Draws in float32 are the same at either precision.
        draws = jax.random.normal(key, (n_outputs,), jnp.float32)
        direction = _einsum("ij,j->i", axes, jnp.where(jnp.diag(triangle) < 0, -draws, draws))
        both = self.gradients, self.curvatures_along(direction)
        slopes, curvatures = (_mixed(direction[:, None], values)[0] for values in both)
        return slopes, curvatures

    def leaf_sums(self, of_rows: Array, n_leaves: int) -> tuple[Array, Array, Array]:
        """Each leaf's weighted sums of its rows' gradients and Hessians, and its weight."""

        def sums(values: Array) -> tuple[Array, Array]:
            return sums_by_leaf(of_rows, self.rows.weights, values, n_leaves)

        # A column at a time, so that no row's whole Hessian is held.
        units = jnp.eye(len(self.basis), dtype=self.basis.dtype)
        hessians = lax.map(lambda unit: sums(self.curvatures_along(unit))[0], units)
        gradients, weights = sums(self.gradients)
        return gradients.T, (hessians.T + hessians.T.mT) / 2, weights


def _mixed(matrix: Array, values: Array) -> Array:
    """`matrix.T @ values`, as a sum that XLA fuses with its neighbours, unlike so thin a product."""
    return functools.reduce(jnp.add, map(jnp.outer, matrix, values))


def along(loss: Loss, predictions: Array, rows: Rows, moves: Array, of_rows: Array) -> Leaves:
    """The loss of one number for each leaf: the share that it takes of its `(L, K)` move."""
    by_row = jnp.where(rows.weights[None] > 0, moves.T[:, of_rows], 0)
    line, zeros = (
        _Along(loss, predictions, by_row, rows.targets, rows.weights > 0),
        jnp.zeros_like(rows.weights),
    )
    return Leaves(Output(line, zeros, zeros, rows.weights, rows.counts), of_rows, len(moves))


def _gradients(loss: Loss, predictions: Array, rows: Rows) -> Array:
    return jnp.where(rows.weights[None] > 0, loss.gradient(predictions.T, rows.targets).T, 0)


class _Along(Loss):
    """The loss `whole` at `start + t * moves`, as a loss of each row's `t`."""

    whole: Loss
    start: Array
    moves: Array
    targets: LossTargets
    is_present: Array
    has_identity_link: ClassVar[bool] = False

    def formula(self, predictions: Array, targets: Array) -> Array:
        return self.whole(self._moved(predictions), self.targets)

    def gradient(self, predictions: Array, targets: Array) -> Array:
        moved = self._moved(predictions)
        values, gradients = (
            self.whole(moved, self.targets),
            self.whole.gradient(moved, self.targets),
        )
        slopes = sum(gradients[:, k] * move for k, move in enumerate(self.moves))
        # A gradient can stay finite beyond the loss's domain. A search turns back at NaN.
        return jnp.where(self.is_present, jnp.where(jnp.isnan(values), jnp.nan, slopes), 0)

    def _moved(self, shares: Array) -> Array:
        # XLA cancels this stacking against the slices in a formula.
        pairs = zip(self.start, self.moves, strict=True)
        return jnp.stack([start + shares * move for start, move in pairs], axis=1)


def loss_spread(loss: Loss, predictions: Array, rows: Rows) -> Array:
    """The mean absolute deviation of the rows' losses, or 1 if they are equal.

    In whitened coordinates a curvature is about its inverse: 1 for a likelihood, and `1/sigma**2`
    for half a squared residual.
    """
    shares = rows.weights / sum_rows(rows.weights)
    values = jnp.where(shares > 0, loss(predictions.T, rows.targets), 0)
    spread = sum_rows(shares * jnp.abs(values - sum_rows(shares * values)))
    return jnp.where(spread > 0, spread, 1)


def _size(curvatures: Array) -> Array:
    return jnp.hypot(curvatures, _LEAST_CURVATURE)


def _missing(curvatures: Array) -> Array:
    """The usual curvature, which is 1, in place of each one that is flat, and otherwise zero."""
    return jnp.maximum(1 - jnp.abs(curvatures) / _FLAT, 0)


def joint_constants(
    loss: Loss, guess: Array, units: Array, rows: Rows, n_sweeps: int, is_traced: bool
) -> tuple[Array, Array]:
    """The `(K,)` constants that minimise the loss, and whether the search for them settled.

    Each sweep searches along every output, in its `units`, and then along Newton's direction. The
    first get away from a poor `guess`, and the last ends the zigzag that they would make alone.
    """
    n_outputs, eps = len(guess), jnp.finfo(guess.dtype).eps

    def improve(constants: Array, index: Array) -> tuple[Array, Array]:
        is_newton, axis = index == n_outputs, jnp.where(jnp.arange(n_outputs) == index, units, 0)
        move = lax.cond(is_newton, lambda: _newton_step(loss, constants, rows), lambda: axis)
        direction = lax.stop_gradient(move)
        share, fall = _search_along(loss, constants, direction, rows, is_traced)
        moved = constants + share * direction
        # At a minimum, the derivative of a whole Newton step is that of the minimum itself.
        is_exact = is_newton & jnp.isfinite(move).all()
        return jnp.where(is_exact, with_value(moved, constants + move), moved), fall

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def advance(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], Array]:
        constants, n_idle = carry
        constants, fall = lax.cond(
            n_idle > n_outputs, lambda: (constants, 0 * units[0]), lambda: improve(constants, index)
        )
        return (constants, jnp.where(fall < eps, n_idle + 1, 0)), fall

    indices = jnp.tile(jnp.arange(n_outputs + 1), n_sweeps)
    (best, _), falls = lax.scan(advance, (guess, jnp.int32(0)), indices)
    return best, falls[-1] <= _SETTLED


def _newton_step(loss: Loss, constants: Array, rows: Rows) -> Array:
    at = Whitened.at(loss, rows.at(constants), rows)
    (gradient,), (hessian,), (weight,) = at.leaf_sums(jnp.zeros(len(rows.weights), jnp.uint16), 1)
    spread = lax.stop_gradient(loss_spread(loss, at.predictions, rows))
    inverse = matrix_function(lambda s: 1 / (_size(s) + _missing(s)), spread * hessian / weight)
    return -spread * _einsum("ij,jk,k->i", at.basis, inverse, gradient / weight)


def _search_along(
    loss: Loss, constants: Array, move: Array, rows: Rows, is_traced: bool
) -> tuple[Array, Array]:
    """The share of a `(K,)` move that the constants take, and about how far the loss then falls.

    The fall is that of the mean loss, over its `loss_spread`. A Student's t that is nearly normal
    gains ever less as its degrees of freedom grow. To follow them would leave a loss with no
    digits, and no slope by which to return. So a search is held back by a slight ridge, and a move
    that only flattens the loss is not made.
    """
    predictions, one_leaf = rows.at(constants), jnp.zeros(len(rows.weights), jnp.uint16)
    leaf, zero = along(loss, predictions, rows, move[None], one_leaf), jnp.zeros((), move.dtype)

    def weighted_gradients(share: Array) -> Array:
        gradients = _gradients(loss, rows.at(constants + share * move), rows)
        return lax.stop_gradient(rows.weights[None] * gradients)

    first = weighted_gradients(zero)
    slope = sum_rows(_mixed(move[:, None], first)[0])
    ridge = LeafPenalty(zero, zero, extra_ridges=_SLIGHT_RIDGE * jnp.abs(slope))
    (share,), (weight,) = find_steps(leaf, ridge, zero + 1, is_joint=False, is_traced=is_traced)
    slope /= lax.stop_gradient(weight * loss_spread(loss, predictions, rows))
    later = weighted_gradients(jnp.clip(share, -1, 1))
    flattens = (sum_rows(jnp.abs(later).T) < _FLATTENING * sum_rows(jnp.abs(first).T)).any()
    share = jnp.where(flattens & (jnp.abs(slope) < _PLATEAU), 0, share)
    return jnp.where(jnp.isfinite(share), share, 0), -lax.stop_gradient(share) * slope


class JointRules(NamedTuple):
    """How the joint steps of one tree are held back. The fields are those of `BoostingConfig`."""

    l2: Array
    """`(K,)`, in the units of the rows' weights."""
    learning_rate: Array
    """One number, or `(K,)`."""
    direction_shrinkage: Array


class JointSteps(NamedTuple):
    """What the leaves of one tree add to the `K` outputs."""

    values: Array
    """`(K, L)`, with the learning rate applied."""
    weights: Array
    """`(L,)`."""
    root_covariances: Array
    """`(L, K, K)`: each times its transpose is the inverse of a leaf's penalised curvature."""

    def holding(self, values: Array, is_held: Array) -> Array:
        """`(K, L)` values in which the outputs that are held take theirs from `values`.

        The others make up for the change as well as they can. Where a constraint lowers `b` in
        `a + b * price`, it would ruin the fit unless `a` rose.
        """
        roots, units = _unit_rows(self.root_covariances)
        correlations = _einsum("lik,ljk->lij", roots, roots) * is_held[None, None]
        identity = jnp.eye(len(is_held), dtype=values.dtype)[None]
        among_held = jnp.where(is_held[None, :, None], correlations, 0)
        among_held += jnp.where(is_held, rounding_level(values.dtype), 1)[None, None] * identity
        changes = jnp.where(is_held[None], (values - self.values).T / units, 0)
        pulls = jnp.linalg.solve(among_held, changes[..., None])[..., 0]
        amends = units * _einsum("lij,lj->li", correlations, pulls)
        return jnp.where(is_held[:, None], values, self.values + amends.T)


def _unit_rows(matrices: Array) -> tuple[Array, Array]:
    """The matrices with each row divided by its length, and the lengths. Zero counts as 1."""
    largest = lax.stop_gradient(jnp.abs(matrices).max(axis=-1))
    scaled = matrices / jnp.where(largest > 0, largest, 1)[..., None]
    lengths = jnp.sqrt(jnp.where(largest > 0, jnp.square(scaled).sum(axis=-1), 1))
    return scaled / lengths[..., None], jnp.where(largest > 0, largest * lengths, 1)


def joint_steps(
    at: Whitened,
    of_rows: Array,
    n_leaves: int,
    rules: JointRules,
    spread: Array,
    search: Callable[[Leaves, LeafPenalty, Array], tuple[Array, Array]],
) -> JointSteps:
    """The penalised Newton step of each leaf, at the length that `search` finds for it.

    `of_rows` holds each row's leaf, and `spread` is the `loss_spread` of the best constants.
    """
    gradients, hessians, weights = at.leaf_sums(of_rows, n_leaves)
    wanted = _beyond_chance(gradients, weights, rules.direction_shrinkage)

    # From here on, the coordinates are those in which the table's mean curvature is the identity.
    table_hessian = hessians.sum(axis=0) / weights.sum()
    missing = matrix_function(_missing, spread * table_hessian) / spread
    change = matrix_function(lambda s: (_size(s) + _missing(s)) ** -0.5, spread * table_hessian)
    change *= jnp.sqrt(spread)
    basis = _einsum("ij,jk->ik", at.basis, change)
    gradients, wanted = (_einsum("li,ij->lj", sums, change) for sums in (gradients, wanted))
    sizes = jnp.where(weights > 0, weights, 1)[:, None, None]
    means = _einsum("ia,lij,jb->lab", change, hessians / sizes + missing[None], change)
    # An empty leaf gets distinct eigenvalues, for the sake of higher derivatives.
    means += (weights == 0)[:, None, None] * jnp.diag(1 + jnp.arange(len(basis)))[None]

    # A leaf's curvature may be indefinite, so the sizes of its eigenvalues stand for them. Their
    # square roots are its geometric mean with the table's curvature.
    l2, (outputs, _) = rules.l2.min(), _unit_rows(basis)
    curvatures = sizes * matrix_function(_size, means)
    curvatures += l2 * matrix_function(lambda s: jnp.sqrt(_size(s)), means)
    curvatures += _einsum("k,ki,kj->ij", rules.l2 - l2, outputs, outputs)[None]
    rate = rules.learning_rate.max()
    if rules.learning_rate.ndim:
        # A lower rate for one output is a ridge on it, around which the others find their best.
        variances = _einsum("ki,lij,kj->lk", outputs, jnp.linalg.inv(curvatures), outputs)
        ridges = (rate / rules.learning_rate - 1)[None] / variances
        curvatures += _einsum("lk,ki,kj->lij", ridges, outputs, outputs)
    identities = jnp.broadcast_to(jnp.eye(len(basis), dtype=basis.dtype), curvatures.shape)
    inverse_roots = solve_triangular(jnp.linalg.cholesky(curvatures), identities, lower=True)
    newton = -_einsum("lki,lkj,lj->li", inverse_roots, inverse_roots, wanted)

    # The search minimises the same penalised loss, whose quadratic model is least at a share of 1.
    slopes, wanted_slopes = ((sums * newton).sum(axis=1) for sums in (gradients, wanted))
    own = _einsum("li,ai,lab,bj,lj->l", newton, change, hessians, change, newton)
    penalty = LeafPenalty(
        l2=jnp.zeros_like(l2),
        typical_curvature=jnp.ones_like(l2),
        extra_ridges=jnp.maximum(-wanted_slopes - own, 0),
        margins=jnp.maximum(wanted_slopes - slopes, 0),
    )
    moves = _einsum("ij,lj->li", basis, newton)
    shares, _ = search(
        along(at.loss, at.predictions, at.rows, moves, of_rows), penalty, jnp.ones_like(l2)
    )
    return JointSteps(
        values=rate * shares[None] * moves.T,
        weights=weights,
        root_covariances=_einsum("ij,lkj->lik", basis, inverse_roots),
    )


def _beyond_chance(gradients: Array, weights: Array, strength: Array) -> Array:
    """The rule `direction_shrinkage`, on the leaves' `(L, K)` sums of whitened gradients."""
    n_filled = (weights > 0).sum()
    means = gradients / jnp.where(weights > 0, weights, 1)[:, None]
    between = _einsum("li,lj->ij", gradients, means) / n_filled
    # The variance between the leaves is `b`, and that within them `1 - b * n_filled / W`. So this
    # is `max(1 - strength * within / b, 0)`.
    most = 1 + strength * n_filled / weights.sum()
    ratios = between * most / jnp.maximum(strength, rounding_level(weights.dtype))
    shares = most * matrix_function(lambda ratio: 1 - 1 / jnp.maximum(ratio, 1), ratios)
    return jnp.where(strength > 0, _einsum("li,ij->lj", gradients, shares), gradients)
