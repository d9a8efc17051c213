"""Derivatives where the Hessian is singular. Each is right to 1%, or else NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose
from uncentered_features import make_uncentered_features

import jqn

PROBLEM_COUNT = 12


def cross_entropy(weights, x, y):
    return -jnp.sum(y * jax.nn.log_softmax(x @ weights))


@functools.cache
def make_softmax_derivative(column_count):
    def differentiate(x, y, dy):
        def solve(y):
            result = jqn.lbfgs(cross_entropy, jnp.zeros((column_count, 3)), (x, y))
            return result.params, result.success

        return jax.jvp(solve, (y,), (dy,), has_aux=True)

    return jax.jit(jax.vmap(differentiate))


def make_features(kind, rng, column_count):
    if kind not in ("decades_squared", "duplicate"):
        return make_uncentered_features(kind, rng, column_count)
    x = make_uncentered_features("year", rng, column_count)
    if kind == "duplicate":
        x[:, 2] = x[:, 1]
    else:
        x[:, 1] = np.round(1980 + 20 * rng.normal(size=len(x)))
        x[:, 2] = x[:, 1] ** 2
    return x


def compute_logit_error(x, y, weights, dweights, dy):
    """Relative to the derivative at the exact minimizer, which Newton's method finds in float64.

    That uses an orthonormal basis, with the first class as reference.
    """
    basis = np.linalg.qr(np.unique(x, axis=1))[0]
    logits, size = x @ (weights[:, 1:] - weights[:, :1]), 2 * basis.shape[1]

    def solve_for_logits(p, residuals):
        curvatures = p[:, :, None] * (np.eye(2) - p[:, None])
        hessian = np.einsum("ni,nj,nab->iajb", basis, basis, curvatures, optimize=True)
        solution = np.linalg.solve(hessian.reshape(size, size), (basis.T @ residuals).ravel())
        return basis @ solution.reshape(-1, 2)

    for _ in range(5):
        p = scipy.special.softmax(np.pad(logits, ((0, 0), (1, 0))), 1)[:, 1:]
        logits = logits + solve_for_logits(p, y[:, 1:] - p)
    expected, actual = solve_for_logits(p, dy[:, 1:]), x @ (dweights[:, 1:] - dweights[:, :1])
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("column_count", [6, 24], ids=["dense", "iterative"])
@pytest.mark.parametrize("kind", ["offset", "duplicate", "decades_squared", "year_squared"])
def test_float32_softmax_regression_on_uncentered_features(kind, column_count):
    rng = np.random.default_rng(0)
    x = np.stack([make_features(kind, rng, column_count) for _ in range(PROBLEM_COUNT)])
    y, dy = rng.dirichlet(np.ones(3), x.shape[:2]), rng.normal(size=(*x.shape[:2], 3))
    dy -= dy.mean(2, keepdims=True)
    with jax.enable_x64(False):
        weights, dweights, success = make_softmax_derivative(column_count)(x, y, dy)
    arrays = (np.asarray(array, float) for array in (x, y, weights, dweights, dy))
    errors = np.array(list(map(compute_logit_error, *arrays, strict=True)))

    assert success.all() and not (errors > 0.01).any()
    if kind != "year_squared":  # beyond float32
        assert np.isfinite(errors).all()


def measure_softmax_errors(loss, kinds, column_count, dtype="float32", **options):
    """The errors of the logits, by kind and problem. A number is the mean of one feature."""

    @jax.jit
    def differentiate(x, y, dy):
        start = jnp.zeros((column_count, 3))
        return jax.jvp(lambda y: jqn.lbfgs(loss, start, (x, y), **options).params, (y,), (dy,))

    def measure_error(kind, seed):
        rng = np.random.default_rng(seed)
        if kind == "centered":
            x = rng.normal(size=(200, column_count)).astype(np.float32)
        elif isinstance(kind, float):
            x = rng.normal(size=(200, column_count))
            x[:, 0], x[:, 1] = 1, x[:, 1] + kind
            x = x.astype(dtype)
        else:
            x = make_features(kind, rng, column_count)
        y, dy = rng.dirichlet(np.ones(3), len(x)), rng.normal(size=(len(x), 3))
        dy -= dy.mean(1, keepdims=True)
        arrays = x, y, *differentiate(x, y, dy), dy
        return compute_logit_error(*(np.asarray(array, float) for array in arrays))

    with jax.enable_x64(dtype == "float64"):
        return np.array([[measure_error(kind, seed) for seed in range(4)] for kind in kinds])


@pytest.mark.slow
def test_float32_softmax_regression_with_a_side_effect():
    def loss(*args):
        jax.debug.callback(lambda: None)
        return cross_entropy(*args)

    assert (measure_softmax_errors(loss, ["offset", "decades_squared"], 24) < 0.01).all()


@pytest.mark.slow
def test_softmax_regression_without_float64_is_accurate_or_nan(without_float64):
    kinds = ["centered", 100.0, "offset", "year_squared", 3e4, 1e5, 3e5, 1e6, 1.2e6]
    errors = measure_softmax_errors(cross_entropy, kinds, 24)
    assert (errors[:2] < 1e-4).all() and not (errors > 0.01).any()


@pytest.mark.slow
def test_float64_softmax_regression_is_accurate_or_nan():
    errors = measure_softmax_errors(cross_entropy, [0.0, 1e4, 1e6, 1e9, 1e12], 24, "float64")
    assert (errors[:3] < 1e-4).all() and not (errors > 0.01).any()


@pytest.mark.slow
def test_softmax_regression_from_finite_differences_is_accurate_or_nan(dtype):
    def loss(*args):  # JAX cannot differentiate this gradient
        return jax.lax.stop_gradient(jax.value_and_grad(cross_entropy)(*args))

    means = [0.0, 3.0, 100.0, 1e3, 1e5] if dtype == "float32" else [0.0, 100.0, 1e4, 1e6, 1e9]
    errors = measure_softmax_errors(loss, means, 4, dtype, value_and_grad=True)
    assert (errors[:2] < 1e-3).all() and not (errors > 0.01).any()


@pytest.mark.slow
def test_null_direction_is_tested_within_the_bounds_of_a_host_callback():
    """Poisson regression with a duplicate column, whose derivative is that of the predictions."""

    def evaluate_on_host(w, x, y):
        w, x, y = map(np.asarray, (w, x, y))
        visited.append(abs(w).max())
        rates = np.exp(x @ w)
        return np.sum(rates - y * (x @ w)), x.T @ (rates - y)

    def predict(t, x, y, dy):
        def loss(w):
            return jax.pure_callback(evaluate_on_host, (w[0], w), w, x, y + t * dy)

        return x @ jqn.lbfgs(loss, jnp.zeros(3), bounds=(-1e6, 1e6), value_and_grad=True).params

    def measure_error(mean):
        rng = np.random.default_rng(0)
        x = np.c_[np.ones(50), np.tile(mean + rng.normal(size=(50, 1)), 2)]
        y, dy = rng.uniform(size=(2, 50))
        logits, actual = differentiate(x, y, dy)
        basis = np.linalg.qr(x[:, :2])[0]
        expected = basis @ np.linalg.solve(basis.T * np.exp(logits) @ basis, basis.T @ dy)
        return np.linalg.norm(actual - expected) / np.linalg.norm(expected)

    differentiate = jax.jit(lambda *args: jax.jvp(lambda t: predict(t, *args), (0.0,), (1.0,)))
    visited = []
    assert measure_error(0) < 1e-6 and max(visited) > 1e4
    assert not measure_error(1e6) > 0.01 and max(visited) <= 1e6


@pytest.mark.slow
def test_a_start_at_the_minimum_has_a_derivative_and_an_infinite_one_has_none():
    weights = np.linspace(1, 3, 70)

    def evaluate_on_host(x, center):
        x, center = map(np.asarray, (x, center))
        offsets = x - center
        return (weights @ offsets**2, 2 * weights * offsets) if center[0] > 0 else (np.inf, 0 * x)

    @jax.jit
    @jax.grad
    def differentiate(center):
        def loss(x):
            return jax.pure_callback(evaluate_on_host, (x[0], x), x, center)

        return jqn.lbfgs(loss, jnp.ones(70), value_and_grad=True).params.sum()

    np.testing.assert_allclose(differentiate(np.ones(70)), 1, rtol=1e-4)
    assert np.isnan(differentiate(-np.ones(70))).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["year", "year_squared"])
def test_float32_softmax_regression_has_no_covariance(kind):
    rng = np.random.default_rng(0)
    x = np.stack([make_uncentered_features(kind, rng, 4) for _ in range(50)])
    weights = 0.3 * rng.normal(size=(50, 4, 3)) / abs(x).mean(1)[:, :, None]
    y = scipy.special.softmax(x @ weights, 2)  # which makes `weights` a minimizer
    with jax.enable_x64(False):
        actual = jax.vmap(lambda w, *args: jqn.covariance(cross_entropy, w, args))(weights, x, y)
    assert np.isnan(actual).all()


def differentiate_in_both_modes(loss, start, t):
    """The Jacobians of the solution from `start(t)`, at each element of `t`."""

    def solve(t):
        return jqn.lbfgs(loss, start(t), (t,)).params

    modes = jax.jacfwd, jax.jacrev
    return jax.jit(jax.vmap(lambda t: jnp.stack([mode(solve)(t) for mode in modes])))(t)


@pytest.mark.slow
def test_start_at_a_minimizer_without_curvature(dtype):
    def loss(x, t):
        return (x[0] - t) ** 4 + (jnp.exp(x[1]) - 1 - t) ** 4 + x[2] ** 4 + (x[3] - 2 * t) ** 2

    def make_start(t):
        return jnp.array([t, jnp.log1p(t), 0, 2 * t, 5])  # the loss ignores the last variable

    t = np.array([0, 1, 300], dtype)
    actual = differentiate_in_both_modes(loss, make_start, t)
    expected = np.stack(np.broadcast_arrays(1, 1 / (1 + t), 0, 2, 0), 1)
    assert_allclose(actual, np.stack([expected] * 2, 1), rtol=0.01)


@pytest.mark.slow
def test_start_at_a_minimizer_without_curvature_along_a_combination(dtype):
    def loss(x, t):
        return (x[0] - t) ** 4 + (x[1] - x[0]) ** 2

    actual = differentiate_in_both_modes(loss, lambda t: jnp.full(2, t), np.array([0, 1.5], dtype))
    assert not (abs(actual - 1) > 0.01).any()
