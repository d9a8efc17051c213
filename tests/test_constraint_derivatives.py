"""Derivatives of constrained solutions, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqn


def solve_on_sphere(theta):
    """Minimize cᵀx on a sphere of radius r, with x₀ ≥ b as a bound and x₁ ≥ a as an inequality."""
    result = jqn.minimize(
        lambda x: (theta[:4] @ x, x[2] * theta[0]),
        jnp.ones(4),
        has_aux=True,
        bounds=(jnp.full(4, -jnp.inf).at[0].set(theta[5]), None),
        constraints=[
            jqn.Equality(lambda x: x @ x - theta[4] ** 2),
            jqn.Inequality(lambda x: jnp.stack([x[1] - theta[6], 100 - x[2]])),
        ],
    )
    return jnp.hstack([result.params, result.value, result.aux, *result.multipliers])


def compute_sphere_solution(theta):
    c, (radius, bound, limit) = theta[:4], theta[4:]
    multiplier = -0.5 * jnp.linalg.norm(c[2:]) / jnp.sqrt(radius**2 - bound**2 - limit**2)
    x = jnp.hstack([bound, limit, c[2:] / (2 * multiplier)])
    return jnp.hstack([x, c @ x, x[2] * c[0], multiplier, c[1] - 2 * multiplier * limit, 0])


THETA = np.array([1.0, 2.0, -1.0, 0.5, 2.0, 0.3, -0.2])


@pytest.mark.slow
def test_reverse_mode_matches_closed_form_and_is_nan_after_a_failure(dtype):
    differentiate, theta = jax.jit(jax.jacrev(solve_on_sphere)), jnp.array(THETA)
    expected = jax.jacfwd(compute_sphere_solution)(theta)
    tolerance = {"float64": 1e-9, "float32": 1e-4}[dtype]
    np.testing.assert_allclose(differentiate(theta), expected, atol=tolerance)
    assert np.isnan(differentiate(theta.at[5].set(3.0))).all()  # infeasible


@pytest.mark.slow
def test_second_derivative_matches_closed_form():
    def differentiate_twice(function):
        return jax.jit(jax.hessian(lambda theta: function(theta)[np.array([2, 4, 6])].sum()))(THETA)

    actual, expected = map(differentiate_twice, (solve_on_sphere, compute_sphere_solution))
    np.testing.assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_degenerate_solution_has_nan_only_where_no_derivative_exists(differentiate):
    @jax.jit
    @differentiate
    def compute_jacobian(theta, has_copy, limit):
        center, total, offset = theta
        result = jqn.minimize(
            lambda x: (x[0] - center) ** 2 + x[1] ** 2,
            jnp.array([3.0, -1.0]),
            constraints=[
                jqn.Equality(lambda x: x.sum() - total),
                jqn.Equality(lambda x: jnp.where(has_copy, 2 * (x.sum() - total) - offset, 0)),
                jqn.Inequality(lambda x: x[0] - limit),
            ],
        )
        return jnp.stack([result.params[0], result.value, result.multipliers[0]])

    # x₀ = (center + total) / 2 = 1.5, and f = (total − center)² / 2.
    theta = jnp.array([1.0, 2.0, 0.0])
    redundant = compute_jacobian(theta, True, -5.0)
    np.testing.assert_allclose(redundant[:2, :2], [[0.5, 0.5], [-1, 1]], atol=1e-9)
    assert np.isnan(redundant[:, 2]).all()  # any offset makes the problem infeasible
    assert np.isnan(redundant[2]).all()  # the multipliers are not unique
    weakly_active = compute_jacobian(theta, False, 1.5)
    assert np.isnan(weakly_active[0, :2]).all()
    np.testing.assert_allclose(weakly_active[1], [-1, 1, 0], atol=1e-9)


@pytest.mark.slow
def test_many_inequalities_give_the_derivative_of_a_projection():
    """Each of 100 points is projected onto the unit disc."""
    centers = np.random.default_rng(0).normal(size=(100, 2))

    def project(centers):
        return jqn.lbfgs(
            lambda x: ((x - centers) ** 2).sum(),
            jnp.zeros_like(centers),
            constraints=[jqn.Inequality(lambda x: 1 - (x**2).sum(1))],
        ).params

    def normalize(centers):
        return centers / jnp.maximum(jnp.linalg.norm(centers, axis=1, keepdims=True), 1)

    actual, expected = (
        jax.jit(jax.grad(lambda c, f=f: jnp.sin(f(c)).sum()))(centers) for f in (project, normalize)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-7)


@pytest.mark.slow
def test_constraint_with_only_forward_derivatives():
    def compute_cube(x):
        return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * x), (0, 1.0))[1]

    def solve(volume):
        return jqn.lbfgs(
            lambda x: x @ x,
            jnp.ones(2),
            autodiff_mode="forward",
            constraints=[jqn.Equality(lambda x: compute_cube(x[0]) - volume)],
        ).params[0]

    np.testing.assert_allclose(jax.jit(jax.value_and_grad(solve))(8.0), (2, 1 / 12), rtol=1e-7)
