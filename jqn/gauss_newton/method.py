"""The Levenberg–Marquardt method in a trust region (Moré, 1978; Nocedal and Wright, chapter 10).

With residuals r and their Jacobian J, a step p minimizes ‖r + Jp‖ subject to ‖Dp‖ ≤ Δ. D holds the
largest norm that each column of J has had, so the iterates do not depend on the units of x. The
subclasses solve that subproblem in the scaled variables z = Dp, which have the unit of r.

A step that does not lower the cost is shortened by the line search, so each Jacobian yields a step
(Nocedal and Yuan, 1998).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.directions.protocol import DirectionMethod, StepProgress
from jqn.gauss_newton.jacobian import Jacobian
from jqn.line_search.setup import SearchDirection
from jqn.line_search.step_info import StepInfo
from jqn.line_search.trust_region import measure_change
from jqn.numerics import vectors
from jqn.numerics.scalars import clip, invert_norm, maximum, select_first, where
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Objective
from jqn.problem.point import Point

# A step that achieves this fraction of the predicted decrease expands the region, or shrinks it.
_EXPAND_RATIO, _SHRINK_RATIO = 0.75, 0.25
# The model's relative error grows in proportion to the step. The region expands until that error
# would be this large, by a factor between the next two.
_TARGET_MODEL_ERROR = 0.02
_MIN_EXPANSION_FACTOR, _MAX_EXPANSION_FACTOR = 2, 100


class LevenbergMarquardtState(NamedTuple):
    scale: Vector  # D; zero where no Jacobian has had a nonzero column
    radius: Array  # Δ; zero until the first step
    damping: Array  # λ, the multiplier of the trust region
    model_error: Array  # of the last step's predicted decrease, relative
    # These describe the proposed step.
    step_size: Array
    step_norm: Array
    predicted_change: Array
    is_step_truncated: Array
    model: Any


class ScaledProblem(NamedTuple):
    """The subproblem's data, in the scaled variables."""

    units: Vector  # 1/D
    grad: Vector
    is_free: Vector  # neither held by a bound nor without effect on the residuals
    radius: Array


class LevenbergMarquardt(DirectionMethod):
    def solve_subproblem(
        self, state: LevenbergMarquardtState, point: Point, objective: Objective
    ) -> tuple[LevenbergMarquardtState, Vector]:
        """The scaled step, and the state with the new scale and the step's figures."""
        raise NotImplementedError

    def init_model(self, point: Point) -> Any:
        return ()

    def update_model(self, state: LevenbergMarquardtState, step: StepInfo, is_full: Array) -> Any:
        return state.model

    def shrink_after_backtracking(self, fraction: Array) -> Array:
        """The next radius relative to a step of which only this `fraction` was taken."""
        return fraction

    def init(self, point: Point) -> LevenbergMarquardtState:
        zero = jnp.zeros_like(point.value)
        return LevenbergMarquardtState(
            scale=vectors.full_like(point.grad, 0),
            radius=zero,
            damping=zero,
            model_error=zero + 1,
            step_size=zero,
            step_norm=zero,
            predicted_change=zero,
            is_step_truncated=zero > 0,
            model=self.init_model(point),
        )

    def compute_direction(
        self, state: LevenbergMarquardtState, point: Point, objective: Objective
    ) -> tuple[LevenbergMarquardtState, SearchDirection]:
        state, z = self.solve_subproblem(state, point, objective)
        step = vectors.multiply(z, get_units(state.scale, point))
        norm = vectors.compute_max_norm(objective.dtype, step)
        direction = SearchDirection(vector=vectors.scale(invert_norm(norm), step), step_size=norm)
        return state._replace(step_size=norm), direction

    def update(self, state: LevenbergMarquardtState, step: StepInfo) -> LevenbergMarquardtState:
        ratio = measure_change(step.line, step.trial) / state.predicted_change
        fraction = step.step_size * invert_norm(state.step_size)
        is_full, model_error = step.step_size >= state.step_size, abs(1 - ratio)
        expansion = _TARGET_MODEL_ERROR * invert_norm(maximum(model_error, 1e-30))
        factor = select_first(
            lax.full_like(ratio, 1),
            (~is_full, self.shrink_after_backtracking(fraction)),
            (~(ratio > _SHRINK_RATIO) & ~jnp.asarray(step.hit_bound), 0.5),
            (
                (ratio > _EXPAND_RATIO) | ~state.is_step_truncated,
                clip(jnp.nan_to_num(expansion), _MIN_EXPANSION_FACTOR, _MAX_EXPANSION_FACTOR),
            ),
        )
        # Any other search shows that the model has failed, so the method starts again.
        is_continued = step.line.is_proposed & ~step.should_reset
        return state._replace(
            scale=tuple(where(is_continued, block, 0) for block in state.scale),
            radius=where(is_continued, factor * state.step_norm, 0),
            model_error=where(is_continued & is_full, jnp.fmin(model_error, 1), 1),
            model=self.update_model(state, step, is_full),
        )

    def compute_step_progress(self, state: LevenbergMarquardtState, step: StepInfo) -> StepProgress:
        """Verification follows a failure at once. A step that Δ truncated is no convergence."""
        progress = super().compute_step_progress(state, step)
        is_truncated = state.is_step_truncated | (step.step_size < state.step_size)
        return progress._replace(
            is_stalled=progress.is_stalled | step.has_failed,
            is_tolerance_eligible=step.is_accepted & ~(step.line.is_proposed & is_truncated),
        )

    def apply_inverse_hessian(
        self, state: LevenbergMarquardtState, vector: Vector
    ) -> tuple[Array, Vector]:
        return self.precondition(state, vector, 0)

    def precondition(
        self, state: LevenbergMarquardtState, vector: Vector, work: int
    ) -> tuple[Array, Vector]:
        units = tuple(map(invert_norm, state.scale))
        return jnp.ones_like(state.radius), vectors.multiply(units, vectors.multiply(units, vector))

    def warm_start(
        self, previous_state: LevenbergMarquardtState, point: Point
    ) -> LevenbergMarquardtState:
        return self.init(point)


