"""Answering a keyword of LightGBM, XGBoost, CatBoost or scikit-learn with jaxfit's own."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Each key is the name in `fit_boosting`, and then that in the estimators if it differs. Its value
# lists the other libraries' names.
_OURS = {
    "n_trees": "n_estimators num_boost_round num_iterations num_round iterations max_iter",
    "learning_rate": "eta shrinkage_rate",
    "max_depth": "depth",
    "max_leaves": "num_leaves max_leaf_nodes grow_policy",
    "min_leaf_weight": "min_child_samples min_data_in_leaf min_child_weight min_samples_leaf",
    "l2": "reg_lambda lambda_l2 l2_leaf_reg l2_regularization",
    "max_bins": "max_bin border_count",
    "subsample": "bagging_fraction",
    "colsample": "colsample_bytree colsample_bylevel feature_fraction rsm max_features",
    "loss": "objective loss_function",
    "metric": "eval_metric feval scoring",
    "patience": "early_stopping_rounds od_wait n_iter_no_change early_stopping",
    "monotone": "monotone_constraints monotonic_cst",
    "interactions": "interaction_constraints interaction_cst",
    "categorical": "categorical_feature categorical_features cat_features enable_categorical",
    "offset": "init_score base_margin baseline",
    "progress": "verbose verbosity silent",
    "callback": "callbacks",
    "validation X_val": "eval_set evals valid_sets",
    "validation sample_weight_val": "eval_sample_weight sample_weight_eval_set",
    "init warm_start": "init_model xgb_model",
    "key random_state": "seed random_seed",
    "class_weight": "scale_pos_weight is_unbalance class_weights auto_class_weights",
    "loss quantile": "alpha quantile_alpha",
    "loss power": "tweedie_variance_power",
}
_OTHER_WAYS = {
    "group qid group_id": "Pass y=(relevance, query) with loss=losses.Ranking().",
    "n_jobs nthread num_threads thread_count": "It uses the threads that JAX has.",
    "device tree_method task_type": "It runs on JAX's default device, or on mesh=.",
    "linear_tree": "Leaves are constants, but the config's linear_start fits a line first.",
    "reg_alpha lambda_l1 gamma min_split_gain": "Use l2= or min_leaf_weight= to hold trees back.",
}


def refuse_peers_keywords(
    keywords: Iterable[str], accepted: Collection[str], owner: str, is_estimator: bool
) -> None:
    """Raise for the first of the `keywords` that is another library's, and not `accepted`."""
    for name in (name for name in keywords if name not in accepted):
        cures = [cure for theirs, cure in _OTHER_WAYS.items() if name in theirs.split()]
        for spellings, theirs in _OURS.items():
            *others, ours = spellings.split()[:: 1 if is_estimator else -1]
            if name in (*theirs.split(), *others, ours):
                cures.append(f"jaxfit's is {ours}={_place(ours, accepted)}.")
        if cures:
            raise TypeError(f"{owner} has no option {name}. {cures[0]}")


def _place(ours: str, accepted: Collection[str]) -> str:
    """Where to pass the option `ours`, as the end of a sentence, unless it is `accepted` here."""
    rest = " with y_val=" if ours == "X_val" else ""
    if ours in accepted:
        return rest
    is_for_fit = ours in ("X_val", "sample_weight_val", "offset", "callback")
    return f"{rest}, in fit" if is_for_fit else ", in the constructor of an estimator that has it"


def naming_our_keywords(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`function`, or an estimator's method, with a helpful error for a peer's keyword."""
    accepted = inspect.signature(function).parameters

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        is_estimator = bool(args) and hasattr(args[0], "get_params")
        owner = function.__qualname__.removesuffix(".__init__")
        refuse_peers_keywords(kwargs, accepted, owner, is_estimator=is_estimator)
        return function(*args, **kwargs)

    return call
