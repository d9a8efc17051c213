"""`jax.scipy.optimize.minimize`, and `jqn.scipy.minimize`, which has its signature."""

from typing import Any

import jax.scipy.optimize
from jax.flatten_util import ravel_pytree

import jqn
from benchmarks.baselines.scipy import get_zero_tolerances
from benchmarks.problems import Task
from benchmarks.solvers import Solution, Solver, StepLimitSolver, compile_solver


def solve_jax_scipy(loss, x0, args, max_steps, _=None, *, method="BFGS", minimize=None) -> Solution:
    """`minimize` replaces `jax.scipy.optimize.minimize`."""
    flat_params, unravel = ravel_pytree(x0)
    result = (minimize or jax.scipy.optimize.minimize)(
        lambda x, *args: loss(unravel(x), *args),
        flat_params,
        args,
        method=method,
        options={"maxiter": max_steps, **get_zero_tolerances(method)},
    )
    return Solution(unravel(result.x), result.nit, result.nfev)


def make_jax_scipy_solver(task: Task, **options: Any) -> Solver:
    return StepLimitSolver(compile_solver(solve_jax_scipy, task, **options))


def make_jqn_minimize_solver(task: Task, method: str = "L-BFGS-B") -> Solver:
    """Call `jqn.scipy.minimize` outside `jit`, as SciPy is called. `task` has one vector."""

    def solve(max_steps, _):
        options = {"maxiter": max_steps, **get_zero_tolerances(method)}
        result = jqn.scipy.minimize(*task[:3], method=method, options=options)
        return Solution(result.x, result.nit, result.nfev)

    return StepLimitSolver(solve)
