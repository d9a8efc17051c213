"""The scales that make the method independent of the units of f and of each constraint.

With the scale s of the variables, random signs z and a small δ, the probes are x + δ s z:

    rᵢ = max(mean |Δcᵢ| / δ, |cᵢ| / √k)          κ = mean |s g| + mean |s Δg| / δ

rᵢ is about ‖s ∇cᵢ‖₂, and κ about the curvature of f in the variables x / s. Differences need no
Jacobian, and unlike a gradient they do not vanish where x is a stationary point of f or of cᵢ.
Δ is between two probes, over √2, since from x all steps away from the bounds would add up.
k is the number of variables per row, so the second term is the slope that reaches cᵢ = 0 within s.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqn.constraints.problem import ConstrainedProblem, Iterate
from jqn.numerics import sharding, vectors
from jqn.numerics.scalars import maximum, where
from jqn.numerics.vectors import Vector
from jqn.problem.box import take_step

# The mean of this many probes is within a factor of 3 of its limit for 99% of the rows.
PROBE_COUNT = 8
# δ: far above the rounding error of float32, and short enough to stay in the domain of f.
_PROBE_STEP = 0.01
# Up to this many variables each has its own scale, at least this fraction of the common length.
# In a larger problem, unequal scales would slow down the iterative solves.
_MAX_SCALED_SIZE, _MIN_VARIABLE_FRACTION = 32, 0.1
# The length shrinks by at most this factor at a time, since x can be at the origin.
_MIN_LENGTH_RATIO = 0.1
# The scales are estimated again once x / s has moved this far, in the root mean square.
_MAX_DISPLACEMENT = 0.5


class Scales(NamedTuple):
    origin: Array  # x, flattened
    length: Array  # the root mean square of x; zero before the first estimate
    variables: Array  # s
    curvature: Array  # κ
    rows: Array  # r

    def measure_displacement(self, x: Array) -> Array:
        return compute_root_mean_square((x - self.origin) / self.variables)

    def is_outdated(self, x: Array) -> Array:
        return (self.length == 0) | (self.measure_displacement(x) > _MAX_DISPLACEMENT)

    def has_grown(self, x: Array, factor: float) -> Array:
        return (self.length > 0) & (compute_root_mean_square(x) > factor * self.length)


def init_scales(x: Array, values: Array) -> Scales:
    zero = jnp.zeros((), x.dtype)
    return Scales(
        origin=x,
        length=zero,
        variables=jnp.ones_like(x),
        curvature=zero + 1,
        rows=jnp.ones_like(values),
    )


def estimate_scales(
    problem: ConstrainedProblem, iterate: Iterate, previous: Scales, probe_count: Array
) -> Scales:
    """The scales at `iterate`, from `probe_count` evaluations within the bounds."""
    point = iterate.point
    x, grad = problem.flatten(point.x), problem.flatten(point.loss_grad)
    length = maximum(compute_root_mean_square(x), _MIN_LENGTH_RATIO * previous.length)
    length = _replace_invalid(length, 1)
    variables = jnp.full_like(x, length)
    if len(x) <= _MAX_SCALED_SIZE:
        variables = maximum(abs(x), _MIN_VARIABLE_FRACTION * variables)

    def add_probe(index: Array, carry: tuple) -> tuple:
        totals, last = carry
        (signs,) = vectors.make_pseudorandom((x,), index)
        probe = _take_inward_step(problem, point.x, _PROBE_STEP * variables * signs)
        scaled_grad = variables * problem.flatten(problem.objective(probe).grad)
        values = problem.evaluate_constraints(probe)
        changes = abs(scaled_grad - last[0]).mean(), abs(values - last[1])
        weight = (index > 0).astype(x.dtype) / (_PROBE_STEP * 2**0.5 * (PROBE_COUNT - 1))
        totals = tuple(
            t + weight * _replace_invalid(c, 0) for t, c in zip(totals, changes, strict=True)
        )
        return totals, (scaled_grad, values)

    totals = abs(variables * grad).mean(), jnp.zeros_like(iterate.values)
    start = sharding.mark_varying((totals, (grad, iterate.values)))
    (curvature, rows), _ = lax.fori_loop(0 * probe_count, probe_count, add_probe, start)
    variables_per_row = max(1, len(x) / len(rows))
    rows = maximum(rows, _replace_invalid(abs(iterate.values) / variables_per_row**0.5, 0))
    return Scales(
        origin=x,
        length=length,
        variables=variables,
        curvature=_replace_invalid(curvature, previous.curvature),
        rows=_replace_invalid(rows, previous.rows),
    )


def _take_inward_step(problem: ConstrainedProblem, x: Vector, step: Array) -> Vector:
    """x + step, with the opposite sign in each component that a bound obstructs more that way."""
    steps = (vectors.unflatten(sign * step, vectors.promote(x)) for sign in (1, -1))
    forward, backward = (take_step(x, s, problem.box) for s in steps)
    if problem.box is None:
        return forward
    # The factor keeps rounding error from choosing between two unobstructed steps.
    return vectors.map_blocks(
        lambda a, b, x: where(abs(b - x) > 2 * abs(a - x), b, a), forward, backward, x
    )


def compute_root_mean_square(array: Array) -> Array:
    largest = _replace_invalid(abs(array).max(), 1)  # so that no square overflows
    return largest * lax.sqrt(((array / largest) ** 2).mean())


def _replace_invalid(array: Array, default: Array | float) -> Array:
    return where((array > 0) & lax.is_finite(array), array, default)
