"""The standardised problem that the solver works on, and how it is made from the data.

In a `Design` every column lies within [-1, 1], the targets are centred on their median, and the
penalties are in the same units, so that no step of the solver depends on the user's units. A
`Standardisation` records the transformation, which `results.py` reverses.
"""

from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._data.checks import NON_NEGATIVE, NON_NEGATIVE_FINITE, POSITIVE_FINITE
from jaxfit._data.weights import in_typical_weights, relative_weights
from jaxfit._kernels import (
    NORMAL_MAD,
    Constraints,
    InverseGramFactor,
    combine_columns,
    combine_rows,
    factorise,
    gram,
    invert,
    row_lengths,
    select_median,
    weighted_sum,
)
from jaxfit._kernels.rows import all_rows, min_rows, sum_rows
from jaxfit._linear.arguments import MOST_COLUMNS, Lasso, LinearPenalty, Settings, SolverStopping
from jaxfit._linear.data import LinearData, ScaledTable, scale_on_device
from jaxfit._linear.sparse import SparseColumns
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit.losses import Loss

_MOST_DIVISIONS = 64
"""A common divisor of the weights is sought down to this fraction of the least weight."""


class Design(NamedTuple):
    """A regression problem in `n` rows and `k` coefficients.

    In a linear model the first coefficient is the intercept. Below, `A` is the `(n, k)` design
    matrix, of which `columns` is the transpose. On a mesh, sums over rows cover all devices.
    """

    columns: Array | SparseColumns
    """`(k, n)`, centred and within [-1, 1]. The first holds ones, or zeros without an intercept."""
    targets: Array
    """`(n,)`, what the fitted values are compared with: the targets less their offsets, and less
    their median where the loss allows it."""
    original_targets: Array
    """`(n,)`, the targets with neither taken off, for a loss that is not one of the residual."""
    weights: Array
    """`(n,)`, in a unit that makes them whole numbers where possible. A weighted median then
    equals the median of repeated rows."""
    counts: Array
    """`(n,)`, how many rows of the sample each row stands for."""
    ridge: Array
    """`(k,)`. The L2 penalty is `sum(ridge * coef**2) / 2`."""
    offset: Array | None = None
    """`(n,)`, added to the fitted values before they meet `original_targets`."""
    constraints: Constraints | None = None
    """The L1 penalty and the bounds. A matrix-free design always has them."""
    ones: Array | float = 1.0
    """The fitted values of the constant model 1. They differ from 1 only after `fit_path` has
    compressed the rows."""

    @property
    def is_matrix_free(self) -> bool:
        """Whether there are too many columns to form a `(k, k)` matrix."""
        return len(self.ridge) > MOST_COLUMNS + 1

    @property
    def dense_columns(self) -> Array:
        """`columns`, in a fit that takes no sparse table."""
        assert not isinstance(self.columns, SparseColumns)
        return self.columns

    @property
    def has_intercept(self) -> Array:
        if isinstance(self.columns, SparseColumns):
            return self.columns.by_column.values[0, 0] == 1
        return self.columns[0, 0] == 1

    def fitted(self, coef: Array) -> Array:
        """`A @ coef`, shape `(n,)`."""
        if isinstance(self.columns, SparseColumns):
            return self.columns.combine_columns(coef)
        return combine_columns(self.columns, coef)

    def raw(self, fitted: Array) -> Array:
        """The raw predictions that go with `original_targets`: `fitted` plus any offset."""
        return fitted if self.offset is None else fitted + self.offset

    def combine_rows(self, factors: Array) -> Array:
        """`A.T @ factors`, shape `(k,)`. The rows' weights play no part."""
        if isinstance(self.columns, SparseColumns):
            return self.columns.combine_rows(factors)
        return combine_rows(self.columns, factors)

    def combine_weighted_rows(self, values: Array) -> Array:
        """`A.T @ (weights * values)`, shape `(k,)`."""
        return self.combine_rows(self.weights * values)

    def negative_gradient(self, psi: Array, coef: Array) -> Array:
        """Minus the `(k,)` gradient of the loss and the L2 penalty, given each row's `psi`."""
        return self.combine_weighted_rows(psi) - self.ridge * coef

    def power_sums(self, factors: Array, power: int) -> Array:
        """`(|A| ** power).T @ factors`, shape `(k,)`."""
        if isinstance(self.columns, SparseColumns):
            return self.columns.power_sums(factors, power)
        return sum_rows((jnp.abs(self.columns) ** power * factors[None]).T)

    def gram(self, factors: Array, basis: Array | None = None) -> Array:
        """The `(k, k)` matrix `B.T @ diag(factors) @ B`, where `B` is `A @ basis`, or `A`."""
        if isinstance(self.columns, SparseColumns):
            return self.columns.gram(factors, basis)
        return gram(self.columns, factors, basis)

    def row_lengths(self, basis: Array, middle: Array) -> Array:
        """The `(n,)` diagonal of `B @ middle @ B.T` with `B = A @ basis`, as leverages need it."""
        if isinstance(self.columns, SparseColumns):
            return self.columns.row_lengths(basis, middle)
        return row_lengths(self.columns, basis, middle)

    def factorise(self, factors: Array) -> InverseGramFactor:
        """A factor of the inverse of `gram(factors) + diag(ridge)`, which also reveals its rank."""
        gram_of = SparseColumns.gram if isinstance(self.columns, SparseColumns) else gram
        return factorise(self.columns, factors, self.ridge, gram_of)

    def inverse_gram(self, factors: Array | float, basis: InverseGramFactor) -> Array:
        """The inverse of `gram(weights * factors, basis.root)`.

        In a nearby basis that matrix is close to the identity, so inverting it loses no digits.
        """
        matrix = self.gram(self.weights * factors, basis.root)
        return invert(matrix + jnp.diag(~basis.kept))

    def sum(self, values: Array | int) -> Array:
        """The weighted sum of `(n,)` values."""
        return weighted_sum(values, self.weights)

    def mean(self, values: Array) -> Array:
        """The weighted mean of `(n,)` values."""
        return self.sum(values) / self.sum(1)

    def residual_dof(self, rank: Array) -> Array:
        """The residual degrees of freedom, `n - rank`, in the units of `weights`."""
        return self.sum(1) * (1 - rank / weighted_sum(1, self.counts))

    def only(self, is_chosen: Array) -> Self:
        """This design with zeros in the columns that the `(k,)` flags leave out."""
        if isinstance(self.columns, SparseColumns):
            columns: Array | SparseColumns = self.columns.only(is_chosen)
        else:
            columns = self.columns * is_chosen[:, None]
        return self._replace(columns=columns, ridge=self.ridge * is_chosen)


