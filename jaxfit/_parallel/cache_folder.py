"""The folder in which compiled programs outlast their process.

Loading a program runs its code, so nothing is read that another user could have written. The folder
is only ever a shortcut: after any fault in reading or writing it, the caller compiles as usual.
"""

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

MOST_BYTES = 450 * 10**6
"""The entries' total size. It leaves room under 500 MB for those that are being written."""
_SUFFIX = ".jaxfit-program"
"""The folder may be one that holds other files too, and only those with this ending are deleted."""
_MOST_WAIT_SECONDS = 20
"""A process that has been suspended in the midst of compiling holds others up for this long."""


def location() -> str | None:
    """The folder that `JAXFIT_CACHE_DIR` names, or else the user's own. None means no cache."""
    # Without owners of files there is no telling who wrote an entry.
    if os.name != "posix":
        return None
    if (chosen := os.environ.get("JAXFIT_CACHE_DIR")) is not None:
        return os.path.expanduser(chosen) or None
    caches = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(caches)
    return os.path.join(caches, "jaxfit") if os.path.isabs(caches) else None


def read(folder: str, key: str) -> bytes | None:
    """What was written under `key`, or None if that is absent, damaged or not to be trusted."""
    path = Path(folder, key + _SUFFIX)
    try:
        if not _is_private(os.stat(folder)):
            return None
        with path.open("rb") as file:
            # The open file is tested, since its name could come to mean another.
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, contents = file.read(hashlib.sha256().digest_size), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        # The entries that have gone unused the longest are the first to be deleted.
        os.utime(path)
    return contents if checksum == _checksum(key, contents) else None


def prepare(folder: str) -> bool:
    """Make the folder if there is none, and say whether entries may be written to it."""
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        return _is_private(os.stat(folder)) and os.access(folder, os.W_OK)
    except OSError:
        return False


@contextlib.contextmanager
def turn_to_write(folder: str, key: str) -> Iterator[None]:
    """Wait while another process is in this block, in which it makes the entry for `key`.

    The workers of a grid search all need the same programs at the same moment. A lock ends with
    its process, however that ends. Where there are no locks, each process compiles for itself.
    """
    import fcntl  # Windows lacks it, and has no cache.

    path, deadline = Path(folder, f"lock-{key}{_SUFFIX}"), time.monotonic() + _MOST_WAIT_SECONDS
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            stack.callback(os.close, descriptor)
            stack.callback(_delete, path)
            # Those who have waited share the lock, so they load, or compile, side by side.
            kind = fcntl.LOCK_EX
            while time.monotonic() < deadline:
                try:
                    fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    kind = fcntl.LOCK_SH
                    time.sleep(0.01)
        yield


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def write(folder: str, key: str, contents: bytes) -> None:
    """Keep `contents` under `key` in a prepared folder. Others see all of it or none."""
    if len(contents) > MOST_BYTES // 10:
        return
    with contextlib.suppress(OSError):
        _shrink(folder, MOST_BYTES - len(contents))
        descriptor, draft = tempfile.mkstemp(_SUFFIX, "draft-", folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, contents) + contents)
            os.replace(draft, Path(folder, key + _SUFFIX))
        finally:
            Path(draft).unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    """Whether this process's user owns a file or a folder, and nobody else may write to it."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(key: str, contents: bytes) -> bytes:
    """It covers the key, so that an entry is of no use under another's name."""
    return hashlib.sha256(key.encode() + contents).digest()


def _shrink(folder: str, most_bytes: int) -> None:
    """Delete the entries that were used longest ago, until the rest take at most `most_bytes`."""
    entries = []
    for path in Path(folder).glob("*" + _SUFFIX):
        # Another process may be deleting them too.
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > most_bytes:
            path.unlink(missing_ok=True)
