"""The part of termination that runs in every iteration: tolerances, limits and the candidate test.

It never decides success under the default rule. It names a point as a convergence candidate, for
`verification.py` to confirm or refute. docs/termination.md has the whole rule as pseudocode.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jqn.line_search.noise import carry_noise
from jqn.numerics.precision import MachinePrecision
from jqn.numerics.scalars import maximum, minimum, select_first, where
from jqn.status import CANDIDATE, CANDIDATE_AT_NONFINITE, RUNNING, ExitReason, Status
from jqn.termination.state import TerminationState
from jqn.termination.tolerances import Tolerances, ToleranceTest

DEFAULT_MAX_STEPS, EXTENDED_MAX_STEPS = 10_000, 20_000
# In floating point, a Krylov method takes up to this many times n steps on a quadratic.
_STEPS_PER_VARIABLE = 10
NO_LIMIT = int(np.iinfo(np.int32).max)

# The consecutive steps that make a candidate: a number, plus a fraction of all steps, since a solve
# that converges slowly also has long runs. An exact verification can afford early candidates.
_SMALL_STEP_RUN = {True: (1, 0.0), False: (3, 0.05)}
_STAGNATION_RUN = {True: (6, 0.1), False: (20, 0.25)}
# A method that can take tiny steps far from the minimizer goes on to a smaller relative step: a
# number, plus some ulps.
_STRICT_STEP = {True: (1e-10, 100), False: (0.0, 4)}
# A negligible step predicts less than eps to this power of the total decrease.
DECREASE_EXPONENT = 0.75
# A gradient below the least normal number to this power is about to underflow.
UNDERFLOW_EXPONENT = 0.75
# f may exceed its best value by this many times the noise. More shows a biased gradient.
_MAX_INCREASE_FACTOR = 4


def choose_max_steps(size: int) -> int:
    """The default limit. It is extended where that leaves room for a small multiple of n steps."""
    is_extended = DEFAULT_MAX_STEPS / _STEPS_PER_VARIABLE < size <= EXTENDED_MAX_STEPS
    return EXTENDED_MAX_STEPS if is_extended else DEFAULT_MAX_STEPS


class IterationSummary(NamedTuple):
    """One iteration and the search that would follow it, as scalars."""

    is_initial: Array  # it only evaluated the starting point
    is_last_step: Array  # from a verified minimum
    is_at_floor: Array  # that minimum is at the noise floor
    value: Array
    x_norm: Array
    grad_norm: Array
    decrease: Array
    noise: Array
    ends_step: Array
    is_stalled: Array
    hit_nonfinite: Array
    next_step_norm: Array  # of the model's full step; inf if there is no model
    next_relative_step: Array  # the same, relative to x
    predicted_decrease: Array  # by that step, to first order
    step_count: Array
    eval_count: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class TerminationRule:
    max_steps: Array
    max_evals: Array
    tolerances: Tolerances
    precision: MachinePrecision
    # It forms the Hessian.
    is_verification_exact: bool = dataclasses.field(metadata={"static": True})
    # The method can take tiny steps far from the minimizer.
    is_strict: bool = dataclasses.field(metadata={"static": True})

    def update(
        self, state: TerminationState, summary: IterationSummary, tests: list[ToleranceTest]
    ) -> tuple[TerminationState, Array]:
        """The state after an iteration, and the exit code."""
        value, ends_step = summary.value, summary.ends_step
        is_best_value = (value < state.best_value - summary.noise) | summary.is_initial
        is_best_gradient = (summary.grad_norm < state.best_grad_norm) & (summary.grad_norm > 0)
        initial_value = where(summary.is_initial, value, state.initial_value)
        max_x_norm = maximum(state.max_x_norm, summary.x_norm)
        is_small = self._is_next_step_small(summary, initial_value - value, max_x_norm)
        is_new_region = is_best_value & ~is_small & (summary.grad_norm > 0)
        increment = ends_step.astype(np.int32)
        state = state._replace(
            initial_value=initial_value,
            best_value=where(is_best_value, value, state.best_value),
            best_grad_norm=where(
                is_new_region | is_best_gradient, summary.grad_norm, state.best_grad_norm
            ),
            max_x_norm=max_x_norm,
            noise=carry_noise(maximum(summary.noise, state.noise), summary.decrease),
            total_step_count=state.total_step_count + increment,
            small_step_count=where(is_small | ~ends_step, state.small_step_count + increment, 0),
            stagnation_count=where(
                is_best_value | is_best_gradient, 0, state.stagnation_count + increment
            ),
        )
        for test in tests:
            state = state._replace(
                measured=where(test.is_met, test.measured, state.measured),
                threshold=where(test.is_met, test.threshold, state.threshold),
            )

        has_increased = value > state.best_value + _MAX_INCREASE_FACTOR * summary.noise
        is_candidate = self.is_candidate(state) | (summary.grad_norm == 0)
        is_candidate |= ~summary.is_initial & summary.is_stalled
        is_candidate |= has_increased & (summary.decrease < 0)
        is_verified = summary.is_last_step & self.tolerances.is_empty
        exit_code = select_first(
            self.check_limits(summary.step_count, summary.eval_count),
            (summary.is_initial & summary.hit_nonfinite, ExitReason.NONFINITE_START.value),
            *((test.is_met, test.reason.value) for test in reversed(tests)),
            (is_verified & summary.is_at_floor, ExitReason.NOISE_FLOOR.value),
            (is_verified, ExitReason.SMALL_NEWTON_STEP.value),
            (summary.eval_count >= self.max_evals, Status.MAX_EVALS.value),
            (is_candidate & summary.hit_nonfinite, CANDIDATE_AT_NONFINITE),
            (is_candidate, CANDIDATE),
        )
        return state, exit_code

    def check_limits(self, step_count: Array, eval_count: Array) -> Array:
        """The exit code of a solve that no other test has ended."""
        return select_first(
            lax.full_like(step_count, RUNNING),
            (eval_count >= self.max_evals, Status.MAX_EVALS.value),
            (step_count >= self.max_steps, Status.MAX_STEPS.value),
        )

    def is_candidate(self, state: TerminationState) -> Array:
        """Whether there has been a run of small steps, or of steps that gained nothing."""

        def is_long_run(count: Array, run: tuple[int, float], extra: Array | int) -> Array:
            required = run[0] + run[1] * state.total_step_count.astype(np.float32)
            return (count - extra).astype(np.float32) >= required

        # Each refutation shows that the model's steps are too small, so it lengthens the run.
        refutation_count = minimum(state.verification.refutation_count, 20)
        is_exact = self.is_verification_exact
        has_small_steps = is_long_run(
            state.small_step_count, _SMALL_STEP_RUN[is_exact], refutation_count
        )
        return has_small_steps | is_long_run(state.stagnation_count, _STAGNATION_RUN[is_exact], 0)

    @property
    def step_tolerance(self) -> float:
        """The relative Newton step at a minimum. A given tolerance is pursued to the last ulp."""
        is_default = self.tolerances.is_empty
        return self.precision.step_tolerance if is_default else self.precision.min_eps

    def _is_next_step_small(
        self, summary: IterationSummary, total_decrease: Array, max_x_norm: Array
    ) -> Array:
        eps, tolerance = self.precision.min_eps, self.step_tolerance
        if self.is_strict:
            absolute, ulps = _STRICT_STEP[self.is_verification_exact]
            tolerance = min(tolerance, absolute + ulps * eps)
        predicted = summary.predicted_decrease
        is_small = summary.next_relative_step <= tolerance
        is_small &= predicted <= maximum(eps**DECREASE_EXPONENT * total_decrease, summary.noise)
        # At a minimizer of zero no step is small relative to x.
        is_small |= summary.x_norm + summary.next_step_norm <= tolerance * eps**0.5 * max_x_norm
        # There, terms of f that cancel can also hide the decrease, so that the steps gain nothing.
        is_hidden = summary.decrease <= eps**0.25 * minimum(predicted, eps * total_decrease)
        is_small |= is_hidden & (summary.x_norm <= eps**0.5 * max_x_norm)
        # Rounding error in the gradient of a sum predicts a decrease of about eps² f.
        is_small |= predicted <= eps * eps * abs(summary.value)
        tiny = float(np.finfo(predicted.dtype).tiny)
        return is_small | (minimum(summary.grad_norm, predicted) <= tiny**UNDERFLOW_EXPONENT)
