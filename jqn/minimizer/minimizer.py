"""The loop over the two stages of a solve.

while not done:
    while iterating:  line search, update the method, next direction, candidate test
    if candidate:     verify
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax import Array, lax

from jqn.minimizer.iteration import Iteration
from jqn.minimizer.state import MinimizerState
from jqn.numerics import vectors
from jqn.termination.quadratic_model import has_dense_model
from jqn.termination.verification import Verification, Verifier

type ChunkTest = Callable[[MinimizerState], Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Minimizer(Iteration):
    def run(
        self,
        state: MinimizerState,
        is_within_chunk: ChunkTest,
        iterate: Callable[[Minimizer, MinimizerState, ChunkTest], MinimizerState] | None = None,
    ) -> MinimizerState:
        """Continue until the state is done, or until `is_within_chunk` is false.

        `iterate` replaces the method of that name.
        """
        iterate = iterate or Minimizer.iterate
        return lax.while_loop(
            lambda s: (s.is_iterating & is_within_chunk(s)) | s.is_candidate,
            lambda s: self.verify_candidate(iterate(self, s, is_within_chunk)),
            state,
        )

    def iterate(self, state: MinimizerState, is_within_chunk: ChunkTest) -> MinimizerState:
        """The first stage: like `run`, but it also stops at a candidate."""
        return lax.while_loop(
            lambda s: s.is_iterating & is_within_chunk(s), self.run_iteration, state
        )

    def run_step(self, state: MinimizerState) -> MinimizerState:
        """One line search, or all those of one step, unless the state is done."""
        return self.run(state, self.make_step_test(state))

    def make_step_test(self, start: MinimizerState) -> ChunkTest:
        """Whether a state is within the step that begins at `start`."""
        return lambda s: (
            (s.eval_count <= start.eval_count) | self.method.is_within_step(s.method_state)
        )

    def verify_candidate(self, state: MinimizerState) -> MinimizerState:
        """The second stage, if the state is a candidate."""
        verifier = self.make_verifier(state)
        verify_in_loop = functools.partial(verifier.verify_if, state.is_candidate)

        def verify_in_branch() -> Verification:
            return lax.cond(state.is_candidate, verifier.verify, lambda: verifier.unchanged)

        # A `vmap` of `cond` shards every operand, which fails for a constant without a mesh. And
        # `cond` keeps its operands in memory until it ends.
        if jax.sharding.get_abstract_mesh().explicit_axes or vectors.has_large_array(state.point.x):
            verified = verify_in_loop()
        elif has_dense_model(self.objective):
            # A loop is one kernel on a CPU, even where the whole solve is too long to be one.
            verified = lax.platform_dependent(cpu=verify_in_loop, default=verify_in_branch)
        else:
            verified = verify_in_branch()
        return self.apply_verification(state, verified)

    def make_verifier(self, state: MinimizerState) -> Verifier:
        return Verifier(
            objective=self.objective,
            constraints=self.constraints,
            rule=dataclasses.replace(self.rule, is_strict=False),  # so that methods share a program
            point=state.point,
            setup=state.setup,
            state=state.termination,
            exit_code=state.exit_code,
            step_count=state.step_count,
            eval_count=state.eval_count,
        )

    def apply_verification(self, state: MinimizerState, verified: Verification) -> MinimizerState:
        state = state._replace(
            exit_code=verified.exit_code,
            setup=verified.setup,
            eval_count=verified.eval_count,
            termination=verified.termination._replace(initial_x=state.termination.initial_x),
        )
        if self.recorder is None or state.trace is None:
            return state
        return state._replace(trace=self.recorder.record_eval_count(state))
