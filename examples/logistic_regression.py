"""L2-regularised logistic regression on the Wisconsin breast-cancer data.

The data is by W. H. Wolberg, W. N. Street and O. L. Mangasarian, and ships with scikit-learn. Its
raw features differ in scale by a factor of 100,000, which stalls many optimizers.
"""

import argparse

import jax
import jax.numpy as jnp
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import jqn


def compute_logits(params, features):
    return features @ params["weights"] + params["intercept"]


def loss(params, features, labels, l2):
    """The negative log-likelihood, and a penalty that excludes the intercept."""
    z = compute_logits(params, features)
    return jnp.sum(jnp.logaddexp(0, z) - labels * z) + 0.5 * l2 * jnp.sum(params["weights"] ** 2)


def fit(features, labels, l2=1.0):
    initial_params = {"weights": jnp.zeros(features.shape[1]), "intercept": 0.0}
    return jqn.lbfgs(loss, initial_params, args=(features, labels, l2))


def predict(params, features):
    return (compute_logits(params, features) > 0).astype(int)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", action="store_true", help="min-max scale the features")
    parser.add_argument("--l2", type=float, default=1.0, help="weight of the penalty (default 1)")
    options = parser.parse_args()
    if not options.l2 > 0:
        parser.error("--l2 must be positive: the data is separable, so l2 = 0 has no minimizer")
    jax.config.update("jax_enable_x64", True)

    features, labels = load_breast_cancer(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        features, labels, test_size=0.25, random_state=0, stratify=labels
    )
    if options.scale:
        minimum, maximum = train_x.min(axis=0), train_x.max(axis=0)
        train_x, test_x = (
            (train_x - minimum) / (maximum - minimum),
            (test_x - minimum) / (maximum - minimum),
        )

    result = fit(train_x, train_y, options.l2)
    print(result)
    accuracy = jnp.mean(predict(result.params, test_x) == test_y)
    print(f"Accuracy on {len(test_y)} held-out rows: {accuracy:.1%}")


if __name__ == "__main__":
    main()
