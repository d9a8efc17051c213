"""The derivative of a minimum with respect to θ, which is all that the loss reads.

The gradient g stays zero as θ changes, so by the implicit function theorem (Nocedal and Wright,
Theorem A.2), with the Hessian H:

    H dx = −(∂g/∂θ) dθ        df = (∂f/∂θ) dθ

With constraints, θ includes the bounds and the L1 weights. An active component follows its bound
or stays at zero, and only the free components have an equation.

Both are written as functions of the solution, which has this same rule, so higher orders follow.
"""

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jqn.implicit_diff.active_set import ActiveSet
from jqn.implicit_diff.degeneracy import compute_offset
from jqn.implicit_diff.failure import Failure
from jqn.implicit_diff.linear_system import make_system
from jqn.implicit_diff.local_model import (
    AutodiffModel,
    DifferenceModel,
    IndexedArrays,
    LocalModel,
    get_inexact_items,
    get_nonzero_tangents,
    replace_items,
)
from jqn.implicit_diff.newton_step import compute_newton_step, refine_differences
from jqn.implicit_diff.tangent_map import TangentMap
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.result_arrays import is_at_minimum
from jqn.minimizer.state import MinimizerState
from jqn.numerics import sharding, vectors
from jqn.numerics.trees import copy_tracers
from jqn.numerics.vectors import Vector
from jqn.problem.box import Box, BoxConstraints
from jqn.problem.gradients import DIFFERENTIATION_ERRORS
from jqn.second_order.differences import add_rules_to_key, needs_differences
from jqn.tracing.closure import TracedFunction


class _Solution(NamedTuple):
    """The fields of a point that have a derivative."""

    x: Vector
    linearization_point: Vector  # x, which is refined if a derivative at it is differentiated
    max_order: Array  # of the derivatives that are taken at that point
    value: Array
    grad: Vector
    loss_grad: Vector
    grad_norm: Array
    aux: IndexedArrays
    dummy_primal: Array  # see `Failure`


@functools.singledispatch
def with_derivatives(minimizer: Minimizer, state: MinimizerState, inexact: bool) -> MinimizerState:
    """`state`, which has no derivative, with those of a minimum of the loss in `minimizer`."""
    solution = _get_solution(inexact, 1, copy_tracers(minimizer), state)
    point = state.point._replace(
        x=solution.x,
        value=solution.value,
        grad=solution.grad,
        loss_grad=solution.loss_grad,
        grad_norm=solution.grad_norm,
        aux=replace_items(state.point.aux, solution.aux),
    )
    return state._replace(point=point)


# The rule runs outside `jit`, whose cache does not distinguish losses by their custom rules.
@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _get_solution(
    inexact: bool, order: int, minimizer: Minimizer, state: MinimizerState
) -> _Solution:
    """`order` is that of the derivative for which JAX would call the rule."""
    point = state.point
    return _Solution(
        x=point.x,
        linearization_point=point.x,
        max_order=0 * state.step_count + 1,  # `ones_like` would need the mesh of a sharded batch
        value=point.value,
        grad=point.grad,
        loss_grad=point.loss_grad,
        grad_norm=point.grad_norm,
        aux=get_inexact_items(point.aux),
        # From an array, since a constant has no devices outside `jit`.
        dummy_primal=0 * state.step_count.astype(point.value.dtype),
    )


@functools.partial(_get_solution.defjvp, symbolic_zeros=True)
def _differentiate_solution(
    inexact: bool, order: int, primals: Any, tangents: Any
) -> tuple[_Solution, _Solution]:
    minimizer, state = primals
    solution = _get_solution(inexact, order + 1, minimizer, state)
    inputs = _list_inputs(tangents[0].objective.function.get_source(), tangents[0].constraints)
    dtheta = get_nonzero_tangents(inputs)
    if not dtheta:
        return solution, zero_from_primal(solution, symbolic_zeros=True)
    loss = add_rules_to_key(minimizer.objective, minimizer.objective.function.get_source())
    minimizer = dataclasses.replace(lax.stop_gradient(minimizer), constraints=minimizer.constraints)
    if order > 1:  # the rule of each lower order receives these values
        step = compute_newton_step(*lax.stop_gradient((loss, minimizer, state)))
        solution = solution._replace(
            linearization_point=vectors.map_blocks(jnp.add, solution.x, step),
            max_order=jnp.maximum(solution.max_order, order),
        )
    x, max_order = solution.linearization_point, solution.max_order
    tangent = _compute_tangent(
        inexact, loss, minimizer, state, x, max_order, solution.dummy_primal, dtheta
    )
    zero = zero_from_primal(max_order, symbolic_zeros=True)
    return solution, tangent._replace(linearization_point=tangent.x, max_order=zero)


def _list_inputs(loss: TracedFunction, constraints: BoxConstraints | None) -> list[Any]:
    """All of θ."""
    return [*loss.constants, *jax.tree.leaves(constraints)]


