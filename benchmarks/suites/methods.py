"""Each method against the most similar methods of other libraries."""

from functools import partial

import jax

import jqn
from benchmarks.baselines import BASELINES
from benchmarks.baselines.optax import make_optax_solver
from benchmarks.harness import (
    FLOOR,
    Settings,
    Table,
    compile_floor,
    get_status_name,
    print_header,
    print_row,
    time_interleaved,
)
from benchmarks.problems import count_params, tasks
from benchmarks.solvers import make_jqn_solver
from benchmarks.target import TOLERANCE, Target, get_jqn_factories
from jqn.methods import METHODS

CASES = tasks.REAL_TASKS | {
    "logistic_iris": tasks.make_logistic_iris,
    "rosenbrock": partial(tasks.make_rosenbrock, 10),
    "small_photo": partial(tasks.make_denoise_photo, 45),
}
COMMON_CASES = ["logistic_iris", "logistic_cancer", "pendulum_control", "smooth_lasso"]
MEDIUM_CASES = ["rosenbrock", "poisson_diabetes", *COMMON_CASES[1:], "physics_network"]
DENSE_CASES = [*MEDIUM_CASES, "softmax_digits", "small_photo"]


def run_dense_methods(settings: Settings) -> None:
    factories = {m: partial(make_jqn_solver, jqn, method=m) for m in ("bfgs", "broyden")}
    dense = settings.select_baselines(BASELINES["bfgs"])
    optax = settings.select_baselines({"optax": make_optax_solver})
    targets = {  # each keeps its compiled solvers for the later tables
        case: Target(CASES[case](), TOLERANCE[settings.dtype])
        for case in filter(settings.is_selected, DENSE_CASES)
    }
    for title, method, baselines, cases in [
        ("bfgs", "bfgs", dense, DENSE_CASES),
        ("broyden", "broyden", dense, DENSE_CASES),
        ("broyden against optax.lbfgs", "broyden", optax, MEDIUM_CASES),
    ]:
        with Table(f"{title}: milliseconds", ["jqn", *baselines]) as table:
            for case in filter(settings.is_selected, cases):
                times = targets[case].time_solvers({"jqn": factories[method]} | baselines)
                table.add_row(case, count_params(targets[case].task), times)


def run_other_methods(settings: Settings) -> None:
    for method in ("dfp", "sr1", "newton", "newton_cg", "cg", "gradient_descent"):
        jqn_factories = get_jqn_factories(settings, method=method)
        baselines = settings.select_baselines(BASELINES[method])
        with Table(f"{method}: milliseconds", jqn_factories | baselines) as table:
            for case in filter(settings.is_selected, COMMON_CASES):
                target = Target(CASES[case](), TOLERANCE[settings.dtype])
                times = target.time_solvers(jqn_factories | baselines)
                table.add_row(case, count_params(target.task), times)


def run_default_settings(settings: Settings) -> None:
    names = filter(settings.is_selected, ["rosenbrock", *COMMON_CASES])
    cases = {name: CASES[name]().to_device() for name in names}
    floors = {
        case: compile_floor(jax.value_and_grad(task.loss), *task[1:3])
        for case, task in cases.items()
    }
    print_header("Default settings: steps, and milliseconds with their floor", "Method", *cases)
    for method in METHODS:
        cells = []
        for case, task in cases.items():
            solve = jax.jit(partial(jqn.minimize, task.loss, method=method))
            job = partial(solve, task.initial_params, task.args, max_evals=200_000)
            if (result := job()).success:
                times = time_interleaved({"jqn": job, FLOOR: floors[case](result.evals)}, 1)
                cells.append(f"{result.steps}, {1e3 * times['jqn']:.3g} ({1e3 * times[FLOOR]:.3g})")
            else:
                cells.append(f"`{get_status_name(jqn, result.status)}`")
        print_row(f"`{method}`", *cells)
