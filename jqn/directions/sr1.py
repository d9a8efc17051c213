"""The symmetric rank-one method in a trust region (Nocedal and Wright, Algorithm 6.2).

    B⁺ = B + vvᵀ / vᵀs        v = y − Bs

B may be indefinite, so truncated CG minimizes the model within a radius. The radius is measured in
the norm of H₀⁻¹, which keeps following the scale of each variable. Rejected steps update B too.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.directions.initial_hessian import InitialHessian, SecantPair
from jqn.directions.protocol import DirectionMethod, StepProgress
from jqn.line_search.setup import SearchDirection
from jqn.line_search.step_info import StepInfo
from jqn.line_search.trust_region import compute_radius_factor
from jqn.numerics import linalg, vectors
from jqn.numerics.conjugate_gradient import solve_truncated_cg
from jqn.numerics.precision import get_eps
from jqn.numerics.scalars import invert_norm, maximum, minimum, where
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Objective
from jqn.problem.point import Point

_CG_TOLERANCE, _CG_STEPS_PER_VARIABLE = 1e-4, 2
# A warm start discards a matrix whose relative step is below eps to this power. Such steps give
# no valid pair, so a matrix that is far too large for the new loss would never be corrected.
_MIN_WARM_STEP_EXPONENT = 0.625


class Sr1State(NamedTuple):
    """B = matrix / matrix_scale, where the scale keeps the matrix in range."""

    matrix: Array
    matrix_scale: Array
    radius: Array
    is_step_truncated: Array
    is_empty: Array
    initial_hessian: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sr1(DirectionMethod):
    initial_hessian: InitialHessian
    inflate_initial_matrix: bool = dataclasses.field(metadata={"static": True})

    def init(self, point: Point) -> Sr1State:
        one = jnp.ones_like(point.value)
        ones = jnp.ones_like(vectors.flatten(point.grad, one.dtype))
        return Sr1State(
            matrix=linalg.make_diagonal_matrix(ones),
            matrix_scale=one,
            radius=one,
            is_step_truncated=one < 0,
            is_empty=one > 0,
            initial_hessian=self.initial_hessian.init(point.grad, one),
        )

    def compute_direction(
        self, state: Sr1State, point: Point, objective: Objective
    ) -> tuple[Sr1State, SearchDirection]:
        _, metric = self.initial_hessian.get_diagonal(state.initial_hessian, point.grad)
        descent = point.normalized_negative_gradient
        step_scale = state.matrix_scale * point.grad_norm
        max_steps = lax.full_like(state.is_empty, _CG_STEPS_PER_VARIABLE * metric.size, jnp.int32)
        solution = solve_truncated_cg(
            lambda p: (linalg.matvec(state.matrix, p[0]),),
            lambda r: (metric * r[0],),
            (vectors.flatten(descent, metric.dtype),),
            tolerance=lax.full_like(step_scale, _CG_TOLERANCE),
            max_steps=where(state.is_empty, 0, max_steps),
            radius=state.radius / step_scale,
        )
        norm = abs(solution.x[0]).max()
        vector = vectors.unflatten(solution.x[0] * invert_norm(norm), point.grad)
        return state._replace(is_step_truncated=solution.is_truncated), SearchDirection(
            vector=vectors.select(state.is_empty, descent, vector),
            step_size=norm * step_scale,
            is_steepest_descent=state.is_empty,
        )

    def apply_inverse_hessian(self, state: Sr1State, vector: Vector) -> tuple[Array, Vector]:
        solution = jnp.linalg.solve(state.matrix, vectors.flatten(vector, state.matrix.dtype))
        return state.matrix_scale, vectors.unflatten(solution, vector)

    def precondition(self, state: Sr1State, vector: Vector, work: int) -> tuple[Array, Vector]:
        return self.initial_hessian.apply(state.initial_hessian, vector)

    def warm_start(self, previous_state: Sr1State, point: Point) -> Sr1State:
        """The region has shrunk around the old minimizer, so make room for a step of H₀."""
        state, descent = previous_state, point.normalized_negative_gradient
        gamma, metric = self._get_initial_diagonal(state.initial_hessian, point.grad)
        g = vectors.flatten(descent, gamma.dtype)
        radius = gamma * point.grad_norm * lax.sqrt((g * g * metric).sum())
        # A matrix that is far too small would be updated from a trial that is nowhere near x.
        max_radius = where(point.x_norm > 0, point.x_norm * lax.sqrt((1 / metric).sum()), np.inf)
        factor, step = self.initial_hessian.apply(state.initial_hessian, descent)
        step_norm = factor * point.grad_norm * vectors.compute_max_norm(factor.dtype, step)
        min_step_norm = get_eps(point.grad) ** _MIN_WARM_STEP_EXPONENT * point.x_norm
        return state._replace(
            radius=minimum(maximum(state.radius, radius), max_radius),
            is_empty=state.is_empty | (step_norm < min_step_norm),
        )

    def compute_step_progress(self, state: Sr1State, step: StepInfo) -> StepProgress:
        """A rejected step is no stall, and one that the radius truncated is no convergence."""
        progress, is_proposed = super().compute_step_progress(state, step), step.line.is_proposed
        is_truncated = is_proposed & state.is_step_truncated
        return progress._replace(
            is_stalled=progress.is_stalled & (step.is_below_precision | ~is_proposed),
            is_tolerance_eligible=progress.is_tolerance_eligible & ~is_truncated,
        )

    def update(self, state: Sr1State, step: StepInfo) -> Sr1State:
        dtype, is_proposed, has_moved = (
            state.matrix.dtype,
            step.line.is_proposed,
            step.step_size > 0,
        )
        pair = SecantPair.from_step(step._replace(step_size=step.trial.t))
        is_rejection = step.has_failed & is_proposed & (step.line.slope < 0)
        should_reset = step.should_reset & ~is_rejection
        # Distant trials and rounding error say little about the scales here.
        is_reliable = state.is_empty | (has_moved & ~step.is_below_precision)
        reliable_pair = pair._replace(norm_ratio=where(is_reliable, pair.norm_ratio, 0))
        scaling, sy = self.initial_hessian.update(
            state.initial_hessian, reliable_pair, should_reset
        )
        is_first = state.is_empty & (sy > 0) & has_moved
        _, old_metric = self._get_initial_diagonal(state.initial_hessian, pair.y)
        gamma, metric = self._get_initial_diagonal(scaling, pair.y)
        matrix_scale = where(is_first, gamma, state.matrix_scale)

        s = pair.s_scale * vectors.flatten(pair.s, dtype)
        bs = linalg.matvec(state.matrix, s)
        y = vectors.flatten(pair.y, dtype) * (matrix_scale / pair.norm_ratio)
        v = y - where(is_first, s / metric, bs)
        v_norm = abs(v).max()
        v *= invert_norm(v_norm)
        sums = v * s, v * v * metric, s * bs, s * s / old_metric, s * s / metric
        vs, vv, s_bs, old_ss, ss = vectors.reduce(dtype, [(terms,) for terms in sums])
        weight = v_norm / vs
        is_valid = (abs(vs) > get_eps(pair.y) ** 0.5 * lax.sqrt(vv * ss)) & lax.is_finite(weight)
        is_valid &= pair.norm_ratio > 0
        is_valid &= is_first | ~(state.is_empty | step.is_below_precision | should_reset)
        weight, v = where(is_valid, weight, 0), where(is_valid, v, 0)
        matrix = where(is_first, linalg.make_diagonal_matrix(1 / metric), state.matrix)

        t, length = step.trial.t, step.trial.t * step.direction_norm
        predicted_change = t * step.line.slope + 0.5 * length * (length / state.matrix_scale) * s_bs
        # As a multiple of this step's length, since the norm changes from one step to the next.
        previous_factor = state.radius / (length * lax.sqrt(old_ss))
        factor = compute_radius_factor(
            step.line, step.trial, predicted_change, previous_factor, has_moved
        )
        is_measured = (is_proposed | has_moved) & (length > 0)
        return state._replace(
            matrix=matrix + weight * (v[:, None] * v[None]),
            matrix_scale=matrix_scale,
            radius=where(is_measured, factor * length * lax.sqrt(ss), state.radius),
            is_empty=should_reset | (state.is_empty & ~is_first),
            initial_hessian=scaling,
        )

    def _get_initial_diagonal(self, scaling: Any, like: Vector) -> tuple[Array, Array]:
        return self.initial_hessian.get_diagonal(scaling, like, self.inflate_initial_matrix)
