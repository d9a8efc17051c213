"""The Jacobian J of the residuals: products with it, and its columns by the cheaper mode.

Forward mode takes a pass over the residual function for each of the n variables. Reverse mode takes
one for each of the m residuals, but a pass over only that residual's row of the data, if the
function treats its rows apart. The whole Jacobian then costs about as much as writing it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.gauss_newton.gram import compute_gram_matrix
from jqn.numerics import linalg, sharding, vectors
from jqn.numerics.vectors import Vector
from jqn.problem.least_squares import can_chunk, can_slice_rows
from jqn.problem.objective import Objective
from jqn.second_order.products import map_rows
from jqn.tracing import rows

# Up to this many variables, forward mode is so cheap that the rows are not analyzed for reverse.
_MAX_FORWARD_ONLY_SIZE = 16
# A pass in reverse mode costs about this many in forward mode.
_REVERSE_PASS_COST = 2
# A larger Jacobian is taken in chunks that fit in a cache. A chunk has this many elements, and at
# least that many rows for each column, so that adding it to an n × n matrix costs little.
_CHUNK_ELEMENT_COUNT, _MIN_CHUNK_ASPECT_RATIO = 2**14, 4


class Jacobian:
    """At `x`, in the variables z = x / `units`. A residual vector is a tuple of real arrays."""

    def __init__(self, objective: Objective, x: Vector, units: Vector) -> None:
        assert objective.residuals is not None
        self._objective, self._residuals, self._units = objective, objective.residuals, units
        self._product = self._residuals.bind(objective.function)
        self._leaves, self._size = objective.layout.unpack(x), objective.layout.size
        self._chunk_size = max(
            _CHUNK_ELEMENT_COUNT // self._size, _MIN_CHUNK_ASPECT_RATIO * self._size
        )

    def compute_residuals(self) -> Vector:
        if self._residuals.mode == "reverse":
            return self._call(list(map(jnp.zeros_like, self._residuals.types)))[0]
        return self._call(self._leaves)[0]

    def multiply(self, z: Vector) -> Vector:
        if self._residuals.mode != "reverse":
            return self._call(self._unpack_tangent(z))[1]
        product = linalg.matvec(self.compute_matrix(), vectors.flatten(z, self._objective.dtype))
        return vectors.unflatten(product, self.compute_residuals())

    def linearize(self) -> tuple[Callable[[Vector], Vector], Callable[[Vector], Vector]]:
        """The products with J and with Jᵀ, which share one evaluation."""
        zeros = self._objective.mark_varying(vectors.full_like(self._units, 0))
        _, multiply = jax.linearize(self.multiply, zeros)
        transposed = jax.linear_transpose(multiply, zeros)
        return multiply, lambda u: transposed(u)[0]

    @property
    def has_forward_mode(self) -> bool:
        return self._residuals.mode != "reverse"

    def compute_second_derivative(self, z: Vector) -> Vector:
        """Of the residuals, along `z`. The weights of a robust loss vary too."""
        tangents = self._unpack_tangent(z)

        def multiply(leaves: list[Array]) -> Vector:
            return tuple(self._product(leaves + tangents)[self._residuals.array_count :])

        return jax.jvp(multiply, (self._leaves,), (tangents,))[1]

    def compute_matrix(self) -> Array:
        """J, whose rows are in the order of `vectors.flatten`."""
        blocks = [sharding.replicate(b).reshape(self._size, -1) for b in self._compute_columns()]
        return lax.concatenate(blocks, 1).T

    def compute_gram(self, basis: Array | None = None) -> Array:
        """AᵀA for A = JWᵀ, where W is `basis` or the identity."""
        if not self.is_chunked:
            return functools.reduce(lax.add, map(compute_gram_matrix, self._compute_columns(basis)))

        def add_segment(segment: rows.Segment, chunk_size: int) -> Array:
            def add_chunk(
                gram: Array, start: Array, count: int, is_new: Array
            ) -> tuple[Array, None]:
                columns = self._compute_segment(segment, start, count, basis)
                return gram + compute_gram_matrix(jnp.where(is_new[None], columns, 0)), None

            zeros = jnp.zeros((self._size, self._size), self._objective.dtype)
            return segment.scan_chunks(add_chunk, zeros, chunk_size)[0]

        return rows.sum_segments(add_segment, self._segments, self._chunk_size)

    @property
    def is_chunked(self) -> bool:
        if self._residuals.size <= 2 * self._chunk_size or not self._segments:
            return False
        return can_chunk(self._segments, len(self._leaves), self._chunk_size)

    def estimate_work(self) -> int:
        """About how many array elements it takes to compute J."""
        if self._residuals.mode == "reverse":
            return self._residuals.size * self._objective.work
        return min(self._estimate_forward_work(), self._estimate_reverse_work())

    def _estimate_forward_work(self) -> int:
        return self._size * self._product.program.work

    def _estimate_reverse_work(self) -> Any:
        is_considered = self._residuals.mode == "both" and self._size > _MAX_FORWARD_ONLY_SIZE
        if not (is_considered and self._segments):
            return math.inf
        works = (s.row_count * self._estimate_row_work(s) for s in self._segments)
        return _REVERSE_PASS_COST * sum(works)

    def _estimate_row_work(self, segment: rows.Segment) -> int:
        stride, shared = segment.window.stride, segment.estimate_shared_work(len(self._leaves))
        own = stride * self._product.program.work // self._residuals.size
        return stride * (shared + self._size + own)

    @property
    def _is_reverse_cheaper(self) -> bool:
        return self._estimate_reverse_work() < self._estimate_forward_work()

    @functools.cached_property
    def _segments(self) -> list[rows.Segment]:
        if self._residuals.mode == "reverse" or not can_slice_rows(self._residuals.types):
            return []

        def multiply_flat(*tangents: Array) -> list[Array]:
            products = self._call(list(tangents), self._product.with_default_precision())[1]
            return [vectors.flatten(products, self._objective.dtype)]

        return rows.split_rows(multiply_flat, self._leaves, keeps_custom_rules=False)

    def _call(self, others: list[Array], product: Any = None) -> tuple[Vector, Vector]:
        outputs, count = (
            (product or self._product)(self._leaves + others),
            self._residuals.array_count,
        )
        return tuple(map(jnp.asarray, outputs[:count])), tuple(map(jnp.asarray, outputs[count:]))

    def _unpack_tangent(self, z: Vector) -> list[Array]:
        return self._objective.layout.unpack(vectors.multiply(z, self._units))

    def _map_basis[Tree](
        self,
        function: Callable[[Vector], Tree],
        like: Vector,
        basis: Array | None = None,
        row_count: int | None = None,
    ) -> Tree:
        """`function` of each row of `basis` or of the identity, in the blocks of `like`."""
        size = vectors.get_size(like)

        def call(row: Array) -> Tree:
            row = lax.iota(np.int32, size) == row if basis is None else row
            return function(vectors.unflatten(self._objective.mark_varying(row), like))

        work = self._product.program.work
        work = work if row_count is None else work * row_count // self._residuals.size
        return map_rows(call, lax.iota(np.int32, size) if basis is None else basis, work)

    def _compute_columns(self, basis: Array | None = None) -> Vector:
        """A residual vector with a first axis for the rows of `basis`."""
        dtype = self._objective.dtype
        if self._residuals.mode == "reverse":

            def compute_row(u: Vector) -> Array:
                row = self._objective.layout.pack_gradient(self._call(list(u))[1])
                return vectors.flatten(vectors.multiply(row, self._units), dtype)

            return (_change_basis(self._map_basis(compute_row, self.compute_residuals()), basis),)
        if self._is_reverse_cheaper:
            start = jnp.int32(0)
            blocks = [self._compute_segment(s, start, s.row_count, basis) for s in self._segments]
            return (lax.concatenate([block.T for block in blocks], 0).T,)  # as they are in memory
        blocks = [b.astype(dtype) for b in self._map_basis(self.multiply, self._units, basis)]
        if sharding.get_device_count() > 1:
            return tuple(blocks)
        return (lax.concatenate([block.reshape(self._size, -1) for block in blocks], 1),)

    def _compute_segment(
        self, segment: rows.Segment, start: Array, count: int, basis: Array | None
    ) -> Array:
        """The columns in `count` rows of a segment."""

        def multiply(z: Vector, start: Array, count: int) -> Array:
            return segment.bind(self._unpack_tangent(z))(start, count)[0]

        if not self._is_reverse_cheaper:
            row_count = count * segment.window.stride
            return self._map_basis(
                lambda z: multiply(z, start, count), self._units, basis, row_count
            )

        def compute_rows(index: Array) -> Array:
            blocks = jax.jacrev(multiply)(vectors.full_like(self._units, 0), index, 1)
            return jax.vmap(lambda row: vectors.flatten(row, self._objective.dtype))(blocks)

        indices = start + lax.iota(np.int32, count)
        matrix = map_rows(compute_rows, indices, self._estimate_row_work(segment))
        return _change_basis(matrix.reshape(-1, self._size), basis)


def _change_basis(matrix: Array, basis: Array | None) -> Array:
    return matrix.T if basis is None else linalg.contract(basis, matrix, ((1,), (1,)))
