"""How many evaluations to run between two returns to the host."""

import time

import jax

from jqn.minimizer.minimizer import Minimizer

_CHUNK_SECONDS = 0.1
# The first chunk touches about this many array elements, which takes a CPU some 10 to 100 ms.
_FIRST_CHUNK_WORK = 10**8
# What an iteration costs besides its vectors, and for each variable besides the method's matrix.
_ITERATION_WORK, _VARIABLE_WORK = 5000, 50
# These can take far longer than the size of their arrays suggests.
_PRIMITIVES_OF_UNKNOWN_COST = frozenset(
    {"while", "conv_general_dilated", "cholesky", "eig", "eigh", "lu", "qr", "schur", "svd"}
    | {"triangular_solve"}
)
_UNKNOWN_COST_FACTOR = 100  # a typical trip count, or order of a matrix
_MAX_GROWTH, _MAX_CHUNK_SIZE = 16, 2**24


def choose_first_chunk_size(minimizer: Minimizer) -> int:
    """A number of evaluations that is sure to be quick."""
    return max(1, _FIRST_CHUNK_WORK // (_ITERATION_WORK + estimate_evaluation_work(minimizer)))


def estimate_evaluation_work(minimizer: Minimizer) -> int:
    """The array elements that an evaluation and an update touch; a whole chunk's if unknown."""
    return _FIRST_CHUNK_WORK if _has_unknown_cost(minimizer) else _count_known_work(minimizer)


def estimate_iteration_work(minimizer: Minimizer) -> int:
    """A typical figure, where `estimate_evaluation_work` is an upper bound."""
    factor = _UNKNOWN_COST_FACTOR if _has_unknown_cost(minimizer) else 1
    return _ITERATION_WORK + factor * _count_known_work(minimizer)


def _has_unknown_cost(minimizer: Minimizer) -> bool:
    program = minimizer.objective.function.program
    return program.is_opaque or bool(program.primitives & _PRIMITIVES_OF_UNKNOWN_COST)


def _count_known_work(minimizer: Minimizer) -> int:
    program, size = minimizer.objective.function.program, minimizer.objective.layout.size
    # A method with no memory of pairs may have a matrix.
    row_count = minimizer.method.memory or size
    work = program.work + size * (_VARIABLE_WORK + 2 * row_count)
    return work * size if minimizer.method.needs_hessian else work


class ChunkSizeController:
    """Sizes each later chunk from the time that the last one took."""

    def __init__(self, first_size: int) -> None:
        self.size = first_size
        self._start_time = time.perf_counter()

    def update_size(self) -> int:
        now = time.perf_counter()
        growth = _CHUNK_SECONDS / max(now - self._start_time, _CHUNK_SECONDS / _MAX_GROWTH)
        self._start_time = now
        # Processes that share a solve must all make the same calls.
        if jax.process_count() == 1:
            self.size = min(max(1, round(growth * self.size)), _MAX_CHUNK_SIZE)
        return self.size
