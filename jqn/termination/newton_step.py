"""Whether the Newton step from a candidate is negligible."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import vectors
from jqn.numerics.scalars import invert_norm, maximum, minimum, where
from jqn.termination.candidate import Candidate
from jqn.termination.flatness import Flatness
from jqn.termination.rule import DECREASE_EXPONENT, TerminationRule
from jqn.termination.state import TerminationState
from jqn.termination.thresholds import SIGNIFICANCE

# The method's step only estimates the Newton step, so verification allows this many times more.
STEP_SLACK = 4
# A Newton step gains at least as much as a step in one variable. An estimate of the diagonal can
# make the latter seem this many times larger.
_MAX_COORDINATE_GAIN_FACTOR = 100


class NewtonStep(NamedTuple):
    is_valid: Array  # the step is finite, descends, and accounts for the slope of every variable
    is_small: Array
    # It is below the √eps that f resolves. With CG, the next candidate would take many more steps.
    is_below_resolution: Array
    # x and f have collapsed toward zero. Terms of the loss that cancel there leave an absolute
    # error, which probes on the scale of x cannot measure.
    is_at_origin: Array
    has_x_grown: Array  # to over twice its initial norm
    relative_norm: Array  # over the variables that are not saturated
    scaled_norm: Array


class FlatCounts(NamedTuple):
    saturated: Array
    unoptimized: Array
    zero: Array  # flat variables that are zero


def measure_newton_step(
    rule: TerminationRule, candidate: Candidate, flatness: Flatness, state: TerminationState
) -> tuple[NewtonStep, FlatCounts]:
    """The counts are here so that they share the pass over the vectors."""
    model, point, eps = candidate.model, candidate.point, rule.precision.min_eps
    x, is_saturated = vectors.promote(point.x), flatness.masks.is_saturated
    step = vectors.apply_mask(tuple(~mask for mask in is_saturated), model.newton_step)
    is_zero = vectors.map_blocks(lambda is_flat, x: is_flat & (x == 0), flatness.is_flat, x)
    is_unoptimized = vectors.map_blocks(
        jnp.logical_and, is_saturated, flatness.is_unoptimized_if_saturated
    )
    masks = is_saturated, is_unoptimized, is_zero
    gains = vectors.map_blocks(_compute_coordinate_gain, candidate.scaled_grad, model.diagonal)
    energy, saturated, unoptimized, zero, norm, scaled_norm, initial_norm, gain = vectors.reduce(
        point.value.dtype,
        [
            vectors.multiply(model.diagonal, vectors.multiply(step, step)),
            *(vectors.cast(mask, like=x) for mask in masks),
        ],
        [vectors.multiply(step, candidate.scale), model.newton_step, state.initial_x, gains],
    )
    tolerance, decrease = STEP_SLACK * rule.step_tolerance, model.predicted_decrease
    is_small = norm <= tolerance * point.x_norm
    is_small &= energy <= tolerance**2 * candidate.size_energy
    # As in the candidate test, a minimizer of zero takes its size from where x has been. That may
    # be a distant excursion, so x must also be negligible beside its start, like the decrease.
    max_x_norm = minimum(state.max_x_norm, where(initial_norm > 0, initial_norm / eps**0.5, np.inf))
    is_small |= point.x_norm + norm <= tolerance * eps**0.5 * max_x_norm
    is_small &= decrease <= maximum(
        SIGNIFICANCE * candidate.noise, eps**DECREASE_EXPONENT * candidate.total_decrease
    )
    # The gradient may be all rounding error.
    value_scale = minimum(abs(point.value), candidate.total_decrease)
    is_small |= decrease <= (STEP_SLACK * eps) ** 2 * value_scale
    relative_norm = maximum(
        norm * invert_norm(point.x_norm), lax.sqrt(energy * invert_norm(candidate.size_energy))
    )
    max_x_norm = STEP_SLACK * max_x_norm
    is_at_origin = (point.x_norm <= STEP_SLACK * norm) & (norm <= STEP_SLACK * point.x_norm)
    is_at_origin &= point.x_norm <= eps**0.5 * max_x_norm
    is_at_origin |= point.x_norm <= eps * max_x_norm
    is_at_origin &= abs(point.value) < STEP_SLACK**2 * eps * candidate.total_decrease
    # CG on inexact products can end on an ascent direction.
    is_valid = lax.is_finite(decrease + candidate.size_energy) & (-decrease <= candidate.noise)
    is_valid &= gain <= _MAX_COORDINATE_GAIN_FACTOR * maximum(decrease, candidate.min_decrease)
    resolution, uses_cg = rule.precision.arithmetic_eps**0.5, not rule.is_verification_exact
    newton = NewtonStep(
        is_valid=is_valid,
        is_at_origin=is_at_origin,
        has_x_grown=point.x_norm > 2 * initial_norm,
        is_small=is_small & is_valid,
        is_below_resolution=(relative_norm <= resolution) & (saturated == 0) & uses_cg,
        relative_norm=relative_norm,
        scaled_norm=scaled_norm,
    )
    return newton, FlatCounts(saturated=saturated, unoptimized=unoptimized, zero=zero)


def _compute_coordinate_gain(slope: Array, curvature: Array) -> Array:
    """A lower bound on the model's decrease from moving one variable by up to its scale."""
    return 0.5 * abs(slope) * jnp.fmin(abs(slope) / curvature, 1)
