"""`method`, which lets `scipy.optimize.minimize` run jqn on any Python objective."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from scipy.sparse.linalg import LinearOperator

from jqn.methods import METHODS
from jqn.result import Result
from jqn.scipy.callbacks import CallbackAdapter
from jqn.scipy.host_driver import solve_on_host
from jqn.scipy.host_objective import HostObjective
from jqn.scipy.results import InverseHessianOperator, print_summary, translate_result
from jqn.scipy.settings import (
    LIBRARY_DIRECTORIES,
    NEWTON,
    SCIPY_METHODS,
    Settings,
    parse_settings,
    resolve_method,
)
from jqn.status import Status


def method(name: str) -> Callable[..., scipy.optimize.OptimizeResult]:
    """A value for `method=` of `scipy.optimize.minimize`, and so of `basinhopping` and `shgo`.

    The objective gets and returns NumPy arrays. The solve is in float64, whatever JAX's setting.

    >>> import jqn, scipy.optimize
    >>> lbfgs = jqn.scipy.method("L-BFGS-B")
    >>> result = scipy.optimize.minimize(scipy.optimize.rosen, [-1.2, 1], method=lbfgs)
    >>> result.success, result.x.round(4).tolist()
    (True, [1.0, 1.0])

    Args:
        name: "BFGS", "L-BFGS-B", "CG", "Newton-CG", or a method of `jqn.minimize`.
    """
    resolve_method(name)
    return _CustomMethod(name=name.lower())


@dataclasses.dataclass(frozen=True)
class _CustomMethod:
    name: str

    def lower(self) -> str:
        """`shgo` calls this as on a string, to select the arguments that it passes."""
        return SCIPY_METHODS[resolve_method(self.name)].name.lower()

    def __call__(
        self,
        fun: Callable[..., Any],
        x0: Any,
        args: tuple[Any, ...] = (),
        jac: Any = None,
        hess: Any = None,
        hessp: Any = None,
        bounds: Any = None,
        constraints: Any = (),
        callback: Callable[..., Any] | None = None,
        tol: float | None = None,
        **options: Any,
    ) -> scipy.optimize.OptimizeResult:
        if np.iscomplexobj(x0):
            raise TypeError("x0 must be real. Give the real and imaginary parts as components.")
        x0 = np.array(x0, float).ravel()
        jqn_method = resolve_method(self.name)
        if bounds is not None and "bounds" not in METHODS[jqn_method].option_names:
            message = (
                f"Method {SCIPY_METHODS[jqn_method].name} cannot handle bounds, and ignores them."
            )
            warnings.warn(message, RuntimeWarning, skip_file_prefixes=LIBRARY_DIRECTORIES)
            bounds = None
        settings = parse_settings(
            self.name,
            x0.size,
            bounds=bounds,
            constraints=constraints,
            has_hessian=hess is not None or hessp is not None,
            tol=tol,
            options=options,
        )
        x0 = np.clip(x0, *settings.bounds)
        objective = HostObjective(fun, x0, args, settings, jac=jac, hess=hess, hessp=hessp)
        adapter = CallbackAdapter(callback, [x0] if settings.options.get("return_all") else None)
        result = _convert_result(
            solve_on_host(objective, x0, settings, adapter), settings, objective
        )
        if adapter.iterates is not None:
            result["allvecs"] = adapter.iterates
        if settings.options.get("disp"):
            print_summary(result)
        return result


def _convert_result(
    solved: Result, settings: Settings, objective: HostObjective
) -> scipy.optimize.OptimizeResult:
    """The result with NumPy and Python values, and with the counts of the host's calls."""
    with jax.enable_x64(True):
        translated = translate_result(solved, settings)
    is_fixed = np.equal(*settings.bounds)
    if is_fixed.all() and translated.success:
        translated["message"] = "All independent variables were fixed by bounds."
    result = scipy.optimize.OptimizeResult(
        x=np.array(translated.x),
        fun=float(translated.fun),
        # No finite difference is feasible for a variable that its bounds fix.
        jac=np.where(is_fixed & (not objective.has_gradient), np.nan, translated.jac),
        success=bool(translated.success),
        status=int(translated.status),
        message=translated.message,
        jqn_status=Status(int(translated.jqn_status)),
        nit=int(translated.nit),
        nfev=objective.nfev,
        njev=objective.njev,
    )
    if isinstance(translated.hess_inv, InverseHessianOperator):
        result["hess_inv"] = _NumpyInverseHessian(translated.hess_inv)
    else:
        result["hess_inv"] = None if translated.hess_inv is None else np.array(translated.hess_inv)
    if settings.scipy_method is NEWTON:
        result["nhev"] = objective.nhev
    return result


class _NumpyInverseHessian(LinearOperator):
    """The `hess_inv` of L-BFGS-B, for NumPy arrays."""

    def __init__(self, operator: InverseHessianOperator) -> None:
        super().__init__(np.float64, operator.shape)
        self._operator = operator  # of NumPy arrays, so a pickle loses no digits

    def _matvec(self, vector: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True):
            return np.array(self._operator.matvec(jnp.asarray(vector, float).ravel()))

    def _adjoint(self) -> _NumpyInverseHessian:
        return self

    def todense(self) -> np.ndarray:
        with jax.enable_x64(True):
            return np.array(self._operator.todense())
