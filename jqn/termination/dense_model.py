"""The quadratic model of a small problem, from a factorization of its Hessian."""

import functools

import numpy as np
from jax import Array, lax

from jqn.numerics import linalg, vectors
from jqn.numerics.scalars import invert_norm, minimum, where
from jqn.numerics.vectors import Vector
from jqn.second_order import dense, products
from jqn.termination.quadratic_model import (
    QuadraticModel,
    WeakDirection,
    compute_gain,
    normalize_weak_direction,
)
from jqn.termination.scaled_hessian import ScaledHessian

# A CPU takes the products of a loss this small one at a time. A matrix product would be a library
# call, which keeps XLA from compiling the solve to one kernel. A loss without matrix products
# gains nothing from a batch at any size, and would need n times the memory.
_MAX_SEQUENTIAL_WORK = 2**14


def factorize_hessian(
    hessian: ScaledHessian, grad: Vector, dtype: np.dtype, max_pass_count: Array | int
) -> dense.Factorization:
    def multiply_row(row: Array) -> Array:
        return vectors.flatten(hessian.multiply(vectors.unflatten(row, grad)), dtype)

    def multiply_nonzero_row(row: Array) -> Array:
        return vectors.run_if((row != 0).any(), multiply_row, row, row)

    def multiply_rows(rows: Array) -> Array:
        if hessian.uses_differences:  # a loss with side effects must see one point at a time
            return lax.map(multiply_nonzero_row, rows)
        multiply_batched = functools.partial(products.map_rows, multiply_row, work=hessian.work)
        if hessian.has_matrix_products and hessian.work > _MAX_SEQUENTIAL_WORK:
            return multiply_batched(rows)
        multiply_sequentially = functools.partial(lax.map, multiply_row)
        return lax.platform_dependent(rows, cpu=multiply_sequentially, default=multiply_batched)

    return dense.factorize_hessian(
        multiply_rows,
        vectors.flatten(hessian.is_free, np.dtype(bool)),
        vectors.flatten(grad, dtype),
        hessian.error,
        hessian.min_curvature,
        max_pass_count,
        skip_resolved_rows=hessian.uses_differences,
    )


def build_dense_model(
    hessian: ScaledHessian, grad: Vector, dtype: np.dtype, max_product_count: Array | None
) -> QuadraticModel:
    g, is_free = vectors.flatten(grad, dtype), vectors.flatten(hessian.is_free, np.dtype(bool))
    max_pass_count: Array | int = dense.MAX_PASS_COUNT
    if max_product_count is not None:
        max_pass_count = minimum(max_product_count // g.size, dense.MAX_PASS_COUNT)
    factors = factorize_hessian(hessian, grad, dtype, max_pass_count)
    min_curvature = 1 / where(factors.is_positive, factors.squared_lengths, 1).max()
    newton_step, is_positive = -factors.solve(g), factors.is_positive | ~is_free
    # The steepest descent within the other rows competes with their most negative curvature.
    squared_norms = (factors.basis * factors.basis).sum(1)
    weights = where(is_positive, 0, -linalg.matvec(factors.basis, g) / squared_norms)
    weights *= invert_norm(abs(weights).max())
    descent = linalg.vecmat(weights, factors.basis)
    candidates = [
        normalize_weak_direction((vector,), curvature, (g,))
        for vector, curvature in (
            dense.find_negative_curvature(factors._replace(is_positive=is_positive)),
            (descent, (weights[:, None] * factors.projected * weights[None]).sum()),
        )
    ]
    (direction,), _, slope, curvature = _choose_weak_direction(*candidates)
    return QuadraticModel(
        diagonal=vectors.unflatten(factors.diagonal, grad),
        newton_step=vectors.unflatten(newton_step, grad),
        predicted_decrease=-0.5 * (g * newton_step).sum(),
        weak_direction=vectors.unflatten(direction, grad),
        weak_slope=slope,
        weak_curvature=curvature,
        is_singular=~is_positive.all(),
        min_curvature=min_curvature,
        factorization=factors,
        product_count=factors.product_count,
        is_complete=factors.pass_count > 0,
    )


def _choose_weak_direction(first: WeakDirection, second: WeakDirection) -> WeakDirection:
    return vectors.select(compute_gain(second) > compute_gain(first), second, first)
