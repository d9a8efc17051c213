"""The solution of a constrained problem as a stationary point of ℓ(x, λ) = f − λᵀc.

The rule of `implicit_diff` needs only that a gradient stays zero over the free components. So it
applies to ℓ as it stands, if the multiplier of an inactive constraint counts as held at a bound of
zero. Only the linear system differs: the Hessian of ℓ is the KKT matrix, which is indefinite.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.constraints import degeneracy, kkt, lagrangian
from jqn.constraints.jacobian import FlatOperator, linearize_constraints, make_pullback
from jqn.constraints.minimizer import ConstrainedMinimizer, get_base_fields
from jqn.constraints.problem import ConstrainedProblem
from jqn.constraints.scales import Scales
from jqn.constraints.state import get_iterate
from jqn.implicit_diff import linear_system
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.state import MinimizerState
from jqn.numerics import vectors
from jqn.numerics.scalars import where
from jqn.numerics.vectors import Vector
from jqn.problem.box import Box, BoxConstraints
from jqn.problem.gradients import trace_gradient
from jqn.problem.objective import Objective
from jqn.second_order.accuracy import LinearSolution
from jqn.tracing.closure import trace_function


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class KktProblem(Minimizer):
    """`objective` is ℓ, whose last block is λ, and `constraints` is the box of x and λ."""

    problem: ConstrainedProblem
    scales: Scales


def make_kkt_problem(
    minimizer: ConstrainedMinimizer, state: MinimizerState
) -> tuple[KktProblem, MinimizerState]:
    """What `implicit.with_derivatives` needs, for a `state` that has no derivative."""
    problem, iterate = minimizer.problem, get_iterate(state)
    scales, point = state.method_state.subproblem.scales, iterate.point
    is_active = degeneracy.find_active_rows(problem, iterate, scales)
    multipliers = where(is_active, iterate.multipliers, 0)
    multiplier_box = Box(where(is_active, -np.inf, jnp.zeros_like(multipliers)), None, None)
    box = problem.box or BoxConstraints(
        boxes=(Box(None, None, None),) * len(point.x),
        max_width=jnp.float32(np.inf),
        is_valid=jnp.array(True),
    )
    changes: dict[str, Any] = {
        "objective": _trace_lagrangian(problem, multipliers),
        "constraints": dataclasses.replace(box, boxes=(*box.boxes, multiplier_box)),
    }
    constant = lax.stop_gradient(problem)
    # Its sign tells which of two equal bounds is active.
    grad = vectors.subtract(point.loss_grad, make_pullback(constant, point.x)[1](multipliers))
    point = point._replace(
        x=(*point.x, multipliers),
        grad=(*point.grad, 0 * multipliers),
        loss_grad=(*grad, -iterate.values),
    )
    return (
        KktProblem(**get_base_fields(minimizer) | changes, problem=constant, scales=scales),
        state._replace(point=point, method_state=None, trace=None),
    )


def _trace_lagrangian(problem: ConstrainedProblem, multipliers: Array) -> Objective:
    objective, layout = problem.objective, problem.objective.layout
    inputs = [*objective.function.input_types, multipliers]
    source = dataclasses.replace(objective, function=objective.function.get_source())
    operands = lagrangian.lower_precision(dataclasses.replace(problem, objective=source))
    if objective.has_supplied_gradient:
        function, _ = trace_function(_evaluate_with_gradient, operands, inputs, lift_numbers=False)
    else:
        # JAX's cache of traces must tell losses apart by their rules.
        loss = dataclasses.replace(operands.objective, function=_add_rules(operands.objective))
        operands = dataclasses.replace(operands, objective=loss)
        function, _ = trace_function(
            _evaluate_value, operands, inputs, is_differentiated=True, lift_numbers=False
        )
        function = trace_gradient(function, inputs, objective.autodiff_mode)
    return Objective(
        function,
        dataclasses.replace(
            layout,
            shapes=(*layout.shapes, multipliers.shape),
            dtypes=(*layout.dtypes, multipliers.dtype),
            groups=(*layout.groups, (len(layout.shapes),)),
        ),
        has_custom_gradient=lagrangian.has_custom_gradient(problem),
        has_supplied_gradient=objective.has_supplied_gradient,
        autodiff_mode=objective.autodiff_mode,
    )


def _add_rules(objective: Objective) -> Any:
    return objective.function.with_rules_in_key()


def _evaluate_value(problem: ConstrainedProblem, inputs: list[Array]) -> tuple[Array, list[Array]]:
    *leaves, multipliers = inputs
    value, *aux = problem.objective.function(leaves)
    values = problem.function(leaves, multipliers.dtype)
    return (value - (multipliers * values).sum()).astype(problem.value_dtype), aux


def _evaluate_with_gradient(problem: ConstrainedProblem, inputs: list[Array]) -> tuple[Any, ...]:
    *leaves, multipliers = inputs
    layout = problem.objective.layout
    value, grad, (values, *aux) = lagrangian.evaluate_lagrangian(
        problem, multipliers, layout.pack(leaves)
    )
    return value.astype(problem.value_dtype), layout.unpack_gradient(grad), -values, aux


@dataclasses.dataclass(frozen=True, kw_only=True)
class KktSystem(linear_system.HessianSystem):
    minimizer: KktProblem

    def solve(self, b: Vector, is_strict: Array) -> LinearSolution[Vector]:
        """(dx, dλ). The diagonal is that of the scaled system, and zero for λ."""
        problem, scales = self.minimizer.problem, self.minimizer.scales
        *blocks, multipliers = self.state.point.x
        x, like = tuple(blocks), b[:-1]
        system = kkt.factorize_jacobian(
            problem,
            linearize_constraints(problem, x)[1],
            scales,
            (multipliers != 0) | ~problem.function.rows.make_inequality_mask(),
            degeneracy.find_free_variables(problem, x),
        )
        columns, rows = system.column_factors, system.row_factors

        def multiply(vector: Array) -> Array:
            step = (*vectors.unflatten(columns * vector, like), jnp.zeros_like(b[-1]))
            return system.scale_gradient(problem.flatten(self.multiply(step)[:-1]), scales)

        def solve_scaled(unit: Vector, _: Array) -> LinearSolution[Vector]:
            b_x, b_c = unit
            reduced: Any
            p, q, reduced = system.solve_kkt(
                multiply,
                b_x,
                b_c,
                functools.partial(self._solve_reduced, system, multiply, is_strict),
            )
            # Rows that are redundant, or too ill-conditioned for CG, leave a residual.
            limit, force = degeneracy.get_residual_tolerance(problem), multiply(p) - b_x
            unbalanced = system.jacobian.multiply(force - system.jacobian.multiply_transposed(q))
            is_solved = reduced.is_solved & (abs(system.jacobian.multiply(p) - b_c).max() <= limit)
            is_solved &= abs(unbalanced).max() <= limit * (1 + abs(force).max())
            return reduced._replace(x=(p, q), is_solved=is_solved)

        scaled_b = (
            system.scale_gradient(problem.flatten(like), scales),
            where(rows == 0, 0, -rows * b[-1]),
        )
        solution = linear_system.solve_with_unit_norm(solve_scaled, scaled_b, rows.dtype)
        (p, q), (diagonal,) = solution.x, solution.diagonal
        diagonal = where(columns == 0, 0, diagonal * scales.curvature / columns**2)
        return solution._replace(
            x=(*vectors.unflatten(columns * p, like), scales.curvature * rows * q),
            diagonal=(*vectors.unflatten(diagonal, like), jnp.zeros_like(q)),
        )

    @property
    def _can_promote(self) -> bool:
        return False  # the factors of the Jacobian are in the working precision

    def _solve_reduced(
        self, system: kkt.ActiveJacobian, multiply: FlatOperator, is_strict: Array, b: Array
    ) -> tuple[Array, Any]:
        """The z with (PHP + I − P) z = b, and the `LinearSolution` that holds it."""

        def multiply_reduced(vector: Vector) -> Vector:
            tangent = system.project(vector[0])
            return (system.project(multiply(tangent)) + (vector[0] - tangent),)

        def solve_normalized(unit: Vector, norm: Array) -> LinearSolution[Vector]:
            # The projection of a right-hand side of unit norm has left this rounding error in b.
            x_uncertainty = jnp.full_like(b, self._estimate_rounding_error(norm))
            return self._solve_symmetric(
                linear_system.SymmetricProduct(multiply_reduced),
                unit,
                (x_uncertainty,),
                is_strict,
                tolerance=jnp.asarray(linear_system.MIN_TOLERANCE, b.dtype),
            )

        solution = linear_system.solve_with_unit_norm(solve_normalized, (b,), b.dtype)
        return solution.x[0], solution


@linear_system.get_system_type.register
def _get_system_type(minimizer: KktProblem) -> type[linear_system.HessianSystem]:
    return KktSystem
