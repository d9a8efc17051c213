"""Levenberg–Marquardt by truncated CG on products with J and Jᵀ (Steihaug, 1983).

It needs memory for a few vectors of the variables and of the residuals. For a pseudorandom u the
mean of (Jᵀu)² is proportional to the squared norm of each column, which gives the scale.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.gauss_newton import method
from jqn.gauss_newton.method import LevenbergMarquardt, LevenbergMarquardtState
from jqn.numerics import vectors
from jqn.numerics.conjugate_gradient import choose_max_steps, solve_truncated_cg
from jqn.numerics.scalars import clip, maximum, minimum, where
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Objective
from jqn.problem.point import Point

# An estimate from k probes has a relative error of √(2/k). Later ones only follow growth.
_FIRST_PROBE_COUNT, _PROBE_COUNT = 16, 2
# CG leaves a relative residual like the model's last relative error (Eisenstat and Walker, 1996).
_MIN_FORCING_TERM, _MAX_FORCING_TERM = 1e-4, 0.1


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class MatrixFreeLevenbergMarquardt(LevenbergMarquardt):
    needs_hessian = True

    def solve_subproblem(
        self, state: LevenbergMarquardtState, point: Point, objective: Objective
    ) -> tuple[LevenbergMarquardtState, Vector]:
        dtype, jacobian = objective.dtype, method.make_jacobian(state.scale, point, objective)
        (multiply, multiply_transposed), residuals = (
            jacobian.linearize(),
            jacobian.compute_residuals(),
        )
        count = where(
            state.radius > 0,
            lax.full_like(state.radius, _PROBE_COUNT, np.int32),
            _FIRST_PROBE_COUNT,
        )

        def add_probe(index: Array, total: Vector) -> Vector:
            sample = multiply_transposed(vectors.make_pseudorandom(residuals, index))
            return vectors.add_scaled(
                total, 1 / count.astype(dtype), vectors.multiply(sample, sample)
            )

        zeros = objective.mark_varying(vectors.full_like(point.grad, 0))
        norms = tuple(map(lax.sqrt, lax.fori_loop(0, count, add_probe, zeros)))
        scale, multipliers = method.update_scale(state.scale, point, norms)
        state = state._replace(scale=scale)
        problem = method.scale_problem(state, point)

        def rescale(z: Vector) -> Vector:
            return vectors.apply_mask(problem.is_free, vectors.multiply(multipliers, z))

        # In units of ‖r‖, so that no product overflows or underflows.
        unit = lax.sqrt(maximum(point.value, float(jnp.finfo(dtype).tiny)))
        max_radius = 1 / objective.precision.arithmetic_eps
        solution = solve_truncated_cg(
            lambda z: rescale(multiply_transposed(multiply(rescale(z)))),
            lambda vector: vector,
            vectors.scale(-1 / unit, problem.grad),
            tolerance=clip(state.model_error, _MIN_FORCING_TERM, _MAX_FORCING_TERM),
            max_steps=choose_max_steps(objective.layout.size),
            radius=minimum(problem.radius / unit, max_radius),
        )
        z = vectors.scale(unit, solution.x)
        image = multiply(rescale(z))
        return state._replace(
            step_norm=unit * lax.sqrt(solution.xx),
            predicted_change=vectors.dot(dtype, problem.grad, z)
            + 0.5 * vectors.dot(dtype, image, image),
            is_step_truncated=solution.is_truncated,
        ), z
