"""Iterative refinement of a derivative, together with the solution x at which it is taken.

With more variables than data, b = (∂g/∂θ) dθ has no component along the directions of least
curvature, but the error of x and the rounding of b have. H⁻¹ amplifies them far above dx. In
reverse mode the large components of u = H⁻¹v cancel in (∂g/∂θ)ᵀu, with the same effect.

Where that can matter, each round takes a Newton step on x and then corrects the solution of the
linear system (Higham, Accuracy and Stability of Numerical Algorithms, chapter 12). The caller
computes the residuals, in float64 if it can. Norms are scaled by the diagonal D of H.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.implicit_diff.manual_axes import Axes, sum_except, unmark_like
from jqn.numerics import sharding, vectors
from jqn.numerics.scalars import invert_norm, where
from jqn.numerics.trees import PyTree
from jqn.numerics.vectors import Vector
from jqn.second_order.accuracy import MAX_RELATIVE_ERROR, LinearSolution
from jqn.second_order.monitored_cg import weight_squares

# An estimate of the error must be this far within the limit, since it is a single sample.
MAX_ESTIMATED_ERROR = MAX_RELATIVE_ERROR / 4
# An accepted solve gains two digits in the norm of H. The largest κ in float32 needs about ten.
MAX_ROUND_COUNT = 6
# The mean relative error of rounding to nearest, in eps.
_MEAN_ROUNDING_ULPS = 0.25
# One sample of a rounding error can be small by chance.
_ROUNDING_SAMPLE_COUNT = 3
# The estimate of an amplification can be this many times too small, which its powers compound.
_AMPLIFICATION_MARGIN = 10

type Solver = Callable[[Vector, Array], LinearSolution[Vector]]  # see `HessianSystem.solve`


class CompensatedVector(NamedTuple):
    """The unevaluated sum of two vectors, which has twice the digits of their dtype."""

    high: Vector
    low: Vector

    @classmethod
    def from_vector(cls, vector: Vector) -> CompensatedVector:
        return cls(vector, vectors.full_like(vector, 0))

    def add(self, vector: Vector) -> CompensatedVector:
        """Kahan's compensated summation."""
        low = vectors.map_blocks(lax.add, self.low, vector)
        high = vectors.map_blocks(lax.add, self.high, low)
        return CompensatedVector(high, vectors.subtract(low, vectors.subtract(high, self.high)))

    def compute_sum(self) -> Vector:
        return vectors.map_blocks(lax.add, self.high, self.low)


class Residuals(NamedTuple):
    """What is evaluated at x and at a solution z of Hz = b."""

    negative_gradient: Vector
    linear_residual: Vector  # b − Hz
    cotangents: list[Array]  # of θ in reverse mode; in forward mode z is the derivative


class _RefinementState(NamedTuple):
    x: CompensatedVector
    z: CompensatedVector
    right_hand_side: Vector  # of the next solve, which is a Newton step if `solve_count` is odd
    cotangents: list[Array]
    first: LinearSolution[Vector]  # without its x
    amplification: Array  # of a relative error of x, in the derivative
    x_error: Array  # relative, before the last Newton step
    z_change: Array  # relative, by the last correction
    was_stable: Array  # the previous round hardly changed the derivative
    solve_count: Array
    is_accurate: Array
    is_pending: Array


class Refinement(NamedTuple):
    solution: LinearSolution[Vector]  # it has a diagonal only in forward mode
    cotangents: list[Array]  # valid only if `is_refined`
    is_refined: Array
    amplification: Array
    z_error: Array  # relative, as the derivative of the highest order sees it


