"""A penalty for each feature of a logistic regression, tuned on held-out rows.

One L-BFGS solve fits the model. Another one around it chooses 130 penalties, by the gradient of the
validation loss through the first. The data is the Wisconsin breast-cancer set, by W. H. Wolberg,
W. N. Street and O. L. Mangasarian, with 100 columns of noise added. Tuning suppresses those.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import jqn

NOISE_COLUMN_COUNT = 100
SHRINKAGE_WEIGHT = 3e-4


def compute_data_loss(params, features, labels):
    z = features @ params["weights"] + params["intercept"]
    return jnp.mean(jnp.logaddexp(0, z) - labels * z)


def fit_model(log_penalties, rows):
    def loss(params):
        penalty = 0.5 * jnp.sum(jnp.exp(log_penalties) * params["weights"] ** 2)
        return compute_data_loss(params, *rows) + penalty

    return jqn.lbfgs(loss, {"weights": jnp.zeros(rows[0].shape[1]), "intercept": 0.0}).params


def validation_loss(log_penalties, folds):
    """The mean over the folds, whose solves run as one batch."""

    def compute_fold_loss(train, held_out):
        return compute_data_loss(fit_model(log_penalties, train), *held_out)

    return jnp.mean(jax.vmap(compute_fold_loss)(*folds))


def make_folds(rows, fold_count=4):
    held_out = np.arange(len(rows[1])).reshape(fold_count, -1)
    train = np.array([np.delete(held_out, fold, 0).ravel() for fold in range(fold_count)])
    return tuple(tuple(array[indices] for array in rows) for indices in (train, held_out))


def tune_penalties(folds):
    """The best common penalty, and the result of tuning one for each feature from there."""
    common = jqn.lbfgs(validation_loss, -4.0, (folds,), gtol=1e-6).params

    def outer_loss(log_penalties):
        # Without shrinkage to the common value, the penalties would overfit the held-out rows.
        shrinkage = SHRINKAGE_WEIGHT * jnp.sum((log_penalties - common) ** 2)
        return validation_loss(log_penalties, folds) + shrinkage

    return common, jqn.lbfgs(outer_loss, jnp.full(folds[0][0].shape[-1], common), gtol=1e-6)


def load_splits():
    """Rows to tune on, and rows for the final test."""
    rng = np.random.default_rng(0)
    features, labels = load_breast_cancer(return_X_y=True)
    features = np.c_[scale(features), rng.normal(size=(len(labels), NOISE_COLUMN_COUNT))]
    order = rng.permutation(len(labels))
    return [(features[rows], labels[rows].astype(float)) for rows in np.split(order, [360])]


def report():
    rows, test_rows = load_splits()
    folds = make_folds(rows)
    common, result = tune_penalties(folds)
    print(result)
    for name, penalties in [("One penalty", common), ("One for each feature", result.params)]:
        validation = validation_loss(penalties, folds)
        test = compute_data_loss(fit_model(penalties, rows), *test_rows)
        print(f"{name}: validation loss {validation:.4f}, test loss {test:.4f}")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    report()
