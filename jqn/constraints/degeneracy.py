"""Where the solution of a constrained problem has no derivative (Fiacco, 1983, theorem 3.2.2).

An inequality that holds with equality and has no multiplier is weakly active. The solution then has
only one-sided derivatives, unless the other active constraints imply that one.

Redundant constraints have a y ≠ 0 with Jᵀy = 0, so their multipliers are not unique. The solution
has a derivative by an input θ only if they stay consistent, which needs yᵀ ∂c/∂θ = 0.
"""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.constraints import kkt
from jqn.constraints.jacobian import linearize_constraints
from jqn.constraints.newton import compute_row_tolerances
from jqn.constraints.problem import ConstrainedProblem, Iterate
from jqn.constraints.scales import Scales
from jqn.implicit_diff.active_set import ActiveSet
from jqn.implicit_diff.local_model import IndexedArrays, replace_items
from jqn.numerics import sharding, vectors
from jqn.problem.gradients import DIFFERENTIATION_ERRORS
from jqn.second_order.accuracy import ROUNDING_ULPS

# Newton's method leaves a few times the rounding error in a scaled multiplier or constraint.
_WEAK_ULPS = 4 * ROUNDING_ULPS


class Degeneracy(NamedTuple):
    has_weak_row: Array
    has_redundant_row: Array
    is_inconsistent: IndexedArrays  # for each element of each input


def find_active_rows(problem: ConstrainedProblem, iterate: Iterate, scales: Scales) -> Array:
    """The equalities, and the inequalities with a multiplier above rounding error."""
    scaled = iterate.multipliers * (scales.rows / scales.curvature)
    is_positive = scaled > _WEAK_ULPS * problem.precision.max_eps
    return ~problem.function.rows.make_inequality_mask() | is_positive


def find_free_variables(problem: ConstrainedProblem, x: vectors.Vector) -> Array:
    is_free, is_frozen = ~problem.find_active_bounds(x), problem.objective.is_frozen
    return is_free if is_frozen is None else is_free & ~vectors.flatten(is_frozen, bool)


def get_residual_tolerance(problem: ConstrainedProblem) -> float:
    """A relative residual far above that of a solve with JJᵀ, and far below a real one."""
    return problem.precision.max_eps ** (1 / 3)


@jax.jit(static_argnums=3)
@sharding.with_argument_mesh
def find_degeneracy(
    problem: ConstrainedProblem, iterate: Iterate, scales: Scales, indices: tuple[int, ...]
) -> Degeneracy:
    """`indices` are those of the inputs θ among the leaves of `problem`."""
    x, eps, limit = iterate.point.x, problem.precision.max_eps, get_residual_tolerance(problem)
    values, jacobian = linearize_constraints(problem, x)
    is_active, is_free = find_active_rows(problem, iterate, scales), find_free_variables(problem, x)
    tolerances = compute_row_tolerances(problem, jacobian, x, scales)
    is_weak = ~is_active & (values <= jnp.minimum(tolerances, _WEAK_ULPS * eps * scales.rows))
    weights, other_weights = (vectors.make_pseudorandom((values,), seed)[0] for seed in (0, 1))

    def find_null_vector(is_included: Array) -> Array:
        """A y with Jᵀy = 0 that is nonzero in each row that the others imply."""
        system = kkt.factorize_jacobian(problem, jacobian, scales, is_included, is_free)
        vector = jnp.where(is_included, weights, 0)
        vector -= system.solve_least_squares(system.jacobian.multiply_transposed(vector))
        return jnp.where(abs(vector) > limit, vector, 0)

    null_vector = find_null_vector(is_active | is_weak)
    is_inconsistent = _find_inconsistent_inputs(
        problem,
        iterate,
        jnp.stack([null_vector, null_vector * weights, null_vector * other_weights]) / scales.rows,
        indices,
    )
    has_weak_row = is_weak.any()
    if any(problem.function.rows.is_inequality):
        active = kkt.factorize_jacobian(problem, jacobian, scales, is_active, is_free)
        weak_rows = jacobian.scale(jnp.where(is_weak, 1 / scales.rows, 0), active.column_factors)
        normal = weak_rows.multiply_transposed(weights)
        has_weak_row &= abs(active.project(normal)).max() > limit * abs(normal).max()
    return Degeneracy(has_weak_row, (null_vector != 0).any(), is_inconsistent)


def _find_inconsistent_inputs(
    problem: ConstrainedProblem, iterate: Iterate, rows: Array, indices: tuple[int, ...]
) -> IndexedArrays:
    """`rows` holds y, and then vectors of its size whose terms do not cancel."""
    leaves, structure = jax.tree.flatten(problem)
    point, limit = iterate.point, get_residual_tolerance(problem)
    active_set = ActiveSet(problem.box, point.x, point.loss_grad)

    def combine_constraints(theta: IndexedArrays) -> Array:
        perturbed = jax.tree.unflatten(structure, replace_items(leaves, theta))
        x = active_set.move_to_bounds(perturbed.box, point.x)
        return (rows * perturbed.evaluate_constraints(x)[None]).sum(1)

    theta = {index: jnp.asarray(leaves[index]) for index in indices}
    differentiate: Any = jax.jacfwd if problem.objective.autodiff_mode == "forward" else jax.jacrev
    with contextlib.suppress(*DIFFERENTIATION_ERRORS):
        slopes = differentiate(combine_constraints)(theta)
        return {i: abs(s[0]) > limit * abs(s[1:]).max(0) for i, s in slopes.items()}
    return {i: lax.broadcast((rows != 0).any(), leaf.shape) for i, leaf in theta.items()}
