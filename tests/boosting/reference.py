"""Gradient boosting by brute force, in float64 NumPy. It shares no code with jaxfit.

It has no bins, no weights and no autodiff: trees recurse over raw values, every split is tried,
and derivatives are written by hand.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

TIE = 1e-10


class Squared:
    def curvature(self, F):
        """Only a loss with a link has one that the algorithm uses."""

    def value(self, F, y, scale):
        return (y - F) ** 2

    def slope(self, F, y, scale):
        return 2 * (F - y)

    def constant(self, y, scale):
        return y.mean()

    def restoring_shift(self, F, y):
        return (y - F).mean() if type(self) is Squared else 0

    def penalty_slope(self, gamma, tilt, ridge):
        return -tilt

    def step(self, F, y, scale, direction, *penalty):
        """The least `gamma >= 0` that minimises `loss(F + gamma*direction)` plus its penalty."""

        def derivative(gamma):
            slope = direction @ self.slope(F + gamma * direction, y, scale)
            return slope + self.penalty_slope(gamma, *penalty)

        # Aiming just below zero picks the near end of a flat minimum.
        margin = 1e-13 * np.abs(direction * self.slope(F, y, scale)).sum()
        if derivative(0) + margin >= 0:
            return 0.0
        high = 1.0
        while derivative(high) + margin < 0:
            high *= 2
        return optimize.brentq(lambda g: derivative(g) + margin, 0, high, xtol=1e-15, maxiter=500)


class Huber(Squared):
    def __init__(self, delta=None):
        self.delta = delta

    def value(self, F, y, scale):
        return special.huber(self.delta or 1.345 * scale, y - F)

    def slope(self, F, y, scale):
        delta = self.delta or 1.345 * scale
        return np.clip(F - y, -delta, delta)

    def constant(self, y, scale):
        return optimize.brentq(
            lambda c: self.slope(c, y, scale).sum(), y.min(), y.max(), xtol=1e-15
        )


class Logistic(Squared):
    def restoring_shift(self, F, y):
        return np.clip((y - special.expit(F)).sum() / (self.curvature(F).sum() + 1), -1, 1)

    def penalty_slope(self, gamma, tilt, ridge):
        return ridge * gamma - tilt

    def curvature(self, F):
        return special.expit(F) * special.expit(-F)

    def value(self, F, y, scale):
        return np.logaddexp(0, F) - y * F

    def slope(self, F, y, scale):
        return special.expit(F) - y

    def constant(self, y, scale):
        return special.logit(y.mean())


class Absolute(Squared):
    def value(self, F, y, scale):
        return np.abs(y - F)

    def slope(self, F, y, scale):
        return np.sign(F - y)

    def constant(self, y, scale):
        return np.median(y)

    def step(self, F, y, scale, direction, tilt, ridge):
        """The objective is piecewise linear, so its first minimum is at zero or at a kink."""
        moving = direction != 0
        kinks, sizes = (y - F)[moving] / direction[moving], np.abs(direction[moving])
        for gamma in [0.0, *np.sort(kinks[kinks > 0])]:
            if sizes @ np.where(kinks <= gamma, 1, -1) - tilt >= -TIE * sizes.sum():
                return gamma
        raise AssertionError("The absolute loss rises beyond its last kink.")


class Node(NamedTuple):
    feature: int
    threshold: float
    missing_left: bool
    gain: float
    left: "Node | None" = None
    right: "Node | None" = None

    def goes_left(self, X):
        x = X[:, self.feature]
        return np.where(np.isnan(x), self.missing_left, x <= self.threshold)


def _candidates(X, rows):
    """Every way to divide `rows`, in the order in which ties are settled."""
    for feature, column in enumerate(X.T):
        everywhere = np.unique(column[~np.isnan(column)])
        missing = np.isnan(column[rows])
        for value in np.unique(column[rows][~missing])[:-1]:
            # Thresholds lie midway between neighbours in the whole column, not in the node.
            threshold = (value + everywhere[everywhere > value][0]) / 2
            left_is_heavier = 2 * (column[rows] <= value).sum() >= len(rows)
            for missing_left in [False, True] if missing.any() else [left_is_heavier]:
                yield Node(feature, threshold, missing_left, 0.0)
        yield Node(feature, np.inf, False, 0.0)


def _squares(values, masses):
    return masses @ (values - np.average(values, weights=masses)) ** 2


def grow(X, targets, masses, rows, depth, min_leaf):
    """A weighted least-squares tree on `rows`. None is a leaf."""
    if depth == 0:
        return None
    here, mass, table = targets[rows], masses[rows], X[rows]
    scored = []
    for node in _candidates(X, rows):
        left = node.goes_left(table)
        if min(left.sum(), (~left).sum()) >= max(min_leaf, 1):
            after = sum(_squares(here[side], mass[side]) for side in (left, ~left))
            scored.append(node._replace(gain=_squares(here, mass) - after))
    best = max((node.gain for node in scored), default=0)
    if best <= TIE * mass @ here**2:
        return None
    node = next(node for node in scored if node.gain >= best * (1 - TIE))
    left = node.goes_left(table)
    return node._replace(
        left=grow(X, targets, masses, rows[left], depth - 1, min_leaf),
        right=grow(X, targets, masses, rows[~left], depth - 1, min_leaf),
    )


def leaves(node, X, depth):
    """Each row's leaf, counted from the left of a complete tree."""
    if node is None:
        return np.zeros(len(X), int)
    left, right = leaves(node.left, X, depth - 1), leaves(node.right, X, depth - 1)
    return np.where(node.goes_left(X), left, 2 ** (depth - 1) + right)


