"""A preconditioner for G = JJᵀ that is exact where G is banded, as in collocation.

Constraints that chain N time steps give G a condition number of N², so plain CG takes N steps.
If G is block tridiagonal, products with 3b vectors give all of its blocks of size b (Curtis, Powell
and Reid, 1974). One more product shows the rows that reach further, and those keep only their
diagonal. What remains is a principal submatrix of G, with the block Cholesky factor W⁻¹(I + F):

    Cₖ = Gₖ,ₖ₋₁ Wₖ₋₁ᵀ          Wₖ = chol(Gₖₖ − CₖCₖᵀ)⁻¹          Fₖ = WₖCₖ
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.constraints.functions import RowLayout
from jqn.constraints.jacobian import MAX_DENSE_ROW_COUNT, FlatOperator
from jqn.numerics import linalg, sharding, vectors

# b. It covers the defects of up to 8 states, each of which shares variables with two time steps.
_BLOCK_SIZE = 16
# A row is in the band if its product is reproduced to eps to this power.
_AGREEMENT_EXPONENT = 0.5
# The diagonal grows by eps to this power, so that redundant rows leave a positive pivot.
_SHIFT_EXPONENT = 0.8


def make_banded_preconditioner(
    multiply: FlatOperator, diagonal: Array, rows: RowLayout, eps: float
) -> FlatOperator:
    """`multiply` applies G, and `diagonal` is an estimate of its diagonal."""
    order, row_count = _order_rows(rows), len(diagonal)
    block_count = -(-row_count // _BLOCK_SIZE)

    def split_blocks(vector: Array) -> Array:
        ordered = vector if order is None else vector[order]
        return jnp.pad(ordered, (0, -row_count % _BLOCK_SIZE)).reshape(block_count, _BLOCK_SIZE)

    def join_blocks(blocks: Array) -> Array:
        ordered = blocks.ravel()[:row_count]
        return ordered if order is None else ordered[np.argsort(order)]

    has_row, estimate = split_blocks(diagonal > 0), split_blocks(diagonal)
    main, lower, is_banded = _measure_blocks(
        lambda blocks: split_blocks(multiply(join_blocks(blocks))), estimate, eps
    )
    is_banded &= has_row
    main = jnp.where(is_banded[:, :, None] & is_banded[:, None], main, 0)
    lower = jnp.where(is_banded[:, :, None] & jnp.roll(is_banded, 1, 0)[:, None], lower, 0)
    estimate = jnp.where(has_row, estimate, 1)
    shift = jnp.where(is_banded, eps**_SHIFT_EXPONENT * estimate, estimate)
    inverses, couplings = _factorize_blocks(
        main + jax.vmap(linalg.make_diagonal_matrix)(shift), lower
    )
    is_valid = lax.is_finite(inverses.sum())  # rounding error can still make a pivot negative
    inverses = jnp.where(
        is_valid, inverses, jax.vmap(linalg.make_diagonal_matrix)(lax.rsqrt(estimate))
    )
    couplings = jnp.where(is_valid, couplings, 0)
    transposed = jnp.roll(couplings, -1, 0).mT

    def precondition(vector: Array) -> Array:
        blocks = _multiply_blocks(inverses, jnp.where(has_row, split_blocks(vector), 0))
        blocks = _substitute(transposed, _substitute(couplings, blocks, False), True)
        return join_blocks((inverses * blocks[:, :, None]).sum(1))

    return precondition


def _order_rows(rows: RowLayout) -> np.ndarray | None:
    """Long leaves are interleaved by relative position. None stands for the given order.

    A short leaf, such as a boundary condition, stays before or after them.
    """
    is_long = np.array(rows.sizes) > MAX_DENSE_ROW_COUNT
    if is_long.sum() < 2:
        return None
    keys = [
        np.arange(size) / size if is_long[index] else np.full(size, is_long[:index].any() - 1e-9)
        for index, size in enumerate(rows.sizes)
    ]
    return np.argsort(np.concatenate(keys), kind="stable").astype(np.int32)


def _measure_blocks(multiply: FlatOperator, diagonal: Array, eps: float) -> tuple[Array, ...]:
    """Gₖₖ, Gₖ,ₖ₋₁, and which rows have no element outside the three block diagonals."""
    color_count, block_indices = 3 * _BLOCK_SIZE, np.arange(len(diagonal))
    colors = lax.iota(np.int32, diagonal.size).reshape(diagonal.shape) % color_count
    probe = vectors.make_pseudorandom((diagonal,), 0)[0]
    products = lax.map(
        lambda color: multiply(jnp.where(color < color_count, colors == color, probe)),
        lax.iota(np.int32, color_count + 1),
    )
    columns = products[:-1].reshape(3, _BLOCK_SIZE, *diagonal.shape)
    lower, main, upper = (
        columns[(block_indices + offset) % 3, :, block_indices].mT for offset in (-1, 0, 1)
    )
    padded = jnp.pad(probe, ((1, 1), (0, 0)))
    expected = _multiply_blocks(lower, padded[:-2]) + _multiply_blocks(main, probe)
    expected += _multiply_blocks(upper, padded[2:])
    is_banded = abs(products[-1] - expected) <= eps**_AGREEMENT_EXPONENT * diagonal
    return main, lower.at[0].set(0), is_banded


def _factorize_blocks(main: Array, lower: Array) -> tuple[Array, Array]:
    """Each Wₖ and Fₖ."""
    identity = linalg.make_diagonal_matrix(jnp.ones_like(main[0, 0]))

    def factorize_block(previous: Array, blocks: tuple[Array, Array]) -> tuple[Array, tuple]:
        coupling = linalg.compute_inner_products(blocks[1], previous)
        factor = lax.linalg.cholesky(blocks[0] - linalg.compute_inner_products(coupling, coupling))
        inverse = lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)
        return inverse, (inverse, linalg.compute_inner_products(inverse, coupling.T))

    start = sharding.mark_varying(identity, sharding.get_varying_axes(main))
    return lax.scan(factorize_block, start, (main, lower))[1]


def _substitute(couplings: Array, blocks: Array, reverse: bool) -> Array:
    def solve_block(previous: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        block = inputs[1] - (inputs[0] * previous[None]).sum(1)
        return block, block

    return lax.scan(solve_block, 0 * blocks[0], (couplings, blocks), reverse=reverse)[1]


def _multiply_blocks(matrices: Array, blocks: Array) -> Array:
    return (matrices * blocks[:, None]).sum(2)
