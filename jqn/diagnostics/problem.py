"""A user's loss at one point, for the diagnostics and the plots."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jqn import validation
from jqn.numerics.layout import Layout
from jqn.numerics.trees import PyTree
from jqn.problem.frozen import partition_params
from jqn.problem.least_squares import trace_least_squares
from jqn.problem.objective import Objective, trace_objective


class Problem(NamedTuple):
    objective: Objective  # with a block for each leaf, so that its order is that of `ravel_pytree`
    leaves: list[Array]
    template: PyTree


def trace_problem(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...],
    frozen: PyTree = None,
    **loss_options: Any,
) -> Problem:
    leaves, template = partition_params(params, frozen)
    objective, _ = trace_objective(
        validation.validate_function("loss_fn", loss_fn, "of params"),
        leaves,
        template,
        Layout.from_leaves(leaves).with_block_per_leaf(),
        validation.validate_args(args),
        **validation.get_loss_options(loss_options),
    )
    return Problem(objective=objective, leaves=leaves, template=template)


def trace_residual_problem(
    residual_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...],
    frozen: PyTree = None,
    **residual_options: Any,
) -> Problem:
    """A robust loss weighs the Jacobian as in SciPy, so that JᵀJ approximates the Hessian."""
    leaves, template = partition_params(params, frozen)
    objective, *_ = trace_least_squares(
        validation.validate_function("residual_fn", residual_fn, "of params"),
        leaves,
        template,
        Layout.from_leaves(leaves).with_block_per_leaf(),
        validation.validate_args(args),
        **validation.get_residual_options(residual_options, weighs_by_curvature=True),
    )
    return Problem(objective=objective, leaves=leaves, template=template)


def format_subscript(flat_index: int, shape: tuple[int, ...]) -> str:
    """The subscript of an element of an array of this `shape`, such as "[0, 2]"."""
    return f"[{', '.join(map(str, np.unravel_index(flat_index, shape)))}]" if shape else ""
