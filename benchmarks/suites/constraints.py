"""Constrained solves, against SciPy's SLSQP and trust-constr, and the package slsqp-jax.

Every library gets exact, compiled derivatives. trust-constr also gets Hessian-vector products, and
a sparse Jacobian where there is one. A baseline runs at the loosest tolerance that reaches the
target, and jqn at its defaults.
"""

import collections
import functools
import importlib.util
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jqn
from benchmarks.baselines.scipy import (
    CONSTRAINED_TIMEOUT,
    make_slsqp_solver,
    make_trust_constr_solver,
)
from benchmarks.baselines.slsqp_jax import make_slsqp_jax_solver
from benchmarks.harness import (
    FLOOR,
    VERDICTS,
    Job,
    Settings,
    Table,
    Timeout,
    compile_floor,
    get_verdict,
    make_batch_floor_jobs,
    print_header,
    print_row,
    time_call,
    time_interleaved,
)
from benchmarks.problems import constrained
from benchmarks.problems.constrained import ConstrainedTask

# The violation, and the relative excess of the loss, of a solved problem.
MARGINS = {"float64": (1e-6, 1e-5), "float32": (1e-3, 1e-3)}
_TOLERANCES = (1e-4, 1e-6, 1e-8, 1e-10, 1e-12)
# SLSQP and slsqp-jax form a dense Jacobian, so beyond this size they count as not reached.
_MAX_SLSQP_SIZE = 5000
_BATCH_SIZE, _BATCH_ASSET_COUNT = 1000, 8


def solve_with_jqn(task: ConstrainedTask, x0: jax.Array, *args: jax.Array) -> jqn.Result:
    kinds = (jqn.Equality, task.equalities), (jqn.Inequality, task.inequalities)
    constraints = [kind(function) for kind, function in kinds if function]
    return jqn.minimize(task.loss, x0, args, bounds=task.bounds, constraints=constraints)


