"""CUTEst under default settings: which problems each solver solves, and what it reports."""

import collections
import statistics
import sys
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.baselines.optax import solve_optax
from benchmarks.baselines.optimistix import solve_optimistix
from benchmarks.baselines.scipy import make_scipy_solver
from benchmarks.harness import (
    VERDICTS,
    Settings,
    get_status_name,
    get_verdict,
    print_header,
    print_row,
    time_call,
)
from benchmarks.problems import Task, cutest
from benchmarks.solvers import NO_TARGET, Solution
from benchmarks.target import TOLERANCE
from jqn.methods import METHODS

MAX_STEPS = 10_000
BOUNDED_SOLVERS = {"lbfgs", "bfgs", "dfp", "broyden", "gradient_descent", "scipy"}


class Run(NamedTuple):
    verdict: str
    status: str
    is_bounded: bool
    total_evals: int
    evals: float = np.inf  # until the target was reached, as are the seconds
    seconds: float = np.inf

    @property
    def is_solved(self) -> bool:
        return self.verdict in VERDICTS[:2]


class Problem:
    """Classifies in float64, so that no solver benefits from a rounding error.

    A problem that computes its own data can differ in float32, and is then classified in float32.
    """

    def __init__(self, record: dict, dtype: str) -> None:
        self.task = task = cutest.load_task(record)
        self.margin = TOLERANCE[dtype] * (record["f_start"] - task.min_value)
        self.target, self._loss = task.min_value + self.margin, jax.jit(task.loss)
        is_same = np.isclose(self._loss(task.initial_params), record["f_start"], rtol=1e-3)
        self._use_float64 = bool(is_same) or dtype == "float64"
        with jax.enable_x64(self._use_float64):
            self._refine = make_scipy_solver(task, options={"ftol": 0, "gtol": 0})

    def classify_solution(self, solution: Solution) -> str:
        def can_decrease():
            lower_value = value - self.margin
            return self._loss(self._refine(None, lower_value, x).params) <= lower_value

        x = np.array(solution.params, float)
        with jax.enable_x64(self._use_float64):
            value = float(self._loss(x))
            return get_verdict(value <= self.target, solution.success, can_decrease)


def _solve_with_jqn(release, method: str, is_timed: bool, task: Task):
    """Return the solution, its status and `solve(target)`, whose steps come from the trace."""
    options = {"bounds": tuple(map(jnp.asarray, task.bounds))} if task.bounds else {}
    minimize = partial(release.minimize, task.loss, method=method, **options)
    result, x0 = (
        jax.device_get(minimize(task.initial_params, trace=True)),
        jnp.asarray(task.initial_params),
    )

    def to_solution(result):
        return Solution(result.params, result.steps, result.evals, result.success)

    @cache
    def count_steps(target):
        return int(np.append(np.flatnonzero(result.trace.value <= target), result.steps)[0])

    run_steps = jax.jit(lambda x0, max_steps: to_solution(minimize(x0, max_steps=max_steps)))

    def solve(target):
        steps = count_steps(target)
        return (
            run_steps(x0, steps) if is_timed else Solution(None, steps, result.trace.evals[steps])
        )

    return to_solution(result), get_status_name(release, result.status), solve


def _solve_with_baseline(name: str, task: Task):
    """optax gets SciPy's default `gtol`, and Optimistix √eps, since neither has defaults."""
    if name == "scipy":
        solve = partial(make_scipy_solver(task, options={}), None)
    else:
        tolerance = float(jnp.finfo(jnp.result_type(float)).eps) ** 0.5
        wrapper, max_steps = {
            "optax": (partial(solve_optax, gtol=1e-5), MAX_STEPS),
            "optimistix": (partial(solve_optimistix, tolerance=tolerance), 2 * MAX_STEPS),
        }[name]
        run = jax.jit(lambda x0, target: wrapper(task.loss, x0, (), max_steps, target))
        solve = partial(run, jnp.asarray(task.initial_params))
    solution = solve(NO_TARGET)
    return solution, "success" if solution.success else "failure", solve


def _measure_run(problem: Problem, run_solver, is_timed: bool) -> Run:
    solution, status, solve = run_solver(problem.task)
    run = Run(
        problem.classify_solution(solution), status, bool(problem.task.bounds), int(solution.evals)
    )
    if not run.is_solved:
        return run
    evals, times = int(solve(problem.target).evals), []
    while is_timed and len(times) < 5 and sum(times) < 0.1:
        times.append(time_call(partial(solve, problem.target))[0])
    return run._replace(evals=evals, seconds=min(times, default=np.inf))


