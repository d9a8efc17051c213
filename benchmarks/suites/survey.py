"""Every interface, method and option, on problems that were not used for tuning."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jqn
from benchmarks import comparisons
from benchmarks.baselines import BASELINES
from benchmarks.baselines.jax_scipy import make_jqn_minimize_solver
from benchmarks.baselines.optax import make_optax_python_loop
from benchmarks.baselines.scipy import make_jqn_method_solver, make_scipy_solver
from benchmarks.harness import (
    FLOOR,
    Settings,
    Table,
    compile_floor,
    is_baseline,
    print_header,
    print_row,
    time_interleaved,
)
from benchmarks.problems import Batch, Bilevel, Task, count_params, survey
from benchmarks.problems.survey import SURVEY_TASKS
from benchmarks.solvers import (
    make_jqn_eager_solver,
    make_jqn_solver,
    make_jqn_stepping_solver,
    solve_jqn,
)
from benchmarks.target import TOLERANCE, Target, get_jqn_factories

SMALL_CASES = ["survival_times", "player_ranks"]
# The cases that `survey-interfaces` also runs under `grad` and under `vmap`.
GRADIENT_CASES = [*SMALL_CASES, "soap_film"]
BATCH_CASES = {
    "survival_times": partial(survey.make_survival_batch, 1000),
    "soap_film": partial(survey.make_soap_film_batch, 8, side=100),
}
BOUNDS = (-0.5, 0.7)
FLOOR_EVALUATION_COUNT = 25
OPTIONS = {
    "default": {},
    "scaling": {"scaling": "scalar"},
    "damping": {"damping": True},
    "restart_every": {"restart_every": 15},
    "preconditioner": {"preconditioner": lambda v: jax.tree.map(lambda leaf: leaf / 2, v)},
    "xtol, ftol": {"xtol": 0, "ftol": 0},
    "Armijo": {"line_search": jqn.Armijo()},
    "bounds": {"bounds": BOUNDS},
    "l1": {"l1": 0.01},
    "trace": {"trace": True},
    "memory=100": {"memory": 100},
}


def _make_table(title: str, settings: Settings) -> Table:
    return Table(f"{title}: milliseconds", ["jqn", "baseline"] if settings.libraries else ["jqn"])


def _add_row(table: Table, case: str, size: int, times: dict[str, float], group: str = "") -> None:
    """Add a row for jqn and the fastest baseline, whose name follows `case` and `group`."""
    label = f"{case}, {group}" if group else case
    if fastest := min(filter(is_baseline, times), key=times.get, default=None):
        label, times = f"{label} ({fastest})", times | {"baseline": times[fastest]}
    table.add_row(label, size, times, group=group)


def _time_single_interfaces(task: Task, settings: Settings):
    """Yield each interface's name and times, against the peers that are called in the same way."""
    scipy, optax_loop = {"scipy": make_scipy_solver}, {"optax, stepped": make_optax_python_loop}
    make_adapter_loop = partial(make_optax_python_loop, optimizer=jqn.optax.lbfgs())
    target, flat_target = (Target(t, TOLERANCE[settings.dtype]) for t in (task, task.flatten()))
    rows = {
        "jit": (target, partial(make_jqn_solver, jqn), BASELINES["lbfgs"]),
        "eager": (target, make_jqn_eager_solver, scipy | optax_loop),
        "stepping": (target, make_jqn_stepping_solver, optax_loop),
        "jqn.optax": (target, make_adapter_loop, optax_loop),
        "jqn.scipy.method": (flat_target, make_jqn_method_solver, scipy),
        "jqn.scipy.minimize": (flat_target, make_jqn_minimize_solver, scipy),
    }
    for shared in (target, flat_target):  # compile all rows concurrently
        shared.compile_solvers({name: row[1] for name, row in rows.items() if row[0] is shared})
    for interface, (row_target, make_solver, peers) in rows.items():
        yield (
            interface,
            row_target.time_solvers({"jqn": make_solver} | settings.select_baselines(peers)),
        )


def _time_batch_interfaces(batch: Batch, settings: Settings):
    """Both rows have jitted peers. A solver that leaves an element unsolved gets no time."""
    gtol = 10 * TOLERANCE[settings.dtype]
    jobs = comparisons.compile_batch_jobs(batch, gtol, settings)
    solve = partial(comparisons.solve_to_gtol, partial(solve_jqn, jqn), gtol)
    jobs["jqn eager"] = comparisons.make_batch_job(solve, batch)
    jax.block_until_ready(jobs["jqn eager"]())
    times, unsolved_counts = comparisons.time_batch_jobs(jobs, batch, gtol)
    times = {name: seconds for name, seconds in times.items() if not unsolved_counts.get(name)}
    others = {name: seconds for name, seconds in times.items() if not name.startswith("jqn")}
    for interface, name in {"jitted vmap": "jqn", "eager vmap": "jqn eager"}.items():
        yield interface, others | ({"jqn": times[name]} if name in times else {})


