"""The state of a solve between two line searches."""

from typing import Any, NamedTuple

from jax import Array

from jqn.line_search.driver import LineSearchState
from jqn.line_search.setup import LineSearchSetup
from jqn.minimizer.trace import TraceRows
from jqn.numerics.scalars import where
from jqn.problem.point import Point
from jqn.status import RUNNING, Status
from jqn.termination.state import TerminationState

# Of the stored format. `serialization/schema.py` says when to raise it.
FORMAT_VERSION = 2


class MinimizerState(NamedTuple):
    point: Point
    method_state: Any
    # The next line search. After `PLATEAU` or `DIVERGED`, its direction shows the variables.
    setup: LineSearchSetup
    termination: TerminationState
    step_count: Array  # this and `eval_count` are those of the current call
    eval_count: Array
    exit_code: Array
    trace: TraceRows | None = None

    @property
    def is_done(self) -> Array:
        return self.exit_code >= 0

    @property
    def is_iterating(self) -> Array:
        return self.exit_code == RUNNING

    @property
    def is_candidate(self) -> Array:
        return self.exit_code < RUNNING

    def stop_if(self, condition: Any, overrides_exit_code: bool = False) -> MinimizerState:
        """A solve that has ended keeps its own exit code, unless `overrides_exit_code`."""
        should_stop = condition if overrides_exit_code else condition & ~self.is_done
        return self._replace(exit_code=where(should_stop, Status.STOPPED.value, self.exit_code))


class AskTellState(NamedTuple):
    """The state of a solve between two evaluations."""

    state: MinimizerState
    search: LineSearchState
