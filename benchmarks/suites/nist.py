"""NIST's nonlinear regressions: six initial points for each of the 27 datasets."""

import collections
import statistics
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jqn
from benchmarks.baselines.scipy import make_scipy_fitter
from benchmarks.harness import (
    VERDICTS,
    Settings,
    get_status_name,
    get_verdict,
    print_header,
    print_row,
)
from benchmarks.problems import nist
from jqn.methods import LEAST_SQUARES_NAME

FALSE_SUCCESS_FRACTION = 0.01  # the relative decrease, beyond the margin, that refutes a success


def _classify_result(dataset: nist.Dataset, margin: float, fit: Callable, result) -> str:
    """Evaluate in float64. `fit` is from `make_scipy_fitter`."""
    params, data = np.asarray(result.params, float), (dataset.x, dataset.y)

    def compute_sum_of_squares(params):
        return np.sum(np.square(np.asarray(dataset.compute_residuals(jnp.asarray(params), *data))))

    def can_decrease():
        try:
            lower_value = compute_sum_of_squares(fit(1e-15, params, *data))
        except ValueError:  # the residuals or the Jacobian are not finite
            return True
        return value - lower_value > margin + FALSE_SUCCESS_FRACTION * value

    with jax.enable_x64(True):
        value = compute_sum_of_squares(params)
        return get_verdict(value <= dataset.certified_value + margin, result.success, can_decrease)


def _solve(release, method, dataset, x0, x, y):
    if method == LEAST_SQUARES_NAME:
        return release.least_squares(dataset.compute_residuals, x0, (x, y))

    def loss(params, x, y):
        return jnp.sum(dataset.compute_residuals(params, x, y) ** 2)

    return release.minimize(loss, x0, (x, y), method=method)


def _count_digits(actual, expected) -> float:
    """The least number of correct digits. Sorting allows for terms that swap or change sign."""
    actual, expected = (np.sort(np.abs(np.asarray(array, float))) for array in (actual, expected))
    return float(-np.log10(np.max(np.abs(actual / expected - 1)) + 1e-16))


def _compare_with_certified(dataset: nist.Dataset, params) -> tuple[float, float]:
    data = dataset.x, dataset.y
    errors = jqn.standard_errors(dataset.compute_residuals, params, data, least_squares=True)
    return (
        _count_digits(params, dataset.certified_params),
        _count_digits(errors, dataset.certified_errors),
    )


def run_nist(settings: Settings) -> None:
    labels = {name: collections.defaultdict(list) for name in settings.releases}
    evaluation_counts, digits = collections.defaultdict(list), collections.defaultdict(list)
    for case in settings.select_cases(nist.MODELS):
        dataset = nist.load_dataset(settings.nist_data, case, settings.seed)
        margin = dataset.compute_margin(settings.dtype)
        fit = make_scipy_fitter(dataset.compute_residuals)
        for name, release in settings.releases.items():
            solve = jax.jit(partial(_solve, release, settings.method, dataset))
            for index, x0 in enumerate(dataset.initial_points):
                result = solve(*map(jnp.array, (x0, dataset.x, dataset.y)))
                verdict = _classify_result(dataset, margin, fit, result)
                labels[name][verdict].append(
                    f"{case}[{index}] {get_status_name(release, result.status)}"
                )
                evaluation_counts[name].append(int(result.evals))
                if settings.method == LEAST_SQUARES_NAME and verdict == "solved":
                    digits[case].append(_compare_with_certified(dataset, result.params))
        jax.clear_caches()

    columns = ["Runs", "Solved", "False successes", "False failures", "Median evals"]
    print_header(f"NIST, {settings.method}", "Solver", *columns)
    for name, counts in evaluation_counts.items():
        solved, false_failures, false_successes = (len(labels[name][v]) for v in VERDICTS[:3])
        print_row(
            name,
            len(counts),
            solved + false_failures,
            false_successes,
            false_failures,
            statistics.median(counts),
        )
    print()
    for name, runs in labels.items():
        for verdict in filter(runs.get, VERDICTS[1:]):
            print(f"- {name}, {verdict}: {', '.join(runs[verdict])}")
    for index, label in enumerate(["parameters", "standard errors"] if digits else []):
        lowest = sorted(
            (np.nan_to_num(runs)[:, index].min(), case) for case, runs in digits.items()
        )
        listed = ", ".join(f"{case} {count:.1f}" for count, case in lowest[:5])
        print(f"- Fewest correct digits of the {label}: {listed}")
