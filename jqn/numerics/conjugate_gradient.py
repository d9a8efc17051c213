"""Preconditioned conjugate gradients for Ax = b (Nocedal and Wright, Algorithms 5.3 and 7.2).

    α = rᵀz / pᵀAp      x += αp      r −= αAp      z = M⁻¹r      β = rᵀz / (rᵀz)₋      p = z + βp

r is the residual b − Ax, p the direction and M the preconditioner. The norms of x and p in M follow
from recurrences, so M itself is never applied.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jqn.numerics import sharding, vectors
from jqn.numerics.precision import get_eps
from jqn.numerics.scalars import maximum, where
from jqn.numerics.vectors import Operator, Vector

# Rounding error makes CG take several times n steps on an ill-conditioned problem.
_STEPS_PER_VARIABLE, _MAX_STEPS = 5, 1000


class CgState(NamedTuple):
    x: Vector
    residual: Vector  # after a truncation, A times the direction
    direction: Vector
    rz: Array  # rᵀM⁻¹r
    xx: Array  # xᵀMx
    xp: Array  # xᵀMp
    pp: Array  # pᵀMp
    energy: Array  # xᵀAx
    curvature: Array  # pᵀAp / pᵀMp, for the last p that A was applied to
    max_curvature: Array
    step_count: Array
    is_truncated: Array  # at the radius, or at a `direction` without positive curvature


def choose_max_steps(size: int) -> int:
    """For one step of a truncated Newton method."""
    return min(_STEPS_PER_VARIABLE * size, _MAX_STEPS)


def init_cg(dtype: Any, precondition: Operator, b: Vector) -> CgState:
    z = precondition(b)
    rz = vectors.dot(dtype, b, z)
    zero = lax.full_like(rz, 0)
    state = CgState(
        x=vectors.full_like(b, 0),
        residual=b,
        direction=z,
        rz=rz,
        xx=zero,
        xp=zero,
        pp=rz,
        energy=zero,
        curvature=zero,
        max_curvature=zero,
        step_count=lax.full_like(rz, 0, np.int32),
        is_truncated=lax.full_like(rz, False, bool),
    )
    return sharding.mark_varying(state)


def take_cg_step(
    state: CgState,
    product: Operator,
    precondition: Operator,
    min_curvature_ratio: float,
    radius: Array | None = None,
) -> CgState:
    """One iteration. A direction without positive curvature truncates the solve.

    With a `radius`, which bounds x in the norm of M, x then moves to the boundary (Steihaug's
    rule). Without one, x and the direction stay, and positive means above `min_curvature_ratio`
    times the largest curvature so far.
    """
    p, xx, xp, pp = state.direction, state.xx, state.xp, state.pp
    ap = product(p)
    pap = vectors.dot(pp.dtype, p, ap)
    alpha = state.rz / pap
    if radius is None:
        is_truncated = ~(pap > min_curvature_ratio * state.max_curvature * pp)
        alpha = where(is_truncated, 0, alpha)
    else:
        slack = maximum(radius * radius - xx, 0)
        max_alpha = slack / (xp + lax.sqrt(xp * xp + pp * slack))
        is_truncated = ~((pap > 0) & (alpha < max_alpha))
        alpha = where(is_truncated, max_alpha, alpha)
    # Selected first, so that the residual is updated in place and z can take the buffer of Ap.
    residual = vectors.select(is_truncated, ap, vectors.add_scaled(state.residual, -alpha, ap))
    z = precondition(residual)
    rz = where(is_truncated, state.rz, vectors.dot(pp.dtype, residual, z))
    beta, new_xp = rz / state.rz, xp + alpha * pp
    return CgState(
        x=vectors.add_scaled(state.x, alpha, p),
        residual=residual,
        direction=vectors.select(is_truncated, p, vectors.add_scaled(z, beta, p)),
        rz=rz,
        xx=xx + alpha * (xp + new_xp),
        xp=beta * new_xp,
        pp=where(is_truncated, pp, rz + beta * beta * pp),
        energy=state.energy + alpha * state.rz,
        curvature=pap / pp,
        max_curvature=maximum(state.max_curvature, pap / pp),
        step_count=state.step_count + 1,
        is_truncated=is_truncated,
    )


def solve_truncated_cg(
    product: Operator,
    precondition: Operator,
    b: Vector,
    tolerance: Array,
    max_steps: Array | int,
    radius: Array | None = None,
) -> CgState:
    """Iterate until the residual is at most `tolerance` times b, both in the norm of M⁻¹."""
    start = init_cg(tolerance.dtype, precondition, b)

    def is_running(state: CgState) -> Array:
        is_unsolved = state.rz > tolerance * tolerance * start.rz
        return is_unsolved & ~state.is_truncated & (state.step_count < max_steps)

    def take_step(state: CgState) -> CgState:
        return take_cg_step(state, product, precondition, get_eps(b), radius)

    return lax.while_loop(is_running, take_step, sharding.attach_mesh(start))
