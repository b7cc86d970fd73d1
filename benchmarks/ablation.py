"""What each rule of the booster is worth: the held-out error without it, over that with it.

The error bar is the standard error of the mean over tables.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold

import jaxfit
from benchmarks import tables
from benchmarks.tables import Table
from jaxfit import losses

MAX_ROWS = 4000
Fields = dict[str, Any]


class Study(NamedTuple):
    """One way to fit, and the rules that act in it, each with the fields that turn it off."""

    name: str
    loss: Callable[[Table], losses.Loss | None]
    """The loss for a table, or None to leave the table out."""
    rules: dict[str, Fields]
    is_tuned: bool = False
    has_bad_labels: bool = False


def _for_classes(table: Table) -> losses.Loss | None:
    if not table.has_classes:
        return None
    return losses.Logistic() if table.y.max() == 1 else losses.Softmax(table.y.max() + 1)


def _for_amounts(loss: losses.Loss) -> Callable[[Table], losses.Loss | None]:
    return lambda table: None if table.has_classes else loss


def _for_non_negative(table: Table) -> losses.Loss | None:
    return None if table.has_classes or table.y.min() < 0 else losses.Poisson()


def _for_positive(table: Table) -> losses.Loss | None:
    return None if table.has_classes or table.y.min() <= 0 else losses.Distribution("gamma")


def _for_any(table: Table) -> losses.Loss:
    return _for_classes(table) or losses.Squared()


def _off(*names: str) -> dict[str, Fields]:
    flags = "newton_weights", "noise_scaling", "balance_precision", "retry_stalled_trees"
    return {f"`{name}`": {name: False if name in flags else 0} for name in names}


NO_L2 = {"`l2`": {"l2": 0, "l2_unit": "rows"}}
STUDIES = [
    Study(
        "Tuned",
        _for_any,
        {
            "`linear_start`": {"linear_start": False},
            "`blend`": {"blend": False},
            "`oblivious` trees": {"oblivious": False},
            "Depthwise trees": {"oblivious": True},
            "`cuts_per_tree`": {"cuts_per_tree": 256},
            "`first_depth`": {"first_depth": 7},
            "Leaves of 3 or 8 rows": {"min_leaf_weight": 20, "min_leaf_unit": "rows"},
            "A rate below 0.1": {"learning_rate": 0.1},
        },
        is_tuned=True,
    ),
    Study(
        "Tuned Huber, bad labels",
        _for_amounts(losses.Huber()),
        _off("leaf_guard"),
        is_tuned=True,
        has_bad_labels=True,
    ),
    Study(
        "Classes",
        _for_classes,
        NO_L2 | _off("standard_errors", "gain_jitter", "newton_weights", "total_correction"),
    ),
    Study(
        "Huber",
        _for_amounts(losses.Huber()),
        NO_L2 | _off("scale_widening", "leaf_guard", "retry_stalled_trees"),
    ),
    Study(
        "Huber, bad labels",
        _for_amounts(losses.Huber()),
        _off("scale_widening", "leaf_guard"),
        has_bad_labels=True,
    ),
    Study("Squared", _for_amounts(losses.Squared()), NO_L2),
    Study("Poisson", _for_non_negative, _off("noise_scaling")),
    Study("The 0.9 quantile", _for_amounts(losses.Quantile(0.9)), _off("kink_width")),
    Study("Normal", _for_amounts(losses.Normal()), _off("balance_precision")),
    Study("Gamma of two outputs", _for_positive, _off("side_damping", "gain_jitter")),
]


def held_out_error(study: Study, table: Table, fields: Fields, n_splits: int) -> float:
    """The log loss, the pinball loss, the MAE beside bad labels, or else the RMSE.

    For a density it is the inverse of the rows' geometric mean, which is positive.
    """
    X, loss, errors = table.numbers(), study.loss(table), []
    categorical = [table.X.columns.get_loc(name) for name in table.categorical]
    splitter = (StratifiedKFold if table.has_classes else KFold)(4)
    for fitted, held in list(splitter.split(X, table.y))[:n_splits]:
        y, truth = table.y[fitted], table.y[held]
        if study.has_bad_labels:
            y = tables.corrupted(y)
        config = jaxfit.BoostingConfig(categorical=categorical, **fields)
        if study.is_tuned:
            config = jaxfit.tune_boosting(X[fitted], y, loss, config=config)
        model = jaxfit.fit_boosting(X[fitted], y, loss, config=config)
        if loss.outputs_interact:
            errors.append(np.exp(np.mean(loss(model.predict_raw(X[held]), truth))))
            continue
        if table.has_classes or loss.is_kinked:
            errors.append(np.mean(loss(model.predict_raw(X[held]), truth)))
            continue
        residuals = np.asarray(loss.point_prediction(model.predict(X[held]))) - truth
        errors.append(
            np.abs(residuals).mean() if study.has_bad_labels else np.mean(residuals**2) ** 0.5
        )
    return float(np.mean(errors))


def report(study: Study, every_table: list[Table], n_splits: int) -> None:
    chosen = [table for table in every_table if study.loss(table) is not None]
    variants = [{}, *study.rules.values()]
    errors = np.log([[held_out_error(study, t, v, n_splits) for v in variants] for t in chosen])
    for rule, changes in zip(study.rules, (errors[:, 1:] - errors[:, :1]).T, strict=True):
        mean, error = np.exp(changes.mean()), changes.std(ddof=1) / len(changes) ** 0.5
        worst = f"{np.exp(changes.max()):.3f} on {chosen[changes.argmax()].name}"
        print(f"| {study.name} | {rule} | {mean:.3f} | {mean * error:.3f} | {worst} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("--splits", type=int, default=2, help="the splits of a table, up to 4")
    parser.add_argument("--tables", nargs="+", choices=tables.ABLATION, metavar="NAME")
    parser.add_argument("--fits", nargs="+", choices=[study.name for study in STUDIES])
    options = parser.parse_args()
    every_table = [tables.load(name, MAX_ROWS) for name in options.tables or tables.ABLATION]
    print("| Fit | Without | Error | Standard error | The most that it rises |")
    print("|---|---|--:|--:|--:|")
    for study in STUDIES:
        if options.fits is None or study.name in options.fits:
            report(study, every_table, options.splits)


if __name__ == "__main__":
    main()
