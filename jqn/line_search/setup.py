"""From a search direction to a line search: the scales along it, and the initial step size."""

import enum
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jqn.numerics import vectors
from jqn.numerics.precision import MachinePrecision
from jqn.numerics.scalars import clip, invert_norm, maximum, minimum, where
from jqn.numerics.vectors import Vector
from jqn.problem.box import Box, BoxConstraints
from jqn.problem.objective import Objective
from jqn.problem.point import Point
from jqn.second_order.products import make_hessian_product

# With no curvature information, the first trial changes x by this fraction of its norm.
_STEEPEST_DESCENT_FRACTION = 0.1
# The first search of a solve starts at up to this fraction, but not past where a parabola reaches
# f = 0, since few losses go lower. That keeps a fit that starts near its minimum in its basin.
_FIRST_SEARCH_FRACTION = 0.5
# Inside a finite box it starts across the box, up to this multiple of the norm of x. Much
# farther, and it lands on plateaus such as that of a vanishing length scale.
_FIRST_BOXED_SEARCH_FRACTION = 3


class SearchKind(enum.IntEnum):
    """Where a direction comes from. The values are part of the stored format."""

    PROPOSED = 0  # the method's own
    STEEPEST_DESCENT = 1  # the method has no curvature information
    NEWTON = 2  # from verification
    SINGLE_TRIAL = 3  # a point that verification found lower; at t = 0, an evaluation of x itself
    LAST_STEP = 4  # a single trial at the Newton step from a verified minimum
    LAST_STEP_AT_FLOOR = 5  # the same, if that minimum is at the noise floor


class SearchDirection(NamedTuple):
    """What a method proposes."""

    vector: Vector  # of moderate norm, so that no product with it overflows
    step_size: Array  # the t of the method's full step; zero if it has none
    is_steepest_descent: Array | bool = False  # the method has no curvature information
    max_decrease: Array | None = None  # if positive, a limit on −t φ'(0) at the first trial


class LineSearchSetup(NamedTuple):
    """The next line search. It is part of the state between two iterations."""

    direction: Vector
    direction_norm: Array  # ‖d‖∞
    slope: Array  # φ'(0)
    initial_step_size: Array
    model_step_size: Array  # the method's full step, or zero
    unit_step_size: Array  # changes x by its own size, in norm or in the components that matter
    kind: Array

    @property
    def nominal_step_size(self) -> Array:
        return maximum(self.initial_step_size, self.model_step_size)

    @property
    def is_single_trial(self) -> Array:
        return self.kind >= SearchKind.SINGLE_TRIAL.value

    @property
    def is_last_step(self) -> Array:
        return self.kind >= SearchKind.LAST_STEP.value

    def is_kind(self, kind: SearchKind) -> Array:
        return self.kind == kind.value


def prepare_line_search(
    point: Point,
    direction: SearchDirection,
    precision: MachinePrecision,
    *,
    max_x_norm: Array,
    is_first_search: Array,
    constraints: BoxConstraints | None = None,
) -> LineSearchSetup:
    """`max_x_norm` is the largest norm that x has had."""
    vector = direction.vector
    if constraints is not None:
        vector = constraints.map_blocks(Box.restrict_direction, point.x, point.grad, vector)
    slope, direction_norm = vectors.reduce(
        point.value.dtype,
        sums=[vectors.multiply(point.grad, vectors.cast(vector, like=point.grad))],
        max_norms=[vector],
    )
    # An x that converges to zero has no size of its own, and takes one from where it came from.
    max_x_norm = where(max_x_norm > 0, max_x_norm, 1)
    padding = maximum(precision.min_eps**0.5 * max_x_norm - point.x_norm, 0)
    x_size = where(point.x_norm > 0, point.x_norm + padding, max_x_norm)
    inverse_norm, inverse_slope = invert_norm(direction_norm), -1 / slope

    parabola_length = 2 * point.value * inverse_slope * direction_norm
    min_length = _STEEPEST_DESCENT_FRACTION * x_size
    length = clip(parabola_length, min_length, _FIRST_SEARCH_FRACTION * x_size)
    if constraints is not None:
        width = constraints.max_width.astype(x_size.dtype)
        across = minimum(_FIRST_BOXED_SEARCH_FRACTION * x_size, width)
        length = where(width < np.inf, across, length)
    default_step_size = where(is_first_search, length, min_length) * inverse_norm

    is_steepest_descent = lax.full_like(is_first_search, False) | direction.is_steepest_descent
    step_size = model_step_size = where(is_steepest_descent, 0, direction.step_size)
    if direction.max_decrease is not None:
        limited = minimum(step_size, direction.max_decrease * inverse_slope)
        step_size = where(direction.max_decrease > 0, limited, step_size)
    step_size = where(step_size > 0, step_size, default_step_size)
    weighted_size = where(slope != 0, point.sensitivity * abs(inverse_slope), np.inf)
    weighted_size = minimum(point.x_norm * inverse_norm, weighted_size)
    return LineSearchSetup(
        direction=vector,
        direction_norm=direction_norm,
        slope=slope,
        initial_step_size=where(slope < 0, step_size, 0),
        model_step_size=model_step_size,
        unit_step_size=weighted_size + padding * inverse_norm,
        kind=is_steepest_descent.astype(np.int32),
    )


def prepare_single_trial(step: Vector, step_size: Array) -> LineSearchSetup:
    """One evaluation at x + `step_size` · `step`, which is accepted unless f is higher."""
    zero, one = lax.full_like(step_size, 0), lax.full_like(step_size, 1)
    return LineSearchSetup(
        direction=step,
        direction_norm=one,
        slope=zero,
        initial_step_size=step_size,
        model_step_size=zero,
        unit_step_size=one,
        kind=lax.full_like(step_size, SearchKind.SINGLE_TRIAL.value, np.int32),
    )


def start_at_exact_step(setup: LineSearchSetup, objective: Objective, x: Vector) -> LineSearchSetup:
    """`setup`, starting at −gᵀd / dᵀ∇²f d if that is positive."""
    d = vectors.cast(setup.direction, like=vectors.promote(x))
    curvature = vectors.dot(objective.dtype, d, make_hessian_product(objective, x)(d))
    step_size = -setup.slope / curvature
    is_valid = (step_size > 0) & (step_size < np.inf)
    return setup._replace(initial_step_size=where(is_valid, step_size, setup.initial_step_size))
