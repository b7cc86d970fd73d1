"""The table as the solver sees it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxfit._kernels import (
    Constraints,
    Metric,
    combine_columns,
    combine_rows,
    factorise,
    gram,
    invert,
    row_lengths,
    weighted_sum,
)
from jaxfit._kernels.rows import sum_rows
from jaxfit._linear.sparse import MOST_COLUMNS, SparseColumns


class Design(NamedTuple):
    """A problem in `k` coefficients. In a linear model the first is the intercept."""

    columns: Any
    """`(k, n)`, centred and within [-1, 1], as an array or `SparseColumns`. The first holds ones,
    or zeros without an intercept."""
    targets: Array
    """What the fitted values are compared with: less their centre and the offset, where allowed."""
    uncentred: Array
    """The targets as given, for a loss that is no function of the residual."""
    weights: Array
    """In a unit of which whole weights are whole multiples, so that medians repeat rows."""
    counts: Array
    """How many rows of the sample each row is."""
    ridge: Array
    """`(k,)`. The penalty is `sum(ridge * coef**2) / 2`."""
    offset: Array | None = None
    constraints: Constraints | None = None
    constant: Array | float = 1.0
    """The fitted values of the constant 1, which differ only if the rows have been rotated."""

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.columns, SparseColumns)

    @property
    def is_wide(self) -> bool:
        """Whether there is no room for a `(k, k)` matrix. There are then always `constraints`."""
        return len(self.ridge) > MOST_COLUMNS + 1

    @property
    def has_intercept(self) -> Array:
        return (self.columns.by_column.values if self.is_sparse else self.columns)[0, 0] == 1

    def spare_weight(self, rank: Array) -> Array:
        """The total weight, less the share of the rows that `rank` coefficients use up."""
        return self.sum(1) * (1 - rank / weighted_sum(1, self.counts))

    def fitted(self, coef: Array) -> Array:
        return (SparseColumns.combine_columns if self.is_sparse else combine_columns)(
            self.columns, coef
        )

    def combine_rows(self, weights: Array) -> Array:
        """The `(k,)` sum of the rows, each times its entry of `weights` alone."""
        return (SparseColumns.combine_rows if self.is_sparse else combine_rows)(
            self.columns, weights
        )

    def power_sums(self, weights: Array, power: int) -> Array:
        """`combine_rows` of a power of the values' sizes."""
        if self.is_sparse:
            return self.columns.power_sums(weights, power)
        return sum_rows((jnp.abs(self.columns) ** power * weights[None]).T)

    def gram(self, weights: Array, basis: Array | None = None) -> Array:
        return (SparseColumns.gram if self.is_sparse else gram)(self.columns, weights, basis)

    def row_lengths(self, basis: Array, middle: Array) -> Array:
        return (SparseColumns.row_lengths if self.is_sparse else row_lengths)(
            self.columns, basis, middle
        )

    def factorise(self, weights: Array) -> Metric:
        """The inverse of `gram(weights)` with the ridge penalty."""
        gram_of = SparseColumns.gram if self.is_sparse else gram
        return factorise(self.columns, weights, self.ridge, gram_of)

    def raw(self, fitted: Array) -> Array:
        """The predictions that go with `uncentred`."""
        return fitted if self.offset is None else fitted + self.offset

    def sum(self, values: Array | int) -> Array:
        """The weighted sum of `(n,)` values."""
        return weighted_sum(values, self.weights)

    def mean(self, values: Array) -> Array:
        """The weighted mean of `(n,)` values."""
        return self.sum(values) / self.sum(1)

    def total(self, values: Array) -> Array:
        """The `(k,)` sum of the rows, each times its weight and its entry of `values`."""
        return self.combine_rows(self.weights * values)

    def pull(self, psi: Array, coef: Array) -> Array:
        """Minus the `(k,)` gradient of the loss and the ridge penalty."""
        return self.total(psi) - self.ridge * coef

    def inverse_gram(self, factors: Array | float, metric: Metric) -> Array:
        """The inverse, in the basis `metric.root`, of the Gram matrix with these `(n,)` factors."""
        matrix = self.gram(self.weights * factors, metric.root)
        return invert(matrix + jnp.diag(~metric.kept))

    def only(self, chosen: Array) -> "Design":
        """With zeros in place of the columns that the `(k,)` flags leave out."""
        columns = self.columns.only(chosen) if self.is_sparse else self.columns * chosen[:, None]
        return self._replace(columns=columns, ridge=self.ridge * chosen)
