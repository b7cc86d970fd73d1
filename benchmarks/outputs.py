"""Losses of several outputs: the time to the peers' best held-out loss, and likelihoods.

The `likelihood` rows need the `bench-likelihoods` extra.
"""

import argparse
import functools
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from sklearn.datasets import make_classification

from benchmarks import peers, tables
from benchmarks.tasks import load, numbers, split
from benchmarks.timing import in_new_process, race, seconds, verdict
from jaxfit import fit_boosting, losses

PEER_ROUNDS, OUR_ROUNDS, OUR_DEPTH = 300, 1500, 8


class Problem(NamedTuple):
    title: str
    loss: losses.Loss
    X: np.ndarray
    X_new: np.ndarray
    y: np.ndarray
    y_new: np.ndarray


def _classes(title: str, X: np.ndarray, y: np.ndarray) -> Problem:
    title = f"{title}: {y.max() + 1} classes, {3 * len(y) // 4:,} rows"
    return Problem(title, losses.Softmax(y.max() + 1), *split(X.astype(np.float32), y))


def _real_classes(name: str) -> Problem:
    table = tables.load(name)
    return _classes(name, table.numbers(), table.y)


def _made_classes(n_rows: int, n_classes: int) -> Problem:
    X, y = make_classification(
        n_rows * 4 // 3 + 1, 28, n_informative=12, n_classes=n_classes, random_state=0
    )
    return _classes("Synthetic", X, y)


def _labels() -> Problem:
    genres = ["Action", "Animation", "Comedy", "Drama", "Documentary", "Romance", "Short"]
    frame = load("ggplot2movies", "movies", genres)
    X = numbers(frame.drop(columns=[*genres, "rownames", "title"]))
    return Problem("Films: 7 labels", losses.Logistic(), *split(X, frame[genres].to_numpy()))


def _targets() -> Problem:
    targets = ["temp", "dewp", "humid", "pressure"]
    frame = load("nycflights13", "weather", targets)
    X, Y = numbers(frame.drop(columns=[*targets, "rownames", "year", "time_hour"])), frame[targets]
    Y = ((Y - Y.mean()) / Y.std()).to_numpy()
    return Problem("Weather: 4 targets", losses.Squared(), *split(X, Y))


def _peer_fit(name: str, problem: Problem, rate: float, n_rounds: int, watch: bool) -> np.ndarray:
    """Fit a peer. If `watch`, give its held-out loss after each round, summed over any columns."""
    _, loss, X, X_new, y, y_new = problem
    job = peers.Job(n_rounds, n_classes=0 if loss.is_residual else max(loss.n_outputs, 2))
    model = peers.LEADERS[name](job).set_params(learning_rate=rate)
    if name == "LightGBM":
        model.set_params(reg_lambda=1)
    if name == "CatBoost" and y.ndim == 2:
        model.set_params(loss_function="MultiRMSE" if loss.is_residual else "MultiLogloss")
    # LightGBM takes one column of targets at a time.
    pairs = zip(y.T, y_new.T, strict=True) if name == "LightGBM" and y.ndim == 2 else [(y, y_new)]
    total = np.zeros(n_rounds)
    for fitted, held in pairs:
        if not watch:
            model.fit(X, fitted)
            continue
        quiet = {"verbose": False} if name == "XGBoost" else {}
        model.fit(X, fitted, eval_set=[(X_new, held)], **quiet)
        *_, histories = model.evals_result_.values()
        ((metric, history),) = histories.items()
        # XGBoost averages over the columns, and so does CatBoost for labels.
        n_averaged = 1 if held.ndim == 1 or metric == "MultiRMSE" else held.shape[1]
        total += n_averaged * np.power(history, 2 if "rmse" in metric.lower() else 1)
    return total


def _our_fit(problem: Problem, rate: float, n_rounds: int, watch: bool) -> Any:
    _, loss, X, X_new, y, y_new = problem
    options = {"n_trees": n_rounds, "learning_rate": rate, "max_depth": OUR_DEPTH}
    held_out = (X_new, y_new) if watch else None
    model = fit_boosting(X, y, loss, vector_leaves=True, validation=held_out, **options)
    return np.asarray(model.validation_loss) if watch else model


def to_best_loss(make: Callable[[], Problem], rates: list[float]) -> None:
    """Time each peer to its own best loss, at its better rate, and jaxfit to the best of those."""
    problem, rows = make(), {}
    for name in peers.LEADERS:
        paths = {rate: _peer_fit(name, problem, rate, PEER_ROUNDS, True) for rate in rates}
        rate = min(paths, key=lambda rate: paths[rate].min())
        n_rounds = int(paths[rate].argmin()) + 1
        spent, _ = seconds(functools.partial(_peer_fit, name, problem, rate, n_rounds, False))
        rows[name] = rate, n_rounds, spent, paths[rate].min()
    goal, fastest = min(row[3] for row in rows.values()), min(row[2] for row in rows.values())
    leader = min(rows, key=lambda name: rows[name][3])

    paths = {rate: _our_fit(problem, rate, OUR_ROUNDS, True) for rate in rates}
    needs = {
        rate: int(np.argmax(path <= max(goal, path.min()))) + 1 for rate, path in paths.items()
    }
    rate = min(paths, key=lambda rate: (max(goal, paths[rate].min()), needs[rate]))
    fit = functools.partial(_our_fit, problem, rate, needs[rate], False)
    fit()
    spent, best = seconds(fit)[0], min(path.min() for path in paths.values())
    rows["jaxfit, vector leaves"] = rate, needs[rate], spent, best

    print(
        f"\n{problem.title}\n\n| Fit | Rate | Rounds | Warm, s | Best loss |\n|---|--:|--:|--:|--:|"
    )
    for name, row in rows.items():
        print("| {} | {} | {} | {:.3g} | {:.4f} |".format(name, *row))
    print(f"\n- {rows[leader][2] / spent:.1f} times as fast as {leader}, whose loss is the best")
    verdict(f"{fastest / spent:.1f} times as fast as the fastest", "3", fastest >= 3 * spent)
    verdict(f"The best loss is {best / goal:.3f} of the best peer's", "at most 1", best <= goal)


