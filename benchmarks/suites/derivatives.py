"""The value and gradient of bilevel objectives."""

from functools import cache, partial

import jax

import jqn
from benchmarks.comparisons import (
    compute_expected_gradient,
    get_inner_solvers,
    make_gradient_function,
    time_gradients,
)
from benchmarks.harness import (
    FLOOR,
    Settings,
    Table,
    make_cold_floor_job,
    make_cold_job,
    time_first_calls,
)
from benchmarks.problems import count_params
from benchmarks.problems.bilevel import BILEVEL_PROBLEMS
from benchmarks.solvers import solve_jqn
from benchmarks.target import TOLERANCE

LOOSE_TOLERANCE = 1e9  # ends the iterations immediately, so that only compilation is timed


@cache  # shared by the dtypes
def _compute_expected_gradient(case: str):
    return compute_expected_gradient(BILEVEL_PROBLEMS[case]())


def run_gradients(settings: Settings) -> None:
    max_error, solvers = TOLERANCE[settings.dtype], get_inner_solvers(settings)
    solvers["jqn defaults"] = lambda loss, x0, args, *_: solve_jqn(jqn, loss, x0, args)
    with Table(f"Milliseconds for a gradient with relative error {max_error:g}", solvers) as table:
        for case, make_problem in settings.select_cases(BILEVEL_PROBLEMS).items():
            problem = make_problem()
            times = time_gradients(problem, solvers, _compute_expected_gradient(case), max_error)
            table.add_row(case, count_params(problem), times)


def run_first_calls(settings: Settings) -> None:
    solvers = get_inner_solvers(settings)
    with Table("Seconds for the first call of a gradient", solvers, unit=1) as table:
        for case, make_problem in settings.select_cases(BILEVEL_PROBLEMS).items():
            problem, jobs = make_problem(), {}
            for name, solve in solvers.items():
                make_function = partial(make_gradient_function, problem, solve)
                jobs[name] = make_cold_job(make_function, LOOSE_TOLERANCE, LOOSE_TOLERANCE)
            data = jax.tree.map(lambda x: x[0], problem.data) if problem.is_batch else problem.data
            args = problem.hyperparams, data
            jobs[FLOOR] = make_cold_floor_job(problem.inner_loss, problem.initial_params, args)
            table.add_row(case, count_params(problem), time_first_calls(jobs))
