"""Newton's method with the exact Hessian (Nocedal and Wright, Algorithms 3.2 and 3.3).

With J the Jacobi scaling, it solves (J⁻¹∇²f J⁻¹ + τI) Jd = −J⁻¹g for about the least shift τ that
leaves a Cholesky factor.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.directions.protocol import DirectionMethod
from jqn.line_search.setup import SearchDirection
from jqn.line_search.step_info import StepInfo
from jqn.numerics import linalg, sharding, vectors
from jqn.numerics.scalars import invert_norm, maximum, where
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Objective
from jqn.problem.point import Point
from jqn.second_order import differences, products

# A pivot within this many ulps of zero means that the Hessian is singular.
_MIN_PIVOT_ULPS = 10
# The shift grows fast up to this size, which is where a clearly indefinite Hessian starts.
_SMALL_SHIFT = 1e-3
_FAST_SHIFT_GROWTH, _SHIFT_GROWTH = 100, 4
# The fraction of a step that goes along negative curvature, so that no saddle attracts.
_NEGATIVE_CURVATURE_FRACTION = 0.1
_INVERSE_ITERATION_COUNT = 4


class NewtonState(NamedTuple):
    cholesky_factor: Array
    jacobi_scale: Array
    shift: Array
    is_retry: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Newton(DirectionMethod):
    needs_hessian = True

    def init(self, point: Point) -> NewtonState:
        zero = jnp.zeros_like(point.value)
        ones = jnp.ones_like(vectors.flatten(point.grad, zero.dtype))
        identity = linalg.make_diagonal_matrix(ones)
        return NewtonState(
            cholesky_factor=identity, jacobi_scale=ones, shift=zero, is_retry=zero > 0
        )

    def update(self, state: NewtonState, step: StepInfo) -> NewtonState:
        return state._replace(is_retry=step.has_failed & step.line.is_proposed)

    def compute_direction(
        self, state: NewtonState, point: Point, objective: Objective
    ) -> tuple[NewtonState, SearchDirection]:
        source = differences if differences.needs_differences(objective) else products
        hessian = source.compute_hessian(objective, point.x)
        eps = min(objective.precision.min_eps, objective.precision.arithmetic_eps)
        scale = _compute_jacobi_scale(hessian)
        descent = point.normalized_negative_gradient
        g = -vectors.flatten(descent, hessian.dtype) / scale
        # A variable that the loss ignores, such as a frozen one, must not cause a shift or move.
        is_ignored = (g == 0) & (hessian == 0).all(1)
        scaled = hessian / scale[:, None] / scale[None]
        scaled += linalg.make_diagonal_matrix(is_ignored.astype(scaled.dtype))
        factor, shift = _factorize_shifted(scaled, state.shift, eps)
        step = _add_negative_curvature_step(scaled, factor, shift, g, eps) / scale
        step = where(is_ignored, 0, step)
        norm = abs(step).max()
        is_valid = lax.is_finite(step.sum()) & ~state.is_retry
        vector = vectors.unflatten(step * invert_norm(norm), point.grad)
        direction = SearchDirection(
            vector=vectors.select(is_valid, vector, descent),
            step_size=norm * point.grad_norm,
            is_steepest_descent=~is_valid,
        )
        return state._replace(cholesky_factor=factor, jacobi_scale=scale, shift=shift), direction

    def apply_inverse_hessian(self, state: NewtonState, vector: Vector) -> tuple[Array, Vector]:
        scale = state.jacobi_scale
        solution = _solve(state.cholesky_factor, vectors.flatten(vector, scale.dtype) / scale)
        return jnp.ones_like(state.shift), vectors.unflatten(solution / scale, vector)

    def warm_start(self, previous_state: NewtonState, point: Point) -> NewtonState:
        return self.init(point)


def _compute_jacobi_scale(hessian: Array) -> Array:
    """Scales that give the Hessian a unit diagonal, so that one shift suits every variable.

    A diagonal element that is far too small for its row, as at an inflection point, is raised.
    """
    scale = lax.sqrt(abs(jnp.diagonal(hessian)))
    scale = jnp.where(scale > 0, scale, where(scale.max() > 0, scale.max(), 1))
    coupling = (abs(hessian) / scale).max(1) / scale  # at most 1 if it is positive definite
    return scale * lax.sqrt(maximum(coupling, 1))


def _factorize_shifted(scaled: Array, last_shift: Array, eps: float) -> tuple[Array, Array]:
    """The Cholesky factor of `scaled + shift · I`, and the shift."""
    first_shift = maximum(last_shift / _SHIFT_GROWTH, eps**0.5)

    def try_shift(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, _, shift = carry
        shifted = scaled + linalg.make_diagonal_matrix(jnp.full(len(scaled), shift))
        growth = where(
            shift < _SMALL_SHIFT, lax.full_like(shift, _FAST_SHIFT_GROWTH), _SHIFT_GROWTH
        )
        factor = lax.linalg.cholesky(shifted, symmetrize_input=False)
        return factor, shift, where(shift > 0, shift * growth, first_shift)

    def needs_more_shift(carry: tuple[Array, Array, Array]) -> Array:
        factor, shift, _ = carry
        # No element is above 1, so a shift of n is enough unless there is a NaN.
        return ~(jnp.diagonal(factor) ** 2 > _MIN_PIVOT_ULPS * eps).all() & (shift <= len(scaled))

    zero = jnp.zeros_like(last_shift)
    start = sharding.mark_varying((0 * scaled, zero, zero))
    return lax.while_loop(needs_more_shift, try_shift, start)[:2]


def _solve(cholesky_factor: Array, vector: Array) -> Array:
    return jax.scipy.linalg.cho_solve((cholesky_factor, True), vector)


def _add_negative_curvature_step(
    scaled: Array, factor: Array, shift: Array, g: Array, eps: float
) -> Array:
    """The Newton step, plus a part along negative curvature, which a symmetric start would lack."""

    def run_inverse_iteration(_: Array, vector: Array) -> Array:
        solution = _solve(factor, vector)
        return solution / abs(solution).max()

    step = -_solve(factor, g)
    count = where(shift > eps**0.5, lax.full_like(shift, _INVERSE_ITERATION_COUNT, np.int32), 0)
    start, _ = sharding.mark_varying((*vectors.make_pseudorandom((step,), 0), step))
    eigenvector = lax.fori_loop(0, count, run_inverse_iteration, start)
    is_negative = (count > 0) & (
        (eigenvector * linalg.matvec(scaled, eigenvector)).sum() < -(eps**0.5)
    )
    length = _NEGATIVE_CURVATURE_FRACTION * abs(step).max()
    length = where((eigenvector * g).sum() > 0, -length, length)
    return step + where(is_negative, length, 0) * eigenvector
