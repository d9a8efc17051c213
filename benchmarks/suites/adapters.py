"""The optax and SciPy adapters against the functions that they replace."""

from functools import partial

import optax

import jqn
from benchmarks.baselines.jax_scipy import make_jax_scipy_solver
from benchmarks.baselines.optax import make_optax_python_loop, make_optax_solver
from benchmarks.baselines.scipy import make_jqn_method_solver, make_scipy_solver
from benchmarks.harness import (
    FLOOR,
    Settings,
    Table,
    Timeout,
    make_cold_floor_job,
    make_cold_job,
    time_first_calls,
)
from benchmarks.problems import count_params, index_by_name, tasks
from benchmarks.solvers import NO_TARGET
from benchmarks.target import TOLERANCE, Target

TRAINING_TASKS = tasks.REAL_TASKS | index_by_name(tasks.make_wide_network)
FIRST_STEP_TASKS = index_by_name(tasks.make_logistic_cancer, tasks.make_physics_network)
FIRST_STEP_TASKS["60_leaves"] = partial(tasks.make_deep_network, 30)
SCIPY_CASES = [
    "gaussian_process",
    "logistic_cancer",
    "softmax_wine",
    "pendulum_control",
    "smooth_lasso",
]


def _make_optimizers(settings: Settings) -> dict:
    return {"jqn": jqn.optax.lbfgs()} | settings.select_baselines({"optax": optax.lbfgs()})


def _average_times(rows: list[dict[str, float]]) -> dict[str, float]:
    """Average the columns that all `rows` have. One `Timeout` makes the mean a lower bound."""
    means = {}
    for name in set.intersection(*map(set, rows)):
        times = [row[name] for row in rows]
        has_timeout = any(isinstance(seconds, Timeout) for seconds in times)
        means[name] = (Timeout if has_timeout else float)(sum(times) / len(times))
    return means


def _run_training(make_solver, description: str, settings: Settings) -> None:
    factories = {
        name: partial(make_solver, optimizer=optimizer)
        for name, optimizer in _make_optimizers(settings).items()
    }
    tolerance = TOLERANCE[settings.dtype]
    title = f"Milliseconds to a relative gap of {tolerance:g}, {description}"
    with Table(title, factories) as table:
        for case, make_task in settings.select_cases(TRAINING_TASKS).items():
            # This network's step count varies widely with the initial point, so average five.
            variants = map(make_task, range(5)) if case == "physics_network" else [make_task()]
            targets, rows = [Target(task, tolerance) for task in variants], []
            solvers = targets[0].compile_solvers(factories)
            for target in targets:
                x0 = target.task.initial_params
                jobs = target.find_jobs(
                    {name: partial(solve, x0=x0) for name, solve in solvers.items()}
                )
                rows.append(target.time_jobs(jobs))
            table.add_row(case, count_params(target.task), _average_times(rows))


run_python_loops = partial(_run_training, make_optax_python_loop, "a jitted step in a Python loop")
run_compiled_loops = partial(_run_training, make_optax_solver, "the whole loop compiled")


def run_first_steps(settings: Settings) -> None:
    optimizers = _make_optimizers(settings)
    with Table("Seconds for the first step", optimizers, unit=1) as table:
        for case, make_task in settings.select_cases(FIRST_STEP_TASKS).items():
            task = make_task().to_device()
            jobs = {
                name: make_cold_job(partial(make_optax_python_loop, task, optimizer), 1, NO_TARGET)
                for name, optimizer in optimizers.items()
            }
            jobs[FLOOR] = make_cold_floor_job(*task[:3])
            table.add_row(case, count_params(task), time_first_calls(jobs))


def run_scipy_adapters(settings: Settings) -> None:
    """Each solver runs with zero tolerances and the least `maxiter` that reaches the target."""
    tolerance = TOLERANCE[settings.dtype]
    cases = filter(settings.is_selected, SCIPY_CASES)
    targets = {case: Target(tasks.REAL_TASKS[case]().flatten(), tolerance) for case in cases}
    for method in ("BFGS", "L-BFGS-B"):
        factories = {
            "jqn": partial(make_jax_scipy_solver, minimize=jqn.scipy.minimize),
            "jqn method": make_jqn_method_solver,
        } | settings.select_baselines({"scipy": make_scipy_solver})
        if method == "BFGS":
            factories |= settings.select_baselines({"jax.scipy": make_jax_scipy_solver})
        factories = {name: partial(make, method=method) for name, make in factories.items()}
        title = f"Milliseconds to a relative gap of {tolerance:g}, {method}"
        ratios = {"scipy / jqn method": (["scipy"], "jqn method")}
        with Table(title, factories, ratios=ratios) as table:
            for case, target in targets.items():
                table.add_row(case, count_params(target.task), target.time_solvers(factories))
