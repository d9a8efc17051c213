"""Comparing a gradient with central differences along one direction, over a range of step sizes.

With φ(t) the loss along the direction, Simpson's rule gives for a step h the discrepancy

    (φ(h) − φ(−h)) / 2h − (φ'(−h) + 4φ'(0) + φ'(h)) / 6

which is O(h⁴) if the gradient is right. No one h suits every loss: rounding error dominates a short
step, and truncation error a long one (Nocedal and Wright, section 8.1). So h changes geometrically
in both directions, and the error bound of each sample is measured from its neighbors.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

_STEP_RATIO = 3.3  # no power of two, so that each step size has other rounding errors
_MAX_LEVEL_COUNT = 40  # in each direction from the first step size, which spans twenty decades
_SAFETY_FACTOR = 2  # on the largest of the error estimates, each of which is one sample of noise
# Up to this step, relative to x, a longer step can show that a discrepancy was rounding error.
_MAX_LOCAL_STEP = 0.1
# One quantity dominates another if it is this many times as large.
_DOMINANCE_FACTOR = 10
# A quantity is negligible beside another below this fraction of it.
_NEGLIGIBLE_FRACTION = 0.01


class LineEvaluation(NamedTuple):
    """The loss at a distance t along the direction."""

    value: float
    slope: float  # from the gradient there
    initial_slope: float  # along the same step, which differs from the direction by rounding


class SlopeComparison(NamedTuple):
    slope: float  # from the gradient
    measured: float  # from differences
    error_bound: float

    @property
    def discrepancy(self) -> float:
        return abs(self.measured - self.slope)

    @property
    def magnitude(self) -> float:
        return max(abs(self.slope), abs(self.measured))

    def is_mismatch(self, rtol: float) -> bool:
        return self.discrepancy > self.error_bound + rtol * self.magnitude

    def compute_error(self, rtol: float) -> float:
        """The relative discrepancy. One within the error bound is scaled to be at most `rtol`."""
        padding = 0 if self.is_mismatch(rtol) else self.error_bound / rtol
        return self.discrepancy and self.discrepancy / (self.magnitude + padding)


class _DifferenceSample(NamedTuple):
    step: float
    slope: float
    discrepancy: float  # with its sign
    curvature_discrepancy: float  # the same for the second difference
    rounding_error: float  # of `discrepancy`, from the dtype alone
    odd_change: float  # the odd part of φ'(h) − φ'(0)
    even_change: float  # and its even part
    value_change: float


class StepSizeSweep:
    """`evaluate(t)` moves each component by about t times its size, or by t if `is_at_zero`."""

    def __init__(
        self,
        evaluate: Callable[[float], LineEvaluation],
        value: float,
        eps: float,
        is_at_zero: bool,
    ) -> None:
        self._evaluate, self._value, self._eps, self._is_at_zero = evaluate, value, eps, is_at_zero
        self._first_step = eps ** (1 / 3)  # balances the two errors of a central difference
        self._samples: dict[int, _DifferenceSample | None] = {}

    def compare_slopes(self, rtol: float) -> SlopeComparison:
        """A comparison that shows the gradient to be wrong, or else the most accurate one."""
        if first := self._add_sample(0):
            error_bound = abs(first.discrepancy) + first.rounding_error
            if error_bound < _NEGLIGIBLE_FRACTION * rtol * abs(first.slope):
                return _make_comparison(first.slope, first.discrepancy, error_bound)
        for sign in (-1, 1):
            for level in range(sign, sign * _MAX_LEVEL_COUNT, sign):
                best = self._find_best_comparison()
                if best.error_bound < rtol * best.magnitude and not best.is_mismatch(rtol):
                    break
                sample = self._add_sample(level)
                if sign > 0:
                    if not sample or self._is_long_enough(sample, best, rtol):
                        break
                elif sample and sample.rounding_error > _DOMINANCE_FACTOR * best.error_bound:
                    break
        return self._find_mismatch(rtol) or self._find_best_comparison(
            lambda comparison: not comparison.is_mismatch(rtol)
        )

    def _is_long_enough(
        self, sample: _DifferenceSample, best: SlopeComparison, rtol: float
    ) -> bool:
        if sample.step <= _MAX_LOCAL_STEP or sample.value_change == 0:
            return False
        is_less_accurate = sample.rounding_error + abs(sample.even_change) > best.error_bound
        return is_less_accurate or self._find_mismatch(rtol) is not None

    def _find_mismatch(self, rtol: float) -> SlopeComparison | None:
        """The most accurate mismatch, unless a sample that could resolve it shows none."""
        mismatches, min_error_bound, value_discrepancy = [], math.inf, 0.0
        for sample, comparison in self._iterate_comparisons():
            value_discrepancy = max(value_discrepancy, comparison.discrepancy * sample.step)
            is_resolved = sample.value_change > _DOMINANCE_FACTOR * value_discrepancy
            if comparison.is_mismatch(rtol):
                mismatches.append(comparison)
            # Over a long step, any bounded loss agrees with a slope of zero.
            elif sample.step <= _MAX_LOCAL_STEP and is_resolved:
                min_error_bound = min(min_error_bound, comparison.error_bound)
        unrefuted = (m for m in mismatches if m.discrepancy < _SAFETY_FACTOR * min_error_bound)
        return min(unrefuted, key=lambda comparison: comparison.error_bound, default=None)

    def _find_best_comparison(
        self, predicate: Callable[[SlopeComparison], bool] = lambda _: True
    ) -> SlopeComparison:
        comparisons = (c for _, c in self._iterate_comparisons() if predicate(c))
        default = SlopeComparison(slope=0, measured=0, error_bound=math.inf)
        return min(comparisons, key=lambda comparison: comparison.error_bound, default=default)

    def _iterate_comparisons(self) -> Iterator[tuple[_DifferenceSample, SlopeComparison]]:
        """From the shortest step to the longest."""
        samples = [self._samples[level] for level in sorted(self._samples)]
        # Rounding inside the loss can absorb a short step, however small the value is.
        is_constant = _MAX_LEVEL_COUNT - 1 in self._samples or samples[-1] is None
        is_constant &= not any(sample and sample.value_change for sample in samples)
        truncation_error = 0.0  # never decreases, since a long step can agree by chance
        for shorter, sample, longer in zip(samples, samples[1:], samples[2:], strict=False):
            if not (shorter and sample and longer):
                continue
            discrepancy = sample.discrepancy
            if self._has_special_case_at_zero(shorter, sample):
                discrepancy += sample.even_change / 3
            else:
                even_change = max(abs(shorter.even_change), abs(sample.even_change))
                truncation_error = max(truncation_error, even_change / 2)
            error_bound = _SAFETY_FACTOR * max(
                sample.rounding_error,
                truncation_error,
                abs(sample.discrepancy - shorter.discrepancy),
                abs(sample.discrepancy - longer.discrepancy),
                abs(sample.curvature_discrepancy - shorter.curvature_discrepancy) * sample.step,
            )
            if sample.value_change or is_constant:
                yield sample, _make_comparison(sample.slope, discrepancy, error_bound)

    def _has_special_case_at_zero(
        self, shorter: _DifferenceSample, sample: _DifferenceSample
    ) -> bool:
        """Whether the slope differs at zero alone, as `where(x == 0, ...)` can make it."""
        variation = abs(sample.odd_change) + abs(sample.even_change - shorter.even_change)
        is_constant = variation < _NEGLIGIBLE_FRACTION * abs(sample.even_change)
        return self._is_at_zero and is_constant and sample.step <= _STEP_RATIO * self._first_step

    def _add_sample(self, level: int) -> _DifferenceSample | None:
        self._samples[level] = self._measure_differences(self._first_step * _STEP_RATIO**level)
        return self._samples[level]

    def _measure_differences(self, step: float) -> _DifferenceSample | None:
        if step < self._eps and not self._is_at_zero:
            return None
        left, right = self._evaluate(-step), self._evaluate(step)
        slope = (left.initial_slope + right.initial_slope) / 2
        middle = LineEvaluation(value=self._value, slope=slope, initial_slope=slope)
        # At the boundary of the domain, the differences are one-sided.
        if _is_finite(left) and not _is_finite(right):
            left, middle, right = self._evaluate(-2 * step), left, middle
        elif _is_finite(right) and not _is_finite(left):
            left, middle, right = middle, right, self._evaluate(2 * step)
        if not all(map(_is_finite, (left, middle, right))):
            return None

        odd_change = (right.slope - left.slope) / 2
        even_change = (left.slope + right.slope) / 2 - middle.slope
        max_value = max(abs(evaluation.value) for evaluation in (left, middle, right))
        x_sensitivity = 0 if self._is_at_zero else abs(odd_change)  # to the rounding of x itself
        upper, lower = right.value - middle.value, middle.value - left.value
        return _DifferenceSample(
            step=step,
            slope=slope,
            discrepancy=(upper + lower) / (2 * step) - (middle.slope + even_change / 3),
            curvature_discrepancy=((upper - lower) / (2 * step) - odd_change / 2) / step,
            rounding_error=self._eps * (max_value + x_sensitivity) / step,
            odd_change=odd_change,
            even_change=even_change,
            value_change=abs(upper) + abs(lower),
        )


def _make_comparison(slope: float, discrepancy: float, error_bound: float) -> SlopeComparison:
    return SlopeComparison(slope=slope, measured=slope + discrepancy, error_bound=error_bound)


def _is_finite(evaluation: LineEvaluation) -> bool:
    return all(map(math.isfinite, evaluation))
