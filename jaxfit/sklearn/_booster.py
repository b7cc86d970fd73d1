"""What the two boosting estimators share: their options, and the fit of an encoded table."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxfit._auto.folds import Folding, generator_of
from jaxfit._auto.tuning import fit_tuned
from jaxfit._boosting.arguments import Arguments, as_seed
from jaxfit._boosting.config import BoostingConfig, as_config, seed_of
from jaxfit._boosting.driver import FitInterrupted, Watchers, interrupted_with
from jaxfit._boosting.fit import fit_as_given
from jaxfit._boosting.keywords import refuse_peers_keywords
from jaxfit._boosting.model import Ensemble
from jaxfit._data.arrays import as_flag
from jaxfit._data.bins import as_categorical
from jaxfit._data.dataset import Dataset
from jaxfit._data.frames import Table
from jaxfit._model import on_device
from jaxfit.losses import Loss
from jaxfit.sklearn._base import Estimator, HeldOut, HeldOutArguments, as_estimator_table, place_of
from jaxfit.sklearn._encoding import Encoding

_CONFIG_FIELDS = (
    *("n_trees", "learning_rate", "max_depth", "max_leaves", "line_search", "min_leaf_weight"),
    *("l2", "max_bins", "subsample", "colsample", "patience"),
)
"""The options that go into the config as they are."""


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class BoostingEstimator(Estimator[Ensemble]):
    """The options are described in `BoostingRegressor`."""

    config: BoostingConfig | None = None
    n_trees: int | None = None
    learning_rate: float | None = None
    max_depth: int | None = None
    max_leaves: int | None = None
    line_search: Literal["leaf", "tree"] | None = None
    min_leaf_weight: float | None = None
    l2: float | None = None
    max_bins: int | None = None
    categorical: Any = ()
    monotone: Any = None
    interactions: Any = None
    subsample: float | None = None
    colsample: float | None = None
    metric: Any = None
    cv: Any = None
    patience: int | None = None
    validation_fraction: float = 0.1
    warm_start: bool = False
    random_state: Any = None
    progress: bool | None = None
    if TYPE_CHECKING:
        learning_rate_: float = dataclasses.field(init=False)

    @property
    def config_(self) -> BoostingConfig | None:
        """The config that was fitted, with tuning's choices. A refit with it gives this model.

        After a warm start it describes only the rounds that were added.
        """
        return self._fitted_model().config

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
        # A search over the config's fields spells them as scikit-learn does, like `config__l2`.
        nested = [name for name in params if name.startswith("config__")]
        if fields := {name.removeprefix("config__"): params.pop(name) for name in nested}:
            params["config"] = as_config(params.get("config", self.config), fields, BoostingConfig)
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
        self,
        rows: Dataset,
        folding: Folding,
        candidates: np.ndarray,
        arguments: HeldOutArguments | None,
        encoding: Encoding,
    ) -> HeldOut | None:
        """The user's validation rows, or those of the flagged `candidates` that `patience` needs.

        The user's rejoin the fit if they are the latest, which say most about the rows to come.
        """
        if arguments is None:
            if self._base_config.patience is None:
                return None
            return self._hold_out(rows, folding, candidates, "validation_fraction")
        given = self._read_held_out(arguments, rows, encoding)
        are_later = (
            _are_later(given.X[:, place], rows.X[rows.counts > 0, place])
            for place in self._date_places(rows, encoding, folding)
        )
        return HeldOut(rows=given, split=None, rejoins=any(are_later))

    def _encoding_of(self, rows: Dataset, validation: HeldOutArguments | None) -> Encoding:
        """Codes for the levels of all rows that may be fitted. Trees take others for missing."""
        owner = type(self).__name__
        if self._continues:
            encoding = self._encoding.with_new_levels(rows.X, rows.total_weights, owner)
        else:
            encoding = Encoding.learn(rows.X, rows.total_weights, self._categorical(rows.X))
        if validation is not None:
            # Later rows may join the final fit. Any others add only their spellings.
            may_join = bool(self._date_places(rows, encoding, Folding(self.cv)))
            # A fault is reported later, with the name of its argument.
            with contextlib.suppress(TypeError, ValueError):
                table = as_estimator_table(validation.X, self)
                encoding = encoding.with_new_levels(table, np.full(len(table), may_join), owner)
        return encoding

    def _generator(self) -> np.random.RandomState:
        # Rows are drawn by the fit's own seed, which `config_` records.
        return generator_of(as_seed(self._key(), self._base_config, None))

    def _categorical(self, table: Table) -> tuple[int, ...]:
        named = super()._categorical(table)
        return named or as_categorical(self._base_config.categorical, len(table.names))

    @property
    def _base_config(self) -> BoostingConfig:
        """`config`, overridden by each option that is not None."""
        options = {name: getattr(self, name) for name in _CONFIG_FIELDS}
        changes = {name: value for name, value in options.items() if value is not None}
        return as_config(self.config, changes, type(self))

    def _keep(self, model: Ensemble, encoding: Encoding, **attributes: object) -> Self:
        """Become the estimator of this `model`, with any other fitted `attributes`."""
        self.model_, self._encoding = model._replace(_column_names=encoding.labels), encoding
        self.learning_rate_ = learning_rate_of(model)
        for name, value in attributes.items():
            setattr(self, name, value)
        return self

    @contextlib.contextmanager
    def _kept_if_interrupted(
        self, encoding: Encoding, checkpoint: object, **attributes: object
    ) -> Iterator[None]:
        """A block in which Ctrl-C leaves the estimator fitted with the trees so far."""
        try:
            yield
        except FitInterrupted as stop:
            # A warm start must begin from the same model again, to resume from its checkpoint.
            estimator = copy.copy(self) if self.warm_start and checkpoint is not None else self
            stop.estimator = estimator._keep(stop.model, encoding, **attributes)
            raise

    def _boost(
        self,
        rows: Dataset,
        validation: HeldOut | None,
        loss: Any,
        encoding: Encoding,
        folding: Folding,
        *,
        callback: Callable[[Ensemble], object] | None,
        checkpoint: object,
        mesh: Mesh | None,
    ) -> Ensemble:
        """The final model of the encoded `rows`."""
        config, is_tuned = self._config_for(encoding), self.config is None
        if validation is None and self.metric is not None and is_tuned and self.n_trees is not None:
            raise ValueError("With n_trees, metric has nothing to choose. Set patience as well.")
        watchers = Watchers(callback, self.progress, checkpoint, checkpoint_holds_model=False)
        fit = functools.partial(self._fit_once, loss=loss, encoding=encoding, mesh=mesh)
        tuning = folding if is_tuned else None
        if validation is None:
            return fit(rows, config, watchers, tuning)
        held, split, rejoins = validation
        if not rejoins:
            model = fit(rows, config, watchers, tuning, held)
            # Rows that came apart chose only the number of rounds, so a refit need not have them.
            kept = self._as_kept(model)._replace(seed=None)
            return model._replace(_config=kept) if split is None else model
        earlier = rows if split is None else rows.without(~split.fitted)
        rows = _joined(rows, held) if split is None else rows
        if is_tuned and config.n_trees is None and config.patience is None:
            # One period's drift can stop a fit far too soon. Several folds from the end do better.
            return fit(rows, config, watchers, self._folding(rows, encoding))
        judged = fit(earlier, config, watchers._replace(checkpoint=None), tuning, held)
        with interrupted_with(judged):
            model = fit(rows, self._as_kept(judged), watchers._replace(callback=None))
        scores = judged.validation_loss, judged.validation_metric
        losses, metrics = on_device(
            jax.tree.map(lambda history: np.asarray(history)[: len(model.train_loss)], scores)
        )
        return model._replace(validation_loss=losses, validation_metric=metrics)

    def _fit_once(
        self,
        rows: Dataset,
        config: BoostingConfig,
        watchers: Watchers,
        tuning: Folding | None = None,
        held: Dataset | None = None,
        *,
        loss: Any,
        encoding: Encoding,
        mesh: Mesh | None,
    ) -> Ensemble:
        """One fit, which is tuned on the folds of `tuning`, and validated on `held`, if given."""
        # A loss whose rows interact takes no frequency, and may take no weights.
        takes_frequency = isinstance(loss, Loss) and not (loss.is_users or loss.rows_interact)
        is_counted = takes_frequency or rows.counts.max() > 1
        arguments = Arguments(
            X=rows.X,
            y=rows.y,
            loss=loss,
            config=config,
            sample_weight=rows.sample_weight if is_counted else _uneven(rows),
            frequency=rows.frequency if is_counted else None,
            offset=rows.offset,
            groups=rows.groups,
            validation=held and (held.X, held.y, _uneven(held), held.offset),
            metric=self.metric,
            init=self.model_ if self._continues else None,
            key=self._key(),
            checkpoint=watchers.checkpoint,
            mesh=mesh,
        )
        if tuning is None:
            model = fit_as_given(arguments, watchers.checked())
        else:
            model = fit_tuned(arguments, tuning, watchers.checked())
        return model._replace(_column_names=encoding.labels)

    def _as_kept(self, model: Ensemble) -> BoostingConfig:
        """The config of `model`, with the rounds that it kept in place of any `patience`."""
        assert model._config is not None
        n_trees = int(model.n_trees) - (self.n_iter_ if self._continues else 0)
        return model._config._replace(n_trees=n_trees, patience=None, seed=seed_of(model._seed))

    def _config_for(self, encoding: Encoding) -> BoostingConfig:
        """The config of the next fit of a table with this `encoding`."""
        constraints = self._constraints(encoding).items()
        config = self._base_config.replace(**{k: v for k, v in constraints if v is not None})
        if not self._continues or config.n_trees is None:
            return config
        if config.n_trees < self.n_iter_:
            raise ValueError(
                f"With warm_start, n_trees counts the {self.n_iter_} rounds so far, so it cannot "
                f"be {config.n_trees}."
            )
        rate = self.learning_rate_ if config.learning_rate is None else config.learning_rate
        return config.replace(n_trees=config.n_trees - self.n_iter_, learning_rate=rate)

    def _constraints(self, encoding: Encoding) -> dict[str, Any]:
        """The options that name columns, with positions in place of labels."""
        monotone, groups = self.monotone, self.interactions
        names = [column.name for column in encoding.columns]

        def by_position(signs: Any) -> Any:
            if not hasattr(signs, "items"):
                return signs
            listed = [0] * len(names)
            for column, sign in signs.items():
                (place,) = as_categorical([place_of(column, names, "monotone")], len(names))
                if sign and place in encoding.categorical:
                    raise ValueError(f"monotone must be 0 for {column!r}, which holds categories.")
                listed[place] = sign
            return listed

        is_list = isinstance(monotone, list | tuple)
        monotone = list(map(by_position, monotone)) if is_list else by_position(monotone)
        if _is_list(groups) and all(map(_is_list, groups)):
            groups = [[place_of(name, names, "interactions") for name in group] for group in groups]
        return {"categorical": encoding.categorical, "monotone": monotone, "interactions": groups}


def learning_rate_of(model: Ensemble) -> float:
    """The largest rate of the last fit, as the shortest float that rounds to it."""
    assert model._config is not None
    return float(str(np.asarray(model._config.learning_rate).max()))


def _are_later(dates: np.ndarray, others: np.ndarray) -> bool:
    """Whether the `dates` begin where the `others` end or afterwards. NaN is a missing date."""
    end = np.fmax.reduce(others)
    return bool(np.fmin.reduce(dates) >= end and np.fmax.reduce(dates) > end)


def _joined(rows: Dataset, later: Dataset) -> Dataset:
    """The dense `rows` and then the `later` ones, which get the mean weight if they have none."""
    weights = later.relative_weights
    if later.sample_weight is None:
        weights = weights * np.average(rows.relative_weights, weights=rows.counts)
    parts = (
        rows._replace(sample_weight=rows.relative_weights, frequency=rows.counts),
        later._replace(sample_weight=weights, frequency=later.counts),
    )
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts).on_host()


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _uneven(rows: Dataset) -> np.ndarray | None:
    """The rows' total weights, or None if all are 1."""
    total = rows.total_weights
    return None if (total == 1).all() else total
