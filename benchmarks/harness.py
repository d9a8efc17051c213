"""Settings, timing, the floor and Markdown tables."""

import argparse
import collections
import contextlib
import functools
import importlib.util
import pathlib
import statistics
import sys
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache

REFERENCE = "jqn reference"
FLOOR = "floor"
VERDICTS = ["solved", "false failure", "false success", "other minimum", "failure"]

type Job = Callable[[], Any]


class Timeout(float):
    """The seconds of a run that was stopped before its target: a lower bound on the solve time."""


class Settings(argparse.Namespace):
    """The command-line options, and the values that `main` derives from them."""

    dtype: str
    releases: dict[str, ModuleType]  # "jqn", and REFERENCE if --reference is given
    libraries: list[str]  # the installed baseline libraries; empty with --no-baselines

    def is_selected(self, case: str) -> bool:
        return not self.cases or case in self.cases

    def select_cases[T](self, cases: dict[str, T]) -> dict[str, T]:
        return {name: case for name, case in cases.items() if self.is_selected(name)}

    def select_baselines[T](self, baselines: dict[str, T]) -> dict[str, T]:
        """Keep the items whose key starts with the name of an enabled library."""
        prefixes = tuple(self.libraries)
        return {name: value for name, value in baselines.items() if name.startswith(prefixes)}


def load_release(directory: pathlib.Path) -> ModuleType:
    """Import `directory/jqn` beside the current package, and leave `sys.modules` unchanged.

    Submodules that load lazily, such as `jqn.optax`, are not available from the result.
    """

    def pop_modules():
        names = [name for name in sys.modules if name.partition(".")[0] == "jqn"]
        return {name: sys.modules.pop(name) for name in names}

    current_modules = pop_modules()
    try:
        spec = importlib.util.spec_from_file_location("jqn", directory / "jqn" / "__init__.py")
        sys.modules["jqn"] = release = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(release)
        return release
    finally:
        pop_modules()
        sys.modules.update(current_modules)


def get_status_name(release: ModuleType, code: Any) -> str:
    return release.Status(int(code)).name


def get_verdict(is_solved: bool, success: bool, can_decrease: Callable[[], bool]) -> str:
    """`can_decrease` tests whether a tightly converged solve lowers f from the returned point."""
    if is_solved:
        return "solved" if success else "false failure"
    if not success:
        return "failure"
    return "false success" if can_decrease() else "other minimum"


def is_baseline(name: str) -> bool:
    return not name.startswith(("jqn", FLOOR))


def run_in_threads[T](jobs: dict[T, Job]) -> dict[T, Any]:
    """Run untimed jobs concurrently. XLA releases the GIL while it compiles."""
    with ThreadPoolExecutor(len(jobs) or 1) as pool:
        results = pool.map(lambda job: jax.block_until_ready(job()), jobs.values())
        return dict(zip(jobs, results, strict=True))


def time_call(job: Job) -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = jax.block_until_ready(job())
    return time.perf_counter() - start_time, result


def time_interleaved(
    jobs: dict[str, Job | Timeout],
    round_count: int = 3,
    is_valid: Callable[[str, Any], bool] = lambda name, result: True,
) -> dict[str, float]:
    """Return each job's median seconds over at least `round_count` rounds and 0.5 s.

    The caller compiles the jobs. A baseline that takes over 0.3 s and over 1.5 times as long as
    the fastest baseline is timed only once. A job whose first result fails `is_valid(name, result)`
    gets no time, and a `Timeout` is its own time. Jobs named `NAME/VARIANT` give the minimum of
    their times under `NAME`.
    """
    samples = {name: [job] if isinstance(job, Timeout) else [] for name, job in jobs.items()}
    jobs = {name: job for name, job in jobs.items() if callable(job)}
    deadline = time.perf_counter() + 0.5
    while jobs and (round_count > 0 or time.perf_counter() < deadline):
        for name, job in list(jobs.items()):
            # The first run after another library's would include its CPU cache misses.
            if samples[name] and samples[name][-1] < 0.002:
                jax.block_until_ready(job())
            seconds, result = time_call(job)
            if not samples[name]:
                validation_seconds, has_passed = time_call(
                    functools.partial(is_valid, name, result)
                )
                deadline += validation_seconds
                if not has_passed:
                    del jobs[name], samples[name]
                    continue
            samples[name].append(seconds)
            del result  # otherwise the next job could not reuse its memory
        baseline_times = {name: min(samples[name]) for name in jobs if is_baseline(name)}
        limit = max(0.3, 1.5 * min(baseline_times.values(), default=0))
        jobs = {name: job for name, job in jobs.items() if baseline_times.get(name, 0) <= limit}
        round_count -= 1
    times: dict[str, float] = {}
    for name, seconds in samples.items():
        column, median = name.partition("/")[0], statistics.median(seconds)
        times[column] = min(median, times.get(column, median))
    return times


def compile_floor(value_and_grad: Callable, params: Any, args: tuple) -> Callable[[float], Job]:
    """Return a function from an evaluation count to a job that only evaluates that often.

    The job calls `value_and_grad(params, *args)` in one compiled loop. Each iteration adds the
    value to a total and takes a gradient step of size zero. That size is an input of the program,
    so XLA can neither hoist an evaluation out of the loop nor eliminate one.
    """

    def evaluate_repeatedly(evaluation_count, step_size, params, args):
        def evaluate(_, carry):
            value, grad = value_and_grad(carry[0], *args)
            params = jax.tree.map(lambda x, g: x - step_size * g, carry[0], grad)
            return params, carry[1] + jnp.sum(value)

        return jax.lax.fori_loop(0, evaluation_count, evaluate, (params, step_size))

    inputs = jnp.zeros(()), *jax.tree.map(jnp.asarray, (params, args))
    run_loop = jax.jit(evaluate_repeatedly)
    run_loop(jnp.asarray(0), *inputs)
    return lambda count: functools.partial(run_loop, jnp.asarray(round(float(count))), *inputs)


