"""The entry points of a solve, with the derivatives of a minimum where the inputs are traced."""

from typing import Any

from jax import Array, lax

from jqn.execution import compiled
from jqn.execution.driver import Monitor
from jqn.implicit_diff import implicit
from jqn.implicit_diff.nan_tangents import with_nan_derivatives
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.result_arrays import ResultArrays, compute_result_arrays
from jqn.minimizer.state import MinimizerState
from jqn.numerics.trees import is_traced


def solve(
    minimizer: Minimizer,
    leaves: list[Array],
    previous: MinimizerState | None,
    monitor: Monitor,
    inexact: bool,
) -> tuple[MinimizerState, ResultArrays]:
    inputs = minimizer, leaves, previous, monitor
    # Only traced inputs can be differentiated, now or later.
    if not is_traced(inputs):
        return compiled.solve(*inputs)
    state, _ = compiled.solve(*lax.stop_gradient(inputs))
    state = _attach_derivatives(minimizer, state, leaves, inexact)
    return state, compute_result_arrays(minimizer, state)


def init(
    minimizer: Minimizer, leaves: list[Array], previous: MinimizerState | None, inexact: bool
) -> MinimizerState:
    inputs = minimizer, leaves, previous
    if not is_traced(inputs):
        return compiled.init(*inputs)
    return _attach_derivatives(
        minimizer, compiled.init(*lax.stop_gradient(inputs)), leaves, inexact
    )


def step(minimizer: Minimizer, state: MinimizerState, inexact: bool) -> MinimizerState:
    if not is_traced((minimizer, state)):
        return compiled.step(minimizer, state)
    stepped = compiled.step(*lax.stop_gradient((minimizer, state)))
    return _attach_derivatives(minimizer, stepped, (state.point.x, state.trace), inexact)


def get_result_arrays(minimizer: Minimizer, state: MinimizerState, inexact: bool) -> ResultArrays:
    if is_traced((minimizer, state)):
        state = implicit.with_derivatives(minimizer, lax.stop_gradient(state), inexact)
    return compute_result_arrays(minimizer, state)


def _attach_derivatives(
    minimizer: Minimizer, state: MinimizerState, start: Any, inexact: bool
) -> MinimizerState:
    state = implicit.with_derivatives(minimizer, state, inexact)
    if state.trace is None:
        return state
    return state._replace(trace=with_nan_derivatives(state.trace, (minimizer, start)))
