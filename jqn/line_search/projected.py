"""The line search inside a box, by two-metric projection (Bertsekas, 1982).

The methods see the projected gradient, so they work on the free variables. The path is
x(t) = P(x + td), and the secant pair is that of the components that moved.
"""

import dataclasses

import jax
import numpy as np
from jax import Array, lax

from jqn.line_search import conditions
from jqn.line_search.driver import LineSearchDriver, LineSearchState
from jqn.line_search.step_info import StepInfo
from jqn.numerics import vectors
from jqn.numerics.scalars import where
from jqn.numerics.vectors import Vector
from jqn.problem.box import Box, BoxConstraints
from jqn.problem.point import Evaluation, Point, make_point


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ProjectedLineSearchDriver(LineSearchDriver):
    constraints: BoxConstraints

    def process_trial(
        self, state: LineSearchState, x: Vector, evaluation: Evaluation
    ) -> tuple[Point, LineSearchState]:
        constraints, origin = self.constraints, self.origin
        is_stopped, chord = self._compute_chord(state.next_step_size)
        grad = constraints.map_blocks(Box.compute_projected_gradient, x, evaluation.grad)
        chord = vectors.cast(chord, like=grad)
        tangent = vectors.map_blocks(lambda s, d: where(s, 0, d), is_stopped, chord)
        sums = [
            vectors.multiply(grad, tangent),
            vectors.multiply(origin.grad, chord),
            vectors.apply_mask(
                tuple(block != 0 for block in chord),
                vectors.multiply(origin.continue_gradient(evaluation.grad), chord),
            ),
            vectors.cast(is_stopped, like=grad),
        ]
        if constraints.has_l1:
            sums.append(constraints.map_blocks(Box.compute_l1_terms, x))
        trial, totals = make_point(self.layout, x, evaluation._replace(grad=grad), sums)
        slope, first_chord_slope, last_chord_slope, stop_count, *l1_term = totals
        value = where(constraints.is_valid, sum(l1_term, trial.value), np.nan)
        trial = trial._replace(value=value, loss_grad=evaluation.grad)
        line, sample = self._make_sample(state, trial, slope)
        search_state, verdict = self.search.judge(state.search_state, line, sample)

        # The minimizer along a projected path can be a corner, where no slope is small.
        hit_bound = stop_count > 0
        has_flattened = slope >= conditions.CURVATURE_CONDITION_C2 * line.slope
        line = line._replace(slope=where(hit_bound, first_chord_slope, line.slope))
        sample = sample._replace(slope=where(hit_bound, last_chord_slope, slope))
        c1 = getattr(self.search, "c1", conditions.SUFFICIENT_DECREASE_C1)
        has_decreased = (line.slope < 0) & conditions.has_sufficient_decrease(c1, line, sample)
        accepted = verdict.accepted | (hit_bound & has_flattened & has_decreased)
        verdict = verdict._replace(accepted=accepted)
        return trial, self._advance(state, search_state, line, sample, verdict)

    def describe_step(self, trial: Point, state: LineSearchState) -> StepInfo:
        step, origin = super().describe_step(trial, state), self.origin
        is_stopped, chord = self._compute_chord(state.step_size)
        is_fixed = vectors.map_blocks(
            lambda is_active, d: is_active & (d == 0),
            self.constraints.map_blocks(Box.is_active, origin.x),
            self.setup.direction,
        )

        def compute_y(is_fixed: Array, new: Array, old: Array) -> Array:
            y = vectors.scale_block(step.y_scale, new - old)
            return where(~is_fixed & lax.is_finite(y), y, 0)

        y = vectors.map_blocks(compute_y, is_fixed, trial.loss_grad, origin.loss_grad)
        leaves_model_line = vectors.map_blocks(
            lambda s, f, g: (s | (f & (g != 0))).astype(g.dtype), is_stopped, is_fixed, origin.grad
        )
        stop_count, deviation_count, chord_norm = vectors.reduce(
            step.step_size.dtype,
            sums=[vectors.cast(is_stopped, like=y), leaves_model_line],
            max_norms=[chord],
        )
        return step._replace(
            direction=chord,
            direction_norm=chord_norm,
            y=vectors.cast(y, like=chord),
            model_step_fraction=where(deviation_count > 0, 0, step.model_step_fraction),
            gradient_weights=None,
            hit_bound=stop_count > 0,
        )

    def _take_step(self, step_size: Array) -> Vector:
        x = super()._take_step(step_size)
        return self.constraints.map_blocks(Box.project_step, x, self.origin.x)

    def _compute_chord(self, step_size: Array) -> tuple[Vector, Vector]:
        """Which components a bound has stopped, and (x(t) − x) / t."""
        unprojected = super()._take_step(step_size)
        x = self.constraints.map_blocks(Box.project_step, unprojected, self.origin.x)
        is_stopped = vectors.map_blocks(lax.ne, x, unprojected)
        displacement = vectors.subtract(vectors.promote(x), vectors.promote(self.origin.x))
        shortened = vectors.cast(vectors.scale(1 / step_size, displacement), self.setup.direction)
        return is_stopped, vectors.map_blocks(where, is_stopped, shortened, self.setup.direction)
