"""Small factorizations that stay accurate where JᵀJ is singular to the working precision.

They use array operations only. A LAPACK call would keep XLA from compiling a small solve to one
kernel, and would take a batch one element at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import linalg, sharding
from jqn.numerics.scalars import where

# A bound on the rounding errors in a Gram matrix with a unit diagonal: ulps, and ulps per column.
_SHIFT_ULPS, _SHIFT_ULPS_PER_COLUMN = 4, 1
# The shift is negligible below this fraction of the least eigenvalue.
_NEGLIGIBLE_SHIFT_FRACTION = 0.01
# Each pass divides the condition number by about 1/√σ, so three reach the rounding error of J.
_MAX_PASS_COUNT = 3
# A column that differs from a combination of the others by this many ulps is dependent on them.
_MIN_PIVOT_ULPS = 16


class _Whitening(NamedTuple):
    factor: Array
    basis: Array  # F⁻ᵀ
    remaining_count: Array


def factorize_gram(compute_gram: Callable[[Array], Array], like: Array, eps: float) -> Array:
    """F with FᵀF = JᵀJ, by shifted Cholesky QR (Fukaya and others, 2020).

    `compute_gram(W)` is AᵀA for A = JWᵀ, with errors that are relative to the columns of A.
    Starting from F = I, each pass takes W = F⁻ᵀ, and multiplies F by the Cholesky factor of
    AᵀA + σ diag(AᵀA). A well-conditioned J needs one pass.
    """
    size = len(like)
    shift = (_SHIFT_ULPS + _SHIFT_ULPS_PER_COLUMN * size) * eps
    identity = linalg.make_diagonal_matrix(jnp.ones(size, like.dtype))

    def run_pass(old: _Whitening) -> _Whitening:
        gram = compute_gram(old.basis)
        gram = where(lax.is_finite(gram), gram, 0)
        triangle, inverse = _factorize_cholesky(gram + shift * (identity * gram))
        # The trace of the inverse of the scaled matrix bounds its largest eigenvalue.
        inverse_norm = (inverse * inverse * linalg.get_diagonal(gram)[None]).sum()
        is_resolved = ~(shift * inverse_norm > _NEGLIGIBLE_SHIFT_FRACTION)
        return _Whitening(
            factor=linalg.compute_inner_products(triangle, old.factor.T),
            basis=linalg.compute_inner_products(inverse, old.basis.T),
            remaining_count=where(is_resolved, 0, old.remaining_count - 1),
        )

    start = _Whitening(identity, identity, jnp.int32(_MAX_PASS_COUNT))
    start, _ = sharding.mark_varying(sharding.attach_mesh((start, like)))
    return lax.while_loop(lambda state: state.remaining_count > 0, run_pass, start).factor


def invert_damped(factor: Array, damping: Array, is_free: Array) -> Array:
    """W with WᵀW = (FᵀF + λI)⁻¹ over the free variables. A dependent column gives a zero row.

    This is R⁻ᵀ from modified Gram–Schmidt (Björck, 1967) on F stacked on √λ I.
    """
    size, mask = len(factor), is_free.astype(factor.dtype)
    weights = jnp.where(lax.iota(np.int32, 2 * size) < size, 1, damping)
    min_pivots = (_MIN_PIVOT_ULPS * np.finfo(factor.dtype).eps) ** 2 * (factor * factor).sum(0)

    def measure(columns: Array, pivot: Array) -> Array:
        return linalg.matvec(columns, weights * pivot)

    columns = lax.concatenate([mask[:, None] * factor.T, linalg.make_diagonal_matrix(mask)], 1)
    return _eliminate(columns, measure, min_pivots)[:, size:]


def _factorize_cholesky(matrix: Array) -> tuple[Array, Array]:
    """The upper factor T, and T⁻ᵀ. A pivot that is not positive gives a zero row in both."""
    size = len(matrix)
    rows = lax.concatenate([matrix, linalg.make_diagonal_matrix(jnp.ones_like(matrix[0]))], 1)
    rows = _eliminate(rows, lambda _, pivot: pivot[:size], jnp.zeros_like(matrix[0]))
    return jnp.triu(rows[:, :size]), rows[:, size:]


def _eliminate(rows: Array, measure: Callable[[Array, Array], Array], min_pivots: Array) -> Array:
    """Normalize each row in turn, and remove it from the later ones.

    `measure(rows, row)` gives the inner product of each of them with that row.
    """
    indices = lax.iota(np.uint32, len(rows))

    def eliminate_row(index: Array, rows: Array) -> Array:
        row = lax.dynamic_index_in_dim(rows, index, keepdims=False)
        products = measure(rows, row)
        pivot, min_pivot = (
            lax.dynamic_index_in_dim(array, index, keepdims=False)
            for array in (products, min_pivots)
        )
        root = where(pivot > min_pivot, lax.rsqrt(pivot), 0)
        kept = (indices != index).astype(rows.dtype)
        multipliers = where(indices > index, -products * root * root, (1 - kept) * root)
        return kept[:, None] * rows + multipliers[:, None] * row[None]

    return lax.fori_loop(np.uint32(0), np.uint32(len(rows)), eliminate_row, rows)
