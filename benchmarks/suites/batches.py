"""Batches under `vmap`, solved to the same `gtol` as optax."""

from functools import partial

from benchmarks.comparisons import (
    compile_batch,
    compile_batch_jobs,
    get_batch_baselines,
    get_jqn_wrappers,
    make_batch_floor,
    solve_to_gtol,
    time_batch_jobs,
)
from benchmarks.harness import Settings, Table, time_interleaved
from benchmarks.problems.batches import BATCHES, get_size_group
from benchmarks.target import TOLERANCE

GROWTH_BATCH_SIZES = {
    "enzyme_fits": (10**4, 10**5, 10**6),
    "poisson_regressions": (100, 1000, 10**4),
}


def run_batches(settings: Settings) -> None:
    gtol, columns = TOLERANCE[settings.dtype], [*settings.releases, *get_batch_baselines(settings)]
    title = f"Milliseconds for a batch, to gtol = {gtol:g}"
    with Table(title, columns, detail_columns=["Batch size", "Unsolved"]) as table:
        for case, make_batch in settings.select_cases(BATCHES).items():
            batch = make_batch().to_device()
            batch_size, size = batch.initial_params.shape
            times, unsolved_counts = time_batch_jobs(
                compile_batch_jobs(batch, gtol, settings), batch, gtol
            )
            unsolved = ", ".join(map(str, unsolved_counts.values()))
            table.add_row(case, size, times, batch_size, unsolved, group=get_size_group(size))


def run_growth(settings: Settings) -> None:
    gtol, columns = TOLERANCE[settings.dtype], ["Batch size", "Working memory, MB"]
    title = "Microseconds per batch element"
    with Table(title, settings.releases, unit=1e-6, detail_columns=columns) as table:
        for case, batch_sizes in settings.select_cases(GROWTH_BATCH_SIZES).items():
            for batch_size in batch_sizes:
                batch = BATCHES[case](batch_size).to_device()
                jobs = {
                    name: compile_batch(partial(solve_to_gtol, solve, gtol), batch)
                    for name, solve in get_jqn_wrappers(settings).items()
                }
                times = time_interleaved(jobs | make_batch_floor(batch, jobs["jqn"]()[1]))
                times = {name: seconds / batch_size for name, seconds in times.items()}
                byte_counts = [
                    job.func.memory_analysis().temp_size_in_bytes for job in jobs.values()
                ]
                megabytes = ", ".join(f"{count / 1e6:.2f}" for count in byte_counts)
                table.add_row(case, batch.initial_params.shape[1], times, batch_size, megabytes)
