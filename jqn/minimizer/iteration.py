"""The iteration that every method runs: line search, update, next direction and candidate test.

`run_iteration` nests the line search, so that a rejected trial costs no update. `ask` and `tell`
cut the same iteration into single evaluations, for batches and for callers on the host.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqn.directions.protocol import DirectionMethod
from jqn.line_search import setup as line_setup
from jqn.line_search.driver import DEFAULT_MAX_TRIALS, LineSearchDriver, LineSearchState
from jqn.line_search.projected import ProjectedLineSearchDriver
from jqn.line_search.protocol import LineSearch, starts_at_exact_step
from jqn.line_search.setup import LineSearchSetup, SearchKind
from jqn.minimizer.safeguards import apply_safeguards
from jqn.minimizer.state import AskTellState, MinimizerState
from jqn.minimizer.trace import TraceRecorder
from jqn.numerics import kernels, vectors
from jqn.numerics.scalars import maximum, minimum, where
from jqn.numerics.vectors import Vector
from jqn.problem.box import BoxConstraints
from jqn.problem.objective import Objective
from jqn.problem.point import Evaluation, Point
from jqn.status import RUNNING
from jqn.termination.quadratic_model import has_dense_model
from jqn.termination.rule import IterationSummary, TerminationRule
from jqn.termination.scaled_hessian import should_use_differences
from jqn.termination.state import TerminationState, init_termination
from jqn.termination.tolerances import Tolerances


@dataclasses.dataclass(frozen=True, kw_only=True)
class Iteration:
    objective: Objective
    method: DirectionMethod
    search: LineSearch = dataclasses.field(metadata={"static": True})
    max_steps: Array
    max_evals: Array
    tolerances: Tolerances
    constraints: BoxConstraints | None = None
    recorder: TraceRecorder | None = None
    damping: bool = dataclasses.field(default=False, metadata={"static": True})
    restart_every: Array | None = None
    max_trials: int = dataclasses.field(default=DEFAULT_MAX_TRIALS, metadata={"static": True})

    @property
    def rule(self) -> TerminationRule:
        return TerminationRule(
            max_steps=self.max_steps,
            max_evals=self.max_evals,
            tolerances=self.tolerances,
            precision=self.objective.precision,
            is_verification_exact=has_dense_model(self.objective),
            is_strict=self.method.needs_strict_termination or self.restart_every is not None,
        )

    @property
    def can_run_in_rounds(self) -> bool:
        """Whether an accelerator may run `ask` and `tell` in the place of `run_iteration`.

        A rejected trial must not cost a Hessian, and a side effect would show a masked round.
        """
        uses_hessian = self.method.needs_hessian or starts_at_exact_step(self.search)
        return self.objective.function.program.is_pure and not uses_hessian

    def init_state(self, start: Vector | MinimizerState) -> MinimizerState:
        """The state before the first iteration, which only evaluates the loss at `start`.

        A state in the place of the vector is a solve that is under way.
        """
        state = start if isinstance(start, MinimizerState) else self._make_placeholder_state(start)
        if self.recorder is not None and state.trace is None:
            rows = self.recorder.init_rows(self.objective, state.point, state.eval_count)
            state = state._replace(trace=rows)
        return self.objective.mark_varying(state)

    @jax.named_scope("iteration")  # tells it from verification, in profiles and in HLO metadata
    def run_iteration(self, state: MinimizerState) -> MinimizerState:
        point = state.point
        (x, grad), original = vectors.duplicate((point.x, point.grad))
        state = state._replace(point=point._replace(x=x, grad=grad))
        buffers = point._replace(x=original[0], grad=original[1])
        # Methods with a Hessian keep this nested form on an accelerator.
        unrolls = self.method.needs_hessian and self.objective.function.program.is_pure
        trial, search = self._make_driver(state).run_search(self.objective, buffers, unrolls)
        if self.can_run_in_rounds and not kernels.is_large(x):  # so this is a CPU
            return kernels.update_in_place(self._finish_iteration, state, trial, search)
        return self._finish_iteration(state, trial, search)

    def init_ask_tell(self, state: MinimizerState) -> AskTellState:
        return self.objective.mark_varying(
            AskTellState(state, self._make_driver(state).init_state())
        )

    def ask(self, current: AskTellState) -> tuple[Vector, Array]:
        """The point to evaluate, and whether `tell` is going to use the evaluation."""
        state, search = current
        is_needed = search.is_active & state.is_iterating
        x = self._make_driver(state).compute_trial_point(search.next_step_size)
        return vectors.select(is_needed, x, state.point.x), is_needed

    def tell(self, current: AskTellState, evaluation: Evaluation) -> AskTellState:
        """The state after the evaluation at `ask`'s point. It may be a candidate."""
        state, search = current
        driver = self._make_driver(state)
        x = driver.compute_trial_point(search.next_step_size)
        trial, advanced = driver.process_trial(search, x, evaluation)
        search = vectors.select(search.is_active, advanced, search)
        is_finished = state.is_iterating & ~search.is_active
        state = self._finish_iteration(state, trial, search, is_finished)
        next_search = self._make_driver(state).init_state()
        return AskTellState(state, vectors.select(is_finished, next_search, search))

    def prepare_next_search(
        self, method_state: Any, point: Point, termination: TerminationState, is_first_search: Array
    ) -> tuple[Any, LineSearchSetup]:
        method_state, direction = self.method.compute_direction(method_state, point, self.objective)
        if (is_frozen := self.objective.is_frozen) is not None:
            # After a warm start, the method may have curvature for a variable that is now frozen.
            is_free = tuple(~block for block in is_frozen)
            direction = direction._replace(vector=vectors.apply_mask(is_free, direction.vector))
        setup = line_setup.prepare_line_search(
            point,
            direction,
            self.objective.precision,
            max_x_norm=maximum(termination.max_x_norm, point.x_norm),
            is_first_search=is_first_search,
            constraints=self.constraints,
        )
        if starts_at_exact_step(self.search):
            setup = line_setup.start_at_exact_step(setup, self.objective, point.x)
        return method_state, setup

    def _make_placeholder_state(self, x: Vector) -> MinimizerState:
        x = x if self.constraints is None else self.constraints.clip_start(x)
        point = self.objective.make_placeholder_point(x)
        if self.constraints is not None:
            point = point._replace(loss_grad=point.grad)
        zero, count = point.value, jnp.zeros((), jnp.int32)
        return MinimizerState(
            point=point,
            method_state=self.method.init(point),
            setup=line_setup.prepare_single_trial(
                self.method.cast_to_history_dtype(point.grad), zero
            ),
            termination=init_termination(x, zero),
            step_count=count,
            eval_count=count,
            exit_code=count + RUNNING,
        )

    def _make_driver(self, state: MinimizerState) -> LineSearchDriver:
        noise = state.termination.noise
        if should_use_differences(self.objective):
            # Verification measures it far above f, where a pole or a jump can pass for noise.
            noise = minimum(noise, abs(state.point.value))
        fields: dict[str, Any] = {
            "layout": self.objective.layout,
            "precision": self.objective.precision,
            "search": self.search,
            "origin": state.point,
            "setup": state.setup,
            "observed_noise": noise,
            "max_trials": minimum(self.max_evals - state.eval_count, self.max_trials),
            # The last step of any other solve may be long, and consist of noise.
            "trusts_last_step": not (
                has_dense_model(self.objective) or self.objective.precision.is_mixed
            ),
        }
        if self.constraints is None:
            return LineSearchDriver(**fields)
        return ProjectedLineSearchDriver(**fields, constraints=self.constraints)

    def _finish_iteration(
        self,
        state: MinimizerState,
        trial: Point,
        search: LineSearchState,
        update_mask: Array | None = None,
    ) -> MinimizerState:
        """The state after a search that has ended on `trial`; or `state`, if the mask is false."""
        step = self._make_driver(state).describe_step(trial, search)
        is_initial = state.eval_count == 0
        point, eval_count = step.current, state.eval_count + search.trial_count
        progress = self.method.compute_step_progress(state.method_state, step)
        guarded = apply_safeguards(
            step, state.termination, self.method, self.damping, self.restart_every
        )
        method_state = self.method.update_where(update_mask, state.method_state, guarded)
        is_first_search = is_initial | (point.value == state.termination.initial_value)
        prepared_state, setup = self.prepare_next_search(
            method_state, point, state.termination, is_first_search
        )
        step_count = where(progress.ends_step, state.step_count + 1, state.step_count)
        has_model = setup.model_step_size > 0
        model_step_size = where(has_model, setup.model_step_size, np.inf)
        summary = IterationSummary(
            is_initial=is_initial,
            is_last_step=state.setup.is_last_step,
            is_at_floor=state.setup.is_kind(SearchKind.LAST_STEP_AT_FLOOR),
            value=point.value,
            x_norm=point.x_norm,
            grad_norm=point.grad_norm,
            decrease=progress.decrease,
            noise=search.noise,
            ends_step=progress.ends_step,
            is_stalled=progress.is_stalled,
            hit_nonfinite=search.hit_nonfinite,
            next_step_norm=model_step_size * setup.direction_norm,
            next_relative_step=model_step_size / setup.unit_step_size,
            predicted_decrease=model_step_size * abs(setup.slope),
            step_count=step_count,
            eval_count=eval_count,
        )
        tests = self.tolerances.run_tests(point, progress)
        termination, exit_code = self.rule.update(state.termination, summary, tests)
        # A step of several line searches counts even if the end of the solve cuts it short.
        is_cut_short = self.method.is_within_step(method_state) & (exit_code >= 0)
        ends_step = progress.ends_step | (is_cut_short & (progress.decrease > 0))
        finished = MinimizerState(
            point=point,
            method_state=None,
            setup=setup,
            termination=termination,
            step_count=where(ends_step, state.step_count + 1, state.step_count),
            eval_count=eval_count,
            exit_code=exit_code,
        )
        finished = vectors.select_changed(
            update_mask, finished, state._replace(method_state=None, trace=None)
        )
        finished = finished._replace(
            method_state=vectors.select_changed(update_mask, prepared_state, method_state)
        )
        if self.recorder is None or state.trace is None:
            return finished
        rows = self.recorder.record_iteration(
            state.trace,
            self.objective,
            finished,
            progress.displacement,
            ends_step | is_initial,
            update_mask,
        )
        return finished._replace(trace=rows)
