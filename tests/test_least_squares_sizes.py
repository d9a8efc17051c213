"""Least squares with many variables or many rows, and the Jacobians that each regime takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from stored_states import LEAST_SQUARES_SIZES, fit_residuals, load_case

import jqn
from jqn.diagnostics.gauss_newton import compute_jacobian_matrix
from jqn.diagnostics.problem import trace_residual_problem
from jqn.gauss_newton.matrix_free import MatrixFreeLevenbergMarquardt
from jqn.gauss_newton.normal_equations import DenseLevenbergMarquardt
from jqn.tracing import rows

POINTS = np.random.default_rng(0).normal(size=(12, 2))


def apply_network(p, x):
    return jax.nn.softplus(x @ p[:20].reshape(2, 10) + p[20:30]) @ p[30:50].reshape(10, 2)


def compute_laplacian(p, x):
    return jnp.trace(jax.hessian(lambda x: apply_network(p, x)[0])(x))


SEPARABLE_FUNCTIONS = {
    "interleaved": lambda p: apply_network(p, POINTS).ravel(),
    "stacked": lambda p: jnp.stack(list(apply_network(p, POINTS).T)).ravel(),
    "stencil": lambda p: jnp.diff(apply_network(p, POINTS)[:, 0], 2),
    "concatenated": lambda p: (
        np.arange(19.0)
        * jnp.concatenate([jax.vmap(compute_laplacian, (None, 0))(p, POINTS), p[:7]])
    ),
    "reduced": lambda p: jnp.linalg.norm(apply_network(p, POINTS) - POINTS, axis=1),
}
COUPLED_FUNCTIONS = {
    "centered": lambda p: (u := apply_network(p, POINTS)[:, 0]) - u.mean(),
    "cumulative": lambda p: jnp.cumsum(apply_network(p, POINTS)[::-1, 1])[::2],
    "many_segments": lambda p: jnp.concatenate([p[i : i + 2] * i for i in range(20)]),
    "misaligned": lambda p: apply_network(p, POINTS).ravel()[1:],
}


def test_rows_equal_those_of_the_whole_function():
    p = np.random.default_rng(1).normal(size=50)
    for name, function in (SEPARABLE_FUNCTIONS | COUPLED_FUNCTIONS).items():
        segments = rows.split_rows(lambda p, f=function: [f(p)], [p], keeps_custom_rules=False)

        @jax.jit
        def compute_by_rows(p, segments=segments):
            parts = [
                jax.vmap(lambda i, s=s: s.bind([p])(i, 1)[0])(jnp.arange(s.row_count)).ravel()
                for s in segments
            ]
            return jnp.concatenate(parts)

        np.testing.assert_allclose(
            compute_by_rows(p), jax.jit(function)(p), 1e-12, 1e-14, err_msg=name
        )
        shapes = {v.aval.shape for s in segments for e in s.whole_equations for v in e.outvars}
        assert name in COUPLED_FUNCTIONS or (12, 10) not in shapes, name


@pytest.mark.parametrize("row_count", [3, 200], ids=["reverse", "forward"])
def test_the_jacobian_equals_that_of_jax(row_count):
    rng = np.random.default_rng(0)
    p, x = rng.normal(size=50), rng.normal(size=(row_count, 2))

    def compute_residuals(p):
        return apply_network(p, x), jax.vmap(compute_laplacian, (None, 0))(p, x)

    problem = trace_residual_problem(compute_residuals, p, ())
    expected = np.vstack([j.reshape(-1, 50) for j in jax.jit(jax.jacfwd(compute_residuals))(p)])
    actual = compute_jacobian_matrix(problem.objective, problem.leaves)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def compute_tridiagonal_residuals(x):
    """Broyden's tridiagonal system."""
    padded = jnp.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


@pytest.mark.parametrize("size", [30, 150, 20_000])
def test_each_regime_solves_a_system_in_any_units(size, dtype):
    units = 10 ** np.random.default_rng(0).uniform(-6, 6, size)
    result = jqn.least_squares(lambda x: compute_tridiagonal_residuals(x * units), -1 / units)
    assert result.success and result.steps <= 25
    assert abs(result.residuals).max() < 100 * np.finfo(dtype).eps
    assert isinstance(result._method, MatrixFreeLevenbergMarquardt) == (size == 20_000)


