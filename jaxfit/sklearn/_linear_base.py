"""What the two linear estimators share: their encoding, the call of the fit, and its results.

Categories become indicator columns, which are sparse if there are many, and a category of over
1,000 levels is absorbed. Missing numbers are filled in.
"""

from collections.abc import Hashable
from typing import Any, Literal

import numpy as np
from jax.sharding import Mesh

from jaxfit._auto.predictions import knowing_codes
from jaxfit._data.arrays import as_flag
from jaxfit._data.checks import FINITE, first_place, holds_everywhere
from jaxfit._data.dataset import Dataset
from jaxfit._data.precision import loses_digits
from jaxfit._data.sparse import entry_rows, is_sparse
from jaxfit._linear.arguments import Options
from jaxfit._linear.faults import CheckedFit
from jaxfit._linear.fit import RowArguments, fit_dataset, run_fitter
from jaxfit._linear.labels import as_clusters
from jaxfit._linear.model import LinearFit
from jaxfit._linear.wald import WaldTest
from jaxfit._parallel.devices import array_module, crosses_whole, has_accelerator
from jaxfit._parallel.mesh import place_rows
from jaxfit._parallel.programs import in_standard_modes
from jaxfit.sklearn._base import Estimator
from jaxfit.sklearn._encoding import PLACEHOLDER, Encoding

_MOST_SINGLETONS = 0.75
"""A column is taken for an id if over this share of the rows are each a level of their own."""
_CLUSTER_CELLS_PER_ROW, _MOST_CLUSTER_CELLS = 32, 2**25
"""Errors by cluster work on a dense table of clusters by coefficients. Beyond the first size that
takes longer with a sparse `X` than with a dense one, and near the second it is refused."""


