"""A large NumPy array is read once, when the loss is traced."""

import numpy as np
import pytest

import jqn


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_solver_keeps_the_values_of_large_numpy_data(dtype, order):
    data = np.asarray(np.random.default_rng(0).normal(3, size=(9000, 2)), order=order)
    mean = data.mean(0)
    solver = jqn.solver(lambda x, data: ((data - x) ** 2).mean(), (data,))
    state = solver.init(np.zeros(2))
    data[...] = 0
    while not state.done:
        state = solver.step(state)
    np.testing.assert_allclose(state.params, mean, rtol=1e-4)
