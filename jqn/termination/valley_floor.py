"""The floor of a curved valley: its tangent at a candidate, and a correction back onto it.

`valley.py` has the notation. The correction is a Newton step with the pivot held fixed, and with
the Hessian shifted by ‖g‖ (Li, Fukushima, Qi and Yamashita, 2004).
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import conjugate_gradient, linalg, vectors
from jqn.numerics.conjugate_gradient import CgState
from jqn.numerics.scalars import invert_norm, maximum, minimum, where
from jqn.numerics.vectors import Vector
from jqn.problem.box import Box, BoxConstraints, take_step
from jqn.problem.objective import Objective
from jqn.problem.point import Point
from jqn.second_order import dense
from jqn.termination import dense_model
from jqn.termination.candidate import Candidate
from jqn.termination.evidence import RESOLVED_CURVATURE_ULPS
from jqn.termination.scaled_hessian import ScaledHessian, make_scaled_hessian

# A variable's size is at least this fraction of the size at which it would have the energy of x.
_MIN_SIZE_FRACTION = 0.01
# A bound on ‖γ‖∞, relative to the sizes. It is about the largest exponent or power in the loss.
_MAX_BEND = 16
# Without a dense model, a correction is a run of CG with at most so many steps, to this residual.
MAX_CG_STEPS, _CG_RESIDUAL = 20, 1e-4
# A component of the weak direction with less of its energy than this is an error of CG.
_MIN_ENERGY_FRACTION = 1e-6


class Valley(NamedTuple):
    """In scaled variables."""

    sizes: Array  # the units of b, γ and the shift
    tangent: Array  # b, of unit ∞-norm; zero if the model resolves every curvature
    max_slope: Array  # ‖g‖₁
    is_corrected: Vector  # the free variables but the pivot
    initial_fraction: Array  # of the pivot


def find_valley(objective: Objective, candidate: Candidate, z: Array, initial_x: Vector) -> Valley:
    """The steepest row of the factorization whose curvature, if positive, may be that of gᵀγ."""
    factors = candidate.model.factorization or _factorize_weak_direction(candidate, z.dtype)
    # The scale of a variable can be far larger than its size, if the method's next step is long.
    min_sizes = _MIN_SIZE_FRACTION * lax.sqrt(candidate.size_energy / factors.diagonal)
    sizes, g = (
        maximum(abs(z), jnp.fmin(min_sizes, 1)),
        vectors.flatten(candidate.scaled_grad, z.dtype),
    )
    basis, max_slope = factors.basis, (abs(g) * sizes).sum()
    norms = (abs(basis) / sizes[None]).max(1)
    # A positive row has unit curvature. That of a degenerate minimum is small without cancellation.
    is_uncertain = _MAX_BEND * max_slope * norms * norms > 1
    eps = objective.precision.arithmetic_eps
    is_uncertain &= factors.squared_lengths * eps**0.5 > 1
    if candidate.differences is not None:  # whose own steps leave the floor
        is_uncertain |= factors.squared_lengths * (RESOLVED_CURVATURE_ULPS * eps) > 1
    weights = where(is_uncertain | ~factors.is_positive, invert_norm(norms), 0)
    slopes = abs(weights * linalg.matvec(basis, g))
    is_steepest = mark_largest(slopes) & (slopes > 0)
    tangent = linalg.vecmat(where(is_steepest, weights, 0), basis)
    is_pivot = mark_largest(abs(tangent) / sizes)
    is_corrected = vectors.flatten(candidate.is_free, np.dtype(bool)) & ~is_pivot
    return Valley(
        initial_fraction=compute_initial_fraction(is_pivot, candidate, initial_x),
        sizes=sizes,
        tangent=where(where(is_pivot, tangent * z, 0).sum() < 0, -tangent, tangent),
        max_slope=max_slope,
        is_corrected=vectors.unflatten(is_corrected, candidate.is_free),
    )


def compute_initial_fraction(is_marked: Array, candidate: Candidate, initial_x: Vector) -> Array:
    """The marked variable's initial size over its size now, or 1 if it started at zero."""
    x, x0 = (vectors.flatten(v, candidate.noise.dtype) for v in (candidate.point.x, initial_x))
    return where(is_marked & (x0 != 0), abs(x0 / x), 1).min()


