"""The indicator columns of fixed effects, which are never built.

Below, `D` is the `(n, L)` table with a column for each level of each absorbed factor. A product
with it is a gather or a sum by level, so time and memory follow the rows plus the levels.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxfit._data.precision import Data
from jaxfit._kernels import dot, factorise, gram, weighted_sum
from jaxfit._kernels.rows import all_rows, device_mean, from_each, total
from jaxfit._linear.labels import Factor
from jaxfit._numerics import conjugate_gradients, mixed
from jaxfit._parallel.pytree import Pytree

_RUN_ROWS = 256


class SummedInRuns(Factor):
    """A factor whose sums go by way of short runs of each level's rows.

    In float32, one running total over 100,000 rows can lose all but three digits.
    """

    runs: Array
    """`(n,)`, each row's run."""
    run_codes: Array
    """The level of each run."""

    @classmethod
    def of(cls, factor: Factor) -> Self:
        codes, n_slots = jnp.maximum(factor.codes, 0), factor.n_slots
        n_runs = 1 + _add_up(jnp.ones_like(codes), codes, n_slots) // _RUN_ROWS
        # A hash deals the rows out evenly, in whatever order they are sorted.
        hashes = (mixed(jnp.arange(len(codes), dtype=jnp.uint32)) >> 1).astype(codes.dtype)
        firsts = jnp.cumsum(n_runs, dtype=codes.dtype) - n_runs
        runs = _take(firsts, codes) + lax.rem(hashes, _take(n_runs, codes))
        begins = jnp.zeros(n_slots + len(codes) // _RUN_ROWS, codes.dtype).at[firsts[1:]].set(1)
        run_codes = jnp.cumsum(begins, dtype=codes.dtype)
        return cls(codes=codes, n_slots=n_slots, runs=runs, run_codes=run_codes)

    def sums(self, values: Array) -> Array:
        run_sums = _add_up(values, self.runs, len(self.run_codes))
        return total(_add_up(run_sums, self.run_codes, self.n_slots))

    def of_rows(self, values: Array) -> Array:
        """Each row's `(n,)` entry of the levels' `(n_slots,)` values."""
        return _take(values, self.codes)


def _take(values: Array, codes: Data) -> Array:
    return values.at[codes].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add_up(values: Array, codes: Array, n_slots: int) -> Array:
    return jax.ops.segment_sum(values, codes, n_slots, mode="promise_in_bounds")


class LevelsHessian(NamedTuple):
    """The `(L, L)` matrix `D.T @ diag(weights) @ D + diag(ridge)`."""

    weights: Array
    """`(n,)`."""
    diagonal: Array
    """`(L,)`, that of the whole matrix."""
    ridge: Array

    def at_least(self, diagonal: Array) -> Self:
        """This matrix with a ridge wherever its diagonal is below the `(L,)` one given."""
        extra = jnp.maximum(diagonal - self.diagonal, 0)
        return self._replace(diagonal=self.diagonal + extra, ridge=self.ridge + extra)


class Levels(Pytree):
    """`D`. A vector of `L` effects lists the slots of each factor in turn."""

    factors: tuple[SummedInRuns, ...]
    entries: Array | float
    """What `D` holds in a row's own levels: 1, or the `(n,)` `Design.ones` in a fit with sigma."""

    @property
    def size(self) -> int:
        """`L`."""
        return sum(factor.n_slots for factor in self.factors)

    def by_factor(self, effects: Array) -> list[Array]:
        """Split the last axis of `effects` into a part for each factor."""
        ends = list(itertools.accumulate(factor.n_slots for factor in self.factors))
        return jnp.split(effects, ends[:-1], axis=-1)

    def for_outputs(self, has_effects: Array) -> Self:
        """For `K` outputs end to end, each with its own effects if its flag says so.

        The effects of a factor are then `(K, n_slots)`, flattened.
        """
        n_outputs = len(has_effects)

        def stacked(numbers: Array, size: int) -> Array:
            firsts = size * jnp.arange(n_outputs, dtype=numbers.dtype)
            return (firsts[:, None] + numbers[None]).ravel()

        factors = tuple(
            SummedInRuns(
                codes=stacked(jnp.asarray(factor.codes), factor.n_slots),
                n_slots=n_outputs * factor.n_slots,
                runs=stacked(factor.runs, len(factor.run_codes)),
                run_codes=stacked(factor.run_codes, factor.n_slots),
            )
            for factor in self.factors
        )
        return type(self)(factors, jnp.repeat(has_effects, len(self.factors[0].codes)))

    def fitted(self, effects: Array) -> Array:
        """`D @ effects`, shape `(n,)`."""
        parts = zip(self.factors, self.by_factor(effects), strict=True)
        return self.entries * functools.reduce(jnp.add, [f.of_rows(part) for f, part in parts])

    def sums(self, values: Array) -> Array:
        """`D.T @ values`, shape `(L,)`."""
        return jnp.concatenate([factor.sums(self.entries * values) for factor in self.factors])

    def hessian(self, weights: Array) -> LevelsHessian:
        """The Hessian of the effects, given the rows' `(n,)` weighted curvatures."""
        diagonal = self.sums(self.entries * weights)
        return LevelsHessian(weights=weights, diagonal=diagonal, ridge=jnp.zeros_like(diagonal))

    def solve(self, hessian: LevelsHessian, right: Array, goal: Callable[[Array], Array]) -> Array:
        """An `(L,)` solution `x` of `hessian @ x = right`, which in general is one of many.

        The effects of the largest factor follow from the others' by a division. Conjugate gradients
        find those others, and stop as `goal` says: see `conjugate_gradients`.
        """
        place = max(range(len(self.factors)), key=lambda j: self.factors[j].n_slots)
        largest = Levels(self.factors[place : place + 1], self.entries)
        others = Levels(self.factors[:place] + self.factors[place + 1 :], self.entries)
        first = sum(factor.n_slots for factor in self.factors[:place])

        def split(vector: Array) -> tuple[Array, Array]:
            end = first + largest.size
            return vector[first:end], jnp.concatenate([vector[:first], vector[end:]])

        inverse, others_inverse = split(reciprocal(hessian.diagonal))
        (right, others_right), (_, ridge) = split(right), split(hessian.ridge)
        alone, weights = inverse * right, hessian.weights
        if not others.factors:
            return alone

        def response(others_effects: Array) -> Array:
            """The change in the largest factor's effects that best makes up for these."""
            return -inverse * largest.sums(weights * others.fitted(others_effects))

        def times_reduced(effects: Array) -> Array:
            fitted = others.fitted(effects) + largest.fitted(response(effects))
            return others.sums(weights * fitted) + ridge * effects

        reduced_right = others_right - others.sums(weights * largest.fitted(alone))
        first_gain = (alone * right).sum()
        effects = conjugate_gradients(
            times_reduced, reduced_right, others_inverse, lambda gain: goal(first_gain + gain)
        )
        return jnp.concatenate([effects[:first], alone + response(effects), effects[first:]])

    def partial_out(
        self, columns: Array, weights: Array, tol: float | None = None
    ) -> tuple[Array, Array]:
        """Regress a design's `(k, n)` columns on `D`, by least squares with these `(n,)` weights.

        The first column is the intercept's. The effects take its place, so both its results are 0.

        `tol` is the error allowed in a column's residuals, as a share of their size. None stands
        for `finest_tol`. The results have derivatives.

        Returns:
            The `(k, n)` residuals, and the `(k, L)` effects, which are called its loadings.
        """
        eps = float(jnp.finfo(columns.dtype).eps)
        share, hessian = tol or finest_tol(columns.dtype), self.hessian(lax.stop_gradient(weights))

        def regress(place: Array) -> Array:
            column = columns[place]
            size = lax.stop_gradient(weighted_sum(jnp.square(column), weights))

            def goal(explained: Array) -> Array:
                # The difference is only rounding if `D` explains the whole column.
                return jnp.maximum(share**2 * (size - explained), (8 * eps) ** 2 * size)

            def solve_tangent(times: Callable[[Array], Array], right: Array) -> Array:
                def solve(_: object, right: Array) -> Array:
                    return self.solve(hessian, device_mean(right), lambda gain: share**2 * gain)

                return lax.custom_linear_solve(times, right, solve, symmetric=True)

            def normal_equations(effects: Array) -> Array:
                return self.sums(weights * (self.fitted(effects) - column))

            fixed, right = lax.stop_gradient((self, self.sums(weights * column)))
            found = fixed.solve(hessian, right, goal)
            return lax.custom_root(normal_equations, found, lambda _, x: x, solve_tangent)

        # XLA's sums by level are twice as fast on one column at a time.
        places = jnp.arange(len(columns))
        loadings = jnp.pad(lax.map(regress, places[1:]), ((1, 0), (0, 0)))
        residuals = columns - jax.vmap(self.fitted)(loadings)
        return jnp.where(places[:, None] > 0, residuals, 0), loadings

    def leverages(self, weights: Array, counts: Array, rank: Array) -> Array:
        """The `(n,)` leverage of one copy of each row in a weighted regression on `D`.

        It is exact for one factor. For more, the sum of a row's leverages in each is scaled so that
        all add up to the `rank`, which is exact in a balanced panel.
        """
        shares = self.fitted(reciprocal(self.hessian(weights).diagonal)) * self.entries * weights
        return shares * reciprocal(counts) * rank * reciprocal(weighted_sum(1, shares))


def finest_tol(dtype: DTypeLike) -> float:
    """The relative error of a regression on levels, where standard errors rest on it."""
    return max(1e-7, 100 * float(jnp.finfo(dtype).eps))


def within_levels(
    levels: Levels, columns: Array, weights: Array, is_informative: Array
) -> tuple[Array, Array, Array]:
    """`Levels.partial_out` for a design's columns, with nothing left of what the levels absorb.

    The residuals of an absorbed column, or combination of columns, are the errors of the
    regression. A fit would take them for variation, and so they are made exactly zero. The last
    result has `(k,)` flags for the columns of which something is left.
    """
    residuals, loadings = levels.partial_out(columns, weights)
    fixed, weights = lax.stop_gradient(((columns, residuals), weights * is_informative))
    before, after = (jnp.diag(gram(each, weights)) for each in fixed)
    eps = float(jnp.finfo(columns.dtype).eps)
    is_left = after > eps * before
    residuals = jnp.where(is_left[:, None] & is_informative[None], residuals, 0)

    # The regression's errors grow with the share of a column that it takes away.
    growth = jnp.sqrt(jnp.max(is_left * before * reciprocal(after)))
    tolerance = jnp.clip(32 * eps * growth, 1e-6, 1e-2)
    factor = factorise(residuals, weights, jnp.zeros(len(columns), columns.dtype), least=tolerance)
    is_dependent = factor.rank < is_left.sum()
    projected = lax.cond(
        is_dependent, lambda: dot(factor.projector.T, residuals), lambda: residuals
    )
    return projected, loadings, is_left


def reciprocal(values: Array) -> Array:
    """`1 / values`, or zero where they are too small to divide by."""
    is_positive = values > jnp.finfo(values.dtype).tiny ** 0.75
    return is_positive / jnp.where(is_positive, values, 1)


def rank_of(factors: Sequence[Factor], is_present: Array) -> Array:
    """How many indicator columns of the `factors` are independent, on the rows that are present.

    The last factor adds its levels, less what the others already span. With each other factor it
    shares one column for every set of levels that rows connect. The count is exact for two factors.
    For more it can be a little too high: it misses a relation such as age = year - cohort.
    """
    *others, last = factors
    n_levels = (last.sums(is_present.astype(jnp.int32)) > 0).sum(dtype=jnp.int32)
    if not others:
        return n_levels
    shared = [_connected_sets(last, other, is_present) for other in others]
    return rank_of(others, is_present) + n_levels - rank_of(shared, is_present)


def _connected_sets(first: Factor, second: Factor, is_present: Array) -> Factor:
    """The finest factor in which both are nested: the components of the graph of their levels.

    Each level points to the lowest of its set. In a round, every row that joins two sets hangs one
    under the other, so that a chain of any length takes few rounds (Shiloach and Vishkin, 1982).
    """
    ends = first.codes, jnp.where(is_present, second.codes + first.n_slots, first.codes)

    def joined(state: tuple[Array, Array]) -> tuple[Array, Array]:
        roots, _ = state
        a, b = (_take(roots, end) for end in ends)
        parents = roots.at[jnp.maximum(a, b)].min(jnp.minimum(a, b), mode="promise_in_bounds")
        parents = from_each(parents).min(axis=0)
        roots = lax.while_loop(lambda up: (up[up] != up).any(), lambda up: up[up], parents)
        return roots, all_rows(_take(roots, ends[0]) == _take(roots, ends[1]))

    alone = jnp.arange(first.n_slots + second.n_slots, dtype=jnp.int32)
    roots, _ = lax.while_loop(lambda state: ~state[1], joined, (alone, jnp.bool(False)))
    return Factor(codes=_take(roots, ends[0]), n_slots=first.n_slots)


def is_nested(factor: Factor, clusters: Factor, is_present: Array) -> Array:
    """Whether the present rows of each level of `factor` all lie in one cluster."""
    own = jnp.where(is_present, clusters.codes, -1)
    highest = from_each(jax.ops.segment_max(own, factor.codes, factor.n_slots)).max(axis=0)
    return all_rows((_take(highest, factor.codes) == own) | ~is_present)
