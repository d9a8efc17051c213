"""How far to probe along the weak direction, and what the model predicts there."""

from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jqn.numerics import vectors
from jqn.numerics.scalars import clip, maximum, where
from jqn.problem.objective import Objective
from jqn.termination.candidate import Candidate
from jqn.termination.flatness import Flatness
from jqn.termination.probe_table import WEAK_MULTIPLES
from jqn.termination.thresholds import SIGNIFICANCE

# Below this relative curvature, the weak probes go as far as it takes to gain the given multiple
# of the least decrease, up to the given scaled distance.
_NEGATIVE_CURVATURE, _WEAK_GAIN_FACTOR, _MAX_WEAK_STEP = -1e-3, 1e3, 1e6
# A singular model says nothing about steps that are longer than this.
_MIN_UNMODELED_STEP = 0.1


class WeakProbes(NamedTuple):
    size: Array  # the scaled distance that a row's multiple applies to
    is_due: Array  # for each multiple
    is_negative: Array  # the curvature is, beyond the error of the products
    is_tail: Array  # that curvature is significant and has a slope, as beside a peak
    slope_gain: Array  # from a slope that no positive curvature bounds, or else zero


def plan_weak_probes(
    objective: Objective, candidate: Candidate, flatness: Flatness, multiples: np.ndarray
) -> WeakProbes:
    model, min_decrease = candidate.model, candidate.min_decrease
    weak_squares = vectors.multiply(model.weak_direction, model.weak_direction)
    weak_energy = vectors.dot(objective.dtype, model.diagonal, weak_squares)
    escape_size = lax.sqrt(-_WEAK_GAIN_FACTOR * min_decrease / model.weak_curvature)
    is_negative = model.weak_curvature < _NEGATIVE_CURVATURE * weak_energy
    weak_size = where(is_negative, clip(escape_size, 1, _MAX_WEAK_STEP), 1)
    min_slope_gain = 4 * min_decrease
    if model.factorization is not None and objective.precision.is_narrow:
        # A variable that is nearly redundant with others may have stayed far below the size at
        # which it matters, as an intercept does. That size gives it the energy of x.
        eps = objective.precision.arithmetic_eps
        is_undersized = weak_energy < eps * eps * candidate.size_energy
        is_undersized &= (abs(model.weak_curvature) < eps * weak_energy) & ~flatness.is_value_zero
        full_size = lax.sqrt(candidate.size_energy) * lax.rsqrt(weak_energy)
        weak_size = where(is_undersized, SIGNIFICANCE * full_size, weak_size)
        min_slope_gain = where(is_undersized, candidate.noise, min_slope_gain)
    weak_size = lax.optimization_barrier(weak_size)  # or XLA repeats the model in each user

    def predict_weak_gain(multiples: np.ndarray, curvature: Array) -> Array:
        t = weak_size * multiples.astype(objective.dtype)
        return -t * (model.weak_slope + 0.5 * t * curvature)

    slope_gain = predict_weak_gain(WEAK_MULTIPLES, maximum(model.weak_curvature, 0)).max()
    slope_gain = where(model.is_singular & (slope_gain > min_slope_gain), slope_gain, 0)
    # Farther out on a tail, its variables are flat.
    is_tail = is_negative & (-(SIGNIFICANCE**2) * model.weak_curvature > candidate.noise)
    max_weak_curvature, unmodeled_size = model.weak_curvature, weak_size
    if candidate.differences is not None:
        step = candidate.differences.step
        # Rounding error can seem to be negative curvature, but it then makes up all of the slope
        # too. On a tail, the slope changes by only a fraction of itself over the step.
        is_tail &= SIGNIFICANCE * step * model.weak_curvature >= model.weak_slope
        is_negative, unmodeled_size = is_tail, where(is_tail, weak_size, 1)
        max_weak_curvature += where(is_tail, 0, candidate.noise / step)
    is_unmodeled = unmodeled_size * abs(multiples).astype(objective.dtype) > _MIN_UNMODELED_STEP
    return WeakProbes(
        size=weak_size,
        is_due=(predict_weak_gain(multiples, max_weak_curvature) > min_decrease)
        | (model.is_singular & is_unmodeled),
        is_negative=is_negative,
        is_tail=is_tail & (model.weak_slope < 0),
        slope_gain=slope_gain,
    )