def solve_with_refinement(
    solve: Solver,
    compute_residuals: Callable[[CompensatedVector, CompensatedVector], Residuals] | None,
    b: Vector,
    *,
    x: Vector,
    hessian_x: Vector,  # Hx
    x_error: Array,
    eps: float,
    max_order: Array,
    is_b_computed: Array,
    cotangents_like: list[Array],
) -> Refinement:
    """Solve Hz = b, and refine unless the relative error `x_error` is harmless.

    Each order of derivative, up to `max_order`, amplifies the error of the one before again. If
    `is_b_computed` from an earlier tangent, no residual shows its error. So each round perturbs b
    by that much, and the derivative converges only if it is harmless too. `cotangents_like` is
    empty in forward mode. Without `compute_residuals`, there is only the first solve.

    All solves are iterations of one loop, which compiles `solve` only once.
    """

    is_forward = not cotangents_like
    b_scale = invert_norm(vectors.compute_max_norm(x_error.dtype, b))  # keeps squares in range

    # The cotangent of an input that devices share is a sum, so they run the same rounds.
    axes = sharding.get_varying_axes(x)
    local_axes = axes.intersection(*map(sharding.get_varying_axes, cotangents_like))

    def amplify_to_max_order(error: Array | float, amplification: Array) -> Array:
        """`error` times the amplification by each order above the second."""
        exponent = jnp.maximum(max_order - 2, 0).astype(amplification.dtype)
        return error * jnp.fmax(_AMPLIFICATION_MARGIN * amplification, 1) ** exponent

    def run_solve(old: _RefinementState) -> _RefinementState:
        old = unmark_like(old, start)
        is_first, is_newton_step = old.solve_count == 0, old.solve_count % 2 == 1
        # A correction needs no accuracy of its own, since the next residual shows its error.
        solution = solve(old.right_hand_side, is_forward | ~is_first)
        zero = vectors.full_like(b, 0)
        z = old.z.add(vectors.select(is_newton_step, zero, solution.x))
        scaled_z, scaled_b = vectors.scale(b_scale, z.high), vectors.scale(b_scale, b)
        norms = compute_norms(solution.diagonal, (solution.x, x, scaled_z), (scaled_b, hessian_x))
        step_norm, x_norm, z_norm, b_norm, hessian_x_norm = norms
        first = vectors.select(
            is_first,
            solution._replace(x=(), diagonal=solution.diagonal if is_forward else ()),
            old.first,
        )
        amplification = _estimate_amplification(
            hessian_x_norm / x_norm, first.inverse_norm, z_norm / b_norm, is_forward
        )
        error = x_error * amplification ** max_order.astype(amplification.dtype)
        is_unresolved = solution.is_solved & (error > MAX_ESTIMATED_ERROR)
        new = old._replace(
            x=old.x.add(vectors.select(is_newton_step & (x_error > 0), solution.x, zero)),
            z=z,
            # Under `vmap` a finished element is solved again, which a zero makes trivial.
            right_hand_side=zero,
            first=first,
            amplification=amplification,
            x_error=where(is_newton_step, step_norm / x_norm, old.x_error),
            z_change=b_scale * step_norm / z_norm,
            solve_count=old.solve_count + 1,
            is_pending=old.is_pending & (sum_except(is_unresolved, local_axes) | ~is_first),
        )
        if compute_residuals is None:
            return sharding.mark_varying(new._replace(is_pending=jnp.zeros_like(new.is_pending)))
        return vectors.update_if(new.is_pending, evaluate_residuals, new, new.solve_count)

    def evaluate_residuals(old: _RefinementState, solve_count: Array) -> _RefinementState:
        assert compute_residuals is not None
        old = unmark_like(old, start)
        residuals = compute_residuals(old.x, old.z)
        ends_round = solve_count % 2 == 1
        is_stable = (solve_count > 1) & (
            old.z_change <= MAX_ESTIMATED_ERROR
            if is_forward
            else _is_close(residuals.cotangents, old.cotangents, axes)
        )
        # The refinement of a tangent leaves its last change times the error of a solve, eps √κ.
        solve_ulps = lax.sqrt(old.first.inverse_norm)
        b_error = eps * (_MEAN_ROUNDING_ULPS + MAX_ESTIMATED_ERROR * solve_ulps)
        b_error = where(is_b_computed, amplify_to_max_order(b_error, old.amplification), 0)
        # This also accepts a derivative of zero, whose relative change never becomes small.
        is_bounded = old.amplification * (old.x_error + b_error) <= MAX_ESTIMATED_ERROR
        # Where the residuals are rounding error, one small change may be chance. A higher
        # derivative needs the digits of a further round in any case.
        is_converged = is_stable & ((is_bounded & (max_order == 1)) | old.was_stable)
        is_pending = ~(ends_round & (is_converged | (solve_count > 2 * MAX_ROUND_COUNT)))
        is_pending = sum_except(is_pending, local_axes)
        noise = vectors.multiply(b, vectors.make_pseudorandom(b, solve_count))
        perturbed = vectors.add_scaled(residuals.linear_residual, b_error, noise)
        next_b = vectors.select(ends_round, residuals.negative_gradient, perturbed)
        new = old._replace(
            right_hand_side=vectors.select(is_pending, next_b, old.right_hand_side),
            cotangents=vectors.select(ends_round, residuals.cotangents, old.cotangents),
            was_stable=where(ends_round, is_stable, old.was_stable),
            is_accurate=is_converged | is_bounded,
            is_pending=is_pending,
        )
        return sharding.mark_varying(new)

    start = _RefinementState(
        x=CompensatedVector.from_vector(x),
        z=CompensatedVector.from_vector(vectors.full_like(b, 0)),
        right_hand_side=b,
        cotangents=[],
        first=make_unsolved((), vectors.full_like(b, 0) if is_forward else (), x_error.dtype),
        amplification=jnp.zeros_like(x_error),
        x_error=x_error,
        z_change=jnp.zeros_like(x_error),
        was_stable=jnp.zeros((), bool),
        solve_count=jnp.zeros((), np.int32),
        is_accurate=jnp.ones((), bool),
        is_pending=jnp.ones((), bool),
    )
    zeros = [lax.full_like(leaf, 0) for leaf in cotangents_like]
    start = sharding.attach_mesh(sharding.mark_varying(start, axes)._replace(cotangents=zeros))
    # `update_if` gives all of its carry the same axes, which the loss does not accept.
    end = lax.while_loop(lambda state: state.is_pending, run_solve, sharding.mark_varying(start))
    end = unmark_like(end, start)
    return Refinement(
        solution=end.first._replace(x=end.z.high, is_solved=end.first.is_solved & end.is_accurate),
        cotangents=end.cotangents,
        is_refined=end.solve_count > 1,
        amplification=end.amplification,
        z_error=amplify_to_max_order(eps / 2, end.amplification),
    )


