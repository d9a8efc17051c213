"""The arrays of a result that are not in the minimizer's state as they stand."""

import functools
from typing import NamedTuple

import jax
from jax import Array, lax

from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.state import FORMAT_VERSION, MinimizerState
from jqn.numerics.scalars import where
from jqn.status import EXIT_CODE_BASE, Status


class ResultArrays(NamedTuple):
    params: list[Array]
    value: Array
    grad: list[Array]
    aux: list[Array]
    grad_norm: Array
    status: Array  # `STOPPED` if the state is not done
    version: Array


def get_status(state: MinimizerState) -> Array:
    return where(state.is_done, state.exit_code & (EXIT_CODE_BASE - 1), Status.STOPPED.value)


def is_at_minimum(state: MinimizerState) -> Array:
    status = get_status(state)
    return (status == Status.CONVERGED.value) | (status == Status.PRECISION_LIMIT.value)


def is_at_limit(state: MinimizerState) -> Array:
    status = get_status(state)
    return (status == Status.MAX_STEPS.value) | (status == Status.MAX_EVALS.value)


def is_interrupted(state: MinimizerState) -> Array:
    return is_at_limit(state) | (get_status(state) == Status.STOPPED.value)


@functools.partial(jax.jit, inline=True)
def compute_result_arrays(minimizer: Minimizer, state: MinimizerState) -> ResultArrays:
    point, layout = state.point, minimizer.objective.layout
    return ResultArrays(
        params=layout.unpack(point.x),
        value=point.value.astype(minimizer.objective.value_dtype),
        grad=layout.unpack_gradient(point.loss_grad or point.grad),
        aux=point.aux,
        grad_norm=point.grad_norm,
        status=get_status(state),
        version=lax.full_like(state.exit_code, FORMAT_VERSION),
    )
