"""A checkpoint of `fit_boosting`: the model file of the trees so far, with more in it."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from jaxfit._boosting.checkpoints import Saved, as_file
from jaxfit._boosting.model import Ensemble
from jaxfit._io import models, values
from jaxfit._io.files import _FAULTS, NO_MODEL, read_archive, write_archive


class CheckpointFile:
    """The `File` at a path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).resolve()

    def __str__(self) -> str:
        return str(self._path)

    def read(self) -> Saved | None:
        if not self._path.exists():
            return None
        if self._path.is_dir():
            raise IsADirectoryError(f"checkpoint must name a file, but {self} is a folder.")
        with self._path.open("rb") as file:
            try:
                metadata, arrays = read_archive(file, sys.maxsize)
                return Saved(*values.decode(metadata["checkpoint"], arrays))
            except _FAULTS as error:
                raise ValueError(
                    f"{self} exists, but is no checkpoint that fit_boosting can resume. Delete it, "
                    "or name another file."
                ) from error

    def require_writable(self) -> None:
        try:
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            raise type(error)(
                f"The checkpoint {self} cannot be written: {error.strerror}."
            ) from None

    def write(self, saved: Saved, model: Ensemble | None) -> None:
        arrays: values.Arrays = {}
        metadata: dict[str, Any] = {"kind": NO_MODEL}
        try:
            metadata = metadata if model is None else models.encode(model, arrays)
        except TypeError:
            # A model that `save` refuses, as for a loss with its own inverse link, still resumes.
            arrays = {}
        metadata["checkpoint"] = values.encode(list(saved), arrays)
        write_archive(self._path, metadata, arrays)


as_file.register(str | os.PathLike, CheckpointFile)
