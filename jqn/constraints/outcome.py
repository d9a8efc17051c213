"""How a subproblem has ended, and the form of the decision that follows."""

from typing import NamedTuple

from jax import Array

from jqn.constraints import lagrangian
from jqn.constraints import subproblem as schedule
from jqn.constraints.problem import ConstrainedProblem, Iterate
from jqn.constraints.state import OuterState, Phase, Subproblem, get_inner_state
from jqn.minimizer.result_arrays import is_at_limit, is_at_minimum
from jqn.minimizer.state import MinimizerState


class Outcome(NamedTuple):
    inner: MinimizerState
    subproblem: Subproblem
    iterate: Iterate
    residuals: Array  # t
    best: Iterate
    is_verified: Array
    has_failed: Array
    has_diverged: Array  # away from the constraints, so its point is discarded
    is_solved: Array  # it was not interrupted


class Decision(NamedTuple):
    exit_code: Array
    iterate: Iterate  # the result, if the solve has ended
    best: Iterate
    subproblem: Subproblem  # the next one
    resets_method: Array
    measured: Array  # this and `threshold` are the figures of the message
    threshold: Array


def classify_outcome(problem: ConstrainedProblem, state: MinimizerState) -> Outcome:
    outer: OuterState = state.method_state
    inner, subproblem = get_inner_state(state), outer.subproblem
    iterate = lagrangian.extract_iterate(problem, subproblem.penalty, inner.point)
    residuals, _ = lagrangian.compute_residuals(problem, subproblem.penalty, iterate.values)
    is_start = subproblem.is_in_phase(Phase.START)
    has_ended = inner.is_done & ~is_at_limit(inner) & ~is_start
    return Outcome(
        inner=inner,
        subproblem=subproblem,
        iterate=iterate,
        residuals=residuals,
        best=outer.best,
        is_verified=has_ended & is_at_minimum(inner),
        has_failed=has_ended & ~is_at_minimum(inner),
        has_diverged=~is_start & schedule.has_diverged(problem, subproblem, inner, residuals),
        is_solved=has_ended | schedule.has_accurate_run(inner, outer.accurate_step_count),
    )
