"""From the model of a candidate and its probes to the facts that the verdict rests on."""

from typing import NamedTuple

from jax import Array, lax

from jqn.numerics.scalars import invert_norm, maximum, minimum, where
from jqn.problem.objective import Objective
from jqn.termination.candidate import Candidate
from jqn.termination.flatness import Flatness, get_float_info
from jqn.termination.newton_step import FlatCounts, NewtonStep
from jqn.termination.probe_outcome import ProbeOutcome
from jqn.termination.probe_plan import ProbePlan
from jqn.termination.thresholds import FAR_STEP, NEGLIGIBLE_FRACTION, SIGNIFICANCE
from jqn.termination.verdict import Evidence

# The dtype resolves a relative curvature from this many ulps on.
RESOLVED_CURVATURE_ULPS = 100
# Rounding error in f is at most this many ulps of its terms, whose size the energy gives.
_MAX_CANCELLATION_ULPS = 4
# A slope that varies from probe to probe is noise, unless it gains this many times the rounding
# error in f. Then the point is on a kink.
_MAX_SLOPE_NOISE_FACTOR = 1000
# A point is near a minimum if less than this fraction of x's energy is left to gain.
_NEAR_MINIMUM_FRACTION = 1e-4
# The probes of the gradient change x by at most 1% if this fraction of its energy is left to gain.
_SHORT_PROBE_FRACTION = 1e-6
# Noise is a relative error of at most this much in the terms whose squares make up f.
_MAX_TERM_ERROR = 0.01


class Measurements(NamedTuple):
    candidate: Candidate
    flatness: Flatness
    counts: FlatCounts
    newton: NewtonStep
    plan: ProbePlan
    outcome: ProbeOutcome
    stall_count: Array
    earlier_noise: Array
    is_complete: Array
    hit_nonfinite: Array


class Findings(NamedTuple):
    evidence: Evidence
    noise: Array  # expected or measured, whichever is larger
    carried_noise: Array  # by which a later line search may raise f
    noise_limit: Array  # the predicted decrease that noise can explain


def has_lower_point(plan: ProbePlan, outcome: ProbeOutcome) -> Array:
    return (outcome.lowest_change < -plan.get_min_decrease(outcome.noise)) | outcome.is_refuted


