"""The standardised problem that the solver works on.

In a `Design` every column lies within [-1, 1], the targets are centred on their median, and the
penalties are in the same units, so that no step of the solver depends on the user's units. A
`Standardisation` records the transformation, which `standardise.py` makes and `results.py`
reverses.
"""

from types import ModuleType
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._kernels import (
    Constraints,
    InverseGramFactor,
    combine_columns,
    combine_rows,
    dot,
    factorise,
    gram,
    invert,
    row_lengths,
    weighted_sum,
)
from jaxfit._kernels.rows import sum_rows
from jaxfit._linear.arguments import MOST_COLUMNS
from jaxfit._linear.levels import Levels
from jaxfit._linear.sparse import SparseColumns


class Design(NamedTuple):
    """A regression problem in `n` rows and `k` coefficients.

    In a linear model the first coefficient is the intercept. Below, `A` is the `(n, k)` design
    matrix, of which `columns` is the transpose. On a mesh, sums over rows cover all devices.
    In a fit with `sigma`, each row of `A`, the targets and the offset has been divided by it.
    """

    columns: Array | SparseColumns
    """`(k, n)`, centred and within [-1, 1]. The first is `ones`, or zeros without an intercept."""
    targets: Array
    """`(n,)`, what the fitted values are compared with: the targets less their offsets, and less
    their median where the loss allows it."""
    original_targets: Array
    """`(n,)`, the targets with neither taken off, for a loss that is not one of the residual."""
    weights: Array
    """`(n,)`, in a unit that makes them whole numbers where possible. A weighted median then
    equals the median of repeated rows."""
    scale_weights: Array
    """`(n,)`, the rows' weights in an estimate of the noise. See `_scale_weights`."""
    counts: Array
    """`(n,)`, how many rows of the sample each row stands for."""
    ridge: Array
    """`(k,)`. The L2 penalty is `sum(ridge * coef**2) / 2`."""
    offset: Array | None = None
    """`(n,)`, added to the fitted values before they meet `original_targets`."""
    constraints: Constraints | None = None
    """The L1 penalty and the bounds. A matrix-free design always has them."""
    ones: Array | float = 1.0
    """The fitted values of the constant model 1. They are `(n,)` in a fit with `sigma`, and after
    `fit_path` has compressed the rows."""
    levels: Levels | None = None
    """The indicators of absorbed effects, whose `L` coefficients follow the `k` of the columns.
    `ridge`, `constraints`, `fitted` and `combine_rows` then cover all `k + L`, and the `(k, k)`
    matrices are those of `of_columns`."""

    @property
    def n_outputs(self) -> int:
        """`K`. With several, `weights`, `ridge` and the rest hold those of each output in turn."""
        return len(self.weights) // self.columns.shape[1]

    @property
    def n_of_columns(self) -> int:
        """How many coefficients come before the effects: `k` for each output."""
        return self.n_outputs * self.columns.shape[0]

    def with_levels(self, levels: Levels) -> Self:
        """This design with effects too, which are neither penalised nor bounded."""

        def padded(values: Array, fill: float) -> Array:
            return jnp.pad(values, (0, levels.size), constant_values=fill)

        free = Constraints(l1=0, lower=-jnp.inf, upper=jnp.inf)  # type: ignore[arg-type]
        constraints = self.constraints and jax.tree.map(padded, self.constraints, free)
        return self._replace(levels=levels, ridge=padded(self.ridge, 0), constraints=constraints)

    def of_columns(self) -> Self:
        """This design without its effects."""
        k = self.n_of_columns
        ridge, constraints = jax.tree.map(lambda each: each[:k], (self.ridge, self.constraints))
        return self._replace(levels=None, ridge=ridge, constraints=constraints)

    @property
    def is_matrix_free(self) -> bool:
        """Whether the fit forms no `(k, k)` matrix."""
        if isinstance(self.columns, SparseColumns):
            return self.columns.block_pairs is None
        # A curve's design has no columns until it is linearised.
        return self.columns is not None and len(self.columns) > MOST_COLUMNS + 1

    @property
    def dense_columns(self) -> Array:
        """`columns`, in a fit that takes no sparse table."""
        assert not isinstance(self.columns, SparseColumns)
        return self.columns

    @property
    def has_intercept(self) -> Array:
        if self.levels is not None:
            return jnp.bool(True)
        if isinstance(self.columns, SparseColumns):
            return self.columns.by_column.values[0, 0] != 0
        return self.columns[0, 0] != 0

    def constant_model(self, intercept: Array) -> Array:
        """The coefficients that predict `intercept` in every row."""
        if self.levels is None:
            return jnp.pad(intercept[None], (0, len(self.ridge) - 1))
        first = self.columns.shape[0]
        effects = slice(first, first + self.levels.factors[0].n_slots)
        return jnp.zeros_like(self.ridge).at[effects].set(intercept)

    def fitted(self, coef: Array) -> Array:
        """`A @ coef`, shape `(n,)`."""
        if self.levels is not None:
            k = self.n_of_columns
            return self.of_columns().fitted(coef[:k]) + self.levels.fitted(coef[k:])
        if self.n_outputs > 1:
            coefs = coef.reshape(self.n_outputs, -1)
            if isinstance(self.columns, SparseColumns):
                return lax.map(self.columns.combine_columns, coefs).ravel()
            return dot(coefs, self.columns).ravel()
        if isinstance(self.columns, SparseColumns):
            return self.columns.combine_columns(coef)
        return combine_columns(self.columns, coef)

    def raw(self, fitted: Array) -> Array:
        """The raw predictions that go with `original_targets`: `fitted` plus any offset."""
        return fitted if self.offset is None else fitted + self.offset

    def combine_rows(self, factors: Array) -> Array:
        """`A.T @ factors`, shape `(k,)`. The rows' weights play no part."""
        if self.levels is not None:
            return jnp.append(self.of_columns().combine_rows(factors), self.levels.sums(factors))
        if self.n_outputs > 1:
            by_output = factors.reshape(self.n_outputs, -1)
            return lax.map(self._combine_rows, by_output).ravel()
        return self._combine_rows(factors)

    def _combine_rows(self, factors: Array) -> Array:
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

    def constant_fit(self, values: Array) -> Array:
        """The fitted values of the constant model that is nearest to `(n,)` values."""
        if not jnp.ndim(self.ones):
            return self.mean(values)
        return self.ones * self.sum(self.ones * values) / self.sum(jnp.square(self.ones))

    def for_scale(self) -> Self:
        """This design with its `scale_weights` as its weights."""
        return self._replace(weights=self.scale_weights)

    def residual_dof(self, rank: Array) -> Array:
        """The residual degrees of freedom, `n - rank`, in the units of `weights`."""
        return self.sum(1) * (1 - rank / weighted_sum(1, self.counts))

    def only(self, is_chosen: Array) -> Self:
        """This design with zeros in the columns that the `(k,)` flags leave out."""
        if isinstance(self.columns, SparseColumns):
            columns: Array | SparseColumns = self.columns.only(is_chosen)
        else:
            columns = self.columns * is_chosen[: len(self.columns), None]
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
    """The design's intercept that predicts the median of the targets."""
    y_scale: Array
    """A robust standard deviation of the design's targets, which is positive."""
    is_valid: Array
    """False if traced input was bad. The design is then a trivial problem in its place."""
    n_rows: Array
    """The size of the sample, in which a row counts `frequency` times."""
    weight_factor: Array
    """Multiplying by this takes a number from the units of `sample_weight` to the design's."""
    intercept_unit: Array
    """As `units`, for the intercept: 1, or about one over the least `sigma`."""

    def intercept_row(self, xp: ModuleType) -> Array:
        """The `(p + 1,)` change in the user's intercept for each coefficient of the design."""
        return xp.append(1 / self.intercept_unit, -self.x_centres.sum(axis=0) / self.units)

    def gradients_of(self, root: Array) -> Array:
        """How the user's coefficients move along the columns of `root`, up to a factor for each.

        `root` is `(K * (p + 1), m)` for `K` outputs. For a curve, which has no intercept, it is
        `(p, m)`.
        """
        if len(root) == len(self.units):
            return root
        row = self.intercept_row(jnp)
        by_output = root.reshape(-1, len(row), root.shape[1])
        return by_output.at[:, 0].set(dot(row / jnp.abs(row).max(), by_output)).reshape(root.shape)


class Absorption(NamedTuple):
    """What `absorb` in `absorption.py` found. Singletons and separated rows are not informative."""

    loadings: Array
    """`(k, L)`: what was taken from each column is `D @ loadings[j]`."""
    takes_column: Array
    """`(k,)` flags for the columns of which nothing was left."""
    is_informative: Array
    """`(n,)`."""
    infinite_effects: Array
    """`(L,)`: a stand-in for each effect that is infinite, and zero for the others."""
    counts: Array
    """`(L,)`, the rows of each level."""
    n_singletons: Array
    n_separated: Array
    rank: Array
    """That of the effects, on the informative rows."""
    rank_beyond_clusters: Array
    """That of a constant and the factors that are not nested in clusters. A nested one costs errors
    by cluster no degrees of freedom (Cameron and Miller, 2015)."""

    @property
    def rank_with_singletons(self) -> Array:
        """The rank of the effects on all the rows that are fitted."""
        return self.rank + self.n_singletons.round().astype(jnp.int32)

    def informative(self, design: Design) -> Design:
        """The design without the other rows."""
        weights, counts = (self.is_informative * each for each in (design.weights, design.counts))
        return design._replace(weights=weights, counts=counts)
