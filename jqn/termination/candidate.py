"""A convergence candidate with its quadratic model and the scales that it is judged by.

With D the Hessian's diagonal, the energy vᵀDv is the change of f over a displacement v. Energies
convert a relative error in x into a change of f, whatever the units of either.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.line_search.setup import LineSearchSetup
from jqn.numerics import vectors
from jqn.numerics.precision import VALUE_ERROR_ULPS
from jqn.numerics.scalars import maximum, where
from jqn.numerics.vectors import Vector
from jqn.problem.box import Box, BoxConstraints
from jqn.problem.objective import Objective
from jqn.problem.point import Point
from jqn.termination import dense_model, iterative_model
from jqn.termination.quadratic_model import QuadraticModel
from jqn.termination.rule import TerminationRule
from jqn.termination.scaled_hessian import Differences, choose_differences, make_scaled_hessian
from jqn.termination.state import TerminationState
from jqn.termination.thresholds import FAR_STEP, NEGLIGIBLE_FRACTION

# A variable and its slope are rounding error up to this many ulps of x and of f.
_ZERO_ULPS = 16


class Candidate(NamedTuple):
    point: Point
    is_free: Vector  # not frozen, and not held by a bound or by an L1 penalty
    free_count: Array
    scale: Vector  # of each variable: the model works in x / scale
    scaled_x: Vector
    scaled_grad: Vector
    model: QuadraticModel
    size_energy: Array  # of x
    scale_energy: Array  # of `scale`
    total_decrease: Array  # of f, since the start
    noise: Array  # to expect in f, from rounding
    differences: Differences | None  # None for exact products
    min_decrease: Array  # that refutes the candidate
    eval_count: Array  # of the solve, with those that the model took


def analyze_candidate(
    objective: Objective,
    constraints: BoxConstraints | None,
    rule: TerminationRule,
    point: Point,
    setup: LineSearchSetup,
    state: TerminationState,
    eval_count: Array,
) -> Candidate:
    dtype, precision, record = objective.dtype, objective.precision, state.verification
    is_free = _find_free_variables(point, constraints)
    if objective.is_frozen is not None:
        is_free = vectors.map_blocks(lambda a, b: a & ~b, is_free, objective.is_frozen)
    scale = _compute_scale(objective, point, setup, state)

    def scale_gradient(dependency: Any) -> Vector:
        """A separate product for each user, so that none is stored."""
        return vectors.multiply(vectors.recompute_from(point.grad, dependency), scale)

    differences = choose_differences(objective, point, setup, state, scale)
    hessian = make_scaled_hessian(objective, constraints, point, scale, is_free, differences)
    # One evaluation is held in reserve for the search that may follow.
    max_products = rule.max_evals - eval_count - 1 if hessian.uses_differences else None
    if rule.is_verification_exact:
        grad = vectors.multiply(point.grad, scale)
        model = dense_model.build_dense_model(hessian, grad, dtype, max_products)
    else:
        max_gain = FAR_STEP * point.sensitivity
        may_be_valley = precision.is_narrow and max_gain > NEGLIGIBLE_FRACTION * abs(point.value)
        budget = iterative_model.choose_product_budget(
            hessian, objective.layout.size, eval_count, record, may_be_valley
        )
        model = iterative_model.build_iterative_model(
            hessian, scale_gradient, dtype, budget, max_products
        )
        grad = scale_gradient(model.weak_slope)

    x = vectors.promote(vectors.delay(point.x, model.weak_slope))
    z = vectors.map_blocks(lax.div, x, scale)
    energies = vectors.multiply(model.diagonal, vectors.multiply(z, z))
    size_energy, scale_energy, free_count = vectors.reduce(
        dtype, [energies, model.diagonal, vectors.cast(is_free, like=z)]
    )
    # The rounding of f itself, of residuals that are differences of large terms, and of x.
    value = abs(point.value)
    noise = VALUE_ERROR_ULPS * precision.value_eps * value
    noise += precision.arithmetic_eps * lax.sqrt(value) * lax.sqrt(size_energy)
    noise += (2 * precision.max_eps) ** 2 * size_energy
    return Candidate(
        point=point,
        is_free=is_free,
        free_count=free_count,
        scale=scale,
        scaled_x=z,
        scaled_grad=grad,
        model=model,
        size_energy=size_energy,
        scale_energy=scale_energy,
        total_decrease=state.initial_value - point.value,
        noise=noise,
        differences=differences,
        min_decrease=2 * noise + precision.step_tolerance**2 * size_energy,
        eval_count=eval_count + model.product_count if hessian.uses_differences else eval_count,
    )


def _find_free_variables(point: Point, constraints: BoxConstraints | None) -> Vector:
    """A variable on a bound is free if the loss does not press it against that bound."""
    if constraints is None:
        return tuple(lax.full_like(block, True, bool) for block in point.x)

    def find_in_block(box: Box, x: Array, grad: Array, loss_grad: Array) -> Array:
        is_free = ~box.is_active(x) | (grad != 0) | (loss_grad == 0)
        return is_free if box.l1 is None else is_free & ~((box.l1 > 0) & (x == 0) & (grad == 0))

    blocks = constraints.boxes, point.x, point.grad, point.loss_grad
    return tuple(map(find_in_block, *blocks, strict=True))


def _compute_scale(
    objective: Objective, point: Point, setup: LineSearchSetup, state: TerminationState
) -> Vector:
    """|x|, or near zero the size for which the method's next step would be negligible."""
    precision, eps = objective.precision, objective.precision.arithmetic_eps
    step_size = where(setup.model_step_size < np.inf, setup.model_step_size, 0)

    max_slope = _ZERO_ULPS * eps * abs(point.value)
    max_change = maximum(abs(point.value), abs(state.initial_value)) / eps**0.5

    def compute_block(x: Array, initial_x: Array, grad: Array, direction: Array) -> Array:
        fallback = maximum(abs(initial_x), point.x_norm.astype(x.dtype))
        fallback = where(fallback > 0, fallback, 1)
        uncertainty = vectors.scale_block(
            step_size / precision.step_tolerance, abs(direction).astype(x.dtype)
        )
        scale = maximum(abs(x), jnp.fmin(uncertainty, fallback))
        # A variable that has barely left zero must not lose its curvature, about (g·scale)² / f,
        # to underflow.
        may_underflow = (grad != 0) & (abs(grad) * scale < float(np.finfo(x.dtype).tiny) ** 0.4)
        # One that still has a slope may just have a far smaller unit than the others.
        own_size = where((initial_x != 0) & (grad != 0), abs(initial_x), fallback)
        min_scale = where(may_underflow, eps**0.5 * fallback, eps**2 * own_size)
        # Rounding error in the gradient moves a variable that the loss ignores this far from zero.
        is_zero = (initial_x == 0) & (abs(x) <= _ZERO_ULPS * eps * point.x_norm.astype(x.dtype))
        is_zero &= abs(grad) * fallback <= max_slope.astype(x.dtype)
        scale = where((scale > min_scale) & ~is_zero, scale, fallback)
        # A factor that has shrunk by many orders would overflow in the scale of the others.
        max_scale = maximum(abs(x), max_change.astype(x.dtype) / abs(grad))
        return where((scale > max_scale) & (x != 0), max_scale, scale)

    promoted = vectors.promote(point.x), vectors.promote(state.initial_x)
    return vectors.map_blocks(compute_block, *promoted, point.grad, setup.direction)
