"""Steepest descent: d = −H₀g. With a scalar H₀ the first trial is Barzilai and Borwein's step."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jqn.directions.initial_hessian import InitialHessian
from jqn.directions.protocol import DirectionMethod
from jqn.line_search.setup import SearchDirection
from jqn.line_search.step_info import StepInfo
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Objective
from jqn.problem.point import Point


class SteepestDescentState(NamedTuple):
    initial_hessian: Any
    is_empty: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SteepestDescent(DirectionMethod):
    initial_hessian: InitialHessian
    needs_strict_termination = True

    def init(self, point: Point) -> SteepestDescentState:
        one = jnp.ones_like(point.value)
        initial_hessian = self.initial_hessian.init(point.grad, one)
        return SteepestDescentState(initial_hessian=initial_hessian, is_empty=one > 0)

    def update(self, state: SteepestDescentState, step: StepInfo) -> SteepestDescentState:
        initial_hessian, sy = self.initial_hessian.update_from_step(state.initial_hessian, step)
        is_empty = step.should_reset | (state.is_empty & (sy == 0))
        return SteepestDescentState(initial_hessian=initial_hessian, is_empty=is_empty)

    def compute_direction(
        self, state: SteepestDescentState, point: Point, objective: Objective
    ) -> tuple[SteepestDescentState, SearchDirection]:
        gamma, vector = self.apply_inverse_hessian(state, point.normalized_negative_gradient)
        return state, SearchDirection(
            vector=vector, step_size=gamma * point.grad_norm, is_steepest_descent=state.is_empty
        )

    def apply_inverse_hessian(
        self, state: SteepestDescentState, vector: Vector
    ) -> tuple[Array, Vector]:
        return self.initial_hessian.apply(state.initial_hessian, vector)
