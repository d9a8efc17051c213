"""The local quadratic model that verification judges a candidate by.

It works in scaled variables z = x / scale, where the Hessian and the gradient both have the units
of f, and D is the Hessian's diagonal. A small problem gets it from `dense_model`, and a large one
from `iterative_model`.
"""

from typing import NamedTuple

import jax
from jax import Array, lax

from jqn.numerics import vectors
from jqn.numerics.scalars import invert_norm, minimum, where
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Objective
from jqn.second_order.dense import Factorization
from jqn.termination.scaled_hessian import should_use_differences

# The Hessian is formed up to the first size whatever the loss costs, and up to the second if the
# products touch at most so many array elements. A product by differences costs an evaluation.
_DENSE_SIZE, _CHEAP_DENSE_SIZE, CHEAP_WORK = 16, 64, 4 * 10**6
_DIFFERENCES_DENSE_SIZE = 10


class QuadraticModel(NamedTuple):
    """All vectors are in scaled variables."""

    diagonal: Vector
    newton_step: Vector  # over the directions with positive curvature
    predicted_decrease: Array  # by that step
    # Of the directions without positive curvature, the one along which f may decrease most; or
    # else one of little curvature. Its ∞-norm is 1, and its slope is not positive.
    weak_direction: Vector
    weak_slope: Array
    weak_curvature: Array
    is_singular: Array  # there is a direction without positive curvature
    min_curvature: Array  # of those with positive curvature, relative to the diagonal
    factorization: Factorization | None  # if the Hessian was formed
    product_count: Array
    is_complete: Array  # `max_evals` left room for it


def has_dense_model(objective: Objective) -> bool:
    size = objective.layout.size
    if objective.layout.may_be_sharded:
        return False
    if objective.hessian_product is not None or should_use_differences(objective):
        return size <= _DIFFERENCES_DENSE_SIZE
    return size <= _DENSE_SIZE or (
        size <= _CHEAP_DENSE_SIZE and size * objective.work <= CHEAP_WORK
    )


class WeakDirection(NamedTuple):
    vector: Vector
    factor: Array  # that normalized it
    slope: Array
    curvature: Array


def normalize_weak_direction(vector: Vector, curvature: Array, grad: Vector) -> WeakDirection:
    slope, norm = vectors.reduce(curvature.dtype, [vectors.multiply(vector, grad)], [vector])
    factor = where(slope > 0, -invert_norm(norm), invert_norm(norm))
    weak = WeakDirection(
        vector=vectors.scale(factor, vector),
        factor=factor,
        slope=factor * slope,
        curvature=factor * curvature * factor,
    )
    is_finite = lax.is_finite(weak.slope + weak.curvature)
    return jax.tree.map(lambda array: where(is_finite, array, 0), weak)


def compute_gain(weak: WeakDirection) -> Array:
    """The decrease that the model predicts over a unit distance, without positive curvature."""
    return -weak.slope - 0.5 * minimum(weak.curvature, 0)
