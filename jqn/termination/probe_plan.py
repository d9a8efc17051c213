"""Which probes a candidate calls for, and how long their steps are."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import vectors
from jqn.numerics.scalars import invert_norm, maximum, minimum, where
from jqn.problem.objective import Objective
from jqn.termination.candidate import Candidate
from jqn.termination.flatness import Flatness
from jqn.termination.newton_step import FlatCounts, NewtonStep
from jqn.termination.probe_table import CLIP_LIMITS, Group, ProbeTable, make_probe_table
from jqn.termination.thresholds import FAR_STEP, NEGLIGIBLE_FRACTION, SIGNIFICANCE
from jqn.termination.weak_probes import plan_weak_probes

# The noise probes go at most this fraction of the Newton step, and this far in scaled variables.
_MAX_NOISE_FRACTION, _MAX_NOISE_STEP = 0.125, 3e-3
# A pseudorandom step changes no scaled variable by more than this.
MAX_CONSISTENCY_STEP = 0.05
# A discrepancy beyond this fraction of f and of the energy is a discontinuity, not noise.
_MAX_RELATIVE_NOISE = 1e-3
# A probe of the gradient raises f by this many times the noise, and by this fraction of the energy.
_CONSISTENCY_NOISE_FACTOR, _CONSISTENCY_ENERGY_FRACTION = 200, 1e-6
# After this many verifications without progress, searches among the flat variables end.
_MAX_SEARCH_COUNT = 2
# The rows after the far row matter only if the Newton step predicts at most this many times the
# noise. Otherwise the solve resumes along that step.
RELEVANT_NOISE_FACTOR = 16


class ProbePlan(NamedTuple):
    table: ProbeTable
    is_enabled: Array  # this and `step_sizes` have an element for each row
    step_sizes: Array
    noise: Array  # to expect from rounding
    max_noise: Array  # a larger discrepancy is a discontinuity
    min_decrease: Array
    predicted_decrease: Array
    weak_slope: Array
    slope_gain: Array  # as in `WeakProbes`
    is_unconditional: Array  # evaluate the later rows whatever the noise is
    accepts_noise_rows: Array  # as lower points
    follows_tail: Array  # if no probe is lower, the solve searches along the weak direction
    max_clipped_change: Array  # of f, for clipping to count as reversible
    min_return_gain: Array  # of a probe that brings variables back from saturation
    max_eval_count: Array

    def get_min_decrease(self, noise: Array) -> Array:
        """The gain of a probe that refutes the candidate, given the `noise` measured so far."""
        return maximum(self.min_decrease, 2 * noise)

    def is_decisive(self, noise: Array) -> Array:
        """Whether the solve may end here, and not just resume along the Newton step."""
        is_near_floor = self.predicted_decrease <= RELEVANT_NOISE_FACTOR * noise
        return is_near_floor | self.is_unconditional


def plan_probes(
    objective: Objective,
    candidate: Candidate,
    flatness: Flatness,
    counts: FlatCounts,
    newton: NewtonStep,
    stall_count: Array,
    earlier_noise: Array,
    max_evals: Array,
) -> ProbePlan:
    model, min_decrease = candidate.model, candidate.min_decrease
    table = make_probe_table(objective)
    multiples = jnp.asarray(table.multiples, objective.dtype)
    weak = plan_weak_probes(objective, candidate, flatness, table.multiples)
    rise = _CONSISTENCY_NOISE_FACTOR * maximum(candidate.noise, 0.5 * model.predicted_decrease)
    rise = maximum(rise, _CONSISTENCY_ENERGY_FRACTION * candidate.size_energy)
    checks_gradient = ~newton.is_at_origin
    # Rounding x moves it off the floor of a curved valley, which adds a relative curvature of about
    # eps. That can hide a long descent along the valley, if its slope is significant.
    far_size = FAR_STEP * invert_norm(newton.scaled_norm)
    valley_gain = 2 * model.predicted_decrease * invert_norm(newton.scaled_norm)
    is_valley_possible = model.min_curvature < SIGNIFICANCE * objective.precision.arithmetic_eps
    is_valley_possible &= valley_gain > maximum(
        2 * SIGNIFICANCE * candidate.noise, NEGLIGIBLE_FRACTION * abs(candidate.point.value)
    )
    is_searching = stall_count < _MAX_SEARCH_COUNT
    is_opaque = objective.function.program.is_opaque
    may_be_saturated = counts.saturated > 0
    if is_opaque:  # whose suspects include every flat variable that rounding has moved
        suspects = vectors.apply_mask(flatness.masks.lacks_outward_slope, candidate.point.x)
        min_limit = float(CLIP_LIMITS[-1])
        may_be_saturated = vectors.compute_max_norm(objective.dtype, suspects) > min_limit
    can_gain = abs(candidate.point.value) > min_decrease  # or else the fit is exact
    groups: dict[Group, tuple[Array | bool, Array | int]] = {
        Group.NOISE: (
            ~newton.is_small | (weak.slope_gain > 0),
            minimum(_MAX_NOISE_STEP * invert_norm(newton.scaled_norm), _MAX_NOISE_FRACTION),
        ),
        Group.FAR: (is_valley_possible & ~newton.is_small, far_size),
        Group.RADIAL: (
            checks_gradient & (candidate.size_energy > 0),
            jnp.fmin(lax.sqrt(rise / candidate.size_energy), MAX_CONSISTENCY_STEP),
        ),
        Group.RANDOM: (
            checks_gradient & (candidate.scale_energy > 0),
            lax.sqrt(rise / objective.layout.size),
        ),
        Group.SCALED_UP: (flatness.may_have_vanished, 1),
        Group.OUTWARD: (flatness.may_have_vanished & flatness.has_flat, 1),
        Group.WEAK: (weak.is_due, weak.size),
        Group.TAIL: (weak.is_negative, 1),
        Group.FLAT: (flatness.has_flat & is_searching, 1),
        Group.ZERO: ((counts.zero > 0) & is_searching, 1),
        Group.RESCALED: ((counts.saturated > 0) & (is_searching | is_opaque), 1),
        Group.BACKWARD: ((counts.saturated > counts.unoptimized) & is_searching, 1),
        Group.RESTARTED: ((counts.saturated > counts.unoptimized) & is_searching, 1),
        Group.RAISED: ((counts.saturated > 0) & can_gain, min_decrease),
        Group.CLIPPED: (may_be_saturated & can_gain, 1),
    }
    is_enabled, sizes = jnp.zeros(len(multiples), bool), jnp.ones_like(multiples)
    for group, (is_due, size) in groups.items():
        if (is_member := table.groups == group).any():
            is_enabled |= is_member & is_due
            sizes = sizes if isinstance(size, int) else jnp.where(is_member, size, sizes)
    return ProbePlan(
        table=table,
        is_enabled=is_enabled & model.is_complete & (candidate.free_count > 0),
        step_sizes=sizes * multiples,
        noise=candidate.noise,
        max_noise=_MAX_RELATIVE_NOISE * (candidate.scale_energy + abs(candidate.point.value)),
        min_decrease=maximum(min_decrease, 2 * earlier_noise),
        predicted_decrease=model.predicted_decrease,
        weak_slope=model.weak_slope,
        slope_gain=weak.slope_gain,
        is_unconditional=newton.is_small | (stall_count > 0) | flatness.may_have_vanished,
        # A noise probe is a fraction of the Newton step, so a search along that step comes first.
        accepts_noise_rows=(stall_count > 0) & ~newton.is_at_origin,
        follows_tail=weak.is_tail & is_searching & ~flatness.is_value_zero,
        max_clipped_change=where(
            flatness.has_unmoved_or_vanished, 0, NEGLIGIBLE_FRACTION * abs(candidate.point.value)
        ),
        # Those gain far more once the others adapt, so a marginal gain is worth one attempt.
        min_return_gain=where(stall_count == 0, 0.5 * candidate.noise, np.inf),
        max_eval_count=max_evals - flatness.eval_count - 1,
    )
