"""A rank-revealing factorization of a small Hessian, accurate beyond a condition number of 1/eps.

It builds a basis B, in rows, that is conjugate in H: BHBᵀ = diag(I, R). Then H⁺ = Σ bbᵀ over the
rows with positive curvature, and the Schur complement R holds what is null or negative.

Forming H rounds away every eigenvalue below eps ‖H‖. A product along a nearly null direction does
not, because a loss applies its data to the vector first. So if the first pass finds a small pivot,
a second pass measures H again in the basis from the first. Where products are costly, it measures
only the rows that the first left unresolved, since symmetry gives their columns.

It uses array operations only. A LAPACK call would keep XLA from compiling a small solve to one
kernel, and would take a batch one element at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import linalg, sharding
from jqn.numerics.scalars import maximum, where

# In a matrix with a unit diagonal, a pivot below this many times its relative error is noise.
_MIN_PIVOT_FACTOR = 16
MAX_PASS_COUNT = 2


class Factorization(NamedTuple):
    basis: Array  # B
    projected: Array  # BHBᵀ, with zeros in the place of I
    is_positive: Array  # for each row of B
    diagonal: Array  # |Hᵢᵢ|
    pass_count: Array
    product_count: Array

    @property
    def squared_lengths(self) -> Array:
        """bᵀ diag(H) b for each row b. It is the inverse of a positive row's relative curvature."""
        return (self.basis * self.basis * self.diagonal[None]).sum(1)

    def solve(self, vector: Array) -> Array:
        """H⁺v, over the directions with positive curvature."""
        coefficients = where(self.is_positive, linalg.matvec(self.basis, vector), 0)
        return linalg.vecmat(coefficients, self.basis)


def factorize_hessian(
    multiply_rows: Callable[[Array], Array],
    is_free: Array,
    like: Array,
    product_error: Array | float,
    min_curvature: Array | float,
    max_pass_count: Array | int,
    *,
    skip_resolved_rows: bool,
) -> Factorization:
    """`multiply_rows(B)` is BH, with the relative error `product_error`. `like` has H's row type.

    A direction whose curvature relative to the diagonal is below `min_curvature` counts as null.
    B has a zero row for each variable that is not free. A zero row needs no product.
    """

    def run_pass(carry: tuple[Factorization, Array, Array]) -> tuple[Factorization, Array, Array]:
        previous, basis, is_measured = carry[0], carry[0].basis, carry[2]
        rows = jnp.where(is_measured[:, None], basis, 0) if skip_resolved_rows else basis
        projected = linalg.compute_inner_products(basis, multiply_rows(rows))
        if skip_resolved_rows:
            known = jnp.where(is_measured[:, None], projected.T, identity)
            projected = jnp.where(is_measured[None], projected, known)
        # Where the loss has no second derivative, the variable counts as having no curvature.
        projected = 0.5 * (projected + projected.T)
        projected = where(lax.is_finite(projected), projected, 0)
        curvatures = linalg.get_diagonal(projected)
        diagonal = where(previous.pass_count == 0, abs(curvatures), previous.diagonal)
        floor = min_curvature * previous._replace(diagonal=diagonal).squared_lengths
        magnitudes = maximum(abs(curvatures), floor)
        scale = where(magnitudes > 0, lax.rsqrt(magnitudes), 1)
        min_pivots = maximum(floor * scale * scale, _MIN_PIVOT_FACTOR * product_error)
        projected, basis, is_positive = eliminate(
            scale[:, None] * projected * scale[None], scale[:, None] * basis, min_pivots
        )
        factorization = Factorization(
            basis=basis,
            projected=projected,
            is_positive=is_positive,
            diagonal=diagonal,
            pass_count=previous.pass_count + 1,
            product_count=previous.product_count + is_measured.sum(dtype=np.int32),
        )
        # An inverse from one pass has a relative error of about product_error / curvature.
        min_resolved = factorization.squared_lengths * product_error**0.5
        is_resolved = is_positive & (min_resolved < 1)
        # Where curvature is clearly negative, also beside the largest, pivots on nearly null rows
        # would only obscure it.
        min_relevant = _MIN_PIVOT_FACTOR * product_error * diagonal.max() * (basis * basis).sum(1)
        is_indefinite = linalg.get_diagonal(projected) < -maximum(min_resolved, min_relevant)
        is_done = (is_resolved | (diagonal == 0)).all() | is_indefinite.any()
        return factorization, ~is_done, is_free & ~is_resolved if skip_resolved_rows else is_free

    zeros = jnp.zeros_like(like)
    identity = linalg.make_diagonal_matrix(zeros + is_free)
    start = Factorization(
        basis=identity,
        projected=0 * identity,
        is_positive=zeros > 0,
        diagonal=zeros,
        pass_count=jnp.zeros((), np.int32),
        product_count=jnp.zeros((), np.int32),
    )
    return lax.while_loop(
        lambda carry: carry[1] & (carry[0].pass_count < max_pass_count),
        run_pass,
        sharding.mark_varying(sharding.attach_mesh((start, jnp.array(True), is_free))),
    )[0]


