"""Problems of the sizes that a GPU is used for. Their data is seeded or ships with scikit-learn."""

from functools import partial

import jax.numpy as jnp
import numpy as np

from benchmarks.problems import Task, batches, index_by_name, least_squares, tasks


def make_softmax_large() -> Task:
    """60,000 rows of 784 correlated features, with labels from a noisy linear model."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(60_000, 40))
    x = factors @ rng.normal(size=(40, 784)) / 20 + 0.2 * rng.normal(size=(60_000, 784))
    logits = x @ rng.normal(size=(784, 10)) / 4 + rng.gumbel(size=(60_000, 10))
    return tasks.make_softmax_regression(x, logits.argmax(1))


def make_physics_network_2d() -> Task:
    """A network that solves Δu = −2π² sin(πx) sin(πy) on the unit square, with u = 0 around it."""
    layers, points = least_squares.make_poisson_network(64)
    # The loss has no attainable minimum, so the float64 target is looser.
    return Task(
        least_squares.compute_poisson_cost, layers, points, min_value=0.0, min_tolerance=1e-4
    )


def make_denoise_2048() -> Task:
    return tasks.make_denoise_photo(256, zoom=8)


def make_cheap_loss() -> Task:
    """A tridiagonal quadratic of 30 million variables, with a condition number of 400."""

    def loss(x, center):
        return jnp.sum(jnp.diff(x - center) ** 2) + 0.01 * jnp.sum((x - center) ** 2)

    center = np.random.default_rng(0).normal(size=30_000_000)
    return Task(loss, np.zeros_like(center), (center,), min_value=0.0)


GPU_TASKS = index_by_name(
    tasks.make_softmax_digits,
    make_softmax_large,
    make_physics_network_2d,
    make_denoise_2048,
    make_cheap_loss,
)
GPU_BATCHES = {
    name: partial(batches.BATCHES[name], 100_000)
    for name in ("enzyme_fits", "decay_fits", "stragglers", "poisson_regressions")
}
