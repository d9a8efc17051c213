"""Bounded solves, against the L-BFGS-B of SciPy and of JAXopt."""

from functools import partial

import jax
import numpy as np

from benchmarks.baselines.jaxopt import make_jaxopt_solver, solve_jaxopt
from benchmarks.baselines.scipy import make_scipy_solver
from benchmarks.harness import Settings, Table, make_batch_floor_jobs, time_interleaved
from benchmarks.problems import bounded, count_params
from benchmarks.solvers import NO_TARGET, Solution, solve_jqn
from benchmarks.target import TOLERANCE, Target, get_jqn_factories


def _time_curve_fits(settings: Settings) -> dict[str, float]:
    """Each library stops by its own rule, and must solve every batch element."""
    task = bounded.make_curve_fits(300)
    loss, x0, (t, rows), bounds = task.loss, task.to_device().initial_params, task.args, task.bounds
    solve_with_scipy = make_scipy_solver(task, options={"ftol": 1e-11, "gtol": 1e-11})

    def fit_with_jqn(release, y):
        return solve_jqn(release, loss, x0, (t, y), bounds=bounds)

    def fit_with_jaxopt(y):
        return solve_jaxopt(loss, x0, (t, y), None, bounds=bounds, tolerance=1e-5)

    def fit_with_scipy(rows):
        solutions = [solve_with_scipy(None, NO_TARGET, args=(t, y)) for y in rows]
        return Solution(*map(np.array, zip(*solutions, strict=True)))

    fits = {
        name: jax.jit(jax.vmap(partial(fit_with_jqn, r))) for name, r in settings.releases.items()
    }
    fits |= settings.select_baselines(
        {"scipy": fit_with_scipy, "jaxopt": jax.jit(jax.vmap(fit_with_jaxopt))}
    )
    solutions = {name: fit(rows) for name, fit in fits.items()}
    values = {
        name: jax.vmap(loss, (0, None, 0))(solution.params, t, rows)
        for name, solution in solutions.items()
    }
    min_values = np.min(list(values.values()), 0)
    initial_values = jax.vmap(loss, (None, None, 0))(x0, t, rows)
    targets = min_values + TOLERANCE[settings.dtype] * (initial_values - min_values)
    jobs = {
        name: partial(fit, rows) for name, fit in fits.items() if (values[name] <= targets).all()
    }
    params, _, evaluation_counts, _ = solutions["jqn"]
    jobs |= make_batch_floor_jobs(
        jax.value_and_grad(loss), params, (t, rows), (None, 0), evaluation_counts
    )
    return time_interleaved(jobs)


def run_bounds(settings: Settings) -> None:
    jqn_factories = get_jqn_factories(settings)
    baselines = settings.select_baselines(
        {"scipy": make_scipy_solver, "jaxopt": make_jaxopt_solver}
    )
    with Table("Milliseconds with bounds", jqn_factories | baselines) as table:
        for case, make_task in settings.select_cases(bounded.BOUNDED_TASKS).items():
            target = Target(make_task(), TOLERANCE[settings.dtype])
            times = target.time_solvers(jqn_factories | baselines)
            table.add_row(case, count_params(target.task), times)
        if settings.is_selected("300_curve_fits"):
            table.add_row("300_curve_fits", 3, _time_curve_fits(settings))
