"""Derivatives of fits with more variables than data, where H⁻¹ amplifies the error of x."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from numpy.testing import assert_allclose

import jqn

SHAPES = pytest.mark.parametrize("shape", [(10, 30), (30, 100)], ids=["dense", "iterative"])
FLOAT32 = pytest.mark.parametrize("dtype", ["float32"], indirect=True)


def round_to_float32(array):
    return np.asarray(array, np.float32).astype(float)


def make_data(shape, seed):
    """Features, targets, and a cotangent of the weights."""
    rng = np.random.default_rng(seed)
    return [round_to_float32(rng.normal(size=size)) for size in (shape, *shape)]


def compute_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def ridge_loss(w, penalty, x, y):
    return jnp.sum((x @ w - y) ** 2) + jnp.sum(penalty * w**2)


def solve_ridge(penalty, x, y, loss=ridge_loss, **options):
    return jqn.lbfgs(loss, jnp.zeros(x.shape[1]), (penalty, x, y), **options).params


def compute_ridge_solution(penalty, x, y):
    """w and its derivative by the penalty, from the dual problem, which is well-conditioned."""
    inverse = np.linalg.inv(x @ x.T + penalty * np.eye(len(x)))
    return x.T @ inverse @ y, -x.T @ inverse @ inverse @ y


def differentiate_in_both_modes(function, primal, tangent, cotangent):
    _, push_forward = jax.linearize(function, primal)
    return push_forward(tangent), jax.linear_transpose(push_forward, primal)(cotangent)[0]


@jax.jit(static_argnames=("loss", "value_and_grad"))
def differentiate_ridge(penalty, x, y, v, **options):
    solve = functools.partial(solve_ridge, x=x, y=y, **options)
    return differentiate_in_both_modes(solve, penalty, jnp.ones(()), v)


def measure_ridge_errors(shape, penalties, seed_count=4, **options):
    """An array by mode, penalty and seed. A reverse error is relative to the terms of v·dw."""

    def measure_errors(penalty, seed):
        x, y, v = make_data(shape, seed)
        dw, gradient = differentiate_ridge(jnp.asarray(penalty, float), x, y, v, **options)
        expected = compute_ridge_solution(penalty, x, y)[1]
        reverse_error = abs(gradient - v @ expected) / np.linalg.norm(v * expected)
        return compute_error(dw, expected), reverse_error

    errors = [
        [measure_errors(penalty, seed) for seed in range(seed_count)] for penalty in penalties
    ]
    return np.moveaxis(errors, 2, 0)


@FLOAT32
def test_float32_derivative_by_a_small_penalty(dtype):
    x, y, v = make_data((10, 30), 1)
    gradient = jax.jit(jax.grad(lambda penalty: v @ solve_ridge(penalty, x, y)))
    assert_allclose(gradient(1e-4), v @ compute_ridge_solution(1e-4, x, y)[1], rtol=1e-3)


@pytest.mark.slow
@SHAPES
def test_ridge_derivative_is_accurate_or_nan(dtype, shape):
    resolved = [1, 1e-2, 1e-3, 1e-4, 1e-6] + ([1e-8, 1e-10] if dtype == "float64" else [])
    unresolved = [1e-12, 1e-14, 1e-16] if dtype == "float64" else [1e-7, 1e-8, 1e-10]
    errors = measure_ridge_errors(shape, resolved + unresolved)
    assert (errors[:, : len(resolved)] < 2e-3).all()
    assert not (errors > 0.01).any()


@pytest.mark.slow
@SHAPES
@FLOAT32
def test_gradient_at_the_best_penalty_is_not_nan(dtype, shape):
    x, y, v = make_data(shape, 0)
    dw = compute_ridge_solution(1e-4, x, y)[1]
    v -= (v @ dw) / (dw @ dw) * dw
    gradient = differentiate_ridge(jnp.asarray(1e-4, float), x, y, v)[1]
    assert abs(gradient) < 1e-3 * np.linalg.norm(v * dw)


@pytest.mark.slow
@SHAPES
@FLOAT32
def test_forward_derivative_by_a_penalty_below_the_rounding_error(dtype, shape):
    penalties = [1e-15, 0.0] if shape[1] == 30 else [1e-12, 1e-15, 0.0]
    assert (measure_ridge_errors(shape, penalties, 1)[0] < 2e-3).all()


# This fixture clears JAX's caches, so it follows the tests that share `differentiate_ridge`.
@pytest.mark.slow
@SHAPES
@FLOAT32
def test_ridge_derivative_without_float64_is_accurate_or_nan(dtype, shape, without_float64):
    errors = measure_ridge_errors(shape, [1, 0.1, 1e-3, 1e-4, 1e-6])
    assert (errors[:, :2] < 2e-3).all()
    assert not (errors > 0.01).any()


@pytest.mark.slow
def test_ridge_derivative_from_finite_differences_is_accurate_or_nan(dtype):
    def loss(*args):  # JAX cannot differentiate this gradient
        return lax.stop_gradient(jax.value_and_grad(ridge_loss)(*args))

    options = {"loss": loss, "value_and_grad": True}
    resolved = [1e-4, 1e-6, 1e-7, 1e-8] if dtype == "float64" else [10, 1]
    unresolved = [1e-10, 1e-12, 1e-14, 0] if dtype == "float64" else [1e-6, 0]
    errors = measure_ridge_errors((10, 30), resolved + unresolved, 16, **options)
    assert (errors[:, : len(resolved)] < 5e-3).all() and not (errors > 0.01).any()
    assert (errors[0, -1] < 5e-3).all()  # H is singular
    if dtype == "float32":  # the least curvature is just below the error of the differences
        assert not (measure_ridge_errors((10, 30), [1e-4], 96, **options) > 0.01).any()


@pytest.mark.slow
@SHAPES
@FLOAT32
@pytest.mark.parametrize("kind", ["bounds", "constraints"])
def test_batch_with_a_weight_held_at_a_limit(dtype, shape, kind):
    """The derivatives by the penalty and by the limit, which holds the first weight."""
    x, y, v = make_data(shape, 0)

    def solve(inputs):
        penalty, limit = inputs
        if kind == "constraints":
            return solve_ridge(
                penalty, x, y, constraints=[jqn.Equality(lambda w, *_: w[0] - limit)]
            )
        limits = (jnp.full(shape[1], sign * np.inf).at[0].set(limit) for sign in (-1, 1))
        return solve_ridge(penalty, x, y, bounds=tuple(limits))

    def differentiate(penalty):
        return differentiate_in_both_modes(solve, jnp.array([penalty, 1]), jnp.eye(2)[0], v)

    penalties = np.array([1, 1e-3, 1e-5])
    results = jax.jit(jax.vmap(differentiate))(penalties)
    for penalty, dw, gradient in zip(penalties, *results, strict=True):
        by_penalty = np.append(0, compute_ridge_solution(penalty, x[:, 1:], y - x[:, 0])[1])
        by_limit = np.append(1, compute_ridge_solution(penalty, x[:, 1:], -x[:, 0])[0])
        assert compute_error(dw, by_penalty) < 2e-3
        assert_allclose(gradient, [v @ by_penalty, v @ by_limit], rtol=2e-3)


def compute_logistic_gradients(penalties, x, y, v):
    """Of v·w at the exact minimizer, by the log of each penalty and by the labels."""
    w = np.zeros(x.shape[1])
    for _ in range(50):  # Newton's method
        p = scipy.special.expit(x @ w)
        hessian = x.T * (p * (1 - p)) @ x + 2 * np.diag(penalties)
        w -= np.linalg.solve(hessian, x.T @ (p - y) + 2 * penalties * w)
    u = np.linalg.solve(hessian, v)
    return -2 * penalties * w * u, x @ u


@pytest.mark.slow
@SHAPES
@FLOAT32
def test_validation_gradient_of_logistic_regression(dtype, shape):
    (x, logits, v), validation_x = make_data(shape, 0), make_data(shape, 1)[0]
    y = round_to_float32(scipy.special.expit(logits))

    def loss(w, log_penalties, y):
        return jnp.sum(jax.nn.softplus(x @ w) - y * (x @ w)) + jnp.exp(log_penalties) @ w**2

    def compute_validation_loss(*args):
        w = jqn.lbfgs(loss, jnp.zeros(shape[1]), args).params
        return 0.5 * jnp.sum((validation_x @ w) ** 2), w

    differentiate = jax.jit(jax.grad(compute_validation_loss, (0, 1), has_aux=True))
    for penalty in (1e-2, 1e-4, 1e-5):
        for log_penalties in (np.log(penalty) + 0 * v, np.log(penalty) + 0.3 * v):
            (by_penalties, by_labels), w = differentiate(log_penalties, y)
            penalties = np.exp(round_to_float32(log_penalties))
            # The validation loss is differentiated at the returned w, outside the solve.
            cotangent = validation_x.T @ validation_x @ np.asarray(w, float)
            expected = compute_logistic_gradients(penalties, x, y, cotangent)
            assert compute_error(by_penalties, expected[0]) < 2e-3
            assert compute_error(by_labels, expected[1]) < 2e-3


@pytest.mark.slow
@SHAPES
@FLOAT32
def test_ridge_regression_on_kernel_features(dtype, shape):
    _, y, v = make_data(shape, 0)
    points, centers = (np.linspace(0, shape[0], size) for size in shape)
    x = round_to_float32(np.exp(-((points[:, None] - centers) ** 2)))

    @jax.jit
    def differentiate(log_penalty):
        return differentiate_in_both_modes(
            lambda t: solve_ridge(jnp.exp(t), x, y), log_penalty, jnp.ones(()), v
        )

    for penalty in (1e-3, 1e-5):
        dw, gradient = differentiate(jnp.log(penalty))
        expected = penalty * compute_ridge_solution(penalty, x, y)[1]
        assert compute_error(dw, expected) < 2e-3
        assert_allclose(gradient, v @ expected, rtol=2e-3)


@pytest.mark.slow
@SHAPES
def test_zero_derivatives_are_not_nan(dtype, shape):
    """A common factor of the data and the penalty does not move the solution."""
    x, y, v = make_data(shape, 0)

    @jax.jit
    def differentiate(penalty):
        def solve(factor):
            return solve_ridge(penalty, x, y, lambda *args: factor * ridge_loss(*args))

        return differentiate_in_both_modes(solve, jnp.ones(()), jnp.ones(()), v)

    for penalty in (1e-2, 1e-4) if dtype == "float32" else (1e-4, 1e-8):
        dw, gradient = differentiate(penalty)
        assert_allclose([*dw, gradient], 0, atol=1e-6)


@pytest.mark.slow
def test_input_that_has_only_forward_derivatives():
    def loss(x, t):
        doubled = lax.while_loop(lambda value: value < 5, lambda value: 2 * value, t)
        return jnp.sum((x - doubled) ** 2)

    actual = jax.jacfwd(lambda t: jqn.lbfgs(loss, jnp.zeros(2), (t,)).params)(1.0)
    assert_allclose(actual, 8)


@pytest.mark.slow
@FLOAT32
@pytest.mark.parametrize(
    ("outer", "inner"), [(jax.jacfwd, jax.jacrev), (jax.jacfwd, jax.jacfwd), (jax.grad, jax.grad)]
)
def test_second_derivative_is_accurate_or_nan(dtype, outer, inner):
    """By the penalty, and by its logarithm, for which the error of w enters the result."""

    def project_solution(t, penalty, is_logarithm, x, y, v):
        return v @ solve_ridge(jnp.where(is_logarithm, penalty * jnp.exp(t), penalty + t), x, y)

    differentiate = jax.jit(outer(inner(project_solution)))

    def measure_error(penalty, is_logarithm, seed):
        x, y, v = make_data((10, 30), seed)
        inverse = np.linalg.inv(x @ x.T + penalty * np.eye(len(x)))
        expected = 2 * x.T @ inverse @ inverse @ inverse @ y
        if is_logarithm:
            expected = penalty**2 * expected + penalty * compute_ridge_solution(penalty, x, y)[1]
        actual = differentiate(0.0, penalty, is_logarithm, x, y, v)
        return abs(actual - v @ expected) / np.linalg.norm(v * expected)

    cases = list(itertools.product((False, True), range(8)))
    penalties = [1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6]
    errors = np.array([[measure_error(t, *case) for case in cases] for t in penalties])
    assert np.isfinite(errors[:3]).all() and not (errors > 0.01).any()


@pytest.mark.slow
@FLOAT32
def test_half_precision_derivative_is_accurate_or_nan(dtype):
    x, y, v = make_data((10, 30), 0)

    def solve(penalty):
        def loss(w):
            return ridge_loss(w.astype(np.float32), penalty, x, y)

        return jqn.lbfgs(loss, jnp.zeros(30, np.float16)).params.astype(np.float32)

    differentiate = jax.jit(lambda t: differentiate_in_both_modes(solve, t, jnp.ones(()), v))

    def measure_errors(penalty):
        dw, gradient = differentiate(np.float32(penalty))
        expected = compute_ridge_solution(penalty, x, y)[1]
        return compute_error(dw, expected), abs(gradient / (v @ expected) - 1)

    errors = np.array(list(map(measure_errors, [10, 0.1, 0.01])))
    assert (errors[0] < 0.01).all() and not (errors > 0.01).any()
