"""A tour on real data: `python -m jaxfit.demo`."""

import sys
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

import jaxfit
from jaxfit import analytic, datasets, losses

_DELTA = 100.0
"""Huber's threshold in francs, which is about the spread of the households around the line."""


class _Households(NamedTuple):
    income: np.ndarray
    """The training rows' income, standardised as plain gradient descent needs."""
    labels: dict[str, np.ndarray]
    """Their spending on food, `"clean"` and with `"outliers"`."""
    held_out_income: np.ndarray
    held_out_food: np.ndarray
    francs_per_unit: float
    """The standard deviation that `income` was divided by."""

    def error(self, predictions: ArrayLike) -> float:
        """The mean absolute error of predictions for the held-out rows."""
        return np.abs(np.asarray(predictions) - self.held_out_food).mean()


def _load() -> _Households:
    income, food = datasets.engel()
    held_out = np.arange(len(food)) % 4 == 0
    centre, spread = income[~held_out].mean(), income[~held_out].std()
    x, clean = (income - centre) / spread, food[~held_out]
    mistyped = np.arange(len(clean)) % 20 == 0
    print(f"Engel's households: food spending against income, {len(clean)} rows to fit.")
    print(f"Outliers: {mistyped.sum()} labels are made ten times too large.")
    print(f"Error: mean absolute, in francs, on {held_out.sum()} clean held-out rows.")
    labels = {"clean": clean, "outliers": np.where(mistyped, 10 * clean, clean)}
    return _Households(
        income=x[~held_out],
        labels=labels,
        held_out_income=x[held_out],
        held_out_food=food[held_out],
        francs_per_unit=spread,
    )


def _show_lines(data: _Households) -> None:
    print(f"\n{'Lines':<28}{'labels':<10}{'error':>7}{'slope':>8}{'steps':>7}  status")
    # With no threshold, Huber's loss is half the squared loss.
    for name, delta in ("squared loss", np.inf), ("Huber loss", _DELTA):
        for kind, y in data.labels.items():
            line = jaxfit.train_huber(data.income, y, delta, learn_rate=1.0, iters=10_000)
            print(
                f"  {name:<26}{kind:<10}{data.error(line.predict(data.held_out_income)):7.1f}"
                f"{line.slope / data.francs_per_unit:8.3f}{line.n_steps:7d}"
                f"  {jaxfit.Status(int(line.status)).name}"
            )


def _show_boosting(data: _Households) -> None:
    print(f"\n{'Boosting, 100 trees':<28}{'labels':<10}{'error':>7}")
    textbook = {"loss": losses.Squared(), "max_depth": 1, "line_search": "tree", "l2": 0}
    fits: dict[str, Any] = {"textbook stumps, squared": textbook, "defaults, Huber": {}}
    for name, options in fits.items():
        for kind, y in data.labels.items():
            model = jaxfit.fit_boosting(data.income, y, **options)
            print(f"  {name:<26}{kind:<10}{data.error(model.predict(data.held_out_income)):7.1f}")
    median = np.median(data.labels["clean"])
    print(f"  {'a constant, for scale':<26}{'clean':<10}{data.error(median):7.1f}")


def _check_gradient(data: _Households) -> bool:
    def mean_loss(
        params: tuple[float, float], x: np.ndarray, y: np.ndarray, delta: float
    ) -> jax.Array:
        slope, intercept = params
        return losses.huber(y - (slope * x + intercept), delta).mean()

    arguments = (200.0, 500.0), data.income, data.labels["outliers"], _DELTA
    report = jaxfit.check_gradients(mean_loss, analytic.line_grad, *arguments)
    print(f"\nThe Huber line's closed-form gradient, against autodiff\n{report}")
    return report.ok


def _main() -> int:
    device = jax.devices()[0]
    print(f"jaxfit {jaxfit.__version__}, JAX {jax.__version__}")
    print(f"Device: {device.device_kind} ({device.platform}), with {jaxfit.kernels()}\n")
    data = _load()
    _show_lines(data)
    _show_boosting(data)
    return 0 if _check_gradient(data) else 1


if __name__ == "__main__":
    sys.exit(_main())
