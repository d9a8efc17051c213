"""A batch in lockstep: each round evaluates the loss once for every element.

An element is wherever its own line search has got to, so none waits for another's search. The
candidates are verified together, once no element is iterating. On an accelerator the first rounds
may work on a truncated history, and the last elements that iterate form a smaller batch.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.directions.protocol import DirectionMethod
from jqn.execution import chunks, placement, rounds
from jqn.execution.batch import Batch
from jqn.execution.callbacks import CallbackArrays
from jqn.minimizer.state import AskTellState, MinimizerState
from jqn.numerics.vectors import select_changed

_COMPACTION_FACTOR = 16
# A round that touches fewer array elements is bound by kernel launches, whatever its width.
_MIN_COMPACTION_WORK = 10**7
# Most solves end long before they fill a large memory, and a round is bound by reading the history.
_TRUNCATED_MEMORIES, _MIN_TRUNCATION_WORK = (16, 32), 10**7

type _LoopCarry = tuple[AskTellState, Array]  # with the number of rounds
type _Condition = Callable[[_LoopCarry], Array]


@dataclasses.dataclass(frozen=True)
class Lockstep:
    batch: Batch  # of (minimizer, monitor, start)
    is_accelerator: bool = False  # a single one, so the batch is not sharded
    finished_count: Array | int = 0  # of the elements before this batch

    def init_carry(self) -> tuple[MinimizerState, Any]:
        carry = self.batch.map(lambda task: task[0].init_ask_tell(task[0].init_state(task[2])))
        return tuple(carry)

    def run_chunk(
        self, carry: Any, max_eval_count: Array | None, one_step: bool
    ) -> tuple[Any, Array]:
        minimizer, compact_size = self.batch.tree[0], self._choose_compact_size()

        def is_within_chunk(loop_carry: _LoopCarry) -> Array:
            current, round_count = loop_carry
            limit = 1 if one_step else max_eval_count
            return (~current.state.is_done).any() & (limit is None or round_count < limit)

        def run_stages(loop_carry: _LoopCarry) -> _LoopCarry:
            def is_wide(c: _LoopCarry) -> Array:
                return is_within_chunk(c) & (c[0].state.is_iterating.sum() > compact_size)

            for method in self._choose_truncated_methods():
                loop_carry = self._iterate_truncated(is_wide, loop_carry, method)
            current, round_count = self._iterate(self.batch, is_wide, loop_carry)
            if compact_size:
                flat_indices = jnp.argsort(~current.state.is_iterating.ravel())[:compact_size]
                index = self.batch.unravel_index(flat_indices)
                part = jax.tree.map(lambda leaf: leaf[index], current)
                part, round_count = self._iterate(
                    self.batch.gather(flat_indices),
                    lambda c: is_within_chunk(c) & c[0].state.is_iterating.any(),
                    (part, round_count),
                )
                current = jax.tree.map(
                    lambda leaf, rows: leaf.at[index].set(rows, unique_indices=True), current, part
                )
            has_candidate = current.state.is_candidate.any()
            verified = lax.cond(
                has_candidate, lambda: self.batch.map(_verify, current), lambda: current
            )
            return verified, round_count

        start = AskTellState(*carry), minimizer.objective.mark_varying(jnp.int32(0))
        current, round_count = lax.while_loop(is_within_chunk, run_stages, start)
        return tuple(current), round_count

    def count_progress(self, state: MinimizerState) -> Array:
        return self.finished_count + state.is_done.sum(dtype=jnp.int32)

    def collect_callback_arrays(self, state: MinimizerState) -> CallbackArrays:
        return self.batch.map(lambda task, s: task[1].callback.collect_arrays(task[0], s), state)

    def _iterate(self, batch: Batch, condition: _Condition, loop_carry: _LoopCarry) -> _LoopCarry:
        return rounds.repeat_rounds(
            condition,
            lambda c: (batch.map(lambda task, s: rounds.run_round(task[0], s), c[0]), c[1] + 1),
            loop_carry,
            self._count_rounds_per_test(batch),
        )

    def _iterate_truncated(
        self, condition: _Condition, loop_carry: _LoopCarry, method: DirectionMethod
    ) -> _LoopCarry:
        """`_iterate` on the first `method.memory` slots, until an element may need another."""
        minimizer, *rest = self.batch.tree
        batch = self.batch.with_tree((dataclasses.replace(minimizer, method=method), *rest))
        max_pair_count = method.memory - self._count_rounds_per_test(batch)

        def has_free_slots(state: MinimizerState) -> Array:
            pair_counts = method.get_pair_count(state.method_state)
            return ~(state.is_iterating & (pair_counts > max_pair_count)).any()

        current, round_count = loop_carry
        whole = current.state.method_state
        part = batch.map(lambda _, state: method.truncate_state(state), whole)
        current, round_count = self._iterate(
            batch,
            lambda c: condition(c) & has_free_slots(c[0].state),
            (_replace_method_state(current, part), round_count),
        )
        whole = batch.map(lambda _, *pair: _merge_states(*pair), whole, current.state.method_state)
        return _replace_method_state(current, whole), round_count

    def _count_rounds_per_test(self, batch: Batch) -> int:
        return rounds.choose_round_count(batch.tree[0], batch.size) if self.is_accelerator else 1

    def _choose_truncated_methods(self) -> list[DirectionMethod]:
        """Those that save enough to repay the compilation of another loop."""
        method, size = self.batch.tree[0].method, self.batch.tree[0].objective.layout.size
        # A CPU also traces the accelerator's branch, and each loop would prolong its first call.
        if not (self.is_accelerator and placement.has_accelerator() and method.memory):
            return []
        if self.batch.size * method.memory * (2 * size + method.memory) < _MIN_TRUNCATION_WORK:
            return []
        memories = (memory for memory in _TRUNCATED_MEMORIES if 3 * memory <= 2 * method.memory)
        return list(filter(None, map(method.with_memory, memories)))

    def _choose_compact_size(self) -> int:
        """The size of the batch that the last elements continue in; zero if there is none."""
        work = self.batch.size * chunks.estimate_evaluation_work(self.batch.tree[0])
        is_worthwhile = self.is_accelerator and work >= _MIN_COMPACTION_WORK
        return self.batch.size // _COMPACTION_FACTOR if is_worthwhile else 0


def _replace_method_state(current: AskTellState, method_state: Any) -> AskTellState:
    return current._replace(state=current.state._replace(method_state=method_state))


def _merge_states(whole: Any, truncated: Any) -> Any:
    """The inverse of `truncate_state`, with the remaining slots from `whole`."""
    return jax.tree.map(
        lambda array, part: lax.dynamic_update_slice(array, part, (0,) * array.ndim),
        whole,
        truncated,
    )


def _verify(task: Any, current: AskTellState) -> AskTellState:
    # Not `verify_candidate`: under `vmap`, its `cond` would give each element the shared data.
    minimizer, state = task[0], current.state
    verified = minimizer.apply_verification(state, minimizer.make_verifier(state).verify())
    return select_changed(state.is_candidate, minimizer.init_ask_tell(verified), current)
