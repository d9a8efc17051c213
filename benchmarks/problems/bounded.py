"""Problems with box constraints."""

import jax.numpy as jnp
import numpy as np
from sklearn import datasets

from benchmarks.problems import Task, index_by_name, tasks


def _add_bounds(task, lower=-np.inf, upper=np.inf):
    shape = task.initial_params.shape
    return task._replace(bounds=(np.broadcast_to(lower, shape), np.broadcast_to(upper, shape)))


def compute_least_squares_loss(x, matrix, target):
    return 0.5 * jnp.sum((matrix @ x - target) ** 2)


def make_nonnegative_diabetes():
    x, y = datasets.load_diabetes(return_X_y=True)
    return _add_bounds(Task(compute_least_squares_loss, np.zeros(10), (x, y - y.mean())), lower=0.0)


def make_boxed_gaussian_process():
    return _add_bounds(tasks.make_gaussian_process(), -2.0, 2.0)


def make_unmix_digit():
    """One digit as a non-negative combination of 300 others."""
    images = datasets.load_digits().data / 16
    return _add_bounds(
        Task(compute_least_squares_loss, np.zeros(300), (images[1:301].T, images[0])), lower=0.0
    )


def make_limited_torques():
    return _add_bounds(tasks.make_pendulum_control(), -2.5, 2.5)


def make_contact(side=100):
    """An obstacle problem: a loaded membrane with a fixed boundary, above a paraboloid."""

    def loss(interior):
        u = jnp.pad(interior, 1)
        elastic_energy = jnp.sum(jnp.diff(u, axis=0) ** 2) + jnp.sum(jnp.diff(u, axis=1) ** 2)
        return 0.5 * elastic_energy + 20 * jnp.mean(interior)

    x, y = np.meshgrid(*[np.linspace(-1, 1, side)] * 2)
    return _add_bounds(Task(loss, np.zeros((side, side))), lower=-0.3 - 1.5 * (x**2 + y**2))


def make_stars(side=316):
    """Non-negative deconvolution of a sparse, blurred, noisy image."""

    def blur(image):
        for _ in range(2):
            image = (image[:-2] + 2 * image[1:-1] + image[2:]) / 4
            image = (image[:, :-2] + 2 * image[:, 1:-1] + image[:, 2:]) / 4
        return image

    def loss(image, observed):
        return 0.5 * jnp.sum((blur(image) - observed) ** 2) + 1e-4 * jnp.sum(image**2)

    rng = np.random.default_rng(0)
    sky = rng.exponential(size=(side, side)) * (rng.random((side, side)) < 0.03)
    observed = blur(sky) + 0.003 * rng.normal(size=(side - 4, side - 4))
    return _add_bounds(Task(loss, np.zeros((side, side)), (observed,)), lower=0.0)


BOUNDED_TASKS = index_by_name(
    make_nonnegative_diabetes,
    make_boxed_gaussian_process,
    make_limited_torques,
    make_unmix_digit,
    make_contact,
    make_stars,
)


def make_curve_fits(batch_size):
    """Exponential decays with a non-negative offset. `args[1]` has one row per fit."""

    def loss(p, t, y):
        return jnp.sum((p[0] * jnp.exp(-p[1] * t) + p[2] - y) ** 2)

    rng, t = np.random.default_rng(0), np.linspace(0, 4, 32)
    amplitude, rate = rng.uniform(0.5, 3, size=(2, batch_size, 1))
    y = amplitude * np.exp(-rate * t) + 0.05 * rng.normal(size=(batch_size, 32))
    return _add_bounds(Task(loss, np.array([1.0, 1.0, 0.5]), (t, y)), 0.0, np.array([10, 50, 1.0]))
