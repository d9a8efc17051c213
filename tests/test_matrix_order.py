"""Fits whose gradient has a product that `tracing/matrix_order.py` reorders."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqn
from jqn.tracing.matrix_order import reorder_products


def ridge_loss(w, x, y, penalty=1.0):
    return jnp.sum((x @ w - y) ** 2) + penalty * jnp.sum(w**2)


def make_data(*output_shape):
    rng = np.random.default_rng(0)
    return rng.normal(size=(4096, 20)), rng.normal(size=(4096, *output_shape))


@pytest.mark.parametrize(
    ("row_count", "output_shape", "expected"),
    [
        (4096, (), True),
        (4096, (3,), True),
        (4096, (17,), False),
        (100, (3,), False),
        (2**17, (), False),  # the library's sum is more accurate
    ],
)
def test_only_narrow_products_with_large_data_are_reordered(row_count, output_shape, expected):
    shapes = (20, *output_shape), (row_count, 20), (row_count, *output_shape)
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    jaxpr = jax.make_jaxpr(jax.grad(jax.jit(ridge_loss)))(*types)
    assert (reorder_products(jaxpr) is not jaxpr) == expected


@pytest.mark.parametrize("output_shape", [(), (3,)])
def test_batch_and_its_derivative_match_the_closed_form(dtype, output_shape):
    x, y = make_data(*output_shape)
    penalties, start = np.array([1.0, 1000.0]), jnp.zeros((20, *output_shape))

    def solve(penalty):
        return jqn.lbfgs(jax.jit(ridge_loss), start, (x, y, penalty)).params

    def differentiate(penalty):
        return jax.jvp(solve, (penalty,), (jnp.ones_like(penalty),))

    actual = jax.jit(jax.vmap(differentiate))(penalties)
    for penalty, w, slope in zip(penalties, *actual, strict=True):
        matrix = x.T @ x + penalty * np.eye(20)
        expected = np.linalg.solve(matrix, x.T @ y)
        tolerance = {"float64": 1e-7, "float32": 1e-3}[dtype]
        for value, truth in ((w, expected), (slope, -np.linalg.solve(matrix, expected))):
            np.testing.assert_allclose(value, truth, atol=tolerance * abs(truth).max())


def test_optax_update_accepts_a_gradient_in_the_original_order(dtype):
    """A difference beyond rounding error would cost an evaluation, and reset the scaling."""
    x, y = make_data()
    evaluations = []

    def loss(w):
        jax.debug.callback(lambda: evaluations.append(None))
        return ridge_loss(w, x, y)

    optimizer, w = jqn.optax.lbfgs(value_fn=loss), jnp.zeros(20)
    state, update, trial_count = optimizer.init(w), jax.jit(optimizer.update), 0
    for _ in range(5):
        updates, state = update(jax.grad(ridge_loss)(w, x, y), state, w)
        w, trial_count = w + updates, trial_count + state[2].info.num_linesearch_steps
    jax.effects_barrier()
    assert len(evaluations) == 1 + trial_count
