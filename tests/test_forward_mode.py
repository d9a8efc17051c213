"""`autodiff_mode`, on a loss that reverse mode cannot differentiate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import jqn


def compute_exp(x):
    """The series, summed until it converges."""

    def add_term(carry):
        order, term, total = carry
        return order + 1, term * x / order, total + term * x / order

    return lax.while_loop(lambda c: (c[0] < 4) | (abs(c[1]) > 1e-18), add_term, (1.0, 1.0, 1.0))[2]


def compute_loss(params, t):
    """Its minimum is at x = log(t) and z = (1 + 2j) t."""
    x, z = params
    return compute_exp(x) - t * x + abs(z - (1 + 2j) * t) ** 2, t * x


OPTIONS = {"has_aux": True, "autodiff_mode": "forward"}


def test_solution_and_its_reverse_derivative():
    def solve(t):
        result = jqn.newton(compute_loss, (0.0, 0j), (t,), **OPTIONS)
        x, z = result.params
        return jnp.stack([x, z.real, z.imag, result.value, result.aux])

    def compute_expected(t):
        return jnp.stack([jnp.log(t), t, 2 * t, t - t * jnp.log(t), t * jnp.log(t)])

    actual = jax.jit(jax.jacrev(lambda t: (solve(t),) * 2, has_aux=True))(3.0)
    assert_allclose(actual, [jax.jacfwd(compute_expected)(3.0), compute_expected(3.0)], rtol=1e-7)


def test_covariance():
    matrix = jqn.covariance(compute_loss, (np.log(3), 3 + 6j), (3.0,), **OPTIONS)
    assert_allclose(matrix, np.diag([1 / 3, 1 / 2, 1 / 2]), atol=1e-12)


def test_wrong_mode_raises_with_the_fix():
    with pytest.raises(ValueError, match='autodiff_mode="forward"'):
        jqn.lbfgs(compute_exp, 0.0)
    square = jax.custom_vjp(jnp.square)
    square.defvjp(lambda x: (x * x, x), lambda x, cotangent: (2 * x * cotangent,))
    with pytest.raises(TypeError, match='autodiff_mode="reverse"'):
        jqn.lbfgs(square, 1.0, autodiff_mode="forward")
    with pytest.raises(ValueError, match="autodiff_mode must be one of 'reverse', 'forward'"):
        jqn.lbfgs(square, 1.0, autodiff_mode="fwd")
