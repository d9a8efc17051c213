"""What the minimizer asks of a direction method."""

from typing import Any, ClassVar, NamedTuple

from jax import Array, lax

from jqn.line_search.setup import SearchDirection
from jqn.line_search.step_info import StepInfo
from jqn.numerics import vectors
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Objective
from jqn.problem.point import Point


class StepProgress(NamedTuple):
    """What one line search means for the count of steps and for termination."""

    ends_step: Array
    is_stalled: Array  # the method has nothing more to try from this point
    is_tolerance_eligible: Array  # `ftol` and `xtol` may judge the next two fields
    decrease: Array
    displacement: Vector


class DirectionMethod:
    """A model of the inverse Hessian H. It is a pytree, and overrides the first four methods."""

    # It differentiates the gradient, so custom rules of higher order are part of the cache key.
    needs_hessian: ClassVar[bool] = False
    # Its step can be tiny while the minimizer is far along an ill-conditioned direction.
    needs_strict_termination: Any = False
    # Its memory is so short that steps along a symmetry of the loss can fill it.
    restarts_on_drift: Any = False
    memory: Any = None  # the number of secant pairs in its state, if it keeps any

    def init(self, point: Point) -> Any:
        raise NotImplementedError

    def update(self, state: Any, step: StepInfo) -> Any:
        raise NotImplementedError

    def compute_direction(
        self, state: Any, point: Point, objective: Objective
    ) -> tuple[Any, SearchDirection]:
        """−Hg at the point that `update` saw last, and the state with what that has computed."""
        raise NotImplementedError

    def apply_inverse_hessian(self, state: Any, vector: Vector) -> tuple[Array, Vector]:
        """Hv, as a factor and a vector."""
        raise NotImplementedError

    def update_where(self, mask: Array | None, state: Any, step: StepInfo) -> Any:
        """`update` if `mask` is true or None, or else `state`. Override it only for speed."""
        return vectors.select(mask, self.update(state, step), state)

    def precondition(self, state: Any, vector: Vector, work: int) -> tuple[Array, Vector]:
        """A positive definite approximation of Hv that is cheap beside a loss of this `work`."""
        return self.apply_inverse_hessian(state, vector)

    def warm_start(self, previous_state: Any, point: Point) -> Any:
        """The state for another loss or another `point`. It must not rest on the old gradient."""
        return previous_state

    def cast_to_history_dtype(self, vector: Vector) -> Vector:
        """`vector` in the dtype of directions and secant pairs."""
        return vector

    def get_history(self, state: Any) -> Any:
        """The arrays of `state` that `update_where` writes in place."""
        return ()

    def with_memory(self, memory: int) -> DirectionMethod | None:
        """This method with a smaller `memory`, if it overrides the next two methods."""
        return None

    def truncate_state(self, state: Any) -> Any:
        """The leading slices of a `state` of a larger memory, which fit `self.memory`.

        They are an equivalent state while `get_pair_count(state) <= self.memory`.
        """
        raise NotImplementedError

    def get_pair_count(self, state: Any) -> Array:
        """The number of pairs written to `state`. An update writes at most one."""
        raise NotImplementedError

    def compute_step_progress(self, state: Any, step: StepInfo) -> StepProgress:
        """`state` is the one before `step`."""
        decrease = step.previous.value - step.current.value
        is_retried = step.has_failed & step.line.is_proposed  # along −g, after the reset
        direction = vectors.cast(step.direction, like=step.current.grad)
        return StepProgress(
            ends_step=step.step_size > 0,
            is_stalled=~(step.is_accepted | (decrease > step.line.noise) | is_retried),
            is_tolerance_eligible=step.is_accepted & ~step.is_truncated,
            decrease=decrease,
            displacement=vectors.scale(step.step_size, direction),
        )

    def is_within_step(self, state: Any) -> Array:
        """Whether a step of several line searches is under way."""
        return lax.full((), False)
