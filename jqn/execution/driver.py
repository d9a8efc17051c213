"""The compiled driver: it runs chunks of a solve, and calls an optional monitor between them.

The chunks are runs of the plain loop, so a monitor changes neither the iterates nor their speed.
"""

import dataclasses
from typing import Any, Protocol

import jax
from jax import Array, lax

from jqn.execution import chunks, rounds
from jqn.execution.callbacks import Callback, CallbackArrays
from jqn.execution.progress import BarOptions, ProgressSnapshot, ProgressState
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.state import MinimizerState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Monitor:
    callback: Callback | None = None
    bar: BarOptions | None = dataclasses.field(default=None, metadata={"static": True})
    is_bar_hidden: Array | None = None  # during the first evaluation of a warm start

    def init_progress(
        self, minimizer: Minimizer, batch_size: int | None = None, width: int = 1
    ) -> ProgressState | None:
        """For one solve, or for a batch that evaluates `width` elements at a time."""
        if self.bar is None:
            return None
        chunk_size = max(1, chunks.choose_first_chunk_size(minimizer) // width)
        state = ProgressState.create(self.bar, batch_size, chunk_size, minimizer.max_steps)
        if self.is_bar_hidden is not None:
            state = state.hide_if(self.is_bar_hidden)
        return minimizer.objective.mark_varying(state)


class Strategy(Protocol):
    """A way to run one solve or several. Its carry is a pair of the state and anything else."""

    def run_chunk(
        self, carry: Any, max_eval_count: Array | None, one_step: bool
    ) -> tuple[Any, Array]:
        """The carry after at most about so many evaluations or one step, and their number."""

    def count_progress(self, state: MinimizerState) -> Array:
        """What the bar counts."""

    def collect_callback_arrays(self, state: MinimizerState) -> CallbackArrays: ...


@dataclasses.dataclass(frozen=True)
class SingleSolve:
    minimizer: Minimizer
    monitor: Monitor
    finished_count: Array | None = None  # of the batch elements before this one

    def run_chunk(
        self, carry: Any, max_eval_count: Array | None, one_step: bool
    ) -> tuple[Any, Array]:
        start, _ = carry
        state = _run_single_chunk(self.minimizer, start, max_eval_count, one_step)
        return (state, None), state.eval_count - start.eval_count

    def count_progress(self, state: MinimizerState) -> Array:
        return state.step_count if self.finished_count is None else self.finished_count

    def collect_callback_arrays(self, state: MinimizerState) -> CallbackArrays:
        assert self.monitor.callback is not None
        return self.monitor.callback.collect_arrays(self.minimizer, state)


# JAX traces a solve before `vmap` calls its rule. With `jit`, the rule reuses that trace.
@jax.jit(static_argnums=3, inline=True)
def _run_single_chunk(
    minimizer: Minimizer, start: MinimizerState, max_eval_count: Array | None, one_step: bool
) -> MinimizerState:
    def is_within_chunk(state: MinimizerState) -> Any:
        is_within = max_eval_count is None or state.eval_count - start.eval_count < max_eval_count
        return is_within & (not one_step or state.step_count == start.step_count)

    return minimizer.run(start, is_within_chunk, rounds.iterate)


def drive(
    strategy: Strategy,
    carry: tuple[MinimizerState, Any],
    callback: Callback | None,
    progress: ProgressState | None,
    batch_index: tuple = (),
) -> tuple[MinimizerState, ProgressState | None]:
    """Run to the end. The caller closes the bar, which may outlast this part of a batch."""
    if callback is None and progress is None:
        return strategy.run_chunk(carry, None, False)[0][0], None

    def run_monitored_chunk(loop_carry: Any) -> Any:
        carry, progress = loop_carry
        max_eval_count = None if progress is None else progress.remaining_evals
        (state, rest), eval_count = strategy.run_chunk(carry, max_eval_count, callback is not None)
        if progress is not None:
            count = strategy.count_progress(state)
            progress = progress.advance(
                eval_count, lambda: ProgressSnapshot.from_state(state, count)
            )
        if callback is not None:
            is_due = state.step_count > carry[0].step_count
            arrays, handle = strategy.collect_callback_arrays(state), progress and progress.handle
            should_stop = callback.call_at_run_time(arrays, is_due, handle, batch_index)
            state = state.stop_if(should_stop, callback.overrides_exit_code)
        return (state, rest), progress

    (state, _), progress = lax.while_loop(
        lambda loop_carry: ~loop_carry[0][0].is_done.all(), run_monitored_chunk, (carry, progress)
    )
    return state, progress
