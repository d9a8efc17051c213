"""Preconditioned CG (Nocedal and Wright, Algorithm 5.3) that measures its own error.

For two successive directions p and q, pᵀ(Hq) − qᵀ(Hp) is zero but for the error of the products.
Relative to √(pᵀHp qᵀHq), it measures the error of the step along p at no further product.

Once the residual is in the null space the iterates diverge, so the result is the iterate with the
least residual. That iterate still has an error as large as the null part of b. Minimal residual
smoothing (Zhou and Walker, 1994) removes it: the mean of the iterates, weighted by 1 / rᵀM⁻¹r, is
the iterate of MINRES, which converges to a least-squares solution. It would also resolve any noise
in the products along the null space, so it is optional. `accuracy` has the notation.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqn.numerics import sharding, vectors
from jqn.numerics.conjugate_gradient import CgState, take_cg_step
from jqn.numerics.scalars import maximum, where
from jqn.numerics.vectors import Operator, Vector
from jqn.second_order import accuracy
from jqn.second_order.accuracy import AccuracyLimits, ErrorTerms

# After a breakdown, a larger relative residual can hide 1% of x at a λ near float32's eps.
_MAX_BREAKDOWN_RESIDUAL = 1e-6
# Divergence along a null direction adds energy too, but the residual then keeps growing. An iterate
# is stable if its residual is at most this many times the least.
_MAX_RESIDUAL_GROWTH = 30
# The error of the iteration need not be below this fraction of that from rounding b.
_ROUNDING_ERROR_FRACTION = 0.1


class CgResult(NamedTuple):
    x: Vector
    terms: ErrorTerms
    is_solved: Array  # provided that `terms` are within the limits
    is_converged: Array
    is_complete: Array  # the residual is too small to hide a curvature above float32's eps


class _Iterate(NamedTuple):
    x: Vector
    rz: Array  # rᵀM⁻¹r for its residual r
    terms: ErrorTerms


class _SolveState(NamedTuple):
    cg: CgState
    last_direction: Vector  # q
    last_product: Vector  # Hq
    last_curvature: Array  # qᵀHq
    max_step_size: Array  # about the largest eigenvalue of (M⁻¹H)⁺
    terms: ErrorTerms
    best: _Iterate
    smoothed: tuple[Vector, Array] | None  # the iterate of MINRES, and its rᵀM⁻¹r
    later_energy: Array  # what was added to xᵀHx from `best` to the last stable iterate
    has_met_tolerance: Array
    is_converged: Array
    has_broken_down: Array  # at a direction with no measurable positive curvature


def run_monitored_cg(
    product: Operator,
    precondition: Operator,
    first: CgState,
    *,
    diagonal: Vector,
    uncertainty: Array,
    limits: AccuracyLimits,
    residual_tolerance: Array,
    strict_tolerance: Array,
    max_steps: Array | int,
    smooths_iterates: bool = False,
) -> CgResult:
    """`diagonal` is D, and `uncertainty` is `ErrorTerms.x_uncertainty`.

    After `residual_tolerance`, it continues to `strict_tolerance` while its steps are accurate.
    """
    dtype = residual_tolerance.dtype
    eps = limits.precision.arithmetic_eps
    tolerance = maximum(residual_tolerance, accuracy.ROUNDING_ULPS * eps)

    def take_step(old: _SolveState) -> _SolveState:
        p = old.cg.direction
        hp = product(p)
        cg = take_cg_step(old.cg, lambda _: hp, precondition, min_curvature_ratio=0)
        curvature = cg.curvature * old.cg.pp
        skew = vectors.subtract(
            vectors.multiply(p, old.last_product), vectors.multiply(old.last_direction, hp)
        )
        asymmetry, squared_length = vectors.reduce(dtype, sums=[skew, weight_squares(diagonal, p)])
        step_error = (asymmetry / curvature) * (asymmetry / old.last_curvature)
        # Rounding gives null directions small curvatures, which take many steps to resolve.
        max_error = jnp.where(
            old.has_met_tolerance, limits.max_error, 1 / accuracy.MIN_SIGNAL_TO_NOISE
        )
        has_curvature = (
            (curvature > limits.min_curvature * squared_length)
            & (step_error < max_error**2)
            & ~cg.is_truncated
        )
        step_size = old.cg.rz / curvature
        terms = old.terms._replace(
            energy=cg.energy,
            product_error=old.terms.product_error + step_error * step_size * old.cg.rz,
            inverse_trace=old.terms.inverse_trace + squared_length / curvature,
        )

        # The squared error is rᵀH⁺r ≤ rz λ, with λ the largest eigenvalue of (M⁻¹H)⁺. The first
        # test applies to the eigenvalues that CG has found, and the second exposes any others.
        max_step_size, rz = maximum(old.max_step_size, step_size), abs(cg.rz)
        rounding_error = limits.estimate_rounding_error(terms.inverse_trace)
        attainable = maximum(tolerance, _ROUNDING_ERROR_FRACTION * rounding_error)
        meets_tolerance = (
            has_curvature
            & (rz * max_step_size <= attainable**2 * cg.energy)
            & (rz <= residual_tolerance**2 * cg.energy)
        )
        is_converged = meets_tolerance & (rz <= strict_tolerance**2 * cg.energy)
        is_stable = has_curvature & (rz <= _MAX_RESIDUAL_GROWTH**2 * old.best.rz)
        later_energy = where(is_stable, cg.energy - old.best.terms.energy, old.later_energy)
        is_best = is_converged | (has_curvature & (rz < old.best.rz))
        return _SolveState(
            cg=cg,
            last_direction=p,
            last_product=hp,
            last_curvature=curvature,
            max_step_size=max_step_size,
            terms=terms,
            best=vectors.select(is_best, _Iterate(x=cg.x, rz=rz, terms=terms), old.best),
            smoothed=old.smoothed and _smooth_iterate(*old.smoothed, cg, has_curvature),
            later_energy=where(is_best, 0, later_energy),
            has_met_tolerance=old.has_met_tolerance | meets_tolerance,
            is_converged=is_converged,
            has_broken_down=~has_curvature,
        )

    def is_running(state: _SolveState) -> Array:
        return ~state.is_converged & ~state.has_broken_down & (state.cg.step_count < max_steps)

    zero = lax.full_like(first.rz, 0)
    terms = ErrorTerms(
        energy=zero, product_error=zero, x_uncertainty=uncertainty, inverse_trace=zero
    )
    start = _SolveState(
        cg=first,
        last_direction=first.x,
        last_product=first.x,
        last_curvature=zero + 1,
        max_step_size=zero,
        terms=terms,
        best=_Iterate(x=first.x, rz=first.rz, terms=terms),
        smoothed=(first.x, first.rz) if smooths_iterates else None,
        later_energy=zero,
        has_met_tolerance=first.is_truncated,
        is_converged=first.is_truncated,
        has_broken_down=first.is_truncated,
    )
    end = lax.while_loop(is_running, take_step, sharding.mark_varying(sharding.attach_mesh(start)))
    is_consistent = end.best.rz <= limits.null_space_tolerance**2 * first.rz + uncertainty
    # `estimate_diagonal` gives zero for a row that is not finite, but a product shows that row.
    is_finite = lax.is_finite(end.last_curvature)
    # Noise can give null directions small curvatures, which take more than `max_steps` to resolve.
    has_ended = end.has_broken_down | (end.best.rz <= eps**2 * first.rz)
    is_solved = end.has_met_tolerance | (has_ended & is_consistent & is_finite)
    # The energy of later steps bounds the squared error of an iterate from below (Hestenes and
    # Stiefel, 1952). It shows a real curvature that is too near the noise for CG to converge.
    omitted = 0 if smooths_iterates else where(end.best.rz > uncertainty, end.later_energy, 0)
    terms = end.best.terms._replace(product_error=end.best.terms.product_error + omitted)
    is_small = end.best.rz <= _MAX_BREAKDOWN_RESIDUAL**2 * first.rz + uncertainty
    return CgResult(
        x=end.smoothed[0] if end.smoothed else end.best.x,
        terms=terms,
        is_solved=is_solved,
        is_converged=end.is_converged,
        is_complete=end.is_converged | is_small,
    )


def _smooth_iterate(x: Vector, rz: Array, cg: CgState, is_valid: Array) -> tuple[Vector, Array]:
    weight = rz / (rz + cg.rz)
    smoothed = vectors.add_scaled(x, weight, vectors.subtract(cg.x, x)), weight * cg.rz
    return vectors.select(is_valid, smoothed, (x, rz))


def weight_squares(weights: Vector, vector: Vector) -> Vector:
    return vectors.multiply(vector, vectors.multiply(weights, vector))