def _gains(node, p):
    if node is None:
        return np.zeros(p)
    return node.gain * np.eye(p)[node.feature] + _gains(node.left, p) + _gains(node.right, p)


def scale_of(residuals):
    return np.median(np.abs(residuals)) / stats.norm.ppf(0.75)


class Fit(NamedTuple):
    stages: np.ndarray
    """`(n_trees, len(X_new))` raw predictions."""
    train_loss: np.ndarray
    importances: np.ndarray


def _guards_pull(n_guards, loss, F, y, scale, unit):
    """How hard the imaginary rows hold back one leaf, if it is light and would move five units."""
    step = -np.sign(loss.slope(F, y, scale).sum()) * 5 * unit
    goes_far = step * loss.slope(F + step, y, scale).sum() < 0
    pull = abs(loss.slope(step, 0, scale[0]))
    clips = pull == abs(loss.slope(2 * step, 0, scale[0]))
    return n_guards * pull * (goes_far and clips and len(y) < 10 * n_guards)


def boost(
    X,
    y,
    loss,
    X_new,
    *,
    n_trees=100,
    learning_rate=0.1,
    max_depth=6,
    line_search="leaf",
    min_leaf_weight=None,
    l2=None,
    has_rules=True,
):
    """None means automatic, as the manual describes it, but with no random factor on the gains."""
    is_textbook, has_link = line_search == "tree" and l2 == 0, isinstance(loss, Logistic)
    has_rules &= not is_textbook
    if l2 is None:
        l2 = np.clip(1e5 / len(y), 5, 25) if has_link else 3
    if min_leaf_weight is None:
        min_leaf_weight = np.clip(len(y) / 10, 1 if has_link else 2, 20)
    X, y, X_new = (np.asarray(array, np.float64) for array in (X, y, X_new))
    first_scale = scale_of(y - np.median(y))
    start = loss.constant(y, first_scale)
    F, F_new = np.full(len(y), start), np.full(len(X_new), start)
    stages, train_loss, gains = [], [], np.zeros(X.shape[1])
    recent, widens = 0 * F, has_rules and isinstance(loss, Huber) and not loss.delta
    for _ in range(n_trees):
        common = scale_of(y - F)
        scale = common + widens * 2 / 3 * np.maximum(recent - 3 * common, 0)
        residuals = -loss.slope(F, y, scale)
        masses, ridge = np.ones(len(y)), 0
        if (curvature := loss.curvature(F)) is not None:
            typical = np.sqrt(loss.curvature(start) * curvature.mean())
            ridge = l2 * typical
            if line_search == "leaf":
                masses = curvature / typical + 0.1
        tree = grow(X, residuals / masses, masses, np.arange(len(y)), max_depth, min_leaf_weight)
        leaf = leaves(tree, X, max_depth)

        # A leaf's rows share their mean threshold.
        scale = np.array([scale[leaf == own].mean() for own in leaf])
        residuals = -loss.slope(F, y, scale)
        values, tilts = np.zeros((2, 2**max_depth))
        for j in np.unique(leaf):
            rows, margin = leaf == j, 0
            total, count = residuals[rows].sum(), rows.sum()
            if has_rules and has_link:
                # The rule stops a leaf within one standard error of a level slope.
                margin = np.linalg.norm(residuals[rows])
            elif has_rules:
                unit = scale[rows][0] if isinstance(loss, Huber) else first_scale
                n_guards = min(15, len(y) / 6)
                margin = _guards_pull(n_guards, loss, F[rows], y[rows], scale[rows], unit)
            ignored = np.clip(total, -margin, margin)
            values[j] = (total - ignored) / (count + l2)
            # The penalty leaves a share l2/(W + l2) of the rest of a leaf's slope unspent.
            tilts[j] = -values[j] * (ignored + (0 if has_link else values[j] * l2))
        if line_search == "tree":
            values *= loss.step(F, y, scale, values[leaf], tilts.sum(), ridge * values @ values)
        else:
            for j in np.unique(leaf):
                penalty = tilts[j], ridge * values[j] ** 2
                values[j] *= loss.step(F, y, scale, values[j] * (leaf == j), *penalty)

        values *= learning_rate
        if not is_textbook:
            values += loss.restoring_shift(F + values[leaf], y)
        recent = np.maximum((1 - 0.3 * learning_rate) * recent, abs(values[leaf]) / learning_rate)
        F = F + values[leaf]
        F_new = F_new + values[leaves(tree, X_new, max_depth)]
        stages.append(F_new)
        train_loss.append(loss.value(F, y, first_scale).mean())
        gains += _gains(tree, X.shape[1])
    return Fit(np.array(stages), np.array(train_loss), gains / gains.sum())
