"""Loops of one iteration, around code for which XLA's CPU backend would need many tasks.

It compiles a loop that calls no library and writes only small arrays into one kernel. Anywhere else
each operation is a task for a thread pool. A state has about 40 scalars to initialize, and those
tasks would take several times as long as the solve of a small problem.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import sharding, vectors

# A solve whose state has a larger array takes long beside those tasks, and is no single kernel.
_MAX_ARRAY_BYTES = 2**15
# A loop is no single kernel if two independent operations touch twice as many bytes each, even to
# read or write one row. An element of a batch then costs one or two microseconds more.
_MIN_HEAVY_BYTES = 2**17
# Fewer elements than this do not repay the tasks that start a group.
_MIN_GROUP_SIZE = 64


def is_small(state: Any) -> bool:
    sizes = (x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    return max(sizes) <= _MAX_ARRAY_BYTES and sharding.get_device_count() == 1


def is_large(vector: vectors.Vector) -> bool:
    """Whether arithmetic on `vector` cannot be part of one kernel."""
    return vectors.get_size(vector) >= vectors.LARGE_SIZE or sharding.get_device_count() > 1


def compute_in_place[Tree](function: Callable[..., Tree], buffers: Tree, *inputs: Any) -> Tree:
    """`function(*inputs)`, as a loop of one iteration that overwrites `buffers`."""
    return vectors.run_if(_make_opaque_true(), function, buffers, *inputs)


def update_in_place[Tree](function: Callable[..., Tree], state: Tree, *inputs: Any) -> Tree:
    """`function(state, *inputs)`, as a loop of one iteration."""
    return vectors.update_if(_make_opaque_true(), function, state, *inputs)


def run_branch[Tree](
    condition: Array, if_true: Callable[[], Tree], if_false: Callable[[], Tree]
) -> Tree:
    """`lax.cond`, for an `if_false` that is pure and cheap.

    Inside `shard_map`, `vmap` of `lax.cond` raises if the condition varies and an operand does not.
    """
    if sharding.get_varying_axes(condition):
        return vectors.run_if(condition, if_true, if_false())
    return lax.cond(condition, if_true, if_false)


def scan_range(
    function: Callable[[Any, Array], tuple[Any, Any]], carry: Any, length: int
) -> tuple[Any, Any]:
    """`lax.scan` over `range(length)`, in groups whose outputs are small enough for one kernel.

    No output is larger than an array of `carry`. The last index may be visited several times.
    """
    row_bytes = max(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(carry))
    max_size = _MIN_HEAVY_BYTES // row_bytes
    if length <= max_size or max_size < _MIN_GROUP_SIZE:
        return lax.scan(function, carry, lax.iota(jnp.uint32, length))
    # A size that divides `length` saves a copy of the outputs.
    size = min(range(max_size, max_size // 4, -1), key=lambda size: -length % size)
    return scan_groups(functools.partial(lax.scan, function), carry, length, size)


def scan_groups(
    function: Callable[[Any, Array], tuple[Any, Any]], carry: Any, length: int, size: int
) -> tuple[Any, Any]:
    """`lax.scan` over `range(length)`, where `function` maps `size` indices to as many rows."""

    def run_group(carry: Any, group: Array) -> tuple[Any, Any]:
        return function(carry, make_group_indices(group * size, size, length))

    carry, groups = lax.scan(run_group, carry, lax.iota(jnp.uint32, -(-length // size)))
    return carry, jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:length], groups)


def make_group_indices(start: Array, size: int, length: int) -> Array:
    """`size` indices of `range(length)` from `start` on, padded with the last index."""
    return jnp.minimum(start + lax.iota(start.dtype, size), length - 1)


def order_reads(array: Array, row: Array, index: Array) -> tuple[Array, Array]:
    """`row` of `array`, and `index` such that the next read with it waits for that row."""
    is_heavy = array.size * array.dtype.itemsize >= _MIN_HEAVY_BYTES
    if not (is_heavy and isinstance(row.dtype, np.dtype) and is_small(row)):
        return row, index
    row = vectors.materialize(row)
    return row, lax.select(vectors.make_true_after(row.ravel()[0]), index, lax.full_like(index, 0))


def _make_opaque_true() -> Array:
    """The barrier hides the trip count, or XLA would remove the loop."""
    return lax.optimization_barrier(jnp.bool_(True))
