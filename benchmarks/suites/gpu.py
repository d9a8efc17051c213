"""Single solves and batches for a GPU, with the highest matrix precision in every library."""

from functools import partial

import jax

from benchmarks.baselines import BASELINES
from benchmarks.baselines.jaxopt import solve_jaxopt
from benchmarks.baselines.optax import solve_optax
from benchmarks.baselines.optimistix import solve_optimistix
from benchmarks.comparisons import compile_batch, get_jqn_wrappers, solve_to_gtol, time_batch_jobs
from benchmarks.harness import Job, Settings, Table, run_in_threads
from benchmarks.problems import count_params
from benchmarks.problems.gpu import GPU_BATCHES, GPU_TASKS
from benchmarks.target import TOLERANCE, Target, get_jqn_factories

WRAPPERS = {"optax": solve_optax, "jaxopt": solve_jaxopt, "optimistix": solve_optimistix}


def run_gpu(settings: Settings) -> None:
    previous = jax.config.jax_default_matmul_precision
    jax.config.update("jax_default_matmul_precision", "highest")  # for every thread
    try:
        # Compilation takes most of the suite's time, and runs in parallel. No timed job does.
        preparations = [partial(prepare, settings) for prepare in (prepare_solves, prepare_batches)]
        for print_table in run_in_threads(dict(enumerate(preparations))).values():
            print_table()
    finally:
        jax.config.update("jax_default_matmul_precision", previous)


def prepare_solves(settings: Settings) -> Job:
    factories = get_jqn_factories(settings) | settings.select_baselines(
        {name: BASELINES["lbfgs"][name] for name in WRAPPERS}
    )

    def prepare_case(make_task):
        target = Target(make_task(), TOLERANCE[settings.dtype])
        return target, target.compile_solvers(factories)

    cases = settings.select_cases(GPU_TASKS)
    prepared = run_in_threads({case: partial(prepare_case, make) for case, make in cases.items()})
    return partial(time_solves, list(factories), prepared)


def time_solves(names: list[str], cases: dict) -> None:
    with Table("Milliseconds to the target", names, detail_columns=["Gap", "Steps"]) as table:
        for case, (target, solvers) in cases.items():
            jobs = target.find_jobs(solvers)
            steps = ", ".join(str(getattr(jobs.get(name), "steps", "-")) for name in names)
            size, times = count_params(target.task), target.time_jobs(jobs)
            table.add_row(case, size, times, f"{target.tolerance:g}", steps)


def prepare_batches(settings: Settings) -> Job:
    gtol = TOLERANCE[settings.dtype]
    wrappers = get_jqn_wrappers(settings) | settings.select_baselines(WRAPPERS)
    solvers = {name: partial(solve_to_gtol, solve, gtol) for name, solve in wrappers.items()}
    cases = {case: make().to_device() for case, make in settings.select_cases(GPU_BATCHES).items()}
    jobs = run_in_threads(
        {
            (case, name): partial(compile_batch, solve, batch)
            for case, batch in cases.items()
            for name, solve in solvers.items()
        }
    )
    return partial(time_batches, gtol, list(solvers), cases, jobs)


def time_batches(gtol: float, names: list[str], cases: dict, jobs: dict) -> None:
    title = f"Milliseconds for 100,000 fits, to gtol = {gtol:g}"
    with Table(title, names, detail_columns=["Unsolved"]) as table:
        for case, batch in cases.items():
            times, counts = time_batch_jobs({n: jobs[case, n] for n in names}, batch, gtol)
            unsolved = ", ".join(map(str, counts.values()))
            table.add_row(case, batch.initial_params.shape[1], times, unsolved)
