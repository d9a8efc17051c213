"""The driver of an eager call, in chunks of about a tenth of a second.

Between chunks Python is in control: it sees Ctrl-C, updates the bar and calls the callback, whose
errors are then ordinary ones. One program serves every chunk, whatever the limits and with or
without those options and `state=`. Verification is a second program. It compiles on another thread
if the solve is sure to need it, and otherwise at the first convergence candidate.
"""

import contextlib
import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqn.execution import chunks, rounds
from jqn.execution.driver import Monitor
from jqn.execution.progress import ProgressBar, ProgressSnapshot
from jqn.minimizer import warm_start
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.result_arrays import ResultArrays, compute_result_arrays
from jqn.minimizer.state import MinimizerState
from jqn.numerics import sharding
from jqn.status import RUNNING
from jqn.termination.rule import DEFAULT_MAX_STEPS, NO_LIMIT
from jqn.termination.verification import Verification, Verifier
from jqn.tracing.closure import call_precisely

# A chunk starts from the leaves of the parameters, or from the state that the last one ended in.
type ChunkStart = tuple[list[Array] | None, MinimizerState | None]


def solve(
    minimizer: Minimizer, leaves: list[Array], previous: MinimizerState | None, monitor: Monitor
) -> tuple[MinimizerState, ResultArrays]:
    start = _make_first_start(minimizer, leaves)
    is_cpu = all(device.platform == "cpu" for device in jax.tree.leaves(start)[0].devices())
    compilation = _start_compiling_verification(minimizer, start[1])
    if previous is not None:
        limited = warm_start.limit_to_first_evaluation(minimizer)
        first_state, *_ = _run_chunk(limited, *start, _pack_limits(NO_LIMIT, NO_LIMIT), is_cpu)
        start = None, apply_warm_start(minimizer, first_state, previous)
    controller = chunks.ChunkSizeController(chunks.choose_first_chunk_size(minimizer))
    callback, step_count, eval_count = monitor.callback, 0, 0
    with contextlib.closing(ProgressBar(monitor.bar)) as bar:
        while True:
            last_step = NO_LIMIT if callback is None else step_count
            limits = _pack_limits(eval_count + controller.size, last_step)
            state, arrays, counts = _run_chunk(minimizer, *start, limits, is_cpu)
            exit_code, step_count, eval_count = np.asarray(counts).tolist()
            if exit_code < 0:
                minimizer = jax.tree.map(_put_on_device, minimizer)
            if exit_code < RUNNING:
                if compilation is not None:
                    compilation.result()
                verified = _verify(minimizer.make_verifier(state))
                state, arrays, counts = _apply_verification(minimizer, verified, state)
                exit_code, step_count, eval_count = np.asarray(counts).tolist()
            is_done = exit_code >= 0
            is_due = callback is not None and step_count > last_step
            if (
                is_due
                and callback
                and callback.call(callback.collect_arrays(minimizer, state, arrays))
            ):
                if callback.overrides_exit_code:
                    arrays = compute_result_arrays(minimizer, state := state.stop_if(True, True))
                # The status of a state that is not done is `STOPPED`.
                state = state if is_done else state._replace(exit_code=jnp.copy(arrays.status))
                is_done = True
            if monitor.bar is not None:
                snapshot = ProgressSnapshot(
                    step_count, arrays.value, arrays.grad_norm, arrays.status
                )
                bar.show(snapshot, is_done, minimizer.max_steps, None)
            if is_done:
                return state, arrays
            if callback is None:
                controller.update_size()
            start = None, state


@jax.jit
@sharding.with_argument_mesh
def init_state(minimizer: Minimizer, leaves: list[Array]) -> MinimizerState:
    return minimizer.init_state(minimizer.objective.layout.pack(leaves))


apply_warm_start = jax.jit(sharding.with_argument_mesh(warm_start.apply_warm_start))


@jax.jit
@sharding.with_argument_mesh
def _verify(verifier: Verifier) -> Verification:
    return call_precisely(type(verifier).verify, verifier)


_compiler = ThreadPoolExecutor(thread_name_prefix="jqn-compiler")
_seen_loss_hashes: set[int] = set()


def _start_compiling_verification(
    minimizer: Minimizer, state: MinimizerState | None
) -> Future | None:
    """Fill JAX's cache for `_verify`, once for each loss."""
    loss_hash = hash(minimizer.objective.function.program)
    if state is None or loss_hash in _seen_loss_hashes or not minimizer.tolerances.is_empty:
        return None
    if minimizer.max_steps < DEFAULT_MAX_STEPS or minimizer.max_evals < NO_LIMIT:
        return None
    _seen_loss_hashes.add(loss_hash)
    return _compiler.submit(_verify.lower(minimizer.make_verifier(state)).compile)


def _make_first_start(minimizer: Minimizer, leaves: list[Array]) -> ChunkStart:
    arrays = (leaf for leaf in jax.tree.leaves((minimizer, leaves)) if isinstance(leaf, Array))
    shardings = [array.sharding for array in arrays if array.committed]
    if any(placement.num_devices > 1 for placement in shardings):
        return leaves, None  # XLA shards a new history well only if it sees the loop
    # The first state must be committed like the later ones, or they would compile again.
    return None, init_state(
        minimizer, jax.device_put(leaves, shardings[0]) if shardings else leaves
    )


@functools.partial(jax.jit, donate_argnums=2, static_argnums=4)
@sharding.with_argument_mesh
def _run_chunk(
    minimizer: Minimizer,
    leaves: list[Array],
    state: MinimizerState | None,
    limits: Array,
    is_cpu: bool,
) -> tuple[MinimizerState, ResultArrays, Array]:
    start = minimizer.init_state(state or minimizer.objective.layout.pack(leaves))
    last_eval, last_step = limits
    iterate = Minimizer.iterate if is_cpu else rounds.iterate  # a CPU need not trace both forms
    state = iterate(
        minimizer, start, lambda s: (s.eval_count <= last_eval) & (s.step_count <= last_step)
    )
    return _report(minimizer, state)


@functools.partial(jax.jit, donate_argnums=2)
@sharding.with_argument_mesh
def _apply_verification(
    minimizer: Minimizer, verified: Verification, state: MinimizerState
) -> tuple[MinimizerState, ResultArrays, Array]:
    return _report(minimizer, minimizer.apply_verification(state, verified))


def _report(
    minimizer: Minimizer, state: MinimizerState
) -> tuple[MinimizerState, ResultArrays, Array]:
    counts = jnp.stack([state.exit_code, state.step_count, state.eval_count])
    return state, compute_result_arrays(minimizer, state), counts


def _pack_limits(last_eval: int, last_step: int) -> Any:
    return np.array([min(last_eval, NO_LIMIT), last_step], np.int32)


def _put_on_device(leaf: Any) -> Any:
    """Spare each chunk a copy of NumPy's data."""
    return jax.device_put(leaf) if isinstance(leaf, np.ndarray) and leaf.ndim else leaf
