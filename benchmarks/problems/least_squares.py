"""Least-squares problems. Real data ships with scikit-learn; the rest is seeded."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.problems import tasks


class Curve(NamedTuple):
    predict: Callable[[jax.Array, jax.Array], jax.Array]
    interval: tuple[float, float]
    nominal_params: tuple[float, ...]  # the initial point

    def compute_residuals(self, params, x, y):
        return self.predict(params, x) - y

    def compute_cost(self, params, x, y):
        return 0.5 * jnp.sum(self.compute_residuals(params, x, y) ** 2)

    def make_data(self, row_count: int, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return x, and a y for each fit, whose parameters are within 30% of the nominal ones."""
        rng, x = np.random.default_rng(0), np.linspace(*self.interval, row_count)
        params = self.nominal_params * rng.uniform(0.7, 1.3, (batch_size, len(self.nominal_params)))
        y = np.asarray(jax.vmap(self.predict, (0, None))(params, x))
        return x, y + 0.05 * rng.normal(size=y.shape)


def _predict_peaks(p, x):
    peaks = (p[i] * jnp.exp(-(((x - p[i + 1]) / p[i + 2]) ** 2)) for i in range(1, len(p), 3))
    return p[0] + sum(peaks)


def _predict_oscillation(p, t):
    return p[0] * jnp.exp(-p[1] * t) * jnp.cos(p[2] * t + p[3]) + p[4]


CURVES = {
    "enzyme": Curve(lambda p, x: p[0] * x / (p[1] + x), (0.1, 10), (2.0, 1.0)),
    "decay": Curve(lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2], (0, 4), (3.0, 1.0, 0.5)),
    "peak": Curve(_predict_peaks, (-4, 6), (0.3, 2.0, 1.0, 1.2)),
    "oscillation": Curve(_predict_oscillation, (0, 5), (2.0, 0.5, 2.0, 0.5, 1.0)),
    "three_peaks": Curve(
        _predict_peaks, (-8, 8), (0.3, 2.0, -3.5, 1.2, 1.5, 0.3, 1.0, 1.0, 3.5, 1.3)
    ),
}


def compute_poisson_residuals(layers, interior, boundary):
    """Of Δu = −2π² sin(πx) sin(πy) on the unit square, with u = 0 around it."""

    def u(point):
        return tasks.apply_network(layers, point)[0]

    laplacian = jax.vmap(lambda point: jnp.trace(jax.hessian(u)(point)))(interior)
    equation = laplacian + 2 * jnp.pi**2 * jnp.sin(jnp.pi * interior).prod(1)
    return equation / len(interior) ** 0.5, 10 * jax.vmap(u)(boundary) / len(boundary) ** 0.5


def compute_poisson_cost(layers, *points):
    return 0.5 * sum(jnp.sum(r**2) for r in compute_poisson_residuals(layers, *points))


def make_poisson_network(side: int, seed: int = 0):
    """Return the 2,241 parameters of a network, and the points of a grid."""
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, side)] * 2), -1).reshape(-1, 2)
    is_boundary = np.isin(grid, (0, 1)).any(1)
    points = grid[~is_boundary], grid[is_boundary]
    return tasks.init_network(2, 32, 32, 32, 1, seed=seed), points
