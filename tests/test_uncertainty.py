"""Covariances against closed forms, and NaN where the Hessian is not positive definite."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.linear_model import LogisticRegression
from support import make_random_quadratic, quadratic, record_compilations
from uncentered_features import FEATURE_KINDS, make_uncentered_features

import jqn

pytestmark = pytest.mark.filterwarnings("ignore:The Hessian of loss_fn")


def sum_of_squares(w, x, y):
    return 0.5 * jnp.sum((x @ w - y) ** 2)


def assert_covariance(actual, expected, tolerance):
    errors = np.sqrt(np.diag(expected))
    assert np.abs((np.asarray(actual) - expected) / errors / errors[:, None]).max() < tolerance


@pytest.mark.parametrize("column_scales", [[1, 1, 1, 1], [1e-8, 1e-3, 1, 1e8]])
def test_least_squares_at_any_scale(dtype, column_scales):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 4)) + 30
    expected = np.linalg.inv(x.T @ x) / np.outer(column_scales, column_scales)
    actual = jqn.covariance(sum_of_squares, np.zeros(4), (x * column_scales, rng.normal(size=1000)))
    assert actual.dtype == dtype and np.array_equal(actual, actual.T)
    assert_covariance(actual, expected, 1e-4 if dtype == "float32" else 1e-11)


@pytest.mark.parametrize("column_count", [6, 80])
@pytest.mark.parametrize("kind", FEATURE_KINDS)
def test_float32_fits_with_uncentered_features(kind, column_count):
    rng, finite_count = np.random.default_rng(0), 0
    for _ in range(20):
        x, y = make_uncentered_features(kind, rng, column_count), rng.normal(size=200)
        q, r = np.linalg.qr(x.astype(float))
        inverse = np.linalg.inv(r)
        with jax.enable_x64(False):
            actual = jqn.covariance(sum_of_squares, inverse @ q.T @ y, (x, y))
        if np.isfinite(actual).any():
            finite_count += 1
            assert_covariance(actual, inverse @ inverse.T, 0.02)  # 1% in a standard error
    assert finite_count == 20 or kind == "year_squared"  # at the limit of float32


def test_gradient_from_a_host_callback(dtype):
    """The fit of a·exp(−kt) has a k far below 1, and b = 0. With a·c for a, it is singular."""
    times = np.linspace(0, 4000, 30)

    def compute_jacobian(p):
        decay = np.exp(-p[1] * times)
        return np.c_[decay, -p[0] * times * decay, times / 4000]

    def evaluate_on_host(p):
        p = np.asarray(p, float)
        residuals = p[0] * np.exp(-p[1] * times) + p[2] * times / 4000 - 3 * np.exp(-7e-4 * times)
        gradient = residuals @ compute_jacobian(p)
        return np.asarray(residuals @ residuals / 2, dtype), gradient.astype(dtype)

    def loss(p):
        return jax.pure_callback(evaluate_on_host, (p[0], p), p)

    def redundant_loss(p):
        merged, pull_back = jax.vjp(lambda p: p[:3].at[0].multiply(p[3]), p)
        value, gradient = loss(merged)
        return value, *pull_back(gradient)

    params = np.array([3, 7e-4, 0])
    jacobian, tolerance = compute_jacobian(params), 1e-2 if dtype == "float32" else 1e-6
    with np.errstate(over="ignore", invalid="ignore"):
        actual = jqn.covariance(loss, params, value_and_grad=True)
        singular = jqn.covariance(redundant_loss, np.array([2, 7e-4, 0, 1.5]), value_and_grad=True)
    assert_covariance(actual, np.linalg.inv(jacobian.T @ jacobian), tolerance)
    assert np.isnan(singular).all()


def test_many_correlated_pairs_are_not_classified_as_a_singular_matrix(dtype):
    matrix = np.kron(np.eye(100), [[1, 1 - 2**-14], [1 - 2**-14, 1]])
    actual = jqn.covariance(quadratic, np.zeros(200), (matrix, 0.0))
    assert_covariance(actual, np.linalg.inv(matrix), 1e-2)


def test_logistic_regression_on_raw_features(dtype):
    x, y = load_breast_cancer(return_X_y=True)
    model = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x, y)
    design, p = np.c_[x, np.ones(len(x))], model.predict_proba(x)[:, 1]
    hessian = design.T * (p * (1 - p)) @ design + np.diag([1] * 30 + [0])

    def loss(params):
        z = x @ params[0] + params[1]
        return jnp.sum(jnp.logaddexp(0, z) - y * z) + 0.5 * params[0] @ params[0]

    errors = jqn.standard_errors(loss, (model.coef_[0], model.intercept_[0]))
    assert errors[0].shape == (30,) and errors[1].shape == ()
    rtol = 1e-3 if dtype == "float32" else 1e-7
    np.testing.assert_allclose(np.append(*errors), np.diag(np.linalg.inv(hessian)) ** 0.5, rtol)


def test_order_with_mixed_dtypes_aux_and_a_given_gradient():
    matrix, center = make_random_quadratic(0, 6, 100)
    params = {"b": jnp.ones((2, 2), jnp.float32), "a": 1.0, "c": np.ones(1)}

    def loss(p):
        return quadratic(ravel_pytree(p)[0], matrix, center), "aux"

    def loss_and_grad(p):
        value, grad = jax.value_and_grad(lambda p: loss(p)[0])(p)
        return value, grad

    with jax.numpy_rank_promotion("raise"):
        assert_covariance(jqn.covariance(loss, params, has_aux=True), np.linalg.inv(matrix), 1e-5)
    errors = jqn.standard_errors(loss_and_grad, params, value_and_grad=True)
    np.testing.assert_allclose(ravel_pytree(errors)[0], np.diag(np.linalg.inv(matrix)) ** 0.5, 1e-5)


def test_a_module_and_a_complex_leaf_at_an_exact_fit():
    def loss(p):
        net, z = p
        return 2 * jnp.sum(net.weight**2) + 0.5 * abs(z - 1j) ** 2 + 1.5 * z.imag**2

    net = eqx.nn.Linear(2, 1, use_bias=False, key=jax.random.key(0))
    errors = jqn.standard_errors(loss, (net, 1j))
    np.testing.assert_allclose(errors[0].weight, [[0.5, 0.5]])
    np.testing.assert_allclose(errors[1], 1 + 0.5j)


@pytest.mark.parametrize("rows", [20, 20_000])
def test_collinear_features_give_nan(dtype, rows):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = (rng.normal(size=(rows, 3)) + rng.normal(size=3)) * 10 ** rng.uniform(-2, 2, 3)
        args = np.c_[x, x @ rng.normal(size=3)], rng.normal(size=rows)
        assert np.isnan(jqn.covariance(sum_of_squares, rng.normal(size=4), args)).all()


def test_matrices_that_are_not_positive_definite_give_nan(dtype):
    matrices = [np.diag([1.0, 2, -1e-9]), np.diag([1.0, 0, 1]), -np.eye(3), np.full((3, 3), np.nan)]
    matrices += [a @ a.T for a in np.random.default_rng(0).normal(size=(50, 3, 2))]
    for matrix in matrices:
        with pytest.warns(RuntimeWarning, match="not positive definite"):
            assert np.isnan(jqn.standard_errors(quadratic, np.ones(3), (matrix, 0.0))).all()


def test_redundant_factors_give_nan_wherever_near_the_minima_a_solve_stops(dtype):
    x, rng = np.linspace(0, 1, 30), np.random.default_rng(0)
    (slope, intercept), factors = np.polyfit(x, np.sin(x) + 1, 1), rng.uniform(0.5, 3, 300)

    def loss(p):
        return jnp.sum((p[0] * p[1] * x + p[2] - np.sin(x) - 1) ** 2)

    minima = np.c_[factors, slope / factors, np.full(300, intercept)]
    points = minima + np.geomspace(1e-17, 1e-4, 300)[:, None] * rng.normal(size=(300, 3))
    assert np.isnan(jax.vmap(lambda p: jqn.standard_errors(loss, p))(points)).all()


def test_a_shift_that_softmax_ignores_gives_nan(dtype):
    x, y = load_iris(return_X_y=True)

    def loss(p):
        logits = x @ p[1:].reshape(4, 3) + p[0]
        return p[1:] @ p[1:] - jnp.sum(jax.nn.log_softmax(logits) * np.eye(3)[y])

    points = np.random.default_rng(0).normal(size=(100, 13)) / 3
    assert np.isnan(jax.vmap(lambda p: jqn.standard_errors(loss, p))(points)).all()


def test_under_jit_vmap_and_grad():
    def error(k):
        return jqn.standard_errors(lambda x: k * jnp.cosh(x), 0.0)

    np.testing.assert_allclose(jax.jit(jax.vmap(error))(jnp.array([4, -1.0])), [0.5, np.nan])
    assert jax.grad(error)(4.0) == pytest.approx(-1 / 16)
    error(1.0)
    with record_compilations() as compile_events:
        assert error(9.0) == pytest.approx(1 / 3)
    assert not compile_events


def test_rejects_a_matrix_above_the_limit():
    with (
        record_compilations() as compile_events,
        pytest.raises(ValueError, match="max_matrix_bytes"),
    ):
        jqn.covariance(lambda x: x @ x, np.zeros(100_000))
    assert len(compile_events) <= 1  # at most the copy of the start
