"""One iteration of the outer loop: what follows the end of a subproblem.

    renew the scales, if x has moved far
    run Newton's method from the subproblem's point, with the updated multipliers
    if the subproblem has a verified minimum L*, and Newton's point is feasible with f = L*: stop
    if Newton's method has reduced the KKT residual, continue from its point
    else update the multipliers, and raise ρ if the violation fell too little
    if the violation has stalled, minimize it alone (`restoration.py`)

L* is a lower bound for f on the feasible points nearby (`lagrangian.py`), so the third line proves
a local minimum. Saddles, plateaus and noise are left to the verification of the subproblem.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqn.constraints import newton
from jqn.constraints import scales as scaling
from jqn.constraints import subproblem as schedule
from jqn.constraints.outcome import Decision, Outcome, classify_outcome
from jqn.constraints.problem import ConstrainedProblem, Iterate
from jqn.constraints.restoration import continue_restoration
from jqn.constraints.state import Phase, choose_better, is_feasible
from jqn.minimizer.state import MinimizerState
from jqn.numerics import vectors
from jqn.numerics.scalars import clip, minimum, select_first, where
from jqn.second_order.accuracy import ROUNDING_ULPS
from jqn.status import RUNNING, ExitReason, Status

# Newton's point is used if it has reduced the KKT residual by this factor.
_NEWTON_REDUCTION = 0.01
# The steps of one CG solve in Newton's method: this number, plus the evaluations so far.
_MIN_CG_STEPS = 50
# Where no multipliers exist, each Newton step changes their estimate by a large fraction.
_MAX_MULTIPLIER_CHANGE = 0.01
# A difference of two values can have this many times the noise that was measured in one.
_NOISE_FACTOR = 4
# After this many stalled subproblems ρ has grown as many times, so f has ceased to matter.
_MAX_STALL_COUNT = 4
# Several times what a solve needs that raises ρ through all the digits of float64.
_MAX_SUBPROBLEM_COUNT = 100
# A scaled violation that a suitable penalty would not let grow.
_LARGE_VIOLATION = 0.1
# A subproblem that leaves x this many times as large, and less feasible, has diverged.
_DIVERGENT_GROWTH = 1000.0
# The failures of a subproblem that a large ρ does not explain.
_DEFECTS = (Status.NONFINITE, Status.DIVERGED, ExitReason.INCONSISTENT_GRADIENT)


def decide_next_subproblem(
    problem: ConstrainedProblem, state: MinimizerState, eval_budget: Array
) -> tuple[Decision, Array]:
    """The decision, and the number of its evaluations, which is at most `eval_budget`."""
    outcome = classify_outcome(problem, state)
    is_optimizing = outcome.subproblem.phase <= Phase.OPTIMIZATION.value
    is_unscaled = outcome.subproblem.is_in_phase(Phase.LEAST_VIOLATION)
    outcome, probe_count = _renew_scales(problem, outcome, where(is_unscaled, 0, eval_budget))
    # After the first evaluation no step is under way, so x must not move.
    is_usable = outcome.subproblem.is_in_phase(Phase.OPTIMIZATION) & ~outcome.has_diverged
    max_eval_count = where(is_usable, clip(eval_budget - probe_count, 0, newton.MAX_EVAL_COUNT), 0)
    polished = _polish_point(problem, outcome, max_eval_count)
    decision = vectors.select(
        is_optimizing,
        _continue_optimization(problem, outcome, polished),
        continue_restoration(problem, outcome),
    )
    following = decision.subproblem._replace(earlier_count=outcome.subproblem.earlier_count + 1)
    decision = _detect_failure(problem, outcome, decision._replace(subproblem=following), is_usable)
    return decision, probe_count + polished.eval_count


def _renew_scales(
    problem: ConstrainedProblem, outcome: Outcome, eval_budget: Array
) -> tuple[Outcome, Array]:
    """`outcome` in the scales of its point, and the number of evaluations."""
    old, x = outcome.subproblem, problem.flatten(outcome.inner.point.x)
    # Some rows can change their scale while x as a whole barely moves, which slows a subproblem.
    is_outdated = (
        (old.scales.is_outdated(x) | _is_slow(outcome)) & ~outcome.has_diverged & (eval_budget > 0)
    )
    probe_count = where(is_outdated, minimum(eval_budget, scaling.PROBE_COUNT), 0)
    scales = scaling.estimate_scales(problem, outcome.iterate, old.scales, probe_count)
    residuals = outcome.residuals * (old.penalty.rows / scales.rows)
    violation, least = (
        problem.function.compute_violations(i.values).max() for i in (outcome.iterate, outcome.best)
    )
    is_too_weak = (violation > least) & (abs(residuals).max() > _LARGE_VIOLATION)
    # A bounded constraint such as tanh cannot show a divergence by the size of its violation.
    has_diverged = is_outdated & is_too_weak & old.scales.has_grown(x, _DIVERGENT_GROWTH)
    is_renewed, has_loss = is_outdated & ~has_diverged, old.penalty.loss_weight > 0
    return outcome._replace(
        subproblem=vectors.select(is_renewed, schedule.rescale(old, scales, is_too_weak), old),
        residuals=where(is_renewed, residuals, outcome.residuals),
        # With the scales of another region, the rounding error of the penalty can hide a slope.
        is_verified=outcome.is_verified & ~(old.scales.is_outdated(x) & has_loss),
        has_diverged=outcome.has_diverged | has_diverged,
    ), probe_count


def _is_slow(outcome: Outcome) -> Array:
    """Whether the subproblem was interrupted after many steps."""
    return ~outcome.is_solved & (outcome.subproblem.max_steps > 1)


def _polish_point(
    problem: ConstrainedProblem, outcome: Outcome, max_eval_count: Array
) -> newton.NewtonResult:
    """Newton's method. If verification has left its last result unchanged, it only evaluates."""
    iterate, subproblem = outcome.iterate, outcome.subproblem
    is_same = problem.flatten(iterate.point.x) == problem.flatten(subproblem.initial_x)
    is_repeated = outcome.is_verified & subproblem.starts_at_kkt_point & is_same.all()
    multipliers = where(is_repeated, subproblem.penalty.multipliers, iterate.multipliers)
    result = newton.run_newton(
        problem,
        iterate._replace(multipliers=multipliers),
        subproblem.scales,
        where(is_repeated, minimum(max_eval_count, 1), max_eval_count),
        _MIN_CG_STEPS + outcome.inner.eval_count,
    )
    change = where(is_repeated, 0, result.best.multiplier_change)
    return result._replace(best=result.best._replace(multiplier_change=change))


