"""The optional packages, which `import jaxfit` never loads."""

import contextlib
from collections.abc import Iterator

_PACKAGES = {"onnx": "onnx", "sklearn": "scikit-learn", "plot": "matplotlib", "shap": "shap"}


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the imports of an extra, so that a missing one says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs jaxfit's {extra} extra, but {error.name} is not installed. Run "
            f"`pip install {_PACKAGES[extra]}`, or `pip install '.[{extra}]'` in jaxfit's clone.",
            name=error.name,
        ) from error
