"""What a line search sees and answers: scalars only, with φ(t) = f(x + td)."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

from jax import Array


class Line(NamedTuple):
    """What a search knows about φ besides its samples."""

    slope: Array  # φ'(0), which is negative
    noise: Array  # differences of φ up to this size may be rounding error
    resolution: Array  # differences of t up to this size do not move x
    is_proposed: Array  # by the method; otherwise this is a first search, a retry or a verification


class Sample(NamedTuple):
    """One trial. If anything at the trial point is not finite, `change` is +inf."""

    t: Array
    change: Array  # φ(t) − φ(0)
    slope: Array  # φ'(t)


class Verdict(NamedTuple):
    """A search's answer to a sample."""

    accepted: Array
    gave_up: Array
    next_t: Array


@runtime_checkable
class LineSearch(Protocol):
    """Judges samples and proposes the next. It never evaluates the loss, and it is hashable."""

    def init(self, line: Line) -> Any: ...

    def judge(self, state: Any, line: Line, sample: Sample) -> tuple[Any, Verdict]: ...


def starts_at_exact_step(search: LineSearch) -> bool:
    return getattr(search, "starts_at_exact_step", False)
