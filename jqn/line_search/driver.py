"""Evaluating the trial points of one line search, in ask/tell form.

    state = driver.init_state()
    while state.is_active:
        x = driver.compute_trial_point(state.next_step_size)
        trial, state = driver.process_trial(state, x, objective(x))
    step = driver.describe_step(trial, state)

The search ends on the accepted trial, or else on the lowest. Going back to the lowest costs an
evaluation. That is rare, and cheaper than a copy of each trial's gradient.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jqn.line_search import noise as noise_model
from jqn.line_search.protocol import Line, LineSearch, Sample, Verdict
from jqn.line_search.setup import LineSearchSetup, SearchKind
from jqn.line_search.step_info import StepInfo
from jqn.numerics import sharding, vectors
from jqn.numerics.layout import Layout
from jqn.numerics.precision import MachinePrecision
from jqn.numerics.scalars import invert_norm, maximum, minimum, where
from jqn.numerics.vectors import Vector
from jqn.problem.box import take_step
from jqn.problem.point import Evaluation, Point, make_point

# Enough to find a step size across the whole range of a dtype, and then to refine it.
DEFAULT_MAX_TRIALS = 40


class LineSearchState(NamedTuple):
    is_active: Array  # another trial is needed
    next_step_size: Array
    search_state: Any
    trial_count: Array
    noise: Array
    best_step_size: Array
    best_change: Array
    is_final_trial: Array  # the next one is: it returns to the best trial, or is the only one
    # The rest describes the last trial.
    step_size: Array
    slope: Array  # of the chord, if the step was projected
    hit_nonfinite: Array  # here, or beyond here while f was still decreasing
    is_accepted: Array
    has_moved: Array  # the trial is to be the new point


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LineSearchDriver:
    layout: Layout
    precision: MachinePrecision
    search: LineSearch = dataclasses.field(metadata={"static": True})
    origin: Point
    setup: LineSearchSetup
    observed_noise: Array  # in f, by earlier searches or by verification
    max_trials: Array
    # A last step at the noise floor is too short for f to judge, so it is taken within the noise.
    trusts_last_step: bool = dataclasses.field(default=False, metadata={"static": True})

    def init_state(self) -> LineSearchState:
        setup = self.setup
        zero, false = lax.full_like(setup.slope, 0), lax.full_like(setup.slope, False, bool)
        noise = noise_model.estimate_initial_noise(self.origin, self.precision, self.observed_noise)
        is_single_trial = setup.is_single_trial
        is_descent = (setup.initial_step_size > 0) & lax.is_finite(setup.slope)
        return LineSearchState(
            is_active=is_descent | is_single_trial,
            next_step_size=setup.initial_step_size,
            search_state=self.search.init(self.make_line(noise)),
            trial_count=lax.full_like(setup.kind, 0),
            noise=noise,
            best_step_size=zero,
            best_change=zero,
            is_final_trial=is_single_trial,
            step_size=zero,
            slope=zero,
            hit_nonfinite=false,
            is_accepted=false,
            has_moved=false,
        )

    def make_line(self, noise: Array) -> Line:
        return Line(
            slope=self.setup.slope,
            noise=noise,
            resolution=self.precision.min_eps * self.setup.unit_step_size,
            is_proposed=self.setup.is_kind(SearchKind.PROPOSED),
        )

    def compute_trial_point(self, step_size: Array) -> Vector:
        """At t = 0 this is the origin, even if the direction or a bound is not finite."""
        return vectors.select(step_size == 0, self.origin.x, self._take_step(step_size))

    def process_trial(
        self, state: LineSearchState, x: Vector, evaluation: Evaluation
    ) -> tuple[Point, LineSearchState]:
        slope_terms = vectors.multiply(evaluation.grad, self._promote_direction(evaluation.value))
        trial, (slope,) = make_point(self.layout, x, evaluation, [slope_terms])
        line, sample = self._make_sample(state, trial, slope)
        search_state, verdict = self.search.judge(state.search_state, line, sample)
        return trial, self._advance(state, search_state, line, sample, verdict)

    def run_search(
        self,
        evaluate: Callable[[Vector], Evaluation],
        buffers: Point,
        unrolls_first_trial: bool = False,
    ) -> tuple[Point, LineSearchState]:
        """All trials, in a loop that overwrites `buffers` and carries none of the method's state.

        With `unrolls_first_trial`, an accelerator saves a round trip to the host: it evaluates a
        trial before the loop's first test, and discards it if the search needs none.
        """

        def run_trial(carry: tuple[Point, LineSearchState]) -> tuple[Point, LineSearchState]:
            _, state = carry
            x = vectors.materialize(self.compute_trial_point(state.next_step_size))
            evaluation = evaluate(x)
            evaluation = evaluation._replace(grad=vectors.materialize(evaluation.grad))
            return self.process_trial(state, x, evaluation)

        start = sharding.mark_varying((buffers, self.init_state()))
        body, first = run_trial, start
        if unrolls_first_trial:
            body = jax.jit(run_trial, inline=True)  # one trace serves both call sites
            first = lax.platform_dependent(
                cpu=lambda: start,
                default=lambda: vectors.select(start[1].is_active, body(start), start),
            )
        return lax.while_loop(lambda carry: carry[1].is_active, body, first)

    def describe_step(self, trial: Point, state: LineSearchState) -> StepInfo:
        """The outcome of a search that has ended on `trial`."""
        origin, setup, precision = self.origin, self.setup, self.precision
        is_single_trial = setup.is_single_trial
        has_pair = lax.is_finite(state.slope) & (state.trial_count > 0) & ~is_single_trial
        y_scale = invert_norm(maximum(origin.grad_norm, trial.grad_norm))
        y = vectors.scale(y_scale, vectors.subtract(trial.grad, origin.grad))
        y = tuple(where(has_pair, block, 0) for block in vectors.cast(y, like=setup.direction))
        is_evaluation_of_origin = is_single_trial & (setup.initial_step_size == 0)
        y, keeps_origin = vectors.materialize((y, ~(state.has_moved | is_evaluation_of_origin)))
        current = vectors.replace_if(keeps_origin, lambda: origin, trial)
        step_size = where(state.has_moved, state.step_size, 0)
        longest = maximum(step_size, setup.nominal_step_size)
        line = self.make_line(state.noise)
        # A model whose step is short enough for noise to matter is worth keeping: in an
        # ill-conditioned region it could not be rebuilt.
        is_short = (longest <= precision.local_step * setup.unit_step_size) & (setup.slope < 0)
        has_failed = ~(state.has_moved | is_single_trial | is_short)
        has_failed &= state.trial_count < self.max_trials  # a later call may take the search up
        return StepInfo(
            previous=origin,
            current=current,
            direction=setup.direction,
            direction_norm=setup.direction_norm,
            step_size=step_size,
            y=y,
            y_scale=where(has_pair, y_scale, 0),
            gradient_weights=(lax.full_like(step_size, 1),) * 2,
            line=line,
            trial=Sample(
                t=state.step_size,
                change=where(has_pair, trial.value - origin.value, np.inf),
                slope=state.slope,
            ),
            model_step_fraction=where(
                setup.model_step_size > 0, step_size / setup.model_step_size, 0
            ),
            is_accepted=state.is_accepted,
            is_below_precision=longest <= precision.min_secant_step * setup.unit_step_size,
            has_failed=has_failed,
            should_reset=has_failed,
        )

    def _take_step(self, step_size: Array) -> Vector:
        step = vectors.scale(step_size, self._promote_direction(step_size))
        return take_step(self.origin.x, step)

    def _promote_direction(self, dependency: Array) -> Vector:
        """The direction in the dtype of the gradient, converted by the kernel that reads it."""
        direction = self.setup.direction
        if direction[0].dtype != self.origin.grad[0].dtype:
            direction = vectors.recompute_from(direction, dependency)
        return vectors.cast(direction, like=self.origin.grad)

    def _make_sample(
        self, state: LineSearchState, trial: Point, slope: Array
    ) -> tuple[Line, Sample]:
        is_finite = lax.is_finite(trial.value) & lax.is_finite(slope)
        is_finite &= lax.is_finite(trial.sensitivity)  # which shows a non-finite x
        change = where(is_finite, trial.value - self.origin.value, np.inf)
        sample = Sample(t=state.next_step_size, change=change, slope=slope)
        noise = noise_model.update_noise(
            state.noise,
            sample,
            value=self.origin.value,
            initial_slope=self.setup.slope,
            unit_step_size=self.setup.unit_step_size,
            precision=self.precision,
        )
        return self.make_line(noise), sample

    def _advance(
        self,
        state: LineSearchState,
        search_state: Any,
        line: Line,
        sample: Sample,
        verdict: Verdict,
    ) -> LineSearchState:
        t, change = sample.t, sample.change
        is_single_trial = self.setup.is_single_trial
        is_accepted = verdict.accepted & ~is_single_trial
        best_step_size = where(change < state.best_change, t, state.best_step_size)
        best_change = minimum(change, state.best_change)
        is_lower = change < 0
        if self.trusts_last_step:
            is_lower |= self.setup.is_kind(SearchKind.LAST_STEP_AT_FLOOR)
        has_moved = (change <= best_change + line.noise) & (is_accepted | is_lower) & (t > 0)
        trial_count = state.trial_count + 1
        # While there is a lower point to go back to, one evaluation is held in reserve.
        is_exhausted = where(best_step_size > 0, trial_count + 1, trial_count) >= self.max_trials
        is_over = is_accepted | verdict.gave_up | is_exhausted | state.is_final_trial
        returns_to_best = is_over & (best_step_size > 0) & ~(has_moved | state.is_final_trial)
        return LineSearchState(
            is_active=returns_to_best | ~is_over,
            next_step_size=where(returns_to_best, best_step_size, verdict.next_t),
            search_state=search_state,
            trial_count=trial_count,
            noise=line.noise,
            best_step_size=best_step_size,
            best_change=best_change,
            is_final_trial=returns_to_best,
            step_size=t,
            slope=sample.slope,
            hit_nonfinite=(change == np.inf) | (state.hit_nonfinite & (sample.slope < 0)),
            is_accepted=has_moved & is_accepted,
            has_moved=has_moved,
        )
