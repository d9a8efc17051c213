"""A result in SciPy's terms."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array, lax

from jqn.inverse_hessian import InverseHessian
from jqn.result import Result
from jqn.scipy.constraints import Interval, merge_multipliers, order_multipliers
from jqn.scipy.settings import BFGS, CG, LBFGS, LIBRARY_DIRECTORIES, SLSQP, TRUST_CONSTR, Settings
from jqn.status import Status


class _StatusCodes(NamedTuple):
    """SciPy's codes for one method."""

    success: int = 0
    limit: int = 1
    abnormal: int = 2  # "precision loss", for every status that has no other code
    nonfinite: int = 3
    stopped: int = 99
    infeasible: int = 4


_CONSTRAINED_CODES = {
    SLSQP: _StatusCodes(limit=9, abnormal=8, nonfinite=8),
    TRUST_CONSTR: _StatusCodes(success=1, limit=0, abnormal=4, nonfinite=4, stopped=3),
}
# jqn's own messages for these statuses name options that SciPy's interface does not have.
_MESSAGES = {
    Status.MAX_STEPS: "Maximum number of iterations has been exceeded. Raise maxiter.",
    Status.MAX_EVALS: "Maximum number of function evaluations has been exceeded. Raise maxfun.",
    Status.STOPPED: "`callback` raised `StopIteration`.",
}


@jax.tree_util.register_pytree_node_class
class OptimizeResult(scipy.optimize.OptimizeResult):
    """SciPy's result, as a pytree. Its `jqn_status` is the finer `jqn.Status`.

    A string cannot leave `jit`, so there `message` is made when it is first read.
    """

    def __missing__(self, key: str) -> Any:
        if key != "message":
            raise KeyError(key)
        statuses = map(Status, np.unique(self["jqn_status"]))
        return "\n".join(_MESSAGES.get(status, status.message) for status in statuses)

    def tree_flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        names = tuple(sorted(self.keys() - {"message"}))
        return [self[name] for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Any) -> OptimizeResult:
        return cls(zip(names, values, strict=True))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class InverseHessianOperator:
    """The `hess_inv` of L-BFGS-B, with the methods of SciPy's."""

    _estimate: InverseHessian
    _size: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self._size, self._size

    def matvec(self, vector: Any) -> Array:
        return self._estimate.matvec(jnp.asarray(vector))

    def dot(self, other: Any) -> Array:
        other = jnp.asarray(other)
        return self.matvec(other) if other.ndim == 1 else jax.vmap(self.matvec, 1, 1)(other)

    __matmul__ = dot

    def todense(self) -> Array:
        return self._estimate.to_dense()

    def __repr__(self) -> str:
        return f"InverseHessianOperator(shape={self.shape})"


def translate_result(result: Result, settings: Settings) -> OptimizeResult:
    hess_inv: Any = None
    if settings.scipy_method is BFGS:
        hess_inv = lax.stop_gradient(result.inverse_hessian).to_dense()
    elif settings.scipy_method is LBFGS:
        hess_inv = InverseHessianOperator(
            _estimate=result.inverse_hessian, _size=result.params.size
        )
    look_up = (
        _look_up_status if isinstance(result.status, np.ndarray | np.generic) else _look_up_compiled
    )
    status, success = look_up(_make_code_table(settings), result.status)
    translated = OptimizeResult(
        x=result.params,
        fun=result.value,
        jac=result.grad,
        hess_inv=hess_inv,
        success=success,
        status=status,
        jqn_status=result.status,
        nit=result.steps,
        nfev=result.evals,
        njev=result.evals,
    )
    if not isinstance(status, jax.core.Tracer):
        translated["message"] = _MESSAGES.get(Status(int(result.status))) or result.message
    return translated


def translate_constraints(
    result: Result, settings: Settings, intervals: Sequence[Interval]
) -> dict[str, Any]:
    """The fields that SLSQP or trust-constr add to a result."""
    if settings.scipy_method is SLSQP:
        return {"multipliers": order_multipliers(intervals, result.multipliers)}
    return {
        "grad": result.grad,
        "optimality": result.grad_norm,
        "constr": [interval.function(result.params) for interval in intervals],
        "constr_violation": result.constraint_violation,
        "v": merge_multipliers(intervals, result.multipliers),
    }


def print_summary(result: scipy.optimize.OptimizeResult) -> None:
    """The output of `disp=True`. As in SciPy, the message of a failure is a warning."""
    if result.success:
        print(result.message)
    else:
        category = scipy.optimize.OptimizeWarning
        warnings.warn(result.message, category, skip_file_prefixes=LIBRARY_DIRECTORIES)
    print(f"    f = {result.fun:.10g} after {result.nit} steps and {result.nfev} evaluations")


def _make_code_table(settings: Settings) -> np.ndarray:
    """SciPy's code for each `Status`."""
    named = _CONSTRAINED_CODES.get(settings.scipy_method, _StatusCodes())
    by_status = {
        Status.CONVERGED: named.success,
        Status.MAX_STEPS: named.limit,
        Status.MAX_EVALS: named.limit,
        Status.NONFINITE: named.nonfinite,
        Status.STOPPED: named.stopped,
        Status.INFEASIBLE: named.infeasible,
    }
    codes = np.array([by_status.get(status, named.abnormal) for status in Status], np.int32)
    # A step without a decrease meets `ftol` and `xtol`, so only these methods can miss a tolerance.
    if settings.scipy_method not in (BFGS, CG) or "gtol" not in settings.options:
        codes[Status.PRECISION_LIMIT] = named.success
    return codes


def _look_up_status(codes: Any, status: Any) -> tuple[Any, Any]:
    return codes[status], codes[status] == codes[Status.CONVERGED.value]


_look_up_compiled = jax.jit(_look_up_status)
