"""Telling the null space of H from a curvature that the error of its products hides.

A product along the free shift of a softmax has an error of eps, or more by differences, and
uncentered data has a λ down to eps². A solve takes both directions for null. But along a flat
direction v the gradient stays orthogonal to v, however far x moves. Along a curvature λ, the cosine
between v and the change of the gradient is at least √λ, so that resolves λ down to eps².

Further solves remove the part of v in the range of H. Their right-hand sides are secants of the
gradient, so v converges to the null space of the loss, and not to that of an inexact H. `accuracy`
has the notation.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.implicit_diff.linear_system import HessianSystem
from jqn.implicit_diff.refinement import compute_norms, invert_diagonal, make_unsolved
from jqn.numerics import sharding, vectors
from jqn.numerics.scalars import invert_norm, where
from jqn.numerics.vectors import Operator, Vector
from jqn.problem.box import Box
from jqn.second_order.accuracy import ROUNDING_ULPS, LinearSolution

# A cosine is that of a curvature once this many projections have failed to halve it. Each one
# changes the rounding errors, so a cosine that consists of those soon passes the test.
_MAX_STALL_COUNT = 6
# Rounding can give a larger cosine in float32, but so does a feature at 1e6 ± 1.
_MAX_FLAT_COSINE = 2 * float(np.finfo(np.float32).eps)
# One direction can be nearly orthogonal to a curvature by chance.
_RANDOM_DIRECTION_COUNT = 3
# Between successive distances along v. A power of two would repeat the rounding errors.
_DISTANCE_RATIO = 15


class _SearchState(NamedTuple):
    solution: LinearSolution[Vector]  # of the first solve
    direction: Vector  # v
    right_hand_side: Vector  # of the next solve
    min_cosine: Array
    solve_count: Array
    direction_count: Array
    stall_count: Array
    has_hidden_curvature: Array
    is_pending: Array


class _LineState(NamedTuple):
    """Of the evaluations at x + tv, where Δg is the change of the gradient."""

    distance: Array  # the next t
    first_gradient: Vector
    secant: Vector  # Δg / t, at the last t where Δg is small enough to be linear
    norm: Array  # of the last finite Δg
    cosine: Array  # between that and v
    is_linear: Array
    is_superlinear: Array
    has_curvature: Array  # at a t where Δg exceeds its rounding error
    has_last_curvature: Array  # at the last t, where Δg may be rounding error
    is_monotone: Array  # no vᵀΔg was negative, as rounding errors are at random
    is_explained: Array  # by a curved set of minima, or by a curvature that the solve has found
    is_pending: Array


def solve_with_null_space_test(
    system: HessianSystem, compute_gradient: Operator, b: Vector, is_strict: Array
) -> LinearSolution[Vector]:
    """`system.solve`, which also fails if it has taken a direction with curvature for null."""
    if not system.can_refine:  # for differences, `refine_differences` has run the test
        return system.solve(b, is_strict)
    solution, has_curvature = search_hidden_curvature(system, compute_gradient, b, is_strict)
    return solution._replace(is_solved=solution.is_solved & ~has_curvature)


def search_hidden_curvature(
    system: HessianSystem, compute_gradient: Operator, b: Vector, is_strict: Array
) -> tuple[LinearSolution[Vector], Array]:
    """`system.solve`, and whether a direction that it takes for null has a curvature.

    All solves are iterations of one loop, which compiles `system.solve` only once.
    """

    def run_solve(old: _SearchState) -> _SearchState:
        is_first = old.solve_count == 0
        # The first projection may find the curvature itself. Later ones must leave it in v.
        floor = where(old.solve_count > 1, min_projected_curvature, 0)
        limits = dataclasses.replace(system.limits, matrix_error=system.limits.matrix_error + floor)
        # The minimizer's preconditioner would add a large null vector to v.
        solve = dataclasses.replace(system, uses_model=is_first, limits=limits).solve
        solution = solve(old.right_hand_side, is_strict | ~is_first)
        has_b = vectors.compute_max_norm(dtype, b) > 0
        is_due = solution.may_be_singular | ~has_b
        if system.can_refine:  # otherwise the result applies to every b
            is_due &= solution.is_solved & has_b & ~system.has_float64_products
        is_separable = system.limits.can_separate_null_space(solution.inverse_norm)
        is_separable |= old.solve_count != 1
        first = vectors.select(is_first, solution, old.solution)
        # CG learns nothing about H⁺ from a b of zero, so then the first projection measures it.
        inverse_norm = where(first.inverse_norm > 0, first.inverse_norm, solution.inverse_norm)
        new = old._replace(
            solution=first._replace(inverse_norm=inverse_norm),
            direction=vectors.subtract(old.direction, solution.x),
            right_hand_side=vectors.full_like(b, 0),  # trivial for a finished batch element
            solve_count=old.solve_count + 1,
            has_hidden_curvature=~is_separable,
            is_pending=old.is_pending & is_separable & (is_due | ~is_first),
        )
        new = sharding.mark_varying(new, axes)
        return vectors.update_if(new.is_pending, test_direction, new, new.solve_count)

    def make_direction(old: _SearchState) -> Vector:
        inverse = invert_diagonal(old.solution.diagonal)
        if system.can_refine:  # the part of b that the solve has omitted; at first v is −H⁺b
            residual = vectors.map_blocks(lax.add, b, system.multiply(old.direction))
            return vectors.multiply(inverse, residual)
        noise = vectors.make_pseudorandom(b, old.solve_count)
        return vectors.multiply(tuple(map(lax.sqrt, inverse)), noise)

    def test_direction(old: _SearchState, solve_count: Array) -> _SearchState:
        diagonal, is_due = old.solution.diagonal, solve_count > 1
        v = vectors.scale(
            invert_norm(vectors.compute_max_norm(dtype, old.direction)), old.direction
        )
        v = vectors.scale(invert_norm(compute_norms(diagonal, [v], ())[0]), v)
        line = _measure_line(system, compute_gradient, old.solution, v, is_due=is_due)
        is_suspect = line.has_curvature | (line.has_last_curvature & line.is_monotone)
        is_suspect &= ~line.is_explained
        has_progress = abs(line.cosine) < old.min_cosine / 2
        stall_count = where(is_suspect, old.stall_count + ~has_progress, 0)
        has_failed = stall_count >= _MAX_STALL_COUNT
        v = vectors.select(is_suspect, v, make_direction(old))
        new = old._replace(
            direction=v,
            right_hand_side=vectors.select(is_suspect, line.secant, system.multiply(v)),
            min_cosine=where(is_suspect, jnp.fmin(abs(line.cosine), old.min_cosine), np.inf),
            direction_count=old.direction_count + ~is_suspect,
            stall_count=stall_count,
            has_hidden_curvature=has_failed,
            is_pending=where(is_suspect, ~has_failed, old.direction_count < max_direction_count),
        )
        return sharding.mark_varying(new, axes)

    max_direction_count = 1 if system.can_refine else _RANDOM_DIRECTION_COUNT
    dtype, axes = system.minimizer.objective.dtype, sharding.get_varying_axes((b, system.x))
    min_projected_curvature = jnp.asarray(system.limits.precision.arithmetic_eps, dtype)
    zero, zero_count = vectors.full_like(b, 0), jnp.zeros((), np.int32)
    start = _SearchState(
        solution=make_unsolved(zero, zero, dtype),
        direction=zero,
        right_hand_side=b,
        min_cosine=jnp.full((), np.inf, dtype),
        solve_count=zero_count,
        direction_count=zero_count,
        stall_count=zero_count,
        has_hidden_curvature=jnp.zeros((), bool),
        is_pending=jnp.ones((), bool),
    )
    start = sharding.mark_varying(sharding.attach_mesh(start), axes)
    end = lax.while_loop(lambda state: state.is_pending, run_solve, start)
    return end.solution, end.has_hidden_curvature


def _measure_line(
    system: HessianSystem,
    compute_gradient: Operator,
    solution: LinearSolution[Vector],
    v: Vector,
    *,
    is_due: Array,
) -> _LineState:
    """Evaluate along `v`, of unit length in D. Unless `is_due`, it finds nothing.

    As in a line search, t grows only while the gradient is finite and has changed little. So a loop
    or a host call in the loss gets no input that is far from the set of minima.
    """
    x, limits, diagonal = vectors.promote(system.x), system.limits, solution.diagonal
    eps, constraints = limits.precision.max_eps, system.active_set.constraints
    # The size of the terms of the gradient. From t = scale / eps, rounding x changes it that much.
    value_scale = lax.sqrt(abs(system.state.point.value))
    scale = compute_norms(diagonal, [x], ())[0] + value_scale
    # Between the rounding error, eps times `scale`, and the nonlinearity at about `value_scale`.
    linear_change = limits.precision.local_step * lax.sqrt(scale) * lax.sqrt(value_scale)
    linear_change += eps**0.5 * scale
    # The projections leave a fraction of the rounding error of a solve in the range of H.
    direction_error = eps * lax.sqrt(solution.inverse_norm) / ROUNDING_ULPS
    direction_error += min(ROUNDING_ULPS * eps, max(2 * eps, _MAX_FLAT_COSINE))
    product_error = ROUNDING_ULPS * (eps + limits.matrix_error)
    program = system.minimizer.objective.function.program
    if system.can_refine and program.is_pure and "while" not in program.primitives:
        constraints = None  # outside its bounds, such a loss can do no worse than return NaN

    def evaluate_next(old: _LineState) -> _LineState:
        t, is_first = old.distance, old.distance == 0
        point, is_inside = vectors.add_scaled(x, t, v), jnp.ones((), bool)
        if constraints is not None:
            outside, point = point, constraints.map_blocks(Box.clip, point)
            is_inside = vectors.compute_max_norm(t.dtype, vectors.subtract(outside, point)) == 0
        gradient = compute_gradient(point)
        change = vectors.subtract(gradient, old.first_gradient)
        (slope,) = vectors.reduce(t.dtype, sums=[vectors.multiply(v, change)])
        (norm,) = compute_norms(diagonal, (), [change])
        is_valid = ~is_first & is_inside & lax.is_finite(norm)
        is_last = (norm > scale) | (eps * t > scale)
        is_linear = old.is_linear & ((norm < linear_change) | (t == linear_change))
        is_superlinear = norm > jnp.fmax(2 * _DISTANCE_RATIO * old.norm, linear_change)
        is_superlinear |= old.is_superlinear
        # A straight line leaves a curved set of minima. An exponential has a small cosine instead.
        is_explained = is_superlinear | (ROUNDING_ULPS * slope * solution.inverse_norm > t)
        is_explained &= (slope > product_error * t) & (slope > product_error**0.5 * norm)
        is_explained &= norm > linear_change
        has_curvature = abs(slope) > direction_error * (norm + value_scale)
        has_curvature &= norm > ROUNDING_ULPS * eps * (t + scale) + eps ** (2 / 3) * value_scale
        # Only the last Δg is as large as the terms of the gradient, whose rounding is in vᵀΔg.
        slope_error = direction_error * norm + where(is_last, 0, ROUNDING_ULPS * eps * scale)
        new = _LineState(
            distance=t * _DISTANCE_RATIO,
            first_gradient=old.first_gradient,
            secant=vectors.select(is_linear, vectors.scale(1 / t, change), old.secant),
            norm=norm,
            cosine=slope / norm,
            is_linear=is_linear,
            is_superlinear=is_superlinear,
            has_curvature=old.has_curvature | has_curvature,
            has_last_curvature=slope > slope_error,
            is_monotone=old.is_monotone & (slope >= -slope_error),
            is_explained=is_explained,
            is_pending=~is_last & ~is_explained,
        )
        skipped = old._replace(
            distance=linear_change,
            first_gradient=gradient,
            is_pending=is_first & (scale > 0) & lax.is_finite(scale),
        )
        return sharding.mark_varying(vectors.select(is_valid, new, skipped), axes)

    zero, false = jnp.zeros_like(scale), jnp.zeros((), bool)
    start = _LineState(
        distance=zero,
        first_gradient=v,
        secant=v,
        norm=zero + np.inf,
        cosine=zero,
        is_linear=~false,
        is_superlinear=false,
        has_curvature=false,
        has_last_curvature=false,
        is_monotone=~false,
        is_explained=false,
        is_pending=is_due,
    )
    axes = sharding.get_varying_axes(start)
    start = sharding.mark_varying(sharding.attach_mesh(start), axes)
    return lax.while_loop(lambda line: line.is_pending, evaluate_next, start)
