"""`callback` and `progress` for a solver that its caller steps."""

import functools
from typing import Any

import jax
from jax import Array, lax

from jqn.execution import chunks, host
from jqn.execution.callbacks import Callback
from jqn.execution.progress import ProgressBar, ProgressSnapshot
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.state import MinimizerState
from jqn.numerics import trees


def call_after_step(
    callback: Callback, minimizer: Minimizer, previous_step_count: Array, state: MinimizerState
) -> MinimizerState:
    inputs = callback, minimizer, previous_step_count, state
    if trees.is_traced(inputs):
        with host.reraise_host_errors():
            return state.stop_if(_call_compiled(*lax.stop_gradient(inputs)))
    is_step = int(state.step_count) > int(previous_step_count)
    should_stop = is_step and callback.call(callback.collect_arrays(minimizer, state))
    return state.stop_if(True) if should_stop else state


def show_after_step(
    bar: ProgressBar, minimizer: Minimizer, previous: MinimizerState, state: MinimizerState
) -> None:
    """The solver owns `bar`, since a state is the same with or without one."""
    snapshot = ProgressSnapshot.from_state(state, state.step_count)
    arrays = minimizer.max_steps, state.is_done, snapshot
    counts = previous.is_done, previous.eval_count, state.eval_count
    if trees.is_traced((arrays, counts)):
        chunk_size = chunks.choose_first_chunk_size(minimizer)
        _show_compiled(bar, chunk_size, *lax.stop_gradient((arrays, counts)))
    elif not previous.is_done:
        _show(bar, True, *jax.device_get(arrays))


@jax.jit
def _call_compiled(
    callback: Callback, minimizer: Minimizer, previous_step_count: Array, state: MinimizerState
) -> Array:
    arrays = callback.collect_arrays(minimizer, state)
    return callback.call_at_run_time(arrays, state.step_count > previous_step_count)


def _show(
    bar: ProgressBar, is_first_device: Any, max_steps: Any, is_done: Any, snapshot: ProgressSnapshot
) -> tuple[()]:
    if is_first_device and is_done.ndim:
        bar.show(snapshot._replace(count=is_done.sum()), is_done.all(), max_steps, is_done.size)
    elif is_first_device:
        bar.show(snapshot, is_done, max_steps, None)
    return ()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _show_compiled(bar: ProgressBar, chunk_size: int, arrays: Any, counts: Any) -> None:
    """Call the host once in each chunk of evaluations and at the end, for a batch as a whole."""

    @jax.custom_batching.custom_vmap
    def show_if_due(arrays: Any, counts: Any) -> tuple[()]:
        (_, is_done, _), (was_done, old_count, new_count) = arrays, counts
        period = max(1, chunk_size // max(1, new_count.size))
        is_due = new_count.max(initial=0) // period > old_count.max(initial=0) // period
        is_due |= is_done.all() & ~was_done.all()
        show = functools.partial(_show, bar)
        return lax.cond(
            is_due, lambda: host.call_host(show, (), host.is_first_device(), *arrays), tuple
        )

    @show_if_due.def_vmap
    def _(size: int, is_batched: Any, *inputs: Any) -> Any:
        def broadcast(array: Array, is_batched: bool) -> Array:
            return array if is_batched else lax.broadcast(array, (size,))

        return show_if_due(*jax.tree.map(broadcast, inputs, tuple(is_batched))), ()

    show_if_due(arrays, counts)
