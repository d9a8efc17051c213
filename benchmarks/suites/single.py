"""Single L-BFGS solves: real tasks, small problems, large steps and the default settings."""

from functools import partial

import jax

import jqn
from benchmarks.baselines import BASELINES
from benchmarks.harness import (
    FLOOR,
    Settings,
    Table,
    compile_floor,
    run_in_threads,
    time_interleaved,
)
from benchmarks.problems import count_params, index_by_name, tasks
from benchmarks.problems.holdout import HOLDOUT_TASKS
from benchmarks.solvers import NO_TARGET, make_jqn_eager_solver, make_jqn_solver
from benchmarks.target import TOLERANCE, Target, get_jqn_factories

LARGE_TASKS = {
    f"{name}_{size}": partial(make_task, size)
    for name, make_task in index_by_name(
        tasks.make_separable_quartic, tasks.make_spring_chain
    ).items()
    for size in (200_000, 1_000_000)
}
LARGE_STEP_COUNT = 60
UNIT_NAMES = {1e-3: "Milliseconds", 1e-6: "Microseconds"}


def _time_to_target(
    cases: dict, jqn_factories: dict, tolerance: float, unit: float, settings: Settings
) -> None:
    factories = jqn_factories | settings.select_baselines(BASELINES["lbfgs"])
    title = f"{UNIT_NAMES[unit]} to a relative gap of {tolerance:g}"
    with Table(title, factories, unit=unit) as table:
        for case, make_task in settings.select_cases(cases).items():
            target = Target(make_task(), tolerance)
            label = case if target.tolerance == tolerance else f"{case}, to {target.tolerance:g}"
            table.add_row(label, count_params(target.task), target.time_solvers(factories))


def _run_tasks(cases: dict, settings: Settings) -> None:
    factories = get_jqn_factories(settings)
    if settings.eager:
        factories["jqn eager"] = make_jqn_eager_solver
    _time_to_target(cases, factories, TOLERANCE[settings.dtype], 1e-3, settings)


run_real_tasks = partial(_run_tasks, tasks.REAL_TASKS)
run_holdout_tasks = partial(_run_tasks, HOLDOUT_TASKS)


def run_small_solves(settings: Settings) -> None:
    tolerance = TOLERANCE[settings.dtype] ** 2
    _time_to_target(tasks.SMALL_TASKS, get_jqn_factories(settings), tolerance, 1e-6, settings)


def _count_vectors(release, task) -> float:
    """Return the memory of a solve whose whole result is kept, in vectors of length n."""
    solve = jax.jit(partial(release.lbfgs, task.loss, memory=10))
    memory = solve.lower(task.initial_params, task.args).compile().memory_analysis()
    return (memory.temp_size_in_bytes + memory.output_size_in_bytes) / task.initial_params.nbytes


def _time_per_step(task, solvers: dict) -> dict[str, float]:
    jobs = {name: partial(solve, LARGE_STEP_COUNT, NO_TARGET) for name, solve in solvers.items()}
    make_floor_job = compile_floor(jax.value_and_grad(task.loss), *task[1:3])
    jobs[FLOOR], step_counts = make_floor_job(jobs["jqn"]().evals), {}

    def record_step_count(name, solution):
        step_counts[name] = step_counts["jqn"] if name == FLOOR else int(solution.steps)
        return True

    times = time_interleaved(jobs, is_valid=record_step_count)
    return {name: seconds / step_counts[name] for name, seconds in times.items()}


def run_large_steps(settings: Settings) -> None:
    factories = get_jqn_factories(settings, memory=10) | settings.select_baselines(
        BASELINES["lbfgs"]
    )
    columns = [f"Memory in vectors, {name}" for name in settings.releases]
    with Table("Milliseconds per step, with 10 pairs", factories, detail_columns=columns) as table:
        for case, make_task in settings.select_cases(LARGE_TASKS).items():
            task = make_task().to_device()
            solvers = {name: make(task) for name, make in factories.items()}
            outputs = run_in_threads(
                {name: partial(solve, 1, NO_TARGET) for name, solve in solvers.items()}
                | {
                    release: partial(_count_vectors, release, task)
                    for release in settings.releases.values()
                }
            )
            vector_counts = [f"{outputs[release]:.1f}" for release in settings.releases.values()]
            table.add_row(case, count_params(task), _time_per_step(task, solvers), *vector_counts)


def run_defaults(settings: Settings) -> None:
    """Compare the default `memory` and `scaling` with other values."""
    variants = {"jqn": {}, "jqn, scalar": {"scaling": "scalar"}}
    variants |= {f"jqn, m = {memory}": {"memory": memory} for memory in (10, 20, 60)}
    factories = {
        name: partial(make_jqn_solver, jqn, **options) for name, options in variants.items()
    }
    with Table("Milliseconds by setting", factories, detail_columns=["Steps"]) as table:
        for case, make_task in settings.select_cases(tasks.REAL_TASKS).items():
            target = Target(make_task(), TOLERANCE[settings.dtype])
            jobs = target.find_jobs(target.compile_solvers(factories))
            steps = ", ".join(str(jobs[name].steps) if name in jobs else "-" for name in factories)
            table.add_row(case, count_params(target.task), target.time_jobs(jobs), steps)