def _time_gradient(task: Task, settings: Settings) -> dict[str, float]:
    problem = Bilevel(
        inner_loss=lambda p, log_penalties, data: (
            task.loss(p, *data) + jnp.vdot(jnp.exp(log_penalties), p**2)
        ),
        outer_loss=lambda p, data: task.loss(p, *data),
        initial_params=task.initial_params,
        hyperparams=np.zeros_like(task.initial_params),
        data=task.args,
    )
    solvers, expected = (
        comparisons.get_inner_solvers(settings),
        comparisons.compute_expected_gradient(problem),
    )
    return comparisons.time_gradients(problem, solvers, expected, TOLERANCE[settings.dtype])


def run_interfaces(settings: Settings) -> None:
    with _make_table("Interfaces", settings) as table:
        for case, make_task in settings.select_cases(SURVEY_TASKS).items():
            task = make_task()
            for interface, times in _time_single_interfaces(task, settings):
                _add_row(table, case, count_params(task), times, interface)
            if case in GRADIENT_CASES:
                _add_row(table, case, count_params(task), _time_gradient(task, settings), "grad")
            if case in BATCH_CASES:
                batch = BATCH_CASES[case]().to_device()
                batch_size, size = batch.initial_params.shape
                for interface, times in _time_batch_interfaces(batch, settings):
                    _add_row(table, f"{batch_size} × {case}", size, times, interface)


def run_bounds(settings: Settings) -> None:
    factories = get_jqn_factories(settings) | settings.select_baselines(
        {"scipy": make_scipy_solver}
    )
    cases = {"player_ranks": survey.make_player_ranks(), "soap_film": survey.make_soap_film(100)}
    with _make_table("Bounds", settings) as table:
        for case, task in settings.select_cases(cases).items():
            bounds = tuple(np.full_like(task.initial_params, bound) for bound in BOUNDS)
            target = Target(task._replace(bounds=bounds), TOLERANCE[settings.dtype])
            _add_row(table, case, count_params(task), target.time_solvers(factories))


def run_methods(settings: Settings) -> None:
    dense = {name: BASELINES["bfgs"][name] for name in ("optimistix", "jaxopt")}
    methods = {name: BASELINES[name] for name in BASELINES if name != "lbfgs"}
    with _make_table("Methods under jit", settings) as table:
        for method, baselines in (methods | {"bfgs": dense, "broyden": dense}).items():
            jqn_factories = get_jqn_factories(settings, method=method)
            for case in filter(settings.is_selected, SMALL_CASES):
                target = Target(SURVEY_TASKS[case](), TOLERANCE[settings.dtype])
                times = target.time_solvers(jqn_factories | settings.select_baselines(baselines))
                _add_row(table, f"{method}, {case}", count_params(target.task), times)


def _time_per_evaluation(jobs: dict) -> dict[str, float]:
    """Divide each job's seconds by the evaluation count that it returns."""
    evaluation_counts = {name: int(np.sum(job())) for name, job in jobs.items()}
    times = time_interleaved({f"jqn {name}": job for name, job in jobs.items()})
    return {name: times[f"jqn {name}"] / evaluation_counts[name] for name in jobs}


def _make_counting_job(task: Task, **options):
    @jax.jit
    def solve(x0, args):
        result = jqn.minimize(task.loss, x0, args, max_steps=25, gtol=0, **options)
        return result.evals, result.params, result.trace

    inputs = task.to_device()[1:3]
    return lambda: solve(*inputs)[0]


def run_options(settings: Settings) -> None:
    columns = {}
    for case in filter(settings.is_selected, [*SMALL_CASES, "soap_film"]):
        task = SURVEY_TASKS[case]()
        jobs = {name: _make_counting_job(task, **options) for name, options in OPTIONS.items()}
        run_floor = compile_floor(jax.value_and_grad(task.loss), *task[1:3])(FLOOR_EVALUATION_COUNT)
        jobs[FLOOR] = lambda run=run_floor: (jax.block_until_ready(run()), FLOOR_EVALUATION_COUNT)[
            1
        ]
        columns[case] = _time_per_evaluation(jobs)
    print_header("Options: time per evaluation, relative to the default", "Option", *columns)
    for name in [*OPTIONS, FLOOR][1:]:
        print_row(name, *(f"{times[name] / times['default']:.2f}" for times in columns.values()))


def run_growth(settings: Settings) -> None:
    def make_film_job(side, memory):
        return _make_counting_job(survey.make_soap_film(side), memory=memory)

    def make_batch_job(batch_size):
        batch = survey.make_survival_batch(batch_size).to_device()
        return comparisons.compile_batch(lambda *problem: jqn.lbfgs(*problem).evals, batch)

    print_header("Growth", "Quantity multiplied by 10", "Factor in time")
    for label, case, make_job, base_args, scaled_args, evaluation_factor in [
        ("n from 10,000", "soap_film", make_film_job, (100, 10), (316, 10), 1),
        ("n from 100,000", "soap_film", make_film_job, (316, 10), (1000, 10), 1),
        ("memory from 10, n = 10,000", "soap_film", make_film_job, (100, 10), (100, 100), 1),
        ("batch size from 1,000", "survival_times", make_batch_job, (1000,), (10_000,), 10),
    ]:
        if settings.is_selected(case):
            times = _time_per_evaluation(
                {"base": make_job(*base_args), "scaled": make_job(*scaled_args)}
            )
            print_row(label, f"{evaluation_factor * times['scaled'] / times['base']:.1f}")
