"""Verification of the point at which a subproblem has ended."""

import dataclasses
from typing import TYPE_CHECKING

import jax
from jax import Array

from jqn.constraints.state import Phase, get_inner_state
from jqn.minimizer.state import MinimizerState
from jqn.termination.verification import Verification

if TYPE_CHECKING:
    from jqn.constraints.minimizer import ConstrainedMinimizer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SubproblemVerifier:
    """It verifies the subproblem's point, unless that has ended without a candidate."""

    minimizer: ConstrainedMinimizer
    state: MinimizerState

    def verify(self) -> Verification:
        inner = get_inner_state(self.state)
        minimizer = self.minimizer.make_inner_minimizer(self.state.method_state.subproblem)
        return minimizer.make_verifier(inner).verify_if(should_verify(self.state))


def should_verify(state: MinimizerState) -> Array:
    is_start = state.method_state.subproblem.is_in_phase(Phase.START)
    return state.is_candidate & get_inner_state(state).is_candidate & ~is_start
