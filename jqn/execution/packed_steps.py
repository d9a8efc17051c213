"""`solver.step` from a Python loop on a CPU, where a dispatch costs more than a small step.

The state crosses `jit` as a `PackedTree`, and is unpacked only when it is read. If the loss is
cheap and pure, one call computes several steps, and the later ones are served from its output.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jqn.execution import chunks, eager, placement
from jqn.execution.packing import PackedTree
from jqn.minimizer import warm_start
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.state import MinimizerState
from jqn.numerics.trees import PyTree

# The steps after the last one that the caller takes are wasted, so they must be few and cheap.
_MAX_STEPS_PER_CALL, _MAX_WORK_PER_CALL = 16, 10**6


class _Steps(NamedTuple):
    """The output of one call."""

    states: PackedTree  # stacked along a first axis, if there are several
    # Every loop reads these, so each step has arrays of its own.
    values: Sequence[Array]
    done_flags: Sequence[Array]


def is_supported(tree: PyTree) -> bool:
    return placement.is_eager_on_cpu() and placement.has_plain_arrays(tree)


@dataclasses.dataclass(frozen=True, slots=True)
class PackedState:
    """A `MinimizerState`, as the one with this `index` among `steps`."""

    minimizer: PackedTree
    steps: _Steps
    index: int
    is_x64: bool

    @classmethod
    def init(
        cls, minimizer: Minimizer, leaves: list[Array], previous: MinimizerState | None
    ) -> PackedState:
        """The state after the first evaluation."""
        if previous is None:
            return cls.pack(minimizer, leaves).step()
        first = cls.pack(warm_start.limit_to_first_evaluation(minimizer), leaves).step()
        return cls.pack(minimizer, eager.apply_warm_start(minimizer, first.unpack(), previous))

    @classmethod
    def pack(cls, minimizer: Minimizer, start: list[Array] | MinimizerState) -> PackedState:
        flat = PackedTree.flatten(minimizer)
        steps = _pack_start(flat, start)
        return cls(flat, steps, len(steps.values) - 1, jax.enable_x64.value)

    @property
    def value(self) -> Array:
        return self.steps.values[self.index]

    @property
    def is_done(self) -> Array:
        return self.steps.done_flags[self.index]

    @property
    def structure(self) -> Any:
        return self.steps.states.packing.structure

    @property
    def _is_next_computed(self) -> bool:
        return self.index + 1 < len(self.steps.values)

    def can_step(self) -> bool:
        """Under `jit`, a new step must be part of the caller's program."""
        return self._is_next_computed or placement.is_eager_on_cpu()

    def step(self) -> PackedState:
        if self._is_next_computed:
            return PackedState(self.minimizer, self.steps, self.index + 1, self.is_x64)
        steps = _run_steps(self.minimizer, self.steps.states)
        return PackedState(self.minimizer, steps, 0, self.is_x64)

    def unpack(self) -> MinimizerState:
        return self.structure.unflatten(self.get_leaves(range(self.structure.num_leaves)))

    def get_leaves(self, positions: Sequence[int]) -> list[Array]:
        """Concrete arrays in their own precision, even under `jit` or another setting of x64."""
        states, is_stacked = self.steps.states, len(self.steps.values) > 1
        leaves = {}
        if not is_stacked:  # a program would copy the large leaves
            unpacked = (i for i, flag in enumerate(states.packing.is_packed) if not flag)
            leaves = dict(zip(unpacked, states.other_leaves, strict=True))
        if missing := tuple(i for i in positions if i not in leaves):
            with jax.enable_x64(self.is_x64), jax.ensure_compile_time_eval():
                extracted = _extract_leaves(states, self.index if is_stacked else None, missing)
            leaves |= zip(missing, extracted, strict=True)
        return [leaves[i] for i in positions]


def _choose_step_count(minimizer: Minimizer) -> int:
    # An evaluation of unknown cost counts as expensive, and so does every call to the host.
    work = chunks.estimate_evaluation_work(minimizer)
    is_cheap = minimizer.objective.function.program.is_pure and minimizer.recorder is None
    return max(1, min(_MAX_STEPS_PER_CALL, _MAX_WORK_PER_CALL // work)) if is_cheap else 1


def _get_row(states: PackedTree, index: Any) -> PackedTree:
    return jax.tree.map(lambda stack: stack[index], states)


def _describe_state(state: MinimizerState) -> tuple[PackedTree, Array, Array]:
    return PackedTree.pack(state), state.point.value, state.is_done


@functools.partial(jax.jit, keep_unused=True)  # a committed input commits the state
def _pack_start(flat: PackedTree, start: list[Array] | MinimizerState) -> _Steps:
    """`start` as the last of as many states as `_run_steps` returns."""
    minimizer = flat.unpack()
    count, layout = _choose_step_count(minimizer), minimizer.objective.layout
    state = minimizer.init_state(start if isinstance(start, MinimizerState) else layout.pack(start))
    states, value, is_done = _describe_state(state)
    if count > 1:
        states = jax.tree.map(lambda leaf: lax.broadcast(leaf, (count,)), states)
    padding: list[Any] = [None] * (count - 1)
    return _Steps(states, [*padding, value], [*padding, is_done])


@jax.jit
def _run_steps(flat: PackedTree, states: PackedTree) -> _Steps:
    minimizer = flat.unpack()

    def run_step(packed: PackedTree, _: None) -> tuple[PackedTree, Any]:
        outputs = _describe_state(minimizer.run_step(packed.unpack()))
        return outputs[0], outputs

    if (count := _choose_step_count(minimizer)) == 1:
        states, value, is_done = run_step(states, None)[1]
        return _Steps(states, [value], [is_done])
    states, values, done_flags = lax.scan(run_step, _get_row(states, -1), length=count)[1]
    return _Steps(states, list(values), list(done_flags))


@functools.partial(jax.jit, static_argnums=2)
def _extract_leaves(
    states: PackedTree, index: int | None, positions: tuple[int, ...]
) -> list[Array]:
    leaves = jax.tree.leaves((states if index is None else _get_row(states, index)).unpack())
    return [leaves[position] for position in positions]
