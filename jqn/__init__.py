"""Quasi-Newton optimizers on JAX."""

import importlib
from types import ModuleType

from jqn.api import (
    bfgs,
    broyden,
    cg,
    coordinate_descent,
    dfp,
    gradient_descent,
    lbfgs,
    least_squares,
    newton,
    newton_cg,
    sr1,
)
from jqn.constraints.functions import Equality, Inequality
from jqn.diagnostics.gradient_check import GradientCheck, check_gradient
from jqn.diagnostics.uncertainty import covariance, standard_errors
from jqn.execution.callbacks import Info
from jqn.inverse_hessian import InverseHessian
from jqn.line_search.armijo import Armijo
from jqn.line_search.protocol import Line, LineSearch, Sample, Verdict
from jqn.line_search.strong_wolfe import ExactStep, StrongWolfe
from jqn.line_search.weak_wolfe import WeakWolfe
from jqn.result import Result, Trace
from jqn.solvers import Solver, minimize, solver
from jqn.state import State
from jqn.status import Status

__version__ = "0.9.0"

__all__ = [
    "Armijo",
    "Equality",
    "ExactStep",
    "GradientCheck",
    "Inequality",
    "Info",
    "InverseHessian",
    "Line",
    "LineSearch",
    "Result",
    "Sample",
    "Solver",
    "State",
    "Status",
    "StrongWolfe",
    "Trace",
    "Verdict",
    "WeakWolfe",
    "bfgs",
    "broyden",
    "cg",
    "check_gradient",
    "coordinate_descent",
    "covariance",
    "dfp",
    "gradient_descent",
    "lbfgs",
    "least_squares",
    "minimize",
    "newton",
    "newton_cg",
    "solver",
    "sr1",
    "standard_errors",
]


def __getattr__(name: str) -> ModuleType:
    """Load the modules that need other libraries on first use."""
    if name in ("optax", "plot", "scipy"):
        return importlib.import_module(f"jqn.{name}")
    raise AttributeError(f"module 'jqn' has no attribute {name!r}")
