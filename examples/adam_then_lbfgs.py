"""Train a Flax network with Adam, and then refine it with L-BFGS in the same training loop.

The network solves u'' + 16u = 0 with u(0) = 1 and u'(0) = 0, whose solution is cos(4t). Adam
approaches it and then oscillates. L-BFGS reaches a far lower error in the same number of steps.
"""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

import jqn


class Network(nn.Module):
    @nn.compact
    def __call__(self, t):
        hidden = jnp.atleast_1d(t)
        for _ in range(2):
            hidden = jnp.tanh(nn.Dense(16)(hidden))
        return 1 + t**2 * nn.Dense(1)(hidden)[0]  # satisfies both initial conditions


def main(steps):
    network, times = Network(), jnp.linspace(0, 2, 64)

    def loss(params):
        def u(t):
            return network.apply({"params": params}, t)

        return jnp.mean((jax.vmap(jax.grad(jax.grad(u)))(times) + 16 * jax.vmap(u)(times)) ** 2)

    @jax.jit
    def run_step(state):
        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    @jax.jit
    def compute_metrics(params):
        u = jax.vmap(network.apply, (None, 0))({"params": params}, times)
        return loss(params), jnp.abs(u - jnp.cos(4 * times)).max()

    params = jax.jit(network.init)(jax.random.key(0), 0.0)["params"]
    for name, optimizer in [("Adam", optax.adam(3e-3)), ("L-BFGS", jqn.optax.lbfgs(value_fn=loss))]:
        state = TrainState.create(apply_fn=network.apply, params=params, tx=optimizer)
        for _ in range(steps):
            state = run_step(state)
        params = state.params
        value, error = compute_metrics(params)
        print(f"After {steps} steps of {name}: loss {value:.2e}, largest error {error:.2e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="step count per optimizer")
    main(parser.parse_args().steps)
