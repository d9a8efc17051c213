"""Products with the stored pairs of L-BFGS. Each block has a first axis with one row per pair."""

import functools

from jax import Array, lax

from jqn.numerics import linalg, sharding, vectors
from jqn.numerics.vectors import Vector

# A sum of more rows than this reads too many streams at once for a CPU's prefetcher.
_MAX_UNROLLED_ROW_COUNT = 20
# For shorter rows, the sum would save only microseconds.
_MIN_UNROLLED_ROW_SIZE = 2**13


def multiply_rows(rows: Vector, vector: Vector) -> Array:
    """The inner product of each row with `vector`."""

    def multiply_block(rows: Array, block: Array) -> Array:
        block = block.reshape(rows.shape[1:])
        axes = tuple(range(1, rows.ndim)), tuple(range(block.ndim))
        return linalg.contract(rows, block, axes, sharding.get_replicated_sharding(block))

    first, *rest = vectors.map_blocks(multiply_block, rows, vector)
    return sum(rest, first)


def combine_rows(weights: Array, rows: Vector, like: Vector) -> Vector:
    """The weighted sum of the rows."""

    def combine_block(rows: Array, like: Array) -> Array:
        operands = weights.astype(rows.dtype), rows
        if len(rows) > _MAX_UNROLLED_ROW_COUNT or like.size < _MIN_UNROLLED_ROW_SIZE:
            return linalg.vecmat(*operands).reshape(like.shape)
        combined = lax.platform_dependent(*operands, cpu=_add_rows, default=linalg.vecmat)
        return combined.reshape(like.shape)

    return vectors.map_blocks(combine_block, rows, like)


def _add_rows(weights: Array, rows: Array) -> Array:
    """Unlike a matrix product, this runs on all cores and fuses with the kernel that reads it."""
    return functools.reduce(lax.add, map(lax.mul, weights, rows, strict=True))
