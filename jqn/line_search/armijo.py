"""The backtracking line search (Nocedal and Wright, Algorithm 3.1)."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jqn.line_search import conditions
from jqn.line_search.protocol import Line, Sample, Verdict


class BacktrackingState(NamedTuple):
    trial_count: Array
    is_gradient_inconsistent: Array  # f rose at the last conclusive trial, against its slope


@dataclasses.dataclass(frozen=True)
class Armijo:
    """Accepts t when φ(t) <= φ(0) + c1 t φ'(0), and otherwise shortens it.

    It never lengthens a step, so a quasi-Newton method does better with `damping=True`.

    Args:
        c1: The fraction of the predicted decrease that a step must achieve.
        shrink: The factor by which t decreases.
    """

    c1: float = conditions.SUFFICIENT_DECREASE_C1
    shrink: float = 0.5

    def __post_init__(self) -> None:
        if not conditions.are_fractions(self.c1, self.shrink):
            raise ValueError(
                f"Armijo needs plain numbers between 0 and 1, but got c1={self.c1!r} and "
                f"shrink={self.shrink!r}. The usual values are c1=1e-4 and shrink=0.5."
            )

    def init(self, line: Line) -> BacktrackingState:
        return BacktrackingState(
            trial_count=lax.full_like(line.slope, 0),
            is_gradient_inconsistent=lax.full_like(line.is_proposed, False),
        )

    def judge(
        self, state: BacktrackingState, line: Line, sample: Sample
    ) -> tuple[BacktrackingState, Verdict]:
        # A wrong gradient must not pass by shrinking the step until f's rise is below the noise.
        is_below_noise = abs(sample.change) <= line.noise
        has_risen = (sample.change > 0) & (sample.change < np.inf) & (sample.slope < 0)
        is_inconsistent = lax.select(is_below_noise, state.is_gradient_inconsistent, has_risen)
        factor = float(self.shrink) / conditions.compute_expansion_factor(state.trial_count)
        verdict = Verdict(
            accepted=conditions.has_sufficient_decrease(self.c1, line, sample) & ~is_inconsistent,
            gave_up=(is_below_noise & is_inconsistent) | (factor * sample.t <= line.resolution),
            next_t=factor * sample.t,
        )
        state = BacktrackingState(
            trial_count=state.trial_count + 1, is_gradient_inconsistent=is_inconsistent
        )
        return state, verdict
