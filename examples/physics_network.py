"""A physics-informed network, on which self-scaled Broyden converges far faster than L-BFGS.

The network solves u'' = -4π² sin(2πx) on [-1, 1], with u = 0 at both ends.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jqn


def apply_network(layers, x):
    x = x[None]
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + b)
    return (x @ layers[-1][0] + layers[-1][1])[0]


def loss(layers, points):
    second_derivative = jax.vmap(jax.grad(jax.grad(apply_network, 1), 1), (None, 0))(layers, points)
    residual = second_derivative + 4 * jnp.pi**2 * jnp.sin(2 * jnp.pi * points)
    return (
        jnp.mean(residual**2)
        + apply_network(layers, points[0]) ** 2
        + apply_network(layers, points[-1]) ** 2
    )


def main():
    rng, widths = np.random.default_rng(0), itertools.pairwise([1, 16, 16, 1])
    initial_params = [(rng.normal(size=(a, b)) / np.sqrt(a), np.zeros(b)) for a, b in widths]
    points, test_points = jnp.linspace(-1, 1, 64), jnp.linspace(-1, 1, 1001)
    losses = {}
    for method in ("lbfgs", "broyden"):
        result = jqn.minimize(loss, initial_params, (points,), method, max_steps=1000)
        solution = jax.vmap(apply_network, (None, 0))(result.params, test_points)
        error = abs(solution - jnp.sin(2 * jnp.pi * test_points)).max()
        print(f"{method:8} after {result.steps} steps: loss {result.value:.1e}, error {error:.1e}")
        losses[method] = float(result.value)
    return losses


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
