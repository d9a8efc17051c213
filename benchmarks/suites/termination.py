"""Solves under the default termination rule, which includes the cost of verifying convergence."""

from functools import partial

import jax

from benchmarks.comparisons import compile_batch, make_batch_floor
from benchmarks.harness import (
    FLOOR,
    Settings,
    Table,
    compile_floor,
    get_status_name,
    time_interleaved,
)
from benchmarks.problems import batches, count_params, tasks


def _solve_task(release, loss, x0, args):
    result = release.lbfgs(loss, x0, args)
    return result.params, result.steps, result.evals, result.status, result.value


def _solve_element(release, loss, x0, args):
    result = release.lbfgs(loss, x0, args)
    return result.params, result.success, result.evals


def run_termination(settings: Settings) -> None:
    """The cells after the ratios have one entry per release, in the order of the time columns."""
    releases, columns = settings.releases, ["Steps", "Evals", "Status", "Final value"]
    with Table("Milliseconds to default termination", releases, detail_columns=columns) as table:
        for case, make_task in settings.select_cases(tasks.REAL_TASKS).items():
            task, jobs, details = make_task().to_device(), {}, []
            for name, release in releases.items():
                solve = jax.jit(partial(_solve_task, release, task.loss))
                jobs[name] = partial(solve, task.initial_params, task.args)
                _, steps, evals, status, value = jobs[name]()
                if name == "jqn":
                    jobs[FLOOR] = compile_floor(jax.value_and_grad(task.loss), *task[1:3])(evals)
                details.append(
                    [str(steps), str(evals), get_status_name(release, status), f"{value:.10g}"]
                )
            cells = map(", ".join, zip(*details, strict=True))
            table.add_row(case, count_params(task), time_interleaved(jobs), *cells)

    title, columns = "Milliseconds for a batch under the default rule", ["Batch size", "Successes"]
    with Table(title, releases, detail_columns=columns) as table:
        for case, make_batch in settings.select_cases(batches.BATCHES).items():
            batch = make_batch().to_device()
            batch_size, size = batch.initial_params.shape
            jobs = {
                name: compile_batch(partial(_solve_element, r), batch)
                for name, r in releases.items()
            }
            successes = ", ".join(str(job()[1].sum()) for job in jobs.values())
            jobs |= make_batch_floor(batch, jobs["jqn"]()[2])
            group = batches.get_size_group(size)
            table.add_row(case, size, time_interleaved(jobs), batch_size, successes, group=group)
