"""A checkpoint of `fit_boosting` on disk: the model file of the trees so far, and the fit's state.

`_boosting/checkpoints.py` decides what to save and when. It cannot import the file format, which
imports the models, so this module registers itself there as the handler of paths.

A model's arrays can be checked against each other, but nothing shows whether a state is the one
that the fit had reached. So a checkpoint carries a checksum, and resumes only if that matches.
"""

import errno
import os
import sys
import tempfile
from pathlib import Path

from jaxfit._boosting.checkpoints import Saved, as_file
from jaxfit._boosting.model import Ensemble
from jaxfit._io import models, values
from jaxfit._io.files import FILE_FAULTS, NO_MODEL, cause, checksum, read_archive, write_archive


class CheckpointFile:
    """The checkpoint at a path, with the methods of `_boosting.checkpoints.File`."""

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
                identity, n_rounds, leaves = values.decode(metadata["checkpoint"], arrays)
            except FILE_FAULTS as error:
                raise ValueError(
                    f"{self} exists, but is no checkpoint that fit_boosting can resume. It "
                    f"{cause(error)}. Delete it, or name another file."
                ) from error
        # One without a checksum comes from an earlier release, and so matches no fit.
        identity = identity if "checksum" in metadata else {}
        return Saved(identity=identity, n_rounds=n_rounds, leaves=leaves)

    def require_writable(self) -> None:
        try:
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            # A full disk is no mistake in the path, and may have room again for a later save.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise type(error)(
                    f"The checkpoint {self} cannot be written: {error.strerror}."
                ) from None

    def write(self, saved: Saved, model: Ensemble | None) -> None:
        arrays: values.Arrays = {}
        metadata: values.Metadata = {"kind": NO_MODEL}
        try:
            metadata = metadata if model is None else models.encode(model, arrays)
        except TypeError:
            # No file can hold this model, as when its loss has its own inverse link. The fit
            # can still be resumed from the state.
            arrays = {}
        metadata["checkpoint"] = values.encode(
            [saved.identity, saved.n_rounds, saved.leaves], arrays
        )
        write_archive(self._path, metadata | {"checksum": checksum(metadata, arrays)}, arrays)


as_file.register(str | os.PathLike, CheckpointFile)
