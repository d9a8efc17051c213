"""Seeded families of fits with saddles, plateaus, no finite minimizer, or singular minima."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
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

TIMES = np.linspace(0, 5, 48)


def decay_loss(params, y):
    amplitudes, rates = params
    return jnp.mean((jnp.exp(-jnp.outer(TIMES.astype(y.dtype), rates)) @ amplitudes - y) ** 2)


def make_decay_problem(rng):
    rates = np.array([rng.uniform(0.2, 0.6), rng.uniform(2.5, 5)])
    y = np.exp(-TIMES[:, None] * rates) @ rng.uniform(1, 3, 2)
    return (np.ones(2), np.ones(2)), (y,)


@parametrize_solvers("lbfgs-float32", "lbfgs-float64", "bfgs-float32")
def test_two_exponentials_leave_a_symmetric_start(dtype, method):
    batch = solve_family(decay_loss, *make_family(make_decay_problem, 50), method)
    assert_solved(batch, batch.value < 1e-7)


@pytest.mark.slow
def test_two_exponentials_leave_a_symmetric_start_within_bounds():
    batch = solve_family(decay_loss, *make_family(make_decay_problem, 50), "lbfgs", (0.0, 20.0))
    assert_solved(batch, batch.value < 1e-7)
    assert 0 <= np.min(batch.params) <= np.max(batch.params) <= 20


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32", "cg-float64")
def test_mixture_separates_equal_means(dtype, method):
    def loss(means, x):
        return -jnp.mean(jax.nn.logsumexp(-0.5 * (x[:, None] - means) ** 2, axis=1))

    def make_problem(rng):
        means = np.array([-1, 1]) * rng.uniform(1.5, 3, 2)
        x = rng.choice(means, 120) + rng.normal(size=120)
        for _ in range(100):  # expectation-maximization from the true means
            log_densities = -0.5 * (x[:, None] - means) ** 2
            responsibilities = scipy.special.softmax(log_densities, axis=1)
            means = x @ responsibilities / responsibilities.sum(0)
        return np.zeros(2), (x,), means

    starts, args, expected = make_family(make_problem, 50)
    batch = solve_family(loss, starts, args, method)
    assert_solved(batch, abs(np.sort(batch.params) - expected).max(1) < 1e-2)


def check_factorization(method, row_count, column_count, rank):
    def loss(factors, matrix):
        return jnp.sum((factors[0] @ factors[1].T - matrix) ** 2)

    def make_problem(rng):
        signal = rng.normal(size=(row_count, rank)) @ rng.normal(size=(rank, column_count))
        matrix = signal + 0.1 * rng.normal(size=signal.shape)
        start = np.zeros((row_count, rank)), np.zeros((column_count, rank))
        return start, (matrix,), np.sum(np.linalg.svdvals(matrix)[rank:] ** 2)

    starts, args, expected = make_family(make_problem, 30)
    batch = solve_family(loss, starts, args, method)
    assert_solved(batch, batch.value < 1.001 * expected, 0.96)


@pytest.mark.slow
@parametrize_solvers("lbfgs-float64", "sr1-float64")
def test_factorization_from_zeros_reaches_the_truncated_svd(dtype, method):
    check_factorization(method, row_count=7, column_count=5, rank=2)


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_solvers("lbfgs-float32")
def test_large_factorization_from_zeros_reaches_the_truncated_svd(dtype, method):
    check_factorization(method, row_count=85, column_count=15, rank=3)


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_solvers("lbfgs-float32")
def test_tanh_network_leaves_zero_weights(dtype, method):
    def loss(params, x, y):
        penalty = 1e-3 * sum(jnp.sum(leaf**2) for leaf in params)
        return jnp.mean((jnp.tanh(x @ params[0]) @ params[1] - y) ** 2) + penalty

    def make_problem(rng):
        x, weights = rng.normal(size=(50, 3)), rng.uniform(0.5, 1.5, 3)
        # The generating network has no residual, so its penalty is an upper bound on f*.
        upper_bound = 1e-3 * (weights @ weights + 4)
        return (np.zeros((3, 2)), np.zeros(2)), (x, 2 * np.tanh(x @ weights)), upper_bound

    starts, args, upper_bound = make_family(make_problem, 30)
    batch = solve_family(loss, starts, args, method)
    assert_solved(batch, batch.value < upper_bound, 0.96)


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32", "newton_cg-float64")
def test_start_at_a_maximum_reaches_the_leading_eigenvector(dtype, method):
    def loss(x, matrix):
        return (x @ x) ** 2 / 4 - x @ matrix @ x / 2

    def make_problem(rng):
        factor = rng.normal(size=(5, 8))
        return np.zeros(5), (factor @ factor.T,), -(np.linalg.svdvals(factor)[0] ** 4) / 4

    starts, args, expected = make_family(make_problem, 50)
    batch = solve_family(loss, starts, args, method)
    assert_solved(batch, np.isclose(batch.value, expected, rtol=1e-4))


def assert_solved_or_plateau(batch, is_solved, leaf_names):
    assert_rate(is_solved | ~batch.success, 1, batch)
    is_plateau = batch.status == Status.PLATEAU
    assert_rate(batch.success | is_plateau, 0.9, batch)
    for index in np.flatnonzero(is_plateau)[:3]:
        message = get_element(batch, index).message
        assert any(f"['{name}']" in message for name in leaf_names), message


CHANNELS = np.linspace(200, 360, 64)


def peak_loss(params, y):
    shape = jnp.exp(-0.5 * ((CHANNELS.astype(y.dtype) - params["center"]) / params["width"]) ** 2)
    return jnp.mean((params["height"] * shape + params["baseline"] - y) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "dtype", "bounds"),
    [("lbfgs", "float32", None), ("lbfgs", "float64", None), ("bfgs", "float64", (0.1, 1000.0))],
    indirect=["dtype"],
)
def test_distant_peak_is_fitted_or_reported_as_a_plateau(dtype, method, bounds):
    def make_problem(rng):
        shape = np.exp(-0.5 * ((CHANNELS - rng.uniform(250, 310)) / rng.uniform(10, 25)) ** 2)
        start = dict.fromkeys(["baseline", "center", "height", "width"], 1.0)
        return start, (rng.uniform(2, 8) * shape + rng.uniform(0.5, 2),)

    batch = solve_family(peak_loss, *make_family(make_problem, 40), method, bounds)
    assert_solved_or_plateau(batch, batch.value < 1e-5, ["center", "height", "width"])


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32", "lbfgs-float64")
def test_saturated_sigmoid_is_fitted_or_reported_as_a_plateau(dtype, method):
    doses = np.linspace(60, 180, 40)

    def loss(params, y):
        response = jax.nn.sigmoid(params["gain"] * (doses - params["midpoint"]))
        return jnp.mean((params["maximum"] * response - y) ** 2)

    def make_problem(rng):
        response = scipy.special.expit(rng.uniform(0.05, 0.2) * (doses - rng.uniform(100, 140)))
        return dict.fromkeys(["gain", "maximum", "midpoint"], 1.0), (rng.uniform(5, 20) * response,)

    batch = solve_family(loss, *make_family(make_problem, 40), method)
    assert_solved_or_plateau(batch, batch.value < 1e-4, ["gain", "midpoint"])


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32")
def test_saturated_tanh_layer_is_fitted_or_reported_as_a_plateau(dtype, method):
    def loss(params, x, y):
        return jnp.mean((params["output"] * jnp.tanh(x @ params["hidden"]) - y) ** 2)

    def make_problem(rng):
        x = rng.uniform(20, 200, size=(60, 3))  # unscaled features
        y = rng.uniform(1, 3) * np.tanh(x @ rng.uniform(1e-3, 4e-3, 3))
        return {"hidden": np.ones(3), "output": 1.0}, (x, y)

    batch = solve_family(loss, *make_family(make_problem, 40), method)
    assert_solved_or_plateau(batch, batch.value < 1e-5, ["hidden"])


@pytest.mark.slow
@pytest.mark.parametrize("extra_count", [0, 100])
@parametrize_solvers("lbfgs-float32", "bfgs-float32")
def test_sigmoid_that_is_pushed_out_of_the_data_is_no_success(dtype, method, extra_count):
    """Its initial amplitude has the wrong sign, so the solve saturates it and fits a constant."""
    log_doses = np.linspace(-9, -3, 24)

    def loss(params, y):
        response = 1 / (1 + jnp.exp(params["slope"] * (params["midpoint"] - log_doses)))
        fit = params["bottom"] + (params["top"] - params["bottom"]) * response
        return jnp.mean((fit - y) ** 2) + jnp.sum((params["extra"] - 2) ** 2)

    def make_problem(rng):
        start = dict(zip(["bottom", "top", "slope"], rng.uniform(0.5, 2, 3), strict=True))
        start |= {"midpoint": rng.uniform(-1, 1), "extra": np.ones(extra_count)}
        y = 5 + 90 * scipy.special.expit(2.3 * (log_doses + 6)) + 3 * rng.normal(size=24)
        return start, (y,)

    starts, args = make_family(make_problem, 40)
    batch = solve_family(loss, starts, args, method)
    is_constant = batch.value > 0.999 * args[0].var(1)
    assert is_constant.sum() >= 4
    assert_rate(~is_constant | (batch.status == Status.PLATEAU), 1, batch)


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32", "lbfgs-float64")
def test_weight_that_saturates_at_zero_is_a_success(dtype, method):
    def make_problem(rng):
        matrix = rng.uniform(size=(20, 5))
        return rng.normal(size=5), (
            matrix,
            matrix @ [2, 1, -0.2, -0.2, 1] + rng.normal(size=20) / 9,
        )

    starts, args = make_family(make_problem, 40)
    batch = solve_family(lambda p, a, y: jnp.sum((a @ jnp.exp(p) - y) ** 2), starts, args, method)
    expected = np.array([scipy.optimize.nnls(*pair)[1] ** 2 for pair in zip(*args, strict=True)])
    assert_solved(batch, batch.value < 1.001 * expected)


# Each maps the real line onto the interval beside it.
BOUNDED_MAPS = {
    "sigmoid": (jax.nn.sigmoid, 0, 1),
    "tanh": (jnp.tanh, -1, 1),
    "wide_sigmoid": (lambda p: jax.nn.sigmoid(p / 10), 0, 1),
    "exp": (jnp.exp, 0, np.inf),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "dtype"),
    [
        ("sigmoid", 10, "float64"),
        ("tanh", 30, "float32"),
        ("wide_sigmoid", 30, "float32"),
        ("sigmoid", 80, "float32"),
        ("exp", 80, "float32"),
    ],
    indirect=["dtype"],
)
def test_mapped_parameters_end_at_the_right_bounds(dtype, name, size):
    """An early step saturates some of them at a bound that is not active at the minimum."""
    transform, *bounds = BOUNDED_MAPS[name]

    def loss(params, matrix, y):
        return jnp.sum((matrix @ transform(params) - y) ** 2)

    def make_problem(rng):
        matrix = rng.uniform(size=(3 * size, size))
        y = matrix @ rng.uniform(-0.3, 1.3, size) + 0.1 * rng.normal(size=3 * size)
        expected = 2 * scipy.optimize.lsq_linear(matrix, y, bounds, method="bvls").cost
        return rng.normal(size=size), (matrix, y), expected

    starts, args, expected = make_family(make_problem, 50)
    batch = solve_family(loss, starts, args, "lbfgs")
    assert_solved(batch, batch.value < 1.0001 * expected, min_rate=0.96)


@pytest.mark.slow
def test_a_mixture_weight_that_a_softmax_has_dropped_returns():
    def loss(logits, densities):
        return -jnp.log(densities @ jax.nn.softmax(logits)).mean()

    def make_problem(rng):
        samples = np.r_[rng.normal(-2, 1, 150), rng.normal(1.5, 1, 150)]
        densities = np.exp(-0.5 * (samples[:, None] - np.linspace(-5, 5, 40)) ** 2)

        def compute_convex_loss(weights):  # whose minimizer sums to 1
            mixture = densities @ weights + 1e-300
            return weights.sum() - 1 - np.log(mixture).mean(), 1 - (1 / mixture) @ densities / 300

        options = {"jac": True, "bounds": [(0, 1)] * 40, "tol": 1e-14}
        expected = scipy.optimize.minimize(compute_convex_loss, np.full(40, 1 / 40), **options).fun
        return 0.1 * rng.normal(size=40), (densities,), expected

    starts, args, expected = make_family(make_problem, 50)
    batch = solve_family(loss, starts, args, "lbfgs")
    assert_solved(batch, batch.value < expected + 1e-6, min_rate=0.7)


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32")
def test_probability_that_saturates_under_an_entropy_is_a_success(dtype, method):
    def loss(logits, costs):
        return jnp.sum(jax.nn.softmax(logits) * (costs + 0.03 * jax.nn.log_softmax(logits)))

    def make_problem(rng):
        return 0.3 * rng.normal(size=(12, 8)), (rng.uniform(1, 2, size=(12, 8)),)

    starts, args = make_family(make_problem, 40)
    batch = solve_family(loss, starts, args, method)
    expected = -0.03 * scipy.special.logsumexp(-args[0] / 0.03, -1).sum(-1)
    assert_solved(batch, batch.value < 1.001 * expected, min_rate=0.92)


def logistic_loss(weights, signed_features):
    return jnp.sum(jnp.logaddexp(0, -signed_features @ weights))


def check_separable_data(method, row_count, column_count, seed_count=40):
    def make_problem(rng):
        x = rng.normal(size=(row_count, column_count))
        return np.zeros(column_count), (np.sign(x @ rng.normal(size=column_count))[:, None] * x,)

    batch = solve_family(logistic_loss, *make_family(make_problem, seed_count), method)
    assert_rate(~batch.success, 1, batch)
    assert_rate(batch.status == Status.DIVERGED, 0.95, batch)
    assert np.isfinite(batch.params).all() and batch.value.max() < 1e-3


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32", "lbfgs-float64")
def test_penalized_weights_of_saturated_rows_take_few_probes(dtype, method):
    """Each row has its own weight, which is nearly zero if the row is far from the boundary."""
    rng = np.random.default_rng(0)
    margins = np.r_[rng.normal(size=50), rng.uniform(15, 25, 50)]

    def loss(weights):
        return jnp.sum(jnp.logaddexp(0, -margins - weights)) + 0.5 * weights @ weights

    result = jqn.minimize(loss, rng.normal(size=100), method=method)
    expected = scipy.optimize.fixed_point(lambda w: scipy.special.expit(-margins - w), 0 * margins)
    np.testing.assert_allclose(result.params, expected, atol=1e-4)
    assert result.success and result.evals <= result.steps + 10


@parametrize_solvers("lbfgs-float32", "lbfgs-float64", "newton-float64")
def test_logistic_regression_diverges_only_on_separable_data(dtype, method):
    def make_overlapping_problem(rng):
        x = rng.normal(size=(45, 3))
        signed = np.sign(x @ rng.normal(size=3))[:, None] * x
        signed[:3] = -signed[3:6]  # three independent rows with both labels: a finite minimizer
        weights = np.zeros(3)
        for _ in range(50):  # Newton's method
            p = scipy.special.expit(-signed @ weights)
            weights += np.linalg.solve(signed.T * (p * (1 - p)) @ signed, p @ signed)
        return np.zeros(3), (signed,), np.logaddexp(0, -signed @ weights).sum()

    starts, args, expected = make_family(make_overlapping_problem, 40)
    batch = solve_family(logistic_loss, starts, args, method)
    assert_solved(batch, np.isclose(batch.value, expected, rtol=1e-4))
    check_separable_data(method, row_count=45, column_count=3)


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32")
def test_a_gradient_that_underflows_before_the_loss_is_no_minimum(dtype, method):
    check_separable_data(method, row_count=45, column_count=3, seed_count=1500)


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_solvers("lbfgs-float32")
def test_logistic_regression_with_more_columns_than_rows_diverges(dtype, method):
    check_separable_data(method, row_count=60, column_count=200)


@pytest.mark.parametrize("dtype", ["float32"], indirect=True)
def test_plateau_after_a_large_decrease_is_no_success(dtype):
    """The second term is below rounding from the second time on, and f falls by a factor of 1e5."""
    times = np.arange(0, 330, 10.0)

    def loss(p, y):
        decays = jnp.exp(-jnp.outer(times.astype(y.dtype), p[3:]))
        return jnp.sum((p[0] + decays @ p[1:3] - y) ** 2)

    def make_problem(rng):
        y = 0.4 + np.exp(-np.outer(times, [0.013, 0.022])) @ [1.9, -1.5]
        start = np.array([50, 150, -100, 1, 2]) * rng.uniform(0.97, 1.03, 5)
        return start, (y + 1e-3 * rng.normal(size=y.shape),)

    batch = solve_family(loss, *make_family(make_problem, 30), "lbfgs")
    assert_rate((batch.value < 0.5) | ~batch.success, 1, batch)