def make_unsolved(x: Vector, diagonal: Vector, dtype: np.dtype) -> LinearSolution[Vector]:
    """A placeholder for the carry of a loop."""
    false = jnp.zeros((), bool)
    return LinearSolution(x, false, diagonal, jnp.zeros((), dtype), may_be_singular=false)


def is_rounding_harmless(
    result: Refinement,
    multiply: Callable[[Vector], PyTree],
    cotangents: list[Array],
    max_error: float = MAX_ESTIMATED_ERROR,
) -> Array:
    """Whether `cotangents` keep their accuracy if `multiply` computes them from a rounded z."""
    z = result.solution.x
    axes = sharding.get_varying_axes(z)
    is_stable = jnp.ones((), bool)
    for seed in range(_ROUNDING_SAMPLE_COUNT):
        noise = vectors.scale(
            result.z_error, vectors.multiply(z, vectors.make_pseudorandom(z, seed))
        )
        perturbed = jax.tree.map(jnp.add, cotangents, jax.tree.leaves(multiply(noise)))
        is_stable &= _is_close(perturbed, cotangents, axes, max_error)
    return is_stable | ~(result.amplification * result.z_error > max_error)


def _estimate_amplification(
    sampled_norm: Array, inverse_norm: Array, gain: Array, is_forward: bool
) -> Array:
    """The relative error of a derivative over that of x. `gain` is ‖z‖ / ‖b‖.

    `sampled_norm` is a lower bound on ‖H‖, as is 1. In reverse mode Bᵀz has terms of size ‖B‖‖z‖,
    and its scale ‖b‖‖H⁻¹B‖ is at least ‖b‖‖B‖ / ‖H‖. In forward mode z has an error of ‖H⁻¹‖ times
    that of b. That error inflates `gain`, which therefore counts only up to √‖H⁻¹‖.
    """
    norm = jnp.fmax(sampled_norm, 1)
    if is_forward:
        return inverse_norm / jnp.clip(gain, 1 / norm, lax.sqrt(inverse_norm))
    return norm * gain


def invert_diagonal(diagonal: Vector) -> Vector:
    """D⁺."""
    return tuple(jnp.where(block > 0, 1 / block, 0) for block in diagonal)


def compute_norms(
    diagonal: Vector, steps: Sequence[Vector], gradients: Sequence[Vector]
) -> list[Array]:
    """√(vᵀDv) for each of `steps`, then √(vᵀD⁺v) for each of `gradients`."""
    inverse = invert_diagonal(diagonal)
    squares = [weight_squares(diagonal, v) for v in steps]
    squares += [weight_squares(inverse, v) for v in gradients]
    dtype = vectors.get_arithmetic_dtype(*(block.dtype for block in diagonal))
    return list(map(lax.sqrt, vectors.reduce(dtype, sums=squares)))


def _is_close(
    new: list[Array], old: list[Array], axes: Axes, tolerance: float = MAX_ESTIMATED_ERROR
) -> Array:
    def is_array_close(new: Array, old: Array) -> Array:
        change, size = (sum_except(abs(array).sum(), axes) for array in (new - old, new))
        return change <= tolerance * size

    return jnp.stack(list(map(is_array_close, new, old, strict=True))).all()
