"""Newton steps on x, for derivatives whose right-hand side `refinement` cannot correct.

JAX forms that of a second or higher derivative outside the linear solve. And finite differences
are taken once for all tangents, since a host callback need not support `vmap`. So x must be refined
before, and its error is then that of rounding.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.implicit_diff.hidden_curvature import search_hidden_curvature
from jqn.implicit_diff.linear_system import HessianSystem, make_system
from jqn.implicit_diff.local_model import AutodiffModel, DifferenceModel, Differences
from jqn.implicit_diff.refinement import MAX_ESTIMATED_ERROR, MAX_ROUND_COUNT, compute_norms
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.result_arrays import is_at_minimum
from jqn.minimizer.state import MinimizerState
from jqn.numerics import sharding, vectors
from jqn.numerics.vectors import Operator, Vector
from jqn.problem import box
from jqn.second_order.accuracy import MAX_RELATIVE_ERROR, LinearSolution
from jqn.second_order.differences import needs_differences
from jqn.tracing.closure import TracedFunction


class _NewtonState(NamedTuple):
    x: Vector
    differences: Differences
    step_count: Array
    is_pending: Array


@jax.jit
@sharding.with_argument_mesh
def compute_newton_step(
    loss: TracedFunction, minimizer: Minimizer, state: MinimizerState
) -> Vector:
    """From the gradient in float64. It is zero unless it is an accurate, small correction of x."""
    objective, point = minimizer.objective, state.point
    zero = vectors.full_like(point.x, 0)
    if needs_differences(objective):
        return zero
    model = AutodiffModel(loss, objective, len(point.aux))
    system = make_system(minimizer, state, model, point.x)
    if not system.can_refine:
        return zero
    compute_residual = _make_residual(system, lambda x: model.compute_gradient({}, x))
    solution = system.solve(system.call_in_float64(compute_residual, system.x), jnp.array(True))
    step = _get_step(system, solution)
    step_norm, x_norm = vectors.reduce(objective.dtype, max_norms=[step, point.x])
    is_valid = is_at_minimum(state) & solution.is_solved & (step_norm < MAX_RELATIVE_ERROR * x_norm)
    return vectors.select(is_valid, vectors.cast(step, like=point.x), zero)


def refine_differences(
    model: DifferenceModel, minimizer: Minimizer, state: MinimizerState
) -> DifferenceModel:
    """`model`, measured again after each Newton step while H⁻¹ can amplify the error of x.

    The last step is not taken, and gives the `x_error` of the result.
    """
    objective, constraints = minimizer.objective, lax.stop_gradient(minimizer.constraints)
    start_x = state.point.x

    def take_step(old: _NewtonState, step: Vector) -> _NewtonState:
        x = box.take_step(old.x, step)
        x = x if constraints is None else constraints.map_blocks(box.Box.clip, x)
        differences = model.compute_differences(x)._replace(x_error=old.differences.x_error)
        new = old._replace(x=x, differences=differences, step_count=old.step_count + 1)
        return objective.mark_varying(new)

    def run_round(old: _NewtonState) -> _NewtonState:
        system = make_system(minimizer, state, model.with_differences(old.differences), old.x)
        compute_residual = _make_residual(
            system, lambda x: objective(vectors.cast(x, like=start_x)).grad
        )
        solution, has_hidden_curvature = search_hidden_curvature(
            system, compute_residual, compute_residual(old.x), jnp.array(True)
        )
        step = _get_step(system, solution)
        step_norm, x_norm = compute_norms(solution.diagonal, (step, vectors.promote(start_x)), ())
        x_error = jnp.where(step_norm == 0, 0, step_norm / x_norm)
        # A large step is that of a degenerate minimum or of x = 0, unless H is ill-conditioned.
        is_small = x_error < MAX_RELATIVE_ERROR
        counted_error = jnp.where(is_small, x_error, objective.precision.step_tolerance)
        is_amplified = solution.inverse_norm * counted_error > MAX_ESTIMATED_ERROR
        is_amplified &= is_at_minimum(state)
        is_valid = solution.is_solved | is_small  # the next step shows the error of this one
        is_converging = (old.step_count == 0) | (x_error < old.differences.x_error / 2)
        is_pending = is_amplified & is_valid & is_converging & (old.step_count < MAX_ROUND_COUNT)
        # No step shows the error of x along a curvature that the differences cannot measure.
        x_error = jnp.where(has_hidden_curvature, np.inf, jnp.where(is_amplified, x_error, 0))
        new = old._replace(
            differences=old.differences._replace(x_error=x_error),
            is_pending=is_pending & ~has_hidden_curvature,
        )
        return vectors.update_if(new.is_pending, take_step, objective.mark_varying(new), step)

    start = _NewtonState(start_x, model.differences, jnp.zeros((), np.int32), jnp.array(True))
    end = lax.while_loop(lambda carry: carry.is_pending, run_round, objective.mark_varying(start))
    margin = MAX_RELATIVE_ERROR / MAX_ESTIMATED_ERROR  # for a single sample
    x_error = margin * end.differences.x_error
    return model.with_differences(end.differences._replace(x_error=x_error))


def _make_residual(system: HessianSystem, compute_gradient: Operator) -> Operator:
    """The function from x to the gradient by the free components."""
    active_set = system.active_set
    return lambda x: active_set.compute_residual(active_set.constraints, compute_gradient(x))


def _get_step(system: HessianSystem, solution: LinearSolution[Vector]) -> Vector:
    """The Newton step, from the `solution` for the gradient."""
    return system.active_set.zero_active(vectors.map_blocks(lax.neg, solution.x))
