"""The rule for `vmap` of a solve: one element after another, or in lockstep.

Left to itself, `vmap` would run every line search and every solve as long as the slowest.
"""

import contextlib
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.execution.batch import Batch, call_with_vmap_rule
from jqn.execution.driver import Monitor, SingleSolve, drive
from jqn.execution.lockstep import Lockstep
from jqn.execution.progress import ProgressSnapshot, ProgressState
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.state import MinimizerState
from jqn.numerics import kernels, sharding
from jqn.numerics.trees import PyTree
from jqn.numerics.vectors import Vector
from jqn.termination.quadratic_model import has_dense_model
from jqn.tracing import jaxprs
from jqn.tracing.closure import call_precisely

# On a CPU, lockstep pays only if the elements share data that does not fit in a core's cache,
_CPU_CACHE_BYTES = 2**20
# and then in groups of these sizes, whose own data takes a few times that.
MIN_CPU_GROUP_SIZE, _MAX_CPU_GROUP_SIZE, _CPU_GROUP_BYTES = 8, 64, 4 * 2**20
_ACCELERATOR_GROUP_BYTES = 2**32
# About how many copies of its state and of the loss's largest array an element needs at one time.
# A method's history is updated in place, and so it needs fewer.
_WORKING_COPY_COUNT, _HISTORY_COPY_COUNT = 4, 2


def validate_axes(minimizer: Minimizer) -> None:
    """The elements of a batch are solved apart, so a loss cannot reach across them."""
    for effect in minimizer.objective.function.program.jaxpr.effects:
        name = getattr(effect, "name", None)
        if name is not None and name not in jax.sharding.get_abstract_mesh().axis_names:
            raise ValueError(
                f"loss_fn uses the axis {name!r} of a vmap, whose elements are solved apart. Pass "
                "an element's index in args. For one loss over all elements, put the vmap inside "
                "loss_fn, or use jax.shard_map."
            )


def solve(minimizer: Minimizer, monitor: Monitor, start: Vector | MinimizerState) -> MinimizerState:
    """Run to the end, with a rule of its own for `vmap`."""
    return call_with_vmap_rule(_solve_precisely, Batch.from_element((minimizer, monitor, start)))


def validate_trace_size(batch: Batch) -> None:
    minimizer = batch.get_element_types()[0]
    if minimizer.recorder is not None:
        size = batch.size // sharding.get_device_count()
        minimizer.recorder.validate_size(minimizer.objective, size)


@sharding.with_argument_mesh
def _solve_precisely(batch: Batch) -> MinimizerState:
    return call_precisely(lambda tree: _solve_batch(batch.with_tree(tree)), batch.tree)


def _solve_batch(batch: Batch) -> MinimizerState:
    minimizer, monitor, start = batch.tree
    if not batch.shape:
        state = minimizer.init_state(start)
        if kernels.is_small(state):
            return lax.platform_dependent(
                cpu=lambda: kernels.compute_in_place(_solve_single, state, *batch.tree),
                default=lambda: _solve_single(minimizer, monitor, state),
            )
        return _solve_single(*batch.tree)
    validate_trace_size(batch)
    if batch.size == 0:
        element = batch.get_element_types()
        state = jax.eval_shape(Minimizer.init_state, element[0], element[2])
        return jax.tree.map(lambda like: jnp.zeros((*batch.shape, *like.shape), like.dtype), state)
    if sharding.get_explicit_mesh(batch.leaves):
        return _solve_at_width(batch, batch.size)
    # A callback costs more than lockstep would save, and expects one element's steps in order.
    if monitor.callback is not None or batch.size == 1:
        return _solve_at_width(batch, 1)
    if math.gcd(batch.shape[0], sharding.get_device_count()) > 1:  # it may be sharded
        return _solve_at_width(batch, batch.size)
    return lax.platform_dependent(
        cpu=lambda: _solve_at_width(batch, choose_cpu_width(batch)),
        default=lambda: _solve_on_accelerator(batch),
    )


def _solve_single(
    minimizer: Minimizer, monitor: Monitor, start: Vector | MinimizerState
) -> MinimizerState:
    carry, progress = (minimizer.init_state(start), None), monitor.init_progress(minimizer)
    state, progress = drive(SingleSolve(minimizer, monitor), carry, monitor.callback, progress)
    return _close_bar(state, progress, state.step_count)


def _solve_on_accelerator(batch: Batch) -> MinimizerState:
    """A CPU traces this too, so it must accept every loss that `vmap` rejects."""
    if not batch.tree[0].objective.function.program.has_side_effects:
        with contextlib.suppress(NotImplementedError):  # a primitive without a batching rule
            return _solve_at_width(batch, _choose_accelerator_width(batch), is_accelerator=True)
    return _solve_at_width(batch, 1)


