"""Crossing a curved valley whose slope is hidden by rounding error.

A step that stays in a narrow valley is so short that, in float32, it gains less than the noise of
the cost. The undamped step goes far ahead but leaves the valley, and damped steps from there return
to its floor. They are taken on trial, as in the watchdog technique (Chamberlain and others, 1982).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqn.gauss_newton import factorizations
from jqn.gauss_newton.jacobian import Jacobian
from jqn.numerics import linalg, sharding, vectors
from jqn.numerics.scalars import minimum, where
from jqn.numerics.vectors import Vector
from jqn.problem.box import BoxConstraints, take_step
from jqn.problem.objective import Objective
from jqn.problem.point import Point

# Enough for one step along the valley and the quadratic convergence back to its floor.
_STEP_COUNT = 6


class LookAhead(NamedTuple):
    z: Array  # to the lowest point, in the scaled variables
    change: Array  # of the cost; zero if no point was lower


def look_ahead(
    objective: Objective,
    constraints: BoxConstraints | None,
    point: Point,
    units: Vector,
    is_free: Array,
    damping: Array,
    max_norm: Array,
) -> LookAhead:
    """No step is longer than `max_norm`: rounding error sets its part along a null direction."""
    dtype, eps = objective.dtype, objective.precision.arithmetic_eps
    zeros, flat_units = jnp.zeros_like(is_free, dtype), vectors.flatten(units, dtype)

    def run_step(index: Array, carry: tuple[Vector, LookAhead]) -> tuple[Vector, LookAhead]:
        x, best = carry
        value, grad, _ = objective(x)
        z = vectors.flatten(vectors.subtract(x, point.x), dtype) / flat_units
        best = vectors.select(
            value - point.value < best.change, LookAhead(z, value - point.value), best
        )
        factor = factorizations.factorize_gram(
            Jacobian(objective, x, units).compute_gram, zeros, eps
        )
        inverse = factorizations.invert_damped(factor, where(index > 0, damping, 0), is_free)
        scaled_grad = where(is_free, flat_units * vectors.flatten(grad, dtype), 0)
        step = -linalg.vecmat(linalg.matvec(inverse, scaled_grad), inverse)
        step *= flat_units * minimum(max_norm * lax.rsqrt((step * step).sum()), 1)
        step = where(lax.is_finite(step.sum()), step, 0)
        return take_step(x, vectors.unflatten(step, units), constraints), best

    start = point.x, LookAhead(z=zeros, change=jnp.zeros_like(point.value))
    return lax.fori_loop(
        0, _STEP_COUNT, run_step, sharding.mark_varying(sharding.attach_mesh(start))
    )[1]
