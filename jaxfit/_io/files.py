"""`save` and `load`."""

import io
import os
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from jaxfit._io import archive, models
from jaxfit._io.migrations import migrate
from jaxfit._model import is_estimator
from jaxfit._parallel.pytree import is_traced

# Whatever the readers of zip, .npy and JSON, or a look into their results, raise on a bad file.
_FAULTS = (
    *(AttributeError, EOFError, LookupError, OSError, RuntimeError, SyntaxError, TypeError),
    *(ValueError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)
_BLOCK_BYTES = 2**20
NO_MODEL = "Checkpoint"
"""The kind of a checkpoint that can only be resumed."""


def save(model: Any, path: str | os.PathLike[str] | BinaryIO) -> None:
    """Write a model to one `.npz` file, which holds no pickle and which later releases can open.

    A named file is replaced in one step, so a failed save leaves the old one whole. A loss function
    of your own is not saved, and the loaded model predicts without it. Nor is a curve's function,
    which `CurveFit.with_model` gives back.

    Args:
        model: a `Line`, a `LinearFit`, a `CurveFit`, an `Ensemble`, a batch of one of those, or a
            fitted estimator from `jaxfit.sklearn`.
        path: the file's whole name, to which no suffix is added. Or a binary file object, which is
            written from where it stands, flushed and left open. It need not seek.
    """
    arrays: archive.Arrays = {}
    if is_traced(model):
        raise TypeError("save cannot run under jit, vmap or grad. Return the model, and save that.")
    if type(model) in models.KINDS.values():
        metadata = models.encode(model, arrays)
    elif is_estimator(model):
        from jaxfit._io import estimators

        metadata = estimators.encode(model, arrays)
    else:
        raise TypeError(
            "save(model, path) takes a Line, a LinearFit, a CurveFit, an Ensemble or an estimator "
            f"from jaxfit.sklearn, not {type(model).__name__}."
        )
    try:
        _decode(metadata, arrays)
    except _FAULTS as error:
        raise ValueError(
            f"This model is inconsistent, so load would refuse it: {error}."
        ) from error
    if isinstance(path, str | os.PathLike):
        archive.write(Path(path), metadata, arrays)
        return
    _require_binary(path, "write")
    # The zip writer seeks back wherever a file says that it can, which spoils one that appends.
    archive.dump(contents := io.BytesIO(), metadata, arrays)
    unsent = contents.getvalue()
    # A stream without a buffer may take only a part.
    while (n_sent := path.write(unsent)) is not None and n_sent < len(unsent):
        unsent = unsent[n_sent:]
    if hasattr(path, "flush"):
        path.flush()


def load(path: str | os.PathLike[str] | BinaryIO, *, max_bytes: int = 2**32) -> Any:
    """Read what `save` wrote. It predicts the same bits, whatever `jax_enable_x64` is or was.

    Args:
        path: the file's name. Or a binary file object, which is read from where it stands to its
            end, and left open. It need not seek.
        max_bytes: refuse a file whose arrays would take more memory than this.

    Raises:
        ValueError: if the file is truncated, damaged, too large, from a newer release, or no model.
    """
    if isinstance(path, str | os.PathLike):
        with Path(path).open("rb") as file:
            return _read(file, str(path), max_bytes)
    _require_binary(path, "read")
    # A zip archive is read from its end, and a stream may never have one.
    contents = io.BytesIO()
    while block := path.read(_BLOCK_BYTES):
        contents.write(block)
        if contents.tell() > max_bytes + _BLOCK_BYTES:
            raise ValueError(
                f"The file is longer than the limit of {max_bytes:,} bytes. If you trust it, raise "
                "max_bytes."
            )
    if not contents.tell():
        raise ValueError("The file has nothing left to read. After saving to it, call seek(0).")
    return _read(contents, "The file", max_bytes)


def _require_binary(file: Any, method: str) -> None:
    # A temporary file wraps the one that it has opened.
    if isinstance(getattr(file, "file", file), io.TextIOBase):
        raise TypeError(
            f"A model file is binary, and this one is open as text. Use '{method[0]}b'."
        )
    if not hasattr(file, method):
        raise TypeError(
            f"path must be a file's name, or a binary file object with {method}(), not "
            f"{type(file).__name__}. Bytes go in an io.BytesIO."
        )


def _read(file: BinaryIO, name: str, max_bytes: int) -> Any:
    try:
        metadata, arrays = archive.read(file, max_bytes)
        if metadata["kind"] == NO_MODEL:
            raise archive.Refusal(
                "is a checkpoint that holds no model, as an estimator's is. Run the same fit "
                "again, which resumes it"
            )
        return _decode(metadata, migrate(metadata, arrays))
    except archive.Refusal as refusal:
        raise ValueError(f"{name} {refusal}.") from None
    except _FAULTS as error:
        fault = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(f"{name} is damaged or inconsistent: {fault}.") from error


def _decode(metadata: dict[str, Any], arrays: archive.Arrays) -> Any:
    if metadata["kind"] in models.KINDS:
        return models.decode(metadata, arrays)
    from jaxfit._io import estimators

    return estimators.decode(metadata, arrays)
