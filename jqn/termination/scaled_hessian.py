"""Products with the Hessian in the scaled variables z = x / scale, by autodiff or differences."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.line_search.setup import LineSearchSetup
from jqn.numerics import vectors
from jqn.numerics.scalars import clip
from jqn.numerics.vectors import Operator, Vector
from jqn.problem.box import BoxConstraints
from jqn.problem.objective import Objective
from jqn.problem.point import Point
from jqn.second_order import products
from jqn.termination.state import TerminationState

# The relative step of a difference product is this many times the method's last relative step,
_DIFFERENCE_STEP_FACTOR = 100
# from eps to this power, where rounding error takes over, to the step where truncation error does.
_MIN_DIFFERENCE_STEP_EXPONENT, _MAX_DIFFERENCE_STEP = 0.4, 0.03
# Differences resolve a relative curvature of this many ulps.
_DIFFERENCE_CURVATURE_ULPS = 16
# With exact products, rounding error hides a relative curvature below this many times eps².
_MIN_CURVATURE_FACTOR = 8


class Differences(NamedTuple):
    """How a product is taken by differences of gradients."""

    step: Array  # relative to `sizes`
    min_step: Array  # that rounding error and noise allow
    sizes: Vector
    is_central: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaledHessian:
    multiply: Operator
    is_free: Vector  # the other variables have zero rows and columns
    error: Array | float  # relative, of one product
    min_curvature: Array | float
    uses_differences: bool
    work: int
    has_matrix_products: bool


def should_use_differences(objective: Objective) -> bool:
    """Autodiff products take several times as long to compile as the gradient."""
    return objective.function.program.is_long or not products.has_reliable_hessian(objective)


def choose_differences(
    objective: Objective,
    point: Point,
    setup: LineSearchSetup,
    state: TerminationState,
    scale: Vector,
) -> Differences | None:
    """Forward differences, or None for exact products."""
    if not should_use_differences(objective):
        return None
    # Noise beyond rounding would pass for curvature, unless the step is about its square root.
    relative_noise = state.noise / (abs(point.value) + abs(state.initial_value - point.value))
    min_step = jnp.fmax(
        lax.sqrt(relative_noise), objective.precision.max_eps**_MIN_DIFFERENCE_STEP_EXPONENT
    )
    step = _DIFFERENCE_STEP_FACTOR * jnp.nan_to_num(setup.model_step_size / setup.unit_step_size)
    return Differences(
        step=clip(step, min_step, _MAX_DIFFERENCE_STEP),
        min_step=jnp.minimum(min_step, _MAX_DIFFERENCE_STEP),
        sizes=scale,
        is_central=False,
    )


def make_scaled_hessian(
    objective: Objective,
    constraints: BoxConstraints | None,
    point: Point,
    scale: Vector,
    is_free: Vector,
    differences: Differences | None,
) -> ScaledHessian:
    eps = objective.precision.arithmetic_eps
    error: Array | float = eps
    product: Operator | None  # None if each product linearizes the gradient again
    if differences is None:
        is_stored = not products.should_rematerialize(objective, point.x)
        product = products.make_hessian_product(objective, point.x) if is_stored else None
        min_curvature = _MIN_CURVATURE_FACTOR * eps * eps
    else:
        product = products.make_difference_product(
            objective, point, differences.sizes, differences.step, constraints
        )
        product = _average_both_sides(product, objective) if differences.is_central else product
        error, min_curvature = differences.step / 16, _DIFFERENCE_CURVATURE_ULPS * eps

    def restrict(vector: Vector) -> Vector:
        scaled = vectors.multiply(scale, vector)
        return scaled if constraints is None else vectors.apply_mask(is_free, scaled)

    def multiply(z: Vector) -> Vector:
        if product is not None:
            return restrict(product(restrict(z)))
        x = vectors.recompute_from(point.x, z)
        return restrict(products.make_hessian_product(objective, x)(restrict(z)))

    return ScaledHessian(
        multiply=jax.jit(multiply, inline=True),  # one trace serves all call sites
        is_free=is_free,
        error=error,
        min_curvature=min_curvature,
        uses_differences=differences is not None,
        work=objective.work,
        has_matrix_products="dot_general" in objective.function.program.primitives,
    )


def _average_both_sides(one_sided: Operator, objective: Objective) -> Operator:
    """A central difference, as a loop with one call site of the loss."""

    def multiply(v: Vector) -> Vector:
        def multiply_side(sign: Array) -> Vector:
            return vectors.scale(sign, one_sided(vectors.scale(sign, v)))

        sides = lax.map(multiply_side, jnp.array([1, -1], objective.dtype))
        return tuple(block.mean(0) for block in sides)

    return multiply
