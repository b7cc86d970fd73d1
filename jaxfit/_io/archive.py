"""The container: named arrays and one JSON text in an `.npz` file."""

import json
import math
import os
import secrets
import shutil
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

Arrays = dict[str, np.ndarray]

FORMAT, VERSION = "jaxfit", 6


class Refusal(ValueError):
    """A fault of a file that needs no more words than the file's name."""


def dump(file: BinaryIO, metadata: dict[str, Any], arrays: Arrays) -> None:
    """Write the archive to a file that can seek."""
    text = json.dumps({"format": FORMAT, "version": VERSION} | metadata, allow_nan=False)
    members: dict[str, Any] = {"metadata": np.array(text)} | arrays
    np.savez_compressed(file, **members)


def write(path: Path, metadata: dict[str, Any], arrays: Arrays) -> None:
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
            dump(file, metadata, arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(file: BinaryIO, max_bytes: int) -> tuple[dict[str, Any], Arrays]:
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
