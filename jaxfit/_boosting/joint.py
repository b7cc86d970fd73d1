"""Newton steps on all `K` outputs of a loss together, for outputs that interact.

In `a + b * price` with prices near 10, a step in `a` or `b` alone gains almost nothing, and a step
in both gains a lot. So the direction comes from the loss's `K x K` curvature, and a line search
along it guards the length. All algebra is done on whitened gradients. That keeps the digits of an
ill-conditioned loss, and makes the steps the same under any linear change of the outputs.

Arrays of rows are `(K, n)`, and those of `L` leaves `(L, K)` or `(L, K, K)`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.scipy.linalg import solve_triangular

from jaxfit._boosting.line_search import SEARCHED
from jaxfit._boosting.output import sums_by_leaf
from jaxfit._data.precision import rounding_level
from jaxfit._data.rows import Rows
from jaxfit._kernels import computed_once, segment_sum, select_median
from jaxfit._kernels.rows import max_rows, sum_rows, total
from jaxfit._numerics import matrix_function, with_value
from jaxfit.losses import Loss

_FLAT = 1e-4
"""A direction with less than this share of the usual curvature has none, as in an absolute loss."""
_LEAST_CURVATURE = 1e-6
"""The floor on a leaf's mean curvature in any direction, as a share of the table's."""
_ARMIJO, _MOST_HALVINGS = 0.4, 40
"""A step must lower the loss by this share of what its first slope promised. Newton's step on a
quadratic gives a half."""
_MOST_SWEEPS = 32
_SETTLED = 1e-4
"""The constants are a minimum if a step lowers the mean loss by under this share of its spread."""
_PLATEAU, _FLATTENING = 3e-3, 0.8
"""A move only flattens the loss if it gains under the first share of the spread, and shrinks some
output's gradients to under the second share of their size."""
_SLIGHT_PULL = 1e-3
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
    losses: Array
    """`(n,)`."""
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
        losses = loss(predictions.T, rows.targets)
        return cls(loss, predictions, rows, losses, basis, _mixed(basis, gradients))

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
        # Whitening is unique only up to a rotation, which depends on how the outputs are written.
        # So the axes come from the QR factors of `K` weighted sums of the gradients. The weights
        # `cos(k * |gradient|)` are arbitrary, but no rotation changes them.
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

    def backtrack(self, steps: Array, of_rows: Array) -> Array:
        """`(L,)`: the first of the shares 1, 1/2, 1/4 and so on of each leaf's step that pays.

        That is Armijo's rule. A search by slopes alone could cross a hump of a loss that is not
        convex. The `(L, K)` steps, in these coordinates, are those of the rows' leaves.
        """
        loss, predictions, rows, before = self.loss, self.predictions, self.rows, self.losses
        by_row = _einsum("ij,lj->il", self.basis, steps)[:, of_rows]
        slopes, eps = sum(self.gradients * steps.T[:, of_rows]), jnp.finfo(steps.dtype).eps

        def halved(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            shares, _, n_tries = carry
            taken = shares[of_rows]
            # XLA cancels this stacking against the slices in a formula.
            moved = jnp.stack(list(predictions + taken[None] * by_row), axis=1)
            after, by_slope = loss(moved, rows.targets), taken * slopes
            # A huge row's losses cancel to rounding error, but its slope is exact.
            is_rounding = jnp.abs(after - before - by_slope) <= 8 * eps * jnp.abs(before)
            changes = jnp.where(is_rounding | (rows.weights == 0), by_slope, after - before)
            weights, *terms = lax.stop_gradient((rows.weights, changes, by_slope))
            change, promised, _ = segment_sum(of_rows, weights, terms, len(steps))
            pays = (shares == 0) | (jnp.isfinite(change) & (change <= _ARMIJO * promised))
            is_hopeless = (promised > 0) | (n_tries >= _MOST_HALVINGS)
            shares = jnp.where(pays, shares, jnp.where(is_hopeless, 0, shares / 2))
            return shares, (pays | is_hopeless).all(), n_tries + 1

        whole = jnp.ones(len(steps), steps.dtype), jnp.bool(False), jnp.int32(0)
        shares, _, _ = lax.while_loop(lambda carry: ~carry[1], halved, whole)
        return checkpoint_name(shares, SEARCHED)


def _mixed(matrix: Array, values: Array) -> Array:
    """`matrix.T @ values`, as a sum. XLA would not fuse a product with its neighbours."""
    return functools.reduce(jnp.add, map(jnp.outer, matrix, values))


def _gradients(loss: Loss, predictions: Array, rows: Rows) -> Array:
    return jnp.where(rows.weights[None] > 0, loss.gradient(predictions.T, rows.targets).T, 0)


def loss_spread(loss: Loss, predictions: Array, rows: Rows) -> Array:
    """The median distance of the rows' losses from their median, among those that differ, or 1.

    In whitened coordinates a curvature is about its inverse: 1 for a likelihood, and `1/sigma**2`
    for half a squared residual.
    """
    weights = rows.capped_weights
    values = computed_once(jnp.where(weights > 0, loss(predictions.T, rows.targets), 0))
    distances = jnp.abs(values - select_median(values, weights))
    differing = jnp.where(distances > 0, weights, 0)
    spread = select_median(distances, jnp.where(sum_rows(differing) > 0, differing, weights))
    return jnp.where(spread > 0, spread, 1)


def _size(curvatures: Array) -> Array:
    return jnp.hypot(curvatures, _LEAST_CURVATURE)


def _missing(curvatures: Array) -> Array:
    """The usual curvature, which is 1, in place of each one that is flat, and otherwise zero."""
    return jnp.maximum(1 - jnp.abs(curvatures) / _FLAT, 0)


def joint_constants(
    loss: Loss,
    guess: Array,
    rows: Rows,
    search: Callable[[Array, Array, Array], Array],
) -> tuple[Array, Array]:
    """The `(K,)` constants that minimise the loss, and whether the search for them settled.

    Each sweep searches along every output, and then takes a Newton step. The first get away from a
    poor `guess`, and the last ends the zigzag that they would make alone.
    `search(constants, index, pull)` gives one output's best step, if each unit of that step adds
    `pull` to the slope.

    A Student's t that is nearly normal gains ever less as its degrees of freedom grow. To follow
    them would leave a loss with no digits, and no slope by which to return. So a search is held
    back slightly, and a move that only flattens the loss is not made.
    """
    n_outputs, one_leaf = len(guess), jnp.zeros(len(rows.weights), jnp.uint16)

    def sums_and_sizes(constants: Array) -> Array:
        gradients = rows.weights[:, None] * _gradients(loss, rows.at(constants), rows).T
        return lax.stop_gradient(jnp.stack([sum_rows(gradients), sum_rows(jnp.abs(gradients))]))

    def improve(constants: Array, index: Array) -> tuple[Array, Array]:
        predictions, (slopes, sizes) = rows.at(constants), sums_and_sizes(constants)
        spread = lax.stop_gradient(loss_spread(loss, predictions, rows))

        def newton() -> Array:
            at = Whitened.at(loss, predictions, rows)
            (gradient,), (hessian,), (weight,) = at.leaf_sums(one_leaf, 1)
            mean = spread * hessian / weight
            inverse = matrix_function(lambda s: 1 / (_size(s) + _missing(s)), mean)
            step = -spread * _einsum("ij,j->i", inverse, gradient / weight)
            move, (share,) = _einsum("ij,j->i", at.basis, step), at.backtrack(step[None], one_leaf)
            # The last steps gain less than the loss can show.
            promised = -(move * slopes).sum() / (weight * spread)
            share = jnp.where(promised < rounding_level(move.dtype), 1, share)
            # At a minimum, the derivative of a whole Newton step is that of the minimum itself.
            return with_value(share * move, move)

        def along_output() -> Array:
            step = search(constants, index, _SLIGHT_PULL * jnp.abs(slopes[index]))
            return jnp.where(jnp.arange(n_outputs) == index, step, 0)

        move = lax.cond(index == n_outputs, newton, along_output)
        fall = -(lax.stop_gradient(move) * slopes).sum() / (sum_rows(rows.weights) * spread)
        flattens = (sums_and_sizes(constants + move)[1] < _FLATTENING * sizes).any()
        fall = lax.stop_gradient(fall)
        is_plateau = flattens & (fall < _PLATEAU)
        # An output may have no minimum until the others have moved.
        is_made = jnp.isfinite(move).all() & ~is_plateau
        return constants + jnp.where(is_made, move, 0), jnp.where(is_plateau, 0, fall)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def advance(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], Array]:
        constants, n_idle = carry
        unchanged = constants, jnp.zeros((), guess.dtype)
        is_done = n_idle > n_outputs
        constants, fall = lax.cond(is_done, lambda: unchanged, lambda: improve(constants, index))
        return (constants, jnp.where(fall < jnp.finfo(fall.dtype).eps, n_idle + 1, 0)), fall

    indices = jnp.tile(jnp.arange(n_outputs + 1), _MOST_SWEEPS)
    (best, _), falls = lax.scan(advance, (guess, jnp.int32(0)), indices)
    return best, (falls[-1 - n_outputs :] <= _SETTLED).all()


