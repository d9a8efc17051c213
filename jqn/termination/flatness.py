"""The variables that f does not respond to at a candidate, and why.

A flat variable is harmless if the loss ignores it. If it is flat because an exponential, a sigmoid
or the like has saturated, the candidate is on a plateau or on its way to infinity.
"""

from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jqn.numerics import vectors
from jqn.numerics.scalars import where
from jqn.numerics.vectors import Vector
from jqn.problem.box import BoxConstraints
from jqn.problem.objective import Objective
from jqn.termination.candidate import Candidate
from jqn.termination.rule import UNDERFLOW_EXPONENT
from jqn.termination.saturation import detect_vanished_term, find_saturation
from jqn.termination.state import TerminationState
from jqn.tracing.rewrites import DESATURATION, may_saturate

# The Newton step determines a variable that it changes by at most this many step tolerances.
_DETERMINED_STEP_FACTOR = 100
# A variable that differs from its start by less than this fraction was never optimized.
_UNMOVED_FRACTION = 1e-3
_SATURATED_BIT, _NO_OUTWARD_SLOPE_BIT = np.uint8(1), np.uint8(2)


class SaturationMasks(NamedTuple):
    """Two subsets of the flat variables, in the memory of one mask."""

    bits: Vector

    @classmethod
    def pack(cls, is_saturated: Vector, lacks_outward_slope: Vector) -> SaturationMasks:
        def pack_block(is_saturated: Array, lacks_outward_slope: Array) -> Array:
            return _SATURATED_BIT * is_saturated | _NO_OUTWARD_SLOPE_BIT * lacks_outward_slope

        return cls(vectors.map_blocks(pack_block, is_saturated, lacks_outward_slope))

    @property
    def is_saturated(self) -> Vector:
        return tuple(block & _SATURATED_BIT != 0 for block in self.bits)

    @property
    def lacks_outward_slope(self) -> Vector:
        """No probe has yet shown a slope that leads them further into saturation."""
        return tuple(block & _NO_OUTWARD_SLOPE_BIT != 0 for block in self.bits)


class Flatness(NamedTuple):
    is_flat: Vector
    masks: SaturationMasks
    is_unoptimized_if_saturated: Vector  # unmoved, out of reach, or beside a vanished term
    has_unmoved_or_vanished: Array  # otherwise the unoptimized ones are only out of reach
    has_flat: Array
    is_value_zero: Array  # beside the total decrease
    may_have_vanished: Array  # f is zero, by saturation or underflow and not at a minimizer
    eval_count: Array


def get_float_info(vector: Vector) -> np.finfo:
    """The range of the narrowest block, after promotion."""
    return np.finfo(
        min((block.dtype for block in vectors.promote(vector)), key=lambda d: d.itemsize)
    )


