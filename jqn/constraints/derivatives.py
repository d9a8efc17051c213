"""The derivatives of a constrained solution, of its value and of its multipliers.

They come from the KKT system (`kkt_system.py`), and are NaN where `degeneracy.py` finds that they
do not exist. All of that is traced only if a solve is differentiated.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jqn.constraints.degeneracy import Degeneracy, find_degeneracy
from jqn.constraints.kkt_system import make_kkt_problem
from jqn.constraints.minimizer import ConstrainedMinimizer
from jqn.constraints.state import get_iterate
from jqn.implicit_diff import implicit
from jqn.implicit_diff.failure import Failure
from jqn.implicit_diff.local_model import (
    IndexedArrays,
    get_inexact_items,
    get_nonzero_tangents,
    replace_items,
)
from jqn.minimizer.state import MinimizerState
from jqn.numerics.trees import copy_tracers
from jqn.numerics.vectors import Vector


class _Solution(NamedTuple):
    """The fields of a state that have a derivative."""

    x: Vector
    value: Array
    loss_grad: Vector  # its derivative is NaN
    grad_norm: Array
    aux: IndexedArrays
    multipliers: Array
    violation: Array


@implicit.with_derivatives.register
def _attach_derivatives(
    minimizer: ConstrainedMinimizer, state: MinimizerState, inexact: bool
) -> MinimizerState:
    minimizer = copy_tracers(dataclasses.replace(minimizer, previous=None))
    solution = _get_solution(inexact, minimizer, state)
    point = state.point._replace(
        x=solution.x,
        value=solution.value,
        loss_grad=solution.loss_grad,
        grad_norm=solution.grad_norm,
        aux=replace_items(state.point.aux, solution.aux),
    )
    outer = state.method_state._replace(
        multipliers=solution.multipliers, violation=solution.violation
    )
    return state._replace(point=point, method_state=outer)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _get_solution(
    inexact: bool, minimizer: ConstrainedMinimizer, state: MinimizerState
) -> _Solution:
    point, outer = state.point, state.method_state
    return _Solution(
        x=point.x,
        value=point.value,
        loss_grad=point.loss_grad,
        grad_norm=point.grad_norm,
        aux=get_inexact_items(point.aux),
        multipliers=outer.multipliers,
        violation=outer.violation,
    )


@functools.partial(_get_solution.defjvp, symbolic_zeros=True)
def _differentiate_solution(
    inexact: bool, primals: Any, tangents: Any
) -> tuple[_Solution, _Solution]:
    minimizer, state = primals
    solution = _get_solution(inexact, minimizer, state)
    leaves, structure = jax.tree.flatten(minimizer.problem)
    dtheta = get_nonzero_tangents(jax.tree.leaves(tangents[0].problem))
    if not dtheta:
        return solution, zero_from_primal(solution, symbolic_zeros=True)

    def solve(theta: IndexedArrays) -> _Solution:
        problem = jax.tree.unflatten(structure, replace_items(leaves, theta))
        perturbed = dataclasses.replace(
            minimizer,
            objective=problem.objective,
            function=problem.function,
            constraints=problem.box,
        )
        point = implicit.with_derivatives(*make_kkt_problem(perturbed, state), inexact).point
        return _Solution(
            x=point.x[:-1],
            value=point.value,
            loss_grad=state.point.loss_grad,
            grad_norm=point.grad_norm,
            aux=get_inexact_items(point.aux),
            multipliers=point.x[-1],
            violation=point.grad_norm,  # both stay zero at a solution
        )

    theta = {index: jnp.asarray(leaves[index]) for index in dtheta}
    tangent = jax.jvp(solve, (theta,), (dtheta,))[1]
    tangent = tangent._replace(loss_grad=_add_nan(tangent.loss_grad, jnp.array(True), dtheta))
    if inexact:
        return solution, tangent
    scales = state.method_state.subproblem.scales
    inputs = lax.stop_gradient((minimizer.problem, get_iterate(state), scales))
    return solution, _mark_undefined(tangent, find_degeneracy(*inputs, tuple(dtheta)), dtheta)


@jax.jit
def _mark_undefined(tangent: _Solution, found: Degeneracy, dtheta: IndexedArrays) -> _Solution:
    """A weakly active constraint has no multiplier, so the value keeps its derivative."""
    x, aux = _add_nan((tangent.x, tangent.aux), found.has_weak_row, dtheta)
    is_ambiguous = found.has_weak_row | found.has_redundant_row
    multipliers = _add_nan(tangent.multipliers, is_ambiguous, dtheta)
    inconsistent = {i: jnp.where(found.is_inconsistent[i], t, 0) for i, t in dtheta.items()}
    tangent = tangent._replace(x=x, aux=aux, multipliers=multipliers)
    return _add_nan(tangent, found.has_redundant_row, inconsistent)


@jax.jit
def _add_nan[Tree](tangent: Tree, condition: Array, dtheta: IndexedArrays) -> Tree:
    """`tangent`, which is NaN if `condition` holds and any element of `dtheta` is not zero."""
    failure = Failure.from_tangents(condition, jnp.zeros((), jnp.float32), list(dtheta.values()))
    nan_tangent = failure.nan_if_failed(jax.tree.map(jnp.zeros_like, tangent))
    return jax.tree.map(jnp.add, tangent, nan_tangent)
