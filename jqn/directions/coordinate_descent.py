"""Cyclic coordinate descent (Nocedal and Wright, section 9.3). A step is one sweep of all axes."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.directions.protocol import DirectionMethod, StepProgress
from jqn.line_search.setup import SearchDirection
from jqn.line_search.step_info import StepInfo
from jqn.numerics import vectors
from jqn.numerics.scalars import where
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Objective
from jqn.problem.point import Point


class SweepState(NamedTuple):
    axis: Array  # the next one
    inverse_curvatures: Array  # from the last search along each axis; zero until there is one
    # The rest are totals of the sweep so far.
    decrease: Array
    displacement: Vector
    has_moved: Array
    is_truncated: Array  # a search failed or ended short, where the slope was not zero


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class CoordinateDescent(DirectionMethod):
    needs_strict_termination = True

    def init(self, point: Point) -> SweepState:
        zero, zeros = jnp.zeros_like(point.value), vectors.full_like(point.grad, 0)
        return SweepState(
            axis=lax.full_like(zero, 0, jnp.int32),
            inverse_curvatures=vectors.flatten(zeros, zero.dtype),
            decrease=zero,
            displacement=zeros,
            has_moved=zero > 0,
            is_truncated=zero > 0,
        )

    def compute_direction(
        self, state: SweepState, point: Point, objective: Objective
    ) -> tuple[SweepState, SearchDirection]:
        g, is_axis = vectors.flatten(point.grad, point.value.dtype), _make_axis_mask(state)
        return state, SearchDirection(
            vector=vectors.unflatten(where(is_axis, -lax.sign(g), 0), point.grad),
            step_size=where(is_axis, abs(g) * state.inverse_curvatures, 0).max(),
        )

    def apply_inverse_hessian(self, state: SweepState, vector: Vector) -> tuple[Array, Vector]:
        known = state.inverse_curvatures
        diagonal = jnp.where(known > 0, known, where(known.max() > 0, known.max(), 1))
        product = vectors.multiply(vectors.unflatten(diagonal, vector), vector)
        return jnp.ones_like(state.decrease), product

    def warm_start(self, previous_state: SweepState, point: Point) -> SweepState:
        return self.init(point)._replace(inverse_curvatures=previous_state.inverse_curvatures)

    def update(self, state: SweepState, step: StepInfo) -> SweepState:
        secant = step.step_size / (step.trial.slope - step.line.slope)
        is_valid = step.line.is_proposed & (secant > 0) & lax.is_finite(secant)
        is_updated = _make_axis_mask(state) & is_valid & ~step.is_below_precision
        sweep = _add_to_sweep(state, step)
        sweep = vectors.select(_ends_sweep(sweep), self.init(step.current), sweep)
        inverse_curvatures = jnp.where(is_updated, secant, state.inverse_curvatures)
        return sweep._replace(inverse_curvatures=inverse_curvatures)

    def compute_step_progress(self, state: SweepState, step: StepInfo) -> StepProgress:
        sweep = _add_to_sweep(state, step)
        ends_sweep = _ends_sweep(sweep)
        return StepProgress(
            ends_step=ends_sweep & sweep.has_moved,
            is_stalled=ends_sweep & ~sweep.has_moved,
            is_tolerance_eligible=ends_sweep & sweep.has_moved & ~sweep.is_truncated,
            decrease=sweep.decrease,
            displacement=sweep.displacement,
        )

    def is_within_step(self, state: SweepState) -> Array:
        return state.axis > 0


def _add_to_sweep(state: SweepState, step: StepInfo) -> SweepState:
    has_moved, is_on_axis = step.step_size > 0, step.line.is_proposed
    is_truncated = (step.has_failed | step.is_truncated) & (step.line.slope < 0)
    return state._replace(
        axis=where(is_on_axis, state.axis + 1, state.axis),
        decrease=state.decrease + where(has_moved, step.previous.value - step.current.value, 0),
        displacement=vectors.add_scaled(state.displacement, step.step_size, step.direction),
        has_moved=state.has_moved | has_moved,
        is_truncated=state.is_truncated | is_truncated,
    )


def _ends_sweep(sweep: SweepState) -> Array:
    """A search along a direction from verification is a step by itself."""
    return (sweep.axis == sweep.inverse_curvatures.size) | (sweep.axis == 0)


def _make_axis_mask(state: SweepState) -> Array:
    return lax.iota(jnp.int32, state.inverse_curvatures.size) == state.axis
