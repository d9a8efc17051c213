"""Seeded families of fits whose minimum has a singular Hessian. Each must be a success."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from fit_families import assert_solved, make_family, parametrize_solvers, solve_family


def mean_squared_error(weights, x, y):
    return jnp.mean((x @ weights - y) ** 2)


def compute_min_squared_error(x, y):
    return np.mean((x @ np.linalg.lstsq(x, y)[0] - y) ** 2)


@parametrize_solvers("lbfgs-float32")
def test_unused_leaf(dtype, method):
    def loss(params, x, y):
        return mean_squared_error(params["weights"], x, y)

    def make_problem(rng):
        x, y = rng.normal(size=(30, 3)), rng.normal(size=30)
        start = {"weights": np.zeros(3), "unused": rng.normal(size=2).astype(dtype)}
        return start, (x, y), compute_min_squared_error(x, y)

    starts, args, expected = make_family(make_problem, 50)
    batch = solve_family(loss, starts, args, method)
    assert_solved(batch, np.isclose(batch.value, expected, rtol=1e-4))
    np.testing.assert_array_equal(batch.params["unused"], starts["unused"])


@parametrize_solvers("lbfgs-float32", "bfgs-float64")
@pytest.mark.parametrize("multiplier", [1.0, -2.0, 0.0], ids=["duplicate", "multiple", "zero"])
def test_dependent_column(dtype, method, multiplier):
    def make_problem(rng):
        x, y = rng.normal(size=(70, 4)), rng.normal(size=70)
        return np.zeros(5), (np.c_[x, multiplier * x[:, 2]], y), compute_min_squared_error(x, y)

    starts, args, expected = make_family(make_problem, 50)
    batch = solve_family(mean_squared_error, starts, args, method)
    assert_solved(batch, np.isclose(batch.value, expected, rtol=1e-4))


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32", "lbfgs-float64")
def test_shift_invariance_of_softmax(dtype, method):
    def loss(logits, frequencies):
        return -jnp.sum(frequencies * jax.nn.log_softmax(logits))

    def make_problem(rng):
        frequencies = rng.dirichlet(np.full(5, 4.0), size=3)
        return rng.normal(size=(3, 5)), (frequencies,), scipy.special.entr(frequencies).sum()

    starts, args, expected = make_family(make_problem, 50)
    batch = solve_family(loss, starts, args, method)
    assert_solved(batch, np.isclose(batch.value, expected, rtol=1e-5))


@pytest.mark.slow
@parametrize_solvers("lbfgs-float32")
def test_dead_relu_unit(dtype, method):
    def loss(params, x, y):
        return jnp.mean((jax.nn.relu(x @ params["hidden"]) @ params["output"] - y) ** 2)

    def make_problem(rng):
        x = rng.uniform(0.5, 2, size=(40, 3))  # positive, so negative weights give a dead unit
        start = {"hidden": rng.uniform(0.5, 1, size=(3, 2)) * [1, -1], "output": np.ones(2)}
        y = x @ rng.uniform(0.5, 1.5, 3) + 0.1 * rng.normal(size=40)
        return start, (x, y), compute_min_squared_error(x, y)

    starts, args, expected = make_family(make_problem, 50)
    batch = solve_family(loss, starts, args, method)
    assert_solved(batch, batch.value < 1.001 * expected)


@parametrize_solvers("lbfgs-float64")
def test_squared_hinge_at_zero_loss(dtype, method):
    def loss(weights, signed_features):
        return jnp.mean(jnp.maximum(1 - signed_features @ weights, 0) ** 2)

    def make_problem(rng):
        x, normal = rng.normal(size=(35, 5)), rng.normal(size=5)
        return np.zeros(5), (np.sign(x @ normal)[:, None] * x + 0.05 * normal,)

    batch = solve_family(loss, *make_family(make_problem, 50), method)
    assert_solved(batch, batch.value < 1e-12)


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_solvers("lbfgs-float32")
def test_overparameterized_network_interpolates(dtype, method):
    def loss(params, x, y):
        return jnp.mean((jnp.tanh(x @ params[0]) @ params[1] - y) ** 2)

    def make_problem(rng):
        start = rng.normal(size=(6, 40)) / 6**0.5, rng.normal(size=40) / 40**0.5
        return start, (rng.normal(size=(10, 6)), rng.normal(size=10))

    batch = solve_family(loss, *make_family(make_problem, 30), method)
    assert_solved(batch, batch.value < 1e-8, 0.96)


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_solvers("lbfgs-float32", "lbfgs-float64")
@pytest.mark.parametrize(("row_count", "rank"), [(200, 2), (70, 1)])
def test_factorization_does_not_drift_along_its_scale_symmetry(dtype, method, row_count, rank):
    def loss(factors, matrix):
        return jnp.sum((factors[0] @ factors[1] - matrix) ** 2)

    def make_problem(rng):
        matrix, shapes = rng.normal(size=(row_count, 5)), [(row_count, rank), (rank, 5)]
        start = tuple(map(np.ones if rng.random() < 0.5 else rng.standard_normal, shapes))
        return start, (matrix,), np.sum(np.linalg.svdvals(matrix)[rank:] ** 2)

    starts, args, expected = make_family(make_problem, 40)
    batch = solve_family(loss, starts, args, method, max_steps=2000)
    assert_solved(batch, np.isclose(batch.value, expected, rtol=1e-4), 1)