class LinearEstimator(Estimator[LinearFit]):
    """The base of `RobustRegressor` and `LinearClassifier`, which describe the options."""

    fit_intercept: bool
    covariance: Literal["robust", "classical"]
    l2: float
    max_steps: int
    tol: float | None

    def summary(self) -> str:
        """A table of the named coefficients, their standard errors, 95% intervals and tests."""
        return self._fitted_model().summary()

    def table(self, level: float = 0.95) -> dict[str, Any]:
        """The coefficients and their tests as a dict of columns, as in `LinearFit.table`."""
        return self._fitted_model().table(level)

    def wald_test(self, restrictions: object, value: Any = 0.0) -> WaldTest:
        """Test several coefficients together, as in `LinearFit.wald_test`.

        The name of a column of text or categories stands for all its indicators.
        """
        return self._fitted_model().wald_test(restrictions, value)

    def confidence_band(self, X: object, level: float = 0.95, *, offset: Any = None) -> np.ndarray:
        """`(n, 2)` confidence limits for each row's mean, or `(n, K, 2)` for `K` outputs.

        A classifier's are for its probabilities: of the second of two classes, or of each of more.
        A model with an absorbed column has none, since its effects have no standard errors.
        """
        band = self._fitted_model().confidence_band(self._numbers(X), level, offset=offset)
        return np.asarray(band, np.float64)

    @property
    def coef_(self) -> np.ndarray:
        """One coefficient for each column that `encode` gives, and a row for each output."""
        return np.asarray(self._fitted_model().coef, np.float64)

    @property
    def named_coef_(self) -> dict[Hashable, Any]:
        """`coef_` by name, with a list if there are several outputs.

        An indicator's name is `"column=level"`.
        """
        coefficients = np.asarray(self._fitted_model().coef, np.float64).T.tolist()
        return dict(zip(self._encoding.labels, coefficients, strict=True))

    @property
    def intercept_(self) -> float | np.ndarray:
        """The raw prediction where every encoded column is 0."""
        model = self._fitted_model()
        # It is computed in float64, so that it agrees with `coef_` on columns far from zero.
        centres, y_centre, base, coef = (
            np.asarray(array, np.float64)
            for array in (model._x_centres, model._y_centre, model._base, model.coef)
        )
        return float_or_array(y_centre + base - (centres.sum(axis=-2) * coef).sum(axis=-1))

    @property
    def effects_(self) -> dict[Hashable, dict[Hashable, Any]]:
        """For each column of over 1,000 levels, its effects by level. The average level's is 0.

        A missing value is the level None. Each effect is a list if there are several outputs.
        """
        by_name, found = self._fitted_model().effects, {}
        for column, effects in zip(self._encoding.absorbed, by_name.values(), strict=True):
            levels = (column.levels[code] for code in effects.labels.tolist())
            values = np.asarray(effects.values, np.float64).T.tolist()
            found[effects.name] = dict(zip(levels, values, strict=True))
        return found

    @property
    def n_iter_(self) -> int:
        """The number of the solver's steps."""
        return int(np.asarray(self._fitted_model().n_steps).max())

    def _apply(self, method: str, X: object, *args: Any, **kwargs: Any) -> Any:
        """Call the named method of `model_` on the raw table `X`."""
        rows = self._new_rows(X)
        model = knowing_codes(self._fitted_model(), rows.absorb)
        return getattr(model, method)(rows.X, *args, **kwargs, absorb=rows.absorb)

    def _learn_and_encode(
        self, rows: Dataset, mesh: Mesh | None, takes_sparse: bool = True, most_penalised: float = 0
    ) -> tuple[Encoding, Dataset]:
        """The encoding of the `rows` that count, and all the rows in that encoding.

        Absorbed effects would escape a penalty. So nothing is absorbed if the indicators can be
        sparse, and the table then has at most `most_penalised` columns.
        """
        table, owner = rows.X, type(self).__name__
        has_intercept = as_flag(self.fit_intercept, "fit_intercept")
        learned = Encoding.learn(
            table, rows.total_weights, self._categorical(table), keeps_order=True
        )
        encoding = learned.with_indicators(has_intercept, may_absorb=False)
        is_penalised = encoding.width <= most_penalised and _gains_by_sparsity(
            rows, encoding.width, mesh
        )
        # Effects cannot be absorbed beside a sparse table, whose indicators are as cheap.
        if not (is_penalised or is_sparse(table.source)):
            encoding = learned.with_indicators(has_intercept)
        absorb = encoding.absorbed_codes(table, owner, warns=False)
        if absorb is not None:
            _refuse_ids(absorb[rows.counts > 0], encoding)
        may_be_sparse = takes_sparse and _gains_by_sparsity(rows, encoding.width, mesh)
        encoded = encoding.encode(table, owner, warns=False, may_be_sparse=may_be_sparse)
        is_long = crosses_whole(rows.counts) and crosses_whole(encoded)
        if is_long and mesh is None and not loses_digits(encoded):
            # One transfer to the accelerator then serves the screen and every fit. Such a table
            # is not padded, so a shorter one gains more by staying here and sharing its programs.
            encoded = place_rows(encoded, None)
        encoding = encoding.with_fills(encoded, rows.counts)
        return encoding, rows._replace(X=encoding.filled(encoded), absorb=absorb)

    def _encoded(self, rows: Dataset, encoding: Encoding, is_new: bool = False) -> Dataset:
        table, owner = rows.X, type(self).__name__
        encoded = encoding.encode(table, owner, warns=is_new, may_be_sparse=True)
        require_finite(encoded, encoding, None if is_new else rows.counts)
        return rows._replace(X=encoded, absorb=encoding.absorbed_codes(table, owner, warns=is_new))

    @in_standard_modes
    def _fit_linear(
        self, rows: Dataset, encoding: Encoding, mesh: Mesh | None, **options: Any
    ) -> LinearFit:
        """`fit_linear` for encoded rows, with messages that name the encoded columns.

        `options` are those of the fit that the two estimators do not share.
        """
        names = map(encoding.label_of, encoding.absorbed)
        arguments = RowArguments(
            X=rows.X,
            y=rows.y,
            **rows.weighting,
            sigma=None,
            offset=rows.offset,
            clusters=rows.groups,
            absorb=None if rows.absorb is None else dict(zip(names, rows.absorb.T, strict=True)),
        )
        options |= self._solver_options(encoding)
        settings = Options(covariance=self.covariance, column_names=encoding.labels, **options)
        return run_fitter(
            fit_dataset if encoding.width else _fit_effects_alone, arguments, settings, mesh
        )

    def _solver_options(self, encoding: Encoding) -> dict[str, Any]:
        """The arguments that both `fit_linear` and `fit_path` take from the estimator's options."""
        # Absorbed effects hold a constant, as a category's indicators do without an intercept.
        options = {"fit_intercept": self.fit_intercept or bool(encoding.absorbed)}
        return options | {"l2": self.l2, "max_steps": self.max_steps, "tol": self.tol}


