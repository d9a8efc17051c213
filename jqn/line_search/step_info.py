"""What one line search found, as a direction method needs it for its update."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jqn.line_search.conditions import CURVATURE_CONDITION_C2
from jqn.line_search.protocol import Line, Sample
from jqn.numerics.vectors import Vector
from jqn.problem.point import Point


class StepInfo(NamedTuple):
    """The step is s = step_size · direction, and the gradient changed by y / y_scale."""

    previous: Point
    current: Point  # equals `previous` if x did not move
    direction: Vector
    direction_norm: Array
    step_size: Array  # zero if x did not move
    y: Vector  # in the dtype of `direction`; from the last trial, even if x did not move
    y_scale: Array
    # (a, b) with y = y_scale · (b g⁺ − a g), or None if y is no such combination.
    gradient_weights: tuple[Array, Array] | None
    line: Line
    trial: Sample  # the last one
    model_step_fraction: Array  # s = −fraction · Hg, or zero if s is no multiple of Hg
    is_accepted: Array  # by the line search
    is_below_precision: Array  # the step is so short that y is mostly rounding error
    has_failed: Array  # the search found nothing lower, and rounding error does not explain it
    should_reset: Array  # the method is to discard its curvature information
    hit_bound: Array | bool = False  # the step was projected

    @property
    def is_truncated(self) -> Array:
        """Whether a bound or a guess set the step's length, which then shows no convergence."""
        is_steep = self.trial.slope < CURVATURE_CONDITION_C2 * self.line.slope
        return (is_steep & (self.model_step_fraction == 0)) | self.hit_bound

    def compute_product_with_y(
        self, previous_product: Array, current_product: Array, multiply: Callable[[Vector], Array]
    ) -> Array:
        """Ay, if possible without a pass over A: from A times each gradient over its norm."""
        if self.gradient_weights is None:
            return multiply(self.y).astype(current_product.dtype)
        previous_weight, current_weight = (
            weight * (point.grad_norm * self.y_scale)
            for weight, point in zip(self.gradient_weights, self[:2], strict=True)
        )
        return current_product * current_weight - previous_product * previous_weight