def make_valley_hessian(
    objective: Objective,
    constraints: BoxConstraints | None,
    candidate: Candidate,
    valley: Valley,
    point: Point,
) -> ScaledHessian:
    """Differences are central and short, or their truncation error would hide the tangent."""
    scale, differences = candidate.scale, candidate.differences
    if differences is not None:
        sizes = vectors.multiply(scale, vectors.unflatten(valley.sizes, scale))
        differences = differences._replace(step=differences.min_step, sizes=sizes, is_central=True)
    return make_scaled_hessian(objective, constraints, point, scale, candidate.is_free, differences)


def mark_largest(values: Array) -> Array:
    return lax.iota(np.int32, len(values)) == lax.argmax(values, 0, np.int32)


def _factorize_weak_direction(candidate: Candidate, dtype: np.dtype) -> dense.Factorization:
    """The one row of a factorization that CG has found."""
    model, count = candidate.model, candidate.model.product_count
    b, diagonal = (vectors.flatten(v, dtype) for v in (model.weak_direction, model.diagonal))
    energies, is_positive = diagonal * b * b, (model.weak_curvature > 0) & ~model.is_singular
    b = where(energies > _MIN_ENERGY_FRACTION * energies.sum(), b, 0)
    return dense.Factorization(
        basis=where(is_positive, lax.rsqrt(model.weak_curvature), 1) * b[None],
        projected=minimum(model.weak_curvature, 0)[None, None],
        is_positive=is_positive[None],
        diagonal=diagonal,
        pass_count=count,
        product_count=count,
    )


def _shift_hessian(hessian: ScaledHessian, shifts: Vector) -> ScaledHessian:
    def multiply(v: Vector) -> Vector:
        return vectors.map_blocks(lambda a, b, c: a + b * c, hessian.multiply(v), shifts, v)

    return dataclasses.replace(hessian, multiply=multiply)


def solve_by_cg(
    hessian: ScaledHessian, diagonal: Vector, shifts: Vector, b: Vector, max_steps: Array | int
) -> CgState:
    """(H + diag(`shifts`))⁻¹b, where `diagonal` is that of H."""
    diagonal = vectors.map_blocks(jnp.add, diagonal, shifts)

    def precondition(residual: Vector) -> Vector:
        is_solved = vectors.map_blocks(lambda a, d: a & (d > 0), hessian.is_free, diagonal)
        return vectors.apply_mask(is_solved, vectors.map_blocks(lax.div, residual, diagonal))

    tolerance = jnp.asarray(_CG_RESIDUAL, jnp.result_type(*b))
    return conjugate_gradient.solve_truncated_cg(
        _shift_hessian(hessian, shifts).multiply, precondition, b, tolerance, max_steps
    )


def compute_correction(
    objective: Objective,
    constraints: BoxConstraints | None,
    candidate: Candidate,
    valley: Valley,
    step: Vector,
) -> tuple[Array, Array, Array, Array]:
    """The change of f over `step`, the scaled Newton step from there, its gain and its products."""
    point, dtype = candidate.point, objective.dtype
    x = take_step(point.x, step, constraints)
    value, loss_grad, _ = objective.evaluate_without_aux(x)
    grad = vectors.apply_mask(valley.is_corrected, point.continue_gradient(loss_grad))
    grad = vectors.multiply(candidate.scale, grad)
    if constraints is not None and constraints.has_l1:
        value += vectors.reduce(dtype, [constraints.map_blocks(Box.compute_l1_terms, x)])[0]
    g, change = vectors.flatten(grad, dtype), value - point.value
    shift = (abs(g) * valley.sizes).sum()
    shifts = vectors.unflatten(shift / valley.sizes / valley.sizes, grad)
    moved = point._replace(x=x, grad=loss_grad, loss_grad=())
    hessian = make_valley_hessian(objective, constraints, candidate, valley, moved)
    hessian = dataclasses.replace(hessian, is_free=valley.is_corrected)
    if candidate.model.factorization is None:
        cg = solve_by_cg(hessian, candidate.model.diagonal, shifts, grad, MAX_CG_STEPS)
        correction, product_count = -vectors.flatten(cg.x, dtype), cg.step_count
    else:
        shifted = _shift_hessian(hessian, shifts)
        factors = dense_model.factorize_hessian(shifted, grad, dtype, dense.MAX_PASS_COUNT)
        correction, product_count = -factors.solve(g), factors.product_count
    decrease = -0.5 * (g * correction).sum()
    return where(lax.is_finite(change + shift), change, np.inf), correction, decrease, product_count
