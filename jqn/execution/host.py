"""Calling Python from compiled code."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import sharding
from jqn.numerics.trees import PyTree

_last_error: collections.deque[BaseException] = collections.deque(maxlen=1)


class HandleTable[Item](dict[int, Item]):
    """Host objects that compiled code names by an int32, so that one program serves them all."""

    def __init__(self) -> None:
        super().__init__()
        self._counter = itertools.count()

    def register(self, item: Item) -> int:
        handle = next(self._counter) % np.iinfo(np.int32).max
        self[handle] = item
        return handle


def call_host(function: Callable[..., PyTree], result_types: PyTree, *args: PyTree) -> PyTree:
    """`function(*args)` at run time, on NumPy arrays. Its results have `result_types`.

    It may run on a thread where x64 is off, so 64-bit numbers travel as bits in both directions.
    """
    structure: Any
    leaves, structure = jax.tree.flatten(lax.stop_gradient(args))
    arrays = list(map(jnp.asarray, leaves))
    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    is_x64 = jax.enable_x64.value

    def call_with_bits(*received: Array) -> PyTree:
        with jax.enable_x64(is_x64):
            try:
                results = function(*structure.unflatten(map(_decode, received, types, strict=True)))
            except BaseException as error:
                _last_error.append(error)
                raise
        return jax.tree.map(_encode_result, result_types, results)

    bit_types = jax.tree.map(lambda like: jax.eval_shape(_encode, like), result_types)
    results = jax.experimental.io_callback(call_with_bits, bit_types, *map(_encode, arrays))
    return jax.tree.map(_decode_result, result_types, results)


@contextlib.contextmanager
def reraise_host_errors() -> Iterator[None]:
    """If a program that runs here fails in `call_host`, raise that error and not JAX's wrapper."""
    _last_error.clear()
    try:
        yield
    except jax.errors.JaxRuntimeError:
        if _last_error:
            raise _last_error.pop() from None
        raise


def is_first_device(axes: frozenset[Any] | None = None) -> Array:
    """Whether this device comes first along these axes of a `shard_map`, or along all."""
    axes = frozenset(jax.sharding.get_abstract_mesh().manual_axes) if axes is None else axes
    return lax.axis_index(tuple(sorted(axes))) == 0 if axes else jnp.array(True)


def get_replicated_axes(array: Array) -> frozenset[Any]:
    """The axes of a `shard_map` along which `array` is known to be the same on every device."""
    return sharding.get_varying_axes(is_first_device()) - sharding.get_varying_axes(array)


def _is_64_bit(dtype: Any) -> bool:
    return dtype.name in ("float64", "complex128", "int64", "uint64")


def _encode(array: Array) -> Array:
    if not isinstance(array.dtype, np.dtype):
        return jax.random.key_data(array)
    if not _is_64_bit(array.dtype):
        return array
    parts = jnp.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
    return lax.bitcast_convert_type(parts, np.uint32)


def _decode(received: Array, like: Any) -> Any:
    if not isinstance(like.dtype, np.dtype):  # a random key
        return jax.random.wrap_key_data(received, dtype=like.dtype)
    array = np.array(received, order="C")
    return (
        array.reshape(-1).view(like.dtype).reshape(like.shape) if _is_64_bit(like.dtype) else array
    )


def _encode_result(like: Any, result: Any) -> np.ndarray:
    array = np.array(result, like.dtype, order="C")
    return (
        array.reshape(-1).view(np.uint32).reshape(*like.shape, 2)
        if _is_64_bit(like.dtype)
        else array
    )


def _decode_result(like: Any, bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, like.dtype) if _is_64_bit(like.dtype) else bits
