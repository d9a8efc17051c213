"""Levenberg–Marquardt with a dense Jacobian, by a Cholesky factorization on its smaller side:

    z = −(JᵀJ + λI)⁻¹Jᵀr = −Jᵀ(JJᵀ + λI)⁻¹r

The second is the dual form. A factorization is costly, so the step also follows the curvature of
the residuals: geodesic acceleration adds half the same solve with r replaced by its second
derivative along z (Transtrum and Sethna, 2012).
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular

from jqn.directions.protocol import StepProgress
from jqn.gauss_newton import method
from jqn.gauss_newton.damping import DampedStep, search_damping
from jqn.gauss_newton.gram import compute_gram_matrix
from jqn.gauss_newton.jacobian import Jacobian
from jqn.gauss_newton.method import LevenbergMarquardt, LevenbergMarquardtState
from jqn.line_search.step_info import StepInfo
from jqn.numerics import linalg, vectors
from jqn.numerics.scalars import where
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Objective
from jqn.problem.point import Point
from jqn.second_order.products import has_reliable_hessian

# The columns of J have norms up to 1, so a smaller λ is lost to rounding.
_MIN_DAMPING_ULPS = 4
# Beyond this length relative to the step, the acceleration is no small correction.
_MAX_ACCELERATION_RATIO = 0.75


class _System(NamedTuple):
    state: LevenbergMarquardtState
    problem: method.ScaledProblem
    gram: Array  # JᵀJ or JJᵀ
    matrix: Array | None  # J, in the dual form


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class DenseLevenbergMarquardt(LevenbergMarquardt):
    is_dual: bool
    needs_hessian = True

    def solve_subproblem(
        self, state: LevenbergMarquardtState, point: Point, objective: Objective
    ) -> tuple[LevenbergMarquardtState, Vector]:
        dtype = objective.dtype
        build_system = _build_dual_system if self.is_dual else _build_primal_system
        state, problem, gram, matrix = build_system(state, point, objective)
        jacobian = Jacobian(objective, point.x, vectors.apply_mask(problem.is_free, problem.units))
        grad, residuals = vectors.flatten(problem.grad, dtype), jacobian.compute_residuals()

        def solve_for_residuals(factor: Array, residuals: Vector) -> Array:
            if matrix is None:
                right_hand_side = vectors.flatten(jacobian.linearize()[1](residuals), dtype)
                return -cho_solve((factor, True), right_hand_side)
            solution = cho_solve((factor, True), vectors.flatten(residuals, dtype))
            return -linalg.vecmat(solution, matrix)

        def solve(damping: Array) -> DampedStep:
            shifted = gram + linalg.make_diagonal_matrix(jnp.full(len(gram), damping))
            factor = lax.linalg.cholesky(shifted, symmetrize_input=False)
            if matrix is None:
                z = -cho_solve((factor, True), grad)
                q = solve_triangular(factor, z, lower=True)
                return DampedStep(z=z, squared_q=(q * q).sum(), factorization=factor)
            u = cho_solve((factor, True), vectors.flatten(residuals, dtype))
            squared_q = (linalg.matvec(gram, u) * cho_solve((factor, True), u)).sum()
            return DampedStep(-linalg.vecmat(u, matrix), abs(squared_q), factor)

        min_damping = _MIN_DAMPING_ULPS * objective.precision.arithmetic_eps
        search = search_damping(solve, problem.radius, state.damping, min_damping)
        z = search.step.z
        slope = (grad * z).sum()
        if has_reliable_hessian(objective) and jacobian.has_forward_mode:
            second = jacobian.compute_second_derivative(vectors.unflatten(z, point.grad))
            acceleration = solve_for_residuals(search.step.factorization, second)
            is_small = jnp.linalg.norm(acceleration) <= _MAX_ACCELERATION_RATIO * search.norm
            is_descent = slope + 0.5 * (grad * acceleration).sum() < 0
            z = where(is_small & is_descent, z + 0.5 * acceleration, z)
        return state._replace(
            damping=search.damping,
            step_norm=search.norm,
            predicted_change=0.5 * (slope - search.damping * search.norm**2),
            is_step_truncated=search.norm > 0.5 * problem.radius,
        ), vectors.unflatten(z, point.grad)

    def shrink_after_backtracking(self, fraction: Array) -> Array:
        """With many weak directions, a slightly shorter step already has a far larger λ."""
        return lax.sqrt(fraction)

    def compute_step_progress(self, state: LevenbergMarquardtState, step: StepInfo) -> StepProgress:
        """Along a null direction of J, rounding error keeps the step long but gains nothing."""
        progress = super().compute_step_progress(state, step)
        eps = float(np.finfo(state.predicted_change.dtype).eps)
        is_futile = step.line.is_proposed & (-state.predicted_change <= eps * step.previous.value)
        return progress._replace(is_stalled=progress.is_stalled | is_futile)


def _rescale(
    state: LevenbergMarquardtState, point: Point, squared_norms: Array
) -> tuple[LevenbergMarquardtState, method.ScaledProblem, Callable[[Array, int], Array]]:
    """Also gives a function that brings an axis of a matrix to the new scale."""
    norms = vectors.unflatten(lax.sqrt(squared_norms), point.grad)
    scale, multipliers = method.update_scale(state.scale, point, norms)
    state = state._replace(scale=scale)
    problem = method.scale_problem(state, point)
    is_free = vectors.flatten(problem.is_free, bool) & lax.is_finite(squared_norms)
    flat = vectors.flatten(multipliers, squared_norms.dtype)

    def rescale_axis(matrix: Array, axis: int) -> Array:
        mask, factors = (jnp.expand_dims(array, 1 - axis) for array in (is_free, flat))
        return jnp.where(mask, factors * matrix, 0)

    return state, problem, rescale_axis


def _build_primal_system(
    state: LevenbergMarquardtState, point: Point, objective: Objective
) -> _System:
    gram = method.make_jacobian(state.scale, point, objective).compute_gram()
    state, problem, rescale_axis = _rescale(state, point, jnp.diagonal(gram))
    return _System(state, problem, rescale_axis(rescale_axis(gram, 0), 1), None)


def _build_dual_system(
    state: LevenbergMarquardtState, point: Point, objective: Objective
) -> _System:
    matrix = method.make_jacobian(state.scale, point, objective).compute_matrix()
    state, problem, rescale_axis = _rescale(state, point, (matrix * matrix).sum(0))
    matrix = rescale_axis(matrix, 1)
    return _System(state, problem, compute_gram_matrix(matrix), matrix)