def find_negative_curvature(factorization: Factorization) -> tuple[Array, Array]:
    """The vector bᵢ or bᵢ ± bⱼ of the rows that are not positive with the least vᵀHv, and vᵀHv.

    No diagonal element of R is positive, so if R is not zero one of these has negative curvature.
    """
    basis, projected, is_positive, *_ = factorization
    size, diagonal = len(basis), linalg.get_diagonal(projected)
    # For i = j this is the curvature of 2bᵢ, if that is negative.
    pairs = diagonal[:, None] + diagonal[None] - 2 * abs(projected)
    pairs = where(is_positive[:, None] | is_positive[None], np.inf, pairs).ravel()
    flat_index, indices = lax.argmin(pairs, 0, np.int32), lax.iota(np.int32, size)
    row, column = lax.div(flat_index, np.int32(size)), lax.rem(flat_index, np.int32(size))
    first, second = ((indices == index).astype(basis.dtype) for index in (row, column))
    is_opposed = (row != column) & ((first[:, None] * projected * second[None]).sum() > 0)
    weights = where(is_positive, 0, first + where(is_opposed, -second, second))
    return linalg.vecmat(weights, basis), (weights[:, None] * projected * weights[None]).sum()


def eliminate(matrix: Array, basis: Array, min_pivots: Array) -> tuple[Array, Array, Array]:
    """Symmetric elimination with diagonal pivoting (Higham, 1990), applied to `basis` too."""
    size = len(matrix)
    indices = lax.iota(np.int32, size)

    def eliminate_row(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        matrix, basis, is_positive = carry
        pivots = linalg.get_diagonal(matrix)
        pivots = where(is_positive | ~(pivots > min_pivots), 0, pivots)
        index = lax.argmax(pivots, 0, np.uint32)
        pivot, row, basis_row = (
            lax.dynamic_index_in_dim(array, index, keepdims=False)
            for array in (pivots, matrix, basis)
        )
        root = where(pivot > 0, lax.rsqrt(pivot), 0)
        is_pivot = (indices == index.astype(np.int32)) & (pivot > 0)
        multipliers = where(is_positive | is_pivot, 0, row * root)
        is_kept = lax.broadcast_in_dim(~is_pivot, matrix.shape, (0,))
        basis = where(
            is_kept, basis - multipliers[:, None] * (root * basis_row)[None], root * basis
        )
        matrix = where(is_kept & is_kept.T, matrix - multipliers[:, None] * multipliers[None], 0)
        return matrix, basis, is_positive | is_pivot

    start = sharding.mark_varying((matrix, basis, min_pivots < 0))
    return lax.fori_loop(0, size, eliminate_row, sharding.attach_mesh(start))
