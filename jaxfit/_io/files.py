"""`save` and `load`."""

import io
import json
import math
import os
import secrets
import shutil
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxfit._io import models
from jaxfit._io.migrations import migrate
from jaxfit._io.values import Arrays
from jaxfit._model import is_estimator
from jaxfit._parallel.pytree import is_traced

FORMAT, VERSION = "jaxfit", 6


class Refusal(ValueError):
    """A fault of a file that needs no more words than the file's name."""


def dump_archive(file: BinaryIO, metadata: dict[str, Any], arrays: Arrays) -> None:
    """Write the archive to a file that can seek."""
    text = json.dumps({"format": FORMAT, "version": VERSION} | metadata, allow_nan=False)
    members: dict[str, Any] = {"metadata": np.array(text)} | arrays
    np.savez_compressed(file, **members)


def write_archive(path: Path, metadata: dict[str, Any], arrays: Arrays) -> None:
    """Replace the file at `path` in one step, once the new one is safely on disk."""
    # Replacing a link would leave the file that it points to as it was.
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist.")
    draft = path.with_name(f".jaxfit-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            dump_archive(file, metadata, arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_archive(file: BinaryIO, max_bytes: int) -> tuple[dict[str, Any], Arrays]:
    """The metadata and the arrays, if this release can read their format."""
    if not zipfile.is_zipfile(file):
        raise Refusal("is truncated, or is no jaxfit model file: it is not a whole .npz archive")
    with zipfile.ZipFile(file) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        if "metadata" not in members:
            raise Refusal("is no jaxfit model file: it has no metadata")
        # An archive is read from its end, so of two in a row only the second would be seen.
        if min(info.header_offset for info in members.values()):
            raise Refusal("holds several models, or other bytes before one. Save each alone")
        if (size := sum(info.file_size for info in members.values())) > max_bytes:
            raise Refusal(
                f"would take {size:,} bytes of memory, and the limit is {max_bytes:,}. If you "
                "trust it, raise max_bytes"
            )
        metadata = json.loads(str(_array(archive, members.pop("metadata"))))
        if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
            raise Refusal("is no jaxfit model file: its metadata is another program's")
        if metadata["version"] not in range(1, VERSION + 1):
            raise Refusal(
                f"has format version {metadata['version']}, and this release reads up to version "
                f"{VERSION}. Upgrade jaxfit"
            )
        return metadata, {name: _array(archive, info) for name, info in members.items()}


def _array(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(info) as member:
        # NumPy allocates whatever a header asks for, before it reads any data.
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if dtype.hasobject:
            raise ValueError(f"{info.filename} holds pickled objects, which jaxfit never opens")
        if member.tell() + math.prod(shape) * dtype.itemsize != info.file_size:
            raise ValueError(f"{info.filename} does not hold the {shape} values that it declares")
        member.seek(0)
        array = np.lib.format.read_array(member, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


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
    arrays: Arrays = {}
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
        write_archive(Path(path), metadata, arrays)
        return
    _require_binary(path, "write")
    # The zip writer seeks back wherever a file says that it can, which spoils one that appends.
    dump_archive(contents := io.BytesIO(), metadata, arrays)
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
        metadata, arrays = read_archive(file, max_bytes)
        if metadata["kind"] == NO_MODEL:
            raise Refusal(
                "is a checkpoint that holds no model, as an estimator's is. Run the same fit "
                "again, which resumes it"
            )
        return _decode(metadata, migrate(metadata, arrays))
    except Refusal as refusal:
        raise ValueError(f"{name} {refusal}.") from None
    except _FAULTS as error:
        fault = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(f"{name} is damaged or inconsistent: {fault}.") from error


def _decode(metadata: dict[str, Any], arrays: Arrays) -> Any:
    if metadata["kind"] in models.KINDS:
        return models.decode(metadata, arrays)
    from jaxfit._io import estimators

    return estimators.decode(metadata, arrays)
