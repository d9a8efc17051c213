"""jqn's solvers behind SciPy's interface."""

from jqn.scipy.curve_fit_adapter import curve_fit
from jqn.scipy.jax_adapter import minimize
from jqn.scipy.least_squares_adapter import least_squares
from jqn.scipy.numpy_adapter import method
from jqn.scipy.results import InverseHessianOperator, OptimizeResult

__all__ = [
    "InverseHessianOperator",
    "OptimizeResult",
    "curve_fit",
    "least_squares",
    "method",
    "minimize",
]
