"""A griffe extension that shows each public signature as Python sees it.

The source alone does not tell: `Pytree` makes its subclasses dataclasses when they are defined.
"""

import inspect

import griffe

from jaxfit import Booster, BoostingConfig
from jaxfit.losses import Loss, Range


class PublicSignatures(griffe.Extension):
    def on_function(self, *, func, **_):
        if any(decorator.callable_path.endswith("listing_fields") for decorator in func.decorators):
            *named, rest = func.parameters
            func.parameters = griffe.Parameters(
                *named, *_constructor(BoostingConfig).parameters, rest
            )

    def on_alias(self, *, alias, **_):
        if alias.is_exported and "._" not in alias.path and alias.is_class:
            kind, documented = griffe.dynamic_import(alias.path), alias.final_target
            if _is_made_by_users(kind):
                documented.set_member("__init__", _constructor(kind))
            else:
                documented.members.pop("__init__", None)


def _is_made_by_users(kind):
    """Results are dataclasses too, but only a fit makes one."""
    is_loss_or_estimator = Loss in kind.__mro__[1:] or hasattr(kind, "get_params")
    return is_loss_or_estimator or kind in (Range, Booster, BoostingConfig)


def _constructor(kind):
    parameters = [
        griffe.Parameter(
            name,
            kind=griffe.ParameterKind[parameter.kind.name.lower()],
            default=None if parameter.default is parameter.empty else repr(parameter.default),
        )
        for name, parameter in inspect.signature(kind).parameters.items()
        if name[0] != "_"
    ]
    return griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