class Standardisation(NamedTuple):
    """How the data became a `Design`, and what was learned about it on the way."""

    x_centres: Array
    """`(2, p)`. Each column's centre in two parts: the host's, and then the `ScaledTable`'s."""
    y_centre: Array
    """What the host took from the targets."""
    units: Array
    """`(p,)`. A coefficient of the design is the user's times its column's unit."""
    y_shift: Array
    """What was then taken from the targets: their median, or zero if the loss forbids a shift."""
    y_median: Array
    """The median of the design's targets."""
    y_scale: Array
    """A robust standard deviation of the targets, which is positive."""
    is_valid: Array
    """False if traced input was bad. The design is then a trivial problem in its place."""
    n_rows: Array
    """The size of the sample, in which a row counts `frequency` times."""
    weight_factor: Array
    """Multiplying by this takes a number from the units of `sample_weight` to the design's."""


def prepare(data: LinearData, settings: Settings) -> tuple[Design, Standardisation]:
    """Standardise a problem for the solver."""
    loss, fit_intercept, rows = settings.loss, settings.flags.fit_intercept, data.rows
    table = data.X
    if not isinstance(table, ScaledTable):
        table = scale_on_device(cast(Array, table), rows.weights, fit_intercept)
    is_valid = cast(Array, np.True_)
    if loss.is_users or is_traced((data, settings)):
        is_valid = _check_traced(
            rows.targets, rows.weights, loss, settings.penalty, settings.stopping
        )
    # The table's values go round the program, which would copy them in order to return them.
    # The counts are filled in, so that fits with and without them share the program.
    without_values = data._replace(
        X=table._replace(values=None), rows=rows._replace(counts=rows.sizes), clusters=None
    )
    design, scaling = _standardise(
        without_values,
        settings.penalty,
        is_valid,
        can_shift=loss.is_residual or loss.is_kinked,
        has_identity_link=loss.has_identity_link,
        fit_intercept=fit_intercept,
    )
    return design._replace(columns=jax.device_put(table.values)), scaling


@program()
def _check_traced(
    targets: Array, weights: Array, loss: Loss, penalty: LinearPenalty, stopping: SolverStopping
) -> Array:
    """Repeat the host's checks on the device, for values that the host could not see."""
    is_valid = loss.is_valid() & penalty.is_valid() & NON_NEGATIVE.holds(stopping.tol)
    is_good_target = loss.valid_targets.holds(targets) & jnp.isfinite(targets)
    is_valid &= all_rows(is_good_target | (weights == 0))
    return is_valid & all_rows(NON_NEGATIVE_FINITE.holds(weights))


