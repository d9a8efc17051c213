"""The tangent of a curved valley, where products are differences of gradients.

The candidate's model is from forward differences, whose truncation error hides that tangent. This
measures it again, by short central differences. `valley.py` has the notation.
"""

import numpy as np
from jax import Array, lax

from jqn.numerics import vectors
from jqn.numerics.scalars import where
from jqn.second_order import dense
from jqn.termination import dense_model
from jqn.termination.candidate import Candidate
from jqn.termination.quadratic_model import QuadraticModel
from jqn.termination.scaled_hessian import ScaledHessian
from jqn.termination.valley_floor import MAX_CG_STEPS, mark_largest, solve_by_cg

# CG cannot tell a relative curvature from zero below this many times the error of its products.
_MIN_CURVATURE_FACTOR = 4


def is_model_uncertain(candidate: Candidate) -> Array:
    """Whether a curvature is within the truncation error, which is about the step relative to x."""
    assert candidate.differences is not None
    error = candidate.differences.step * lax.sqrt(candidate.scale_energy / candidate.size_energy)
    return candidate.model.is_singular | (candidate.model.min_curvature < error)


def mark_dominant_variable(candidate: Candidate) -> Array:
    """The one of the largest energy. The terms that cancel along a valley are far larger than f."""
    energies = vectors.multiply(candidate.scaled_x, candidate.scaled_x)
    energies = vectors.multiply(candidate.model.diagonal, energies)
    return mark_largest(vectors.flatten(energies, candidate.noise.dtype))


def measure_tangent(candidate: Candidate, hessian: ScaledHessian, is_due: Array) -> QuadraticModel:
    """The model with a new factorization or weak direction, and only those products counted."""
    model, dtype = candidate.model, candidate.noise.dtype
    if model.factorization is None:
        return _find_tangent_by_cg(candidate, hessian, is_due.astype(np.int32) * MAX_CG_STEPS)
    factors = dense_model.factorize_hessian(
        hessian, candidate.scaled_grad, dtype, is_due.astype(np.int32) * dense.MAX_PASS_COUNT
    )
    return model._replace(factorization=factors, product_count=factors.product_count)


def _find_tangent_by_cg(
    candidate: Candidate, hessian: ScaledHessian, max_steps: Array
) -> QuadraticModel:
    """b minimizes bᵀHb for a given bᵢ, where i is the dominant variable.

    So b is a multiple of H⁻¹eᵢ, and by the Sherman-Morrison formula of y = (H + Dᵢeᵢeᵢᵀ)⁻¹Dᵢeᵢ.
    That matrix lacks the curvature that differences cannot resolve, and yᵀHy = Dᵢyᵢ(1 − yᵢ).
    """
    model, dtype = candidate.model, candidate.noise.dtype
    is_dominant = mark_dominant_variable(candidate)
    shifts = vectors.apply_mask(vectors.unflatten(is_dominant, hessian.is_free), model.diagonal)
    cg = solve_by_cg(hessian, model.diagonal, shifts, shifts, max_steps)
    remainder = 1 - where(is_dominant, vectors.flatten(cg.x, dtype), 0).sum()
    return model._replace(
        weak_direction=cg.x,
        weak_curvature=cg.energy * remainder,
        is_singular=remainder < _MIN_CURVATURE_FACTOR * hessian.error,
        product_count=cg.step_count,
    )
