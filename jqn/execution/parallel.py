"""An eager `vmap` of a solve on all cores of a CPU.

XLA solves the elements of a batch one after another, but programs from different threads run at
the same time. So the batch is split into parts of equal size, and each thread takes the next part
when it has finished one. The caller's thread compiles the one program for all parts, so its
thread-local settings apply.
"""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from jqn.execution import batching, chunks, placement
from jqn.execution.batch import Batch, call_with_vmap_rule
from jqn.execution.progress import ProgressBar, ProgressSnapshot
from jqn.minimizer.result_arrays import ResultArrays
from jqn.minimizer.state import MinimizerState
from jqn.numerics import kernels, trees

# For one iteration of all elements of a part. Their solves then take a few milliseconds at least.
_MIN_PART_WORK = 2 * 10**6
# Splitting and joining cost about as much as one such part. More parts balance the load better.
_MIN_PART_COUNT, _MAX_PARTS_PER_THREAD = 4, 16
# XLA itself gives a thread about this many elements of an array, and scales to a few threads.
_ARRAY_SIZE_PER_XLA_THREAD, _MAX_XLA_THREAD_COUNT = 2**15, 8

type Solution = tuple[MinimizerState, ResultArrays]
type Solve = Callable[..., Solution]  # of (minimizer, leaves, previous, monitor)


def solve(solve_traced: Solve, *inputs: Any) -> Solution:
    """`solve_traced(*inputs)`, in parts if this is an eager `vmap` that gains from threads."""
    minimizer, *_, monitor = inputs
    # Calls to the host must keep their order.
    is_pure = monitor.callback is None and minimizer.objective.function.program.is_pure
    if not (is_pure and _are_threads_allowed()):
        return solve_traced(*inputs)
    batch = Batch.from_element(inputs)
    return call_with_vmap_rule(_make_batch_solver(solve_traced), batch, calls_untraced=True)


@functools.cache  # the rule is cached for each function
def _make_batch_solver(solve_traced: Solve) -> Callable[[Batch], Solution]:
    def solve_batch(batch: Batch) -> Solution:
        if not trees.is_traced(batch) and (part_size := _choose_part_size(batch)) < batch.size:
            return _solve_in_parts(solve_traced, batch, part_size)
        return _solve_whole(solve_traced, batch)

    return solve_batch


def _get_cpu_count() -> int:
    return os.process_cpu_count() or 1


def _are_threads_allowed() -> bool:
    # These settings act when a program runs, and are meant for the caller's thread.
    is_debugging = jax.debug_nans.value or jax.debug_infs.value or jax.config.jax_disable_jit
    return placement.is_eager_on_cpu() and _get_cpu_count() > 1 and not is_debugging


def _choose_part_size(batch: Batch) -> int:
    (minimizer, _, previous, _), cpu_count = batch.tree, _get_cpu_count()
    objective = minimizer.objective
    count = batch.size * chunks.estimate_iteration_work(minimizer) // _MIN_PART_WORK
    if count < _MIN_PART_COUNT or not _can_join_parts(batch):
        return batch.size
    max_array_size = _ARRAY_SIZE_PER_XLA_THREAD * min(cpu_count, _MAX_XLA_THREAD_COUNT)
    if max(objective.layout.size, batching.count_largest_result(minimizer)) >= max_array_size:
        return batch.size
    # Rounding depends on the width of a lockstep group, which a warm start may change.
    if (width := batching.choose_cpu_width(batch)) > 1:
        is_kept = previous is None and width >= batching.MIN_CPU_GROUP_SIZE
        return width if is_kept else batch.size
    if count > cpu_count:
        count = cpu_count * min(count // cpu_count, _MAX_PARTS_PER_THREAD)
    return math.ceil(batch.size / count)


def _can_join_parts(batch: Batch) -> bool:
    """The results pass through NumPy, which has no mesh, random key or weak type."""
    objective = batch.tree[0].objective
    aux_types = objective.function.program.output_types[1 + len(objective.layout.shapes) :]
    return placement.has_plain_arrays(batch) and all(
        isinstance(like.dtype, np.dtype) and not like.weak_type for like in aux_types
    )


@functools.partial(jax.jit, static_argnums=0)
def _solve_whole(solve_traced: Solve, batch: Batch) -> Solution:
    return batch.map(lambda inputs: solve_traced(*inputs))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _solve_part(solve_traced: Solve, size: int, batch: Batch, start: Array) -> Solution:
    """`size` elements from index `start` on. The last part repeats its last element."""
    batching.validate_trace_size(batch)
    part = batch.gather(kernels.make_group_indices(start, size, batch.size))
    return part.map(
        lambda inputs: solve_traced(*inputs[:-1], dataclasses.replace(inputs[-1], bar=None))
    )


def _solve_in_parts(solve_traced: Solve, batch: Batch, part_size: int) -> Solution:
    minimizer, *_, monitor = batch.tree
    batch = jax.device_put(batch)  # once, and in the precision of this thread
    program = _solve_part.lower(solve_traced, part_size, batch, np.uint32(0)).compile()
    joined = jax.tree.map(
        lambda like: trees.allocate_aligned((batch.size, *like.shape[1:]), like.dtype),
        program.out_info,
    )
    joined_leaves, is_x64 = jax.tree.leaves(joined), jax.enable_x64.value

    def run_part(start: int) -> slice:
        with jax.enable_x64(is_x64), jax.debug_nans(False), jax.debug_infs(False):
            part_leaves = jax.tree.leaves(program(batch, np.uint32(start)))
        rows = slice(start, min(start + part_size, batch.size))
        for leaf, part_leaf in zip(joined_leaves, part_leaves, strict=True):
            leaf[rows] = np.asarray(part_leaf)[: rows.stop - start]
        return rows

    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(_get_cpu_count(), thread_name_prefix="jqn-batch")
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)  # Ctrl-C need not wait
        bar = stack.enter_context(contextlib.closing(ProgressBar(monitor.bar)))
        for rows in pool.map(run_part, range(0, batch.size, part_size)):
            if monitor.bar is not None:
                arrays, count = joined[1], rows.stop
                columns = (x[:count] for x in (arrays.value, arrays.grad_norm, arrays.status))
                snapshot = ProgressSnapshot(count, *columns)
                bar.show(snapshot, count == batch.size, minimizer.max_steps, batch.size)
    sharding = next((leaf.sharding for leaf in batch.leaves if leaf.committed), None)
    return jax.device_put(
        jax.tree.map(lambda leaf: leaf.reshape(*batch.shape, *leaf.shape[1:]), joined), sharding
    )
