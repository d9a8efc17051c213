"""Bilevel problems, whose gradients need implicit differentiation."""

import jax.numpy as jnp
import numpy as np
from sklearn import datasets, preprocessing

from benchmarks.problems import Bilevel, index_by_name
from benchmarks.problems.tasks import compute_total_variation


def _make_logistic(x: np.ndarray, y: np.ndarray, is_batch: bool = False) -> Bilevel:
    """A penalty for each feature, fitted on half of the rows and validated on the rest."""

    def compute_data_loss(w, x, y):
        return jnp.mean(jnp.logaddexp(0, x @ w) - y * (x @ w))

    def inner_loss(w, log_penalties, data):
        return compute_data_loss(w, *data[0]) + 0.5 * jnp.exp(log_penalties) @ w**2

    halves = [(x[..., first::2, :], y[..., first::2].astype(float)) for first in (0, 1)]
    zeros = np.zeros(x.shape[-1])
    return Bilevel(
        inner_loss,
        lambda w, data: compute_data_loss(w, *data[1]),
        zeros,
        zeros - 6,
        halves,
        is_batch,
    )


def _load_diabetes(scaled: bool = True) -> tuple[np.ndarray, np.ndarray]:
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    return preprocessing.scale(x) if scaled else x, y > np.median(y)


def make_logistic_diabetes() -> Bilevel:
    return _make_logistic(*_load_diabetes())


def make_raw_diabetes() -> Bilevel:
    return _make_logistic(*_load_diabetes(scaled=False))


def make_random_features() -> Bilevel:
    x, y = datasets.load_digits(return_X_y=True)
    mixing = np.random.default_rng(0).normal(size=(64, 1000)) / 8
    return _make_logistic(np.tanh(preprocessing.scale(x) @ mixing), y % 2)


def make_denoise_photo() -> Bilevel:
    """Tune the weight and smoothing of total variation for the least reconstruction error."""

    def inner_loss(image, log_hyperparams, data):
        variation = compute_total_variation(image, jnp.exp(log_hyperparams[1]))
        return 0.5 * jnp.sum((image - data[0]) ** 2) + jnp.exp(log_hyperparams[0]) * variation

    def outer_loss(image, data):
        return jnp.mean((image - data[1]) ** 2)

    clean = datasets.load_sample_image("china.jpg")[100:420, :320].mean(-1) / 255
    noisy = clean + 0.1 * np.random.default_rng(0).normal(size=clean.shape)
    return Bilevel(inner_loss, outer_loss, noisy, np.log([0.15, 1e-3]), (noisy, clean))


def make_bootstrap() -> Bilevel:
    """One set of penalties for 1,000 resamples."""
    x, y = _load_diabetes()
    rows = np.random.default_rng(0).integers(len(y), size=(1000, 128))
    return _make_logistic(x[rows], y[rows], is_batch=True)


BILEVEL_PROBLEMS = index_by_name(
    make_logistic_diabetes,
    make_raw_diabetes,
    make_random_features,
    make_denoise_photo,
    make_bootstrap,
)
