"""The variables whose gradient is small only because exp, tanh or one of their kin has saturated.

The desaturated gradient g̃ is the gradient with the operands of those functions clipped. A variable
is saturated if its component of g̃ is far larger than that of g.

Saturation alone can be a true minimum on a boundary, as of a variance exp(θ) at zero. But if a
whole term a·φ(θ) has vanished, as a peak outside the data has, the point is no minimum: a can
change its sign at no cost, and the term then lowers f as it returns. The difference is that the g̃
of one saturated variable, θ, depends on another, a.

A small weight that a penalty holds is no saturated variable, even if all of its data are. Its
curvature is then the same with and without saturation.
"""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import vectors
from jqn.numerics.scalars import minimum, where
from jqn.numerics.vectors import Vector
from jqn.problem.box import BoxConstraints, take_step
from jqn.problem.objective import Objective
from jqn.problem.point import Point
from jqn.termination.candidate import Candidate

# A variable is saturated if its gradient grows by this factor once saturation is removed.
_SATURATION_FACTOR = 4
# The g̃ of a variable depends on others if it changes by half this fraction when they grow by this
# fraction of ‖x‖. An amplitude can be a difference of variables, so their own size is no guide.
_GROWTH_FRACTION = 1 / 16
# The saturated variables are split at random so many times, and each part grows in turn.
SPLIT_COUNT = 3
# From this seed on, those splits separate any two of the first eight variables.
FIRST_SPLIT_SEED = 3830
# In a program that cannot be rewritten, at most so many variables are shifted, one at a time.
_MAX_SHIFT_COUNT = 12
# A penalty gives the estimated diagonal, to within this factor, over both of these scaled steps,
_DIAGONAL_FACTOR, _LONG_PENALTY_STEP, _SHORT_PENALTY_STEP = 8, 16, 2
# and the same curvature over both, to within this fraction.
_MAX_NONLINEARITY = 0.2


class _Stage(enum.IntEnum):
    AT_X = 0
    LONG_PENALTY_STEP = 1
    SHORT_PENALTY_STEP = 2  # only if the long one has matched
    FIRST_SPLIT = 3  # each split has two stages


class Saturation(NamedTuple):
    is_saturated: Vector
    has_vanished_term: Array
    eval_count: Array


class _Carry(NamedTuple):
    is_due: Array
    stage: Array
    first_grad: Vector  # g̃ at x
    tested_count: Array  # of the variables that are flat and saturated
    ratio_sum: Array  # of the curvatures over the diagonal, in the last stage
    saturation: Saturation


