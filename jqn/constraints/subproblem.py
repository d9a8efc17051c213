"""How accurately to solve a subproblem, and the parameters of the next one.

A multiplier update raises the dual function by about ρ‖t‖². The error that a subproblem leaves need
only be small beside that (Rockafellar, 1976, criterion B). The method's predicted decrease stands
for the error, so the test depends on no scale.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.constraints import scales as scaling
from jqn.constraints.lagrangian import Penalty
from jqn.constraints.problem import ConstrainedProblem
from jqn.constraints.scales import Scales
from jqn.constraints.state import Phase, Subproblem
from jqn.minimizer.state import MinimizerState
from jqn.numerics import vectors
from jqn.numerics.scalars import maximum, where
from jqn.numerics.vectors import Vector

# ρ / κ at first, and the factor that raises ρ (Birgin and Martínez, 2014, section 12.4).
_INITIAL_PENALTY, _PENALTY_GROWTH = 10.0, 10.0
# ρ is raised unless ‖t‖ has fallen by this factor. It has stalled unless by the second.
REQUIRED_REDUCTION, STALLED_REDUCTION = 0.25, 0.9
# ρ / κ is at most eps to this power. Beyond it, the rounding error ρ eps² of the penalty would
# exceed a decrease of f that the default rule requires to be resolved.
_MAX_PENALTY_EXPONENT = -1.25
_INITIAL_ACCURACY = 0.01
# A subproblem also ends at this fraction of its total decrease, as it must if t is zero.
_DECREASE_FRACTION = 1e-4
# The predicted decrease can be too small, so a test must hold for a number of consecutive steps,
# plus a fraction of all steps.
_ACCURATE_RUN = 2, 0.1
# A subproblem is interrupted to renew its scales and try Newton's method: after the first step,
# which is enough for a warm start or a quadratic program, and then after this doubling number.
_MIN_INTERVAL = 100
# L can be unbounded below while ρ is small. Beyond this scaled violation, a subproblem is taken to
# diverge. It is a multiple of the violation that a step of length ‖x‖ causes.
_MAX_VIOLATION = 10.0
# Beyond the largest float to this power, the next scales and penalty could overflow.
_OVERFLOW_EXPONENT = 0.75
# Once x has grown by this factor, the ρ that suited the old scales says nothing.
_UNRELATED_GROWTH = 10.0
# Restoration ends when it has reduced the violation by this factor.
_RESTORED_FRACTION = 1e-3


def init_subproblem(problem: ConstrainedProblem, x: Vector) -> Subproblem:
    dtype = problem.objective.dtype
    zeros = jnp.zeros(problem.function.rows.row_count, dtype)
    zero, count = jnp.zeros((), dtype), jnp.zeros((), np.int32)
    # The least weight keeps the first evaluation from overflowing before the scales are known.
    weight = zero + jnp.finfo(dtype).tiny
    return Subproblem(
        phase=count + Phase.START.value,
        penalty=Penalty(multipliers=zeros, rows=zeros + 1, weight=weight, loss_weight=zero + 1),
        scales=scaling.init_scales(problem.flatten(x), zeros),
        initial_x=x,
        starts_at_kkt_point=count > 0,
        initial_residual=zero + np.inf,
        accuracy=zero + _INITIAL_ACCURACY,
        max_steps=count + 1,
        earlier_count=count,
        stall_count=count,
        failure_count=count,
    )


def compute_norm(residuals: Array) -> Array:
    return lax.sqrt((residuals * residuals).sum())


def measure_violation(problem: ConstrainedProblem, scales: Scales, values: Array) -> Array:
    return compute_norm(problem.function.compute_violations(values) / scales.rows)


def is_accurate(
    problem: ConstrainedProblem, subproblem: Subproblem, inner: MinimizerState, residuals: Array
) -> Array:
    """Whether the subproblem is solved well enough for a multiplier update."""
    setup, termination = inner.setup, inner.termination
    predicted = where(setup.model_step_size > 0, setup.model_step_size * abs(setup.slope), np.inf)
    dual_gain = subproblem.penalty.weight * (residuals * residuals).sum()
    dual_gain = where(abs(residuals).max() > problem.tolerance, dual_gain, 0)
    total_decrease = termination.initial_value - inner.point.value
    # Within the noise, restarts would only keep the candidate test from ending the subproblem.
    total_decrease = where(
        _DECREASE_FRACTION * total_decrease > termination.noise, total_decrease, 0
    )
    limit = maximum(dual_gain, (_DECREASE_FRACTION / _INITIAL_ACCURACY) * total_decrease)
    return predicted < subproblem.accuracy * limit


def has_accurate_run(inner: MinimizerState, accurate_step_count: Array) -> Array:
    step_count = inner.termination.total_step_count.astype(np.float32)
    return (
        accurate_step_count.astype(np.float32) >= _ACCURATE_RUN[0] + _ACCURATE_RUN[1] * step_count
    )


def has_diverged(
    problem: ConstrainedProblem, subproblem: Subproblem, inner: MinimizerState, residuals: Array
) -> Array:
    """A violation within the accuracy of x shows an unbounded problem instead."""
    violation = abs(residuals).max()
    growth = inner.point.x_norm / subproblem.scales.variables.max()
    limit = _MAX_VIOLATION * problem.objective.layout.size**0.5
    return ~(violation <= maximum(problem.tolerance**0.5 * growth, limit))


def should_end(
    problem: ConstrainedProblem,
    subproblem: Subproblem,
    inner: MinimizerState,
    residuals: Array,
    accurate_step_count: Array,
) -> Array:
    """Whether to end a subproblem that its minimizer would continue."""
    is_optimized = has_accurate_run(inner, accurate_step_count)
    is_optimized |= inner.termination.total_step_count >= subproblem.max_steps
    is_optimized |= has_diverged(problem, subproblem, inner, residuals)
    is_restored = compute_norm(residuals) <= _RESTORED_FRACTION * subproblem.initial_residual
    return (
        subproblem.is_in_phase(Phase.START)
        | (subproblem.is_in_phase(Phase.OPTIMIZATION) & is_optimized)
        | (subproblem.is_in_phase(Phase.RESTORATION) & is_restored)
    )


def rescale(subproblem: Subproblem, scales: Scales, is_too_weak: Array) -> Subproblem:
    """With other scales. ρ / κ stays, unless that would raise the penalty on c.

    If the penalty `is_too_weak`, it must not fall either.
    """
    old, penalty = subproblem.scales, subproblem.penalty
    row_ratio = jnp.exp(jnp.log(scales.rows / old.rows).mean())
    weight = jnp.fmin(
        penalty.weight * row_ratio**2, penalty.weight / old.curvature * scales.curvature
    )
    weight = where(is_too_weak, penalty.weight * row_ratio**2, weight)
    is_fresh = (old.length == 0) | (old.has_grown(scales.origin, _UNRELATED_GROWTH) & ~is_too_weak)
    weight = jnp.fmax(where(is_fresh, 0, weight), _INITIAL_PENALTY * scales.curvature)
    return subproblem._replace(
        scales=scales,
        penalty=penalty._replace(rows=scales.rows, weight=weight),
        initial_residual=where(is_fresh, np.inf, subproblem.initial_residual / row_ratio),
    )


def update_penalty(
    problem: ConstrainedProblem,
    subproblem: Subproblem,
    residuals: Array,
    is_solved: Array,
    is_verified: Array,
) -> Subproblem:
    """After a subproblem that `is_solved`, or else was interrupted, and ended at `residuals`."""
    norm, previous = compute_norm(residuals), subproblem.initial_residual
    is_significant = is_solved & (abs(residuals).max() > problem.tolerance)
    is_slow = (is_significant | is_verified) & (norm > REQUIRED_REDUCTION * previous)
    is_stalled = is_significant & (norm > STALLED_REDUCTION * previous)
    subproblem = vectors.select(is_slow, raise_penalty(subproblem), subproblem)
    return subproblem._replace(
        initial_residual=where(is_solved, norm, previous),
        # The subproblem may have been too inaccurate to reduce t.
        accuracy=where(is_slow, subproblem.accuracy / _PENALTY_GROWTH, subproblem.accuracy),
        stall_count=where(is_stalled | ~is_solved, subproblem.stall_count + is_stalled, 0),
    )


def is_penalty_excessive(problem: ConstrainedProblem, subproblem: Subproblem) -> Array:
    relative_weight = subproblem.penalty.weight / subproblem.scales.curvature
    return relative_weight > problem.precision.max_eps**_MAX_PENALTY_EXPONENT


def extend_interval(subproblem: Subproblem, is_solved: Array) -> Subproblem:
    max_steps = where(is_solved, subproblem.max_steps, 2 * subproblem.max_steps)
    return subproblem._replace(max_steps=maximum(max_steps, _MIN_INTERVAL))


def is_unbounded(inner: MinimizerState, initial_norm: Array) -> Array:
    """Whether x has grown beyond all digits of its start, and f or x² is about to overflow."""
    point, limits = inner.point, jnp.finfo(inner.point.value.dtype)
    size = maximum(-point.value, point.x_norm * point.x_norm)
    return (limits.eps * point.x_norm > initial_norm) & (size > limits.max**_OVERFLOW_EXPONENT)


def start_at(subproblem: Subproblem, phase: Phase, x: Vector, multipliers: Array) -> Subproblem:
    is_optimizing = phase == Phase.OPTIMIZATION
    penalty = subproblem.penalty._replace(
        multipliers=multipliers,
        rows=subproblem.scales.rows,
        loss_weight=lax.full_like(subproblem.penalty.loss_weight, is_optimizing),
    )
    return subproblem._replace(
        phase=lax.full_like(subproblem.phase, phase.value),
        penalty=penalty,
        initial_x=x,
        starts_at_kkt_point=jnp.zeros_like(subproblem.starts_at_kkt_point),
        stall_count=subproblem.stall_count * is_optimizing,
    )


def raise_penalty(subproblem: Subproblem) -> Subproblem:
    weight = _PENALTY_GROWTH * subproblem.penalty.weight
    return subproblem._replace(penalty=subproblem.penalty._replace(weight=weight))
