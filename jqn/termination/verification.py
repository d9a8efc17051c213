"""The second stage of a solve: confirm a candidate, find a way down from it, or name the failure.

It builds a quadratic model from the Hessian, probes the loss where that model cannot decide, and
leaves every move of x to the iteration. docs/termination.md has the whole rule as pseudocode.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.line_search.setup import LineSearchSetup
from jqn.numerics import sharding, vectors
from jqn.numerics.scalars import maximum, select_first, where
from jqn.problem.box import BoxConstraints
from jqn.problem.objective import Objective
from jqn.problem.point import Point
from jqn.status import CANDIDATE_AT_NONFINITE, RUNNING, ExitReason, Status
from jqn.termination import probes, valley
from jqn.termination.candidate import analyze_candidate
from jqn.termination.evidence import (
    RESOLVED_CURVATURE_ULPS,
    Findings,
    Measurements,
    collect_findings,
    has_lower_point,
)
from jqn.termination.flatness import analyze_flatness
from jqn.termination.newton_step import STEP_SLACK, measure_newton_step
from jqn.termination.next_search import prepare_next_search
from jqn.termination.probe_plan import RELEVANT_NOISE_FACTOR, plan_probes
from jqn.termination.probes import ProbeVectors
from jqn.termination.rule import TerminationRule
from jqn.termination.state import TerminationState, VerificationRecord
from jqn.termination.thresholds import NEGLIGIBLE_FRACTION, SIGNIFICANCE
from jqn.termination.verdict import decide_exit_code


class Verification(NamedTuple):
    exit_code: Array
    # The next search. After a failure, its direction is nonzero in the variables concerned.
    setup: LineSearchSetup
    termination: TerminationState  # without `initial_x`, which a branch would copy
    eval_count: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Verifier:
    objective: Objective
    constraints: BoxConstraints | None
    rule: TerminationRule
    point: Point
    setup: LineSearchSetup
    state: TerminationState
    exit_code: Array
    step_count: Array
    eval_count: Array

    @property
    def unchanged(self) -> Verification:
        """The inputs that `verify` gives new values."""
        return Verification(
            exit_code=self.exit_code,
            setup=self.setup,
            termination=self.state._replace(initial_x=()),
            eval_count=self.eval_count,
        )

    def verify_if(self, condition: Array) -> Verification:
        """`verify()` or else `unchanged`, as a loop that updates the latter in place."""
        # XLA would copy whatever the loop both reads as a constant and overwrites.
        constants = self._replace_inputs(jax.tree.map(lambda _: None, self.unchanged))
        return vectors.update_if(
            condition,
            lambda inputs, constants: constants._replace_inputs(inputs).verify(),
            sharding.attach_mesh(self.unchanged),
            constants,
        )

    def _replace_inputs(self, inputs: Verification) -> Verifier:
        return dataclasses.replace(
            self,
            exit_code=inputs.exit_code,
            setup=inputs.setup,
            state=inputs.termination._replace(initial_x=self.state.initial_x),
            eval_count=inputs.eval_count,
        )

    @jax.jit(inline=True)  # one trace serves a solve and all forms of its batch
    def verify(self) -> Verification:
        objective, constraints, rule = self.objective, self.constraints, self.rule
        point, state, record = self.point, self.state, self.state.verification
        candidate = analyze_candidate(
            objective, constraints, rule, point, self.setup, state, self.eval_count
        )
        model, decrease = candidate.model, candidate.model.predicted_decrease
        flatness = analyze_flatness(objective, constraints, candidate, state, rule.max_evals)
        newton, counts = measure_newton_step(rule, candidate, flatness, state)
        origin_noise = objective.precision.value_eps * candidate.total_decrease
        noise = maximum(candidate.noise, state.noise)
        noise = where(newton.is_at_origin, maximum(noise, origin_noise), noise)
        has_progress = point.value < record.value - 2 * noise
        has_progress |= SIGNIFICANCE * abs(decrease) < record.predicted_decrease
        stall_count = where(has_progress, 0, record.stall_count + 1)
        is_stalled_at_origin = newton.is_at_origin & (stall_count > 0)
        newton = newton._replace(is_small=newton.is_small | is_stalled_at_origin)
        # A small Newton step is negligible, and so is a probe that gains about as much.
        tolerated = where(newton.is_small & ~model.is_singular, 2 * decrease, 0)
        candidate = candidate._replace(min_decrease=maximum(candidate.min_decrease, tolerated))

        plan = plan_probes(
            objective, candidate, flatness, counts, newton, stall_count, state.noise, rule.max_evals
        )
        basis = ProbeVectors(
            scale=candidate.scale,
            initial_x=state.initial_x,
            diagonal=model.diagonal,
            newton_step=model.newton_step,
            weak_direction=model.weak_direction,
            is_free=candidate.is_free,
            is_flat=flatness.is_flat,
        )
        outcome, is_complete = probes.run_probes(
            objective, constraints, point, basis, flatness.masks, plan
        )
        measurements = Measurements(
            candidate=candidate,
            flatness=flatness,
            counts=counts,
            newton=newton,
            plan=plan,
            outcome=outcome,
            stall_count=stall_count,
            earlier_noise=state.noise,
            is_complete=model.is_complete & is_complete,
            hit_nonfinite=self.exit_code == CANDIDATE_AT_NONFINITE,
        )
        if valley.can_search_valley(objective, candidate):
            measurements = self._search_valley(measurements)
        findings = collect_findings(objective, measurements)
        exit_code = decide_exit_code(findings.evidence, self._choose_converged_code(stall_count))
        exit_code = lax.optimization_barrier(exit_code)  # or XLA repeats the verdict in each user
        is_resumed = exit_code == RUNNING
        eval_count = flatness.eval_count + measurements.outcome.eval_count

        measured, threshold = self._choose_figures(exit_code, measurements, findings)
        is_noise_relevant = decrease <= RELEVANT_NOISE_FACTOR * findings.noise
        state = state._replace(
            initial_x=(),
            noise=where(
                is_noise_relevant, maximum(state.noise, findings.carried_noise), state.noise
            ),
            best_value=point.value,
            small_step_count=lax.full_like(stall_count, 0),
            stagnation_count=lax.full_like(stall_count, 0),
            verification=VerificationRecord(
                value=where(has_progress, point.value, record.value),
                predicted_decrease=where(
                    has_progress, decrease, jnp.fmin(decrease, record.predicted_decrease)
                ),
                stall_count=stall_count,
                refutation_count=record.refutation_count + is_resumed.astype(np.int32),
                product_count=record.product_count + model.product_count,
            ),
            measured=measured,
            threshold=threshold,
        )
        limit_code = rule.check_limits(self.step_count, eval_count)
        takes_last_step = self._is_last_step_useful(exit_code, decrease, findings.noise)
        takes_last_step &= ~flatness.has_flat
        takes_last_step |= newton.is_below_resolution & (exit_code == ExitReason.NOISE_FLOOR.value)
        takes_last_step &= limit_code == RUNNING
        verification = Verification(
            exit_code=where(is_resumed | takes_last_step, limit_code, exit_code),
            setup=prepare_next_search(
                objective,
                constraints,
                self.setup,
                self.state,
                exit_code,
                takes_last_step,
                measurements,
                findings,
            ),
            termination=state,
            eval_count=eval_count,
        )
        return objective.mark_varying(verification)

    def _search_valley(self, measurements: Measurements) -> Measurements:
        candidate, plan, outcome = measurements.candidate, measurements.plan, measurements.outcome
        is_due = measurements.is_complete & plan.is_decisive(outcome.noise)
        is_due &= ~measurements.newton.is_at_origin & ~has_lower_point(plan, outcome)
        if candidate.differences is not None and candidate.model.factorization is None:
            # That takes hundreds of evaluations, which only a success is worth.
            evidence = collect_findings(self.objective, measurements).evidence
            is_due &= evidence.is_newton_step_small | evidence.is_decrease_below_noise
        outcome, is_searched = valley.search_valley(
            self.objective,
            self.constraints,
            candidate,
            self.state.initial_x,
            outcome,
            plan.max_eval_count,
            is_due,
        )
        return measurements._replace(
            outcome=outcome, is_complete=measurements.is_complete & is_searched
        )

    def _is_last_step_useful(self, exit_code: Array, decrease: Array, noise: Array) -> Array:
        """Whether to take the Newton step from a confirmed minimum."""
        precision, value = self.objective.precision, abs(self.point.value)
        is_small = exit_code == ExitReason.SMALL_NEWTON_STEP.value
        is_at_floor = exit_code == ExitReason.NOISE_FLOOR.value
        if precision.is_mixed:  # the coarsest variables have set the noise floor
            return is_small | is_at_floor
        # Where f is about zero, even a negligible step can lower it by a large factor.
        is_useful = is_small & (
            decrease > maximum(SIGNIFICANCE * noise, NEGLIGIBLE_FRACTION * value)
        )
        if self.rule.is_verification_exact and precision.is_narrow:
            # The noise floor of f leaves an error of √eps in the predictions, which a derivative
            # can amplify beyond 1%. The gradient resolves more than f does.
            is_useful |= is_at_floor & (decrease > self.rule.step_tolerance**2 * value)
        return is_useful

    def _choose_converged_code(self, stall_count: Array) -> Array | None:
        """The exit code at a minimum where the caller's tolerances are not met."""
        if self.rule.tolerances.is_empty:
            return None
        return select_first(
            lax.full_like(stall_count, RUNNING),
            (self.point.grad_norm == 0, Status.CONVERGED.value),
            (stall_count > 0, Status.PRECISION_LIMIT.value),
        )

    def _choose_figures(
        self, exit_code: Array, measurements: Measurements, findings: Findings
    ) -> tuple[Array, Array]:
        """What the deciding test compared, for the message."""
        newton, outcome = measurements.newton, measurements.outcome
        model, dtype = measurements.candidate.model, self.objective.dtype
        tolerance = STEP_SLACK * self.rule.step_tolerance
        # A step that counts as small by one of the exceptions has no figure to show.
        step_limit = jnp.where(newton.relative_norm <= tolerance, tolerance, np.inf).astype(dtype)
        figures = {
            ExitReason.SMALL_NEWTON_STEP.value: (newton.relative_norm, step_limit),
            ExitReason.INCONSISTENT_GRADIENT.value: (outcome.discrepancy, outcome.max_discrepancy),
            Status.PLATEAU.value: (abs(outcome.lowest_change), findings.noise_limit),
            Status.DIVERGED.value: (
                self.point.x_norm,
                vectors.compute_max_norm(dtype, self.state.initial_x),
            ),
            Status.ILL_CONDITIONED.value: (
                where(model.is_singular, 0, model.min_curvature),
                RESOLVED_CURVATURE_ULPS * self.objective.precision.arithmetic_eps,
            ),
        }
        measured = ((exit_code == code, pair[0]) for code, pair in figures.items())
        thresholds = ((exit_code == code, pair[1]) for code, pair in figures.items())
        return (
            select_first(model.predicted_decrease, *measured),
            select_first(findings.noise_limit, *thresholds),
        )