def _solve_at_width(batch: Batch, width: int, is_accelerator: bool = False) -> MinimizerState:
    """With `width` elements at a time in lockstep."""
    minimizer, monitor, _ = batch.tree
    progress = monitor.init_progress(minimizer, batch.size, width)
    if width == batch.size > 1 or sharding.get_explicit_mesh(batch.leaves):
        lockstep = Lockstep(batch, is_accelerator)
        states, progress = drive(lockstep, lockstep.init_carry(), monitor.callback, progress)
    else:
        states, progress = (
            _solve_in_sequence(batch, progress)
            if width == 1
            else _solve_in_groups(batch, width, is_accelerator, progress)
        )
        states = jax.tree.map(lambda leaf: leaf.reshape(*batch.shape, *leaf.shape[1:]), states)
    return _close_bar(states, progress, batch.size)


def _solve_in_sequence(
    batch: Batch, progress: ProgressState | None
) -> tuple[MinimizerState, ProgressState | None]:
    """`lax.map` over the single solve, which also carries the bar and the state's buffers."""

    def solve_element(carry: PyTree, index: Array) -> tuple[PyTree, MinimizerState]:
        (state, progress), (minimizer, monitor, start) = carry, batch.get_element(index)
        state = kernels.compute_in_place(Minimizer.init_state, state, minimizer, start)
        strategy, batch_index = SingleSolve(minimizer, monitor, index), batch.unravel_index(index)
        carry = drive(strategy, (state, None), monitor.callback, progress, batch_index)
        return carry, carry[0]

    minimizer, monitor, start = batch.get_element(jnp.uint32(0))
    carry = minimizer.init_state(start), progress
    # `scan_range` may repeat the last element, which nothing must be able to observe.
    is_pure = minimizer.objective.function.program.is_pure and monitor.callback is None
    if is_pure and progress is None and kernels.is_small(carry):
        (_, progress), states = kernels.scan_range(solve_element, carry, batch.size)
    else:
        (_, progress), states = lax.scan(solve_element, carry, lax.iota(jnp.uint32, batch.size))
    return states, progress


def _solve_in_groups(
    batch: Batch, width: int, is_accelerator: bool, progress: ProgressState | None
) -> tuple[MinimizerState, ProgressState | None]:
    """`lax.map` over groups of `width` elements, which also carries the bar."""

    def solve_group(progress: ProgressState | None, indices: Array) -> tuple[PyTree, PyTree]:
        lockstep = Lockstep(batch.gather(indices), is_accelerator, indices[0].astype(jnp.int32))
        return drive(lockstep, lockstep.init_carry(), None, progress)[::-1]

    return kernels.scan_groups(solve_group, progress, batch.size, width)[::-1]


def choose_cpu_width(batch: Batch) -> int:
    """How many elements to run in lockstep. `batch.tree` begins with the minimizer."""
    program = batch.tree[0].objective.function.program
    # In lockstep the elements would wait for each other in a loop, and repeat calls to the host.
    if program.is_opaque or "while" in program.primitives:
        return 1
    if _count_bytes(batch.shared_leaves) <= _CPU_CACHE_BYTES:
        return 1
    element_bytes = _count_element_bytes(batch, _get_state_types(batch))
    width = min(_MAX_CPU_GROUP_SIZE, _CPU_GROUP_BYTES // element_bytes, batch.size)
    return _balance_groups(batch.size, width) if width >= MIN_CPU_GROUP_SIZE else 1


def count_largest_result(minimizer: Minimizer) -> int:
    """The size of the largest array that an evaluation computes from the parameters."""
    function = minimizer.objective.function
    jaxpr = function.program.jaxpr
    return jaxprs.count_largest_result(jaxpr, jaxpr.invars[len(function.constants) :])


def _choose_accelerator_width(batch: Batch) -> int:
    """As many elements as fit in `_ACCELERATOR_GROUP_BYTES`."""
    minimizer, state = batch.tree[0], _get_state_types(batch)
    objective, loss_size = minimizer.objective, count_largest_result(minimizer)
    if has_dense_model(objective):  # verification computes the Hessian's rows together
        loss_size = objective.layout.size * (loss_size + objective.layout.size)
    element_bytes = _count_element_bytes(batch, state) + loss_size * objective.dtype.itemsize
    history_bytes = _count_bytes(minimizer.method.get_history(state.method_state))
    working_bytes = _WORKING_COPY_COUNT * (element_bytes - history_bytes)
    working_bytes += _HISTORY_COPY_COUNT * history_bytes
    return _balance_groups(batch.size, max(1, _ACCELERATOR_GROUP_BYTES // working_bytes))


def _count_element_bytes(batch: Batch, state: MinimizerState) -> int:
    """Of one element's `state` and own data."""
    return _count_bytes((state, batch.get_element_types())) - _count_bytes(batch.shared_leaves)


def _get_state_types(batch: Batch) -> MinimizerState:
    minimizer = batch.get_element_types()[0]
    layout = minimizer.objective.layout
    x = jax.eval_shape(layout.pack, layout.get_leaf_types())
    return jax.eval_shape(Minimizer.init_state, minimizer, x)


def _balance_groups(size: int, max_width: int) -> int:
    return math.ceil(size / math.ceil(size / max_width))


def _close_bar(
    state: MinimizerState, progress: ProgressState | None, count: Array | int
) -> MinimizerState:
    if progress is not None:
        progress.update(ProgressSnapshot.from_state(state, count), is_last=True)
    return state


def _count_bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in map(jax.typeof, jax.tree.leaves(tree)))
