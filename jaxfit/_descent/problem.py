"""A user's objective and optimizer, in a form under which `descend` keeps its compiled loop.

`jit` tells functions apart by identity. It would compile again for each new lambda, and would run a
stale program after a variable that an old one reads has changed. So every call traces the
functions, and finds its program by what they compute. The arrays that the objective closes over
become arguments of that program, so new data of the same shapes compiles nothing.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import optax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from jaxfit._data.precision import Data
from jaxfit._parallel.hashes import fingerprint, inner_jaxprs


@dataclasses.dataclass(frozen=True)
class Problem:
    """A static argument of a compiled program. Two are equal if they compute the same."""

    formula: ClosedJaxpr = dataclasses.field(compare=False)
    """From the objective's arrays, and then the leaves of the parameters, to its value."""
    optimizer: optax.GradientTransformation = dataclasses.field(compare=False)
    fingerprint: object

    @classmethod
    def of(
        cls, objective: Callable[[Any], Array], params: Any, optimizer: optax.GradientTransformation
    ) -> tuple[Self, list[Data]]:
        """The problem, and the arrays that `objective` closes over, which it does not keep."""
        # `make_jaxpr` would remember its trace of a function that it has seen.
        closed = jax.make_jaxpr(lambda params: objective(params))(params)
        arrays = list(closed.consts)
        formula = jax.make_jaxpr(
            lambda arrays, leaves: jax.core.eval_jaxpr(closed.jaxpr, arrays, *leaves)
        )(arrays, jax.tree.leaves(params))
        problem = cls(formula, optimizer, fingerprint=None)
        step = jax.make_jaxpr(problem._one_step)(arrays, params)
        return cls(formula, optimizer, fingerprint(step)), arrays

    @property
    def holds_tracers(self) -> bool:
        """Whether the optimizer, or a rule for derivatives, closes over a traced value."""
        return type(self.fingerprint) is object

    def objective(self, arrays: Sequence[Data]) -> Callable[[Any], Array]:
        """The objective as a function of the parameters, with `arrays` as its data."""
        jaxpr, constants = self.formula.jaxpr, self.formula.consts
        return lambda at: jax.core.eval_jaxpr(jaxpr, constants, *arrays, *jax.tree.leaves(at))[0]

    def _one_step(self, arrays: Sequence[Data], params: Any) -> object:
        """All that a descent asks of the user's code.

        A custom rule for derivatives may read variables of its own, so those are traced too: the
        first for the steps, and the second for the test of a minimum. Without such a rule the
        derivatives follow from the formula, and tracing them would outlast a small descent.
        """
        objective = self.objective(arrays)
        if _has_custom_rule(self.formula):
            (value, gradient), changes = jax.jvp(
                jax.value_and_grad(objective), (params,), (params,)
            )
        else:
            value, gradient, changes = objective(params), lax.optimization_barrier(params), None
        optimizer = optax.with_extra_args_support(self.optimizer)
        # As in the loop, Python must not see the state. A count of 0 could hide a schedule.
        state = lax.optimization_barrier(optimizer.init(params))
        extras = {"value": value, "grad": gradient, "value_fn": objective}
        return value, changes, optimizer.update(gradient, state, params, **extras)


def _has_custom_rule(jaxpr: ClosedJaxpr) -> bool:
    return any(
        equation.primitive.name.startswith("custom_")
        or any(map(_has_custom_rule, inner_jaxprs(equation)))
        for equation in jaxpr.eqns
    )
