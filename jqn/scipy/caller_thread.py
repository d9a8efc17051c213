"""Running the host calls of a compiled program on the thread that started the solve.

XLA may make a host call from any of its threads, and an objective may depend on the state of the
caller's: `np.errstate`, a database connection, or the gradient mode of PyTorch.
"""

import concurrent.futures
import os
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any


def make_relay() -> CallerThread | Replay:
    """Neither relay can replace the other.

    With one CPU, XLA has one thread, so `CallerThread` deadlocks on an objective in JAX. `Replay`
    takes time quadratic in the number of calls, and a program with CG makes hundreds.
    """
    return CallerThread() if (os.process_cpu_count() or 1) > 1 else Replay()


class CallerThread:
    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._open_replies: set[queue.SimpleQueue[Any]] = set()
        self._is_cancelled = False

    def run_program[Output](self, program: Callable[[], Output]) -> Output:
        """`program()` on another thread, while this one serves its requests."""
        output: concurrent.futures.Future[Output] = concurrent.futures.Future()

        def run() -> None:
            try:
                output.set_result(program())
            except BaseException as error:
                output.set_exception(error)
            self._requests.put(None)

        thread = threading.Thread(target=run, daemon=True)
        try:
            thread.start()
            while (request := self._requests.get()) is not None:
                function, reply = request
                reply.put(function())
        except BaseException:  # Ctrl-C may come at any line, and must leave no XLA thread blocked
            self._is_cancelled = True
            for reply in list(self._open_replies):
                reply.put(None)
            if thread.is_alive():
                thread.join()
            raise
        return output.result()

    def request_call(self, function: Callable[[], Any]) -> Any:
        """`function()`, or None from the first exception on."""
        reply: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._open_replies.add(reply)  # before the test, so that a cancellation cannot miss it
        self._requests.put((function, reply))
        result = None if self._is_cancelled else reply.get()
        self._open_replies.remove(reply)
        return result


class Replay:
    """Runs the program once for each call, so that no call is made while the program waits."""

    def __init__(self) -> None:
        self._replies: Iterator[Any] = iter(())
        self._pending: list[Callable[[], Any]] = []

    def run_program[Output](self, program: Callable[[], Output]) -> Output:
        results: list[Any] = []
        while True:
            self._replies, self._pending = iter(results), []
            output = program()
            if not self._pending:
                return output
            results.append(self._pending[0]())

    def request_call(self, function: Callable[[], Any]) -> Any:
        """The recorded result, or None from the first new call on."""
        if (result := next(self._replies, None)) is None:
            self._pending.append(function)
        return result
