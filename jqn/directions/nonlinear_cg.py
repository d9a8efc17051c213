"""Preconditioned nonlinear conjugate gradients, with the β of Hager and Zhang (2005).

    d⁺ = −H₀g⁺ + βd        β = (yᵀH₀g⁺ − 2 (yᵀH₀y / dᵀy) dᵀg⁺) / dᵀy

That β gives a descent direction after any line search.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.directions.initial_hessian import InitialHessian, SecantPair
from jqn.directions.protocol import DirectionMethod
from jqn.line_search.setup import SearchDirection
from jqn.line_search.step_info import StepInfo
from jqn.numerics import vectors
from jqn.numerics.scalars import invert_norm, where
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Objective
from jqn.problem.point import Point

# Conjugacy decays on a loss that is not quadratic, so it restarts after this many steps.
_MAX_STEPS_PER_VARIABLE = 4


class NonlinearCgState(NamedTuple):
    direction: Vector  # divided by the gradient's norm
    step_size: Array  # to try first, or zero if nothing is known
    current_scaling: Any  # H₀ from all steps so far
    restart_scaling: Any  # H₀ as it was at the last restart, since conjugacy needs it fixed
    steps_since_restart: Array
    is_retry: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NonlinearCg(DirectionMethod):
    initial_hessian: InitialHessian
    needs_strict_termination = True

    def init(self, point: Point) -> NonlinearCgState:
        zero = jnp.zeros_like(point.value)
        scaling = self.initial_hessian.init(point.grad, zero + 1)
        return NonlinearCgState(
            direction=point.grad,
            step_size=zero,
            current_scaling=scaling,
            restart_scaling=scaling,
            steps_since_restart=zero,
            is_retry=zero > 0,
        )

    def compute_direction(
        self, state: NonlinearCgState, point: Point, objective: Objective
    ) -> tuple[NonlinearCgState, SearchDirection]:
        return state, SearchDirection(
            vector=state.direction,
            step_size=state.step_size * point.grad_norm,
            is_steepest_descent=state.is_retry,
        )

    def apply_inverse_hessian(
        self, state: NonlinearCgState, vector: Vector
    ) -> tuple[Array, Vector]:
        return self.initial_hessian.apply(state.current_scaling, vector)

    def warm_start(self, previous_state: NonlinearCgState, point: Point) -> NonlinearCgState:
        gamma, vector = self.apply_inverse_hessian(
            previous_state, point.normalized_negative_gradient
        )
        return self.init(point)._replace(
            direction=vector,
            step_size=where(previous_state.step_size > 0, gamma, 0),
            current_scaling=previous_state.current_scaling,
            restart_scaling=previous_state.current_scaling,
        )

    def update(self, state: NonlinearCgState, step: StepInfo) -> NonlinearCgState:
        d, y, descent = step.direction, step.y, step.current.normalized_negative_gradient
        model, pair = self.initial_hessian, SecantPair.from_step(step)
        scaling, sy = model.update(state.current_scaling, pair, step.has_failed)
        z, hy = (model.apply(state.restart_scaling, vector)[1] for vector in (descent, y))
        factors = [(y, z), (y, hy), (d, descent), (z, descent)]
        yz, y_hy, d_descent, zz = vectors.reduce(sy.dtype, [vectors.multiply(*f) for f in factors])
        dy = sy * step.direction_norm
        beta = (2 * (y_hy / dy) * d_descent - yz) / dy
        # Powell's restart test: on a quadratic, each gradient is orthogonal to the last.
        overlap = 1 + yz / (zz * step.current.grad_norm * step.y_scale)
        continues = step.line.is_proposed & (sy > 0) & ~step.should_reset & lax.is_finite(beta)
        continues &= state.steps_since_restart < _MAX_STEPS_PER_VARIABLE * vectors.get_size(d)
        continues &= (beta > 0) & (abs(overlap) < 1)

        # The step size that would have been exact on this line, had f been quadratic.
        exact_fraction = -step.line.slope * step.y_scale / dy
        conjugate = state._replace(
            direction=vectors.add_scaled(z, beta, d),
            step_size=exact_fraction * step.step_size * invert_norm(step.previous.grad_norm),
            steps_since_restart=state.steps_since_restart + 1,
        )
        gamma, restart_direction = model.apply(scaling, descent)
        has_scale = (sy > 0) | (step.is_below_precision & (state.step_size > 0))
        restarted = state._replace(
            direction=restart_direction,
            step_size=where(has_scale, gamma, 0),
            restart_scaling=scaling,
            steps_since_restart=lax.full_like(gamma, 0),
        )
        return vectors.select(continues, conjugate, restarted)._replace(
            current_scaling=scaling, is_retry=step.has_failed & step.line.is_proposed
        )
