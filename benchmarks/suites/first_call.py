"""The first call: tracing, compilation and one step."""

import multiprocessing
import operator
import os
import warnings
from functools import partial

import jax

from benchmarks.baselines import BASELINES
from benchmarks.harness import (
    FLOOR,
    Settings,
    Table,
    Timeout,
    make_cold_floor_job,
    make_cold_job,
    time_call,
    time_first_calls,
)
from benchmarks.problems import count_params, index_by_name, tasks
from benchmarks.solvers import NO_TARGET
from benchmarks.target import TOLERANCE, get_jqn_factories

CASES = {
    "rosenbrock": partial(tasks.make_rosenbrock, 100),
    **index_by_name(
        tasks.make_logistic_cancer, tasks.make_denoise_photo, tasks.make_physics_network
    ),
    "60_leaves": partial(tasks.make_deep_network, 30),
}
BASELINE_TIMEOUT = 30  # seconds, at 300 leaves
LAYER_COUNT = 150  # two leaves each


def _make_jobs(factories: dict, task) -> dict:
    jobs = {
        name: make_cold_job(partial(make, task), 1, NO_TARGET) for name, make in factories.items()
    }
    return jobs | {FLOOR: make_cold_floor_job(*task[:3])}


def _time_baseline(name: str, dtype: str, layer_count: int) -> float:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the parent process holds GPU memory
    warnings.simplefilter("ignore")
    jax.config.update("jax_enable_x64", dtype == "float64")
    task = tasks.make_deep_network(layer_count).to_device()
    return time_call(_make_jobs(BASELINES["lbfgs"], task)[name])[0]


def _time_baseline_in_subprocess(name: str, dtype: str) -> float:
    """Use a child process, since a compilation cannot be interrupted."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(_time_baseline, (name, dtype, 1))  # imports, and initializes the backend
        try:
            result = pool.apply_async(_time_baseline, (name, dtype, LAYER_COUNT))
            return result.get(BASELINE_TIMEOUT)
        except multiprocessing.TimeoutError:
            return Timeout(BASELINE_TIMEOUT)


def _get_factories(settings: Settings) -> tuple[dict, dict]:
    """Return jqn's and the baselines'. SciPy compiles no solver, so it would repeat the floor."""
    factories = get_jqn_factories(settings)
    factories["jqn gtol"] = partial(factories["jqn"], gtol=TOLERANCE[settings.dtype])
    baselines = {name: make for name, make in BASELINES["lbfgs"].items() if name != "scipy"}
    return factories, settings.select_baselines(baselines)


def run_first_calls(settings: Settings) -> None:
    factories = operator.or_(*_get_factories(settings))
    ratios = {f"optax / {name}": (["optax"], name) for name in ("jqn", "jqn gtol")}
    with Table("Seconds for a first call", factories, unit=1, ratios=ratios) as table:
        for case, make_task in settings.select_cases(CASES).items():
            task = make_task().to_device()
            table.add_row(case, count_params(task), time_first_calls(_make_jobs(factories, task)))


def run_many_leaves(settings: Settings) -> None:
    jqn_factories, baselines = _get_factories(settings)
    task = tasks.make_deep_network(LAYER_COUNT).to_device()
    ratios = {f"{name} / floor": ([name], FLOOR) for name in jqn_factories}
    with Table(
        "Seconds for a first call", jqn_factories | baselines, unit=1, ratios=ratios
    ) as table:
        times = time_first_calls(_make_jobs(jqn_factories, task))
        times |= {name: _time_baseline_in_subprocess(name, settings.dtype) for name in baselines}
        table.add_row(f"{2 * LAYER_COUNT}_leaves", count_params(task), times)
