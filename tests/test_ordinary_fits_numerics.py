"""Seeded families of fits with ill conditioning, extreme initial values, or inexact evaluations."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from fit_families import (
    assert_rate,
    assert_solved,
    get_element,
    make_family,
    parametrize_solvers,
    solve_family,
)

import jqn
from jqn import Status

# The mean and the standard deviation of the uncentered columns.
UNCENTERED_COLUMNS = {
    "offset": ([1000, 1000, 1000], [1, 1, 1]),
    "coordinates": ([51.5, 13.4], [0.08, 0.05]),
    "year": ([1995], [6]),
    "timestamp": ([1.6e9], [2e7]),
}


def mean_squared_error(weights, x, y):
    return jnp.mean((x @ weights - y) ** 2)


def solve_regressions(method, means, deviations, row_count=150, column_count=5, seed_count=50):
    """Return the batch and its losses over the least-squares minima, evaluated in float64."""

    def make_problem(rng):
        x = rng.normal(size=(row_count, column_count - 1))
        y = 2 + x @ rng.normal(size=column_count - 1) + 0.5 * rng.normal(size=row_count)
        x[:, : len(means)] = means + deviations * x[:, : len(means)]
        x, y = (array.astype(np.float32).astype(float) for array in (x, y))
        standardized = np.c_[(x - x.mean(0)) / x.std(0), np.ones(row_count)]
        min_value = np.linalg.lstsq(standardized, y)[1][0] / row_count
        return np.zeros(column_count), (np.c_[x, np.ones(row_count)], y), min_value

    starts, (x, y), min_values = make_family(make_problem, seed_count if column_count < 100 else 30)
    batch = solve_family(mean_squared_error, starts, (x, y), method)
    return batch, np.mean((np.matvec(x, batch.params) - y) ** 2, axis=1) / min_values


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32", "lbfgs-float64", "bfgs-float32")
@pytest.mark.parametrize("kind", UNCENTERED_COLUMNS)
def test_uncentered_features_are_solved(dtype, method, kind):
    batch, loss_ratios = solve_regressions(method, *UNCENTERED_COLUMNS[kind])
    assert_solved(batch, loss_ratios < 1.01)


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_solvers("lbfgs-float32")
def test_uncentered_features_among_many_are_solved(dtype, method):
    batch, loss_ratios = solve_regressions(method, *UNCENTERED_COLUMNS["coordinates"], 400, 200)
    assert_solved(batch, loss_ratios < 1.01, 0.96)


@parametrize_solvers("lbfgs-float32")
def test_unresolvable_features_are_solved_or_reported_as_ill_conditioned(dtype, method):
    """The columns vary by 16 ulps, so the rounding error of x @ weights is near the residual."""
    batch, loss_ratios = solve_regressions(method, [1e6, 1e6], [1, 1])
    assert_rate((loss_ratios < 1.1) | ~batch.success, 1, batch)
    assert_rate(batch.success | (batch.status == Status.ILL_CONDITIONED), 0.9, batch)


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32")
@pytest.mark.parametrize("column_count", [1, 2])
def test_unresolvable_features_seldom_hide_a_decrease(dtype, method, column_count):
    means, deviations = [1e6] * column_count, [1] * column_count
    batch, loss_ratios = solve_regressions(method, means, deviations, seed_count=600)
    assert_rate((loss_ratios < 1.1) | ~batch.success, 0.993, batch)
    assert_rate(batch.success | (batch.status == Status.ILL_CONDITIONED), 0.99, batch)


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_solvers("lbfgs-float32", "bfgs-float32")
def test_no_step_increases_the_loss_after_a_huge_initial_value(dtype, method):
    first, second = np.triu_indices(9, 1)

    def lennard_jones_energy(positions):
        squared_distances = jnp.sum((positions[first] - positions[second]) ** 2, axis=1)
        return jnp.sum(squared_distances**-6 - 2 * squared_distances**-3)

    def make_positions(rng):
        positions = rng.uniform(-1.1, 1.1, size=(9, 3))
        positions[1] = positions[0] + rng.uniform(0.03, 0.15, 3)  # an energy of 1e7 to 1e15
        return positions

    starts = make_family(make_positions, 100)
    batch = solve_family(lennard_jones_energy, starts, (), method, trace=True, max_steps=400)
    values = batch.trace.value
    increases = np.diff(values) / np.maximum(abs(values[:, :-1]), 1)
    assert_rate(np.nanmax(increases, axis=1) < 1e-4, 1, batch)
    assert_rate(batch.value <= np.nanmin(values, axis=1) + 1e-3, 1, batch)
    assert_rate(batch.value < -1, 0.95, batch)


@parametrize_solvers("lbfgs-float32", "lbfgs-float64", "cg-float64")
def test_extrapolation_ends_in_the_nearest_basin(dtype, method):
    def loss(x, amplitude, frequency):
        return amplitude * jnp.cos(frequency * x)

    def make_problem(rng):
        frequency, phase = 10 ** rng.uniform(-1, 1), rng.choice([-1, 1]) * rng.uniform(0.02, 0.6)
        return phase / frequency, (10 ** rng.uniform(-2, 2), frequency), np.sign(phase) * np.pi

    starts, args, expected_phases = make_family(make_problem, 100)
    batch = solve_family(loss, starts, args, method)
    assert_rate(batch.success, 0.98, batch)
    assert_rate(abs(batch.params * args[1] - expected_phases) < 1e-2, 0.95, batch)


@pytest.mark.slow
def test_distant_minimum_takes_a_few_dozen_evaluations():
    def loss(x, center):
        return jnp.sum((x - center) ** 2 * np.array([1, 2, 5]))

    def make_problem(rng):
        return rng.normal(size=3), (1e7 * rng.normal(size=3),)

    starts, args = make_family(make_problem, 50)
    batch = solve_family(loss, starts, args, "lbfgs")
    assert_solved(batch, abs(batch.params - args[0]).max(1) < 1)
    assert_rate(batch.evals <= 60, 0.98, batch)


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32")
def test_noise_of_a_float32_cholesky_factor(dtype, method):
    def compute_loss(log_params, squared_distances, y, xp=jnp):
        variance, length, noise = xp.exp(log_params)
        kernel = variance * xp.exp(-0.5 * squared_distances / length**2) + noise * xp.eye(len(y))
        factor = xp.linalg.cholesky(kernel)
        whitened = (jax.scipy if xp is jnp else scipy).linalg.solve_triangular(
            factor, y, lower=True
        )
        return 0.5 * whitened @ whitened + xp.log(xp.diag(factor)).sum()

    def make_problem(rng):
        x = rng.uniform(0, 5, 70)
        args = (x[:, None] - x) ** 2, np.cos(1.7 * x) + 0.04 * rng.normal(size=70)
        reference = scipy.optimize.minimize(compute_loss, [0, 0, -6], (*args, np), tol=1e-3)
        return np.array([0.0, 0.0, -2.0]), args, reference.fun

    starts, args, expected = make_family(make_problem, 30)
    batch = solve_family(compute_loss, starts, args, method, max_evals=200)
    assert_solved(batch, abs(batch.value - expected) < 0.2, 0.93)
    assert np.median(batch.evals) <= 80


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32")
def test_noise_of_reduced_precision_products(dtype, method):
    def round_mantissa(array):
        return jax.lax.reduce_precision(array, exponent_bits=8, mantissa_bits=10)

    def evaluate(weights, x, y):
        """Round the operands of each product to TensorFloat-32."""
        residuals = round_mantissa(x) @ round_mantissa(weights) - y
        return jnp.mean(residuals**2), 2 / len(y) * round_mantissa(residuals) @ round_mantissa(x)

    def make_problem(rng):
        x = rng.normal(size=(90, 8)) + 0.5
        y = x @ rng.normal(size=8) + 0.5 * rng.normal(size=90)
        return np.zeros(8), (x, y), np.linalg.lstsq(x, y)[1][0] / 90

    starts, args, expected = make_family(make_problem, 50)
    batch = solve_family(evaluate, starts, args, method, value_and_grad=True)
    assert_solved(batch, np.isclose(batch.value, expected, rtol=5e-3), 0.94)
    assert np.median(batch.evals) <= 80


@pytest.mark.slow
@pytest.mark.optimized
def test_noise_of_an_adaptive_ode_solver():
    times = np.linspace(0.5, 12, 24)

    def loss(params, y):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, u, params: params[0] * u * (1 - u / params[1])),
            diffrax.Bosh3(),
            t0=0,
            t1=12,
            dt0=0.1,
            y0=params[2],
            args=params,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-8),
            max_steps=256,
            throw=False,
        )
        return jnp.sum((solution.ys - y) ** 2)

    def compute_logistic_curve(params):
        rate, capacity, initial = params
        return capacity / (1 + (capacity / initial - 1) * np.exp(-rate * times))

    def make_problem(rng):
        params = rng.uniform([0.6, 4, 0.3], [1.2, 8, 0.6])
        y = compute_logistic_curve(params) + 0.1 * rng.normal(size=24)
        reference = scipy.optimize.least_squares(lambda p: compute_logistic_curve(p) - y, params)
        return params * rng.uniform(0.8, 1.2, 3), (y,), 2 * reference.cost

    starts, args, expected = make_family(make_problem, 30)
    batch = solve_family(loss, starts, args, "lbfgs", max_evals=200)
    assert_solved(batch, np.isclose(batch.value, expected, rtol=2e-3), 0.93)
    assert np.median(batch.evals) <= 80


def evaluate_with_gradient_error(weights, x, y, penalty_error, gradient_scales):
    value, grad = jax.value_and_grad(mean_squared_error)(weights, x, y)
    ridge_grad = gradient_scales * weights
    return value + 0.5 * (1 - penalty_error) * weights @ weights, grad + ridge_grad


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32", "lbfgs-float64", "bfgs-float64")
@pytest.mark.parametrize(
    ("penalty_error", "gradient_scales"),
    [(0.3, [1.0, 1.0, 1.0, 1.0]), (0.0, [1.0, 0.0, 1.0, 0.0])],
    ids=["wrong penalty weight", "missing terms"],
)
def test_inconsistent_gradient_is_reported(dtype, method, penalty_error, gradient_scales):
    def make_problem(rng):
        x = rng.normal(size=(25, 4))
        y = x @ rng.uniform(0.5, 2, 4) + rng.normal(size=25)
        return np.zeros(4), (x, y, penalty_error, np.array(gradient_scales))

    starts, args = make_family(make_problem, 60)
    batch = solve_family(evaluate_with_gradient_error, starts, args, method, value_and_grad=True)
    assert_rate(~batch.success, 1, batch)
    has_hint = ["check_gradient" in get_element(batch, index).message for index in range(60)]
    assert_rate(has_hint, 0.95, batch)


@pytest.mark.slow
@parametrize_solvers("bfgs-float32")
def test_bounded_fit_with_badly_scaled_parameters_does_not_stall(dtype, method):
    times = np.r_[0, np.geomspace(5, 1200, 17)]
    bounds = np.array([0, 0, 0.006, 0]), np.array([4000, 1, 0.25, 0.005])

    def compute_residuals(params, y, xp=jnp):
        amplitude, fraction, fast_rate, slow_rate = params
        fast, slow = xp.exp(-fast_rate * times), xp.exp(-slow_rate * times)
        return amplitude * (slow + fraction * (fast - slow)) - y

    def make_problem(rng):
        params = rng.uniform([800, 0.1, 0.008, 8e-4], [2000, 0.3, 0.04, 2e-3])
        y = compute_residuals(params, 0, np) + 10 * rng.normal(size=18)
        reference = scipy.optimize.least_squares(
            compute_residuals, params, bounds=bounds, x_scale=params, args=(y, np)
        )
        return np.array([900, 0.15, 0.015, 1e-3]), (y,), 2 * reference.cost

    starts, args, expected = make_family(make_problem, 100)
    batch = solve_family(
        lambda params, y: jnp.sum(compute_residuals(params, y) ** 2), starts, args, method, bounds
    )
    assert_solved(batch, batch.value < 1.005 * expected)
    assert_rate(batch.evals < 300, 0.98, batch)


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32")
def test_export_with_a_symbolic_row_count(dtype, method):
    @jax.jit
    def fit(x, y):
        result = jqn.minimize(mean_squared_error, jnp.zeros(3), (x, y), method)
        return result.params, result.success

    shapes = jax.export.symbolic_shape("row_count, 3")
    specs = jax.ShapeDtypeStruct(shapes, dtype), jax.ShapeDtypeStruct(shapes[:1], dtype)
    exported = jax.export.export(fit)(*specs)
    for row_count in (8, 300):
        rng = np.random.default_rng(row_count)
        x, y = (
            rng.normal(size=(row_count, 3)).astype(dtype),
            rng.normal(size=row_count).astype(dtype),
        )
        actual, success = exported.call(x, y)
        assert success
        np.testing.assert_allclose(actual, np.linalg.lstsq(x, y)[0], atol=1e-3)


def test_exact_fit_reaches_the_rounding_error_of_its_residuals():
    times = np.linspace(0, 1.2, 24)

    def loss(p, y):
        return jnp.sum((jnp.exp(-jnp.outer(times, p[2:])) @ p[:2] - y) ** 2)

    def make_problem(rng):
        expected = np.array([0.9, 1.6, 1, 5]) * rng.uniform(0.9, 1.1, 4)
        y = np.exp(-np.outer(times, expected[2:])) @ expected[:2]
        return expected * rng.uniform(0.7, 1.3, 4), (y,)

    batch = solve_family(loss, *make_family(make_problem, 30), "lbfgs")
    assert_solved(batch, batch.value < 1e-28, 1)
