"""Computing some rows of a function's flat results without computing the others.

A model usually treats the rows of its data apart, by broadcasting or by `vmap`. This follows the
requested rows backward through the jaxpr, and evaluates each equation on those rows alone. An
equation that has no rule is evaluated whole and then sliced, so the result is always the same.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jqn.tracing import jaxprs
from jqn.tracing.row_rules import Regroup, RowRequest, RowRule, Split, Window, find_rule

# Each segment is compiled apart, and each window of an array is computed apart.
_MAX_SEGMENT_COUNT, _MAX_WINDOW_COUNT = 16, 8
# A CPU's chunk fits in its cache. An accelerator's must be long beside the launch of its kernels.
_ACCELERATOR_CHUNK_FACTOR = 256

# From the first row and the number of rows to those rows of each result.
type RowFunction = Callable[[Array, int], list[Array]]


class _Step(NamedTuple):
    result: Var
    window: Window
    operands: list[Any]
    rule: RowRule


@dataclasses.dataclass(frozen=True, kw_only=True)
class Segment:
    """Consecutive rows of the results that the same equations compute."""

    jaxpr: Jaxpr
    window: Window
    row_count: int
    steps: list[_Step]
    whole_equations: list[JaxprEqn]

    def estimate_shared_work(self, variable_count: int) -> int:
        """Of the equations that are evaluated whole, and depend on the last inputs."""
        dependent, work = set(self.jaxpr.invars[-variable_count:]), 0
        for equation in self.whole_equations:
            if any(isinstance(v, Var) and v in dependent for v in equation.invars):
                dependent.update(equation.outvars)
                work += jaxprs.estimate_equation_work(equation)
        return work

    def bind(self, inputs: Sequence[Any]) -> RowFunction:
        """Evaluate what all rows share."""
        values = jaxprs.evaluate_equations(
            self.jaxpr, self.whole_equations, inputs, jaxprs.bind_equation
        )
        return functools.partial(self._compute_rows, values)

    def _compute_rows(self, values: dict[Var, Any], start: Array, count: int) -> list[Array]:
        rows: dict[tuple[Var, Window | None], Array] = {}

        def read(variable: Any, window: Window | None) -> Any:
            if isinstance(variable, Var) and (variable, window) in rows:
                return rows[variable, window]
            value = variable.val if isinstance(variable, Literal) else values[variable]
            if window is None:
                return value
            first, size = window.offset + start * window.stride, count * window.stride
            return lax.dynamic_slice_in_dim(
                value, first, size, window.axis, allow_negative_indices=False
            )

        for result, window, operands, rule in self.steps:
            shape = list(jaxprs.get_shape(result))
            shape[window.axis] = count * window.stride
            arrays = list(map(read, operands, rule.windows, strict=True))
            rows[result, window] = rule.apply(arrays, tuple(shape))
        return [read(result, self.window) for result in self.jaxpr.outvars]

    def scan_chunks[Carry](
        self, body: Callable[[Carry, Array, int, Array], tuple[Carry, Any]], carry: Carry, size: int
    ) -> tuple[Carry, Any]:
        """`lax.scan` of `body(carry, start, count, is_new)` over chunks of about `size` elements.

        The last chunk overlaps the one before. `is_new` is false for the elements that it repeats.
        """
        stride = self.window.stride
        chunk_count = min(self.row_count, -(-self.row_count * stride // size))
        count = -(-self.row_count // chunk_count)

        def run_chunk(carry: Carry, first_new: Any) -> tuple[Carry, Any]:
            start = lax.min(first_new, np.int32(self.row_count - count))
            is_new = lax.iota(np.int32, count * stride) >= (first_new - start) * stride
            return body(carry, start, count, is_new)

        return lax.scan(run_chunk, carry, np.arange(0, self.row_count, count, dtype=np.int32))


def sum_segments(
    function: Callable[[Segment, int], Any], segments: list[Segment], cpu_chunk_size: int
) -> Any:
    """The sum of the pytrees `function(segment, chunk_size)`, with each platform's size."""

    def compute_sum(chunk_size: int) -> Any:
        parts = [function(segment, chunk_size) for segment in segments]
        return jax.tree.map(lambda *terms: functools.reduce(lax.add, terms), *parts)

    return lax.platform_dependent(
        cpu=lambda: compute_sum(cpu_chunk_size),
        default=lambda: compute_sum(_ACCELERATOR_CHUNK_FACTOR * cpu_chunk_size),
    )


def split_rows(
    function: Callable[..., list[Array]], inputs: Sequence[Any], *, keeps_custom_rules: bool
) -> list[Segment]:
    """The segments of `function(*inputs)`, in order. Its results are flat and of equal length."""
    calls = {"jit": "jaxpr"} | ({} if keeps_custom_rules else {"custom_jvp_call": "call_jaxpr"})
    jaxpr = jaxprs.inline_calls(jax.make_jaxpr(function)(*inputs), calls)
    whole = Window(axis=0, offset=0, stride=1), jaxprs.get_shape(jaxpr.outvars[0])[0]
    pending = [whole]
    segments: list[Segment] = []
    while pending:
        if len(pending) + len(segments) > _MAX_SEGMENT_COUNT:
            window, count = whole
            return [
                Segment(
                    jaxpr=jaxpr,
                    window=window,
                    row_count=count,
                    steps=[],
                    whole_equations=jaxpr.eqns,
                )
            ]
        window, count = pending.pop()
        match _plan_segment(jaxpr, window, count):
            case Split(row):
                rest = window._replace(offset=window.offset + row * window.stride)
                pending += [(rest, count - row), (window, row)]
            case Regroup(factor):
                pending.append((window._replace(stride=window.stride * factor), count // factor))
            case segment:
                segments.append(segment)
    return segments


def _plan_segment(jaxpr: Jaxpr, window: Window, row_count: int) -> Segment | Split | Regroup:
    # Ordered sets, so that equal programs give equal plans.
    requested: dict[Var, dict[Window | None, None]] = collections.defaultdict(dict)

    def request(variables: Sequence[Any], windows: Sequence[Window | None]) -> None:
        for variable, window in zip(variables, windows, strict=True):
            if isinstance(variable, Var):
                requested[variable][window] = None

    request(jaxpr.outvars, [window] * len(jaxpr.outvars))
    steps, whole_equations = [], []
    for equation in reversed(jaxpr.eqns):
        is_whole = False
        for index, result in enumerate(equation.outvars):
            for part in requested[result]:
                rule = None
                if part is not None and len(requested[result]) <= _MAX_WINDOW_COUNT:
                    rule = find_rule(RowRequest(equation, index, part, row_count))
                if isinstance(rule, Split | Regroup):
                    return rule
                if part is None or rule is None:
                    is_whole = True
                    continue
                steps.append(_Step(result, part, rule.operands or equation.invars, rule))
                request(steps[-1].operands, rule.windows)
        if is_whole:
            whole_equations.append(equation)
            request(equation.invars, [None] * len(equation.invars))
    return Segment(
        jaxpr=jaxpr,
        window=window,
        row_count=row_count,
        steps=steps[::-1],
        whole_equations=whole_equations[::-1],
    )
