"""How a solve can end: the public status, and the finer reason that its message gives."""

import collections
import enum
from typing import Any

import numpy as np


class Status(enum.IntEnum):
    """Why a solve ended. Only `CONVERGED` is a success."""

    CONVERGED = 0
    PRECISION_LIMIT = 1
    MAX_STEPS = 2
    MAX_EVALS = 3
    LINE_SEARCH_FAILED = 4
    NONFINITE = 5
    STOPPED = 6
    PLATEAU = 7
    DIVERGED = 8
    ILL_CONDITIONED = 9
    INFEASIBLE = 10

    @property
    def message(self) -> str:
        """The cause, and what to try."""
        return _MESSAGES[self]


# An exit code is a status plus this number times the index of a test. It is negative while the
# solve is running. The values are part of the stored format.
EXIT_CODE_BASE = 16
RUNNING = -1
CANDIDATE = -2  # the point is to be verified
CANDIDATE_AT_NONFINITE = -3  # the same, after a search that ended beside non-finite values


class ExitReason(enum.IntEnum):
    """The exit codes of the statuses that more than one test can give."""

    GRADIENT_TOLERANCE = Status.CONVERGED + EXIT_CODE_BASE
    FUNCTION_TOLERANCE = Status.CONVERGED + 2 * EXIT_CODE_BASE
    STEP_TOLERANCE = Status.CONVERGED + 3 * EXIT_CODE_BASE
    SMALL_NEWTON_STEP = Status.CONVERGED + 4 * EXIT_CODE_BASE
    NOISE_FLOOR = Status.CONVERGED + 5 * EXIT_CODE_BASE
    INCONSISTENT_GRADIENT = Status.LINE_SEARCH_FAILED + EXIT_CODE_BASE
    NONFINITE_START = Status.NONFINITE + EXIT_CODE_BASE
    NO_MULTIPLIERS = Status.ILL_CONDITIONED + EXIT_CODE_BASE


def count_statuses(codes: Any) -> list[tuple[Status, int]]:
    counts = collections.Counter(np.ravel(codes).tolist())
    return [(Status(code), count) for code, count in sorted(counts.items())]


def format_statuses(codes: Any) -> str:
    """The name of a status, or for a batch the number of elements with each."""
    if np.ndim(codes) == 0:
        return Status(int(codes)).name
    return ", ".join(f"{count} {status.name}" for status, count in count_statuses(codes))


_RESUME = "resume from result.params with state=result.state"
_MESSAGES = {
    Status.CONVERGED: "Converged: the convergence test was met.",
    Status.PRECISION_LIMIT: (
        "Reached a minimum, but rounding error keeps the given tolerance out of reach. Loosen or "
        "drop the tolerance."
    ),
    Status.MAX_STEPS: f"Took max_steps steps without converging. Raise max_steps, or {_RESUME}.",
    Status.MAX_EVALS: (
        f"Used max_evals evaluations without converging. Raise max_evals, or {_RESUME}."
    ),
    Status.LINE_SEARCH_FAILED: (
        "Found no lower point, yet this is no smooth minimum. Test the gradient with "
        "jqn.check_gradient, and check that the loss is smooth and deterministic."
    ),
    Status.NONFINITE: (
        "The loss or its gradient was NaN or infinite at the start, or just beyond the returned "
        "point. Check the start and the data, and that the loss has a minimum inside its domain."
    ),
    Status.STOPPED: (
        "Stopped before the end: the callback returned a true value, or the stepping is not done. "
        f"To finish, {_RESUME}."
    ),
    Status.PLATEAU: (
        "The loss is constant in parameters that were never optimized, because a term such as exp, "
        "tanh or a sigmoid has saturated. Start nearer the data, or standardize the inputs."
    ),
    Status.DIVERGED: (
        "The loss has no finite minimizer here: it kept decreasing while parameters grew, until "
        "overflow or underflow. Add a penalty on those parameters, or check the sign of the loss."
    ),
    Status.ILL_CONDITIONED: (
        "The dtype cannot resolve whether this point is a minimum. Center and scale the features, "
        "or remove parameters that are nearly redundant."
    ),
    Status.INFEASIBLE: (
        "The constraint violation has a local minimum above zero. Check that the constraints and "
        "the bounds can hold together; if they can, start nearer a feasible point."
    ),
}