def own_normal(raw: Any, y: Any) -> Any:
    return ((y - raw[:, 0]) * jnp.exp(-raw[:, 1])) ** 2 / 2 + raw[:, 1]


def own_gamma(raw: Any, y: Any) -> Any:
    shape, rate = jnp.exp(raw).T
    return gammaln(shape) - shape * raw[:, 1] - (shape - 1) * jnp.log(y) + rate * y


def _prices() -> list[np.ndarray]:
    table = tables.load("hotel_rates")
    return split(np.nan_to_num(table.numbers()).astype(np.float32), table.y)


def _first_fit_seconds() -> float:
    X, _, y, _ = _prices()
    start = time.process_time()
    fit_boosting(X[:2000], y[:2000], losses.Custom(own_gamma, n_outputs=2))
    return time.process_time() - start


def likelihood(repeats: int) -> None:
    """A normal and a gamma beside NGBoost and hessboost, at 100 rounds of rate 0.1 and depth 6."""
    from hessboost.sklearn import HessboostDistributionRegressor
    from ngboost import NGBRegressor, distns
    from sklearn.tree import DecisionTreeRegressor

    X, X_new, y, y_new = _prices()
    shared = {"n_estimators": 100, "learning_rate": peers.RATE}

    def ngboost(family: Any) -> Any:
        tree = DecisionTreeRegressor(max_depth=6, min_samples_leaf=20)
        model = NGBRegressor(family, Base=tree, verbose=False, **shared).fit(X, y)
        return lambda: model.pred_dist(X_new).logpdf(y_new)

    def hessboost(family: str) -> Any:
        options = {"objective": f"dist:{family}", "max_depth": 6, "n_jobs": os.cpu_count()}
        model = HessboostDistributionRegressor(**options, **shared).fit(X, y)
        return lambda: model.predict_distribution(X_new).log_prob(y_new)

    def built_in(loss: losses.Loss) -> Any:
        model = fit_boosting(X, y, loss)
        return lambda: model.predict_distribution(X_new).logpdf(y_new)

    def by_hand() -> Any:
        model = fit_boosting(X, y, losses.Custom(own_normal, n_outputs=2))
        return lambda: -own_normal(model.predict(X_new), y_new) - np.log(2 * np.pi) / 2

    families = {
        "normal": (losses.Normal(), distns.Normal),
        "gamma": (losses.Distribution("gamma"), distns.Gamma),
    }
    for name, (loss, family) in families.items():
        fits = {
            "jaxfit": functools.partial(built_in, loss),
            **({"jaxfit, written by hand": by_hand} if name == "normal" else {}),
            "NGBoost": functools.partial(ngboost, family),
            "hessboost": functools.partial(hessboost, name),
        }
        title = f"A {name} for the rates of a hotel, {len(y):,} rows"
        results = race(title, fits, lambda logs: -np.mean(logs()), repeats, "negative log density")
        ours = results.pop("jaxfit")
        if hand := results.pop("jaxfit, written by hand", None):
            ratio = hand.warm / ours.warm
            verdict(f"By hand it takes {ratio:.1f} times as long", "at most 1.3", ratio <= 1.3)
        for (peer, result), least in zip(results.items(), (10, 1), strict=True):
            ratio, gain = result.warm / ours.warm, result.error - ours.error
            figure = f"{ratio:.1f} times as fast as {peer}, and better by {gain:.3f}"
            verdict(figure, f"{least} times, and no worse", ratio >= least and gain >= 0)
    spent = in_new_process(_first_fit_seconds)
    verdict(f"The first fit of a user's gamma takes {spent:.1f} s of CPU", "4 s", spent <= 4)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.outputs", description=__doc__)
    problems = {
        "digits": functools.partial(_real_classes, "digits"),
        "storms": functools.partial(_real_classes, "storms"),
        "large": lambda: _made_classes(options.rows, 10),
        "hundred": lambda: _made_classes(options.rows // 20, 100),
        "labels": _labels,
        "targets": _targets,
    }
    names = [*problems, "likelihood"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rows", type=int, default=400_000, help="of the large table")
    parser.add_argument("--rates", nargs="+", type=float, default=[0.1, 0.3])
    parser.add_argument("--repeats", type=int, default=1, help="warm calls of each likelihood")
    options = parser.parse_args()
    for name in options.only:
        if name == "likelihood":
            likelihood(options.repeats)
        else:
            to_best_loss(problems[name], options.rates)


if __name__ == "__main__":
    main()
