"""Newton's method on the KKT conditions, with the active set chosen again at each step.

An inequality is active if μ − ρu > 0, and a bound if the gradient of the Lagrangian points out of
the box (the primal-dual active-set method of Hintermüller, Ito and Kunisch, 2002). The step solves

    ∇²ℓ Δx − JᵀΔλ = −∇ℓ          J Δx = −c          ℓ = f − λᵀc

by projected CG, which stops at negative curvature. There is no line search: the result is the
iterate with the least KKT residual, and the caller decides whether to use it.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.constraints import kkt, lagrangian
from jqn.constraints.jacobian import FlatOperator, Jacobian, linearize_constraints
from jqn.constraints.problem import ConstrainedProblem, Iterate
from jqn.constraints.scales import Scales, compute_root_mean_square
from jqn.numerics import kernels, sharding, vectors
from jqn.numerics.conjugate_gradient import solve_truncated_cg
from jqn.numerics.scalars import maximum, minimum, where
from jqn.numerics.vectors import Vector
from jqn.problem.box import take_step
from jqn.second_order import products
from jqn.second_order.accuracy import ROUNDING_ULPS

# Enough for the linear convergence at a minimum where the reduced Hessian is singular.
MAX_EVAL_COUNT = 40
# A step is productive if it reduces the least residual or violation by this factor, or if fewer
# bounds stop it than any step before. The iteration ends after this many others in a row.
_MIN_REDUCTION, _MAX_UNPRODUCTIVE_COUNT = 0.7, 3
# A longer step in x / s has left the region where the scales and the quadratic model hold.
_MAX_STEP = 10.0
# An active inequality is aimed this many rounding errors inside, so that it holds as computed.
_INTERIOR_ULPS = 1
# The relative residual of CG is eps to this power, so that three steps reach rounding error.
_CG_TOLERANCE_EXPONENT = 1 / 3
# Beyond this size CG dominates the cost. Its tolerance then starts at this value, and falls with
# the KKT residual, which keeps the convergence quadratic (Nocedal and Wright, theorem 11.3).
_MIN_INEXACT_SIZE, _MAX_FORCING_TERM = 1000, 0.01
# While bounds stop the steps, a step only has to show which ones are active.
_BLOCKED_FORCING_TERM = 0.1
# Rounding error delays the finite termination of CG by about this factor.
_CG_STEPS_PER_VARIABLE = 3


class KktPoint(NamedTuple):
    iterate: Iterate
    residual: Array  # the scaled norm of stationarity, feasibility and complementarity
    row_tolerances: Array  # the change of each cᵢ that the accuracy of x explains
    multiplier_change: Array  # the least relative Δλ of a step to this point or from it


class NewtonResult(NamedTuple):
    best: KktPoint
    initial_residual: Array
    is_converged: Array  # `best` has a negligible residual, or a negligible step led to it
    eval_count: Array


class _Trial(NamedTuple):
    x: Vector
    blocked_count: Array  # of the variables that a bound stopped
    multipliers: Array
    step_norm: Array  # of the step that led here, in x / s
    multiplier_change: Array


class _NewtonState(NamedTuple):
    result: NewtonResult
    trial: _Trial
    least_violation: Array
    least_blocked_count: Array
    unproductive_count: Array
    is_running: Array


def compute_row_tolerances(
    problem: ConstrainedProblem, jacobian: Jacobian, x: Vector, scales: Scales
) -> Array:
    """The second term is for a variable that is zero at the solution."""
    rounding = ROUNDING_ULPS * problem.precision.max_eps * scales.variables
    tolerances = jacobian.estimate_row_norms(problem.tolerance * abs(problem.flatten(x)) + rounding)
    return where(lax.is_finite(tolerances), tolerances, 0)


def run_newton(
    problem: ConstrainedProblem,
    start: Iterate,
    scales: Scales,
    max_eval_count: Array,
    max_cg_steps: Array,
) -> NewtonResult:
    """With `max_eval_count` = 0 the result is `start`, with an infinite residual."""
    eps, dtype = problem.precision.max_eps, problem.objective.dtype
    is_inequality = problem.function.rows.make_inequality_mask()
    uses_differences = not products.has_reliable_hessian(
        lagrangian.make_lagrangian_objective(problem, start.multipliers)
    )

    def run_iteration(state: _NewtonState) -> _NewtonState:
        result, trial = state.result, state.trial
        x, loss = trial.x, problem.objective(trial.x)
        values, jacobian = linearize_constraints(problem, x)
        tolerances = compute_row_tolerances(problem, jacobian, x, scales)
        targets = where(is_inequality, _INTERIOR_ULPS * eps / problem.tolerance * tolerances, 0)
        scaled_values, weights = (values - targets) / scales.rows, scales.rows / scales.curvature
        is_active = ~is_inequality | (trial.multipliers * weights > scaled_values)
        multipliers = where(is_active, trial.multipliers, 0)
        normal = jacobian.scale(is_active.astype(dtype), jnp.ones_like(scales.variables))
        grad = vectors.unflatten(normal.multiply_transposed(multipliers), loss.grad)
        grad = vectors.subtract(loss.grad, grad)
        point = problem.make_point(x, loss, problem.project_gradient(x, grad))
        scaled_grad = problem.flatten(point.grad) * (scales.variables / scales.curvature)
        scaled_values = where(is_active, scaled_values, 0)
        residual = lax.sqrt((scaled_grad**2).sum() + (scaled_values**2).sum())
        residual = where(lax.is_finite(point.value + residual), residual, np.inf)

        is_first, is_best = result.eval_count == 0, residual < result.best.residual
        current = KktPoint(
            iterate=Iterate(point=point, values=values, multipliers=multipliers),
            residual=residual,
            row_tolerances=tolerances,
            multiplier_change=trial.multiplier_change,
        )
        largest_multiplier = maximum(abs(multipliers * weights).max(), 1)
        is_negligible = residual <= eps * largest_multiplier * len(scaled_grad) ** 0.5
        is_negligible |= trial.step_norm <= problem.tolerance
        is_negligible &= trial.multiplier_change <= problem.tolerance**0.5
        violation = abs(scaled_values).max()
        is_productive = residual < _MIN_REDUCTION * result.best.residual
        is_productive |= (problem.tolerance < violation) & (
            violation < _MIN_REDUCTION * state.least_violation
        )
        is_shrinking = (trial.blocked_count > 0) & (trial.blocked_count < state.least_blocked_count)
        is_productive |= is_shrinking
        unproductive_count = where(is_productive, 0, state.unproductive_count + 1)
        result = NewtonResult(
            best=vectors.select(is_best, current, result.best),
            initial_residual=where(is_first, residual, result.initial_residual),
            is_converged=is_negligible & (residual <= problem.tolerance**0.5),
            eval_count=result.eval_count + 1,
        )
        is_running = ~result.is_converged & (residual < np.inf)
        is_running &= unproductive_count < _MAX_UNPRODUCTIVE_COUNT
        remaining_count = max_eval_count - result.eval_count
        is_running &= remaining_count > (2 if uses_differences else 0)

        def take_newton_step() -> tuple[_Trial, Array]:
            # The gradient after a projected step is no guide to the bounds to leave.
            is_bound = problem.find_active_bounds(x)
            is_free = ~is_bound | ((scaled_grad != 0) & (state.trial.blocked_count == 0))
            system = kkt.factorize_jacobian(problem, jacobian, scales, is_active, is_free)
            multiply = _make_hessian_product(
                problem, current.iterate, grad, scales, system, uses_differences
            )
            max_steps = minimum(max_cg_steps, _CG_STEPS_PER_VARIABLE * len(is_free))
            if uses_differences:  # two products are outside CG
                max_steps = minimum(max_steps, remaining_count - 3)
            tolerance = jnp.asarray(eps**_CG_TOLERANCE_EXPONENT, dtype)
            if len(is_free) >= _MIN_INEXACT_SIZE:
                reduction = jnp.fmin(residual / result.initial_residual, 1)
                tolerance = maximum(tolerance, _MAX_FORCING_TERM * reduction)
                tolerance = where(state.trial.blocked_count > 0, _BLOCKED_FORCING_TERM, tolerance)
            step, change, product_count = _solve_newton_system(
                system,
                multiply,
                where(is_free, -scaled_grad, 0),
                -scaled_values,
                max_steps,
                tolerance,
            )
            updated = multipliers + where(is_active, change / weights, 0)
            updated = where(is_inequality & (updated < 0), 0, updated)
            step_norm, is_local = abs(step).max(), compute_root_mean_square(step) <= _MAX_STEP
            step = where(is_local, step * system.column_factors, np.nan)
            moved = take_step(x, vectors.unflatten(step, grad), problem.box)
            is_blocked = problem.find_active_bounds(moved) & (step != 0)
            trial = _Trial(
                x=moved,
                blocked_count=is_blocked.sum(dtype=np.int32),
                multipliers=updated,
                step_norm=step_norm,
                multiplier_change=abs((updated - multipliers) * weights).max() / largest_multiplier,
            )
            return problem.objective.mark_varying((trial, product_count * uses_differences))

        no_step = problem.objective.mark_varying((trial, jnp.zeros((), np.int32)))
        trial, product_count = kernels.run_branch(is_running, take_newton_step, lambda: no_step)
        change = result.best.multiplier_change
        change = where(is_best, jnp.fmin(change, trial.multiplier_change), change)
        return _NewtonState(
            result=result._replace(
                best=result.best._replace(multiplier_change=change),
                eval_count=result.eval_count + product_count,
            ),
            trial=trial,
            least_violation=jnp.fmin(violation, state.least_violation),
            least_blocked_count=where(
                is_shrinking, state.trial.blocked_count, state.least_blocked_count
            ),
            unproductive_count=unproductive_count,
            is_running=is_running & lax.is_finite(problem.flatten(trial.x).sum()),
        )

    inf, count = jnp.full((), np.inf, dtype), jnp.zeros((), np.int32)
    unevaluated = KktPoint(start, inf, jnp.zeros_like(start.values), inf)
    first = _NewtonState(
        result=NewtonResult(unevaluated, inf, jnp.array(False), count),
        trial=_Trial(start.point.x, count, start.multipliers, inf, inf),
        least_violation=inf,
        least_blocked_count=count + np.iinfo(np.int32).max,
        unproductive_count=count,
        is_running=max_eval_count > 0,
    )
    first = sharding.mark_varying(problem.objective.mark_varying(first))
    return lax.while_loop(lambda state: state.is_running, run_iteration, first).result


def _solve_newton_system(
    system: kkt.ActiveJacobian,
    multiply: FlatOperator,
    b: Array,
    d: Array,
    max_steps: Array,
    tolerance: Array,
) -> tuple[Array, Array, Array]:
    """Δx / s, Δμ / κ, and the number of Hessian products."""

    def solve_reduced(reduced: Array) -> tuple[Array, Array]:
        cg = solve_truncated_cg(
            lambda v: (system.project(multiply(v[0])),),
            lambda v: v,
            (reduced,),
            tolerance,
            max_steps,
        )
        return cg.x[0], cg.step_count + 2

    return system.solve_kkt(multiply, b, d, solve_reduced)


def _make_hessian_product(
    problem: ConstrainedProblem,
    iterate: Iterate,
    grad: Vector,
    scales: Scales,
    system: kkt.ActiveJacobian,
    uses_differences: bool,
) -> FlatOperator:
    """The product with the scaled ∇²ℓ over the free variables. `grad` is ∇ℓ."""
    objective = lagrangian.make_lagrangian_objective(problem, iterate.multipliers)
    if uses_differences:
        product = products.make_difference_product(
            objective,
            iterate.point._replace(loss_grad=grad),
            vectors.unflatten(scales.variables, grad),
            jnp.asarray(problem.precision.max_eps**0.5, objective.dtype),
            problem.box,
        )
    else:
        product = products.make_hessian_product(objective, iterate.point.x)

    def multiply(vector: Array) -> Array:
        step = vectors.unflatten(system.column_factors * vector, grad)
        return system.scale_gradient(problem.flatten(product(step)), scales)

    return multiply
