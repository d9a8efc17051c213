"""The minimizer of a constrained problem, which every driver runs like the unconstrained one.

Its first stage is the iteration of the subproblem. The end of a subproblem is a candidate, and the
second stage is its verification, followed by an iteration of the outer loop. So the inner solve is
compiled once, and it keeps its curvature from one subproblem to the next.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.constraints import lagrangian, outer, resuming
from jqn.constraints import subproblem as schedule
from jqn.constraints.functions import ConstraintFunction
from jqn.constraints.problem import ConstrainedProblem, Iterate
from jqn.constraints.state import (
    OuterMethod,
    OuterState,
    Phase,
    Subproblem,
    choose_better,
    get_inner_state,
    get_iterate,
    replace_inner_state,
    replace_iterate,
)
from jqn.constraints.verifier import SubproblemVerifier, should_verify
from jqn.minimizer import warm_start
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.result_arrays import is_at_limit
from jqn.minimizer.state import AskTellState, MinimizerState
from jqn.numerics import kernels, sharding, vectors
from jqn.numerics.scalars import maximum, select_first, where
from jqn.numerics.vectors import Vector
from jqn.problem.point import Evaluation
from jqn.status import CANDIDATE, RUNNING, ExitReason
from jqn.termination.verification import Verification


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ConstrainedMinimizer(Minimizer):
    """`objective` is the loss, and `constraints` the box."""

    method: OuterMethod
    function: ConstraintFunction
    previous: MinimizerState | None = None  # from `state=`

    @classmethod
    def from_minimizer(cls, base: Minimizer, function: ConstraintFunction) -> ConstrainedMinimizer:
        objective = dataclasses.replace(base.objective, residuals=None)
        changes: dict[str, Any] = {"objective": objective, "method": OuterMethod(base.method)}
        return cls(**get_base_fields(base) | changes, function=function)

    def with_previous(self, previous: MinimizerState) -> ConstrainedMinimizer:
        return dataclasses.replace(self, previous=previous)

    @property
    def problem(self) -> ConstrainedProblem:
        return ConstrainedProblem(self.objective, self.function, self.constraints)

    def make_inner_minimizer(self, subproblem: Subproblem) -> Minimizer:
        """Neither the L1 term nor a tolerance applies where it minimizes the violation alone."""
        weight, box = subproblem.penalty.loss_weight, self.constraints
        if box is not None and box.has_l1:
            boxes = (
                b if b.l1 is None else b._replace(l1=vectors.scale_block(weight, b.l1))
                for b in box.boxes
            )
            box = dataclasses.replace(box, boxes=tuple(boxes))
        changes = {
            "objective": lagrangian.make_augmented_objective(self.problem, subproblem.penalty),
            "method": self.method.inner,
            "tolerances": jax.tree.map(lambda t: jnp.where(weight > 0, t, -1), self.tolerances),
            "constraints": box,
            "recorder": None,
        }
        return Minimizer(**get_base_fields(self) | changes)

    def run_iteration(self, state: MinimizerState) -> MinimizerState:
        inner = self.make_inner_minimizer(state.method_state.subproblem)
        return self._record_iteration(state, inner.run_iteration(get_inner_state(state)), None)

    def init_ask_tell(self, state: MinimizerState) -> AskTellState:
        inner = self.make_inner_minimizer(state.method_state.subproblem)
        search = inner.init_ask_tell(get_inner_state(state)).search
        return self.objective.mark_varying(AskTellState(state, search))

    def ask(self, current: AskTellState) -> tuple[Vector, Array]:
        inner = self.make_inner_minimizer(current.state.method_state.subproblem)
        return inner.ask(_get_inner_ask_tell(current))

    def tell(self, current: AskTellState, evaluation: Evaluation) -> AskTellState:
        """`evaluation` is that of the loss alone."""
        state, subproblem = current.state, current.state.method_state.subproblem
        x = self.ask(current)[0]
        evaluation = lagrangian.augment_evaluation(self.problem, subproblem.penalty, x, evaluation)
        inner = self.make_inner_minimizer(subproblem)
        told, search = inner.tell(_get_inner_ask_tell(current), evaluation)
        # A search that makes no trial changes only the exit code.
        is_finished = (told.eval_count != state.eval_count) | ~told.is_iterating
        is_finished &= state.is_iterating
        return AskTellState(self._record_iteration(state, told, is_finished), search)

    def verify_candidate(self, state: MinimizerState) -> MinimizerState:
        return self.apply_verification(state, self.make_verifier(state).verify())

    def make_verifier(self, state: MinimizerState) -> Any:
        return SubproblemVerifier(self, state)

    def apply_verification(self, state: MinimizerState, verified: Verification) -> MinimizerState:
        subproblem, before = state.method_state.subproblem, get_inner_state(state)
        inner = self.make_inner_minimizer(subproblem).apply_verification(before, verified)
        is_resumed = should_verify(state) & inner.is_iterating
        state = replace_inner_state(state, inner)
        state = state._replace(exit_code=where(is_resumed, RUNNING, state.exit_code))

        # A loop of at most one iteration updates the state in place, unlike `lax.cond`.
        def run_once(carry: tuple[Array, MinimizerState]) -> tuple[Array, MinimizerState]:
            return ~carry[0], self.objective.mark_varying(self._run_outer_iteration(carry[1]))

        start = self.objective.mark_varying((state.is_candidate, state))
        return lax.while_loop(lambda carry: carry[0], run_once, start)[1]

    def _make_placeholder_state(self, x: Vector) -> MinimizerState:
        x = sharding.mark_varying(x, self.objective.varying_axes)  # as `function` was traced
        subproblem = schedule.init_subproblem(self.problem, x)
        inner = self.make_inner_minimizer(subproblem).init_state(x)
        iterate = lagrangian.extract_iterate(self.problem, subproblem.penalty, inner.point)
        iterate = iterate._replace(point=iterate.point._replace(value=inner.point.value))
        state = OuterState(
            method_state=inner.method_state,
            point=inner.point,
            exit_code=inner.exit_code,
            subproblem=subproblem,
            accurate_step_count=inner.step_count,
            values=iterate.values,
            multipliers=iterate.multipliers,
            violation=inner.point.value,
            step_origin=inner.point.x,
            best=iterate,
        )
        return inner._replace(point=iterate.point, method_state=state)

    def _record_iteration(
        self, state: MinimizerState, inner: MinimizerState, update_mask: Array | None
    ) -> MinimizerState:
        """`state` after the iteration that led to `inner`, if the mask is true or None."""
        problem, old = self.problem, state.method_state
        subproblem, is_initial = old.subproblem, state.eval_count == 0
        iterate = lagrangian.extract_iterate(problem, subproblem.penalty, inner.point)
        residuals, _ = lagrangian.compute_residuals(problem, subproblem.penalty, iterate.values)
        is_accurate = schedule.is_accurate(problem, subproblem, inner, residuals)
        count = where(is_accurate, old.accurate_step_count + 1, 0)
        is_running = inner.is_iterating & ~schedule.should_end(
            problem, subproblem, inner, residuals, count
        )
        best = choose_better(problem, subproblem.scales, iterate, old.best)
        is_new_row = (inner.step_count > state.step_count) | is_initial
        iterate, best, count, exit_code = vectors.select(
            update_mask,
            (
                vectors.select(is_new_row, iterate, get_iterate(state)),
                vectors.select(is_initial, iterate, best),
                count,
                where(is_running, inner.exit_code, CANDIDATE),
            ),
            (get_iterate(state), old.best, old.accurate_step_count, state.exit_code),
        )
        if update_mask is not None:
            inner = inner._replace(exit_code=where(update_mask, inner.exit_code, old.exit_code))
        new = replace_iterate(problem, replace_inner_state(state, inner), iterate)
        is_step = is_new_row if update_mask is None else is_new_row & update_mask
        outer_state = new.method_state._replace(
            best=best,
            accurate_step_count=count,
            step_origin=vectors.select(is_step, state.point.x, old.step_origin),
        )
        new = new._replace(method_state=outer_state, exit_code=exit_code)
        return self._record_row(new, is_new_row, update_mask)

    def _record_row(
        self, new: MinimizerState, is_new_row: Array, mask: Array | None
    ) -> MinimizerState:
        if self.recorder is None or new.trace is None:
            return new
        ends = new.point.x, new.method_state.step_origin
        displacement = vectors.subtract(*map(vectors.promote, ends))
        rows = self.recorder.record_iteration(
            new.trace, self.objective, new, displacement, is_new_row, mask
        )
        return new._replace(trace=rows)

    def _run_outer_iteration(self, state: MinimizerState) -> MinimizerState:
        old, problem = state, self.problem
        state, is_continued = resuming.apply_previous_state(problem, state, self.previous)
        inner, current = get_inner_state(state), state.method_state.subproblem
        is_nonfinite = old.method_state.subproblem.is_in_phase(Phase.START) & ~lax.is_finite(
            old.method_state.point.value + old.method_state.point.sensitivity
        )
        eval_budget = where(is_nonfinite | is_continued, 0, self.max_evals - state.eval_count)
        # At `max_steps`, only a subproblem that has ended by itself can still give a result.
        is_interrupted = is_at_limit(inner) | (self.max_steps == 0)
        eval_budget = where(is_interrupted, 0, eval_budget)
        decision, eval_count = outer.decide_next_subproblem(problem, state, eval_budget)
        eval_count += state.eval_count
        is_unchanged = is_interrupted | is_continued
        limit_code = self.rule.check_limits(state.step_count, eval_count)
        exit_code = select_first(
            limit_code,
            (is_nonfinite, ExitReason.NONFINITE_START.value),
            (~is_unchanged & (decision.exit_code != RUNNING), decision.exit_code),
        )
        has_result = exit_code == decision.exit_code
        iterate: Iterate = vectors.select(has_result, decision.iterate, decision.best)
        following = vectors.select(is_unchanged, current, decision.subproblem)

        def end_solve() -> MinimizerState:
            termination = state.termination._replace(
                measured=decision.measured, threshold=decision.threshold
            )
            return replace_iterate(problem, state, iterate)._replace(
                termination=termination, eval_count=eval_count, exit_code=exit_code
            )

        def start_subproblem() -> MinimizerState:
            x = vectors.select(is_continued, inner.point.x, following.initial_x)
            previous = inner._replace(eval_count=eval_count)
            started = self._start_inner(
                following, x, previous, decision.resets_method, ~is_continued
            )
            start = lagrangian.extract_iterate(problem, following.penalty, started.point)
            start = vectors.select(is_continued, get_iterate(state), start)
            new = replace_iterate(problem, replace_inner_state(state, started), start)
            count = where(is_continued, new.method_state.accurate_step_count, 0)
            return new._replace(
                method_state=new.method_state._replace(
                    subproblem=following, accurate_step_count=count, best=decision.best
                ),
                exit_code=where(started.is_iterating, started.exit_code, CANDIDATE),
            )

        mark = self.objective.mark_varying
        state = kernels.run_branch(
            exit_code == RUNNING, lambda: mark(start_subproblem()), lambda: mark(end_solve())
        )
        return self._record_row(state, jnp.array(True), None)

    def _start_inner(
        self,
        subproblem: Subproblem,
        x: Vector,
        previous: MinimizerState,
        resets_method: Array,
        is_new: Array,
    ) -> MinimizerState:
        """The subproblem's state after its first evaluation, with the curvature of `previous`."""
        minimizer = self.make_inner_minimizer(subproblem)
        first = warm_start.limit_to_first_evaluation(minimizer)
        empty = first.init_state(x)
        state = first.tell(first.init_ask_tell(empty), first.objective(x)).state
        # Verification judges what the whole solve has moved, and which variables it never has.
        termination = state.termination._replace(
            initial_x=previous.termination.initial_x,
            max_x_norm=maximum(state.termination.max_x_norm, subproblem.scales.length),
        )
        state = state._replace(
            method_state=empty.method_state,
            termination=termination,
            step_count=previous.step_count,
            eval_count=previous.eval_count + 1,
        )
        previous = previous._replace(
            method_state=vectors.select(
                is_new & resets_method, empty.method_state, previous.method_state
            ),
            # NaN keeps a new subproblem from continuing the counts of the last one.
            point=previous.point._replace(value=where(is_new, np.nan, previous.point.value)),
        )
        state = warm_start.apply_warm_start(minimizer, state, previous)
        is_candidate = is_new & subproblem.starts_at_kkt_point & state.is_iterating
        return state._replace(exit_code=where(is_candidate, CANDIDATE, state.exit_code))


def _get_inner_ask_tell(current: AskTellState) -> AskTellState:
    """The inner state is iterating only if the outer one is, which a driver may have stopped."""
    inner = get_inner_state(current.state)
    return current._replace(state=inner.stop_if(~current.state.is_iterating))


def get_base_fields(minimizer: Minimizer) -> dict[str, Any]:
    return {field.name: getattr(minimizer, field.name) for field in dataclasses.fields(Minimizer)}
