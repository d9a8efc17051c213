"""With x64 off, JAX converts a float64 NumPy array, and reuses that copy while it lives."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqn


@pytest.fixture
def disabled_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("term", [jnp.square, jax.nn.softplus], ids=["plain", "custom_jvp"])
def test_a_closed_over_array_is_read_again_in_either_precision(disabled_gc, term):
    center = np.zeros(3)

    def loss(x):
        return jnp.sum(term(x - center) + term(center - x))

    for value, x64 in [(2.0, False), (5.0, False), (0.1, True), (3.0, False)]:
        center[:] = value
        with jax.enable_x64(x64):
            actual = jqn.lbfgs(loss, np.ones(3)).params
        np.testing.assert_allclose(actual, center, rtol=1e-7 if x64 else 1e-3)