def with_clusters(rows: Dataset, clusters: object) -> Dataset:
    """`rows` with the argument `clusters` as their `groups`: `(n, 1)` or `(n, 2)` codes."""
    factors = as_clusters(clusters, ("X", rows.X), rows.counts)
    codes = None if factors is None else np.stack([way.codes for way in factors[:2]], axis=1)
    return rows._replace(groups=codes)


def float_or_array(values: Any) -> float | np.ndarray:
    """One value as a float, or those of several outputs as a float64 array."""
    return np.asarray(values, np.float64) if np.ndim(values) else float(values)


def _fit_effects_alone(dataset: Dataset, options: Options, mesh: Mesh | None) -> CheckedFit:
    """`fit_dataset` for a table that is only the `PLACEHOLDER`, which is no fault of the user's."""
    checked = fit_dataset(dataset, options, mesh)
    return CheckedFit(checked.fit, [text for text in checked.warnings if PLACEHOLDER not in text])


def _gains_by_sparsity(rows: Dataset, n_columns: int, mesh: Mesh | None) -> bool:
    """Whether a fit of `rows`, once they are encoded, is better off with sparse indicators."""
    # An accelerator is quick on a dense table, and sums a sparse one in an order that varies.
    if mesh is not None or has_accelerator():
        return False
    if rows.groups is None:
        return True
    n_clusters = min((rows.groups.max(axis=0) + 1.0).prod(), rows.n_rows)
    return n_clusters * n_columns <= min(_CLUSTER_CELLS_PER_ROW * rows.n_rows, _MOST_CLUSTER_CELLS)


def _refuse_ids(codes: np.ndarray, encoding: Encoding) -> None:
    """Refuse an absorbed column, given the `(n, m)` codes of all, if it only tells rows apart."""
    for column, of_column in zip(encoding.absorbed, codes.T, strict=True):
        n_singletons = np.count_nonzero(np.bincount(of_column) == 1)
        if n_singletons > _MOST_SINGLETONS * len(codes):
            raise ValueError(
                f"Column {column.name!r} of X has {len(column.levels)} levels in {len(codes)} "
                f"rows, so it looks like an id. Its effects would fit {n_singletons} rows exactly, "
                "which would then say nothing about the other columns. Drop it, convert it if it "
                "holds numbers or dates as text, or merge its rare levels."
            )


def require_finite(X: Any, encoding: Encoding, counts: np.ndarray | None) -> None:
    """Refuse an infinity in an encoded table, and name its column. Rows of count 0 are skipped."""
    if is_sparse(X):
        rows = entry_rows(X)
        is_bad = ~np.isfinite(X.data) & (True if counts is None else counts[rows] > 0)
    elif holds_everywhere(X, FINITE):
        return
    else:
        is_bad = ~array_module(X).isfinite(X) & (True if counts is None else counts[:, None] > 0)
    if is_bad.any():
        place = first_place(is_bad)
        row, column = (rows[place[0]], X.indices[place[0]]) if is_sparse(X) else place
        raise ValueError(
            f"Column {encoding.labels[column]!r} of X is {X[row, column]} in row {row}, which "
            "this linear model cannot use. Replace it, drop the row, or use BoostingRegressor."
        )
