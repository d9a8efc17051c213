"""The jitted entry points. They see arrays only, never a user's objects."""

import dataclasses

import jax
from jax import Array, lax

from jqn.execution import batching, eager, host, parallel, rounds
from jqn.execution.driver import Monitor
from jqn.minimizer import warm_start
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.result_arrays import ResultArrays, compute_result_arrays
from jqn.minimizer.state import MinimizerState
from jqn.numerics import sharding, vectors
from jqn.numerics.trees import is_staging, is_traced


def solve(
    minimizer: Minimizer, leaves: list[Array], previous: MinimizerState | None, monitor: Monitor
) -> tuple[MinimizerState, ResultArrays]:
    if is_traced((minimizer, leaves, previous, monitor)) or is_staging():
        with host.reraise_host_errors():
            return parallel.solve(_solve_traced, minimizer, leaves, previous, monitor)
    return eager.solve(minimizer, leaves, previous, monitor)


def init(
    minimizer: Minimizer, leaves: list[Array], previous: MinimizerState | None
) -> MinimizerState:
    """The state after the first evaluation."""
    state = eager.init_state(minimizer, leaves)
    if previous is None:
        return step(minimizer, state)
    state = step(warm_start.limit_to_first_evaluation(minimizer), state)
    return eager.apply_warm_start(minimizer, state, previous)


@jax.jit
@sharding.with_argument_mesh
def step(minimizer: Minimizer, state: MinimizerState) -> MinimizerState:
    return rounds.run_step(minimizer, minimizer.init_state(state))


@jax.jit
@sharding.with_argument_mesh
def _solve_traced(
    minimizer: Minimizer, leaves: list[Array], previous: MinimizerState | None, monitor: Monitor
) -> tuple[MinimizerState, ResultArrays]:
    x = minimizer.objective.layout.pack(leaves)
    if previous is None:
        state = batching.solve(minimizer, monitor, x)
        # Copied after the solve, so that verification can work in its output buffer.
        initial_x = vectors.delay(state.termination.initial_x, state.eval_count)
        state = state._replace(termination=state.termination._replace(initial_x=initial_x))
        return state, compute_result_arrays(minimizer, state)

    # The first evaluation and the rest are two phases of a loop, so that the solver compiles once.
    def run_phase(index: Array, state: MinimizerState) -> MinimizerState:
        limited = warm_start.limit_to_first_evaluation(minimizer, index == 0)
        phase_monitor = dataclasses.replace(monitor, is_bar_hidden=index == 0)
        # A trace starts again from the state, so that a batch need not gather the old ones.
        state = batching.solve(limited, phase_monitor, state._replace(trace=None))
        return lax.cond(
            index == 0,
            lambda: warm_start.apply_warm_start(minimizer, state, previous),
            lambda: state,
        )

    state = lax.fori_loop(0, 2, run_phase, minimizer.init_state(x))
    return state, compute_result_arrays(minimizer, state)
