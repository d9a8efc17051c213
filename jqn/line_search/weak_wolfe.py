"""The weak Wolfe line search, by doubling and bisection (Lewis and Overton, 2013)."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jqn.line_search import conditions
from jqn.line_search.protocol import Line, Sample, Verdict
from jqn.numerics.scalars import where

# A bracket whose ends differ by more than this factor is bisected on a log scale.
_WIDE_BRACKET_RATIO = 4


class BisectionState(NamedTuple):
    lower: Array
    lower_change: Array  # φ(lower) − φ(0)
    upper: Array
    trial_count: Array


@dataclasses.dataclass(frozen=True)
class WeakWolfe:
    """Accepts t when φ(t) <= φ(0) + c1 t φ'(0) and φ'(t) >= c2 φ'(0).

    It doubles t and then bisects. Unlike the strong conditions, these can be met across a
    nondifferentiable point.

    Args:
        c1: The fraction of the predicted decrease that a step must achieve.
        c2: The fraction of the initial slope that may remain.
    """

    c1: float = conditions.SUFFICIENT_DECREASE_C1
    c2: float = conditions.CURVATURE_CONDITION_C2

    def __post_init__(self) -> None:
        conditions.validate_wolfe_constants(self)

    def init(self, line: Line) -> BisectionState:
        zero = lax.full_like(line.slope, 0)
        return BisectionState(lower=zero, lower_change=zero, upper=zero + np.inf, trial_count=zero)

    def judge(
        self, state: BisectionState, line: Line, sample: Sample
    ) -> tuple[BisectionState, Verdict]:
        has_decreased = conditions.has_sufficient_decrease(self.c1, line, sample)
        has_decreased &= sample.change <= state.lower_change + line.noise
        lower = where(has_decreased, sample.t, state.lower)
        upper = where(has_decreased, state.upper, sample.t)
        factor = 2 * conditions.compute_expansion_factor(state.trial_count)
        is_wide = upper > _WIDE_BRACKET_RATIO * lower
        midpoint = where(is_wide, lax.sqrt(lower) * lax.sqrt(upper), 0.5 * (lower + upper))
        interior = where(lower > 0, midpoint, upper / factor)
        verdict = Verdict(
            accepted=has_decreased & (sample.slope >= float(self.c2) * line.slope),
            gave_up=upper - lower <= line.resolution,
            next_t=where(upper < np.inf, interior, lower * factor),
        )
        state = BisectionState(
            lower=lower,
            lower_change=where(has_decreased, sample.change, state.lower_change),
            upper=upper,
            trial_count=state.trial_count + 1,
        )
        return state, verdict
