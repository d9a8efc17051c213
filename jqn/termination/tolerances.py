"""The tolerances that a user can give in the place of the default rule."""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array

from jqn.directions.protocol import StepProgress
from jqn.numerics import vectors
from jqn.numerics.scalars import maximum
from jqn.problem.point import Point
from jqn.status import ExitReason


class ToleranceTest(NamedTuple):
    reason: ExitReason
    measured: Array
    threshold: Array
    is_met: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Tolerances:
    """A subclass gives the three tests other meanings, by overriding the `measure_` methods."""

    gtol: Array | None = None
    ftol: Array | None = None
    xtol: Array | None = None

    @property
    def is_empty(self) -> bool:
        return self.gtol is None and self.ftol is None and self.xtol is None

    def measure_gradient(self, point: Point) -> Array:
        return point.grad_norm

    def measure_decrease(self, point: Point, progress: StepProgress) -> Array:
        return progress.decrease / maximum(abs(point.value), 1)

    def measure_step(self, point: Point, progress: StepProgress) -> Array:
        relative = vectors.map_blocks(
            lambda s, x: s / maximum(abs(x), 1), progress.displacement, vectors.promote(point.x)
        )
        return vectors.compute_max_norm(point.value.dtype, relative)

    def run_tests(self, point: Point, progress: StepProgress) -> list[ToleranceTest]:
        """One for each tolerance that was given, after the step to `point`."""
        eligible = progress.is_tolerance_eligible
        tests: list[tuple[ExitReason, Array | None, Array, Array | bool]] = [
            (ExitReason.GRADIENT_TOLERANCE, self.gtol, self.measure_gradient(point), True),
            (
                ExitReason.FUNCTION_TOLERANCE,
                self.ftol,
                self.measure_decrease(point, progress),
                eligible,
            ),
        ]
        if self.xtol is not None:
            step = self.measure_step(point, progress)
            tests.append((ExitReason.STEP_TOLERANCE, self.xtol, step, eligible))
        return [
            ToleranceTest(
                reason=reason,
                measured=measured,
                threshold=jax.numpy.asarray(tolerance).astype(measured.dtype),
                is_met=jax.numpy.logical_and(measured <= tolerance, is_eligible),
            )
            for reason, tolerance, measured, is_eligible in tests
            if tolerance is not None
        ]
