"""The compiled side of a solve whose objective runs on the host. `host_solve.py` has the messages.

A program names its solve by a handle, so that it serves every objective.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqn.execution import host
from jqn.execution.packing import PackedTree
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.result_arrays import compute_result_arrays
from jqn.minimizer.state import AskTellState
from jqn.numerics import kernels
from jqn.problem.point import Evaluation
from jqn.scipy.host_objective import HostObjective
from jqn.scipy.host_solve import REPLY_HEADER_SIZE, REQUEST_HEADER_SIZE, active_solves

# A minimizer with its `AskTellState`, and their request.
type Progress = tuple[PackedTree, Array]


@jax.jit
def init_solve(flat_minimizer: PackedTree, x0: Array) -> Progress:
    minimizer = flat_minimizer.unpack()
    return _ask(minimizer, minimizer.init_ask_tell(minimizer.init_state((x0,))))


@functools.partial(jax.jit, donate_argnums=0)
def tell(packed: PackedTree, reply: Array) -> Progress:
    request = jnp.zeros(len(reply) + REQUEST_HEADER_SIZE - REPLY_HEADER_SIZE)
    return kernels.update_in_place(lambda old, new: _tell(old[0], new), (packed, request), reply)


def _tell(packed: PackedTree, reply: Array) -> Progress:
    minimizer, previous = packed.unpack()
    trial_x, grad = reply[REPLY_HEADER_SIZE:].reshape(2, -1)
    state, search = minimizer.tell(previous, Evaluation(value=reply[0], grad=(grad,), aux=[]))
    # `tell` computes x again, and XLA may round it differently. SciPy promises fun == f(x) exactly.
    (x,), (previous_x,) = state.point.x, previous.state.point.x
    point = state.point._replace(x=(jnp.where((x != previous_x).any(), trial_x, x),))
    return _ask(minimizer, AskTellState(state=state._replace(point=point), search=search))


@functools.partial(jax.jit, static_argnums=(1, 2))
def verify(packed: PackedTree, has_gradient: bool, has_hessian: bool) -> Progress:
    minimizer, current = packed.unpack()
    objective = dataclasses.replace(
        minimizer.objective,
        has_custom_gradient=has_gradient,  # finite differences agree with f by construction
        # Verification takes this product to be exact, and otherwise forms its own differences.
        hessian_product=minimizer.objective.hessian_product if has_hessian else None,
    )
    state = dataclasses.replace(minimizer, objective=objective).verify_candidate(current.state)
    return _ask(minimizer, minimizer.init_ask_tell(state))


@jax.jit
def finish_solve(packed: PackedTree) -> PackedTree:
    """The state and its `ResultArrays`."""
    minimizer, current = packed.unpack()
    return PackedTree.pack((current.state, compute_result_arrays(minimizer, current.state)))


# These two are jitted so that every solve gets the same trace, and with it the same host function.
@functools.partial(jax.jit, static_argnames="dtype")
def evaluate_objective(x: Array, handle: Array, dtype: np.dtype) -> tuple[Array, Array]:
    result_types = jax.ShapeDtypeStruct((), dtype), jax.ShapeDtypeStruct(x.shape, x.dtype)
    return _call_objective(HostObjective.evaluate, result_types, handle, x)


@jax.jit
def multiply_hessian(handle: Array, inputs: list[Array]) -> Array:
    result_type = jax.ShapeDtypeStruct(inputs[0].shape, inputs[0].dtype)
    return _call_objective(HostObjective.multiply_hessian, result_type, handle, *inputs)


def _call_objective(
    function: Callable[..., Any], result_types: Any, handle: Array, *inputs: Array
) -> Any:
    """The handle and the vectors travel as one array, since each one costs time."""
    input_count = len(inputs)

    def call_by_handle(packed: np.ndarray) -> Any:
        vectors = packed[1:].reshape(input_count, -1)
        results = active_solves[int(packed[0])].call_objective(function, vectors)
        if results is None:  # NaN ends the program soon, and JAX would log an exception
            return jax.tree.map(lambda like: np.full(like.shape, np.nan), result_types)
        return results

    return host.call_host(call_by_handle, result_types, jnp.concatenate([handle[None], *inputs]))


def _ask(minimizer: Minimizer, current: AskTellState) -> Progress:
    (trial_x,), is_needed = minimizer.ask(current)
    state = current.state
    header = [state.exit_code, state.step_count, is_needed, state.point.value]
    request = jnp.concatenate([jnp.array(header, float), *state.point.x, trial_x])
    return PackedTree.pack((minimizer, current)), request
