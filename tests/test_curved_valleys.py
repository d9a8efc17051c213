"""Float32 fits in valleys whose curvature is below eps times the largest: no false success.

The models and the initial points are those of NIST problems, with simulated data. The
expected cost comes from SciPy in float64.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jqn

pytestmark = pytest.mark.parametrize("dtype", ["float32"], indirect=True)


class Fit(NamedTuple):
    predict: Callable
    x: np.ndarray
    true_params: list[float]
    noise: float
    start: list[float]
    start_count: int = 30


BENNETT5 = Fit(
    lambda xp, p, x: p[0] * (p[1] + x) ** (-1 / p[2]),
    np.linspace(7.4, 12.3, 154),
    [-2523, 46.7, 0.932],
    2e-3,
    [-1500, 45, 0.85],
)
MGH10 = Fit(
    lambda xp, p, x: p[0] * xp.exp(p[1] / (x + p[2])),
    np.linspace(50, 125, 16),
    [5.6e-3, 6181, 345],
    2.6,
    [2, 4e5, 2.5e4],
)
MGH17 = Fit(
    lambda xp, p, x: p[0] + p[1] * xp.exp(-p[3] * x) + p[2] * xp.exp(-p[4] * x),
    np.linspace(0, 320, 33),
    [0.375, 1.94, -1.46, 0.0129, 0.0221],
    1.4e-3,
    [50, 150, -100, 1, 2],
)
HAHN1 = Fit(
    lambda xp, p, x: xp.polyval(p[3::-1], x) / (1 + x * xp.polyval(p[:3:-1], x)),
    np.linspace(14, 850, 236),
    [1.078, -0.1227, 4.086e-3, -1.426e-6, -5.761e-3, 2.405e-4, -1.231e-7],
    0.08,
    [10, -1, 0.05, -1e-5, -0.05, 1e-3, -1e-6],
)
RAT43 = Fit(
    lambda xp, p, x: p[0] / (1 + xp.exp(p[1] - p[2] * x)) ** (1 / p[3]),
    np.linspace(1, 15, 15),
    [700, 5.28, 0.76, 1.28],
    28,
    [100, 10, 1, 1],
)
ECKERLE4 = Fit(
    lambda xp, p, x: p[0] / p[1] * xp.exp(-0.5 * ((x - p[2]) / p[1]) ** 2),
    np.linspace(400, 500, 35),
    [1.55, 4.1, 451.5],
    5e-3,
    [1, 10, 500],
)


def solve_fits(fit, method, extra_count=0, uses_differences=False, is_local=False, **options):
    """The results from perturbed initial points, and each cost over the least one.

    `extra_count` further variables, each with a parabola of its own, rule out a dense model.
    With `is_local`, the least cost is that of the basin in which each solve has ended.
    """
    rng = np.random.default_rng(0)
    y = fit.predict(np, fit.true_params, fit.x) + fit.noise * rng.normal(size=len(fit.x))
    starts = fit.start * rng.uniform(0.97, 1.03, (fit.start_count, len(fit.start)))

    def compute_residuals(p, x, y, xp=jnp):
        return fit.predict(xp, p, x) - y

    def loss(params, *args):
        if uses_differences:  # as any loss with a `while_loop` does
            zero = jax.lax.stop_gradient(0 * params[0])
            params *= jax.lax.while_loop(lambda a: a < 1, lambda a: a + 1, zero)
        extra_cost = jnp.sum(centers * (params[size:] - centers) ** 2) * fit.noise**2 * len(fit.x)
        return jnp.sum(compute_residuals(params[:size], *args) ** 2) + extra_cost

    size, centers = len(fit.start), np.linspace(1, 2, extra_count)
    starts = np.c_[starts, np.ones((fit.start_count, extra_count))]
    function = compute_residuals if method == "least_squares" else loss
    args = fit.x, y
    results = jax.vmap(lambda p: jqn.minimize(function, p, args, method, **options))(starts)

    def find_least_cost(start):
        return (
            2
            * scipy.optimize.least_squares(
                compute_residuals,
                start,
                "cs",
                x_scale="jac",
                ftol=1e-14,
                gtol=None,
                args=(*args, np),
            ).cost
        )

    params, least_costs = np.array(results.params[:, :size], float), np.ones(fit.start_count)
    with np.errstate(all="ignore"):
        least_costs *= find_least_cost(fit.true_params)
        if is_local:
            least_costs[results.success] = list(map(find_least_cost, params[results.success]))
        residuals = [compute_residuals(p, *args, np) for p in params]
    return results, np.sum(np.square(residuals), 1) / least_costs


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("lbfgs", {}),
        ("lbfgs", {"bounds": (np.array([-1e4, 0, 0.1]), np.array([0, 100, 10]))}),
        ("bfgs", {}),
        ("least_squares", {}),
        ("lbfgs", {"extra_count": 100}),
        ("lbfgs", {"uses_differences": True}),
    ],
    ids=["lbfgs", "bounded", "bfgs", "least_squares", "many_variables", "differences"],
)
def test_a_curved_valley_is_followed_to_its_minimum(dtype, method, options):
    results, cost_ratios = solve_fits(BENNETT5, method, **options)
    assert cost_ratios.max() < 1.05  # the noise limit of the cost
    assert results.success.mean() >= 0.85


@pytest.mark.slow
@pytest.mark.parametrize("extra_count", [20, 100])
def test_a_valley_among_many_variables_is_searched_by_differences(dtype, extra_count):
    results, cost_ratios = solve_fits(BENNETT5, "lbfgs", extra_count, uses_differences=True)
    assert np.sum(cost_ratios[results.success] > 1.05) <= 1
    assert results.success.mean() >= 0.85


@pytest.mark.slow
@pytest.mark.parametrize("fit", [HAHN1, MGH10], ids=["flat_toward_infinity", "overflowing_scale"])
def test_differences_seldom_end_far_up_a_valley(dtype, fit):
    fit = fit._replace(start_count=100)
    results, cost_ratios = solve_fits(fit, "lbfgs", uses_differences=True, is_local=True)
    assert results.success.mean() >= 0.5
    assert np.sum(cost_ratios[results.success] > 1.5) <= 2


@pytest.mark.slow
def test_a_nonlinear_probe_is_no_noise_that_allows_a_rise(dtype):
    options = {"trace": True, "max_steps": 600}
    fit = MGH10._replace(start_count=100)
    results, _ = solve_fits(fit, "lbfgs", extra_count=100, uses_differences=True, **options)
    is_recorded = np.arange(601) <= results.steps[:, None]
    lowest_values = np.where(is_recorded, results.trace.value, np.inf).min(1)
    assert np.max(results.value / lowest_values) < 1.05


@pytest.mark.parametrize("fit", [MGH10, MGH17], ids=["MGH10", "MGH17"])
def test_a_distant_start_is_solved_or_fails(dtype, fit):
    results, cost_ratios = solve_fits(fit, "least_squares")
    assert results.success.any() and cost_ratios[results.success].max() < 1.02


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "extra_count", "max_false_count"),
    [(MGH17._replace(start_count=150), 0, 0), (RAT43, 100, 0), (HAHN1, 100, 1), (MGH10, 100, 1)],
    ids=["plateau", "sigmoid_tail", "flat_toward_infinity", "overflowing_scale"],
)
def test_lbfgs_succeeds_only_at_a_minimum(dtype, fit, extra_count, max_false_count):
    results, cost_ratios = solve_fits(fit, "lbfgs", extra_count, is_local=True)
    assert results.success.mean() >= 0.1
    assert np.sum(cost_ratios[results.success] > 1.1) <= max_false_count


@pytest.mark.slow
@pytest.mark.optimized
def test_the_valley_of_a_costly_loss_is_searched(dtype):
    fit = BENNETT5._replace(x=np.linspace(7.4, 12.3, 10_000), start_count=6)
    results, cost_ratios = solve_fits(fit, "lbfgs", extra_count=100)
    assert results.success.any() and cost_ratios[results.success].max() < 1.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "extra_count", "uses_differences"),
    [(ECKERLE4._replace(noise=1e-4), 0, False), (RAT43, 100, True)],
    ids=["peak", "sigmoid_by_differences"],
)
def test_a_tail_is_no_success(dtype, fit, extra_count, uses_differences):
    """On a tail the prediction is constant."""
    results, _ = solve_fits(fit._replace(start_count=100), "lbfgs", extra_count, uses_differences)
    params = np.array(results.params[results.success, : len(fit.start)], float)
    with np.errstate(all="ignore"):
        ranges = np.array([np.ptp(fit.predict(np, p, fit.x)) for p in params])
    assert len(params) >= 70
    assert np.sum(ranges < 1e-4 * np.ptp(fit.predict(np, fit.true_params, fit.x))) <= 2


@pytest.mark.slow
def test_the_search_ends_if_a_variable_has_grown_by_over_the_inverse_of_eps(dtype):
    fit = ECKERLE4._replace(start=[1.5, 6, 510], start_count=200)
    results, _ = solve_fits(fit, "lbfgs", max_evals=3000)
    is_far_out = abs(results.params[:, 0]) > 1e8
    assert is_far_out.any() and results.evals[is_far_out].max() < 1000


def test_cancelling_terms_are_separated(dtype):
    """Two nearly equal exponentials with large opposite amplitudes imitate t exp(−t)."""
    fit = MGH17._replace(start=[0.38, 60, -59.5, 0.0166, 0.0168])
    results, cost_ratios = solve_fits(fit, "least_squares")
    assert np.mean(results.success & (cost_ratios < 1.02)) >= 0.9


def test_a_curved_set_of_minima_is_a_success(dtype):
    fit = BENNETT5._replace(
        predict=lambda xp, p, x: p[0] * p[1] * x + p[2], true_params=[2, 3, 1], start=[1, 1, 0]
    )
    results, cost_ratios = solve_fits(fit, "lbfgs")
    assert results.success.all() and cost_ratios.max() < 1.01
    assert np.allclose(results.params[:, :2], 6**0.5, rtol=0.1)  # no drift along the set
