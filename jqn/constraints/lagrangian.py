"""The Lagrangian and the augmented Lagrangian, as objectives of the unconstrained solver.

With the scaled constraints u = c / r, their multipliers μ = λr and the penalty ρ (Birgin and
Martínez, 2014, chapter 4; Nocedal and Wright, section 17.4):

    L = f + Σ t (ρt/2 − μ)          ∇L = ∇f − Jᵀλ⁺          λ⁺ = (μ − ρt) / r

t is u for an equality, and min(u, μ/ρ) for an inequality. At every feasible point L ≤ f. So a local
minimum of L is a lower bound for f on the feasible points around it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jqn.constraints import jacobian
from jqn.constraints.problem import ConstrainedProblem, Iterate
from jqn.numerics import vectors
from jqn.numerics.layout import Layout
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Objective
from jqn.problem.point import Evaluation, Point
from jqn.second_order.accuracy import ROUNDING_ULPS
from jqn.tracing.cache_keys import CUSTOM_DERIVATIVE_CALLS
from jqn.tracing.closure import TracedFunction, trace_function


class Penalty(NamedTuple):
    """The parameters of one subproblem."""

    multipliers: Array  # λ
    rows: Array  # r
    weight: Array  # ρ
    loss_weight: Array  # a factor of f: 1, or 0 to minimize the violation alone


def compute_residuals(
    problem: ConstrainedProblem, penalty: Penalty, values: Array
) -> tuple[Array, Array]:
    """t, which measures feasibility and complementarity together, and λ⁺."""
    is_inequality = problem.function.rows.make_inequality_mask()
    scaled, limit = values / penalty.rows, penalty.multipliers * penalty.rows / penalty.weight
    # Without a multiplier, a violation by rounding error must not activate the penalty. Its
    # curvature would hide a negative curvature of f toward the feasible side.
    margin = ROUNDING_ULPS * problem.precision.max_eps
    scaled += jnp.where(is_inequality & (limit <= margin), 2 * margin, 0).astype(scaled.dtype)
    is_inactive = is_inequality & (scaled >= limit)
    updated = penalty.multipliers - penalty.weight * scaled / penalty.rows
    return jnp.where(is_inactive, limit, scaled), jnp.where(is_inactive, 0, updated)


def augment_evaluation(
    problem: ConstrainedProblem, penalty: Penalty, x: Vector, loss: Evaluation
) -> Evaluation:
    """L and ∇L from f and ∇f. Its aux holds what `extract_iterate` reads."""
    values, pull_back = jacobian.make_pullback(problem, x)
    residuals, multipliers = compute_residuals(problem, penalty, values)
    terms = residuals * (0.5 * penalty.weight * residuals - penalty.multipliers * penalty.rows)
    value = (penalty.loss_weight * loss.value + terms.sum()).astype(problem.value_dtype)
    return Evaluation(
        value=value.astype(loss.value.dtype),
        grad=vectors.subtract(
            vectors.scale(penalty.loss_weight, loss.grad), pull_back(multipliers)
        ),
        aux=[loss.value, values, *loss.grad, *loss.aux],
    )


def evaluate_lagrangian(problem: ConstrainedProblem, multipliers: Array, x: Vector) -> Evaluation:
    """f − λᵀc and its gradient. Its aux is c, followed by the aux of the loss."""
    loss, (values, pull_back) = problem.objective(x), jacobian.make_pullback(problem, x)
    return Evaluation(
        value=loss.value - (multipliers * values).sum(),
        grad=vectors.subtract(loss.grad, pull_back(multipliers)),
        aux=[values, *loss.aux],
    )


def extract_iterate(problem: ConstrainedProblem, penalty: Penalty, point: Point) -> Iterate:
    """The loss and the constraints at a point of the subproblem."""
    value, values, *rest = point.aux
    block_count = len(point.x)
    return Iterate(
        point=point._replace(
            value=problem.add_l1_term(point.x, value),
            loss_grad=tuple(rest[:block_count]),
            aux=rest[block_count:],
        ),
        values=values,
        multipliers=compute_residuals(problem, penalty, values)[1],
    )


def make_augmented_objective(problem: ConstrainedProblem, penalty: Penalty) -> Objective:
    return _trace_objective(_evaluate_augmented, problem, penalty)


def make_lagrangian_objective(problem: ConstrainedProblem, multipliers: Array) -> Objective:
    """f − λᵀc as a function of x."""
    return _trace_objective(_evaluate_lagrangian, problem, multipliers)


def has_custom_gradient(problem: ConstrainedProblem) -> bool:
    primitives = problem.function.function.program.primitives
    has_rule = bool(primitives & {*CUSTOM_DERIVATIVE_CALLS, "stop_gradient"})
    return has_rule or problem.objective.has_custom_gradient


def lower_precision(problem: ConstrainedProblem) -> ConstrainedProblem:
    """The functions of `problem`, for tracing into one that raises the precision itself."""
    return jax.tree.map(
        lambda node: node.with_default_precision() if isinstance(node, TracedFunction) else node,
        dataclasses.replace(problem, box=None),
        is_leaf=lambda node: isinstance(node, TracedFunction),
    )


def _trace_objective(
    evaluate: Callable[..., Any], problem: ConstrainedProblem, parameters: Any
) -> Objective:
    objective = problem.objective
    operands, inputs = (lower_precision(problem), parameters), objective.function.input_types
    function, _ = trace_function(evaluate, operands, inputs, lift_numbers=False)
    return dataclasses.replace(
        objective,
        function=dataclasses.replace(
            function, raises_precision=objective.function.raises_precision
        ),
        has_custom_gradient=has_custom_gradient(problem),
        hessian_product=None,
    )


def _unpack_outputs(evaluate: Callable[..., Evaluation]) -> Callable[..., Any]:
    """`evaluate` with the inputs and outputs of an objective's traced function."""

    @functools.wraps(evaluate)
    def evaluate_leaves(operands: tuple[ConstrainedProblem, Any], leaves: list[Array]) -> Any:
        problem, parameters = operands
        layout: Layout = problem.objective.layout
        value, grad, aux = evaluate(problem, parameters, layout.pack(leaves))
        return value.astype(problem.value_dtype), layout.unpack_gradient(grad), aux

    return evaluate_leaves


@_unpack_outputs
def _evaluate_augmented(problem: ConstrainedProblem, penalty: Penalty, x: Vector) -> Evaluation:
    return augment_evaluation(problem, penalty, x, problem.objective(x))


_evaluate_lagrangian = _unpack_outputs(evaluate_lagrangian)
