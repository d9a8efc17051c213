"""Record f* of the timed tasks, so that a run neither recomputes it nor depends on jqn for it."""

import json

import jax

import jqn
from benchmarks.baselines.scipy import make_scipy_solver
from benchmarks.harness import Settings, print_header, print_row
from benchmarks.problems import count_params
from benchmarks.problems.holdout import HOLDOUT_TASKS
from benchmarks.problems.survey import SURVEY_TASKS
from benchmarks.problems.tasks import REAL_TASKS, SMALL_TASKS
from benchmarks.solvers import NO_TARGET
from benchmarks.target import MINIMA_PATH, compute_checksum, read_minima

SCIPY_MAX_STEPS, SCIPY_LARGE_MAX_STEPS = 3000, 400
MIN_LARGE_SIZE = 50_000


def record_minima(settings: Settings) -> None:
    """f* is the lower of jqn's final loss and that of L-BFGS-B with zero tolerances.

    A gap near or above the target shows that the two ended in different local minima.
    """
    if settings.dtype != "float64":
        return
    records, cases = read_minima(), HOLDOUT_TASKS | REAL_TASKS | SMALL_TASKS | SURVEY_TASKS
    print_header("Final (f - f*) / (f₀ - f*)", "Case", "f*", "jqn", "scipy")
    for case, make_task in settings.select_cases(cases).items():
        task = make_task()
        if task.min_value is not None:
            continue
        loss, x0, args = (device_task := task.to_device())[:3]
        is_large = count_params(task) >= MIN_LARGE_SIZE
        max_steps = SCIPY_LARGE_MAX_STEPS if is_large else SCIPY_MAX_STEPS
        solutions = (
            jqn.lbfgs(loss, x0, args),
            make_scipy_solver(device_task)(max_steps, NO_TARGET),
        )
        evaluate = jax.jit(loss)
        values = [float(evaluate(solution.params, *args)) for solution in solutions]
        min_value = min(values)
        initial_gap = float(evaluate(x0, *args)) - min_value
        print_row(
            case, f"{min_value:.10g}", *(f"{(f - min_value) / initial_gap:.1e}" for f in values)
        )
        records[case] = {"checksum": compute_checksum(task), "f_lowest_known": min_value}
        lines = (f"  {json.dumps(name)}: {json.dumps(records[name])}" for name in sorted(records))
        MINIMA_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
        jax.clear_caches()
