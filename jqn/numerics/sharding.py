"""What the solver needs to know when arrays may be sharded over several devices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jqn.numerics.trees import PyTree, is_traced

# A traced leaf may be sharded without showing it. From this size on, that is assumed.
_MIN_SHARDED_SIZE = 256
_AUX_KEY = jax.tree_util.GetAttrKey("aux")


def get_device_count() -> int:
    """The number of devices that an array here can be sharded over."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return jax.device_count()
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def may_be_sharded(leaf: Array) -> bool:
    if isinstance(leaf, np.ndarray):
        return False
    if not isinstance(leaf, jax.core.Tracer):
        return not leaf.sharding.is_fully_replicated
    sharding = jax.typeof(leaf).sharding
    if sharding.mesh.are_all_axes_explicit:
        return any(sharding.spec)
    min_size = _MIN_SHARDED_SIZE if sharding.mesh.empty else 2
    return get_device_count() > 1 and leaf.size >= min_size


def is_readable(array: Any) -> bool:
    """Whether this process can read all of `array`."""
    if isinstance(array, Array) and not isinstance(array, jax.core.Tracer):
        return array.is_fully_addressable or array.is_fully_replicated
    return isinstance(array, np.ndarray)


def get_explicit_mesh(tree: PyTree) -> AbstractMesh | None:
    """The mesh of any leaf whose sharding is part of its type."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def with_argument_mesh(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function`, with the explicit mesh of its arguments also for the arrays that it creates."""

    @functools.wraps(function)
    def call_in_mesh(*args: PyTree) -> PyTree:
        mesh = get_explicit_mesh(args)
        if mesh is None:
            return function(*args)
        with jax.sharding.use_abstract_mesh(mesh):
            return function(*args)

    return call_in_mesh


def attach_mesh(tree: PyTree) -> PyTree:
    """Constants have no mesh, which `vmap` needs to shard a loop's carry. A select adds it."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return tree
    condition = jnp.zeros(1, bool, out_sharding=PartitionSpec(None))[0]
    return jax.tree.map(lambda leaf: lax.select(condition, leaf, leaf), tree)


def restore_shardings(arrays: Sequence[Array], like: Sequence[Array]) -> list[Array]:
    """Undo XLA's choice of shardings for results, where those of the inputs are known."""

    def restore(array: Array, original: Array) -> Array:
        if is_traced((array, original)) or original.sharding.num_devices == 1:
            return array
        return jax.device_put(array, original.sharding)

    return list(map(restore, arrays, like, strict=True))


def get_replicated_sharding(like: Array) -> NamedSharding | None:
    """The `out_sharding` for a contraction with `like`, where JAX demands one."""
    sharding = jax.typeof(like).sharding
    return sharding.update(spec=PartitionSpec()) if any(sharding.spec) else None


def replicate(array: Array) -> Array:
    """`array` without an explicit sharding."""
    sharding = get_replicated_sharding(array)
    return array if sharding is None else jax.sharding.reshard(array, sharding)


def shard_like(array: Array, like: Array) -> Array:
    """Undo `replicate`."""
    sharding = jax.typeof(like).sharding
    return jax.sharding.reshard(array, sharding) if any(sharding.spec) else array


def get_varying_axes(tree: PyTree) -> frozenset[Any]:
    """The axes of a `shard_map` along which anything in `tree` differs between devices."""
    return frozenset().union(
        *(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree))
    )


def mark_varying(tree: PyTree, axes: frozenset[Any] = frozenset()) -> PyTree:
    """`tree` with each leaf marked as varying along `axes`, and wherever any other leaf is.

    Under `shard_map`, a loop's carry must have from the start the marks that it will get. A field
    named `aux` adds no axes: it does not affect the solve, and may vary where the loss does not.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    items = jax.tree.leaves_with_path(tree)
    axes |= get_varying_axes([leaf for path, leaf in items if _AUX_KEY not in path])

    def mark_leaf(leaf: Array) -> Array:
        missing = tuple(sorted(axes - get_varying_axes(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark_leaf, tree)


def make_zero_rows(row_count: int, like: Array) -> Array:
    """`row_count` rows of zeros, each sharded like `like`."""
    return lax.broadcast(jnp.zeros_like(like), (row_count,))
