"""Levenberg–Marquardt for a few variables, on a square factor F of the model's Hessian B = FᵀF.

F comes from a QR factorization of J, so the condition number is never squared. JᵀJ lacks the term
Σ rᵢ∇²rᵢ, which matters once the cost has stopped falling quickly. From then on, BFGS updates
correct F instead, and need no Jacobian (Fletcher and Xu, 1987):

    F⁺ = F + Fs (y √(sᵀBs / sᵀy) − Bs)ᵀ / sᵀBs
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.gauss_newton import factorizations, method
from jqn.gauss_newton.damping import DampedStep, search_damping
from jqn.gauss_newton.look_ahead import LookAhead, look_ahead
from jqn.gauss_newton.method import LevenbergMarquardt, LevenbergMarquardtState
from jqn.line_search.step_info import StepInfo
from jqn.numerics import linalg, sharding, vectors
from jqn.numerics.precision import get_eps
from jqn.numerics.scalars import invert_norm, maximum, where
from jqn.numerics.vectors import Vector
from jqn.problem.box import BoxConstraints
from jqn.problem.objective import Objective
from jqn.problem.point import Point

# After a step that lowers the cost by this fraction, the residuals may vanish, and JᵀJ is better.
_MIN_FAST_DECREASE = 0.2
# If the cost along a shortened step differs from a parabola by this fraction of sᵀy, the step ran
# into the side of a curved valley. Its secant pair says nothing about the next step.
_MAX_CUBIC_FRACTION = 0.05
# A step that changes the residuals by fewer ulps of the model gives no secant pair.
_MIN_SECANT_ULPS = 32
# A step to a bound is longer by this many ulps, so that the projection ends exactly on it.
_BOUND_OVERSHOOT_ULPS = 16


class FactoredModel(NamedTuple):
    factor: Array  # in the scaled variables
    needs_jacobian: Array


class _Face(NamedTuple):
    """The best step so far, and the variables that are not held on a bound."""

    z: Array
    is_free: Array
    damping: Array
    is_deficient: Array
    is_blocked: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FactoredLevenbergMarquardt(LevenbergMarquardt):
    constraints: BoxConstraints | None

    def init_model(self, point: Point) -> FactoredModel:
        size = vectors.get_size(point.grad)
        factor = jnp.zeros((size, size), point.value.dtype)
        return FactoredModel(factor=factor, needs_jacobian=jnp.array(True))

    def solve_subproblem(
        self, state: LevenbergMarquardtState, point: Point, objective: Objective
    ) -> tuple[LevenbergMarquardtState, Vector]:
        dtype, (factor, needs_jacobian) = objective.dtype, state.model

        def factorize(point: Point, scale: Vector, like: Array) -> Array:
            jacobian = method.make_jacobian(scale, point, objective)
            eps = objective.precision.arithmetic_eps
            return factorizations.factorize_gram(jacobian.compute_gram, like, eps)

        factor = vectors.run_if(needs_jacobian, factorize, factor, point, state.scale, factor)
        norms = where(needs_jacobian, lax.sqrt((factor * factor).sum(0)), 0)
        scale, multipliers = method.update_scale(
            state.scale, point, vectors.unflatten(norms, point.grad)
        )
        factor *= vectors.flatten(multipliers, dtype)[None]
        state = state._replace(scale=scale)
        problem = method.scale_problem(state, point)
        face = self._solve_in_box(factor, problem, point, state.damping)
        image = linalg.matvec(factor, face.z)
        slope = (vectors.flatten(problem.grad, dtype) * face.z).sum()
        step = LookAhead(z=face.z, change=slope + 0.5 * (image * image).sum())
        if objective.precision.min_eps > np.finfo(np.float64).eps:
            step = self._improve_hidden_step(step, face, scale, point, objective)
        return state._replace(
            damping=face.damping,
            step_norm=lax.sqrt((step.z * step.z).sum()),
            predicted_change=step.change,
            is_step_truncated=face.damping > 0,
            model=FactoredModel(factor=factor, needs_jacobian=face.is_deficient),
        ), vectors.unflatten(step.z, point.grad)

    def update_model(
        self, state: LevenbergMarquardtState, step: StepInfo, is_full: Array
    ) -> FactoredModel:
        factor, is_deficient = state.model
        scale, direction, y = (
            vectors.flatten(vector, factor.dtype)
            for vector in (state.scale, step.direction, step.y)
        )
        s, y = scale * (step.step_size * direction), y * invert_norm(step.y_scale * scale)
        image = linalg.matvec(factor, s)
        sy, sbs = vectors.reduce(factor.dtype, [(s * y,), (image * image,)])
        correction = (y * lax.sqrt(sbs / sy) - linalg.vecmat(image, factor)) / sbs
        t, change, slope = step.trial
        cubic_term = abs(change - 0.5 * t * (step.line.slope + slope)) - step.line.noise
        is_shortened = state.is_step_truncated | ~is_full
        needs_jacobian = is_deficient | ~step.line.is_proposed | step.should_reset
        needs_jacobian |= -change > _MIN_FAST_DECREASE * step.previous.value
        needs_jacobian |= is_shortened & (cubic_term > _MAX_CUBIC_FRACTION * sy)
        # y has the error Jᵀδr, where δr is about eps ‖Dx‖. A pair near that would corrupt F.
        x = scale * vectors.flatten(step.current.x, factor.dtype)
        is_resolved = sbs > (_MIN_SECANT_ULPS * get_eps(step.y)) ** 2 * (x * x).sum()
        is_updated = is_resolved & (sy > 0) & lax.is_finite(correction.sum())
        needs_jacobian |= ~is_updated & (is_shortened | is_resolved)
        factor = where(is_updated, factor + image[:, None] * correction[None], factor)
        return FactoredModel(factor=factor, needs_jacobian=needs_jacobian)

    def apply_inverse_hessian(
        self, state: LevenbergMarquardtState, vector: Vector
    ) -> tuple[Array, Vector]:
        factor = state.model.factor
        scale = vectors.flatten(state.scale, factor.dtype)
        inverse = factorizations.invert_damped(factor, jnp.zeros_like(state.damping), scale > 0)
        inverse *= invert_norm(scale)[None]
        product = linalg.vecmat(
            linalg.matvec(inverse, vectors.flatten(vector, scale.dtype)), inverse
        )
        return jnp.ones_like(state.damping), vectors.unflatten(product, vector)

    def _improve_hidden_step(
        self, step: LookAhead, face: _Face, scale: Vector, point: Point, objective: Objective
    ) -> LookAhead:
        """If Δ has truncated `step` to a gain near the noise of the cost, look ahead for more."""
        size = method.compute_scaled_norm(scale, point)
        noise = objective.precision.min_eps * size * lax.sqrt(point.value)

        def improve(point: Point, scale: Vector, step: LookAhead, face: _Face) -> LookAhead:
            units = method.get_units(scale, point)
            ahead = look_ahead(
                objective, self.constraints, point, units, face.is_free, face.damping, 0.5 * size
            )
            return vectors.select(ahead.change < -noise, ahead, step)

        is_hidden = (face.damping > 0) & (-step.change < noise)
        return vectors.run_if(is_hidden, improve, step, point, scale, step, face)

    def _solve_in_box(
        self, factor: Array, problem: method.ScaledProblem, point: Point, damping: Array
    ) -> _Face:
        """A primal active-set method: each pass moves until a bound blocks it, and holds that."""
        dtype = factor.dtype
        grad, is_free = vectors.flatten(problem.grad, dtype), vectors.flatten(problem.is_free, bool)
        false = lax.full_like(damping, False, bool)
        start = _Face(jnp.zeros_like(grad), is_free, damping, false, ~false)
        if self.constraints is None:
            return _solve_on_face(factor, grad, problem.radius, start)
        x, units = vectors.flatten(point.x, dtype), vectors.flatten(problem.units, dtype)
        lower, upper = ((b - x) / units for b in self.constraints.flatten_bounds(point.x, dtype))

        def run_pass(old: _Face) -> _Face:
            held = where(old.is_free, 0, old.z)
            shifted = grad + linalg.vecmat(linalg.matvec(factor, held), factor)
            new = _solve_on_face(factor, shifted, problem.radius, old)
            move = held + new.z - old.z
            limit = where(move > 0, upper, lower)
            fractions = where(old.is_free & (move != 0), maximum((limit - old.z) / move, 0), np.inf)
            fraction = fractions.min(initial=1)
            is_blocked = fractions <= fraction
            return new._replace(
                z=where(is_blocked, limit, old.z + fraction * move),
                is_free=old.is_free & ~is_blocked,
                is_blocked=is_blocked.any(),
            )

        start = sharding.mark_varying(sharding.attach_mesh(start))
        face = lax.while_loop(lambda face: face.is_blocked, run_pass, start)
        eps = get_eps(point.grad)
        return face._replace(
            z=where(face.is_free, face.z, (1 + _BOUND_OVERSHOOT_ULPS * eps) * face.z)
        )


def _solve_on_face(factor: Array, grad: Array, radius: Array, face: _Face) -> _Face:
    def solve(damping: Array) -> DampedStep:
        inverse = factorizations.invert_damped(factor, damping, face.is_free)
        z = -linalg.vecmat(linalg.matvec(inverse, grad), inverse)
        q = linalg.matvec(inverse, z)
        is_deficient = (face.is_free & (linalg.get_diagonal(inverse) == 0)).any()
        return DampedStep(z=z, squared_q=(q * q).sum(), factorization=is_deficient)

    search = search_damping(solve, radius, face.damping, 0.0)
    return face._replace(
        z=search.step.z, damping=search.damping, is_deficient=search.step.factorization
    )