class JointRules(NamedTuple):
    """How the joint steps of one tree are held back. The fields are those of `BoostingConfig`."""

    l2: Array
    """`(K,)`, in the units of the rows' weights."""
    learning_rate: Array
    """One number, or `(K,)`."""
    side_damping: Array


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
) -> JointSteps:
    """The penalised Newton step of each leaf, halved until it lowers the loss.

    `of_rows` holds each row's leaf, and `spread` is the `loss_spread` of the best constants.
    """
    gradients, hessians, weights = at.leaf_sums(of_rows, n_leaves)

    # From here on, the coordinates are those in which the table's mean curvature is the identity.
    table_hessian = hessians.sum(axis=0) / weights.sum()
    missing = matrix_function(_missing, spread * table_hessian) / spread
    change = matrix_function(lambda s: (_size(s) + _missing(s)) ** -0.5, spread * table_hessian)
    change *= jnp.sqrt(spread)
    basis = _einsum("ij,jk->ik", at.basis, change)
    gradients = _einsum("li,ij->lj", gradients, change)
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

    def guarded_steps(sides: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        damping = rules.side_damping * _einsum("ia,lij,jb->lab", sides, curvatures, sides)
        held_back = _with_lower_rates(curvatures + damping, outputs, rules.learning_rate)
        identities = jnp.broadcast_to(jnp.eye(len(basis), dtype=basis.dtype), held_back.shape)
        inverse_roots = solve_triangular(jnp.linalg.cholesky(held_back), identities, lower=True)
        steps = -_einsum("lki,lkj,lj->li", inverse_roots, inverse_roots, gradients)
        steps *= at.backtrack(_einsum("ij,lj->li", change, steps), of_rows)[:, None]
        return _side_directions(steps / jnp.sqrt(spread), weights), (steps, inverse_roots)

    # The first pass is undamped, and shows the second one which directions to damp.
    _, (steps, inverse_roots) = lax.scan(guarded_steps, jnp.zeros_like(basis), length=2)
    return JointSteps(
        values=rules.learning_rate.max() * _einsum("ij,lj->il", basis, steps[-1]),
        weights=weights,
        root_covariances=_einsum("ij,lkj->lik", basis, inverse_roots[-1]),
    )


def _with_lower_rates(curvatures: Array, outputs: Array, rates: Array) -> Array:
    """The `(L, K, K)` curvatures with a ridge on each output whose rate is below the highest.

    The others then find their best around it. Each row of `outputs` is one output's direction.
    """
    if not rates.ndim:
        return curvatures
    variances = _einsum("ki,lij,kj->lk", outputs, jnp.linalg.inv(curvatures), outputs)
    ridges = (rates.max() / rates - 1)[None] / variances
    return curvatures + _einsum("lk,ki,kj->lij", ridges, outputs, outputs)


def _side_directions(steps: Array, weights: Array) -> Array:
    """Nearly the projection that removes the direction in which the `(L, K)` steps differ most."""
    shares, identity = weights / weights.sum(), jnp.eye(steps.shape[1], dtype=steps.dtype)
    deviations = steps - _einsum("l,li->i", shares, steps)[None]
    # The constant keeps rounding from choosing a direction for a tree of one leaf.
    covariance = _einsum("l,li,lj->ij", shares, deviations, deviations) + _FLAT**2 * identity
    covariance /= jnp.trace(covariance)
    # A power of a matrix favours its leading eigenvector, and is smooth where eigenvalues cross.
    squared = _einsum("ij,jk->ik", covariance, covariance)
    return identity - squared / jnp.linalg.norm(squared)