@pytest.mark.parametrize("shape", [(120, 40), (300, 100), (60, 100)], ids=str)
def test_nonnegative_least_squares_matches_scipy(shape):
    rng = np.random.default_rng(0)
    design, y = rng.normal(size=shape), rng.normal(size=shape[0])
    result = jqn.least_squares(lambda x: design @ x - y, np.ones(shape[1]), bounds=(0, None))
    assert result.success and result.steps <= 60
    np.testing.assert_allclose(result.params, scipy.optimize.nnls(design, y)[0], atol=1e-6)


@pytest.mark.slow
def test_matrix_free_steps_with_bounds_and_a_robust_loss_match_lbfgs():
    y = np.sin(np.linspace(0, 30, 5000)) + 0.1 * np.random.default_rng(0).standard_t(2, 5000)

    def compute_residuals(x):
        return x - y, 3 * jnp.diff(x)

    def compute_cost(x):
        return sum(0.01 * (jnp.sqrt(1 + 100 * r**2) - 1).sum() for r in compute_residuals(x))

    result = jqn.least_squares(compute_residuals, 0 * y, (), "soft_l1", 0.1, bounds=(-0.8, 0.8))
    assert result.success and isinstance(result._method, MatrixFreeLevenbergMarquardt)
    expected = jqn.lbfgs(compute_cost, 0 * y, bounds=(-0.8, 0.8))
    np.testing.assert_allclose(result.params, expected.params, atol=1e-5)


def test_a_large_rank_deficient_fit_converges(dtype):
    rng = np.random.default_rng(0)
    design, y = np.tile(rng.normal(size=(200, 40)), 2), rng.normal(size=200)
    result = jqn.least_squares(lambda x: design @ x - y, np.zeros(80))
    assert result.success and result.steps <= 10 and abs(result.params).max() < 1
    np.testing.assert_allclose(
        result.residuals, design @ np.linalg.lstsq(design, y)[0] - y, atol=1e-3
    )


@pytest.mark.slow
def test_the_dual_form_solves_a_differential_equation():
    x, rng = np.linspace(0, 1, 30), np.random.default_rng(0)

    def u(p, x):
        return jnp.tanh(x * p[0] + p[1]) @ p[2]

    def compute_residuals(p):
        curvature = jax.vmap(jax.grad(jax.grad(u, 1), 1), (None, 0))(p, x)
        return curvature + np.pi**2 * np.sin(np.pi * x), u(p, 0.0), u(p, 1.0)

    result = jqn.least_squares(compute_residuals, rng.normal(size=(3, 30)), max_steps=60)
    assert result._method == DenseLevenbergMarquardt(is_dual=True)
    np.testing.assert_allclose(u(result.params, 0.37), np.sin(0.37 * np.pi), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("size", LEAST_SQUARES_SIZES)
def test_a_stored_state_resumes(size):
    state = jqn.State.from_dict(load_case("least_squares_2.npz", size), like=0.0)
    result = fit_residuals(state.params, state=state)
    assert result.success and state.steps == 2
    np.testing.assert_allclose(result.params, 1, atol=1e-7)


def fit_peaks(x, y):
    def compute_residuals(p):
        peaks = (p[i] * jnp.exp(-(((x - p[i + 1]) / p[i + 2]) ** 2)) for i in (1, 4, 7))
        return p[0] + sum(peaks) - y

    start = jnp.array([0.3, 2, -3, 1, 1.5, 0, 1, 1, 3, 1])
    return jqn.least_squares(compute_residuals, start)


@pytest.mark.slow
def test_ten_million_rows_need_less_memory_than_one_column():
    column = jax.ShapeDtypeStruct((10**7,), float)
    compiled = jax.jit(lambda x, y: fit_peaks(x, y).params).lower(column, column).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 10**7


@pytest.mark.slow
@pytest.mark.optimized
def test_a_fit_in_chunks_matches_numpy(dtype):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2**19 + 12345, 2)).astype(dtype)
    y = (x @ [1, -2] + rng.normal(size=len(x))).astype(dtype)
    result = jqn.least_squares(lambda p: (x @ p - y, p[0]), np.zeros(2), has_aux=True)
    expected, (squared_norm,), *_ = np.linalg.lstsq(x.astype(float), y)
    assert result.success and result.evals <= 4 and result.aux == result.params[0]
    np.testing.assert_allclose([*result.params, 2 * result.value], [*expected, squared_norm], 2e-6)


@pytest.mark.slow
def test_a_fit_in_chunks_has_derivatives():
    x = np.linspace(0, 1, 2**18 + 7)

    def fit(y):
        return jqn.least_squares(lambda p: p**3 * x - y, 1.0).params

    np.testing.assert_allclose(jax.grad(fit)(8 * x), x / (12 * x @ x), rtol=1e-6)
