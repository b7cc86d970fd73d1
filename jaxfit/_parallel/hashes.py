"""Hashes of arrays, and of what a user's function computes."""

import hashlib
import re
import secrets
from collections.abc import Iterator
from types import FunctionType

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfit._parallel.pytree import is_traced

ADDRESS = r" at 0x\w+"
"""A pattern for the memory address in an object's `repr`, which differs from run to run."""
PLAIN_FORMULA, HOLDS_ARRAYS = "plain formula ", "holds arrays "
"""How a `fingerprint` begins. The second is for a function that closes over arrays, or that refers
to objects of its own process. A program that calls one must not be written to disk."""
_BLOCK_BYTES = 2**26
"""`digest` copies at most this much of an array to the host at a time."""


def fingerprint(traced: ClosedJaxpr) -> object:
    """A key that is equal for two jaxprs if they compute the same, constants included.

    `jit` tells functions apart by identity alone, so it would reuse an old program after a change
    to a variable that the function reads. A jaxpr that closes over a tracer gets a new `object()`,
    which equals nothing else.
    """
    constants, text = _constants(traced), str(traced)
    if is_traced(constants):
        return object()
    # The addresses of functions, such as callbacks, follow the digest and do not enter it, so that
    # the digest is the same in another run.
    addresses = re.findall(ADDRESS, text)
    if not all(map(_is_known_by_address, _callbacks(traced))):
        addresses.append(f" at 0x{secrets.token_hex(8)}")
    holds_arrays = any(getattr(constant, "size", 1) > 1 for constant in constants)
    kind = HOLDS_ARRAYS if holds_arrays or addresses else PLAIN_FORMULA
    return kind + digest(re.sub(ADDRESS, "", text), *constants) + "".join(addresses)


def _constants(traced: ClosedJaxpr) -> list[object]:
    """The arrays that a jaxpr closes over, with those of the jaxprs inside it."""
    constants = list(getattr(traced, "consts", ()))
    for equation in traced.eqns:
        for inner in inner_jaxprs(equation):
            constants += _constants(inner)
    return constants


def _callbacks(traced: ClosedJaxpr) -> Iterator[object]:
    """The Python objects that a jaxpr calls as it runs."""
    for equation in traced.eqns:
        if (callback := equation.params.get("callback")) is not None:
            yield getattr(callback, "callback_func", callback)
        for inner in inner_jaxprs(equation):
            yield from _callbacks(inner)


def _is_known_by_address(callback: object) -> bool:
    """A method or a closure may print as another does, or take the address of one that is gone."""
    return isinstance(callback, FunctionType) and "<" not in callback.__qualname__


def inner_jaxprs(equation: JaxprEqn) -> Iterator[ClosedJaxpr]:
    """The bodies of a call, a loop or a branch."""
    for value in equation.params.values():
        for part in value if isinstance(value, tuple) else [value]:
            if hasattr(part, "eqns"):
                yield part


def digest(*values: object) -> str:
    """A hash of strings and arrays. Of a sharded array, it covers this process's shards."""
    hashed = hashlib.sha256()
    for value in map(_key_data, values):
        for block in _blocks(value) if isinstance(value, jax.Array) else [value]:
            array = np.asarray(block.encode() if isinstance(block, str) else block)
            hashed.update(f"{array.dtype}{array.shape}".encode())
            hashed.update(array.ravel().view(np.uint8).data)
    return hashed.hexdigest()


def _blocks(array: jax.Array) -> Iterator[jax.Array]:
    """This process's shards of `array`, cut into blocks.

    An array on a GPU would keep any copy that the host took of the whole of it.
    """
    for shard in array.addressable_shards[: 1 if array.is_fully_replicated else None]:
        data = shard.data
        if data.nbytes <= _BLOCK_BYTES:
            yield data
            continue
        axis, length = int(np.argmax(data.shape)), max(data.shape)
        size = max(1, length * _BLOCK_BYTES // data.nbytes)
        for first in range(0, length, size):
            with jax.core.eval_context():
                block = jax.lax.dynamic_slice_in_dim(data, first, size, axis)
            yield block


def _key_data(value: object) -> object:
    """The integers behind a random key. Any other value is returned as it is."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(value)
    return value
