"""`jqn.least_squares` under its default rule, beside other fitters at equal accuracy.

Each baseline gets the loosest tolerance at which its parameters are within `ACCURACY` of the
minimizer, and jqn must be within that too.
"""

import functools
import importlib.util
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jqn
from benchmarks.baselines.nlsq import make_nlsq_fitter
from benchmarks.baselines.optimistix import fit_optimistix
from benchmarks.baselines.scipy import make_scipy_fitter
from benchmarks.harness import (
    FLOOR,
    Settings,
    Table,
    compile_floor,
    make_batch_floor_jobs,
    time_call,
    time_interleaved,
)
from benchmarks.problems import least_squares as problems

# The error of a parameter vector, relative to its norm, for 99% of the fits.
ACCURACY = {"float64": 1e-7, "float32": 1e-3}
TOLERANCES = {"float64": 10.0 ** -np.arange(5, 16), "float32": 10.0 ** -np.arange(2, 8)}
SINGLE_FITS = [
    ("enzyme", 20),
    ("decay", 100),
    ("oscillation", 1_000),
    ("three_peaks", 10_000),
    ("peak", 100_000),
    ("decay", 1_000_000),
]
# The curve, its rows and the batch size.
BATCHES = [("enzyme", 12, 100_000), ("decay", 50, 10_000), ("peak", 64, 4_096)]
BATCHES += [("three_peaks", 128, 1_000)]
# Bounds at these multiples of the nominal parameters hold some parameter in most fits.
BOUND_FACTORS = 0.8, 1.2
NETWORK_GRID_SIDES = 24, 32


def _fit_with_jqn(residual_fn, bounds, x0, x, y):
    result = jqn.least_squares(residual_fn, x0, (x, y), bounds=bounds)
    return result.params, result.evals


def _get_single_baselines(residual_fn, settings: Settings) -> dict:
    baselines = settings.select_baselines(
        {
            "optimistix": jax.jit(functools.partial(fit_optimistix, residual_fn)),
            "scipy lm": make_scipy_fitter(residual_fn, method="lm"),
            "scipy trf": make_scipy_fitter(residual_fn),
        }
    )
    # Importing nlsq enables float64.
    if baselines and settings.dtype == "float64" and importlib.util.find_spec("nlsq"):
        baselines["nlsq"] = make_nlsq_fitter(residual_fn)
    return baselines


def _find_minimizers(curve, x0, x, ys, bounds=None) -> np.ndarray:
    """By SciPy, in float64."""
    with jax.enable_x64(True):
        fit = make_scipy_fitter(curve.compute_residuals, bounds=bounds or (-np.inf, np.inf))
        return np.array([fit(1e-15, x0, np.asarray(x, float), np.asarray(y, float)) for y in ys])


def _is_accurate(params, minimizers, dtype) -> bool:
    """`minimizers` are those of the first fits."""
    params = np.atleast_2d(params)[: len(minimizers)]
    errors = np.linalg.norm(params - minimizers, axis=1) / np.linalg.norm(minimizers, axis=1)
    return np.mean(errors <= ACCURACY[dtype]) >= 0.99


def _calibrate(baselines, inputs, minimizers, dtype) -> dict:
    """Return a job for each baseline that reaches the accuracy."""
    jobs = {}
    for name, fit in baselines.items():
        candidates = (functools.partial(fit, tolerance, *inputs) for tolerance in TOLERANCES[dtype])
        if job := next((j for j in candidates if _is_accurate(j(), minimizers, dtype)), None):
            jobs[name] = job
    return jobs


def run_single_fits(settings: Settings) -> None:
    columns = ["jqn", *_get_single_baselines(lambda p: p, settings)]
    with Table("Milliseconds for one jitted fit", columns, detail_columns=["Rows"]) as table:
        for case, row_count in SINGLE_FITS:
            if not settings.is_selected(f"{case}_{row_count}"):
                continue
            curve = problems.CURVES[case]
            x0, x, y = map(jnp.asarray, (curve.nominal_params, *curve.make_data(row_count, 1)))
            inputs, minimizers = (x0, x, y[0]), _find_minimizers(curve, x0, x, y)
            fit = jax.jit(functools.partial(_fit_with_jqn, curve.compute_residuals, None))
            params, evaluation_count = fit(*inputs)
            is_accurate = _is_accurate(params, minimizers, settings.dtype)
            jobs = {"jqn": functools.partial(fit, *inputs)} if is_accurate else {}
            baselines = _get_single_baselines(curve.compute_residuals, settings)
            jobs |= _calibrate(baselines, inputs, minimizers, settings.dtype)
            make_floor_job = compile_floor(jax.value_and_grad(curve.compute_cost), x0, inputs[1:])
            jobs[FLOOR] = make_floor_job(evaluation_count)
            table.add_row(case, len(x0), time_interleaved(jobs), row_count)


