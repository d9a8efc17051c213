"""Batches of problems to time. Real data ships with scikit-learn; the rest is seeded."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets, preprocessing

from benchmarks.problems import Batch, index_by_name, tasks


def _make_curve_fits(predict, x, nominal_params, noise, batch_size) -> Batch:
    rng = np.random.default_rng(0)
    true_params = nominal_params * rng.uniform(0.7, 1.3, size=(batch_size, len(nominal_params)))
    y = np.asarray(jax.vmap(predict, (0, None))(true_params, x)) + noise * rng.normal(
        size=(batch_size, len(x))
    )
    return Batch(
        lambda p, y, x: jnp.mean((predict(p, x) - y) ** 2),
        np.tile(nominal_params, (batch_size, 1)),
        y,
        x,
    )


def make_enzyme_fits(batch_size: int = 100_000) -> Batch:
    doses = np.geomspace(0.1, 10, 12)
    return _make_curve_fits(
        lambda p, x: p[0] * x / (p[1] + x), doses, np.array([2.0, 1.0]), 0.05, batch_size
    )


def make_decay_fits(batch_size: int = 10_000) -> Batch:
    def predict(p, t):
        return p[0] * jnp.exp(-p[1] * t) + p[2]

    return _make_curve_fits(
        predict, np.linspace(0, 4, 50), np.array([3.0, 1.0, 0.5]), 0.05, batch_size
    )


def make_double_peak_fits(batch_size: int = 2_000) -> Batch:
    def predict(p, x):
        return p[6] + sum(p[i] * jnp.exp(-(((x - p[i + 1]) / p[i + 2]) ** 2)) for i in (0, 3))

    nominal_params = np.array([2.0, -2.0, 1.0, 1.0, 2.0, 1.5, 0.3])
    return _make_curve_fits(predict, np.linspace(-6, 6, 128), nominal_params, 0.05, batch_size)


def make_robust_regressions(batch_size: int = 5_000) -> Batch:
    """Each batch element has its own 60 rows of the diabetes data."""

    def loss(w, data, _):
        x, y = data
        return jnp.mean(jnp.sqrt(1 + (x @ w - y) ** 2)) + 0.005 * w @ w

    x, y = map(preprocessing.scale, datasets.load_diabetes(return_X_y=True))
    rows = np.random.default_rng(0).integers(len(x), size=(batch_size, 60))
    return Batch(loss, np.zeros((batch_size, 10)), (x[rows], y[rows]))


def _make_logistic_bootstrap(x, y, batch_size) -> Batch:
    def loss(w, weights, shared_data):
        x, y = shared_data
        logits = x @ w[1:] + w[0]
        return jnp.mean(weights * (jnp.logaddexp(0, logits) - y * logits)) + 0.001 * w @ w

    weights = np.random.default_rng(0).poisson(size=(batch_size, len(x))).astype(float)
    return Batch(loss, np.zeros((batch_size, 1 + x.shape[1])), weights, (x, y.astype(float)))


def make_cancer_bootstrap(batch_size: int = 500) -> Batch:
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return _make_logistic_bootstrap(preprocessing.scale(x), y, batch_size)


def make_digits_bootstrap(batch_size: int = 500) -> Batch:
    x, y = datasets.load_digits(return_X_y=True)
    return _make_logistic_bootstrap(x / 16, y % 2, batch_size)


def make_poisson_regressions(batch_size: int = 1_000) -> Batch:
    """One design and many responses, as in a gene expression study."""

    def loss(w, counts, x):
        return jnp.mean(jnp.exp(x @ w) - counts * (x @ w)) + 0.005 * w @ w

    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 100))
    counts = rng.poisson(np.exp(0.07 * rng.normal(size=(batch_size, 100)) @ x.T)).astype(float)
    return Batch(loss, np.zeros((batch_size, 100)), counts, x)


def make_rosenbrock_starts(batch_size: int = 2_000) -> Batch:
    loss = tasks.make_rosenbrock(10).loss
    return Batch(
        lambda x, *_: loss(x), np.random.default_rng(0).uniform(-2, 2, (batch_size, 10)), None
    )


def make_stragglers(batch_size: int = 10_000) -> Batch:
    """1% of the batch elements are ill-conditioned and take 20 times as many steps."""

    def loss(x, coupling, _):
        return jnp.sum(coupling * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    rng = np.random.default_rng(0)
    coupling = np.where(rng.permutation(batch_size) < batch_size / 100, 4e5, 0.2)
    return Batch(
        loss, np.array([-1.2, 1, 1, 1]) + 0.05 * rng.normal(size=(batch_size, 4)), coupling
    )


BATCHES = index_by_name(
    make_enzyme_fits,
    make_decay_fits,
    make_stragglers,
    make_double_peak_fits,
    make_robust_regressions,
    make_rosenbrock_starts,
    make_cancer_bootstrap,
    make_digits_bootstrap,
    make_poisson_regressions,
)


def get_size_group(size: int) -> str:
    """Return the label under which problems with `size` variables are summarized."""
    return "n <= 16" if size <= 16 else "n > 16"
