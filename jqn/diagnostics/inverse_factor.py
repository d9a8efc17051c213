"""A factor R of the inverse Hessian, H⁻¹ = RᵀR, that is accurate beyond a condition of 1/eps.

Starting from W = I, each pass measures M = WHWᵀ by products with the loss, and replaces W by L⁻¹W,
where LLᵀ = M + σ diag(M). The shift σ lets the factorization succeed where rounding has made M
indefinite. A last pass with σ = 0 gives R. This is shifted Cholesky QR (Fukaya et al., 2020), with
the Hessian in the place of the Gram matrix. A new measurement of RHRᵀ − I is the error of R.

It uses LAPACK, unlike `second_order.dense`, since n can be in the thousands and R has a derivative.
D is the diagonal of H, as in `second_order.accuracy`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jqn.numerics import sharding, vectors
from jqn.numerics.linalg import contract, get_diagonal, matvec, vecmat
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Objective
from jqn.second_order import differences
from jqn.second_order.accuracy import ROUNDING_ULPS, AccuracyLimits
from jqn.second_order.products import compute_hessian

# Each shifted pass divides the condition number by about 1/σ. Three reach 1/eps².
_MAX_SHIFTED_PASS_COUNT = 3
# σ is negligible if it is below this fraction of the least eigenvalue of M + σ diag(M).
_NEGLIGIBLE_SHIFT_FRACTION = 0.25
# The estimate of a largest singular value only has to have the right order of magnitude.
_POWER_ITERATION_COUNT = 8
# Factors on the rows of the measurement for R, and of the one that tests it. They change the
# rounding errors, so a curvature that consists of those errors is not reproduced.
_FACTOR_ROW_SCALE, _TEST_ROW_SCALE = 0.9, 1.3
# The direction of least curvature is measured this many more times, to rule out a coincidence.
_REPEAT_COUNT = 8
# Below this, a relative curvature or a relative Newton step may be due to an inexact minimizer.
_NEAR_MINIMUM_DISTANCE = 1e-3
# A relative perturbation of x in units of eps, well above the rounding error of a Newton step.
_PERTURBATION_ULPS = 64
# By how much a curvature may change between x and a point that is that near.
_MAX_CURVATURE_CHANGE = 0.5


class InverseFactor(NamedTuple):
    """R is `scaled` times diag(`scale`). They are separate so that no product overflows."""

    scale: Array  # D^(−1/2)
    scaled: Array
    is_accurate: Array


class _Whitening(NamedTuple):
    basis: Array  # W
    diagonal: Array
    pass_count: Array
    is_done: Array


def factorize_inverse_hessian(
    objective: Objective, x: Vector, is_frozen: Array | None
) -> InverseFactor:
    """H has a zero row for each variable that `is_frozen`. That of the identity replaces it."""
    hessian = _Hessian(objective, x, is_frozen, differences.needs_differences(objective))
    constant = hessian._replace(objective=lax.stop_gradient(objective), x=lax.stop_gradient(x))
    whitening = _whiten_with_shifts(constant)  # any basis gives the same inverse
    basis, scale = whitening.basis, lax.rsqrt(whitening.diagonal)
    matrix = contract(hessian.multiply_rows(basis, _FACTOR_ROW_SCALE), basis, ((1,), (1,)))
    scaled = _solve_with_cholesky_factor(matrix, basis / scale[None])
    is_accurate = _verify_factor(constant, lax.stop_gradient(scaled), scale)
    return InverseFactor(scale=scale, scaled=scaled, is_accurate=is_accurate)


class _Hessian(NamedTuple):
    objective: Objective
    x: Vector
    is_frozen: Array | None
    use_differences: bool

    def multiply_rows(self, rows: Array, row_scale: Array | float) -> Array:
        """`rows` times H. Each `row_scale` gives other rounding and truncation errors."""
        if self.use_differences:
            matrix = differences.compute_hessian(self.objective, self.x, step_factor=row_scale)
            products = contract(rows, matrix, ((1,), (0,)))
        else:
            products = compute_hessian(self.objective, self.x, row_scale * rows) / row_scale
        return (
            products if self.is_frozen is None else jnp.where(self.is_frozen[None], rows, products)
        )


def _whiten_with_shifts(hessian: _Hessian) -> _Whitening:
    objective = hessian.objective
    identity = jnp.eye(objective.layout.size, dtype=objective.dtype)
    # A bound on the norm of the rounding errors in a matrix with a unit diagonal.
    shift = (2 * objective.layout.size + ROUNDING_ULPS) * objective.precision.arithmetic_eps

    def run_pass(old: _Whitening) -> _Whitening:
        matrix = contract(hessian.multiply_rows(old.basis, 1.0), old.basis, ((1,), (1,)))
        diagonal = get_diagonal(matrix)
        scale = lax.rsqrt(diagonal)
        shifted = scale[:, None] * matrix * scale[None] + shift * identity
        inverse = _solve_with_cholesky_factor(shifted, identity)
        squared_norm = _find_top_singular_vector(inverse)[1]
        return _Whitening(
            basis=contract(inverse * scale[None], old.basis, ((1,), (0,))),
            diagonal=jnp.where(old.pass_count == 0, diagonal, old.diagonal),
            pass_count=old.pass_count + 1,
            is_done=~(shift * squared_norm > _NEGLIGIBLE_SHIFT_FRACTION),
        )

    start = _Whitening(
        basis=identity,
        diagonal=identity[0],
        pass_count=jnp.zeros((), np.int32),
        is_done=jnp.zeros((), bool),
    )
    return lax.while_loop(
        lambda state: ~state.is_done & (state.pass_count < _MAX_SHIFTED_PASS_COUNT),
        run_pass,
        objective.mark_varying(start),
    )


def _verify_factor(hessian: _Hessian, scaled: Array, scale: Array) -> Array:
    """Whether RHRᵀ is the identity at x, and whether it stays near that at the nearest minimizer.

    Where the minimizers form a curved set, as for a product of two parameters, a point beside that
    set has a small curvature along it. That curvature changes its sign across the set, so it is
    measured on both sides of the point that a Newton step reaches.
    """
    objective, x, size = hessian.objective, hessian.x, len(scale)
    limits, dtype = AccuracyLimits(precision=objective.precision), objective.dtype
    direction, inverse_curvature = _find_top_singular_vector(scaled)
    repeats = np.linspace(1, 2, _REPEAT_COUNT, endpoint=False, dtype=dtype)[:, None] ** 0.5
    weakest = direction * lax.sqrt(inverse_curvature)
    rows = jnp.concatenate([scaled, repeats * weakest[None]]) * scale[None]

    flat_x, gradient = (vectors.flatten(vector, dtype) for vector in (x, objective(x).grad))
    step = -vecmat(matvec(scaled, scale * gradient), scaled)
    is_near = abs(step).max() < _NEAR_MINIMUM_DISTANCE * abs(flat_x / scale).max()
    center = flat_x + jnp.where(is_near, scale * step, 0)
    noise = vectors.flatten(vectors.make_pseudorandom(vectors.promote(x), 0), dtype)
    offset = _PERTURBATION_ULPS * objective.precision.arithmetic_eps * noise * center
    points = jnp.stack([flat_x, center + offset, center - offset])

    def verify_at_point(index: Array, is_accurate: Array) -> Array:
        moved = hessian._replace(x=vectors.unflatten(points[index], x))
        products = moved.multiply_rows(rows, _TEST_ROW_SCALE)
        residual = contract(products[:size], rows[:size], ((1,), (1,))) - jnp.eye(size, dtype=dtype)
        repeat_errors = (products[size:] * rows[size:]).sum(1) / repeats[:, 0] ** 2 - 1
        # A variance has twice the relative error of a standard error.
        is_reproduced = (
            jnp.append(jnp.linalg.norm(residual, axis=0), abs(repeat_errors)) < 2 * limits.max_error
        )
        is_stable = abs(get_diagonal(residual)) < _MAX_CURVATURE_CHANGE
        return is_accurate & jnp.where(index == 0, is_reproduced.all(), is_stable.all())

    point_count = jnp.where(inverse_curvature * _NEAR_MINIMUM_DISTANCE > 1, len(points), 1)
    is_resolved = limits.estimate_rounding_error(inverse_curvature) < 2 * limits.max_error
    return lax.fori_loop(0, point_count, verify_at_point, sharding.attach_mesh(is_resolved))


def _solve_with_cholesky_factor(matrix: Array, rows: Array) -> Array:
    """L⁻¹ `rows`, where `matrix` is LLᵀ, or NaN if there is no such L."""
    return solve_triangular(jnp.linalg.cholesky(matrix), rows, lower=True)


def _find_top_singular_vector(matrix: Array) -> tuple[Array, Array]:
    """A unit right singular vector and its squared singular value, by power iteration.

    The vector is Aᵀu / ‖Aᵀu‖ for a unit vector u, and the value is exactly ‖Aᵀu‖².
    """

    def run_iteration(_: Array, vector: Array) -> Array:
        left = matvec(matrix, vector / jnp.linalg.norm(vector))
        return vecmat(left / jnp.linalg.norm(left), matrix)

    longest_row = matrix[jnp.linalg.norm(matrix, axis=1).argmax()]
    vector = lax.fori_loop(0, _POWER_ITERATION_COUNT, run_iteration, longest_row)
    norm = jnp.linalg.norm(vector)
    return vector / norm, norm * norm
