"""The optional packages, which `import jaxfit` never loads."""

import contextlib
from collections.abc import Iterator

_PACKAGES = {"onnx": "onnx", "sklearn": "scikit-learn", "plot": "matplotlib", "shap": "shap"}
"""What to install for each extra."""
_PARSERS = {"dateutil": "python-dateutil", "price_parser": "price-parser"}
"""The estimators need these modules too, which scikit-learn does not bring."""


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the imports of an extra, so that a missing one says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = _PARSERS.get(error.name or "", _PACKAGES[extra])
        raise ModuleNotFoundError(
            f"This needs jaxfit's {extra} extra, but {error.name} is not installed. Run "
            f"`pip install {package}`, or `pip install '.[{extra}]'` in jaxfit's clone.",
            name=error.name,
        ) from error
