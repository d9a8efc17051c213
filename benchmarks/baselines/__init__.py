"""One module per library, written as that library's documentation recommends.

The wrappers implement the interface in `benchmarks.solvers`, and by default their own tolerances
are zero. A library that jqn does not depend on is imported on use, since it may be absent.
"""

import functools
from collections.abc import Callable

from benchmarks.baselines.jax_scipy import make_jax_scipy_solver
from benchmarks.baselines.jaxopt import make_jaxopt_solver
from benchmarks.baselines.optax import make_optax_descent_solver, make_optax_solver
from benchmarks.baselines.optimistix import make_optimistix_solver
from benchmarks.baselines.scipy import make_scipy_solver
from benchmarks.solvers import Solver, SolverFactory


def _bind_method(make_solver: Callable[..., Solver], method: str) -> SolverFactory:
    return functools.partial(make_solver, method=method)


_BFGS_BASELINES = {
    "scipy": _bind_method(make_scipy_solver, "BFGS"),
    "jax.scipy": make_jax_scipy_solver,
    "optimistix": _bind_method(make_optimistix_solver, "BFGS"),
    "jaxopt": _bind_method(make_jaxopt_solver, "BFGS"),
}

# For each method of jqn, the solver factories of the most similar methods in other libraries.
BASELINES = {
    "lbfgs": {
        "optax": make_optax_solver,
        "jaxopt": make_jaxopt_solver,
        "optimistix": make_optimistix_solver,
        "scipy": make_scipy_solver,
    },
    "bfgs": _BFGS_BASELINES,
    "broyden": _BFGS_BASELINES,
    "dfp": {"optimistix": _bind_method(make_optimistix_solver, "DFP")},
    "sr1": {"scipy": _bind_method(make_scipy_solver, "trust-constr")},
    "newton": {"scipy": _bind_method(make_scipy_solver, "trust-exact")},
    "newton_cg": {
        "scipy": _bind_method(make_scipy_solver, "Newton-CG"),
        "scipy trust": _bind_method(make_scipy_solver, "trust-ncg"),
    },
    "cg": {
        "scipy": _bind_method(make_scipy_solver, "CG"),
        "optimistix": _bind_method(make_optimistix_solver, "NonlinearCG"),
        "jaxopt": _bind_method(make_jaxopt_solver, "NonlinearCG"),
    },
    "gradient_descent": {"optax": make_optax_descent_solver},
}
