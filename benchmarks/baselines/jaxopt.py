"""JAXopt."""

import functools
from typing import Any

from benchmarks.problems import Task
from benchmarks.solvers import Solution, Solver, compile_solver, exceeds_gtol, run_loop


def solve_jaxopt(
    loss,
    x0,
    args,
    max_steps,
    target=None,
    *,
    method="LBFGS",
    bounds=None,
    gtol=None,
    tolerance=0,
    linear_tolerance=None,
    is_direct=False,
) -> Solution:
    """Without `target`, use JAXopt's own loop, which supports implicit differentiation.

    The derivative's linear solver is Cholesky if `is_direct`, and otherwise CG.
    """
    import jaxopt

    options = {"tol": tolerance}
    if target is None and max_steps is not None:
        options["maxiter"] = max_steps
    if linear_tolerance is not None:
        solve_cg = functools.partial(jaxopt.linear_solve.solve_cg, tol=linear_tolerance)
        options["implicit_diff_solve"] = (
            jaxopt.linear_solve.solve_cholesky if is_direct else solve_cg
        )
    if bounds:
        method, args = "LBFGSB", (bounds, *args)
    solver = getattr(jaxopt, method)(loss, **options)
    if target is None:
        params, state = solver.run(x0, *args)
        return Solution(params, state.iter_num, state.num_fun_eval)
    steps, (params, state) = run_loop(
        lambda carry: solver.update(*carry, *args),
        jaxopt.OptStep(x0, solver.init_state(x0, *args)),
        lambda carry: (carry.state.value > target) & exceeds_gtol(carry.state.grad, gtol),
        max_steps,
    )
    return Solution(params, steps, state.num_fun_eval)


def make_jaxopt_solver(task: Task, **options: Any) -> Solver:
    return compile_solver(solve_jaxopt, task, bounds=task.bounds, **options)
