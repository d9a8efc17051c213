"""The strong Wolfe line search (Nocedal and Wright, Algorithms 3.5 and 3.6, equation 3.59)."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jqn.line_search import conditions
from jqn.line_search.protocol import Line, Sample, Verdict
from jqn.numerics import vectors
from jqn.numerics.scalars import clip, maximum, minimum, where

# Each trial may lengthen or shorten t by this much more than the one before, so that an initial
# step that is off by 1e30 costs about ten trials.
_EXPANSION_GROWTH = 4.0
# A trial keeps this fraction of the bracket from either end, so that the bracket shrinks.
_BRACKET_MARGIN = 0.1
# Until a step proves too short, interpolation may shorten t to this fraction.
_MIN_BACKTRACK_FRACTION = 1e-4
# A bracket whose ends differ by more than this factor is bisected on a log scale.
_WIDE_BRACKET_RATIO = 100.0


class Bracket(NamedTuple):
    lower: Sample  # has sufficient decrease and a negative slope
    upper: Sample  # is too far; its t is infinite until there is one
    expansion_factor: Array


@dataclasses.dataclass(frozen=True)
class StrongWolfe:
    """Accepts t when φ(t) <= φ(0) + c1 t φ'(0) and |φ'(t)| <= c2 |φ'(0)|.

    It brackets such a step and narrows the bracket by cubic interpolation. The first condition
    allows for rounding error in φ, so that near a minimum the slopes alone decide.

    Args:
        c1: The fraction of the predicted decrease that a step must achieve.
        c2: The fraction of the initial slope that may remain. Smaller is a more exact search.
    """

    c1: float = conditions.SUFFICIENT_DECREASE_C1
    c2: float = conditions.CURVATURE_CONDITION_C2

    def __post_init__(self) -> None:
        conditions.validate_wolfe_constants(self)

    def init(self, line: Line) -> Bracket:
        zero, inf, one = (lax.full_like(line.slope, value) for value in (0, np.inf, 1))
        return Bracket(
            lower=Sample(t=zero, change=zero, slope=line.slope),
            upper=Sample(t=inf, change=inf, slope=zero),
            expansion_factor=one,
        )

    def judge(self, state: Bracket, line: Line, sample: Sample) -> tuple[Bracket, Verdict]:
        has_decreased = sample.change <= float(self.c1) * sample.t * line.slope + line.noise
        has_decreased &= sample.change <= state.lower.change + line.noise
        accepted = has_decreased & (abs(sample.slope) <= -float(self.c2) * line.slope)
        # If a trial that overshot was lower, so is the minimum between the two.
        accepted &= ~((state.upper.slope > 0) & (state.upper.change + line.noise < sample.change))
        is_lower = has_decreased & (sample.slope < 0)
        lower, upper = vectors.select(is_lower, (sample, state.upper), (state.lower, sample))
        factor = state.expansion_factor * _EXPANSION_GROWTH
        bracket = Bracket(lower=lower, upper=upper, expansion_factor=factor)
        # Converging on a non-finite region would leave no room for the next step.
        is_at_boundary = is_lower & (upper.change == np.inf) & (upper.t <= 2 * lower.t)

        def choose_next_t() -> Array:
            return where(upper.t < np.inf, _interpolate(bracket, line), _extrapolate(bracket, line))

        return bracket, Verdict(
            accepted=accepted,
            gave_up=is_at_boundary | (upper.t - lower.t <= line.resolution),
            next_t=vectors.compute_if(~accepted, choose_next_t, sample.t),
        )


@dataclasses.dataclass(frozen=True)
class ExactStep(StrongWolfe):
    """Tries −gᵀd / dᵀAd first, where A is the Hessian, at the cost of one product with it.

    On a quadratic that is the minimizer along the line. On another loss the search continues from
    there, if necessary, as `StrongWolfe` does.
    """

    c2: float = 0.1
    starts_at_exact_step = True


def _extrapolate(bracket: Bracket, line: Line) -> Array:
    """The next t, while no trial has been too far. It must not pass over the nearest basin.

    If the slope has changed by the fraction ρ over t, then φ has a length scale of about t/ρ, or
    of t/√ρ near an inflection point. The first is the secant step, and the second limits it.
    A concave φ that differs from a parabola by the fraction δ has no minimum before about t/√δ.
    """
    t, change, slope = bracket.lower
    rho = 1 - slope / line.slope
    root = lax.sqrt(abs(rho))
    delta = (abs(2 * change - t * (line.slope + slope)) + line.noise) / (t * (line.slope - slope))
    concave_factor = where(16 * delta < -rho, 4 * lax.sqrt(abs(delta)), root)
    inverse_factor = where(rho > 0, maximum(rho, 0.25 * root), concave_factor)
    # A tight search often needs only a little more. If that was not enough, t at least doubles.
    upper_limit = where(rho > 0, maximum(1 - 0.025 * bracket.expansion_factor, 0.5), 0.5)
    inverse_factor = clip(inverse_factor, 0.25 / bracket.expansion_factor, upper_limit)
    return minimum(t / inverse_factor, float(np.finfo(rho.dtype).max))


def _interpolate(bracket: Bracket, line: Line) -> Array:
    lower, upper = bracket.lower, bracket.upper
    width = upper.t - lower.t
    fraction = _find_cubic_minimizer(lower, upper, width, line.noise)
    is_valid = (upper.change < np.inf) & (fraction >= 0) & (fraction <= 1)
    backtrack = where(is_valid, fraction, _BRACKET_MARGIN)
    backtrack = clip(backtrack, _MIN_BACKTRACK_FRACTION, 1 - _BRACKET_MARGIN)
    from_origin = upper.t * minimum(backtrack, _EXPANSION_GROWTH / bracket.expansion_factor)
    fraction = where(is_valid, clip(fraction, _BRACKET_MARGIN, 1 - _BRACKET_MARGIN), 0.5)
    is_wide = upper.t > _WIDE_BRACKET_RATIO * lower.t
    interior = where(is_wide, lower.t * lax.sqrt(upper.t / lower.t), lower.t + width * fraction)
    return where(lower.t > 0, interior, from_origin)


def _find_cubic_minimizer(lower: Sample, upper: Sample, width: Array, noise: Array) -> Array:
    """The minimizer of the cubic through both samples, as a fraction of the way from `lower`."""
    a, b = lower.slope, upper.slope
    cubic_term = a + b - 2 * (upper.change - lower.change) / width
    # If the values add nothing but rounding error to the slopes, this leaves the secant step.
    cubic_term = where(abs(cubic_term) * width <= 2 * noise, 0, cubic_term)
    middle = (3 * cubic_term - a - b) / 2
    scale = 1 / maximum(abs(middle), maximum(abs(a), abs(b)))  # keeps the squares in range
    a, b, middle = a * scale, b * scale, middle * scale
    root = lax.sqrt(middle * middle - a * b)
    return (root + middle - a) / (2 * root + b - a)
