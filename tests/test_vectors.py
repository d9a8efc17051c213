"""Each form of `vectors.reduce` gives what NumPy gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jqn.numerics import vectors


@pytest.mark.parametrize("size", [0, 5, 100, 5000])
@pytest.mark.parametrize("count", [1, 2])
def test_sums_and_max_norms(dtype, size, count):
    rng = np.random.default_rng(size)
    arrays = rng.normal(size=(count, size)) * 10.0 ** rng.integers(-9, 1, size=size)
    actual = jax.jit(lambda v: vectors.reduce(dtype, v[:1], v))([(jnp.asarray(a),) for a in arrays])
    np.testing.assert_allclose(actual[0], arrays[0].sum(), atol=1e-4)
    np.testing.assert_array_equal(actual[1:], abs(arrays).max(1, initial=0).astype(dtype))


def test_max_norm_of_infinities_and_signed_zeros(dtype):
    blocks = [(jnp.array([1.0, -np.inf]),), (jnp.array([-0.0, 0.0]),)]
    assert vectors.reduce(dtype, [], blocks) == [np.inf, 0]


@pytest.mark.parametrize("size", [5, 100])
def test_a_sum_beside_a_max_norm_has_its_derivative(dtype, size):
    def compute_sum(x):
        return vectors.reduce(dtype, [(x * x,)], [(x,)])[0]

    x = jnp.linspace(-1, 2, size)
    np.testing.assert_allclose(jax.jit(jax.grad(compute_sum))(x), 2 * x, rtol=1e-6)
