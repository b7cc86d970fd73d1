"""Write api.md from the docstrings: `python docs/build_api.py`."""

import dataclasses
import inspect
import re
from pathlib import Path

import jaxfit

MODULES = jaxfit, jaxfit.sklearn, jaxfit.losses, jaxfit.analytic, jaxfit.plot, jaxfit.datasets
INTRODUCTION = "# API reference\n\nBuilt from the docstrings by `python docs/build_api.py`."


def signature(member):
    """Without annotations, whose text differs between versions of Python and JAX."""
    parameters = inspect.signature(member).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if not re.match("self$|_", p.name)]
    return str(inspect.Signature(plain))


def prose(member):
    """A docstring, with its indented sections as lists."""
    text = inspect.cleandoc(member.__doc__)
    text = re.sub(r"^(Args|Attributes|Returns|Raises|Warns):$", r"*\1*\n", text, flags=re.M)
    text = re.sub(r"^ {4}([\w, ]+):", r"- `\1`:", text, flags=re.M)
    return re.sub(r"^ {8}", "  ", re.sub(r"^ {4}(?=\S)", "", text, flags=re.M), flags=re.M)


def own_members(kind):
    """The public methods and properties that jaxfit gives a class."""
    bases = [base for base in reversed(kind.__mro__) if base.__module__.startswith("jaxfit")]
    members = {name: member for base in bases for name, member in vars(base).items()}
    for name, member in sorted(members.items()):
        is_method = inspect.isfunction(member) and "sklearn.utils" not in member.__module__
        is_public = not name.startswith("_") or (name == "__call__" and kind is jaxfit.losses.Loss)
        if is_public and (is_method or isinstance(member, property)) and member.__doc__:
            yield name + (signature(member) if is_method else ""), member


def is_made_by_users(kind):
    is_result = dataclasses.is_dataclass(kind) and jaxfit.losses.Loss not in kind.__mro__[1:]
    is_estimator = hasattr(kind, "get_params")
    return is_estimator or not (is_result or issubclass(kind, BaseException | int | tuple))


def sections():
    yield INTRODUCTION
    for module in MODULES:
        yield f"## `{module.__name__}`\n\n{prose(module)}"
        for name in module.__all__:
            if inspect.ismodule(member := getattr(module, name)):
                continue
            yield f"### `{name}`"
            if not inspect.isclass(member) or is_made_by_users(member):
                yield f"`{name}{signature(member)}`"
            yield prose(member)
            for title, part in own_members(member) if inspect.isclass(member) else ():
                yield f"**`{name}.{title}`**\n\n{prose(part)}"


def page():
    return "\n\n".join(sections()) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
