"""`save` and `load`, and the container that they use: arrays and one JSON text in an `.npz` file.

`models.py` and `estimators.py` turn an object into those arrays and that metadata, and back.
`migrations.py` converts what an earlier release wrote.
"""

import functools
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
from jaxfit._io.values import Arrays, ArraysAndObjects, Metadata
from jaxfit._model import is_estimator, on_device
from jaxfit._parallel.hashes import digest
from jaxfit._parallel.pytree import is_traced

FORMAT, VERSION = "jaxfit", 8
NO_MODEL = "Checkpoint"
"""The `kind` of a checkpoint that can be resumed, but holds no model that `load` could return."""
FILE_FAULTS = (
    *(AttributeError, EOFError, LookupError, OSError, RuntimeError, SyntaxError, TypeError),
    *(ArithmeticError, ValueError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)
"""All that a bad file can make the readers of zip, .npy and JSON raise, or the code after them."""
_BLOCK_BYTES = 2**20
_FEW_BYTES = 256
"""Compressing a smaller array would save next to nothing."""
_N_HEADERS = 256
"""Many arrays of a model share their header, and NumPy is slow to write or parse one."""


class _Refusal(ValueError):
    """Why a file cannot be read, as the rest of a sentence that starts with the file's name."""


def save(model: object, path: str | os.PathLike[str] | BinaryIO) -> None:
    """Write a model to one `.npz` file, which holds no pickle and which later releases can open.

    A named file is replaced in one step, so a failed save leaves the old one whole. A loss function
    of your own is not saved, and the loaded model predicts without it. A curve's function is not
    saved either: give it back with `CurveFit.with_model`.

    Args:
        model: a `Line`, a `LinearFit`, a `CurveFit`, an `Ensemble`, a batch of one of those, or a
            fitted estimator from `jaxfit.sklearn`.
        path: the file's whole name, to which no suffix is added. Or a binary file object, which is
            written from its current position, flushed and left open. It need not be seekable.
    """
    arrays: Arrays = {}
    metadata = encode(model, arrays)
    if isinstance(path, str | os.PathLike):
        write_archive(Path(path), metadata, arrays)
        return
    _require_binary(path, "write")
    # The archive is built in memory, because the zip writer seeks back in any file that says it
    # can, and that would corrupt one that is open for appending.
    unsent = archive_bytes(metadata, arrays)
    # A stream without a buffer may take only a part at a time.
    while (n_sent := path.write(unsent)) is not None and n_sent < len(unsent):
        unsent = unsent[n_sent:]
    if hasattr(path, "flush"):
        path.flush()


def load(path: str | os.PathLike[str] | BinaryIO, *, max_bytes: int = 2**32) -> Any:
    """Read the model or the estimator that `save` wrote.

    It predicts the same bits as the saved one, whatever `jax_enable_x64` is now or was then.

    Args:
        path: the file's name. Or a binary file object, which is read from its current position to
            its end, and left open. It need not be seekable.
        max_bytes: refuse a file whose arrays would take more memory than this.

    Raises:
        ValueError: if the file is truncated, damaged, too large, from a newer release, or not a
            model file.
    """
    if isinstance(path, str | os.PathLike):
        with Path(path).open("rb") as file:
            return read_model(file, str(path), max_bytes)
    _require_binary(path, "read")
    # A zip archive is read from its end, so a stream is copied first. It might never end.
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
    return read_model(contents, "The file", max_bytes)


def _require_binary(file: object, method: str) -> None:
    # A `NamedTemporaryFile` is a wrapper, whose `.file` is the one that it opened.
    if isinstance(getattr(file, "file", file), io.TextIOBase):
        raise TypeError(
            f"A model file is binary, and this one is open as text. Use '{method[0]}b'."
        )
    if not hasattr(file, method):
        raise TypeError(
            f"path must be a file's name, or a binary file object with {method}(), not "
            f"{type(file).__name__}. Bytes go in an io.BytesIO."
        )


def encode(model: Any, arrays: Arrays) -> Metadata:
    """The metadata of a model or an estimator, if `load` will accept it. It fills in `arrays`."""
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
        decode(metadata, arrays)
    except FILE_FAULTS as error:
        raise ValueError(
            f"This model is inconsistent, so load would refuse it: {error}."
        ) from error
    return metadata


def decode(metadata: Metadata, arrays: Arrays) -> Any:
    """The inverse of `encode`, for the current format version. Its models hold NumPy arrays."""
    if metadata["kind"] in models.KINDS:
        return models.decode(metadata, arrays)
    from jaxfit._io import estimators

    return estimators.decode(metadata, arrays)


def read_model(
    file: BinaryIO, name: str, max_bytes: int, pickled_objects: list[object] | None = None
) -> object:
    """The model or the estimator in a seekable file of any version, which errors call `name`.

    For a file inside a pickle, `pickled_objects` are those that were pickled beside it.
    """
    try:
        metadata, arrays = read_archive(file, max_bytes)
        if metadata["kind"] == NO_MODEL:
            raise _Refusal(
                "is a checkpoint that holds no model, as an estimator's is. Run the same fit "
                "again, which resumes it"
            )
        if pickled_objects is not None:
            arrays = ArraysAndObjects(arrays, pickled_objects)
        migrate(metadata, arrays)
        model = decode(metadata, arrays)
    except FILE_FAULTS as error:
        raise ValueError(f"{name} {cause(error)}.") from error
    if not is_estimator(model):
        return on_device(model)
    model.model_ = on_device(model.model_)
    if calibration := getattr(model, "_calibration", None):
        model._calibration = calibration._replace(spread=on_device(calibration.spread))
    return model


def cause(error: Exception) -> str:
    """Why reading raised one of the `FILE_FAULTS`, as the words that follow the file's name."""
    if isinstance(error, _Refusal):
        return str(error)
    fault = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
    return f"is damaged or inconsistent: {fault}"


def checksum(metadata: Metadata, arrays: Arrays) -> str:
    """A hash of all that a file holds, apart from the metadata's own `"checksum"`."""
    facts = {"format": FORMAT, "version": VERSION} | metadata | {"checksum": None}
    names = sorted(arrays)
    return digest(json.dumps([facts, names], sort_keys=True), *(arrays[name] for name in names))


def write_archive(path: Path, metadata: Metadata, arrays: Arrays) -> None:
    """Replace the file at `path` in one step, once the new one is safely on disk."""
    # Replacing a symbolic link would leave the file that it points to unchanged.
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist.")
    draft = path.with_name(f".jaxfit-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            _write_members(file, metadata, arrays, compress=True)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def archive_bytes(metadata: Metadata, arrays: Arrays, compress: bool = True) -> bytes:
    """The contents of the file that `write_archive` would write."""
    contents = io.BytesIO()
    _write_members(contents, metadata, arrays, compress)
    return contents.getvalue()


def _write_members(file: BinaryIO, metadata: Metadata, arrays: Arrays, compress: bool) -> None:
    """Write what `np.savez_compressed` would, but at the quickest level of compression."""
    text = json.dumps({"format": FORMAT, "version": VERSION} | metadata, allow_nan=False)
    with zipfile.ZipFile(file, "w") as archive:
        for name, values in ({"metadata": np.array(text)} | arrays).items():
            array = np.asarray(values)
            if array.dtype.hasobject:
                raise TypeError(f"{name} holds Python objects, which a model file cannot.")
            is_deflated = compress and array.nbytes >= _FEW_BYTES
            archive.writestr(
                zipfile.ZipInfo(f"{name}.npy"),
                _header(array.shape, array.dtype) + array.tobytes(),
                zipfile.ZIP_DEFLATED if is_deflated else zipfile.ZIP_STORED,
                compresslevel=1,
            )


@functools.lru_cache(_N_HEADERS)
def _header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    """The bytes that precede the values in an `.npy` file."""
    header, description = io.BytesIO(), np.lib.format.dtype_to_descr(dtype)
    fields = {"descr": description, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def read_archive(file: BinaryIO, max_bytes: int) -> tuple[Metadata, Arrays]:
    """The metadata and the arrays as they are in the file, if this release knows its version."""
    if not zipfile.is_zipfile(file):
        raise _Refusal("is truncated, or is no jaxfit model file: it is not a whole .npz archive")
    with zipfile.ZipFile(file) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        if "metadata" not in members:
            raise _Refusal("is no jaxfit model file: it has no metadata")
        # An archive is read from its end, so of two in a row only the second would be seen.
        if min(info.header_offset for info in members.values()):
            raise _Refusal("holds several models, or other bytes before one. Save each alone")
        n_bytes = sum(info.file_size for info in members.values())
        if n_bytes > max_bytes:
            raise _Refusal(
                f"would take {n_bytes:,} bytes of memory, and the limit is {max_bytes:,}. If you "
                "trust it, raise max_bytes"
            )
        metadata = json.loads(str(_read_array(archive, members.pop("metadata"))))
        if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
            raise _Refusal("is no jaxfit model file: its metadata is another program's")
        if metadata["version"] not in range(1, VERSION + 1) or metadata["version"] is True:
            raise _Refusal(
                f"has format version {metadata['version']}, and this release reads up to version "
                f"{VERSION}. Upgrade jaxfit"
            )
        arrays = {name: _read_array(archive, info) for name, info in members.items()}
    if "checksum" in metadata and metadata["checksum"] != checksum(metadata, arrays):
        raise _Refusal("has been changed since it was written: its checksum does not match")
    return metadata, arrays


def _read_array(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(info) as member:
        # With no size, a member that understates its own would be inflated whole.
        contents = member.read(info.file_size)
    # The magic string takes 8 bytes, and the length of the rest of the header 2.
    start = 10 + int.from_bytes(contents[8:10], "little")
    shape, is_fortran, dtype = _parsed_header(contents[:start])
    if dtype.hasobject:
        raise ValueError(f"{info.filename} holds pickled objects, which jaxfit never opens")
    if start + math.prod(shape) * dtype.itemsize != len(contents) or min(shape, default=0) < 0:
        raise ValueError(f"{info.filename} does not hold the {shape} values that it declares")
    array = np.ndarray(shape, dtype, contents, start, order="F" if is_fortran else "C")
    return array.astype(dtype.newbyteorder("="))


@functools.lru_cache(_N_HEADERS)
def _parsed_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape of an `.npy` file's values, whether they are in Fortran's order, and the dtype."""
    stream = io.BytesIO(header)
    np.lib.format.read_magic(stream)
    return np.lib.format.read_array_header_1_0(stream)
