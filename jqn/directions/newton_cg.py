"""Truncated Newton (Nocedal and Wright, Algorithm 7.1): CG on Hessian-vector products."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.directions.initial_hessian import InitialHessian
from jqn.directions.protocol import DirectionMethod
from jqn.line_search.setup import SearchDirection
from jqn.line_search.step_info import StepInfo
from jqn.numerics import vectors
from jqn.numerics.conjugate_gradient import choose_max_steps, solve_truncated_cg
from jqn.numerics.scalars import invert_norm, maximum, minimum, where
from jqn.numerics.vectors import Operator, Vector
from jqn.problem.objective import Objective
from jqn.problem.point import Point
from jqn.second_order import differences, products

# The relative residual that CG may leave, at most. It shrinks near the minimum.
_MAX_FORCING_TERM = 0.1


class NewtonCgState(NamedTuple):
    preconditioner: Any
    max_grad_norm: Array
    last_relative_step: Array
    is_retry: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NewtonCg(DirectionMethod):
    preconditioner: InitialHessian  # also gives the direction where CG finds none
    needs_hessian = True

    def init(self, point: Point) -> NewtonCgState:
        zero = jnp.zeros_like(point.value)
        return NewtonCgState(
            preconditioner=self.preconditioner.init(point.grad, zero + 1),
            max_grad_norm=zero,
            last_relative_step=zero + 1,
            is_retry=zero > 0,
        )

    def update(self, state: NewtonCgState, step: StepInfo) -> NewtonCgState:
        relative_step = step.step_size * step.direction_norm * invert_norm(step.current.x_norm)
        return NewtonCgState(
            preconditioner=self.preconditioner.update_from_step(state.preconditioner, step)[0],
            max_grad_norm=maximum(state.max_grad_norm, step.current.grad_norm),
            last_relative_step=where(step.step_size > 0, relative_step, state.last_relative_step),
            is_retry=step.has_failed & step.line.is_proposed,
        )

    def compute_direction(
        self, state: NewtonCgState, point: Point, objective: Objective
    ) -> tuple[NewtonCgState, SearchDirection]:
        def precondition(vector: Vector) -> Vector:
            return self.apply_inverse_hessian(state, vector)[1]

        # A loose solve would miss the directions of low curvature, and make the step look final.
        relative_gradient = point.grad_norm * invert_norm(state.max_grad_norm)
        forcing_term = lax.sqrt(minimum(relative_gradient, state.last_relative_step))
        max_steps = choose_max_steps(objective.layout.size)
        descent = point.normalized_negative_gradient
        solution = solve_truncated_cg(
            _make_product(objective, point),
            precondition,
            descent,
            tolerance=minimum(forcing_term, _MAX_FORCING_TERM),
            max_steps=where(state.is_retry, 0, lax.full_like(state.is_retry, max_steps, jnp.int32)),
        )
        total, norm = vectors.reduce(point.value.dtype, [solution.x], [solution.x])
        is_valid = lax.is_finite(total) & (norm > 0)
        vector = vectors.scale(invert_norm(norm), solution.x)
        return state, SearchDirection(
            vector=vectors.select(is_valid, vector, precondition(descent)),
            step_size=where(is_valid, norm * point.grad_norm, 0),
            is_steepest_descent=state.is_retry,
        )

    def apply_inverse_hessian(self, state: NewtonCgState, vector: Vector) -> tuple[Array, Vector]:
        return self.preconditioner.apply(state.preconditioner, vector)

    def warm_start(self, previous_state: NewtonCgState, point: Point) -> NewtonCgState:
        return self.init(point)._replace(
            preconditioner=previous_state.preconditioner, max_grad_norm=point.grad_norm
        )


def _make_product(objective: Objective, point: Point) -> Operator:
    if not differences.needs_differences(objective):
        return products.make_hessian_product(objective, point.x)
    scale = tuple(map(differences.get_scale, vectors.promote(point.x)))
    relative_step = lax.full_like(point.value, objective.precision.max_eps**0.5)
    return products.make_difference_product(objective, point, scale, relative_step)
