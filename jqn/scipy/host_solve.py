"""The host's side of a solve: it answers the requests of compiled code, which names it by a handle.

jqn's programs run with x64 on, and the objective with the caller's setting, on the caller's thread.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jqn.execution import host
from jqn.scipy.callbacks import CallbackAdapter
from jqn.scipy.caller_thread import make_relay
from jqn.scipy.host_objective import HostObjective
from jqn.status import RUNNING, Status

# Each message is one float64 vector, since every array that crosses `jit` costs time.
#   request: exit code, step count, whether an evaluation is needed, f, x, trial x
#   reply:   f, trial x, gradient
REQUEST_HEADER_SIZE, REPLY_HEADER_SIZE = 4, 1

active_solves: host.HandleTable[HostSolve] = host.HandleTable()


class HostSolve:
    def __init__(
        self, objective: HostObjective, callback: CallbackAdapter, max_call_count: float
    ) -> None:
        self.objective, self.relay = objective, make_relay()
        self.exit_code = RUNNING  # of the last request
        self.status: Status | None = None  # if the host has ended the solve
        self._callback, self._max_call_count, self._step_count = callback, max_call_count, 0

    def answer_request(self, request: np.ndarray) -> np.ndarray | None:
        """Report a new step, and give the reply. It is None if the iteration does not continue."""
        exit_code, step_count, is_needed, value = request[:REQUEST_HEADER_SIZE].tolist()
        middle = (len(request) + REQUEST_HEADER_SIZE) // 2
        x, trial_x = request[REQUEST_HEADER_SIZE:middle], request[middle:]
        self.exit_code = int(exit_code)
        if step_count > self._step_count:
            self._step_count = step_count
            if self._callback.is_enabled and self._callback.report_step(x.copy(), value):
                self.status = Status.STOPPED
            elif exit_code < 0 and self.objective.nfev >= self._max_call_count:
                self.status = Status.MAX_EVALS  # `max_evals` does not count finite differences
        if self.status is not None or exit_code != RUNNING:
            return None
        value, grad = self.objective.evaluate(trial_x) if is_needed else (value, x)
        return np.concatenate([[value], trial_x, grad])

    def call_objective(self, function: Callable[..., Any], inputs: np.ndarray) -> Any:
        """`function(objective, *inputs)`, or None if the relay has no result."""
        return self.relay.request_call(lambda: function(self.objective, *inputs))
