"""The state of a constrained solve.

It is a `MinimizerState`, so the drivers, the trace and the stored format need no second form. Its
`point` has the loss itself. Its `method_state` is an `OuterState`, which holds the subproblem.
"""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.constraints.lagrangian import Penalty
from jqn.constraints.problem import ConstrainedProblem, Iterate
from jqn.constraints.scales import Scales
from jqn.directions.protocol import DirectionMethod
from jqn.minimizer.state import MinimizerState
from jqn.numerics import vectors
from jqn.numerics.vectors import Vector
from jqn.problem.point import Point


class Phase(enum.IntEnum):
    """What the subproblem minimizes. The values are part of the stored format."""

    START = 0  # nothing: it evaluates the initial point
    OPTIMIZATION = 1  # the augmented Lagrangian
    RESTORATION = 2  # the scaled violation
    LEAST_VIOLATION = 3  # the violation in the user's units, of a problem that is infeasible


class Subproblem(NamedTuple):
    """What stays constant during one subproblem."""

    phase: Array
    penalty: Penalty
    scales: Scales
    initial_x: Vector
    starts_at_kkt_point: Array  # one that Newton's method has converged to
    initial_residual: Array  # ‖t‖₂ at the end of the one before
    accuracy: Array  # the error that it may leave, relative to the gain of a multiplier update
    max_steps: Array
    earlier_count: Array  # of the subproblems before it
    stall_count: Array  # of the consecutive ones that barely reduced ‖t‖₂
    failure_count: Array  # of those that failed at a feasible point

    def is_in_phase(self, phase: Phase) -> Array:
        return self.phase == phase.value


class OuterState(NamedTuple):
    method_state: Any  # this and the next two are those of the subproblem's minimizer
    point: Point
    exit_code: Array
    subproblem: Subproblem
    accurate_step_count: Array  # consecutive steps at which the subproblem was solved well enough
    values: Array  # c, λ and the largest violation at the point that the solve reports
    multipliers: Array
    violation: Array
    step_origin: Vector  # x before the last step, which Newton's method can extend
    best: Iterate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OuterMethod(DirectionMethod):
    """The subproblem's method, as `Result.inverse_hessian` and the drivers see it."""

    inner: DirectionMethod

    @property
    def memory(self) -> Any:
        return self.inner.memory

    def apply_inverse_hessian(self, state: OuterState, vector: Vector) -> tuple[Array, Vector]:
        return self.inner.apply_inverse_hessian(state.method_state, vector)


def get_inner_state(state: MinimizerState) -> MinimizerState:
    """The state of the subproblem's minimizer. Its counts are those of the whole solve."""
    outer: OuterState = state.method_state
    return state._replace(
        point=outer.point, method_state=outer.method_state, exit_code=outer.exit_code, trace=None
    )


def replace_inner_state(state: MinimizerState, inner: MinimizerState) -> MinimizerState:
    outer = state.method_state._replace(
        method_state=inner.method_state, point=inner.point, exit_code=inner.exit_code
    )
    return inner._replace(
        point=state.point, method_state=outer, exit_code=state.exit_code, trace=state.trace
    )


def get_iterate(state: MinimizerState) -> Iterate:
    """The point that the solve reports."""
    return Iterate(state.point, state.method_state.values, state.method_state.multipliers)


def replace_iterate(
    problem: ConstrainedProblem, state: MinimizerState, iterate: Iterate
) -> MinimizerState:
    violations = problem.function.compute_violations(iterate.values)
    outer = state.method_state._replace(
        values=iterate.values,
        multipliers=iterate.multipliers,
        violation=jnp.where(jnp.isnan(violations).any(), jnp.nan, violations.max()),
    )
    return state._replace(point=iterate.point, method_state=outer)


def is_feasible(problem: ConstrainedProblem, scales: Scales, values: Array) -> Array:
    return (problem.function.compute_violations(values) <= problem.tolerance * scales.rows).all()


def choose_better(
    problem: ConstrainedProblem, scales: Scales, new: Iterate, best: Iterate
) -> Iterate:
    """The feasible one with the lower loss, or else the one with the smaller violation."""
    violation, least = (problem.function.compute_violations(i.values).max() for i in (new, best))
    is_lower = jnp.where(
        is_feasible(problem, scales, best.values),
        is_feasible(problem, scales, new.values) & (new.point.value < best.point.value),
        is_feasible(problem, scales, new.values) | (violation < least),
    )
    return vectors.select(is_lower & lax.is_finite(new.point.value + violation), new, best)
