"""Least squares with sharded data, parameters and batches, on four host devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from test_sharded_solves import mesh, run_without_gather, shard_array  # noqa: F401

import jqn


def make_linear_problem(row_count, size):
    rng = np.random.default_rng(0)
    return rng.normal(size=(row_count, size)), rng.normal(size=row_count)


def compute_residuals(w, x, y):
    return (x * w).sum(1) - y, 0.1 * w


def solve_with_numpy(x, y):
    return np.linalg.solve(x.T @ x + 0.01 * np.eye(x.shape[1]), x.T @ y)


@pytest.mark.parametrize("size", [3, 80])
def test_sharded_rows_are_not_gathered(mesh, size):  # noqa: F811
    x, y = make_linear_problem(400, size)

    def fit(x, y):
        result = jqn.least_squares(compute_residuals, jnp.zeros(size), (x, y), bounds=(-9, 9))
        return result.params, result.success

    (params, success), _ = run_without_gather(fit, *(shard_array(mesh, a, "d") for a in (x, y)))
    assert success
    np.testing.assert_allclose(params, solve_with_numpy(x, y), atol=1e-7)


def test_the_dual_form_and_the_covariance_take_sharded_rows(mesh):  # noqa: F811
    x, y = make_linear_problem(40, 80)
    args = tuple(shard_array(mesh, array, "d") for array in (x, y))
    result = jqn.least_squares(lambda *a: compute_residuals(*a)[0], np.zeros(80), args)
    assert result.success and result.value < 1e-20
    options = {"least_squares": True, "absolute_sigma": True}
    covariance = jqn.covariance(compute_residuals, np.zeros(80), args, **options)
    np.testing.assert_allclose(covariance, np.linalg.inv(x.T @ x + 0.01 * np.eye(80)), atol=1e-7)


def test_sharded_parameters_are_solved_matrix_free(mesh):  # noqa: F811
    y = np.random.default_rng(0).uniform(1, 2, 40_000)
    start, targets = (shard_array(mesh, array, "d") for array in (np.ones_like(y), y))
    result = jqn.least_squares(lambda x, y: x**3 - y, start, (targets,))
    assert result.success and result.params.sharding == start.sharding
    np.testing.assert_allclose(result.params, np.cbrt(y), rtol=1e-7)


@pytest.mark.parametrize(
    ("mesh", "transform"),
    [("auto, unset", "vmap"), ("explicit", "vmap"), ("explicit", "shard_map")],
    indirect=["mesh"],
)
def test_a_sharded_batch(mesh, transform):  # noqa: F811
    x, ys = make_linear_problem(20, 3)[0], np.random.default_rng(1).normal(size=(8, 20))

    def fit(y):
        return jqn.least_squares(compute_residuals, jnp.zeros(3), (x, y), bounds=(-9, 9)).params

    function = jax.vmap(fit)
    if transform == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    params = jax.jit(function)(shard_array(mesh, ys, "d"))
    np.testing.assert_allclose(params, solve_with_numpy(x, ys.T).T, atol=1e-7)
