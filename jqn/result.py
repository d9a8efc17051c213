"""What a solve returns."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.constraints.functions import RowLayout
from jqn.directions.protocol import DirectionMethod
from jqn.inverse_hessian import InverseHessian
from jqn.messages import MessageContext, describe_exit
from jqn.minimizer.trace import TraceRows
from jqn.numerics import sharding, trees
from jqn.numerics.trees import PyTree
from jqn.serialization import schema
from jqn.state import State
from jqn.status import Status, count_statuses, format_statuses

# A leaf has diverged if it moved at least this fraction as far as the leaf that moved most.
_MIN_DIVERGED_FRACTION = 0.01


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Trace:
    """The course of a solve. Row k is the point after k steps, and there are `max_steps + 1` rows.

    Row `result.steps` agrees with the result. Later rows are NaN, and zero in `evals`.

    Attributes:
        value: The loss.
        grad_norm: The largest magnitude in its gradient.
        step_size: The largest change of a component in the step to this point; zero at the start.
        evals: How many evaluations had been made.
    """

    value: Array
    grad_norm: Array
    step_size: Array
    evals: Array
    _params: PyTree

    @classmethod
    def _from_rows(cls, rows: TraceRows, template: PyTree) -> Trace:
        def make_column(leaf: Array) -> Array:
            column = lax.broadcast(leaf, rows.value.shape)
            if not trees.is_inexact(leaf):
                return column
            return jnp.where(jnp.expand_dims(rows.evals > 0, range(1, column.ndim)), column, np.nan)

        params = None
        if rows.params:
            params = trees.combine_params(jax.tree.map(make_column, template), rows.params)
        return cls(
            value=rows.value,
            grad_norm=rows.grad_norm,
            step_size=rows.step_size,
            evals=rows.evals,
            _params=params,
        )

    @property
    def params(self) -> PyTree:
        """The iterates, with the rows along a new first axis. None unless `trace="params"`."""
        return trees.unwrap_static_leaves(self._params)

    def __repr__(self) -> str:
        fields = "value, grad_norm, step_size, evals" + ", params" * (self._params is not None)
        return f"Trace({fields}; shape {self.value.shape})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """The end of a solve. Under `vmap`, every array gains a leading axis.

    `params`, `value`, `grad` and `aux` come from one evaluation: the point that met the
    convergence test, or else the lowest found. With `constraints` that is the lowest feasible
    point, or else the one with the least violation.

    Attributes:
        value: The loss.
        grad: Its gradient, as `jax.grad` gives it. It is zero for a frozen element.
        grad_norm: The largest magnitude in `grad`, or with `constraints` in the Lagrangian's.
        status: A `jqn.Status` code.
        steps: How many times the parameters moved.
        evals: How many times the loss and its gradient were evaluated.
        state: The solver's last state. Pass it as `state=` to resume.
        trace: The figures of each step under `trace=True` or `trace="params"`, or else None.
        residuals: What the function of `least_squares` returns at `params`, or else None.
    """

    _params: (
        PyTree  # static leaves are wrapped here and in `_aux`, so that a result can leave `jit`
    )
    value: Array
    grad: PyTree
    _aux: PyTree
    grad_norm: Array
    status: Array
    steps: Array
    evals: Array
    state: State
    trace: Trace | None
    _method: DirectionMethod
    _state_structure: Any = dataclasses.field(metadata={"static": True})
    _message_context: MessageContext = dataclasses.field(metadata={"static": True})
    residuals: PyTree = None
    _rows: RowLayout | None = None

    @property
    def params(self) -> PyTree:
        """The solution, with the structure, shapes and dtypes of the start."""
        return trees.unwrap_static_leaves(self._params)

    @property
    def aux(self) -> PyTree:
        """The second output of the loss under `has_aux`, or else None."""
        return trees.unwrap_static_leaves(self._aux)

    @property
    def multipliers(self) -> tuple[PyTree, ...]:
        """λ for each constraint, shaped like its output. ∇f = Σ λᵢ∇cᵢ over the free variables."""
        if self._rows is None:
            return ()
        return self._rows.unpack(self.state._arrays["method.multipliers"])

    @property
    def constraint_violation(self) -> Array:
        """The largest violation of any element of `constraints`; zero if there are none."""
        if self._rows is None:
            return jnp.zeros_like(self.grad_norm)
        return self.state._arrays["method.constraint_violation"]

    @property
    def inverse_hessian(self) -> InverseHessian:
        """The method's estimate, with `matvec(v)` and `to_dense()`."""
        state = schema.decode_structure(self.state._arrays, self._state_structure)
        return InverseHessian(
            _method=self._method,
            _state=state.method_state,
            _point=state.point,
            _layout=self.state._metadata.layout,
            _template=self.state._template,
        )

    @property
    def success(self) -> Array:
        return self.status == Status.CONVERGED.value

    @property
    def message(self) -> str:
        """The test that ended the solve, and what to try. Read it outside `jit`.

        A batch has a line for each status, with the figures of the first element that has it.
        """
        if self.status.ndim == 0:
            return self._describe_element(())
        statuses = np.asarray(self.status)
        return "\n".join(
            f"{count} of {statuses.size}: "
            + self._describe_element(tuple(np.argwhere(statuses == status)[0]))
            for status, count in count_statuses(statuses)
        )

    def _describe_element(self, index: tuple[int, ...]) -> str:
        state, status = self.state, int(np.asarray(self.status)[index])
        names = "exit_code", "termination.measured", "termination.threshold"
        exit_code, measured, threshold = (np.asarray(state._arrays[name])[index] for name in names)
        paths = []
        if status in (Status.PLATEAU, Status.DIVERGED):
            leaves = state._unpack("setup.direction")
            sizes = [np.abs(np.asarray(leaf)[index]).max(initial=0) for leaf in leaves]
            pairs = zip(state._metadata.paths, sizes, strict=True)
            paths = [path for path, size in pairs if size > _MIN_DIVERGED_FRACTION]
        exit_code = int(exit_code) if exit_code >= 0 else status
        message = describe_exit(exit_code, measured, threshold, paths, self._message_context)
        if self._rows is not None and status == Status.INFEASIBLE:
            values = np.asarray(state._arrays["method.constraint_values"])[index]
            message += f" It is that of constraints[{self._rows.find_violated_index(values)}]."
        return message

    def __repr__(self) -> str:
        if not sharding.is_readable(self.status) or self.status.size == 0:
            return f"Result(status={self.status!r})"
        figures = ", ".join(
            f"{name}={_format_range(getattr(self, name))}"
            for name in ("value", "grad_norm", "steps", "evals")
        )
        advice = "" if np.all(self.success) else f"\n{self.message}"
        return f"Result({format_statuses(self.status)}, {figures}){advice}"


def _format_range(array: Array) -> str:
    values = np.asarray(array, float)
    low, high = f"{np.fmin.reduce(values, None):.7g}", f"{np.fmax.reduce(values, None):.7g}"
    return low if low == high else f"{low} to {high}"
