"""The iteration as a flat loop of rounds. A round is one evaluation and a masked update.

On an accelerator each test of a loop's condition is a round trip to the host, and a line search
nested in the iteration needs three for one evaluation. A loop of constant length needs none.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax import Array, lax

from jqn.execution import chunks
from jqn.execution.packing import PackedTree
from jqn.minimizer.minimizer import ChunkTest, Minimizer
from jqn.minimizer.state import AskTellState, MinimizerState
from jqn.numerics.scalars import where

# The rounds after the last useful one are wasted, so those between two tests are few and cheap.
_MAX_ROUND_COUNT, _MAX_WORK_PER_TEST = 4, 10**8


@jax.jit(inline=True)  # one trace serves a solve and all forms of its batch
@jax.named_scope("iteration")
def run_round(minimizer: Minimizer, current: AskTellState) -> AskTellState:
    return minimizer.tell(current, minimizer.objective(minimizer.ask(current)[0]))


def choose_round_count(minimizer: Minimizer, width: int = 1) -> int:
    """How many rounds of `width` elements to run between two tests."""
    program = minimizer.objective.function.program
    if "scan" in program.primitives:
        return 1
    work = width * chunks.estimate_evaluation_work(minimizer)
    return max(1, min(_MAX_ROUND_COUNT, _MAX_WORK_PER_TEST // work))


def repeat_rounds[Carry](
    condition: Callable[[Carry], Array], body: Callable[[Carry], Carry], carry: Carry, count: int
) -> Carry:
    """`lax.while_loop` that runs `body` `count` times for each test of `condition`."""

    def run_group(carry: Carry) -> Carry:
        return lax.fori_loop(0, count, lambda _, carry: body(carry), carry)

    return lax.while_loop(condition, body if count == 1 else run_group, carry)


def _repeat_packed_rounds[Carry](
    condition: Callable[[Carry], Array], body: Callable[[Carry], Carry], carry: Carry, count: int
) -> Carry:
    """`repeat_rounds`, with the scalars of each dtype stacked in one array between the rounds.

    XLA launches a kernel for each scalar that a loop updates, and often another one to copy it.
    """
    pack = PackedTree.pack_scalars
    packed = repeat_rounds(
        lambda c: condition(c.unpack()), lambda c: pack(body(c.unpack())), pack(carry), count
    )
    return packed.unpack()


def iterate(
    minimizer: Minimizer, state: MinimizerState, is_within_chunk: ChunkTest
) -> MinimizerState:
    """`Minimizer.iterate`, in rounds if the program is lowered for an accelerator."""

    def iterate_in_rounds() -> MinimizerState:
        chunk = _Chunk(minimizer, is_within_chunk)
        return chunk.iterate(minimizer.init_ask_tell(state), choose_round_count(minimizer))

    iterate_nested = functools.partial(minimizer.iterate, state, is_within_chunk)
    return _select_form(minimizer, iterate_nested, iterate_in_rounds)


def run_step(minimizer: Minimizer, state: MinimizerState) -> MinimizerState:
    """`Minimizer.run_step`, in rounds if the program is lowered for an accelerator.

    Most steps accept their first trial. It precedes the loops, so such a step needs one test.
    """
    chunk = _Chunk(minimizer, minimizer.make_step_test(state))

    def run_stages(current: AskTellState) -> AskTellState:
        return minimizer.init_ask_tell(minimizer.verify_candidate(chunk.iterate(current, 1)))

    def step_in_rounds() -> MinimizerState:
        first = chunk.run_masked_round(minimizer.init_ask_tell(state))
        return lax.while_loop(
            lambda c: chunk.should_iterate(c) | c.state.is_candidate, run_stages, first
        ).state

    return _select_form(minimizer, functools.partial(minimizer.run_step, state), step_in_rounds)


def _select_form(
    minimizer: Minimizer,
    run_nested: Callable[[], MinimizerState],
    run_in_rounds: Callable[[], MinimizerState],
) -> MinimizerState:
    if not minimizer.can_run_in_rounds:
        return run_nested()
    return lax.platform_dependent(cpu=run_nested, default=run_in_rounds)


@dataclasses.dataclass(frozen=True)
class _Chunk:
    """The rounds of one solve, while `is_within_chunk` holds."""

    minimizer: Minimizer
    is_within_chunk: ChunkTest

    def should_iterate(self, current: AskTellState) -> Array:
        return current.state.is_iterating & self.is_within_chunk(current.state)

    def run_masked_round(self, current: AskTellState) -> AskTellState:
        # The test changes only between line searches, so stopping discards no trial.
        should_run, exit_code = self.should_iterate(current), current.state.exit_code
        masked = current._replace(state=current.state.stop_if(~should_run))
        state, search = run_round(self.minimizer, masked)
        exit_code = where(should_run, state.exit_code, exit_code)
        return AskTellState(state._replace(exit_code=exit_code), search)

    def iterate(self, start: AskTellState, round_count: int) -> MinimizerState:
        end = _repeat_packed_rounds(self.should_iterate, self.run_masked_round, start, round_count)
        return end.state
