"""Confidence intervals for a logistic model of real data, from 2,000 refits in one `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer

import jqn

FEATURES = ["mean radius", "mean texture", "mean smoothness"]


def loss(w, x, y, weights):
    logits = w[0] + x @ w[1:]
    return jnp.mean(weights * (jnp.logaddexp(0, logits) - y * logits))


def main():
    data = load_breast_cancer()
    x = data.data[:, [list(data.feature_names).index(name) for name in FEATURES]]
    x, malignant = (x - x.mean(0)) / x.std(0), 1.0 - data.target

    # A resample is a count for each row, so that all fits share one copy of the data.
    counts = np.random.default_rng(0).multinomial(len(x), np.full(len(x), 1 / len(x)), size=2000)
    fits = jax.vmap(lambda weights: jqn.lbfgs(loss, jnp.zeros(4), (x, malignant, weights)))(counts)

    print(fits)
    intervals = np.percentile(fits.params[fits.success], [2.5, 50, 97.5], axis=0).T
    for name, (lower, median, upper) in zip(["intercept", *FEATURES], intervals, strict=True):
        print(f"{name:16} {median:6.2f}   95% interval {lower:6.2f} to {upper:6.2f}")
    return fits, intervals


if __name__ == "__main__":
    main()