def run_batches(settings: Settings) -> None:
    columns = ["jqn", *settings.select_baselines({"optimistix": None})]
    details = ["Rows", "Batch size", "Bounds"]
    with Table("Milliseconds for a batch of fits", columns, detail_columns=details) as table:
        for case, row_count, batch_size in BATCHES:
            if not settings.is_selected(case):
                continue
            curve = problems.CURVES[case]
            data = curve.make_data(row_count, batch_size)
            x0, x, y = inputs = tuple(map(jnp.asarray, (curve.nominal_params, *data)))
            fit = functools.partial(fit_optimistix, curve.compute_residuals)
            baselines = {"optimistix": jax.jit(jax.vmap(fit, (None, None, None, 0)))}
            minimizers = _find_minimizers(curve, x0, x, y[:100])
            baseline_jobs = _calibrate(
                settings.select_baselines(baselines), inputs, minimizers, settings.dtype
            )
            box = tuple(factor * np.array(curve.nominal_params) for factor in BOUND_FACTORS)
            for bounds in (None, (np.minimum(*box), np.maximum(*box))):
                fit = functools.partial(_fit_with_jqn, curve.compute_residuals, bounds)
                job = functools.partial(jax.jit(jax.vmap(fit, (None, None, 0))), *inputs)
                expected = _find_minimizers(curve, x0, x, y[:100], bounds) if bounds else minimizers
                params, evaluation_counts = job()
                jobs = {"jqn": job} if _is_accurate(params, expected, settings.dtype) else {}
                jobs |= make_batch_floor_jobs(
                    jax.value_and_grad(curve.compute_cost),
                    params,
                    (x, y),
                    (None, 0),
                    evaluation_counts,
                )
                times, group = time_interleaved(jobs | baseline_jobs), "yes" if bounds else "no"
                details = row_count, batch_size, group
                table.add_row(case, len(x0), times, *details, group=f"bounds: {group}")


def run_network(settings: Settings) -> None:
    """The time that `least_squares` needs for the final loss of `jqn.lbfgs` under its defaults."""
    residual_fn, compute_cost = problems.compute_poisson_residuals, problems.compute_poisson_cost
    title, details = "Seconds for a physics-informed network", ["Rows", "Loss", "Steps"]
    with Table(title, ["jqn", "lbfgs"], unit=1, detail_columns=details) as table:
        for side in NETWORK_GRID_SIDES:
            if not settings.is_selected(f"poisson_{side}"):
                continue
            layers, points = jax.tree.map(jnp.asarray, problems.make_poisson_network(side))
            jqn.lbfgs(compute_cost, layers, points, max_steps=1)
            lbfgs_time, lbfgs = time_call(
                functools.partial(jqn.lbfgs, compute_cost, layers, points)
            )
            solver = jqn.solver(residual_fn, points, method="least_squares")
            jax.block_until_ready(solver.step(solver.init(layers)))

            def run_to_loss(solver=solver, layers=layers, loss=lbfgs.value):
                states = itertools.accumulate(
                    itertools.repeat(None), lambda s, _: solver.step(s), initial=solver.init(layers)
                )
                return next(state for state in states if state.value <= loss or state.done)

            seconds, state = time_call(run_to_loss)
            times = {"lbfgs": lbfgs_time} | ({"jqn": seconds} if state.value <= lbfgs.value else {})
            make_floor_job = compile_floor(jax.value_and_grad(compute_cost), layers, points)
            times[FLOOR] = time_call(make_floor_job(solver.result(state).evals))[0]
            size = sum(leaf.size for leaf in jax.tree.leaves(layers))
            steps = f"{state.steps}, {lbfgs.steps}"
            table.add_row("poisson", size, times, side**2, f"{lbfgs.value:.1e}", steps)
