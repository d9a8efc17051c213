"""The `trace` option: a row of figures for each step, written in place."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.numerics import sharding, vectors
from jqn.numerics.scalars import where
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Objective
from jqn.problem.point import Point

MAX_TRACE_BYTES = 4 * 2**30


class TraceRows(NamedTuple):
    value: Array
    grad_norm: Array
    step_size: Array
    evals: Array
    params: list[Array]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class TraceRecorder:
    row_count: int
    records_params: bool

    def validate_size(self, objective: Objective, batch_size: int = 1) -> None:
        row_bytes = 3 * objective.dtype.itemsize + 4
        if self.records_params:
            row_bytes += sum(t.size * t.dtype.itemsize for t in objective.layout.get_leaf_types())
        row_bytes *= batch_size
        if self.row_count * row_bytes > MAX_TRACE_BYTES:
            subject = (
                f"The traces of {batch_size:,} members need"
                if batch_size > 1
                else "The trace needs"
            )
            raise ValueError(
                f"{subject} {self.row_count * row_bytes / 2**30:.3g} GiB for max_steps + 1 = "
                f"{self.row_count:,} rows, and the limit is {MAX_TRACE_BYTES / 2**30:.3g} GiB. "
                f"Give max_steps={max(MAX_TRACE_BYTES // row_bytes - 1, 0):_} or less, or keep "
                "only what you need with a callback."
            )

    def init_rows(self, objective: Objective, point: Point, eval_count: Array) -> TraceRows:
        """A trace that starts at `point`."""

        def init_column(element: Array) -> Array:
            empty = sharding.make_zero_rows(self.row_count, element) + _get_fill_value(element)
            return lax.dynamic_update_index_in_dim(empty, element, 0, 0)

        row = self._make_row(objective, point, jnp.zeros_like(point.value), eval_count)
        return jax.tree.map(init_column, row)

    def record_iteration(
        self,
        rows: TraceRows,
        objective: Objective,
        state: Any,
        displacement: Vector,
        is_new_row: Array,
        update_mask: Array | None,
    ) -> TraceRows:
        """`rows` after the iteration that led to `state`.

        A last iteration that is no step rewrites the last row, so that it agrees with the result.
        """
        point, step_count = state.point, state.step_count
        size = vectors.compute_max_norm(
            point.value.dtype, objective.layout.compute_moduli(displacement)
        )
        row = self._make_row(objective, point, where(step_count > 0, size, 0), state.eval_count)
        is_due = jax.tree.map(lambda _: is_new_row | state.is_done, row)._replace(
            step_size=is_new_row
        )

        def write_element(column: Array, element: Array, is_due: Array) -> Array:
            if update_mask is not None:
                index = where(is_due & update_mask, step_count, self.row_count)
                return column.at[index].set(element, mode="drop", wrap_negative_indices=False)
            return _write_if(is_due, column, step_count, element)

        return jax.tree.map(write_element, rows, row, is_due)

    def record_eval_count(self, state: Any) -> TraceRows:
        """The trace of `state`, whose last row includes the evaluations of a final verification."""
        rows = state.trace
        count = where(state.is_done, state.eval_count, rows.evals[state.step_count])
        return rows._replace(
            evals=lax.dynamic_update_index_in_dim(rows.evals, count, state.step_count, 0)
        )

    def _make_row(
        self, objective: Objective, point: Point, step_size: Array, eval_count: Array
    ) -> TraceRows:
        return TraceRows(
            value=point.value.astype(objective.value_dtype),
            grad_norm=point.grad_norm,
            step_size=step_size,
            evals=eval_count,
            params=objective.layout.unpack(point.x) if self.records_params else [],
        )


def _write_if(condition: Array, column: Array, index: Array, element: Array) -> Array:
    """Filling the next row again changes nothing, and needs no read of the column."""
    element = where(condition, element, _get_fill_value(element))
    return lax.dynamic_update_index_in_dim(column, element, where(condition, index, index + 1), 0)


def _get_fill_value(like: Array) -> float:
    return math.nan if jnp.issubdtype(like.dtype, jnp.inexact) else 0
