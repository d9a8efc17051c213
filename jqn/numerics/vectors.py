"""Arithmetic on vectors. A vector is a short tuple of real arrays, its blocks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jqn.numerics import sharding

type Vector = tuple[Array, ...]
type Operator = Callable[[Vector], Vector]

# Below this many components an operation costs more to compile and launch than to run. From it on,
# a CPU calls a library for a sum.
LARGE_SIZE = 2**12
# From this size on, separate sums are faster than a variadic one, which XLA does not vectorize.
_SEPARATE_SUMS_SIZE = 33
# From this size on, separate maxima are faster too, because they can use several threads.
_SEPARATE_MAXIMA_SIZE = 2**21


def get_arithmetic_dtype(*dtypes: Any) -> np.dtype:
    """The widest of `dtypes`, and at least float32."""
    return np.dtype(np.float64 if np.float64 in dtypes else np.float32)


def promote_block(block: Array) -> Array:
    return block.astype(get_arithmetic_dtype(block.dtype))


def promote(vector: Vector) -> Vector:
    """`vector` with its half-precision blocks in float32."""
    return tuple(map(promote_block, vector))


def get_size(vector: Vector) -> int:
    return sum(block.size for block in vector)


def has_large_array(tree: Any) -> bool:
    return any(leaf.size >= LARGE_SIZE for leaf in jax.tree.leaves(tree))


def map_blocks(function: Callable[..., Array], *vectors: Vector) -> Vector:
    return tuple(map(function, *vectors, strict=True))


def cast(vector: Vector, like: Vector) -> Vector:
    return map_blocks(lambda block, other: block.astype(other.dtype), vector, like)


def scale_block(factor: Array, block: Array) -> Array:
    """`factor * block`, without promoting a block that is narrower than the scalar."""
    return factor.astype(block.dtype) * block


def scale(factor: Array, vector: Vector) -> Vector:
    return tuple(scale_block(factor, block) for block in vector)


def multiply(left: Vector, right: Vector) -> Vector:
    return map_blocks(lax.mul, left, right)


def subtract(left: Vector, right: Vector) -> Vector:
    return map_blocks(lax.sub, left, right)


def add_scaled(vector: Vector, factor: Array, other: Vector) -> Vector:
    return map_blocks(lax.add, vector, scale(factor, other))


def apply_mask(mask: Vector, vector: Vector) -> Vector:
    """`vector` with zeros where `mask` is false, even in the place of a NaN."""
    return map_blocks(lambda m, block: lax.select(m, block, lax.full_like(block, 0)), mask, vector)


def dot(dtype: Any, left: Vector, right: Vector) -> Array:
    return reduce(dtype, sums=[multiply(left, right)])[0]


def compute_max_norm(dtype: Any, vector: Vector) -> Array:
    return reduce(dtype, max_norms=[vector])[0]


def has_any(mask: Vector) -> Array:
    return compute_max_norm(np.float32, tuple(block.astype(np.float32) for block in mask)) > 0


def full_like(vector: Vector, value: float) -> Vector:
    return tuple(lax.full_like(block, value) for block in vector)


def flatten(vector: Vector, dtype: Any) -> Array:
    """All components in one array, which is replicated, as a dense matrix needs."""
    return lax.concatenate([sharding.replicate(b).astype(dtype).ravel() for b in vector], 0)


def unflatten(flat: Array, like: Vector) -> Vector:
    pieces = lax.split(flat, [block.size for block in like])
    return map_blocks(
        lambda piece, b: sharding.shard_like(piece.reshape(b.shape).astype(b.dtype), b),
        tuple(pieces),
        like,
    )


def make_pseudorandom(like: Vector, seed: Array | int) -> Vector:
    """Magnitudes from ½ to 1½ with random signs, from an integer hash.

    `jax.random` is far slower to compile and to run.
    """

    def make_block(block_index: int, block: Array) -> Array:
        stream = lax.convert_element_type(seed, np.uint32) + np.uint32(1 + 64 * block_index)
        # Reshaped before the sum, the indices would be hoisted out of all loops and stored.
        bits = lax.iota(np.uint32, math.prod(block.shape)) + stream * np.uint32(0x9E3779B9)
        bits = bits.reshape(block.shape)
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):
            bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
        uniform = lax.bitcast_convert_type(bits, np.int32).astype(block.dtype) * 2.0**-31
        return sharding.shard_like(lax.select(uniform < 0, uniform - 0.5, uniform + 0.5), block)

    return tuple(make_block(*item) for item in enumerate(like))


def select[Tree](condition: Array | None, if_true: Tree, if_false: Tree) -> Tree:
    """A selection between two pytrees. A `condition` of None is statically true."""
    if condition is None:
        return if_true
    return jax.tree.map(functools.partial(lax.select, condition), if_true, if_false)


def select_changed[Tree](mask: Array | None, new: Tree, old: Tree) -> Tree:
    """`select`, which passes over no array that the two trees share, such as a history."""
    return jax.tree.map(lambda a, b: a if a is b else select(mask, a, b), new, old)


def replace_if[Tree](
    condition: Array, make: Callable[..., Tree], value: Tree, *inputs: Any
) -> Tree:
    """`make(*inputs)` if `condition` holds, or else `value`, without a pass over large arrays.

    On an accelerator the loop of `run_if` would cost a round trip to the host.
    """

    def select_value() -> Tree:
        return select(condition, make(*inputs), value)

    if not has_large_array(value):
        return select_value()
    return lax.platform_dependent(
        cpu=lambda: run_if(condition, make, value, *inputs), default=select_value
    )


def compute_if(condition: Array, make: Callable[[], Array], default: Array) -> Array:
    """`make()` if `condition` holds, or else `default`, for a small result that is rarely needed.

    A CPU skips the work. On an accelerator the branch would cost a round trip to the host.
    """
    make = jax.jit(make, inline=True)  # one trace serves both platforms
    return lax.platform_dependent(
        cpu=lambda: lax.cond(condition, make, lambda: default),
        default=lambda: lax.select(condition, make(), default),
    )


def run_if[Tree](condition: Array, make: Callable[..., Tree], value: Tree, *inputs: Any) -> Tree:
    """`make(*inputs)` if `condition` holds, or else `value`, as a loop of at most one iteration.

    XLA leaves the arrays of a loop untouched if it does not run, while `lax.cond` copies them.
    And under `vmap` the loop is skipped if no batch element needs it.
    """
    return update_if(condition, lambda _, *operands: make(*operands), value, *inputs)


def update_if[Tree](
    condition: Array, update: Callable[..., Tree], value: Tree, *inputs: Any
) -> Tree:
    """`run_if` for `update(value, *inputs)`, which can overwrite the arrays of `value`."""

    def run_once(carry: tuple[Array, Tree]) -> tuple[Array, Tree]:
        # The barrier keeps XLA from hoisting the work out of the loop, where it would always run.
        is_pending, operands = lax.optimization_barrier((carry[0], inputs))
        return ~is_pending, update(carry[1], *operands)

    carry = sharding.mark_varying((condition, value))
    return lax.while_loop(lambda carry: carry[0], run_once, carry)[1]


def recompute_from[Tree](inputs: Tree, dependency: Any = ()) -> Tree:
    """`inputs`, such that XLA keeps nothing in memory that was computed from them elsewhere.

    It merges equal operations and hoists them out of loops. With a `dependency` on the loop's
    carry, what is computed from the result stays in the loop.
    """
    return lax.optimization_barrier((inputs, dependency))[0]


def delay[Tree](arrays: Tree, dependency: Array) -> Tree:
    """`arrays`, such that nothing is computed from large ones before the scalar `dependency`.

    A CPU schedules each operation as early as it can, and holds the result until its last use. A
    barrier is removed before that, so this is a selection whose condition is always true.
    """
    if not has_large_array(arrays):
        return arrays
    zeros = jax.tree.map(lambda array: lax.full_like(array, 0), arrays)
    return select(make_true_after(dependency), arrays, zeros)


def make_true_after(dependency: Array) -> Array:
    """True, as the result of an operation on the scalar `dependency`."""
    return (dependency != 0) | lax.optimization_barrier(np.True_)


def materialize[Tree](arrays: Tree) -> Tree:
    """`arrays`, all stored before any is used. XLA would compute them again in each reader."""
    return lax.optimization_barrier(arrays)


def duplicate[Tree](arrays: Tree) -> tuple[Tree, Tree]:
    """A copy to read, and the original for a loop to overwrite.

    Left to itself, XLA would copy a large array both into that loop and out of it.
    """
    if not has_large_array(arrays):
        return arrays, arrays
    one = materialize(lax.full((), 1, np.float32))  # a plain copy would be elided
    return materialize((jax.tree.map(functools.partial(scale_block, one), arrays), arrays))


def reduce(
    dtype: Any, sums: Sequence[Vector] = (), max_norms: Sequence[Vector] = ()
) -> list[Array]:
    """The sum of each vector in `sums`, then the ∞-norm of each in `max_norms`.

    A maximum may miss a NaN, so test finiteness on a sum.
    """

    def reduce_blocks(*blocks: Array) -> list[Array]:
        terms, magnitudes, size = blocks[: len(sums)], blocks[len(sums) :], blocks[0].size
        # XLA gathers the shards of a variadic reduction, and not those of a single one.
        if size >= _SEPARATE_MAXIMA_SIZE or sharding.get_device_count() > 1:
            totals = [b.sum() for b in terms] + [b.max(initial=0) for b in magnitudes]
        elif size < _SEPARATE_SUMS_SIZE:
            totals = _reduce_variadic(len(sums), [b.astype(dtype) for b in blocks])
        elif len(magnitudes) == 1:  # XLA's kernel for a single maximum is slower than for two
            totals = [*(b.sum() for b in terms), lax.max(*_reduce_variadic(0, magnitudes * 2))]
        else:
            totals = [*(b.sum() for b in terms), *(magnitudes and _reduce_variadic(0, magnitudes))]
        return [total.astype(dtype) for total in totals]

    absolute = [map_blocks(lax.abs, vector) for vector in max_norms]
    partial_results = map(reduce_blocks, *sums, *absolute, strict=True)
    return functools.reduce(functools.partial(_combine, len(sums)), partial_results)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _reduce_variadic(sum_count: int, blocks: Sequence[Array]) -> list[Array]:
    """In one pass, the sums of the first `sum_count` blocks and the maxima of the rest."""
    zeros = [np.zeros((), block.dtype) for block in blocks]
    combine = functools.partial(_combine, sum_count)
    return lax.reduce(list(blocks), zeros, combine, range(blocks[0].ndim))


@_reduce_variadic.defjvp
def _differentiate_reduction(sum_count: int, primals: Any, tangents: Any) -> Any:
    """JAX's own rule for `lax.reduce` raises if only some operands have a tangent."""

    def reduce_separately(blocks: Sequence[Array]) -> list[Array]:
        return [b.sum() if i < sum_count else b.max(initial=0) for i, b in enumerate(blocks)]

    return jax.jvp(reduce_separately, primals, tangents)


def _combine(sum_count: int, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    pairs = enumerate(zip(left, right, strict=True))
    return [(lax.add if index < sum_count else lax.max)(*pair) for index, pair in pairs]
