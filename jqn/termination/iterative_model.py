"""The quadratic model of a large problem, from two runs of Jacobi-preconditioned CG.

One run gives the Newton step, and the other starts from a pseudorandom vector. That run cannot
reduce the residual's component along negative curvature, so it ends either on such a direction or
on a step of inverse iteration.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import conjugate_gradient, sharding, vectors
from jqn.numerics.scalars import clip, invert_norm, maximum, minimum, where
from jqn.numerics.vectors import Vector
from jqn.second_order import diagonal
from jqn.termination.quadratic_model import (
    CHEAP_WORK,
    QuadraticModel,
    WeakDirection,
    compute_gain,
    normalize_weak_direction,
)
from jqn.termination.scaled_hessian import ScaledHessian
from jqn.termination.state import VerificationRecord

# The products of a large verification: a few, plus this fraction of the solve's evaluations.
_MIN_PRODUCT_COUNT, _PRODUCT_FRACTION = 10, 0.08
# CG has to remove the steep directions of a narrow valley before it sees the slope along it.
_VALLEY_PRODUCT_COUNT = 40
# After refutations the fraction doubles, up to this many times.
_MAX_DOUBLING_COUNT = 3
_MIN_DIAGONAL_PROBE_COUNT, _MAX_DIAGONAL_PROBE_COUNT = 3, 6
# CG's relative residual. Below it, no direction that the dtype resolves has a slope left.
_NEWTON_RESIDUAL = 1e-5
# A pseudorandom vector has about 1/√n of its norm along any direction. This fraction of that is
# left only if there is none without positive curvature.
_RANDOM_RESIDUAL = 0.03


class _Run(enum.IntEnum):
    RANDOM = 0
    # That run stops at the first direction p without positive curvature, which may be barely
    # negative. One step on Hx = Hp measures what `_refine_direction` needs.
    REFINE = 1
    NEWTON = 2


class _CgRuns(NamedTuple):
    # Its direction is dropped, so that XLA can run the next CG in the same buffers.
    last: conjugate_gradient.CgState
    weak: WeakDirection
    is_singular: Array
    min_curvature: Array
    product_count: Array


def count_free_products(work: int, size: int) -> int:
    """The steps of CG that take no noticeable time, if a product touches `work` array elements."""
    return CHEAP_WORK // (work + 20 * size)


def choose_product_budget(
    hessian: ScaledHessian,
    size: int,
    eval_count: Array,
    record: VerificationRecord,
    may_be_valley: Array | bool,
) -> Array:
    """The products for one large verification."""
    evals = eval_count.astype(np.float32)
    growth = lax.exp2(minimum(record.refutation_count, _MAX_DOUBLING_COUNT).astype(np.float32))
    share = minimum(
        _PRODUCT_FRACTION * growth * evals, evals - record.product_count.astype(np.float32)
    )
    # The cost of a loss that needs differences is not known, so it never counts as cheap.
    free_count = 0 if hessian.uses_differences else count_free_products(hessian.work, size)
    cheap_budget = minimum(2 * _MIN_PRODUCT_COUNT + evals, min(free_count, 2 * size))
    min_budget = jnp.where(may_be_valley, np.float32(_VALLEY_PRODUCT_COUNT), _MIN_PRODUCT_COUNT)
    return maximum(maximum(share, cheap_budget), min_budget).astype(np.int32)


def build_iterative_model(
    hessian: ScaledHessian,
    compute_gradient: Callable[[Any], Vector],
    dtype: np.dtype,
    budget: Array,
    max_product_count: Array | None,
) -> QuadraticModel:
    """`compute_gradient` gives the scaled gradient. Its argument is for `recompute_from`."""
    is_complete = jnp.array(True)
    if max_product_count is not None:
        is_complete = max_product_count >= _MIN_PRODUCT_COUNT
        budget = where(is_complete, minimum(budget, max_product_count), 0)
    probe_count = clip(budget // 5, _MIN_DIAGONAL_PROBE_COUNT, _MAX_DIAGONAL_PROBE_COUNT)
    probe_count = minimum(probe_count, budget)
    grad = compute_gradient(budget)
    # In units of the gradient's norm, so that no squared quantity underflows.
    grad_norm = vectors.compute_max_norm(dtype, grad)
    jacobi = diagonal.estimate_diagonal(hessian.multiply, grad, probe_count)

    def precondition(residual: Vector) -> Vector:
        d = vectors.recompute_from(jacobi, residual)
        has_curvature = tuple(block > 0 for block in d)
        return vectors.apply_mask(has_curvature, vectors.map_blocks(lax.div, residual, d))

    def run_cg(carry: _CgRuns, run: Array) -> tuple[_CgRuns, None]:
        last, is_refinement, is_newton = (
            carry.last,
            run == _Run.REFINE.value,
            run == _Run.NEWTON.value,
        )
        # With `run` in the seed too, no part of b stays in memory during the other runs.
        g, d = compute_gradient(run), vectors.recompute_from(jacobi, run)
        b = vectors.multiply(vectors.make_pseudorandom(g, 7 + run), tuple(map(lax.sqrt, d)))
        b = vectors.select(is_newton, vectors.scale(-invert_norm(grad_norm), g), b)
        b = vectors.select(is_refinement, last.residual, b)
        random_tolerance = _RANDOM_RESIDUAL / vectors.get_size(grad) ** 0.5
        tolerance = where(is_newton, lax.full_like(grad_norm, _NEWTON_RESIDUAL), random_tolerance)
        remaining = budget - carry.product_count
        max_steps = where(is_newton, remaining, remaining // 2)
        max_steps = where(is_refinement, last.is_truncated.astype(np.int32), max_steps)
        cg = conjugate_gradient.solve_truncated_cg(
            hessian.multiply, precondition, b, tolerance, max_steps
        )
        found = (
            vectors.select(cg.is_truncated, cg.direction, cg.x),
            where(cg.is_truncated, cg.curvature * cg.pp, cg.energy),
        )
        refined = _refine_direction(carry.weak, last, cg)
        g = compute_gradient(cg.step_count)
        weak = normalize_weak_direction(*vectors.select(is_refinement, refined, found), g)
        is_weaker = where(is_refinement, last.is_truncated, cg.is_truncated)
        is_weaker &= compute_gain(weak) > compute_gain(carry.weak)
        return _CgRuns(
            last=cg._replace(direction=()),
            weak=vectors.select((run == _Run.RANDOM.value) | is_weaker, weak, carry.weak),
            is_singular=carry.is_singular | cg.is_truncated,
            min_curvature=jnp.fmin(carry.min_curvature, cg.energy / cg.xx),
            product_count=carry.product_count + cg.step_count,
        ), None

    zero, zeros = lax.full_like(grad_norm, 0), vectors.full_like(grad, 0)
    start = _CgRuns(
        last=conjugate_gradient.init_cg(dtype, lambda vector: vector, zeros)._replace(direction=()),
        weak=WeakDirection(vector=zeros, factor=zero, slope=zero, curvature=zero),
        is_singular=zero > 0,
        min_curvature=zero + 1,
        product_count=probe_count + lax.full_like(zero, 0, np.int32),
    )
    runs, _ = lax.scan(run_cg, sharding.attach_mesh(start), jnp.arange(len(_Run), dtype=np.int32))
    newton_step = vectors.materialize(vectors.scale(grad_norm, runs.last.x))
    # A variable with a slope and no curvature is invisible to CG.
    g, d = compute_gradient(runs.product_count), vectors.recompute_from(jacobi, runs.product_count)
    linear = vectors.apply_mask(tuple(~(block > 0) for block in d), g)
    linear_direction = normalize_weak_direction(linear, zero, compute_gradient(linear))
    has_linear = linear_direction.slope < 0
    is_linear = has_linear & (compute_gain(linear_direction) > compute_gain(runs.weak))
    weak = vectors.select(is_linear, linear_direction, runs.weak)
    return QuadraticModel(
        diagonal=jacobi,
        newton_step=newton_step,
        predicted_decrease=-0.5 * vectors.dot(dtype, compute_gradient(newton_step), newton_step),
        weak_direction=weak.vector,
        weak_slope=weak.slope,
        weak_curvature=weak.curvature,
        is_singular=runs.is_singular | has_linear,
        min_curvature=runs.min_curvature,
        factorization=None,
        product_count=runs.product_count,
        is_complete=is_complete,
    )


def _refine_direction(
    weak: WeakDirection, truncated: conjugate_gradient.CgState, step: conjugate_gradient.CgState
) -> tuple[Vector, Array]:
    """A multiple of p − tq with q = D⁻¹Hp, and its curvature, which t minimizes while ‖tq‖ ≤ ‖p‖.

    `weak` holds a multiple of p, and `step` one of q.
    """
    qq = where(step.is_truncated, step.pp, step.energy * step.curvature)
    t = 1 / maximum(step.curvature, lax.sqrt(qq / truncated.pp))
    curvature = truncated.curvature * truncated.pp + t * qq * (t * step.curvature - 2)
    q = vectors.select(step.is_truncated, step.direction, vectors.scale(step.curvature, step.x))
    refined = vectors.add_scaled(weak.vector, -t * weak.factor, q)
    return refined, weak.factor * curvature * weak.factor
