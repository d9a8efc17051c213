"""Products with matrices, at full precision on every platform."""

from typing import Any

import numpy as np
from jax import Array, lax

from jqn.numerics.scalars import where


def contract(left: Array, right: Array, axes: Any, out_sharding: Any = None) -> Array:
    def multiply(precision: str) -> Array:
        return lax.dot_general(left, right, (axes, ((), ())), precision, out_sharding=out_sharding)

    if left.dtype == np.float64:
        return multiply("default")
    # Accelerators round float32 products unless told not to. A CPU never does, and asking it for
    # the highest precision selects a kernel that is ten times slower.
    return lax.platform_dependent(
        cpu=lambda: multiply("default"), default=lambda: multiply("highest")
    )


def matvec(matrix: Array, vector: Array) -> Array:
    return contract(matrix, vector, ((1,), (0,)))


def vecmat(vector: Array, matrix: Array) -> Array:
    return contract(vector, matrix, ((0,), (0,)))


def compute_inner_products(left: Array, right: Array) -> Array:
    """Of each row of `left` with each row of `right`, without a call to a matrix library."""
    return (left[:, None, :] * right[None, :, :]).sum(2)


def make_diagonal_matrix(diagonal: Array) -> Array:
    """Unlike `jnp.diag`, this fuses with whatever reads it."""
    shape = (diagonal.size, diagonal.size)
    return where(_is_on_diagonal(shape), lax.broadcast(diagonal, shape[:1]), 0)


def get_diagonal(matrix: Array) -> Array:
    """Unlike `jnp.diagonal`, this needs no gather."""
    return where(_is_on_diagonal(matrix.shape), matrix, 0).sum(1)


def _is_on_diagonal(shape: tuple[int, ...]) -> Array:
    return lax.broadcasted_iota(np.int32, shape, 0) == lax.broadcasted_iota(np.int32, shape, 1)