def _summarize_runs(runs: dict[str, Run], scipy_runs: dict[str, Run]) -> list:
    def format_mean(ratios):
        return f"{statistics.geometric_mean(ratios):.2f}" if ratios else ""

    counts = collections.Counter(run.verdict for run in runs.values())
    solved = {name: run for name, run in runs.items() if run.is_solved}
    pairs = [
        (solved[name], run) for name, run in scipy_runs.items() if run.is_solved and name in solved
    ]
    return [
        len(runs),
        f"{len(solved)} ({len(solved) / len(runs):.0%})",
        *(counts[verdict] for verdict in ("false success", "false failure", "other minimum")),
        format_mean([run.evals / scipy_run.evals for run, scipy_run in pairs]),
        format_mean(
            [run.seconds / scipy_run.seconds for run, scipy_run in pairs if run.seconds < np.inf]
        ),
        format_mean([run.total_evals / run.evals for run in solved.values()]),
    ]


def _print_report(runs_by_solver: dict[str, dict[str, Run]]) -> None:
    columns = ["Problems", "Solved", "False successes", "False failures", "Other minima"]
    columns += ["Evals / SciPy", "Time / SciPy", "Total evals / evals until solved"]
    print_header("CUTEst", "Solver", *columns)
    for solver, runs in runs_by_solver.items():
        bounded_runs = {name: run for name, run in runs.items() if run.is_bounded}
        for label, subset in ((solver, runs), (f"{solver}, bounded", bounded_runs)):
            if subset:
                print_row(label, *_summarize_runs(subset, runs_by_solver.get("scipy", {})))
    print()
    for solver, runs in runs_by_solver.items():
        for verdict in VERDICTS[1:] if solver.split()[0] in METHODS else []:
            if labels := [
                f"{name} {run.status}" for name, run in runs.items() if run.verdict == verdict
            ]:
                print(f"- {solver}, {verdict}: {', '.join(labels)}")


def _plot_profiles(runs_by_solver: dict[str, dict[str, Run]], path: str) -> None:
    """Plot the fraction of problems solved within a factor of the least cost (Dolan and Moré)."""
    import matplotlib.pyplot as plt

    names = set.intersection(*map(set, runs_by_solver.values()))
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    factors = np.geomspace(1, 100, 300)
    for ax, field, label in zip(axes, ("evals", "seconds"), ("evaluations", "time"), strict=True):
        costs = np.array(
            [[getattr(runs[name], field) for name in names] for runs in runs_by_solver.values()]
        )
        for solver, ratios in zip(runs_by_solver, costs / costs.min(0), strict=True):
            ax.semilogx(factors, (ratios <= factors[:, None]).mean(1), label=solver)
        ax.set(xlabel=f"{label}, relative to the best solver", xlim=(1, 100), ylim=(0, 1))
    axes[0].set_ylabel(f"fraction of {len(names)} problems solved")
    axes[0].legend(loc="lower right")
    figure.savefig(path, dpi=100)


def run_cutest(settings: Settings) -> None:
    solvers, is_timed = {}, bool(settings.plot)
    for solver in settings.solvers:
        if solver in METHODS:
            for name, release in settings.releases.items():
                solvers[name.replace("jqn", solver)] = partial(
                    _solve_with_jqn, release, solver, is_timed
                )
        elif solver in settings.libraries:
            solvers[solver] = partial(_solve_with_baseline, solver)
    runs_by_solver = {solver: {} for solver in solvers}
    for record in cutest.read_index():
        name, is_bounded = record["name"], record["bounded"]
        is_excluded = name in settings.without or (is_bounded and settings.unbounded)
        if is_excluded or record["n"] > settings.largest or not settings.is_selected(name):
            continue
        problem = Problem(record, settings.dtype)
        for solver, run_solver in solvers.items():
            if not is_bounded or solver.split()[0] in BOUNDED_SOLVERS:
                runs_by_solver[solver][name] = run = _measure_run(problem, run_solver, is_timed)
                counts = f"{run.evals} evals until solved, {run.total_evals} total"
                print(f"{name}, {solver}: {run.verdict}, {run.status}, {counts}", file=sys.stderr)
        jax.clear_caches()
    _print_report(runs_by_solver)
    if settings.plot:
        _plot_profiles(runs_by_solver, settings.plot)
