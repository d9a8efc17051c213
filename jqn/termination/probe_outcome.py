"""What the probes of a candidate have shown, updated after each.

It keeps running maxima and not a result for each row. XLA compiles a solve to one kernel only if it
has few reductions over more than 16 elements.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import vectors
from jqn.numerics.scalars import where
from jqn.numerics.vectors import Vector
from jqn.termination.flatness import SaturationMasks
from jqn.termination.probe_plan import ProbePlan
from jqn.termination.probe_table import CLIP_LIMITS, FIRST_MULTIPLE, LAST_MULTIPLE, Group

# f disagrees with its slopes if the discrepancy exceeds this many times the noise,
_DISCREPANCY_NOISE_FACTOR = 4
# plus this fraction of the rise from curvature, which bounds the error of the trapezoid rule.
_DISCREPANCY_CURVATURE_FRACTION = 0.05
# A gradient error that one pseudorandom direction shows is seldom below this fraction of that limit
# in both of two others. Only a larger discrepancy calls for the third direction.
_SUSPECT_DISCREPANCY_FRACTION = 0.1
# The discrepancy per step varies by at most this fraction if the gradient is wrong.
_MAX_NONLINEARITY = 0.3


class ProbeOutcome(NamedTuple):
    """What the rows have shown so far."""

    noise: Array  # expected, or twice the largest discrepancy that no monotone slope explains
    newton_slope_error: Array  # the largest in the noise rows, against the model
    weak_slope_error: Array
    far_change: Array  # of f in the FAR row, or else zero
    discrepancy: Array  # the largest that noise and curvature do not explain, or else zero
    max_discrepancy: Array  # what they would explain in that row
    discrepancy_rate: Array  # per multiple along the current direction, if it is constant; or zero
    is_gradient_suspect: Array
    is_gradient_inconsistent: Array
    is_no_higher_at_double: Array  # f, in the SCALED_UP row
    is_no_higher_outward: Array
    responds_to_rescaling: Array
    responds_to_shrinking: Array
    # The saturated variables matter nearer zero, and not at their initial values either.
    was_always_saturated: Array
    masks: SaturationMasks
    clipped_norm: Array  # of x, where it lacks an outward slope; +inf before the CLIPPED rows
    should_repeat_row: Array
    responds_to_clipping: Array
    is_refuted: Array  # the lowest probe counts as lower, by a test other than `min_decrease`
    lowest_change: Array  # of f, or zero
    lowest_step: Vector  # without the flat variables that the loss ignores
    eval_count: Array

    @property
    def is_clipping_reversible(self) -> Array:
        """Every saturated variable shows an outward slope, after clipping that hardly changed f."""
        return (self.clipped_norm == 0) & ~self.responds_to_clipping

    @property
    def has_unverified_distant_variable(self) -> Array:
        """A variable beyond all limits never showed an outward slope, so it may belong nearer."""
        return (self.clipped_norm > float(CLIP_LIMITS[0])) & (self.clipped_norm < np.inf)


class Probe(NamedTuple):
    step: Vector  # without the flat variables that the loss ignores
    change: Array  # of f; +inf if the probe is not finite
    initial_change: Array  # gᵀs, for the step s
    final_change: Array  # the same with the gradient at the probe
    newton_slope: Array  # along the Newton step, at the probe
    weak_slope: Array
    x: Vector  # of the candidate
    grad: Vector
    has_moved: Array
    is_ignored: Array  # it moved only variables that the loss ignores


def init_outcome(plan: ProbePlan, newton_step: Vector, masks: SaturationMasks) -> ProbeOutcome:
    zero, false = jnp.zeros((), plan.step_sizes.dtype), jnp.array(False)
    return ProbeOutcome(
        noise=plan.noise,
        newton_slope_error=zero,
        weak_slope_error=zero,
        far_change=zero,
        discrepancy=zero,
        max_discrepancy=zero,
        discrepancy_rate=zero,
        is_gradient_suspect=false,
        is_gradient_inconsistent=false,
        is_no_higher_at_double=false,
        is_no_higher_outward=false,
        responds_to_rescaling=false,
        responds_to_shrinking=false,
        was_always_saturated=false,
        masks=masks,
        clipped_norm=zero + np.inf,
        should_repeat_row=false,
        responds_to_clipping=false,
        is_refuted=false,
        lowest_change=zero,
        # Never used. XLA would allocate zeros before the model.
        lowest_step=vectors.delay(newton_step, plan.step_sizes[0]),
        eval_count=jnp.zeros((), np.int32),
    )


def record_probe(
    outcome: ProbeOutcome, plan: ProbePlan, group: Array, multiple: Array, probe: Probe
) -> ProbeOutcome:
    def is_in(*members: Group) -> Array:
        tests = (group == member.value for member in members if member in plan.table.groups)
        return functools.reduce(lax.bitwise_or, tests, lax.full_like(group, False, bool))

    def update_maximum(largest: Array, value: Array) -> Array:
        return where(is_noise_row & (value > largest), value, largest)

    is_finite, is_no_higher = probe.change < np.inf, probe.change <= 2 * outcome.noise
    is_noise_row = is_finite & is_in(Group.NOISE)
    # Between the change of f and the trapezoid rule on its slopes.
    discrepancy = probe.change - 0.5 * (probe.initial_change + probe.final_change)
    # From curvature. If the slope is monotone, no discrepancy is larger.
    rise = 0.5 * abs(probe.final_change - probe.initial_change)
    excess = abs(discrepancy) - rise
    slope_error = abs(probe.newton_slope + 2 * plan.predicted_decrease + probe.initial_change)
    is_lowest = (probe.change < outcome.lowest_change) & ~probe.is_ignored
    is_lowest &= plan.accepts_noise_rows | ~is_noise_row
    outcome = outcome._replace(
        noise=update_maximum(outcome.noise, where(excess <= plan.max_noise, 2 * excess, 0)),
        newton_slope_error=update_maximum(outcome.newton_slope_error, slope_error),
        weak_slope_error=update_maximum(
            outcome.weak_slope_error, abs(probe.weak_slope - plan.weak_slope)
        ),
        far_change=where(is_in(Group.FAR), probe.change, outcome.far_change),
        is_no_higher_at_double=outcome.is_no_higher_at_double
        | (is_no_higher & is_in(Group.SCALED_UP)),
        is_no_higher_outward=outcome.is_no_higher_outward
        | (is_no_higher & probe.has_moved & is_in(Group.OUTWARD)),
        responds_to_rescaling=outcome.responds_to_rescaling
        | (is_finite & ~is_no_higher & is_in(Group.RESCALED)),
        responds_to_shrinking=outcome.responds_to_shrinking
        | (~is_no_higher & is_in(Group.RESCALED) & (multiple < 0)),
        was_always_saturated=outcome.was_always_saturated
        | (outcome.responds_to_shrinking & is_no_higher & is_in(Group.RESTARTED) & (multiple == 1)),
        is_refuted=outcome.is_refuted
        | (is_lowest & is_in(Group.RAISED, Group.CLIPPED) & (probe.change < -plan.min_return_gain)),
        lowest_change=where(is_lowest, probe.change, outcome.lowest_change),
        lowest_step=vectors.select(is_lowest, probe.step, outcome.lowest_step),
        eval_count=outcome.eval_count + 1,
    )
    if Group.CLIPPED in plan.table.groups:
        outcome = _record_clipped_row(outcome, plan, is_in(Group.CLIPPED), probe)
    if Group.RADIAL not in plan.table.groups:
        return outcome
    limit = _DISCREPANCY_NOISE_FACTOR * plan.noise + _DISCREPANCY_CURVATURE_FRACTION * rise
    is_discrepant = is_finite & is_in(Group.RADIAL, Group.RANDOM) & (abs(discrepancy) > limit)
    is_negligible = abs(discrepancy) <= _SUSPECT_DISCREPANCY_FRACTION * limit
    is_suspect = is_in(Group.RADIAL, Group.RANDOM) & ~(is_negligible & is_finite & probe.has_moved)
    is_largest = is_discrepant & (abs(discrepancy) > outcome.discrepancy)
    rate, first_rate = discrepancy / multiple, outcome.discrepancy_rate
    is_linear = (first_rate != 0) & (abs(rate - first_rate) <= _MAX_NONLINEARITY * abs(first_rate))
    is_first, is_last = multiple == FIRST_MULTIPLE, multiple == LAST_MULTIPLE
    return outcome._replace(
        discrepancy=where(is_largest, abs(discrepancy), outcome.discrepancy),
        max_discrepancy=where(is_largest, limit, outcome.max_discrepancy),
        discrepancy_rate=where(
            is_first, where(is_discrepant, rate, 0), where(is_linear & ~is_last, first_rate, 0)
        ),
        is_gradient_suspect=outcome.is_gradient_suspect | is_suspect,
        is_gradient_inconsistent=outcome.is_gradient_inconsistent | (is_linear & is_last),
    )


def _record_clipped_row(
    outcome: ProbeOutcome, plan: ProbePlan, is_clipped: Array, probe: Probe
) -> ProbeOutcome:
    def find_outward_slope(was_lacking: Array, x: Array, grad: Array) -> Array:
        return was_lacking & is_valid & (jnp.where(x < 0, -grad, grad) < 0)

    masks, is_valid = outcome.masks, is_clipped & (probe.change < np.inf)
    is_outward = vectors.map_blocks(
        find_outward_slope, masks.lacks_outward_slope, probe.x, probe.grad
    )
    is_lacking = vectors.map_blocks(jnp.logical_xor, masks.lacks_outward_slope, is_outward)
    norm, outward_norm = vectors.reduce(
        probe.change.dtype,
        max_norms=[vectors.apply_mask(mask, probe.x) for mask in (is_lacking, is_outward)],
    )
    return outcome._replace(
        masks=vectors.materialize(SaturationMasks.pack(masks.is_saturated, is_lacking)),
        clipped_norm=where(is_clipped, norm, np.inf),
        # The rise from the variables that have just dropped out can hide the gain of the others.
        should_repeat_row=(outward_norm > 0) & (probe.change > 0),
        responds_to_clipping=outcome.responds_to_clipping
        | (is_clipped & ~(abs(probe.change) < plan.max_clipped_change)),
    )
