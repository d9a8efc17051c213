"""The comparisons of batches and of gradients, which several suites share."""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.baselines.jaxopt import solve_jaxopt
from benchmarks.baselines.optax import solve_optax
from benchmarks.baselines.optimistix import solve_optimistix
from benchmarks.harness import (
    FLOOR,
    Job,
    Settings,
    compile_floor,
    make_batch_floor_jobs,
    run_in_threads,
    time_interleaved,
)
from benchmarks.problems import Batch, Bilevel
from benchmarks.solvers import NO_TARGET, solve_jqn

BATCH_MAX_STEPS = 2000
INNER_MAX_STEPS = 5000
MAX_DIRECT_SIZE = 100  # the baselines differentiate by Cholesky up to this n, and by CG above it


def make_batch_job(solve: Callable, batch: Batch, *, is_sequential: bool = False) -> partial:
    """Map `solve(loss, x0, args)` over `batch` with `vmap`, or `lax.map` if `is_sequential`."""

    def solve_batch(initial_params, element_data, shared_data):
        def solve_element(element):
            return solve(batch.loss, element[0], (element[1], shared_data))

        elements = initial_params, element_data
        return (
            jax.lax.map(solve_element, elements)
            if is_sequential
            else jax.vmap(solve_element)(elements)
        )

    return partial(solve_batch, *batch[1:])


def compile_batch(solve: Callable, batch: Batch, *, is_sequential: bool = False) -> partial:
    job = make_batch_job(solve, batch, is_sequential=is_sequential)
    return partial(jax.jit(job.func).lower(*job.args).compile(), *job.args)


def make_batch_floor(batch: Batch, evaluation_counts: jax.Array) -> dict[str, Job]:
    return make_batch_floor_jobs(
        jax.value_and_grad(batch.loss),
        batch.initial_params,
        batch[2:],
        (0, None),
        evaluation_counts,
    )


def solve_to_gtol(solve: Callable, gtol: float, loss, x0, args) -> tuple[jax.Array, jax.Array]:
    """Return the parameters and the evaluation count of the traceable wrapper `solve`."""
    solution = solve(loss, x0, args, BATCH_MAX_STEPS, NO_TARGET, gtol=gtol)
    return solution.params, solution.evals


def get_jqn_wrappers(settings: Settings) -> dict[str, Callable]:
    return {name: partial(solve_jqn, release) for name, release in settings.releases.items()}


def get_batch_baselines(settings: Settings) -> dict[str, bool]:
    """Map each baseline's name to `is_sequential`."""
    variants = {"optax, vmap": False}
    # On an accelerator, `lax.map` would synchronize with the host at each step of each element.
    if jax.default_backend() == "cpu":
        variants["optax, map"] = True
    return settings.select_baselines(variants)


def compile_batch_jobs(batch: Batch, gtol: float, settings: Settings) -> dict[str, Job]:
    """Compile a solve to `gtol` by each release, and by each of `get_batch_baselines`."""

    def make_compilation(solve, is_sequential=False):
        solve_element = partial(solve_to_gtol, solve, gtol)
        return partial(compile_batch, solve_element, batch, is_sequential=is_sequential)

    return run_in_threads(
        {name: make_compilation(solve) for name, solve in get_jqn_wrappers(settings).items()}
        | {
            name: make_compilation(solve_optax, is_sequential)
            for name, is_sequential in get_batch_baselines(settings).items()
        }
    )


def time_batch_jobs(jobs: dict[str, Job], batch: Batch, gtol: float) -> tuple[dict, dict]:
    """Return each solver's seconds, and its count of elements with ‖g‖∞ above `gtol`."""
    compute_grads, unsolved_counts = jax.jit(jax.vmap(jax.grad(batch.loss), (0, 0, None))), {}

    def count_unsolved(name, result):
        if name in jobs:
            norms = np.abs(compute_grads(result[0], *batch[2:])).max(1)
            unsolved_counts[name] = int(np.sum(~(norms <= 1.01 * gtol)))  # 1% for rounding
        return True

    floor_jobs = make_batch_floor(batch, jobs["jqn"]()[1])
    return time_interleaved(jobs | floor_jobs, is_valid=count_unsolved), unsolved_counts


def _solve_inner_with_jqn(solve, loss, x0, args, tolerance, _):
    return solve(loss, x0, args, INNER_MAX_STEPS, gtol=tolerance)


def _solve_inner_with_baseline(solve, loss, x0, args, tolerance, linear_tolerance):
    options = {"linear_tolerance": linear_tolerance, "is_direct": x0.size <= MAX_DIRECT_SIZE}
    return solve(loss, x0, args, INNER_MAX_STEPS, tolerance=tolerance, **options)


_INNER_BASELINES = {
    "jaxopt": partial(_solve_inner_with_baseline, solve_jaxopt),
    "optimistix": partial(_solve_inner_with_baseline, solve_optimistix),
}