def collect_findings(objective: Objective, measurements: Measurements) -> Findings:
    candidate, flatness, counts, newton, plan, outcome, *_ = measurements
    model, point, noise = candidate.model, candidate.point, outcome.noise
    decrease, value = model.predicted_decrease, abs(point.value)
    eps, info = objective.precision.arithmetic_eps, get_float_info(point.x)
    tiny, huge = float(info.tiny), float(info.max)
    # An error of eps in the gradient predicts this decrease along the weakest direction.
    noise_limit = eps * eps * value / model.min_curvature
    # More noise than cancellation explains is a fault of the loss, and no ground for success.
    term_eps = _MAX_CANCELLATION_ULPS * objective.precision.max_eps
    max_rounding = maximum(term_eps * (value + candidate.scale_energy), candidate.noise)
    rounding = where(noise <= SIGNIFICANCE**2 * max_rounding, minimum(noise, max_rounding), 0)
    noise_limit = SIGNIFICANCE * maximum(noise_limit, maximum(rounding, candidate.noise))
    observed = maximum(noise, where(_may_be_noise(candidate, outcome), outcome.discrepancy, 0))
    # Differences whose step did not allow for this much noise give no model to trust.
    is_model_noisy = observed > SIGNIFICANCE**2 * maximum(noise_limit, measurements.earlier_noise)
    is_model_noisy &= candidate.differences is not None
    min_decrease = plan.get_min_decrease(noise)
    is_kink = plan.slope_gain > _MAX_SLOPE_NOISE_FACTOR * candidate.noise
    # Saturated variables do not matter to a fit that is exact without them.
    origin_noise = objective.precision.value_eps * candidate.total_decrease
    zero_level = maximum(min_decrease, where(newton.is_at_origin, origin_noise, decrease))
    is_exact_fit = flatness.is_value_zero & (value <= SIGNIFICANCE * zero_level)
    is_unoptimized = (counts.unoptimized > 0) & ~outcome.is_clipping_reversible
    if not objective.function.program.is_opaque:  # where a flat variable need not be saturated
        is_unoptimized |= outcome.has_unverified_distant_variable
    is_on_plateau = (is_unoptimized | outcome.was_always_saturated) & ~is_exact_fit
    if objective.function.program.is_opaque:
        is_on_plateau &= outcome.responds_to_rescaling & (value > 0)
    is_value_tiny = value <= tiny**0.5
    is_near_overflow = (point.x_norm > huge**0.45) | (value > huge**0.9)
    is_unresolved = model.is_singular | (model.min_curvature < RESOLVED_CURVATURE_ULPS * eps)
    # Cancellation can make the noise as large as f. That is no reason to call f minimal.
    is_negligible = (decrease <= NEGLIGIBLE_FRACTION * value) & (SIGNIFICANCE**2 * noise <= value)
    is_negligible |= flatness.is_value_zero
    is_negligible_step = newton.is_small & ~is_model_noisy
    # Growth along an unresolved direction can raise the noise to the size of f, and of any gain.
    is_noise_dominant = is_unresolved & (SIGNIFICANCE**2 * noise > value) & ~flatness.is_value_zero
    is_negligible_step &= ~(is_noise_dominant & newton.has_x_grown)
    is_below_noise = (decrease <= noise_limit) & (is_negligible | ~is_unresolved)
    is_below_noise &= plan.is_decisive(noise)  # otherwise the later probes were skipped
    # In a curved valley, a straight step rises by far more than the model predicts.
    far_rise = decrease * (FAR_STEP * invert_norm(newton.scaled_norm)) ** 2
    is_below_noise &= outcome.far_change <= SIGNIFICANCE * (far_rise + noise)
    has_weak_slope = (SIGNIFICANCE * outcome.weak_slope_error < -model.weak_slope) | is_kink
    has_weak_slope &= plan.slope_gain > SIGNIFICANCE * noise
    evidence = Evidence(
        is_complete=measurements.is_complete,
        stall_count=measurements.stall_count,
        is_newton_step_small=is_negligible_step,
        is_step_below_resolution=newton.is_below_resolution,
        is_decrease_below_noise=is_below_noise & newton.is_valid & ~is_model_noisy,
        is_slope_noise=outcome.newton_slope_error > plan.step_sizes[0] * decrease,
        is_curvature_unresolved=is_unresolved,
        has_weak_slope=has_weak_slope | plan.follows_tail,
        has_lower_point=has_lower_point(plan, outcome),
        is_gradient_inconsistent=outcome.is_gradient_inconsistent,
        is_on_plateau=is_on_plateau,
        has_vanished=outcome.is_no_higher_at_double
        | (outcome.is_no_higher_outward & is_value_tiny),
        is_value_tiny=is_value_tiny,
        is_out_of_range=is_near_overflow & (candidate.total_decrease > 0),
        has_flat_variables=flatness.has_flat,
        is_near_minimum=maximum(decrease, plan.slope_gain)
        <= _NEAR_MINIMUM_FRACTION * candidate.size_energy,
        hit_nonfinite=measurements.hit_nonfinite,
    )
    carried_noise = noise = where(is_model_noisy, observed, noise)
    if candidate.differences is not None:
        # A step beyond the range of the model inflates its diagonal, and so the expected noise.
        is_measured = noise > candidate.noise
        carried_noise = where(is_measured, noise, minimum(noise, NEGLIGIBLE_FRACTION * value))
    return Findings(
        evidence=evidence, noise=noise, carried_noise=carried_noise, noise_limit=noise_limit
    )


def _may_be_noise(candidate: Candidate, outcome: ProbeOutcome) -> Array:
    """Whether the probes of the gradient were short, and crossed no pole."""
    value, energy = abs(candidate.point.value), candidate.size_energy
    error = (
        _MAX_TERM_ERROR * lax.sqrt(value + _MAX_TERM_ERROR**3 * energy) * lax.sqrt(value + energy)
    )
    is_short = candidate.model.predicted_decrease <= _SHORT_PROBE_FRACTION * energy
    return is_short & (outcome.discrepancy <= error)
