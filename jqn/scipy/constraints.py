"""SciPy's forms of `constraints`, and its conventions for their multipliers."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse
from jax import Array

from jqn.constraints.functions import Constraint, Equality, Inequality, call_constraint
from jqn.numerics.trees import is_traced
from jqn.scipy.settings import LIBRARY_DIRECTORIES

_CLASSES = scipy.optimize.LinearConstraint, scipy.optimize.NonlinearConstraint


@dataclasses.dataclass(frozen=True, kw_only=True)
class Interval:
    """`lower` ≤ `function(x)` ≤ `upper`, with the indices of the rows that each kind applies to."""

    function: Callable[[Array], Array]
    lower: Any
    upper: Any
    equal_rows: np.ndarray
    lower_rows: np.ndarray
    upper_rows: np.ndarray

    @property
    def inequality_count(self) -> int:
        return len(self.lower_rows) + len(self.upper_rows)

    def make_constraints(self) -> list[Constraint]:
        equalities = [Equality(self._evaluate_equalities)] * bool(len(self.equal_rows))
        return [
            *equalities,
            *[Inequality(self._evaluate_inequalities)] * bool(self.inequality_count),
        ]

    def _evaluate_equalities(self, x: Array) -> Array:
        return _select_rows(self.function(x) - self.lower, self.equal_rows)

    def _evaluate_inequalities(self, x: Array) -> Array:
        values = self.function(x)
        above = _select_rows(values - self.lower, self.lower_rows)
        slack = jnp.concatenate([above, _select_rows(self.upper - values, self.upper_rows)])
        # A traced limit may be infinite.
        return (
            jnp.where(slack == np.inf, 1, slack) if is_traced((self.lower, self.upper)) else slack
        )


def parse_constraints(constraints: Any, x0: Array) -> list[Interval]:
    if constraints is None:
        return []
    items = [constraints] if isinstance(constraints, (Mapping, *_CLASSES)) else list(constraints)
    return [_parse_constraint(index, item, x0) for index, item in enumerate(items)]


def order_multipliers(intervals: Sequence[Interval], multipliers: Sequence[Array]) -> Array:
    """As SLSQP has them: equalities, inequalities, then the inequalities of mixed constraints."""
    groups: tuple[list[Array], ...] = [], [], []
    (equalities, inequalities, mixed), remaining = groups, iter(multipliers)
    for interval in intervals:
        if is_mixed := len(interval.equal_rows):
            equalities.append(next(remaining))
        if interval.inequality_count:
            (mixed if is_mixed else inequalities).append(next(remaining))
    return jnp.concatenate([*equalities, *inequalities, *mixed] or [jnp.zeros(0)])


def merge_multipliers(intervals: Sequence[Interval], multipliers: Sequence[Array]) -> list[Array]:
    """As trust-constr has them: an array v for each constraint, with ∇f + Σ Jᵀv = 0."""
    merged, remaining = [], iter(multipliers)
    for interval in intervals:
        parts = [next(remaining) for _ in interval.make_constraints()] or [jnp.zeros(0)]
        values, total = jnp.concatenate(parts), len(interval.lower)
        rows = np.concatenate([interval.equal_rows, interval.lower_rows, interval.upper_rows])
        signs = np.where(np.arange(len(rows)) < len(rows) - len(interval.upper_rows), -1, 1)
        merged.append(jnp.zeros(total, values.dtype).at[rows].add(values * signs))
    return merged


def _parse_constraint(index: int, item: Any, x0: Array) -> Interval:
    args, lower, upper = (), 0.0, 0.0
    if isinstance(item, Mapping):
        kind, fun, args = item.get("type"), item.get("fun"), tuple(item.get("args", ()))
        if not isinstance(kind, str) or kind.lower() not in ("eq", "ineq"):
            raise ValueError(f"constraints[{index}]['type'] must be 'eq' or 'ineq', not {kind!r}.")
        upper = 0.0 if kind.lower() == "eq" else np.inf
    elif isinstance(item, _CLASSES):
        is_linear = isinstance(item, scipy.optimize.LinearConstraint)
        fun = _make_matrix_product(index, item.A, x0) if is_linear else item.fun
        lower, upper = item.lb, item.ub
        if np.any(item.keep_feasible):
            message = f"keep_feasible of constraints[{index}] is ignored. Only bounds always hold."
            category = scipy.optimize.OptimizeWarning
            warnings.warn(message, category, skip_file_prefixes=LIBRARY_DIRECTORIES)
    else:
        raise TypeError(
            f"constraints[{index}] must be a dict, a LinearConstraint or a NonlinearConstraint, "
            f"not a {type(item).__name__}."
        )
    if not callable(fun):
        raise ValueError(f"The fun of constraints[{index}] must be a function, not {fun!r}.")

    def evaluate(x: Array) -> Array:
        leaves = jax.tree.leaves(call_constraint(index, fun, (x, *args)))
        return jnp.concatenate(list(map(jnp.ravel, leaves)))

    return _make_interval(index, evaluate, lower, upper, jax.eval_shape(evaluate, x0))


def _make_interval(
    index: int, function: Callable[[Array], Array], lower: Any, upper: Any, output: Any
) -> Interval:
    is_same = lower is upper
    try:
        lower, upper = (_broadcast_limit(limit, output) for limit in (lower, upper))
    except ValueError as error:
        raise ValueError(
            f"lb and ub of constraints[{index}] must be numbers or have the {output.size} elements "
            "of its output."
        ) from error
    is_equal = np.full(output.size, is_same)
    if not is_traced((lower, upper)):
        if not np.all((lower <= upper) & (lower < np.inf) & (upper > -np.inf)):
            raise ValueError(f"constraints[{index}] must have lb <= ub, lb < inf and ub > -inf.")
        is_equal = lower == upper
    has_lower, has_upper = (is_traced(side) or np.isfinite(side) for side in (lower, upper))
    return Interval(
        function=function,
        lower=lower,
        upper=upper,
        equal_rows=np.flatnonzero(is_equal),
        lower_rows=np.flatnonzero(~is_equal & has_lower),
        upper_rows=np.flatnonzero(~is_equal & has_upper),
    )


def _broadcast_limit(limit: Any, output: Any) -> Any:
    namespace: Any = jnp if is_traced(limit) else np
    return namespace.broadcast_to(namespace.asarray(limit, output.dtype).ravel(), output.shape)


def _make_matrix_product(index: int, matrix: Any, x0: Array) -> Callable[[Array], Array]:
    if matrix.shape[1] != x0.size:
        raise ValueError(
            f"A of constraints[{index}] has {matrix.shape[1]} columns, but x0.size is {x0.size}."
        )
    if not scipy.sparse.issparse(matrix):
        return functools.partial(jnp.matmul, np.asarray(matrix, x0.dtype))
    entries = matrix.tocoo()
    data = entries.data.astype(x0.dtype)
    return lambda x: jax.ops.segment_sum(data * x[entries.col], entries.row, matrix.shape[0])


def _select_rows(values: Array, rows: np.ndarray) -> Array:
    return values if len(rows) == len(values) else values[rows]
