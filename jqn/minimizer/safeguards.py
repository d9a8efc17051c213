"""What the minimizer changes in a step before a method learns from it: damping and restarts."""

import jax.numpy as jnp
from jax import Array, lax

from jqn.directions.adaptive_scaling import compute_curvature_ratio
from jqn.directions.damping import apply_damping
from jqn.directions.protocol import DirectionMethod
from jqn.line_search.step_info import StepInfo
from jqn.termination.state import TerminationState

# Drift is tested at the steps that take ‖x‖∞ above a power of √2, which bounds the number of
# restarts by the growth of x. The offset keeps those levels away from round minimizers, such as 1.
_LEVELS_PER_DOUBLING, _LEVEL_OFFSET = 2, 0.37
# At the rate of a drifting step, doubling x gains less than this fraction of the total decrease.
_MAX_DRIFT_GAIN = 1e-3
# The curvature at the end of a drifting step differs from its mean by at least this fraction.
_MIN_CURVATURE_CHANGE = 0.05


def apply_safeguards(
    step: StepInfo,
    termination: TerminationState,
    method: DirectionMethod,
    damping: bool,
    restart_every: Array | None,
) -> StepInfo:
    should_reset = step.should_reset
    if restart_every is not None:
        is_due = lax.rem(termination.total_step_count + 1, restart_every) == 0
        should_reset |= is_due & (step.step_size > 0)
    if method.restarts_on_drift:
        should_reset |= _is_drifting(step, termination.initial_value - step.current.value)
    return (apply_damping(step) if damping else step)._replace(should_reset=should_reset)


def _is_drifting(step: StepInfo, total_decrease: Array) -> Array:
    """Whether x grows along a curve on which f is nearly constant, such as (aU, V / a) for UV.

    A step along that curve has a small sᵀy, while its y is large from leaving the curve. Such pairs
    shrink H₀, so each direction mostly repeats the last steps, and gives another such pair. An
    ill-conditioned quadratic also grows x at little gain, but it needs its pairs. It differs in
    having a constant curvature along the step.
    """
    old_norm, new_norm = step.previous.x_norm, step.current.x_norm
    has_grown = (_compute_level(new_norm) > _compute_level(old_norm)) & (old_norm > 0)
    max_decrease = _MAX_DRIFT_GAIN * total_decrease * (new_norm / old_norm - 1)
    has_little_gain = -step.trial.change < max_decrease + step.line.noise
    # The effect of the noise in f on `compute_curvature_ratio`.
    ratio_error = 6 * step.line.noise / abs(step.trial.t * (step.trial.slope - step.line.slope))
    is_nonlinear = abs(compute_curvature_ratio(step) - 1) >= _MIN_CURVATURE_CHANGE + ratio_error
    return has_grown & has_little_gain & is_nonlinear


def _compute_level(norm: Array) -> Array:
    return lax.floor(_LEVELS_PER_DOUBLING * jnp.log2(norm) + _LEVEL_OFFSET)
