"""The trust region (Nocedal and Wright, Algorithm 4.1): the test of a step, and the next radius."""

import dataclasses
from typing import Any

from jax import Array

from jqn.line_search.conditions import has_sufficient_decrease
from jqn.line_search.protocol import Line, Sample, Verdict
from jqn.line_search.strong_wolfe import StrongWolfe
from jqn.numerics.scalars import clip, maximum, where

# A step that achieves this fraction of the predicted decrease expands the region, or shrinks it.
_EXPAND_RATIO, _SHRINK_RATIO = 0.75, 0.1
_EXPANSION_FACTOR = 2
_MIN_SHRINK_FACTOR, _MAX_SHRINK_FACTOR = 0.1, 0.5
# The radius stays within this multiple of the last step, so that it can soon become binding again.
_MAX_RADIUS_FACTOR = 1e3


@dataclasses.dataclass(frozen=True)
class BacktrackingTrustRegion(StrongWolfe):
    """Never lengthens the method's step. Other directions, like the first, get a full search."""

    def judge(self, state: Any, line: Line, sample: Sample) -> tuple[Any, Verdict]:
        state, verdict = super().judge(state, line, sample)
        has_decreased = has_sufficient_decrease(self.c1, line, sample)
        accepted = where(line.is_proposed, has_decreased, verdict.accepted)
        return state, verdict._replace(accepted=accepted)


@dataclasses.dataclass(frozen=True)
class TrustRegion(BacktrackingTrustRegion):
    """Gives the method's step one trial."""

    def judge(self, state: Any, line: Line, sample: Sample) -> tuple[Any, Verdict]:
        state, verdict = super().judge(state, line, sample)
        return state, verdict._replace(gave_up=verdict.gave_up | line.is_proposed)


def measure_change(line: Line, sample: Sample) -> Array:
    """φ(t) − φ(0), from the slopes where rounding error hides it."""
    trapezoid = 0.5 * sample.t * (line.slope + sample.slope)
    return where(abs(sample.change) <= line.noise, trapezoid, sample.change)


def compute_radius_factor(
    line: Line, sample: Sample, predicted_change: Array, previous_factor: Array, has_moved: Array
) -> Array:
    """The next radius as a multiple of the step's length, as `previous_factor` is the last one."""
    ratio = measure_change(line, sample) / predicted_change
    factor = clip(previous_factor, 1, _MAX_RADIUS_FACTOR)
    factor = where(line.is_proposed, factor, _EXPANSION_FACTOR)
    factor = where(ratio > _EXPAND_RATIO, maximum(factor, _EXPANSION_FACTOR), factor)
    # After a poor step, about the minimizer of the parabola through it.
    linear_change = sample.t * line.slope
    shrunk = 0.5 * linear_change / (linear_change - sample.change)
    is_valid = shrunk > _MIN_SHRINK_FACTOR
    shrunk = where(is_valid, clip(shrunk, 0, _MAX_SHRINK_FACTOR), _MIN_SHRINK_FACTOR)
    return where(line.is_proposed & ~((ratio > _SHRINK_RATIO) & has_moved), shrunk, factor)