def _solve_for_timing(task: ConstrainedTask, *inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    result = solve_with_jqn(task, *inputs)
    return result.params, result.evals


def _make_evaluation(task: ConstrainedTask) -> Callable:
    """Return the floor's function: the value and gradient of a Lagrangian with unit multipliers."""
    functions = [f for f in (task.loss, task.equalities, task.inequalities) if f]
    return jax.value_and_grad(lambda x, *args: sum(jnp.sum(f(x, *args)) for f in functions))


def _is_solved(task: ConstrainedTask, x: np.ndarray, limit: float, dtype: str) -> bool:
    with jax.enable_x64(True):
        x = jnp.asarray(np.asarray(x, float))
        return task.measure_violation(x) <= MARGINS[dtype][0] and task.loss(x, *task.args) <= limit


def run_accuracy(settings: Settings) -> None:
    """`other minimum` is a feasible success from which a tight SLSQP run finds no lower loss."""
    names = ["jqn", *settings.select_baselines({"scipy SLSQP": None})]
    counts = {name: collections.Counter() for name in names}
    print_header("Constrained problems that are not solved", "Problem", "Solver", "Verdict", "f")
    for record in constrained.read_index():
        if not settings.is_selected(record["name"]):
            continue
        task, lowest = constrained.load_task(record), record["f_lowest_known"]
        margin = MARGINS[settings.dtype][1] * max(1, abs(lowest))
        solve_with_slsqp = make_slsqp_solver(task)
        result = jax.jit(functools.partial(solve_with_jqn, task))(task.x0)
        outcomes = {"jqn": (result.params, result.value, result.success)}
        if len(names) > 1:
            baseline = solve_with_slsqp(1e-6)  # its default
            outcomes[names[1]] = baseline.x, baseline.fun, baseline.success
        for name, (x, value, success) in outcomes.items():

            def can_decrease(task=task, x=x, limit=value - margin, solve=solve_with_slsqp):
                if not _is_solved(task, x, np.inf, settings.dtype):
                    return True
                with jax.enable_x64(True):
                    return _is_solved(task, solve(1e-14, np.array(x, float)).x, limit, "float64")

            is_solved = _is_solved(task, x, lowest + margin, settings.dtype)
            verdict = get_verdict(is_solved, bool(success), can_decrease)
            counts[name][verdict] += 1
            if verdict != "solved":
                print_row(record["name"], name, verdict, f"{value:.8g}")
        jax.clear_caches()
    print_header("Hock–Schittkowski and Boggs–Tolle problems", "Solver", *VERDICTS)
    for name, count in counts.items():
        print_row(name, *(count[verdict] for verdict in VERDICTS))


def run_times(settings: Settings) -> None:
    factories = settings.select_baselines(
        {"scipy SLSQP": make_slsqp_solver, "scipy trust-constr": make_trust_constr_solver}
    )
    if "optimistix" in settings.libraries and importlib.util.find_spec("slsqp_jax"):
        factories["slsqp-jax"] = make_slsqp_jax_solver
    with Table("Milliseconds with constraints", ["jqn", *factories]) as table:
        for case, make_task in settings.select_cases(constrained.TIMED_TASKS).items():
            task = make_task()
            inputs = jnp.asarray(task.x0), *task.get_device_args()
            job = functools.partial(jax.jit(functools.partial(_solve_for_timing, task)), *inputs)
            x, evaluation_count = job()
            value = float(task.loss(x, *task.args))
            limit = value + MARGINS[settings.dtype][1] * abs(value)
            jobs = {"jqn": job} if _is_solved(task, x, limit, settings.dtype) else {}
            jobs[FLOOR] = compile_floor(_make_evaluation(task), task.x0, task.args)(
                evaluation_count
            )
            for name, make_solver in factories.items():
                can_run = name == "scipy trust-constr" or task.x0.size <= _MAX_SLSQP_SIZE
                if can_run and (job := _tune_baseline(make_solver(task), task, limit, settings)):
                    jobs[name] = job
            table.add_row(case, task.x0.size, time_interleaved(jobs))


def _tune_baseline(
    solve: Callable, task: ConstrainedTask, limit: float, settings: Settings
) -> Job | Timeout | None:
    """The solve at the loosest tolerance that reaches `limit`."""
    for tolerance in _TOLERANCES:

        def run_job(tolerance=tolerance):
            return solve(tolerance).x

        seconds, x = time_call(run_job)
        if _is_solved(task, x, limit, settings.dtype):
            return run_job
        if seconds > CONSTRAINED_TIMEOUT:
            return Timeout(seconds)
    return None


def run_batch(settings: Settings) -> None:
    """An efficient frontier. SLSQP's gradient by the targets is from central differences."""
    task = constrained.make_portfolio(_BATCH_ASSET_COUNT)
    covariance, returns, _ = task.get_device_args()
    targets = np.linspace(*np.quantile(task.args[1], [0.4, 0.95]), _BATCH_SIZE)
    solve_with_slsqp = make_slsqp_solver(task)

    def solve(targets):
        return jax.vmap(lambda t: _solve_for_timing(task, task.x0, covariance, returns, t))(targets)

    def solve_in_loop(targets, tolerance=1e-8):
        return np.array(
            [solve_with_slsqp(tolerance, args=(covariance, returns, t)).x for t in targets]
        )

    def differentiate_numerically(solve, step=1e-7):
        upper, lower = ((solve(targets + h) ** 2).sum(1) for h in (step, -step))
        return (upper - lower) / (2 * step)

    jitted, gradient = jax.jit(solve), jax.jit(jax.grad(lambda t: (solve(t)[0] ** 2).sum()))
    cases = {
        "solve": {"jqn": lambda: jitted(targets), "scipy SLSQP": lambda: solve_in_loop(targets)},
        "gradient": {
            "jqn": lambda: gradient(targets),
            "scipy SLSQP": lambda: differentiate_numerically(solve_in_loop),
        },
    }
    params, evaluation_counts = jitted(targets)
    floor_jobs = make_batch_floor_jobs(
        _make_evaluation(task),
        params,
        (covariance, returns, targets),
        (None, None, 0),
        evaluation_counts,
    )
    columns = ["jqn", *settings.select_baselines({"scipy SLSQP": None})]
    with Table(f"Milliseconds for {_BATCH_SIZE:,} portfolios", columns) as table:
        for case, jobs in cases.items():
            jax.block_until_ready((jobs["jqn"](), solve_in_loop(targets[:1])))
            table.add_row(
                case, task.x0.size, time_interleaved({n: jobs[n] for n in columns} | floor_jobs)
            )
    with jax.enable_x64(True):
        covariance, returns, _ = task.get_device_args()
        expected = np.asarray(
            differentiate_numerically(jax.jit(jax.vmap(lambda t: solve(t[None])[0][0])))
        )
    error = np.abs(np.asarray(gradient(targets)) - expected).max() / np.abs(expected).max()
    print(f"- Largest relative difference of the gradient from central differences: {error:.1e}")
