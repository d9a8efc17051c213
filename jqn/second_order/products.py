"""Hessian-vector products: by autodiff, from the caller, or by differences of gradients."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import vectors
from jqn.numerics.scalars import invert_norm, where
from jqn.numerics.vectors import Operator, Vector
from jqn.problem.box import Box, BoxConstraints, take_step
from jqn.problem.gradients import DIFFERENTIATION_ERRORS
from jqn.problem.objective import Objective
from jqn.problem.point import Point
from jqn.tracing.strong_zeros import call_with_strong_zeros

# The rows of a Hessian are computed in groups that touch about this many array elements.
_MAX_GROUP_WORK = 2**24
# An evaluation that touches this many elements per variable costs about as much as the passes of
# L-BFGS over its history. Up to that, a product can afford to repeat the evaluation.
_MAX_REMATERIALIZED_WORK_PER_VARIABLE = 50
# These cost far more than the elements that they touch.
_CONTRACTIONS = frozenset({"dot_general", "conv_general_dilated"})


def make_hessian_product(objective: Objective, x: Vector) -> Operator:
    """The linear function from v to ∇²f(x) v."""
    product = _linearize_gradient(objective, x)
    if objective.is_frozen is None:
        return product
    # The zero tangent of a masked element may meet an infinite derivative, as of sqrt at zero.
    return functools.partial(call_with_strong_zeros, product)


def _linearize_gradient(objective: Objective, x: Vector) -> Operator:
    layout = objective.layout
    if (supplied := objective.hessian_product) is not None:
        return lambda v: vectors.cast(layout.pack(supplied(layout.unpack(x) + layout.unpack(v))), v)

    def compute_gradient(promoted: Vector) -> Vector:
        return objective(vectors.cast(promoted, like=x)).grad

    try:
        if "custom_vjp_call" not in objective.function.program.primitives:
            # In the leaves, so that v is unpacked by the same kernels as x.
            _, linear = jax.linearize(lambda y: objective.evaluate_leaves(y).grad, layout.unpack(x))
            return lambda v: linear(layout.unpack(v))
        # Forward mode cannot cross such a rule, and the Hessian is its own transpose.
        pull_back = jax.vjp(compute_gradient, vectors.promote(x))[1]
        return lambda v: pull_back(v)[0]
    except DIFFERENTIATION_ERRORS as error:
        raise TypeError(
            "jqn.ExactStep needs second derivatives of loss_fn, and JAX cannot differentiate its "
            f"gradient. Use jqn.StrongWolfe, which needs only the gradient. JAX said: {error}"
        ) from error


def should_rematerialize(objective: Objective, x: Vector) -> bool:
    """Whether each product should linearize the gradient again, and store no large residuals."""
    program = objective.function.program
    is_cheap = objective.work <= _MAX_REMATERIALIZED_WORK_PER_VARIABLE * objective.layout.size
    is_cheap &= not program.primitives & _CONTRACTIONS
    return is_cheap and program.is_pure and vectors.has_large_array(x)


def has_reliable_hessian(objective: Objective) -> bool:
    """Whether `make_hessian_product` is known to work, and to agree with the gradient."""
    if objective.hessian_product is not None:
        return True
    program = objective.function.program
    # An adaptive solver or a custom reverse rule need not have a meaningful second derivative.
    if program.is_opaque or program.primitives & {"while", "custom_vjp_call"}:
        return False
    if objective.has_supplied_gradient and "stop_gradient" in program.primitives:
        return False
    return program.is_differentiable


def make_difference_product(
    objective: Objective,
    point: Point,
    scale: Vector,
    relative_step: Array,
    constraints: BoxConstraints | None = None,
) -> Operator:
    """v ↦ (∇f(x + hv) − ∇f(x)) / h, at one evaluation each (Nocedal and Wright, equation 8.20).

    h changes no component by more than `relative_step` times its `scale`. Its sign is the one that
    the bounds obstruct less.
    """
    dtype, grad = objective.dtype, point.loss_grad or point.grad

    def shift_x(h: Array, v: Vector) -> Vector:
        return take_step(point.x, vectors.scale(h, v))

    def measure_violation(h: Array, v: Vector, constraints: BoxConstraints) -> Array:
        x = shift_x(h, v)
        excess = vectors.promote(vectors.subtract(x, constraints.map_blocks(Box.clip, x)))
        return vectors.compute_max_norm(dtype, vectors.map_blocks(lax.div, excess, scale))

    def multiply(v: Vector) -> Vector:
        norm = vectors.compute_max_norm(dtype, vectors.map_blocks(lax.div, v, scale))
        h = relative_step * invert_norm(norm)
        if constraints is not None:
            forward, backward = (measure_violation(sign * h, v, constraints) for sign in (1, -1))
            h = where(backward < forward, -h, h)
        x = shift_x(h, v)
        x = x if constraints is None else constraints.map_blocks(Box.clip, x)
        shifted = objective.evaluate_without_aux(x)
        # Where f is not finite, a finite gradient would count as a very large curvature.
        factor = where(lax.is_finite(shifted.value), 1 / h, np.nan)
        return vectors.scale(factor, vectors.subtract(shifted.grad, grad))

    return multiply


def map_rows[Tree](function: Callable[[Array], Tree], rows: Array, work: int) -> Tree:
    """`jax.vmap(function)(rows)`, in equal groups whose memory is bounded."""
    row_count = len(rows)
    group_count = min(row_count, -(-row_count * work // _MAX_GROUP_WORK) or 1)
    if group_count == 1:
        return jax.vmap(function)(rows)
    group_size = -(-row_count // group_count)
    indices = np.minimum(np.arange(group_count * group_size, dtype=np.int32), row_count - 1)
    products = lax.map(lambda i: jax.vmap(function)(rows[i]), indices.reshape(group_count, -1))
    return jax.tree.map(lambda groups: lax.collapse(groups, 0, 2)[:row_count], products)


def compute_hessian(objective: Objective, x: Vector, rows: Array | None = None) -> Array:
    """∇²f(x), or `rows` times it, in the order of `vectors.flatten`."""
    product, size, like = (
        make_hessian_product(objective, x),
        objective.layout.size,
        vectors.promote(x),
    )

    def multiply_row(index: Array) -> Array:
        row = lax.iota(index.dtype, size) == index if rows is None else rows[index]
        vector = vectors.unflatten(objective.mark_varying(row), like)
        return vectors.flatten(product(vector), objective.dtype)

    indices = jnp.arange(size if rows is None else len(rows), dtype=np.int32)
    return map_rows(multiply_row, indices, objective.work)
