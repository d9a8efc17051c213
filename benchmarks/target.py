"""Time to a target: f*, each solver's step count, and the timing of that many steps."""

import functools
import json
import math
import pathlib
from typing import Any

import jax
import numpy as np

import jqn
from benchmarks.harness import (
    FLOOR,
    Job,
    Settings,
    Timeout,
    compile_floor,
    is_baseline,
    run_in_threads,
    time_call,
    time_interleaved,
)
from benchmarks.problems import Task
from benchmarks.solvers import (
    MAX_STEPS,
    NO_TARGET,
    Solution,
    Solver,
    SolverFactory,
    StepLimitSolver,
    make_jqn_solver,
)

# Per dtype: the target for (f - f*) / (f₀ - f*), a batch's gtol, and a gradient's relative error.
TOLERANCE = {"float64": 1e-6, "float32": 1e-3}
MINIMA_PATH = pathlib.Path(__file__).parent / "problems" / "minima.json"

# A baseline times out at TIMEOUT_FACTOR times the fastest baseline's time, or MIN_TIMEOUT seconds
# if that is more. While none has finished, the same holds for the INITIAL constants and jqn's time.
TIMEOUT_FACTOR, MIN_TIMEOUT = 2, 0.5
INITIAL_TIMEOUT_FACTOR, MIN_INITIAL_TIMEOUT = 15, 5
_INITIAL_STEP_LIMIT = 8
_MAX_SECANT_RUN_COUNT = 12  # the search on `max_steps` then bisects


class SolveJob(functools.partial):
    """A solver fixed at the step limit that reaches the target, with that run's counts and time."""

    def __new__(cls, solve: Solver, step_limit: int, solution: Solution, seconds: float):
        job = super().__new__(cls, solve, step_limit, NO_TARGET)
        job.steps, job.evals, job.seconds = step_limit, int(solution.evals), seconds
        return job


def get_jqn_factories(settings: Settings, **options: Any) -> dict[str, SolverFactory]:
    return {
        name: functools.partial(make_jqn_solver, release, **options)
        for name, release in settings.releases.items()
    }


def read_minima() -> dict[str, dict[str, float]]:
    """Per case: `checksum` and `f_lowest_known`. The suite `minima` writes the file."""
    return json.loads(MINIMA_PATH.read_text("utf-8"))


def _promote(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x, float if x.dtype.kind == "f" else None), tree)


def compute_checksum(task: Task) -> float:
    """Return the float64 loss near the initial point. It identifies a loss and its data.

    The initial point would not do: at zero, a loss often ignores its features and penalties.
    """
    task = task.flatten()
    x0, args = _promote((task.initial_params, task.args))
    x0 += 1e-3 * np.cos(np.arange(x0.size))
    with jax.enable_x64(True):
        return float(jax.jit(task.loss)(x0, *args))


def find_min_value(task: Task) -> float:
    """Return f*: the known infimum, a recorded value, or else jqn's final loss in float64."""
    if task.min_value is not None:
        return task.min_value
    if not task.bounds:
        checksum = compute_checksum(task)
        for record in read_minima().values():
            if math.isclose(record["checksum"], checksum, rel_tol=1e-11):
                return record["f_lowest_known"]
    with jax.enable_x64(True):
        return float(jqn.lbfgs(*task.to_device()[:3], bounds=task.bounds).value)