def make_batch_floor_jobs(
    value_and_grad: Callable, params: Any, args: tuple, axes: tuple, evaluation_counts: Any
) -> dict[str, Job]:
    """Return the floor of a batch under `vmap` and, on a CPU, for one element at a time.

    `params` and `evaluation_counts` have a leading batch axis, as has each of `args` whose entry
    in `axes` is 0. The other entries are None.
    """
    make_job = compile_floor(jax.vmap(value_and_grad, (0, *axes)), params, args)
    jobs = {f"{FLOOR}/vmap": make_job(evaluation_counts.mean())}
    if jax.default_backend() == "cpu":
        params, *args = (
            tree if axis is None else jax.tree.map(lambda leaf: leaf[0], tree)
            for tree, axis in zip((params, *args), (0, *axes), strict=True)
        )
        make_job = compile_floor(value_and_grad, params, tuple(args))
        jobs[f"{FLOOR}/sequential"] = make_job(evaluation_counts.sum())
    return jobs


def enable_compilation_cache(directory: pathlib.Path) -> None:
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextlib.contextmanager
def _disable_compilation_cache():
    def set_enabled(is_enabled):
        jax.config.update("jax_enable_compilation_cache", is_enabled)
        compilation_cache.reset_cache()  # JAX reads the option once per reset

    was_enabled = jax.config.jax_enable_compilation_cache
    set_enabled(False)
    try:
        yield
    finally:
        set_enabled(was_enabled)


def make_cold_job(make_function: Callable[[], Callable], *args: Any) -> Job:
    """Return a job that builds the function and calls it with `args`, with all caches empty."""

    def run_job():
        jax.clear_caches()
        with _disable_compilation_cache():
            return make_function()(*args)

    return run_job


def make_cold_floor_job(loss: Callable, params: Any, args: tuple) -> Job:
    """Return the floor of a first call: the first call of the jitted loss and gradient."""
    return make_cold_job(lambda: jax.jit(jax.value_and_grad(loss)), params, *args)


def time_first_calls(jobs: dict[str, Job]) -> dict[str, float]:
    """Time cold jobs. Each is a compilation of up to several seconds, so one round suffices.

    An untimed call of the floor precedes them, so that none pays for initializing the compiler.
    """
    jax.block_until_ready(jobs[FLOOR]())
    return time_interleaved(jobs, round_count=1)


def format_number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def format_time(seconds: float | None, unit: float) -> str:
    if seconds is None:
        return "not reached"
    number = format_number(seconds / unit)
    return f"timeout at {number}" if isinstance(seconds, Timeout) else number


def print_row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


class Table:
    """A table of times and their ratios. Prints the ratios' statistics on exit.

    `ratios` maps a column label to `(numerators, denominator)`: the minimum time of the columns
    `numerators` over that of the column `denominator`. "Ratio" is the fastest baseline over jqn,
    unless `baselines` is empty. If that minimum is a `Timeout`, the ratio is a lower bound. `unit`
    is in seconds. The column `FLOOR` follows `columns`, and is never a baseline.
    """

    def __init__(
        self,
        title: str,
        columns: Iterable[str],
        *,
        unit: float = 1e-3,
        baselines: Collection[str] | None = None,
        ratios: dict[str, tuple[Collection[str], str]] | None = None,
        detail_columns: Collection[str] = (),
    ) -> None:
        self.columns, self.unit = [*columns, FLOOR], unit
        if baselines is None:
            baselines = list(filter(is_baseline, self.columns))
        ratios = {"Ratio": (baselines, "jqn"), "reference / jqn": ([REFERENCE], "jqn")} | (
            ratios or {}
        )
        self.ratios = {k: v for k, v in ratios.items() if set(v[0]) & set(self.columns)}
        self.samples = collections.defaultdict(list)
        print_header(title, "Case", "n", *self.columns, *self.ratios, *detail_columns)

    def add_row(
        self, case: str, size: int, times: dict[str, float], *details: Any, group: str = ""
    ) -> None:
        """A column absent from `times` did not reach the target. Statistics are per `group`."""
        cells = [format_time(times.get(name), self.unit) for name in self.columns]
        if FLOOR not in times:
            cells[-1] = "-"
        for label, (numerators, denominator) in self.ratios.items():
            candidates = [times[name] for name in numerators if name in times]
            ratio = None
            if candidates and denominator in times:
                ratio = min(candidates) / times[denominator]
                cells.append(f"{'> ' if isinstance(min(candidates), Timeout) else ''}{ratio:.2f}")
            else:
                cells.append("-")
            self.samples[f"{label}, {group}" if group else label].append(ratio)
        print_row(case, size, *cells, *details)

    def __enter__(self) -> Table:
        return self

    def __exit__(self, *_: Any) -> None:
        print()
        for label, samples in sorted(self.samples.items()):
            ratios = [ratio for ratio in samples if ratio is not None]
            parts = []
            if ratios:
                mean = statistics.geometric_mean(ratios)
                parts.append(f"geometric mean {mean:.2f}, minimum {min(ratios):.2f}")
            if len(ratios) < len(samples):
                parts.append(f"no ratio in {len(samples) - len(ratios)} of {len(samples)} rows")
            print(f"- {label}: {'; '.join(parts)}")