def _satisfies_constraints(problem: ConstrainedProblem, point: newton.KktPoint) -> Array:
    """Feasibility and complementarity, with multipliers that have converged."""
    _, values, multipliers = point.iterate
    is_binding = ~problem.function.rows.make_inequality_mask() | (multipliers > 0)
    is_satisfied = (where(is_binding, abs(values), -values) <= point.row_tolerances).all()
    has_multipliers = point.multiplier_change <= _MAX_MULTIPLIER_CHANGE
    return is_satisfied & has_multipliers & (point.residual < np.inf)


def _compute_value_margin(problem: ConstrainedProblem, outcome: Outcome, iterate: Iterate) -> Array:
    """How far f can be from L at a point that is feasible within the tolerance, plus noise."""
    tolerance, subproblem = 2 * problem.tolerance, outcome.subproblem
    slopes = abs(iterate.multipliers) * subproblem.scales.rows
    rounding = ROUNDING_ULPS * problem.precision.value_eps * abs(iterate.point.value)
    noise = rounding + _NOISE_FACTOR * outcome.inner.termination.noise
    return noise + tolerance * (slopes + tolerance * subproblem.penalty.weight).sum()


def _continue_optimization(
    problem: ConstrainedProblem, outcome: Outcome, polished: newton.NewtonResult
) -> Decision:
    inner, subproblem, candidate = outcome.inner, outcome.subproblem, polished.best.iterate
    scales, value = subproblem.scales, candidate.point.value
    margin = _compute_value_margin(problem, outcome, candidate)
    best = choose_better(problem, scales, candidate, outcome.best)
    has_feasible = is_feasible(problem, scales, best.values)
    is_inferior = has_feasible & (value > best.point.value + margin)
    is_satisfied = _satisfies_constraints(problem, polished.best)
    is_minimum = outcome.is_verified & is_satisfied & (abs(value - inner.point.value) <= margin)
    is_success = is_minimum & ~is_inferior
    is_kkt_point = is_satisfied & polished.is_converged & ~is_inferior
    is_reduced = polished.best.residual < _NEWTON_REDUCTION * polished.initial_residual
    # Large multipliers can account for all of that reduction, at a point that is as infeasible.
    max_violation = schedule.REQUIRED_REDUCTION * schedule.compute_norm(outcome.residuals)
    violation = schedule.measure_violation(problem, scales, candidate.values)
    is_reduced &= violation <= max_violation + problem.tolerance
    uses_newton = is_kkt_point | (is_reduced & ~is_inferior)

    is_start = subproblem.is_in_phase(Phase.START)
    extended = schedule.extend_interval(subproblem, outcome.is_solved)
    subproblem = vectors.select(is_start, subproblem, extended)
    # Newton's method makes a greater ρ unnecessary, unless the subproblem has left its last result.
    # Then ρ is too small for L to have a minimum there, or that point is a saddle.
    keeps_penalty = is_start | (uses_newton & ~subproblem.starts_at_kkt_point)
    updated = schedule.update_penalty(
        problem, subproblem, outcome.residuals, outcome.is_solved, outcome.is_verified
    )
    multipliers = select_first(
        subproblem.penalty.multipliers,
        (uses_newton, candidate.multipliers),
        (outcome.is_solved | _is_slow(outcome), outcome.iterate.multipliers),
    )
    following = schedule.start_at(
        vectors.select(keeps_penalty, subproblem, updated),
        Phase.OPTIMIZATION,
        vectors.select(uses_newton, candidate.point.x, inner.point.x),
        multipliers,
    )
    has_failed = outcome.has_failed & ~outcome.has_diverged
    has_failed &= is_feasible(problem, scales, outcome.iterate.values)
    following = following._replace(
        starts_at_kkt_point=is_kkt_point,
        initial_residual=where(is_kkt_point, 0, following.initial_residual),
        stall_count=where(is_kkt_point, 0, following.stall_count),
        failure_count=following.failure_count + has_failed,
    )

    zeros, raised = jnp.zeros_like(multipliers), schedule.raise_penalty(subproblem)
    restoration = schedule.start_at(subproblem, Phase.RESTORATION, inner.point.x, zeros)
    restoration = restoration._replace(initial_residual=schedule.compute_norm(outcome.residuals))
    should_restore = following.stall_count >= _MAX_STALL_COUNT
    should_restore |= ~has_feasible & schedule.is_penalty_excessive(problem, following)
    following = vectors.select(should_restore, restoration, following)
    # With no multipliers L = f at the best point, so a descent from there cannot end above it.
    from_best = schedule.start_at(raised, Phase.OPTIMIZATION, best.point.x, zeros)
    following = vectors.select(is_minimum, from_best, following)
    repeated = raised._replace(starts_at_kkt_point=jnp.zeros_like(is_kkt_point))
    # The first failure may be due to the multipliers or the penalty of that subproblem.
    has_ended = is_success | (has_failed & (subproblem.failure_count > 0))
    return Decision(
        exit_code=where(has_ended, inner.exit_code, RUNNING),
        iterate=vectors.select(is_success, candidate, best),
        best=best,
        subproblem=vectors.select(outcome.has_diverged, repeated, following),
        resets_method=outcome.has_diverged | outcome.has_failed,
        measured=inner.termination.measured,
        threshold=inner.termination.threshold,
    )