@functools.partial(jax.jit, static_argnums=0)
@sharding.with_argument_mesh
def _compute_tangent(
    inexact: bool,
    loss: TracedFunction,
    minimizer: Minimizer,
    state: MinimizerState,
    x: Vector,
    max_order: Array,
    dummy_primal: Array,
    dtheta: IndexedArrays,
) -> _Solution:
    """The tangent of the solution at `x`, for the tangents `dtheta` of some of its inputs."""
    objective, point = minimizer.objective, state.point
    has_failed = ~_has_derivative(state, inexact)
    failure = Failure.from_tangents(has_failed, dummy_primal, list(dtheta.values()))
    inputs = _list_inputs(loss, minimizer.constraints)
    theta = {index: jnp.asarray(inputs[index]) for index in dtheta}
    dtheta = failure.zero_if_failed(dtheta)
    active_set = ActiveSet.from_point(minimizer.constraints, point)

    def get_constraints(theta: IndexedArrays) -> BoxConstraints | None:
        leaves = replace_items(inputs, theta)[len(loss.constants) :]
        return jax.tree.unflatten(jax.tree.structure(minimizer.constraints), leaves)

    def move_to_bounds(theta: IndexedArrays, x: Vector) -> Vector:
        return active_set.move_to_bounds(get_constraints(theta), x)

    def compute_loss_grad(model: LocalModel, theta: IndexedArrays, x: Vector) -> Vector:
        return model.compute_gradient(theta, move_to_bounds(theta, x))

    def compute_residual(model: LocalModel, x: Vector, theta: IndexedArrays) -> Vector:
        loss_grad = compute_loss_grad(model, theta, x)
        return active_set.compute_residual(get_constraints(theta), loss_grad)

    @functools.partial(jax.jit, static_argnums=0)
    def multiply_mixed(model: LocalModel, x: Vector, dtheta: IndexedArrays) -> Vector:
        function = functools.partial(compute_residual, model, x)
        return model.compute_tangent(function, (theta,), (dtheta,))

    model: LocalModel = AutodiffModel(loss, objective, len(point.aux))
    is_differentiable, shifted_x = False, x
    if not needs_differences(objective):
        offset = compute_offset(point, model.make_hessian_product(point.x), objective.precision)
        shifted_x = vectors.map_blocks(jnp.add, x, active_set.zero_active(offset))
        # The gradient can be differentiable by x and not by θ, which only tracing it shows.
        with contextlib.suppress(*DIFFERENTIATION_ERRORS):
            multiply_mixed.eval_shape(model, shifted_x, dtheta)
            is_differentiable = True
    value_model = model  # the derivative of the value needs no linear solve
    if not is_differentiable:
        value_model = DifferenceModel(loss, objective, active_set.constraints, theta, x)
        model, shifted_x = refine_differences(value_model, minimizer, state), x

    tangent_map = TangentMap(
        system=make_system(minimizer, state, model, shifted_x),
        failure=failure,
        inexact=inexact,
        max_order=max_order,
        mixed_error=model.mixed_error,
        compute_gradient=lambda x: compute_residual(model, x, theta),
        multiply_mixed=functools.partial(multiply_mixed, model),
    )
    dx = tangent_map.apply(dtheta)
    dx, dloss_grad = vectors.cast(active_set.zero_active(dx), like=x), ()
    if minimizer.constraints is not None:
        function = functools.partial(compute_loss_grad, model)
        dloss_grad = model.compute_tangent(function, (theta, x), (dtheta, dx))
        dx = jax.jvp(move_to_bounds, (theta, x), (dtheta, dx))[1]

    def compute_value(theta: IndexedArrays) -> Array:
        moved = move_to_bounds(theta, x)
        return _add_l1_term(get_constraints(theta), moved, value_model.compute_value(theta, moved))

    tangent = _Solution(
        x=dx,
        linearization_point=(),  # the caller sets these two
        max_order=jnp.zeros((), dummy_primal.dtype),
        value=model.compute_tangent(compute_value, (theta,), (dtheta,)),
        grad=vectors.full_like(point.grad, 0),
        loss_grad=dloss_grad,
        grad_norm=jnp.zeros_like(point.grad_norm),
        aux=model.compute_tangent(model.compute_aux, (theta, x), (dtheta, dx)) if point.aux else {},
        dummy_primal=failure.dummy_tangent,
    )
    return failure.nan_if_failed(tangent)._replace(dummy_primal=failure.dummy_tangent)


def _add_l1_term(constraints: BoxConstraints | None, x: Vector, value: Array) -> Array:
    if constraints is None or not constraints.has_l1:
        return value
    terms = constraints.map_blocks(Box.compute_l1_terms, x)
    return value + sum(block.sum().astype(value.dtype) for block in terms)


def _has_derivative(state: MinimizerState, inexact: bool) -> Array:
    if inexact:
        return jnp.isfinite(state.point.value) & jnp.isfinite(state.point.sensitivity)
    return is_at_minimum(state)
