"""Under default settings: success at minima, and nowhere else."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hard_cases import convex_loss, rosenbrock
from support import (
    CONVEX_MINIMIZER,
    compute_max_error,
    make_random_quadratic,
    make_switch,
    quadratic,
)

import jqn
from jqn import Status

ACCURACY = {"float64": 1e-7, "float32": 2e-4}


def make_starts(count, size=3):
    return np.random.default_rng(0).normal(size=(count, size)) * 3


def transformed_loss(x, scale, offset, x_scale):
    return scale * convex_loss(x / x_scale) + offset


def test_powers_of_two_in_f_and_x_change_no_step(dtype):
    for start in make_starts(5):
        baseline = jqn.lbfgs(transformed_loss, start, (1.0, 0.0, 1.0))
        for scale, x_scale in [(2.0**-40, 1.0), (2.0**40, 1.0), (1.0, 2.0**20), (1.0, 2.0**-20)]:
            other = jqn.lbfgs(transformed_loss, start * x_scale, (scale, 0.0, x_scale))
            assert other.success
            assert other.steps == baseline.steps
            np.testing.assert_array_equal(other.params / x_scale, baseline.params)


def test_scale_and_offset_of_f_and_scale_of_x(dtype):
    cases = [(10.0**power, 0.0, 1.0) for power in range(-12, 13, 4)]
    cases += [(1.0, offset, 1.0) for offset in (1e3, -1e6, 1e9, -1e12)]
    cases += [(1.0, 0.0, 10.0**power) for power in (-9, -3, 3, 9)]
    for start in [*make_starts(6), np.zeros(3)]:
        baseline = jqn.lbfgs(transformed_loss, start, (1.0, 0.0, 1.0))
        for scale, offset, x_scale in cases:
            result = jqn.lbfgs(transformed_loss, start * x_scale, (scale, offset, x_scale))
            assert result.success, (scale, offset, x_scale)
            assert compute_max_error(result, CONVEX_MINIMIZER * x_scale) < ACCURACY[dtype] * x_scale
            assert result.steps <= 2 * baseline.steps


@pytest.mark.slow
def test_each_component_at_its_own_scale(dtype):
    rng = np.random.default_rng(1)
    for start in make_starts(30):
        x_scale = 10.0 ** rng.uniform(-5, 5, size=3)
        result = jqn.lbfgs(transformed_loss, start * x_scale, (1.0, 0.0, x_scale))
        assert result.success
        np.testing.assert_allclose(
            result.params / x_scale, CONVEX_MINIMIZER, atol=50 * ACCURACY[dtype]
        )


def mean_squared_error(x, matrix, target):
    return jnp.mean((matrix @ x - target) ** 2)


def compute_relative_excess(result, matrix, target):
    """Return (f - f*) / mean(target²), with f* from `lstsq`."""
    fitted = matrix @ np.linalg.lstsq(matrix, target)[0]
    return (result.value - np.mean((fitted - target) ** 2)) / np.mean(target**2)


@pytest.mark.slow
def test_line_through_years_or_timestamps(dtype):
    rng, t = np.random.default_rng(3), np.arange(31.0)
    for offset in {"float64": (2e3, 1e6, 1.7e9, 1e11), "float32": (2e3, 1e4, 1e5)}[dtype]:
        for _ in range(8):
            target = 10 * rng.normal() + rng.uniform(0.3, 2) * t + rng.normal(size=31)
            result = jqn.lbfgs(mean_squared_error, np.zeros(2), (np.vander(t + offset, 2), target))
            assert result.success
            assert (
                compute_relative_excess(result, np.vander(t, 2), target)
                < {"float64": 1e-6, "float32": 1e-3}[dtype]
            )


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 12])
def test_components_that_start_at_zero_at_any_scale(dtype, size):
    rng = np.random.default_rng(4)
    for _ in range(20):
        matrix = rng.normal(size=(40, size)) + rng.normal(size=size)
        target = matrix @ rng.normal(size=size) + rng.normal(size=40)
        x_scale = 10 ** rng.uniform(-8, 8, size=size)
        result = jqn.lbfgs(mean_squared_error, np.zeros(size), (matrix * x_scale, target))
        assert result.success or dtype == "float32"
        assert (
            not result.success or compute_relative_excess(result, matrix, target) < ACCURACY[dtype]
        )


@pytest.mark.parametrize("index", range(3), ids=["square", "cube", "fourth power"])
def test_boundary_of_a_zero_loss_region_is_success(dtype, index):
    loss = make_switch(lambda x, k=k: jnp.sum(jax.nn.relu(10 - x) ** k) for k in (2, 3, 4))
    for start in (np.zeros(3), *make_starts(4)):
        result = jqn.lbfgs(loss, start, (jnp.array(index),))
        assert result.success
        assert result.params.min() > 9.99


@pytest.mark.slow
def test_iterates_do_not_stall_at_the_domain_boundary(dtype):
    result = jqn.lbfgs(lambda x: jnp.sum(x * jnp.log(x)), np.array([676.984, 0.152, 53.394]))
    assert compute_max_error(result, np.exp(-1)) < ACCURACY[dtype]
    assert result.evals < 500


@pytest.mark.slow
def test_curve_fit_with_parameters_a_million_apart(dtype):
    def loss(p, pressure, volume):
        return jnp.sum((p[0] * (1 - jnp.exp(-p[1] * pressure)) - volume) ** 2)

    pressure, expected = np.linspace(70, 800, 14), np.array([240, 5.5e-4])
    volume = expected[0] * (1 - np.exp(-expected[1] * pressure))
    for start in ([500, 1e-4], [250, 5e-4], [100, 1e-2]):
        result = jqn.lbfgs(loss, np.array(start), (pressure, volume))
        assert result.success
        np.testing.assert_allclose(result.params, expected, rtol=10 * ACCURACY[dtype])


@pytest.mark.slow
def test_ill_conditioned_region_does_not_end_the_solve(dtype):
    def loss(p, t, y):
        return jnp.sum((p[0] * jnp.exp(p[1] / (t + p[2])) - y) ** 2)

    t = np.linspace(50, 125, 16)
    args = t, 5.6e-3 * np.exp(6181 / (t + 345))
    early_result = jqn.lbfgs(loss, np.array([2, 4e5, 2.5e4]), args, max_steps=3)
    result = jqn.lbfgs(loss, np.array([2, 4e5, 2.5e4]), args)
    assert result.value < 0.99 * early_result.value


@pytest.mark.slow
def test_far_start_does_not_loosen_the_rule(dtype):
    for magnitude in (1e1, 1e2, 1e3):
        result = jqn.lbfgs(rosenbrock, np.array([-magnitude, magnitude]))
        assert not result.success or compute_max_error(result, [1, 1]) < 1e-2
        assert result.value < 1e-3 * rosenbrock(np.array([-magnitude, magnitude]))
        result = jqn.lbfgs(convex_loss, np.array([magnitude, -magnitude, magnitude]) * 1000)
        assert result.success
        assert compute_max_error(result, CONVEX_MINIMIZER) < ACCURACY[dtype]


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 7, 60])
@pytest.mark.optimized
def test_ill_conditioned_quadratics(dtype, size):
    condition = {"float64": 1e6, "float32": 1e3}[dtype]
    for seed in range(8):
        matrix, center = make_random_quadratic(seed, size, condition)
        result = jqn.lbfgs(quadratic, np.zeros(size), (matrix, center))
        assert result.success and result.steps < 8000
        assert compute_max_error(result, center) < {"float64": 1e-5, "float32": 2e-3}[dtype]


def offset_least_squares(x, matrix, target, offset):
    return jnp.sum((matrix @ x - target) ** 2) - offset


@pytest.mark.slow
@pytest.mark.parametrize(("at_origin", "cancelled"), [(False, False), (False, True), (True, False)])
@pytest.mark.optimized
def test_rounding_floor_is_success_also_when_starting_there(dtype, at_origin, cancelled):
    rng = np.random.default_rng(2)
    for _ in range(100 if cancelled else 15):
        matrix, target = rng.normal(size=(200, 6)), rng.normal(size=200)
        expected = np.linalg.lstsq(matrix, target)[0]
        if at_origin:
            target, expected = target - matrix @ expected, 0 * expected
        args = matrix, target, cancelled * float(np.sum((matrix @ expected - target) ** 2))
        cold_start = jqn.lbfgs(offset_least_squares, np.ones(6), args)
        for result in (
            cold_start,
            *(jqn.lbfgs(offset_least_squares, x, args) for x in (cold_start.params, expected)),
        ):
            assert result.success
            assert compute_max_error(result, expected) < 5 * ACCURACY[dtype]
            assert result.evals < (400 if at_origin or cancelled else 100)


@pytest.mark.slow
def test_starting_where_a_wrong_gradient_vanishes_is_no_success():
    def biased_loss(x, matrix, center, bias):
        return quadratic(x, matrix, center), jax.grad(quadratic)(x, matrix, center) + bias

    for seed in range(30):
        matrix, center = make_random_quadratic(seed, 6, 10)
        bias = np.random.default_rng(seed).normal(size=6) / 10
        start = center - np.linalg.solve(jax.hessian(quadratic)(center, matrix, center), bias)
        result = jqn.lbfgs(biased_loss, start, (matrix, center, bias), value_and_grad=True)
        assert not result.success or compute_max_error(result, center) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32"], indirect=True)
def test_a_last_step_that_the_value_cannot_resolve_is_taken(dtype):
    rng = np.random.default_rng(0)
    matrix = np.linalg.qr(rng.normal(size=(80, 80)))[0] * np.geomspace(0.03, 1, 80)
    centers = rng.normal(size=(40, 80))

    def loss(x, center):
        return 1e6 + jnp.sum(((x - center) @ matrix) ** 2)

    results = jax.vmap(lambda c: jqn.lbfgs(loss, jnp.zeros(80), (c,), memory=3))(centers)
    assert results.success.all()
    assert (abs(results.params - centers).max(1) < 5e-5 * abs(centers).max(1)).all()


# Each value is a loss and its minimizer.
DEGENERATE_MINIMA = {
    "at the origin": (lambda x: jnp.sum(x**2 * jnp.arange(1, 4)), 0),
    "origin, cancelling gradient": (lambda x: jnp.sum(jnp.exp(x) - x), 0),
    "origin, both cancelling": (lambda x: jnp.sum(jnp.exp(x) - 1 - x), 0),
    "origin, cancelling value": (lambda x: jnp.sum(jnp.sqrt(1 + x**2) - 1), 0),
    "underflow": (lambda x: jnp.sum(x[:2] ** 2) + (jnp.exp(x[2]) - 1) ** 2, 0),
    "quartic at the origin": (lambda x: jnp.sum(x**4), 0),
    "quartic": (lambda x: jnp.sum((x - 2) ** 4) + 1, 2),
    "eighth power": (lambda x: jnp.sum((x - 5) ** 8), 5),
    "nearly linear": (lambda x: jnp.sum(jnp.logaddexp(x - 40, 40 - x)), 40),
    "one zero": (
        lambda x: convex_loss(x + CONVEX_MINIMIZER.astype(x.dtype) - jnp.arange(3)),
        [0, 1, 2],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DEGENERATE_MINIMA)
def test_degenerate_minima(dtype, name):
    loss = make_switch(loss for loss, _ in DEGENERATE_MINIMA.values())
    index = jnp.array(list(DEGENERATE_MINIMA).index(name))
    for start in make_starts(10):
        result = jqn.lbfgs(loss, start, (index,))
        assert result.success
        assert compute_max_error(result, DEGENERATE_MINIMA[name][1]) < 5e-3


@pytest.mark.slow
def test_flat_loss_and_unused_components_are_unchanged(dtype):
    flat = jqn.lbfgs(lambda x: 3.0, np.ones(2))
    # The start, and four probes that tell a flat loss from a saddle of higher order.
    assert (flat.status, flat.steps, flat.evals) == (Status.CONVERGED, 0, 5)
    result = jqn.lbfgs(lambda x: convex_loss(x[:3]), np.array([4, 4, -4, 1e6]))
    assert result.success
    assert compute_max_error(result, [*CONVEX_MINIMIZER, 1e6]) < ACCURACY[dtype]


UNBOUNDED_LOSSES = {
    "linear": lambda x: x[0] + 2 * x[1],
    "concave": lambda x: -x @ x,
    "saddle": lambda x: x[0] ** 2 - x[1] ** 2,
    "cubic": lambda x: jnp.sum(x**3 + x),
    "-log": lambda x: -jnp.log(x).sum(),
    "log": lambda x: jnp.log(x).sum(),
    "-sqrt": lambda x: -jnp.sqrt(x).sum(),
    "-exp": lambda x: -jnp.exp(x).sum(),
    "-log1p": lambda x: -jnp.log1p(x @ x),
    "-log plus quadratic": lambda x: -jnp.log(x[0]) + (x[1] - 0.3) ** 2,
    "linear plus quadratic": lambda x: 1e-3 * x[0] + (x[1] - 0.3) ** 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNBOUNDED_LOSSES)
def test_unbounded_loss_is_no_success(dtype, name):
    loss = make_switch(UNBOUNDED_LOSSES.values())
    index = jnp.array(list(UNBOUNDED_LOSSES).index(name))
    for start in 1 + abs(make_starts(12, 2)):
        result = jqn.lbfgs(loss, start, (index,))
        assert not result.success
        assert np.isfinite(result.params).all()
        assert -np.inf < result.value < UNBOUNDED_LOSSES[name](jnp.asarray(start))


@pytest.mark.slow
def test_boundary_of_a_nan_region_is_no_minimum(dtype):
    def loss(x):
        return jnp.where(x[0] > 0.5, jnp.nan, jnp.sum((x - 2) ** 2))

    result = jqn.lbfgs(loss, np.zeros(2))
    assert result.status == Status.NONFINITE
    assert 0.499 < result.params[0] <= 0.5


@pytest.mark.parametrize("outside_value", [np.nan, np.inf, -np.inf, 1e30])
def test_minimum_near_a_nonfinite_region(dtype, outside_value):
    def loss(x, outside_value):
        return jnp.where(jnp.max(x) > 2.2, outside_value, convex_loss(x))

    for start in -abs(make_starts(8)):
        result = jqn.lbfgs(loss, start, (outside_value,))
        assert np.isfinite(result.value)
        assert result.success == (compute_max_error(result, CONVEX_MINIMIZER) < ACCURACY[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("solve", [jqn.lbfgs, jqn.bfgs, jqn.sr1])
def test_discontinuity_is_not_classified_as_rounding_error(dtype, solve):
    def loss(x, boundary, plateau):
        return jnp.where(x[0] > boundary, (x[0] - boundary + 1) ** 2 + (x[1] - 0.3) ** 2, plateau)

    for boundary, plateau in itertools.product((0.0, 1.0), (10.0, 1e3, 1e6, 1e30)):
        for margin in np.geomspace(1e-6, 1, 12):
            start = jnp.array([boundary + margin, margin])
            result = solve(loss, start, (boundary, plateau))
            assert result.value <= loss(start, boundary, plateau) + 1e-5
            assert not result.success or compute_max_error(result, [boundary, 0.3]) < 1e-3


def test_nan_in_a_long_gradient_is_detected(dtype):
    start = np.ones(50_000)
    start[31_234] = 0
    result = jqn.lbfgs(lambda x: jnp.sqrt(x * x).sum(), start, gtol=10)
    assert result.status == Status.NONFINITE


@pytest.mark.slow
@pytest.mark.parametrize("index", range(4), ids=["negated", "reversed", "biased", "constant"])
def test_wrong_gradient_is_no_success_and_does_not_increase_the_loss(dtype, index):
    corrupt = make_switch([jnp.negative, jnp.flip, lambda g: g + 3, jnp.ones_like])

    def loss(x, index):
        return convex_loss(x), corrupt(jax.grad(convex_loss)(x), index)

    for start in make_starts(6):
        result = jqn.lbfgs(loss, start, (jnp.array(index),), value_and_grad=True)
        assert not result.success or compute_max_error(result, CONVEX_MINIMIZER) < 1e-2
        assert result.value <= convex_loss(jnp.asarray(start)) * (1 + 1e-5)
        assert result.evals < 5000


@pytest.mark.slow
def test_nondifferentiable_points_are_no_success_away_from_the_minimum(dtype):
    def loss(x, matrix, center):
        return jnp.abs(matrix @ (x - center)).sum() + 1

    for seed in range(10):
        matrix, center = make_random_quadratic(seed, 12, 100)
        result = jqn.lbfgs(loss, np.zeros(12), (matrix, center))
        assert not result.success or compute_max_error(result, center) < 1e-3
        assert result.value - 1 < 0.2 * (loss(np.zeros(12), matrix, center) - 1)


@pytest.mark.slow
def test_noisy_values_with_a_true_gradient(dtype):
    def loss(x, noise_level):
        return convex_loss(x) + noise_level * jax.lax.stop_gradient(jnp.sin(1e9 * x).sum())

    for start in make_starts(6):
        for noise_level in (1e-10, 1e-6, 1e-2):
            result = jqn.lbfgs(loss, start, (noise_level,))
            assert (
                compute_max_error(result, CONVEX_MINIMIZER)
                < 10 * noise_level**0.5 + ACCURACY[dtype]
            )
            assert not result.success or result.grad_norm < 100 * ACCURACY[dtype]


def test_default_rule_needs_few_evaluations(dtype):
    assert jqn.lbfgs(rosenbrock, np.array([-1.2, 1.0])).evals <= 65
    assert jqn.lbfgs(convex_loss, np.array([4.0, 4.0, -4.0])).evals <= 35


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lbfgs", "bfgs", "broyden"])
@pytest.mark.optimized
def test_nearly_collinear_features_are_resolved(dtype, method):
    """The Hessian has one near-null direction, so steps become small before convergence."""
    condition, rng = {"float64": 1e8, "float32": 1e5}[dtype], np.random.default_rng(0)
    for _ in range(24):
        left, right = (np.linalg.qr(rng.normal(size=(rows, 20)))[0] for rows in (60, 20))
        matrix = left * np.r_[1, condition**0.5 * rng.uniform(0.3, 1, 19)] @ right
        expected = rng.normal(size=20)
        result = jqn.minimize(mean_squared_error, np.zeros(20), (matrix, matrix @ expected), method)
        assert result.success
        assert compute_max_error(result, expected) < {"float64": 1e-3, "float32": 0.05}[dtype]


@pytest.mark.slow
def test_fit_to_few_rows_stays_in_their_span(dtype):
    rng = np.random.default_rng(0)
    matrix, target = rng.normal(size=(100, 300)), rng.normal(size=100)
    expected = matrix.T @ np.linalg.solve(matrix @ matrix.T + 0.01 * np.eye(100), target)
    result = jqn.lbfgs(lambda w: jnp.sum((matrix @ w - target) ** 2) + 0.01 * w @ w, np.zeros(300))
    assert result.success and result.evals < 80
    assert compute_max_error(result, expected) < ACCURACY[dtype] * abs(expected).max()


@pytest.mark.slow
def test_newton_terminates_within_three_steps_on_a_quadratic(dtype):
    result = jqn.newton(quadratic, np.zeros(5), make_random_quadratic(0, 5, 10))
    assert result.success and result.steps <= 3


def test_minimizer_of_zero_is_not_refuted_by_a_negligible_probe():
    """CUTEst's GENHUMPS. Near zero, every probe can gain a fraction of f, down to underflow."""

    def loss(x):
        humps = jnp.sin(20 * x) ** 2
        return jnp.sum(humps[1:] * humps[:-1] + 0.05 * (x[1:] ** 2 + x[:-1] ** 2))

    solve, rng = jax.jit(lambda x: jqn.lbfgs(loss, x)), np.random.default_rng(0)
    for scale in np.repeat([0.05, 1, 500], 20):
        assert solve(scale * rng.normal(size=200)).success


def test_a_distant_excursion_does_not_make_x_count_as_zero(dtype):
    solver = jqn.solver(lambda x: jnp.sum(jnp.cosh(x - 2)))
    problem, state = solver._decode(solver.init(jnp.array([0.5, 1.0])))
    termination = state.termination._replace(max_x_norm=1e23 * state.point.x_norm)
    verifier = problem.minimizer.make_verifier(state._replace(termination=termination))
    verified = verifier.verify()
    assert verified.exit_code < 0 and not verified.setup.is_last_step
