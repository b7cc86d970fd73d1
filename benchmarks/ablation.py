"""What each automatic rule of the boosters is worth: the held-out error without it."""

import argparse
import contextlib
from typing import Any
from unittest import mock

import jax
import numpy as np
from jaxfit._boosting.automatic import penalty, variations
from scipy import stats

from benchmarks import accuracy, tables
from jaxfit._boosting import automatic
from jaxfit.sklearn import BoostingClassifier, BoostingRegressor

AMOUNTS = "Credit", "Boston", "car_prices", "Sacramento", "concrete", "Remifentanil", "Computers"
CLASSES = "OJ", "cells", "hpc_data", "credit_data", "mlc_churn"


def _without_variation(name: str) -> dict[str, Any]:
    return {"variations": lambda fit: [own for own in variations(fit) if name not in own[0]]}


def _only_style(index: int, styles: Any = automatic.styles) -> dict[str, Any]:
    return {"styles": lambda fit: [styles(fit)[index]]}


def _never_stopping(*given: Any) -> Any:
    return penalty(*given)._replace(stops_within_error=None)


CHOSEN = {
    "Symmetric trees": _only_style(-1),
    "Free trees": _only_style(0),
    "Few cuts": {"_FEWEST_CUTS": 256},
    "Shallow first trees": {"_FIRST_DEPTH": automatic.LAST_DEPTH},
    "Light leaves": {"_LIGHT_LEAVES": {True: 20, False: 20}},
    "A low rate": {"learning_rate": lambda *_: 0.1},
    "A pilot with all cuts": _without_variation("kept_cuts"),
    "A pilot that is wary of levels": _without_variation("gain_factors"),
}
"""What the estimators add to `fit_boosting`."""
PLAIN = {
    "Random factors on the gains": {"_GAIN_JITTER": 0.0},
    "Those, and stopping within a standard error": {"penalty": _never_stopping},
}
"""The rules of `fit_boosting` for classes."""


def errors(names: tuple[str, ...], n_splits: int, changes: dict, **options: Any) -> np.ndarray:
    def library(table: tables.Table, _: None) -> list[Any]:
        return [(BoostingClassifier if table.has_classes else BoostingRegressor)(**options)]

    with mock.patch.multiple(automatic, **changes) if changes else contextlib.nullcontext():
        return np.array(
            [accuracy.measure(library, tables.load(n), False, n_splits)[0] for n in names]
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("--splits", type=int, default=2, help="the most splits of a table")
    n_splits = parser.parse_args().splits
    print("| Without | Error, geometric mean | The most that it rises |\n|---|--:|--:|")
    for rules, names, options in (
        (CHOSEN, AMOUNTS + CLASSES, {}),
        (PLAIN, CLASSES, {"n_trees": 100}),
    ):
        whole = errors(names, n_splits, {}, **options)
        for rule, changes in rules.items():
            if rules is PLAIN:
                # These rules are compiled in.
                jax.clear_caches()
            ratios = errors(names, n_splits, changes, **options) / whole
            worst = f"{ratios.max():.3f} on {names[ratios.argmax()]}"
            print(f"| {rule} | {stats.gmean(ratios):.3f} | {worst} |", flush=True)


if __name__ == "__main__":
    main()