def _detect_failure(
    problem: ConstrainedProblem, outcome: Outcome, decision: Decision, is_usable: Array
) -> Decision:
    """`decision`, ended if f is unbounded below, or if further subproblems cannot help."""
    inner, following, is_running = outcome.inner, decision.subproblem, decision.exit_code == RUNNING
    initial_norm = abs(problem.flatten(inner.termination.initial_x)).max()
    is_unbounded = is_running & is_usable & schedule.is_unbounded(inner, initial_norm)
    is_unbounded &= abs(outcome.residuals).max() <= problem.tolerance**0.5
    is_exhausted = following.is_in_phase(Phase.OPTIMIZATION)
    is_exhausted &= schedule.is_penalty_excessive(problem, following)
    is_exhausted = is_running & (is_exhausted | (following.earlier_count >= _MAX_SUBPROBLEM_COUNT))
    is_unexplained = is_exhausted & ~jnp.isin(inner.exit_code, jnp.array(_DEFECTS, np.int32))
    violation = problem.function.compute_violations(decision.best.values).max()
    largest_multiplier = abs(outcome.iterate.multipliers).max()
    return decision._replace(
        exit_code=select_first(
            decision.exit_code,
            (is_unbounded, Status.DIVERGED.value),
            (is_unexplained, ExitReason.NO_MULTIPLIERS.value),
            (is_exhausted, inner.exit_code),
        ),
        measured=select_first(
            decision.measured, (is_unbounded, inner.point.x_norm), (is_unexplained, violation)
        ),
        threshold=select_first(
            decision.threshold, (is_unbounded, initial_norm), (is_unexplained, largest_multiplier)
        ),
    )