class Target:
    """The loss value at which (f - f*) / (f₀ - f*) equals `tolerance`.

    `self.task` is `task` on the device.
    """

    def __init__(self, task: Task, tolerance: float) -> None:
        self.task, self.min_value = task.to_device(), find_min_value(task)
        self._loss, self._solvers = jax.jit(task.loss), {}
        with jax.enable_x64(True):
            self._float64_args = jax.device_put(_promote(self.task.args))
        self.tolerance = max(tolerance, task.min_tolerance)
        initial_gap = self.evaluate_loss(self.task.initial_params) - self.min_value
        self.margin = self.tolerance * initial_gap
        self.value = self.min_value + self.margin

    def evaluate_loss(self, params: Any) -> float:
        """Evaluate in float64, so that no library benefits from a rounding error."""
        with jax.enable_x64(True):
            return float(self._loss(_promote(params), *self._float64_args))

    def is_reached(self, params: Any) -> bool:
        # The extra half margin covers rounding in the loss by which the steps were counted.
        return self.evaluate_loss(params) <= self.value + self.margin / 2

    @functools.cached_property
    def make_floor_job(self):
        return compile_floor(jax.value_and_grad(self.task.loss), *self.task[1:3])

    def compile_solvers(self, factories: dict[Any, SolverFactory]) -> dict[Any, Solver]:
        """Build the solvers and compile them concurrently, once for each factory."""
        new_solvers = {
            make: make(self.task)
            for make in dict.fromkeys(factories.values())
            if make not in self._solvers
        }
        jobs = {make: functools.partial(solve, 1, NO_TARGET) for make, solve in new_solvers.items()}
        run_in_threads(jobs | {FLOOR: lambda: self.make_floor_job})
        self._solvers |= new_solvers
        return {name: self._solvers[make] for name, make in factories.items()}

    def find_jobs(self, solvers: dict[str, Solver]) -> dict[str, SolveJob | Timeout]:
        """Return a job or a `Timeout` for each solver, except those that end above the target."""
        jobs, step_limit = {}, _INITIAL_STEP_LIMIT
        for name, solve in solvers.items():
            if is_baseline(name):
                continue
            if isinstance(solve, StepLimitSolver):
                job = self._search_step_limit(solve, step_limit)
            else:
                job = self._run_to_target(solve, MAX_STEPS)[0]
            if job:
                jobs[name], step_limit = job, job.steps
        jqn_seconds = max((job.seconds for job in jobs.values()), default=0)
        baselines = {name: solve for name, solve in solvers.items() if is_baseline(name)}
        return jobs | self._find_baseline_jobs(baselines, jqn_seconds)

    def time_jobs(self, jobs: dict[str, Job | Timeout]) -> dict[str, float]:
        """Time `jobs` and check their results. The floor has the evaluation count of "jqn"."""
        if "jqn" in jobs:
            jobs = jobs | {FLOOR: self.make_floor_job(jobs["jqn"].evals)}
        return time_interleaved(
            jobs,
            is_valid=lambda name, result: name.startswith(FLOOR) or self.is_reached(result.params),
        )

    def time_solvers(self, factories: dict[str, SolverFactory]) -> dict[str, float]:
        return self.time_jobs(self.find_jobs(self.compile_solvers(factories)))

    def _run_to_target(self, solve: Solver, max_steps: int) -> tuple[SolveJob | None, int, float]:
        """Return the job if the target was reached, and the run's step count and seconds."""
        seconds, solution = time_call(functools.partial(solve, max_steps, self.value))
        job, step_count = None, int(solution.steps)
        if self.is_reached(solution.params):
            if isinstance(solve, StepLimitSolver):
                job = self._search_step_limit(solve, max(1, step_count))
            # A run that ended at `max_steps` must not profit from the extra half margin.
            elif step_count < max_steps or self.evaluate_loss(solution.params) <= self.value:
                job = SolveJob(solve, step_count, solution, seconds)
        return job, step_count, seconds

    def _find_baseline_jobs(
        self, solvers: dict[str, Solver], jqn_seconds: float
    ) -> dict[str, SolveJob | Timeout]:
        """Rerun the baseline whose last run was shortest with more steps, up to the timeout.

        A compiled loop cannot be interrupted, so its step limit is estimated from the last run.
        """
        jobs, last_runs = {}, dict.fromkeys(solvers, (0.0, 0))  # seconds and step count
        timeout = max(MIN_INITIAL_TIMEOUT, INITIAL_TIMEOUT_FACTOR * jqn_seconds)
        while last_runs and min(last_runs.values())[0] < timeout:
            name = min(last_runs, key=last_runs.get)
            seconds, step_count = last_runs.pop(name)
            step_limit = _INITIAL_STEP_LIMIT
            if step_count:
                duration = 1.2 * timeout
                if not jobs:
                    duration = min(duration, max(MIN_TIMEOUT, 5 * jqn_seconds, 3 * seconds))
                step_limit = min(math.ceil(step_count * duration / seconds), MAX_STEPS)
            job, step_count, seconds = self._run_to_target(solvers[name], step_limit)
            if job:
                jobs[name] = job
                min_seconds = min(job.seconds for job in jobs.values())
                timeout = max(MIN_TIMEOUT, TIMEOUT_FACTOR * min_seconds)
            elif step_limit <= step_count < MAX_STEPS:
                last_runs[name] = seconds, step_count
        return jobs | {name: Timeout(seconds) for name, (seconds, _) in last_runs.items()}

    def _search_step_limit(self, solve: Solver, step_limit: int) -> SolveJob | None:
        """Find the least `max_steps` that reaches the target, to within 1%, from a first guess.

        Each guess is a secant step on log((f - f*) / margin), which is 0 at the target.
        """
        job, lower = None, 0
        previous_limit, previous_log_gap = 0, -math.log(self.tolerance)
        for run_count in range(1, MAX_STEPS):
            seconds, solution = time_call(functools.partial(solve, step_limit, NO_TARGET))
            gap = (self.evaluate_loss(solution.params) - self.min_value) / self.margin
            if gap <= 1:
                job = SolveJob(solve, step_limit, solution, seconds)
            elif not job and (solution.steps < step_limit or step_limit >= MAX_STEPS):
                break
            else:
                lower = step_limit
            log_gap, resolution = math.log(max(gap, 1e-3)), max(1, step_limit // 100)
            slope = (log_gap - previous_log_gap) / (step_limit - previous_limit)
            guess = step_limit - log_gap / slope if slope < 0 else math.inf
            previous_limit, previous_log_gap = step_limit, log_gap
            if not job:
                step_limit = math.ceil(min(max(guess, 1.05 * lower), 3 * lower, MAX_STEPS))
            elif job.steps - lower <= resolution:
                break
            elif lower <= guess <= job.steps and run_count <= _MAX_SECANT_RUN_COUNT:
                step_limit = max(min(math.ceil(guess), job.steps - resolution), lower + resolution)
            else:
                step_limit = (lower + job.steps) // 2
        return job