def get_units(scale: Vector, point: Point) -> Vector:
    """1/D, or else |x|. Squares of the Jacobian in these units do not overflow."""

    def get_block(scale: Array, x: Array) -> Array:
        return where(scale > 0, 1 / scale, where(x != 0, abs(x), 1))

    return vectors.map_blocks(get_block, scale, vectors.promote(point.x))


def make_jacobian(scale: Vector, point: Point, objective: Objective) -> Jacobian:
    return Jacobian(objective, point.x, get_units(scale, point))


def update_scale(scale: Vector, point: Point, column_norms: Vector) -> tuple[Vector, Vector]:
    """The new D, from the norms for `make_jacobian`, and the factor for each of its columns."""

    def update_block(scale: Array, unit: Array, norm: Array) -> tuple[Array, Array]:
        norm = where(lax.is_finite(norm), norm, 0)
        has_grown = norm > (scale > 0).astype(norm.dtype)
        return where(has_grown, norm / unit, scale), where(has_grown, 1 / norm, 1)

    blocks = list(map(update_block, scale, get_units(scale, point), column_norms, strict=True))
    return tuple(block[0] for block in blocks), tuple(block[1] for block in blocks)


def compute_scaled_norm(scale: Vector, point: Point) -> Array:
    """‖Dx‖."""
    scaled_x = vectors.multiply(scale, vectors.promote(point.x))
    return lax.sqrt(vectors.dot(point.value.dtype, scaled_x, scaled_x))


def scale_problem(state: LevenbergMarquardtState, point: Point) -> ScaledProblem:
    units = get_units(state.scale, point)
    is_free = tuple(block > 0 for block in state.scale)
    if point.loss_grad:
        is_free = vectors.map_blocks(
            lambda is_free, g, loss_g: is_free & (g == loss_g), is_free, point.grad, point.loss_grad
        )
    # The first step may change x by its own size. A zero start has no size to go by.
    size = compute_scaled_norm(state.scale, point)
    return ScaledProblem(
        units=units,
        grad=vectors.apply_mask(is_free, vectors.multiply(units, point.grad)),
        is_free=is_free,
        radius=where(state.radius > 0, state.radius, where(size > 0, size, np.inf)),
    )