def find_saturation(
    objective: Objective,
    constraints: BoxConstraints | None,
    candidate: Candidate,
    is_flat: Vector,
    tests_vanished_term: Array,
    max_eval_count: Array,
) -> Saturation:
    """Evaluates g̃ at x, then for a penalty, and then for a vanished term."""
    point = candidate.point

    def scale_outward(dependency: Any) -> Vector:
        """Computed for each user, so that it is not stored."""
        blocks = vectors.recompute_from((point.x, candidate.scale), dependency)
        return vectors.map_blocks(lambda x, size: jnp.where(x < 0, -size, size), *blocks)

    def evaluate_gradient(carry: _Carry) -> _Carry:
        stage, first_grad, (is_saturated, _, count) = (
            carry.stage,
            carry.first_grad,
            carry.saturation,
        )
        x, plain_grad = vectors.recompute_from((point.x, point.loss_grad or point.grad), count)
        is_first, is_long = stage == _Stage.AT_X.value, stage == _Stage.LONG_PENALTY_STEP.value
        split_index = stage - _Stage.FIRST_SPLIT.value
        t = where(is_long, lax.full_like(point.value, _LONG_PENALTY_STEP), _SHORT_PENALTY_STEP)
        is_tested = vectors.apply_mask(is_saturated, is_flat)
        sizes = vectors.apply_mask(is_tested, vectors.promote(x))
        random = vectors.make_pseudorandom(sizes, FIRST_SPLIT_SEED + (split_index >> 1))
        is_moved = tuple((block > 0) ^ (split_index & 1 == 1) for block in random)
        signs = vectors.apply_mask(is_moved, tuple(map(lax.sign, sizes)))
        step = vectors.select(
            split_index < 0,
            vectors.scale(t, vectors.apply_mask(is_tested, scale_outward(count))),
            vectors.scale(_GROWTH_FRACTION * point.x_norm, signs),
        )
        grad = objective.evaluate_desaturated(take_step(x, step, constraints)).grad
        has_grown = vectors.map_blocks(_has_grown, candidate.is_free, grad, plain_grad)
        is_saturated = vectors.select(is_first, has_grown, is_saturated)

        def compute_ratio(new: Array, old: Array, outward: Array, diagonal: Array) -> Array:
            """Of the curvature to the diagonal. It is NaN if they do not match, and 1 at x."""
            ratio = (new - old) * outward / (t.astype(new.dtype) * diagonal)
            is_match = (ratio > 1 / _DIAGONAL_FACTOR) & (ratio < _DIAGONAL_FACTOR)
            return jnp.where(is_first, 1, where(is_match, ratio, np.nan))

        diagonal = vectors.recompute_from(candidate.model.diagonal, count)
        ratios = vectors.map_blocks(compute_ratio, grad, first_grad, scale_outward(grad), diagonal)
        # Norms in relative units, since one component can be near zero and so change by any factor.
        changes = vectors.multiply(sizes, vectors.subtract(grad, first_grad))
        ratio_sum, norm, change = vectors.reduce(
            objective.dtype,
            [vectors.apply_mask(is_flat, vectors.apply_mask(is_saturated, ratios))],
            [
                vectors.multiply(sizes, first_grad),
                vectors.apply_mask(tuple(~block for block in is_moved), changes),
            ],
        )
        # One sum serves both purposes, since each stores a vector.
        tested_count = where(is_first, ratio_sum, carry.tested_count)
        is_penalized = abs(ratio_sum - carry.ratio_sum) < _MAX_NONLINEARITY * ratio_sum
        is_penalized &= stage == _Stage.SHORT_PENALTY_STEP.value
        is_saturated = vectors.map_blocks(
            lambda saturated, flat: saturated & ~(flat & is_penalized), is_saturated, is_flat
        )
        is_dependent = (split_index >= 0) & (change > _GROWTH_FRACTION / 2 * norm)
        stage += 1 + (is_long & jnp.isnan(ratio_sum)).astype(stage.dtype)
        is_split_due = tests_vanished_term & (tested_count > 1)
        is_split_due &= split_index + 1 < 2 * SPLIT_COUNT
        is_due = where(stage < _Stage.FIRST_SPLIT.value, tested_count > 0, is_split_due)
        return _Carry(
            is_due=is_due & ~is_dependent & ~is_penalized & (count + 1 < max_eval_count),
            stage=stage,
            first_grad=vectors.select(is_first, grad, first_grad),
            tested_count=tested_count,
            ratio_sum=ratio_sum,
            saturation=Saturation(is_saturated, is_dependent, count + 1),
        )

    # XLA would allocate constants before the model.
    none = tuple(block & ~vectors.make_true_after(max_eval_count) for block in is_flat)
    zero = lax.full_like(max_eval_count, 0)
    start = _Carry(
        is_due=max_eval_count > 0,
        stage=zero,
        first_grad=vectors.delay(point.grad, max_eval_count),
        tested_count=lax.full_like(point.value, 0),
        ratio_sum=lax.full_like(point.value, 0),
        saturation=Saturation(none, zero > 0, zero),
    )
    start = objective.mark_varying(start)
    return lax.while_loop(lambda carry: carry.is_due, evaluate_gradient, start).saturation


def detect_vanished_term(
    objective: Objective,
    constraints: BoxConstraints | None,
    point: Point,
    initial_x: Vector,
    is_tested: Vector,
    max_eval_count: Array,
) -> tuple[Array, Array]:
    """The test for a program that cannot be rewritten, and its evaluation count.

    The tested variables have moved, so f once depended on each. If f now ignores a long shift of
    one, back past its initial value, then that is the amplitude of a vanished term.
    """
    mask = vectors.flatten(is_tested, np.dtype(bool))
    ranks, tested_count = mask * mask.cumsum(dtype=np.int32), mask.sum(dtype=np.int32)
    max_eval_count = minimum(max_eval_count, minimum(tested_count, _MAX_SHIFT_COUNT))
    back = vectors.subtract(vectors.promote(initial_x), vectors.promote(point.x))
    shifts = vectors.add_scaled(back, point.x_norm, tuple(map(lax.sign, back)))
    max_change = objective.precision.value_eps**0.5 * abs(point.value)

    def shift_variable(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        count = carry[1] + 1
        step = vectors.apply_mask(vectors.unflatten(ranks == count, is_tested), shifts)
        value = objective.evaluate_without_aux(take_step(point.x, step, constraints)).value
        return abs(value - point.value) <= max_change, count

    return lax.while_loop(
        lambda carry: ~carry[0] & (carry[1] < max_eval_count) & (tested_count > 1),
        shift_variable,
        objective.mark_varying((jnp.array(False), jnp.zeros((), np.int32))),
    )


def _has_grown(is_free: Array, new: Array, old: Array) -> Array:
    return is_free & (abs(new) > _SATURATION_FACTOR * abs(old))
