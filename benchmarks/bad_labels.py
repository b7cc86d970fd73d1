"""The error of each library's robust booster, against the share of the labels that are bad."""

import argparse

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.datasets import make_friedman1

import jaxfit
from benchmarks.accuracy import LIBRARIES
from benchmarks.tables import Table

SHARES = 0, 0.05, 0.1, 0.15, 0.2, 0.3
N_ROWS, SHIFT = 2000, 1e4


def errors(share: float, seed: int) -> list[float]:
    """The RMSE against the truth on new rows: of `fit_boosting`, and then of each library."""
    rng = np.random.default_rng(seed)
    X, truth = make_friedman1(2 * N_ROWS, 5, random_state=seed)
    X, X_new = pd.DataFrame(X[:N_ROWS]), pd.DataFrame(X[N_ROWS:])
    y = truth[:N_ROWS] + rng.normal(size=N_ROWS) + SHIFT * (rng.random(N_ROWS) < share)
    table, delta = Table("Friedman", X, y, False), float(stats.median_abs_deviation(y))

    def rmse(model) -> float:
        return float(np.mean((np.asarray(model.predict(X_new)) - truth[N_ROWS:]) ** 2) ** 0.5)

    by_library = [
        min(rmse(model.fit(X, y)) for model in library(table, delta))
        for library in LIBRARIES.values()
    ]
    return [rmse(jaxfit.fit_boosting(X, y)), *by_library]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bad_labels", description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="the worst of this many tables counts")
    n_seeds = parser.parse_args().seeds
    names = "`fit_boosting`", '`BoostingRegressor("huber")`', *list(LIBRARIES)[1:]
    print(f"| Bad labels | {' | '.join(names)} |\n|{'--:|' * (len(names) + 1)}")
    for share in SHARES:
        worst = np.max([errors(share, seed) for seed in range(n_seeds)], axis=0)
        print(f"| {share:.0%} | {' | '.join(f'{error:.3g}' for error in worst)} |", flush=True)


if __name__ == "__main__":
    main()
