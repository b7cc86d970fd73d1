"""Valid model files and checkpoints with one value changed, for the tests of their readers."""

import contextlib
import faulthandler
import io
import json
import sys

import numpy as np

ODD_JSON = None, True, -1, 0, 2**31, 2**70, 0.5, {"float": "nan"}, "text", [], {}


def mutations(contents, rng, count):
    """Yield `count` archives that differ from `contents` in one value, each after its description.

    They are whole zip files with the right CRCs, so only the reader's own checks can refuse them.
    """
    arrays = dict(np.load(io.BytesIO(contents)))
    text = str(arrays.pop("metadata"))
    names = [name for name, array in arrays.items() if array.size and array.dtype.kind in "biuf"]
    while count:
        metadata, changed = json.loads(text), dict(arrays)
        if rng.random() < 0.5:
            places = list(_places(metadata))
            holder, key, name = places[rng.integers(len(places))]
            old, new = holder[key], ODD_JSON[rng.integers(len(ODD_JSON))]
            holder[key] = new
        else:
            name = rng.choice(names)
            array = changed[name] = arrays[name].copy()
            place = rng.integers(array.size)
            old = array.flat[place]
            array.flat[place] = rng.choice(_odd_values(old))
            new = array.flat[place]
        if repr(new) != repr(old):
            np.savez(file := io.BytesIO(), metadata=json.dumps(metadata), **changed)
            yield f"{name}: {old!r} became {new!r}", file.getvalue()
            count -= 1


def _places(holder, path=""):
    """The container, the key and the path of every value in some JSON."""
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key, f"{path}/{key}"
        if isinstance(value, dict | list):
            yield from _places(value, f"{path}/{key}")


def _odd_values(old):
    if old.dtype.kind == "f":
        return np.array([np.nan, np.inf, -np.inf, 0, -old, old + 1], old.dtype)
    return np.array([0, -1, int(old) - 1, int(old) + 1, 2**31 - 1, -(2**31)]).astype(old.dtype)


@contextlib.contextmanager
def time_limit(seconds=300):
    """End the process with a traceback if the block hangs, even inside compiled code."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