def get_inner_solvers(settings: Settings) -> dict[str, Callable]:
    """Each is `solve(loss, x0, args, tolerance, linear_tolerance)` and returns a `Solution`."""
    wrappers = get_jqn_wrappers(settings)
    solvers = {name: partial(_solve_inner_with_jqn, solve) for name, solve in wrappers.items()}
    return solvers | settings.select_baselines(_INNER_BASELINES)


def make_gradient_function(
    problem: Bilevel, solve: Callable, is_sequential: bool = False
) -> Callable:
    """Return a function from the two tolerances to `((outer_loss, counts), gradient)`.

    `counts` has the steps and the evaluations of the inner solve, averaged over a batch.
    """

    def compute_loss(hyperparams, x0, data, tolerances):
        solution = solve(problem.inner_loss, x0, (hyperparams, data), *tolerances)
        return problem.outer_loss(solution.params, data), jnp.stack(solution[1:3])

    def average(outputs):
        return jax.tree.map(lambda rows: rows.mean(0), outputs)

    def compute_mean_loss(*inputs):
        return average(jax.vmap(compute_loss, (None, None, 0, None))(*inputs))

    @jax.jit
    def compute_gradient(hyperparams, x0, data, tolerances):
        loss = compute_mean_loss if problem.is_batch and not is_sequential else compute_loss
        evaluate = partial(jax.value_and_grad(loss, has_aux=True), hyperparams, x0)
        if not is_sequential:
            return evaluate(data, tolerances)
        return average(jax.lax.map(lambda element: evaluate(element, tolerances), data))

    arrays = jax.tree.map(jnp.asarray, (problem.hyperparams, problem.initial_params, problem.data))
    to_device = cache(jnp.asarray)
    return lambda *tolerances: compute_gradient(*arrays, tuple(map(to_device, tolerances)))


def compute_expected_gradient(problem: Bilevel) -> np.ndarray:
    """Return JAXopt's gradient at tight tolerances in float64, which is independent of jqn."""
    with jax.enable_x64(True):
        compute_gradient = make_gradient_function(problem, _INNER_BASELINES["jaxopt"])
        return np.asarray(compute_gradient(1e-9, 1e-10)[1])


def _make_gradient_floor(problem: Bilevel, evaluation_count: float) -> dict[str, Job]:
    """The inner solve's evaluations. The derivative's linear solve is not included."""
    value_and_grad, x0 = jax.value_and_grad(problem.inner_loss), problem.initial_params
    args = problem.hyperparams, problem.data
    if not problem.is_batch:
        return {FLOOR: compile_floor(value_and_grad, x0, args)(evaluation_count)}
    counts = np.full(len(jax.tree.leaves(problem.data)[0]), evaluation_count)
    params = np.broadcast_to(x0, (len(counts), *x0.shape))
    return make_batch_floor_jobs(value_and_grad, params, args, (None, 0), counts)


def time_gradients(
    problem: Bilevel, solvers: dict, expected: np.ndarray, max_error: float
) -> dict[str, float]:
    """Time each solver at its loosest tolerances that give a relative error <= `max_error`.

    On a batch, a baseline's time is the minimum of `vmap` and `lax.map`.
    """
    candidates = [10 ** (-exponent / 2) for exponent in range(2, 27)]
    candidates = [t for t in candidates if max_error * 1e-7 <= t <= max_error * 1e3]
    tight_tolerance = max_error * 1e-5

    def run_trial(compute_gradient, *tolerances):
        """Return whether the gradient is accurate, and the inner solve's step count."""
        try:
            (_, counts), actual = jax.device_get(compute_gradient(*tolerances))
        except jax.errors.JaxRuntimeError:  # Optimistix raises if its linear solve fails
            return False, 0
        return np.linalg.norm(actual - expected) <= max_error * np.linalg.norm(expected), counts[0]

    def find_job(compute_gradient, has_linear_tolerance):
        for tolerance in candidates:
            is_accurate, step_count = run_trial(compute_gradient, tolerance, tight_tolerance)
            if is_accurate:
                linear_tolerances = (
                    t
                    for t in candidates
                    if has_linear_tolerance and run_trial(compute_gradient, tolerance, t)[0]
                )
                return partial(
                    compute_gradient, tolerance, next(linear_tolerances, tight_tolerance)
                )
            if step_count >= INNER_MAX_STEPS:  # a tighter tolerance would repeat this run
                break
        return None

    searches, is_iterative = {}, problem.initial_params.size > MAX_DIRECT_SIZE
    for name, solve in solvers.items():
        variants = {name: False}
        if problem.is_batch and name in _INNER_BASELINES:
            variants[f"{name}/map"] = True
        for variant, is_sequential in variants.items():
            function = make_gradient_function(problem, solve, is_sequential)
            searches[variant] = partial(
                find_job, function, is_iterative and name in _INNER_BASELINES
            )
    jobs = {name: job for name, job in run_in_threads(searches).items() if job}
    if "jqn" in jobs:
        (_, (_, evaluation_count)), _ = jobs["jqn"]()
        jobs |= _make_gradient_floor(problem, float(evaluation_count))
    return time_interleaved(jobs)
