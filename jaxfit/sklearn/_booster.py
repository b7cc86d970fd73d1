"""What the two boosting estimators share: their options, and the call of `fit_boosting`."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from jaxfit._boosting import automatic
from jaxfit._boosting.fit import fit_boosting
from jaxfit._boosting.keywords import refuse_peers_keywords
from jaxfit._boosting.metrics import metric_of_some
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.options import RANGES
from jaxfit._boosting.pilots import Pilots
from jaxfit._data.arrays import as_flag, as_scalar, as_size
from jaxfit._data.bins import as_categorical
from jaxfit._data.dataset import Dataset
from jaxfit.losses import Loss
from jaxfit.sklearn._base import Estimator, HeldOutArguments, place_of
from jaxfit.sklearn._encoding import Encoding
from jaxfit.sklearn._folds import fold_shares

_AS_THEY_ARE = (
    *("max_depth", "max_leaves", "line_search", "min_leaf_weight", "l2", "max_bins"),
    *("subsample", "colsample", "patience", "progress"),
)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class BoostingEstimator(Estimator[Ensemble]):
    n_trees: int | None = None
    learning_rate: float | None = None
    max_depth: int | None = None
    max_leaves: int | None = None
    line_search: Literal["leaf", "tree"] = "leaf"
    min_leaf_weight: float | None = None
    l2: float | None = None
    max_bins: int = 256
    categorical: Any = ()
    monotone: Any = None
    interactions: Any = None
    subsample: float = 1.0
    colsample: float = 1.0
    metric: Any = None
    patience: int | None = None
    validation_fraction: float = 0.1
    warm_start: bool = False
    random_state: Any = None
    progress: bool | None = None
    if TYPE_CHECKING:
        learning_rate_: float = dataclasses.field(init=False)

    @property
    def feature_importances_(self) -> np.ndarray:
        """`(p,)` shares of the splits' total gain."""
        return np.asarray(self._fitted_model().feature_importances, np.float64)

    @property
    def named_importances_(self) -> dict[Any, float]:
        """`feature_importances_` by name, largest first."""
        shares = self.feature_importances_.tolist()
        return dict(sorted(zip(self._encoding.labels, shares, strict=True), key=lambda p: -p[1]))

    @property
    def n_iter_(self) -> int:
        """The number of rounds that were kept."""
        return int(self._fitted_model().n_trees)

    @property
    def train_score_(self) -> np.ndarray:
        """`(n_iter_,)`, minus the mean training loss after each round, so higher is better."""
        return -np.asarray(self._fitted_model().train_loss, np.float64)[: self.n_iter_]

    @property
    def validation_score_(self) -> np.ndarray:
        """The same for the validation rows, and empty without any."""
        history = self._fitted_model().validation_loss
        return -np.asarray([] if history is None else history, np.float64)[: self.n_iter_]

    def set_params(self, **params: Any) -> Self:
        refuse_peers_keywords(params, self.get_params(), type(self).__name__, is_estimator=True)
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @property
    def _continues(self) -> bool:
        return as_flag(self.warm_start, "warm_start") and hasattr(self, "model_")

    def _validation_rows(
        self, candidates: np.ndarray, given: HeldOutArguments | None, units: Any
    ) -> np.ndarray:
        """`(n,)` flags for the rows that `validation_fraction` holds out, in whole `units`."""
        if given or self.patience is None:
            return np.zeros(len(candidates), bool)
        if units is None:
            return self._draw(candidates, "validation_fraction")
        index = np.unique(units, return_inverse=True)[1]
        drawn = self._draw(np.bincount(index, candidates) > 0, "validation_fraction", "queries")
        return drawn[index] & candidates

    def _encoding_of(self, rows: Dataset) -> Encoding:
        if self._continues:
            return self._encoding
        return Encoding.learn(rows.X, rows.total_weights, self._categorical(rows.X))

    def _boost(
        self,
        rows: Dataset,
        held: Dataset | None,
        loss: Any,
        encoding: Encoding,
        **options: Any,
    ) -> tuple[Ensemble, float]:
        """The model, and its learning rate."""
        options |= {name: getattr(self, name) for name in _AS_THEY_ARE}
        options |= self._constraints(encoding)
        options |= {"key": self._key(), "init": self.model_ if self._continues else None}
        # A loss whose rows interact takes no frequency, and may take no weights.
        takes_frequency = isinstance(loss, Loss) and not (loss.is_users or loss.rows_interact)
        is_counted = takes_frequency or rows.counts.max() > 1
        options |= rows.weighting if is_counted else {"sample_weight": _uneven(rows)}
        if held is not None:
            options["validation"] = held.X, held.y, _uneven(held), held.offset
            options["metric"] = self.metric
        elif self.metric is not None and self.n_trees is not None:
            raise ValueError("With n_trees, metric has nothing to choose. Set patience as well.")
        pilots = Pilots(
            lambda n_folds: fold_shares(rows, loss, self._generator(), n_folds),
            chooses_rounds=self.n_trees is None and automatic.can_pilot(rows.counts.sum()),
            chooses_rate=self.learning_rate is None,
            metric=self.metric and (lambda *own: metric_of_some(self.metric, rows.y, *own)),
        )
        options |= self._rounds(pilots.chooses_rounds, held is not None)
        model = fit_boosting(rows.X, rows.y, loss, offset=rows.offset, **options, _run=pilots)
        return model._replace(_column_names=encoding.labels), pilots.learning_rate

    def _rounds(self, are_chosen: bool, validates: bool) -> dict[str, Any]:
        """The options that pilots could choose. If they will, these are the limits."""
        rate, n_done = self.learning_rate, self.n_iter_ if self._continues else 0
        if rate is not None:
            rate = float(as_scalar(rate, "learning_rate", RANGES["learning_rate"]))
        options: dict[str, Any] = {} if rate is None else {"learning_rate": self.learning_rate}
        if are_chosen:
            options["n_trees"] = automatic.most_rounds(rate)
            if self.max_depth is None and self.max_leaves is None:
                options["max_depth"] = automatic.LAST_DEPTH
            if validates:
                options["n_trees"] *= automatic.PATIENT_ROOM
                options["patience"] = automatic.PATIENCE if self.patience is None else self.patience
        elif self.n_trees is not None:
            options["n_trees"] = as_size(self.n_trees, "n_trees", 0) - n_done
            if options["n_trees"] < 0:
                raise ValueError(
                    f"With warm_start, n_trees counts the {n_done} rounds so far, so it cannot be "
                    f"{self.n_trees}."
                )
            if rate is None and self._continues:
                options["learning_rate"] = self.learning_rate_
        return options

    def _constraints(self, encoding: Encoding) -> dict[str, Any]:
        """With positions in place of labels."""
        monotone, groups = self.monotone, self.interactions
        names = [column.name for column in encoding.columns]
        if hasattr(monotone, "items"):
            monotone = [0] * len(names)
            for column, sign in self.monotone.items():
                (place,) = as_categorical([place_of(column, names, "monotone")], len(monotone))
                if sign and place in encoding.categorical:
                    raise ValueError(f"monotone must be 0 for {column!r}, which holds categories.")
                monotone[place] = sign
        if _is_list(groups) and all(map(_is_list, groups)):
            groups = [[place_of(own, names, "interactions") for own in group] for group in groups]
        return {"categorical": encoding.categorical, "monotone": monotone, "interactions": groups}


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _uneven(rows: Dataset) -> np.ndarray | None:
    return None if ((total := rows.total_weights) == 1).all() else total