@program("has_identity_link", "fit_intercept")
def _standardise(
    data: LinearData,
    penalty: LinearPenalty,
    is_valid: Array,
    can_shift: bool,
    has_identity_link: bool,
    fit_intercept: bool,
) -> tuple[Design, Standardisation]:
    """All of `prepare` but the columns. `can_shift` says whether the targets may be centred."""
    table, rows = cast(ScaledTable, data.X), data.rows
    offset = None if rows.offsets is None else rows.offsets[:, 0]
    targets = rows.targets if offset is None else rows.targets - offset
    total_weight = weighted_sum(
        jnp.where(jnp.isfinite(targets) | (rows.weights == 0), 1, jnp.nan), rows.weights
    )
    is_valid &= POSITIVE_FINITE.holds(total_weight) & jnp.isfinite(table.units).all()
    # A bad problem is swapped for a trivial one, so that it cannot hold up or spoil a batch.
    is_present = is_valid & (rows.weights > 0)
    weights, counts, weight_factor = _whole_weights(data, is_valid, is_present)
    original_targets, targets, offset = jax.tree.map(
        lambda values: jnp.where(is_present, values, 0), (rows.targets, targets, offset)
    )

    median, scale = jnp.zeros_like(total_weight), jnp.ones_like(total_weight)
    if has_identity_link:
        median, scale = _median_and_scale(*lax.stop_gradient((targets, weights)), fit_intercept)
    shift, units = jnp.where(can_shift, median, 0), jnp.where(is_valid, table.units, 1)
    scaling = Standardisation(
        x_centres=jnp.stack([data.x_centres, table.centres]),
        y_centre=cast(Array, data.y_centre),
        units=units,
        y_shift=shift,
        y_median=median - shift,
        y_scale=scale,
        is_valid=is_valid,
        n_rows=weighted_sum(1, counts),
        weight_factor=weight_factor,
    )
    ridge = in_typical_weights(jnp.where(is_valid, penalty.l2, 0) / units / units, weight_factor)
    design = Design(
        columns=cast(Array, None),
        targets=jnp.where(is_present, targets - shift, 0),
        original_targets=original_targets,
        weights=weights,
        counts=counts,
        ridge=jnp.pad(ridge, (1, 0)),
        offset=offset,
        constraints=penalty.lasso and as_constraints(penalty.lasso, scaling, fit_intercept),
    )
    return design, scaling


def as_constraints(lasso: Lasso, scaling: Standardisation, fit_intercept: bool) -> Constraints:
    """The L1 penalty and the bounds for the design's `(k,)` coefficients.

    The intercept is never penalised. In a fit without one, its bounds hold it at zero.
    """

    def scaled_bound(bound: Array, unbounded: float) -> Array:
        slopes = jnp.where(scaling.is_valid, bound * scaling.units, unbounded)
        return jnp.append(unbounded if fit_intercept else 0, slopes)

    l1 = jnp.where(scaling.is_valid, lasso.l1 * lasso.l1_weights, 0) / scaling.units
    return Constraints(
        l1=jnp.pad(in_typical_weights(l1, scaling.weight_factor), (1, 0)),
        lower=scaled_bound(cast(Array, lasso.lower), -np.inf),
        upper=scaled_bound(cast(Array, lasso.upper), np.inf),
    )


def _whole_weights(
    data: LinearData, is_valid: Array, is_present: Array
) -> tuple[Array, Array, Array]:
    """The design's weights and counts, and the new weight factor. A bad problem gets ones."""
    weights = jnp.where(is_present, data.rows.weights, ~is_valid)
    counts = jnp.where(is_present, data.rows.sizes, ~is_valid)
    divisor = _common_divisor(relative_weights(weights, counts))
    largest = jnp.finfo(data.weight_factor.dtype).max
    weight_factor = jnp.minimum(jnp.where(is_valid, data.weight_factor, 1) / divisor, largest)
    return weights / divisor, counts, weight_factor


def _common_divisor(weights: Array) -> Array:
    """A number of which all `(n,)` weights are whole multiples, or else the least positive weight.

    The weighted median averages over one unit of weight. In this unit it equals the median of
    repeated rows, whatever number all the weights were multiplied by.
    """
    least = jnp.maximum(min_rows(jnp.where(weights > 0, weights, jnp.inf)), 1e-3)
    ratios, eps = lax.stop_gradient(weights / least), jnp.finfo(weights.dtype).eps

    def is_too_coarse(n_parts: Array) -> Array:
        multiples = n_parts * ratios
        are_whole = all_rows(jnp.abs(multiples - multiples.round()) <= 8 * eps * multiples)
        return (n_parts <= _MOST_DIVISIONS) & ~are_whole

    n_parts = lax.while_loop(is_too_coarse, lambda n_parts: n_parts + 1, jnp.int32(1))
    return least / jnp.where(n_parts <= _MOST_DIVISIONS, n_parts, 1)


def _median_and_scale(targets: Array, weights: Array, is_centred: bool) -> tuple[Array, Array]:
    """The median of the targets, or zero unless `is_centred`, and a positive scale around it.

    The scale is the median absolute deviation over 0.6745. If ties make that zero, it is the least
    deviation that is not.
    """

    def take_median(values: Array, is_wanted: Array) -> tuple[Array, Array]:
        median = jnp.where(is_wanted, select_median(values, weights), 0)
        return jnp.abs(values - median), median

    # A loop of two turns compiles the median only once.
    median, median_deviation = lax.scan(take_median, targets, jnp.array([is_centred, True]))[1]
    deviations = jnp.abs(targets - median)
    least = min_rows(jnp.where((deviations > 0) & (weights > 0), deviations, jnp.inf))
    fallback = jnp.where(jnp.isinf(least), 1, least)
    return median, jnp.where(median_deviation > 0, median_deviation / NORMAL_MAD, fallback)
