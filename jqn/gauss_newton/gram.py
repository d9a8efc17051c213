"""The inner products of all rows of an array, in the fastest form for its size."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jqn.numerics import linalg, sharding
from jqn.tracing.jaxprs import count_elements

# A CPU multiplies up to this many rows and elements one row at a time. A matrix product would be a
# library call, which keeps XLA from compiling the loop around it to one kernel.
_MAX_SEQUENTIAL_ROW_COUNT, _MAX_SEQUENTIAL_SIZE = 16, 2**15
# From this many rows on, symmetry saves more than it costs to copy the halves.
_MIN_SPLIT_ROW_COUNT = 256


def compute_gram_matrix(rows: Array) -> Array:
    def multiply(left: Array, right: Array) -> Array:
        axes = tuple(range(1, rows.ndim))
        return linalg.contract(left, right, (axes, axes), sharding.get_replicated_sharding(rows))

    if sharding.get_device_count() > 1:
        return multiply(rows, rows)
    if len(rows) >= _MIN_SPLIT_ROW_COUNT:
        top, bottom = jnp.array_split(rows, 2)
        corner = multiply(bottom, top)
        return jnp.block(
            [[compute_gram_matrix(top), corner.T], [corner, compute_gram_matrix(bottom)]]
        )
    if len(rows) > _MAX_SEQUENTIAL_ROW_COUNT or count_elements(rows.shape) > _MAX_SEQUENTIAL_SIZE:
        return multiply(rows, rows)
    return lax.platform_dependent(
        cpu=lambda: lax.map(functools.partial(linalg.matvec, rows), rows),
        default=lambda: multiply(rows, rows),
    )