def analyze_flatness(
    objective: Objective,
    constraints: BoxConstraints | None,
    candidate: Candidate,
    state: TerminationState,
    max_evals: Array,
) -> Flatness:
    point, model, precision = candidate.point, candidate.model, objective.precision
    program, eval_count = objective.function.program, candidate.eval_count
    x, initial_x = vectors.promote(point.x), vectors.promote(state.initial_x)
    tiny, eps = float(get_float_info(x).tiny), precision.arithmetic_eps

    def find_flat(is_free: Array, grad: Array, diagonal: Array, step: Array, z: Array) -> Array:
        max_step = _DETERMINED_STEP_FACTOR * precision.step_tolerance * abs(z)
        is_determined = (diagonal > 0) & (abs(step) <= max_step)
        # The step of a singular model omits variables, whatever their slope.
        is_determined &= ~model.is_singular | (abs(grad) <= diagonal * max_step)
        max_response = (2 * candidate.min_decrease + tiny**0.6).astype(grad.dtype)
        return is_free & ~is_determined & (abs(grad) + diagonal <= max_response)

    is_flat = vectors.map_blocks(
        find_flat,
        candidate.is_free,
        candidate.scaled_grad,
        model.diagonal,
        model.newton_step,
        candidate.scaled_x,
    )
    has_flat = vectors.has_any(is_flat)
    is_unmoved = vectors.map_blocks(
        lambda new, old: abs(new - old) <= _UNMOVED_FRACTION * abs(old), x, initial_x
    )

    def find_out_of_reach(x: Array, initial_x: Array, grad: Array) -> Array:
        """A variable that has lost its initial value to rounding, and has no slope to follow."""
        has_grown = (initial_x != 0) & (eps * abs(x) > _UNMOVED_FRACTION * abs(initial_x))
        return has_grown if program.is_opaque else has_grown & (grad == 0)

    is_out_of_reach = vectors.map_blocks(find_out_of_reach, x, initial_x, point.grad)
    is_value_zero = abs(point.value) <= precision.value_eps**0.5 * candidate.total_decrease
    is_unsettled = model.is_singular | has_flat
    is_unsettled |= vectors.compute_max_norm(objective.dtype, model.newton_step) > _UNMOVED_FRACTION
    # A gradient that has underflowed gives a Newton step of zero.
    is_unsettled |= (point.value != 0) & (abs(point.value) < tiny**UNDERFLOW_EXPONENT)
    has_faded = state.best_grad_norm < tiny**0.5
    is_saturated = tuple(lax.full_like(block, False) for block in is_flat)
    has_vanished_term = lax.full_like(has_flat, False)
    max_count = max_evals - eval_count - 1
    if program.is_opaque:

        def find_moved(is_flat: Array, is_unmoved: Array, grad: Array) -> Array:
            # An exact gradient of zero is that of a loss that is flat by construction.
            has_slope = (grad != 0) | objective.has_difference_gradient
            return is_flat & ~is_unmoved & has_slope & ~is_value_zero

        def find_testable(grad: Array, is_unmoved: Array, z: Array, has_moved: Array) -> Array:
            # A variable that has left zero only by rounding has no size to rescale.
            has_size = (z == 0) | (abs(z) >= eps**0.5)
            return (((grad != 0) | is_unmoved) & has_size) | (has_moved & has_vanished_term)

        grad = candidate.scaled_grad
        has_moved = vectors.map_blocks(find_moved, is_flat, is_unmoved, grad)
        has_vanished_term, count = detect_vanished_term(
            objective, constraints, point, initial_x, has_moved, max_count
        )
        eval_count += count
        # The program cannot be rewritten, so the probes test each variable that could be saturated.
        is_saturated = vectors.map_blocks(
            find_testable, grad, is_unmoved, candidate.scaled_x, has_moved
        )
    elif DESATURATION.applies_to(program):
        max_count = where(has_flat | (is_value_zero & is_unsettled), max_count, 0)
        # An exact fit gets no test for a vanished term, since a network can have unused units.
        is_saturated, has_vanished_term, count = find_saturation(
            objective, constraints, candidate, is_flat, ~is_value_zero, max_count
        )
        eval_count += count
        has_faded |= vectors.has_any(is_saturated)
    is_saturated = is_suspect = vectors.apply_mask(is_flat, is_saturated)
    if program.is_opaque:  # a gradient that has rounded to zero hides saturation there
        is_suspect = vectors.map_blocks(
            lambda saturated, flat, unmoved: saturated | flat & ~unmoved,
            is_saturated,
            is_flat,
            is_unmoved,
        )
    masks = SaturationMasks.pack(is_saturated, is_suspect)
    if may_saturate(program):  # otherwise they are constants
        masks = vectors.materialize(masks)
    has_unmoved = vectors.has_any(vectors.apply_mask(is_unmoved, masks.is_saturated))
    return Flatness(
        is_flat=is_flat,
        masks=masks,
        is_unoptimized_if_saturated=vectors.map_blocks(
            lambda unmoved, out_of_reach: unmoved | out_of_reach | has_vanished_term,
            is_unmoved,
            is_out_of_reach,
        ),
        has_unmoved_or_vanished=has_vanished_term | has_unmoved,
        has_flat=has_flat,
        is_value_zero=is_value_zero,
        may_have_vanished=is_value_zero & has_faded & is_unsettled,
        eval_count=eval_count,
    )
