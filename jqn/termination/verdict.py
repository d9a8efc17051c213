"""The decision on a candidate, from scalars that verification has measured."""

from typing import NamedTuple

from jax import Array, lax

from jqn.numerics.scalars import select_first
from jqn.status import RUNNING, ExitReason, Status

# The solve fails after this many verifications in a row that find no progress.
MAX_STALL_COUNT = 3


class Evidence(NamedTuple):
    is_complete: Array  # `max_evals` left room for the whole verification
    stall_count: Array  # earlier verifications since the last progress
    is_newton_step_small: Array
    is_step_below_resolution: Array  # the Newton step is too short to show in f
    is_decrease_below_noise: Array  # the Newton step predicts no more than the noise in f
    is_slope_noise: Array  # the slope along that step does not follow the model
    is_curvature_unresolved: Array  # the least curvature is within rounding error of zero
    has_weak_slope: Array  # a reproducible slope that no positive curvature bounds
    has_lower_point: Array
    is_gradient_inconsistent: Array
    is_on_plateau: Array  # saturated variables were never optimized
    has_vanished: Array  # f has reached zero by saturation or underflow, as x grew
    is_value_tiny: Array  # its square underflows
    is_out_of_range: Array  # x or f is close to overflow
    has_flat_variables: Array
    is_near_minimum: Array  # what is left to gain is small beside the size of x
    hit_nonfinite: Array


def decide_exit_code(evidence: Evidence, converged_code: Array | None = None) -> Array:
    """`RUNNING` resumes the solve. `converged_code` takes the place of the codes of success."""
    e = evidence
    has_stalled, gives_up = e.stall_count > 0, e.stall_count >= MAX_STALL_COUNT
    # A Newton step that was tried and gained nothing is at the noise floor too, unless the Hessian
    # is so close to singular that its step says nothing about the distance to the minimizer.
    is_at_floor = e.is_slope_noise | (
        (has_stalled | e.is_step_below_resolution) & ~e.is_curvature_unresolved
    )
    is_at_floor &= e.is_decrease_below_noise
    is_stationary = (e.is_newton_step_small | is_at_floor) & ~e.has_weak_slope
    is_final = is_stationary | gives_up | (e.has_vanished & e.is_value_tiny)
    running = lax.full_like(e.stall_count, RUNNING)
    if converged_code is None:
        small_step = lax.full_like(running, ExitReason.SMALL_NEWTON_STEP.value)
        floor = lax.full_like(running, ExitReason.NOISE_FLOOR.value)
        converged_code = lax.select(e.is_newton_step_small, small_step, floor)
    is_doubtful = e.has_flat_variables | e.is_curvature_unresolved | ~is_stationary
    has_diverged = e.has_vanished | (e.is_out_of_range & is_doubtful)
    return select_first(
        running,
        # A value that has rounded to zero no longer follows its gradient.
        (e.is_gradient_inconsistent & ~e.has_vanished, ExitReason.INCONSISTENT_GRADIENT.value),
        (~e.is_complete | (e.has_lower_point & ~gives_up), RUNNING),
        (is_final & has_diverged, Status.DIVERGED.value),
        (is_final & e.is_on_plateau, Status.PLATEAU.value),
        (is_stationary & ~e.has_lower_point, converged_code),
        (gives_up & e.hit_nonfinite, Status.NONFINITE.value),
        (gives_up & e.is_near_minimum & e.is_curvature_unresolved, Status.ILL_CONDITIONED.value),
        (gives_up, Status.LINE_SEARCH_FAILED.value),
    )
